//! Keeps the leases of streams, which are open batches that fail if their owner stops appending.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// The leases are not stored. Each starts a fresh term when the space is loaded.
#[derive(Default)]
pub struct Streams {
    by_batch: BTreeMap<u64, Duration>,
    by_end: BTreeSet<(Duration, u64)>,
}

impl Streams {
    pub fn renew(&mut self, batch: u64, until: Duration) {
        self.remove(batch);
        self.by_batch.insert(batch, until);
        self.by_end.insert((until, batch));
    }

    pub fn remove(&mut self, batch: u64) {
        self.by_batch.remove(&batch).map(|until| self.by_end.remove(&(until, batch)));
    }

    /// The batch whose lease ends next, and when.
    pub fn next_due(&self) -> Option<(Duration, u64)> {
        self.by_end.first().copied()
    }
}
