//! Builds what users see of the current state of jobs, batches and takers.

mod job;
mod queries;
mod why;

pub use job::JobView;
pub use queries::{BatchFilter, Filter, Order, ResultPage};
