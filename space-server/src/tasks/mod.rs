//! Runs the background tasks, which do the I/O that the spaces' state machines cannot do themselves.

mod collector;
mod webhooks;
mod workflow_io;

pub use webhooks::Webhooks;

use crate::http::App;
use std::sync::Arc;

/// Runs for ever.
pub async fn run(app: &Arc<App>) {
    tokio::join!(collector::run(app), workflow_io::run(app), webhooks::run(app));
}
