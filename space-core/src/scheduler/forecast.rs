//! Predicts when jobs will start and end.

use super::Scheduler;
use super::capacity::{Capacity, Slots};
use crate::estimates::{Basis, Estimate};
use crate::store::Now;
use crate::table::{Batch, QueueKey, Selection, run, within};
use crate::takers::Taker;
use crate::tuples::{Rank, Ranks, Token};
use space_model::job::Status;
use space_model::spec::{Amounts, Needs};
use std::collections::BTreeMap;
use std::time::Duration;

/// A forecast samples at most this many takers, queues, and batches in each queue.
const TAKERS: usize = 64;

const QUEUES: usize = 256;

const BATCHES: usize = 16;

/// The most sets of requirements that are examined in one batch.
const GROUPS: usize = 8;

/// The lowest run time in seconds that is assumed, since starting even the shortest job takes time.
pub const SHORTEST: f64 = 0.0005;

type Estimator<'a> = fn(&Scheduler<'a>, &Taker, Rank, Option<Duration>) -> Option<Estimate>;

/// The capacity and run time expected for the ready jobs of one batch that have the same requirements.
pub struct Forecast<'a> {
    pub slots: Vec<Slots>,
    pub estimate: Estimate,
    pub takers: Vec<&'a Taker>,
}

impl<'a> Scheduler<'a> {
    /// The seconds that an attempt still needs. One that is overdue by a minute is expected to take another minute.
    fn time_left(&self, taker: &Taker, token: Token, estimator: Estimator<'a>, now: Now) -> Option<f64> {
        let (run, limit) = (self.table.run_of(token)?, taker.held.get(&token)?.limit);
        let mean = estimator(self, taker, token.rank, limit).map_or(0.0, |estimate| estimate.mean);
        Some(match taker.backlog.waiting.get(&token) {
            Some(waiting) => {
                let waited = now.monotonic.saturating_sub(waiting.since).as_secs_f64();
                taker.forecast_wait(1, now).unwrap_or(waited) + mean
            }
            None => {
                let elapsed = run.elapsed(now);
                (mean - elapsed)
                    .abs()
                    .min(limit.map_or(f64::MAX, |limit| limit.as_secs_f64() - elapsed))
                    .max(0.0)
            }
        })
    }

    /// The expected ends of the jobs that a taker holds, soonest first, with the resources that each frees.
    pub fn ends<'t>(
        &self,
        taker: &'t Taker,
        estimator: Estimator<'a>,
        now: Now,
    ) -> Vec<(f64, Token, &'t Amounts)> {
        let end = |token| self.time_left(taker, token, estimator, now).unwrap_or(0.0);
        let mut ends: Vec<_> =
            taker.held.iter().map(|(token, held)| (end(*token), *token, &held.claim)).collect();
        ends.sort_by(|a, b| a.0.total_cmp(&b.0));
        ends
    }

    /// When a taker will have room for such jobs, as pairs of seconds from now and a number of additional jobs.
    /// `age` is how long they have waited.
    pub(super) fn openings(&self, taker: &Taker, age: f64, needs: &Needs, now: Now) -> Vec<(f64, u64)> {
        let Some(offer) = &taker.offer else { return Vec::new() };
        let ends = self.ends(taker, Self::estimate, now);
        let Some(queue) = &offer.queue else {
            let (all, mut used, mut open, none) =
                (offer.capacity(), taker.used.clone(), 0, Amounts::default());
            let freed = std::iter::once((0.0, &none)).chain(ends.iter().map(|(end, _, held)| (*end, *held)));
            let more = freed.map(|(end, held)| {
                used.subtract(held);
                let before = std::mem::replace(&mut open, needs.count_in(offer, &all.clone().minus(&used)));
                (end, open - before)
            });
            return more.collect();
        };
        let cores = needs.cores(offer).max(1);
        // If a queue gives no forecast, assume a wait as long as the batch has waited already.

        let (wait, all) =
            (taker.forecast_wait(cores, now).unwrap_or(age), queue.cpus.max(offer.resources.cpus));
        if needs.is_for_pilots(offer) {
            let pilots = self.takers.iter().filter_map(|pilot| pilot.offer.as_ref());
            let pilots = pilots.filter(|pilot| pilot.site.as_ref() == Some(&taker.name));
            return vec![(
                wait,
                pilots.fold(all, |left, pilot| left.saturating_sub(pilot.resources.cpus)) / cores,
            )];
        }
        let slots = (all / cores).clamp(1, queue.jobs.max(1));
        let busy = ends.iter().rev().take(slots as usize).map(|(end, ..)| (*end, 1));
        busy.chain([(wait, slots.saturating_sub(ends.len() as u64))]).collect()
    }

    pub(super) fn slots(
        &self,
        taker: &Taker,
        (batch, rank): (&Batch, Rank),
        needs: &Needs,
        seconds: f64,
        now: Now,
    ) -> Vec<Slots> {
        let Some(offer) = &taker.offer else { return Vec::new() };
        let owner = &batch.header.owner;
        let (tariff, needs) = (self.tariff(taker, owner, needs, now), &self.sized(offer, needs, rank));
        // Failures are allowed for only with a deadline, since otherwise a failed job is seldom retried.
        let (seconds, failure_rate) = batch.deadline().map_or((seconds.max(SHORTEST), 0.0), |_| {
            let model = self.job_model(
                (owner, taker.site()),
                batch.runtime_stats(rank),
                needs.has_checkpoints,
                seconds.max(SHORTEST),
                now,
            );
            let course = model.course(model.best_interval());
            (course.mean(), course.failure)
        });
        let age = now.wall.duration_since(batch.header.created).as_secs_f64().max(0.0);
        let cost = taker.rate(needs) * seconds;
        let openings = self.openings(taker, age, needs, now).into_iter().filter(|(_, count)| *count > 0);
        openings
            .map(|(start, count)| Slots { count: count as f64, start, seconds, cost, tariff, failure_rate })
            .collect()
    }

    /// The core-seconds of a queue's jobs before the rank `end`. A job of unknown length counts as `usual` seconds.
    fn work(&self, taker: &Taker, (queue, ranks): (&QueueKey, &Ranks), end: Rank, usual: f64) -> f64 {
        let (mut work, mut seconds, mut next) = (0.0, usual, ranks.min());
        for _ in 0..BATCHES {
            let Some((first, batch)) = next
                .filter(|first| *first < end)
                .and_then(|first| Some((first, self.table.find_batch(first)?)))
            else {
                break;
            };
            let known = self
                .mean_estimate(taker, first, queue.needs.time)
                .filter(|estimate| estimate.basis < Basis::Limit);
            seconds = known.map_or(usual, |estimate| estimate.mean.max(SHORTEST));
            let behind = batch.similar_jobs(first).end() + 1;
            work += seconds * ranks.range_cardinality(first..end.min(behind)) as f64;
            next = within(ranks, behind..=Rank::MAX).next();
        }
        work += next
            .filter(|first| *first < end)
            .map_or(0.0, |first| seconds * ranks.range_cardinality(first..end) as f64);
        work * queue.needs.resources.cpus.as_f64()
    }

    /// The work up to and including the last of these jobs, measured in jobs of that kind.
    pub(super) fn load_through(
        &self,
        forecast: &Forecast<'_>,
        (queue, ranks): (&QueueKey, &Ranks),
        now: Now,
    ) -> f64 {
        ranks
            .max()
            .map_or(0.0, |last| self.load_before(forecast, queue, (last + 1, 0.0), now))
            .max(ranks.len() as f64)
    }

    /// The work that the forecast's takers do before they reach the rank `end`, measured in jobs of the queue `own`.
    /// It includes so many `further` jobs, which are not queued yet.
    pub(super) fn load_before(
        &self,
        forecast: &Forecast<'_>,
        own: &QueueKey,
        (end, further): (Rank, f64),
        now: Now,
    ) -> f64 {
        let (takers, seconds) = (&forecast.takers, forecast.estimate.mean.max(SHORTEST));
        let mut owners =
            BTreeMap::from([(&*own.owner, further * seconds * own.needs.resources.cpus.as_f64())]);
        for (queue, ranks) in self
            .table
            .ready
            .queues()
            .take(QUEUES)
            .filter(|(queue, _)| *queue != own)
            .chain(self.table.ready.get(own).map(|ranks| (own, ranks)))
        {
            let rival = takers
                .iter()
                .take(GROUPS)
                .find(|taker| !queue.spare && taker.fits(&queue.owner, &queue.needs, now));
            let end = if self.plans.policy.shares() && queue.owner != own.owner { Rank::MAX } else { end };
            *owners.entry(&queue.owner).or_default() +=
                rival.map_or(0.0, |taker| self.work(taker, (queue, ranks), end, seconds));
        }
        let for_each_weight =
            owners.get(&*own.owner).map_or(0.0, |work| work / self.table.weight(&own.owner));
        let share = |(owner, work): (&&str, &f64)| {
            if self.plans.policy.shares() {
                work.min(for_each_weight * self.table.weight(owner))
            } else {
                *work
            }
        };
        (owners.iter().map(share).sum::<f64>() / (seconds * own.needs.resources.cpus.as_f64())).round()
    }

    /// The chosen takers, each with the number that it stands for. Of many, the sites are examined one by one, and the others sampled.
    pub(super) fn sample_takers(&self, is_chosen: impl Fn(&Taker) -> bool) -> Vec<(&'a Taker, usize)> {
        let (takers, would) = (self.takers, |taker: &&Taker| is_chosen(taker));
        let step = takers.iter().len().div_ceil(TAKERS).max(1);
        let others = || takers.iter().filter(|taker| !takers.is_site(taker.holder));
        let mut sample: Vec<_> = others().step_by(step).filter(would).map(|taker| (taker, step)).collect();
        if sample.is_empty() && step > 1 {
            sample.extend(others().filter(would).take(TAKERS).map(|taker| (taker, 1)));
        }
        sample.extend(takers.each_site().take(TAKERS).filter(would).map(|taker| (taker, 1)));
        sample
    }

    /// Makes a forecast for some jobs of a queue. `guess` adjusts the estimate for each taker. None if no taker
    /// would run the jobs, or their run time is unknown.
    pub fn forecast(
        &self,
        (queue, ranks): (&QueueKey, &Ranks),
        guess: impl Fn(&Taker, Option<Estimate>) -> Option<Estimate>,
        now: Now,
    ) -> Option<Forecast<'_>> {
        let first = ranks.min()?;
        let (batch, needs) = (self.table.find_batch(first)?, &queue.needs);
        let sample = self.sample_takers(|taker| {
            taker.fits(&queue.owner, needs, now) && self.preference(taker, first).is_some()
        });
        let (mut slots, mut takers, mut usual) = (Vec::new(), Vec::new(), None);
        for (taker, stands_for) in sample {
            let Some(estimate) = guess(taker, self.mean_estimate(taker, first, needs.time)) else {
                continue;
            };
            let own = self.slots(taker, (batch, first), needs, estimate.mean, now).into_iter();
            slots.extend(own.map(|slots| Slots { count: slots.count * stands_for as f64, ..slots }));
            takers.push(taker);
            usual = usual.or(Some(estimate));
        }
        Some(Forecast { slots, estimate: usual?, takers })
    }

    /// The selected jobs that are ready or stuck in a site's queue, grouped by requirements. The group that runs
    /// last comes first.
    fn waiting_groups(&self, selection: &Selection, now: Now) -> Vec<(&QueueKey, Ranks)> {
        let (owner, selected) =
            (self.table.owner(*selection.ranks.start()).map(Into::into), run(selection.ranks.clone()));
        let mut groups = self.takers.stuck(self.table, now);
        groups.values_mut().for_each(|ranks| *ranks &= &selected);
        for (queue, ranks) in owner.iter().flat_map(|owner| self.table.ready.queues_of(Some(owner))) {
            *groups.entry(queue).or_default() |= &selected & ranks;
        }
        let mut groups: Vec<_> =
            groups.into_iter().filter(|(queue, ranks)| !queue.spare && !ranks.is_empty()).collect();
        groups.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.max()));
        groups
    }

    /// Picks the few waiting groups that get a plan. Groups that fit no taker must not crowd out the others.
    pub(super) fn groups_to_plan(&self, selection: &Selection, now: Now) -> Vec<(&QueueKey, Ranks)> {
        let mut groups = self.waiting_groups(selection, now);
        if groups.len() > GROUPS {
            let step = self.takers.iter().len().div_ceil(TAKERS).max(1);
            let sample: Vec<_> =
                self.takers.each_site().take(TAKERS).chain(self.takers.iter().step_by(step)).collect();
            groups.sort_by_cached_key(|(queue, _)| {
                !sample.iter().any(|taker| taker.fits(&queue.owner, &queue.needs, now))
            });
            groups.truncate(GROUPS);
        }
        groups
    }

    /// A forecast that uses only the takers that the batch's plan allows.
    fn planned_forecast(&self, queue: &QueueKey, ranks: &Ranks, now: Now) -> Option<Forecast<'_>> {
        let batch = self.table.find_batch(ranks.min()?)?;
        self.forecast(
            (queue, ranks),
            |taker, estimate| estimate.filter(|_| self.is_planned(taker, batch, &queue.needs, now)),
            now,
        )
    }

    pub(super) fn expected_start(&self, queue: &QueueKey, ranks: &Ranks, now: Now) -> Option<f64> {
        let forecast = self.planned_forecast(queue, ranks, now)?;
        Capacity(&forecast.slots).start(self.load_before(&forecast, queue, (ranks.min()?, 0.0), now))
    }

    /// When the last of the selected attempts under way is expected to end, and the spread of that.
    pub(super) fn last_end(&self, selection: &Selection, now: Now) -> Option<(f64, Estimate)> {
        let held = self.takers.iter().flat_map(|taker| {
            let (first, last) = selection.ranks.clone().into_inner();
            let tokens = Token { rank: first, secret: 0 }..=Token { rank: last.max(first), secret: u64::MAX };
            taker.held.range(tokens).map(move |(token, held)| (taker, *token, held.limit))
        });
        let ends = held.take(16 * TAKERS).filter_map(|(taker, token, limit)| {
            self.time_left(taker, token, Self::estimate, now).zip(self.estimate(taker, token.rank, limit))
        });
        ends.max_by(|a, b| a.0.total_cmp(&b.0))
    }

    /// The seconds until the selected jobs are expected to be DONE, and the standard deviation of that.
    pub fn expected_finish(&self, selection: &Selection, now: Now) -> Option<(f64, f64)> {
        let count = |set: &Ranks| set.range_cardinality(selection.ranks.clone());
        if self.table.last_unfinished(selection).is_none()
            || selection.is_open
            || count(&self.table.sets.held)
                + count(&self.table.sets.blocked)
                + count(&self.table.sets.awaiting_inputs)
                + count(&self.table.sets.awaiting_lookup)
                > 0
        {
            return None;
        }
        let running = (count(self.table.sets.with(Status::Submitted)) > 0)
            .then(|| self.last_end(selection, now))
            .flatten();
        let mut finish = running.map(|(end, estimate)| (end, estimate.spread));
        for (queue, ranks) in self.waiting_groups(selection, now).into_iter().take(GROUPS) {
            let forecast = self.planned_forecast(queue, &ranks, now)?;
            let (capacity, load) =
                (Capacity(&forecast.slots), self.load_through(&forecast, (queue, &ranks), now));
            let most = self.table.batches.get(&selection.batch)?.header.rare.max_running;
            let limits = queue.needs.named.iter().filter_map(|(name, amount)| {
                self.table.space_limits.most(name)?.thousandths().checked_div(amount.thousandths())
            });
            let most = limits.chain(most).min().map(|most| most.max(1));
            let in_turns =
                most.map_or(0.0, |most| ranks.len().div_ceil(most) as f64 * forecast.estimate.mean);
            let longest = forecast
                .takers
                .first()
                .zip(ranks.min())
                .and_then(|(taker, first)| self.longest_estimate(taker, first, queue.needs.time));
            let longest = longest
                .filter(|longest| longest.mean > forecast.estimate.mean)
                .map_or(0.0, |longest| longest.mean);
            let seconds = capacity.finish(load)?.max(in_turns).max(longest);
            if finish.is_none_or(|(other, _)| other < seconds) {
                finish = Some((seconds, forecast.estimate.spread_of(seconds, load, capacity.count())));
            }
        }
        finish
    }
}
