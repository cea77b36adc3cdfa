//! Counts what each user has in the space, and checks it against their quota.

use super::StateMachine;
use crate::error::Result;
use crate::files::Grants;
use crate::quota;
use crate::store::Tx;
use space_model::job::JOB;
use space_model::wire::{Quotas, StoredFile, Usage};
use std::sync::Arc;

impl StateMachine {
    pub fn set_quotas(&mut self, quotas: Arc<Quotas>) {
        self.jobs.quotas = quotas;
    }

    fn tuples(&self, user: &str) -> u64 {
        self.space.documents.of(user).map_or(0, |owned| owned.ranks.len())
    }

    fn bytes(&self, user: &str) -> u64 {
        self.space.documents.of(user).map_or(0, |owned| owned.bytes) + self.jobs.bytes(user)
    }

    pub(super) fn usage(&self, user: &str) -> Usage {
        let (queued, running) = (self.jobs.queued(user), self.jobs.running(user));
        Usage { queued, running, tuples: self.tuples(user), bytes: self.bytes(user), waiters: 0 }
    }

    pub(super) fn admit_tuples(&self, user: &str, more: u64) -> Result<()> {
        quota::admit(
            user,
            "tuples",
            self.jobs.quotas.of(user).tuples,
            || self.tuples(user),
            more,
            "take some first",
        )
    }

    pub(super) fn admit_bytes(&self, user: &str, more: u64) -> Result<()> {
        quota::admit_bytes(user, self.jobs.quotas.of(user).bytes, self.bytes(user), more)
    }

    /// Grants files to a user, unless the user would then store more than `most` bytes.
    pub(super) fn grant(
        &mut self,
        tx: &mut Tx<'_>,
        user: &str,
        files: Vec<StoredFile>,
        most: Option<u64>,
    ) -> Result<()> {
        let mut more = 0;
        for file in &files {
            more += if Grants::has(tx, &file.hash, user)? { 0 } else { file.size };
        }
        quota::admit_bytes(user, most, self.bytes(user), more)?;
        files.iter().try_for_each(|file| self.jobs.grants.add(tx, &file.hash, file.size, user))
    }

    /// Makes takers and waiting takes search again once a quota lets an owner's jobs start.
    pub(super) fn review_quotas(&mut self) {
        if self.jobs.review_quotas() {
            self.rechecks = self.space.waiters.for_root(JOB).into();
        }
    }
}
