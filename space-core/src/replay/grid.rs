//! Runs a state machine and its virtual sites on a shared virtual clock.

use super::Run;
use super::site::VirtualSite;
use crate::caller::Caller;
use crate::error::{Result, damaged};
use crate::jobs::{PreparedPage, Timeouts, Upload};
use crate::state_machine::{AnyReply, Call, Exchange, Input, Request, Round, Settings, StateMachine};
use crate::store::memory::MemoryStore;
use crate::store::{Now, Store, Tx};
use crate::tuples::Ticket;
use space_model::page::PagePacker;
use space_model::spec::JobSpec;
use space_model::units::LONGEST;
use space_model::wire::{ADMIN, BatchStatus, ExchangeReply, Orders, Role};
use space_model::workflow::Node;
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    End,
    Resize(u64),
}

pub struct Grid {
    store: MemoryStore,
    pub machine: StateMachine,
    pub now: u64,
    pub sites: Vec<VirtualSite>,
    pub runs: Vec<Run>,
    seed: u64,
    taker: Caller,
    tickets: Ticket,
    /// The exchanges under way, with their sites.
    exchanges: Vec<(Ticket, usize)>,
    /// The sites that must send an exchange, because they have something to report or no exchange under way.
    pending_sites: VecDeque<usize>,
    events: BinaryHeap<Reverse<(u64, Event, usize)>>,
}

fn clock(now: u64) -> Now {
    let monotonic = Duration::from_millis(now);
    Now {
        monotonic,
        wall: jiff::Timestamp::UNIX_EPOCH.saturating_add(monotonic).unwrap_or(jiff::Timestamp::MAX),
    }
}

/// The timeouts are as long as possible: no virtual site dies, so none needs to send heartbeats.
fn load(store: &MemoryStore, now: u64) -> Result<StateMachine> {
    let terms = Timeouts { lease: LONGEST, detection: LONGEST, ..Timeouts::default() };
    StateMachine::load(&Tx::new(store, clock(now)), &Settings { terms, ..Settings::default() }, [0; 32])
        .map(StateMachine::without_history)
}

impl Grid {
    pub fn new(seed: u64) -> Result<Self> {
        let store = MemoryStore::default();
        Ok(Self {
            machine: load(&store, 0)?,
            store,
            now: 0,
            sites: Vec::new(),
            runs: Vec::new(),
            seed,
            taker: Caller::new("sites".into(), Role::Taker, false),
            tickets: 0,
            exchanges: Vec::new(),
            pending_sites: VecDeque::new(),
            events: BinaryHeap::new(),
        })
    }

    /// With the usual leases, on which quarantines and holds depend. Sites then send heartbeats.
    #[cfg(test)]
    pub fn with_leases(seed: u64) -> Self {
        let mut grid = Self::new(seed).unwrap();
        grid.machine = StateMachine::load(&Tx::new(&grid.store, clock(0)), &Settings::default(), [0; 32])
            .unwrap()
            .without_history();
        grid
    }

    /// Advances the clock to the next end of a job, or by a second if none runs.
    #[cfg(test)]
    pub fn advance_to_next_end(&mut self) -> Result<()> {
        self.advance(self.events.peek().map_or(self.now + 1000, |Reverse((time, ..))| *time))
    }

    /// Reloads the state machine from the store, as after a crash.
    #[cfg(test)]
    pub fn restart(&mut self) -> Result<()> {
        (self.machine, self.exchanges) = (load(&self.store, self.now)?, Vec::new());
        self.sites.iter_mut().for_each(|site| site.is_known = false);
        self.pending_sites.extend(0..self.sites.len());
        self.settle()
    }

    /// Runs a round and passes the exchange replies to their sites. Returns the other reply, if there is one.
    fn round(&mut self, call: Option<Call>) -> Result<Option<Result<AnyReply>>> {
        let input = call.map(|call| Input::Call(Box::new(call)));
        let Round { changes, replies, .. } =
            self.machine.round(Tx::new(&self.store, clock(self.now)), input)?;
        self.store.commit(0, changes)?;
        let mut other = None;
        for (ticket, reply) in replies {
            let Some(position) = self.exchanges.iter().position(|(its, _)| *its == ticket) else {
                other = Some(reply);
                continue;
            };
            let (_, number) = self.exchanges.swap_remove(position);
            let reply: ExchangeReply = reply?.into_typed()?;
            let Orders { jobs, end, .. } = reply.takers.into_iter().next().unwrap_or_default();
            let must_speak =
                !jobs.is_empty() || !end.is_empty() || self.exchanges.iter().all(|(_, site)| *site != number);
            end.into_iter().for_each(|lease| self.sites[number].kill(lease));
            jobs.into_iter().for_each(|job| self.sites[number].accept(job, self.now));
            if must_speak {
                self.wake(number);
            }
        }
        Ok(other)
    }

    /// Makes a site start the jobs that it can, and queues its next exchange.
    fn wake(&mut self, number: usize) {
        while let Some(end) = self.sites[number].start_next(self.now) {
            self.events.push(Reverse((end, Event::End, number)));
        }
        if !self.pending_sites.contains(&number) {
            self.pending_sites.push_back(number);
        }
    }

    /// Sends the sites' exchanges until all of them are parked.
    fn settle(&mut self) -> Result<()> {
        while let Some(number) = self.pending_sites.pop_front() {
            self.tickets += 1;
            self.exchanges.push((self.tickets, number));
            let request = Exchange { reports: vec![self.sites[number].report(self.now)], relay: None };
            let caller = self.sites[number].caller.as_ref().unwrap_or(&self.taker).clone();
            self.round(Some(Call::new(self.tickets, caller, None, LONGEST, request)))?;
        }
        Ok(())
    }

    pub fn ask<R: Request>(&mut self, user: &str, request: R) -> Result<R::Reply> {
        self.tickets += 1;
        let caller = Caller::new(user.into(), if user == ADMIN { Role::Admin } else { Role::User }, false);
        let reply = self.round(Some(Call::new(self.tickets, caller, None, Duration::ZERO, request)))?;
        self.settle()?;
        reply.ok_or_else(|| damaged("a request got no reply"))??.into_typed()
    }

    pub fn submit(&mut self, user: &str, priority: i16, jobs: Vec<JobSpec>) -> Result<BatchStatus> {
        self.submit_steps(user, priority, jobs, Vec::new())
    }

    pub fn submit_steps(
        &mut self,
        user: &str,
        priority: i16,
        jobs: impl IntoIterator<Item = JobSpec>,
        steps: Vec<Node>,
    ) -> Result<BatchStatus> {
        let pages = PreparedPage::pack(PagePacker::default(), jobs, steps)?;
        self.ask(user, Upload { priority, pages, last: true, ..Upload::default() })
    }

    pub fn add_site(&mut self, mut site: VirtualSite) -> Result<usize> {
        let number = self.sites.len();
        site.incarnation = format!("{}.{number}", self.seed);
        self.sites.push(site);
        self.wake(number);
        self.settle().map(|()| number)
    }

    pub fn resize_at(&mut self, time: u64, site: usize, cpus: u64) {
        self.events.push(Reverse((time, Event::Resize(cpus), site)));
    }

    /// Advances the clock to this time, processing all events on the way.
    pub fn advance(&mut self, until: u64) -> Result<()> {
        loop {
            let event = self.events.peek().map_or(u64::MAX, |Reverse((time, ..))| *time);
            let timer =
                self.machine.next_round().map_or(u64::MAX, |due| due.as_micros().div_ceil(1000) as u64);
            self.now = self.now.max(event.min(timer).min(until));
            if event.min(timer) > until {
                return Ok(());
            }
            while self.events.peek().is_some_and(|Reverse((time, ..))| *time <= self.now)
                && let Some(Reverse((_, event, number))) = self.events.pop()
            {
                match event {
                    Event::End => self.sites[number]
                        .end_jobs(self.now, |run| self.runs.push(Run { site: number, ..run })),
                    Event::Resize(cpus) => self.sites[number].resize(cpus, self.now),
                }
                self.wake(number);
            }
            if self.pending_sites.is_empty() {
                self.round(None)?;
            }
            self.settle()?;
        }
    }

    /// Goes on until nothing more can happen at any site.
    pub fn finish(&mut self) -> Result<()> {
        while let Some(Reverse((time, ..))) = self.events.peek() {
            self.advance(*time)?;
        }
        Ok(())
    }
}
