//! When a pilot ends, and how much more time its running jobs need. It does no I/O.

use serde::{Deserialize, Serialize};
use space_model::units;
use space_model::wire::Assignment;
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::Instant;

/// How long before its end a pilot starts to ask. That is well before it hands back the jobs with checkpoints.
const NOTICE: Duration = Duration::from_secs(300);

/// What a pilot's node tells the head node. It is part of the mailbox's format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TimeWanted {
    /// How long the pilot would have to run jobs, from its start.
    pub life: Duration,
    /// The batch of the job that is expected to end last, and that job's whole run time.
    pub batch: u64,
    pub run: Duration,
}

#[derive(Debug)]
struct Job {
    batch: u64,
    start: Instant,
    expected: Option<Duration>,
    limit: Option<Duration>,
}

impl Job {
    /// A job without an estimate, or past it, is taken to be half done.
    fn run(&self, now: Instant) -> Duration {
        let so_far = now - self.start;
        let run = self.expected.filter(|expected| *expected > so_far).unwrap_or(2 * so_far);
        run.min(self.limit.unwrap_or(run))
    }
}

#[derive(Debug)]
pub struct Lifetime {
    began: Instant,
    end: watch::Sender<Instant>,
    /// The running jobs by lease.
    jobs: Mutex<HashMap<String, Job>>,
}

/// A job counts as running until this is dropped.
pub struct Running<'a>(&'a Lifetime, &'a str);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.jobs().remove(self.1);
    }
}

impl Lifetime {
    pub fn new(life: Duration) -> Self {
        let began = Instant::now();
        Self { began, end: watch::Sender::new(began + life), jobs: Mutex::default() }
    }

    fn jobs(&self) -> MutexGuard<'_, HashMap<String, Job>> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes whenever the pilot gets more time.
    pub fn ends(&self) -> watch::Receiver<Instant> {
        self.end.subscribe()
    }

    pub fn extend(&self, life: Duration) {
        let new = self.began + life.min(units::LONGEST);
        self.end.send_if_modified(|end| std::mem::replace(end, new.max(*end)) < new);
    }

    pub fn note_start<'a>(&'a self, job: &'a Assignment, limit: Option<Duration>) -> Running<'a> {
        let batch = job.id.split('.').next().and_then(|batch| batch.parse().ok()).unwrap_or(0);
        let expected = job.expected_seconds.map(units::seconds);
        self.jobs().insert(job.lease.clone(), Job { batch, start: Instant::now(), expected, limit });
        Running(self, &job.lease)
    }

    /// Whether the end is so near that the pilot would ask for more time.
    pub fn is_ending(&self, now: Instant) -> bool {
        let end = *self.end.borrow();
        end - now <= NOTICE.min((end - self.began) / 2)
    }

    /// None if all running jobs are expected to end in time.
    pub fn wanted(&self, now: Instant) -> Option<TimeWanted> {
        let ends = |job: &Job| job.start + job.run(now);
        let jobs = self.jobs();
        let last = jobs.values().max_by_key(|job| ends(job)).filter(|job| ends(job) > *self.end.borrow())?;
        Some(TimeWanted { life: ends(last) - self.began, batch: last.batch, run: last.run(now) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn a_pilot_wants_time_only_for_running_jobs_that_would_outlast_it() {
        let lifetime = Lifetime::new(60 * MINUTE);
        let at = |minutes| Instant::now() + minutes * MINUTE;
        let wanted = |expected: Option<u32>, limit: Option<u32>| {
            let expected_seconds = expected.map(|minutes| (minutes * MINUTE).as_secs_f64());
            let job = Assignment { id: "7.1".into(), expected_seconds, ..Assignment::default() };
            let _running = lifetime.note_start(&job, limit.map(|minutes| minutes * MINUTE));
            lifetime.wanted(at(56)).map(|wanted| (wanted.batch, wanted.life.as_secs() / 60))
        };
        assert_eq!([wanted(Some(58), None), wanted(None, Some(58))], [None, None]);
        assert_eq!(wanted(Some(70), None), Some((7, 70)));
        assert_eq!([wanted(None, None), wanted(Some(10), None)], [Some((7, 112)); 2]);
        assert_eq!(lifetime.wanted(at(56)), None);

        assert!(!lifetime.is_ending(at(54)) && lifetime.is_ending(at(56)));
        [120, 90].into_iter().for_each(|minutes| lifetime.extend(minutes * MINUTE));
        assert!(!lifetime.is_ending(at(114)) && wanted(None, None).is_none());
    }
}
