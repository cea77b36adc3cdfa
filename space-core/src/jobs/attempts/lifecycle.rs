//! Stores a job's record, and derives its Status, queue and timer from it. Every change takes the record out with
//! `lift`, alters it, and then calls `place` or `finish`.

use crate::error::{Result, damaged};
use crate::jobs::batch::Batch;
use crate::jobs::ready::QueueKey;
use crate::jobs::records::{
    Done, Finished, Live, Note, Run, attempt_key, checkpoint_key, job_key, result_key,
};
use crate::jobs::{Jobs, Topic};
use crate::space::{Change, Event, Rank, Ranks, Space, Token};
use crate::store::{Tx, encode};
use space_model::job::{Attempt, Cause, JobResult, Outcome, Status, end_of};
use space_model::limits;
use space_model::spec::Needs;
use std::sync::Arc;

/// Copies the cause and reason of a result into an attempt's record.
pub fn tell(attempt: &mut Attempt, result: &JobResult) {
    attempt.cause = result.cause;
    attempt.reason = attempt.reason.take().or_else(|| result.reason.clone());
    attempt.exception.clone_from(&result.exception);
    if result.cause.is_some() {
        let inline = result.stderr.as_ref().and_then(|stderr| stderr.data.as_deref());
        attempt.stderr_end = inline.and_then(end_of).or_else(|| result.stderr_end.clone());
    }
}

fn queue(batch: &Batch, needs: &Arc<Needs>, spare: bool) -> QueueKey {
    QueueKey { spare, owner: batch.header.owner.as_str().into(), needs: needs.clone() }
}

impl Jobs {
    pub(in crate::jobs) fn log(space: &mut Space, change: Change, count: u64, note: &Note) -> Result<()> {
        if count > 0 && !space.log.is_off {
            space.log.append(Event::Others(change, count, encode(note)?));
        }
        Ok(())
    }

    /// Puts untouched jobs of one batch into their queues.
    pub(in crate::jobs) fn enqueue(&mut self, batch: u64, ranks: &Ranks) {
        let Some(batch) = self.batches.get_mut(&batch) else { return };
        let ranks = ranks - &self.sets.awaiting_inputs;
        for number in 0..batch.needs.len() {
            let (needs, group) = &batch.needs[number];
            if let Some(ranks) = Some(group & &ranks).filter(|ranks| !ranks.is_empty()) {
                let queue = queue(batch, needs, false);
                batch.note_ready(&queue, &ranks);
                self.ready.insert(queue, &ranks);
            }
        }
    }

    pub(super) fn queue_of(&self, rank: Rank, live: &Live) -> Result<QueueKey> {
        let batch = self.batch_of(rank)?;
        let of_batch = || batch.needs.iter().find(|(_, ranks)| ranks.contains(rank)).map(|(needs, _)| needs);
        let needs =
            live.course.needs.as_ref().or_else(of_batch).ok_or_else(|| damaged("a job has no needs"))?;
        Ok(queue(batch, needs, live.timing.straggles))
    }

    /// Builds the record for a job that has none. After a rerun, attempt numbers continue from the earlier result.
    pub(in crate::jobs) fn untouched(&self, tx: &Tx<'_>, rank: Rank) -> Result<Box<Live>> {
        let (batch, mut live) = (self.batch_of(rank)?, Box::<Live>::default());
        if batch.reopened.contains(rank)
            && let Some(Done(position, ..)) = tx.get(&job_key(Status::Done, rank))?
        {
            let earlier: Finished = tx.require(&result_key(batch.id, position))?;
            (live.attempts, live.earlier) = (earlier.attempts, Some(position));
        }
        Ok(live)
    }

    /// Removes a job's record from memory and from its queue and timer, but not from the store.
    pub(super) fn unindex(&mut self, rank: Rank) -> Option<Box<Live>> {
        let mut live = self.live.remove(&rank)?;
        self.count_runs(rank, &live, -1);
        live.timing.due.map(|due| self.timers.remove(&(due, rank)));
        live.queue.take().into_iter().for_each(|queue| self.ready.remove(rank, &queue));
        live.taker().into_iter().for_each(|taker| self.sets.set_taker(rank, taker, false));
        Some(live)
    }

    /// Derives a job's Status, its place in a queue and its timer from its record.
    pub(in crate::jobs) fn index(&mut self, rank: Rank, mut live: Box<Live>) -> Result<Status> {
        let waits = live.pause.is_some() || self.sets.held.contains(rank) || self.sets.blocked.contains(rank);
        let status = match (live.runs.is_empty(), waits) {
            (false, _) => Status::Submitted,
            (true, true) => Status::Waiting,
            (true, false) => Status::New,
        };
        self.sets.place(rank, status, live.taker(), live.runs.iter().any(|run| run.started));
        if !waits && live.has_room() && !self.sets.awaiting_inputs.contains(rank) {
            let (queue, ranks) = (self.queue_of(rank, &live)?, [rank].into());
            self.batch_of_mut(rank)?.note_ready(&queue, &ranks);
            self.ready.insert(live.queue.insert(queue).clone(), &ranks);
            self.reconsider(&ranks);
        }
        self.timers.extend(live.timing.due.map(|due| (due, rank)));
        self.count_runs(rank, &live, 1);
        if live.attempts > 0 {
            self.live.insert(rank, live);
        }
        Ok(status)
    }

    /// Takes a job's record out of memory and the store, so that it can be changed. Passing `queue` saves a lookup.
    pub(in crate::jobs) fn take_record(
        &mut self,
        tx: &mut Tx<'_>,
        rank: Rank,
        queue: Option<&QueueKey>,
    ) -> Result<Box<Live>> {
        if let Some(live) = self.unindex(rank) {
            tx.delete(live.key(rank));
            return Ok(live);
        }
        let live = self.untouched(tx, rank)?;
        match queue {
            Some(queue) => self.ready.remove(rank, queue),
            None => self.ready.remove(rank, &self.queue_of(rank, &live)?),
        }
        Ok(live)
    }

    /// Stores and indexes a job's record, and announces the change to waiters and the log.
    pub(in crate::jobs) fn place(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        rank: Rank,
        live: Box<Live>,
    ) -> Result<()> {
        if live.attempts > 0 {
            tx.put(live.key(rank), &live)?;
        }
        let (attempts, taker) = (live.attempts, live.taker().map(String::from));
        let status = self.index(rank, live)?;
        space.arrived(rank, None);
        Self::log(space, Change::Update, 1, &Note::Live(rank, status, attempts, taker))
    }

    pub(in crate::jobs) fn run_of(&self, token: Token) -> Option<&Run> {
        self.live.get(&token.rank)?.runs.iter().find(|run| run.secret == token.secret)
    }

    /// Changes a running attempt in place. The change must not affect anything that `index` derives.
    pub(in crate::jobs) fn amend(
        &mut self,
        tx: &mut Tx<'_>,
        token: Token,
        change: impl FnOnce(&mut Run) -> Result<()>,
    ) -> Result<()> {
        let missing = || damaged("a lease has no attempt");
        let live = self.live.get_mut(&token.rank).ok_or_else(missing)?;
        change(live.runs.iter_mut().find(|run| run.secret == token.secret).ok_or_else(missing)?)?;
        tx.put(live.key(token.rank), live)
    }

    /// Stores an attempt that did not succeed, for the job's history.
    pub(super) fn record_attempt(
        tx: &mut Tx<'_>,
        rank: Rank,
        attempt: &Attempt,
        result: &JobResult,
    ) -> Result<()> {
        let mut attempt = attempt.clone();
        attempt.ended.get_or_insert(tx.now.wall);
        tell(&mut attempt, result);
        tx.put(attempt_key(rank, attempt.number), &attempt)
    }

    /// The numbers of the attempts that a job's history keeps.
    pub(in crate::jobs) fn kept_attempts(attempts: u32) -> std::ops::RangeInclusive<u32> {
        attempts.saturating_sub(limits::ATTEMPTS_KEPT as u32) + 1..=attempts
    }

    /// Ends a lease. If a taker holds it, that taker is told to stop the job.
    pub(in crate::jobs) fn revoke(&mut self, space: &mut Space, token: Token) {
        space.leases.holder(token).into_iter().for_each(|holder| self.takers.order_end(holder, token));
        space.leases.end(token);
    }

    /// Ends all running attempts of a job, and drops the expired ones that could be revived.
    pub(super) fn supersede(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        rank: Rank,
        live: &mut Live,
    ) -> Result<()> {
        live.lapsed.clear();
        for mut run in std::mem::take(&mut live.runs) {
            let result = JobResult::failure(Cause::Superseded, "another attempt decided the job");
            self.revoke(space, Token { rank, secret: run.secret });
            self.charge(rank, &mut run, &result, tx.now);
            Self::record_attempt(tx, rank, &run.attempt, &result)?;
        }
        Ok(())
    }

    /// Makes a job DONE after `lift`. One commit both picks its result and ends its other attempts.
    pub(in crate::jobs) fn finish(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        rank: Rank,
        mut live: Box<Live>,
        ending: Ending,
    ) -> Result<()> {
        let Ending { outcome, run, result } = ending;
        self.supersede(tx, space, rank, &mut live)?;
        let mut last = run.map(|run| (run.attempt, run.secret));
        if let Some((attempt, _)) = &mut last {
            attempt.ended.get_or_insert(tx.now.wall);
            if outcome != Outcome::Succeeded {
                Self::record_attempt(tx, rank, attempt, &result)?;
            }
        }
        if outcome == Outcome::Succeeded && live.has_checkpoint {
            tx.delete(checkpoint_key(rank));
            self.has_garbage = true;
        }
        let batch = self.batch_of_mut(rank)?;
        batch.results += 1;
        let (id, position, max_fails, ranks) =
            (batch.id, batch.results, batch.header.max_fails, batch.ranks());
        let finished = Finished {
            index: batch.index(rank),
            outcome,
            attempts: live.attempts,
            ended: last.is_none().then_some(tx.now.wall),
            last,
            result,
            earlier: live.earlier,
        };
        let bytes = encode(&finished)?;
        let (taker, exception) = (finished.taker().map(String::from), finished.result.exception.clone());
        let earlier = finished.earlier.map(|_| tx.get::<Done>(&job_key(Status::Done, rank))).transpose()?;
        let size = bytes.len() as u64;
        let done =
            Done(position, outcome, taker, size + earlier.flatten().map_or(0, |done| done.3), exception);
        tx.put_bytes(result_key(id, position), bytes);
        tx.put(job_key(Status::Done, rank), &done)?;
        self.note_bytes(id, size);
        self.grant(tx, rank, finished.result.contents())?;
        self.sets.finish(rank, outcome, finished.taker(), done.4);
        self.note_change(id, rank..=rank);
        self.signals.extend([Topic::Job(rank), Topic::Results(id)].map(|topic| topic..=topic));
        space.arrived(rank, None);
        Self::log(space, Change::Update, 1, &Note::Results(id, position))?;
        if !space.log.is_off {
            self.digest_result(tx, id, &finished)?;
        }
        self.count_finished(tx, id, 1)?;
        let failed = || self.batches.get(&id).map_or(0, |batch| self.count_failed(batch));
        if let Some(most) = max_fails.filter(|most| outcome == Outcome::Failed && failed() >= *most) {
            let reason = format!(
                "the batch was stopped at its limit of {most} failed job{}",
                if most == 1 { "" } else { "s" }
            );
            self.end_all(tx, space, id, crate::jobs::run(ranks), Outcome::Skipped, reason)?;
        }
        Ok(())
    }
}

/// How a job ends, and the attempt that gives its result.
pub struct Ending {
    pub outcome: Outcome,
    pub run: Option<Run>,
    pub result: JobResult,
}
