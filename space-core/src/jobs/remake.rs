//! Runs jobs again whose kept files are lost and needed, and those that have used a file which then came out differently.

use super::Jobs;
use crate::error::Result;
use crate::history::Remark;
use crate::store::Tx;
use crate::table::{Redo, Reopening, run};
use crate::tuples::{Ranks, Space};
use crate::workflow;
use space_model::job::Outcome;

impl Jobs {
    fn store_redo(&mut self, tx: &mut Tx<'_>, id: u64, ranks: Ranks, redo: Option<Redo>) -> Result<()> {
        let reopening = Reopening { ranks, position: 0, changes: None, fresh: true, must_run: true, redo };
        self.store_reopening(tx, id, reopening)
    }

    fn redo(&mut self, tx: &mut Tx<'_>, space: &mut Space, id: u64, ranks: &Ranks, redo: Redo) -> Result<()> {
        let (batch, Some(first)) = (self.table.batch(id)?, ranks.min()) else { return Ok(()) };
        let kind = if redo == Redo::LostFiles { "files-lost" } else { "results-outdated" };
        let mut remark = Remark::on_batch(kind, id, &batch.header.owner).of_jobs(ranks.len());
        remark.event.job = Some(batch.job_id(first));
        remark.because(redo.as_result().reason.as_deref()).log(space)?;
        self.store_redo(tx, id, ranks.clone(), Some(redo))?;
        self.unfinish(tx, space, id, ranks)?;
        self.plan(id, tx);
        Ok(())
    }

    /// Voids all that depends on results which were just replaced. This must come before any job is unblocked, so that none
    /// gets both old and new files.
    pub(super) fn redo_outdated(&mut self, tx: &mut Tx<'_>, space: &mut Space) -> Result<()> {
        while let Some((id, users)) = self.reviews.outdated.pop_first() {
            let Some(graph) = self.table.graph(id) else { continue };
            let all = workflow::with_dependants(graph, id, users);
            let [succeeded, failed] =
                [Outcome::Succeeded, Outcome::Failed].map(|outcome| &all & self.table.sets.ended(outcome));
            let unfinished = self.table.unfinished(&all);
            self.table.forget_sizes(&unfinished);
            self.attempts(tx, space).abort(unfinished, Redo::ChangedInput)?;
            self.redo(tx, space, id, &(succeeded | failed), Redo::ChangedInput)?;
            for (batch, revived) in self.revive_dependants(tx, space)? {
                self.store_redo(tx, batch, revived, None)?;
                self.plan(batch, tx);
            }
        }
        Ok(())
    }

    /// Reopens the jobs whose lost files are needed. Returns whether there was anything to look at.
    pub(super) fn remake_lost(&mut self, tx: &mut Tx<'_>, space: &mut Space) -> Result<bool> {
        if !self.table.kept.is_review_due {
            return Ok(false);
        }
        let mut lost = self.table.kept.all_lost() & self.table.sets.ended(Outcome::Succeeded);
        while let Some(batch) = lost.min().and_then(|rank| self.table.find_batch(rank)) {
            let (id, own) = (batch.id, run(batch.ranks()) & &lost);
            lost -= &own;
            if self.admit_reopening(id).is_ok() {
                let ranks = workflow::to_remake(&self.table, batch, &own);
                // They would keep the cores that the job which they wait for may need.
                let waiting = self.table.unfinished(&workflow::consumers_of(batch, &ranks));
                self.attempts(tx, space).abort(waiting, Redo::LostFiles)?;
                self.redo(tx, space, id, &ranks, Redo::LostFiles)?;
            }
        }
        // The winner of a first-of must not be skipped before that has noticed that it is undecided again.
        while let Some(due) = self.reviews.next_due(&self.table, false) {
            self.review(tx, space, due, false)?;
        }
        self.table.kept.asked_for.clear();
        self.table.kept.is_review_due = false;
        Ok(true)
    }
}
