//! Stages a job's input files in and its output files out. Errors are messages for the job's owner.

mod buckets;
mod cache;
mod cached;
mod hosts;
mod inputs;
mod listing;
mod outputs;
mod packing;
mod path_policy;
mod places;
mod staged;
mod uris;
mod web;

pub use cache::Cache;
pub use cached::Cached;
pub use inputs::stage_in;
pub use listing::{OutputFiles, resolve};
pub use outputs::{FOLDER_GONE, stage_out};
pub use path_policy::{PathPolicy, ProtectedPaths, Rights};
pub use places::{JobPaths, temporary_name};
pub use staged::Staged;
pub use uris::Uris;

use space_client::Backoff;
use std::time::Duration;

/// How many files of one job are transferred at the same time.
pub const AT_ONCE: usize = 8;

/// Retries a transfer for as long as the server is unreachable or full, so that an outage does not fail jobs.
pub async fn retry_through_outage<T, F: Future<Output = space_client::Result<T>>>(
    transfer: impl Fn() -> F,
) -> Result<T, String> {
    let mut backoff = Backoff::up_to(Duration::from_secs(10));
    let mut damaged = 0;
    loop {
        match transfer().await {
            // Retry these too, since somebody may fix a proxy, a certificate or a token meanwhile.
            Err(error)
                if error.is_transient()
                    || error.is_from_the_way()
                    || matches!(error.status(), Some(401 | 507)) =>
            {
                tracing::warn!("{error}; trying again")
            }
            Err(space_client::Error::BadReply(_)) if damaged < 2 => damaged += 1,
            done => return done.map_err(|error| error.to_string()),
        }
        tokio::time::sleep(backoff.pause()).await;
    }
}
