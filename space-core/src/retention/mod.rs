//! Removes jobs: it knows when each finished batch is to be purged, and deletes the records of what was purged.

mod erasure;

use crate::error::Result;
use crate::store::{Key, Now, Table, Tx};
use crate::table::{Batch, JobTable};
use erasure::Erasure;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use space_model::limits;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

/// The setting that stores each owner's latest batch, so that the ID `last` does not fall back to an earlier one after a purge.
pub const PURGED_LAST: &str = "last";

/// The milliseconds by which the two clocks may have drifted apart.
const CLOCK_SLACK: i64 = 2000;

fn millis(time: Duration) -> i64 {
    time.as_micros().div_ceil(1000).try_into().unwrap_or(i64::MAX)
}

/// A past time in milliseconds of the monotonic clock. It is negative if that clock started later.
fn on_own_clock(time: Timestamp, now: Now) -> i64 {
    millis(now.monotonic) - (now.wall.duration_since(time).as_millis() as i64).max(0)
}

#[derive(Default)]
pub struct Retention {
    /// How long a batch is kept after its last job has finished.
    period: Option<Duration>,
    /// Finished batches with the start of their retention, in milliseconds of the monotonic clock.
    finished: BTreeSet<(i64, u64)>,
    dry_runs: BTreeSet<(i64, u64)>,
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
        let first = |batches: &BTreeSet<(i64, u64)>, period: Option<Duration>| {
            let ((since, id), period) = (*batches.first()?, period?);
            Some((Duration::from_millis(since.saturating_add(millis(period)).max(0) as u64), id))
        };
        let firsts = [first(&self.finished, self.period), first(&self.dry_runs, Some(limits::DRY_RUN_LIFE))];
        firsts.into_iter().flatten().min()
    }

    fn list_of(&mut self, batch: &Batch) -> &mut BTreeSet<(i64, u64)> {
        if batch.header.is_dry_run { &mut self.dry_runs } else { &mut self.finished }
    }

    /// Keeps a batch until it is scheduled again.
    pub fn unschedule(&mut self, batch: &Batch) {
        self.list_of(batch).remove(&(batch.retained_since, batch.id));
    }

    fn retain_from(&mut self, batch: &mut Batch, since: i64) {
        self.unschedule(batch);
        batch.retained_since = since;
        self.list_of(batch).insert((since, batch.id));
    }

    /// Keeps a finished batch for another period, and at least for a second.
    pub fn postpone(&mut self, batch: &mut Batch, now: Now) {
        let lacking = Duration::from_secs(1).saturating_sub(self.period.unwrap_or_default());
        self.retain_from(batch, millis(now.monotonic + lacking));
    }

    /// Schedules the purge of a finished batch. The wall clock is used only for the time before the space was loaded.
    pub fn schedule(&mut self, table: &mut JobTable, id: u64, tx: &Tx<'_>) -> Result<()> {
        let batch = table.batch_mut(id)?;
        if let Some(finished) = batch.header.finished {
            self.retain_from(batch, on_own_clock(finished, tx.now));
        }
        Ok(())
    }

    /// The keys of the batches that have finished since a time, in that order, from behind the key `after`.
    pub fn finished_since(
        &self,
        time: Timestamp,
        after: Option<(i64, u64)>,
        now: Now,
    ) -> impl Iterator<Item = (i64, u64)> {
        let start = (on_own_clock(time, now).saturating_sub(CLOCK_SLACK), 0);
        let start = after.map_or(start, |after| after.max(start));
        self.finished.range((Bound::Excluded(start), Bound::Unbounded)).copied()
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
