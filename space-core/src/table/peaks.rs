//! Learns how much memory to book for jobs that ask for `auto`, from the peaks of those that have succeeded.

use crate::size_fit::SizeFit;

/// Fewer peaks say too little, since small jobs tend to finish first.
const ENOUGH: u64 = 3;

#[derive(Clone, Default)]
pub struct Peaks {
    count: u64,
    sum: f64,
    squares: f64,
    limit: u64,
    by_size: Option<Box<SizeFit>>,
}

impl Peaks {
    /// `limit` is what the job was allowed.
    pub fn note(&mut self, peak: u64, limit: u64, effort: Option<f64>) {
        if let Some(effort) = effort {
            self.by_size.get_or_insert_default().note(effort, peak as f64);
        }
        self.count += 1;
        self.sum += peak as f64;
        self.squares += (peak as f64).powi(2);
        // A program that takes all it is allowed must not raise the limit for the next.
        self.limit = self.limit.max(peak.saturating_mul(2).min(limit));
    }

    /// What to book for a job, and the most that it may use.
    ///
    /// Booking the largest peak would leave most memory idle. So jobs book about the mean, and the taker ends a young one if
    /// they need more together. That one then books its own peak, so the others book a little less the more the peaks differ.
    pub fn learned(&self, effort: Option<f64>) -> Option<(u64, u64)> {
        let fit = self.by_size.as_ref().filter(|fit| self.count >= ENOUGH && fit.explains_cost());
        if let Some(predicted) = fit.zip(effort).and_then(|(fit, effort)| fit.predict(effort)) {
            return Some(((1.02 * predicted.mean) as u64, self.limit.max((2.0 * predicted.mean) as u64)));
        }
        let mean = self.sum / self.count.max(1) as f64;
        let deviation = (self.squares / self.count.max(1) as f64 - mean * mean).max(0.0).sqrt();
        let booked = (1.02 * mean - 0.2 * deviation).max(0.8 * mean);
        (self.count >= ENOUGH).then_some((booked as u64, self.limit))
    }
}
