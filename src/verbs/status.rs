//! Implements `space status`, which shows the progress of batches and of workflow steps.

use super::{CHUNK, Context};
use crate::failure::Result;
use crate::ids::{Ids, jobs};
use crate::progress::format_estimate;
use crate::results::title;
use crate::terminal::{Out, Table, note, printable};
use clap::Args;
use futures_util::{StreamExt, TryStreamExt};
use space_client::{BatchStatus, Client, Id, Outcome, StepStatus};
use space_model::text::counted;
use space_model::units::{format_amount, seconds};
use space_model::workflow::stem;
use std::collections::HashMap;

/// The maximum number of failed jobs listed below the table.
const FAILURES: usize = 5;
/// The maximum number of steps shown. If a workflow has more, only active and failed steps are listed.
const STEPS: usize = 50;

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    ids: Ids,
}

#[derive(serde::Serialize)]
struct WithSteps<'a> {
    #[serde(flatten)]
    status: &'a BatchStatus,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    by_step: Vec<StepStatus>,
}

fn row(status: &BatchStatus) -> [String; 12] {
    let counts = [
        status.batch,
        status.jobs,
        status.new + status.waiting,
        status.submitted,
        status.succeeded,
        status.failed,
        status.cancelled,
        status.skipped,
    ];
    let [batch, jobs, queued, taken, succeeded, failed, cancelled, skipped] =
        counts.map(|count| count.to_string());
    [
        batch,
        jobs,
        queued,
        taken,
        succeeded,
        failed,
        cancelled,
        skipped,
        status.finish_seconds.map_or("-".into(), format_estimate),
        status.created.strftime("%F %RZ").to_string(),
        status.owner.clone(),
        status.name.clone().unwrap_or_default(),
    ]
}

fn remarks(status: &BatchStatus) -> impl Iterator<Item = String> {
    let finish = status.finish_seconds.zip(status.finish_spread_seconds).map(|(left, spread)| {
        let time = jiff::Timestamp::now().saturating_add(seconds(left)).unwrap_or(jiff::Timestamp::MAX);
        format!("expected to finish at {}, give or take {}", time.strftime("%F %TZ"), format_estimate(spread))
    });
    let deadline = status.deadline.zip(status.probability).map(|(deadline, probability)| {
        format!("deadline: {}, with a probability of {probability}", deadline.strftime("%F %TZ"))
    });
    let budget = status.budget.map(|budget| format!(" of a budget of {}", format_amount(budget)));
    let cost = (status.cost > 0.0 || budget.is_some())
        .then(|| format!("cost: {}{}", format_amount(status.cost), budget.unwrap_or_default()));
    let out_of_reach = status.out_of_reach.as_ref().map(|why| format!("out of reach: {why}"));
    let blocked = status.blocked.as_ref().map(|reason| format!("cannot start: {reason}"));
    let open = status.open.then(|| format!("open: it takes more jobs until `space close {}`", status.batch));
    let alternatives: Vec<_> =
        status.alternatives.iter().map(|quote| crate::quotes::alternative(quote, status.batch)).collect();
    [open, finish, deadline, cost, blocked, status.advice.clone(), out_of_reach]
        .into_iter()
        .flatten()
        .chain(alternatives)
}

/// One row per step, if `id` is a whole workflow. The rounds of a repeat share a row, as do DAX jobs with the same name.
async fn by_step(client: &Client, id: &Id, status: &BatchStatus) -> Result<Vec<StepStatus>> {
    let (mut rows, mut places) = (Vec::<StepStatus>::new(), HashMap::new());
    if status.steps == 0 || !matches!(id, Id::Batch(_)) {
        return Ok(rows);
    }
    for step in client.steps(id.clone()).await?.steps {
        let name = stem(&step.name).to_owned();
        let place = *places.entry(name.clone()).or_insert(rows.len());
        let Some(row) = rows.get_mut(place) else {
            rows.push(StepStatus { name, ..step });
            continue;
        };
        *row = StepStatus {
            name,
            jobs: row.jobs + step.jobs,
            waiting: row.waiting + step.waiting,
            new: row.new + step.new,
            submitted: row.submitted + step.submitted,
            succeeded: row.succeeded + step.succeeded,
            failed: row.failed + step.failed,
            cancelled: row.cancelled + step.cancelled,
            skipped: row.skipped + step.skipped,
            stands_for: step.stands_for,
            ..StepStatus::default()
        };
    }
    Ok(rows)
}

fn step_row(step: &StepStatus) -> [String; 10] {
    let counts = [
        step.jobs,
        step.waiting,
        step.new,
        step.submitted,
        step.succeeded,
        step.failed,
        step.cancelled,
        step.skipped,
    ];
    let [jobs, waiting, new, taken, succeeded, failed, cancelled, skipped] =
        counts.map(|count| count.to_string());
    let remark = match &step.stands_for {
        Some(name) => format!("stands for {name}"),
        None if step.fans_out && step.waiting + step.new > 0 => "yet to fan out".into(),
        None if !step.first_of.is_empty() => {
            format!(
                "first of {}",
                step.first_of.iter().map(|edge| &*edge.from).collect::<Vec<_>>().join(", ")
            )
        }
        None => String::new(),
    };
    [step.name.clone(), jobs, waiting, new, taken, succeeded, failed, cancelled, skipped, remark]
}

fn show_steps(out: &mut Out, steps: &[StepStatus]) -> Result {
    let is_of_interest =
        |step: &&StepStatus| steps.len() <= STEPS || step.new + step.submitted + step.failed > 0;
    let shown: Vec<StepStatus> = steps.iter().filter(is_of_interest).take(STEPS).cloned().collect();
    let header =
        ["STEP", "JOBS", "WAITING", "NEW", "TAKEN", "SUCCEEDED", "FAILED", "CANCELLED", "SKIPPED", ""];
    if !shown.is_empty() {
        out.line("")?;
        out.list(false, &shown, &mut Table::new(header), step_row)?;
    }
    match steps.len() - shown.len() {
        0 => Ok(()),
        more => out.line(format_args!("{} not shown; --json has all", counted(more as u64, "step"))),
    }
}

impl Status {
    pub async fn run(self, context: &mut Context) -> Result {
        let (client, out) = (context.connect.client()?, &mut context.out);
        let mut table = Table::new([
            "BATCH",
            "JOBS",
            "QUEUED",
            "TAKEN",
            "SUCCEEDED",
            "FAILED",
            "CANCELLED",
            "SKIPPED",
            "LEFT",
            "CREATED",
            "OWNER",
            "NAME",
        ]);
        let Some(ids) = self.ids.optional(&client).await? else {
            let mut batches = client.batches().try_chunks(CHUNK);
            while let Some(batches) = batches.try_next().await.map_err(|error| error.1)? {
                out.list(context.json, &batches, &mut table, row)?;
            }
            if table.is_unused() && !context.json {
                note("there are no batches yet; submit one with `space submit`");
            }
            return Ok(());
        };
        let statuses: Vec<BatchStatus> =
            futures_util::stream::iter(&ids).then(|id| client.status(id.clone())).try_collect().await?;
        if !context.json {
            out.list(false, &statuses, &mut table, row)?;
        }
        for (id, status) in ids.iter().zip(&statuses) {
            let by_step = by_step(&client, id, status).await?;
            if context.json { out.json(&WithSteps { status, by_step }) } else { show_steps(out, &by_step) }?;
        }
        if !context.json {
            statuses.iter().flat_map(remarks).try_for_each(|remark| out.line(printable(&remark)))?;
            let mut failed = jobs(&client, Some(ids), Some(Outcome::Failed)).take(FAILURES);
            while let Some(job) = failed.try_next().await? {
                out.line(printable(&format!(
                    "job {} failed: {}",
                    title(&job),
                    job.reason.as_deref().unwrap_or_default()
                )))?;
            }
        }
        Ok(())
    }
}
