//! Plans the batches that have a deadline or a budget. Other batches are not affected.

use super::forecast::Forecast;
use crate::error::{Result, refuse};
use crate::jobs::batch::{Batch, RuntimeStats};
use crate::jobs::ready::QueueKey;
use crate::jobs::takers::Taker;
use crate::jobs::{Jobs, Selection};
use crate::schedule::{Basis, Estimate, Plan, PlanTarget, Redundancy};
use crate::space::{Holder, Rank, Ranks};
use crate::store::{Now, Tx};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use space_model::spec::{Goal, JobSpec, Needs};
use space_model::units::{self, format_amount, format_duration};
use std::sync::Arc;
use std::time::Duration;

const PROBABILITY: f64 = 0.9;
/// The share of the time from a batch's creation to its deadline that a plan keeps in reserve.
const RESERVE: f64 = 0.05;
/// A plan is renewed after a hundredth of the time left, within these bounds. With very many plans the period is longer.
const PERIODS: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(1));
const FOR_EACH_PLAN: Duration = Duration::from_millis(10);
const PLANS_PER_ROUND: usize = 8;

/// A goal as it is stored.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Target {
    pub deadline: Option<Timestamp>,
    pub probability: Option<f64>,
    pub budget: Option<f64>,
}

impl Target {
    /// Returns a copy in which the fields that a goal sets are replaced.
    pub fn amended(&self, goal: &Goal, now: Timestamp) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            deadline: goal.deadline_from(now)?.or(self.deadline),
            probability: goal.probability.or(self.probability),
            budget: goal.budget.or(self.budget),
        }))
    }

    pub fn probability(&self) -> f64 {
        self.probability.unwrap_or(PROBABILITY)
    }

    fn seconds_left(&self, now: Now) -> f64 {
        self.deadline.map_or(f64::INFINITY, |deadline| deadline.duration_since(now.wall).as_secs_f64())
    }

    fn out_of_reach(&self, plans: &[(Plan, Basis)], spent: f64, now: Now) -> Option<String> {
        let (left, seconds) =
            (self.seconds_left(now), plans.iter().map(|(plan, _)| plan.seconds).fold(0.0, f64::max));
        let cost = spent + plans.iter().map(|(plan, _)| plan.cost).sum::<f64>();
        let hint = if plans.iter().any(|(_, basis)| *basis == Basis::Limit) {
            "if each takes its time limit, "
        } else {
            ""
        };
        if left <= 0.0 {
            Some("the deadline has passed".into())
        } else if seconds > left {
            let [needed, left] = [seconds, left].map(|seconds| format_duration(units::seconds(seconds)));
            Some(format!(
                "{hint}the jobs need {needed} on the takers that there are, and the deadline is in {left}"
            ))
        } else if let Some(budget) = self.budget.filter(|budget| cost > *budget) {
            let (when, [cost, budget]) =
                (self.deadline.map_or("", |_| " by the deadline"), [cost, budget].map(format_amount));
            Some(format!("{hint}the jobs cost at least {cost}{when}, and the budget is {budget}"))
        } else {
            let is_unlikely = self.deadline.is_some() && plans.iter().any(|(plan, _)| plan.is_unlikely);
            is_unlikely.then(|| {
                format!("attempts fail too often for a probability of {} by the deadline", self.probability())
            })
        }
    }
}

/// The result of the latest planning of a batch.
#[derive(Default)]
pub struct GoalState {
    due: Duration,
    /// For each set of requirements in the plan, the highest tariff allowed. Other sets get the lowest of these tariffs.
    max_tariff: Vec<(Arc<Needs>, f64)>,
    headroom: f64,
    /// What its running attempts have cost beyond the amounts set aside for them.
    overrun: f64,
    pub out_of_reach: Option<String>,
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

impl Batch {
    pub fn deadline(&self) -> Option<Timestamp> {
        self.header.target.as_ref()?.deadline
    }

    /// The budget that is neither spent nor set aside.
    fn money_left(&self) -> Option<f64> {
        let overrun = self.goal_state.as_ref().map_or(0.0, |goal_state| goal_state.overrun);
        Some(self.header.target.as_ref()?.budget? - self.header.cost - self.pledged as f64 / 1e6 - overrun)
    }
}

impl Jobs {
    /// A taker's price for a unit of work, adjusted for its speed and its failed attempts.
    pub(super) fn tariff(&self, taker: &Taker, batch: &Batch, now: Now) -> f64 {
        let Some(offer) = taker.offer.as_ref().filter(|offer| offer.price > 0.0) else { return 0.0 };
        // A pilot is rated with its site's processor, so that a plan that asked for the pilot also allows it.
        let mut sites = self.takers.each_site();
        let head = offer
            .site
            .as_ref()
            .and_then(|name| sites.find(|site| site.name == *name && site.user == taker.user));
        // The rate is capped, because a higher one is more likely the fault of the jobs.
        let failure_rate =
            self.usage_table.failure_rate(&batch.header.owner, taker.site(), now.wall).min(0.5);
        offer.price / self.estimates.speed(&head.unwrap_or(taker).processor) / (1.0 - failure_rate)
    }

    pub(in crate::jobs) fn is_planned(&self, taker: &Taker, batch: &Batch, needs: &Needs, now: Now) -> bool {
        let Some(GoalState { max_tariff, .. }) = batch.goal_state.as_deref() else { return true };
        let own = max_tariff.iter().find(|(planned, _)| **planned == *needs).map(|(_, tariff)| *tariff);
        let lowest = || max_tariff.iter().map(|(_, tariff)| *tariff).reduce(f64::min);
        self.tariff(taker, batch, now) <= own.or_else(lowest).unwrap_or(0.0)
    }

    /// The most that a job may cost on a taker, judged by its time limit or else by its batch's run times.
    fn most_cost(&self, taker: &Taker, kind: &RuntimeStats, needs: &Needs) -> Option<f64> {
        let learned = || {
            Some(self.estimate(taker, kind, None).filter(|estimate| estimate.basis == Basis::Batch)?.upper())
        };
        needs
            .time
            .map(|limit| limit.as_secs_f64())
            .or_else(learned)
            .map(|seconds| seconds * taker.rate(needs))
    }

    /// How much of the budget to set aside if a job starts on a taker, or why the goal forbids that.
    pub(in crate::jobs) fn check_goal(
        &self,
        taker: &Taker,
        batch: &Batch,
        rank: Rank,
        needs: &Needs,
        now: Now,
    ) -> Result<f64, GoalObstacle> {
        if batch.header.target.is_none() {
            return Ok(0.0);
        }
        // A replica may exceed the plan's tariff: it needs a second taker, and the first may be the only cheap one.
        let is_replica = || self.live.get(&rank).is_some_and(|live| !live.runs.is_empty() && live.copies > 0);
        if !self.is_planned(taker, batch, needs, now) && !is_replica() {
            return Err(GoalObstacle::Dear);
        }
        let Some(left) = batch.money_left().filter(|_| taker.rate(needs) > 0.0) else { return Ok(0.0) };
        match self.most_cost(taker, batch.runtime_stats(rank), needs) {
            Some(cost) if cost <= left && left > 0.0 => Ok(cost),
            None if batch.pledged > 0 => Err(GoalObstacle::Trial),
            None if left > 0.0 => Ok(left),
            cost => Err(GoalObstacle::Budget(cost, left)),
        }
    }

    /// Gives a job the retries and replicas that its deadline needs at a site, unless it states its own.
    pub(in crate::jobs) fn add_redundancy(
        &self,
        spec: &mut JobSpec,
        rank: Rank,
        (site, holder): (&str, Option<Holder>),
        now: Now,
    ) {
        let Some(batch) =
            self.find_batch(rank).filter(|batch| batch.deadline().is_some() && !spec.at_most_once)
        else {
            return;
        };
        let (Some(target), Some(goal_state)) = (&batch.header.target, &batch.goal_state) else { return };
        let taker = holder.and_then(|holder| self.takers.all.get(&holder));
        let estimate = taker.and_then(|taker| {
            self.estimate(taker, batch.runtime_stats(rank), spec.time_seconds.map(units::seconds))
        });
        let tries_left = estimate
            .filter(|estimate| estimate.basis < Basis::Overall)
            .map_or(f64::INFINITY, |estimate| target.seconds_left(now) / estimate.upper());
        let failure_rate = self.usage_table.failure_rate(&batch.header.owner, site, now.wall);
        let Redundancy { retries, replicas } = Redundancy::new(
            batch.count() as f64,
            target.probability(),
            failure_rate,
            tries_left,
            goal_state.headroom,
        );
        if spec.retry_on.is_empty() && spec.rules.is_empty() {
            spec.retries = spec.retries.or(Some(retries).filter(|retries| *retries > 0));
        }
        spec.replicas = spec.replicas.or(Some(replicas).filter(|replicas| *replicas > 1));
    }

    /// Sets or clears a batch's goal. Returns the number of its unfinished jobs.
    pub fn set_goal(&mut self, tx: &mut Tx<'_>, selection: &Selection, goal: &Goal) -> Result<u64> {
        let batch = self.batch_mut(selection.batch)?;
        if selection.ranks != batch.ranks() {
            refuse!(Invalid, "a deadline or budget holds for a whole batch; name batch {}", batch.id);
        }
        let target =
            batch.header.target.as_deref().unwrap_or(&Target::default()).amended(goal, tx.now.wall)?;
        if target.probability.is_some() && target.deadline.is_none() {
            refuse!(Invalid, "a probability is that of meeting a deadline; give one too");
        }
        batch.header.target = (*goal != Goal::default()).then_some(target);
        tx.put(Batch::key(batch.id), &batch.header)?;
        let unfinished = batch.unfinished;
        self.plan(selection.batch, tx.now);
        self.ready.changed = true;
        Ok(unfinished)
    }

    pub(in crate::jobs) fn review_plans(&mut self, now: Now) {
        for _ in 0..PLANS_PER_ROUND {
            let Some(&(due, id)) = self.plans_due.first().filter(|(due, _)| *due <= now.monotonic) else {
                break;
            };
            self.plans_due.remove(&(due, id));
            self.plan(id, now);
        }
    }

    pub(in crate::jobs) fn plan(&mut self, id: u64, now: Now) {
        let Some(batch) = self.batches.get(&id) else { return };
        batch.goal_state.as_ref().map(|goal_state| self.plans_due.remove(&(goal_state.due, id)));
        let target = batch.header.target.as_ref().filter(|_| batch.unfinished > 0);
        let goal_state = target.map(|target| Box::new(self.compute_goal_state(batch, target, now)));
        let earlier = batch.goal_state.as_deref().map(|earlier| (&earlier.max_tariff, earlier.overrun));
        let has_changed = goal_state
            .as_ref()
            .is_some_and(|goal_state| earlier != Some((&goal_state.max_tariff, goal_state.overrun)));
        self.plans_due.extend(goal_state.as_ref().map(|goal_state| (goal_state.due, id)));
        if let Some(batch) = self.batches.get_mut(&id) {
            batch.goal_state = goal_state;
        }
        if has_changed {
            self.ready.changed = true;
            self.tell_slow_sites();
        }
    }

    /// Plans waiting jobs with the same requirements. `longest` is how long the oldest running attempt has run.
    fn plan_group(
        &self,
        (batch, target): (&Batch, &Target),
        (queue, ranks): (&QueueKey, &Ranks),
        longest: f64,
        now: Now,
    ) -> Option<(Plan, Basis)> {
        // Until one of the batch's jobs has ended, the running ones give a lower bound for the run time.
        let guess =
            |estimate: Option<Estimate>| match estimate.filter(|estimate| estimate.basis < Basis::Overall) {
                Some(estimate) if estimate.basis == Basis::Batch || estimate.mean >= longest => estimate,
                _ => Estimate { basis: Basis::Overall, ..Estimate::of_limit(longest) },
            };
        let unspent = target.budget.map_or(f64::INFINITY, |budget| budget - batch.header.cost).max(0.0);
        let first = ranks.min()?;
        let is_affordable = |taker: &Taker| {
            self.most_cost(taker, batch.runtime_stats(first), &queue.needs).is_none_or(|cost| cost <= unspent)
        };
        let affordable = self.forecast(
            (queue, ranks),
            |taker, estimate| is_affordable(taker).then(|| guess(estimate)),
            now,
        );
        let forecast =
            affordable.or_else(|| self.forecast((queue, ranks), |_, estimate| Some(guess(estimate)), now))?;
        let (jobs, load) = (ranks.len() as f64, self.load_through(&forecast, (queue, ranks), now));
        let Forecast { mut slots, estimate, .. } = forecast;
        let span = target
            .deadline
            .map_or(0.0, |deadline| deadline.duration_since(batch.header.created).as_secs_f64());
        let is_on_trial =
            target.budget.is_some() && queue.needs.time.is_none() && estimate.basis == Basis::Task;
        let trial = if is_on_trial && jobs > 1.0 && slots.iter().all(|slots| slots.cost > 0.0) {
            (estimate.mean - longest).max(0.0)
        } else {
            0.0
        };
        slots.iter_mut().for_each(|slots| slots.start = slots.start.max(trial));
        let aim = PlanTarget {
            load,
            jobs,
            estimate,
            seconds_left: target.seconds_left(now) - batch.seconds_after(first),
            money_left: batch.money_left().unwrap_or(f64::INFINITY),
            reserve: RESERVE * span + if estimate.basis == Basis::Overall { longest } else { 0.0 },
            probability: target.probability(),
        };
        Some((Plan::new(&aim, &mut slots)?, estimate.basis))
    }

    fn compute_goal_state(&self, batch: &Batch, target: &Target, now: Now) -> GoalState {
        let selection = Selection { batch: batch.id, ranks: batch.ranks() };
        let runs = || self.live.range(batch.ranks()).flat_map(|(_, live)| &live.runs);
        let longest = runs().filter(|run| run.started).map(|run| run.elapsed(now)).fold(0.0, f64::max);
        let (earlier, mut max_tariff) = (batch.goal_state.as_deref(), Vec::new());
        // Collect one plan for the running attempts and one for each group, and keep those based on more than a guess.
        let running = self.last_end(&selection, now);
        let mut plans =
            Vec::from_iter(running.map(|(seconds, estimate)| (Plan::taking(seconds), estimate.basis)));
        for (queue, ranks) in self.groups_to_plan(&selection, now) {
            let plan = self.plan_group((batch, target), (queue, &ranks), longest, now);
            max_tariff.extend(plan.map(|(plan, _)| (queue.needs.clone(), plan.max_tariff)));
            plans
                .extend(plan.or_else(|| Some((Plan::taking(queue.needs.time?.as_secs_f64()), Basis::Limit))));
        }
        plans.retain(|(_, basis)| *basis < Basis::Overall);
        let headroom =
            plans.iter().map(|(plan, _)| plan.headroom).filter(|headroom| *headroom > 0.0).reduce(f64::min);
        let period = units::seconds(target.seconds_left(now).abs() / 100.0).clamp(PERIODS.0, PERIODS.1);
        GoalState {
            due: now.monotonic + period.max(FOR_EACH_PLAN.saturating_mul(self.plans_due.len() as u32)),
            max_tariff: earlier
                .filter(|_| max_tariff.is_empty())
                .map_or(max_tariff, |earlier| earlier.max_tariff.clone()),
            headroom: headroom.or(earlier.map(|earlier| earlier.headroom)).unwrap_or(1.0),
            overrun: runs().map(|run| run.overrun(now)).sum(),
            out_of_reach: target.out_of_reach(&plans, batch.header.cost, now),
        }
    }
}
