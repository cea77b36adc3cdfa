//! Implements `space report`, which prints a batch's HTML report or a workload trace of its jobs.

use super::Context;
use crate::failure::{Result, usage};
use crate::ids::{Ids, jobs};
use crate::swf_export::Export;
use crate::terminal::warn;
use clap::Args;
use futures_util::TryStreamExt;
use space_client::Id;
use space_model::text::counted;

#[derive(Args)]
pub struct Report {
    #[command(flatten)]
    ids: Ids,
    /// Print a trace in the Standard Workload Format instead, which `space simulate` reads
    #[arg(long)]
    swf: bool,
    /// Give the trace's times to the millisecond, and not in the whole seconds that other tools expect
    #[arg(long, requires = "swf")]
    precise: bool,
}

impl Report {
    pub async fn run(self, context: &mut Context) -> Result {
        if context.json {
            usage!("a report is HTML or a trace; `space jobs --json` and `space events --json` print JSON");
        }
        let client = context.connect.client()?;
        let ids = self.ids.required(&client).await?;
        if !self.swf {
            let [id @ Id::Batch(_)] = &ids[..] else {
                usage!("a report is about one whole batch, as in: space report 12 > report.html")
            };
            return context.out.text(&client.report(id.clone()).await?);
        }
        let mut parts = Vec::new();
        for id in ids {
            let status = client.status(id.clone()).await?;
            if !status.is_done() {
                warn(format_args!(
                    "{id} has {} that the trace lacks, since they are not DONE",
                    counted(status.jobs - status.done, "job")
                ));
            }
            parts.push((status.created, id));
        }
        parts.sort_by_key(|(created, _)| *created);
        let mut export =
            Export::new(parts.first().map(|(created, _)| *created).unwrap_or_default(), self.precise);
        context.out.line(export.header())?;
        for (created, id) in parts {
            let mut jobs = jobs(&client, Some(vec![id]), None);
            while let Some(job) = jobs.try_next().await? {
                export.line(created, &job).into_iter().try_for_each(|line| context.out.line(line))?;
            }
        }
        Ok(())
    }
}
