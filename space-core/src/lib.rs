//! One space as a state machine: tuples, jobs and the rules for both.
//!
//! It has no socket, thread, disk or clock. Requests and the time come in as values, and it reads and changes records only
//! through the trait [`store::Store`]. `docs/architecture.md` in the repository has the map and the invariants.

pub mod caller;
pub mod error;
pub mod files;
pub mod jobs;
pub mod meters;
pub mod quota;
pub mod repair;
pub mod replay;
pub mod schedule;
pub mod space;
pub mod state_machine;
pub mod store;

#[cfg(test)]
mod simulation;
