//! Keeps a taker's track record: how its recent attempts at one owner's jobs have ended, over all batches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// A streak of failures is suspicious from this length on, if its probability is also below `CHANCE`.
const LEAST_FAILURES: u32 = 3;
const CHANCE: f64 = 0.02;
/// Each success multiplies the weight of earlier results by this factor.
const FADING: f64 = 0.97;
const TASKS_REMEMBERED: usize = 16;

#[derive(Default)]
pub struct TrackRecord {
    /// The number of failures in the current streak, and when the first of them happened.
    pub failures: u32,
    pub failing_since: Duration,
    /// Whether its latest attempt failed, even if the streak was cleared since, and when an attempt last succeeded.
    pub has_failed: bool,
    succeeded_at: Duration,
    /// How many failures in the streak were blamed on this taker, and their jobs then succeeded on another.
    pub refuted: u32,
    /// Decaying totals. Failures are added only after a success, so that a broken taker does not make its streak look normal.
    failed: f64,
    succeeded: f64,
    /// The task types of its latest successes.
    tasks: VecDeque<Arc<str>>,
}

impl TrackRecord {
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
        self.end_streak();
        if !self.tasks.contains(task) {
            self.tasks.truncate(TASKS_REMEMBERED - 1);
            self.tasks.push_front(task.clone());
        }
    }

    /// Ends its streak of failures.
    pub fn end_streak(&mut self) {
        (self.failures, self.refuted) = (0, 0);
    }

    /// Whether it has succeeded with this task type and still works: its latest attempt succeeded, or one has
    /// since `since` and the current streak is not suspicious.
    pub fn does_well(&self, task: &Arc<str>, since: Duration) -> bool {
        self.tasks.contains(task)
            && (!self.has_failed || self.succeeded_at >= since && !self.is_suspicious(None))
    }

    /// Whether its streak of failures is too long to be explained by its own failure rate, pooled with that of `other`.
    pub fn is_suspicious(&self, other: Option<&Self>) -> bool {
        let (failed, succeeded) = other.map_or((0.0, 0.0), |other| (other.failed, other.succeeded));
        let (failed, succeeded) = (failed + self.failed, succeeded + self.succeeded);
        let rate = (failed + 1.0) / (failed + succeeded + 2.0);
        self.failures >= LEAST_FAILURES && rate.powf(self.failures.into()) < CHANCE
    }
}
