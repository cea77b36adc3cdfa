//! Renews, releases and completes leases, either by token or through a guard that renews itself.

use crate::transport::Call;
use crate::tuples::envelope;
use crate::{Client, Error, Query, Result, Tuple};
use reqwest::Method;
use space_model::job::{Content, JobResult};
use space_model::wire::Checkpoint;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

const DEFAULT_TERM: Duration = Duration::from_secs(60);

/// A leased tuple. The lease is renewed while this lives, and released when it is dropped. If
/// the program ends first, the tuple comes back when the term is over.
pub struct Lease {
    client: Client,
    tuple: Tuple,
    /// None once the lease has been completed or released.
    token: Option<String>,
    renewing: JoinHandle<()>,
    runtime: Handle,
}

impl Client {
    /// Takes the best matches under leases. The term is one minute unless the query sets another.
    pub async fn lease(&self, query: &Query) -> Result<Vec<Lease>> {
        let tuples = self.take(&query.clone().lease(query.lease.unwrap_or(DEFAULT_TERM))).await?;
        tuples.into_iter().map(|tuple| Lease::guard(self.clone(), tuple)).collect()
    }

    /// Renews a lease for a full term. This and the calls below fail with status 409 if the lease is no longer valid.
    pub async fn renew(&self, token: &str) -> Result<()> {
        self.send(Call::post(&["leases", token, "renew"])).await.map(drop)
    }

    /// Puts a leased tuple back in its place.
    pub async fn release(&self, token: &str) -> Result<()> {
        self.send(Call::post(&["leases", token, "release"]).keyed()).await.map(drop)
    }

    /// Removes a leased tuple and writes these documents in the same step. Returns their ids.
    pub async fn complete(
        &self,
        token: &str,
        documents: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Vec<String>> {
        self.ask_for_ids(Call::post(&["leases", token, "complete"]).xml(envelope(documents)?)).await
    }

    /// Replaces the restart files that a leased job's next attempt starts from.
    pub async fn save_checkpoint(
        &self,
        token: &str,
        files: BTreeMap<String, Content>,
        (writes, seconds): (u64, Option<f64>),
    ) -> Result<()> {
        self.send(Call::new(Method::PUT, &["leases", token, "checkpoint"]).json(&message!(Checkpoint {
            files,
            writes,
            seconds
        }))?)
        .await
        .map(drop)
    }

    /// Ends a leased job's attempt. The job turns DONE, unless it is to be tried again.
    pub async fn finish_job(&self, token: &str, result: &JobResult) -> Result<()> {
        self.send(Call::post(&["leases", token, "complete"]).json(result)?).await.map(drop)
    }
}

impl Lease {
    fn guard(client: Client, tuple: Tuple) -> Result<Self> {
        let (token, term) =
            tuple.lease.clone().ok_or_else(|| Error::BadReply("the server returned no lease".into()))?;
        let (renewer, renewed) = (client.clone(), token.clone());
        let renewing = tokio::spawn(async move {
            loop {
                tokio::time::sleep(term / 3).await;
                // A request that hangs must leave time for another.
                let renewal = tokio::time::timeout(term / 3, renewer.renew(&renewed)).await;
                if matches!(renewal, Ok(Err(error)) if matches!(error.status(), Some(404 | 409)) && !error.is_specific_to_url())
                {
                    return;
                }
            }
        });
        Ok(Self { client, tuple, token: Some(token), renewing, runtime: Handle::current() })
    }

    /// The leased tuple.
    pub fn tuple(&self) -> &Tuple {
        &self.tuple
    }

    /// Whether the server has said that the lease is no longer current, so that work on it is in vain.
    pub fn is_lost(&self) -> bool {
        self.renewing.is_finished()
    }

    fn token(&self) -> &str {
        self.token.as_deref().unwrap_or_default()
    }

    /// Removes the tuple and writes these documents in the same step. Returns their ids.
    pub async fn complete(mut self, documents: impl IntoIterator<Item: AsRef<str>>) -> Result<Vec<String>> {
        let ids = self.client.complete(self.token(), documents).await?;
        self.token = None;
        Ok(ids)
    }

    /// See [`Client::finish_job`].
    pub async fn finish_job(mut self, result: &JobResult) -> Result<()> {
        self.client.finish_job(self.token(), result).await?;
        self.token = None;
        Ok(())
    }

    /// Puts the tuple back, and returns once that is done.
    pub async fn release(mut self) -> Result<()> {
        let token = self.token.take().unwrap_or_default();
        self.client.release(&token).await
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewing.abort();
        if let Some(token) = self.token.take() {
            let client = self.client.clone();
            self.runtime.spawn(async move { client.release(&token).await });
        }
    }
}
