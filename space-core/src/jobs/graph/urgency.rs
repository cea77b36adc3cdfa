//! Orders a workflow's ready jobs by the longest path from their start to the workflow's end (HEFT's upward rank).

use super::{Condition, Graph, GraphPosition, Step, VertexId};
use crate::jobs::batch::Batch;
use crate::jobs::ready::QueueKey;
use crate::jobs::{Jobs, count, within};
use crate::space::{Rank, Ranks};
use std::cmp::Reverse;
use std::ops::RangeInclusive;

/// The seconds assumed for a step whose run time is unknown.
const UNKNOWN: f64 = 1.0;
/// Urgencies are recomputed once one run time has been learned for every this many steps, which bounds the cost.
const STEPS_PER_NEW_RUN_TIME: usize = 16;

impl Graph {
    /// The job ranges of the steps that may have jobs in a queue, the most urgent first.
    pub fn in_turn(&self, queue: &QueueKey) -> impl Iterator<Item = RangeInclusive<Rank>> + use<'_> {
        let numbers = self.ready.get(queue).into_iter().flatten();
        numbers.map(|(_, number)| self.steps[*number as usize].vertex.jobs.clone())
    }

    fn path_after(&self, step: &Step) -> u64 {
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
    pub fn note_ready(&mut self, queue: &QueueKey, ranks: &Ranks) {
        let Some(graph) = self.graph.as_deref_mut().filter(|graph| graph.is_workflow) else { return };
        let mut next = ranks.min();
        while let Some(number) = next.and_then(|rank| graph.step_number(rank)) {
            let step = &graph.steps[number as usize];
            next = within(ranks, step.vertex.jobs.end() + 1..=Rank::MAX).next();
            graph.ready.entry(queue.clone()).or_default().insert((Reverse(step.urgency), number));
        }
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

impl Jobs {
    /// Drops steps from the front of a queue's list while they have no job left in that queue.
    pub(in crate::jobs) fn prune_steps(&mut self, batch: u64, queue: &QueueKey) {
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

    fn seconds_of(&self, step: &Step) -> f64 {
        let known = step.runtime_stats.run_times.mean().or(step.node.estimate_seconds);
        let learned = || self.estimates.mean_of(&step.runtime_stats.task);
        if step.vertex.jobs.is_empty() {
            0.0
        } else {
            known.or_else(learned).or(step.node.time_seconds).unwrap_or(UNKNOWN)
        }
    }

    pub(super) fn rank_steps(&mut self, batch: u64) {
        let Some(graph) = self.graph(batch).filter(|graph| graph.is_workflow) else { return };
        let own: Vec<u64> = graph.steps.iter().map(|step| (self.seconds_of(step) * 1e6) as u64).collect();
        let Some(graph) = self.graph_mut(batch) else { return };
        for position in (0..graph.order.len()).rev() {
            let number = graph.order[position] as usize;
            graph.steps[number].urgency = own[number].saturating_add(graph.path_after(&graph.steps[number]));
        }
        for steps in graph.ready.values_mut() {
            *steps = steps
                .iter()
                .map(|(_, number)| (Reverse(graph.steps[*number as usize].urgency), *number))
                .collect();
        }
        graph.news = 0;
    }

    /// Notes that a job's run time was learned.
    pub(in crate::jobs) fn note_run_time(&mut self, batch: u64, rank: Rank) {
        let Some(graph) = self.graph_mut(batch) else { return };
        // Only a step's first runs count, since they change its estimate most.
        graph.news +=
            usize::from(graph.step_at(rank).is_some_and(|step| step.runtime_stats.run_times.has_few_runs()));
        if graph.news > 0 && graph.news * STEPS_PER_NEW_RUN_TIME >= graph.steps.len() {
            self.rank_steps(batch);
        }
    }
}
