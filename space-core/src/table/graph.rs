//! Defines the graph of a batch whose jobs wait for others: its steps, and the dependencies between them. `workflow` keeps it
//! up to date. Edges join ranges of jobs, so a barrier costs the same for any number of jobs.

use super::JobTable;
use super::ready::QueueKey;
use super::runtime_stats::RuntimeStats;
use crate::error::Result;
use crate::tuples::Rank;
use space_model::workflow::{Node, When};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeInclusive;

/// Identifies a vertex within a batch's graph. Spans sort last, so they are reviewed after the batch's steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum GraphPosition {
    /// Stands for the other batches that this one waits for. All its steps wait for it.
    Start,
    Step(u32),
    /// A range of jobs that other batches wait for. [`WHOLE`] is the whole batch.
    Span(Rank, Rank),
}

pub const WHOLE: (Rank, Rank) = (0, Rank::MAX);

#[expect(clippy::reversed_empty_ranges)]
pub const NO_JOBS: RangeInclusive<Rank> = 1..=0;

/// A batch's id, and a position in its graph.
pub type VertexId = (u64, GraphPosition);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Pending,
    Open,
    Never,
}

#[derive(Debug, Clone)]
pub enum Condition {
    /// The child depends on all of the parent's jobs together.
    Whole(When),
    /// Each job depends on the parent's job at the same position. The dependency's own `state` is not used.
    Each(When),
    /// The child is a first-of step, and stands for the first parent that meets this condition.
    FirstOf(When),
    /// The parent has fanned out.
    Listed,
    /// A backward edge from a first-of step to one of its options. It holds until an option has won.
    Unbeaten,
}

pub struct Dependency {
    pub from: VertexId,
    pub condition: Condition,
    pub state: State,
}

/// The summary of a vertex from which the dependencies on it are evaluated.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Tally {
    pub is_over: bool,
    /// A job has ended without success.
    pub has_non_success: bool,
    /// All its jobs have ended, and one has failed.
    pub has_failed: bool,
    pub is_listed: bool,
    /// Its first-of race is decided, so the remaining options are to end.
    pub is_decided: bool,
    /// The step that it stands for, if that is another.
    pub stands_for: Option<u32>,
}

pub struct Vertex {
    pub jobs: RangeInclusive<Rank>,
    pub tally: Tally,
    pub dependencies: Vec<Dependency>,
    /// The numbers of its dependencies that are pending, can never be met, or have lost a first-of race.
    /// Job-by-job ones are not counted. With these counts a join need not check every parent.
    pub pending: u32,
    pub never: u32,
    pub beaten: u32,
    /// The indexes in `dependencies` of those that go job by job.
    pub each: Vec<u32>,
    /// The dependencies on this vertex, each as the child and the index in the child's `dependencies`.
    pub children: Vec<(VertexId, u32)>,
    /// The vertices that follow it job by job.
    pub followers: Vec<VertexId>,
}

impl Vertex {
    pub fn new(jobs: RangeInclusive<Rank>) -> Self {
        let (tally, dependencies, each, children, followers) = Default::default();
        Self { jobs, tally, dependencies, pending: 0, never: 0, beaten: 0, each, children, followers }
    }

    pub fn len(&self) -> u64 {
        self.jobs.end() + 1 - self.jobs.start()
    }

    /// This vertex's job at the position that `rank` has in `other`.
    pub fn counterpart(&self, other: &Self, rank: Rank) -> Rank {
        self.jobs.start() + (rank - other.jobs.start())
    }
}

pub struct Step {
    pub node: Node,
    pub vertex: Vertex,
    /// False until the step has fanned out. Until then its only job is a placeholder, in which the server lists its values.
    pub is_listed: bool,
    /// For each of its inputs, the step that it comes from, and whether it comes job by job.
    pub sources: Vec<(u32, bool)>,
    pub runtime_stats: RuntimeStats,
    /// The microseconds from its start to the workflow's end, along the longest path.
    pub urgency: u64,
}

pub struct Graph {
    /// False for a plain batch, which has no steps, or one step if it waits for other batches.
    pub is_workflow: bool,
    /// A step keeps its files at sites.
    pub keeps: bool,
    pub start: Vertex,
    pub steps: Vec<Step>,
    pub spans: BTreeMap<(Rank, Rank), Vertex>,
    pub by_first_rank: BTreeMap<Rank, u32>,
    /// The steps in topological order, parents first.
    pub order: Vec<u32>,
    /// The steps whose failure another step may handle, in reverse topological order.
    pub guarded: Vec<u32>,
    /// For each queue, the steps that may have jobs in it, the most urgent first.
    pub ready: BTreeMap<QueueKey, BTreeSet<(Reverse<u64>, u32)>>,
    /// How many run times were learned since the urgencies were last computed.
    pub news: usize,
    /// By sweep step and path, the source of the folder of gathered outputs, or why gathering failed.
    pub gathered: HashMap<(u32, String), Result<String, String>>,
}

impl Default for Graph {
    fn default() -> Self {
        let (steps, spans, by_first_rank, order, guarded, ready, gathered) = Default::default();
        let start = Vertex::new(NO_JOBS);
        Self {
            is_workflow: false,
            keeps: false,
            start,
            steps,
            spans,
            by_first_rank,
            order,
            guarded,
            ready,
            news: 0,
            gathered,
        }
    }
}

impl Graph {
    pub fn step_count(&self) -> u64 {
        self.steps.len() as u64
    }

    pub fn step_number(&self, rank: Rank) -> Option<u32> {
        let (_, number) = self.by_first_rank.range(..=rank).next_back()?;
        self.steps[*number as usize].vertex.jobs.contains(&rank).then_some(*number)
    }

    pub fn step_at(&self, rank: Rank) -> Option<&Step> {
        self.step_number(rank).map(|number| &self.steps[number as usize])
    }

    /// The steps that have jobs in a range.
    pub fn steps_within(&self, ranks: &RangeInclusive<Rank>) -> impl Iterator<Item = u32> + use<'_> {
        let (first, last) = ranks.clone().into_inner();
        let before = self.by_first_rank.range(..=first).next_back().map_or(first, |(rank, _)| *rank);
        let numbers = self.by_first_rank.range(before..=last.max(before)).map(|(_, number)| *number);
        numbers
            .filter(move |number| first <= last && *self.steps[*number as usize].vertex.jobs.end() >= first)
    }

    pub fn vertex(&self, place: GraphPosition) -> Option<&Vertex> {
        match place {
            GraphPosition::Start => Some(&self.start),
            GraphPosition::Step(number) => self.steps.get(number as usize).map(|step| &step.vertex),
            GraphPosition::Span(first, last) => self.spans.get(&(first, last)),
        }
    }
}

impl JobTable {
    pub fn graph(&self, batch: u64) -> Option<&Graph> {
        self.batches.get(&batch)?.graph.as_deref()
    }

    pub fn graph_mut(&mut self, batch: u64) -> Option<&mut Graph> {
        self.batches.get_mut(&batch)?.graph.as_deref_mut()
    }

    pub fn vertex(&self, (batch, place): VertexId) -> Option<&Vertex> {
        self.graph(batch)?.vertex(place)
    }

    pub fn vertex_mut(&mut self, (batch, place): VertexId) -> Option<&mut Vertex> {
        let graph = self.graph_mut(batch)?;
        match place {
            GraphPosition::Start => Some(&mut graph.start),
            GraphPosition::Step(number) => graph.steps.get_mut(number as usize).map(|step| &mut step.vertex),
            GraphPosition::Span(first, last) => graph.spans.get_mut(&(first, last)),
        }
    }

    pub fn step(&self, (batch, place): VertexId) -> Option<&Step> {
        let GraphPosition::Step(number) = place else { return None };
        self.graph(batch)?.steps.get(number as usize)
    }
}
