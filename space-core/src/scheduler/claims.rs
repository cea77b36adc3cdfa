//! Decides how much a job books: the memory that was learned for it, its GPUs, and its draw on the space's limits.

use super::Scheduler;
use crate::store::Now;
use crate::table::QueueKey;
use crate::takers::Taker;
use crate::tuples::Rank;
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
        let (all, most) =
            (offer.resources.memory, offer.resources.memory.min(offer.job_memory.unwrap_or(u64::MAX)));
        // A batch system ends a job at what it has booked.
        let is_strict = offer.queue.is_some() && !needs.is_for_pilots(offer);
        let (booked, limit) = stats.peaks.learned().unwrap_or_else(|| {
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

    /// The limit of the space that keeps a job from starting, if one does. What an earlier job waits for is kept for that job,
    /// or small requests would overtake a large one for ever.
    pub(super) fn exhausted_limit<'q>(&self, queue: &'q QueueKey, rank: Rank, now: Now) -> Option<&'q str> {
        let (table, limits) = (self.table, &self.table.space_limits);
        let is_short = |(name, amount): &(&String, &Amount)| {
            let Some(free) = limits.free(name) else { return false };
            let is_due = |other: &QueueKey, first: Rank| {
                first < rank
                    && other
                        .needs
                        .named
                        .iter()
                        .all(|(name, wanted)| limits.most(name).is_none_or(|most| *wanted <= most))
                    && table.exhausted_quota(&other.owner).is_none()
                    && table.find_batch(first).is_some_and(|batch| {
                        let may_run = |taker: &Taker| {
                            taker.fits(&other.owner, &other.needs, now)
                                && self.preference(taker, first).is_some()
                                && self.check_goal(taker, batch, first, &other.needs, now).is_ok()
                        };
                        batch.room() > 0 && self.takers.iter().any(may_run)
                    })
            };
            let left = Amount::from_thousandths(free.thousandths().saturating_sub(amount.thousandths()));
            **amount > free
                || table.ready.queues().any(|(other, ranks)| {
                    !other.spare
                        && other
                            .needs
                            .named
                            .get(*name)
                            .is_some_and(|wanted| wanted > *amount && *wanted > left)
                        && ranks.min().is_some_and(|first| is_due(other, first))
                })
        };
        queue.needs.named.iter().find(is_short).map(|(name, _)| name.as_str())
    }
}
