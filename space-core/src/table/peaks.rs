//! Learns how much memory to book for jobs that ask for `auto`, from the peaks of those that have succeeded.

/// Fewer peaks say too little, since small jobs tend to finish first.
const ENOUGH: u64 = 3;

#[derive(Clone, Default)]
pub struct Peaks {
    count: u64,
    sum: f64,
    squares: f64,
    limit: u64,
}

impl Peaks {
    /// `limit` is what the job was allowed.
    pub fn note(&mut self, peak: u64, limit: u64) {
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
    pub fn learned(&self) -> Option<(u64, u64)> {
        let mean = self.sum / self.count.max(1) as f64;
        let deviation = (self.squares / self.count.max(1) as f64 - mean * mean).max(0.0).sqrt();
        let booked = (1.02 * mean - 0.2 * deviation).max(0.8 * mean);
        (self.count >= ENOUGH).then_some((booked as u64, self.limit))
    }
}
