//! Moves a job that is about to fill its taker's disk.

use super::Attempts;
use crate::error::Result;
use crate::incidents::Record;
use crate::tuples::{Holder, Token};
use space_model::job::{Cause, JobResult};
use space_model::units::format_size;
use space_model::wire::{DiskHog, IncidentCause};

impl Attempts<'_, '_> {
    /// Ends the attempt, if another taker has far more room. Otherwise it goes on, since it may
    /// still fit.
    pub fn move_off_full_disk(
        &mut self,
        holder: Holder,
        token: Token,
        DiskHog { bytes, free, .. }: DiskHog,
    ) -> Result<()> {
        let (rank, now, wanted) =
            (token.rank, self.tx.now, (bytes.saturating_add(free) / 2).saturating_mul(3));
        let (Some(live), Some(taker)) = (self.table.live.get(&rank), self.takers.get(holder)) else {
            return Ok(());
        };
        let (spec, queue) =
            (self.table.describe(self.tx, rank, Some(&live.course))?.spec, self.table.queue_of(rank, live)?);
        let has_room = self.takers.iter().any(|other| {
            other.name != taker.name
                && other.free_disk() > Some(wanted)
                && live.course.failed_at(&other.name).is_none()
                && self.scheduler().would_take(other, &queue, rank, now)
        });
        if spec.recovery.at_most_once || !has_room {
            return Ok(());
        }
        let (name, batch) = (taker.name.clone(), self.table.batch_of(rank)?);
        let is_it = |record: &Record| record.shown.cause == IncidentCause::Disk && record.key == taker.site();
        let record = self.incidents.entry((&queue.owner, IncidentCause::Disk, taker.site()), is_it, now.wall);
        record.add(Some(batch.id), &name, now.wall);
        record.shown.job.get_or_insert(batch.job_id(rank));
        record.shown.subject = taker.site().into();
        record.shown.condition =
            Some(format!("a job had taken {} of a disk that was nearly full", format_size(bytes)));
        record.shown.action = "the job was stopped, and goes to a taker with more room".into();

        let reason = format!(
            "it was about to fill the disk with {}, so it goes to a taker with more room",
            format_size(bytes)
        );
        let (result, mut live) = (JobResult::failure(Cause::Released, reason), self.take_record(rank, None)?);
        for mut run in live.runs.extract_if(.., |run| run.secret == token.secret).collect::<Vec<_>>() {
            run.started = true;
            self.stop_run(rank, run, &result)?;
        }
        live.course.note_taker(&name, true);
        live.course.least_disk = Some(wanted);
        live.timing.straggles = false;
        live.timing.due = live.timing.due.filter(|_| live.pause.is_some() || !live.runs.is_empty());
        self.place(rank, live)
    }
}
