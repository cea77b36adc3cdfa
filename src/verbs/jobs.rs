//! Implements `space jobs`, which lists jobs as a table, JSON or CSV.

use super::{CHUNK, Context};
use crate::failure::{ErrorContext, Result, usage};
use crate::ids::{Ids, jobs};
use crate::results::label;
use crate::terminal::{Out, Table};
use clap::Args;
use futures_util::TryStreamExt;
use space_client::{Items, JobInfo, Outcome};
use space_model::units::{format_duration, seconds};
use std::collections::BTreeSet;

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
        let listed = || jobs(&client, ids.clone(), self.failed.then_some(Outcome::Failed));
        if self.csv {
            return csv(listed, &mut context.out).await;
        }
        let (mut chunks, mut table) = (
            listed().try_chunks(CHUNK),
            Table::new(["JOB", "STATUS", "OUTCOME", "EXIT", "TAKER", "TIME", "VALUES", "REASON"]),
        );
        while let Some(mut jobs) = chunks.try_next().await.map_err(|error| error.1)? {
            jobs.iter_mut().flat_map(JobInfo::contents_mut).for_each(|content| content.data = None);
            context.out.list(context.json, &jobs, &mut table, row)?;
        }
        Ok(())
    }
}

/// Puts `'` before a cell that a spreadsheet would otherwise run as a formula.
fn escape_formula(cell: String) -> String {
    let formula = cell.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r'])
        && space_model::template::number(&cell).is_none();
    if formula { format!("'{cell}") } else { cell }
}

/// The jobs are listed twice: the header needs the names of all their values.
async fn csv(listed: impl Fn() -> Items<JobInfo>, out: &mut Out) -> Result {
    const COLUMNS: [&str; 13] = [
        "status",
        "outcome",
        "exit_code",
        "signal",
        "reason",
        "taker",
        "attempts",
        "taken",
        "ended",
        "run_seconds",
        "cpu_seconds",
        "peak_memory",
        "step",
    ];
    let names = listed().try_fold(BTreeSet::new(), async |mut names, job| {
        names.extend(job.values.into_keys());
        Ok(names)
    });
    let names = names.await?;
    let mut print = |cells: Vec<String>| {
        let mut writer = csv::WriterBuilder::new().buffer_capacity(256).from_writer(Vec::new());
        writer.write_record(cells.into_iter().map(escape_formula)).within("the table")?;
        out.text(&String::from_utf8_lossy(&writer.into_inner().within("the table")?))
    };
    let column = |name: &String| match name.as_str() {
        "" => "value".into(),
        name if name == "id" || COLUMNS.contains(&name) => format!("{{{name}}}"),
        name => name.into(),
    };
    print(
        ["id".into()].into_iter().chain(names.iter().map(column)).chain(COLUMNS.map(String::from)).collect(),
    )?;
    let mut jobs = listed();
    while let Some(job) = jobs.try_next().await? {
        let last = job.history.last();
        let rest = [
            job.status.to_string(),
            shown(job.outcome),
            shown(job.exit_code),
            shown(job.signal),
            shown(job.reason.as_ref()),
            shown(job.taker.as_ref()),
            job.attempts.to_string(),
            shown(last.map(|attempt| attempt.taken)),
            shown(last.and_then(|attempt| attempt.ended)),
            shown(job.run_seconds),
            shown(job.cpu_seconds),
            shown(job.peak_memory),
            shown(job.step.as_ref()),
        ];
        print(
            [job.id.clone()]
                .into_iter()
                .chain(names.iter().map(|name| shown(job.values.get(name))))
                .chain(rest)
                .collect(),
        )?;
    }
    Ok(())
}
