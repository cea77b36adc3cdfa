//! Tracks the connected takers: those that hold leases or have reported within a lease's term.

mod backlog;
mod detector;
mod exchange;
mod folders;
mod record;
mod site_queue;

pub use exchange::ReportOutcome;
pub use record::TrackRecord;

use crate::caller::{Caller, Name};
use crate::jobs::Timeouts;
use crate::jobs::records::Holding;
use crate::jobs::scheduler::{Cached, Reservation, Selector};
use crate::schedule::Processor;
use crate::space::{Holder, Leases, Ticket, Token, digest};
use crate::store::Now;
use backlog::Backlog;
use detector::Detector;
use space_model::spec::{Needs, Offer, Resources};
use space_model::wire::{Stop, TakerState};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

/// What a job occupies until its taker has reported its end.
#[derive(Debug, Clone, Copy, Default)]
pub struct Held {
    pub claim: Resources,
    /// The expected run time of a job that is known to be short.
    pub expected: Option<Duration>,
    pub limit: Option<Duration>,
}

impl Held {
    pub fn work(&self) -> Option<Duration> {
        Some(self.expected? * self.claim.cpus.min(1 << 20) as u32)
    }
}

/// Why the server keeps a taker from an owner's jobs, and until when.
#[derive(Default)]
pub struct Quarantine {
    pub reason: String,
    pub until: Duration,
    /// How often the taker was quarantined since its last success.
    pub times: u32,
}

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
    pub used: Resources,
    /// The core time that its short jobs are expected to take, and the number of its other jobs.
    pub short_work: Duration,
    pub long_jobs: usize,
    pub cached: Cached,
    pub processor: Processor,
    /// The seed for random choices among takers. The state machine has no randomness of its own.
    pub luck: u64,
    pub reservation: Option<Box<Reservation>>,
}

impl Taker {
    pub fn time_left(&self, now: Now) -> Option<Duration> {
        self.leaves.map(|leaves| leaves.saturating_sub(now.monotonic))
    }

    /// Its own name, or for a pilot that of the taker which submitted it.
    pub fn site(&self) -> &str {
        self.offer.as_ref().and_then(|offer| offer.site.as_deref()).unwrap_or(&self.name)
    }

    pub fn holding(&self) -> (Holding, Name) {
        (Holding::Incarnation(self.incarnation.clone(), self.number), Name::new(&self.user))
    }

    /// Whether its role and its site let it have this owner's jobs.
    pub fn serves(&self, owner: &str) -> bool {
        self.only_for.as_deref().is_none_or(|only| only == owner)
            && self.offer.as_ref().is_none_or(|offer| offer.accepts(owner))
    }

    pub fn is_seen_by(&self, caller: &Caller) -> bool {
        caller.only().is_none_or(|owner| *self.user == *owner || self.serves(owner))
    }

    /// Its current quarantine for one owner, or for any.
    pub fn aside(&self, only: Option<&str>, now: Now) -> Option<&Quarantine> {
        let concerned = self.aside.iter().filter(|(owner, _)| only.is_none_or(|only| only == *owner));
        concerned.map(|(_, aside)| aside).find(|aside| aside.until > now.monotonic)
    }

    pub fn state_for(&self, only: Option<&str>, now: Now) -> TakerState {
        match self.state {
            _ if self.detector.suspects(now.monotonic) => TakerState::Suspected,
            TakerState::Working | TakerState::SetAside if self.stop.is_some() => TakerState::Draining,
            TakerState::Working if self.aside(only, now).is_some() => TakerState::SetAside,
            state => state,
        }
    }

    pub fn quarantine_reason(&self, only: Option<&str>, now: Now) -> Option<&str> {
        self.reason.as_deref().or_else(|| Some(&self.aside(only, now)?.reason))
    }

    /// Its offer, if it takes new jobs of this owner.
    pub fn open_offer(&self, owner: &str, now: Now) -> Option<&Offer> {
        self.offer
            .as_ref()
            .filter(|_| self.serves(owner) && self.state_for(Some(owner), now) == TakerState::Working)
    }

    /// Whether it could run such a job once it has room.
    pub fn fits(&self, owner: &str, needs: &Needs, now: Now) -> bool {
        self.open_offer(owner, now)
            .is_some_and(|offer| needs.lacks(&self.name, offer, self.time_left(now)).next().is_none())
    }

    /// Whether it would run such a job itself, instead of leaving it to its pilots.
    pub fn takes(&self, owner: &str, needs: &Needs, now: Now) -> bool {
        self.fits(owner, needs, now) && self.offer.as_ref().is_some_and(|offer| !needs.is_for_pilots(offer))
    }

    pub fn free(&self) -> Resources {
        self.offer.as_ref().map(|offer| offer.resources.minus(self.used)).unwrap_or_default()
    }

    /// Quarantines the taker for an owner's jobs: for half a lease at first, doubling each time up to 32 leases.
    /// Returns false if it was already in quarantine.
    pub fn set_aside(&mut self, owner: &str, reason: &str, terms: &Timeouts, now: Now) -> bool {
        let aside = self.aside.entry(owner.into()).or_default();
        let is_news = aside.until <= now.monotonic;
        if is_news {
            let time = (terms.lease / 2).saturating_mul(1 << aside.times.min(6));
            tracing::warn!(
                taker = self.name,
                "set aside for {}: {reason}",
                space_model::units::format_duration(time)
            );
            *aside =
                Quarantine { reason: reason.into(), until: now.monotonic + time, times: aside.times + 1 };
        }
        is_news
    }
}

#[derive(Default)]
pub struct Takers {
    pub all: BTreeMap<Holder, Taker>,
    /// Keyed by user first, so that nobody can report in the name of another user's taker.
    by_incarnation: HashMap<Arc<str>, HashMap<String, Holder>>,
    /// The takers with a parked exchange, the longest waiting first.
    pub parked: BTreeSet<(Ticket, Holder)>,
    /// Parked exchanges that must be answered even if there is no new job.
    pub urgent: BTreeSet<Ticket>,
    /// The takers that use a batch system or are sent the demand. They are few, and cost more to schedule.
    pub sites: BTreeSet<Holder>,
    /// The takers whose templates have declined a job.
    pub decliners: BTreeSet<Holder>,
}

impl Takers {
    pub fn find(&self, user: &str, incarnation: &str) -> Option<Holder> {
        self.by_incarnation.get(user)?.get(incarnation).copied()
    }

    pub fn each_site(&self) -> impl Iterator<Item = &Taker> {
        self.sites.iter().filter_map(|holder| self.all.get(holder))
    }

    pub fn count_of(&self, user: &str) -> usize {
        self.by_incarnation.get(user).map_or(0, HashMap::len)
    }

    pub fn join(
        &mut self,
        name: &str,
        (user, incarnation): (&str, &str),
        terms: &Timeouts,
        now: Now,
        leases: &mut Leases,
    ) -> Holder {
        if let Some(holder) = self.find(user, incarnation) {
            return holder;
        }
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
        self.all.insert(holder, taker);
        holder
    }

    pub fn remove(&mut self, holder: Holder) -> Option<Taker> {
        self.set_parked(holder, None);
        let taker = self.all.remove(&holder)?;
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
            taker.used = taker.used.plus(held.claim);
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
            taker.used = taker.used.minus(held.claim);
            taker.short_work -= held.work().unwrap_or_default();
            taker.long_jobs -= usize::from(held.expected.is_none());
        }
    }

    /// Tells a taker to end a job. Its room stays taken until the taker reports the end.
    pub fn order_end(&mut self, holder: Holder, token: Token) {
        if let Some(taker) = self.all.get_mut(&holder) {
            taker.ends.push(token);
            self.urgent.extend(taker.parked);
        }
    }
}
