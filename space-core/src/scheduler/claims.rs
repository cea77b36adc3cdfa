//! Decides how much a job books: the memory that was learned for it, its GPUs, and its draw on the space's limits.

use super::Scheduler;
use crate::store::Now;
use crate::table::{Batch, QueueKey, within};
use crate::takers::Taker;
use crate::tuples::Rank;
use space_model::job::Status;
use space_model::spec::{Amount, Amounts, Needs, Offer};
use std::borrow::Cow;

/// Until something is learned, a job books its cores' share of the memory, but at least this. It may use several times that.
const FIRST_MEMORY: u64 = 256 << 20;
const FIRST_GROWTH: u64 = 4;
/// No job is held to less, since a program's peak varies by a few megabytes anyway.
const LEAST_LIMIT: u64 = 64 << 20;

/// Rounds up to three significant bits. Calls share a worker only if their limits are equal.
fn coarse(bytes: u64) -> u64 {
    bytes.checked_next_multiple_of(1 << bytes.max(1).ilog2().saturating_sub(2)).unwrap_or(bytes)
}

impl Scheduler<'_> {
    /// For a job whose memory is learned: what it books on this taker, and the most that it may use.
    pub(super) fn learned_memory(&self, offer: &Offer, needs: &Needs, rank: Rank) -> Option<(u64, u64)> {
        let stats = needs.auto_memory.then(|| self.table.runtime_stats(rank))??;
        let (all, most) = (offer.resources.memory, offer.most_job_memory());
        if needs.exclusive {
            return Some((most, most));
        }
        // A batch system ends a job at what it has booked.
        let is_strict = offer.queue.is_some() && !needs.is_for_pilots(offer);
        let (booked, limit) =
            stats.peaks.learned(self.table.effort(rank).map(|effort| effort.amount)).unwrap_or_else(|| {
                let share = all as f64 * needs.resources.cpus.as_f64() / offer.resources.cpus.max(1) as f64;
                let booked = (share as u64).max(FIRST_MEMORY.min(all / FIRST_GROWTH));
                (booked, booked.saturating_mul(if is_strict { 1 } else { FIRST_GROWTH }))
            });
        let booked = if needs.resources.memory > 0 { needs.resources.memory } else { booked }.min(most);
        let limit = coarse(limit.max(booked).max(LEAST_LIMIT)).min(most);
        Some((if is_strict { limit } else { booked }, limit))
    }

    /// The job's requirements, with the memory that it would book on this taker.
    pub(super) fn sized<'n>(&self, offer: &Offer, needs: &'n Needs, rank: Rank) -> Cow<'n, Needs> {
        let mut needs = Cow::Borrowed(needs);
        if let Some((booked, _)) = self.learned_memory(offer, &needs, rank) {
            needs.to_mut().resources.memory = booked;
        }
        needs
    }

    /// What a job books if it starts on this taker now. If it can, it keeps off the GPUs that are reserved for another job.
    pub fn claim(&self, taker: &Taker, queue: &QueueKey, rank: Rank, now: Now) -> Amounts {
        let Some(offer) = &taker.offer else { return Amounts::default() };
        let (needs, free) = (self.sized(offer, &queue.needs, rank), taker.free());
        let is_another = || self.reservation(taker, now).is_some_and(|reserved| reserved.queue != *queue);
        let gap = (needs.cards() > 0 && is_another()).then(|| self.gap(taker, now)).flatten();
        let spare = gap.map(|gap| gap.spare).filter(|spare| needs.has_room(offer, spare));
        needs.claim(offer, &spare.unwrap_or(free))
    }

    /// Whether a queue's first job would start if the limits of the space had room for it.
    fn waits_for_limits(&self, queue: &QueueKey, first: Rank, now: Now) -> bool {
        let (table, Needs { named, .. }) = (self.table, &*queue.needs);
        named.iter().all(|(name, wanted)| table.space_limits.most(name).is_none_or(|most| *wanted <= most))
            && table.exhausted_quota(&queue.owner).is_none()
            && table.find_batch(first).is_some_and(|batch| {
                let may_run = |taker: &Taker| {
                    taker.fits(&queue.owner, &queue.needs, now)
                        && self.preference(taker, first).is_some()
                        && self.check_goal(taker, batch, first, &queue.needs, now).is_ok()
                };
                batch.room() > 0 && self.takers.iter().any(may_run)
            })
    }

    /// The limit of the space that keeps a job from starting, if one does. Small jobs would overtake a large one for ever, so
    /// an amount is kept for an earlier job that wants more of it. It is also kept for one that wants more of something else,
    /// but only while none of its batch runs, so that fair share decides the rest.
    pub(super) fn exhausted_limit<'q>(&self, queue: &'q QueueKey, rank: Rank, now: Now) -> Option<&'q str> {
        let (table, own) = (self.table, &queue.needs);
        let is_stuck = |other: &Needs, first: Rank| {
            let is_larger = other.resources.cpus > own.resources.cpus
                || other.resources.memory > own.resources.memory
                || other.cards() > own.cards()
                || other.exclusive && !own.exclusive
                || other.named.iter().any(|(name, wanted)| Some(wanted) > own.named.get(name));
            let has_started =
                |batch: &Batch| within(table.sets.with(Status::Submitted), batch.ranks()).next().is_some();
            is_larger && !table.find_batch(first).is_some_and(has_started)
        };
        let is_short = |(name, amount): &(&String, &Amount)| {
            let Some(free) = table.space_limits.free(name) else { return false };
            let left = Amount::from_thousandths(free.thousandths().saturating_sub(amount.thousandths()));
            **amount > free
                || table.ready.queues().filter(|(other, _)| !other.spare).any(|(other, ranks)| {
                    let wanted = other.needs.named.get(*name).filter(|wanted| **wanted > left);
                    wanted.zip(ranks.min()).is_some_and(|(wanted, first)| {
                        first < rank
                            && (wanted > *amount || is_stuck(&other.needs, first))
                            && self.waits_for_limits(other, first, now)
                    })
                })
        };
        own.named.iter().find(is_short).map(|(name, _)| name.as_str())
    }
}
