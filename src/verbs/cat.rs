//! Implements `space cat`, which prints jobs' output in job order.

use super::Context;
use crate::failure::{Exit, Result, usage};
use crate::ids::{Ids, followers, jobs};
use crate::results::{MissingResults, check_not_replaced, print_stream, warn_if_cut};
use crate::terminal::{Out, warn};
use clap::Args;
use futures_util::{FutureExt, TryStreamExt};
use space_client::{Client, Id, JobFilter, Stream};
use space_model::units::LONGEST;
use std::time::Duration;
use tokio::time::Instant;

/// How often a running job's output is asked for.
const FOLLOW: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Cat {
    #[command(flatten)]
    ids: Ids,
    /// Print standard error instead of standard output
    #[arg(long)]
    stderr: bool,
    /// Wait for each job in turn, and show its output while it runs
    #[arg(short, long)]
    follow: bool,
    /// Put the job's id before each line
    #[arg(long)]
    label: bool,
}

/// The first of these jobs that comes after `printed` and has not been purged, if the server knows one now.
async fn next_job(client: &Client, all: &Id, printed: Option<(u64, u64)>) -> Result<Option<Id>> {
    let spans = match (printed, all) {
        (None, _) => vec![all.clone()],
        (Some((batch, index)), _) => {
            let last = match all {
                Id::Batch(_) => u64::MAX,
                Id::Range(_, indexes) => *indexes.end(),
                _ => index,
            };
            // It is nearly always the very next one, which saves listing a page of jobs.
            let ends = [index + 1, last].into_iter().filter(|_| index < last);
            ends.map(|end| Id::Range(batch, index + 1..=end)).collect()
        }
    };
    for span in spans {
        let mut filter = JobFilter::default();
        filter.within = Some(span);
        match client.jobs(&filter).try_next().await {
            Ok(Some(job)) => return Ok(Some(Id::Job(job.batch, job.index))),
            Ok(None) => {}
            // A batch that is open may not have the job yet. If the batch is gone, its results say so.
            Err(error) if error.is_transient() || error.status() == Some(404) => break,
            Err(error) => return Err(error.into()),
        }
    }
    Ok(None)
}

impl Cat {
    pub async fn run(self, context: &mut Context) -> Result {
        if context.json {
            usage!("outputs are printed as they are; `space jobs --json` prints JSON");
        }
        let (client, out) = (context.connect.client()?, &mut context.out);
        let stream = if self.stderr { Stream::Stderr } else { Stream::Stdout };
        let (ids, undecided) = if self.follow {
            (self.ids.once_decided(&client, Instant::now() + LONGEST).await?, None)
        } else {
            self.ids.so_far(&client).await?
        };
        let clients =
            if self.follow { followers(&client, &ids).await? } else { vec![client.clone(); ids.len()] };
        let (mut before, mut gaps) = (Vec::new(), MissingResults::new(undecided));
        for (id, client) in ids.iter().zip(&clients) {
            let status = if self.follow {
                client.status_through_outage(id.clone()).await?
            } else {
                client.status(id.clone()).await?
            };
            gaps.expect(id, &status)?;
            before.extend(Some(status).filter(|status| status.keeps));
        }
        for (id, client) in ids.iter().cloned().zip(clients) {
            if self.follow {
                self.follow(&client, id, stream, &mut gaps, out).await?;
                continue;
            }
            let mut jobs = jobs(&client, Some(vec![id]), None);
            while let Some(job) = jobs.try_next().await? {
                if gaps.note(&job) {
                    print_stream(&client, &job, stream, self.label, out).await?;
                }
            }
        }
        if self.label {
            out.end_line()?;
        }
        out.flush()?;
        for status in &before {
            check_not_replaced(&client, status).await?;
        }
        gaps.verdict(&client, &ids).await
    }

    async fn follow(
        &self,
        client: &Client,
        id: Id,
        stream: Stream,
        gaps: &mut MissingResults,
        out: &mut Out,
    ) -> Result {
        let all = client.resolve(id).await?;
        let (mut results, mut printed) = (client.results_in_order(all.clone(), 0), None);
        loop {
            // `shown` is the number of the running job's attempt, and the count of its bytes printed so far.
            let (mut running, mut shown) = (None, (0, 0));
            let job = loop {
                if let Some(ready) = results.try_next().now_or_never() {
                    break ready?;
                }
                out.flush()?;
                if let Ok(finished) = tokio::time::timeout(FOLLOW, results.try_next()).await {
                    break finished?;
                }
                if running.is_none() {
                    running = next_job(client, &all, printed).await?;
                }
                if let Some(id) = &running {
                    self.show_more(client, id, stream, &mut shown, out).await?;
                }
            };
            let job = job.map(|finished| finished.job);
            let finished = job.as_ref().map(|job| Id::Job(job.batch, job.index));
            if let Some(id) = running.as_ref().filter(|_| shown.1 > 0 && running != finished) {
                return Err(Exit::Failed
                    .because(format_args!("job {id} was purged before all its output was printed")));
            }
            let Some((job, id)) = job.zip(finished) else { return Ok(()) };
            gaps.note(&job);
            printed = Some((job.batch, job.index));
            if shown.1 == 0 {
                print_stream(client, &job, stream, self.label, out).await?;
            } else {
                self.show_more(client, &id, stream, &mut shown, out).await?;
                warn_if_cut(&job, stream);
            }
        }
    }

    async fn show_more(
        &self,
        client: &Client,
        id: &Id,
        stream: Stream,
        shown: &mut (u32, u64),
        out: &mut Out,
    ) -> Result {
        loop {
            let live = match client.live_output(id.clone(), stream, shown.1).await {
                // Keep retrying through a server outage, as all waiting commands do.
                Err(error) if error.is_transient() => {
                    tokio::time::sleep(client.requested_pause(&error).max(FOLLOW)).await;
                    continue;
                }
                live => live?,
            };
            if live.attempt != shown.0 && std::mem::replace(shown, (live.attempt, 0)).1 > 0 {
                out.end_line().and_then(|()| out.flush())?;
                warn(format_args!("job {id} was interrupted, and its output starts again"));
            } else if live.bytes.is_empty() {
                return Ok(());
            } else {
                // This fails if a restore has given the batch's number to another batch, whose output these bytes would be.
                client.status_through_outage(id.clone()).await?;
                if self.label && shown.1 == 0 {
                    out.set_label(&id.to_string())?;
                }
                out.bytes(&live.bytes)?;
                shown.1 += live.bytes.len() as u64;
            }
        }
    }
}
