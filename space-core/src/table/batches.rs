//! Finds the published batches by id, rank or name.

use super::batch::Batch;
use super::runtime_stats::RuntimeStats;
use crate::tuples::Rank;
use lru::LruCache;
use space_model::spec::Needs;
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZero;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

const SHARED: NonZero<usize> = NonZero::new(1024).unwrap();

const RECENT: usize = 4096;

/// A position in [`Batches::slots`].
type Slot = u32;

pub struct Batches {
    slots: Vec<Option<Box<Batch>>>,
    free_slots: Vec<Slot>,
    by_id: BTreeMap<u64, Slot>,
    by_first_rank: BTreeMap<Rank, Slot>,
    /// Where the latest rank was found, and where recent ones were, by their low bits. A job's batch is looked up dozens of
    /// times, and these spare the walks through the tree. They are only guesses, so they need no updating.
    latest: Cell<Slot>,
    recent: Vec<Cell<Slot>>,
    /// For each batch that has a name, a hash of its owner and name, and its id.
    by_name: BTreeSet<(u64, u64)>,
    /// How many have a limit on running jobs.
    limited: usize,
    /// Recent requirements, and empty statistics by task type, for batches to share.
    needs: LruCache<Arc<Needs>, Arc<Needs>>,
    empty_stats: LruCache<Arc<str>, Arc<RuntimeStats>>,
}

impl Default for Batches {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            free_slots: Vec::new(),
            by_id: BTreeMap::new(),
            by_first_rank: BTreeMap::new(),
            latest: Cell::new(0),
            recent: vec![Cell::new(0); RECENT],
            by_name: BTreeSet::new(),
            limited: 0,
            needs: LruCache::new(SHARED),
            empty_stats: LruCache::new(SHARED),
        }
    }
}

fn name_hash(owner: &str, name: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((owner, name))
}

fn name_entry(batch: &Batch) -> Option<(u64, u64)> {
    Some((name_hash(&batch.header.owner, batch.header.name.as_ref()?), batch.id))
}

impl Batches {
    pub fn insert(&mut self, batch: Box<Batch>) {
        let id = batch.id;
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as Slot - 1
        });
        self.by_first_rank.insert(batch.first_rank(), slot);
        self.by_name.extend(name_entry(&batch));
        self.limited += usize::from(batch.header.rare.max_running.is_some());
        self.by_id.insert(id, slot);
        self.slots[slot as usize] = Some(batch);
        self.reset_stats(id);
        self.shrink(id);
    }

    /// Gives a batch the empty statistics of its task type.
    pub fn reset_stats(&mut self, id: u64) {
        let Some(batch) = self.by_id.get(&id).and_then(|slot| self.slots[*slot as usize].as_mut()) else {
            return;
        };
        let task = batch.header.task.clone();
        let stats = self.empty_stats.get_or_insert(task.clone(), || RuntimeStats::new(task, None).into());
        (batch.header.task, batch.runtime_stats) = (stats.task.clone(), stats.clone());
    }

    /// Frees what a batch of a single job no longer needs, or can share with others.
    pub fn shrink(&mut self, id: u64) {
        let batch = self.by_id.get(&id).and_then(|slot| self.slots[*slot as usize].as_mut());
        let Some(batch) = batch.filter(|batch| batch.is_single()) else { return };
        let has_finished = batch.header.finished.is_some();
        batch.single_needs.take_if(|needs| has_finished && !needs.reuse);
        if let Some(needs) = &mut batch.single_needs {
            *needs = self.needs.get_or_insert(needs.clone(), || needs.clone()).clone();
        }
        if has_finished {
            self.reset_stats(id);
        }
    }

    pub fn remove(&mut self, id: &u64) -> Option<Batch> {
        let slot = self.by_id.remove(id)?;
        let batch = self.slots[slot as usize].take()?;
        self.free_slots.push(slot);
        self.by_first_rank.remove(&batch.first_rank());
        name_entry(&batch).map(|entry| self.by_name.remove(&entry));
        self.limited -= usize::from(batch.header.rare.max_running.is_some());
        Some(*batch)
    }

    pub fn get(&self, id: &u64) -> Option<&Batch> {
        self.in_slot(*self.by_id.get(id)?)
    }

    pub fn get_mut(&mut self, id: &u64) -> Option<&mut Batch> {
        self.slots[*self.by_id.get(id)? as usize].as_deref_mut()
    }

    pub fn range<R: RangeBounds<u64>>(&self, ids: R) -> impl DoubleEndedIterator<Item = &Batch> + use<'_, R> {
        self.by_id.range(ids).filter_map(|(_, slot)| self.in_slot(*slot))
    }

    pub fn values(&self) -> impl Iterator<Item = &Batch> {
        self.range(..)
    }

    /// The owner's latest batch of this name.
    pub fn named(&self, owner: &str, name: &str) -> Option<u64> {
        self.all_named(owner, name, ..).next_back().map(|batch| batch.id)
    }

    /// The owner's batches of this name among these ids, oldest first.
    pub fn all_named<'a>(
        &'a self,
        owner: &'a str,
        name: &'a str,
        ids: impl RangeBounds<u64>,
    ) -> impl DoubleEndedIterator<Item = &'a Batch> {
        let hash = name_hash(owner, name);
        let bound = |bound: Bound<&u64>, otherwise| match bound {
            Bound::Unbounded => Bound::Included((hash, otherwise)),
            bound => bound.map(|id| (hash, *id)),
        };
        let entries = self.by_name.range((bound(ids.start_bound(), 0), bound(ids.end_bound(), u64::MAX)));
        let batches = entries.filter_map(|(_, id)| self.get(id));
        batches.filter(move |batch| batch.header.owner == owner && batch.header.name.as_deref() == Some(name))
    }

    /// The batch of this job, if it has a limit on running jobs.
    pub fn limited_at(&mut self, rank: Rank) -> Option<&mut Batch> {
        (self.limited > 0).then(|| self.at_mut(rank))?.filter(|batch| batch.header.rare.max_running.is_some())
    }

    fn in_slot(&self, slot: Slot) -> Option<&Batch> {
        self.slots.get(slot as usize)?.as_deref()
    }

    fn slot_of(&self, rank: Rank) -> Option<Slot> {
        let has_it = |slot: &Slot| self.in_slot(*slot).is_some_and(|batch| batch.ranks().contains(&rank));
        if !has_it(&self.latest.get()) {
            let recent = &self.recent[rank as usize % RECENT];
            if !has_it(&recent.get()) {
                recent.set(
                    self.by_first_rank.range(..=rank).next_back().map(|(_, slot)| *slot).filter(has_it)?,
                );
            }
            self.latest.set(recent.get());
        }
        Some(self.latest.get())
    }

    pub fn at(&self, rank: Rank) -> Option<&Batch> {
        self.in_slot(self.slot_of(rank)?)
    }

    pub fn at_mut(&mut self, rank: Rank) -> Option<&mut Batch> {
        let slot = self.slot_of(rank)?;
        self.slots[slot as usize].as_deref_mut()
    }
}
