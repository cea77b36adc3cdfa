//! Implements `space why`, which explains why jobs are waiting or have failed.

use super::Context;
use crate::failure::Result;
use crate::ids::{Ids, described, jobs};
use crate::progress::format_estimate;
use crate::results::title;
use crate::terminal::{Out, printable};
use clap::Args;
use futures_util::TryStreamExt;
use serde_json::json;
use space_client::{Attempt, Cause, FailureGroup, JobInfo, Outcome, WaitingGroup};
use space_model::text::counted;
use space_model::units::format_duration;

/// How many takers, and how many lines of standard error, are shown for each group of failures.
const TAKERS: usize = 5;
const LINES: usize = 3;

#[derive(Args)]
pub struct Why {
    #[command(flatten)]
    ids: Ids,
}

fn cause_label(cause: Option<Cause>) -> &'static str {
    match cause {
        Some(cause) if cause.is_site_fault() => "failed at the site",
        Some(Cause::Lost) => "lost",
        Some(Cause::Released) => "handed back",
        Some(Cause::Cancelled | Cause::Superseded) => "ended",
        _ => "failed",
    }
}

fn quote(out: &mut Out, stderr_end: Option<&str>, most: usize) -> Result {
    let lines: Vec<&str> = stderr_end.unwrap_or_default().lines().collect();
    lines[lines.len().saturating_sub(most)..]
        .iter()
        .try_for_each(|line| out.line(format_args!("    | {}", printable(line))))
}

/// The end of the standard error of the attempt that gave the job's result.
fn stderr_end(job: &JobInfo) -> Option<&str> {
    job.history.iter().rfind(|attempt| Some(&attempt.taker) == job.taker.as_ref())?.stderr_end.as_deref()
}

fn describe_attempt(attempt: &Attempt, is_pending: bool) -> String {
    let mut text =
        format!("  attempt {} on {}, {}", attempt.number, attempt.taker, attempt.taken.strftime("%F %TZ"));
    text.extend(
        attempt
            .site_job_id
            .iter()
            .filter(|_| attempt.ended.is_none())
            .map(|id| format!(", known there as {id}")),
    );
    text.extend(attempt.ended.map(|ended| {
        format!(
            " for {}",
            format_duration(ended.duration_since(attempt.taken).try_into().unwrap_or_default())
        )
    }));
    text.extend(attempt.alternative.iter().map(|rule| format!(", as the alternative for {rule}")));
    text.extend(attempt.resumed_from.map(|number| format!(", from the checkpoint of attempt {number}")));
    text.extend(attempt.checkpointed.map(|time| format!(", last saved at {}", time.strftime("%TZ"))));
    match (attempt.ended, attempt.cause, &attempt.exception) {
        (None, ..) => format!("{text}: {}", if is_pending { "not started" } else { "under way" }),
        (_, None, None) => format!("{text}: succeeded"),
        (_, None, Some(rule)) => format!("{text}: succeeded by the rule {rule}"),
        (_, cause, _) => {
            format!("{text}: {}: {}", cause_label(cause), attempt.reason.as_deref().unwrap_or_default())
        }
    }
}

fn why_waiting(group: &WaitingGroup) -> String {
    let start =
        group.start_seconds.map(|seconds| format!("; expected start in {}", format_estimate(seconds)));
    format!("{}{}", group.reason, start.unwrap_or_default())
}

fn print_job(out: &mut Out, job: &JobInfo, waiting: &[WaitingGroup]) -> Result {
    let state = job.outcome.map_or(job.status.to_string(), |outcome| outcome.to_string());
    let reused =
        job.reused_from.as_ref().map(|source| format!("it did not run, and has the result of job {source}"));
    let reason = job
        .reason
        .clone()
        .or(reused)
        .or(waiting.first().map(why_waiting))
        .map(|reason| format!(": {reason}"));
    out.line(printable(&format!("job {} is {state}{}", title(job), reason.unwrap_or_default())))?;
    if let Some(earlier @ 1..) = job.history.first().map(|attempt| attempt.number.saturating_sub(1)) {
        out.line(format_args!("  nothing is kept of the {} before", counted(earlier.into(), "attempt")))?;
    }
    for (place, attempt) in job.history.iter().enumerate() {
        out.line(printable(&describe_attempt(attempt, !waiting.is_empty())))?;
        let same = |other: &&Attempt| other.stderr_end.is_some() && other.stderr_end == attempt.stderr_end;
        match job.history[..place].iter().find(same) {
            Some(same) => {
                out.line(format_args!("    with the same standard error as attempt {}", same.number))?
            }
            None => quote(out, attempt.stderr_end.as_deref(), usize::MAX)?,
        }
        if !attempt.sensors.is_empty() {
            let readings = attempt.sensors.iter().map(|(name, reading)| (name.as_str(), *reading));
            out.line(printable(&format!("    sensors: {}", space_model::spec::describe_readings(readings))))?;
        }
    }
    Ok(())
}

impl Why {
    pub async fn run(self, context: &mut Context) -> Result {
        let (client, out) = (context.connect.client()?, &mut context.out);
        for id in self.ids.within_kept_run(&context.connect).required(&client).await? {
            let (status, waiting) = (client.status(id.clone()).await?, client.why(id.clone()).await?);
            let groups = client.failures(id.clone()).await?;
            let only = if status.jobs == 1 {
                jobs(&client, Some(vec![id.clone()]), None).try_next().await?
            } else {
                None
            };
            if context.json {
                let failed = groups.iter().filter_map(|FailureGroup { reason, jobs, first, takers, .. }| {
                    let (first, takers): (_, Vec<_>) = (first.as_ref()?, takers.iter().flat_map(|count| &count.taker).collect());
                    Some(json!({ "jobs": jobs, "first": first.id, "reason": reason, "cause": first.cause, "exception": first.exception, "takers": takers, "stderr_end": stderr_end(first) }))
                });
                let (failed, history): (Vec<_>, _) = (failed.collect(), only.map(|job| job.history));
                out.json(&json!({ "id": id.to_string(), "waiting": waiting, "failed": failed, "history": history }))?;
                continue;
            } else if let Some(job) = only {
                print_job(out, &job, &waiting)?;
                continue;
            }
            out.line(format_args!("{} has {}", described(&id), status.summary()))?;
            if let unstarted @ 1.. = status.submitted.saturating_sub(status.running) {
                out.line(format_args!(
                    "  {} with takers and not started: staging, or in a site's queue",
                    counted(unstarted, "job")
                ))?;
            }
            for group in waiting {
                out.line(printable(&format!(
                    "  {} queued, from {}: {}",
                    counted(group.jobs, "job"),
                    group.first,
                    why_waiting(&group)
                )))?;
            }
            for FailureGroup { reason, jobs, first, takers, .. } in groups {
                let Some(first) = first else { continue };
                let named = takers
                    .iter()
                    .map(|count| count.taker.as_deref().unwrap_or("others"))
                    .take(TAKERS)
                    .chain((takers.len() > TAKERS).then_some("others"));
                let (jobs, takers) = (counted(jobs, "job"), named.collect::<Vec<_>>().join(", "));
                out.line(printable(&format!(
                    "  {jobs} {}, from {}, on {takers}: {reason}",
                    cause_label(first.cause),
                    title(&first)
                )))?;
                quote(out, stderr_end(&first), LINES)?;
            }
            if let Some(job) = jobs(&client, Some(vec![id]), Some(Outcome::Skipped)).try_next().await? {
                out.line(printable(&format!(
                    "  {} skipped, from {}: {}",
                    counted(status.skipped, "job"),
                    job.id,
                    job.reason.unwrap_or_default()
                )))?;
            }
        }
        Ok(())
    }
}
