//! Implements `space events`, which prints the history of jobs, batches and takers.

use super::{CHUNK, Context};
use crate::failure::{Result, usage};
use crate::terminal::{printable, warn};
use clap::Args;
use futures_util::TryStreamExt;
use futures_util::future::OptionFuture;
use space_client::{EventFilter, HistoryEvent, Id};
use space_model::text::counted;
use space_model::units::parse_duration;
use std::time::Duration;

#[derive(Args)]
pub struct Events {
    /// Only the events of this batch (12), or of "last"
    id: Option<Id>,
    /// Keep printing events as they happen
    #[arg(long, short)]
    follow: bool,
    /// How far back to start [default: all that is kept]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Start after the event with this id
    #[arg(long, value_name = "EVENT")]
    after: Option<u64>,
    /// Leave out routine events, such as a job's start and end
    #[arg(long)]
    notable: bool,
}

fn line(event: &HistoryEvent) -> String {
    let subject = event.job.clone().or(event.batch.map(|batch| batch.to_string()));
    let facts = [
        subject,
        event.outcome.map(|outcome| outcome.to_string()),
        event
            .jobs
            .filter(|_| event.outcome.is_none() || event.job.is_some())
            .map(|jobs| format!("({})", counted(jobs, "job"))),
        event.attempt.map(|number| format!("attempt {number}")),
        event
            .taker
            .as_ref()
            .map(|taker| format!("{}{taker}", if event.batch.is_some() { "on " } else { "" })),
    ];
    let facts: Vec<String> = facts.into_iter().flatten().collect();
    let detail = event.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
    format!("{}  {:15}  {}{detail}", event.time.strftime("%F %TZ"), event.kind, facts.join(" "))
}

impl Events {
    pub async fn run(self, context: &mut Context) -> Result {
        let (client, mut filter) = (context.connect.client()?, EventFilter::default());
        filter.batch = match OptionFuture::from(self.id.map(|id| client.resolve(id))).await.transpose()? {
            None => None,
            Some(Id::Batch(batch)) => {
                if client
                    .status(batch)
                    .await
                    .is_err_and(|error| error.status() == Some(404) && !error.is_specific_to_url())
                {
                    warn(format_args!(
                        "there is no batch {batch} now; one that was purged may still have events"
                    ));
                }
                Some(batch)
            }
            Some(id) => usage!(
                "events are listed for whole batches, and {id} is not a batch; `space why {id}` lists one job's attempts"
            ),
        };
        (filter.after, filter.notable, filter.follow) = (self.after, self.notable, self.follow);
        filter.since = self.since.map(|since| since.max(Duration::from_millis(1)));
        let mut events = client.events(&filter).try_ready_chunks(CHUNK);
        while let Some(events) = events.try_next().await.map_err(|error| error.1)? {
            for event in events {
                match context.json {
                    true => context.out.json(&event)?,
                    false if event.kind == "missed" => {
                        warn("some events are missing here, since they are no longer kept")
                    }
                    false => context.out.line(printable(&line(&event)))?,
                }
            }
            context.out.flush()?;
        }
        Ok(())
    }
}
