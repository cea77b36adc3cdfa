//! How one taker's attempts at one owner's jobs have ended lately, over all batches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// A run of failures is odd from this length on, if chance would give it less often than `CHANCE`.
const LEAST_FAILURES: u32 = 3;
const CHANCE: f64 = 0.02;
/// With each success, earlier results count this much less.
const FADING: f64 = 0.97;
const TASKS_REMEMBERED: usize = 16;

#[derive(Default)]
pub struct Record {
    /// Since its last success, and when the first of them came.
    pub failures: u32,
    pub failing_since: Duration,
    /// Whether its latest attempt failed, even if that was excused, and when one last succeeded.
    pub has_failed: bool,
    succeeded_at: Duration,
    /// The failures of its run that were put down to this taker, and whose jobs then succeeded on another.
    pub refuted: u32,
    /// Failures count here only once a success has followed, so that a broken taker does not excuse itself.
    failed: f64,
    succeeded: f64,
    /// The task types of its latest successes.
    tasks: VecDeque<Arc<str>>,
}

impl Record {
    pub fn note_failure(&mut self, now: Duration) {
        if self.failures == 0 {
            self.failing_since = now;
        }
        (self.failures, self.has_failed) = (self.failures.saturating_add(1), true);
    }

    pub fn note_success(&mut self, task: &Arc<str>, now: Duration) {
        (self.has_failed, self.succeeded_at) = (false, now);
        self.failed = self.failed * FADING + f64::from(self.failures.min(LEAST_FAILURES * 10));
        self.succeeded = self.succeeded * FADING + 1.0;
        self.extend_leases();
        if !self.tasks.contains(task) {
            self.tasks.truncate(TASKS_REMEMBERED - 1);
            self.tasks.push_front(task.clone());
        }
    }

    /// Ends its run of failures.
    pub fn extend_leases(&mut self) {
        (self.failures, self.refuted) = (0, 0);
    }

    /// Whether it has run such jobs, and has not only failed since `since`.
    pub fn does_well(&self, task: &Arc<str>, since: Duration) -> bool {
        self.tasks.contains(task) && (!self.has_failed || self.succeeded_at >= since && !self.is_odd(None))
    }

    /// Whether its run of failures is longer than its own past and that of another taker explain.
    pub fn is_odd(&self, other: Option<&Self>) -> bool {
        let (failed, succeeded) = other.map_or((0.0, 0.0), |other| (other.failed, other.succeeded));
        let (failed, succeeded) = (failed + self.failed, succeeded + self.succeeded);
        let rate = (failed + 1.0) / (failed + succeeded + 2.0);
        self.failures >= LEAST_FAILURES && rate.powf(self.failures.into()) < CHANCE
    }
}
