//! Ends an attempt, decides what happens to its job, and updates the evidence on its taker.

use super::Attempts;
use super::doubts::may_be_doubted;
use super::lifecycle::Ending;
use super::verdict::{AttemptContext, Next, add};
use crate::error::{Result, damaged};
use crate::history::Remark;
use crate::incidents::ErrorText;
use crate::store::{Now, encode};
use crate::table::{
    Description, Done, Doubted, Finished, Live, Run, checkpoint_key, job_key, kept_attempts, record_attempt,
    result_key,
};
use crate::takers::Taker;
use crate::tuples::{Holder, Rank, Token};
use crate::workflow;
use space_model::job::{Attempt, Cause, JobResult, Outcome, Status};
use space_model::spec::JobSpec;
use space_model::units;
use std::sync::Arc;
use std::time::Duration;

/// A job is evidence against another taker once it has run for this long, and ten times as long as that taker's failure took.
const OUTLASTING: Duration = Duration::from_millis(30);

/// The most unfinished jobs that are searched for such evidence.
const WITNESSES: usize = 1024;

impl Attempts<'_, '_> {
    /// Ends an attempt without a result, if it is still under way.
    pub fn give_up(&mut self, token: Token, cause: Cause) -> Result<()> {
        let Some(run) = self.table.run_of(token) else { return Ok(()) };
        let what = if cause == Cause::Lost { "died or fell silent" } else { "let go of it" };
        let result = JobResult::failure(cause, format!("its taker {} {what}", run.attempt.taker));
        self.end_attempt(token, result, cause == Cause::Lost)
    }

    /// Ends a running attempt, and perhaps its job. With `lapsed`, its lease has expired and it may still be revived.
    pub fn end_attempt(&mut self, token: Token, mut result: JobResult, lapsed: bool) -> Result<()> {
        let (rank, holder) = (token.rank, self.space.leases.holder(token));
        let mut live = self.take_record(rank, None)?;
        let position = live.runs.iter().position(|run| run.secret == token.secret);
        let mut run = live.runs.remove(position.ok_or_else(|| damaged("a lease has no attempt"))?);
        self.space.leases.end(token);
        if let Some(uploaded) = run.uploaded.clone().filter(|_| !lapsed) {
            (result.stdout, result.stderr) =
                (result.stdout.or(uploaded.stdout), result.stderr.or(uploaded.stderr));
            result.files.extend(uploaded.files);
        }
        result.judge();
        run.attempt.site_job_id = result.site_job_id.take().or(run.attempt.site_job_id);
        self.charge_for_width((rank, &live), (holder, &mut run), &result)?;
        let (mut next, mut is_doubtful, mut is_blameless, mut error) = (Next::Done, false, false, None);
        if result.is_undone
            || !run.started
                && result.status().is_none()
                && result.cause.is_some_and(Cause::is_site_fault)
                && live.undone + 1 == run.attempt.number
        {
            live.undone = run.attempt.number;
        }
        let more_memory = self.more_memory(rank, &live, &run, &result)?;
        if more_memory.is_some() {
            // The size was the server's guess, so this is no failure of the job or of its taker.
            let mut stopped = JobResult::failure(Cause::Released, "");
            (stopped.run_seconds, run.started) = (result.run_seconds, true);
            self.accounting.charge(self.table, rank, &mut run, &stopped, self.tx.now);
            (live.course.memory, next) = (more_memory, Next::Again(Duration::ZERO));
            add(&mut result, "it runs again with more");
        } else if result.cause.is_some() {
            let Description { mut spec, bindings, .. } =
                self.table.describe(self.tx, rank, Some(&live.course))?;
            spec.judge(&mut result, |_| false);
            let error = &*error.insert(ErrorText::of(&result, &bindings));
            if let Some(taker) = holder
                .and_then(|holder| self.takers.get(holder))
                .filter(|_| result.cause != Some(Cause::Released))
            {
                run.attempt.sensors = (*taker.sensors.latest).clone();
            }
            let outage = holder.map(|holder| {
                self.note_failure_in_outage((rank, &mut live), (holder, &run), (&spec, error), &mut result)
            });
            let outage = outage.transpose()?.flatten();
            is_blameless = outage.is_some_and(|(_, is_blameless)| is_blameless);
            self.accounting.charge(self.table, rank, &mut run, &result, self.tx.now);
            self.scheduler().add_redundancy(
                &mut spec,
                rank,
                (run.charge.site(&run.attempt.taker), holder),
                self.tx.now,
            );
            let attempt_context = self.attempt_context(
                &self.table.batch_of(rank)?.header.owner,
                &live,
                &run,
                &spec,
                result.cause,
                self.tx.now,
            );
            next = match outage {
                Some((pause, _)) => Next::Again(pause),
                None => live.course.decide(&spec, &mut result, &attempt_context),
            };
            live.course.note_site(run.charge.site.as_deref());
            if let Some(holder) =
                holder.filter(|_| result.cause == Some(Cause::Released) && next != Next::Done)
            {
                let job = (&*self.table.batch_of(rank)?.header.owner, spec.needs());
                next = self.after_hand_back(job, (holder, &run), &mut live, &mut result, self.tx.now);
            }
            is_doubtful = next == Next::Done && may_be_doubted(&spec, &live.course, &result);
            live.copies = live.course.copies(&spec);
        } else {
            self.accounting.charge(self.table, rank, &mut run, &result, self.tx.now);
        }
        // An attempt that resumed from a checkpoint ran only part of the job, so its run time is not learned.
        if result.cause.is_none() && run.attempt.resumed_from.is_none() {
            if self.table.runtime_stats(rank).is_some_and(|stats| stats.run_times.mean().is_none()) {
                self.note_first_success(rank)?;
            }
            let taker = holder.and_then(|holder| self.takers.get(holder));
            let processor = taker.map(|taker| taker.processor.clone()).unwrap_or_default();
            self.accounting.learn(
                self.table,
                rank,
                (processor, result.processes),
                result.run_seconds.unwrap_or_else(|| run.elapsed(self.tx.now)),
            );
            let batch = self.table.batch_of(rank)?.id;
            workflow::note_run_time(self.table, self.accounting.estimates(), batch, rank);
        }
        if let Some(holder) = holder.filter(|_| more_memory.is_none() && !is_blameless) {
            if result.cause.is_none() {
                self.note_success_in_outage(holder, rank, &live);
                self.end_quarantine(holder, rank);
            }
            let mut at_fault = self.takers.update_track_record(
                self.table,
                (holder, rank),
                (&live.course, &result, error),
                self.tx.now,
            );
            at_fault.extend(self.blame(holder, rank, &result, self.tx.now)?);
            at_fault.into_iter().try_for_each(|(holder, reason)| self.quarantine(holder, rank, &reason))?;
        }
        let pause = match next {
            Next::Done if is_doubtful => {
                let origin = holder.map(|holder| (holder, self.tx.now.monotonic));
                return self.fail_unless_doubted((rank, live), Doubted { run, result, origin });
            }
            Next::Done => {
                if let Some(name) = self
                    .table
                    .batch_of(rank)?
                    .must_raise(rank)
                    .filter(|name| result.exception.as_deref() != Some(name))
                {
                    result.fail(
                        Cause::Exception,
                        format!("the last round of its repeat has not ended with {name}"),
                    );
                }
                self.check_success(rank, &live, &mut result)?;
                let outcome = if result.cause.is_none() { Outcome::Succeeded } else { Outcome::Failed };
                return self.finish(rank, live, Ending { outcome, run: Some(run), result });
            }
            Next::Switch => {
                self.supersede(rank, &mut live)?;
                self.tx.delete(checkpoint_key(rank));
                Duration::ZERO
            }
            Next::Again(pause) => pause,
        };
        if result.cause != Some(Cause::Released) {
            self.log_failed_attempt(rank, &run.attempt, &result)?;
        }
        if result.cause == Some(Cause::Released) && !run.started && run.attempt.number == live.attempts {
            live.attempts -= 1;
        } else if kept_attempts(live.attempts).contains(&run.attempt.number) {
            record_attempt(self.tx, rank, &run.attempt, &result)?;
        }
        if live.course.changes_description() {
            let mut needs = self.table.describe(self.tx, rank, Some(&live.course))?.spec.needs();
            needs.least_time = live.course.least_time;
            live.course.needs = Some(Arc::new(needs));
        }
        live.lapsed.extend(lapsed.then_some(run));
        live.timing.straggles = false;
        live.timing.due = live.timing.due.filter(|_| live.pause.is_some() || !live.runs.is_empty());
        live.timing.avoid_until = self.tx.now.monotonic + pause + self.takers.terms().lease;
        if !pause.is_zero() {
            live.pause_for(pause, self.tx.now);
        }
        self.place(rank, live)
    }

    /// What to book for a job that has outgrown the memory that was learned for it. None if no taker has more.
    fn more_memory(&self, rank: Rank, live: &Live, run: &Run, result: &JobResult) -> Result<Option<u64>> {
        let Some((booked, limit)) =
            run.charge.learned_memory().filter(|_| result.cause == Some(Cause::Memory))
        else {
            return Ok(None);
        };
        let (spec, peak) = (
            self.table.describe(self.tx, rank, Some(&live.course))?.spec,
            result.peak_memory.unwrap_or(limit),
        );
        let owner = &self.table.batch_of(rank)?.header.owner;
        let most = self.attempt_context(owner, live, run, &spec, result.cause, self.tx.now).most;
        // Below its limit, it was ended to make room for others, and may well have reached its peak.
        let more = match peak.max(booked) >= limit {
            true => 2.0 * peak.max(limit) as f64,
            false => (1.25 * booked as f64).max(1.05 * peak as f64),
        };
        Ok(Some(more.min(most) as u64).filter(|more| *more > booked && !spec.recovery.at_most_once))
    }

    pub(super) fn log_failed_attempt(
        &mut self,
        rank: Rank,
        attempt: &Attempt,
        result: &JobResult,
    ) -> Result<()> {
        let batch = self.table.batch_of(rank)?;
        let mut remark = Remark::on_batch("attempt-failed", batch.id, &batch.header.owner);
        (remark.event.job, remark.event.attempt) = (Some(batch.job_id(rank)), Some(attempt.number));
        remark.event.taker = Some(attempt.taker.clone());
        remark.because(result.reason.as_deref()).log(self.space)
    }

    fn attempt_context<'a>(
        &self,
        owner: &str,
        live: &Live,
        run: &'a Run,
        spec: &JobSpec,
        cause: Option<Cause>,
        now: Now,
    ) -> AttemptContext<'a> {
        let needs = spec.needs();
        let fitting = || self.takers.iter().filter(|taker| taker.fits(owner, &needs, now));
        let most = |has: &dyn Fn(&Taker) -> f64| match !self.takers.iter().any(|taker| taker.serves(owner)) {
            // Takers that use the plain verbs do not report their resources, so no limit is assumed.
            true => f64::INFINITY,
            false => fitting().map(has).fold(0.0, f64::max),
        };
        AttemptContext {
            taker: &run.attempt.taker,
            started: run.started,
            others_run: !live.runs.is_empty(),
            untried: fitting()
                .filter(|taker| taker.takes(owner, &needs, now))
                .any(|taker| taker.name != run.attempt.taker && live.course.failed_at(&taker.name).is_none()),
            most: match cause {
                Some(Cause::Memory) => {
                    most(&|taker| taker.offer.as_ref().map_or(0, |offer| offer.most_job_memory()) as f64)
                }
                Some(Cause::Time) => most(&|taker| {
                    let allowed =
                        taker.offer.as_ref().and_then(|offer| offer.job_seconds).unwrap_or(f64::INFINITY);
                    let in_a_pilot =
                        taker.offer.as_ref().and_then(|offer| offer.queue.as_ref()?.pilot_seconds);
                    let allowed = allowed.min(in_a_pilot.unwrap_or(allowed));
                    taker.time_left(now).map_or(allowed, |left| left.as_secs_f64().min(allowed))
                }),
                _ => 0.0,
            },
        }
    }

    /// Returns the takers that this result shows to be at fault, each with the reason, and slows down one that may be.
    fn blame(
        &mut self,
        holder: Holder,
        rank: Rank,
        result: &JobResult,
        now: Now,
    ) -> Result<Vec<(Holder, String)>> {
        let says_something = result.cause.is_none_or(|cause| cause.is_own() || cause.is_site_fault());
        if !says_something || self.takers.get(holder).is_none() {
            return Ok(Vec::new());
        }
        let Some(batch) = self.table.batches.at_mut(rank) else { return Ok(Vec::new()) };
        let id = batch.id;
        let blame = &mut batch.runtime_stats_mut(rank).blame;
        let (doubted, at_fault) = (blame.has_doubts(), blame.note(holder, rank, result.cause.is_none()));
        let describe = |(holder, failures)| {
            (holder, format!("it failed {failures} jobs of batch {id} in a row, which other takers run well"))
        };
        let at_fault = at_fault.into_iter().map(describe).collect();
        self.table.ready.changed |= doubted;
        let (blame, similar_jobs) = (&batch.runtime_stats(rank).blame, batch.similar_jobs(rank));
        if !blame.is_suspicious(holder) {
            return Ok(at_fault);
        }
        let long = units::seconds(10.0 * result.run_seconds.unwrap_or(0.0)).max(OUTLASTING);
        let outlasts = |rank: &Rank, live: &Live| {
            let mut holders = live
                .runs
                .iter()
                .filter_map(|run| self.space.leases.holder(Token { rank: *rank, secret: run.secret }));
            live.timing.began + long < now.monotonic && holders.any(|other| !blame.is_failing(other))
        };
        if self.table.live.range(similar_jobs).take(WITNESSES).any(|(rank, live)| outlasts(rank, live)) {
            let until = now.monotonic + self.takers.terms().lease / 8;
            self.table.batch_mut(id)?.runtime_stats_mut(rank).blame.doubt(holder, until);
        }
        Ok(at_fault)
    }

    /// Adds a late report's outputs and resource usage to a job that already ended as cancelled or lost.
    pub fn add_late_outputs(&mut self, token: Token, mut remains: JobResult) -> Result<()> {
        if self.table.status(token.rank) != Some(Status::Done)
            || self.table.sets.ended(Outcome::Succeeded).contains(token.rank)
        {
            return Ok(());
        }
        let Some(mut done) = self.tx.get::<Done>(&job_key(Status::Done, token.rank))? else { return Ok(()) };
        let id = self.table.batch_of(token.rank)?.id;
        let key = result_key(id, done.0);
        let mut finished: Finished = self.tx.require(&key)?;
        let size = encode(&finished)?.len();
        let Finished { last, result, .. } = &mut finished;
        let Some((attempt, _)) = last.as_mut().filter(|(_, secret)| *secret == token.secret) else {
            return Ok(());
        };
        remains.judge();
        remains.store = None;
        remains.files.retain(|_, file| file.kept_at.is_none());
        match result.cause {
            Some(Cause::Cancelled) => {}
            Some(Cause::Lost) if remains.cause != result.cause => {
                let late = remains.reason.as_deref().unwrap_or("exited with code 0");
                attempt.reason = Some(format!("its taker fell silent, and reported too late: {late}"));
            }
            _ => return Ok(()),
        }
        // The fields shown in the tuple must not change, since watchers have already seen them.
        (remains.exit_code, remains.signal, remains.site_job_id, remains.exception) =
            (None, None, None, None);
        (remains.cause, remains.reason) = (result.cause, result.reason.take());
        self.table.grant(self.tx, token.rank, remains.contents())?;
        let bytes = encode(&Finished { result: remains, ..finished })?;
        let growth = bytes.len().saturating_sub(size) as u64;
        self.table.note_bytes(id, growth);
        done.3 += growth;
        self.tx.put_bytes(key, bytes);
        self.tx.put(job_key(Status::Done, token.rank), &done)
    }
}
