//! Holds the sets of jobs by Status, Outcome, Owner and ServerID.

use crate::tuples::{Rank, Ranks};
use space_model::job::{Outcome, Status};
use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

#[derive(Default)]
pub struct Sets {
    statuses: [Ranks; 4],
    outcomes: [Ranks; 4],
    owners: BTreeMap<String, Ranks>,
    takers: HashMap<String, Ranks>,
    exceptions: HashMap<String, Ranks>,
    pub running: Ranks,
    /// DONE jobs that were taken from the space, and that templates no longer match.
    pub hidden: Ranks,
    /// Jobs on hold. They start no new attempt until they are released, but one may still be running.
    pub held: Ranks,
    /// Jobs that start no attempt because they wait for other jobs.
    pub blocked: Ranks,
    /// Jobs that stay out of the ready queues until an I/O task has prepared their inputs.
    pub awaiting_inputs: Ranks,
    /// Jobs that stay out of the ready queues until they have been looked up in the index for reuse. It may also have jobs
    /// that are no longer NEW.
    pub awaiting_lookup: Ranks,
    /// Jobs that were looked up in vain.
    pub missed: Ranks,
    /// Succeeded jobs that the index for reuse has dealt with, those that it is about to, and those that were reused.
    pub keyed: Ranks,
    pub to_key: Ranks,
    pub reused: Ranks,
}

impl Sets {
    pub fn with(&self, status: Status) -> &Ranks {
        &self.statuses[status as usize]
    }

    pub fn ended(&self, outcome: Outcome) -> &Ranks {
        &self.outcomes[outcome as usize]
    }

    /// The jobs that ended with this exception.
    pub fn raised(&self, name: &str) -> Option<&Ranks> {
        self.exceptions.get(name)
    }

    pub fn of(&self, owner: &str) -> Option<&Ranks> {
        self.owners.get(owner)
    }

    pub(super) fn on(&self, taker: &str) -> Option<&Ranks> {
        self.takers.get(taker)
    }

    pub fn owners(&self) -> impl Iterator<Item = &str> {
        self.owners.keys().map(String::as_str)
    }

    pub fn takers(&self) -> impl Iterator<Item = &str> {
        self.takers.keys().map(String::as_str)
    }

    pub fn status(&self, rank: Rank) -> Option<Status> {
        Status::ALL.into_iter().find(|status| self.with(*status).contains(rank))
    }

    fn set_status(&mut self, rank: Rank, status: Status) {
        self.statuses.iter_mut().for_each(|set| _ = set.remove(rank));
        self.statuses[status as usize].insert(rank);
        self.running.remove(rank);
    }

    pub fn add(&mut self, ranks: RangeInclusive<Rank>, owner: &str) {
        if !ranks.is_empty() {
            self.statuses[Status::New as usize].insert_range(ranks.clone());
            self.owners.entry(owner.into()).or_default().insert_range(ranks);
        }
    }

    pub(super) fn set_taker(&mut self, rank: Rank, taker: &str, has: bool) {
        if has {
            match self.takers.get_mut(taker) {
                Some(ranks) => _ = ranks.insert(rank),
                None => _ = self.takers.insert(taker.into(), [rank].into()),
            }
        } else if self.takers.get_mut(taker).is_some_and(|ranks| ranks.remove(rank) && ranks.is_empty()) {
            self.takers.remove(taker);
        }
    }

    /// Sets a job's Status and taker. For a job that ends, use `finish`.
    pub fn place(&mut self, rank: Rank, status: Status, taker: Option<&str>, running: bool) {
        self.set_status(rank, status);
        taker.into_iter().for_each(|taker| self.set_taker(rank, taker, true));
        if running {
            self.running.insert(rank);
        }
    }

    pub fn finish(&mut self, rank: Rank, outcome: Outcome, taker: Option<&str>, exception: Option<String>) {
        self.place(rank, Status::Done, taker, false);
        self.outcomes[outcome as usize].insert(rank);
        [&mut self.held, &mut self.blocked, &mut self.awaiting_inputs]
            .into_iter()
            .for_each(|set| _ = set.remove(rank));
        exception.map(|name| self.exceptions.entry(name).or_default().insert(rank));
    }

    /// Sets the Status of many jobs, none of which a taker holds.
    pub fn place_all(&mut self, ranks: &Ranks, status: Status) {
        self.statuses.iter_mut().for_each(|set| *set -= ranks);
        self.statuses[status as usize] |= ranks;
    }

    pub fn finish_all(&mut self, ranks: &Ranks, outcome: Outcome) {
        self.place_all(ranks, Status::Done);
        self.outcomes[outcome as usize] |= ranks;
        [&mut self.held, &mut self.blocked, &mut self.awaiting_inputs]
            .into_iter()
            .for_each(|set| *set -= ranks);
    }

    /// Removes DONE jobs from the indexes that say how they ended.
    pub fn clear(&mut self, ranks: &Ranks) {
        self.statuses
            .iter_mut()
            .chain(&mut self.outcomes)
            .chain([&mut self.hidden, &mut self.missed, &mut self.keyed, &mut self.to_key, &mut self.reused])
            .for_each(|set| *set -= ranks);
        for sets in [&mut self.takers, &mut self.exceptions] {
            sets.retain(|_, set| {
                *set -= ranks;
                !set.is_empty()
            });
        }
    }

    pub fn remove(&mut self, ranks: &Ranks, owner: &str) {
        self.clear(ranks);
        self.owners.get_mut(owner).into_iter().for_each(|set| *set -= ranks);
    }
}
