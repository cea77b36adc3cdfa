//! Reserves room on a taker for a large job that smaller ones would otherwise overtake for ever. Smaller jobs are then
//! backfilled: they start only in room that it does not need, or if they end before the jobs that it waits for.

use super::Scheduler;
use crate::store::Now;
use crate::table::{QueueKey, within};
use crate::takers::{Reservation, Taker};
use crate::tuples::{Holder, Rank, Token};
use space_model::spec::Amounts;

/// The most jobs of one queue that can have reservations at once.
const RESERVED: usize = 256;

/// The time and resources that a reservation leaves for backfilling.
pub struct Gap {
    /// The time until the reserved job is expected to start.
    seconds: f64,
    /// The resources that are free now, and stay so even after it has started.
    pub spare: Amounts,
}

impl Scheduler<'_> {
    /// A taker's reservation, for as long as it could still start that job.
    pub fn reservation<'s>(&self, taker: &'s Taker, now: Now) -> Option<&'s Reservation> {
        taker.reservation.as_deref().filter(|Reservation { queue, rank, .. }| {
            self.table.ready.reservations(*rank).contains(&taker.holder)
                && self.may_have(taker, queue, *rank, now)
        })
    }

    pub(super) fn reservers(&self, rank: Rank, now: Now) -> impl Iterator<Item = &Taker> {
        let takers = self.table.ready.reservations(rank).iter().filter_map(|holder| self.takers.get(*holder));
        takers.filter(move |taker| {
            self.reservation(taker, now).is_some_and(|reservation| reservation.rank == rank)
        })
    }

    fn gap_before(
        &self,
        taker: &Taker,
        (queue, rank): (&QueueKey, Rank),
        is_earlier: impl Fn(&Token) -> bool,
        now: Now,
    ) -> Option<Gap> {
        let offer = taker.offer.as_ref()?;
        let (needs, ends) =
            (self.sized(offer, &queue.needs, rank), self.ends(taker, Self::cautious_estimate, now));
        let (mut seconds, mut room) = (0.0, offer.capacity());
        for (end, _, held) in ends.iter().rev().filter(|(_, token, _)| is_earlier(token)) {
            room.subtract(held);
            if !needs.has_room(offer, &room) {
                seconds = *end;
                break;
            }
        }
        let staying = ends.iter().filter(|(end, ..)| *end > seconds || seconds == 0.0);
        let room = staying.fold(offer.capacity(), |room, (.., held)| room.minus(held));
        let claim = needs.claim(offer, &room);
        Some(Gap { seconds, spare: room.minus(&claim).capped(&taker.free()) })
    }

    pub(super) fn gap(&self, taker: &Taker, now: Now) -> Option<Gap> {
        let Reservation { queue, rank, earlier } = self.reservation(taker, now)?;
        self.gap_before(taker, (queue, *rank), |token| earlier.binary_search(token).is_ok(), now)
    }

    pub(super) fn fits_into(&self, gap: &Gap, taker: &Taker, queue: &QueueKey, rank: Rank) -> bool {
        let estimate = || self.cautious_estimate(taker, rank, queue.needs.time);
        taker
            .offer
            .as_ref()
            .is_some_and(|offer| self.sized(offer, &queue.needs, rank).has_room(offer, &gap.spare))
            || estimate().is_some_and(|estimate| estimate.upper() < gap.seconds)
    }

    /// The job of a queue that a taker must reserve room for before it starts a later job. That is the first job
    /// without a reservation, or a reserved one that this taker could start in less than half the time.
    pub(super) fn unreserved(
        &self,
        taker: &Taker,
        queue: &QueueKey,
        (first, before): (Rank, Rank),
        now: Now,
    ) -> Option<Rank> {
        let soonest = self
            .reservers(first, now)
            .filter_map(|other| Some(self.gap(other, now)?.seconds))
            .reduce(f64::min);
        let is_sooner = soonest.is_some_and(|soonest| {
            self.gap_before(taker, (queue, first), |_| true, now)
                .is_some_and(|gap| 2.0 * gap.seconds < soonest)
        });
        let mut ranks = within(self.table.ready.get(queue)?, first..=before).take(RESERVED);
        let rank = ranks.find(|rank| is_sooner || self.reservers(*rank, now).next().is_none());
        rank.filter(|rank| self.may_have(taker, queue, *rank, now))
    }

    /// The takers that keep room for a job once this one does too.
    pub fn reservers_with(&self, holder: Holder, rank: Rank, now: Now) -> Vec<Holder> {
        self.reservers(rank, now).map(|taker| taker.holder).chain([holder]).collect()
    }
}
