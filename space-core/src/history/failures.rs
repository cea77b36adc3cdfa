//! Groups a batch's failed jobs by reason and by taker.

use crate::tuples::{Rank, Ranks};
use serde::{Deserialize, Serialize};
use space_model::job::Cause;

/// The most groups by reason, since each job's reason may name a different file. Further failures are grouped by cause.
const REASONS: usize = 20;

const TAKERS: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub struct Group {
    likeness: String,
    /// The jobs' exact reason if all have the same, and otherwise `likeness`.
    pub reason: String,
    pub cause: Option<Cause>,
    pub takers: Vec<(Option<String>, Ranks)>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Groups(pub Vec<Group>);

/// Finds the item that fits, or adds one. Returns it with its index.
pub fn entry<T>(items: &mut Vec<T>, fits: impl Fn(&T) -> bool, new: impl FnOnce() -> T) -> (usize, &mut T) {
    let place = items.iter().position(fits).unwrap_or(items.len());
    if place == items.len() {
        items.push(new());
    }
    (place, &mut items[place])
}

impl Groups {
    pub fn add(
        &mut self,
        rank: Rank,
        (reason, mut likeness): (&str, String),
        cause: Option<Cause>,
        taker: Option<&str>,
    ) {
        // An identical reason joins its group first, since a sweep value can occur in a reason by chance, as 1
        // does in result_1.csv.
        if let Some(same) = self.0.iter().find(|group| group.reason == reason) {
            likeness = same.likeness.clone();
        }
        if self.0.len() >= REASONS && self.0.iter().all(|group| group.likeness != likeness) {
            likeness = format!("other reasons of the kind {}", serde_json::json!(cause));
        }
        let new = || Group { likeness: likeness.clone(), reason: reason.into(), cause, takers: Vec::new() };
        let (_, group) = entry(&mut self.0, |group| group.likeness == likeness, new);
        if group.reason != reason {
            group.reason = likeness;
        }
        let is_known = group.takers.iter().any(|(known, _)| known.as_deref() == taker);
        let taker = taker.filter(|_| is_known || group.takers.len() < TAKERS);
        let new = || (taker.map(String::from), Ranks::new());
        entry(&mut group.takers, |(known, _)| known.as_deref() == taker, new).1.1.insert(rank);
    }

    /// Removes these jobs, and returns how many of them were in a group.
    pub fn remove(&mut self, ranks: &Ranks) -> u64 {
        let mut removed = 0;
        self.0.retain_mut(|group| {
            group.takers.retain_mut(|(_, own)| {
                removed += own.intersection_len(ranks);
                *own -= ranks;
                !own.is_empty()
            });
            !group.takers.is_empty()
        });
        removed
    }
}
