//! Where a job's program runs: under the spawner on this machine, or in a batch job of its own.

use super::messages::{Launch, Update};
use crate::error::JobError;
use crate::os::processes::FileId;
use crate::staging::Staged;
use futures_util::future::BoxFuture;
use space_client::Stream;
use space_model::spec::Tuned;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use tokio::sync::mpsc;

pub type Staging<'a> = BoxFuture<'a, Result<Staged, JobError>>;

/// Runs jobs' programs. In all methods, `run` is the number from the job's [`Launch`].
pub trait Backend: Send + Sync {
    /// Whether the program runs in a batch job. That outlives the taker, and has its `TMPDIR` and epilogue on a compute node.
    fn is_remote(&self) -> bool {
        false
    }

    /// Where the job's own folder is to be.
    fn folder(&self, run: u64) -> PathBuf;

    /// Where a parallel job finds the list of its hosts, if it gets one.
    fn hostfile(&self) -> Option<PathBuf> {
        None
    }

    /// What was picked for a job with a range of processes, once it is staged. None means all that the site allows.
    fn tuned(&self) -> Option<Tuned> {
        None
    }

    /// Stages the inputs by awaiting `staging`, unless an earlier taker has already done so.
    fn stage<'a>(&'a self, staging: Staging<'a>) -> Staging<'a> {
        staging
    }

    /// Removes what is kept for a restarted taker to adopt the job.
    fn discard(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// The updates end early if the back end breaks.
    fn launch(&self, launch: Launch) -> mpsc::UnboundedReceiver<Update>;

    /// Hands the job back, unless it has started.
    fn withdraw(&self, run: u64);

    /// Ends all of a job's processes: SIGTERM first, and SIGKILL after the grace period.
    fn stop(&self, run: u64);

    /// Writes the job's output to files from now on, however small it is.
    fn spill(&self, run: u64);

    /// Opens the file of an output stream that is large or was spilled. This method and the next one block.
    fn open_stream(&self, run: u64, stream: Stream) -> io::Result<File>;

    /// The files that the job with this first process has open for writing.
    fn being_written(&self, process: u32) -> Vec<FileId>;
}
