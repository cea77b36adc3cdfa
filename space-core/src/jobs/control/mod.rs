//! The actions that owners take on their jobs: cancel, hold, retry and purge.

mod bulk;
mod erasure;
mod purge;
mod rerun;

pub use bulk::FEW;
pub use erasure::Erasure;
pub use purge::PURGED_LAST;
