//! Plans the batches that have a deadline or a budget. Other batches are not affected.

use super::forecast::Forecast;
use super::plan::{Plan, PlanTarget};
use super::quotes::{Terms, quotes};
use super::{GoalState, Scheduler};
use crate::estimates::{Basis, Estimate};
use crate::store::{Now, Tx};
use crate::table::{Batch, QueueKey, Target};
use crate::takers::Taker;
use crate::tuples::Ranks;
use space_model::units;
use space_model::units::format_amount;
use space_model::units::format_duration;
use space_model::wire::Quote;
use std::time::Duration;

/// The share of the time from a batch's creation to its deadline that a plan keeps in reserve.
const RESERVE: f64 = 0.05;

/// A plan is renewed after a hundredth of the time left, within these bounds. With very many plans the period is longer.
const PERIODS: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(1));

const FOR_EACH_PLAN: Duration = Duration::from_millis(10);

/// The alternatives to a goal cost far more than a plan, so they are renewed less often.
const REQUOTING: Duration = Duration::from_secs(30);

impl Target {
    pub fn out_of_reach(&self, plans: &[(Plan, Basis)], spent: f64, now: Now) -> Option<String> {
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

impl Scheduler<'_> {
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
        let unspent = target.budget.map_or(f64::INFINITY, |budget| budget - batch.header.rare.cost).max(0.0);
        let first = ranks.min()?;
        let is_affordable =
            |taker: &Taker| self.most_cost(taker, first, &queue.needs).is_none_or(|cost| cost <= unspent);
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
            money_left: self.money_left(batch).unwrap_or(f64::INFINITY),
            reserve: RESERVE * span + if estimate.basis == Basis::Overall { longest } else { 0.0 },
            probability: target.probability(),
        };
        Some((Plan::new(&aim, &mut slots)?, estimate.basis))
    }

    /// The ways to run the jobs that wait. None while some wait for others, whose time would be left out.
    fn alternatives(&self, batch: &Batch, target: &Target, tx: &Tx<'_>) -> Option<Vec<Quote>> {
        let (now, mut stages) = (tx.now, Vec::new());
        let age = now.wall.duration_since(batch.header.created).as_secs_f64().max(0.0);
        for (queue, ranks) in self.groups_to_plan(&batch.whole(), now) {
            let first =
                ranks.min().filter(|_| self.table.sets.blocked.range_cardinality(batch.ranks()) == 0)?;
            let own =
                (queue, batch.runtime_stats(first), self.table.describe(tx, first, None).ok()?.spec.recovery);
            let ahead = |forecast: &Forecast<'_>| {
                self.load_through(forecast, (queue, &ranks), now) - ranks.len() as f64
            };
            stages.push(self.stage(
                own,
                (ranks.len() as f64, age),
                stages.is_empty().then_some(ahead),
                now,
            )?);
        }
        let terms =
            Terms { target, spent: batch.header.rare.cost, max_running: batch.header.rare.max_running };
        Some(quotes(&stages, &terms, now).into_iter().filter(|quote| !quote.shortfalls.is_empty()).collect())
    }

    /// Plans a batch anew. None if it is gone, has finished, or has no goal.
    pub fn plan(&self, id: u64, tx: &Tx<'_>) -> Option<GoalState> {
        let now = tx.now;
        let batch = self.table.batches.get(&id).filter(|batch| batch.unfinished > 0)?;
        let target = batch.header.rare.target.as_deref()?;
        let selection = batch.whole();
        let runs = || self.table.live_in(batch).flat_map(|(_, live)| &live.runs);
        let longest = runs().filter(|run| run.started).map(|run| run.elapsed(now)).fold(0.0, f64::max);
        let (earlier, mut max_tariff) = (self.plans.by_batch.get(&batch.id), Vec::new());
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
        let out_of_reach = target.out_of_reach(&plans, batch.header.rare.cost, now);
        let recent = earlier
            .and_then(|earlier| earlier.alternatives.clone())
            .filter(|(time, goal, _)| goal == target && now.monotonic < *time + REQUOTING);
        let alternatives = out_of_reach.as_ref().map(|_| {
            recent.unwrap_or_else(|| {
                (now.monotonic, target.clone(), self.alternatives(batch, target, tx).unwrap_or_default())
            })
        });
        Some(GoalState {
            alternatives,
            due: now.monotonic + period.max(FOR_EACH_PLAN.saturating_mul(self.plans.due.len() as u32)),
            max_tariff: earlier
                .filter(|_| max_tariff.is_empty())
                .map_or(max_tariff, |earlier| earlier.max_tariff.clone()),
            headroom: headroom.or(earlier.map(|earlier| earlier.headroom)).unwrap_or(1.0),
            overrun: runs().map(|run| run.overrun(now)).sum(),
            out_of_reach,
        })
    }
}
