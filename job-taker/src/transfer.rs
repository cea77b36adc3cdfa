//! The rules for all file transfers to and from the server: how many run at once, and when they are retried.

use crate::link::Meter;
use space_client::{Backoff, Client};
use space_model::wire::StoredFile;
use std::path::Path;
use std::time::Duration;

/// How many files of one job are transferred at the same time.
pub const AT_ONCE: usize = 8;

/// Retries a transfer for as long as the server is unreachable or full, so that an outage does not fail jobs.
pub async fn retry_through_outage<T, F: Future<Output = space_client::Result<T>>>(
    transfer: impl Fn() -> F,
) -> space_client::Result<T> {
    let mut backoff = Backoff::up_to(Duration::from_secs(10));
    let mut damaged = 0;
    loop {
        match transfer().await {
            // Retry these too, since somebody may fix a proxy, a certificate or a token meanwhile.
            Err(error)
                if error.is_transient()
                    || error.is_specific_to_url()
                    || matches!(error.status(), Some(401 | 507)) =>
            {
                tracing::warn!("{error}; trying again")
            }
            Err(space_client::Error::BadReply(_)) if damaged < 2 => damaged += 1,
            done => return done,
        }
        tokio::time::sleep(backoff.pause()).await;
    }
}

/// Uploads a file, and measures the link by it.
pub async fn upload(
    client: &Client,
    meter: &Meter,
    path: &Path,
    hash: Option<&str>,
) -> space_client::Result<StoredFile> {
    let transfer = meter.begin();
    client.upload(path, hash).await.inspect(|stored| transfer.finish(stored.size))
}
