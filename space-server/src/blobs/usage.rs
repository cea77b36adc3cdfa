//! Keeps in memory which stored files are in use, so that a collection spares them.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

/// The first 128 bits of a hash, which are small enough to keep in memory for millions of files.
pub fn short_hash(hash: &str) -> u128 {
    hash.get(..32).and_then(|start| u128::from_str_radix(start, 16).ok()).unwrap_or_default()
}

#[derive(Default)]
pub struct FileUsage {
    /// How many running requests name each file.
    pub held: HashMap<u128, usize>,
    /// How many uploaders have yet to use each file, and when the last one pinned it. After a restart, one is assumed.
    pub pins: HashMap<u128, (usize, Instant)>,
    /// The copies whose removal may have been committed.
    pub leaving: HashMap<u128, u64>,
    /// During a collection, the files that are still candidates for removal.
    pub removal_candidates: HashSet<u128>,
}

/// The contents of a few folders, newest first. They are cached because a taker asks about each file of a folder in turn.
#[derive(Default)]
pub struct Members(pub VecDeque<(String, Arc<HashSet<u128>>)>);

impl FileUsage {
    pub fn note_pin(&mut self, hash: &str) {
        self.removal_candidates.remove(&short_hash(hash));
        let earlier = self.pins.get(&short_hash(hash)).map_or(0, |(count, _)| *count);
        self.pins.insert(short_hash(hash), (earlier + 1, Instant::now()));
    }

    pub fn leaving(&self, hash: &str) -> Option<u64> {
        self.leaving.get(&short_hash(hash)).copied()
    }
}
