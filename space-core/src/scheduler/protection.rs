//! Predicts how long a job takes when its attempts can fail, and chooses its retries, replicas and checkpoints.
//!
//! Checkpoints divide a job into segments, each of which is repeated until it gets through. So the number of failures has a
//! negative binomial distribution, and each failure loses a part of one segment. Replicas count as independent.

use crate::accounting::Risk;
use space_model::limits;

/// The most retries that a plan allows, which bounds the cost of a job that always fails.
pub const RETRIES: u32 = 5;
/// The most interruptions that it allows for.
const INTERRUPTIONS: u32 = 500;
/// The usual time between checkpoints, and the shortest that is chosen.
const USUAL_INTERVAL: f64 = 600.0;
const LEAST_INTERVAL: f64 = 1.0;
/// Further replicas are not worth their cost if they save less than this share of the time.
const NEGLIGIBLE: f64 = 0.03;

/// A job on one kind of taker.
#[derive(Debug, Clone, Copy, Default)]
pub struct JobModel {
    pub seconds: f64,
    pub risk: Risk,
    /// The time from an interruption until the next attempt starts.
    pub restart: f64,
    /// The time to save or restore a checkpoint. None if the job has no checkpoint files.
    pub save: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Protection {
    pub retries: u32,
    pub lost_retries: u32,
    pub replicas: u32,
    /// The time between checkpoints. None if it has none.
    pub interval: Option<f64>,
}

/// What a job's protection has to achieve, and what its owner has fixed.
#[derive(Clone, Copy)]
pub struct Aim {
    /// The probability with which this one job may miss the deadline.
    pub risk: f64,
    pub seconds_left: f64,
    /// How many attempts at each job there is room for.
    pub room: f64,
    pub replicas: Option<u32>,
    pub interval: Option<f64>,
}

/// The probability that each of so many jobs may fail, if all are to succeed with this one.
pub fn risk_for_each(jobs: f64, probability: f64) -> f64 {
    -(probability.ln() / jobs.max(1.0)).exp_m1()
}

/// The distribution of the time that a job takes on one slot.
pub struct Course {
    pub segments: f64,
    /// The length of a segment, and the probability that it fails.
    pub seconds: f64,
    pub failure: f64,
    /// The mean time that a failure loses.
    loss: f64,
}

impl Course {
    /// The probabilities of no failure, of one, and so on.
    fn failures(&self) -> impl Iterator<Item = f64> {
        (0..=INTERRUPTIONS).scan(self.segments * (-self.failure).ln_1p(), |log, count| {
            let chance = log.exp();
            *log += (self.failure * (self.segments + f64::from(count)) / f64::from(count + 1)).ln();
            Some(chance)
        })
    }

    pub fn chance_of_more_failures(&self, than: u32) -> f64 {
        (1.0 - self.failures().take(than as usize + 1).sum::<f64>()).max(0.0)
    }

    pub fn mean(&self) -> f64 {
        self.segments * (self.seconds + self.loss * self.failure / (1.0 - self.failure))
    }

    pub fn variance(&self) -> f64 {
        self.segments * self.failure * (self.loss / (1.0 - self.failure)).powi(2)
    }

    /// The probability that it takes longer than this.
    fn misses(&self, seconds: f64) -> f64 {
        let (slack, mut left, mut misses) = (seconds - self.segments * self.seconds, 1.0, 0.0);
        for (count, chance) in (0u32..).map(f64::from).zip(self.failures()).take_while(|_| slack >= 0.0) {
            // The logistic curve stands in for the normal distribution of the sum of the losses.
            let spread = (count / 12.0).sqrt() * self.seconds;
            misses += if count > 0.0 {
                chance / (1.0 + (1.702 * (slack - count * self.loss) / spread).exp())
            } else {
                0.0
            };
            left -= chance;
            if left < 1e-12 {
                break;
            }
        }
        misses + left.max(0.0)
    }

    /// The mean time until the first of this many replicas has ended.
    pub fn mean_of_first(&self, replicas: u32) -> f64 {
        const STEPS: u32 = 24;
        let (least, mean) = (self.segments * self.seconds, self.mean());
        if replicas == 1 {
            return mean;
        }
        let step = (mean - least + 2.0 * self.variance().sqrt()) / f64::from(STEPS);
        let beyond =
            (0..STEPS).map(|at| self.misses(least + (f64::from(at) + 0.5) * step).powi(replicas as i32));
        (least + step * beyond.sum::<f64>()).min(mean)
    }
}

impl JobModel {
    pub fn course(&self, interval: Option<f64>) -> Course {
        let segments = interval.map_or(1.0, |interval| (self.seconds / interval).ceil().max(1.0));
        let save = self.save.filter(|_| segments > 1.0).unwrap_or(0.0);
        let seconds = (self.seconds + save * (segments - 1.0)) / segments;
        let exposure = self.risk.per_second * seconds;
        let (cut, own) = (-(-exposure).exp_m1(), 1.0 - (1.0 - self.risk.per_attempt).powf(1.0 / segments));
        let failure = (cut + own - cut * own).min(0.99);
        let until_cut =
            seconds * if exposure > 1e-6 { 1.0 / exposure - 1.0 / exposure.exp_m1() } else { 0.5 };
        let share = if failure > 0.0 { (cut / failure).min(1.0) } else { 0.0 };
        Course {
            segments,
            seconds,
            failure,
            loss: share * (until_cut + self.restart) + (1.0 - share) * seconds + save,
        }
    }

    /// Young's interval, if that is any better than the usual one or than none.
    pub fn best_interval(&self) -> Option<f64> {
        let young = (2.0 * self.save? / self.risk.per_second).sqrt().max(LEAST_INTERVAL);
        let others = [young, USUAL_INTERVAL.max(2.0 * self.seconds)]
            .into_iter()
            .filter(|_| self.risk.per_second > 0.0);
        let mean = |interval| self.course(Some(interval)).mean();
        Some(
            others.fold(
                USUAL_INTERVAL,
                |best, other| if mean(other) < 0.99 * mean(best) { other } else { best },
            ),
        )
    }

    /// The cheapest protection that meets the aim, or else the one that comes nearest. Retries cost only when they are needed,
    /// and checkpoints pay for themselves, so replicas are the last resort.
    pub fn protect(&self, aim: &Aim) -> Protection {
        let interval = aim.interval.filter(|_| self.save.is_some()).or_else(|| self.best_interval());
        let (course, whole) = (self.course(interval), self.course(None));
        let most = aim.room.clamp(1.0, limits::REPLICAS.into()) as u32;
        let misses = course.misses(aim.seconds_left);
        let replicas = aim.replicas.unwrap_or_else(|| {
            (1..=most).find(|replicas| misses.powi(*replicas as i32) <= aim.risk).unwrap_or_else(|| {
                let (soonest, surest) = (course.mean_of_first(most), misses.powi(most as i32));
                let is_near = |replicas: &u32| {
                    misses.powi(*replicas as i32) <= surest + 0.01
                        && course.mean_of_first(*replicas) <= soonest * (1.0 + NEGLIGIBLE)
                };
                (1..most).find(is_near).unwrap_or(most)
            })
        });
        // Running out of retries must add little to the risk of being late.
        let enough = |course: &Course, most| {
            (0..most).find(|count| course.chance_of_more_failures(*count) <= aim.risk / 10.0).unwrap_or(most)
        };
        Protection {
            retries: enough(&whole, RETRIES),
            lost_retries: enough(&course, INTERRUPTIONS),
            replicas,
            interval,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn protect(risk: Risk, save: Option<f64>, seconds_left: f64, room: f64) -> Protection {
        let aim = Aim { risk: risk_for_each(10.0, 0.9), seconds_left, room, replicas: None, interval: None };
        JobModel { seconds: 100.0, risk, restart: 0.0, save }.protect(&aim)
    }

    #[test]
    fn replicas_are_for_when_retries_would_come_too_late() {
        let cover = |per_attempt, seconds_left, room| {
            let protection = protect(Risk { per_attempt, ..Risk::default() }, None, seconds_left, room);
            (protection.retries, protection.replicas)
        };
        assert_eq!(cover(0.0, 100.0, 9.0), (0, 1));
        // Each of ten jobs may fail 1.05% of the time, and 0.2³ is 0.8%.
        assert_eq!(cover(0.2, 900.0, 9.0), (4, 1));
        assert_eq!(cover(0.2, 110.0, 9.0), (4, 3));
        assert_eq!(cover(0.2, 110.0, 2.5), (4, 2));
    }

    #[test]
    fn checkpoints_come_more_often_the_more_often_attempts_are_interrupted() {
        let interval =
            |per_second| protect(Risk { per_second, ..Risk::default() }, Some(0.5), 1e6, 1.0).interval;
        assert_eq!([0.0, 1e-6, 0.01, 0.04].map(interval), [600.0, 600.0, 10.0, 5.0].map(Some));
    }
}
