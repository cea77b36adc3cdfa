//! Purges jobs, on request or when their retention ends. One record makes them invisible, and `retention` deletes the rest.

use super::Jobs;
use crate::error::{Result, refuse};
use crate::history;
use crate::retention::PURGED_LAST;
use crate::store::{Key, Table, Tx};
use crate::table::{Selection, run};
use crate::tuples::Space;
use crate::workflow;

impl Jobs {
    /// Purges a batch at the end of its retention, or later if another still waits for it.
    pub(super) fn expire(&mut self, tx: &mut Tx<'_>, space: &mut Space, id: u64) -> Result<()> {
        let selection = self.table.batch(id)?.whole();
        if workflow::needed_by(&self.table, &selection).is_none() {
            let remark = history::remark_on(&self.table, "purged", &selection)?
                .because(Some("at the end of its retention"));
            return remark.of_jobs(self.purge(tx, space, &selection)?).log(space);
        }
        self.retention.postpone(self.table.batch_mut(id)?, tx.now);
        Ok(())
    }

    /// Removes jobs, which must all be DONE, and returns how many. A batch is removed with its last job.
    pub fn purge(&mut self, tx: &mut Tx<'_>, space: &mut Space, selection: &Selection) -> Result<u64> {
        let (id, batch) = (selection.batch, self.table.batch(selection.batch)?);
        if let Some(rank) = self.table.last_unfinished(selection) {
            refuse!(
                Conflict,
                "job {id}.{} is not DONE, so nothing was purged; wait for it, or cancel it first",
                batch.index(rank)
            );
        } else if selection.is_open {
            refuse!(
                Conflict,
                "batch {id} is open, so nothing was purged; close it first, or name the jobs that it has"
            );
        } else if let Some(other) = workflow::needed_by(&self.table, selection) {
            refuse!(
                Conflict,
                "batch {other} depends on these jobs and is not DONE, so nothing was purged; wait for it, or cancel it first"
            );
        } else if batch.workflow().is_some()
            && selection.ranks != batch.ranks()
            && !workflow::has_succeeded(&self.table, batch)
        {
            refuse!(
                Conflict,
                "other steps of workflow {id} may need these jobs until it has succeeded, so nothing was purged; purge all of it, or wait"
            );
        }
        self.announce_finished(tx, space)?;
        self.reviews.cut_waits(&mut self.table, tx, selection)?;
        let batch = self.table.batch(id)?;
        let (ranks, owner) =
            (run(selection.ranks.clone()) - &batch.details.purged.ranks, batch.header.owner.clone());
        let batch_goes = ranks.len() + batch.details.purged.ranks.len() == batch.count() && !batch.is_open();
        self.attempts(tx, space).release_kept(&ranks);
        self.table.end_done_leases(space, &ranks);
        self.table.sets.remove(&ranks, &owner);
        space.all_departed(&ranks);
        if batch_goes {
            workflow::unlink(&mut self.table, id);
        }
        let batch = self.table.batch_mut(id)?;
        batch.details.purged.ranks |= &ranks;
        if !batch_goes {
            batch.details.purged.untidy |= &ranks;
            batch.details.purged.results = batch.results;
            tx.put(Key::new(Table::Purged).number(id), &batch.details.purged)?;
            self.retention.note_untidy(id);
        } else if let Some(batch) = self.table.batches.remove(&id) {
            if self.table.latest.get(&owner) == Some(&id) {
                tx.set(PURGED_LAST, &self.table.latest)?;
            }

            self.retention.erase(&mut self.table, tx, batch)?;
        }
        Ok(ranks.len())
    }
}
