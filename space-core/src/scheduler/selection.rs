//! Supports takers that filter jobs with a template or a plug-in, and computes the demand that is reported to sites.

use super::Scheduler;
use crate::estimates::{Basis, Estimate};
use crate::store::Now;
use crate::table::{QueueKey, run, within};
use crate::takers::Taker;
use crate::tuples::{Rank, Ranks};
use space_model::limits;
use space_model::wire::Demand;
use std::borrow::Cow;

impl<'a> Scheduler<'a> {
    /// A job's position in a taker's order of preference, where 0 is best. None if the taker is known not to want it.
    pub fn preference(&self, taker: &Taker, rank: Rank) -> Option<usize> {
        match taker.batches() {
            _ if taker.selection.declined.contains(rank) => None,
            Some(batches) => {
                self.table.find_batch(rank).and_then(|batch| batches.iter().position(|id| *id == batch.id))
            }
            None => Some(0),
        }
    }

    pub fn undeclined(&self, taker: &Taker, queue: &QueueKey) -> Option<Cow<'a, Ranks>> {
        let (ranks, declined) = (self.table.ready.get(queue)?, &taker.selection.declined);
        Some(if declined.is_empty() { Cow::Borrowed(ranks) } else { Cow::Owned(ranks - declined) })
    }

    /// The jobs of a queue that a taker has not declined. With a plug-in, only those of its most preferred batch that has any.
    pub(super) fn selected(&self, taker: &Taker, queue: &QueueKey) -> Option<Cow<'_, Ranks>> {
        let ranks = self.undeclined(taker, queue)?;
        let Some(batches) = taker.batches() else { return Some(ranks) };
        let mut spans = batches.iter().filter_map(|id| Some(self.table.batches.get(id)?.ranks()));
        Some(Cow::Owned(run(spans.find(|span| within(&ranks, span.clone()).next().is_some())?) & &*ranks))
    }

    /// The ready jobs that a site could run, grouped by queue and batch. Each group comes with its first job and its queue.
    pub fn demand(&self, taker: &Taker, now: Now) -> Vec<(Rank, QueueKey, Demand)> {
        let Some(offer) = taker.offer.as_ref().filter(|offer| offer.wants_demand()) else {
            return Vec::new();
        };
        let is_wanted = |queue: &QueueKey| {
            !queue.spare
                && taker.fits(&queue.owner, &queue.needs, now)
                && self.table.exhausted_quota(&queue.owner).is_none()
        };
        let (mut groups, mut stuck) = (
            Vec::new(),
            if offer.has_pilots() { self.takers.stuck(self.table, now) } else { Default::default() },
        );
        stuck.retain(|queue, _| queue.needs.is_for_pilots(offer));
        let ready = self.table.ready.queues_of(taker.only_for.as_ref()).map(|(queue, _)| queue);
        for queue in ready
            .chain(stuck.keys().copied().filter(|queue| self.table.ready.get(queue).is_none()))
            .filter(|queue| is_wanted(queue))
        {
            let (mut ranks, needs) = (self.undeclined(taker, queue).unwrap_or_default(), &queue.needs);
            if let Some(stuck) = stuck.get(queue) {
                *ranks.to_mut() |= stuck - &taker.selection.declined;
            }
            let mut next = ranks.min();
            while let Some((first, batch)) = next
                .and_then(|first| Some((first, self.table.find_batch(first)?)))
                .filter(|_| groups.len() < limits::PAGE_ITEMS)
            {
                next = within(&ranks, batch.ranks().end() + 1..=Rank::MAX).next();
                // Jobs that are stuck at another site already count against the batch's limit.
                let moving = stuck.get(queue).map_or(0, |stuck| stuck.range_cardinality(batch.ranks()));
                let room = batch.room().min(self.table.space_limits.room_for(&needs.named));
                // During an outage, one pilot is enough for the probes.
                let room = if self.outages.holds_at_site(&queue.owner, first, &taker.name) {
                    room.min(1)
                } else {
                    room
                };
                let jobs = ranks.range_cardinality(batch.ranks()).min(room.saturating_add(moving));
                if jobs == 0 || self.check_goal(taker, batch, first, needs, now).is_err() {
                    continue;
                }
                let sized = self.sized(offer, needs, first);
                let (resources, sharing) = match needs.is_for_pilots(offer) {
                    true => sized.packed_share(offer),
                    false => (sized.share(offer), 1),
                };
                let known =
                    |estimate: Option<Estimate>, worst| estimate.filter(|estimate| estimate.basis <= worst);
                let is_listed = needs.named.keys().any(|name| offer.named(name).is_some());
                let demand = Demand {
                    batch: batch.id,
                    name: batch.header.name.as_deref().map(String::from),
                    owner: batch.header.owner.clone(),
                    jobs,
                    resources,
                    per_share: (sharing > 1).then_some(sharing),
                    per_node: is_listed.then(|| sized.count_in(offer, &offer.capacity())),
                    nodes: needs.layout(offer).map_or(0, |layout| layout.nodes),
                    at_most_once: needs.at_most_once,
                    tags: needs.tags.clone(),
                    time_seconds: needs.time.max(needs.least_time).map(|time| time.as_secs_f64()),
                    mean_seconds: known(self.mean_estimate(taker, first, needs.time), Basis::Batch)
                        .map(|estimate| coarse(estimate.mean)),
                    longest_seconds: known(self.longest_estimate(taker, first, needs.time), Basis::Task)
                        .map(|estimate| coarse(estimate.upper())),
                };
                groups.push((first, queue.clone(), demand));
            }
        }
        groups.sort_by_key(|(first, ..)| *first);
        groups
    }
}

/// Rounds up by at most a fifth, so that the demand is not sent again for every result.
fn coarse(seconds: f64) -> f64 {
    ((seconds.log2() * 4.0).ceil() / 4.0).exp2()
}
