//! Applies a batch's deadline and budget to its jobs: where they may run, what is set aside for them, and their retries.

use super::forecast::SHORTEST;
use super::protection::{Aim, JobModel, risk_for_each};
use super::{GoalState, Scheduler};
use crate::error::Result;
use crate::estimates::Basis;
use crate::store::Now;
use crate::table::{Batch, Booking, Charge, QueueKey, RuntimeStats};
use crate::takers::Taker;
use crate::tuples::{Holder, Rank};
use space_model::spec::{Amount, Amounts, JobSpec, Needs, Offer};
use space_model::units;
use space_model::units::format_amount;

/// The seconds first charged for an attempt of unknown length. Without this, one user would get all of an idle taker.
const UNKNOWN: f64 = 60.0;

/// The seconds that saving a checkpoint is taken to cost, until that is measured.
const UNKNOWN_SAVE: f64 = 1.0;

const MOST_CORES: u64 = 1 << 30;

impl Charge {
    pub fn for_plain_take(spec: &JobSpec) -> Self {
        let (cores, named) = (
            spec.requires.cpus.unwrap_or(Amount::ONE).min(Amount::whole(MOST_CORES)),
            &spec.requires.resources,
        );
        let booking = (!cores.is_whole() || !named.is_empty())
            .then(|| Box::new(Booking { cores, weight: cores, named: named.clone(), ..Booking::default() }));
        Self { more_cores: cores.rounded_up().max(1) - 1, booking, expected: UNKNOWN, ..Self::default() }
    }
}

/// The price of a core-hour of such a job, with all else that it books.
pub(super) fn price_per_core(offer: &Offer, needs: &Needs) -> f64 {
    if offer.prices.is_empty() {
        return offer.price;
    }
    needs.hourly_price(offer)
        / (needs.charged(offer).cores.max(1) as f64 / 1000.0 * needs.nodes(offer) as f64)
}

/// Why a batch's goal keeps a job from a taker.
pub enum GoalObstacle {
    Dear,
    /// The cost of a job is unknown, so one job runs first with the whole budget set aside for it.
    Trial,
    /// The budget is too low. Holds what the job may cost, if that is known, and what is left.
    Budget(Option<f64>, f64),
}

impl std::fmt::Display for GoalObstacle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Dear => f.write_str("cheaper sites are to run them"),
            Self::Trial => {
                f.write_str("with a budget and no --time, one job runs first to show what they cost")
            }
            Self::Budget(None, _) => f.write_str("nothing is left of their budget; `space goal` raises it"),
            Self::Budget(Some(cost), left) => write!(
                f,
                "a job may cost {} there, and {} is left of their budget; `space goal` raises it",
                format_amount(cost),
                format_amount(left.max(0.0))
            ),
        }
    }
}

impl Scheduler<'_> {
    /// The budget that is neither spent nor set aside.
    pub(super) fn money_left(&self, batch: &Batch) -> Option<f64> {
        let overrun = self.plans.by_batch.get(&batch.id).map_or(0.0, |plan| plan.overrun);
        Some(
            batch.header.rare.target.as_ref()?.budget?
                - batch.header.rare.cost
                - batch.details.pledged as f64 / 1e6
                - overrun,
        )
    }

    /// A taker's price for a unit of work, adjusted for its speed and its failed attempts.
    pub(super) fn tariff(&self, taker: &Taker, owner: &str, needs: &Needs, now: Now) -> f64 {
        let Some(offer) = taker.offer.as_ref().filter(|offer| price_per_core(offer, needs) > 0.0) else {
            return 0.0;
        };
        // A pilot is rated with its site's processor, so that a plan that asked for the pilot also allows it.
        let head = self.takers.with_site(taker.holder).map(|(_, head)| head);
        // The rate is capped, because a higher one is more likely the fault of the jobs.
        let failure_rate = self.accounting.usage_table().failure_rate(owner, taker.site(), now.wall).min(0.5);
        price_per_core(offer, needs)
            / self.accounting.estimates().speed(&head.unwrap_or(taker).processor)
            / (1.0 - failure_rate)
    }

    pub(super) fn is_planned(&self, taker: &Taker, batch: &Batch, needs: &Needs, now: Now) -> bool {
        let Some(GoalState { max_tariff, .. }) = self.plans.by_batch.get(&batch.id) else { return true };
        let own = max_tariff.iter().find(|(planned, _)| **planned == *needs).map(|(_, tariff)| *tariff);
        let lowest = || max_tariff.iter().map(|(_, tariff)| *tariff).reduce(f64::min);
        self.tariff(taker, &batch.header.owner, needs, now) <= own.or_else(lowest).unwrap_or(0.0)
    }

    /// The most that a job may cost on a taker, judged by its time limit or else by its batch's run times.
    pub(super) fn most_cost(&self, taker: &Taker, rank: Rank, needs: &Needs) -> Option<f64> {
        let learned = || {
            Some(self.estimate(taker, rank, None).filter(|estimate| estimate.basis == Basis::Batch)?.upper())
        };
        needs
            .time
            .map(|limit| limit.as_secs_f64())
            .or_else(learned)
            .map(|seconds| seconds * taker.rate(needs))
    }

    /// How much of the budget to set aside if a job starts on a taker, or why the goal forbids that.
    pub(super) fn check_goal(
        &self,
        taker: &Taker,
        batch: &Batch,
        rank: Rank,
        needs: &Needs,
        now: Now,
    ) -> Result<f64, GoalObstacle> {
        if batch.header.rare.target.is_none() {
            return Ok(0.0);
        }
        // A replica may exceed the plan's tariff: it needs a second taker, and the first may be the only cheap one.
        let is_replica =
            || self.table.live.get(&rank).is_some_and(|live| !live.runs.is_empty() && live.copies > 0);
        if !self.is_planned(taker, batch, needs, now) && !is_replica() {
            return Err(GoalObstacle::Dear);
        }
        let Some(left) = self.money_left(batch).filter(|_| taker.rate(needs) > 0.0) else { return Ok(0.0) };
        match self.most_cost(taker, rank, needs) {
            Some(cost) if cost <= left && left > 0.0 => Ok(cost),
            None if batch.details.pledged > 0 => Err(GoalObstacle::Trial),
            None if left > 0.0 => Ok(left),
            cost => Err(GoalObstacle::Budget(cost, left)),
        }
    }

    pub(super) fn job_model(
        &self,
        (owner, site): (&str, &str),
        stats: &RuntimeStats,
        has_checkpoints: bool,
        seconds: f64,
        now: Now,
    ) -> JobModel {
        let risk = self.accounting.usage_table().risk(owner, site, seconds, now.wall);
        let save = has_checkpoints.then(|| stats.save_times.mean().unwrap_or(UNKNOWN_SAVE));
        JobModel { seconds, risk, restart: risk.silent * self.takers.terms().lease.as_secs_f64(), save }
    }

    /// Gives a job the retries, replicas and checkpoints that its deadline needs at a site, unless it states its own.
    pub fn add_redundancy(
        &self,
        spec: &mut JobSpec,
        rank: Rank,
        (site, holder): (&str, Option<Holder>),
        now: Now,
    ) {
        let Some(batch) = self
            .table
            .find_batch(rank)
            .filter(|batch| batch.deadline().is_some() && !spec.recovery.at_most_once)
        else {
            return;
        };
        let (Some(target), Some(goal_state)) =
            (&batch.header.rare.target, self.plans.by_batch.get(&batch.id))
        else {
            return;
        };
        let taker = holder.and_then(|holder| self.takers.get(holder));
        let estimate = taker
            .and_then(|taker| self.estimate(taker, rank, spec.requires.time_seconds.map(units::seconds)));
        // Of a job of unknown length, nobody can say that retries would come too late.
        let (seconds, seconds_left) = match estimate.filter(|estimate| estimate.basis < Basis::Overall) {
            Some(estimate) => (estimate.mean.max(SHORTEST), target.seconds_left(now) - 2.0 * estimate.spread),
            None => (UNKNOWN, f64::INFINITY),
        };
        let own = &mut spec.recovery;
        let model = self.job_model(
            (&batch.header.owner, site),
            batch.runtime_stats(rank),
            !own.checkpoint.is_empty(),
            seconds,
            now,
        );
        let room = goal_state.headroom.min(self.takers.iter().len() as f64);
        let aim =
            Aim::new(own, risk_for_each(batch.count() as f64, target.probability()), seconds_left, room);
        let chosen = model.protect(&aim).within(own);
        own.retries = own.retries.or((chosen.retries > 0).then_some(chosen.retries));
        own.lost_retries = own
            .lost_retries
            .or((chosen.lost_retries > crate::attempts::LOST_RETRIES).then_some(chosen.lost_retries));
        own.replicas = own.replicas.or((chosen.replicas > 1).then_some(chosen.replicas));
        own.checkpoint_seconds = chosen.interval.or(own.checkpoint_seconds);
    }

    fn booking(&self, offer: &Offer, (needs, claim): (&Needs, &Amounts), rank: Rank) -> Option<Box<Booking>> {
        let memory_limit = self.learned_memory(offer, needs, rank).map(|(_, limit)| limit);
        let charged =
            if offer.queue.is_some() { self.sized(offer, needs, rank).charged(offer) } else { claim.clone() };
        if charged == Amounts::new(1000, 0, 0) && needs.named.is_empty() && !needs.is_parallel() {
            return None;
        }
        let on_all_nodes = |cores: Amount| cores.times(needs.nodes(offer)).min(Amount::whole(MOST_CORES));
        let cores = Amount::from_thousandths(charged.cores);
        let weight =
            Amount::from(charged.dominant_share(&offer.capacity()) * offer.resources.cpus as f64).max(cores);
        Some(Box::new(Booking {
            cores: on_all_nodes(cores),
            weight: on_all_nodes(weight),
            memory: charged.memory,
            memory_limit,
            gpus: claim.gpus().map(|(card, _)| card).collect(),
            named: needs.named.clone(),
            is_comparable: !needs.exclusive && !needs.is_parallel(),
        }))
    }

    pub fn new_charge(
        &self,
        taker: &Taker,
        (queue, claim): (&QueueKey, &Amounts),
        rank: Rank,
        now: Now,
    ) -> Option<Charge> {
        let (offer, batch, needs) = (taker.offer.as_ref()?, self.table.find_batch(rank)?, &queue.needs);
        Some(Charge {
            booking: self.booking(offer, (needs, claim), rank),
            more_cores: needs.cores(offer).clamp(1, MOST_CORES) - 1,
            rate: taker.rate(&self.sized(offer, needs, rank)),
            pledge: self.check_goal(taker, batch, rank, needs, now).unwrap_or(0.0),
            site: offer
                .site
                .as_deref()
                .map(|site| site[..site.floor_char_boundary(space_model::limits::NAME_BYTES)].into()),
            expected: self.estimate(taker, rank, needs.time).map_or(UNKNOWN, |estimate| estimate.mean),
            is_queued: taker.has_queue(),
            ..Charge::default()
        })
    }
}
