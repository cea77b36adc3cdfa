//! Acts on what `workflow` finds: it starts, skips and revives the jobs of steps, and applies the results of I/O tasks.

use super::Jobs;
use crate::attempts::Ending;
use crate::error::{Result, damaged};
use crate::intake;
use crate::store::Tx;
use crate::table::run;
use crate::table::{GraphPosition, VertexId};
use crate::tuples::{Ranks, Space};
use crate::workflow;
use crate::workflow::{IoResult, IoTask, Listing, Review};
use space_model::job::{Cause, JobResult, Outcome, Status};
use std::collections::BTreeMap;

impl Jobs {
    pub(super) fn review(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        (id, jobs): (VertexId, Ranks),
        may_skip: bool,
    ) -> Result<()> {
        let Review { to_skip, changed } = self.reviews.review(&mut self.table, tx, (id, &jobs), may_skip)?;
        for (ranks, reason) in to_skip {
            self.attempts(tx, space).end_all(id.0, ranks, Outcome::Skipped, reason)?;
        }
        let changed = self.table.unfinished(&changed);
        self.attempts(tx, space).refresh_status(id.0, changed)
    }

    /// Makes jobs NEW whose last parent has finished, and skips those that can no longer run.
    pub fn follow_up(&mut self, tx: &mut Tx<'_>, space: &mut Space) -> Result<()> {
        self.redo_outdated(tx, space)?;
        loop {
            while let Some(due) = self.reviews.next_due(&self.table, true) {
                self.review(tx, space, due, true)?;
            }
            if !self.remake_lost(tx, space)? {
                return Ok(());
            }
        }
    }

    /// After jobs were reopened, makes the jobs that were skipped because of them wait again, in any batch.
    pub(super) fn revive_dependants(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
    ) -> Result<BTreeMap<u64, Ranks>> {
        let mut revived = BTreeMap::<u64, Ranks>::new();
        while let Some((id, jobs)) = self.reviews.next_due(&self.table, false) {
            let skipped = &jobs & self.table.sets.ended(Outcome::Skipped);
            let ranks = &skipped - workflow::readiness(&self.table, id, &skipped).never;
            // A workflow that was purged in part is not revived, since the outcomes of its purged jobs are unknown.
            let is_whole = self
                .table
                .batch(id.0)
                .is_ok_and(|batch| batch.workflow().is_none() || batch.details.purged.ranks.is_empty());
            if let Some((first, last)) = ranks.min().zip(ranks.max()).filter(|_| is_whole) {
                self.attempts(tx, space).unfinish(id.0, &ranks, Status::Waiting)?;
                self.table.sets.blocked |= &ranks;
                self.reviews.note_change(&self.table, id.0, first..=last);
                *revived.entry(id.0).or_default() |= ranks;
            }
            self.review(tx, space, (id, jobs), false)?;
        }

        Ok(revived)
    }

    pub fn next_io_task(&mut self, tx: &mut Tx<'_>, space: &mut Space) -> Result<Option<IoTask>> {
        self.follow_up(tx, space)?;
        while let Some(rank) = (&self.table.sets.awaiting_inputs & self.table.sets.with(Status::New)).min() {
            let batch = self.table.batch_of(rank)?;
            let number = batch.workflow().and_then(|graph| graph.step_number(rank));
            let id = (batch.id, GraphPosition::Step(number.ok_or_else(|| damaged("a job has no step"))?));
            if let Some(io_task) = workflow::pending_io_task(&self.table, id) {
                return Ok(Some(io_task));
            }
            self.reviews.review_whole(&self.table, id);
            self.follow_up(tx, space)?;
        }
        Ok(None)
    }

    /// Applies the result of an I/O task, unless the batch has changed so that the result is out of date.
    pub fn feed(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        io_task: IoTask,
        io_result: IoResult,
    ) -> Result<()> {
        let listing = workflow::keep_io_result(&mut self.table, tx, io_task, io_result)?;
        listing.map_or(Ok(()), |listing| self.end_listing(tx, space, listing))
    }

    /// Adds the jobs that a step has fanned out into, and ends the step's placeholder job.
    fn end_listing(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
        Listing { batch, step: number, pages }: Listing,
    ) -> Result<()> {
        let id = (batch, GraphPosition::Step(number));
        let listing =
            self.table.step(id).filter(|step| !step.is_listed).map(|step| *step.vertex.jobs.start());
        let Some(listing) = listing.filter(|rank| self.table.status(*rank) == Some(Status::New)) else {
            return Ok(());
        };
        let admitted = pages.and_then(|pages| {
            let jobs =
                self.drafts.admit_growth(&self.table, batch, &pages, 1).map_err(|refusal| refusal.detail)?;
            match workflow::followed_length(&self.table, id).into_iter().find(|theirs| *theirs != jobs) {
                Some(theirs) => {
                    Err(format!("it fans out into {jobs} jobs, and follows a step with {theirs} job by job"))
                }
                None => Ok(pages),
            }
        });
        let (outcome, result) = match admitted {
            Err(reason) => (Outcome::Failed, JobResult::failure(Cause::Staging, reason)),
            Ok(pages) => {
                let jobs = intake::grow(&mut self.table, tx, batch, pages)?;
                workflow::set_listed(&mut self.table, tx, batch, number, jobs.clone())?;
                self.reviews.block_new(&mut self.table, id);
                self.attempts(tx, space).announce_new_jobs(batch, run(jobs))?;
                self.reviews.review_whole(&self.table, id);
                (Outcome::Succeeded, JobResult::exited(0))
            }
        };
        let live = self.attempts(tx, space).take_record(listing, None)?;
        self.attempts(tx, space).finish(listing, live, Ending { outcome, run: None, result })
    }
}
