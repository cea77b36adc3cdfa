//! Cancels, holds and releases many jobs at once. One record covers all the jobs that have had no attempt.

use crate::error::Result;
use crate::jobs::attempts::Ending;
use crate::jobs::batch::Batch;
use crate::jobs::records::{Bulk, Note};
use crate::jobs::{Jobs, Selection, Topic, UNFINISHED, run};
use crate::space::{Change, Rank, Ranks, Space, Token};
use crate::store::{Key, Table, Tx};
use space_model::job::{Cause, JobResult, Outcome, Status};

/// Up to this many jobs that end together get a record each, which is faster to look up than a shared one.
pub const FEW: u64 = 16;

impl Jobs {
    pub(in crate::jobs) fn unfinished(&self, ranks: &Ranks) -> Ranks {
        UNFINISHED.into_iter().fold(Ranks::new(), |all, status| all | (ranks & self.sets.with(status)))
    }

    /// Removes the jobs that have had an attempt from a set, and returns them.
    fn split_off_touched(&self, ranks: &mut Ranks) -> Vec<Rank> {
        let Some((first, last)) = ranks.min().zip(ranks.max()) else { return Vec::new() };
        let touched =
            self.live.range(first..=last).map(|(rank, _)| *rank).filter(|rank| ranks.remove(*rank)).collect();
        ranks.optimize();
        touched
    }

    pub fn cancel(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        selection: &Selection,
        by: &str,
    ) -> Result<u64> {
        let (ranks, reason) = (run(selection.ranks.clone()), format!("cancelled by {by}"));
        self.end_all(tx, space, selection.batch, ranks, Outcome::Cancelled, reason)
    }

    /// Ends the given jobs of a batch, except those already DONE. Returns how many it ended.
    pub(in crate::jobs) fn end_all(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        id: u64,
        ranks: Ranks,
        outcome: Outcome,
        reason: String,
    ) -> Result<u64> {
        let mut ranks = self.unfinished(&ranks);
        let all = ranks.len();
        let singly = if all <= FEW {
            std::mem::take(&mut ranks).into_iter().collect()
        } else {
            self.split_off_touched(&mut ranks)
        };
        for rank in singly {
            let mut live = self.take_record(tx, rank, None)?;
            let mut run = (!live.runs.is_empty()).then(|| live.runs.remove(0));
            run.iter().for_each(|run| self.revoke(space, Token { rank, secret: run.secret }));
            let result = JobResult::failure(Cause::Cancelled, &reason);
            run.iter_mut().for_each(|run| self.charge(rank, run, &result, tx.now));
            self.finish(tx, space, rank, live, Ending { outcome, run, result })?;
        }
        if let Some((first, last)) = ranks.min().zip(ranks.max()) {
            let count = ranks.len();
            self.ready.remove_all(&ranks);
            self.sets.finish_all(&ranks, outcome);
            space.all_arrived(ranks.clone());
            self.note_change(id, first..=last);
            let results = Topic::Results(id);
            self.signals.extend([Topic::Job(first)..=Topic::Job(last), results..=results]);
            let batch = self.batch_of_mut(first)?;
            let (position, bulk) = (batch.results + 1, Bulk { ranks, outcome, reason, ended: tx.now.wall });
            tx.put(Key::new(Table::Bulk).number(batch.id).number(position), &bulk)?;
            batch.results += count;
            batch.bulks.insert(position, bulk);
            Self::log(space, Change::Update, count, &Note::Results(id, position))?;
            self.count_finished(tx, id, count)?;
        }
        Ok(all)
    }

    /// Gives untouched jobs a Status other than DONE.
    fn announce(&mut self, space: &mut Space, batch: u64, ranks: Ranks, status: Status) -> Result<()> {
        if ranks.is_empty() {
            return Ok(());
        }
        let changed = &ranks - self.sets.with(status);
        self.sets.place_all(&ranks, status);
        if status == Status::New {
            self.enqueue(batch, &ranks);
        } else {
            self.ready.remove_all(&ranks);
        }
        Self::log(space, Change::Update, changed.len(), &Note::Many(status, changed))?;
        space.all_arrived(ranks);
        Ok(())
    }

    /// Recomputes the Status of unfinished jobs from whether they are held or blocked.
    pub(in crate::jobs) fn refresh_status(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        batch: u64,
        mut ranks: Ranks,
    ) -> Result<()> {
        for rank in self.split_off_touched(&mut ranks) {
            let live = self.take_record(tx, rank, None)?;
            self.place(tx, space, rank, live)?;
        }
        let waiting = (&ranks & &self.sets.held) | (&ranks & &self.sets.blocked);
        self.announce(space, batch, ranks - &waiting, Status::New)?;
        self.announce(space, batch, waiting, Status::Waiting)
    }

    /// Makes DONE jobs unfinished again, in memory only. The caller must then store a reopening.
    pub(in crate::jobs) fn unfinish(
        &mut self,
        space: &mut Space,
        batch: u64,
        ranks: &Ranks,
        status: Status,
    ) -> Result<()> {
        self.end_done_leases(space, ranks);
        self.sets.clear(ranks);
        self.announce(space, batch, ranks.clone(), status)
    }

    pub(super) fn store_held(&self, tx: &mut Tx<'_>, batch: &Batch) -> Result<()> {
        let mut held = run(batch.ranks()) & &self.sets.held;
        held.optimize();
        tx.put(Key::new(Table::Held).number(batch.id), &held)
    }

    /// Puts the selected jobs on hold, or releases them. Returns how many were changed.
    pub fn hold(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        selection: &Selection,
        held: bool,
    ) -> Result<u64> {
        self.hold_these(tx, space, selection.batch, self.unfinished(&run(selection.ranks.clone())), held)
    }

    fn hold_these(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        batch: u64,
        ranks: Ranks,
        held: bool,
    ) -> Result<u64> {
        let ranks = if held { ranks - &self.sets.held } else { ranks & &self.sets.held };
        let count = ranks.len();
        if count > 0 {
            self.sets.held ^= &ranks;
            self.store_held(tx, self.batch(batch)?)?;
            self.refresh_status(tx, space, batch, ranks)?;
        }
        Ok(count)
    }

    /// Runs after a restore. Drops expired attempts so that no old token can be revived, and holds at-most-once
    /// jobs, since they may have run after the backup.
    pub fn recover_after_restore(&mut self, tx: &mut Tx<'_>, space: &mut Space) -> Result<()> {
        for (rank, live) in self.live.iter_mut().filter(|(_, live)| !live.lapsed.is_empty()) {
            live.lapsed.clear();
            tx.put(live.key(*rank), live)?;
        }
        let mut doubtful = Vec::new();
        for batch in self.batches.values() {
            let groups = batch.needs.iter().filter(|(needs, _)| needs.at_most_once);
            let unfinished = || self.unfinished(&run(batch.ranks()));
            doubtful.extend(groups.map(|(_, ranks)| (batch.id, ranks & unfinished())));
        }
        for (batch, ranks) in doubtful {
            if let jobs @ 1.. = self.hold_these(tx, space, batch, ranks, true)? {
                tracing::warn!(
                    batch,
                    jobs,
                    "jobs that run at most once are on hold, since they may have run after the backup"
                );
            }
        }
        Ok(())
    }
}
