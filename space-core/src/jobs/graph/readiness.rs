//! Computes which jobs may start and which never will. This module changes no job.

use super::{Condition, GraphPosition, State, Tally, Vertex, VertexId, WHOLE};
use crate::jobs::{Jobs, UNFINISHED, count, run};
use crate::space::{Rank, Ranks};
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

    pub fn is_choice(&self) -> bool {
        self.options().next().is_some()
    }

    /// For a first-of step, the dependencies on its options.
    pub fn options(&self) -> impl DoubleEndedIterator<Item = &super::Dependency> {
        let dependencies = if self.jobs.is_empty() { &self.dependencies[..] } else { &[] };
        dependencies.iter().filter(|dependency| matches!(dependency.condition, Condition::FirstOf(_)))
    }
}

impl Jobs {
    /// The jobs of a vertex, or of the step that it stands for.
    pub(super) fn jobs_of(&self, id: VertexId) -> RangeInclusive<Rank> {
        let leaf =
            self.vertex(id).and_then(|vertex| vertex.tally.stands_for).map_or(id.1, GraphPosition::Step);
        self.vertex((id.0, leaf)).map_or(super::NO_JOBS, |vertex| vertex.jobs.clone())
    }

    pub(super) fn state(&self, condition: &Condition, parent: VertexId) -> State {
        let tally = self.vertex(parent).map(|vertex| vertex.tally).unwrap_or_default();
        let raised =
            |name: &str| self.sets.raised(name).is_some_and(|set| count(set, &self.jobs_of(parent)) > 0);
        let holds = match condition {
            Condition::Each(_) => true,
            Condition::Unbeaten => !tally.is_decided,
            Condition::Listed if tally.is_listed || tally.is_over => tally.is_listed,
            Condition::Listed => return State::Pending,
            Condition::Whole(when) | Condition::FirstOf(when) => match when {
                When::Success | When::Without(_) if tally.has_non_success => false,
                _ if !tally.is_over => return State::Pending,
                When::Failure => tally.has_failed,
                When::Exception(name) => raised(name),
                When::Without(name) => !raised(name),
                _ => true,
            },
        };
        if holds { State::Open } else { State::Never }
    }

    fn tally_of_choice(&self, vertex: &Vertex) -> Tally {
        let tally = |dependency: &super::Dependency| {
            self.vertex(dependency.from).map(|option| option.tally).unwrap_or_default()
        };
        let winner = vertex.options().find(|dependency| dependency.state == State::Open);
        let is_over = winner.is_some() || vertex.options().all(|dependency| tally(dependency).is_over);
        let failed =
            vertex.options().rfind(|dependency| is_over && winner.is_none() && tally(dependency).has_failed);
        let own = |dependency: &super::Dependency| {
            if let GraphPosition::Step(number) = dependency.from.1 { Some(number) } else { None }
        };
        Tally {
            is_over,
            has_non_success: vertex.options().all(|dependency| dependency.state == State::Never),
            has_failed: failed.is_some(),
            is_listed: true,
            is_decided: winner.is_some() || vertex.beaten > 0,
            stands_for: winner
                .or(failed)
                .and_then(|dependency| tally(dependency).stands_for.or(own(dependency))),
        }
    }

    pub(super) fn tally(&self, id: VertexId, vertex: &Vertex) -> Tally {
        if vertex.is_choice() {
            return self.tally_of_choice(vertex);
        }
        let (ended, jobs) = (|outcome| count(self.sets.ended(outcome), &vertex.jobs) > 0, &vertex.jobs);
        let is_over = UNFINISHED.into_iter().all(|status| count(self.sets.with(status), jobs) == 0);
        let workflow = self.batches.get(&id.0).filter(|batch| batch.workflow().is_some());
        let (is_over, has_non_success, has_failed) = match workflow {
            // A vertex without jobs passes on the state of its own dependencies.
            _ if jobs.is_empty() => (vertex.never > 0 || vertex.pending == 0, vertex.never > 0, false),
            Some(batch) if id.1 == GraphPosition::Span(WHOLE.0, WHOLE.1) => {
                let faults = if is_over { self.faults(batch) } else { Ranks::new() };
                (is_over, !faults.is_empty(), !faults.is_disjoint(self.sets.ended(Outcome::Failed)))
            }
            _ => {
                let has_failed = ended(Outcome::Failed);
                (
                    is_over,
                    has_failed || ended(Outcome::Skipped) || ended(Outcome::Cancelled),
                    has_failed && is_over,
                )
            }
        };
        let is_listed = self.step(id).is_none_or(|step| step.is_listed);
        let is_decided = vertex.beaten > 0 && (has_non_success || !is_over);
        Tally { is_over, has_non_success, has_failed, is_listed, is_decided, stands_for: None }
    }

    /// The parents that a step follows job by job. Empty until the step has fanned out.
    pub(super) fn followed(&self, id: VertexId) -> impl Iterator<Item = (VertexId, &When)> {
        let step = self.step(id).filter(|step| step.is_listed);
        let vertices = step.into_iter().flat_map(move |step| {
            self.vertex((id.0, GraphPosition::Start)).into_iter().chain([&step.vertex])
        });
        let dependencies = vertices
            .flat_map(|vertex| vertex.each.iter().map(|number| &vertex.dependencies[*number as usize]));
        dependencies.filter_map(|dependency| {
            if let Condition::Each(when) = &dependency.condition {
                Some((dependency.from, when))
            } else {
                None
            }
        })
    }

    /// The readiness of some jobs, judged only by the jobs at the same positions in one parent.
    pub(super) fn readiness_by_job(
        &self,
        (parent, when): (VertexId, &When),
        child: &Vertex,
        jobs: &Ranks,
    ) -> Readiness {
        let Some(parent) = self.vertex(parent).filter(|parent| parent.len() == child.len()) else {
            return Readiness::default();
        };
        let done = shifted(jobs, child, parent) & self.sets.with(Status::Done);
        let raised = |name| self.sets.raised(name).map(|raised| &done & raised).unwrap_or_default();
        let open = match when {
            When::Success => &done & self.sets.ended(Outcome::Succeeded),
            When::Failure => &done & self.sets.ended(Outcome::Failed),
            When::Exception(name) => raised(name),
            When::Without(name) => (&done & self.sets.ended(Outcome::Succeeded)) - raised(name),
            _ => done.clone(),
        };
        Readiness { never: shifted(&(done - &open), parent, child), open: shifted(&open, parent, child) }
    }

    /// The readiness of some jobs of a step, judged by all its dependencies.
    pub(super) fn readiness(&self, id: VertexId, jobs: &Ranks) -> Readiness {
        let (Some(vertex), Some(batch)) = (self.vertex(id), self.batches.get(&id.0)) else {
            return Readiness::default();
        };
        if vertex.never > 0 || vertex.beaten > 0 {
            return Readiness { open: Ranks::new(), never: jobs.clone() };
        }
        let never = jobs & &batch.header.barred;
        let mut readiness =
            Readiness { open: if vertex.pending == 0 { jobs - &never } else { Ranks::new() }, never };
        for parent in self.followed(id) {
            let Readiness { open, never } = self.readiness_by_job(parent, vertex, jobs);
            readiness.open &= open;
            readiness.never |= never;
        }
        readiness
    }
}
