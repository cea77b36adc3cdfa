//! Finds the cheapest sites that meet a deadline.

use super::capacity::{Capacity, Slots};
use super::protection::{RETRIES, risk_for_each};
use crate::estimates::Estimate;
use space_model::limits;

/// Sites whose tariffs are within this factor count as equally cheap, since learned speeds are noisy.
pub const TARIFF_TOLERANCE: f64 = 1.1;

/// The work, deadline and budget of a group of similar jobs.
pub struct PlanTarget {
    /// The number of jobs to run, including other work that is scheduled in between.
    pub load: f64,
    /// How many of those are the group's own, which its budget pays for.
    pub jobs: f64,
    pub estimate: Estimate,
    /// Each is infinite if there is no deadline, or no budget.
    pub seconds_left: f64,
    pub money_left: f64,
    /// A safety margin in seconds, for errors in the estimates.
    pub reserve: f64,
    pub probability: f64,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Plan {
    /// The highest tariff of a site that may start the jobs.
    pub max_tariff: f64,
    /// The likely duration on the cheapest sites that meet the deadline, or on all sites if none do.
    pub seconds: f64,
    pub cost: f64,
    /// The capacity of all sites until the deadline, divided by the load.
    pub headroom: f64,
    /// Even with all allowed retries and replicas, failures make success less likely than was asked for.
    pub is_unlikely: bool,
}

/// How many attempts each job needs so that all jobs succeed with this probability.
fn attempts(jobs: f64, probability: f64, failure_rate: f64) -> f64 {
    let allowed = risk_for_each(jobs, probability);
    if failure_rate <= allowed { 1.0 } else { (allowed.ln() / failure_rate.min(0.99).ln()).ceil() }
}

/// How many tries a job can have one after another, and how many attempts at once.
fn most_attempts(tries_left: f64, headroom: f64) -> (f64, f64) {
    (
        tries_left.floor().clamp(1.0, f64::from(RETRIES + 1)),
        headroom.floor().clamp(1.0, limits::REPLICAS.into()),
    )
}

/// The standard normal quantile of this probability, by Tukey's approximation, and at least zero.
fn normal_quantile(probability: f64) -> f64 {
    (4.91 * (probability.powf(0.14) - (1.0 - probability).powf(0.14))).max(0.0)
}

impl Estimate {
    /// The standard deviation of the time that this many jobs take on this many slots. It has two sources: run times vary, and
    /// their mean is estimated from few runs.
    pub fn spread_of(&self, seconds: f64, jobs: f64, slots: f64) -> f64 {
        let of_mean = seconds * self.spread / self.mean.max(f64::EPSILON) / f64::from(self.runs).sqrt();
        of_mean.hypot(self.spread * (1.0 + jobs / (slots * slots)).sqrt())
    }
}

impl Plan {
    /// A plan with only a duration.
    pub fn taking(seconds: f64) -> Self {
        Self { seconds, ..Self::default() }
    }

    /// None if no site could ever run the jobs.
    pub fn new(aim: &PlanTarget, slots: &mut [Slots]) -> Option<Self> {
        slots.sort_by(|a, b| a.tariff.total_cmp(&b.tariff));
        let (all, mut end, mut affordable) = (Capacity(slots), 0, None);
        loop {
            let max_tariff = slots.get(end)?.tariff * TARIFF_TOLERANCE;
            end = slots.partition_point(|slots| slots.tariff <= max_tariff);
            let some = Capacity(&slots[..end]);
            let seconds = some.finish(aim.load).unwrap_or(f64::MAX);
            let [cost, failure_rate] = [|slots: &Slots| slots.cost, |slots: &Slots| slots.failure_rate]
                .map(|of| some.mean_by(seconds, of));
            let cost = cost * aim.jobs;
            // Stay within the budget even if that misses the deadline: finishing all jobs late beats running
            // out of money halfway.
            if cost <= aim.money_left || affordable.is_none() {
                affordable = Some(max_tariff);
            }
            let (attempts, try_seconds) =
                (attempts(aim.jobs, aim.probability, failure_rate), aim.estimate.mean);
            let likely = seconds
                + normal_quantile(aim.probability) * aim.estimate.spread_of(seconds, aim.load, some.count());
            let retrying = (attempts - 1.0).min(RETRIES.into()) * try_seconds;
            if likely + retrying + aim.reserve <= aim.seconds_left || end == slots.len() {
                let headroom = all.finished_by(aim.seconds_left).max(all.count()) / aim.load;
                let (tries, at_once) = most_attempts(aim.seconds_left / try_seconds, headroom);
                return Some(Self {
                    max_tariff: affordable?,
                    seconds: likely,
                    cost,
                    headroom,
                    is_unlikely: attempts > tries * at_once,
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_normal_quantiles_are_close_enough() {
        for (probability, exact) in [(0.5, 0.0), (0.9, 1.2816), (0.99, 2.3263)] {
            assert!((normal_quantile(probability) - exact).abs() < 0.01);
        }
    }
}
