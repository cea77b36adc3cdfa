//! Finds the jobs that may match a template, from the built-in sets.

use super::{JobTable, run};
use crate::caller::Caller;
use crate::error::Result;
use crate::store::Tx;
use crate::tuples::{Candidates, Ranks};
use space_model::id::Id;
use space_model::job::{JOB, NAMESPACE, Outcome, Status};
use space_model::template::{Path, Template, Test};
use std::borrow::Cow;

/// The fields whose indexes are exact, so that a hit needs no check against the tuple.
const EXACT: [&str; 5] = ["Status", "Outcome", "Batch", "Owner", "ServerID"];

impl JobTable {
    /// The caller's jobs that may match a template. With `takes`, only jobs that can be taken now.
    pub fn candidates(
        &self,
        tx: &Tx<'_>,
        caller: &Caller,
        template: &Template,
        takes: bool,
    ) -> Result<Candidates> {
        let mut candidates = Candidates { certain: true, ..Candidates::default() };
        if self.batches.values().next().is_none() || !template.admits_root(NAMESPACE, JOB) {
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
        candidates.ranks = narrowed.unwrap_or_else(|| {
            Status::ALL.into_iter().fold(Ranks::new(), |all, status| all | self.sets.with(status))
        });
        candidates.ranks -= &self.sets.hidden;
        if takes {
            candidates.ranks -= self.sets.with(Status::Submitted);
            candidates.ranks -= self.sets.with(Status::Waiting);
            candidates.ranks -= &self.sets.awaiting_inputs;
            candidates.ranks -= &self.sets.awaiting_lookup & self.sets.with(Status::New);
            let held_back = self.sets.owners().filter(|owner| self.exhausted_quota(owner).is_some());
            for ranks in held_back.filter_map(|owner| self.sets.of(owner)) {
                candidates.ranks -= ranks & self.sets.with(Status::New);
            }
            self.at_space_limits().for_each(|ranks| candidates.ranks -= ranks);
            for batch in self.full_batches() {
                candidates.ranks -= run(batch.ranks()) & self.sets.with(Status::New);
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
            "Batch" => Box::new(self.batches.values().map(|batch| batch.id.to_string())),
            "Owner" => Box::new(self.sets.owners().map(String::from)),
            _ => Box::new(self.sets.takers().map(String::from)),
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
            ("Owner", _) => self.sets.of(value),
            ("ServerID", _) => self.sets.on(value),
            ("Batch", Ok(Id::Batch(id))) if id.to_string() == value => {
                return Ok(
                    batch(id).map(|batch| Cow::Owned(run(batch.ranks()) - &batch.details.purged.ranks))
                );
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
