//! The takers that hold leases or have been heard from within a lease's term.

use super::locality::Cached;
use crate::space::{Holder, Leases, Ticket, Token};
use crate::store::Now;
use space_model::spec::{Needs, Offer, Resources};
use space_model::wire::TakerState;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

/// What a job occupies until its taker has reported its end.
#[derive(Debug, Clone, Copy, Default)]
pub struct Held {
    pub claim: Resources,
    /// The expected run time of a job that is known to be short.
    pub expected: Option<Duration>,
}

/// One incarnation of a taker.
#[derive(Default)]
pub struct Taker {
    pub name: String,
    pub incarnation: String,
    /// None until it has listed what it holds.
    pub offer: Option<Offer>,
    pub state: TakerState,
    pub number: u64,
    pub last_seen: Duration,
    pub leaves: Option<Duration>,
    pub done: u64,
    /// Leases that it has yet to be told to end.
    pub ends: Vec<Token>,
    /// Leases whose output it has yet to be told to send.
    pub follows: BTreeSet<Token>,
    pub parked: Option<Ticket>,
    pub held: BTreeMap<Token, Held>,
    pub used: Resources,
    pub cached: Cached,
}

impl Taker {
    pub fn time_left(&self, now: Now) -> Option<Duration> {
        self.leaves.map(|leaves| leaves.saturating_sub(now.monotonic))
    }

    /// Its offer, if it takes new jobs.
    pub fn open_offer(&self) -> Option<&Offer> {
        self.offer.as_ref().filter(|_| self.state == TakerState::Working)
    }

    /// Whether it could run such a job once it has room.
    pub fn fits(&self, needs: &Needs, now: Now) -> bool {
        self.open_offer()
            .is_some_and(|offer| needs.lacks(&self.name, offer, self.time_left(now)).next().is_none())
    }

    pub fn free(&self) -> Resources {
        self.open_offer().map(|offer| offer.resources.minus(self.used)).unwrap_or_default()
    }
}

#[derive(Default)]
pub struct Takers {
    pub all: BTreeMap<Holder, Taker>,
    by_incarnation: HashMap<String, Holder>,
    /// Those whose exchange waits, the longest first.
    pub parked: BTreeSet<(Ticket, Holder)>,
    /// Exchanges that have something to say besides new jobs.
    pub urgent: BTreeSet<Ticket>,
}

impl Takers {
    pub fn join(
        &mut self,
        name: &str,
        incarnation: &str,
        term: Duration,
        now: Now,
        leases: &mut Leases,
    ) -> Holder {
        if let Some(holder) = self.by_incarnation.get(incarnation) {
            return *holder;
        }
        let holder = leases.open(term, now);
        self.by_incarnation.insert(incarnation.into(), holder);
        self.all.insert(
            holder,
            Taker {
                name: name.into(),
                incarnation: incarnation.into(),
                last_seen: now.monotonic,
                ..Taker::default()
            },
        );
        holder
    }

    pub fn remove(&mut self, holder: Holder) -> Option<Taker> {
        self.set_parked(holder, None);
        let taker = self.all.remove(&holder)?;
        self.by_incarnation.remove(&taker.incarnation);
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
        self.let_go(holder, token);
        if let Some(taker) = self.all.get_mut(&holder) {
            taker.used = taker.used.plus(held.claim);
            taker.held.insert(token, held);
        }
    }

    pub fn let_go(&mut self, holder: Holder, token: Token) {
        if let Some(taker) = self.all.get_mut(&holder)
            && let Some(held) = taker.held.remove(&token)
        {
            taker.used = taker.used.minus(held.claim);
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
