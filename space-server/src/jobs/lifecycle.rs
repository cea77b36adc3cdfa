//! The steps between NEW, SUBMITTED and DONE.

use super::ready::QueueKey;
use super::records::{Bulk, Done, Finished, Hidden, Holding, Live, Note, hidden_key, job_key, result_key};
use super::{Jobs, Selection, Topic, run};
use crate::error::{Result, damaged, refuse};
use crate::space::{Change, Event, Rank, Space, Token};
use crate::store::{Key, Table, Tx, encode};
use space_model::job::{Attempt, Cause, Completion, JobResult, Outcome, Status};
use space_model::limits;
use std::sync::Arc;
use std::time::Duration;

impl Jobs {
    /// Tells the taker that holds the lease, if one does, to end its job.
    fn order_end(&mut self, space: &Space, token: Token) {
        if let Some(holder) = space.leases.holder(token) {
            self.takers.order_end(holder, token);
        }
    }

    pub(super) fn log(space: &mut Space, change: Change, count: u64, note: &Note) -> Result<()> {
        if count > 0 {
            space.log.append(Event::Others(change, count, encode(note)?));
        }
        Ok(())
    }

    /// Takes a job's record out of its partition.
    fn lift(&mut self, tx: &mut Tx<'_>, rank: Rank) -> Live {
        let live = self.live.remove(&rank);
        live.iter().for_each(|live| tx.delete(job_key(live.status(), rank)));
        live.unwrap_or_default()
    }

    /// Puts a job's record into the partition of its new Status, and announces that.
    fn place(&mut self, tx: &mut Tx<'_>, space: &mut Space, rank: Rank, live: Live) -> Result<()> {
        Self::log(
            space,
            Change::Update,
            1,
            &Note::Live(rank, live.attempts, live.taker().map(String::from)),
        )?;
        space.arrived(rank, None);
        if live.attempts > 0 {
            tx.put(job_key(live.status(), rank), &live)?;
            self.live.insert(rank, live);
        }
        Ok(())
    }

    /// Changes the record of a SUBMITTED job without changing its Status.
    pub(super) fn amend(
        &mut self,
        tx: &mut Tx<'_>,
        rank: Rank,
        change: impl FnOnce(&mut Live) -> Result<()>,
    ) -> Result<()> {
        let live = self.live.get_mut(&rank).ok_or_else(|| damaged("a lease has no job"))?;
        change(live)?;
        tx.put(job_key(live.status(), rank), live)
    }

    /// Starts an attempt at a NEW job, and returns its number. The caller grants the lease.
    pub(super) fn submit(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        token: Token,
        taker: &str,
        holding: Holding,
        queue: Option<&QueueKey>,
    ) -> Result<u32> {
        let mut live = self.lift(tx, token.rank);
        let mut attempt = Attempt::default();
        (attempt.number, attempt.taker, attempt.taken) = (live.attempts + 1, taker.into(), tx.now.wall);
        live.history.push(attempt);
        live.history.drain(..live.history.len().saturating_sub(limits::ATTEMPTS_KEPT));
        // Only takers that use the exchange say when a job starts.
        live.started = matches!(holding, Holding::Alone(_));
        (live.attempts, live.secret, live.holding) = (live.attempts + 1, token.secret, Some(holding));
        self.ready.remove(token.rank, queue);
        self.sets.submit(token.rank, taker, live.started);
        let number = live.attempts;
        self.place(tx, space, token.rank, live)?;
        Ok(number)
    }

    /// Makes a lapsed attempt current again, unless another has followed it. The caller grants the lease.
    pub(super) fn revive(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        token: Token,
        incarnation: &str,
    ) -> Result<bool> {
        let lapsed = |live: &Live| {
            live.secret == token.secret
                && live.history.last().is_some_and(|last| last.cause == Some(Cause::Lost))
        };
        if !self.live.get(&token.rank).is_some_and(lapsed) {
            return Ok(false);
        }
        let mut live = self.lift(tx, token.rank);
        live.holding = Some(Holding::Incarnation(incarnation.into()));
        if let Some(last) = live.history.last_mut() {
            (last.cause, last.ended) = (None, None);
            self.sets.submit(token.rank, &last.taker, live.started);
        }
        self.ready.remove(token.rank, None);
        self.place(tx, space, token.rank, live)?;
        Ok(true)
    }

    /// Ends the current attempt without a result, and makes the job NEW again.
    pub(super) fn requeue(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        token: Token,
        cause: Cause,
    ) -> Result<()> {
        let rank = token.rank;
        space.leases.end(token);
        let mut live = self.lift(tx, rank);
        self.sets.requeue(rank, live.taker().unwrap_or_default());
        (live.holding, live.uploaded) = (None, None);
        if cause == Cause::Released && !live.started {
            live.history.pop();
            (live.attempts, live.secret) = (live.attempts.saturating_sub(1), 0);
        } else if let Some(last) = live.history.last_mut() {
            (last.cause, last.ended) = (Some(cause), Some(tx.now.wall));
        }
        let needs = Arc::new(self.describe(tx, rank)?.spec.needs());
        let owner = self.batch_of(rank)?.header.owner.clone();
        self.ready.insert(&owner, needs, rank..=rank);
        self.place(tx, space, rank, live)
    }

    /// Turns a touched job DONE. This one commit picks its result and ends its lease.
    pub(super) fn finish(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        rank: Rank,
        mut result: JobResult,
    ) -> Result<()> {
        let mut live = self.lift(tx, rank);
        if let Some(uploaded) = live.uploaded.take() {
            (result.stdout, result.stderr) =
                (result.stdout.or(uploaded.stdout), result.stderr.or(uploaded.stderr));
            result.files.extend(uploaded.files);
        }
        result.judge();
        let outcome = match result.cause {
            None => Outcome::Succeeded,
            Some(Cause::Cancelled) => Outcome::Cancelled,
            Some(_) => Outcome::Failed,
        };
        let secret = live.holding.is_some().then_some(live.secret);
        match live.history.last_mut().filter(|_| secret.is_some()) {
            Some(last) => {
                (last.cause, last.ended) = (result.cause, Some(tx.now.wall));
                last.site_id = result.site_id.take().or(last.site_id.take());
                space.leases.end(Token { rank, secret: live.secret });
            }
            None => self.ready.remove(rank, None),
        }
        let batch = self.batch_of_mut(rank)?;
        batch.results += 1;
        if let Some(seconds) = result.run_seconds {
            batch.mean_seconds =
                Some(batch.mean_seconds.map_or(seconds, |mean| mean + (seconds - mean) / 8.0));
        }
        let (id, position) = (batch.id, batch.results);
        let finished = Finished {
            index: batch.index(rank),
            outcome,
            attempts: live.attempts,
            history: live.history,
            secret,
            result,
        };
        tx.put(result_key(id, position), &finished)?;
        tx.put(job_key(Status::Done, rank), &Done(position, outcome, finished.taker().map(String::from)))?;
        self.sets.finish(rank, outcome, finished.taker());
        self.signals.extend([Topic::Job(rank), Topic::Results(id)].map(|topic| topic..=topic));
        space.arrived(rank, None);
        Self::log(space, Change::Update, 1, &Note::Results(id, position))
    }

    /// Adds what a cancelled job wrote and used to its result, once its taker has ended it.
    pub(super) fn add_remains(
        &mut self,
        tx: &mut Tx<'_>,
        token: Token,
        mut remains: JobResult,
    ) -> Result<()> {
        if let Some(Done(position, Outcome::Cancelled, _)) = tx.get(&job_key(Status::Done, token.rank))? {
            let key = result_key(self.batch_of(token.rank)?.id, position);
            let mut finished: Finished = tx.require(&key)?;
            if finished.secret == Some(token.secret) {
                // The tuple must read as it did, since watchers have seen it.
                (remains.exit_code, remains.signal, remains.site_id) = (None, None, None);
                (remains.cause, remains.reason) = (finished.result.cause, finished.result.reason);
                finished.result = remains;
                tx.put(key, &finished)?;
            }
        }
        Ok(())
    }

    /// Cancels the selected jobs that are not DONE, and returns how many those were. The
    /// untouched ones, however many, take one record.
    pub fn cancel(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        selection: &Selection,
        caller: &str,
    ) -> Result<u64> {
        if selection.ranks.is_empty() {
            return Ok(0);
        }
        let reason = format!("cancelled by {caller}");
        let touched: Vec<Token> = self
            .live
            .range(selection.ranks.clone())
            .map(|(rank, live)| Token { rank: *rank, secret: live.secret })
            .collect();
        for token in &touched {
            self.order_end(space, *token);
            let mut result = JobResult::default();
            result.fail(Cause::Cancelled, &reason);
            self.finish(tx, space, token.rank, result)?;
        }
        let mut ranks = run(selection.ranks.clone()) & self.sets.with(Status::New);
        let count = ranks.len();
        if count > 0 {
            ranks.optimize();
            self.ready.remove_all(&ranks);
            self.sets.finish_all(&ranks, Outcome::Cancelled);
            space.all_arrived(ranks.clone());
            let (first, last) = selection.ranks.clone().into_inner();
            let results = Topic::Results(selection.batch);
            self.signals.extend([Topic::Job(first)..=Topic::Job(last), results..=results]);
            let batch = self.batch_of_mut(first)?;
            let (position, bulk) = (batch.results + 1, Bulk { ranks, outcome: Outcome::Cancelled, reason });
            tx.put(Key::new(Table::Bulk).number(batch.id).number(position), &bulk)?;
            batch.results += count;
            batch.bulks.insert(position, bulk);
            Self::log(space, Change::Update, count, &Note::Results(selection.batch, position))?;
        }
        Ok(count + touched.len() as u64)
    }

    /// A plain take. A NEW job is always leased; a DONE one is only hidden from templates.
    pub fn take(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        rank: Rank,
        taker: &str,
        term: Option<Duration>,
    ) -> Result<Option<(Token, Duration)>> {
        let token = space.leases.mint(rank);
        let term = if self.status(rank) == Some(Status::New) {
            let term = term.unwrap_or(self.lease);
            self.submit(tx, space, token, taker, Holding::Alone(term), None)?;
            Some(term)
        } else {
            self.hide(tx, space, rank, term.map(|term| (token.secret, term)))?;
            term
        };
        Ok(term.inspect(|term| space.leases.grant_alone(token, *term, tx.now)).map(|term| (token, term)))
    }

    fn hide(&mut self, tx: &mut Tx<'_>, space: &mut Space, rank: Rank, lease: Hidden) -> Result<()> {
        tx.put(hidden_key(rank), &lease)?;
        self.sets.hidden.insert(rank);
        space.departed(rank);
        let (batch, position) = self.position(tx, rank)?;
        Self::log(
            space,
            if lease.is_some() { Change::Lease } else { Change::Take },
            1,
            &Note::Results(batch, position),
        )
    }

    /// Ends a lease on a job without a result.
    pub fn release(&mut self, tx: &mut Tx<'_>, space: &mut Space, token: Token, cause: Cause) -> Result<()> {
        if self.status(token.rank) != Some(Status::Done) {
            self.order_end(space, token);
            return self.requeue(tx, space, token, cause);
        }
        space.leases.end(token);
        tx.delete(hidden_key(token.rank));
        self.sets.hidden.remove(token.rank);
        space.arrived(token.rank, None);
        let (batch, position) = self.position(tx, token.rank)?;
        Self::log(space, Change::Release, 1, &Note::Results(batch, position))
    }

    pub fn set_term(&mut self, tx: &mut Tx<'_>, token: Token, term: Duration) -> Result<()> {
        if self.status(token.rank) == Some(Status::Done) {
            return tx.put(hidden_key(token.rank), &Some((token.secret, term)));
        }
        self.amend(tx, token.rank, |live| {
            if let Some(Holding::Alone(old)) = &mut live.holding {
                *old = term;
            }
            Ok(())
        })
    }

    /// Refuses a completion that does not suit the leased tuple, before anything changes.
    pub fn admit_completion(
        &mut self,
        tx: &Tx<'_>,
        rank: Rank,
        completion: Option<&Completion>,
    ) -> Result<()> {
        let completion = match (self.status(rank) == Some(Status::Submitted), completion) {
            (true, Some(completion)) => completion,
            (true, None) => refuse!(
                Invalid,
                "a job is completed with its result: {{\"exit_code\":0}} as JSON, or a <Job> with Status DONE"
            ),
            (false, Some(_)) => refuse!(Invalid, "this lease is not on a running job, so it takes no result"),
            (false, None) => return Ok(()),
        };
        let job = self.view(tx, rank)?.info;
        if completion.job.as_ref().is_some_and(|id| *id != job.id) {
            refuse!(Invalid, "this lease is on job {}, and cannot finish another", job.id);
        }
        let renamed = completion.taker.as_ref().filter(|name| Some(*name) != job.taker.as_ref());
        renamed.map_or(Ok(()), |name| self.admit_taker_name(name))
    }

    /// Nobody may pass a result off as that of a connected taker.
    pub fn admit_taker_name(&self, name: &str) -> Result<()> {
        if self.takers.all.values().any(|taker| taker.name == name) {
            refuse!(Conflict, "\"{name}\" is the name of a connected taker; use another");
        }
        Ok(())
    }

    pub fn complete(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        token: Token,
        completion: Option<Completion>,
    ) -> Result<()> {
        let Some(Completion { taker, result, .. }) = completion else {
            space.leases.end(token);
            return self.hide(tx, space, token.rank, None);
        };
        self.order_end(space, token);
        if let (Some(name), Some(attempt)) =
            (taker, self.live.get_mut(&token.rank).and_then(|live| live.history.last_mut()))
        {
            self.sets.set_taker(token.rank, &std::mem::replace(&mut attempt.taker, name), false);
        }
        self.finish(tx, space, token.rank, result)
    }

    /// Keeps outputs that a running job has uploaded, for its result.
    pub fn attach(&mut self, tx: &mut Tx<'_>, rank: Rank, outputs: JobResult) -> Result<()> {
        if self.status(rank) != Some(Status::Submitted) {
            refuse!(Invalid, "this lease is not on a running job, so it takes no output");
        }
        self.amend(tx, rank, |live| {
            let mut all = live.uploaded.as_deref().cloned().unwrap_or_default();
            (all.exit_code, all.stdout, all.stderr) =
                (Some(0), outputs.stdout.or(all.stdout), outputs.stderr.or(all.stderr));
            all.files.extend(outputs.files);
            all.check()?;
            live.uploaded = Some(Box::new(all));
            Ok(())
        })
    }
}
