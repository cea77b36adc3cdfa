//! Implements `space cat`, which prints jobs' output in job order.

use super::Context;
use crate::failure::{Result, usage};
use crate::ids::{Ids, followers, jobs};
use crate::results::{MissingResults, check_not_replaced, print_stream, warn_if_cut};
use crate::terminal::{Out, warn};
use clap::Args;
use futures_util::{FutureExt, TryStreamExt};
use space_client::{Client, Id, Stream};
use std::time::Duration;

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

/// The number of jobs, once there are more than `known` or the batch is closed.
async fn count_beyond(client: &Client, id: &Id, known: u64) -> Result<u64> {
    let mut status = client.status_through_outage(id.clone()).await?;
    while status.open && status.jobs <= known {
        status = client.status_within(id.clone(), FOLLOW).await?;
    }
    Ok(status.jobs)
}

impl Cat {
    pub async fn run(self, context: &mut Context) -> Result {
        if context.json {
            usage!("outputs are printed as they are; `space jobs --json` prints JSON");
        }
        let (client, out, mut gaps) =
            (context.connect.client()?, &mut context.out, MissingResults::default());
        let stream = if self.stderr { Stream::Stderr } else { Stream::Stdout };
        let ids = self.ids.required(&client).await?;
        let clients =
            if self.follow { followers(&client, &ids).await? } else { vec![client.clone(); ids.len()] };
        let mut before = Vec::new();
        for (id, client) in ids.iter().cloned().zip(clients) {
            let status = if self.follow {
                client.status_through_outage(id.clone()).await
            } else {
                client.status(id.clone()).await
            };
            before.extend(Some(status?).filter(|status| status.keeps));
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
        count_beyond(client, &id, 0).await?;
        let Some(first) = jobs(client, Some(vec![id.clone()]), None).try_next().await? else { return Ok(()) };
        let (all, mut total) = (id.clone(), 0);
        let mut results = client.results_in_order(id, 0);
        for index in first.index.. {
            // A workflow gets more jobs as its steps fan out, and an open batch by appends.
            if index == first.index + total {
                out.flush()?;
                total = count_beyond(client, &all, total).await?;
            }
            if index >= first.index + total {
                // This fails if a restore has taken jobs away that were printed.
                results.try_next().await?;
                break;
            }
            // `shown` is the number of the attempt being printed, and the count of its bytes printed so far.
            let (id, mut shown) = (Id::Job(first.batch, index), (0, 0));
            let job = loop {
                if let Some(ready) = results.try_next().now_or_never() {
                    break ready?;
                }
                out.flush()?;
                match tokio::time::timeout(FOLLOW, results.try_next()).await {
                    Ok(finished) => break finished?,
                    Err(_) => self.show_more(client, &id, stream, &mut shown, out).await?,
                }
            };
            let Some(job) = job.map(|finished| finished.job) else { break };
            gaps.note(&job);
            if shown.1 == 0 {
                print_stream(client, &job, stream, self.label, out).await?;
            } else {
                self.show_more(client, &id, stream, &mut shown, out).await?;
                warn_if_cut(&job, stream);
            }
        }
        Ok(())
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
