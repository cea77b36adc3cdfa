//! Publishes a draft, which makes all its jobs visible at once.

use super::draft::{Draft, Drafts};
use crate::error::{Result, damaged};
use crate::history::Remark;
use crate::store::Tx;
use crate::table::{Batch, Header, JobTable, Target, name_key};
use crate::tuples::{Ranks, Space};
use space_model::limits;
use space_model::workflow::Node;
use std::collections::BTreeMap;
use std::num::NonZero;

impl Drafts {
    /// Publishes a draft and returns its steps. `names` has an entry for each job if the jobs were written as tuples.
    pub(super) fn publish(
        &mut self,
        table: &mut JobTable,
        tx: &mut Tx<'_>,
        space: &mut Space,
        id: u64,
        names: &[Option<String>],
    ) -> Result<Vec<Node>> {
        let mut draft = self.0.remove(&id).ok_or_else(|| damaged("an upload is missing"))?;
        // Reserve ranks after the batch's own for the jobs that its steps will fan out into.
        let fanned = draft.steps.iter().filter(|step| step.fan.is_some()).count() as u64 * limits::FAN_JOBS;
        let room = match draft.batch.is_open() {
            // The job that says why a batch was cut short may lie beyond the limit.
            true => limits::JOBS_PER_BATCH + 1,
            false => (draft.batch.count() + fanned).min(limits::JOBS_PER_BATCH),
        };
        let first = space.sequence.allocate(tx, draft.batch.header.priority, room)?;
        if fanned > 0 || draft.batch.is_open() {
            draft.batch.header.rare.uploaded_pages = Some(draft.batch.extents.len());
        }
        draft.batch.header.first_rank = NonZero::new(first);
        if let Some(goal) = &draft.goal {
            draft.batch.header.rare.target = Some(Target::default().amended(goal, tx.now.wall)?);
        }
        tx.put(Batch::key(id), &draft.batch.header)?;
        for (rank, name) in (first..).zip(names) {
            name.as_ref().map(|name| tx.put(name_key(name, &draft.batch.header.owner), &rank)).transpose()?;
        }

        let Header { owner, name, .. } = &draft.batch.header;
        Remark::on_batch("batch-submitted", id, owner)
            .of_jobs(draft.batch.count())
            .because(name.as_deref())
            .log(space)?;
        Ok(show(table, draft))
    }
}

/// Adds a draft to the published batches in memory. Returns its steps.
pub fn show(table: &mut JobTable, Draft { mut batch, runs, steps, .. }: Draft) -> Vec<Node> {
    let (mut first, mut groups) = (batch.rank(1), BTreeMap::<_, Ranks>::new());
    for (needs, count) in runs.into_iter().filter(|(_, count)| *count > 0) {
        groups.entry(needs).or_default().insert_range(first..first + count);
        first += count;
    }
    batch.set_needs(groups);
    batch.unfinished = batch.count();
    table.sets.add(batch.ranks(), &batch.header.owner);
    if !batch.header.is_dry_run {
        let latest = table.latest.entry(batch.header.owner.clone()).or_default();
        *latest = batch.id.max(*latest);
    }
    table.batches.insert(batch);
    steps
}
