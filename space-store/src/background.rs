//! Lets blocking code call the async PostgreSQL and S3 clients.

use space_core::error::{Kind, Result};
use std::sync::LazyLock;
use tokio::runtime::{Builder, Runtime};

/// This runtime is separate from the one that serves requests, so that their load cannot delay a commit or a heartbeat.
static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(1).thread_name("stores").enable_all().build()
});

/// Runs the future to completion on the current thread.
pub fn wait<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = RUNTIME
        .as_ref()
        .map_err(|error| Kind::Busy.because(format!("a thread cannot be started: {error}")))?;
    let _inside = runtime.enter();
    // `unconstrained` turns off tokio's cooperative yielding, since a task that blocks here cannot yield.
    futures_executor::block_on(tokio::task::unconstrained(work))
}
