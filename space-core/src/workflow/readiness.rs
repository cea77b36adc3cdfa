//! Computes which jobs may start and which never will. This module changes no job.

use crate::table::{
    Condition, Dependency, GraphPosition, JobTable, NO_JOBS, State, Vertex, VertexId, count, run,
};
use crate::tuples::{Rank, Ranks};
use space_model::job::{Outcome, Status};
use space_model::workflow::When;
use std::ops::RangeInclusive;

/// The jobs that may start (`open`) and those that never will. Jobs in neither set must wait.
#[derive(Default)]
pub struct Readiness {
    pub open: Ranks,
    pub never: Ranks,
}

/// Maps jobs of one vertex to the jobs at the same positions in another.
pub fn shifted(ranks: &Ranks, from: &Vertex, to: &Vertex) -> Ranks {
    let shift = |rank| to.counterpart(from, rank);
    match ranks.min().zip(ranks.max()) {
        Some((first, last)) if last - first + 1 == ranks.len() => run(shift(first)..=shift(last)),
        _ => ranks.iter().map(shift).collect(),
    }
}

impl Vertex {
    /// Sets a dependency's state. Returns true if that may change the vertex's readiness or tally.
    pub fn set(&mut self, number: u32, state: State) -> bool {
        let verdict = |vertex: &Self| {
            [vertex.pending, vertex.never, vertex.beaten].map(|dependencies| dependencies > 0)
        };
        let (before, dependency) = (verdict(self), &mut self.dependencies[number as usize]);
        let earlier = std::mem::replace(&mut dependency.state, state);
        let never = match dependency.condition {
            Condition::FirstOf(_) => return true,
            Condition::Unbeaten => &mut self.beaten,
            _ => &mut self.never,
        };
        for (counted, dependencies) in [(State::Never, never), (State::Pending, &mut self.pending)] {
            *dependencies = *dependencies + u32::from(state == counted) - u32::from(earlier == counted);
        }
        before != verdict(self)
    }

    pub(super) fn is_choice(&self) -> bool {
        self.options().next().is_some()
    }

    /// For a first-of step, the dependencies on its options.
    pub(super) fn options(&self) -> impl DoubleEndedIterator<Item = &Dependency> {
        let dependencies = if self.jobs.is_empty() { &self.dependencies[..] } else { &[] };
        dependencies.iter().filter(|dependency| matches!(dependency.condition, Condition::FirstOf(_)))
    }
}

/// The jobs of a vertex, or of the step that it stands for.
pub fn jobs_of(table: &JobTable, id: VertexId) -> RangeInclusive<Rank> {
    let leaf = table.vertex(id).and_then(|vertex| vertex.tally.stands_for).map_or(id.1, GraphPosition::Step);
    table.vertex((id.0, leaf)).map_or(NO_JOBS, |vertex| vertex.jobs.clone())
}

pub fn state(table: &JobTable, condition: &Condition, parent: VertexId) -> State {
    let tally = table.vertex(parent).map(|vertex| vertex.tally).unwrap_or_default();
    let raised =
        |name: &str| table.sets.raised(name).is_some_and(|set| count(set, &jobs_of(table, parent)) > 0);
    let holds = match condition {
        Condition::Each(_) => true,
        Condition::Unbeaten => !tally.is_decided,
        Condition::Listed if tally.is_listed || tally.is_over => tally.is_listed,
        Condition::Listed => return State::Pending,
        Condition::Whole(when) | Condition::FirstOf(when) => match when {
            When::Success | When::Without(_) if tally.has_non_success => false,
            _ if !tally.is_over => return State::Pending,
            When::Failure => tally.has_failed,
            When::NoSuccess => tally.has_non_success,
            When::Exception(name) => raised(name),
            When::Without(name) => !raised(name),
            _ => true,
        },
    };
    if holds { State::Open } else { State::Never }
}

/// The parents that a step follows job by job. Empty until the step has fanned out.
pub fn followed(table: &JobTable, id: VertexId) -> impl Iterator<Item = (VertexId, &When)> {
    let step = table.step(id).filter(|step| step.is_listed);
    let vertices = step
        .into_iter()
        .flat_map(move |step| table.vertex((id.0, GraphPosition::Start)).into_iter().chain([&step.vertex]));
    let dependencies =
        vertices.flat_map(|vertex| vertex.each.iter().map(|number| &vertex.dependencies[*number as usize]));
    dependencies.filter_map(|dependency| {
        if let Condition::Each(when) = &dependency.condition { Some((dependency.from, when)) } else { None }
    })
}

/// The readiness of some jobs, judged only by the jobs at the same positions in one parent.
pub fn readiness_by_job(
    table: &JobTable,
    (parent, when): (VertexId, &When),
    child: &Vertex,
    jobs: &Ranks,
) -> Readiness {
    let Some(parent) = table.vertex(parent).filter(|parent| parent.len() == child.len()) else {
        return Readiness::default();
    };
    let done = shifted(jobs, child, parent) & table.sets.with(Status::Done);
    let raised = |name| table.sets.raised(name).map(|raised| &done & raised).unwrap_or_default();
    let open = match when {
        When::Success => &done & table.sets.ended(Outcome::Succeeded),
        When::Failure => &done & table.sets.ended(Outcome::Failed),
        When::NoSuccess => &done - table.sets.ended(Outcome::Succeeded),
        When::Exception(name) => raised(name),
        When::Without(name) => (&done & table.sets.ended(Outcome::Succeeded)) - raised(name),
        _ => done.clone(),
    };
    Readiness { never: shifted(&(done - &open), parent, child), open: shifted(&open, parent, child) }
}

/// The readiness of some jobs of a step, judged by all its dependencies.
pub fn readiness(table: &JobTable, id: VertexId, jobs: &Ranks) -> Readiness {
    let (Some(vertex), Some(batch)) = (table.vertex(id), table.batches.get(&id.0)) else {
        return Readiness::default();
    };
    if vertex.never > 0 || vertex.beaten > 0 {
        return Readiness { open: Ranks::new(), never: jobs.clone() };
    }
    let never = jobs & &batch.header.rare.barred;
    let mut readiness =
        Readiness { open: if vertex.pending == 0 { jobs - &never } else { Ranks::new() }, never };
    for parent in followed(table, id) {
        let Readiness { open, never } = readiness_by_job(table, parent, vertex, jobs);
        readiness.open &= open;
        readiness.never |= never;
    }
    readiness
}
