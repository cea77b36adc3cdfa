//! Starts and stops the jobs' processes from a small helper process, the spawner.
//!
//! The spawner is this program, executed again. It has one thread, so it can `vfork`. It is a subreaper, so no descendant escapes
//! it, and it kills them all when the taker's socket closes.

mod answers;
mod capture;
mod channel;
mod containers;
mod folders;
mod handle;
mod job_folders;
mod launch;
mod leftovers;
mod pinning;
mod process;
mod protocol;
mod supervisor;
mod usage;
mod workers;

pub use handle::Spawner;
pub use protocol::Settings;

use protocol::NAME;

/// If this process was started as a taker's spawner, does that work and exits. Otherwise returns.
pub fn serve_if_spawner() {
    if std::env::args_os().next().is_some_and(|name| name == NAME) {
        let served = supervisor::serve().inspect_err(|error| eprintln!("{NAME}: {error}"));
        std::process::exit(served.is_err().into());
    }
}
