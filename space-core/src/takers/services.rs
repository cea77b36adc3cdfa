//! Lists the takers' services, tells sites of conflicts, and infers where a resident service is running.

use super::{Taker, Takers};
use crate::caller::Caller;
use crate::store::Now;
use crate::table::QueueKey;
use crate::tuples::{Holder, digest};
use space_model::service::{Service, ServiceList};
use space_model::units;
use std::collections::BTreeMap;
use std::time::Duration;

/// The seconds that a resident service is taken to need for its start.
const START_SECONDS: f64 = 2.0;
/// The most notices that wait for one taker.
const NOTICES: usize = 16;

/// Until when each resident process is expected to run, by a hash of its service and of whom it serves.
#[derive(Default)]
pub struct Residents(BTreeMap<u64, Duration>);

impl Taker {
    fn services(&self) -> &[Service] {
        self.offer.as_ref().map_or(&[], |offer| &offer.services)
    }

    /// The resident service that this queue's calls go to, and the key of their process.
    fn resident(&self, queue: &QueueKey) -> Option<(&Service, u64)> {
        let service = queue.needs.service(self.offer.as_ref()?).filter(|service| service.resident)?;
        let owner = if service.shared { "" } else { &queue.owner };
        Some((service, digest(&[service.signature.as_bytes(), owner.as_bytes()])[0]))
    }

    /// Notes that it was given a job of this queue.
    pub fn note_call(&mut self, queue: &QueueKey, now: Now) {
        let Some((service, key)) = self.resident(queue) else { return };
        let until = now.monotonic + units::seconds(service.idle_seconds);
        if self.residents.0.insert(key, until).is_none() {
            self.residents.0.retain(|_, until| *until >= now.monotonic);
        }
    }

    /// The time that a job of this queue would lose here, since its service is not running.
    pub fn start_seconds(&self, queue: &QueueKey, now: Now) -> f64 {
        let is_cold = |(_, key)| self.residents.0.get(&key).is_none_or(|until| *until < now.monotonic);
        if self.resident(queue).is_some_and(is_cold) { START_SECONDS } else { 0.0 }
    }
}

impl Takers {
    /// The services that the caller could call. A site with a batch system offers them whether or not a pilot runs.
    pub fn services(&self, caller: &Caller) -> ServiceList {
        let usable = self.iter().filter(|taker| !taker.services().is_empty() && taker.serves(&caller.user));
        ServiceList::of(
            usable.flat_map(|taker| taker.services().iter().map(move |service| (taker.site(), service))),
        )
    }

    /// Tells a taker that has joined, and each site whose service conflicts with one of its own. Pilots only repeat their site's.
    pub(super) fn tell_of_conflicts(&mut self, holder: Holder) {
        let is_site = |taker: &&Taker| {
            !taker.services().is_empty() && taker.offer.as_ref().is_some_and(|offer| offer.site.is_none())
        };
        let Some(new) = self.get(holder).filter(is_site) else { return };
        let shares_users = |other: &&Taker| match (&new.only_for, &other.only_for) {
            (Some(owner), _) => other.serves(owner),
            (_, Some(owner)) => new.serves(owner),
            (None, None) => true,
        };
        let mut notices = Vec::new();
        for other in self.iter().filter(is_site).filter(shares_users) {
            let conflicts =
                |ours: &&Service| other.services().iter().any(|theirs| theirs.conflicts_with(ours));
            for title in new.services().iter().filter(conflicts).map(Service::title) {
                notices.extend([(new, other), (other, new)].map(|(told, about)| {
                    let notice = format!(
                        "{} offers the service {title} with another signature, so callers must choose a site; give one of the two another version",
                        about.name
                    );
                    (told.holder, notice)
                }));
            }
        }
        for (holder, notice) in notices {
            if let Some(taker) = self.all.get_mut(&holder).filter(|taker| taker.notices.len() < NOTICES) {
                taker.notices.push(notice);
                self.urgent.extend(taker.parked);
            }
        }
    }
}
