//! Delays a job's failure while its taker may be to blame.
//!
//! A result is final once it is visible, so the check must come first. The failure is held with the job for a
//! moment, while the taker's next results come in. If they suggest that the taker is broken, the job runs again on
//! another. If they do not, or no other taker gets to the job, the held failure becomes the result.

use super::lifecycle::Ending;
use super::verdict::SITE_RETRIES;
use crate::error::{Result, damaged};
use crate::jobs::Jobs;
use crate::jobs::history::Remark;
use crate::jobs::records::{Doubted, Live, RetryState};
use crate::jobs::takers::{Taker, TrackRecord};
use crate::space::{Holder, Rank, Space};
use crate::store::{Now, Tx};
use space_model::job::{Cause, JobResult, Outcome, end_of};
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
/// A taker is quarantined when this many jobs from one streak of its failures have succeeded elsewhere.
const REFUTED: u32 = 3;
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

/// Whether a failure looks as if the machine lacks a program or library, or cannot execute it.
fn lacks_program(result: &JobResult) -> bool {
    const SIGILL: i32 = 128 + 4;
    let inline = result.stderr.as_ref().and_then(|stderr| end_of(stderr.data.as_deref()?));
    matches!(result.status(), Some(126 | 127 | SIGILL))
        || inline.iter().chain(&result.stderr_end).any(|said| said.contains(": command not found"))
}

/// Whether a job's last failure is of a kind that a broken taker causes, and the job may run again.
pub fn may_be_doubted(spec: &JobSpec, course: &RetryState, result: &JobResult) -> bool {
    matches!(result.cause, Some(Cause::Exit | Cause::Signal | Cause::Output))
        && result.exception.is_none()
        && !spec.at_most_once
        && course.rechecks < spec.site_retries.unwrap_or(SITE_RETRIES)
}

impl Jobs {
    /// Adds a result to its taker's track record. A success also counts against the takers blamed for this job's failures.
    pub(super) fn update_track_record(
        &mut self,
        space: &mut Space,
        (holder, rank): (Holder, Rank),
        (course, result): (&RetryState, &JobResult),
        now: Now,
    ) -> Result<()> {
        let (Some(batch), Some(taker)) = (self.batches.at(rank), self.takers.all.get_mut(&holder)) else {
            return Ok(());
        };
        let owner = &batch.header.owner;
        let record = taker.records.entry(owner.clone()).or_default();
        match result.cause {
            None => record.note_success(&batch.runtime_stats(rank).task, now.monotonic),
            Some(Cause::Exit | Cause::Signal | Cause::Output | Cause::Start | Cause::Staging) => {
                record.note_failure(now.monotonic)
            }
            Some(_) => {}
        }
        if result.cause.is_some() || course.failed_on.is_empty() {
            return Ok(());
        }
        for taker in self.takers.all.values_mut().filter(|taker| course.blames(&taker.name)) {
            let Some(record) = taker.records.get_mut(owner).filter(|record| record.failures > 0) else {
                continue;
            };
            record.refuted += 1;
            if record.refuted >= REFUTED {
                record.refuted = 0;
                let reason =
                    format!("it failed {} jobs in a row, and other takers run them well", record.failures);
                if taker.set_aside(owner, &reason, &self.terms, now) {
                    let mut remark =
                        Remark::on_batch("taker-set-aside", batch.id, owner).because(Some(&reason));
                    remark.event.taker = Some(taker.name.clone());
                    remark.log(space)?;
                }
            }
        }
        Ok(())
    }

    /// The jobs that a taker runs.
    fn jobs_on<'a>(&'a self, taker: &'a Taker) -> impl Iterator<Item = (Rank, &'a Live)> {
        let ranks = taker.held.keys().take(LOOKED_AT).map(|token| token.rank);
        ranks.filter_map(|rank| Some((rank, &**self.live.get(&rank)?)))
    }

    fn assess_failure(&self, rank: Rank, live: &Live, doubted: &Doubted, now: Now) -> Result<Finding> {
        let Some((holder, failed)) = doubted.origin else { return Ok(Finding::Stands) };
        let (batch, queue) = (self.batch_of(rank)?, self.queue_of(rank, live)?);
        let (owner, task, similar_jobs) =
            (&*queue.owner, &batch.runtime_stats(rank).task, batch.similar_jobs(rank));
        let is_untried = |other: &&Taker| {
            live.course.failed_at(&other.name).is_none()
                && other.takes(owner, &queue.needs, now)
                && self.preference(other, rank).is_some()
        };
        let others: Vec<&Taker> = self.takers.all.values().filter(is_untried).take(LOOKED_AT).collect();
        let (taker, waited) = (self.takers.all.get(&holder), now.monotonic.saturating_sub(failed));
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
            let waits = is_coming || waited < LEAST_WAIT.max(self.terms.lease / 4);
            return Ok(if waits { Finding::Suspect } else { Finding::Stands });
        } else if is_refuted || lacks_program(&doubted.result) {
            return Ok(Finding::Suspect);
        }
        let Some((taker, record)) = taker.zip(run_of_failures) else { return Ok(Finding::Stands) };
        let run_time = units::seconds(doubted.result.run_seconds.unwrap_or(0.0));
        let (unknown, mut has_witness) = (TrackRecord::default(), false);
        for other in others {
            let theirs = other.records.get(owner).unwrap_or(&unknown);
            let alike = self.jobs_on(other).filter(|(rank, _)| {
                !theirs.has_failed && self.runtime_stats(*rank).is_some_and(|kind| kind.task == *task)
            });
            let longest = alike.map(|(_, live)| now.monotonic.saturating_sub(live.timing.began)).max();
            let does_well = theirs.does_well(task, record.failing_since)
                || longest.is_some_and(|time| time > SETTLING.max(2 * run_time))
                || !theirs.has_failed && other.held.is_empty() && record.failures >= LONG_STREAK;
            if does_well
                && record.is_suspicious(Some(theirs))
                && record.failing_since + SETTLING <= now.monotonic
            {
                return Ok(Finding::Suspect);
            }
            has_witness |= does_well || longest.is_some();
        }
        let grace = match taker.held.is_empty() {
            true => GRACE,
            false => (GRACE + LONG_STREAK * run_time).min(GRACE.max(self.terms.lease / 4)),
        };
        Ok(if has_witness && waited < grace { Finding::Open } else { Finding::Stands })
    }

    /// Ends a job with this failure, unless its taker may be to blame. The job's record must have been taken out by `lift`.
    pub(super) fn fail_unless_doubted(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        (rank, mut live): (Rank, Box<Live>),
        mut doubted: Doubted,
    ) -> Result<()> {
        let finding = self.assess_failure(rank, &live, &doubted, tx.now)?;
        if finding != Finding::Stands {
            doubted.run.attempt.ended = Some(tx.now.wall);
            Self::record_attempt(tx, rank, &doubted.run.attempt, &doubted.result)?;
            live.lapsed.clear();
            live.timing.straggles = false;
        }
        self.act_on(tx, space, (rank, live), doubted, finding)
    }

    /// Checks a job's held failure again.
    pub(super) fn review_doubt(&mut self, tx: &mut Tx<'_>, space: &mut Space, rank: Rank) -> Result<()> {
        let missing = || damaged("a timer has no failure to look at");
        let live = self.live.get_mut(&rank).ok_or_else(missing)?;
        live.timing.due.take().map(|due| self.timers.remove(&(due, rank)));
        let live = self.live.get(&rank).ok_or_else(missing)?;
        let doubted = live.doubted.as_deref().ok_or_else(missing)?;
        let finding = self.assess_failure(rank, live, doubted, tx.now)?;
        if finding == if live.pause.is_some() { Finding::Open } else { Finding::Suspect } {
            let due = next_check(doubted, tx.now);
            self.live.entry(rank).and_modify(|live| live.timing.due = Some(due));
            self.timers.insert((due, rank));
            return Ok(());
        }
        let mut live = self.take_record(tx, rank, None)?;
        let doubted = *live.doubted.take().ok_or_else(missing)?;
        if finding == Finding::Broken && live.pause.is_none() {
            return self.place(tx, space, rank, live);
        }
        self.act_on(tx, space, (rank, live), doubted, finding)
    }

    fn act_on(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        (rank, mut live): (Rank, Box<Live>),
        doubted: Doubted,
        finding: Finding,
    ) -> Result<()> {
        match finding {
            Finding::Stands => {
                self.clear_blamed_takers(rank, &live.course, &doubted.run.attempt.taker);
                let (run, result) = (Some(doubted.run), doubted.result);
                return self.finish(tx, space, rank, live, Ending { outcome: Outcome::Failed, run, result });
            }
            Finding::Open => live.pause = Some((tx.now.wall, Duration::ZERO)),
            Finding::Suspect | Finding::Broken => {
                let course = &mut live.course;
                (course.failures, course.rechecks) = (course.failures.saturating_sub(1), course.rechecks + 1);
                course.note_taker(&doubted.run.attempt.taker, true);
                live.pause = None;
                self.log_failed_attempt(space, rank, &doubted.run.attempt, &doubted.result)?;
            }
        }
        live.timing.due = (finding != Finding::Broken).then(|| next_check(&doubted, tx.now));
        live.doubted = (finding != Finding::Broken).then(|| doubted.into());
        self.place(tx, space, rank, live)
    }

    /// Clears the failure streaks of the takers that were blamed for a job, because it has failed on the `last` taker too.
    fn clear_blamed_takers(&mut self, rank: Rank, course: &RetryState, last: &str) {
        let Some(batch) = self.batches.at(rank).filter(|_| course.rechecks > 0) else { return };
        let blamed =
            self.takers.all.values_mut().filter(|taker| taker.name != last && course.blames(&taker.name));
        let records = blamed.filter_map(|taker| taker.records.get_mut(&batch.header.owner));
        records.filter(|record| record.refuted == 0).for_each(TrackRecord::end_streak);
    }
}

fn next_check(doubted: &Doubted, now: Now) -> Duration {
    let waited = doubted.origin.map_or(Duration::ZERO, |(_, failed)| now.monotonic.saturating_sub(failed));
    now.monotonic + (waited / 4).clamp(LOOKS.0, LOOKS.1)
}
