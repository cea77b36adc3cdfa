//! Among jobs of equal priority, prefers those whose input files a taker has cached and whose length suits its speed.

use super::Scheduler;
use super::forecast::SHORTEST;
use super::next::in_turn;
use crate::error::Result;
use crate::estimates::Basis;
use crate::store::Tx;
use crate::table::{QueueKey, within};
use crate::takers::{Taker, stored_inputs};
use crate::tuples::{Rank, priority_of};

/// How many of the next jobs, and how many of the next batches, are looked at.
const LOOKAHEAD: usize = 16;

/// After a taker has passed over the oldest job this often, it gets that one.
const PASSES: u32 = 100;

impl Scheduler<'_> {
    /// Counts a job's inputs from the file store: those that the taker has cached, and all of them.
    fn cached_inputs(&self, tx: &Tx<'_>, taker: &Taker, rank: Rank) -> Result<(usize, usize)> {
        let spec = self.table.describe(tx, rank, None)?.spec;
        let has = |file: &u64| taker.cached.files.contains(file);
        Ok((stored_inputs(&spec).filter(has).count(), stored_inputs(&spec).count()))
    }

    /// How strongly the policy prefers this job to the oldest one, given the taker's speed.
    fn length_preference(&self, taker: &Taker, queue: &QueueKey, oldest: Rank, rank: Rank) -> f64 {
        let length = |rank| {
            let estimate = self.estimate(taker, rank, queue.needs.time)?;
            (estimate.basis < Basis::Limit).then_some(estimate.mean.max(SHORTEST))
        };
        let ratio = length(rank).zip(length(oldest)).map_or(1.0, |(length, oldest)| length / oldest);
        self.plans.policy.length_preference(self.relative_speed(taker), ratio)
    }

    fn relative_speed(&self, taker: &Taker) -> f64 {
        self.accounting.estimates().speed(&taker.processor) / self.accounting.estimates().usual_speed()
    }

    /// The job to hand out in place of `oldest`: of the same queue and priority, and usually `oldest` itself.
    pub fn nearest(&self, tx: &Tx<'_>, taker: &Taker, queue: &QueueKey, oldest: Rank) -> Result<Rank> {
        let (has_files, leans) = (
            !taker.cached.files.is_empty(),
            self.plans.policy.length_preference(self.relative_speed(taker), f64::MAX) != 0.0,
        );
        if !has_files && !leans {
            return Ok(oldest);
        }
        let may_pass_over = taker.cached.passes < PASSES && self.reservation(taker, tx.now).is_none();
        let (cached, all) = if has_files { self.cached_inputs(tx, taker, oldest)? } else { (0, 0) };
        let mut candidates = Vec::new();
        if let Some(ranks) = self.table.ready.get(queue).filter(|_| may_pass_over && (cached < all || leans))
        {
            let next_batch = |rank: &Rank| {
                within(ranks, self.table.find_batch(*rank)?.ranks().end() + 1..=Rank::MAX).next()
            };
            let batches = std::iter::successors(next_batch(&oldest), next_batch).take(LOOKAHEAD);
            let batches = batches.filter_map(|first| {
                Some(*in_turn(self.table.find_batch(first)?, queue, ranks).next()?.start())
            });
            // In a workflow, stay within the step, since any other step is less urgent.
            let last = self
                .table
                .batch_of(oldest)
                .map(|batch| batch.workflow().map_or(Rank::MAX, |_| *batch.similar_jobs(oldest).end()))?;
            let next_jobs = within(ranks, oldest + 1..=last).take(if cached < all { LOOKAHEAD } else { 0 });
            candidates.extend(
                (next_jobs.chain(batches))
                    .filter(|rank| priority_of(*rank) == priority_of(oldest))
                    .filter(|rank| self.may_have(taker, queue, *rank, tx.now))
                    .map(|rank| (rank, self.length_preference(taker, queue, oldest, rank))),
            );
        }
        let (mut nearest, mut best) = (oldest, (cached, 0.0));
        for (rank, length_preference) in candidates {
            let score = (
                if cached < all { self.cached_inputs(tx, taker, rank)?.0 } else { cached },
                length_preference,
            );
            if score > best {
                (nearest, best) = (rank, score);
            }
        }

        Ok(nearest)
    }
}
