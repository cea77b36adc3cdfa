//! Purges jobs, on request or when their retention ends. One record makes them invisible, and `erasure` deletes the rest.

use crate::error::{Result, refuse};
use crate::jobs::batch::Batch;
use crate::jobs::{Jobs, Selection, run};
use crate::space::Space;
use crate::store::{Key, Table, Tx};
use std::time::Duration;

/// The setting that stores each owner's latest batch, so that the ID `last` does not fall back to an earlier one after a purge.
pub const PURGED_LAST: &str = "last";

impl Jobs {
    /// Counts jobs of a batch as finished. After the last one, the batch's retention starts.
    pub(in crate::jobs) fn count_finished(&mut self, tx: &mut Tx<'_>, id: u64, count: u64) -> Result<()> {
        let batch = self.batch_mut(id)?;
        batch.unfinished -= count;
        if batch.unfinished == 0 {
            (batch.header.finished, batch.digest) = (Some(tx.now.wall), None);
            tx.put(Batch::key(id), &batch.header)?;
            self.retain(id, tx)?;
            self.webhook_outbox.finished.push(id);
        }
        Ok(())
    }

    pub(super) fn count_reopened(&mut self, tx: &mut Tx<'_>, id: u64, count: u64) -> Result<()> {
        let batch = self.batch_mut(id)?;
        (batch.unfinished, batch.header.finished) = (batch.unfinished + count, None);
        tx.put(Batch::key(id), &batch.header)?;
        batch.expires.take().map(|expires| self.expiring.remove(&(expires, id)));
        Ok(())
    }

    /// Schedules the purge of a finished batch. The wall clock is used only for the time before the space was loaded.
    pub(in crate::jobs) fn retain(&mut self, id: u64, tx: &Tx<'_>) -> Result<()> {
        let (retain, batch) = (self.terms.retain, self.batch_mut(id)?);
        batch.expires = batch.header.finished.zip(retain).map(|(finished, retain)| {
            let age = Duration::try_from(tx.now.wall.duration_since(finished)).unwrap_or_default();
            tx.now.monotonic + retain.saturating_sub(age)
        });
        let expires = batch.expires;
        self.expiring.extend(expires.map(|expires| (expires, id)));
        Ok(())
    }

    /// Purges a batch at the end of its retention, or later if another still waits for it.
    pub(in crate::jobs) fn expire(&mut self, tx: &mut Tx<'_>, space: &mut Space, id: u64) -> Result<()> {
        let selection = Selection { batch: id, ranks: self.batch(id)?.ranks() };
        if self.needed_by(&selection).is_none() {
            let remark = self.remark("purged", &selection)?.because(Some("at the end of its retention"));
            return remark.of_jobs(self.purge(tx, space, &selection)?).log(space);
        }
        let later = tx.now.monotonic + self.terms.retain.unwrap_or_default().max(Duration::from_secs(1));
        self.batch_mut(id)?.expires.replace(later).map(|expires| self.expiring.remove(&(expires, id)));
        self.expiring.insert((later, id));
        Ok(())
    }

    /// Removes jobs, which must all be DONE, and returns how many. A batch is removed with its last job.
    pub fn purge(&mut self, tx: &mut Tx<'_>, space: &mut Space, selection: &Selection) -> Result<u64> {
        let (id, batch) = (selection.batch, self.batch(selection.batch)?);
        if let Some(rank) = self.last_unfinished(selection) {
            refuse!(
                Conflict,
                "job {id}.{} is not DONE, so nothing was purged; wait for it, or cancel it first",
                batch.index(rank)
            );
        } else if let Some(other) = self.needed_by(selection) {
            refuse!(
                Conflict,
                "batch {other} depends on these jobs and is not DONE, so nothing was purged; wait for it, or cancel it first"
            );
        } else if batch.workflow().is_some() && selection.ranks != batch.ranks() && !self.has_succeeded(batch)
        {
            refuse!(
                Conflict,
                "other steps of workflow {id} may need these jobs until it has succeeded, so nothing was purged; purge all of it, or wait"
            );
        }
        self.announce_finished(tx, space)?;
        self.cut_waits(tx, selection)?;
        let batch = self.batch(id)?;
        let (ranks, owner) = (run(selection.ranks.clone()) - &batch.purged.ranks, batch.header.owner.clone());
        let batch_goes = ranks.len() + batch.purged.ranks.len() == batch.count();
        self.end_done_leases(space, &ranks);
        self.sets.remove(&ranks, &owner);
        space.all_departed(&ranks);
        if batch_goes {
            self.unlink(id);
        }
        let batch = self.batch_mut(id)?;
        batch.purged.ranks |= &ranks;
        if !batch_goes {
            batch.purged.untidy |= &ranks;
            batch.purged.results = batch.results;
            tx.put(Key::new(Table::Purged).number(id), &batch.purged)?;
            self.untidy.insert(id);
        } else if let Some(batch) = self.batches.remove(&id) {
            self.untidy.remove(&id);
            if self.latest.get(&owner) == Some(&id) {
                tx.set(PURGED_LAST, &self.latest)?;
            }
            batch.expires.map(|expires| self.expiring.remove(&(expires, id)));
            self.erase(tx, batch)?;
        }
        Ok(ranks.len())
    }
}
