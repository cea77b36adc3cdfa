//! The takers' exchange: results and liveness in, work out.

use super::Jobs;
use super::ready::QueueKey;
use super::records::Holding;
use super::takers::{Held, Taker};
use crate::error::Result;
use crate::space::{Holder, Rank, Space, Ticket, Token, priority_of};
use crate::store::{Now, Tx};
use space_model::job::Cause;
use space_model::spec::Resources;
use space_model::wire::{Assignment, Orders, Report, TakerState};
use space_model::{limits, units};
use std::collections::BTreeSet;
use std::time::Duration;

/// The work that each core is given ahead, which covers many round trips to the server.
const PREFETCH: Duration = Duration::from_millis(40);
/// However short a job is said to be, starting it takes time.
const SHORTEST: Duration = Duration::from_micros(500);

/// What became of one taker's report.
pub enum Heard {
    /// It is out of date, or the taker must first list what it holds.
    Ignored,
    Left,
    Present(Holder),
}

impl Jobs {
    pub fn lease(&self) -> Duration {
        self.lease
    }

    /// Applies a taker's news. Also returns its earlier exchange, if that is still parked.
    pub fn hear(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        report: Report,
    ) -> Result<(Heard, Option<Ticket>)> {
        let holder =
            self.takers.join(&report.name, &report.incarnation, self.lease, tx.now, &mut space.leases);
        let Some(taker) = self.takers.all.get_mut(&holder).filter(|taker| report.number > taker.number)
        else {
            return Ok((Heard::Ignored, None));
        };
        space.leases.renew(holder, None, tx.now);
        (taker.number, taker.last_seen) = (report.number, tx.now.monotonic);
        if taker.offer.is_none() && (report.offer.is_none() || report.holding.is_none()) {
            return Ok((Heard::Ignored, None));
        }
        taker.state = report.state;
        if let Some(offer) = report.offer {
            if taker.offer.is_none() {
                tracing::info!(taker = report.name, cpus = offer.resources.cpus, "a taker joined");
            }
            taker.leaves = offer.seconds_left.map(|seconds| tx.now.monotonic + units::seconds(seconds));
            taker.offer = Some(offer);
        }
        let superseded = self.takers.set_parked(holder, None);
        if let Some(holding) = &report.holding {
            let leases = holding
                .iter()
                .chain(&report.returned)
                .chain(report.finished.iter().map(|finished| &finished.lease));
            self.resync(
                tx,
                space,
                holder,
                leases.filter_map(|lease| Token::parse(lease)).collect(),
                &report.incarnation,
            )?;
        }
        let holds = |space: &Space, token| space.leases.holder(token) == Some(holder);
        for started in report.started {
            if let Some(token) = Token::parse(&started.lease).filter(|token| holds(space, *token)) {
                self.note_start(tx, space, token.rank, started.site_id)?;
            }
        }
        for (token, result) in report
            .finished
            .into_iter()
            .filter_map(|finished| Some((Token::parse(&finished.lease)?, finished.result)))
        {
            self.takers.let_go(holder, token);
            if holds(space, token) {
                self.takers.all.entry(holder).and_modify(|taker| taker.done += 1);
                self.finish(tx, space, token.rank, result)?;
            } else {
                self.add_remains(tx, token, result)?;
            }
        }
        for token in report.returned.iter().filter_map(|lease| Token::parse(lease)) {
            self.takers.let_go(holder, token);
            if holds(space, token) {
                self.requeue(tx, space, token, Cause::Released)?;
            }
        }
        if report.state == TakerState::Leaving {
            self.drop_holder(tx, space, holder, Cause::Released)?;
            return Ok((Heard::Left, superseded));
        }
        Ok((Heard::Present(holder), superseded))
    }

    fn note_start(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        rank: Rank,
        mut site_id: String,
    ) -> Result<()> {
        site_id.truncate(site_id.floor_char_boundary(limits::NAME_BYTES));
        self.sets.running.insert(rank);
        space.arrived(rank, None);
        self.amend(tx, rank, |live| {
            live.started = true;
            live.history.last_mut().into_iter().for_each(|attempt| attempt.site_id = Some(site_id.clone()));
            Ok(())
        })
    }

    /// Brings our view of a taker in line with its own, after a reply may have been lost.
    fn resync(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        holder: Holder,
        holding: BTreeSet<Token>,
        incarnation: &str,
    ) -> Result<()> {
        let Some(taker) = self.takers.all.get_mut(&holder) else { return Ok(()) };
        let (believed, offer) = (std::mem::take(&mut taker.held), taker.offer.clone().unwrap_or_default());
        (taker.used, taker.ends) = (Resources::default(), Vec::new());
        for token in believed.into_keys().filter(|token| !holding.contains(token)) {
            if space.leases.holder(token) == Some(holder) {
                self.requeue(tx, space, token, Cause::Released)?;
            }
        }
        for token in holding {
            if self.revive(tx, space, token, incarnation)? {
                space.leases.grant(token, holder);
            } else if space.leases.holder(token) != Some(holder) {
                self.takers.order_end(holder, token);
            }
            let claim = match self.status(token.rank) {
                Some(_) => self.describe(tx, token.rank)?.spec.needs().claim(&offer),
                None => Resources::default(),
            };
            self.takers.hold(holder, token, Held { claim, expected: None });
        }
        Ok(())
    }

    /// Ends all of a holder's leases on jobs, and returns its other leases.
    pub fn drop_holder(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        holder: Holder,
        cause: Cause,
    ) -> Result<Vec<Token>> {
        let (jobs, others): (Vec<Token>, _) =
            space.leases.close(holder).into_iter().partition(|token| self.status(token.rank).is_some());
        match self.takers.remove(holder) {
            Some(taker) if cause == Cause::Lost => {
                tracing::warn!(taker = taker.name, jobs = jobs.len(), "a taker's leases lapsed")
            }
            Some(taker) => tracing::info!(taker = taker.name, "a taker left"),
            None => {}
        }
        jobs.into_iter().try_for_each(|token| self.release(tx, space, token, cause))?;
        Ok(others)
    }

    /// What a taker is to do next. Only one that has just finished jobs is given more ahead of
    /// time, so prefetching stops by itself when jobs turn out to be long.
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
        if taker.free().cpus == 0 && !prefetch {
            return Ok(orders);
        }
        let (name, incarnation) = (taker.name.clone(), taker.incarnation.clone());
        let fitting: Vec<QueueKey> = self
            .ready
            .queues()
            .map(|(queue, _)| queue)
            .filter(|queue| taker.fits(&queue.needs, tx.now))
            .cloned()
            .collect();
        let mut weight = 0;
        while orders.jobs.len() < limits::PAGE_ITEMS && weight < limits::PAGE_BYTES {
            let Some((queue, rank, held)) =
                self.takers.all.get(&holder).and_then(|taker| self.choose(taker, &fitting, prefetch))
            else {
                break;
            };
            // A prefetched job was chosen because its batch is known to be short.
            let has_room = self.takers.all.get(&holder).is_some_and(|taker| held.claim.within(taker.free()));
            let rank = if has_room { self.nearest(tx, holder, queue, rank)? } else { rank };
            let token = space.leases.mint(rank);
            let attempt =
                self.submit(tx, space, token, &name, Holding::Incarnation(incarnation.clone()), Some(queue))?;
            space.leases.grant(token, holder);
            self.takers.hold(holder, token, held);
            let description = self.describe(tx, rank)?;
            self.takers.all.entry(holder).and_modify(|taker| taker.cached.note(&description.spec));
            let batch = self.batch_of(rank)?;
            let index = batch.index(rank);
            let id = description
                .written
                .and_then(|written| written.id)
                .unwrap_or_else(|| format!("{}.{index}", batch.id));
            weight += description.spec.weight();
            orders.jobs.push(Assignment {
                lease: token.to_string(),
                id,
                index,
                attempt,
                owner: batch.header.owner.clone(),
                spec: description.spec,
            });
        }
        Ok(orders)
    }

    /// The best job for which the taker has room, or else one that it may prefetch.
    fn choose<'q>(
        &self,
        taker: &Taker,
        fitting: &'q [QueueKey],
        prefetch: bool,
    ) -> Option<(&'q QueueKey, Rank, Held)> {
        let offer = taker.open_offer()?;
        let heads = || fitting.iter().filter_map(|queue| Some((queue, self.ready.get(queue)?.min()?)));
        let with_room = heads()
            .filter(|(queue, _)| queue.needs.claim(offer).within(taker.free()))
            .min_by_key(|(_, rank)| *rank);
        let (queue, rank) = with_room.or_else(|| heads().min_by_key(|(_, rank)| *rank))?;
        // Cores are kept free for a more urgent job that lacks nothing else.
        let lacks_cores = |queue: &QueueKey| {
            Resources { cpus: 0, ..queue.needs.claim(offer) }.within(taker.free())
                || queue.needs.claim(offer) == offer.resources
        };
        if heads().any(|(other, head)| priority_of(head) > priority_of(rank) && lacks_cores(other)) {
            return None;
        }
        let mean = self.find_batch(rank)?.mean_seconds.map(|seconds| units::seconds(seconds).max(SHORTEST));
        let held = Held { claim: queue.needs.claim(offer), expected: mean.filter(|mean| *mean < PREFETCH) };
        if with_room.is_none() {
            let work = |held: &Held| Some(held.expected?.as_secs_f64() * held.claim.cpus as f64);
            let ahead: f64 = taker
                .held
                .values()
                .chain([&held])
                .map(work)
                .sum::<Option<f64>>()
                .filter(|_| prefetch && offer.prefetch)?;
            // Towards the end of a queue each taker holds less, so that all finish together.
            let share = self.ready.get(queue)?.len() / self.takers.all.len() as u64;
            if ahead > PREFETCH.as_secs_f64() * offer.resources.cpus as f64 || taker.held.len() as u64 > share
            {
                return None;
            }
        }
        Some((queue, rank, held))
    }

    /// Asks a taker to send a job's output while the job runs.
    pub fn follow(&mut self, holder: Holder, token: Token) {
        if let Some(taker) = self.takers.all.get_mut(&holder) {
            taker.follows.insert(token);
            self.takers.urgent.extend(taker.parked);
        }
    }

    /// Notes that a taker's exchange waits, or no longer does if `ticket` is still the one that did.
    pub fn set_waiting(&mut self, holder: Holder, ticket: Ticket, waiting: bool) {
        if waiting || self.takers.parked.contains(&(ticket, holder)) {
            self.takers.set_parked(holder, waiting.then_some(ticket));
        }
    }

    /// A parked exchange that now has something to say. `from` moves through the takers, starting at 0.
    pub fn next_to_answer(&mut self, from: &mut Ticket, now: Now) -> Option<Ticket> {
        if let Some(ticket) = self.takers.urgent.pop_first() {
            return Some(ticket);
        }
        let has_work = |taker: &Taker| {
            let has_room = |queue: &QueueKey| {
                taker.offer.as_ref().is_some_and(|offer| queue.needs.claim(offer).within(taker.free()))
            };
            taker.free().cpus > 0
                && self.ready.queues().any(|(queue, _)| has_room(queue) && taker.fits(&queue.needs, now))
        };
        let mut waiting = self
            .takers
            .parked
            .range((*from, Holder::FIRST)..)
            .take_while(|_| self.ready.changed && !self.ready.is_empty());
        let found = waiting
            .find(|(_, holder)| self.takers.all.get(holder).is_some_and(has_work))
            .map(|(ticket, _)| *ticket);
        match found {
            Some(ticket) => *from = ticket + 1,
            None => self.ready.changed = false,
        }
        found
    }
}
