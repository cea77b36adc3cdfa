//! The job taker: it pulls the jobs that its site allows from a space, runs them and reports the results.
//!
//! It makes only outgoing connections, unless it is a relay. A program that embeds it must call [`serve_if_spawner`] first in
//! `main`.

mod check;
mod cluster;
mod fuzzing;
mod host;
mod job;
mod relay;
mod site;
mod spawner;
mod staging;
mod state;
mod stored;
mod taker;

pub use check::{Finding, check};
#[doc(hidden)]
pub use cluster::inside;
#[doc(hidden)]
pub use fuzzing::{read_as_every_batch_system, read_as_site_file};
pub use host::fingerprint::folder_fingerprint;
pub use site::{Site, site_file};
pub use space_client::Stop;
pub use spawner::serve_if_spawner;
#[cfg(feature = "simulation")]
#[doc(hidden)]
pub use state::TakerCore;
pub use taker::{run, run_in_spaces};

/// Why a taker cannot start or go on. The text names the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The site file or the machine is at fault.
    #[error("{0}")]
    Site(String),
    #[error(transparent)]
    Server(#[from] space_client::Error),
}
