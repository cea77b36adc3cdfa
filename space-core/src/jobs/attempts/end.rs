//! Ends an attempt, decides what happens to its job, and updates the evidence on its taker.

use super::doubts::may_be_doubted;
use super::lifecycle::Ending;
use super::verdict::{AttemptContext, Next};
use crate::error::{Result, damaged};
use crate::jobs::Jobs;
use crate::jobs::history::Remark;
use crate::jobs::records::{Done, Doubted, Finished, Live, Run, checkpoint_key, job_key, result_key};
use crate::jobs::takers::Taker;
use crate::space::{Holder, Rank, Space, Token};
use crate::store::{Now, Tx, encode};
use space_model::job::{Attempt, Cause, JobResult, Outcome, Status};
use space_model::spec::JobSpec;
use space_model::units;
use std::sync::Arc;
use std::time::Duration;

/// A job is evidence against another taker once it has run for this long, and ten times as long as that taker's failure took.
const OUTLASTING: Duration = Duration::from_millis(30);
/// The most unfinished jobs that are searched for such evidence.
const WITNESSES: usize = 1024;

impl Jobs {
    /// Ends an attempt without a result, if it is still under way.
    pub(in crate::jobs) fn give_up(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        token: Token,
        cause: Cause,
    ) -> Result<()> {
        let Some(run) = self.run_of(token) else { return Ok(()) };
        let what = if cause == Cause::Lost { "died or fell silent" } else { "let go of it" };
        let result = JobResult::failure(cause, format!("its taker {} {what}", run.attempt.taker));
        self.end_attempt(tx, space, token, result, cause == Cause::Lost)
    }

    /// Ends a running attempt, and perhaps its job. With `lapsed`, its lease has expired and it may still be revived.
    pub(in crate::jobs) fn end_attempt(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        token: Token,
        mut result: JobResult,
        lapsed: bool,
    ) -> Result<()> {
        let (rank, holder) = (token.rank, space.leases.holder(token));
        let mut live = self.take_record(tx, rank, None)?;
        let position = live.runs.iter().position(|run| run.secret == token.secret);
        let mut run = live.runs.remove(position.ok_or_else(|| damaged("a lease has no attempt"))?);
        space.leases.end(token);
        if let Some(uploaded) = run.uploaded.clone().filter(|_| !lapsed) {
            (result.stdout, result.stderr) =
                (result.stdout.or(uploaded.stdout), result.stderr.or(uploaded.stderr));
            result.files.extend(uploaded.files);
        }
        result.judge();
        run.attempt.site_job_id = result.site_job_id.take().or(run.attempt.site_job_id);
        let (mut next, mut is_doubtful) = (Next::Done, false);
        if result.cause.is_some() {
            let mut spec = self.describe(tx, rank, Some(&live.course))?.spec;
            spec.judge(&mut result, |_| false);
            self.charge(rank, &mut run, &result, tx.now);
            self.add_redundancy(&mut spec, rank, (run.charge.site(&run.attempt.taker), holder), tx.now);
            let attempt_context = self.attempt_context(
                &self.batch_of(rank)?.header.owner,
                &live,
                &run,
                &spec,
                result.cause,
                tx.now,
            );
            next = live.course.decide(&spec, &mut result, &attempt_context);
            if let Some(holder) =
                holder.filter(|_| result.cause == Some(Cause::Released) && next != Next::Done)
            {
                let job = (&*self.batch_of(rank)?.header.owner, spec.needs());
                next = self.after_hand_back(job, (holder, &run), &mut live, &mut result, tx.now);
            }
            is_doubtful = next == Next::Done && may_be_doubted(&spec, &live.course, &result);
            live.copies = live.course.copies(&spec);
        } else {
            self.charge(rank, &mut run, &result, tx.now);
        }
        // An attempt that resumed from a checkpoint ran only part of the job, so its run time is not learned.
        if result.cause.is_none() && run.attempt.resumed_from.is_none() {
            self.learn(rank, holder, result.run_seconds.unwrap_or_else(|| run.elapsed(tx.now)));
        }
        if let Some(holder) = holder {
            self.blame(space, holder, rank, &result, tx.now)?;
            self.update_track_record(space, (holder, rank), (&live.course, &result), tx.now)?;
        }
        let pause = match next {
            Next::Done if is_doubtful => {
                let origin = holder.map(|holder| (holder, tx.now.monotonic));
                return self.fail_unless_doubted(tx, space, (rank, live), Doubted { run, result, origin });
            }
            Next::Done => {
                if let Some(name) = self
                    .batch_of(rank)?
                    .must_raise(rank)
                    .filter(|name| result.exception.as_deref() != Some(name))
                {
                    result.fail(
                        Cause::Exception,
                        format!("the last round of its repeat has not ended with {name}"),
                    );
                }
                let outcome = if result.cause.is_none() { Outcome::Succeeded } else { Outcome::Failed };
                return self.finish(tx, space, rank, live, Ending { outcome, run: Some(run), result });
            }
            Next::Switch => {
                self.supersede(tx, space, rank, &mut live)?;
                tx.delete(checkpoint_key(rank));
                Duration::ZERO
            }
            Next::Again(pause) => pause,
        };
        if result.cause != Some(Cause::Released) {
            self.log_failed_attempt(space, rank, &run.attempt, &result)?;
        }
        if result.cause == Some(Cause::Released) && !run.started && run.attempt.number == live.attempts {
            live.attempts -= 1;
        } else if Self::kept_attempts(live.attempts).contains(&run.attempt.number) {
            Self::record_attempt(tx, rank, &run.attempt, &result)?;
        }
        if live.course.changes_description() {
            let mut needs = self.describe(tx, rank, Some(&live.course))?.spec.needs();
            needs.least_time = live.course.least_time;
            live.course.needs = Some(Arc::new(needs));
        }
        live.lapsed.extend(lapsed.then_some(run));
        live.timing.straggles = false;
        live.timing.due = live.timing.due.filter(|_| live.pause.is_some() || !live.runs.is_empty());
        live.timing.avoid_until = tx.now.monotonic + pause + self.terms.lease;
        if !pause.is_zero() {
            live.pause = Some((tx.now.wall.saturating_add(pause).unwrap_or(jiff::Timestamp::MAX), pause));
            live.timing.due = Some(tx.now.monotonic + pause);
        }
        self.place(tx, space, rank, live)
    }

    pub(super) fn log_failed_attempt(
        &self,
        space: &mut Space,
        rank: Rank,
        attempt: &Attempt,
        result: &JobResult,
    ) -> Result<()> {
        let batch = self.batch_of(rank)?;
        let mut remark = Remark::on_batch("attempt-failed", batch.id, &batch.header.owner);
        (remark.event.job, remark.event.attempt) = (Some(batch.job_id(rank)), Some(attempt.number));
        remark.event.taker = Some(attempt.taker.clone());
        remark.because(result.reason.as_deref()).log(space)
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
        let fitting = || self.takers.all.values().filter(|taker| taker.fits(owner, &needs, now));
        let most =
            |has: &dyn Fn(&Taker) -> f64| match !self.takers.all.values().any(|taker| taker.serves(owner)) {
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
                    most(&|taker| {
                        taker.offer.as_ref().map_or(0, |offer| {
                            offer.resources.memory.min(offer.job_memory.unwrap_or(u64::MAX))
                        }) as f64
                    })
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

    /// Quarantines the takers that this result shows to be at fault, and slows down one that may be.
    fn blame(
        &mut self,
        space: &mut Space,
        holder: Holder,
        rank: Rank,
        result: &JobResult,
        now: Now,
    ) -> Result<()> {
        let says_something = result.cause.is_none_or(|cause| cause.is_own() || cause.is_site_fault());
        if !says_something || !self.takers.all.contains_key(&holder) {
            return Ok(());
        }
        let Some(batch) = self.batches.at_mut(rank) else { return Ok(()) };
        let id = batch.id;
        let blame = &mut batch.runtime_stats_mut(rank).blame;
        let (doubted, at_fault) = (blame.has_doubts(), blame.note(holder, rank, result.cause.is_none()));
        let owner = &batch.header.owner;
        let aside = self.takers.all.get_mut(&holder).and_then(|taker| taker.aside.get_mut(owner));
        aside.filter(|_| result.cause.is_none()).into_iter().for_each(|aside| aside.times = 0);
        for (holder, failures) in at_fault {
            let reason =
                format!("it failed {failures} jobs of batch {id} in a row, which other takers run well");
            if let Some(taker) = self.takers.all.get_mut(&holder)
                && taker.set_aside(owner, &reason, &self.terms, now)
            {
                let mut remark = Remark::on_batch("taker-set-aside", id, owner).because(Some(&reason));
                remark.event.taker = Some(taker.name.clone());
                remark.log(space)?;
            }
        }
        self.ready.changed |= doubted;
        let (blame, similar_jobs) = (&batch.runtime_stats(rank).blame, batch.similar_jobs(rank));
        if !blame.is_suspicious(holder) {
            return Ok(());
        }
        let long = units::seconds(10.0 * result.run_seconds.unwrap_or(0.0)).max(OUTLASTING);
        let outlasts = |rank: &Rank, live: &Live| {
            let mut holders = live
                .runs
                .iter()
                .filter_map(|run| space.leases.holder(Token { rank: *rank, secret: run.secret }));
            live.timing.began + long < now.monotonic && holders.any(|other| !blame.is_failing(other))
        };
        if self.live.range(similar_jobs).take(WITNESSES).any(|(rank, live)| outlasts(rank, live)) {
            let until = now.monotonic + self.terms.lease / 8;
            self.batch_mut(id)?.runtime_stats_mut(rank).blame.doubt(holder, until);
        }
        Ok(())
    }

    /// Adds a late report's outputs and resource usage to a job that already ended as cancelled or lost.
    pub(in crate::jobs) fn add_late_outputs(
        &mut self,
        tx: &mut Tx<'_>,
        token: Token,
        mut remains: JobResult,
    ) -> Result<()> {
        if self.status(token.rank) != Some(Status::Done)
            || self.sets.ended(Outcome::Succeeded).contains(token.rank)
        {
            return Ok(());
        }
        let Some(mut done) = tx.get::<Done>(&job_key(Status::Done, token.rank))? else { return Ok(()) };
        let id = self.batch_of(token.rank)?.id;
        let key = result_key(id, done.0);
        let mut finished: Finished = tx.require(&key)?;
        let size = encode(&finished)?.len();
        let Finished { last, result, .. } = &mut finished;
        let Some((attempt, _)) = last.as_mut().filter(|(_, secret)| *secret == token.secret) else {
            return Ok(());
        };
        remains.judge();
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
        self.grant(tx, token.rank, remains.contents())?;
        let bytes = encode(&Finished { result: remains, ..finished })?;
        let growth = bytes.len().saturating_sub(size) as u64;
        self.note_bytes(id, growth);
        done.3 += growth;
        tx.put_bytes(key, bytes);
        tx.put(job_key(Status::Done, token.rank), &done)
    }
}
