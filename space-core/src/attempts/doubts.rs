//! Delays a job's failure while its taker may be to blame.
//!
//! A result is final once it is visible, so the check must come first. The failure is held with the job for a
//! moment, while the taker's next results come in. If they suggest that the taker is broken, the job runs again on
//! another. If they do not, or no other taker gets to the job, the held failure becomes the result.

use super::Attempts;
use super::lifecycle::Ending;
use super::verdict::SITE_RETRIES;
use crate::error::{Result, damaged};
use crate::store::Now;
use crate::table::{Doubted, Live, RetryState, record_attempt};
use crate::takers::{Taker, TrackRecord};
use crate::tuples::Rank;
use space_model::job::{Cause, JobResult, Outcome};
use space_model::spec::JobSpec;
use space_model::units;
use std::time::Duration;

/// How long a failure is held for its taker's next results. On a busy taker, a few times the job's run time is added.
const GRACE: Duration = Duration::from_secs(1);

/// By this time, a batch that fails everywhere will also have failed on the other takers.
const SETTLING: Duration = Duration::from_millis(500);

/// The shortest and longest interval between two checks of a held failure.
const LOOKS: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(2));

/// A job waits for another taker for a quarter of a lease, and at least this long.
const LEAST_WAIT: Duration = Duration::from_secs(5);

/// After this many failures in a row, the job is worth trying on an idle taker that has no track record.
const LONG_STREAK: u32 = 6;

/// The most other takers to examine, and the most jobs on each.
const LOOKED_AT: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Finding {
    /// The job itself is at fault, so the failure is final.
    Stands,
    /// It is too early to tell.
    Open,
    /// Another taker should try the job, if one gets to it soon.
    Suspect,
    /// The taker is known to fail jobs that others run successfully.
    Broken,
}

/// Whether a failure looks as if the machine lacks a program, a library or room on its disk, or cannot execute the program.
fn points_to_machine(result: &JobResult) -> bool {
    const SIGILL: i32 = 128 + 4;
    matches!(result.status(), Some(126 | 127 | SIGILL))
        || result.stderr_tail().is_some_and(|said| {
            [": command not found", "No space left on device"].iter().any(|words| said.contains(words))
        })
}

/// Whether a job's last failure is of a kind that a broken taker causes, and the job may run again.
pub fn may_be_doubted(spec: &JobSpec, course: &RetryState, result: &JobResult) -> bool {
    matches!(result.cause, Some(Cause::Exit | Cause::Signal | Cause::Output))
        && result.exception.is_none()
        && !spec.recovery.at_most_once
        && course.rechecks < spec.recovery.site_retries.unwrap_or(SITE_RETRIES)
}

impl Attempts<'_, '_> {
    /// The jobs that a taker runs.
    fn jobs_on<'a>(&'a self, taker: &'a Taker) -> impl Iterator<Item = (Rank, &'a Live)> {
        let ranks = taker.held.keys().take(LOOKED_AT).map(|token| token.rank);
        ranks.filter_map(|rank| Some((rank, &**self.table.live.get(&rank)?)))
    }

    fn assess_failure(&self, rank: Rank, live: &Live, doubted: &Doubted, now: Now) -> Result<Finding> {
        let Some((holder, failed)) = doubted.origin else { return Ok(Finding::Stands) };
        let (batch, queue) = (self.table.batch_of(rank)?, self.table.queue_of(rank, live)?);
        let (owner, task, similar_jobs) =
            (&*queue.owner, &batch.runtime_stats(rank).task, batch.similar_jobs(rank));
        let is_untried = |other: &&Taker| {
            live.course.failed_at(&other.name).is_none()
                && other.takes(owner, &queue.needs, now)
                && self.scheduler().preference(other, rank).is_some()
        };
        let others: Vec<&Taker> = self.takers.iter().filter(is_untried).take(LOOKED_AT).collect();
        let (taker, waited) = (self.takers.get(holder), now.monotonic.saturating_sub(failed));
        if others.is_empty() {
            return Ok(Finding::Stands);
        } else if taker.and_then(|taker| taker.aside.get(owner)).is_some_and(|aside| aside.times > 0) {
            return Ok(Finding::Broken);
        }
        let run_of_failures = taker
            .and_then(|taker| taker.records.get(owner))
            .filter(|record| record.failures > 0 && record.failing_since <= failed);
        let is_refuted = run_of_failures.is_some_and(|record| record.refuted > 0);
        let waits_for_taker = live.doubted.is_some() && live.pause.is_none();
        if waits_for_taker {
            // A taker that is busy with this batch will get to the job, but one with other work may not for hours.
            let is_coming = is_refuted
                || others
                    .iter()
                    .any(|other| self.jobs_on(other).any(|(rank, _)| similar_jobs.contains(&rank)));
            let waits = is_coming || waited < LEAST_WAIT.max(self.takers.terms().lease / 4);
            return Ok(if waits { Finding::Suspect } else { Finding::Stands });
        } else if is_refuted || points_to_machine(&doubted.result) {
            return Ok(Finding::Suspect);
        }
        let Some((taker, record)) = taker.zip(run_of_failures) else { return Ok(Finding::Stands) };
        let run_time = units::seconds(doubted.result.run_seconds.unwrap_or(0.0));
        let (unknown, blame, mut has_witness) =
            (TrackRecord::default(), &batch.runtime_stats(rank).blame, false);
        for other in others {
            let theirs = other.records.get(owner).unwrap_or(&unknown);
            let alike = self.jobs_on(other).filter(|(rank, _)| {
                // Its failures in other batches say nothing about this one.
                let is_well =
                    !theirs.has_failed || similar_jobs.contains(rank) && !blame.is_failing(other.holder);
                is_well && self.table.runtime_stats(*rank).is_some_and(|kind| kind.task == *task)
            });
            let longest = alike.map(|(_, live)| now.monotonic.saturating_sub(live.timing.began)).max();
            let does_well = theirs.does_well(task, record.failing_since)
                || longest.is_some_and(|time| time > SETTLING.max(2 * run_time))
                || !theirs.has_failed && other.held.is_empty() && record.failures >= LONG_STREAK;
            if does_well
                && (record.is_suspicious(Some(theirs)) || blame.is_suspicious(holder))
                && record.failing_since + SETTLING <= now.monotonic
            {
                return Ok(Finding::Suspect);
            }
            has_witness |= does_well || longest.is_some();
        }
        let grace = match taker.held.is_empty() {
            true => GRACE,
            false => (GRACE + LONG_STREAK * run_time).min(GRACE.max(self.takers.terms().lease / 4)),
        };
        Ok(if has_witness && waited < grace { Finding::Open } else { Finding::Stands })
    }

    /// Ends a job with this failure, unless its taker may be to blame. The job's record must have been taken out by `take_record`.
    pub(super) fn fail_unless_doubted(
        &mut self,
        (rank, mut live): (Rank, Box<Live>),
        mut doubted: Doubted,
    ) -> Result<()> {
        let finding = self.assess_failure(rank, &live, &doubted, self.tx.now)?;
        if finding != Finding::Stands {
            doubted.run.attempt.ended = Some(self.tx.now.wall);
            record_attempt(self.tx, rank, &doubted.run.attempt, &doubted.result)?;
            live.lapsed.clear();
            live.timing.straggles = false;
        }
        self.act_on((rank, live), doubted, finding)
    }

    /// Checks a job's held failure again.
    pub(super) fn review_doubt(&mut self, rank: Rank) -> Result<()> {
        let missing = || damaged("a timer has no failure to look at");
        let live = self.table.live.get_mut(&rank).ok_or_else(missing)?;
        live.timing.due.take().map(|due| self.table.timers.remove(&(due, rank)));
        let live = self.table.live.get(&rank).ok_or_else(missing)?;
        let doubted = live.doubted.as_deref().ok_or_else(missing)?;
        let finding = self.assess_failure(rank, live, doubted, self.tx.now)?;
        if finding == if live.pause.is_some() { Finding::Open } else { Finding::Suspect } {
            let due = next_check(doubted, self.tx.now);
            self.table.live.entry(rank).and_modify(|live| live.timing.due = Some(due));
            self.table.timers.insert((due, rank));
            return Ok(());
        }
        let mut live = self.take_record(rank, None)?;
        let doubted = *live.doubted.take().ok_or_else(missing)?;
        if finding == Finding::Broken && live.pause.is_none() {
            return self.place(rank, live);
        }
        self.act_on((rank, live), doubted, finding)
    }

    fn act_on(
        &mut self,
        (rank, mut live): (Rank, Box<Live>),
        doubted: Doubted,
        finding: Finding,
    ) -> Result<()> {
        match finding {
            Finding::Stands => {
                self.takers.clear_blamed_takers(self.table, rank, &live.course, &doubted.run.attempt.taker);
                let (run, result) = (Some(doubted.run), doubted.result);
                return self.finish(rank, live, Ending { outcome: Outcome::Failed, run, result });
            }
            Finding::Open => live.pause = Some((self.tx.now.wall, Duration::ZERO)),
            Finding::Suspect | Finding::Broken => {
                let course = &mut live.course;
                (course.failures, course.rechecks) = (course.failures.saturating_sub(1), course.rechecks + 1);
                course.note_taker(&doubted.run.attempt.taker, true);
                live.pause = None;
                self.log_failed_attempt(rank, &doubted.run.attempt, &doubted.result)?;
            }
        }
        live.timing.due = (finding != Finding::Broken).then(|| next_check(&doubted, self.tx.now));
        live.doubted = (finding != Finding::Broken).then(|| doubted.into());
        self.place(rank, live)
    }
}

fn next_check(doubted: &Doubted, now: Now) -> Duration {
    let waited = doubted.origin.map_or(Duration::ZERO, |(_, failed)| now.monotonic.saturating_sub(failed));
    now.monotonic + (waited / 4).clamp(LOOKS.0, LOOKS.1)
}
