//! An index from the values at one path to the documents that have them.

use super::{Budget, Rank, Ranks};
use smol_str::SmolStr;
use space_model::template::{Path, Test, number};
use space_model::wire::{HintInfo, ValueCount};
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::ops::Bound;

/// Longer values are indexed by a prefix of this length and a hash, which bounds the memory of each key.
const KEY_BYTES: usize = 128;
/// Up to this many ranks are kept in a list, since even a small bitmap costs some hundred bytes.
const FEW: usize = 64;

/// A placeholder in `keys` for a value whose ranks are in `several`. No tuple has this rank.
const SEVERAL: Rank = Rank::MAX;

enum Several {
    Few(Vec<Rank>),
    Many(Ranks),
}

/// The documents for each key, optimized for the common case of one document per key.
#[derive(Default)]
struct Postings<K> {
    keys: BTreeMap<K, Rank>,
    several: HashMap<K, Several>,
}

impl<K: Ord + Hash + Clone> Postings<K> {
    fn insert(&mut self, key: K, rank: Rank) {
        let only = self.keys.entry(key.clone()).or_insert(rank);
        if *only == rank {
            return;
        }
        let first = std::mem::replace(only, SEVERAL);
        let several = self.several.entry(key).or_insert_with(|| Several::Few(vec![first]));
        match several {
            Several::Few(ranks) if ranks.contains(&rank) => {}
            Several::Few(ranks) if ranks.len() < FEW => ranks.push(rank),
            Several::Few(ranks) => *several = Several::Many(ranks.iter().copied().chain([rank]).collect()),
            Several::Many(ranks) => _ = ranks.insert(rank),
        }
    }

    fn remove(&mut self, key: &K, rank: Rank) {
        let emptied = match self.several.get_mut(key) {
            None => self.keys.get(key) == Some(&rank),
            Some(Several::Few(ranks)) => {
                ranks.retain(|other| *other != rank);
                ranks.is_empty()
            }
            Some(Several::Many(ranks)) => ranks.remove(rank) && ranks.is_empty(),
        };
        if emptied {
            self.keys.remove(key);
            self.several.remove(key);
        }
    }

    fn set(&mut self, key: K, rank: Rank, present: bool) {
        if present { self.insert(key, rank) } else { self.remove(&key, rank) }
    }

    fn count(&self, (key, only): (&K, &Rank)) -> u64 {
        match (*only == SEVERAL).then(|| self.several.get(key)).flatten() {
            None => 1,
            Some(Several::Few(ranks)) => ranks.len() as u64,
            Some(Several::Many(ranks)) => ranks.len(),
        }
    }

    fn add_to(&self, (key, only): (&K, &Rank), all: &mut Ranks) {
        match (*only == SEVERAL).then(|| self.several.get(key)).flatten() {
            None => _ = all.insert(*only),
            Some(Several::Few(ranks)) => all.extend(ranks),
            Some(Several::Many(ranks)) => *all |= ranks,
        }
    }

    /// Adds the documents of `entries` to `all`. If the budget runs out, stops and returns the last key added.
    fn gather<'a>(
        &'a self,
        mut entries: impl Iterator<Item = (&'a K, &'a Rank)>,
        all: &mut Ranks,
        budget: &mut Budget,
    ) -> Option<&'a K> {
        let last = entries.find(|entry| {
            self.add_to(*entry, all);
            !budget.spend(self.count(*entry).min(FEW as u64) as usize)
        });
        last.map(|(key, _)| key)
    }
}

fn start(value: &str) -> &str {
    &value[..value.floor_char_boundary(KEY_BYTES)]
}

fn text_key(value: &str) -> SmolStr {
    match start(value) {
        start if start.len() == value.len() => value.into(),
        start => smol_str::format_smolstr!("{start}…{:x}", Path::ROOT.holding(value)),
    }
}

/// Maps a number to an integer with the same sort order.
pub fn number_key(number: f64) -> u64 {
    if number.is_sign_negative() { !number.to_bits() } else { number.to_bits() | 1 << 63 }
}

/// The position of a scan over a range of indexed values.
#[derive(Clone)]
pub enum Walk {
    Prefix { prefix: SmolStr, after: Option<SmolStr> },
    Numbers { from: u64, to: u64 },
}

pub struct Index {
    pub text: String,
    pub path: Path,
    pub is_partition: bool,
    /// While the index is being built, the first rank that it may still lack.
    pub unbuilt: Option<Rank>,
    texts: Postings<SmolStr>,
    numbers: Postings<u64>,
}

impl Index {
    pub fn new(text: String, path: Path) -> Self {
        Self {
            text,
            path,
            is_partition: false,
            unbuilt: Some(0),
            texts: Postings::default(),
            numbers: Postings::default(),
        }
    }

    /// Adds a document under a value, or removes it.
    pub fn set(&mut self, value: &str, rank: Rank, present: bool) {
        self.texts.set(text_key(value), rank, present);
        if let Some(number) = number(value) {
            self.numbers.set(number_key(number), rank, present);
        }
    }

    fn entries(&self, choices: &[SmolStr]) -> impl Iterator<Item = (&SmolStr, &Rank)> {
        choices.iter().filter_map(|value| self.texts.keys.get_key_value(&text_key(value)))
    }

    pub fn count(&self, choices: &[SmolStr]) -> u64 {
        self.entries(choices).map(|entry| self.texts.count(entry)).sum()
    }

    pub fn lookup(&self, choices: &[SmolStr]) -> Ranks {
        let mut ranks = Ranks::new();
        self.entries(choices).for_each(|entry| self.texts.add_to(entry, &mut ranks));
        ranks
    }

    /// Adds the documents of the next values to `ranks`, and returns whether the end of the range was reached.
    pub fn walk(&self, walk: &mut Walk, ranks: &mut Ranks, budget: &mut Budget) -> bool {
        match walk {
            Walk::Prefix { prefix, after } => {
                let from = after.clone().map_or(Bound::Included(prefix.clone()), Bound::Excluded);
                let entries = self
                    .texts
                    .keys
                    .range((from, Bound::Unbounded))
                    .take_while(|(key, _)| key.starts_with(prefix.as_str()));
                *after = self.texts.gather(entries, ranks, budget).cloned();
                after.is_none()
            }
            Walk::Numbers { from, to } => {
                let entries = self.numbers.keys.range(*from..).take_while(|(key, _)| *key <= to);
                self.numbers.gather(entries, ranks, budget).map(|key| *from = key + 1).is_none()
            }
        }
    }

    pub fn info(&self) -> HintInfo {
        let counts = self.texts.keys.iter().take(if self.is_partition { 100 } else { 0 });
        HintInfo {
            path: self.text.clone(),
            ready: self.unbuilt.is_none(),
            values: self.texts.keys.len() as u64,
            counts: counts
                .map(|entry| ValueCount { value: entry.0.to_string(), tuples: self.texts.count(entry) })
                .collect(),
        }
    }
}

impl Walk {
    pub fn over(test: &Test) -> Option<Self> {
        match test {
            Test::OneOf(_) => None,
            Test::Prefix(prefix) => Some(Self::Prefix { prefix: start(prefix).into(), after: None }),
            Test::Between(low, high) => Some(Self::Numbers { from: number_key(*low), to: number_key(*high) }),
        }
    }
}
