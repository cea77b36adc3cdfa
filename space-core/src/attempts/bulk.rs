//! Changes the Status of many jobs at once. One record covers all the jobs that have had no attempt.

use super::Attempts;
use super::lifecycle::Ending;
use crate::effect::{Effect, Topic};
use crate::error::Result;
use crate::store::{Key, Table};
use crate::table::{Bulk, FEW, Note};
use crate::tuples::{Change, Ranks, Token};
use space_model::job::{Cause, JobResult, Outcome, Status};

impl Attempts<'_, '_> {
    /// Ends the given jobs of a batch, except those already DONE. Returns how many it ended.
    pub fn end_all(&mut self, id: u64, ranks: Ranks, outcome: Outcome, reason: String) -> Result<u64> {
        let mut ranks = self.table.unfinished(&ranks);
        let all = ranks.len();
        let singly = if all <= FEW {
            std::mem::take(&mut ranks).into_iter().collect()
        } else {
            self.table.split_off_touched(&mut ranks)
        };
        for rank in singly {
            let mut live = self.take_record(rank, None)?;
            let mut run = (!live.runs.is_empty()).then(|| live.runs.remove(0));
            run.iter().for_each(|run| self.revoke(Token { rank, secret: run.secret }));
            let result = JobResult::failure(Cause::Cancelled, &reason);
            run.iter_mut()
                .for_each(|run| self.accounting.charge(self.table, rank, run, &result, self.tx.now));
            self.finish(rank, live, Ending { outcome, run, result })?;
        }
        if let Some((first, last)) = ranks.min().zip(ranks.max()) {
            let count = ranks.len();
            self.table.forget_sizes(&ranks);
            self.release_kept(&ranks);
            self.table.ready.remove_all(&ranks);
            self.table.sets.finish_all(&ranks, outcome);
            self.space.all_arrived(ranks.clone());
            self.reviews.note_change(self.table, id, first..=last);
            let results = Topic::Results(id);
            self.effects.extend([Topic::Job(first)..=Topic::Job(last), results..=results].map(Effect::Wake));
            let batch = self.table.batch_of_mut(first)?;
            let (position, bulk) =
                (batch.results + 1, Bulk { ranks, outcome, reason, ended: self.tx.now.wall });
            self.tx.put(Key::new(Table::Bulk).number(batch.id).number(position), &bulk)?;
            batch.results += count;
            batch.details.bulks.insert(position, bulk);
            Note::Results(id, position).log(self.space, Change::Update, count)?;
            self.count_finished(id, count)?;
        }
        Ok(all)
    }

    /// Gives untouched jobs a Status other than DONE.
    fn announce(&mut self, batch: u64, ranks: Ranks, status: Status) -> Result<()> {
        if ranks.is_empty() {
            return Ok(());
        }
        let changed = &ranks - self.table.sets.with(status);
        self.table.sets.place_all(&ranks, status);
        if status == Status::New {
            self.table.enqueue(batch, &ranks);
        } else {
            self.table.ready.remove_all(&ranks);
        }
        let count = changed.len();
        Note::Many(status, changed).log(self.space, Change::Update, count)?;
        self.space.all_arrived(ranks);
        Ok(())
    }

    /// Queues newly created jobs, and announces them to waiters and the log.
    pub fn announce_new_jobs(&mut self, id: u64, ranks: Ranks) -> Result<()> {
        let blocked = &ranks & &self.table.sets.blocked;
        let new = &ranks - &blocked;
        self.table.enqueue(id, &new);
        let (new_jobs, blocked_jobs) = (new.len(), blocked.len());
        let note = if blocked.is_empty() {
            Note::New(new.min().unwrap_or_default())
        } else {
            Note::Many(Status::New, new)
        };
        note.log(self.space, Change::Write, new_jobs)?;
        Note::Many(Status::Waiting, blocked).log(self.space, Change::Write, blocked_jobs)?;
        self.space.all_arrived(ranks);
        Ok(())
    }

    /// Recomputes the Status of unfinished jobs from whether they are held or blocked.
    pub fn refresh_status(&mut self, batch: u64, mut ranks: Ranks) -> Result<()> {
        self.table.forget_sizes(&ranks);
        for rank in self.table.split_off_touched(&mut ranks) {
            let live = self.take_record(rank, None)?;
            self.place(rank, live)?;
        }
        let waiting = (&ranks & &self.table.sets.held) | (&ranks & &self.table.sets.blocked);
        self.announce(batch, ranks - &waiting, Status::New)?;
        self.announce(batch, waiting, Status::Waiting)
    }

    /// Makes DONE jobs unfinished again, in memory only. The caller must then store a reopening.
    pub fn unfinish(&mut self, batch: u64, ranks: &Ranks, status: Status) -> Result<()> {
        self.table.end_done_leases(self.space, ranks);
        self.table.sets.clear(ranks);
        self.announce(batch, ranks.clone(), status)
    }
}
