//! Counts what each user has in the space, and checks it against their quota.

use super::{Answer, Context, Reply, Request, StateMachine};
use crate::error::Result;
use crate::files::Grants;
use crate::quota;
use crate::store::Tx;
use space_model::job::JOB;
use space_model::wire::{Quotas, StoredFile, Usage, UsageReport};
use std::sync::Arc;

impl Reply for Usage {}
impl Reply for UsageReport {}

/// Asks what this user has in the space.
pub struct GetUsage(pub String);

impl Request for GetUsage {
    type Reply = Usage;

    fn apply(self, machine: &mut StateMachine, _: &mut Tx<'_>, _: &Context) -> Answer<Self> {
        let user = &self.0;
        let (queued, running) =
            (machine.jobs.drafts.queued(&machine.jobs.table, user), machine.jobs.table.running(user));
        Ok(Some(Usage {
            queued,
            running,
            tuples: machine.tuples(user),
            bytes: machine.bytes(user),
            waiters: 0,
        }))
    }
}

/// Asks for core-hours and cost by user and site.
pub struct GetUsageReport;

impl Request for GetUsageReport {
    type Reply = UsageReport;

    fn apply(self, machine: &mut StateMachine, _: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        Ok(Some(UsageReport { usage: machine.jobs.accounting.usage_table().report(context.caller.only()) }))
    }
}

/// Grants files to a user, unless the user would then store more than `most` bytes.
pub struct GrantFiles {
    pub user: String,
    pub files: Vec<StoredFile>,
    pub most: Option<u64>,
}

impl Request for GrantFiles {
    type Reply = ();

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, _: &Context) -> Answer<Self> {
        let (Self { user, files, most }, mut more) = (self, 0);
        for file in &files {
            more += if Grants::has(tx, &file.hash, &user)? { 0 } else { file.size };
        }
        quota::admit_bytes(&user, most, machine.bytes(&user), more)?;
        files
            .iter()
            .try_for_each(|file| machine.jobs.table.grants.add(tx, &file.hash, file.size, &user))
            .map(Some)
    }
}

impl StateMachine {
    pub fn set_quotas(&mut self, quotas: Arc<Quotas>) {
        self.jobs.table.quotas = quotas;
    }

    fn tuples(&self, user: &str) -> u64 {
        self.space.documents.of(user).map_or(0, |owned| owned.ranks.len())
    }

    fn bytes(&self, user: &str) -> u64 {
        self.space.documents.of(user).map_or(0, |owned| owned.bytes) + self.jobs.table.bytes(user)
    }

    pub(super) fn admit_tuples(&self, user: &str, more: u64) -> Result<()> {
        quota::admit(
            user,
            "tuples",
            self.jobs.table.quotas.of(user).tuples,
            || self.tuples(user),
            more,
            "take some first",
        )
    }

    pub(super) fn admit_bytes(&self, user: &str, more: u64) -> Result<()> {
        quota::admit_bytes(user, self.jobs.table.quotas.of(user).bytes, self.bytes(user), more)
    }

    /// Makes takers and waiting takes search again once a quota lets an owner's jobs start.
    pub(super) fn review_quotas(&mut self) {
        if self.jobs.table.review_quotas() {
            self.rechecks = self.space.waiters.for_root(JOB).into();
        }
    }
}
