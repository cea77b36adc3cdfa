//! Manages a job's attempts, from the first start to the result.

mod blame;
mod charges;
mod checkpoints;
mod doubts;
mod end;
mod lifecycle;
mod outlasting;
mod plain;
mod start;
mod timers;
mod verdict;

pub use blame::Blame;
pub use charges::Charge;
pub use lifecycle::{Ending, tell};
