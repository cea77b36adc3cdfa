//! Lists the takers for users.

use super::Takers;
use crate::caller::Caller;
use crate::store::Now;
use crate::table::{JobTable, Kept};
use space_model::spec::{Amounts, Offer, Resource, WHOLE_GPU};
use space_model::wire::{ResourceUse, TakerInfo};

fn bookings(offer: &Offer, used: &Amounts) -> Vec<ResourceUse> {
    let all = offer.capacity();
    let gpus = |amounts: &Amounts| amounts.gpus().map(|(_, parts)| parts).sum();
    let built_in = [
        ("cpus", all.cores, used.cores, 1000),
        ("memory", all.memory, used.memory, 1),
        ("gpus", gpus(&all), gpus(used), WHOLE_GPU),
        ("disk", offer.disk.unwrap_or(0), used.disk, 1),
    ];
    let named = offer.counts.keys().chain(offer.items.keys()).map(|name| {
        let resource = Resource::Named(name.as_str().into());
        (name.as_str(), all.get(&resource), used.get(&resource), 1000)
    });
    let describe = |(name, all, used, unit): (&str, u64, u64, u64)| ResourceUse {
        name: name.into(),
        amount: all as f64 / unit as f64,
        // Prefetched jobs are booked too, but do not run yet.
        used: used.min(all) as f64 / unit as f64,
    };
    built_in.into_iter().chain(named).filter(|(_, all, ..)| *all > 0).map(describe).collect()
}

impl Takers {
    pub fn list(&self, table: &JobTable, caller: &Caller, now: Now) -> Vec<TakerInfo> {
        let takers = self.all.values().filter(|taker| taker.is_seen_by(caller)).map(|taker| {
            let (offer, only) = (taker.offer.clone().unwrap_or_default(), caller.only());
            let is_seen = |rank| only.is_none() || table.owner(rank) == only;
            let held = || taker.held.keys().map(|token| token.rank).filter(|rank| is_seen(*rank));
            let claims = taker.held.iter().filter(|(token, _)| is_seen(token.rank));
            let store = self.store_managed_by(taker.holder).and_then(|store| table.kept.stores.get(store));
            let kept = store.into_iter().flat_map(|store| &store.jobs).filter(|rank| is_seen(*rank));
            TakerInfo {
                link: offer.link,
                sensors: (*taker.sensors.latest).clone(),
                kept_bytes: store.filter(|_| only.is_none()).map_or_else(
                    || {
                        kept.filter_map(|rank| table.kept.get(rank))
                            .map(Kept::bytes)
                            .fold(0, u64::saturating_add)
                    },
                    |store| store.bytes,
                ),
                bookings: bookings(
                    &offer,
                    &claims.fold(Amounts::default(), |all, (_, held)| all.plus(&held.claim)),
                ),
                gpu_sizes: offer.gpu_memory.clone(),
                runtimes: offer.runtimes.clone(),
                name: taker.name.clone(),
                user: taker.user.to_string(),
                parent: offer.site.clone().or(taker.relay.clone()),
                mode: offer
                    .queue
                    .as_ref()
                    .map(|_| if offer.has_pilots() { "pilot" } else { "direct" }.into()),
                state: taker.state_for(only, now),
                reason: taker
                    .quarantine_reason(only, now)
                    .or(self.pilot_failure(table, taker, only))
                    .map(String::from),
                pending: self.describe_pending(table, taker, only),
                aside_seconds: taker
                    .aside(only, now)
                    .map(|aside| (aside.until - now.monotonic).as_secs_f64()),
                host: offer.host,
                resources: offer.resources,
                jobs: held().count() as u64,
                running: held().filter(|rank| table.sets.running.contains(*rank)).count() as u64,
                done: taker.done.iter().filter(|(owner, _)| caller.sees(owner)).map(|(_, done)| done).sum(),
                silent_seconds: if taker.parked.is_some() {
                    0.0
                } else {
                    now.monotonic.saturating_sub(taker.last_seen).as_secs_f64()
                },
                applications: offer.applications.into_keys().collect(),
                tags: offer.tags.into_iter().collect(),
            }
        });
        takers.collect()
    }
}
