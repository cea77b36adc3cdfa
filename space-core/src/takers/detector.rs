//! The failure detector of Chen, Toueg and Aguilera, for one taker.
//!
//! The exchange serves as the heartbeat: the server holds a reply for one period, and the taker answers each reply
//! with its next report. That report is expected a mean delay after the reply, and the taker is suspected once a
//! safety margin has passed too. Only the variance V of the delays is used: by Cantelli's inequality, a delay
//! exceeds the margin α with a probability of at most V / (V + α²).

use crate::timeouts::Timeouts;
use std::time::Duration;

/// The weight of the latest delay in the moving mean and variance.
const WEIGHT: f64 = 1.0 / 32.0;

/// The periods that are tried, as shares of the detection time.
const PERIODS: [f64; 4] = [2.0 / 3.0, 1.0 / 2.0, 1.0 / 3.0, 1.0 / 6.0];

#[derive(Default)]
pub struct Detector {
    /// The mean delay in seconds.
    mean: f64,
    variance: f64,
    /// When the latest reply left, or will leave.
    replied: Option<Duration>,
    /// The paper's freshness point: the taker is suspected after this time.
    fresh_until: Duration,
}

impl Detector {
    /// Returns the longest period that meets both `detection` and `between_mistakes`, and the time allowed for a report after a
    /// reply. If no period meets both, detection takes longer, but at most three quarters of a lease.
    pub fn plan(&self, terms: &Timeouts) -> (f64, f64) {
        let (lease, between_mistakes) = (terms.lease.as_secs_f64(), terms.between_mistakes.as_secs_f64());
        let detection = terms.detection.as_secs_f64().min(lease / 2.0);
        let needed =
            |period: f64| self.mean + (self.variance * (between_mistakes / period - 1.0).max(0.0)).sqrt();
        let periods = PERIODS.map(|share| share * detection);
        match periods.into_iter().find(|period| period + needed(*period) <= detection) {
            Some(period) => (period, detection - period),
            None => (periods[2], needed(periods[2]).min(0.75 * lease - periods[2])),
        }
    }

    /// How long the server holds an exchange that has no news.
    pub fn period(&self, terms: &Timeouts) -> Duration {
        space_model::units::seconds(self.plan(terms).0)
    }

    pub fn note_reply(&mut self, leaves: Duration, terms: &Timeouts) {
        self.replied = Some(leaves);
        self.fresh_until = leaves + space_model::units::seconds(self.plan(terms).1);
    }

    pub fn note_report(&mut self, now: Duration, terms: &Timeouts) {
        if let Some(delay) = self.replied.and_then(|replied| now.checked_sub(replied)) {
            // An outage says little about the delays of a link that works.
            let deviation = delay.min(terms.detection).as_secs_f64() - self.mean;
            self.mean += WEIGHT * deviation;
            self.variance = (1.0 - WEIGHT) * (self.variance + WEIGHT * deviation * deviation);
        }
        self.note_reply(now, terms);
    }

    /// Postpones suspicion, because the server itself was unresponsive for this long.
    pub fn postpone(&mut self, by: Duration) {
        (self.replied, self.fresh_until) = (None, self.fresh_until + by);
    }

    pub(super) fn suspects(&self, now: Duration) -> bool {
        now > self.fresh_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs for a day with exponential delays. Returns the mistakes, the last period, and how long a death then goes unnoticed.
    fn day(mean_delay: f64) -> (usize, u64, u64) {
        let (terms, mut detector, mut random) =
            (Timeouts::default(), Detector::default(), fastrand::Rng::with_seed(1));
        let (mut now, mut mistakes) = (Duration::ZERO, 0);
        while now.as_secs() < 86_400 {
            now += detector.period(&terms);
            detector.note_reply(now, &terms);
            now += Duration::from_secs_f64(-mean_delay * (1.0 - random.f64()).ln());
            mistakes += usize::from(detector.suspects(now));
            detector.note_report(now, &terms);
        }
        let period = detector.period(&terms);
        detector.note_reply(now + period, &terms);
        (
            mistakes,
            period.as_secs(),
            (1..).find(|seconds| detector.suspects(now + Duration::from_secs(*seconds))).unwrap(),
        )
    }

    #[test]
    fn it_adapts_to_the_link() {
        assert_eq!(day(0.01), (0, 20, 31));
        let (mistakes, period, detection) = day(0.9);
        assert!(mistakes <= 24 && period < 20 && detection <= 31, "{mistakes} {period} {detection}");
        // A fixed margin of ten seconds would be wrong hundreds of times here.
        let (mistakes, _, detection) = day(4.0);
        assert!(mistakes <= 24 && (32..=91).contains(&detection), "{mistakes} {detection}");
    }
}
