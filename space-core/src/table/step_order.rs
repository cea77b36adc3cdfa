//! Keeps a workflow's steps in order of urgency, for each ready queue.

use super::batch::Batch;
use super::graph::{Condition, Graph, GraphPosition, Step, VertexId};
use super::ready::QueueKey;
use super::{JobTable, count, within};
use crate::tuples::{Rank, Ranks};
use std::cmp::Reverse;
use std::ops::RangeInclusive;

impl Graph {
    /// The job ranges of the steps that may have jobs in a queue, the most urgent first.
    pub fn in_turn(&self, queue: &QueueKey) -> impl Iterator<Item = RangeInclusive<Rank>> + use<'_> {
        let numbers = self.ready.get(queue).into_iter().flatten();
        numbers.map(|(_, number)| self.steps[*number as usize].vertex.jobs.clone())
    }

    pub fn path_after(&self, step: &Step) -> u64 {
        let is_forward = |((_, place), dependency): &&(VertexId, u32)| {
            self.vertex(*place).is_some_and(|child| {
                !matches!(child.dependencies[*dependency as usize].condition, Condition::Unbeaten)
            })
        };
        let children = step.vertex.children.iter().filter(is_forward).map(|(child, _)| child);
        let urgency = |child: &VertexId| match child.1 {
            GraphPosition::Step(number) => self.steps[number as usize].urgency,
            _ => 0,
        };
        children.chain(&step.vertex.followers).map(urgency).max().unwrap_or(0)
    }
}

impl Batch {
    /// Notes that these jobs have been put into a queue.
    pub(super) fn note_ready(&mut self, queue: &QueueKey, ranks: &Ranks) {
        let Some(graph) = self.graph.as_deref_mut().filter(|graph| graph.is_workflow) else { return };
        let mut next = ranks.min();
        while let Some(number) = next.and_then(|rank| graph.step_number(rank)) {
            let step = &graph.steps[number as usize];
            next = within(ranks, step.vertex.jobs.end() + 1..=Rank::MAX).next();
            graph.ready.entry(queue.clone()).or_default().insert((Reverse(step.urgency), number));
        }
    }

    /// Those of these jobs that may get files of any size from other steps.
    pub(super) fn with_stored_step_inputs(&self, ranks: &Ranks) -> Ranks {
        let (mut found, mut next) = (Ranks::new(), ranks.min());
        while let Some((graph, step)) = next.and_then(|rank| self.workflow().zip(self.step_at(rank))) {
            next = within(ranks, step.vertex.jobs.end() + 1..=Rank::MAX).next();
            let mut sources = step.sources.iter().map(|(source, _)| &graph.steps[*source as usize]);
            if sources.any(|source| source.runtime_stats.has_stored_outputs != Some(false)) {
                found |= super::run(step.vertex.jobs.clone()) & ranks;
            }
        }
        found
    }

    /// The key that sorts a job among those of its owner. The lowest runs first.
    pub fn turn_of(&self, rank: Rank) -> (Rank, Reverse<u64>, Rank) {
        self.step_at(rank)
            .map_or((rank, Reverse(0), rank), |step| (self.rank(1), Reverse(step.urgency), rank))
    }

    /// The seconds on the longest path from a job's end to the workflow's end.
    pub fn seconds_after(&self, rank: Rank) -> f64 {
        self.workflow()
            .zip(self.step_at(rank))
            .map_or(0.0, |(graph, step)| graph.path_after(step) as f64 / 1e6)
    }
}

impl JobTable {
    /// Drops steps from the front of a queue's list while they have no job left in that queue.
    pub fn prune_steps(&mut self, batch: u64, queue: &QueueKey) {
        let Some(graph) = self.batches.get_mut(&batch).and_then(|batch| batch.graph.as_deref_mut()) else {
            return;
        };
        let (Some(steps), ranks) = (graph.ready.get_mut(queue), self.ready.get(queue)) else { return };
        let is_gone = |number: u32| {
            ranks.is_none_or(|ranks| count(ranks, &graph.steps[number as usize].vertex.jobs) == 0)
        };
        while steps.first().is_some_and(|(_, number)| is_gone(*number)) {
            steps.pop_first();
        }
    }
}
