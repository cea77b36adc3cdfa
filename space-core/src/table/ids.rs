//! Resolves the IDs that users type to batches and jobs.

use super::records::name_key;
use super::{Batch, JobTable, Selection, no_batch};
use crate::caller::Caller;
use crate::error::{Result, refuse};
use crate::store::Tx;
use crate::tuples::Rank;
use space_model::id::{Id, NUMBER_REUSED};

impl JobTable {
    /// Finds the jobs whose submitter gave them this JobID, among those the caller may see. The caller's own job
    /// comes first, and purged jobs are left out.
    pub fn named(&self, tx: &Tx<'_>, caller: &Caller, name: &str) -> Result<Vec<Rank>> {
        let others = self.sets.owners().filter(|owner| caller.sees_all && *owner != &*caller.user);
        let ranks = std::iter::once(&*caller.user).chain(others).map(|owner| tx.get(&name_key(name, owner)));
        let ranks: Vec<Rank> = ranks.filter_map(Result::transpose).collect::<Result<_>>()?;
        Ok(ranks.into_iter().filter(|rank| self.status(*rank).is_some()).collect())
    }

    /// Replaces `last` and a batch's name by the batch's number. A writer's own JobID stays.
    pub fn numbered(&self, tx: &Tx<'_>, caller: &Caller, id: &Id) -> Result<Id> {
        let find = |name: &str| match name {
            "last" => self.latest.get(&*caller.user).copied(),
            name => self.batches.named(&caller.user, name),
        };
        let (text, named) = match id {
            Id::Last => ("last", Vec::new()),
            Id::Named(text) => (&**text, self.named(tx, caller, text)?),
            _ => return Ok(id.clone()),
        };
        // The caller's own JobIDs come first, then their batches' names, and then other users' JobIDs.
        let is_own = named.first().is_some_and(|rank| self.owner(*rank) == Some(&*caller.user));
        match Id::by_batch_name(text, find).filter(|_| !is_own) {
            Some(id) => Ok(id),
            None if !named.is_empty() => Ok(id.clone()),
            None if text.split('.').next() == Some("last") && find("last").is_none() => {
                refuse!(NotFound, "there is no last batch, since you have submitted none")
            }
            None => refuse!(
                NotFound,
                "there is no job with the JobID \"{text}\", and no batch of yours with that name; `space status` lists the batches"
            ),
        }
    }

    /// Like [`Self::select`], but refuses any other batch than the one that the caller means to change.
    pub fn select_to_change(&self, tx: &Tx<'_>, caller: &Caller, id: &Id) -> Result<Selection> {
        let selection = self.select(tx, caller, id)?;
        let created = self.batch(selection.batch)?.header.created;
        if caller.batch_created.is_some_and(|meant| meant != created) {
            refuse!(NotFound, "batch {} is gone: {NUMBER_REUSED}", selection.batch);
        }
        Ok(selection)
    }

    /// Resolves an ID to jobs. A batch that the caller may not see is reported as not found.
    pub fn select(&self, tx: &Tx<'_>, caller: &Caller, id: &Id) -> Result<Selection> {
        let seen = |id| {
            self.batches.get(&id).filter(|batch| caller.sees(&batch.header.owner)).ok_or_else(|| no_batch(id))
        };
        let part = |id, first: u64, last: u64| {
            let batch = seen(id)?;
            if first == 0 || first > batch.count() {
                refuse!(NotFound, "there is no job {id}.{first}; batch {id} has {} jobs", batch.count());
            }
            let ranks = batch.rank(first)..=batch.rank(last.min(batch.count()));
            Ok(Selection { batch: id, ranks, is_open: batch.is_open() && last > batch.count() })
        };
        match &self.numbered(tx, caller, id)? {
            Id::Batch(batch) => seen(*batch).map(Batch::whole),
            Id::Job(batch, index) => match part(*batch, *index, *index)? {
                job if self.status(*job.ranks.start()).is_none() => refuse!(NotFound, "job {id} was purged"),
                job => Ok(job),
            },
            Id::Range(batch, indexes) => part(*batch, *indexes.start(), *indexes.end()),
            _ => match self.named(tx, caller, &id.to_string())?.first() {
                Some(&rank) => {
                    Ok(Selection { batch: self.batch_of(rank)?.id, ranks: rank..=rank, is_open: false })
                }
                None => refuse!(NotFound, "there is no job with the JobID \"{id}\""),
            },
        }
    }
}
