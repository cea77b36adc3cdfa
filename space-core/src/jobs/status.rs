//! Reports on batches: their counts, what holds them up, and when they will end.

use super::Jobs;
use crate::caller::Caller;
use crate::effect::{BackgroundTask, Effect};
use crate::error::Result;
use crate::history::Remark;
use crate::scheduler::FORECASTS;
use crate::store::{Now, Tx};
use crate::table::{Graph, Redo, Selection, Target, count};
use crate::tuples::Space;
use crate::workflow;
use space_model::job::{Outcome, Status};
use space_model::wire::{BatchList, BatchStatus};
use std::ops::Bound;

/// Which batches to list.
#[derive(Debug, Clone)]
pub struct BatchFilter {
    /// Only the caller's own batches of this name.
    pub name: Option<String>,
    pub after: Option<u64>,
    pub newest_first: bool,
    pub only_unfinished: bool,
    pub max: usize,
}

impl Jobs {
    pub fn batch_status(&self, selection: &Selection, now: Now) -> Result<BatchStatus> {
        let batch = self.table.batch(selection.batch)?;
        let (header, target) = (&batch.header, batch.header.rare.target.as_deref());
        let (with, ended) = (
            |status| count(self.table.sets.with(status), &selection.ranks),
            |outcome| count(self.table.sets.ended(outcome), &selection.ranks),
        );
        let [waiting, new, submitted, done] = Status::ALL.map(with);
        let jobs = waiting + new + submitted + done;
        Ok(BatchStatus {
            batch: selection.batch,
            jobs,
            purged: selection.size().saturating_sub(jobs),
            waiting,
            new,
            submitted,
            running: count(&self.table.sets.running, &selection.ranks),
            done,
            succeeded: ended(Outcome::Succeeded),
            failed: ended(Outcome::Failed),
            cancelled: ended(Outcome::Cancelled),
            skipped: ended(Outcome::Skipped),
            handled: workflow::count_handled(&self.table, batch, selection),
            reused: count(&self.table.sets.reused, &selection.ranks),
            steps: batch.workflow().map_or(0, Graph::step_count),
            keeps: batch.keeping().is_some(),
            replacements: batch.keeping().map_or(0, |_| {
                batch.details.reopenings.iter().filter(|again| again.redo == Some(Redo::ChangedInput)).count()
                    as u64
            }),
            open: selection.is_open,
            lease_seconds: (header.rare.opening.is_some_and(|opening| opening.is_stream) && batch.is_open())
                .then(|| self.takers.terms().lease.as_secs_f64()),
            max_running: header.rare.max_running,
            name: header.name.as_deref().map(String::from),
            owner: header.owner.clone(),
            created: header.created,
            blocked: (new + waiting > 0 && submitted == 0)
                .then(|| self.scheduler().blocked(selection, now))
                .flatten(),
            cost: header.rare.cost,
            deadline: batch.deadline(),
            probability: batch.deadline().and(target).map(Target::probability),
            budget: target.and_then(|target| target.budget),
            out_of_reach: self.plans.out_of_reach(batch.id).filter(|_| batch.unfinished > 0),
            alternatives: if batch.unfinished > 0 { self.plans.alternatives(batch.id) } else { Vec::new() },
            advice: (batch.is_finished() && ended(Outcome::Succeeded) > 0)
                .then(|| header.utilisation.advice())
                .flatten()
                .or_else(|| {
                    (ended(Outcome::Failed) > 0).then(|| self.incidents.diagnosis(&header.owner, batch.id))?
                }),
            ..BatchStatus::default()
        })
    }

    /// Like `batch_status`, with the expected finish. That costs more, since it examines the takers.
    pub fn batch_forecast(&self, selection: &Selection, now: Now) -> Result<BatchStatus> {
        let status = self.batch_status(selection, now)?;
        let finish = status.blocked.is_none().then(|| self.scheduler().expected_finish(selection, now));
        let (finish_seconds, finish_spread_seconds) = finish.flatten().unzip();
        Ok(BatchStatus { finish_seconds, finish_spread_seconds, ..status })
    }

    pub fn list_batches(&self, caller: &Caller, filter: BatchFilter, now: Now) -> Result<BatchList> {
        let (after, max) = (filter.after.map_or(Bound::Unbounded, Bound::Excluded), filter.max);
        let ids = if filter.newest_first { (Bound::Unbounded, after) } else { (after, Bound::Unbounded) };
        let batches: Box<dyn DoubleEndedIterator<Item = _>> = match &filter.name {
            Some(name) => Box::new(self.table.batches.all_named(&caller.user, name, ids)),
            None => Box::new(self.table.batches.range(ids)),
        };
        let batches = if filter.newest_first { Box::new(batches.rev()) } else { batches };
        let mut batches = batches.filter(|batch| {
            (!batch.is_finished() || !filter.only_unfinished)
                && !batch.header.is_dry_run
                && caller.sees(&batch.header.owner)
        });
        let mut forecasts = 0..FORECASTS;
        let listed = batches.by_ref().take(max).map(|batch| {
            let has_forecast = batch.unfinished > 0 && forecasts.next().is_some();
            let status = if has_forecast { Self::batch_forecast } else { Self::batch_status };
            status(self, &batch.whole(), now)
        });
        let listed: Vec<BatchStatus> = listed.collect::<Result<_>>()?;
        Ok(BatchList { next: batches.next().and(listed.last()).map(|status| status.batch), batches: listed })
    }

    /// Logs the batches that have finished and queues their webhooks. It runs last in a round, when it is known
    /// which failures a workflow has handled.
    pub fn announce_finished(&mut self, tx: &mut Tx<'_>, space: &mut Space) -> Result<()> {
        for id in self.webhook_outbox.take_finished() {
            let Some(batch) =
                self.table.batches.get(&id).filter(|batch| batch.is_finished() && !space.log.is_off)
            else {
                continue;
            };
            let status = self.batch_status(&batch.whole(), tx.now)?;
            let mut remark = Remark::on_batch("batch-finished", id, &status.owner).of_jobs(status.jobs);
            remark.event.outcome = Some(match status {
                _ if status.is_success() => Outcome::Succeeded,
                BatchStatus { failed: 1.., .. } => Outcome::Failed,
                BatchStatus { cancelled: 1.., .. } => Outcome::Cancelled,
                _ => Outcome::Skipped,
            });
            remark.because(Some(&status.summary())).log(space)?;
            if let Some(url) = batch.header.rare.webhook.clone() {
                self.webhook_outbox.add(tx, url, status)?;
                self.effects.push(Effect::Run(BackgroundTask::Webhook));
            }
        }
        Ok(())
    }
}
