//! Finds all that depends on some jobs, for a rerun of jobs that have succeeded.

use super::readiness::shifted;
use crate::error::{Result, refuse};
use crate::table::{Condition, GraphPosition, JobTable, Step, VertexId, run};
use crate::tuples::Ranks;
use space_model::workflow::{Edge, When};
use std::collections::{BTreeMap, HashMap};

/// The vertices of a batch that hold some of these jobs, each with those jobs.
fn holders(table: &JobTable, batch: u64, jobs: &Ranks) -> Vec<(VertexId, Ranks)> {
    let Some((graph, (first, last))) = table.graph(batch).zip(jobs.min().zip(jobs.max())) else {
        return Vec::new();
    };
    let spans = graph.spans.keys().map(|(first, last)| GraphPosition::Span(*first, *last));
    let places = graph.steps_within(&(first..=last)).map(GraphPosition::Step).chain(spans);
    let held =
        places.filter_map(|place| Some(((batch, place), run(graph.vertex(place)?.jobs.clone()) & jobs)));
    held.filter(|(_, jobs)| !jobs.is_empty()).collect()
}

/// The jobs that depend on these, directly or not, by batch. Other owners' batches are left out. A step that has fanned out
/// over the outputs of one of them is an error, since its jobs were made from the old outputs.
pub fn all_dependants(table: &JobTable, batch: u64, jobs: &Ranks) -> Result<BTreeMap<u64, Ranks>> {
    let (owner, mut found) = (&table.batch(batch)?.header.owner, BTreeMap::<u64, Ranks>::new());
    let (mut due, mut visited) = (holders(table, batch, jobs), HashMap::<VertexId, Ranks>::new());
    while let Some((id, mut jobs)) = due.pop() {
        // A vertex without jobs, such as a first-of step, is visited once and passes the change on.
        if let Some(earlier) = visited.get(&id) {
            jobs -= earlier;
            if jobs.is_empty() {
                continue;
            }
        }
        *visited.entry(id).or_default() |= &jobs;
        let Some(parent) = table.vertex(id) else { continue };
        let whole = parent.children.iter().filter_map(|(child, number)| {
            let vertex = table.vertex(*child)?;
            let is_forward = !matches!(
                vertex.dependencies[*number as usize].condition,
                Condition::Unbeaten | Condition::Listed
            );
            is_forward.then(|| (*child, run(vertex.jobs.clone())))
        });
        let each = parent.followers.iter().filter_map(|child| {
            let vertex = table.vertex(*child).filter(|vertex| vertex.len() == parent.len())?;
            Some((*child, shifted(&jobs, parent, vertex)))
        });
        for (child, jobs) in whole.chain(each) {
            if let Some((step, source)) = table.step(child).zip(table.step(id)).filter(|_| child.0 == id.0) {
                admit_source(step, source)?;
            }
            if table.batch(child.0)?.header.owner != *owner {
                continue;
            } else if jobs.is_empty() {
                due.push((child, jobs));
                continue;
            }
            let known = found.entry(child.0).or_default();
            let new = jobs - &*known;
            *known |= &new;
            due.extend(holders(table, child.0, &new));
        }
    }
    Ok(found)
}

fn admit_source(step: &Step, source: &Step) -> Result<()> {
    if step.is_listed && step.node.fan.as_ref().is_some_and(|fan| fan.step == source.node.name) {
        refuse!(
            Conflict,
            "step {} has fanned out over the outputs of step {}, which would change, so nothing runs again; retry the steps after that one with --step, or submit the workflow anew",
            step.node.name,
            source.node.name
        );
    }
    Ok(())
}

/// The jobs of a workflow that take inputs from some of these whatever their outcome, as after `fit:always`.
pub fn partial_readers(table: &JobTable, batch: u64, jobs: &Ranks) -> Ranks {
    let mut readers = Ranks::new();
    for (id, jobs) in holders(table, batch, jobs) {
        let Some(source) = table.step(id) else { continue };
        let children = source.vertex.children.iter().map(|(child, _)| child).chain(&source.vertex.followers);
        for step in children.filter(|child| child.0 == batch).filter_map(|child| table.step(*child)) {
            let is_always = |edges: &[Edge]| {
                edges.iter().any(|edge| edge.from == source.node.name && edge.when == When::Always)
            };
            if !step.node.inputs.iter().any(|flow| flow.step == source.node.name) {
                continue;
            } else if is_always(&step.node.after) {
                readers |= run(step.vertex.jobs.clone());
            } else if is_always(&step.node.after_each) && step.vertex.len() == source.vertex.len() {
                readers |= shifted(&jobs, &source.vertex, &step.vertex);
            }
        }
    }
    readers
}
