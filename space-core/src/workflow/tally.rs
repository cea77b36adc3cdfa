//! Sums up the jobs of a vertex, for the dependencies on it.

use super::handling::faults;
use crate::table::{
    Batch, Dependency, GraphPosition, JobTable, State, Tally, UNFINISHED, Vertex, VertexId, WHOLE, count,
};
use crate::tuples::Ranks;
use space_model::job::Outcome;

fn tally_of_choice(table: &JobTable, vertex: &Vertex) -> Tally {
    let tally = |dependency: &Dependency| {
        table.vertex(dependency.from).map(|option| option.tally).unwrap_or_default()
    };
    let winner = vertex.options().find(|dependency| dependency.state == State::Open);
    let is_over = winner.is_some() || vertex.options().all(|dependency| tally(dependency).is_over);
    let failed =
        vertex.options().rfind(|dependency| is_over && winner.is_none() && tally(dependency).has_failed);
    let own = |dependency: &Dependency| {
        if let GraphPosition::Step(number) = dependency.from.1 { Some(number) } else { None }
    };
    Tally {
        is_over,
        has_non_success: vertex.options().all(|dependency| dependency.state == State::Never),
        has_failed: failed.is_some(),
        is_listed: true,
        is_decided: winner.is_some() || vertex.beaten > 0,
        stands_for: winner.or(failed).and_then(|dependency| tally(dependency).stands_for.or(own(dependency))),
    }
}

pub fn tally(table: &JobTable, id: VertexId, vertex: &Vertex) -> Tally {
    if vertex.is_choice() {
        return tally_of_choice(table, vertex);
    }
    let (ended, jobs) = (|outcome| count(table.sets.ended(outcome), &vertex.jobs) > 0, &vertex.jobs);
    let is_over = UNFINISHED.into_iter().all(|status| count(table.sets.with(status), jobs) == 0);
    let workflow = table.batches.get(&id.0).filter(|batch| batch.workflow().is_some());
    let (is_over, has_non_success, has_failed) = match workflow {
        _ if id.1 == GraphPosition::Span(WHOLE.0, WHOLE.1)
            && table.batches.get(&id.0).is_some_and(Batch::is_open) =>
        {
            (false, [Outcome::Failed, Outcome::Skipped, Outcome::Cancelled].into_iter().any(ended), false)
        }
        // A vertex without jobs passes on the state of its own dependencies.
        _ if jobs.is_empty() => (vertex.never > 0 || vertex.pending == 0, vertex.never > 0, false),
        Some(batch) if id.1 == GraphPosition::Span(WHOLE.0, WHOLE.1) => {
            let faults = if is_over { faults(table, batch) } else { Ranks::new() };
            (is_over, !faults.is_empty(), !faults.is_disjoint(table.sets.ended(Outcome::Failed)))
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
    let is_listed = table.step(id).is_none_or(|step| step.is_listed);
    let is_decided = vertex.beaten > 0 && (has_non_success || !is_over);
    Tally { is_over, has_non_success, has_failed, is_listed, is_decided, stands_for: None }
}
