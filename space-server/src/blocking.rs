//! Moves blocking and slow work away from the threads that serve requests.

use space_core::error::{Error, Kind, Result, stopping};

/// The error for a panic, whose message the panic handler has logged.
pub fn internal_error() -> Error {
    Kind::Internal.because("an internal error; the log has its cause")
}

/// Runs work on tokio's blocking pool.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| if error.is_panic() { internal_error() } else { stopping() })?
}

/// Runs small work inline and large work with [`blocking`]. Switching threads costs more than parsing or
/// rendering a few kilobytes.
pub async fn blocking_if_large<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if bytes < 32 << 10 { work() } else { blocking(work).await }
}
