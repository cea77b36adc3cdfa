//! The built-in indexes of jobs by Status, Outcome, Owner and ServerID.

use super::{Jobs, run};
use crate::caller::Caller;
use crate::error::Result;
use crate::space::{Candidates, Rank, Ranks};
use crate::store::Tx;
use space_model::id::Id;
use space_model::job::{JOB, NAMESPACE, Outcome, Status};
use space_model::template::{Path, Template, Test};
use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

/// The fields whose indexes are exact, so that a hit needs no check against the tuple.
const EXACT: [&str; 5] = ["Status", "Outcome", "Batch", "Owner", "ServerID"];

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

    pub fn on(&self, taker: &str) -> Option<&Ranks> {
        self.takers.get(taker)
    }

    pub fn owners(&self) -> impl Iterator<Item = &str> {
        self.owners.keys().map(String::as_str)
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

    pub fn set_taker(&mut self, rank: Rank, taker: &str, has: bool) {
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
            .chain([&mut self.hidden])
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

impl Jobs {
    /// The caller's jobs that may match a template. With `takes`, only jobs that can be taken now.
    pub fn candidates(
        &self,
        tx: &Tx<'_>,
        caller: &Caller,
        template: &Template,
        takes: bool,
    ) -> Result<Candidates> {
        let mut candidates = Candidates { certain: true, ..Candidates::default() };
        if self.batches.is_empty() || !template.admits_root(NAMESPACE, JOB) {
            return Ok(candidates);
        }
        let mut sets: Vec<Cow<'_, Ranks>> = Vec::new();
        for field in ["JobID"].iter().chain(&EXACT) {
            let path = Path::ROOT.child(JOB).child(field);
            for requirement in template.requirements().iter().filter(|requirement| requirement.path == path) {
                let each: Vec<_> = match &requirement.test {
                    Some(Test::OneOf(choices)) => choices
                        .iter()
                        .map(|value| self.having(tx, caller, field, value))
                        .collect::<Result<_>>()?,
                    Some(test) if *field != "JobID" => {
                        let values = self.values(field).filter(|value| test.admits(value));
                        values.map(|value| self.having(tx, caller, field, &value)).collect::<Result<_>>()?
                    }
                    _ => continue,
                };
                sets.push(
                    each.into_iter()
                        .flatten()
                        .reduce(|all, set| Cow::Owned(all.into_owned() | &*set))
                        .unwrap_or_default(),
                );
                candidates.indexes.push(format!("/{JOB}/{field}"));
            }
        }
        if caller.is_taker() {
            sets.push(Cow::Borrowed(self.sets.with(Status::New)));
        } else if let Some(owner) = caller.only() {
            sets.push(self.sets.of(owner).map(Cow::Borrowed).unwrap_or_default());
        }
        sets.sort_by_cached_key(|set| set.len());
        let narrowed = sets.into_iter().reduce(|a, b| Cow::Owned(&*a & &*b)).map(Cow::into_owned);
        candidates.ranks =
            narrowed.unwrap_or_else(|| self.sets.statuses.iter().fold(Ranks::new(), |all, set| all | set));
        candidates.ranks -= &self.sets.hidden;
        if takes {
            candidates.ranks -= self.sets.with(Status::Submitted);
            candidates.ranks -= self.sets.with(Status::Waiting);
            candidates.ranks -= &self.sets.awaiting_inputs;
            for (_, ranks) in
                self.sets.owners.iter().filter(|(owner, _)| self.exhausted_quota(owner).is_some())
            {
                candidates.ranks -= ranks & self.sets.with(Status::New);
            }
        }
        candidates.certain = template.asks_only_for(NAMESPACE, &EXACT);
        Ok(candidates)
    }

    /// All values that jobs can have in one of the `EXACT` fields.
    fn values(&self, field: &str) -> Box<dyn Iterator<Item = String> + '_> {
        match field {
            "Status" => Box::new(Status::ALL.iter().map(Status::to_string)),
            "Outcome" => Box::new(Outcome::ALL.iter().map(Outcome::to_string)),
            "Batch" => Box::new(self.batches.keys().map(u64::to_string)),
            "Owner" => Box::new(self.sets.owners.keys().cloned()),
            _ => Box::new(self.sets.takers.keys().cloned()),
        }
    }

    fn having(
        &self,
        tx: &Tx<'_>,
        caller: &Caller,
        field: &str,
        value: &str,
    ) -> Result<Option<Cow<'_, Ranks>>> {
        let batch = |id: u64| self.batches.get(&id).filter(|batch| batch.count() > 0);
        let kept = match (field, value.parse()) {
            ("Status", _) => Status::ALL
                .into_iter()
                .find(|status| status.as_str() == value)
                .map(|status| self.sets.with(status)),
            ("Outcome", _) => Outcome::ALL
                .into_iter()
                .find(|outcome| outcome.as_str() == value)
                .map(|outcome| self.sets.ended(outcome)),
            ("Owner", _) => self.sets.owners.get(value),
            ("ServerID", _) => self.sets.takers.get(value),
            ("Batch", Ok(Id::Batch(id))) if id.to_string() == value => {
                return Ok(batch(id).map(|batch| Cow::Owned(run(batch.ranks()) - &batch.purged.ranks)));
            }
            ("JobID", Ok(Id::Job(id, index))) => {
                return Ok(batch(id)
                    .filter(|batch| index <= batch.count() && self.status(batch.rank(index)).is_some())
                    .map(|batch| Cow::Owned([batch.rank(index)].into())));
            }
            ("JobID", _) => {
                // A taker may ask for any owner's job by its name.
                let caller = Caller { sees_all: caller.sees_all || caller.is_taker(), ..caller.clone() };
                return Ok(Some(Cow::Owned(self.named(tx, &caller, value)?.into_iter().collect())));
            }
            _ => None,
        };
        Ok(kept.map(Cow::Borrowed))
    }
}
