//! A Bloom filter of a document's values, which lets a search skip most documents without reading them.

use super::Rank;
use serde::{Deserialize, Serialize};
use space_model::template::{Path, Template, Test, visit_values};
use space_model::xml::Element;
use std::collections::BTreeMap;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BloomFilter([u64; 3]);

impl BloomFilter {
    pub fn of(root: &Element) -> Self {
        let mut sketch = Self::default();
        visit_values(root, &mut |path, value| sketch.add(path, value));
        sketch
    }

    /// The bits that the filter of every matching document must have set.
    pub fn wanted_by(template: &Template) -> Self {
        let mut sketch = Self::default();
        for requirement in template.requirements() {
            if let Some(Test::OneOf(choices)) = &requirement.test
                && let [value] = &choices[..]
            {
                sketch.add(requirement.path, value);
            }
        }
        sketch
    }

    fn add(&mut self, path: Path, value: &str) {
        // Skip empty values. Every element with only child elements has one, and they would fill the filter.
        if !value.is_empty() {
            let hash = path.holding(value);
            for (shift, word) in (0..).step_by(6).zip(&mut self.0) {
                *word |= 1 << (hash >> shift & 63);
            }
        }
    }

    pub fn covers(&self, wanted: &Self) -> bool {
        self.0.iter().zip(wanted.0).all(|(has, wanted)| has & wanted == wanted)
    }
}

/// A map from ranks to Bloom filters. Neighbouring ranks share an entry, which halves the memory.
#[derive(Default)]
pub struct BloomFilters {
    /// For each block of 64 ranks, a bit mask of those that are present, and their filters in order.
    runs: BTreeMap<u64, (u64, Vec<BloomFilter>)>,
    len: u64,
}

fn bit(rank: Rank) -> u64 {
    1 << (rank % 64)
}

fn position(present: u64, rank: Rank) -> usize {
    (present & (bit(rank) - 1)).count_ones() as usize
}

impl BloomFilters {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn get(&self, rank: Rank) -> Option<&BloomFilter> {
        let (present, bloom_filters) =
            self.runs.get(&(rank / 64)).filter(|(present, _)| present & bit(rank) != 0)?;
        bloom_filters.get(position(*present, rank))
    }

    pub fn insert(&mut self, rank: Rank, sketch: BloomFilter) {
        let (present, bloom_filters) = self.runs.entry(rank / 64).or_default();
        if *present & bit(rank) == 0 {
            bloom_filters.insert(position(*present, rank), sketch);
            *present |= bit(rank);
            self.len += 1;
        }
    }

    pub fn remove(&mut self, rank: Rank) {
        let Some((present, bloom_filters)) =
            self.runs.get_mut(&(rank / 64)).filter(|(present, _)| present & bit(rank) != 0)
        else {
            return;
        };
        bloom_filters.remove(position(*present, rank));
        *present &= !bit(rank);
        self.len -= 1;
        if bloom_filters.is_empty() {
            self.runs.remove(&(rank / 64));
        } else if bloom_filters.len() * 4 <= bloom_filters.capacity() {
            bloom_filters.shrink_to_fit();
        }
    }

    /// The first rank that is present from this one on.
    pub fn next(&self, from: Rank) -> Option<Rank> {
        self.runs.range(from / 64..).find_map(|(run, (present, _))| {
            let later = if *run == from / 64 { present & !(bit(from) - 1) } else { *present };
            (later != 0).then(|| run * 64 + u64::from(later.trailing_zeros()))
        })
    }
}
