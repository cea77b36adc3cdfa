//! Offers one typed call for each thing that a user can do, to any front end.
//!
//! A front end identifies its caller with [`Service::authenticate`], and asks for a permission with
//! [`Service::authorize`], which checks the caller's role and rate limits. The calls are methods of the
//! [`Authorized`] that it gets back, and each exists only for the permission that it needs.
//!
//! ```no_run
//! # use space_server::service::{Credentials, Service, can};
//! # async fn example(service: std::sync::Arc<Service>, token: &str) -> Result<(), space_server::Error> {
//! let identity = service.authenticate(Credentials::token(token)).await?;
//! let wait = std::time::Duration::from_secs(30);
//! let caller = service.authorize::<can::View>(identity, Some("main"), wait)?;
//! println!("{}", caller.batch_status("last".parse()?).await?.summary());
//! # Ok(()) }
//! ```

mod accounts;
mod admission;
mod archive;
mod audit;
mod backup;
mod batches;
mod call_rows;
mod calls;
mod control;
mod data;
mod downloads;
mod health;
mod history;
mod incidents;
mod input;
mod jobs;
mod kept_files;
mod leases;
mod limits;
mod metrics;
mod permission;
mod quotes;
mod rate_limiter;
mod spaces;
mod state;
mod stored_files;
mod submission;
mod takers;
#[cfg(test)]
mod tests;
mod tuples;
mod uploads;
mod watch;

pub use crate::auth::{Credentials, Identity, Secret};
pub use admission::{Admission, Authorized, Idempotency};
pub use audit::Audit;
pub use downloads::{Chunks, Download};
pub use history::{EventFilter, Report};
pub use jobs::{JobOutput, OutputStream};
pub use leases::OutputSlot;
pub use permission::{Class, Permission, Right, Rule, can};
pub use rate_limiter::BodyPermit;
pub(crate) use rate_limiter::RateLimiter;
pub use spaces::SpaceSettings;
pub use state::Service;
pub use submission::Submission;
pub use tuples::{TakeOptions, WriteOptions, render_tuple};
pub use uploads::UploadOptions;
pub use watch::Watcher;
