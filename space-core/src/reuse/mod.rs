//! Finds earlier results that jobs can reuse, by an index from all that a job was given to the latest such job that succeeded.
//!
//! Results enter the index only once a job of their owner asks for reuse, so other users' jobs cost nothing more. No two jobs of one
//! batch have the same key, so one result never stands in for two of them.

mod explain;
mod key;
mod siblings;

pub use explain::why_it_runs;

use crate::error::Result;
use crate::store::{Key, Table, Tx};
use crate::table::{
    Batch, Finished, JobTable, Kept, Keyed, Reusable, ReuseKey, result_key, reuse_key, run, within,
};
use crate::tuples::{Rank, Ranks};
use jiff::Timestamp;
use key::Given;
use siblings::Siblings;
use space_model::job::{JobResult, Outcome};
use std::collections::{HashMap, HashSet};

#[derive(Default)]
pub struct Reuse {
    /// For the batches that are being looked up or keyed.
    siblings: HashMap<u64, Siblings>,
    /// The batches whose owner's earlier results were queued for the index.
    prepared: HashSet<u64>,
    /// The first rank that has not had its turn.
    cursor: Rank,
}

/// An earlier result for a job.
pub struct Hit {
    pub key: ReuseKey,
    /// The id of the job that has it.
    pub source: String,
    pub result: JobResult,
    /// Set if a site keeps files of the result.
    pub kept: Option<Kept>,
    /// When a job that really ran has got it. A copy must not seem newer than that.
    pub made: Timestamp,
}

/// Whether one batch is likely to have jobs like another's.
fn is_alike(one: &Batch, other: &Batch) -> bool {
    one.header.owner == other.header.owner
        && (one.header.task == other.header.task || one.workflow().is_some() && other.workflow().is_some())
}

/// Writes the index entries of these succeeded jobs of one batch, and notes that they are dealt with. Each key comes with
/// the time of its result.
pub fn store_keys(
    table: &mut JobTable,
    tx: &mut Tx<'_>,
    keys: &[(Rank, Option<(ReuseKey, Timestamp)>)],
) -> Result<()> {
    let Some((first, _)) = keys.first() else { return Ok(()) };
    let batch = table.batch_of(*first)?;
    let mut keyed = Keyed { reopenings: batch.details.reopenings.len(), ..Keyed::default() };
    for (rank, key) in keys {
        keyed.ranks.insert(*rank);
        // A dry run is purged soon, and must not take the place of the results that it has found.
        if let Some((key, ended)) = key.filter(|_| !batch.header.is_dry_run) {
            tx.put(reuse_key(key), &Reusable(*rank, table.position(tx, *rank)?.1, ended))?;
            keyed.keys.push(key);
        }
    }
    keyed.reused = &keyed.ranks & &table.sets.reused;
    tx.put(Key::new(Table::Keyed).number(batch.id).number(table.position(tx, *first)?.1), &keyed)?;
    table.sets.to_key -= &keyed.ranks;
    table.sets.keyed |= keyed.ranks;
    Ok(())
}

/// Restores which jobs a stored record has dealt with.
pub fn load_keyed(table: &mut JobTable, id: u64, keyed: Keyed) -> Result<()> {
    let later = table.batch(id)?.details.reopenings.iter().skip(keyed.reopenings);
    let ranks = later.fold(keyed.ranks, |ranks, reopening| ranks - &reopening.ranks);
    let ranks = ranks & table.sets.ended(Outcome::Succeeded);
    table.sets.reused |= keyed.reused & &ranks;
    table.sets.keyed |= ranks;
    Ok(())
}

impl Reuse {
    /// The next batch with jobs to look up or to key. Batches take turns, so a large one holds up nobody else's.
    pub fn next_batch(&mut self, table: &JobTable) -> Option<u64> {
        let sets = [&table.sets.awaiting_lookup, &table.sets.to_key];
        let from = |start: Rank| sets.iter().filter_map(|set| within(set, start..=Rank::MAX).next()).min();
        let batch = table.find_batch(from(self.cursor).or_else(|| from(0))?)?;
        self.cursor = batch.ranks().end() + 1;
        Some(batch.id)
    }

    /// Drops what is kept for batches that need it no longer.
    pub fn forget_finished(&mut self, table: &JobTable) {
        let is_needed = |id: &u64| {
            table.batches.get(id).is_some_and(|batch| {
                !batch.is_finished() && batch.reuses()
                    || within(&table.sets.to_key, batch.ranks()).next().is_some()
            })
        };
        self.siblings.retain(|id, _| is_needed(id));
        self.prepared.retain(is_needed);
    }

    /// Does a part of what must come before a batch's jobs are looked up. Returns true once nothing is left.
    pub fn prepare(
        &mut self,
        table: &mut JobTable,
        tx: &mut Tx<'_>,
        id: u64,
        budget: &mut u64,
    ) -> Result<bool> {
        let batch = table.batch(id)?;
        let none = Ranks::new();
        let own = table.sets.of(&batch.header.owner).unwrap_or(&none).clone();
        if self.prepared.insert(id) {
            let mut unkeyed = (&own & table.sets.ended(Outcome::Succeeded)) - &table.sets.keyed;
            let next = |other: &&Batch| {
                table.find_batch(within(&unkeyed, other.ranks().end() + 1..=Rank::MAX).next()?)
            };
            let others = std::iter::successors(unkeyed.min().and_then(|rank| table.find_batch(rank)), next);
            let unlike = others.filter(|other| !other.reuses() && !is_alike(batch, other));
            unkeyed -= unlike.fold(Ranks::new(), |all, other| all | run(other.ranks()));
            table.sets.to_key |= unkeyed;
        }
        let mut earlier = (own & &table.sets.to_key) - run(table.batch(id)?.ranks());
        while let Some(rank) = earlier.min() {
            let (other, ranks) = table.batch_of(rank).map(|other| (other.id, other.ranks()))?;
            if other < id && !self.key_results(table, tx, other, budget)? {
                return Ok(false);
            }
            earlier.remove_range(ranks);
        }
        self.siblings.entry(id).or_default().compare(table, tx, id, budget)
    }

    /// Enters some of a batch's queued results into the index. Returns true once none is left.
    pub fn key_results(
        &mut self,
        table: &mut JobTable,
        tx: &mut Tx<'_>,
        id: u64,
        budget: &mut u64,
    ) -> Result<bool> {
        let jobs = table.batch(id)?.ranks();
        if within(&table.sets.to_key, jobs.clone()).next().is_none() {
            return Ok(true);
        }
        let siblings = self.siblings.entry(id).or_default();
        if !siblings.compare(table, tx, id, budget)? {
            return Ok(false);
        }
        let (batch, mut keys) = (table.batch(id)?, Vec::new());
        for rank in within(&table.sets.to_key, jobs.clone()) {
            if *budget == 0 {
                break;
            }
            let ended = key::ran_as_described(table, tx, rank)?;
            let given = ended.map(|_| Given::of(table, tx, rank)).transpose()?.and_then(|given| given.ok());
            *budget = budget.saturating_sub(given.as_ref().map_or(1, Given::cost));
            let entry = given.map(|given| given.key(batch, siblings)).zip(ended);
            // Batches are not keyed in the order of their results, and the newest result must win.
            let known: Option<Reusable> =
                entry.map(|(key, _)| tx.get(&reuse_key(key))).transpose()?.flatten();
            keys.push((
                rank,
                entry.filter(|(_, ended)| known.is_none_or(|Reusable(.., other)| other <= *ended)),
            ));
        }
        store_keys(table, tx, &keys)?;
        Ok(within(&table.sets.to_key, jobs).next().is_none())
    }

    /// Looks up a job whose batch is prepared.
    pub fn look_up(
        &self,
        table: &JobTable,
        tx: &Tx<'_>,
        rank: Rank,
        budget: &mut u64,
    ) -> Result<Option<Hit>> {
        let batch = table.batch_of(rank)?;
        let given = Given::of(table, tx, rank)?.ok();
        *budget = budget.saturating_sub(given.as_ref().map_or(1, Given::cost));
        let is_wanted =
            |given: &Given| given.reuses && !batch.reopenings_of(rank, 0).any(|again| again.must_run);
        let Some((given, siblings)) = given.filter(is_wanted).zip(self.siblings.get(&batch.id)) else {
            return Ok(None);
        };
        let key = given.key(batch, siblings);
        let Some(Reusable(source, position, made)) = tx.get(&reuse_key(key))? else { return Ok(None) };
        // The file collector reads results in the order of their batches. A copy in an earlier batch could be made behind
        // it, and the original be purged ahead of it.
        let Some(earlier) = table.find_batch(source).filter(|earlier| earlier.id < batch.id) else {
            return Ok(None);
        };
        if !table.sets.ended(Outcome::Succeeded).contains(source)
            || earlier.is_outdated(source, position)
            || given.may_read_index && earlier.index(source) != batch.index(rank)
        {
            return Ok(None);
        }
        let is_only_at_site = table.kept.unsaved.contains(source);
        if is_only_at_site && (!batch.keeps(rank) || table.kept.is_lost(source)) {
            return Ok(None);
        }
        let kept = table.kept.get(source).filter(|_| is_only_at_site).cloned();
        let Finished { result, .. } = tx.require(&result_key(earlier.id, position))?;
        let fits = batch.must_raise(rank).is_none_or(|name| result.exception.as_deref() == Some(name));
        *budget = budget.saturating_sub(result.weight() as u64 / key::BYTES_PER_UNIT);
        Ok(fits.then(|| Hit { key, source: earlier.job_id(source), result, kept, made }))
    }
}
