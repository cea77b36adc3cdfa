//! Appends jobs to open batches, and closes them.

use super::Jobs;
use crate::attempts::Ending;
use crate::caller::Caller;
use crate::effect::{Effect, Topic};
use crate::error::{Result, refuse};
use crate::history::Remark;
use crate::intake;
use crate::store::{Key, Now, Table, Tx};
use crate::table::{Batch, Opening, PreparedPage, run, task_name};
use crate::tuples::{Rank, Space, digest};
use crate::workflow;
use serde::{Deserialize, Serialize};
use space_model::id::Id;
use space_model::job::{Cause, JobResult, Outcome};
use space_model::page::PagePacker;
use space_model::spec::JobSpec;
use std::ops::RangeInclusive;

/// Jobs for an open batch. Without pages, it only renews a stream's lease.
pub struct Append {
    pub to: Id,
    /// Appending the same pages under this key again adds nothing, for as long as the batch exists.
    pub key: Option<String>,
    pub pages: Vec<PreparedPage>,
}

/// What is stored under an append's key.
#[derive(Serialize, Deserialize)]
pub(super) struct Appended {
    digest: [u64; 2],
    pub indexes: RangeInclusive<u64>,
}

fn digest_of(pages: &[PreparedPage]) -> [u64; 2] {
    let words = pages.iter().flat_map(|page| page.info.digest);
    digest(&[&words.flat_map(u64::to_be_bytes).collect::<Vec<_>>()])
}

impl Jobs {
    /// The number of the batch that an ID names as a whole, for a change.
    pub fn whole_batch(&self, tx: &Tx<'_>, caller: &Caller, id: &Id) -> Result<u64> {
        match self.table.numbered(tx, caller, id)? {
            Id::Batch(_) => Ok(self.table.select_to_change(tx, caller, id)?.batch),
            _ => refuse!(Invalid, "{id} is not a whole batch; name one, such as 12"),
        }
    }

    /// Adds all the jobs or none, and returns their indexes.
    pub fn append(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        id: u64,
        (key, mut pages): (Option<String>, Vec<PreparedPage>),
    ) -> Result<RangeInclusive<u64>> {
        let batch = self.table.batch(id)?;
        let key = key.filter(|_| !pages.is_empty());
        let keyed = key.map(|key| (Key::new(Table::Append).number(id).name(&key), key, digest_of(&pages)));
        if let Some((record, key, digest)) = &keyed
            && let Some(earlier) = tx.get::<Appended>(record)?
        {
            if earlier.digest != *digest {
                refuse!(
                    Conflict,
                    "other jobs were appended to batch {id} under the key \"{key}\"; append the same again, or use another key"
                );
            }
            return Ok(earlier.indexes);
        }
        self.admit_append(tx, batch, &pages)?;
        pages.iter_mut().for_each(|page| page.info.first_value = batch.values());
        let first = batch.count() + 1;
        if !pages.is_empty() {
            self.drafts.admit_growth(&self.table, id, &pages, 0)?;
            self.add_to_open(tx, space, id, pages)?;
        }
        self.renew_stream(id, tx.now);
        let indexes = first..=self.table.batch(id)?.count();
        keyed
            .map(|(record, _, digest)| tx.put(record, &Appended { digest, indexes: indexes.clone() }))
            .transpose()?;
        Ok(indexes)
    }

    fn admit_append(&self, tx: &Tx<'_>, batch: &Batch, pages: &[PreparedPage]) -> Result<()> {
        let (id, last) = (batch.id, *batch.ranks().end());
        match batch.header.rare.opening {
            None => refuse!(Conflict, "batch {id} takes no more jobs, since it was submitted without --open"),
            Some(Opening { is_cut_short: true, .. }) if self.table.status(last).is_some() => {
                let reason = self.table.view(tx, last)?.info.reason.unwrap_or_default();
                refuse!(Conflict, "batch {id} is closed: {reason}")
            }
            Some(Opening { is_closed: true, .. }) => {
                refuse!(Conflict, "batch {id} is closed; submit these jobs as a new batch")
            }
            Some(_) => {}
        }
        let is_reached =
            |most: &u64| !pages.is_empty() && workflow::count_failed(&self.table, batch) >= *most;
        if let Some(most) = batch.header.rare.max_fails.filter(is_reached) {
            refuse!(
                Conflict,
                "batch {id} was stopped at its limit of failed jobs, which is {most}; see `space why {id}`"
            );
        } else if pages.iter().any(|page| !page.steps.is_empty()) {
            refuse!(Invalid, "a workflow cannot be appended to a batch; submit it by itself");
        } else if pages.iter().any(|page| page.info.goal.is_some()) {
            refuse!(Invalid, "a deadline or budget holds for a whole batch; change it with `space goal`");
        }
        Ok(())
    }

    fn add_to_open(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        id: u64,
        pages: Vec<PreparedPage>,
    ) -> Result<RangeInclusive<Rank>> {
        let batch = self.table.batch_mut(id)?;
        let (was_idle, is_held) =
            (batch.unfinished == 0, batch.header.rare.opening.is_some_and(|opening| opening.is_held));
        if let Some(task_type) =
            pages.iter().find_map(|page| page.task_type.as_ref()).filter(|_| batch.count() == 0)
        {
            batch.header.task = task_name(&batch.header.owner, task_type).into();
            tx.put(Batch::key(id), &batch.header)?;
            self.table.batches.reset_stats(id);
        }
        let jobs = intake::grow(&mut self.table, tx, id, pages)?;
        self.reviews.extend_graph(&mut self.table, id, jobs.clone());
        self.attempts(tx, space).announce_new_jobs(id, run(jobs.clone()))?;
        if is_held {
            self.hold_these(tx, space, id, run(jobs.clone()), true)?;
        }
        // A batch with unfinished jobs has its plan renewed by a timer.
        if was_idle {
            self.plan(id, tx);
        }
        Ok(jobs)
    }

    /// Starts a fresh term of a batch's lease, if it is an open stream.
    pub(super) fn renew_stream(&mut self, id: u64, now: Now) {
        let opening = self.table.batches.get(&id).and_then(|batch| batch.header.rare.opening);
        if opening.is_some_and(|opening| opening.is_stream && !opening.is_closed) {
            self.streams.renew(id, now.monotonic + self.takers.terms().lease);
        }
    }

    pub(super) fn close_abandoned(&mut self, tx: &mut Tx<'_>, space: &mut Space, id: u64) -> Result<()> {
        let reason = "the program that was adding its jobs has died or fallen silent, so jobs may be missing";
        self.close(tx, space, id, Some((Outcome::Failed, reason.into())))
    }

    /// Closes a batch if it is open. With `cut_short`, it gets a last job that ends in that way. So whatever reads its
    /// results or waits for it sees a job without success, and does not take the batch for complete.
    pub fn close(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        id: u64,
        cut_short: Option<(Outcome, String)>,
    ) -> Result<()> {
        self.streams.remove(id);
        if !self.table.batch(id)?.is_open() {
            return Ok(());
        }
        let reason = cut_short.as_ref().map(|(_, reason)| reason.clone());
        if let Some((outcome, reason)) = cut_short {
            let job = JobSpec::application("end-of-input").name("the rest of the input");
            let pages = PreparedPage::pack(PagePacker::default(), [job], Vec::new())?;
            let rank = *self.add_to_open(tx, space, id, pages)?.start();
            let cause = if outcome == Outcome::Failed { Cause::Staging } else { Cause::Cancelled };
            let mut result = JobResult::failure(cause, reason);
            result.judge();
            let live = self.attempts(tx, space).take_record(rank, None)?;
            self.attempts(tx, space).finish(rank, live, Ending { outcome, run: None, result })?;
        }
        let batch = self.table.batch_mut(id)?;
        let opening = batch.header.rare.opening.get_or_insert_default();
        (opening.is_closed, opening.is_cut_short) = (true, reason.is_some());
        tx.put(Batch::key(id), &batch.header)?;
        let remark = Remark::on_batch("batch-closed", id, &batch.header.owner).of_jobs(batch.count());
        remark.because(reason.as_deref()).log(space)?;
        let (first, next) = (batch.rank(1), batch.rank(batch.count() + 1));
        self.effects.extend([Topic::Job(next), Topic::Results(id)].map(|topic| Effect::Wake(topic..=topic)));
        self.reviews.note_change(&self.table, id, first..=first);
        self.attempts(tx, space).count_finished(id, 0)
    }
}
