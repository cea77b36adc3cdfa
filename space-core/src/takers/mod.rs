//! Tracks the connected takers: those that hold leases or have reported within a lease's term.

mod backlog;
mod cached;
mod detector;
mod folders;
mod list;
mod report;
mod selector;
mod sensors;
mod services;
mod site_queue;
mod stores;
mod taker;
mod track_record;

pub use backlog::{DEFAULT_WAIT, Waiting};
pub use cached::stored_inputs;
pub use taker::{Held, Reservation};
pub use track_record::TrackRecord;

use crate::caller::Caller;
use crate::error::{Result, refuse};
use crate::estimates::Processor;
use crate::store::Now;
use crate::table::JobTable;
use crate::timeouts::Timeouts;
use crate::tuples::{Holder, Leases, Ticket, Token, digest};
use backlog::Backlog;
use cached::Cached;
use detector::Detector;
use selector::Selector;
use space_model::limits;
use space_model::spec::{Amounts, Offer};

use space_model::wire::TakerState;
use space_model::wire::{Report, Stop};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;
use taker::Quarantine;

/// One incarnation of a taker.
#[derive(Default)]
pub struct Taker {
    pub holder: Holder,
    pub name: String,
    pub incarnation: String,
    pub user: Arc<str>,
    /// The only owner whose jobs its token may run. None if it may run everybody's.
    pub only_for: Option<Arc<str>>,
    pub relay: Option<String>,
    /// A request to stop, and whether that has been sent to the taker.
    pub stop: Option<(Stop, bool)>,
    pub selection: Selector,
    pub backlog: Backlog,
    /// None until it has sent its offer and listed the leases that it holds.
    pub offer: Option<Offer>,
    /// The state that it reports, and the reason for that.
    pub state: TakerState,
    pub reason: Option<String>,
    pub site_queue: site_queue::SiteQueue,
    /// Its quarantines. They are kept by owner, since an owner could make a taker fail on purpose.
    pub aside: BTreeMap<String, Quarantine>,
    /// How its latest attempts have ended, also by owner.
    pub records: BTreeMap<String, TrackRecord>,
    pub detector: Detector,
    pub sensors: sensors::Sensors,
    pub number: u64,
    pub last_seen: Duration,
    pub joined: Duration,
    pub leaves: Option<Duration>,
    /// The attempts that it has ended, by owner.
    pub done: BTreeMap<String, u64>,
    /// Leases that it has yet to be told to end.
    pub ends: Vec<Token>,
    /// Leases whose output it has yet to be told to send.
    pub follows: BTreeSet<Token>,
    pub folder_queries: folders::FolderQueries,
    pub parked: Option<Ticket>,
    pub held: BTreeMap<Token, Held>,
    pub used: Amounts,
    /// The core time that its short jobs are expected to take, and the number of its other jobs.
    pub short_work: Duration,
    pub long_jobs: usize,
    pub cached: Cached,
    /// Files of its store that it has yet to be told to remove.
    pub removals: Vec<space_model::wire::KeptFile>,
    /// It waits to be told that the server has all that is needed of its store.
    pub is_saving: bool,
    pub residents: services::Residents,
    /// What its operator has yet to be told.
    pub notices: Vec<String>,
    pub processor: Processor,
    /// The seed for random choices among takers. The state machine has no randomness of its own.
    pub luck: u64,
    pub reservation: Option<Box<Reservation>>,
}

#[derive(Default)]
pub struct Takers {
    terms: Timeouts,
    /// Boxed, since a tree that is filled in order leaves its nodes half empty.
    all: BTreeMap<Holder, Box<Taker>>,
    /// Keyed by user first, so that nobody can report in the name of another user's taker.
    by_incarnation: HashMap<Arc<str>, HashMap<String, Holder>>,
    /// The takers with a parked exchange, the longest waiting first.
    parked: BTreeSet<(Ticket, Holder)>,
    /// Parked exchanges that must be answered even if there is no new job.
    urgent: BTreeSet<Ticket>,
    /// The takers that use a batch system or are sent the demand. They are few, and cost more to schedule.
    sites: BTreeSet<Holder>,
    /// The takers whose templates have declined a job.
    decliners: BTreeSet<Holder>,
    stores: HashMap<String, stores::StoreUsers>,
    /// The latest first.
    departed: std::collections::VecDeque<sensors::Departed>,
}

impl Takers {
    pub fn new(terms: Timeouts) -> Self {
        Self { terms, ..Self::default() }
    }

    pub fn terms(&self) -> &Timeouts {
        &self.terms
    }

    pub fn get(&self, holder: Holder) -> Option<&Taker> {
        self.all.get(&holder).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, holder: Holder) -> Option<&mut Taker> {
        self.all.get_mut(&holder).map(Box::as_mut)
    }

    /// Changes a taker, if it is still connected.
    pub fn update(&mut self, holder: Holder, change: impl FnOnce(&mut Taker)) {
        self.get_mut(holder).map(change);
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Taker> + Clone {
        self.all.values().map(Box::as_ref)
    }

    pub fn is_site(&self, holder: Holder) -> bool {
        self.sites.contains(&holder)
    }

    /// The takers whose parked exchanges have this ticket or a later one, the longest waiting first.
    pub fn parked_from(&self, first: Ticket) -> impl Iterator<Item = (Ticket, &Taker)> {
        let parked = self.parked.range((first, Holder::FIRST)..);
        parked.filter_map(|(ticket, holder)| Some((*ticket, self.get(*holder)?)))
    }

    /// Has these parked exchanges answered in this round, even if there is no new job.
    pub fn mark_urgent(&mut self, tickets: Vec<Ticket>) {
        self.urgent.extend(tickets);
    }

    pub fn next_urgent(&mut self) -> Option<Ticket> {
        self.urgent.pop_first()
    }

    pub fn find(&self, user: &str, incarnation: &str) -> Option<Holder> {
        self.by_incarnation.get(user)?.get(incarnation).copied()
    }

    pub fn each_site(&self) -> impl Iterator<Item = &Taker> {
        self.sites.iter().filter_map(|holder| self.get(*holder))
    }

    pub fn count_of(&self, user: &str) -> usize {
        self.by_incarnation.get(user).map_or(0, HashMap::len)
    }

    pub fn join(
        &mut self,
        name: &str,
        (user, incarnation): (&str, &str),

        now: Now,
        leases: &mut Leases,
    ) -> Holder {
        if let Some(holder) = self.find(user, incarnation) {
            return holder;
        }
        let terms = self.terms;
        let holder = leases.open(terms.lease, now);
        let mut taker = Taker {
            holder,
            name: name.into(),
            incarnation: incarnation.into(),
            luck: digest(&[incarnation.as_bytes()])[0],
            user: user.into(),
            joined: now.monotonic,
            last_seen: now.monotonic,
            ..Taker::default()
        };
        taker.detector.postpone(now.monotonic + terms.detection.min(terms.lease / 2));
        self.by_incarnation.entry(taker.user.clone()).or_default().insert(incarnation.into(), holder);
        self.all.insert(holder, taker.into());
        holder
    }

    pub fn remove(&mut self, holder: Holder) -> Option<Taker> {
        self.set_parked(holder, None);
        let mut taker = *self.all.remove(&holder)?;
        self.keep_history(&mut taker);
        self.leave_store(&taker);
        self.sites.remove(&holder);
        self.decliners.remove(&holder);
        self.by_incarnation.get_mut(&taker.user).map(|takers| takers.remove(&taker.incarnation));
        Some(taker)
    }

    /// Returns the exchange that was parked before.
    pub fn set_parked(&mut self, holder: Holder, ticket: Option<Ticket>) -> Option<Ticket> {
        let earlier = std::mem::replace(&mut self.all.get_mut(&holder)?.parked, ticket);
        earlier.map(|earlier| self.parked.remove(&(earlier, holder)));
        self.parked.extend(ticket.map(|ticket| (ticket, holder)));
        earlier
    }

    pub fn hold(&mut self, holder: Holder, token: Token, held: Held) {
        self.remove_held(holder, token);
        if let Some(taker) = self.all.get_mut(&holder) {
            taker.used.add(&held.claim);
            taker.short_work += held.work().unwrap_or_default();
            taker.long_jobs += usize::from(held.expected.is_none());
            taker.held.insert(token, held);
        }
    }

    pub fn remove_held(&mut self, holder: Holder, token: Token) {
        if let Some(taker) = self.all.get_mut(&holder)
            && let Some(held) = taker.held.remove(&token)
        {
            taker.backlog.waiting.remove(&token);
            taker.cached.downloads.remove(&token);
            taker.used.subtract(&held.claim);
            taker.short_work -= held.work().unwrap_or_default();
            taker.long_jobs -= usize::from(held.expected.is_none());
        }
    }

    /// Tells a taker to end a job. What it has booked stays taken until the taker reports the end.
    pub fn order_end(&mut self, table: &mut JobTable, holder: Holder, token: Token) {
        if let Some(taker) = self.all.get_mut(&holder) {
            if let Some(held) = taker.held.get(&token) {
                table.space_limits.keep_while_ending(token, holder, &held.named, held.has_undo);
            }
            taker.ends.push(token);
            self.urgent.extend(taker.parked);
        }
    }

    pub fn note_limits(&mut self, names: &Arc<BTreeSet<String>>) {
        self.all
            .values_mut()
            .flat_map(|taker| &mut taker.offer)
            .for_each(|offer| offer.space_limits = names.clone());
    }

    /// Refuses more takers than a user may have, before anything changes.
    pub fn admit(&self, user: &str, reports: &[Report]) -> Result<()> {
        let new = reports.iter().filter(|report| self.find(user, &report.incarnation).is_none()).count();
        if new > 0 && self.count_of(user) + new > limits::USER_TAKERS {
            refuse!(OverQuota, "{user} has {} takers in this space, which is the limit", limits::USER_TAKERS);
        }
        Ok(())
    }

    /// Refuses the name of a connected taker, so that nobody can pass a result off as that taker's.
    pub fn admit_name(&self, caller: &Caller, name: &str) -> Result<()> {
        if self
            .all
            .values()
            .any(|taker| taker.name == name && (caller.is_taker() || taker.is_seen_by(caller)))
        {
            refuse!(Conflict, "\"{name}\" is the name of a connected taker; use another");
        }
        Ok(())
    }

    /// Asks the takers with this name to stop, and returns how many there are.
    pub fn stop(&mut self, table: &mut JobTable, caller: &Caller, name: &str, stop: Stop) -> Result<u64> {
        let holders = self.controlled_by(caller, name, "stop it")?;
        for holder in &holders {
            let Some(taker) = self.all.get_mut(holder) else { continue };
            taker.stop = taker.stop.max(Some((stop, false)));
            self.urgent.extend(taker.parked);
        }
        table.ready.changed = true;
        Ok(holders.len() as u64)
    }

    /// How long a taker's exchange may wait.
    pub fn heartbeat(&self, holder: Holder) -> Option<Duration> {
        self.all.get(&holder).map(|taker| taker.detector.period(&self.terms))
    }

    /// Records when the reply to a taker is sent, since its next report is expected right after that.
    pub fn note_reply(&mut self, holder: Holder, leaves: Duration) {
        self.all.entry(holder).and_modify(|taker| taker.detector.note_reply(leaves, &self.terms));
    }

    /// Postpones the suspicion of all takers, because the server could receive no reports for this long.
    pub fn postpone_suspicion(&mut self, absence: Duration) {
        self.all.values_mut().for_each(|taker| taker.detector.postpone(absence));
    }

    /// Asks a taker to send a job's output while the job runs.
    pub fn follow(&mut self, holder: Holder, token: Token) {
        if let Some(taker) = self.all.get_mut(&holder) {
            taker.follows.insert(token);
            self.urgent.extend(taker.parked);
        }
    }

    /// Marks a taker's exchange as parked. Without `waiting` it clears the mark, but only if `ticket` is still the parked one.
    pub fn set_waiting(&mut self, holder: Holder, ticket: Ticket, waiting: bool) {
        if waiting || self.parked.contains(&(ticket, holder)) {
            self.set_parked(holder, waiting.then_some(ticket));
        }
        let is_idle = |taker: &Taker| taker.held.is_empty() && !taker.has_queue();
        if waiting && !self.sites.is_empty() && self.get(holder).is_some_and(is_idle) {
            self.tell_slow_sites();
        }
    }
}
