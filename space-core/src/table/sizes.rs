//! Holds the efforts and large inputs of the jobs that are ready or running. `jobs/measure.rs` works them out. They are not
//! stored, and are measured again after a restart.

use super::{JobTable, run};
use crate::estimates::Effort;
use crate::tuples::{Rank, Ranks};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

/// A smaller input does not matter for where its job runs.
pub const LARGE: u64 = 1 << 20;
/// The most jobs of one batch or step that are measured ahead.
const WINDOW: usize = 250_000;
/// Efforts are sorted into so many classes for each doubling.
const CLASSES: f64 = 16.0;

#[derive(Debug, Clone, PartialEq)]
pub struct LargeInput {
    /// The first 64 bits of the hash of the file or folder.
    pub start: u64,
    pub bytes: u64,
    /// The store of the site that keeps it.
    pub store: Option<Arc<str>>,
}

pub fn start_of(source: &str) -> Option<u64> {
    u64::from_str_radix(source.trim_start_matches("tree:").get(..16)?, 16).ok()
}

pub struct JobSize {
    pub effort: Option<Effort>,
    pub inputs: Arc<[LargeInput]>,
}

impl JobSize {
    /// The store that keeps most of its inputs.
    pub fn home(&self) -> Option<&Arc<str>> {
        let bytes_in = |store: &&Arc<str>| {
            let there = self.inputs.iter().filter(|input| input.store.as_ref() == Some(store));
            there.fold(0u64, |sum, input| sum.saturating_add(input.bytes))
        };
        self.inputs.iter().filter_map(|input| input.store.as_ref()).max_by_key(bytes_in)
    }
}

/// The jobs whose inputs one store keeps.
pub struct Home {
    pub ranks: Ranks,
    /// When one of them last started there, or else when the first became ready.
    pub since: Duration,
}

/// The measured jobs of one batch or step.
#[derive(Default)]
pub struct SizedJobs {
    jobs: HashMap<Rank, JobSize>,
    by_effort: BTreeMap<i16, Ranks>,
    pub homes: BTreeMap<Arc<str>, Home>,
    pub homeless: Ranks,
}

/// The bounds keep the classes few, whatever an expression gives.
fn class_of(effort: Effort) -> i16 {
    (effort.amount.log2().clamp(-32.0, 96.0) * CLASSES).round() as i16
}

impl SizedJobs {
    /// The jobs by their rough effort, the largest first.
    pub fn classes(&self) -> impl DoubleEndedIterator<Item = (f64, &Ranks)> + ExactSizeIterator {
        self.by_effort.iter().rev().map(|(class, ranks)| ((f64::from(*class) / CLASSES).exp2(), ranks))
    }

    fn insert(&mut self, rank: Rank, size: JobSize, now: Duration) {
        size.effort.map(|effort| self.by_effort.entry(class_of(effort)).or_default().insert(rank));
        let ranks = match size.home() {
            Some(store) => {
                &mut self.homes.entry(store.clone()).or_insert(Home { ranks: Ranks::new(), since: now }).ranks
            }
            None => &mut self.homeless,
        };
        ranks.insert(rank);
        self.jobs.insert(rank, size);
    }

    fn remove(&mut self, rank: Rank) {
        let Some(size) = self.jobs.remove(&rank) else { return };
        if let Some(class) = size.effort.map(class_of)
            && self.by_effort.get_mut(&class).is_some_and(|ranks| ranks.remove(rank) && ranks.is_empty())
        {
            self.by_effort.remove(&class);
        }
        self.homeless.remove(rank);
        if let Some(store) = size.home()
            && self.homes.get_mut(store).is_some_and(|home| home.ranks.remove(rank) && home.ranks.is_empty())
        {
            self.homes.remove(store);
        }
    }
}

#[derive(Default)]
pub struct Sizes {
    /// By the first rank of the batch or step.
    groups: BTreeMap<Rank, SizedJobs>,
    pub unmeasured: Ranks,
    /// Jobs beyond the window of their group.
    deferred: Ranks,
    measured: Ranks,
}

impl JobTable {
    pub fn sized_jobs(&self, rank: Rank) -> Option<&SizedJobs> {
        let batch = (!self.sizes.groups.is_empty()).then(|| self.find_batch(rank))??;
        self.sizes.groups.get(batch.similar_jobs(rank).start())
    }

    pub fn size(&self, rank: Rank) -> Option<&JobSize> {
        self.sized_jobs(rank)?.jobs.get(&rank)
    }

    pub fn effort(&self, rank: Rank) -> Option<Effort> {
        self.size(rank)?.effort
    }

    pub fn large_inputs(&self, rank: Rank) -> &[LargeInput] {
        self.size(rank).map_or(&[], |size| &size.inputs)
    }

    /// The run time that is expected of a job from the others of its batch or step.
    pub fn mean_seconds(&self, rank: Rank) -> Option<f64> {
        self.runtime_stats(rank)?.mean_for(self.effort(rank).map(|effort| effort.amount))
    }

    /// Queues jobs to be measured, unless they have been.
    pub(super) fn ask_for_sizes(&mut self, ranks: &Ranks) {
        self.sizes.unmeasured |= ranks - &self.sizes.measured - &self.sizes.deferred;
    }

    /// The next job to measure.
    pub fn next_unmeasured(&mut self) -> Option<Rank> {
        loop {
            let rank = self.sizes.unmeasured.min()?;
            let full = self.sized_jobs(rank).filter(|group| group.jobs.len() >= WINDOW);
            let Some(batch) = full.and(self.find_batch(rank)) else {
                self.sizes.unmeasured.remove(rank);
                return Some(rank);
            };
            let rest = run(batch.similar_jobs(rank)) & &self.sizes.unmeasured;
            self.sizes.unmeasured -= &rest;
            self.sizes.deferred |= rest;
        }
    }

    /// With None, nothing is worth remembering of the job.
    pub fn set_size(&mut self, rank: Rank, size: Option<JobSize>, now: Duration) {
        self.sizes.measured.insert(rank);
        if let Some((size, batch)) = size.zip(self.batches.at(rank)) {
            self.sizes.groups.entry(*batch.similar_jobs(rank).start()).or_default().insert(rank, size, now);
        }
    }

    /// Notes that a job has started at the site with this store.
    pub fn note_start_at(&mut self, rank: Rank, store: &str, now: Duration) {
        let batch = (!self.sizes.groups.is_empty()).then(|| self.batches.at(rank)).flatten();
        let group = batch.and_then(|batch| self.sizes.groups.get_mut(batch.similar_jobs(rank).start()));
        if let Some(home) = group.and_then(|group| group.homes.get_mut(store)) {
            home.since = now;
        }
    }

    pub fn forget_size(&mut self, rank: Rank) {
        let Sizes { groups, unmeasured, deferred, measured } = &mut self.sizes;
        unmeasured.remove(rank);
        deferred.remove(rank);
        let Some(batch) = measured.remove(rank).then(|| self.batches.at(rank)).flatten() else { return };
        let similar = batch.similar_jobs(rank);
        let Some(group) = groups.get_mut(similar.start()) else { return };
        group.remove(rank);
        let left = group.jobs.len();
        if left == 0 {
            groups.remove(similar.start());
        }
        if (left == WINDOW * 3 / 4 || left == 0) && !deferred.is_empty() {
            let next = run(similar) & &*deferred;
            *deferred -= &next;
            *unmeasured |= next;
        }
    }

    /// For jobs that have ended, or whose inputs may change.
    pub fn forget_sizes(&mut self, ranks: &Ranks) {
        self.sizes.unmeasured -= ranks;
        self.sizes.deferred -= ranks;
        (ranks & &self.sizes.measured).iter().for_each(|rank| self.forget_size(rank));
    }
}
