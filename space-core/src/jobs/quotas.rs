//! Counts each owner's jobs and bytes, and checks them against the owner's quota.

use super::Jobs;
use crate::error::Result;
use crate::quota;
use crate::space::{Rank, Ranks};
use crate::store::Tx;
use space_model::job::{Content, Status};
use std::collections::BTreeSet;

impl Jobs {
    fn count_of(&self, owner: &str, status: Status) -> u64 {
        self.sets.of(owner).map_or(0, |ranks| ranks.intersection_len(self.sets.with(status)))
    }

    /// The owner's jobs that are not DONE, including those still being uploaded.
    pub fn queued(&self, owner: &str) -> u64 {
        let drafted: u64 = self.drafts.of(owner).map(|batch| batch.count()).sum();
        drafted + self.sets.of(owner).map_or(0, Ranks::len) - self.count_of(owner, Status::Done)
    }

    pub fn running(&self, owner: &str) -> u64 {
        self.count_of(owner, Status::Submitted)
    }

    /// The size of the owner's descriptions, results and files.
    pub fn bytes(&self, owner: &str) -> u64 {
        self.stored.get(owner).copied().unwrap_or(0) + self.grants.bytes(owner)
    }

    pub(super) fn admit_jobs(&self, owner: &str, more: u64) -> Result<()> {
        let relief = "wait for some to finish, or cancel them";
        quota::admit(owner, "queued jobs", self.quotas.of(owner).queued, || self.queued(owner), more, relief)
    }

    /// Adds to the bytes that a batch stores. They count against its owner until the whole batch is erased.
    pub(super) fn note_bytes(&mut self, id: u64, bytes: u64) {
        let Some(batch) = self.batches.get_mut(&id).or_else(|| self.drafts.batch_mut(id)) else { return };
        batch.bytes += bytes;
        match self.stored.get_mut(&batch.header.owner) {
            Some(stored) => *stored += bytes,
            None => _ = self.stored.insert(batch.header.owner.clone(), bytes),
        }
    }

    /// Grants a job's owner access to the files that the job produced.
    pub(super) fn grant<'a>(
        &mut self,
        tx: &mut Tx<'_>,
        rank: Rank,
        contents: impl Iterator<Item = &'a Content>,
    ) -> Result<()> {
        for (hash, size) in contents.filter_map(|content| Some((content.hash.as_ref()?, content.size))) {
            let owner = self.batch_of(rank)?.header.owner.clone();
            self.grants.add(tx, hash, size, &owner)?;
        }
        Ok(())
    }

    /// The name and limit of the quota that keeps an owner's jobs from starting. Results are never refused, so the
    /// quota on bytes is enforced by starting no more jobs.
    pub(super) fn exhausted_quota(&self, owner: &str) -> Option<(&'static str, u64)> {
        let quota = (!self.quotas.users.is_empty()).then(|| self.quotas.of(owner))?;
        let running = quota.running.filter(|most| self.running(owner) >= *most);
        let bytes = || quota.bytes.filter(|most| self.bytes(owner) > *most);
        running.map(|most| ("running jobs", most)).or_else(|| Some(("stored bytes", bytes()?)))
    }

    /// Whether this job is NEW, has its inputs, and its owner's quota lets it start.
    pub fn may_start(&self, rank: Rank) -> bool {
        self.sets.with(Status::New).contains(rank)
            && !self.sets.awaiting_inputs.contains(rank)
            && self.owner(rank).is_some_and(|owner| self.exhausted_quota(owner).is_none())
    }

    /// Updates which owners a quota holds back. Returns true if one of them is no longer held back.
    pub fn review_quotas(&mut self) -> bool {
        let queues = self.ready.queues().take_while(|_| !self.quotas.users.is_empty());
        let mut held_back: BTreeSet<_> = queues.map(|(queue, _)| queue.owner.clone()).collect();
        held_back.retain(|owner| self.exhausted_quota(owner).is_some());
        let is_freed = !self.held_back.is_subset(&held_back);
        self.held_back = held_back;
        self.ready.changed |= is_freed;
        is_freed
    }
}
