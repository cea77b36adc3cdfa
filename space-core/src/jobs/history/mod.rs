//! Keeps history for people to look at. No decision of the server depends on it.

mod digest;
mod events;
mod failures;
mod timeline;
mod trend;

pub use digest::Digest;
pub use events::{Remark, Wanted};
pub use trend::Trends;
