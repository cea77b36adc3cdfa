//! Works out which failures a workflow has handled, and so which jobs a retry should run.

use super::readiness::{followed, jobs_of, readiness, readiness_by_job, shifted};
use crate::table::{Batch, Condition, Graph, GraphPosition, JobTable, Selection, Step, Vertex, count, run};
use crate::tuples::Ranks;
use space_model::job::Outcome;
use space_model::workflow::When;
use std::collections::HashSet;

fn ended_among(table: &JobTable, jobs: &Ranks, outcomes: &[Outcome]) -> Ranks {
    outcomes.iter().fold(Ranks::new(), |all, outcome| all | (jobs & table.sets.ended(*outcome)))
}

/// The failed or cancelled jobs that another step has handled. That step must have succeeded, or be handled itself.
fn handled(table: &JobTable, batch: u64, graph: &Graph) -> Ranks {
    let (mut handled, mut made_up) = (Ranks::new(), HashSet::new());
    for number in &graph.guarded {
        let (id, step) = ((batch, GraphPosition::Step(*number)), &graph.steps[*number as usize].vertex);
        let jobs = run(jobs_of(table, id));
        let mut open = ended_among(table, &jobs, &[Outcome::Failed, Outcome::Cancelled]);
        if open.is_empty() {
            continue;
        }
        let is_for = |when: &When| match when {
            When::Failure | When::NoSuccess => &jobs & table.sets.ended(Outcome::Failed),
            When::Exception(name) => table.sets.raised(name).map(|raised| &jobs & raised).unwrap_or_default(),
            _ => Ranks::new(),
        };
        let all = open.clone();
        if step.beaten > 0 {
            open.clear();
        }
        for (child, dependency) in &step.children {
            let Some(vertex) = graph.vertex(child.1) else { continue };
            if vertex.tally.is_over && !vertex.tally.has_non_success || made_up.contains(&child.1) {
                match &vertex.dependencies[*dependency as usize].condition {
                    Condition::Whole(when) => open -= is_for(when),
                    Condition::FirstOf(_) => open.clear(),
                    _ => {}
                }
            }
        }
        for child in &step.followers {
            let Some(vertex) = graph.vertex(child.1).filter(|vertex| vertex.len() == step.len()) else {
                continue;
            };
            let own = run(vertex.jobs.clone());
            let good =
                shifted(&((&own & table.sets.ended(Outcome::Succeeded)) | (own & &handled)), vertex, step);
            for (_, when) in followed(table, *child).filter(|(parent, _)| *parent == id) {
                open -= is_for(when) & &good;
            }
        }
        made_up.extend(open.is_empty().then_some(id.1));
        handled |= all - open;
    }
    handled
}

/// Whether some jobs were skipped only because a dependency of the whole workflow was not met.
fn is_stranded(table: &JobTable, batch: u64, graph: &Graph) -> bool {
    let has_stranded = |(number, step): (u32, &Step)| {
        let mut skipped = run(step.vertex.jobs.clone()) & table.sets.ended(Outcome::Skipped);
        for parent in followed(table, (batch, GraphPosition::Step(number))) {
            skipped -= readiness_by_job(table, parent, &step.vertex, &skipped).never;
        }
        step.vertex.never <= 1 && step.vertex.beaten == 0 && !skipped.is_empty()
    };
    graph.start.tally.has_non_success && (0..).zip(&graph.steps).any(has_stranded)
}

/// The jobs that keep a workflow from succeeding. Skipped jobs count only if there is an unhandled failure, or
/// a dependency on another batch was not met.
pub fn faults(table: &JobTable, batch: &Batch) -> Ranks {
    // A workflow can be purged in part only after it has succeeded.
    let Some(graph) = batch.workflow().filter(|_| batch.details.purged.ranks.is_empty()) else {
        return Ranks::new();
    };
    let all = run(batch.ranks());
    let mut faults = ended_among(table, &all, &[Outcome::Failed, Outcome::Cancelled]);
    if !faults.is_empty() {
        faults -= handled(table, batch.id, graph);
    }
    if !faults.is_empty() || is_stranded(table, batch.id, graph) || !batch.header.rare.barred.is_empty() {
        faults |= all & table.sets.ended(Outcome::Skipped);
    }
    faults
}

pub fn has_succeeded(table: &JobTable, workflow: &Batch) -> bool {
    workflow.unfinished == 0 && faults(table, workflow).is_empty()
}

/// How many of the selected jobs did not succeed and do not count against their workflow.
pub fn count_handled(table: &JobTable, batch: &Batch, selection: &Selection) -> u64 {
    let ended = [Outcome::Failed, Outcome::Cancelled, Outcome::Skipped];
    match batch
        .workflow()
        .map(|_| ended.map(|outcome| count(table.sets.ended(outcome), &selection.ranks)).iter().sum())
    {
        Some(all @ 1..) => all - count(&faults(table, batch), &selection.ranks),
        _ => 0,
    }
}

/// Counts the failed jobs for a batch's `max_fails`, leaving out steps whose failure another step may handle.
pub fn count_failed(table: &JobTable, batch: &Batch) -> u64 {
    let failed = |jobs: &_| count(table.sets.ended(Outcome::Failed), jobs);
    let guarded = batch.workflow().into_iter().flat_map(|graph| {
        graph.guarded.iter().map(|number| failed(&graph.steps[*number as usize].vertex.jobs))
    });
    failed(&batch.ranks()) - guarded.sum::<u64>()
}

/// Filters the jobs to retry. It drops those that would be skipped again and, for a whole workflow, the handled failures.
/// Jobs that were skipped because of the retried ones are reopened later, by `revive_dependants`.
pub fn worth_retrying(table: &JobTable, batch: &Batch, selection: &Selection, mut ranks: Ranks) -> Ranks {
    let Some(graph) = batch.graph.as_deref() else { return ranks };
    if graph.is_workflow && selection.ranks == batch.ranks() {
        ranks &= faults(table, batch);
    }
    for number in graph.steps_within(&selection.ranks) {
        let Vertex { jobs, beaten, .. } = &graph.steps[number as usize].vertex;
        if *beaten > 0 {
            ranks.remove_range(jobs.clone());
        } else if count(table.sets.ended(Outcome::Skipped), jobs) > 0 {
            let skipped = run(jobs.clone()) & table.sets.ended(Outcome::Skipped);
            ranks -= readiness(table, (batch.id, GraphPosition::Step(number)), &skipped).never;
        }
    }
    ranks
}
