//! `space parallel`, which has the command line of GNU parallel.
//!
//! `arguments` and `options` read the command line, and `input/` makes jobs of it. `local/` or `remote` runs them, and tells
//! `run` of each one that ends. That decides whether to go on, and has `output/` print and record the job.

mod arguments;
mod buffer;
mod halt;
mod input;
mod local;
mod options;
mod output;
mod refusals;
mod remote;
mod run;
mod shell;
mod signals;
mod template;
mod units;

pub use arguments::parse;
pub use options::Options;

use crate::failure::{Exit, Failure, Result, usage};
use crate::terminal::note;
use crate::verbs::Context;
use input::Jobs;
use run::Run;
use shell::Shell;

/// The exit status for our own errors. Lower ones count failed jobs.
const ERROR_STATUS: i32 = 255;

fn say(message: impl std::fmt::Display) {
    note(format_args!("space parallel: {message}"));
}

fn exit_with(failure: Failure) -> ! {
    if !failure.message.is_empty() {
        say(&failure.message);
    }
    std::process::exit(if failure.exit == Exit::PipeClosed { failure.exit as i32 } else { ERROR_STATUS })
}

impl Options {
    /// Runs the jobs and exits. Threads that still wait for input are not joined.
    pub async fn run(self, context: &Context) -> Result {
        match self.exit_status(context).await {
            Ok(status) => std::process::exit(status),
            Err(failure) => exit_with(failure),
        }
    }

    async fn exit_status(self, context: &Context) -> Result<i32> {
        if context.json {
            usage!(
                "--json does not apply, since the output is the jobs' own; --joblog FILE records each job"
            );
        } else if context.connect.is_given() && !self.remote {
            usage!("a server or space is named, but the jobs would run here; add --remote");
        }
        self.check()?;
        let shell = Shell::of_caller();
        match (self.dry_run, self.remote) {
            (true, _) => output::dry_run(&self, Jobs::open(&self, &shell, local::slots(&self))?).map(|()| 0),
            (false, true) => remote::run(self, shell, &context.connect).await,
            (false, false) => local::run(self, shell).await,
        }
    }
}
