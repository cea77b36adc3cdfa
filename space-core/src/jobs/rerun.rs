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
use std::collections::BTreeMap;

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
        if changes.max_placeholders() * self.table.batch_of(first)?.details.longest_value
            > limits::FILLED_BYTES
        {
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

    /// Those of these jobs that have one of the outcomes, and that can run at all.
    fn rerunnable(&self, batch: &Batch, ranks: &Ranks, outcomes: impl Iterator<Item = Outcome>) -> Ranks {
        let mut ranks =
            outcomes.fold(Ranks::new(), |all, outcome| all | (ranks & self.table.sets.ended(outcome)));
        if batch.header.rare.opening.is_some_and(|opening| opening.is_cut_short) {
            ranks.remove(*batch.ranks().end());
        }
        ranks
    }

    /// The selected jobs that have succeeded, without the placeholders of steps that have fanned out.
    fn succeeded(&self, batch: &Batch, selection: &Selection) -> Ranks {
        let ranks = run(selection.ranks.clone()) & self.table.sets.ended(Outcome::Succeeded);
        let Some(graph) = batch.workflow() else { return ranks };
        let steps = graph.steps_within(&selection.ranks).map(|number| &graph.steps[number as usize]);
        steps.fold(Ranks::new(), |all, step| all | run(step.vertex.jobs.clone())) & ranks
    }

    /// The jobs that have used results which a rerun of these replaces, by batch. Those that were skipped are revived later.
    fn outdated_by(&self, id: u64, ranks: &Ranks, rerun: &Rerun) -> Result<BTreeMap<u64, Ranks>> {
        let mut dependants = if rerun.succeeded {
            workflow::all_dependants(&self.table, id, ranks)?
        } else {
            // A step that has merged what there was would lack the new results, in a workflow that then counts as a success.
            let skipped = run(self.table.batch(id)?.ranks()) & self.table.sets.ended(Outcome::Skipped);
            let readers = workflow::partial_readers(&self.table, id, &(skipped | ranks));
            let readers = readers - &self.table.sets.blocked;
            let mut dependants = workflow::all_dependants(&self.table, id, &readers)?;
            *dependants.entry(id).or_default() |= readers;
            dependants
        };
        for (id, jobs) in &mut dependants {
            let batch = self.table.batch(*id)?;
            if let Some(rank) = self.table.split_off_touched(&mut jobs.clone()).first() {
                refuse!(
                    Conflict,
                    "job {} has started with the results that would be replaced, so nothing runs again; wait for it, or cancel it first",
                    batch.job_id(*rank)
                );
            }
            let outcomes = [Outcome::Succeeded, Outcome::Failed].into_iter();
            *jobs = self.rerunnable(
                batch,
                &(&*jobs - ranks),
                outcomes.chain(rerun.cancelled.then_some(Outcome::Cancelled)),
            );
        }
        dependants.retain(|_, jobs| !jobs.is_empty());
        let has_copies = |other: &&u64| {
            **other != id && self.table.batch(**other).is_ok_and(|other| other.header.has_result_inputs)
        };
        if let Some(other) = dependants.keys().find(has_copies) {
            refuse!(
                Conflict,
                "batch {other} would run again with the old results that it got as job: inputs, so nothing runs again; purge it first, and submit it anew afterwards"
            );
        }
        Ok(dependants)
    }

    pub(super) fn admit_reopening(&self, id: u64) -> Result<()> {
        let batch = self.table.batch(id)?;
        if batch.details.reopenings.len() >= limits::RERUNS {
            refuse!(TooLarge, "a batch is retried at most {} times; submit these jobs anew", limits::RERUNS);
        } else if batch.workflow().is_some() && !batch.details.purged.ranks.is_empty() {
            refuse!(
                Conflict,
                "jobs of workflow {id} were purged, whose outputs others may need; submit it anew"
            );
        }
        Ok(())
    }

    /// Runs finished jobs again, along with the jobs that were skipped because of them. If they include succeeded ones, so
    /// does all that depends on them. Returns how many.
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
        let (id, batch) = (selection.batch, self.table.batch(selection.batch)?);
        let ranks = self.rerunnable(batch, &run(selection.ranks.clone()), outcomes);
        let mut ranks = workflow::worth_retrying(&self.table, batch, selection, ranks);
        if rerun.succeeded {
            ranks |= self.succeeded(batch, selection);
        }
        if ranks.is_empty() {
            return Ok(0);
        }
        let outdated = self.outdated_by(id, &ranks, &rerun)?;
        outdated.keys().chain([&id]).try_for_each(|id| self.admit_reopening(*id))?;
        let mut count = ranks.len() + outdated.values().map(Ranks::len).sum::<u64>();
        self.drafts.admit_jobs(&self.table, &batch.header.owner, count)?;
        let changed = rerun.changes.as_ref().map(|changes| self.to_change(batch, &ranks, changes));
        let changed = changed.transpose()?.unwrap_or_default();
        changed
            .min()
            .zip(rerun.changes.as_ref())
            .map(|(first, changes)| self.admit_changes(tx, first, changes))
            .transpose()?;

        let batch = self.table.batch_mut(id)?;
        batch.header.rare.max_fails = rerun.max_fails.map(|most| most.max(1)).or(batch.header.rare.max_fails);
        // The checkpoints of jobs whose inputs will change are worthless.
        let how = |ranks, changes: Option<JobSpec>, is_outdated: bool| Reopening {
            ranks,
            position: 0,
            changes: changes.map(Box::new),
            fresh: rerun.fresh || is_outdated,
            must_run: rerun.succeeded,
            redo: None,
        };
        self.store_reopening(tx, id, how(&ranks - &changed, None, rerun.succeeded))?;
        self.store_reopening(tx, id, how(changed, rerun.changes, rerun.succeeded))?;
        self.unfinish(tx, space, id, &ranks)?;
        for (batch, ranks) in outdated {
            self.store_reopening(tx, batch, how(ranks.clone(), None, true))?;
            self.unfinish(tx, space, batch, &ranks)?;
            self.plan(batch, tx);
        }
        for (batch, revived) in self.revive_dependants(tx, space)? {
            count += revived.len();
            self.store_reopening(tx, batch, how(revived, None, rerun.succeeded))?;
            self.plan(batch, tx);
        }
        self.plan(id, tx);
        Ok(count)
    }

    pub(super) fn unfinish(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        id: u64,
        ranks: &Ranks,
    ) -> Result<()> {
        let status = if self.table.batch(id)?.has_dependencies() { Status::Waiting } else { Status::New };
        self.attempts(tx, space).unfinish(id, ranks, status)?;
        self.reviews.block_reopened(&mut self.table, id, ranks);
        Ok(())
    }

    /// Stores a reopening at the batch's current position.
    pub(super) fn store_reopening(
        &mut self,
        tx: &mut Tx<'_>,
        id: u64,
        mut reopening: Reopening,
    ) -> Result<()> {
        if reopening.ranks.is_empty() {
            return Ok(());
        }
        reopening.ranks.optimize();
        let (batch, count) = (self.table.batch(id)?, reopening.ranks.len());
        reopening.position = batch.results;
        tx.put(
            Key::new(Table::Reopening).number(id).number(batch.details.reopenings.len() as u64),
            &reopening,
        )?;
        // The stored set may still have jobs that finished while they were held.
        self.table.store_held(tx, batch)?;
        self.takers.reconsider(&reopening.ranks);
        self.table.kept.is_review_due |= batch.keeping().is_some();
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
