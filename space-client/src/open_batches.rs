//! Adds jobs to a batch while it runs.

use crate::transport::Call;
use crate::{BatchOptions, BatchStatus, Client, Id, JobSpec, Result};
use serde::Serialize;
use space_model::units::{format_size, seconds};
use space_model::wire::Close;
use space_model::{invalid, limits};
use std::time::Duration;
use tokio::task::JoinHandle;

#[derive(Serialize)]
struct Jobs<'a> {
    jobs: Vec<JobSpec>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<&'a str>,
}

fn appending(id: &Id) -> Call {
    Call::post(&["batches", &id.to_string(), "jobs"])
}

impl Client {
    /// Adds jobs to an open batch, all or none. The status's `id` names them. The same jobs under the same `key` are added only
    /// once, however often and however late that is repeated.
    pub async fn append(
        &self,
        id: impl Into<Id>,
        key: Option<&str>,
        jobs: impl IntoIterator<Item = JobSpec>,
    ) -> Result<BatchStatus> {
        let call = appending(&id.into()).keyed().json(&Jobs { jobs: jobs.into_iter().collect(), key })?;
        if call.body_size() > limits::BODY_BYTES {
            let limit = format_size(limits::BODY_BYTES as u64);
            invalid!("these jobs pass the limit of {limit} for one append; append them in several parts");
        }
        self.ask(call).await
    }

    /// Declares that an open batch has all its jobs. Only [`OpenBatch::close`] can say that of a stream, so this closes one as failed.
    pub async fn close(&self, id: impl Into<Id>) -> Result<BatchStatus> {
        self.close_with(id.into(), None, false).await
    }

    pub(crate) async fn close_with(
        &self,
        id: Id,
        failure: Option<String>,
        end_of_stream: bool,
    ) -> Result<BatchStatus> {
        let call = Call::post(&["batches", &id.to_string(), "close"]).keyed();
        self.ask(call.json(&message!(Close { failure, end_of_stream }))?).await
    }

    /// Opens a batch without jobs, which the server closes as failed if this process dies or drops the handle.
    pub async fn stream(&self, options: &BatchOptions) -> Result<OpenBatch> {
        let mut options = options.clone();
        options.stream = true;
        Ok(self.keep_open(self.submit_with(&options, []).await?))
    }

    /// A handle on an open batch, which renews its lease if it is a stream.
    fn keep_open(&self, status: BatchStatus) -> OpenBatch {
        let client = self.following(&status).with_patience(Duration::MAX);
        let (renewer, id) = (client.clone(), Id::Batch(status.batch));
        let renewing = status.lease_seconds.map(|term| {
            tokio::spawn(async move {
                loop {
                    tokio::time::sleep(seconds(term / 4.0)).await;
                    // A failure shows at the next append or at the close.
                    renewer
                        .ask::<BatchStatus>(appending(&id).body("application/json", r#"{"jobs":[]}"#))
                        .await
                        .ok();
                }
            })
        });
        OpenBatch { client, status, renewing }
    }
}

/// A batch that this process is adding jobs to. A task renews its lease, so do not block the runtime's only thread.
/// Its calls wait through any outage of the server.
pub struct OpenBatch {
    client: Client,
    status: BatchStatus,
    renewing: Option<JoinHandle<()>>,
}

impl OpenBatch {
    /// The batch as it was when the handle was made.
    pub fn status(&self) -> &BatchStatus {
        &self.status
    }

    /// See [`Client::append`].
    pub async fn append(&self, jobs: impl IntoIterator<Item = JobSpec>) -> Result<BatchStatus> {
        self.client.append(self.status.batch, None, jobs).await
    }

    /// Declares that the batch has all its jobs. It fails if the batch was cut short meanwhile.
    pub async fn close(self) -> Result<BatchStatus> {
        self.client.close_with(self.status.batch.into(), None, true).await
    }

    /// Closes the batch as incomplete. It gets a last job that has FAILED with this reason, and the others go on.
    pub async fn fail(self, reason: impl ToString) -> Result<BatchStatus> {
        self.client.close_with(self.status.batch.into(), Some(reason.to_string()), true).await
    }
}

impl Drop for OpenBatch {
    fn drop(&mut self) {
        self.renewing.iter().for_each(JoinHandle::abort);
    }
}
