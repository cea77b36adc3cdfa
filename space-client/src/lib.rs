//! The Rust client for Jobspace: submit jobs, follow their
//! results, and use the tuple space directly.
//!
//! ```no_run
//! use futures_util::TryStreamExt;
//! use space_client::{BatchOptions, Client, JobSpec};
//!
//! # async fn example() -> space_client::Result<()> {
//! let client = Client::discover()?;
//! let jobs = (1..=1000).map(|n| JobSpec::program("factor").arg(n.to_string()));
//! // Run again, this finds the same batch under its key and submits nothing twice.
//! let batch = client.submit_with(&BatchOptions::default().key("factors"), jobs).await?.batch;
//! let mut results = client.results(batch, 0);
//! while let Some(finished) = results.try_next().await? {
//!     let stdout = client.bytes(finished.job.stdout.as_ref()).await?;
//!     print!("{}", String::from_utf8_lossy(&stdout));
//!     // Store `finished.cursor`, and pass it instead of 0 to resume behind this result.
//! }
//! # Ok(())
//! # }
//! ```
//!
//! Requests are repeated by the client when the network or the server fails, under idempotency
//! keys, so none takes effect twice. [`blocking::Client`] has the same methods without `async`.
//! [`submission`] gives a program the sweeps, tables, workflow files and staging of `space submit`.

#![warn(missing_docs)]

/// Builds a wire message from the given fields. A struct literal is not allowed, as the types are `non_exhaustive`.
macro_rules! message {
    ($kind:ident { $($field:ident),* }) => {{
        let mut message = $kind::default();
        $(message.$field = $field;)*
        message
    }};
}

mod access;
mod batches;
pub mod blocking;
mod discovery;
mod error;
mod files;
mod following;
mod history;
mod inherited;
mod lease;
mod limits;
mod open_batches;
mod profiles;
mod relay;
pub mod result_table;
mod services;
pub mod shared_folders;
mod spaces;
pub mod submission;
mod takers;
mod transport;
mod trust;
mod tuples;
mod users;
mod watch;

pub use access::Access;
pub use batches::{BatchOptions, Finished, JobFilter};
pub use error::{Error, Result};
pub use files::{LiveOutput, Stream, hash_file};
pub use history::EventFilter;
#[doc(no_inline)]
pub use jiff::Timestamp;
pub use lease::Lease;
pub use open_batches::OpenBatch;
pub use profiles::Profiles;
pub use services::CheckedCall;
pub use space_model::Invalid;
pub use space_model::id::Id;
pub use space_model::job::{Attempt, Cause, Content, JobInfo, JobResult, Outcome, Status};
pub use space_model::service::{CallNeeds, Field, OfferedService, Service, Type};
pub use space_model::spec::{
    Action, Amount, Axis, Caching, Command, Creation, FileSystem, Files, Goal, Input, JobSpec, Labels, Limit,
    Output, Parallel, Range, Recovery, Requirements, Resources, Rule, Source, Values,
};
pub use space_model::wire::{
    Account, AuditEntry, BatchStatus, Data, Event, Explanation, FailureGroup, HintInfo, Hints, HistoryEvent,
    Incident, IncidentCause, NewToken, Problem, Quota, Quotas, Quote, Rerun, ResourceUse, Role, SiteUsage,
    SpaceInfo, StepList, StepStatus, Stop, StoredFile, TakerCount, TakerInfo, TakerState, TokenInfo, Usage,
    ValueCount, WaitingGroup,
};
pub use space_model::workflow::{Edge, Keep, Repeat, Step, When, Workflow};
pub use transport::{Backoff, Client};
pub use tuples::{Query, Tuple, WriteOptions, to_xml};

/// Items that arrive one by one. The stream ends after an error.
pub type Items<T> = std::pin::Pin<Box<dyn futures_util::Stream<Item = Result<T>> + Send>>;
