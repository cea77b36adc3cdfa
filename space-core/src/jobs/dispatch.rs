//! Carries out the scheduler's decisions: it hands jobs to a taker, and finds the waiting takers for which there are some.

use super::Jobs;
use crate::error::Result;
use crate::scheduler::Choice;
use crate::store::{Now, Tx};
use crate::table::within;
use crate::takers::Taker;
use crate::tuples::{Holder, Rank, Space, Ticket, Token};
use space_model::job::{NAMESPACE, Status};
use space_model::limits;
use space_model::wire::{Assignment, Demand, Orders};

/// The most comparisons of queues with one user's waiting takers in a round. The remaining takers get their jobs
/// at their next heartbeat, so nobody can stall a space with many queues and many takers.
const COMPARISONS: usize = 200_000;

/// The state of one round's pass over the waiting takers.
#[derive(Default)]
pub struct Walk {
    from: Ticket,
    /// A taker before `from` has left a job to another, and may want the next.
    has_deferred: bool,
    comparisons: std::collections::HashMap<std::sync::Arc<str>, usize>,
}

impl Jobs {
    /// Builds the orders for a taker's reply. Only a taker that has just finished jobs may prefetch, so
    /// prefetching stops by itself when jobs turn out to be long.
    pub fn orders(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        holder: Holder,
        prefetch: bool,
    ) -> Result<Orders> {
        let Some(taker) = self.takers.get_mut(holder) else {
            return Ok(Orders { resync: true, ..Orders::default() });
        };
        let mut orders = taker.take_orders();
        let has_room = taker.has_free_cores() || prefetch;
        self.measure(tx)?;
        orders.files = self.file_orders(tx, space, holder)?;
        orders.folders = self.takers.folder_questions(&mut self.table, holder, tx.now);
        if self.takers.is_site(holder) {
            if let Some(recalled) = self.scheduler().recall(holder, tx.now) {
                // A queue that proves slow changes the demand for pilots.
                self.takers
                    .update(holder, |taker| self.table.ready.changed |= taker.note_recalled(&recalled));
                orders.recall = recalled.iter().map(Token::to_string).collect();
            }
            orders.demand = self.new_demand(tx, holder)?;
        }
        let Some(taker) = self.takers.get(holder).filter(|_| has_room) else { return Ok(orders) };
        let (name, holding, fitting) =
            (taker.name.clone(), taker.holding(), self.scheduler().fitting(taker, tx.now));
        let (is_selective, mut declines) = (taker.is_selective(), 0..DECLINES);
        // A taker that forecasts start times gets one job at a time, since each job makes its forecast out of date.
        let (most, mut weight) = (if taker.forecasts() { 1 } else { limits::PAGE_ITEMS }, 0);
        while orders.jobs.len() < most && weight < limits::PAGE_BYTES {
            let Some(taker) = self.takers.get(holder) else { break };
            let (queue, rank) = match self.scheduler().choose(taker, &fitting, prefetch, tx.now) {
                Some(Choice::Start(queue, rank)) => (queue, rank),
                Some(Choice::Reserve(queue, rank)) => {
                    let holders = self.scheduler().reservers_with(holder, rank, tx.now);
                    self.table.ready.set_reservations(rank, holders);
                    self.takers.update(holder, |taker| taker.reserve(queue, rank));
                    continue;
                }
                choice => {
                    self.table.ready.changed |= choice.is_some();
                    break;
                }
            };
            let claim = self.scheduler().claim(taker, queue, rank, tx.now);
            // A prefetched job is not swapped for another, since it was chosen because its batch is known to be short.
            let rank = match is_selective {
                // Nor is one whose memory is learned, since that differs between the batches of a queue.
                false if claim.within(&taker.free()) && !queue.needs.auto_memory => {
                    let nearest = self.scheduler().nearest(tx, taker, queue, rank)?;
                    self.takers.update(holder, |taker| taker.cached.note_choice(nearest == rank));
                    nearest
                }
                true if !self.check_template(tx, holder, rank)? => match declines.next() {
                    Some(_) => continue,
                    None => break,
                },
                _ => rank,
            };
            let (token, held) = (space.leases.mint(rank), self.scheduler().held(queue, rank, claim));
            let started = self.attempts(tx, space).start(
                token,
                (&name, holding.clone()),
                Some((queue, holder, &held.claim)),
            )?;
            self.table.prune_steps(self.table.batch_of(rank)?.id, queue);
            let Some((attempt, description)) = started else {
                match declines.next() {
                    Some(_) => continue,
                    None => break,
                }
            };
            space.leases.grant(token, holder);
            let gpus = held.claim.gpus().map(|(card, _)| card).collect();
            self.takers.hold(holder, token, held);
            self.takers.update(holder, |taker| {
                taker.note_inputs(token, &description.spec, self.table.large_inputs(rank));
                taker.note_call(queue, tx.now);
                taker.note_waiting(token, queue, tx.now.monotonic);
            });
            if let Some(store) = self.takers.get(holder).and_then(Taker::store) {
                self.table.note_start_at(rank, store, tx.now.monotonic);
            }
            let keep = self.attempts(tx, space).keeping(holder, rank, &description.spec);
            let (expected_seconds, widths) = self.scheduler().expectations(holder, rank, &description.spec);
            let must_undo = description.spec.recovery.undo.is_some()
                && self.table.live.get(&rank).is_some_and(|live| live.undone + 1 < attempt);
            let batch = self.table.batch_of(rank)?;
            let index = batch.index(rank);
            let id = description.written.and_then(|written| written.id).unwrap_or_else(|| batch.job_id(rank));
            weight += description.spec.weight();
            let (owner, spec) = (batch.header.owner.clone(), description.spec);
            orders.jobs.push(Assignment {
                lease: token.to_string(),
                id,
                index,
                attempt,
                owner,
                spec,
                gpus,
                expected_seconds,
                widths,
                keep,
                must_undo,
            });
        }
        Ok(orders)
    }

    fn may_look_at(&self, taker: &Taker, walk: &mut Walk) -> bool {
        let spent = walk.comparisons.entry(taker.user.clone()).or_default();
        let may = *spent < COMPARISONS;
        *spent += if may { self.table.ready.queues_of(taker.only_for.as_ref()).count() } else { 0 };
        may
    }

    /// Finds the next parked exchange that can now be answered.
    pub fn next_to_answer(&mut self, walk: &mut Walk, now: Now) -> Option<Ticket> {
        if let Some(ticket) = self.takers.next_urgent() {
            return Some(ticket);
        }
        let from = walk.from;
        let mut has_work = |taker: &Taker| {
            let may_look = taker.has_free_cores() && self.may_look_at(taker, walk);
            let fitting = if may_look { self.scheduler().fitting(taker, now) } else { return false };
            let choice = self.scheduler().choose(taker, &fitting, false, now);
            walk.has_deferred |= matches!(choice, Some(Choice::Defer));
            matches!(choice, Some(Choice::Start(..) | Choice::Reserve(..)))
        };
        let has_news = self.table.ready.changed && !self.table.ready.is_empty();
        let found = self.takers.parked_from(from).take_while(|_| has_news).find(|(_, taker)| has_work(taker));
        let found = found.map(|(ticket, _)| ticket);
        match found {
            Some(ticket) => walk.from = ticket + 1,
            // Start over, so that the takers that deferred to later ones get their turn.
            None if from > 0 && (walk.has_deferred || self.takers.each_site().next().is_some()) => {
                (walk.from, walk.has_deferred) = (0, false);
                return self.next_to_answer(walk, now);
            }
            None => self.table.ready.changed = false,
        }
        found
    }

    /// Returns whether a job matches a taker's template, and remembers it if it does not.
    fn check_template(&mut self, tx: &Tx<'_>, holder: Holder, rank: Rank) -> Result<bool> {
        let template = self.takers.get(holder).and_then(|taker| taker.selection.template.clone());
        let Some(template) = template else { return Ok(true) };
        if template.matches(&self.table.view(tx, rank)?.tuple("")?) {
            return Ok(true);
        }
        // A job that waits for a second copy is not NEW, so a mismatch on Status says nothing about the rest of its batch.
        let is_alike = template.asks_only_for(NAMESPACE, &["Batch", "Owner"])
            || self.table.sets.with(Status::New).contains(rank)
                && template.asks_only_for(NAMESPACE, &["Batch", "Owner", "Status"]);
        let ranks = if is_alike { self.table.batch_of(rank)?.ranks() } else { rank..=rank };
        self.takers.decline(holder, ranks);
        // Other takers may have left the job to this one, and this one has more jobs to examine.
        self.table.ready.changed = true;
        Ok(false)
    }

    /// The demand to send, if the taker wants it and it has changed. A group is included once a job of it matches the template.
    fn new_demand(&mut self, tx: &Tx<'_>, holder: Holder) -> Result<Option<Vec<Demand>>> {
        let taker = self
            .takers
            .get(holder)
            .filter(|taker| taker.offer.as_ref().is_some_and(|offer| offer.wants_demand()));
        let Some(groups) = taker.map(|taker| self.scheduler().demand(taker, tx.now)) else { return Ok(None) };
        let (mut demand, mut declines) = (Vec::new(), 0..DECLINES);
        for (first, queue, mut group) in groups {
            let span = first..=*self.table.batch_of(first)?.ranks().end();
            let mut next = Some(first);
            while let Some(rank) = next
                && !self.check_template(tx, holder, rank)?
            {
                let ranks =
                    self.takers.get(holder).and_then(|taker| self.scheduler().undeclined(taker, &queue));
                next = declines.next().and(ranks).and_then(|ranks| within(&ranks, span.clone()).next());
                group.jobs -= 1;
            }
            demand.extend(next.map(|_| group));
        }
        let Some(taker) = self.takers.get_mut(holder) else { return Ok(None) };
        Ok((taker.selection.told.replace(demand.clone()).as_ref() != Some(&demand)).then_some(demand))
    }

    /// Marks the waiting sites whose demand has changed, so that they are answered at once.
    pub fn review_demand(&mut self, walk: &mut Walk, now: Now) {
        self.takers.ask_about_new_folders(&mut self.table, now);
        let sites = self.takers.each_site().take_while(|_| self.table.ready.changed);
        let is_behind = |taker: &&Taker| {
            taker.parked.is_some()
                && self.may_look_at(taker, walk)
                && !self.scheduler().demand(taker, now).iter().map(|(.., group)| group).eq(taker
                    .selection
                    .told
                    .iter()
                    .flatten())
        };
        let behind: Vec<_> = sites.filter(is_behind).filter_map(|taker| taker.parked).collect();
        self.takers.mark_urgent(behind);
    }
}

/// The most jobs that a taker's template may reject in one exchange.
const DECLINES: usize = 256;
