//! Stores the changes of a job's record. Every change takes the record out with `take_record`, alters it, and then calls `place`
//! or `finish`.

use super::Attempts;
use crate::effect::{BackgroundTask, Effect, Topic};
use crate::error::Result;
use crate::store::encode;
use crate::table::{
    Batch, Done, Finished, Live, Note, QueueKey, Run, checkpoint_key, job_key, record_attempt, result_key,
};
use crate::tuples::{Change, Rank, Token};
use crate::workflow;
use space_model::job::{Cause, JobResult, Outcome, Status};

impl Attempts<'_, '_> {
    /// Takes a job's record out of the table and the accounts, but not out of the store.
    pub(super) fn detach_record(&mut self, rank: Rank) -> Option<Box<Live>> {
        self.table.unindex(rank).inspect(|live| self.accounting.count_runs(self.table, rank, live, -1))
    }

    pub(super) fn attach_record(&mut self, rank: Rank, live: Box<Live>) -> Result<Status> {
        self.accounting.count_runs(self.table, rank, &live, 1);
        let (status, is_queued) = self.table.index(rank, live)?;
        if is_queued {
            self.takers.reconsider(&[rank].into());
        }
        Ok(status)
    }

    /// Takes a job's record out of memory and the store, so that it can be changed. Passing `queue` saves a lookup.
    pub fn take_record(&mut self, rank: Rank, queue: Option<&QueueKey>) -> Result<Box<Live>> {
        if let Some(live) = self.detach_record(rank) {
            self.tx.delete(live.key(rank));
            return Ok(live);
        }
        let live = self.table.untouched(self.tx, rank)?;
        match queue {
            Some(queue) => self.table.ready.remove(rank, queue),
            None => self.table.ready.remove(rank, &self.table.queue_of(rank, &live)?),
        }
        Ok(live)
    }

    /// Stores and indexes a job's record, and announces the change to waiters and the log.
    pub fn place(&mut self, rank: Rank, live: Box<Live>) -> Result<()> {
        if live.attempts > 0 {
            self.tx.put(live.key(rank), &live)?;
        }
        let (attempts, taker) = (live.attempts, live.taker().map(String::from));
        let status = self.attach_record(rank, live)?;
        self.space.arrived(rank, None);
        Note::Live(rank, status, attempts, taker).log(self.space, Change::Update, 1)
    }

    /// Ends a lease. If a taker holds it, that taker is told to stop the job.
    pub(super) fn revoke(&mut self, token: Token) {
        self.space
            .leases
            .holder(token)
            .into_iter()
            .for_each(|holder| self.takers.order_end(self.table, holder, token));
        self.space.leases.end(token);
    }

    /// Ends an attempt that was taken out of its job's record: revokes its lease, charges it, and enters it into the history.
    pub(super) fn stop_run(&mut self, rank: Rank, mut run: Run, result: &JobResult) -> Result<()> {
        self.revoke(Token { rank, secret: run.secret });
        self.accounting.charge(self.table, rank, &mut run, result, self.tx.now);
        record_attempt(self.tx, rank, &run.attempt, result)
    }

    /// Ends all running attempts of a job, and drops the expired ones that could be revived.
    pub(super) fn supersede(&mut self, rank: Rank, live: &mut Live) -> Result<()> {
        live.lapsed.clear();
        for run in std::mem::take(&mut live.runs) {
            let result = JobResult::failure(Cause::Superseded, "another attempt decided the job");
            self.stop_run(rank, run, &result)?;
        }
        Ok(())
    }

    /// Makes a job DONE after `take_record`. One commit both picks its result and ends its other attempts.
    pub fn finish(&mut self, rank: Rank, live: Box<Live>, ending: Ending) -> Result<()> {
        self.finish_from(rank, live, ending, None)
    }

    /// Gives an untouched job the result of the job that has this id. Returns false if that cannot replace its earlier one.
    pub fn reuse(&mut self, rank: Rank, source: String, mut result: JobResult) -> Result<bool> {
        let live = self.take_record(rank, None)?;
        self.note_outdated(rank, &live, &mut result)?;
        if result.cause.is_some() {
            result.files.clear();
            return self
                .finish(rank, live, Ending { outcome: Outcome::Failed, run: None, result })
                .map(|()| false);
        }
        self.table.sets.reused.insert(rank);
        self.finish_from(rank, live, Ending { outcome: Outcome::Succeeded, run: None, result }, Some(source))
            .map(|()| true)
    }

    fn finish_from(
        &mut self,
        rank: Rank,
        mut live: Box<Live>,
        ending: Ending,
        reused_from: Option<String>,
    ) -> Result<()> {
        let Ending { outcome, run, mut result } = ending;
        if outcome == Outcome::Failed {
            self.note_outdated(rank, &live, &mut result)?;
        }
        self.table.forget_size(rank);
        if let Some(run) = run.as_ref().filter(|_| outcome == Outcome::Failed) {
            self.note_final_failure(rank, &live, &run.attempt.taker, &result)?;
        }
        self.record_kept(rank, run.as_ref().map(|run| run.secret), outcome, &mut result)?;
        self.supersede(rank, &mut live)?;
        let mut last = run.map(|run| (run.attempt, run.secret));
        if let Some((attempt, _)) = &mut last {
            attempt.ended.get_or_insert(self.tx.now.wall);
            if outcome != Outcome::Succeeded {
                record_attempt(self.tx, rank, attempt, &result)?;
            }
        }
        if outcome == Outcome::Succeeded && live.has_checkpoint {
            self.tx.delete(checkpoint_key(rank));
            self.effects.push(Effect::Run(BackgroundTask::FileCollection));
        }
        let batch = self.table.batch_of_mut(rank)?;
        batch.results += 1;
        if batch.workflow().is_some() {
            let has_stored_outputs = &mut batch.runtime_stats_mut(rank).has_stored_outputs;
            *has_stored_outputs =
                Some(result.contents().any(|content| content.hash.is_some())).max(*has_stored_outputs);
        }
        let (id, position, max_fails, ranks) =
            (batch.id, batch.results, batch.header.rare.max_fails, batch.ranks());
        let finished = Finished {
            index: batch.index(rank),
            outcome,
            attempts: live.attempts,
            ended: last.is_none().then_some(self.tx.now.wall),
            last,
            result,
            earlier: live.earlier,
            reused_from,
        };
        let bytes = encode(&finished)?;
        let (taker, exception) = (finished.taker().map(String::from), finished.result.exception.clone());
        let earlier =
            finished.earlier.map(|_| self.tx.get::<Done>(&job_key(Status::Done, rank))).transpose()?;
        let size = bytes.len() as u64;
        let done =
            Done(position, outcome, taker, size + earlier.flatten().map_or(0, |done| done.3), exception);
        self.tx.put_bytes(result_key(id, position), bytes);
        self.tx.put(job_key(Status::Done, rank), &done)?;
        self.table.note_bytes(id, size);
        self.table.grant(self.tx, rank, finished.result.contents())?;
        self.table.sets.finish(rank, outcome, finished.taker(), done.4);
        if self.table.sets.missed.remove(rank) && outcome == Outcome::Succeeded {
            self.table.sets.to_key.insert(rank);
        }
        self.reviews.note_change(self.table, id, rank..=rank);
        self.effects.extend([Topic::Job(rank), Topic::Results(id)].map(|topic| Effect::Wake(topic..=topic)));
        self.space.arrived(rank, None);
        Note::Results(id, position).log(self.space, Change::Update, 1)?;
        if !self.space.log.is_off {
            self.digests.add_result(self.table, self.tx, id, &finished)?;
        }
        self.count_finished(id, 1)?;
        let failed =
            || self.table.batches.get(&id).map_or(0, |batch| workflow::count_failed(self.table, batch));
        if let Some(most) = max_fails.filter(|most| outcome == Outcome::Failed && failed() >= *most) {
            let reason = format!(
                "the batch was stopped at its limit of {most} failed job{}",
                if most == 1 { "" } else { "s" }
            );
            self.end_all(id, crate::table::run(ranks), Outcome::Skipped, reason)?;
        }
        Ok(())
    }

    /// Counts jobs of a batch as finished. After the last one of a closed batch, its retention starts.
    pub fn count_finished(&mut self, id: u64, count: u64) -> Result<()> {
        let batch = self.table.batch_mut(id)?;
        batch.unfinished -= count;
        if batch.is_finished() {
            batch.header.finished = Some(self.tx.now.wall);
            self.tx.put(Batch::key(id), &batch.header)?;
            self.retention.schedule(self.table, id, self.tx)?;
            self.table.batches.shrink(id);
            self.digests.forget(id);
            self.webhook_outbox.note_finished(id);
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
