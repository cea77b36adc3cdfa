//! Records which outputs are kept in the stores of sites, and whether those can still be reached.

use super::{Batch, start_of};
use crate::error::Result;
use crate::store::{Key, Table, Tx};
use crate::tuples::{Rank, Ranks, Token};
use serde::{Deserialize, Serialize};
use space_model::wire::KeptFile;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

/// The files of one job's result that a site keeps. Without this record, all its files are on the server.
#[derive(Clone, Serialize, Deserialize)]
pub struct Kept {
    pub store: Arc<str>,
    pub site: String,
    /// Of the attempt that made them, which belongs to another job if this one has reused its result.
    pub lease: String,
    /// By hash: the size, and whether the server has it too.
    pub files: BTreeMap<String, (u64, bool)>,
    /// The store no longer has them.
    pub is_lost: bool,
}

impl Kept {
    pub fn key(batch: u64, index: u64) -> Key {
        Key::new(Table::Kept).number(batch).number(index)
    }

    /// Whether this is one of its files, and not on the server.
    pub fn lacks(&self, hash: &str) -> bool {
        self.files.get(hash).is_some_and(|(_, is_saved)| !is_saved)
    }

    pub fn file(&self, hash: &str) -> KeptFile {
        KeptFile { hash: hash.into(), lease: self.lease.clone() }
    }

    pub fn unsaved(&self) -> impl Iterator<Item = KeptFile> {
        self.files.iter().filter(|(_, (_, is_saved))| !is_saved).map(|(hash, _)| self.file(hash))
    }

    pub fn bytes(&self) -> u64 {
        let sizes = self.files.values().filter(|_| !self.is_lost);
        sizes.fold(0, |sum, (size, _)| sum.saturating_add(*size))
    }
}

#[derive(Default)]
pub struct Store {
    /// The jobs whose files it holds, and the size of those.
    pub jobs: Ranks,
    pub bytes: u64,
    /// The files that it is to send, and those of them that its taker has not been told of.
    pub wanted: BTreeSet<KeptFile>,
    pub untold: BTreeSet<KeptFile>,
    /// While no taker has it, the time from which its files count as lost.
    pub deadline: Option<Duration>,
    pub is_gone: bool,
    /// Where the search for files to remove goes on.
    pub cursor: Rank,
}

#[derive(Default)]
pub struct KeptFiles {
    records: BTreeMap<Rank, Kept>,
    /// The start of each file's hash, and its job.
    by_hash: BTreeSet<(u64, Rank)>,
    /// The secret of the lease that made its files, and the job. Very many jobs may have the same file, but few the same lease.
    by_lease: BTreeSet<(u64, Rank)>,
    pub stores: BTreeMap<Arc<str>, Store>,
    /// The jobs with a file that the server lacks, and those whose store has lost their files.
    pub unsaved: Ranks,
    lost: Ranks,
    /// Jobs whose lost files a download waits for.
    pub asked_for: Ranks,
    /// Files may have been lost, or lost ones may be needed now.
    pub is_review_due: bool,
}

fn secret_of(lease: &str) -> u64 {
    Token::parse(lease).map_or(0, |token| token.secret)
}

impl KeptFiles {
    pub fn count(&self) -> usize {
        self.by_hash.len()
    }

    pub fn get(&self, rank: Rank) -> Option<&Kept> {
        self.records.get(&rank)
    }

    pub fn among(&self, ranks: &Ranks) -> Vec<Rank> {
        let span = ranks
            .min()
            .zip(ranks.max())
            .into_iter()
            .flat_map(|(first, last)| self.records.range(first..=last));
        span.map(|(rank, _)| *rank).filter(|rank| ranks.contains(*rank)).collect()
    }

    /// The jobs from the rank `first` on that have a file.
    pub fn with_file<'a>(&'a self, hash: &'a str, first: Rank) -> impl Iterator<Item = (Rank, &'a Kept)> {
        let ranks = start_of(hash)
            .into_iter()
            .flat_map(move |start| self.by_hash.range((start, first)..=(start, Rank::MAX)));
        ranks
            .filter_map(|(_, rank)| Some((*rank, self.get(*rank)?)))
            .filter(move |(_, kept)| kept.files.contains_key(hash))
    }

    /// The jobs whose results have this file in this store.
    pub fn holders<'a>(&'a self, store: &'a str, file: &'a KeptFile) -> impl Iterator<Item = Rank> {
        let is_it = move |kept: &Kept| !kept.is_lost && *kept.store == *store && kept.lease == file.lease;
        let secret = secret_of(&file.lease);
        let ranks = self.by_lease.range((secret, 0)..=(secret, Rank::MAX)).map(|(_, rank)| *rank);
        ranks.filter(move |rank| {
            self.get(*rank).is_some_and(|kept| is_it(kept) && kept.files.contains_key(&file.hash))
        })
    }

    pub fn holds(&self, store: &str, file: &KeptFile) -> bool {
        self.holders(store, file).next().is_some()
    }

    /// A store that has this file of one of these jobs, and the file's size.
    pub fn find<'a>(&'a self, hash: &'a str, jobs: RangeInclusive<Rank>) -> Option<(&'a Arc<str>, u64)> {
        let mut own = self.with_file(hash, *jobs.start()).take_while(|(rank, _)| jobs.contains(rank));
        let (_, kept) = own.find(|(_, kept)| !kept.is_lost)?;
        Some((&kept.store, kept.files.get(hash)?.0))
    }

    pub fn bytes_by_store(&self, jobs: RangeInclusive<Rank>) -> BTreeMap<Arc<str>, u64> {
        let mut sums = BTreeMap::<_, u64>::new();
        for (_, kept) in self.records.range(jobs.start()..).take_while(|(rank, _)| jobs.contains(rank)) {
            let sum = sums.entry(kept.store.clone()).or_default();
            *sum = sum.saturating_add(kept.bytes());
        }
        sums
    }

    pub fn is_lost(&self, rank: Rank) -> bool {
        let is_gone = |kept: &Kept| self.stores.get(&kept.store).is_none_or(|store| store.is_gone);
        self.unsaved.contains(rank) && self.get(rank).is_some_and(|kept| kept.is_lost || is_gone(kept))
    }

    /// The jobs with a file that neither the server nor a site can give.
    pub fn all_lost(&self) -> Ranks {
        let gone = self.stores.values().filter(|store| store.is_gone);
        gone.fold(self.lost.clone(), |all, store| all | &store.jobs) & &self.unsaved
    }

    /// When the next store's files count as lost.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.stores.values().filter_map(|store| store.deadline).min()
    }

    pub fn check_deadlines(&mut self, now: Duration) {
        for store in self.stores.values_mut() {
            if store.deadline.take_if(|deadline| *deadline <= now).is_some() {
                (store.is_gone, self.is_review_due) = (true, true);
            }
        }
    }

    /// Adds a record to the indexes. `deadline` is for a store that is new here and that no taker has.
    pub fn index(&mut self, rank: Rank, kept: Kept, deadline: Option<Duration>) {
        self.by_hash.extend(kept.files.keys().filter_map(|hash| Some((start_of(hash)?, rank))));
        self.by_lease.insert((secret_of(&kept.lease), rank));
        self.unsaved.extend(kept.unsaved().next().map(|_| rank));
        if kept.is_lost {
            self.lost.insert(rank);
            self.is_review_due = true;
        } else {
            let store = self
                .stores
                .entry(kept.store.clone())
                .or_insert_with(|| Store { deadline, ..Store::default() });
            store.jobs.insert(rank);
            store.bytes = store.bytes.saturating_add(kept.bytes());
            self.is_review_due |= store.is_gone;
        }
        self.records.insert(rank, kept);
    }

    pub fn remove(&mut self, tx: &mut Tx<'_>, batch: &Batch, rank: Rank) -> Option<Kept> {
        let kept = self.records.remove(&rank)?;
        tx.delete(Kept::key(batch.id, batch.index(rank)));
        self.by_lease.remove(&(secret_of(&kept.lease), rank));
        kept.files
            .keys()
            .filter_map(|hash| start_of(hash))
            .for_each(|start| _ = self.by_hash.remove(&(start, rank)));
        [&mut self.unsaved, &mut self.lost, &mut self.asked_for]
            .into_iter()
            .for_each(|set| _ = set.remove(rank));
        if let Some(store) = self.stores.get_mut(&kept.store) {
            store.bytes = store.bytes.saturating_sub(kept.bytes());
            for file in kept.unsaved() {
                store.wanted.remove(&file);
                store.untold.remove(&file);
            }
            if store.jobs.remove(rank) && store.jobs.is_empty() {
                self.stores.remove(&kept.store);
            }
        }
        Some(kept)
    }

    /// Notes that the server has one of a job's files.
    pub fn note_saved(&mut self, tx: &mut Tx<'_>, batch: &Batch, rank: Rank, hash: &str) -> Result<()> {
        let Some(kept) = self.records.get_mut(&rank).filter(|kept| kept.lacks(hash)) else { return Ok(()) };
        kept.files.entry(hash.into()).and_modify(|(_, is_saved)| *is_saved = true);
        if kept.unsaved().next().is_none() {
            self.unsaved.remove(rank);
        }
        if let Some(store) = self.stores.get_mut(&kept.store) {
            store.wanted.remove(&kept.file(hash));
            store.untold.remove(&kept.file(hash));
        }
        tx.put(Kept::key(batch.id, batch.index(rank)), kept)
    }

    /// Has a store send files. Returns whether that is new.
    pub fn want(&mut self, store: &str, files: impl IntoIterator<Item = KeptFile>) -> bool {
        let Some(Store { wanted, untold, .. }) = self.stores.get_mut(store) else { return false };
        let before = untold.len();
        untold.extend(files.into_iter().filter(|file| wanted.insert(file.clone())));
        untold.len() > before
    }
}
