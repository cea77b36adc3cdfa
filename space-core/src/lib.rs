//! One space as a state machine: tuples, jobs and the rules for both.
//!
//! It has no socket, thread, disk or clock. Requests and the time come in as values, and it reads and changes records only
//! through the trait [`store::Store`]. `docs/architecture.md` in the repository has the map and the invariants.

mod accounting;
mod attempts;
pub mod caller;
mod effect;
pub mod error;
mod estimates;
pub mod files;
mod history;
mod incidents;
mod intake;
pub mod jobs;
pub mod meters;
pub mod quota;
pub mod repair;
pub mod replay;
mod retention;
mod reuse;

pub mod scheduler;
mod size_fit;
pub mod state_machine;
pub mod store;
mod table;
mod takers;
mod timeouts;
pub mod tuples;
mod workflow;

#[cfg(test)]
mod simulation;
