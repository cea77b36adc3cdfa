//! Asks the batch system when a job with a range of processes would start at several widths, and picks the earliest finish.

use super::direct::request_for;
use super::scheduler::BatchError;
use super::{Cluster, forecast};
use crate::os::account::Account;
use crate::site::Forecast;
use space_model::spec::{Offer, Tuned, Tuning};
use space_model::wire::Assignment;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;

/// The most ids of jobs that are remembered as not to be tuned again.
const REMEMBERED: usize = 1000;

/// Held from a job's first question until its submission, so that the next job's answers allow for it.
pub type Turn = OwnedMutexGuard<()>;

#[derive(Default)]
pub struct Tuner {
    turns: Arc<tokio::sync::Mutex<()>>,
    /// The jobs whose reduced request has failed. One that was refused comes back with the same attempt number.
    failed: Mutex<VecDeque<String>>,
}

impl Tuner {
    fn failed(&self) -> MutexGuard<'_, VecDeque<String>> {
        self.failed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note_failure(&self, job: &Assignment) {
        let mut failed = self.failed();
        failed.truncate(REMEMBERED - 1);
        failed.push_front(job.id.clone());
    }
}

/// None if the job is not to be tuned, or the batch system gives no answer.
pub async fn tune(
    cluster: &Cluster,
    job: &Assignment,
    (offer, account): (&Offer, Option<&Account>),
) -> Option<(Tuned, Option<Turn>)> {
    let (site, client) = (&cluster.site, &cluster.client);
    if !site.batch.tune || cluster.tuner.failed().contains(&job.id) {
        return None;
    }
    let allowed = site.batch.time.map(|time| time.saturating_sub(site.grace() + Tuned::MARGIN));
    let limit = job.spec.needs().time.into_iter().chain(site.limits.time).min().or(allowed);
    let mut tuning = Tuning::new(job, offer, limit)?;
    // A submission may be retried for hours, and must not hold up other accounts' jobs.
    let turn = timeout(site.batch.poll, cluster.tuner.turns.clone().lock_owned()).await.ok();
    let is_own = matches!(site.batch.forecast, Forecast::Own(_));
    let asking = async {
        while let Some(tuned) = tuning.next_request()
            && client.has_calls_to_spare().await
        {
            let request = request_for(cluster, job, offer, Some(tuned));
            match forecast::wait(client, site, &request, account).await {
                Ok(Some(wait)) => tuning.note_wait(wait),
                // The batch system would not take this width, but may take another.
                Err(BatchError::Refused(_) | BatchError::QueueFull(_)) if is_own => {}
                Err(error) => {
                    return tracing::warn!(job = job.id, "the forecast of its start failed: {error}");
                }
                Ok(None) => return,
            }
        }
    };
    timeout(site.batch.timeout, asking).await.ok();
    let tuned = tuning.choice()?;
    let seconds = tuned.time.map(|time| time.as_secs());
    tracing::info!(job = job.id, processes = tuned.processes, seconds, "its request is tuned");
    Some((tuned, turn))
}
