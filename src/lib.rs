//! Jobspace's three programs: `space`, `space-server` and `job-taker`.
//!
//! This library only holds their code. Programs that use Jobspace depend on `space-client`.

mod connect;
mod dry_run;
mod failure;
mod ids;
#[cfg(feature = "local")]
mod local;
mod parallel;
mod programs;
mod progress;
mod quotes;
mod results;
mod signals;
#[cfg(feature = "local")]
mod simulator;
mod slurm;
mod swf_export;
mod terminal;
mod verbs;

pub use programs::space::main as space;
#[cfg(feature = "local")]
pub use {
    programs::server::main as space_server, programs::taker::main as job_taker,
    simulator::read_as_simulator_files,
};
