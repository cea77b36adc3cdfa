//! Samples how a group of jobs could go on some slots, with their run times and failures drawn at random.

use super::capacity::{Capacity, Slots};
use super::protection::{JobModel, Protection};
use crate::estimates::Estimate;
use fastrand::Rng;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Beyond this many slots, one stands for several.
const SLOTS: usize = 512;
/// Only the last jobs are followed one by one: two for each slot, and at least this many.
const FOLLOWED: f64 = 100.0;

/// Slots that are alike, and become free at the same time.
#[derive(Clone)]
pub struct Lane {
    pub count: u64,
    pub start: f64,
    pub model: JobModel,
    /// The price of a second.
    pub rate: f64,
    pub tariff: f64,
    pub site: String,
    pub taker: crate::tuples::Holder,
}

struct Slot {
    lane: Lane,
    /// The jobs that it does before the last ones, and the mean and variance of the time for one.
    earlier: f64,
    mean: f64,
    variance: f64,
}

pub struct Sampler {
    slots: Vec<Slot>,
    last_jobs: u64,
    /// How many real slots each one stands for.
    scale: f64,
    estimate: Estimate,
    pub protection: Protection,
    /// The probability that no job runs out of retries.
    pub success: f64,
}

fn normal(random: &mut Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}

/// A log-normal factor with the mean 1 and this standard deviation.
fn factor(random: &mut Rng, spread: f64) -> f64 {
    let variance = spread.powi(2).ln_1p();
    (variance.sqrt() * normal(random) - variance / 2.0).exp()
}

impl Sampler {
    /// None without a slot. Replicas take their slots together.
    pub fn new(
        lanes: &[Lane],
        jobs: f64,
        estimate: Estimate,
        protection: Protection,
        most_running: u64,
    ) -> Option<Self> {
        let all = lanes.iter().map(|lane| lane.count).fold(0, u64::saturating_add).min(most_running);
        let used = (all / u64::from(protection.replicas)).max(all.min(1)).min(jobs.ceil() as u64);
        let scale = used.div_ceil(SLOTS as u64).max(1);
        let mut lanes = lanes.to_vec();
        lanes.sort_by(|a, b| (a.start + a.model.seconds).total_cmp(&(b.start + b.model.seconds)));
        let (mut slots, mut skipped) = (Vec::new(), 0);
        for lane in lanes {
            let (course, step) =
                (lane.model.course(protection.interval), scale * u64::from(protection.replicas));
            let (mean, variance) = (course.mean_of_first(protection.replicas), course.variance());
            let variance = variance / f64::from(protection.replicas) + estimate.spread.powi(2);
            let own = lane.count.saturating_sub(skipped).div_ceil(step);
            skipped = (skipped + own.saturating_mul(step)).saturating_sub(lane.count);
            let room = used.div_ceil(scale) - slots.len() as u64;
            slots.extend((0..own.min(room)).map(|_| Slot {
                lane: lane.clone(),
                earlier: 0.0,
                mean,
                variance,
            }));
        }
        let own_jobs = (jobs / scale as f64).ceil();
        let even = |slot: &Slot| Slots {
            count: 1.0,
            start: slot.lane.start,
            seconds: slot.mean,
            cost: 0.0,
            tariff: 0.0,
            failure_rate: 0.0,
        };
        let early = own_jobs - FOLLOWED.max(2.0 * slots.len() as f64);
        if early > 0.0 {
            let time = Capacity(&slots.iter().map(even).collect::<Vec<_>>()).finish(early)?;
            slots.iter_mut().for_each(|slot| slot.earlier = even(slot).finished_by(time));
        }
        let last_jobs = (own_jobs - slots.iter().map(|slot| slot.earlier).sum::<f64>()).max(0.0) as u64;
        let exhausts = |slot: &Slot| {
            let model = slot.lane.model;
            let cut = JobModel { risk: crate::accounting::Risk { per_attempt: 0.0, ..model.risk }, ..model };
            model
                .risk
                .per_attempt
                .powf((f64::from(protection.retries) + 1.0) * f64::from(protection.replicas))
                + cut.course(protection.interval).chance_of_more_failures(protection.lost_retries)
        };
        let examined = slots.iter().step_by(slots.len().div_ceil(16).max(1));
        let exhausted = examined.clone().map(exhausts).sum::<f64>() / examined.len() as f64;
        let success = (1.0 - exhausted.min(1.0)).powf(jobs);
        (!slots.is_empty()).then_some(Self {
            slots,
            last_jobs,
            scale: scale as f64,
            estimate,
            protection,
            success,
        })
    }

    /// The time that one replica takes. Each failure adds to `work`.
    fn chain(&self, model: &JobModel, random: &mut Rng, work: &mut u64) -> f64 {
        let course = model.course(self.protection.interval);
        let (mut time, mut left, mut pause) = (0.0, course.segments, 1.0);
        for _ in 0..=self.protection.lost_retries.min(1000) + self.protection.retries.min(1000) {
            *work += 1;
            let lasts = -(1.0 - random.f64()).ln() / model.risk.per_second;
            if lasts < left * course.seconds {
                (time, left) = (time + lasts + model.restart, left - (lasts / course.seconds).floor());
            } else if random.f64() < model.risk.per_attempt {
                (time, left, pause) = (time + left * course.seconds + pause, 1.0, 2.0 * pause);
            } else {
                break;
            }
            time += model.save.filter(|_| left < course.segments).unwrap_or(0.0);
        }
        time + left * course.seconds
    }

    /// One way that it could go: when the last job ends, and what all cost.
    pub fn sample(&self, random: &mut Rng, work: &mut u64) -> (f64, f64) {
        let spread = self.estimate.spread / self.estimate.mean.max(f64::EPSILON);
        // What was learned may itself be wrong, and then it is so for all jobs.
        let bias = factor(random, spread / f64::from(self.estimate.runs.max(1)).sqrt());
        let danger = factor(random, 1.0 / (1.0 + self.slots[0].lane.model.risk.interruptions).sqrt());
        let (mut end, mut cost, mut free) = (0.0f64, 0.0, BinaryHeap::new());
        let mut spend = |slot: &Slot, start: f64, seconds: f64| {
            cost += seconds * slot.lane.rate * f64::from(self.protection.replicas) * self.scale;
            end = end.max(if seconds > 0.0 { start + seconds } else { 0.0 });
            // Times are not negative, so their bits sort as they do.
            (start + seconds).to_bits()
        };
        for (number, slot) in self.slots.iter().enumerate() {
            let seconds =
                slot.earlier * slot.mean * bias + (slot.earlier * slot.variance).sqrt() * normal(random);
            free.push(Reverse((spend(slot, slot.lane.start, seconds.max(0.0)), number)));
        }
        *work += self.slots.len() as u64;
        for _ in 0..self.last_jobs {
            let Some(Reverse((start, number))) = free.pop() else { break };
            let (slot, mut model) = (&self.slots[number], self.slots[number].lane.model);
            model.seconds *= bias * factor(random, spread);
            model.risk.per_second *= danger;
            let seconds = (0..self.protection.replicas)
                .map(|_| self.chain(&model, random, work))
                .fold(f64::MAX, f64::min);
            free.push(Reverse((spend(slot, f64::from_bits(start), seconds), number)));
        }
        (end, cost)
    }

    /// What the budget must hold for the jobs that run at once, beyond what they are expected to cost.
    pub fn reserve(&self, limit: Option<f64>) -> f64 {
        let beyond = |slot: &Slot| {
            limit.map_or(2.0 * self.estimate.spread, |limit| (limit - slot.mean).max(0.0)) * slot.lane.rate
        };
        self.slots.iter().map(beyond).sum::<f64>() * self.scale * f64::from(self.protection.replicas)
    }
}
