//! Propagates changes of jobs through the dependency graphs, with a work list instead of recursion.

use super::explain::why_never;
use super::io_task::{forget_gathered, pending_io_task};
use super::readiness::{Readiness, readiness, shifted, state};
use super::tally::tally;
use crate::error::Result;
use crate::store::Tx;
use crate::table::{Batch, FEW, GraphPosition, JobTable, VertexId, WHOLE, run};
use crate::tuples::{Rank, Ranks};
use space_model::job::Status;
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
    /// By batch, the jobs that have used a result which has just been replaced by a different one.
    pub outdated: BTreeMap<u64, Ranks>,
}

/// What a review has found about the jobs of one step.
pub struct Review {
    /// The jobs that can never run, in groups with their reasons.
    pub to_skip: Vec<(Ranks, String)>,
    /// The jobs that have become blocked or unblocked, or that now have or lack their inputs.
    pub changed: Ranks,
}

impl Reviews {
    pub fn is_idle(&self) -> bool {
        self.due.is_empty() && self.to_skip.is_empty()
    }

    pub fn begin_round(&mut self) {
        self.skips_left = SKIPS;
    }

    /// Queues a review because jobs in this range have become DONE, or have been reopened.
    pub fn note_change(&mut self, table: &JobTable, batch: u64, ranks: RangeInclusive<Rank>) {
        let Some(graph) = table.batches.get(&batch).and_then(|batch| batch.graph.as_deref()) else { return };
        let spans = graph.spans.range(..=(*ranks.end(), Rank::MAX)).map(|(span, _)| span);
        let spans = spans
            .filter(|(_, last)| last >= ranks.start())
            .map(|(first, last)| GraphPosition::Span(*first, *last));
        let (changed, mut due) = (run(ranks.clone()), Vec::new());
        for place in graph.steps_within(&ranks).map(GraphPosition::Step).chain(spans) {
            let Some(parent) = graph.vertex(place) else { continue };
            due.push(((batch, place), Ranks::new()));
            for id in &parent.followers {
                let child = table.vertex(*id).filter(|child| child.len() == parent.len());
                due.extend(
                    child.map(|child| (*id, shifted(&(run(parent.jobs.clone()) & &changed), parent, child))),
                );
            }
        }
        due.into_iter().for_each(|(id, jobs)| *self.due.entry(id).or_default() |= jobs);
    }

    pub fn review_whole(&mut self, table: &JobTable, id: VertexId) {
        let jobs = table.vertex(id).map(|vertex| run(vertex.jobs.clone()));
        self.due.extend(jobs.map(|jobs| (id, jobs)));
    }

    /// Updates a vertex's tally and the dependencies on it. Returns true if the vertex had finished and now has not.
    pub(super) fn recount(&mut self, table: &mut JobTable, id: VertexId) -> bool {
        let Some(tally) = table.vertex(id).map(|vertex| tally(table, id, vertex)) else { return false };
        let Some(vertex) = table.vertex_mut(id).filter(|vertex| vertex.tally != tally) else { return false };
        let earlier = std::mem::replace(&mut vertex.tally, tally);
        for (child, number) in vertex.children.clone() {
            let state = table
                .vertex(child)
                .map(|child| state(table, &child.dependencies[number as usize].condition, id));
            if state.zip(table.vertex_mut(child)).is_some_and(|(state, child)| child.set(number, state)) {
                self.review_whole(table, child);
            }
        }
        earlier.is_over && !tally.is_over
    }

    /// Updates which of these jobs are blocked or lack their inputs. Returns the jobs for which that has changed.
    fn update_blocked(&mut self, table: &mut JobTable, id: VertexId, jobs: &Ranks) -> Ranks {
        let jobs = table.unfinished(jobs);
        if jobs.is_empty() {
            return jobs;
        }
        let Readiness { open, never } = readiness(table, id, &jobs);
        self.to_skip.extend((!never.is_empty()).then_some(id));
        let blocked = (&jobs - &open) ^ (&jobs & &table.sets.blocked);
        let awaiting_inputs =
            if !open.is_empty() && pending_io_task(table, id).is_some() { open } else { Ranks::new() };
        let awaiting_inputs = awaiting_inputs ^ (&jobs & &table.sets.awaiting_inputs);
        table.sets.blocked ^= &blocked;
        table.sets.awaiting_inputs ^= &awaiting_inputs;
        blocked | awaiting_inputs
    }

    /// Makes those jobs of a vertex WAITING that have to wait. Its jobs must be new, and in no queue yet.
    pub fn block_new(&mut self, table: &mut JobTable, id: VertexId) {
        let jobs = table.vertex(id).map(|vertex| run(vertex.jobs.clone())).unwrap_or_default();
        self.block(table, id, &jobs);
    }

    fn block(&mut self, table: &mut JobTable, id: VertexId, jobs: &Ranks) {
        let blocked = self.update_blocked(table, id, jobs) & &table.sets.blocked;
        table.sets.place_all(&blocked, Status::Waiting);
    }

    /// Adds appended jobs to their batch's graph, if it has one, and makes them WAITING if the batch has to wait.
    pub fn extend_graph(&mut self, table: &mut JobTable, batch: u64, jobs: RangeInclusive<Rank>) {
        let Some(all) = table.batches.get(&batch).map(Batch::ranks) else { return };
        let Some(graph) = table.graph_mut(batch) else { return };
        graph.spans.entry(WHOLE).and_modify(|span| span.jobs = all.clone());
        if let Some(step) = graph.steps.first_mut() {
            graph.by_first_rank.insert(*all.start(), 0);
            step.vertex.jobs = all;
            self.block(table, (batch, GraphPosition::Step(0)), &run(jobs));
        }
    }

    /// Blocks reopened jobs, and queues the review that unblocks those that need not wait.
    pub fn block_reopened(&mut self, table: &mut JobTable, batch: u64, ranks: &Ranks) {
        let Some((range, graph)) =
            ranks.min().zip(ranks.max()).map(|(first, last)| first..=last).zip(table.graph(batch))
        else {
            return;
        };
        let steps = graph
            .steps_within(&range)
            .map(|number| (number, graph.steps[number as usize].vertex.jobs.clone()));
        let steps: Vec<_> =
            steps.map(|(number, jobs)| ((batch, GraphPosition::Step(number)), run(jobs) & ranks)).collect();
        table.sets.blocked |= steps.iter().fold(Ranks::new(), |all, (_, jobs)| all | jobs);
        steps.into_iter().for_each(|(id, jobs)| *self.due.entry(id).or_default() |= jobs);
        self.note_change(table, batch, range);
    }

    /// The next vertex to review, with the jobs of it whose readiness may have changed.
    pub fn next_due(&mut self, table: &JobTable, may_skip: bool) -> Option<(VertexId, Ranks)> {
        while self.due.is_empty() && may_skip && self.skips_left > 0 {
            let id = self.to_skip.pop_first()?;
            self.review_whole(table, id);
        }
        self.due.pop_first()
    }

    /// Brings a vertex up to date. Without `may_skip`, jobs that can never run stay blocked until a later review.
    pub fn review(
        &mut self,
        table: &mut JobTable,
        tx: &mut Tx<'_>,
        (id, jobs): (VertexId, &Ranks),
        may_skip: bool,
    ) -> Result<Review> {
        if self.recount(table, id) {
            forget_gathered(table, tx, id);
        }
        let was_doomed = self.to_skip.contains(&id);
        let mut review = Review { changed: self.update_blocked(table, id, jobs), to_skip: Vec::new() };
        // Skipping now avoids a review of the whole step for each job that follows another.
        if may_skip && !was_doomed && self.skips_left > 0 && self.to_skip.remove(&id) {
            self.skips_left -= 1;
            let never = readiness(table, id, &(jobs & &table.sets.blocked)).never;
            let groups: Vec<Ranks> = if never.len() <= FEW {
                never.iter().map(|rank| [rank].into()).collect()
            } else {
                vec![never]
            };
            for ranks in groups {
                let reason = why_never(table, tx, id, &ranks)?;
                review.to_skip.push((ranks, reason));
            }
        }
        Ok(review)
    }
}
