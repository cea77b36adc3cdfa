//! Finds the jobs of a batch that have a twin: another job of the batch with the same description and values.

use super::key::{BYTES_PER_UNIT, digest_of};
use crate::error::Result;
use crate::store::Tx;
use crate::table::{Batch, JobTable};
use crate::tuples::{Rank, Ranks};
use space_model::limits;
use std::collections::HashMap;

#[derive(Default)]
pub struct Siblings {
    /// How many of the batch's jobs were compared.
    compared: u64,
    /// How many reopenings the batch had then.
    reopenings: usize,
    /// The latest job with each hash. A collision only makes two jobs count as twins.
    by_hash: HashMap<u64, Rank>,
    twins: Ranks,
}

impl Siblings {
    /// Compares further jobs. Returns true once all are.
    pub fn compare(&mut self, table: &JobTable, tx: &Tx<'_>, id: u64, budget: &mut u64) -> Result<bool> {
        let batch = table.batch(id)?;
        if batch.details.reopenings.iter().skip(self.reopenings).any(|reopening| reopening.changes.is_some())
        {
            // Twins stay twins, since some of them may have been keyed or reused as such.
            (self.compared, self.by_hash) = Default::default();
        }
        self.reopenings = batch.details.reopenings.len();
        while self.compared < batch.count().min(limits::COMPARED_SIBLINGS) {
            if *budget == 0 {
                return Ok(false);
            }
            self.compared += 1;
            let rank = batch.rank(self.compared);
            let description = table.describe(tx, rank, None)?;
            *budget = budget.saturating_sub(1 + description.spec.weight() as u64 / BYTES_PER_UNIT);
            if let Some(twin) = self.by_hash.insert(digest_of(&description)?[0], rank) {
                self.twins.extend([twin, rank]);
            }
        }
        Ok(true)
    }

    pub fn may_have_twin(&self, batch: &Batch, rank: Rank) -> bool {
        batch.index(rank) > limits::COMPARED_SIBLINGS || self.twins.contains(rank)
    }
}
