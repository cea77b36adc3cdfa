//! The same client for programs that are not `async`. Do not call it from inside a Tokio runtime.

use crate::{
    Access, Account, AuditEntry, BatchOptions, BatchStatus, Content, Data, Error, Event, Explanation,
    Finished, Hints, Id, JobFilter, JobInfo, JobResult, JobSpec, LiveOutput, NewToken, Query, Quota, Quotas,
    Rerun, Result, SpaceInfo, StoredFile, Stream, TakerInfo, TokenInfo, Tuple, WaitingGroup, WriteOptions,
    submission,
};
use futures_util::StreamExt;
use std::io::{self, Write};
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::runtime::Runtime;

/// A connection to one space. Its methods are those of [`crate::Client`].
#[derive(Clone)]
pub struct Client {
    client: crate::Client,
    /// Its thread renews leases while the caller works.
    runtime: Arc<Runtime>,
}

/// Items that arrive one by one. The iterator ends after an error.
pub struct Items<T> {
    items: crate::Items<T>,
    runtime: Arc<Runtime>,
}

impl<T> Iterator for Items<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        self.runtime.block_on(self.items.next())
    }
}

macro_rules! delegate {
    (calls: $(fn $name:ident($($argument:ident: $kind:ty),*) -> $output:ty;)*) => {$(
        #[doc = concat!("See [`crate::Client::", stringify!($name), "`].")]
        pub fn $name(&self, $($argument: $kind),*) -> Result<$output> {
            self.runtime.block_on(self.client.$name($($argument),*))
        }
    )*};
    (streams: $(fn $name:ident($($argument:ident: $kind:ty),*) -> $item:ty;)*) => {$(
        #[doc = concat!("See [`crate::Client::", stringify!($name), "`].")]
        pub fn $name(&self, $($argument: $kind),*) -> Items<$item> {
            Items { items: self.client.$name($($argument),*), runtime: self.runtime.clone() }
        }
    )*};
}

impl Client {
    /// See [`crate::Client::new`].
    pub fn new(access: Access) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        Ok(Self {
            client: crate::Client::new(access)?,
            runtime: Arc::new(runtime.map_err(|error| Error::Local(error.to_string()))?),
        })
    }

    /// See [`crate::Client::discover`].
    pub fn discover() -> Result<Self> {
        Self::new(Access::discover()?)
    }

    /// See [`crate::Client::call`].
    pub fn call<T: serde::de::DeserializeOwned>(
        &self,
        name: &str,
        arguments: impl serde::Serialize,
    ) -> Result<T> {
        self.runtime.block_on(self.client.call(name, arguments))
    }

    /// See [`crate::Client::in_space`].
    pub fn in_space(&self, name: &str) -> Result<Self> {
        Ok(Self { client: self.client.in_space(name)?, runtime: self.runtime.clone() })
    }

    /// See [`crate::Client::with_patience`].
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { client: self.client.with_patience(patience), ..self }
    }

    delegate! { calls:
        fn ready(url: Option<&str>) -> ();
        fn submit(jobs: impl IntoIterator<Item = JobSpec>) -> BatchStatus;
        fn submit_with(options: &BatchOptions, jobs: impl IntoIterator<Item = JobSpec>) -> BatchStatus;
        fn submit_workflow(options: &BatchOptions, workflow: crate::Workflow) -> BatchStatus;
        fn submit_from(options: &submission::JobOptions, context: &submission::Context) -> BatchStatus;
        fn append(id: impl Into<Id>, key: Option<&str>, jobs: impl IntoIterator<Item = JobSpec>) -> BatchStatus;
        fn close(id: impl Into<Id>) -> BatchStatus;
        fn steps(id: impl Into<Id>) -> crate::StepList;
        fn status(id: impl Into<Id>) -> BatchStatus;
        fn status_within(id: impl Into<Id>, timeout: Duration) -> BatchStatus;
        fn wait(id: impl Into<Id>) -> BatchStatus;
        fn wait_any(ids: impl IntoIterator<Item: Into<Id>>) -> (Id, BatchStatus);
        fn job(id: impl Into<Id>) -> JobInfo;
        fn failures(id: impl Into<Id>) -> Vec<crate::FailureGroup>;
        fn report(id: impl Into<Id>) -> String;
        fn dashboard_link(id: Option<Id>) -> String;
        fn cancel(id: impl Into<Id>) -> u64;
        fn cancel_unstarted(id: impl Into<Id>) -> u64;
        fn hold(id: impl Into<Id>) -> u64;
        fn release_held(id: impl Into<Id>) -> u64;
        fn retry(id: impl Into<Id>, how: &Rerun) -> u64;
        fn set_goal(id: impl Into<Id>, goal: &crate::Goal) -> u64;
        fn purge(id: impl Into<Id>) -> u64;
        fn spec(id: impl Into<Id>) -> JobSpec;
        fn spec_as_run(id: impl Into<Id>) -> JobSpec;
        fn table(id: impl Into<Id>) -> crate::result_table::ResultTable;
        fn why(id: impl Into<Id>) -> Vec<WaitingGroup>;
        fn takers() -> Vec<TakerInfo>;
        fn incidents() -> Vec<crate::Incident>;
        fn request_remedy(name: &str, remedy: &str) -> u64;
        fn services() -> Vec<crate::OfferedService>;
        fn service(name: &str) -> crate::Service;
        fn check_call(service: &crate::Service, arguments: impl serde::Serialize, context: &submission::Context) -> crate::CheckedCall;
        fn limits() -> Vec<crate::ResourceUse>;
        fn set_limit(name: &str, amount: crate::Amount) -> ();
        fn remove_limit(name: &str) -> ();
        fn stop_taker(name: &str, stop: crate::Stop) -> u64;

        fn put_file(path: impl AsRef<Path>) -> StoredFile;
        fn put_bytes(bytes: impl Into<bytes::Bytes>) -> StoredFile;
        fn bytes(content: Option<&Content>) -> Vec<u8>;
        fn live_output(id: impl Into<Id>, stream: Stream, offset: u64) -> LiveOutput;
        fn source_of(id: impl Into<Id>, path: Option<&str>) -> Data;
        fn keep_data(data: &Data) -> ();
        fn data(name: &str) -> Data;
        fn data_list() -> Vec<Data>;
        fn remove_data(name: &str) -> ();

        fn write(document: impl AsRef<str>) -> String;
        fn write_value(value: &impl serde::Serialize) -> String;
        fn write_all(documents: impl IntoIterator<Item: AsRef<str>>, options: WriteOptions) -> Vec<String>;
        fn read(query: &Query) -> Vec<Tuple>;
        fn take(query: &Query) -> Vec<Tuple>;
        fn count(query: &Query) -> u64;
        fn explain(query: &Query) -> (u64, Explanation);
        fn renew(token: &str) -> ();
        fn release(token: &str) -> ();
        fn complete(token: &str, documents: impl IntoIterator<Item: AsRef<str>>) -> Vec<String>;
        fn finish_job(token: &str, result: &JobResult) -> ();

        fn spaces() -> Vec<SpaceInfo>;
        fn info() -> SpaceInfo;
        fn create_space(hints: Option<&Hints>) -> SpaceInfo;
        fn share_space(shared: bool) -> SpaceInfo;
        fn set_policy(name: &str) -> SpaceInfo;
        fn usage() -> Vec<crate::SiteUsage>;
        fn delete_space() -> ();

        fn account(user: Option<&str>) -> Account;
        fn create_token(token: &NewToken) -> TokenInfo;
        fn tokens() -> Vec<TokenInfo>;
        fn revoke_token(name: &str) -> ();
        fn replace_admin_token() -> TokenInfo;
        fn quotas() -> Quotas;
        fn set_quota(user: &str, quota: &Quota) -> ();
    }

    delegate! { streams:
        fn audit(since: Option<Duration>, user: Option<&str>) -> AuditEntry;
        fn events(filter: &crate::EventFilter) -> crate::HistoryEvent;
        fn batches() -> BatchStatus;
        fn batches_named(name: &str) -> BatchStatus;
        fn results(batch: u64, after: u64) -> Finished;
        fn results_in_order(id: impl Into<Id>, after: u64) -> Finished;
        fn jobs(filter: &JobFilter) -> JobInfo;
    }

    /// See [`crate::Client::copy`].
    pub fn copy(&self, content: Option<&Content>, sink: &mut impl Write) -> Result<()> {
        self.runtime.block_on(self.client.copy(content, &mut Sink(sink)))
    }

    /// See [`crate::Client::watch`].
    pub fn watch(&self, query: &Query, after: Option<u64>) -> Result<Items<Event>> {
        Ok(Items {
            items: self.runtime.block_on(self.client.watch(query, after))?,
            runtime: self.runtime.clone(),
        })
    }

    /// See [`crate::Client::lease`].
    pub fn lease(&self, query: &Query) -> Result<Vec<Lease>> {
        let leases = self.runtime.block_on(self.client.lease(query))?.into_iter();
        Ok(leases
            .map(|lease| Lease {
                tuple: lease.tuple().clone(),
                lease: Some(lease),
                runtime: self.runtime.clone(),
            })
            .collect())
    }
}

/// A leased tuple. The lease is renewed while this lives, and dropping it waits for its release.
pub struct Lease {
    tuple: Tuple,
    lease: Option<crate::Lease>,
    runtime: Arc<Runtime>,
}

impl Lease {
    /// See [`crate::Lease::tuple`].
    pub fn tuple(&self) -> &Tuple {
        &self.tuple
    }

    /// See [`crate::Lease::is_lost`].
    pub fn is_lost(&self) -> bool {
        self.lease.as_ref().is_none_or(crate::Lease::is_lost)
    }

    fn settle<T: Default>(&mut self, how: impl AsyncFnOnce(crate::Lease) -> Result<T>) -> Result<T> {
        self.lease.take().map_or(Ok(T::default()), |lease| self.runtime.block_on(how(lease)))
    }

    /// See [`crate::Lease::complete`].
    pub fn complete(mut self, documents: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<String>> {
        self.settle(async |lease| lease.complete(documents).await)
    }

    /// See [`crate::Lease::finish_job`].
    pub fn finish_job(mut self, result: &JobResult) -> Result<()> {
        self.settle(async |lease| lease.finish_job(result).await)
    }

    /// See [`crate::Lease::release`].
    pub fn release(mut self) -> Result<()> {
        self.settle(crate::Lease::release)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // If the server is unreachable, the lease expires by itself.
        self.settle(async |lease| {
            Ok(tokio::time::timeout(Duration::from_secs(5), lease.release()).await.is_ok())
        })
        .ok();
    }
}

/// A blocking writer is fine here, since the future runs on the caller's own thread.
struct Sink<'a, W>(&'a mut W);

impl<W: Write> tokio::io::AsyncWrite for Sink<'_, W> {
    fn poll_write(mut self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Ready(self.0.write(bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.0.flush())
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(context)
    }
}
