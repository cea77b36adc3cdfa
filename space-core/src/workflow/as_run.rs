//! Describes a job as its last attempt got it, for somebody who wants to run it by hand.

use super::inputs::add_step_inputs;
use crate::error::{Kind, Result, refuse};
use crate::store::Tx;
use crate::table::{JobTable, JobView, RetryState, Step, within};
use space_model::job::{Outcome, Status};
use space_model::spec::JobSpec;

/// The job's description with the alternative that its last attempt ran, and with its inputs from other steps.
pub fn describe_as_run(table: &JobTable, tx: &Tx<'_>, job: &JobView) -> Result<JobSpec> {
    check_sources(table, tx, job)?;
    let alternative = job.info.history.last().and_then(|attempt| attempt.alternative.clone());
    let course = RetryState { alternative, ..RetryState::default() };
    let mut description = table.describe(tx, job.rank, Some(&course))?;
    add_step_inputs(table, tx, job.rank, &mut description)?.map_err(|reason| {
        Kind::Conflict.because(format!("job {} cannot be given its inputs: {reason}", job.info.id))
    })?;
    Ok(description.spec)
}

/// Refuses a job if the results of the steps that feed it are not those that it got, or will get.
fn check_sources(table: &JobTable, tx: &Tx<'_>, JobView { rank, info, .. }: &JobView) -> Result<()> {
    let (batch, id) = (table.batch_of(*rank)?, &info.id);
    let Some(graph) = batch.workflow() else { return Ok(()) };
    let Some(step) = graph.step_at(*rank).filter(|step| step.is_listed) else {
        refuse!(
            Conflict,
            "job {id} only stands for a step that fans out, and has no command; name one of that step's jobs"
        );
    };
    if !step.sources.is_empty() && info.outcome == Some(Outcome::Skipped) && info.attempts == 0 {
        refuse!(
            Conflict,
            "job {id} was skipped, and never got its inputs from other steps; see `space why {id}`"
        );
    }
    let ended = (info.status == Status::Done).then(|| table.position(tx, *rank)).transpose()?;
    let later =
        batch.details.reopenings.iter().filter(|again| ended.is_some_and(|(_, at)| again.position >= at));
    for (source, is_each) in &step.sources {
        let Some((_, Step { node, vertex, .. })) = graph.leaf(*source) else {
            if info.status == Status::Waiting && info.attempts == 0 {
                refuse!(
                    Conflict,
                    "job {id} still waits for its inputs from other steps; see `space why {id}`"
                );
            }
            continue;
        };
        let (name, counterpart) = (&node.name, vertex.counterpart(&step.vertex, *rank));
        let ranks = if *is_each { counterpart..=counterpart } else { vertex.jobs.clone() };
        if ranks.is_empty() {
            continue;
        }
        let meets = |set| within(set, ranks.clone()).next().is_some();
        if later.clone().any(|again| meets(&again.ranks)) {
            refuse!(
                Conflict,
                "step {name} was run again after job {id}, so the inputs that the job got from it are gone"
            );
        } else if meets(&batch.details.purged.ranks) {
            refuse!(Conflict, "step {name} was purged, so the inputs that job {id} got from it are gone");
        } else if Status::ALL
            .into_iter()
            .any(|status| status != Status::Done && meets(table.sets.with(status)))
        {
            refuse!(
                Conflict,
                "job {id} takes inputs from step {name}, which is not DONE yet; wait for that first"
            );
        }
    }
    Ok(())
}
