//! Supports takers that filter jobs with a template or a plug-in, and computes the demand that is reported to sites.

use super::orders::Walk;
use crate::error::Result;
use crate::jobs::ready::QueueKey;
use crate::jobs::takers::Taker;
use crate::jobs::{Jobs, run, within};
use crate::space::{Holder, Rank, Ranks};
use crate::store::{Now, Tx};
use space_model::job::{NAMESPACE, Status};
use space_model::limits;
use space_model::template::Template;
use space_model::wire::Demand;
use std::borrow::Cow;
use std::sync::Arc;

/// The most jobs that a taker's template may reject in one exchange.
pub const DECLINES: usize = 256;

#[derive(Default)]
pub struct Selector {
    template: Option<Arc<Template>>,
    /// The jobs that are known not to match the template.
    declined: Ranks,
    /// The demand that was last sent to the taker.
    pub told: Option<Vec<Demand>>,
}

impl Selector {
    /// Replaces the template. The text has already been validated.
    pub fn set_template(&mut self, text: Option<&str>) {
        let template = text.and_then(|text| Template::read(text.as_bytes()).ok());
        if template.as_ref().map(Template::text) != self.template.as_deref().map(Template::text) {
            (self.template, self.declined) = (template.map(Arc::new), Ranks::new());
        }
    }
}

impl Taker {
    fn batches(&self) -> Option<&[u64]> {
        self.offer.as_ref()?.batches.as_deref()
    }

    pub fn is_selective(&self) -> bool {
        self.selection.template.is_some() || self.batches().is_some()
    }
}

impl Jobs {
    /// A job's position in a taker's order of preference, where 0 is best. None if the taker is known not to want it.
    pub(in crate::jobs) fn preference(&self, taker: &Taker, rank: Rank) -> Option<usize> {
        match taker.batches() {
            _ if taker.selection.declined.contains(rank) => None,
            Some(batches) => {
                self.find_batch(rank).and_then(|batch| batches.iter().position(|id| *id == batch.id))
            }
            None => Some(0),
        }
    }

    fn undeclined(&self, taker: &Taker, queue: &QueueKey) -> Option<Cow<'_, Ranks>> {
        let (ranks, declined) = (self.ready.get(queue)?, &taker.selection.declined);
        Some(if declined.is_empty() { Cow::Borrowed(ranks) } else { Cow::Owned(ranks - declined) })
    }

    /// The jobs of a queue that a taker has not declined. With a plug-in, only those of its most preferred batch that has any.
    pub(super) fn selected(&self, taker: &Taker, queue: &QueueKey) -> Option<Cow<'_, Ranks>> {
        let ranks = self.undeclined(taker, queue)?;
        let Some(batches) = taker.batches() else { return Some(ranks) };
        let mut spans = batches.iter().filter_map(|id| Some(self.batches.get(id)?.ranks()));
        Some(Cow::Owned(run(spans.find(|span| within(&ranks, span.clone()).next().is_some())?) & &*ranks))
    }

    /// Returns whether a job matches a taker's template, and remembers it if it does not.
    pub(super) fn check_template(&mut self, tx: &Tx<'_>, holder: Holder, rank: Rank) -> Result<bool> {
        let template = self.takers.all.get(&holder).and_then(|taker| taker.selection.template.clone());
        let Some(template) = template else { return Ok(true) };
        if template.matches(&self.view(tx, rank)?.tuple("")?) {
            return Ok(true);
        }
        // A job that waits for a second copy is not NEW, so a mismatch on Status says nothing about the rest of its batch.
        let is_alike = template.asks_only_for(NAMESPACE, &["Batch", "Owner"])
            || self.sets.with(Status::New).contains(rank)
                && template.asks_only_for(NAMESPACE, &["Batch", "Owner", "Status"]);
        let ranks = if is_alike { self.batch_of(rank)?.ranks() } else { rank..=rank };
        self.takers.all.entry(holder).and_modify(|taker| _ = taker.selection.declined.insert_range(ranks));
        self.takers.decliners.insert(holder);
        // Other takers may have left the job to this one, and this one has more jobs to examine.
        self.ready.changed = true;
        Ok(false)
    }

    /// Forgets that templates declined these jobs, because their tuples have changed.
    pub(in crate::jobs) fn reconsider(&mut self, ranks: &Ranks) {
        for holder in &self.takers.decliners {
            self.takers.all.entry(*holder).and_modify(|taker| taker.selection.declined -= ranks);
        }
    }

    /// The ready jobs that a site could run, grouped by queue and batch. Each group comes with its first job and its queue.
    fn demand(&self, taker: &Taker, now: Now) -> Vec<(Rank, QueueKey, Demand)> {
        let Some(offer) = taker.offer.as_ref().filter(|offer| offer.wants_demand()) else {
            return Vec::new();
        };
        let is_wanted = |queue: &QueueKey| {
            !queue.spare
                && taker.fits(&queue.owner, &queue.needs, now)
                && self.exhausted_quota(&queue.owner).is_none()
        };
        let (mut groups, mut stuck) =
            (Vec::new(), if offer.has_pilots() { self.stuck(now) } else { Default::default() });
        stuck.retain(|queue, _| queue.needs.is_for_pilots(offer));
        let ready = self.ready.queues_of(taker.only_for.as_ref()).map(|(queue, _)| queue);
        for queue in ready
            .chain(stuck.keys().copied().filter(|queue| self.ready.get(queue).is_none()))
            .filter(|queue| is_wanted(queue))
        {
            let (mut ranks, needs) = (self.undeclined(taker, queue).unwrap_or_default(), &queue.needs);
            if let Some(stuck) = stuck.get(queue) {
                *ranks.to_mut() |= stuck - &taker.selection.declined;
            }
            let mut next = ranks.min();
            while let Some((first, batch)) = next
                .and_then(|first| Some((first, self.find_batch(first)?)))
                .filter(|_| groups.len() < limits::PAGE_ITEMS)
            {
                next = within(&ranks, batch.ranks().end() + 1..=Rank::MAX).next();
                if self.check_goal(taker, batch, first, needs, now).is_err() {
                    continue;
                }
                let demand = Demand {
                    batch: batch.id,
                    name: batch.header.name.clone(),
                    owner: batch.header.owner.clone(),
                    jobs: ranks.range_cardinality(batch.ranks()),
                    resources: needs.share(offer),
                    nodes: needs.layout(offer).map_or(0, |layout| layout.nodes),
                    tags: needs.tags.clone(),
                    time_seconds: needs.time.max(needs.least_time).map(|time| time.as_secs_f64()),
                    mean_seconds: batch.runtime_stats(first).run_times.mean(),
                };
                groups.push((first, queue.clone(), demand));
            }
        }
        groups.sort_by_key(|(first, ..)| *first);
        groups
    }

    /// The demand to send, if the taker wants it and it has changed. A group is included once a job of it matches the template.
    pub(super) fn new_demand(&mut self, tx: &Tx<'_>, holder: Holder) -> Result<Option<Vec<Demand>>> {
        let taker = self
            .takers
            .all
            .get(&holder)
            .filter(|taker| taker.offer.as_ref().is_some_and(|offer| offer.wants_demand()));
        let Some(groups) = taker.map(|taker| self.demand(taker, tx.now)) else { return Ok(None) };
        let (mut demand, mut declines) = (Vec::new(), 0..DECLINES);
        for (first, queue, mut group) in groups {
            let span = first..=*self.batch_of(first)?.ranks().end();
            let mut next = Some(first);
            while let Some(rank) = next
                && !self.check_template(tx, holder, rank)?
            {
                let ranks = self.takers.all.get(&holder).and_then(|taker| self.undeclined(taker, &queue));
                next = declines.next().and(ranks).and_then(|ranks| within(&ranks, span.clone()).next());
                group.jobs -= 1;
            }
            demand.extend(next.map(|_| group));
        }
        let Some(taker) = self.takers.all.get_mut(&holder) else { return Ok(None) };
        Ok((taker.selection.told.replace(demand.clone()).as_ref() != Some(&demand)).then_some(demand))
    }

    /// Marks the waiting sites whose demand has changed, so that they are answered at once.
    pub fn review_demand(&mut self, walk: &mut Walk, now: Now) {
        self.ask_about_new_folders(now);
        let sites = self.takers.each_site().take_while(|_| self.ready.changed);
        let is_behind = |taker: &&Taker| {
            taker.parked.is_some()
                && self.may_look_at(taker, walk)
                && !self.demand(taker, now).iter().map(|(.., group)| group).eq(taker
                    .selection
                    .told
                    .iter()
                    .flatten())
        };
        let behind: Vec<_> = sites.filter(is_behind).filter_map(|taker| taker.parked).collect();
        self.takers.urgent.extend(behind);
    }
}
