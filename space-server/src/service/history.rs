//! Reads a space's history, and a batch's failures, timeline and report.

use super::admission::Authorized;
use super::input::{above_zero, page_size, start_of};
use super::permission::can;
use crate::blocking::blocking;
use space_core::error::{Result, refuse};
use space_core::jobs::{Filter, Wanted};
use space_core::state_machine::{GetFailures, GetHistory, GetTimeline, GetTrend};
use space_model::id::Id;
use space_model::job::{JobInfo, Outcome};
use space_model::wire::{Failures, History, Timeline, Trend};
use std::time::Duration;

/// A report lists the first this many jobs, plus up to this many failed ones.
const REPORTED: usize = 1_000;

#[derive(Default)]
pub struct EventFilter {
    pub after: u64,
    pub since: Option<Duration>,
    pub batch: Option<Id>,
    /// Leaves out the jobs' changes of Status.
    pub notable: bool,
    /// Returns the latest events instead of the earliest.
    pub latest: bool,
    pub max: Option<usize>,
}

/// A page about one batch that needs no server.
pub struct Report {
    pub batch: u64,
    pub html: String,
}

fn whole_batch(id: Id) -> Result<Id> {
    match id {
        Id::Batch(_) | Id::Last => Ok(id),
        _ => {
            refuse!(Invalid, "this is kept for whole batches, and {id} is not a batch; name one, such as 12")
        }
    }
}

impl Authorized<can::View> {
    pub async fn events(&self, filter: EventFilter) -> Result<History> {
        let EventFilter { after, since, batch, notable, latest, max } = filter;
        let wanted =
            Wanted { after, since: start_of(since)?, batch: None, notable, latest, max: page_size(max)? };
        self.ask(GetHistory(wanted, batch)).await
    }

    /// The jobs by Status over time, by default for the last ten minutes.
    pub async fn trend(&self, since: Option<Duration>) -> Result<Trend> {
        self.ask(GetTrend(above_zero("since", since)?.unwrap_or(Duration::from_secs(600)))).await
    }

    pub async fn failures(&self, id: Id) -> Result<Failures> {
        self.ask(GetFailures(id)).await
    }

    pub async fn timeline(&self, id: Id) -> Result<Timeline> {
        self.ask(GetTimeline(whole_batch(self.numbered(id).await?)?)).await
    }

    async fn reported_jobs(
        &self,
        batch: u64,
        outcome: Option<Outcome>,
    ) -> Result<impl Iterator<Item = JobInfo> + use<>> {
        let filter = Filter { outcome, ..Filter::default() };
        let page = self.jobs(Some(Id::Batch(batch)), filter, None, Some(REPORTED)).await?;
        Ok(page.jobs.into_iter().map(|view| {
            let mut job = view.info;
            (job.history, job.files) = Default::default();
            job.contents_mut().for_each(|content| content.data = None);
            job
        }))
    }

    pub async fn report(&self, id: Id) -> Result<Report> {
        let status = self.status_now(whole_batch(self.numbered(id).await?)?).await?;
        let (batch, space) = (status.batch, self.space_name.clone());
        let failures = self.failures(Id::Batch(batch)).await?.groups;
        let timeline = self.timeline(Id::Batch(batch)).await?;
        let steps = self.steps(Id::Batch(batch), 0, None).await?;
        let mut jobs: Vec<_> = self.reported_jobs(batch, None).await?.collect();
        let last = jobs.last().map_or(0, |job| job.index);
        jobs.extend(self.reported_jobs(batch, Some(Outcome::Failed)).await?.filter(|job| job.index > last));
        blocking(move || {
            let summary = format!("Batch {batch}: {}", status.summary());
            let data = serde_json::json!({
                "space": space, "made": jiff::Timestamp::now(), "status": status, "failures": failures,
                "timeline": timeline, "steps": steps, "jobs": jobs,
            });
            Ok(Report { batch, html: crate::web::report(&summary, &data) })
        })
        .await
    }
}
