//! Runs finished jobs again. One record covers any number of them.

use super::Jobs;
use crate::error::{Result, refuse};
use crate::store::{Key, Table, Tx};
use crate::table::{Batch, Reopening, Selection, run, within};
use crate::tuples::{Rank, Ranks, Space};
use crate::workflow;
use space_model::job::{Outcome, Status};
use space_model::limits;
use space_model::spec::JobSpec;
use space_model::wire::Rerun;

impl Jobs {
    /// Picks the jobs that a retry's changes apply to. In a workflow, steps that were only skipped are left out,
    /// unless there are no others.
    fn to_change(&self, batch: &Batch, ranks: &Ranks, changes: &JobSpec) -> Result<Ranks> {
        let own = ranks - self.table.sets.ended(Outcome::Skipped);
        let own = if own.is_empty() { ranks } else { &own };
        let next_step = |rank: &Rank| within(own, batch.similar_jobs(*rank).end() + 1..=Rank::MAX).next();
        let firsts: Vec<Rank> = std::iter::successors(own.min(), next_step).collect();
        if let Some(listing) = firsts.iter().find(|rank| batch.awaits_listing(**rank)) {
            let step = batch.step_name(*listing).unwrap_or_default();
            refuse!(
                Conflict,
                "step {step} has not fanned out, so it has no jobs to change; retry it as it is, or submit the workflow anew"
            );
        } else if let [one, other, ..] = firsts[..]
            && changes.has_program()
        {
            let [one, other] = [one, other].map(|rank| batch.step_name(rank).unwrap_or_default());
            refuse!(Invalid, "the steps {one} and {other} would both get this command; name one with --step");
        }
        Ok(firsts.into_iter().fold(Ranks::new(), |all, rank| all | run(batch.similar_jobs(rank))) & ranks)
    }

    fn admit_changes(&self, tx: &Tx<'_>, first: Rank, changes: &JobSpec) -> Result<()> {
        if changes.max_placeholders() * self.table.batch_of(first)?.longest_value > limits::FILLED_BYTES {
            refuse!(
                TooLarge,
                "with this batch's values in their braces, the changes could pass the limit of {} bytes",
                limits::FILLED_BYTES
            );
        }
        let mut spec = self.table.describe(tx, first, None)?.spec;
        spec.amend(changes);
        spec.drop_replaced_inputs();
        Ok(spec.check()?)
    }

    /// Runs finished jobs again, along with the jobs that were skipped because of them. Returns how many.
    pub fn rerun(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        selection: &Selection,
        rerun: Rerun,
    ) -> Result<u64> {
        let outcomes = [Outcome::Failed, Outcome::Skipped]
            .into_iter()
            .chain(rerun.cancelled.then_some(Outcome::Cancelled));
        let (id, batch, selected) =
            (selection.batch, self.table.batch(selection.batch)?, run(selection.ranks.clone()));
        let ranks =
            outcomes.fold(Ranks::new(), |all, outcome| all | (&selected & self.table.sets.ended(outcome)));
        let ranks = workflow::worth_retrying(&self.table, batch, selection, ranks);
        if ranks.is_empty() {
            return Ok(0);
        } else if batch.reopenings.len() >= limits::RERUNS {
            refuse!(TooLarge, "a batch is retried at most {} times; submit these jobs anew", limits::RERUNS);
        } else if batch.workflow().is_some() && !batch.purged.ranks.is_empty() {
            refuse!(
                Conflict,
                "jobs of workflow {id} were purged, whose outputs others may need; submit it anew"
            );
        }
        self.drafts.admit_jobs(&self.table, &batch.header.owner, ranks.len())?;
        let changed = rerun.changes.as_ref().map(|changes| self.to_change(batch, &ranks, changes));
        let changed = changed.transpose()?.unwrap_or_default();
        changed
            .min()
            .zip(rerun.changes.as_ref())
            .map(|(first, changes)| self.admit_changes(tx, first, changes))
            .transpose()?;

        let batch = self.table.batch_mut(id)?;
        batch.header.max_fails = rerun.max_fails.map(|most| most.max(1)).or(batch.header.max_fails);
        let status = if batch.has_dependencies() { Status::Waiting } else { Status::New };
        self.store_reopening(tx, id, &ranks - &changed, None, rerun.fresh)?;
        self.store_reopening(tx, id, changed, rerun.changes, rerun.fresh)?;
        self.attempts(tx, space).unfinish(id, &ranks, status)?;
        self.reviews.block_reopened(&mut self.table, id, &ranks);
        let mut count = ranks.len();
        for (batch, revived) in self.revive_dependants(tx, space)? {
            count += revived.len();
            self.store_reopening(tx, batch, revived, None, rerun.fresh)?;
            self.plan(batch, tx.now);
        }
        self.plan(id, tx.now);
        Ok(count)
    }

    fn store_reopening(
        &mut self,
        tx: &mut Tx<'_>,
        id: u64,
        mut ranks: Ranks,
        changes: Option<JobSpec>,
        fresh: bool,
    ) -> Result<()> {
        if ranks.is_empty() {
            return Ok(());
        }
        ranks.optimize();
        let (batch, count) = (self.table.batch(id)?, ranks.len());
        let reopening = Reopening { ranks, position: batch.results, changes: changes.map(Box::new), fresh };
        tx.put(Key::new(Table::Reopening).number(id).number(batch.reopenings.len() as u64), &reopening)?;
        // The stored set may still have jobs that finished while they were held.
        self.table.store_held(tx, batch)?;
        self.takers.reconsider(&reopening.ranks);
        self.table.reopen(tx, id, reopening)?;
        self.count_reopened(tx, id, count)
    }

    fn count_reopened(&mut self, tx: &mut Tx<'_>, id: u64, count: u64) -> Result<()> {
        let batch = self.table.batch_mut(id)?;
        (batch.unfinished, batch.header.finished) = (batch.unfinished + count, None);
        tx.put(Batch::key(id), &batch.header)?;
        self.retention.unschedule(batch);
        Ok(())
    }
}
