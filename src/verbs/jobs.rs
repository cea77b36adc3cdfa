//! Implements `space jobs`, which lists jobs as a table, JSON or CSV.

use super::{CHUNK, Context};
use crate::failure::{Result, usage};
use crate::ids::{Ids, jobs};
use crate::results::{label, print_csv};
use crate::terminal::Table;
use clap::Args;
use futures_util::TryStreamExt;
use space_client::result_table::ResultTable;
use space_client::{JobInfo, Outcome};
use space_model::units::{format_duration, seconds};

#[derive(Args)]
pub struct Jobs {
    #[command(flatten)]
    ids: Ids,
    /// Only the jobs that failed
    #[arg(long)]
    failed: bool,
    /// Print values, outcomes and times as a table for spreadsheets
    #[arg(long)]
    csv: bool,
    /// With --csv, add each job's standard output; one flat JSON object becomes columns
    #[arg(long, requires = "csv")]
    stdout: bool,
}

fn shown(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn row(job: &JobInfo) -> [String; 8] {
    let label = Some(label(job)).filter(|label| !label.is_empty()).or(job.name.clone());
    let time = job.run_seconds.map(|time| format_duration(seconds(time)));
    [
        job.id.clone(),
        job.status.to_string(),
        shown(job.outcome),
        shown(job.exit_code),
        shown(job.taker.as_ref()),
        shown(time),
        shown(label),
        shown(job.reason.as_ref()),
    ]
}

impl Jobs {
    pub async fn run(self, context: &mut Context) -> Result {
        if self.csv && context.json {
            usage!("give either --csv or --json");
        }
        let client = context.connect.client()?;
        let ids = self.ids.within_kept_run(&context.connect).optional(&client).await?;
        let listed = jobs(&client, ids, self.failed.then_some(Outcome::Failed));
        if self.csv {
            return print_csv(ResultTable::read(&client, listed, self.stdout).await?, &mut context.out);
        }
        let (mut chunks, mut table) = (
            listed.try_chunks(CHUNK),
            Table::new(["JOB", "STATUS", "OUTCOME", "EXIT", "TAKER", "TIME", "VALUES", "REASON"]),
        );
        while let Some(mut jobs) = chunks.try_next().await.map_err(|error| error.1)? {
            jobs.iter_mut().flat_map(JobInfo::contents_mut).for_each(|content| content.data = None);
            context.out.list(context.json, &jobs, &mut table, row)?;
        }
        Ok(())
    }
}
