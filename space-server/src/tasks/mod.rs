//! Runs the background tasks, which do the I/O that the spaces' state machines cannot do themselves.

mod collector;
mod webhooks;
mod workflow_io;

pub use collector::collect_now;
pub use webhooks::Webhooks;

use crate::registry::Registry;
use std::sync::Arc;

/// Runs for ever.
pub async fn run(registry: &Arc<Registry>, webhooks: &Webhooks) {
    tokio::join!(collector::run(registry), workflow_io::run(registry), webhooks::run(registry, webhooks));
}
