//! Makes sure that a wait stays with the batch that it started on. Restoring an older backup reuses batch numbers, so a batch
//! is identified by its creation time as well.

use crate::{BatchStatus, Client, Error, Id, Result, Timestamp};
use space_model::id::NUMBER_REUSED;
use space_model::wire::Problem;
use std::time::Duration;

/// A request with this wait is answered at once, but is still retried through an outage, like every waiting request.
pub(crate) const SHORTEST_WAIT: Duration = Duration::from_millis(1);

fn gone(id: &Id, why: &str) -> Error {
    let (kind, title, status) = (Problem::type_named("not-found"), "Not Found".into(), 404);
    let detail = format!("{}{id} is gone: {why}", if matches!(id, Id::Batch(_)) { "batch " } else { "" });
    Error::Refused(message!(Problem { kind, title, status, detail }))
}

/// The error for a cursor from before a restore.
pub(crate) fn results_changed(id: &Id) -> Error {
    let (kind, title, status) = (Problem::type_named("conflict"), "Conflict".into(), 409);
    let detail = format!(
        "the server was restored from a backup, so the results of batch {id} may differ from those read so far; read them anew"
    );
    Error::Refused(message!(Problem { kind, title, status, detail }))
}

impl Client {
    /// A client that is pinned to this batch. Its calls for the status and results, and its changes, fail if the number now belongs to another batch.
    pub fn following(&self, batch: &BatchStatus) -> Self {
        Self { batch_created: Some(batch.created), ..self.clone() }
    }

    /// Returns the status without waiting for the jobs, but keeps retrying through a server outage.
    pub async fn status_through_outage(&self, id: Id) -> Result<BatchStatus> {
        self.status_within(id, SHORTEST_WAIT).await
    }

    /// Returns `reply`, or a 404 error if the batch that this client follows was deleted or replaced.
    pub(crate) fn check_same_batch<T>(
        &self,
        id: &Id,
        reply: Result<T>,
        created: impl Fn(&T) -> Option<Timestamp>,
    ) -> Result<T> {
        let Some(followed) = self.batch_created else { return reply };
        match reply {
            Ok(reply) if created(&reply).is_some_and(|created| created != followed) => {
                Err(gone(id, NUMBER_REUSED))
            }
            Err(Error::Refused(problem)) if problem.is_ours() && problem.status == 404 => {
                Err(gone(id, &problem.detail))
            }
            reply => reply,
        }
    }
}
