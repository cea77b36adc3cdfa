//! Finds the published batches by id, rank or name.

use super::batch::Batch;
use super::runtime_stats::RuntimeStats;
use crate::tuples::Rank;
use lru::LruCache;
use space_model::spec::Needs;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::num::NonZero;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

const SHARED: NonZero<usize> = NonZero::new(1024).unwrap();

pub struct Batches {
    /// Boxed, since a tree that is filled in order leaves its nodes half empty.
    by_id: BTreeMap<u64, Box<Batch>>,
    by_first_rank: BTreeMap<Rank, u64>,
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
        let (by_id, by_first_rank, by_name) = Default::default();
        let (needs, empty_stats) = (LruCache::new(SHARED), LruCache::new(SHARED));
        Self { by_id, by_first_rank, by_name, limited: 0, needs, empty_stats }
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
        self.by_first_rank.insert(batch.first_rank(), id);
        self.by_name.extend(name_entry(&batch));
        self.limited += usize::from(batch.header.rare.max_running.is_some());
        self.by_id.insert(id, batch);
        self.reset_stats(id);
        self.shrink(id);
    }

    /// Gives a batch the empty statistics of its task type.
    pub fn reset_stats(&mut self, id: u64) {
        let Some(batch) = self.by_id.get_mut(&id) else { return };
        let task = batch.header.task.clone();
        let stats = self.empty_stats.get_or_insert(task.clone(), || RuntimeStats::new(task, None).into());
        (batch.header.task, batch.runtime_stats) = (stats.task.clone(), stats.clone());
    }

    /// Frees what a batch of a single job no longer needs, or can share with others.
    pub fn shrink(&mut self, id: u64) {
        let Some(batch) = self.by_id.get_mut(&id).filter(|batch| batch.is_single()) else { return };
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
        let batch = self.by_id.remove(id)?;
        self.by_first_rank.remove(&batch.first_rank());
        name_entry(&batch).map(|entry| self.by_name.remove(&entry));
        self.limited -= usize::from(batch.header.rare.max_running.is_some());
        Some(*batch)
    }

    pub fn get(&self, id: &u64) -> Option<&Batch> {
        self.by_id.get(id).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, id: &u64) -> Option<&mut Batch> {
        self.by_id.get_mut(id).map(Box::as_mut)
    }

    pub fn range<R: RangeBounds<u64>>(&self, ids: R) -> impl DoubleEndedIterator<Item = &Batch> + use<'_, R> {
        self.by_id.range(ids).map(|(_, batch)| &**batch)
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

    fn last_from(&self, rank: Rank) -> Option<u64> {
        self.by_first_rank.range(..=rank).next_back().map(|(_, id)| *id)
    }

    pub fn at(&self, rank: Rank) -> Option<&Batch> {
        self.get(&self.last_from(rank)?).filter(|batch| batch.ranks().contains(&rank))
    }

    pub fn at_mut(&mut self, rank: Rank) -> Option<&mut Batch> {
        let id = self.last_from(rank)?;
        self.get_mut(&id).filter(|batch| batch.ranks().contains(&rank))
    }
}
