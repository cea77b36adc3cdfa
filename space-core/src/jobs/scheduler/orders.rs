//! Hands jobs to a taker, and finds the waiting takers for which there are some.

use super::next::Choice;
use super::selection::DECLINES;
use crate::error::Result;
use crate::jobs::Jobs;
use crate::jobs::ready::QueueKey;
use crate::jobs::takers::Taker;
use crate::space::{Holder, Space, Ticket, Token};
use crate::store::{Now, Tx};
use space_model::limits;
use space_model::wire::{Assignment, Orders};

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
        let Some(taker) = self.takers.all.get_mut(&holder) else {
            return Ok(Orders { resync: true, ..Orders::default() });
        };
        let mut orders = Orders {
            end: taker.ends.drain(..).map(|token| token.to_string()).collect(),
            ..Orders::default()
        };
        orders.follow = std::mem::take(&mut taker.follows).iter().map(Token::to_string).collect();
        orders.stop = taker
            .stop
            .as_mut()
            .and_then(|(stop, is_told)| (!std::mem::replace(is_told, true)).then_some(*stop));
        let has_room = taker.free().cpus > 0 || prefetch;
        orders.folders = self.folder_questions(holder, tx.now);
        if self.takers.sites.contains(&holder) {
            orders.recall = self.recall(holder, tx.now).iter().map(Token::to_string).collect();
            orders.demand = self.new_demand(tx, holder)?;
        }
        let Some(taker) = self.takers.all.get(&holder).filter(|_| has_room) else { return Ok(orders) };
        let (name, holding, fitting) = (taker.name.clone(), taker.holding(), self.fitting(taker, tx.now));
        let (is_selective, mut declines) = (taker.is_selective(), 0..DECLINES);
        // A taker that forecasts start times gets one job at a time, since each job makes its forecast out of date.
        let (most, mut weight) = (if taker.forecasts() { 1 } else { limits::PAGE_ITEMS }, 0);
        while orders.jobs.len() < most && weight < limits::PAGE_BYTES {
            let Some(taker) = self.takers.all.get(&holder) else { break };
            let (queue, rank) = match self.choose(taker, &fitting, prefetch, tx.now) {
                Some(Choice::Start(queue, rank)) => (queue, rank),
                Some(Choice::Reserve(queue, rank)) => {
                    self.reserve(holder, queue, rank, tx.now);
                    continue;
                }
                choice => {
                    self.ready.changed |= choice.is_some();
                    break;
                }
            };
            let claim = taker.offer.as_ref().map(|offer| queue.needs.claim(offer)).unwrap_or_default();
            // A prefetched job is not swapped for another, since it was chosen because its batch is known to be short.
            let rank = match is_selective {
                false if claim.within(taker.free()) => self.nearest(tx, holder, queue, rank)?,
                true if !self.check_template(tx, holder, rank)? => match declines.next() {
                    Some(_) => continue,
                    None => break,
                },
                _ => rank,
            };
            let (token, held) = (space.leases.mint(rank), self.held(queue, rank, claim));
            let started = self.start(tx, space, token, (&name, holding.clone()), Some((queue, holder)))?;
            self.prune_steps(self.batch_of(rank)?.id, queue);
            let Some((attempt, description)) = started else {
                match declines.next() {
                    Some(_) => continue,
                    None => break,
                }
            };
            space.leases.grant(token, holder);
            self.takers.hold(holder, token, held);
            self.takers.all.entry(holder).and_modify(|taker| {
                taker.cached.note(&description.spec);
                taker.note_waiting(token, queue, tx.now.monotonic);
            });
            let batch = self.batch_of(rank)?;
            let index = batch.index(rank);
            let id = description.written.and_then(|written| written.id).unwrap_or_else(|| batch.job_id(rank));
            weight += description.spec.weight();
            let (owner, spec) = (batch.header.owner.clone(), description.spec);
            orders.jobs.push(Assignment { lease: token.to_string(), id, index, attempt, owner, spec });
        }
        Ok(orders)
    }

    fn fitting(&self, taker: &Taker, now: Now) -> Vec<QueueKey> {
        self.ready
            .queues_of(taker.only_for.as_ref())
            .map(|(queue, _)| queue)
            .filter(|queue| taker.takes(&queue.owner, &queue.needs, now))
            .cloned()
            .collect()
    }

    pub(super) fn may_look_at(&self, taker: &Taker, walk: &mut Walk) -> bool {
        let spent = walk.comparisons.entry(taker.user.clone()).or_default();
        let may = *spent < COMPARISONS;
        *spent += if may { self.ready.queues_of(taker.only_for.as_ref()).count() } else { 0 };
        may
    }

    /// Finds the next parked exchange that can now be answered.
    pub fn next_to_answer(&mut self, walk: &mut Walk, now: Now) -> Option<Ticket> {
        if let Some(ticket) = self.takers.urgent.pop_first() {
            return Some(ticket);
        }
        let from = walk.from;
        let mut has_work = |taker: &Taker| {
            let may_look = taker.free().cpus > 0 && self.may_look_at(taker, walk);
            let fitting = if may_look { self.fitting(taker, now) } else { return false };
            let choice = self.choose(taker, &fitting, false, now);
            walk.has_deferred |= matches!(choice, Some(Choice::Defer));
            matches!(choice, Some(Choice::Start(..) | Choice::Reserve(..)))
        };
        let mut waiting = self
            .takers
            .parked
            .range((from, Holder::FIRST)..)
            .take_while(|_| self.ready.changed && !self.ready.is_empty());
        let found = waiting
            .find(|(_, holder)| self.takers.all.get(holder).is_some_and(&mut has_work))
            .map(|(ticket, _)| *ticket);
        match found {
            Some(ticket) => walk.from = ticket + 1,
            // Start over, so that the takers that deferred to later ones get their turn.
            None if from > 0 && (walk.has_deferred || !self.takers.sites.is_empty()) => {
                (walk.from, walk.has_deferred) = (0, false);
                return self.next_to_answer(walk, now);
            }
            None => self.ready.changed = false,
        }
        found
    }
}
