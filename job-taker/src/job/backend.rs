//! Where a job's program runs: under the spawner on this machine, or in a batch job of its own.

use crate::spawner::{Launch, Update};
use space_client::Stream;
use std::fs::File;
use std::io;
use tokio::sync::mpsc;

/// Runs jobs' programs. In all methods, `run` is the number from the job's [`Launch`].
pub trait Backend: Send + Sync {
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

    /// The inodes that the job with this first process has open for writing.
    fn being_written(&self, process: u32) -> Vec<u64>;
}
