//! Derives a job's Status, queue and timer from its record. The same code runs after each change and after a restart.

use super::batch::Batch;
use super::live::{Live, Run};
use super::ready::QueueKey;
use super::records::{Done, Finished, Reopening, job_key, result_key};
use super::{JobTable, run};
use crate::error::{Result, damaged};
use crate::store::{Key, Table, Tx};
use crate::tuples::{Rank, Ranks, Space, Token};
use space_model::job::Status;
use space_model::spec::Needs;
use std::sync::Arc;

fn queue(batch: &Batch, needs: &Arc<Needs>, spare: bool) -> QueueKey {
    QueueKey { spare, owner: batch.header.owner.as_str().into(), needs: needs.clone() }
}

impl JobTable {
    /// Puts untouched jobs of one batch into their queues, unless they must be looked up for reuse first.
    pub fn enqueue(&mut self, batch: u64, ranks: &Ranks) {
        let Some(batch) = self.batches.get_mut(&batch) else { return };
        let (ranks, mut to_measure) = (ranks - &self.sets.awaiting_inputs, Ranks::new());
        let groups = batch.needs().map(|(needs, group)| (needs.clone(), &*group & &ranks));
        for (needs, mut ranks) in groups.filter(|(_, ranks)| !ranks.is_empty()).collect::<Vec<_>>() {
            if needs.reuse || batch.header.is_dry_run {
                self.sets.awaiting_lookup |= &ranks - &self.sets.missed;
                ranks &= &self.sets.missed;
            }
            if !ranks.is_empty() {
                let queue = queue(batch, &needs, false);
                batch.note_ready(&queue, &ranks);
                self.ready.insert(queue, &ranks);
                to_measure |= if needs.has_size { ranks } else { batch.with_stored_step_inputs(&ranks) };
            }
        }
        self.ask_for_sizes(&to_measure);
    }

    pub fn queue_of(&self, rank: Rank, live: &Live) -> Result<QueueKey> {
        let batch = self.batch_of(rank)?;
        let needs = live.course.needs.as_ref().or_else(|| batch.needs_of(rank));
        let needs = needs.ok_or_else(|| damaged("a job has no needs"))?;
        Ok(queue(batch, needs, live.timing.straggles))
    }

    /// Builds the record for a job that has none. After a rerun, attempt numbers continue from the earlier result.
    pub fn untouched(&self, tx: &Tx<'_>, rank: Rank) -> Result<Box<Live>> {
        let (batch, mut live) = (self.batch_of(rank)?, Box::<Live>::default());
        if batch.details.reopened.contains(rank)
            && let Some(Done(position, ..)) = tx.get(&job_key(Status::Done, rank))?
        {
            let earlier: Finished = tx.require(&result_key(batch.id, position))?;
            (live.attempts, live.earlier) = (earlier.attempts, Some(position));
            live.undone = if earlier.result.is_undone { earlier.attempts } else { 0 };
        }
        Ok(live)
    }

    /// Removes a job's record from memory and from its queue and timer, but not from the store.
    pub fn unindex(&mut self, rank: Rank) -> Option<Box<Live>> {
        let mut live = self.live.remove(&rank)?;
        self.batches
            .limited_at(rank)
            .into_iter()
            .for_each(|batch| batch.details.attempts -= live.runs.len() as u64);
        live.runs.iter().for_each(|run| self.space_limits.give_back(run.charge.named()));
        live.timing.due.map(|due| self.timers.remove(&(due, rank)));
        live.queue.take().into_iter().for_each(|queue| self.ready.remove(rank, &queue));
        live.taker().into_iter().for_each(|taker| self.sets.set_taker(rank, taker, false));
        Some(live)
    }

    /// Derives a job's Status, its place in a queue and its timer from its record. Returns the Status, and whether it is queued.
    pub fn index(&mut self, rank: Rank, mut live: Box<Live>) -> Result<(Status, bool)> {
        let waits = live.pause.is_some() || self.sets.held.contains(rank) || self.sets.blocked.contains(rank);
        let status = match (live.runs.is_empty(), waits) {
            (false, _) => Status::Submitted,
            (true, true) => Status::Waiting,
            (true, false) => Status::New,
        };
        self.sets.place(rank, status, live.taker(), live.runs.iter().any(|run| run.started));
        let is_queued = !waits && live.has_room() && !self.sets.awaiting_inputs.contains(rank);
        if is_queued {
            let (queue, ranks) = (self.queue_of(rank, &live)?, [rank].into());
            self.batch_of_mut(rank)?.note_ready(&queue, &ranks);
            self.ready.insert(live.queue.insert(queue).clone(), &ranks);
        }
        if !waits && !self.sets.awaiting_inputs.contains(rank) {
            let batch = self.batch_of(rank)?;
            if batch.needs_of(rank).is_some_and(|needs| needs.has_size) {
                self.ask_for_sizes(&[rank].into());
            } else if batch.workflow().is_some() {
                self.ask_for_sizes(&batch.with_stored_step_inputs(&[rank].into()));
            }
        }
        self.timers.extend(live.timing.due.map(|due| (due, rank)));
        live.runs.iter().for_each(|run| self.space_limits.draw(run.charge.named()));
        if let Some(batch) = self.batches.limited_at(rank) {
            batch.details.attempts += live.runs.len() as u64;
            self.full.extend((batch.room() == 0).then_some(batch.id));
        }
        if live.attempts > 0 {
            self.live.insert(rank, live);
        }
        Ok((status, is_queued))
    }

    pub fn run_of(&self, token: Token) -> Option<&Run> {
        self.live.get(&token.rank)?.runs.iter().find(|run| run.secret == token.secret)
    }

    /// The user who holds the lease on a running job.
    pub fn held_by(&self, token: Token) -> Option<&str> {
        self.run_of(token).map(|run| run.by.as_str())
    }

    /// Changes a running attempt in place. The change must not affect anything that `index` derives.
    pub fn amend(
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

    /// Removes the jobs that have had an attempt from a set, and returns them.
    pub fn split_off_touched(&self, ranks: &mut Ranks) -> Vec<Rank> {
        let Some((first, last)) = ranks.min().zip(ranks.max()) else { return Vec::new() };
        let touched =
            self.live.range(first..=last).map(|(rank, _)| *rank).filter(|rank| ranks.remove(*rank)).collect();
        ranks.optimize();
        touched
    }

    /// Ends the leases on these DONE jobs.
    pub fn end_done_leases(&mut self, space: &mut Space, ranks: &Ranks) {
        let Some((first, last)) = ranks.min().zip(ranks.max()) else { return };
        let leased = self.done_leases.extract_if(first..=last, |rank, _| ranks.contains(*rank));
        leased.for_each(|(rank, secret)| space.leases.end(Token { rank, secret }));
    }

    pub fn store_held(&self, tx: &mut Tx<'_>, batch: &Batch) -> Result<()> {
        let mut held = run(batch.ranks()) & &self.sets.held;
        held.optimize();
        tx.put(Key::new(Table::Held).number(batch.id), &held)
    }

    /// Applies a reopening in memory. Jobs with equal requirements are still equal after the same changes, so only
    /// one job of each group is read.
    pub fn reopen(&mut self, tx: &Tx<'_>, id: u64, reopening: Reopening) -> Result<()> {
        self.note_bytes(id, reopening.changes.as_ref().map_or(0, |changes| changes.weight() as u64));
        let batch = self.batch_mut(id)?;
        let mut moved = Vec::from_iter(batch.is_single().then(|| reopening.ranks.clone()));
        for (_, group) in batch.details.needs.iter_mut().filter(|_| reopening.changes.is_some()) {
            moved.push(&*group & &reopening.ranks);
            *group -= &reopening.ranks;
        }
        batch.details.needs.retain(|(_, group)| !group.is_empty());
        batch.details.reopened |= &reopening.ranks;
        batch.results = batch.results.max(reopening.position);
        batch.details.reopenings.push(reopening);
        for (first, ranks) in moved.into_iter().filter_map(|ranks| Some((ranks.min()?, ranks))) {
            let needs = self.describe(tx, first, None)?.spec.needs();
            self.batch_mut(id)?.add_needs(Arc::new(needs), ranks);
        }
        Ok(())
    }
}
