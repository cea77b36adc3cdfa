//! Holds what the server knows of one taker, and says which jobs it could run.

use super::Taker;
use crate::caller::{Caller, Name};
use crate::error::Result;
use crate::history::Remark;
use crate::store::Now;
use crate::table::{Holding, QueueKey};
use crate::tuples::{Rank, Space, Token};
use space_model::spec::{Amount, Amounts, NamedAmounts, Needs, Offer};
use space_model::wire::{Orders, TakerState};
use std::time::Duration;

/// What a job occupies until its taker has reported its end.
#[derive(Debug, Clone, Default)]
pub struct Held {
    pub claim: Amounts,
    /// What it may have drawn on the space's limits.
    pub named: NamedAmounts,
    /// The expected run time of a job that is known to be short.
    pub expected: Option<Duration>,
    pub limit: Option<Duration>,
    pub has_undo: bool,
}

impl Held {
    pub fn work(&self) -> Option<Duration> {
        Some(self.expected? * self.claim.cores.min(1 << 30) as u32 / 1000)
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

impl Taker {
    pub fn time_left(&self, now: Now) -> Option<Duration> {
        self.leaves.map(|leaves| leaves.saturating_sub(now.monotonic))
    }

    /// Its own name, or for a pilot that of the taker which submitted it.
    pub fn site(&self) -> &str {
        self.offer.as_ref().and_then(|offer| offer.site.as_deref()).unwrap_or(&self.name)
    }

    /// What a fault of its machine is known by. Pilots come and go, but their hosts stay.
    pub fn node(&self) -> &str {
        let pilot = self.offer.as_ref().filter(|offer| offer.site.is_some() && !offer.host.is_empty());
        pilot.map_or(&self.name, |offer| &offer.host)
    }

    pub fn free_disk(&self) -> Option<u64> {
        self.offer.as_ref()?.disk
    }

    pub fn holding(&self) -> (Holding, Name) {
        (Holding::Incarnation(self.incarnation.clone(), self.number), Name::new(&self.user))
    }

    /// Whether its role and its site let it have this owner's jobs.
    pub fn serves(&self, owner: &str) -> bool {
        self.only_for.as_deref().is_none_or(|only| only == owner)
            && self.offer.as_ref().is_none_or(|offer| offer.accepts(owner))
    }

    pub(super) fn is_seen_by(&self, caller: &Caller) -> bool {
        caller.only().is_none_or(|owner| *self.user == *owner || self.serves(owner))
    }

    /// Its current quarantine for one owner, or for any.
    pub fn aside(&self, only: Option<&str>, now: Now) -> Option<&Quarantine> {
        let concerned = self.aside.iter().filter(|(owner, _)| only.is_none_or(|only| only == *owner));
        concerned.map(|(_, aside)| aside).find(|aside| aside.until > now.monotonic)
    }

    pub(super) fn state_for(&self, only: Option<&str>, now: Now) -> TakerState {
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

    pub fn free(&self) -> Amounts {
        self.offer.as_ref().map(|offer| offer.capacity().minus(&self.used)).unwrap_or_default()
    }

    pub fn has_free_cores(&self) -> bool {
        self.offer
            .as_ref()
            .is_some_and(|offer| Amount::whole(offer.resources.cpus).thousandths() > self.used.cores)
    }

    /// Quarantines the taker for an owner's jobs, with the number of its quarantines in a row.
    pub fn set_aside(
        &mut self,
        space: &mut Space,
        (owner, batch): (&str, Option<u64>),
        reason: &str,
        (time, times): (Duration, u32),
        now: Now,
    ) -> Result<()> {
        tracing::warn!(
            taker = self.name,
            "set aside for {}: {reason}",
            space_model::units::format_duration(time)
        );
        self.aside
            .insert(owner.into(), Quarantine { reason: reason.into(), until: now.monotonic + time, times });
        let mut remark =
            Remark::on_taker("taker-set-aside", &self.name, Some(vec![owner.into()])).because(Some(reason));
        (remark.event.batch, remark.event.owner) = (batch, Some(owner.into()));
        remark.log(space)
    }

    /// Its user and the owners that it serves. None stands for everybody.
    pub fn audience(&self) -> Option<Vec<String>> {
        let served: Vec<String> = match &self.only_for {
            Some(only) => vec![only.to_string()],
            None => self.offer.as_ref()?.owners.as_ref()?.iter().cloned().collect(),
        };
        Some(served.into_iter().chain([self.user.to_string()]).collect())
    }

    pub fn remark(&self, kind: &str) -> Remark {
        Remark::on_taker(kind, &self.name, self.audience())
    }

    /// Starts its next orders with what it has yet to be told: the jobs to end or follow, and whether to stop.
    pub fn take_orders(&mut self) -> Orders {
        Orders {
            end: self.ends.drain(..).map(|token| token.to_string()).collect(),
            follow: std::mem::take(&mut self.follows).iter().map(Token::to_string).collect(),
            notices: std::mem::take(&mut self.notices),
            remedies: std::mem::take(&mut self.sensors.requests),
            stop: self
                .stop
                .as_mut()
                .and_then(|(stop, is_told)| (!std::mem::replace(is_told, true)).then_some(*stop)),
            ..Orders::default()
        }
    }

    pub fn reserve(&mut self, queue: &QueueKey, rank: Rank) {
        let earlier = self.held.keys().copied().collect();
        self.reservation = Some(Box::new(Reservation { queue: queue.clone(), rank, earlier }));
    }

    /// The price of one second of a job with these requirements.
    pub fn rate(&self, needs: &Needs) -> f64 {
        self.offer.as_ref().map_or(0.0, |offer| needs.hourly_price(offer) / 3600.0)
    }
}

pub struct Reservation {
    pub queue: QueueKey,
    pub rank: Rank,
    /// The leases that the taker held when the reservation was made, sorted. Only these can postpone the planned
    /// start, so wrong estimates delay the job but never starve it.
    pub earlier: Vec<Token>,
}
