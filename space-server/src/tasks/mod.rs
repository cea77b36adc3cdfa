//! The work that spaces call for, and that their state machines cannot do themselves.

mod collector;
mod webhooks;
mod workflow_io;

pub use webhooks::Webhooks;

use crate::http::App;
use std::sync::Arc;

/// Never ends.
pub async fn run(app: &Arc<App>) {
    tokio::join!(collector::run(app), workflow_io::run(app), webhooks::run(app));
}
