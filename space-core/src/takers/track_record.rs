//! Keeps a taker's track record: how its recent attempts at one owner's jobs have ended, over all batches.

use super::Takers;
use crate::incidents::ErrorText;
use crate::store::Now;
use crate::table::{JobTable, RetryState};
use crate::tuples::{Holder, Rank};
use space_model::job::{Cause, JobResult};
use std::collections::{BTreeSet, VecDeque};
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
    /// What its latest failure said.
    pub error: Option<ErrorText>,
    /// Decaying totals. Failures are added only after a success, so that a broken taker does not make its streak look normal.
    failed: f64,
    succeeded: f64,
    /// The task types of its latest successes.
    tasks: VecDeque<Arc<str>>,
}

impl TrackRecord {
    fn note_failure(&mut self, now: Duration) {
        if self.failures == 0 {
            self.failing_since = now;
        }
        (self.failures, self.has_failed) = (self.failures.saturating_add(1), true);
    }

    fn note_success(&mut self, task: &Arc<str>, now: Duration) {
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
    fn end_streak(&mut self) {
        (self.failures, self.refuted) = (0, 0);
    }

    pub fn has_worked_since(&self, since: Duration) -> bool {
        !self.has_failed && self.succeeded_at > since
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

/// A taker is quarantined when this many jobs from one streak of its failures have succeeded elsewhere.
const REFUTED: u32 = 3;

impl Takers {
    /// Adds a result to its taker's track record. A success also counts against the takers blamed for this job's failures.
    /// Returns those that are to be set aside for that, each with the reason.
    pub fn update_track_record(
        &mut self,
        table: &JobTable,

        (holder, rank): (Holder, Rank),
        (course, result, error): (&RetryState, &JobResult, Option<ErrorText>),
        now: Now,
    ) -> Vec<(Holder, String)> {
        let mut at_fault = Vec::new();
        let (Some(batch), Some(taker)) = (table.find_batch(rank), self.all.get_mut(&holder)) else {
            return at_fault;
        };
        let owner = &batch.header.owner;
        let record = taker.records.entry(owner.clone()).or_default();
        match result.cause {
            None => record.note_success(&batch.runtime_stats(rank).task, now.monotonic),
            Some(Cause::Exit | Cause::Signal | Cause::Output | Cause::Start | Cause::Staging) => {
                record.note_failure(now.monotonic);
                record.error = error;
            }
            Some(_) => {}
        }
        if result.cause.is_some() || course.failed_on.is_empty() {
            return at_fault;
        }
        for taker in self.all.values_mut().filter(|taker| course.blames(&taker.name)) {
            let Some(record) = taker.records.get_mut(owner).filter(|record| record.failures > 0) else {
                continue;
            };
            record.refuted += 1;
            if record.refuted >= REFUTED {
                record.refuted = 0;
                let reason =
                    format!("it failed {} jobs in a row, and other takers run them well", record.failures);
                at_fault.push((taker.holder, reason));
            }
        }
        at_fault
    }

    /// Clears the failure streaks of these nodes, since they had another cause.
    pub fn acquit(&mut self, owner: &str, nodes: &BTreeSet<String>) {
        let takers = self.all.values_mut().filter(|taker| nodes.contains(taker.node()));
        takers.filter_map(|taker| taker.records.get_mut(owner)).for_each(TrackRecord::end_streak);
    }

    /// Clears the failure streaks of the takers that were blamed for a job, because it has failed on the `last` taker too.
    pub fn clear_blamed_takers(&mut self, table: &JobTable, rank: Rank, course: &RetryState, last: &str) {
        let Some(batch) = table.find_batch(rank).filter(|_| course.rechecks > 0) else { return };
        let blamed = self.all.values_mut().filter(|taker| taker.name != last && course.blames(&taker.name));
        let records = blamed.filter_map(|taker| taker.records.get_mut(&batch.header.owner));
        records.filter(|record| record.refuted == 0).for_each(TrackRecord::end_streak);
    }
}
