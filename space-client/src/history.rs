//! Fetches a space's event history, failure summaries, reports and dashboard links.

use crate::batches::paged;
use crate::transport::{Call, POLL};
use crate::{Client, Items, Result};
use futures_util::future::OptionFuture;
use space_model::id::Id;
use space_model::wire::{FailureGroup, Failures, History, HistoryEvent, SignIn};
use std::time::Duration;

/// Which events to list.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct EventFilter {
    /// Only events after the one with this id.
    pub after: Option<u64>,
    /// Only events that are at most this old.
    pub since: Option<Duration>,
    /// Only those about this batch.
    pub batch: Option<u64>,
    /// Leaves out the jobs' changes of Status.
    pub notable: bool,
    /// Waits for further events, for ever.
    pub follow: bool,
}

impl Client {
    /// Streams the history of jobs, batches and takers, oldest first. If events expired before the stream reached them, one
    /// event of the kind `missed` takes their place.
    pub fn events(&self, filter: &EventFilter) -> Items<HistoryEvent> {
        let (client, filter) = (self.clone(), filter.clone());
        paged((filter.after, filter.since), move |(after, since)| {
            let call =
                Call::get(&["events"]).with("batch", filter.batch).with("notable", Some(filter.notable));
            let call = call.with("after", after).duration("since", since);
            // A request with `since` does not wait, because the start of that period would move while it waited.
            let (client, call) =
                (client.clone(), if filter.follow && since.is_none() { call.wait(POLL) } else { call });
            async move {
                let History { mut events, cursor, complete, missed, .. } = client.ask(call).await?;
                let (id, time) =
                    (after.unwrap_or_default(), events.first().map(|event| event.time).unwrap_or_default());
                events.splice(
                    ..0,
                    missed.then(|| {
                        let kind = "missed".into();
                        message!(HistoryEvent { id, time, kind })
                    }),
                );
                Ok((events, (filter.follow || !complete).then_some((Some(cursor), None))))
            }
        })
    }

    /// The FAILED ones among these jobs, grouped by cause, the largest group first.
    pub async fn failures(&self, id: impl Into<Id>) -> Result<Vec<FailureGroup>> {
        let call = Call::get(&["batches", &id.into().to_string(), "failures"]);
        self.ask(call).await.map(|failures: Failures| failures.groups)
    }

    /// A batch's report, as a self-contained HTML page.
    pub async fn report(&self, id: impl Into<Id>) -> Result<String> {
        let answer = self.send(Call::get(&["batches", &id.into().to_string(), "report"])).await?;
        Ok(String::from_utf8_lossy(&answer.body).into())
    }

    /// A link that signs one browser in to the dashboard, and leads to the overview or to this batch or job.
    pub async fn dashboard_link(&self, id: Option<Id>) -> Result<String> {
        let page = match OptionFuture::from(id.map(|id| self.resolve(id))).await.transpose()? {
            None => String::new(),
            Some(id @ (Id::Job(..) | Id::Named(_))) => {
                let job = self.job(id).await?;
                format!("/jobs/{}.{}", job.batch, job.index)
            }
            Some(id) => format!("/batches/{}", self.status(id).await?.batch),
        };
        let SignIn { code, .. } = self.ask(Call::post(&["", "sign-ins"])).await?;
        Ok(format!("{}/#/{}{page}?sign-in={code}", self.url().as_str().trim_end_matches('/'), self.space))
    }
}
