//! Starts an attempt, or revives one whose lease has expired.

use super::Attempts;
use super::checkpoints::checkpoint_for;
use super::lifecycle::Ending;
use crate::caller::Name;
use crate::error::Result;
use crate::store::Tx;
use crate::table::{Charge, Description, Holding, JobTable, Live, QueueKey, Run, attempt_key};
use crate::tuples::{Holder, Token};
use crate::workflow;
use space_model::job::{Attempt, Cause, JobResult, Outcome};
use space_model::limits;
use space_model::spec::{Amounts, JobSpec, Limit};

impl Attempts<'_, '_> {
    /// Starts an attempt at a ready job. Returns its number and description, or None if the job has failed because
    /// an input is missing. The caller grants the lease.
    pub fn start(
        &mut self,
        token: Token,
        (taker, (holding, by)): (&str, (Holding, Name)),
        chosen: Option<(&QueueKey, Holder, &Amounts)>,
    ) -> Result<Option<(u32, Description)>> {
        let (rank, (queue, holder)) = (token.rank, chosen.map(|(queue, holder, _)| (queue, holder)).unzip());
        let charge = chosen.and_then(|(queue, holder, claim)| {
            self.scheduler().new_charge(self.takers.get(holder)?, (queue, claim), rank, self.tx.now)
        });
        let mut live = self.take_record(rank, queue)?;
        live.doubted = None;
        let mut description = self.table.describe(self.tx, rank, Some(&live.course))?;
        if let Err(reason) = workflow::add_step_inputs(self.table, self.tx, rank, &mut description)? {
            let result = JobResult::failure(Cause::Staging, reason);
            self.finish(rank, live, Ending { outcome: Outcome::Failed, run: None, result })?;
            return Ok(None);
        }
        // Takers have no use for these, and older ones would refuse them.
        (description.spec.caching, description.spec.hints) = Default::default();
        self.record_redo(rank, &live)?;
        let charge = charge.unwrap_or_else(|| Charge::for_plain_take(&description.spec));
        if let Some((booked, limit)) = charge.learned_memory() {
            description.spec.requires.memory = Some(booked);
            description.spec.requires.limits.insert(Limit::Memory, limit);
        }
        self.scheduler().add_redundancy(
            &mut description.spec,
            rank,
            (charge.site(taker), holder),
            self.tx.now,
        );
        self.accounting.note_start(self.table, rank);
        if let Some((taker, owner)) =
            holder.and_then(|holder| self.takers.get(holder)).zip(self.table.owner(rank))
        {
            self.incidents.outages.note_start(owner, rank, taker.node());
        }
        let mut attempt = Attempt::default();
        live.attempts += 1;
        (attempt.number, attempt.taker, attempt.taken) = (live.attempts, taker.into(), self.tx.now.wall);
        attempt.alternative.clone_from(&live.course.alternative);
        charge.tell(&mut attempt);
        if live.attempts == 1 {
            self.accounting.meters().note_wait(
                self.tx.now.wall.duration_since(self.table.batch_of(rank)?.header.created).as_secs_f64(),
            );
        }
        let mut earlier_writes = 0;
        if let Some(checkpoint) = checkpoint_for(self.table, self.tx, rank, &description.spec, &live)? {
            earlier_writes = checkpoint.writes;
            (attempt.resumed_from, live.has_checkpoint) = (Some(checkpoint.attempt), true);
            description.spec.resume_from(checkpoint.files);
        }
        if let Some(forgotten @ 1..) = live.attempts.checked_sub(limits::ATTEMPTS_KEPT as u32) {
            self.tx.delete(attempt_key(rank, forgotten));
        }
        // Only takers that use the exchange say when a job starts.
        let started = matches!(holding, Holding::Alone(_));
        live.runs.reserve_exact(1);
        live.runs.push(Run {
            secret: token.secret,
            attempt,
            holding,
            by,
            started,
            charge,
            uploaded: None,
            earlier_writes,
        });
        live.copies = live.course.copies(&description.spec);
        live.may_straggle = description.spec.recovery.duplicate_stragglers && live.copies == 0;
        let places = (live.copies as usize + 1).saturating_sub(live.runs.len());
        live.lapsed.drain(..live.lapsed.len().saturating_sub(places));
        live.watch(self.tx.now);
        let number = live.attempts;
        self.place(rank, live)?;
        Ok(Some((number, description)))
    }

    /// Revives an attempt whose lease has expired, unless another has taken its place, in the job or within a limit.
    /// The caller grants the lease.
    pub fn revive(&mut self, token: Token, (holding, by): (Holding, Name)) -> Result<bool> {
        // A late report from a dead incarnation must not put two replicas on the restarted taker.
        let lapsed = |live: &Live| {
            let is_alone = |run: &Run| live.runs.iter().all(|other| other.attempt.taker != run.attempt.taker);
            live.lapsed.iter().position(|run| run.secret == token.secret && run.by == by && is_alone(run))
        };
        let Some(position) = self.table.live.get(&token.rank).and_then(|live| lapsed(live)) else {
            return Ok(false);
        };
        let run = self.table.live.get(&token.rank).map(|live| &live.lapsed[position]);
        let is_drawn = run.is_some_and(|run| self.table.space_limits.room_for(run.charge.named()) == 0);
        if is_drawn || self.table.batch_of(token.rank)?.room() == 0 {
            return Ok(false);
        }
        let mut live = self.take_record(token.rank, None)?;
        let run = Run { holding, ..live.lapsed.remove(position) };
        self.tx.delete(attempt_key(token.rank, run.attempt.number));
        live.runs.push(run);
        (live.course.losses, live.course.last_chance) = (live.course.losses.saturating_sub(1), false);
        live.watch(self.tx.now);
        self.place(token.rank, live)?;
        Ok(true)
    }
}

/// The description of a running attempt, with the latest restart files added to its inputs.
pub fn assigned(table: &JobTable, tx: &Tx<'_>, token: Token) -> Result<Option<JobSpec>> {
    let Some(live) = table.run_of(token).and_then(|_| table.live.get(&token.rank).cloned()) else {
        return Ok(None);
    };
    let mut description = table.describe(tx, token.rank, Some(&live.course))?;
    // These inputs existed when it started. If they are missing now, the attempt merely has access to fewer files.
    workflow::add_step_inputs(table, tx, token.rank, &mut description)?.ok();
    let mut spec = description.spec;
    let inputs = spec.files.inputs.clone();
    if let Some(checkpoint) = checkpoint_for(table, tx, token.rank, &spec, &live)? {
        spec.resume_from(checkpoint.files);
        // Keep the original inputs too, since the attempt may have started before the restart files replaced them.
        spec.files.inputs.extend(inputs);
    }
    Ok(Some(spec))
}
