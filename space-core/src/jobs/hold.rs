//! Cancels, holds and releases jobs.

use super::Jobs;
use crate::error::Result;
use crate::store::Tx;
use crate::table::{Batch, Selection, run};
use crate::tuples::{Ranks, Space};
use space_model::job::Outcome;

impl Jobs {
    pub fn cancel(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        selection: &Selection,
        by: &str,
    ) -> Result<u64> {
        let (ranks, reason) = (run(selection.ranks.clone()), format!("cancelled by {by}"));
        let closes = selection.is_open && selection.ranks == self.table.batch(selection.batch)?.ranks();
        let count =
            self.attempts(tx, space).end_all(selection.batch, ranks, Outcome::Cancelled, reason.clone())?;
        if closes {
            self.close(
                tx,
                space,
                selection.batch,
                Some((Outcome::Cancelled, format!("{reason} while it was open"))),
            )?;
        }
        Ok(count)
    }

    /// Cancels those of the selected jobs that no taker has ever been given. An open batch stays open.
    pub fn cancel_unstarted(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        selection: &Selection,
        by: &str,
    ) -> Result<u64> {
        let mut ranks = run(selection.ranks.clone());
        self.table.split_off_touched(&mut ranks);
        self.attempts(tx, space).end_all(
            selection.batch,
            ranks,
            Outcome::Cancelled,
            format!("cancelled by {by}"),
        )
    }

    /// Puts the selected jobs on hold, or releases them. Returns how many were changed.
    pub fn hold(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        selection: &Selection,
        held: bool,
    ) -> Result<u64> {
        let batch = self.table.batch_mut(selection.batch)?;
        if selection.is_open {
            batch.header.rare.opening.get_or_insert_default().is_held = held;
            tx.put(Batch::key(batch.id), &batch.header)?;
        }
        self.hold_these(
            tx,
            space,
            selection.batch,
            self.table.unfinished(&run(selection.ranks.clone())),
            held,
        )
    }

    pub(super) fn hold_these(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        batch: u64,
        ranks: Ranks,
        held: bool,
    ) -> Result<u64> {
        let ranks = if held { ranks - &self.table.sets.held } else { ranks & &self.table.sets.held };
        let count = ranks.len();
        if count > 0 {
            self.table.sets.held ^= &ranks;
            self.table.store_held(tx, self.table.batch(batch)?)?;
            self.attempts(tx, space).refresh_status(batch, ranks)?;
        }
        Ok(count)
    }

    /// Runs after a restore. Drops expired attempts so that no old token can be revived, and holds at-most-once
    /// jobs, since they may have run after the backup. Streams are cut short, since they may have lost jobs.
    pub fn recover_after_restore(&mut self, tx: &mut Tx<'_>, space: &mut Space) -> Result<()> {
        for (rank, live) in self.table.live.iter_mut().filter(|(_, live)| !live.lapsed.is_empty()) {
            live.lapsed.clear();
            tx.put(live.key(*rank), live)?;
        }
        while let Some((_, stream)) = self.streams.next_due() {
            let reason = "the server was restored from a backup, so jobs may be missing";
            self.close(tx, space, stream, Some((Outcome::Failed, reason.into())))?;
        }
        let mut doubtful = Vec::new();
        for batch in self.table.batches.values() {
            let groups = batch.needs().filter(|(needs, _)| needs.at_most_once);
            let unfinished = || self.table.unfinished(&run(batch.ranks()));
            doubtful.extend(groups.map(|(_, ranks)| (batch.id, &*ranks & unfinished())));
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
