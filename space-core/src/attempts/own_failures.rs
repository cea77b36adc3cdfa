//! Groups the failures that stand. They are put down to the program if no job like them has succeeded, and else to their inputs.

use super::Attempts;
use crate::error::Result;
use crate::incidents::{ErrorText, Record};
use crate::table::{Live, task_name};
use crate::tuples::Rank;
use space_model::job::JobResult;
use space_model::text::excerpt;
use space_model::wire::IncidentCause;

/// The most values and inputs of a job that are compared with those of others.
const COMPARED: usize = 8;

/// Whether run times that are learned under this name are of this task type. A step adds its own name after a slash.
fn is_of_type(name: &str, owner: &str, task_type: &str) -> bool {
    let rest = name.strip_prefix(task_name(owner, task_type).as_str());
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn describe(record: &mut Record) {
    let value = |(name, value): &(String, String)| {
        if name.is_empty() { value.clone() } else { format!("{name}={value}") }
    };
    record.shown.subject = match record.shown.cause {
        IncidentCause::Program => record.task.clone(),
        IncidentCause::Disk => record.shown.takers.join(", "),
        _ if record.values.is_empty() => format!("some jobs of {}", record.task),
        _ => record.values.iter().map(value).collect::<Vec<_>>().join(" "),
    };
    record.shown.action = match record.shown.cause {
        IncidentCause::Program => "the jobs have failed, and none like them has succeeded",
        IncidentCause::Disk => "the jobs have failed; make room, and then `space retry` runs them again",
        _ => "the jobs have failed, while others like them succeed",
    }
    .into();
}

impl Attempts<'_, '_> {
    pub(super) fn note_final_failure(
        &mut self,
        rank: Rank,
        live: &Live,
        taker: &str,
        result: &JobResult,
    ) -> Result<()> {
        let (description, now) = (self.table.describe(self.tx, rank, Some(&live.course))?, self.tx.now.wall);
        let (error, batch) = (ErrorText::of(result, &description.bindings), self.table.batch_of(rank)?);
        let (owner, id, job) = (batch.header.owner.clone(), batch.id, batch.job_id(rank));
        // A job that is alone in its batch is compared with earlier jobs of its program.
        let (stats, similar) = (batch.runtime_stats(rank), batch.similar_jobs(rank));
        let has_succeeded = stats.run_times.mean().is_some()
            || similar.start() == similar.end() && self.accounting.estimates().mean_of(&stats.task).is_some();
        let is_in_outage = self
            .incidents
            .outages
            .of(&owner)
            .iter()
            .any(|streak| streak.incident.is_some() && streak.jobs.contains(rank));
        if is_in_outage || self.count_in_quarantine(&owner, id, taker) {
            return Ok(());
        }
        self.incidents.note_failure_after_outage(&owner, &error.likeness, rank);

        let (spec, values) = (&description.spec, || description.bindings.visible().take(COMPARED));
        let own_inputs =
            spec.files.inputs.iter().filter(|input| values().any(|(_, value)| value == input.name));
        let inputs: Vec<_> = own_inputs.map(|input| input.content()).take(COMPARED).collect();
        let values: Vec<_> =
            values().map(|(name, value)| (excerpt(name).to_string(), excerpt(value).to_string())).collect();
        let task = spec.task_type();
        let cause = match has_succeeded {
            _ if error.is_full_disk() => IncidentCause::Disk,
            true => IncidentCause::Input,
            false => IncidentCause::Program,
        };
        let is_it = |record: &Record| {
            let has_same_input =
                cause == IncidentCause::Input && record.inputs.iter().any(|input| inputs.contains(input));
            record.shown.cause == cause
                && (record.key == error.likeness && record.task == task || has_same_input)
        };
        let record = self.incidents.entry((&owner, cause, &error.likeness), is_it, now);
        if record.shown.count == 0 {
            (record.task, record.values, record.inputs) = (task.into(), values, inputs);
            (record.shown.job, record.shown.error) = (Some(job), Some(error.line));
        } else {
            record.values.retain(|value| values.contains(value));
            record.inputs.retain(|input| inputs.contains(input));
        }
        record.add(Some(id), taker, now);
        describe(record);
        Ok(())
    }

    /// The first success of a batch or step shows that its program works, unless the job was changed by a retry.
    pub(super) fn note_first_success(&mut self, rank: Rank) -> Result<()> {
        let batch = self.table.batch_of(rank)?;
        let (owner, task) = (&batch.header.owner, &batch.runtime_stats(rank).task);
        let is_blamed = |record: &Record| {
            record.shown.cause == IncidentCause::Program
                && record.shown.batches.contains(&batch.id)
                && is_of_type(task, owner, &record.task)
        };
        while let Some(record) =
            self.incidents.find(owner, is_blamed).filter(|_| !batch.details.reopened.contains(rank))
        {
            if record.shown.batches.len() > 1 {
                record.shown.batches.retain(|other| *other != batch.id);
            } else {
                record.shown.cause = IncidentCause::Input;
                describe(record);
            }
        }
        Ok(())
    }
}
