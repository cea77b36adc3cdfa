//! The Slurm front: Slurm's commands, with which existing scripts and workflow engines submit jobs to the space.
//!
//! Each command is a link to this program. One `sbatch` is one batch, and an array is a sweep. `submit/` makes the batch, `job/` runs
//! on the taker, and `status/` shows and controls the jobs.

mod connection;
mod install;
mod job;
mod options;
mod request;
mod status;
mod submit;
mod values;

pub use install::install;

use crate::failure::{ErrorContext, Exit, Result};
use crate::terminal::{Out, note};
use space_model::job::file_name::encode;
use space_model::slurm::{COMMANDS, RUN_SCRIPT};
use std::path::Path;

/// Clients choose their options by this version, which is the one that the tests compare with.
const VERSION: &str = concat!("slurm 22.05.8 (Jobspace ", env!("CARGO_PKG_VERSION"), ")");
const CLUSTER: &str = "jobspace";
/// The default partition, which has all takers.
const ALL: &str = "all";

/// Returns the exit status.
async fn run(command: &str, words: &[String]) -> Result<i32> {
    let out = &mut Out::default();
    let done = match command {
        RUN_SCRIPT => return job::run_script(words).await,
        "srun" => return job::srun(words).await,
        "sbatch" => return submit::sbatch(words).await,
        "squeue" => status::squeue(words, out).await,
        "sacct" => status::sacct(words, out).await,
        "scancel" => status::scancel(words).await,
        "scontrol" => status::scontrol(words, out).await,
        "sinfo" => status::sinfo(words, out).await,
        _ => status::sacctmgr(words, out),
    };
    out.flush().and(done).map(|()| 0)
}

/// If this program was started as one of Slurm's commands, or to run a submitted script, does that and exits.
pub fn run_if_invoked() {
    let mut words = std::env::args_os().peekable();
    let program = words.next().unwrap_or_default();
    let name = Path::new(&program).file_name().unwrap_or_default();
    let command = match COMMANDS.into_iter().find(|command| name == *command) {
        Some(command) => command,
        None if words.next_if(|word| word == RUN_SCRIPT).is_some() => RUN_SCRIPT,
        None => return,
    };
    let words: Vec<String> = words.map(|word| encode(&word)).collect();
    let outcome = install::pass_to_real_slurm(command).and_then(|()| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        // Dropping the runtime would wait for blocked reads.
        std::mem::ManuallyDrop::new(runtime.within("no runtime can be started")?)
            .block_on(run(command, &words))
    });
    std::process::exit(outcome.unwrap_or_else(|failure| {
        let name = if command == RUN_SCRIPT { "slurmstepd" } else { command };
        failure.message.lines().for_each(|line| note(format_args!("{name}: error: {line}")));
        if failure.exit == Exit::PipeClosed { failure.exit as i32 } else { 1 }
    }))
}

fn host_name() -> String {
    let system = rustix::system::uname();
    short_name(&system.nodename().to_string_lossy()).into()
}

/// Slurm names a node by its host name without the domain.
fn short_name(host: &str) -> &str {
    host.split('.').next().unwrap_or(host)
}

fn user_name() -> String {
    let id = nix::unistd::getuid();
    nix::unistd::User::from_uid(id).ok().flatten().map_or_else(|| id.to_string(), |user| user.name)
}
