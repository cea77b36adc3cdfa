//! Counts each owner's jobs and bytes, and checks them against the owner's quota.

use super::JobTable;
use super::batch::Batch;
use crate::error::Result;
use crate::store::Tx;
use crate::tuples::{Rank, Ranks};
use space_model::job::{Content, Status};
use std::collections::{BTreeSet, HashMap};

fn add_bytes(stored: &mut HashMap<String, u64>, owner: &str, bytes: u64) {
    match stored.get_mut(owner) {
        Some(stored) => *stored += bytes,
        None => _ = stored.insert(owner.into(), bytes),
    }
}

impl JobTable {
    pub fn count_of(&self, owner: &str, status: Status) -> u64 {
        self.sets.of(owner).map_or(0, |ranks| ranks.intersection_len(self.sets.with(status)))
    }

    pub fn running(&self, owner: &str) -> u64 {
        self.count_of(owner, Status::Submitted)
    }

    /// The size of the owner's descriptions, results and files.
    pub fn bytes(&self, owner: &str) -> u64 {
        self.stored.get(owner).copied().unwrap_or(0) + self.grants.bytes(owner)
    }

    /// Adds to the bytes that a batch stores. They count against its owner until the whole batch is erased.
    pub fn note_bytes(&mut self, id: u64, bytes: u64) {
        let Some(batch) = self.batches.get_mut(&id) else { return };
        batch.bytes += bytes;
        add_bytes(&mut self.stored, &batch.header.owner, bytes);
    }

    /// Grants a job's owner access to the files that the job produced. The hash of a kept file is only a taker's claim, so
    /// that is granted once its bytes have arrived.
    pub fn grant<'a>(
        &mut self,
        tx: &mut Tx<'_>,
        rank: Rank,
        contents: impl Iterator<Item = &'a Content>,
    ) -> Result<()> {
        for (hash, size) in contents
            .filter(|content| content.kept_at.is_none())
            .filter_map(|content| Some((content.hash.as_ref()?, content.size)))
        {
            let owner = self.batch_of(rank)?.header.owner.clone();
            self.grants.add(tx, hash, size, &owner)?;
        }
        Ok(())
    }

    /// The name and limit of the quota that keeps an owner's jobs from starting. Results are never refused, so the
    /// quota on bytes is enforced by starting no more jobs.
    pub fn exhausted_quota(&self, owner: &str) -> Option<(&'static str, u64)> {
        let quota = (!self.quotas.users.is_empty()).then(|| self.quotas.of(owner))?;
        let running = quota.running.filter(|most| self.running(owner) >= *most);
        let bytes = || quota.bytes.filter(|most| self.bytes(owner) > *most);
        running.map(|most| ("running jobs", most)).or_else(|| Some(("stored bytes", bytes()?)))
    }

    /// Whether this job is NEW, has its inputs, and its owner's quota and the limits of its batch and the space let it start.
    pub fn may_start(&self, rank: Rank) -> bool {
        self.sets.with(Status::New).contains(rank)
            && !self.sets.awaiting_inputs.contains(rank)
            && !self.sets.awaiting_lookup.contains(rank)
            && !self.at_space_limits().any(|ranks| ranks.contains(rank))
            && self
                .find_batch(rank)
                .is_some_and(|batch| batch.room() > 0 && self.exhausted_quota(&batch.header.owner).is_none())
    }

    /// The ready jobs that a limit of the space has no room for.
    pub(super) fn at_space_limits(&self) -> impl Iterator<Item = &Ranks> {
        let queues = self.ready.queues().take_while(|_| !self.space_limits.names().is_empty());
        queues
            .filter(|(queue, _)| self.space_limits.room_for(&queue.needs.named) == 0)
            .map(|(_, ranks)| ranks)
    }

    /// The batches that are at their limit on running jobs.
    pub(super) fn full_batches(&self) -> impl Iterator<Item = &Batch> {
        self.full.iter().filter_map(|id| self.batches.get(id)).filter(|batch| batch.room() == 0)
    }

    /// Updates which owners a quota holds back, and which batches their limit. Returns true if one of them is free again.
    pub fn review_quotas(&mut self) -> bool {
        let queues = self.ready.queues().take_while(|_| !self.quotas.users.is_empty());
        let mut held_back: BTreeSet<_> = queues.map(|(queue, _)| queue.owner.clone()).collect();
        held_back.retain(|owner| self.exhausted_quota(owner).is_some());
        let full = self.full.len();
        self.full.retain(|id| self.batches.get(id).is_some_and(|batch| batch.room() == 0));
        let is_freed =
            self.space_limits.take_eased() || !self.held_back.is_subset(&held_back) || self.full.len() < full;
        self.held_back = held_back;
        self.ready.changed |= is_freed;
        is_freed
    }

    pub fn weight(&self, owner: &str) -> f64 {
        self.quotas.of(owner).weight.unwrap_or(1).max(1) as f64
    }

    /// Like `note_bytes`, for a batch that is not in the table yet.
    pub fn note_draft_bytes(&mut self, draft: &mut Batch, bytes: u64) {
        draft.bytes += bytes;
        add_bytes(&mut self.stored, &draft.header.owner, bytes);
    }

    pub fn release_bytes(&mut self, erased: &Batch) {
        self.stored.entry(erased.header.owner.clone()).and_modify(|stored| *stored -= erased.bytes);
    }
}
