//! Among jobs of equal priority, prefers those whose input files a taker has cached and whose length suits its speed. The server
//! infers a taker's files from the jobs that it has handed out, so takers need not list their caches.

use super::forecast::SHORTEST;
use crate::error::Result;
use crate::jobs::batch::Batch;
use crate::jobs::ready::QueueKey;
use crate::jobs::takers::Taker;
use crate::jobs::{Jobs, within};
use crate::schedule::Basis;
use crate::space::{Holder, Rank, priority_of};
use crate::store::Tx;
use space_model::spec::JobSpec;
use std::collections::VecDeque;

/// Files that are remembered for each taker.
const REMEMBERED: usize = 256;
/// How many of the next jobs, and how many of the next batches, are looked at.
const LOOKAHEAD: usize = 16;
/// After a taker has passed over the oldest job this often, it gets that one.
const PASSES: u32 = 100;
/// In bytes per second: the default bandwidth of a taker, and the bandwidth assumed for a slow link.
const BANDWIDTH: u64 = 100 << 20;
const SLOW_BANDWIDTH: f64 = (1 << 20) as f64;

/// The first 64 bits of a file's or folder's hash, and its size in bytes.
#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct LargeInput(u64, u64);

impl LargeInput {
    pub fn new(hash: &str, bytes: u64) -> Option<Self> {
        Some(Self(start_of(hash)?, bytes)).filter(|_| bytes as f64 >= SLOW_BANDWIDTH)
    }
}

impl Batch {
    pub fn slow_transfer_seconds(&self) -> f64 {
        self.header.large_inputs.iter().map(|input| input.1 as f64 / SLOW_BANDWIDTH).sum()
    }
}

impl Taker {
    pub fn transfer_seconds(&self, batch: &Batch) -> f64 {
        let lacking = batch.header.large_inputs.iter().filter(|input| !self.cached.files.contains(&input.0));
        let bandwidth = self.offer.as_ref().and_then(|offer| offer.bandwidth).unwrap_or(BANDWIDTH);
        lacking.map(|input| input.1 as f64 / bandwidth as f64).sum()
    }
}

#[derive(Default)]
pub struct Cached {
    /// The first 64 bits of each file's hash, most recent first.
    files: VecDeque<u64>,
    passes: u32,
}

fn start_of(source: &str) -> Option<u64> {
    u64::from_str_radix(source.trim_start_matches("tree:").get(..16)?, 16).ok()
}

fn stored_inputs(spec: &JobSpec) -> impl Iterator<Item = u64> {
    spec.inputs.iter().filter_map(|input| start_of(&input.source)).take(REMEMBERED)
}

impl Cached {
    pub fn note(&mut self, spec: &JobSpec) {
        for file in stored_inputs(spec) {
            self.files.retain(|other| *other != file);
            self.files.push_front(file);
        }
        self.files.truncate(REMEMBERED);
    }
}

impl Jobs {
    /// Counts a job's inputs from the file store: those that the taker has cached, and all of them.
    fn cached_inputs(&mut self, tx: &Tx<'_>, holder: Holder, rank: Rank) -> Result<(usize, usize)> {
        let spec = self.describe(tx, rank, None)?.spec;
        let has =
            |file: &u64| self.takers.all.get(&holder).is_some_and(|taker| taker.cached.files.contains(file));
        Ok((stored_inputs(&spec).filter(has).count(), stored_inputs(&spec).count()))
    }

    /// How strongly the policy prefers this job to the oldest one, given the taker's speed.
    fn length_preference(&self, taker: &Taker, queue: &QueueKey, oldest: Rank, rank: Rank) -> f64 {
        let length = |rank| {
            let estimate = self.estimate(taker, self.runtime_stats(rank)?, queue.needs.time)?;
            (estimate.basis < Basis::Limit).then_some(estimate.mean.max(SHORTEST))
        };
        let ratio = length(rank).zip(length(oldest)).map_or(1.0, |(length, oldest)| length / oldest);
        self.policy.length_preference(self.relative_speed(taker), ratio)
    }

    fn relative_speed(&self, taker: &Taker) -> f64 {
        self.estimates.speed(&taker.processor) / self.estimates.usual_speed()
    }

    /// The job to hand out in place of `oldest`: of the same queue and priority, and usually `oldest` itself.
    pub(super) fn nearest(
        &mut self,
        tx: &Tx<'_>,
        holder: Holder,
        queue: &QueueKey,
        oldest: Rank,
    ) -> Result<Rank> {
        let Some(taker) = self.takers.all.get(&holder) else { return Ok(oldest) };
        let (has_files, leans) = (
            !taker.cached.files.is_empty(),
            self.policy.length_preference(self.relative_speed(taker), f64::MAX) != 0.0,
        );
        if !has_files && !leans {
            return Ok(oldest);
        }
        let may_pass_over = taker.cached.passes < PASSES && self.reservation(taker, tx.now).is_none();
        let (cached, all) = if has_files { self.cached_inputs(tx, holder, oldest)? } else { (0, 0) };
        let mut candidates = Vec::new();
        if let Some((ranks, taker)) = self
            .ready
            .get(queue)
            .zip(self.takers.all.get(&holder))
            .filter(|_| may_pass_over && (cached < all || leans))
        {
            let next_batch =
                |rank: &Rank| within(ranks, self.find_batch(*rank)?.ranks().end() + 1..=Rank::MAX).next();
            let batches = std::iter::successors(next_batch(&oldest), next_batch).take(LOOKAHEAD);
            let batches = batches.filter_map(|first| {
                Some(*Self::in_turn(self.find_batch(first)?, queue, ranks).next()?.start())
            });
            // In a workflow, stay within the step, since any other step is less urgent.
            let last = self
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
                if cached < all { self.cached_inputs(tx, holder, rank)?.0 } else { cached },
                length_preference,
            );
            if score > best {
                (nearest, best) = (rank, score);
            }
        }
        if let Some(taker) = self.takers.all.get_mut(&holder) {
            taker.cached.passes = if nearest == oldest { 0 } else { taker.cached.passes + 1 };
        }
        Ok(nearest)
    }
}
