//! The documents that have each value at one path.

use super::{Budget, Rank, Ranks};
use smol_str::SmolStr;
use space_model::template::{Path, Test, number};
use space_model::wire::{HintInfo, ValueCount};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Bound;

/// Longer values are filed under their start, which bounds the memory that one takes.
const KEY_BYTES: usize = 128;
/// A bitmap costs some hundred bytes however few ranks it holds.
const FEW: usize = 64;

/// Sized for the common case of a value that only one document has.
enum Postings {
    One(Rank),
    Several(Box<Several>),
}

enum Several {
    Few(Vec<Rank>),
    Many(Ranks),
}

impl Postings {
    fn insert(&mut self, rank: Rank) {
        match self {
            Self::One(only) if *only == rank => {}
            Self::One(only) => *self = Self::Several(Box::new(Several::Few(vec![*only, rank]))),
            Self::Several(several) => match &mut **several {
                Several::Few(ranks) if ranks.contains(&rank) => {}
                Several::Few(ranks) if ranks.len() < FEW => ranks.push(rank),
                Several::Few(ranks) => {
                    **several = Several::Many(ranks.iter().copied().chain([rank]).collect())
                }
                Several::Many(ranks) => drop(ranks.insert(rank)),
            },
        }
    }

    /// Tells whether nothing is left.
    fn remove(&mut self, rank: Rank) -> bool {
        match self {
            Self::One(only) => *only == rank,
            Self::Several(several) => match &mut **several {
                Several::Few(ranks) => {
                    ranks.retain(|other| *other != rank);
                    ranks.is_empty()
                }
                Several::Many(ranks) => ranks.remove(rank) && ranks.is_empty(),
            },
        }
    }

    fn len(&self) -> u64 {
        match self {
            Self::One(_) => 1,
            Self::Several(several) => match &**several {
                Several::Few(ranks) => ranks.len() as u64,
                Several::Many(ranks) => ranks.len(),
            },
        }
    }

    fn add_to(&self, all: &mut Ranks) {
        match self {
            Self::One(rank) => drop(all.insert(*rank)),
            Self::Several(several) => match &**several {
                Several::Few(ranks) => all.extend(ranks),
                Several::Many(ranks) => *all |= ranks,
            },
        }
    }
}

fn file<K: Ord>(map: &mut BTreeMap<K, Postings>, key: K, rank: Rank, present: bool) {
    match (map.entry(key), present) {
        (Entry::Vacant(entry), true) => drop(entry.insert(Postings::One(rank))),
        (Entry::Occupied(mut entry), true) => entry.get_mut().insert(rank),
        (Entry::Occupied(mut entry), false) => {
            if entry.get_mut().remove(rank) {
                entry.remove();
            }
        }
        (Entry::Vacant(_), false) => {}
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

/// An integer that sorts as the number does.
pub fn number_key(number: f64) -> u64 {
    if number.is_sign_negative() { !number.to_bits() } else { number.to_bits() | 1 << 63 }
}

/// Where the walk over a range of values stands.
#[derive(Clone)]
pub enum Walk {
    Prefix { prefix: SmolStr, after: Option<SmolStr> },
    Numbers { from: u64, to: u64 },
}

pub struct Index {
    pub text: String,
    pub path: Path,
    pub is_partition: bool,
    /// While it is being built, the first rank that it may lack.
    pub unbuilt: Option<Rank>,
    texts: BTreeMap<SmolStr, Postings>,
    numbers: BTreeMap<u64, Postings>,
}

impl Index {
    pub fn new(text: String, path: Path) -> Self {
        Self {
            text,
            path,
            is_partition: false,
            unbuilt: Some(0),
            texts: BTreeMap::new(),
            numbers: BTreeMap::new(),
        }
    }

    /// Files a document under a value, or takes it out.
    pub fn set(&mut self, value: &str, rank: Rank, present: bool) {
        file(&mut self.texts, text_key(value), rank, present);
        if let Some(number) = number(value) {
            file(&mut self.numbers, number_key(number), rank, present);
        }
    }

    pub fn count(&self, choices: &[SmolStr]) -> u64 {
        choices.iter().filter_map(|value| self.texts.get(&text_key(value))).map(Postings::len).sum()
    }

    pub fn lookup(&self, choices: &[SmolStr]) -> Ranks {
        let mut ranks = Ranks::new();
        choices
            .iter()
            .filter_map(|value| self.texts.get(&text_key(value)))
            .for_each(|postings| postings.add_to(&mut ranks));
        ranks
    }

    /// Adds the next values' documents to `ranks`, and tells whether the walk has ended.
    pub fn walk(&self, walk: &mut Walk, ranks: &mut Ranks, budget: &mut Budget) -> bool {
        let mut visit = |postings: &Postings| {
            postings.add_to(ranks);
            budget.spend(postings.len().min(FEW as u64) as usize)
        };
        match walk {
            Walk::Prefix { prefix, after } => {
                let from = after.clone().map_or(Bound::Included(prefix.clone()), Bound::Excluded);
                let mut values = self
                    .texts
                    .range((from, Bound::Unbounded))
                    .take_while(|(key, _)| key.starts_with(prefix.as_str()));
                *after = values.find(|(_, postings)| !visit(postings)).map(|(key, _)| key.clone());
                after.is_none()
            }
            Walk::Numbers { from, to } => {
                let mut values = self.numbers.range(*from..).take_while(|(key, _)| *key <= to);
                values.find(|(_, postings)| !visit(postings)).map(|(key, _)| *from = key + 1).is_none()
            }
        }
    }

    pub fn info(&self) -> HintInfo {
        let counts = self.texts.iter().take(if self.is_partition { 100 } else { 0 });
        HintInfo {
            path: self.text.clone(),
            ready: self.unbuilt.is_none(),
            values: self.texts.len() as u64,
            counts: counts
                .map(|(value, postings)| ValueCount { value: value.to_string(), tuples: postings.len() })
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
