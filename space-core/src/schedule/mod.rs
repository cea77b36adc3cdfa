//! Provides the scheduler's models: estimates, fair shares, usage, capacity and the policies.
//!
//! Nothing here knows about queues or takers. `jobs/` supplies the facts and acts on the answers. Times are in seconds.

mod capacity;
mod estimates;
mod plan;
mod policy;
mod shares;
mod usage_table;

pub use capacity::{Capacity, Slots};
pub use estimates::{Basis, Estimate, Estimates, Processor, RunTimes};
pub use plan::{Plan, PlanTarget, Redundancy};
pub use policy::{Bid, Cost, JobTraits, POLICIES, Policy, policy};
pub use shares::{Shares, Turn};
pub use usage_table::{End, UsageTable, Use};
