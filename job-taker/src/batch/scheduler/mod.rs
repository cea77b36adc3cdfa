//! Builds the command lines of each batch system, and parses their output. Nothing here runs a command.

mod commands;
mod error;
mod interface;
mod pbs;
mod sge;
pub mod slurm;
mod text;

pub use error::{BatchError, Refusal, SharedLimit, Violation, classify, shared_limit};
pub use interface::{End, Entry, KILLED, LOG, Request, SCRIPT, Scheduler, State, script};

use crate::Error;
use crate::site::{BackendKind, Site};

pub fn of(site: &Site) -> Result<Box<dyn Scheduler>, Error> {
    let batch = site.batch.clone();
    Ok(match (site.backend, &site.commands) {
        (_, Some(commands)) => Box::new(commands::Defined::new(commands.clone(), batch)?),
        (BackendKind::Sge, _) => Box::new(sge::GridEngine(batch)),
        (BackendKind::Pbs | BackendKind::Torque, _) => {
            Box::new(pbs::Pbs::new(batch, site.backend == BackendKind::Torque))
        }
        _ => Box::new(slurm::Slurm::new(&batch, |name| std::env::var(name).ok())?),
    })
}

#[cfg(test)]
fn sample() -> Request {
    let share = space_model::spec::Resources { cpus: 4, memory: 3 << 30, gpus: 1 };
    let (time, options) = (Some(std::time::Duration::from_secs(90_061)), vec!["-A".into(), "chem".into()]);
    Request { name: "j1".into(), nodes: 2, share, per_node: Some(2), time, options, ..Request::default() }
}
