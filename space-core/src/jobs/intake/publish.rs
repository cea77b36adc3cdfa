//! Publishes a draft, which makes all its jobs visible at once.

use super::draft::Draft;
use crate::error::{Result, damaged};
use crate::jobs::batch::{Batch, Header, RuntimeStats};
use crate::jobs::history::Remark;
use crate::jobs::records::{Note, name_key};
use crate::jobs::scheduler::Target;
use crate::jobs::{Jobs, run};
use crate::space::{Change, Rank, Ranks, Space};
use crate::store::Tx;
use space_model::job::Status;
use space_model::limits;
use space_model::workflow::Node;
use std::collections::BTreeMap;

impl Jobs {
    /// Publishes a draft and returns its first rank. `names` has an entry for each job if the jobs were written as tuples.
    pub(super) fn publish(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        id: u64,
        names: &[Option<String>],
    ) -> Result<Rank> {
        let mut draft = self.drafts.0.remove(&id).ok_or_else(|| damaged("an upload is missing"))?;
        // Reserve ranks after the batch's own for the jobs that its steps will fan out into.
        let fanned = draft.steps.iter().filter(|step| step.fan.is_some()).count() as u64 * limits::FAN_JOBS;
        let room = (draft.batch.count() + fanned).min(limits::JOBS_PER_BATCH);
        let first = space.sequence.allocate(tx, draft.batch.header.priority, room)?;
        draft.batch.header.uploaded_pages = (fanned > 0).then_some(draft.batch.extents.len());
        draft.batch.header.first_rank = Some(first);
        draft.batch.header.target =
            draft.goal.as_ref().map(|goal| Target::default().amended(goal, tx.now.wall)).transpose()?;
        tx.put(Batch::key(id), &draft.batch.header)?;
        for (rank, name) in (first..).zip(names) {
            name.as_ref().map(|name| tx.put(name_key(name, &draft.batch.header.owner), &rank)).transpose()?;
        }
        let ranks = run(draft.batch.ranks());
        let Header { owner, name, .. } = &draft.batch.header;
        Remark::on_batch("batch-submitted", id, owner)
            .of_jobs(ranks.len())
            .because(name.as_deref())
            .log(space)?;
        let steps = self.show(draft);
        self.build_graph(tx, id, steps)?;
        self.announce_new_jobs(space, id, ranks)?;
        self.count_finished(tx, id, 0)?;
        self.plan(id, tx.now);
        Ok(first)
    }

    /// Adds a draft to the published batches in memory. Returns its steps.
    pub(super) fn show(&mut self, Draft { mut batch, runs, steps, .. }: Draft) -> Vec<Node> {
        batch.runtime_stats = RuntimeStats::new(batch.header.task.clone(), None);
        let (mut first, mut groups) = (batch.rank(1), BTreeMap::<_, Ranks>::new());
        for (needs, count) in runs.into_iter().filter(|(_, count)| *count > 0) {
            groups.entry(needs).or_default().insert_range(first..first + count);
            first += count;
        }
        (batch.needs, batch.unfinished) = (groups.into_iter().collect(), batch.count());
        self.sets.add(batch.ranks(), &batch.header.owner);
        let latest = self.latest.entry(batch.header.owner.clone()).or_default();
        *latest = batch.id.max(*latest);
        self.batches.insert(batch);
        steps
    }

    /// Queues newly created jobs, and announces them to waiters and the log.
    pub(in crate::jobs) fn announce_new_jobs(
        &mut self,
        space: &mut Space,
        id: u64,
        ranks: Ranks,
    ) -> Result<()> {
        let blocked = &ranks & &self.sets.blocked;
        let new = &ranks - &blocked;
        self.enqueue(id, &new);
        if blocked.is_empty() {
            Self::log(space, Change::Write, new.len(), &Note::New(new.min().unwrap_or_default()))?;
        } else {
            Self::log(space, Change::Write, new.len(), &Note::Many(Status::New, new))?;
            Self::log(space, Change::Write, blocked.len(), &Note::Many(Status::Waiting, blocked))?;
        }
        space.all_arrived(ranks);
        Ok(())
    }
}
