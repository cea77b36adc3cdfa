//! Prints and records what the jobs did.

mod joblog;
mod meter;
mod order;
mod printer;
mod results;

pub use joblog::Finished;
pub use meter::Meter;
pub use order::Output;
pub use results::{Place, Results};

use super::buffer::Buffer;
use super::input::Jobs;
use super::{Options, local};
use crate::failure::Result;
use std::time::{Duration, SystemTime};

/// How a job's last try ended.
pub struct Ended {
    /// 0 if a signal ended the job, and -1 if we did or if it never ran.
    pub code: i32,
    pub signal: i32,
    /// What the user is told, if the job did not end by itself.
    pub reason: Option<String>,
    /// It was cancelled at the server, so it is not recorded, and --resume runs it.
    pub is_cancelled: bool,
    pub host: String,
    pub started: SystemTime,
    pub time: Duration,
    /// The bytes of its standard input and output.
    pub sent: u64,
    pub received: u64,
    /// The standard output and error that are still to be printed.
    pub streams: [Buffer; 2],
}

impl Ended {
    /// As a shell reports it.
    pub fn status(&self) -> i32 {
        match (self.code, self.signal) {
            (0, 0) => 0,
            (0, signal) => 128 + signal,
            (code, _) => code & 0xff,
        }
    }
}

pub fn dry_run(options: &Options, mut jobs: Jobs) -> Result {
    for slot in (1..=local::slots(options)).cycle() {
        let Some(job) = jobs.next(slot)? else { break };
        printer::Printer::new(0, job.tag.as_deref()).print(&[&job.command[..], b"\n"].concat())?;
    }
    Ok(())
}
