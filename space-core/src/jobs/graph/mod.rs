//! Tracks dependencies between jobs: the steps of a workflow, and batches that wait for other batches.
//!
//! Which jobs are blocked is not stored. It is derived from the graph and the jobs' outcomes, by the same code as
//! after a restart. Edges join ranges of jobs, so a barrier costs the same for any number of jobs.

mod build;
mod explain;
mod feed;
mod handling;
mod readiness;
mod review;
mod urgency;
mod waits;

pub use feed::{IoKind, IoResult, IoTask, listed_jobs};
pub use review::Reviews;
pub use waits::Wait;

use super::Jobs;
use super::batch::{Batch, RuntimeStats};
use super::ready::QueueKey;
use crate::space::Rank;
use space_model::workflow::{Node, When};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeInclusive;

/// Identifies a vertex within a batch's graph. Spans sort last, so they are reviewed after the batch's steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum GraphPosition {
    /// Stands for the other batches that this one waits for. All its steps wait for it.
    Start,
    Step(u32),
    /// A range of jobs that other batches wait for. [`WHOLE`] is the whole batch.
    Span(Rank, Rank),
}

const WHOLE: (Rank, Rank) = (0, Rank::MAX);
#[expect(clippy::reversed_empty_ranges)]
const NO_JOBS: RangeInclusive<Rank> = 1..=0;

/// A batch's id, and a position in its graph.
type VertexId = (u64, GraphPosition);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Pending,
    Open,
    Never,
}

#[derive(Debug, Clone)]
enum Condition {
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

struct Dependency {
    from: VertexId,
    condition: Condition,
    state: State,
}

/// The summary of a vertex from which the dependencies on it are evaluated.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct Tally {
    is_over: bool,
    /// A job has ended without success.
    has_non_success: bool,
    /// All its jobs have ended, and one has failed.
    has_failed: bool,
    is_listed: bool,
    /// Its first-of race is decided, so the remaining options are to end.
    is_decided: bool,
    /// The step that it stands for, if that is another.
    stands_for: Option<u32>,
}

struct Vertex {
    jobs: RangeInclusive<Rank>,
    tally: Tally,
    dependencies: Vec<Dependency>,
    /// The numbers of its dependencies that are pending, can never be met, or have lost a first-of race.
    /// Job-by-job ones are not counted. With these counts a join need not check every parent.
    pending: u32,
    never: u32,
    beaten: u32,
    /// The indexes in `dependencies` of those that go job by job.
    each: Vec<u32>,
    /// The dependencies on this vertex, each as the child and the index in the child's `dependencies`.
    children: Vec<(VertexId, u32)>,
    /// The vertices that follow it job by job.
    followers: Vec<VertexId>,
}

impl Vertex {
    fn new(jobs: RangeInclusive<Rank>) -> Self {
        let (tally, dependencies, each, children, followers) = Default::default();
        Self { jobs, tally, dependencies, pending: 0, never: 0, beaten: 0, each, children, followers }
    }

    fn len(&self) -> u64 {
        self.jobs.end() + 1 - self.jobs.start()
    }

    /// This vertex's job at the position that `rank` has in `other`.
    fn counterpart(&self, other: &Self, rank: Rank) -> Rank {
        self.jobs.start() + (rank - other.jobs.start())
    }
}

struct Step {
    node: Node,
    vertex: Vertex,
    /// False until the step has fanned out. Until then its only job is a placeholder, in which the server lists its values.
    is_listed: bool,
    /// For each of its inputs, the step that it comes from, and whether it comes job by job.
    sources: Vec<(u32, bool)>,
    runtime_stats: RuntimeStats,
    /// The microseconds from its start to the workflow's end, along the longest path.
    urgency: u64,
}

pub struct Graph {
    /// False for a plain batch, which has no steps, or one step if it waits for other batches.
    is_workflow: bool,
    start: Vertex,
    steps: Vec<Step>,
    spans: BTreeMap<(Rank, Rank), Vertex>,
    by_first_rank: BTreeMap<Rank, u32>,
    /// The steps in topological order, parents first.
    order: Vec<u32>,
    /// The steps whose failure another step may handle, in reverse topological order.
    guarded: Vec<u32>,
    /// For each queue, the steps that may have jobs in it, the most urgent first.
    ready: BTreeMap<QueueKey, BTreeSet<(Reverse<u64>, u32)>>,
    /// How many run times were learned since the urgencies were last computed.
    news: usize,
    /// By sweep step and path, the source of the folder of gathered outputs, or why gathering failed.
    gathered: HashMap<(u32, String), Result<String, String>>,
}

impl Default for Graph {
    fn default() -> Self {
        let (steps, spans, by_first_rank, order, guarded, ready, gathered) = Default::default();
        let start = Vertex::new(NO_JOBS);
        Self {
            is_workflow: false,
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

    fn step_number(&self, rank: Rank) -> Option<u32> {
        let (_, number) = self.by_first_rank.range(..=rank).next_back()?;
        self.steps[*number as usize].vertex.jobs.contains(&rank).then_some(*number)
    }

    fn step_at(&self, rank: Rank) -> Option<&Step> {
        self.step_number(rank).map(|number| &self.steps[number as usize])
    }

    /// The steps that have jobs in a range.
    fn steps_within(&self, ranks: &RangeInclusive<Rank>) -> impl Iterator<Item = u32> + use<'_> {
        let (first, last) = ranks.clone().into_inner();
        let before = self.by_first_rank.range(..=first).next_back().map_or(first, |(rank, _)| *rank);
        let numbers = self.by_first_rank.range(before..=last.max(before)).map(|(_, number)| *number);
        numbers
            .filter(move |number| first <= last && *self.steps[*number as usize].vertex.jobs.end() >= first)
    }

    fn vertex(&self, place: GraphPosition) -> Option<&Vertex> {
        match place {
            GraphPosition::Start => Some(&self.start),
            GraphPosition::Step(number) => self.steps.get(number as usize).map(|step| &step.vertex),
            GraphPosition::Span(first, last) => self.spans.get(&(first, last)),
        }
    }
}

impl Batch {
    pub fn workflow(&self) -> Option<&Graph> {
        self.graph.as_deref().filter(|graph| graph.is_workflow)
    }

    /// Whether its jobs may have to wait for others.
    pub fn has_dependencies(&self) -> bool {
        self.graph.as_ref().is_some_and(|graph| !graph.steps.is_empty())
    }

    fn step_at(&self, rank: Rank) -> Option<&Step> {
        self.workflow()?.step_at(rank)
    }

    /// Whether this job is the placeholder of a step that has not fanned out yet.
    pub fn awaits_listing(&self, rank: Rank) -> bool {
        self.step_at(rank).is_some_and(|step| !step.is_listed)
    }

    pub fn step_name(&self, rank: Rank) -> Option<&str> {
        self.step_at(rank).map(|step| &*step.node.name)
    }

    /// The jobs that are assumed to be like this one: those of its step, or else of its batch.
    pub fn similar_jobs(&self, rank: Rank) -> RangeInclusive<Rank> {
        match self.workflow() {
            Some(graph) => graph.step_at(rank).map_or(rank..=rank, |step| step.vertex.jobs.clone()),
            None => self.ranks(),
        }
    }

    /// The statistics of this job's step, or else of its batch.
    pub fn runtime_stats(&self, rank: Rank) -> &RuntimeStats {
        self.step_at(rank).map_or(&self.runtime_stats, |step| &step.runtime_stats)
    }

    pub fn runtime_stats_mut(&mut self, rank: Rank) -> &mut RuntimeStats {
        let graph = self.graph.as_deref_mut().filter(|graph| graph.is_workflow);
        let step =
            graph.and_then(|graph| graph.step_number(rank).map(|number| &mut graph.steps[number as usize]));
        step.map_or(&mut self.runtime_stats, |step| &mut step.runtime_stats)
    }

    /// The exception that a job must end with to succeed.
    pub fn must_raise(&self, rank: Rank) -> Option<&str> {
        self.step_at(rank)?.node.must_raise.as_deref()
    }
}

impl Jobs {
    fn graph(&self, batch: u64) -> Option<&Graph> {
        self.batches.get(&batch)?.graph.as_deref()
    }

    fn graph_mut(&mut self, batch: u64) -> Option<&mut Graph> {
        self.batches.get_mut(&batch)?.graph.as_deref_mut()
    }

    fn vertex(&self, (batch, place): VertexId) -> Option<&Vertex> {
        self.graph(batch)?.vertex(place)
    }

    fn vertex_mut(&mut self, (batch, place): VertexId) -> Option<&mut Vertex> {
        let graph = self.graph_mut(batch)?;
        match place {
            GraphPosition::Start => Some(&mut graph.start),
            GraphPosition::Step(number) => graph.steps.get_mut(number as usize).map(|step| &mut step.vertex),
            GraphPosition::Span(first, last) => graph.spans.get_mut(&(first, last)),
        }
    }

    fn step(&self, (batch, place): VertexId) -> Option<&Step> {
        let GraphPosition::Step(number) = place else { return None };
        self.graph(batch)?.steps.get(number as usize)
    }
}
