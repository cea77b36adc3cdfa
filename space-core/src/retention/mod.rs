//! Removes jobs: it knows when each finished batch is to be purged, and deletes the records of what was purged.

mod erasure;

use crate::error::Result;
use crate::store::{Key, Now, Table, Tx};
use crate::table::{Batch, JobTable};
use erasure::Erasure;
use serde::de::DeserializeOwned;
use space_model::limits;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// The setting that stores each owner's latest batch, so that the ID `last` does not fall back to an earlier one after a purge.
pub const PURGED_LAST: &str = "last";

#[derive(Default)]
pub struct Retention {
    /// How long a batch is kept after its last job has finished.
    period: Option<Duration>,
    /// Finished batches, ordered by the end of their retention.
    expiring: BTreeSet<(Duration, u64)>,
    erasures: BTreeMap<u64, Erasure>,
    /// Batches with purged jobs whose records are not deleted yet.
    untidy: BTreeSet<u64>,
}

impl Retention {
    pub fn new(period: Option<Duration>) -> Self {
        Self { period, ..Self::default() }
    }

    /// The batch that is to be purged next, and when.
    pub fn next_due(&self) -> Option<(Duration, u64)> {
        self.expiring.first().copied()
    }

    /// Keeps a batch until it is scheduled again.
    pub fn unschedule(&mut self, batch: &mut Batch) {
        batch.expires.take().map(|expires| self.expiring.remove(&(expires, batch.id)));
    }

    /// Keeps a finished batch for another period.
    pub fn postpone(&mut self, batch: &mut Batch, now: Now) {
        self.unschedule(batch);
        let later = now.monotonic + self.period.unwrap_or_default().max(Duration::from_secs(1));
        self.expiring.insert((*batch.expires.insert(later), batch.id));
    }

    /// Schedules the purge of a finished batch. The wall clock is used only for the time before the space was loaded.
    pub fn schedule(&mut self, table: &mut JobTable, id: u64, tx: &Tx<'_>) -> Result<()> {
        let batch = table.batch_mut(id)?;
        let retain = if batch.header.is_dry_run { Some(limits::DRY_RUN_LIFE) } else { self.period };
        batch.expires = batch.header.finished.zip(retain).map(|(finished, retain)| {
            let age = Duration::try_from(tx.now.wall.duration_since(finished)).unwrap_or_default();
            tx.now.monotonic + retain.saturating_sub(age)
        });
        let expires = batch.expires;
        self.expiring.extend(expires.map(|expires| (expires, id)));
        Ok(())
    }

    /// Visits a table whose keys start with a batch's id, skipping the batches that are being erased.
    pub fn each<T: DeserializeOwned>(
        &self,
        tx: &Tx<'_>,
        records: Table,
        mut visit: impl FnMut(u64, &Key, T) -> Result<()>,
    ) -> Result<()> {
        tx.committed().each(&Key::new(records), |key, record| match key.part(0)? {
            id if self.erasures.contains_key(&id) => Ok(()),
            id => visit(id, key, record),
        })
    }
}
