//! Decides whether a job should go to a better taker than the one that asks for it.

use super::Scheduler;
use super::goals::price_per_core;
use super::policy::{Bid, Cost, JobTraits};
use crate::store::Now;
use crate::table::{LARGE, QueueKey};
use crate::takers::DEFAULT_WAIT;
use crate::takers::{Taker, Waiting};
use crate::tuples::{Holder, Rank, Token};

/// The most takers that one taker is compared with, and the most waiting takers that are searched for them.
const RIVALS: usize = 256;

const LOOKED_AT: usize = 4 * RIVALS;

impl Scheduler<'_> {
    /// Some of the other takers that could get a job at once and that may serve the same owner as this one.
    fn rivals<'s>(&'s self, taker: &'s Taker) -> impl Iterator<Item = &'s Taker> {
        let parked = self.takers.parked_from(0).take(LOOKED_AT).map(|(_, taker)| taker);
        // A site that forecasts will ask again in a moment, which is sooner than any batch system starts a job.
        let sites = self.takers.each_site().take(if taker.has_queue() { RIVALS } else { 0 });
        let returning = sites
            .filter(|site| site.forecasts() && site.parked.is_none())
            // One user must not be able to hold up a site that serves many.
            .filter(|site| site.only_for.is_none() || site.user == taker.user);
        let has_room =
            |other: &&Taker| other.holder != taker.holder && other.has_free_cores() && !other.is_queue_full();
        let overlaps = |other: &&Taker| {
            taker.only_for.is_none() || other.only_for.is_none() || other.only_for == taker.only_for
        };
        returning.chain(parked).filter(has_room).filter(overlaps).take(RIVALS)
    }

    fn bid(&self, taker: &Taker, queue: &QueueKey, rank: Rank, now: Now) -> Bid {
        let offer = taker.offer.as_ref();
        Bid {
            wait: taker.wait(offer.map_or(1, |offer| queue.needs.cores(offer)), now),
            transfer: self.transfer_seconds(taker, self.table.large_inputs(rank))
                + taker.start_seconds(queue, now),
            run: self.estimate(taker, rank, queue.needs.time).map_or(0.0, |estimate| estimate.mean),
            usual_run: self
                .accounting
                .estimates()
                .overall(&taker.processor)
                .map_or(0.0, |estimate| estimate.mean),
            speed: self.accounting.estimates().speed(&taker.processor),
            price: offer.map_or(0.0, |offer| price_per_core(offer, &queue.needs)),
            seniority: taker.holder.number() as f64,
            lot: fastrand::Rng::with_seed(taker.luck ^ rank).u32(..),
        }
    }

    /// The job's own ranking of takers comes before the policy's. A taker for which that is unknown comes last.
    fn cost_of(&self, taker: &Taker, queue: &QueueKey, bid: &Bid) -> (f64, Cost) {
        let ranked = queue.needs.rank.as_ref().and_then(|ranking| ranking.value(taker.offer.as_ref()?));
        (ranked.map_or(f64::INFINITY, |value| -value), self.plans.policy.cost(bid))
    }

    fn cost(&self, taker: &Taker, queue: &QueueKey, rank: Rank, now: Now) -> (f64, Cost) {
        self.cost_of(taker, queue, &self.bid(taker, queue, rank, now))
    }

    /// Whether a better taker has room for the job. All takers consider jobs in the same order, so the best taker
    /// for the first job always takes it.
    pub(super) fn has_better_taker(&self, taker: &Taker, queue: &QueueKey, rank: Rank, now: Now) -> bool {
        // The other takers would not take such a job first, since they prefer those whose inputs their own sites keep.
        if self.takers.iter().len() < 2 || self.has_inputs_of(taker, rank) {
            return false;
        }
        let bid = self.bid(taker, queue, rank, now);
        let stakes = JobTraits {
            would_queue: taker.has_queue(),
            run: bid.run,
            transfer: self
                .table
                .large_inputs(rank)
                .iter()
                .map(|input| input.bytes as f64 / LARGE as f64)
                .sum::<f64>()
                + taker.start_seconds(queue, now),
        };
        let own = self.cost_of(taker, queue, &bid);
        (queue.needs.rank.is_some() || self.plans.policy.compares(&stakes))
            && self.rivals(taker).any(|rival| {
                // A taker with a plug-in considers jobs in its own order, so no job is left to it.
                let offer = rival.offer.as_ref().filter(|offer| offer.batches.is_none());
                offer
                    .is_some_and(|offer| self.sized(offer, &queue.needs, rank).has_room(offer, &rival.free()))
                    && self.cost(rival, queue, rank, now) < own
                    && self.may_have(rival, queue, rank, now)
                    && self.gap(rival, now).is_none_or(|gap| self.fits_into(&gap, rival, queue, rank))
                    && !self.starts_sooner_elsewhere(rival, queue, rank, now)
            })
    }

    /// Whether busy takers will have started all jobs of a queue before the start time that this taker forecasts.
    pub(super) fn starts_sooner_elsewhere(
        &self,
        taker: &Taker,
        queue: &QueueKey,
        rank: Rank,
        now: Now,
    ) -> bool {
        let told = taker.offer.as_ref().and_then(|offer| taker.forecast_wait(queue.needs.cores(offer), now));
        let Some(wait) = told.filter(|wait| *wait > 0.0) else { return false };
        let (Some(batch), Some(ranks)) = (self.table.find_batch(rank), self.table.ready.get(queue)) else {
            return false;
        };
        let own = std::cell::LazyCell::new(|| self.cost(taker, queue, rank, now));
        let others = self.takers.iter().filter(|other| !other.has_queue()).take(RIVALS);
        let sooner = others.filter(|other| self.may_have(other, queue, rank, now)).map(|other| {
            let (bid, estimate) =
                (self.bid(other, queue, rank, now), self.mean_estimate(other, rank, queue.needs.time));
            let slots =
                estimate.map(|estimate| self.slots(other, (batch, rank), &queue.needs, estimate.mean, now));
            let is_better =
                |start: f64| start > 0.0 && self.cost_of(other, queue, &Bid { wait: start, ..bid }) < *own;
            slots
                .iter()
                .flatten()
                .filter(|slots| is_better(slots.start))
                .map(|slots| slots.started_by(wait))
                .sum::<f64>()
        });
        sooner.sum::<f64>() >= ranks.len() as f64
    }

    /// Picks the overdue jobs of a taker that idle takers have room for. Slow takers do not count as idle, or two
    /// stuck queues would pass a job back and forth. None if no job is overdue.
    pub fn recall(&self, holder: Holder, now: Now) -> Option<Vec<Token>> {
        let taker = self.takers.get(holder).filter(|taker| taker.is_overdue(taker.backlog.oldest, now));
        let taker = taker?;
        let overdue: Vec<_> = taker
            .backlog
            .waiting
            .iter()
            .filter(|(_, waiting)| taker.is_overdue(waiting.since, now))
            .collect();
        if overdue.is_empty() {
            return None;
        }
        let is_idle = |other: &&Taker| {
            !other.backlog.is_slow && other.backlog.waiting.is_empty() && !other.is_queue_full()
        };
        let mut rooms: Vec<_> =
            self.rivals(taker).filter(is_idle).map(|other| (other, other.free())).collect();
        let mut recalled = Vec::new();
        for (token, Waiting { queue, is_recalled, .. }) in overdue {
            let room = rooms.iter_mut().find_map(|(other, free)| {
                let offer = other.offer.as_ref()?;
                let booking = self.sized(offer, &queue.needs, token.rank).booking(offer, free);
                let would = self.may_have(other, queue, token.rank, now)
                    && other
                        .forecast_wait(queue.needs.share(offer).cpus, now)
                        .is_none_or(|wait| wait <= DEFAULT_WAIT);
                (would && booking.within(free)).then(|| free.subtract(&booking))
            });
            recalled.extend(room.filter(|()| !is_recalled).map(|()| *token));
        }
        Some(recalled)
    }
}
