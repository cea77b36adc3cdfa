//! Orders the jobs within a batch or step. A job whose inputs a site keeps goes to that site, and long jobs start early enough
//! not to hold up the end.

use super::Scheduler;
use super::capacity::Capacity;
use crate::store::Now;
use crate::table::{Batch, Home, JobSize, LargeInput, QueueKey, SizedJobs, within};
use crate::takers::Taker;
use crate::tuples::{Rank, Ranks};
use std::ops::RangeInclusive;

/// A job starts out of turn once it is longer than this share of the time that the remaining jobs take. Starting it any earlier
/// would only delay the results that are printed first.
const LONG_SHARE: f64 = 0.125;
/// It must also be this many times as long as the shortest, and take this many seconds.
const LONGER: f64 = 1.25;
const LEAST_SECONDS: f64 = 0.05;
/// Inputs move only if the wait at their site is this many times as long as their transfer, since they load the server too.
const RELUCTANCE: f64 = 2.0;
/// Nor do they move to save less than this many seconds.
const LEAST_WAIT: f64 = 1.0;
/// The most takers that are examined, and the most long jobs that are offered to one.
const TAKERS: usize = 64;
const LONG_JOBS: usize = 32;

impl Scheduler<'_> {
    /// The seconds until a taker has these inputs. Those that another site keeps go up to the server first.
    pub(super) fn transfer_seconds(&self, taker: &Taker, inputs: &[LargeInput]) -> f64 {
        let (mut uploads, mut bytes) = (0.0f64, 0u64);
        for input in taker.lacking(inputs) {
            bytes = bytes.saturating_add(input.bytes);
            if let Some((id, manager)) =
                input.store.as_ref().and_then(|id| Some((id, self.takers.manager_of(id)?)))
            {
                uploads += manager.upload_seconds(
                    input.bytes,
                    self.table.kept.stores.get(id).map_or(0, |store| store.wanted.len()),
                );
            }
        }
        uploads + taker.download_seconds(bytes)
    }

    /// Whether a job would start much sooner on this taker than at the site that keeps its inputs.
    fn is_worth_moving(
        &self,
        taker: &Taker,
        (queue, rank): (&QueueKey, Rank),
        (store, home): (&str, &Home),
        now: Now,
    ) -> bool {
        let Some(batch) = self.table.find_batch(rank) else { return true };
        let would =
            |other: &&Taker| {
                other.fits(&queue.owner, &queue.needs, now)
                    && self.preference(other, rank).is_some()
                    && self.check_goal(other, batch, rank, &queue.needs, now).is_ok()
                    && self.table.live.get(&rank).is_none_or(|live| {
                        live.runs.is_empty() && live.course.failed_at(&other.name).is_none()
                    })
            };
        let (mut slots, mut run) = (Vec::new(), 0.0f64);
        for other in self.takers.users_of(store).filter(would).take(TAKERS) {
            let seconds =
                self.mean_estimate(other, rank, queue.needs.time).map_or(0.0, |estimate| estimate.mean);
            slots.extend(self.slots(other, (batch, rank), &queue.needs, seconds, now));
            run = run.max(seconds);
        }
        let waiting = self.table.ready.get(queue).map_or(0, |ready| ready.intersection_len(&home.ranks));
        let Some(wait) = Capacity(&slots).start(waiting.saturating_sub(1) as f64) else { return true };
        // The estimates may be wrong, or other users' jobs may keep getting that site's cores.
        let stalled = now.monotonic.saturating_sub(home.since).as_secs_f64() - run;
        wait.max(stalled)
            > LEAST_WAIT.max(RELUCTANCE * self.transfer_seconds(taker, self.table.large_inputs(rank)))
    }

    /// Whether a job is left to the site that keeps its inputs.
    pub(super) fn stays_with_inputs(&self, taker: &Taker, queue: &QueueKey, rank: Rank, now: Now) -> bool {
        let store = self.table.size(rank).and_then(JobSize::home);
        let home = store.and_then(|store| Some((&**store, self.table.sized_jobs(rank)?.homes.get(store)?)));
        home.is_some_and(|home| {
            Some(home.0) != taker.store() && !self.is_worth_moving(taker, (queue, rank), home, now)
        })
    }

    pub(super) fn has_inputs_of(&self, taker: &Taker, rank: Rank) -> bool {
        self.table.size(rank).and_then(JobSize::home).is_some_and(|store| Some(&**store) == taker.store())
    }

    /// Roughly how many jobs of a batch can run at once.
    fn width(&self, batch: &Batch, queue: &QueueKey, now: Now) -> f64 {
        let step = self.takers.iter().len().div_ceil(TAKERS).max(1);
        let fitting =
            self.takers.iter().step_by(step).filter(|taker| taker.fits(&queue.owner, &queue.needs, now));
        let counts = fitting.filter_map(|taker| taker.offer.as_ref()).map(|offer| match &offer.queue {
            Some(site) => site.cpus.max(offer.resources.cpus) / queue.needs.cores(offer).max(1),
            None => queue.needs.count_in(offer, &offer.capacity()),
        });
        let all = counts.fold(0u64, u64::saturating_add).saturating_mul(step as u64);
        all.min(batch.header.rare.max_running.unwrap_or(u64::MAX)) as f64
    }

    /// The longest of the `ready` jobs, if they should start out of turn. All takers must get the same answer, or two could
    /// leave their jobs to each other.
    fn long_jobs(
        &self,
        (batch, group): (&Batch, &SizedJobs),
        queue: &QueueKey,
        ready: &Ranks,
        now: Now,
    ) -> Vec<Rank> {
        let mut classes =
            group.classes().filter(|(_, ranks)| group.classes().len() > 1 && !ranks.is_disjoint(ready));
        let Some(((largest, ranks), (smallest, _))) = classes.next().zip(classes.next_back()) else {
            return Vec::new();
        };
        let fit = ranks.min().and_then(|rank| batch.runtime_stats(rank).by_size.as_deref());
        // Until something is learned, a job's length is taken to be its effort.
        let learned = |effort| fit.and_then(|fit| fit.predict(effort)).map(|predicted| predicted.mean);
        let is_learned = learned(largest).is_some() && learned(smallest).is_some();
        let length = |effort| learned(effort).filter(|_| is_learned).unwrap_or(effort);
        let longest = length(largest);
        if longest < LONGER * length(smallest) || is_learned && longest < LEAST_SECONDS {
            return Vec::new();
        }
        let work: f64 = group.classes().map(|(effort, ranks)| length(effort) * ranks.len() as f64).sum();
        let width = self.width(batch, queue, now);
        let count = if width > 1.0 && longest > LONG_SHARE * work / width { LONG_JOBS } else { 0 };
        ranks.iter().filter(|rank| ready.contains(*rank)).take(count).collect()
    }

    /// The `ready` jobs among `jobs`, in the order in which this taker should get them. Those that stay with their inputs are
    /// left out.
    pub(super) fn in_order<'s>(
        &'s self,
        (taker, queue): (&'s Taker, &'s QueueKey),
        (batch, jobs): (&'s Batch, RangeInclusive<Rank>),
        ready: &'s Ranks,
        now: Now,
    ) -> impl Iterator<Item = Rank> + 's {
        let group = self.table.sized_jobs(*jobs.start());
        let (plain, placed) =
            (group.filter(|group| group.homes.is_empty()), group.filter(|group| !group.homes.is_empty()));
        let long = plain.map(|group| self.long_jobs((batch, group), queue, ready, now));
        let by_age = placed.is_none().then(|| within(ready, jobs));
        let by_place = placed.map(|group| -> Box<dyn Iterator<Item = Rank>> {
            let own = taker.store().and_then(|store| group.homes.get(store)).map(|home| &home.ranks);
            let others = group.homes.iter().filter(move |(store, _)| Some(&***store) != taker.store());
            let near = own.into_iter().chain([&group.homeless]).map(|ranks| (ranks, true));
            Box::new(near.chain(others.map(|(_, home)| (&home.ranks, false))).flat_map(
                move |(ranks, is_near)| {
                    let ranks = ranks & ready;
                    let all = self.long_jobs((batch, group), queue, &ranks, now).into_iter().chain(ranks);
                    all.take_while(move |rank| is_near || !self.stays_with_inputs(taker, queue, *rank, now))
                },
            ))
        });
        long.into_iter().flatten().chain(by_age.into_iter().flatten()).chain(by_place.into_iter().flatten())
    }
}
