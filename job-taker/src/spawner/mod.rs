//! Starts and stops the jobs' processes from a small helper process, the spawner.
//!
//! The spawner is this program, executed again. It has one thread, so it can `vfork`. It is a subreaper, so no descendant escapes
//! it, and it kills them all when the taker's socket closes.

mod capture;
mod folders;
mod handle;
mod job_folders;
mod launch;
mod leftovers;
mod memory;
mod messages;
mod process;
mod process_tree;
mod supervisor;
mod system;

pub use handle::Spawner;
pub use messages::{Captured, Ended, Interrupted, Launch, Remains, Settings, Update};

use std::path::{Path, PathBuf};

/// A variable that only the processes of a site's wrapper have. It holds the job's working directory.
pub const WRAPPER: &str = "SPACE_WRAPPER";
/// The spawner's `argv[0]`.
const NAME: &str = "job-taker-spawner";

/// If this process was started as a taker's spawner, does that work and exits. Otherwise returns.
pub fn serve_if_spawner() {
    if std::env::args_os().next().is_some_and(|name| name == NAME) {
        let served = supervisor::serve().inspect_err(|error| eprintln!("{NAME}: {error}"));
        std::process::exit(served.is_err().into());
    }
}

/// The file that holds an output which is too large for memory, or is being followed.
pub fn spill_path(root: &Path, run: u64, stream: &str) -> PathBuf {
    root.join(format!("{run}.{stream}"))
}
