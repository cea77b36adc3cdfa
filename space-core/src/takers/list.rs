//! Lists the takers for users.

use super::Takers;
use crate::caller::Caller;
use crate::store::Now;
use crate::table::JobTable;
use space_model::wire::TakerInfo;

impl Takers {
    pub fn list(&self, table: &JobTable, caller: &Caller, now: Now) -> Vec<TakerInfo> {
        let takers = self.all.values().filter(|taker| taker.is_seen_by(caller)).map(|taker| {
            let (offer, only) = (taker.offer.clone().unwrap_or_default(), caller.only());
            let is_seen = |rank| only.is_none() || table.owner(rank) == only;
            let held = || taker.held.keys().map(|token| token.rank).filter(|rank| is_seen(*rank));
            TakerInfo {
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
