//! Keeps history for people to look at, and announces finished batches. No decision of the server depends on it.

mod digest;
mod events;
mod failures;
mod timeline;
mod trend;
mod webhook_outbox;

pub use digest::{Digest, Digests};
pub use events::{Remark, Wanted, list_events, remark_on};
pub use trend::Trends;
pub use webhook_outbox::{Failure, PendingWebhook, WebhookOutbox};
