//! Acts on what `reuse` finds: it gives jobs earlier results, and queues those for which there is none.

use super::Jobs;
use crate::attempts::Ending;
use crate::error::Result;
use crate::reuse::{self, Hit};
use crate::store::Tx;
use crate::table::{run, within};
use crate::tuples::{Ranks, Space};
use space_model::job::{Cause, JobResult, Outcome, Status, WOULD_RUN};

/// The work of one round, in small jobs that are compared, keyed or looked up.
const BUDGET: u64 = 1024;

impl Jobs {
    /// Roughly the most bytes that one call of [`Self::look_up`] stores.
    pub const LOOKUP_BYTES: u64 = 2 << 20;

    pub fn has_lookups(&self) -> bool {
        !self.table.sets.awaiting_lookup.is_empty() || !self.table.sets.to_key.is_empty()
    }

    /// Does a round's share of the lookups, and of entering results into the index.
    pub fn look_up(&mut self, tx: &mut Tx<'_>, space: &mut Space) -> Result<()> {
        let mut budget = BUDGET;
        while budget > 0 {
            let sets = &mut self.table.sets;
            // The others come back when they are queued again.
            sets.awaiting_lookup = (&sets.awaiting_lookup & sets.with(Status::New)) - &sets.awaiting_inputs;
            let Some(id) = self.reuse.next_batch(&self.table) else { break };
            budget -= 1;
            if within(&self.table.sets.awaiting_lookup, self.table.batch(id)?.ranks()).next().is_some()
                && self.reuse.prepare(&mut self.table, tx, id, &mut budget)?
            {
                self.look_up_batch(tx, space, id, &mut budget)?;
            }
            self.reuse.key_results(&mut self.table, tx, id, &mut budget)?;
            self.follow_up(tx, space)?;
        }
        self.reuse.forget_finished(&self.table);
        Ok(())
    }

    fn look_up_batch(&mut self, tx: &mut Tx<'_>, space: &mut Space, id: u64, budget: &mut u64) -> Result<()> {
        let batch = self.table.batch(id)?;
        let (due, is_dry_run) =
            (run(batch.ranks()) & &self.table.sets.awaiting_lookup, batch.header.is_dry_run);
        let (mut keys, mut missed) = (Vec::new(), Ranks::new());
        for rank in due {
            if *budget == 0 {
                break;
            }
            self.table.sets.awaiting_lookup.remove(rank);
            match self.reuse.look_up(&self.table, tx, rank, budget)? {
                Some(Hit { key, source, result, kept, made }) => {
                    if self.attempts(tx, space).reuse(rank, source, result)? {
                        kept.map(|kept| self.attempts(tx, space).add_kept(rank, kept)).transpose()?;
                        keys.push((rank, Some((key, made))));
                    }
                }
                None if is_dry_run => {
                    let why = reuse::why_it_runs(&self.table, tx, rank)?;
                    let result = JobResult::failure(Cause::Cancelled, format!("{WOULD_RUN}{why}"));
                    let live = self.attempts(tx, space).take_record(rank, None)?;
                    self.attempts(tx, space).finish(
                        rank,
                        live,
                        Ending { outcome: Outcome::Skipped, run: None, result },
                    )?;
                }
                None => _ = missed.insert(rank),
            }
        }
        reuse::store_keys(&mut self.table, tx, &keys)?;
        self.table.sets.missed |= &missed;
        self.attempts(tx, space).refresh_status(id, missed)
    }
}
