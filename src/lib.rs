//! Jobspace's three programs: `space`, `space-server` and `job-taker`.
//!
//! This library only holds their code. Programs that use Jobspace depend on `space-client`.

mod connect;
mod dry_run;
mod failure;
mod ids;
mod local;
mod programs;
mod progress;
mod results;
mod signals;
mod simulator;
mod terminal;
mod verbs;

#[doc(hidden)]
pub use programs::{server::main as space_server, space::main as space, taker::main as job_taker};
#[doc(hidden)]
pub use simulator::read_as_simulator_files;
