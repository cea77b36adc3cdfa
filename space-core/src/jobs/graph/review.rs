//! Propagates changes of jobs through the dependency graphs, with a work list instead of recursion.

use super::readiness::{Readiness, shifted};
use super::{GraphPosition, VertexId};
use crate::error::Result;
use crate::jobs::control::FEW;
use crate::jobs::{Jobs, run};
use crate::space::{Rank, Ranks, Space};
use crate::store::Tx;
use space_model::job::{Outcome, Status};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

/// The most steps that one round marks as skipped. The jobs of further steps stay blocked until a later round.
const SKIPS: usize = 1024;

#[derive(Default)]
pub struct Reviews {
    /// Vertices whose tally may have changed, each with the jobs whose readiness may have changed.
    due: BTreeMap<VertexId, Ranks>,
    /// Steps with jobs that are to be skipped.
    to_skip: BTreeSet<VertexId>,
    skips_left: usize,
}

impl Reviews {
    pub fn is_idle(&self) -> bool {
        self.due.is_empty() && self.to_skip.is_empty()
    }

    pub fn begin_round(&mut self) {
        self.skips_left = SKIPS;
    }
}

impl Jobs {
    /// Queues a review because jobs in this range have become DONE, or have been reopened.
    pub(in crate::jobs) fn note_change(&mut self, batch: u64, ranks: RangeInclusive<Rank>) {
        let Some(graph) = self.batches.get(&batch).and_then(|batch| batch.graph.as_deref()) else { return };
        let spans = graph.spans.range(..=(*ranks.end(), Rank::MAX)).map(|(span, _)| span);
        let spans = spans
            .filter(|(_, last)| last >= ranks.start())
            .map(|(first, last)| GraphPosition::Span(*first, *last));
        let (changed, mut due) = (run(ranks.clone()), Vec::new());
        for place in graph.steps_within(&ranks).map(GraphPosition::Step).chain(spans) {
            let Some(parent) = graph.vertex(place) else { continue };
            due.push(((batch, place), Ranks::new()));
            for id in &parent.followers {
                let child = self.vertex(*id).filter(|child| child.len() == parent.len());
                due.extend(
                    child.map(|child| (*id, shifted(&(run(parent.jobs.clone()) & &changed), parent, child))),
                );
            }
        }
        due.into_iter().for_each(|(id, jobs)| *self.reviews.due.entry(id).or_default() |= jobs);
    }

    pub(super) fn review_whole(&mut self, id: VertexId) {
        let jobs = self.vertex(id).map(|vertex| run(vertex.jobs.clone()));
        self.reviews.due.extend(jobs.map(|jobs| (id, jobs)));
    }

    /// Updates a vertex's tally and the dependencies on it. Returns true if the vertex had finished and now has not.
    pub(super) fn recount(&mut self, id: VertexId) -> bool {
        let Some(tally) = self.vertex(id).map(|vertex| self.tally(id, vertex)) else { return false };
        let Some(vertex) = self.vertex_mut(id).filter(|vertex| vertex.tally != tally) else { return false };
        let earlier = std::mem::replace(&mut vertex.tally, tally);
        for (child, number) in vertex.children.clone() {
            let state = self
                .vertex(child)
                .map(|child| self.state(&child.dependencies[number as usize].condition, id));
            if state.zip(self.vertex_mut(child)).is_some_and(|(state, child)| child.set(number, state)) {
                self.review_whole(child);
            }
        }
        earlier.is_over && !tally.is_over
    }

    /// Updates which of these jobs are blocked or lack their inputs. Returns the jobs for which that has changed.
    pub(super) fn update_blocked(&mut self, id: VertexId, jobs: &Ranks) -> Ranks {
        let jobs = self.unfinished(jobs);
        if jobs.is_empty() {
            return jobs;
        }
        let Readiness { open, never } = self.readiness(id, &jobs);
        self.reviews.to_skip.extend((!never.is_empty()).then_some(id));
        let blocked = (&jobs - &open) ^ (&jobs & &self.sets.blocked);
        let awaiting_inputs =
            if !open.is_empty() && self.pending_io_task(id).is_some() { open } else { Ranks::new() };
        let awaiting_inputs = awaiting_inputs ^ (&jobs & &self.sets.awaiting_inputs);
        self.sets.blocked ^= &blocked;
        self.sets.awaiting_inputs ^= &awaiting_inputs;
        blocked | awaiting_inputs
    }

    fn skip(&mut self, tx: &mut Tx<'_>, space: &mut Space, id: VertexId, jobs: &Ranks) -> Result<()> {
        let never = self.readiness(id, &(jobs & &self.sets.blocked)).never;
        let groups =
            if never.len() <= FEW { never.iter().map(|rank| [rank].into()).collect() } else { vec![never] };
        for ranks in groups {
            let reason = self.why_never(tx, id, &ranks)?;
            self.end_all(tx, space, id.0, ranks, Outcome::Skipped, reason)?;
        }
        Ok(())
    }

    fn review(&mut self, tx: &mut Tx<'_>, space: &mut Space, id: VertexId, jobs: &Ranks) -> Result<()> {
        if self.recount(id) {
            self.forget_gathered(tx, id);
        }
        let was_doomed = self.reviews.to_skip.contains(&id);
        let changed = self.update_blocked(id, jobs);
        // Skipping now avoids a review of the whole step for each job that follows another.
        if !was_doomed && self.reviews.skips_left > 0 && self.reviews.to_skip.remove(&id) {
            self.reviews.skips_left -= 1;
            self.skip(tx, space, id, jobs)?;
        }
        self.refresh_status(tx, space, id.0, self.unfinished(&changed))
    }

    /// Makes jobs NEW whose last parent has finished, and skips those that can no longer run.
    pub fn follow_up(&mut self, tx: &mut Tx<'_>, space: &mut Space) -> Result<()> {
        loop {
            if let Some((id, jobs)) = self.reviews.due.pop_first() {
                self.review(tx, space, id, &jobs)?;
            } else if self.reviews.skips_left > 0
                && let Some(id) = self.reviews.to_skip.pop_first()
            {
                self.review_whole(id);
            } else {
                return Ok(());
            }
        }
    }

    /// After jobs were reopened, makes the jobs that were skipped because of them wait again, in any batch.
    pub(in crate::jobs) fn revive_dependants(
        &mut self,
        tx: &mut Tx<'_>,
        space: &mut Space,
    ) -> Result<BTreeMap<u64, Ranks>> {
        let (skips_left, mut revived) =
            (std::mem::take(&mut self.reviews.skips_left), BTreeMap::<u64, Ranks>::new());
        while let Some((id, jobs)) = self.reviews.due.pop_first() {
            let skipped = &jobs & self.sets.ended(Outcome::Skipped);
            let ranks = &skipped - self.readiness(id, &skipped).never;
            // A workflow that was purged in part is not revived, since the outcomes of its purged jobs are unknown.
            let is_whole = self
                .batch(id.0)
                .is_ok_and(|batch| batch.workflow().is_none() || batch.purged.ranks.is_empty());
            if let Some((first, last)) = ranks.min().zip(ranks.max()).filter(|_| is_whole) {
                self.unfinish(space, id.0, &ranks, Status::Waiting)?;
                self.sets.blocked |= &ranks;
                self.note_change(id.0, first..=last);
                *revived.entry(id.0).or_default() |= ranks;
            }
            self.review(tx, space, id, &jobs)?;
        }
        self.reviews.skips_left = skips_left;
        Ok(revived)
    }

    /// Blocks reopened jobs, and queues the review that unblocks those that need not wait.
    pub(in crate::jobs) fn block_reopened(&mut self, batch: u64, ranks: &Ranks) {
        let Some((range, graph)) =
            ranks.min().zip(ranks.max()).map(|(first, last)| first..=last).zip(self.graph(batch))
        else {
            return;
        };
        let steps = graph
            .steps_within(&range)
            .map(|number| (number, graph.steps[number as usize].vertex.jobs.clone()));
        let steps: Vec<_> =
            steps.map(|(number, jobs)| ((batch, GraphPosition::Step(number)), run(jobs) & ranks)).collect();
        self.sets.blocked |= steps.iter().fold(Ranks::new(), |all, (_, jobs)| all | jobs);
        steps.into_iter().for_each(|(id, jobs)| *self.reviews.due.entry(id).or_default() |= jobs);
        self.note_change(batch, range);
    }
}
