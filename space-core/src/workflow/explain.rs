//! Explains a graph to users: what a job waits for, why it was skipped, and how far each step has got.

use super::readiness::{followed, jobs_of, readiness_by_job};
use crate::error::Result;
use crate::store::Tx;
use crate::table::{
    Batch, Condition, Dependency, GraphPosition, JobTable, Selection, State, Step, VertexId, count, within,
};
use crate::tuples::{Rank, Ranks};
use space_model::job::{Outcome, Status};
use space_model::limits;
use space_model::wire::{StepList, StepStatus};
use space_model::workflow::{Edge, Keep, When};
use std::ops::RangeInclusive;

/// The prefix of a skip reason that is passed on unchanged to the jobs that depend on the skipped one.
const DEPENDS: &str = "it depends on";

/// The most dependencies that are followed to find the job at the head of a chain.
const HOPS: usize = 1_000;

/// A dependency that holds a job back, and the parent's jobs.
struct Blocker<'a> {
    vertex: VertexId,
    condition: Condition,
    jobs: RangeInclusive<Rank>,
    batch: &'a Batch,
}

/// Finds a job's first dependency in this state. Vertices without jobs of their own are followed to their parents.
fn blocker(table: &JobTable, mut id: VertexId, rank: Rank, state: State) -> Option<Blocker<'_>> {
    let (step, job) = (table.vertex(id)?, Ranks::from([rank]));
    let by_job = followed(table, id).find(|parent| {
        let readiness = readiness_by_job(table, *parent, step, &job);
        if state == State::Never { !readiness.never.is_empty() } else { readiness.open.is_empty() }
    });
    let mut found = by_job.and_then(|(parent, when)| {
        let theirs =
            table.vertex(parent).filter(|parent| parent.len() == step.len())?.counterpart(step, rank);
        Some((parent, Condition::Each(when.clone()), theirs..=theirs))
    });
    while found
        .as_ref()
        .is_none_or(|(_, condition, jobs)| jobs.is_empty() && !matches!(condition, Condition::Unbeaten))
        && let Some(vertex) = table.vertex(id)
        && let Some(dependency) =
            vertex.options().rfind(|dependency| dependency.state == state).or_else(|| {
                let is_backward = |dependency: &&Dependency| {
                    found.is_some() && matches!(dependency.condition, Condition::Unbeaten)
                };
                vertex
                    .dependencies
                    .iter()
                    .filter(|dependency| !is_backward(dependency))
                    .find(|dependency| dependency.state == state)
            })
    {
        id = dependency.from;
        found = Some((id, dependency.condition.clone(), jobs_of(table, id)));
    }
    let (vertex, condition, jobs) = found?;
    Some(Blocker { vertex, condition, jobs, batch: table.batches.get(&vertex.0)? })
}

fn name_of(table: &JobTable, Blocker { vertex, batch, .. }: &Blocker<'_>) -> String {
    match (table.step(*vertex).filter(|_| batch.workflow().is_some()), table.vertex(*vertex)) {
        (Some(step), _) => format!("step {}", step.node.name),
        (_, Some(span)) if span.jobs != batch.ranks() && !span.jobs.is_empty() => {
            let (first, last) = (batch.index(*span.jobs.start()), batch.index(*span.jobs.end()));
            if first == last {
                format!("job {}.{first}", batch.id)
            } else {
                format!("jobs {}.{first}-{last}", batch.id)
            }
        }
        _ => format!("batch {}", batch.id),
    }
}

/// The reason why these jobs of one step can no longer run.
pub fn why_never(table: &JobTable, tx: &Tx<'_>, id: VertexId, ranks: &Ranks) -> Result<String> {
    let Some(blocker) = ranks.min().and_then(|rank| blocker(table, id, rank, State::Never)) else {
        return Ok(format!("{DEPENDS} jobs that were purged before they had let it start"));
    };
    let (what, Blocker { batch, jobs, condition, .. }) = (name_of(table, &blocker), &blocker);
    let is_each = matches!(condition, Condition::Each(_));
    let whose = if is_each { format!("its job in {what}") } else { what };
    let when = match condition {
        Condition::Whole(when) | Condition::Each(when) | Condition::FirstOf(when) => when,
        Condition::Listed => &When::Success,
        Condition::Unbeaten => {
            if table.vertex(blocker.vertex).is_some_and(|vertex| !vertex.is_choice()) {
                return Ok(format!("only {whose} needs it, and another step came first"));
            }
            let winner = batch.step_name(*jobs.start()).filter(|_| !jobs.is_empty());
            return Ok(
                winner.map_or("another step came first".into(), |name| format!("step {name} came first"))
            );
        }
    };
    let endings = [
        (Outcome::Failed, "failed"),
        (Outcome::Cancelled, "was cancelled"),
        (Outcome::Skipped, "was skipped"),
    ];
    let ended = endings.into_iter().find_map(|(outcome, words)| {
        Some((within(table.sets.ended(outcome), jobs.clone()).next()?, outcome, words))
    });
    let (rank, outcome, words) = match (when, ended) {
        (When::Success | When::Without(_), Some(_)) if is_each && ranks.len() > 1 => {
            return Ok(format!("{DEPENDS} {whose}, which did not succeed"));
        }
        (When::Success | When::Without(_), Some(ended)) | (_, Some(ended @ (_, Outcome::Skipped, _))) => {
            ended
        }
        (When::Exception(name), _) => return Ok(format!("it runs only if {whose} ends with {name}")),
        (When::Without(name), _) => {
            return Ok(format!("it is not needed, since {whose} ended with {name}"));
        }
        (When::NoSuccess, _) => return Ok(format!("it runs only if {whose} does not succeed")),
        (When::Failure, _) => return Ok(format!("it runs only if {whose} fails")),
        _ => return Ok(format!("{DEPENDS} {whose}, which did not succeed")),
    };
    let step = batch.step_name(rank).map(|name| format!(" of step {name}")).unwrap_or_default();
    let own = format!("{DEPENDS} job {}{step}, which {words}", batch.job_id(rank));
    let theirs = if outcome == Outcome::Skipped { table.view(tx, rank)?.info.reason } else { None };
    Ok(theirs.filter(|reason| reason.starts_with(DEPENDS)).unwrap_or(own))
}

fn awaited(table: &JobTable, rank: Rank) -> Option<Blocker<'_>> {
    let batch = table.find_batch(rank)?;
    blocker(
        table,
        (batch.id, GraphPosition::Step(batch.graph.as_ref()?.step_number(rank)?)),
        rank,
        State::Pending,
    )
}

/// Describes what a blocked job waits for. Also returns the first job up the chain of dependencies that is not blocked.
pub fn why_blocked(table: &JobTable, rank: Rank) -> (String, Option<Rank>) {
    let Some(blocker) = awaited(table, rank) else { return ("they are about to be skipped".into(), None) };
    let whose = if matches!(blocker.condition, Condition::Each(_)) { "their jobs in " } else { "" };
    let reason = format!("they wait for {whose}{}", name_of(table, &blocker));
    let next = |rank: &Rank| {
        let jobs = awaited(table, *rank)?.jobs;
        [Status::Submitted, Status::New, Status::Waiting]
            .into_iter()
            .find_map(|status| within(table.sets.with(status), jobs.clone()).next())
    };
    (
        reason,
        std::iter::successors(Some(rank), next).take(HOPS).find(|rank| !table.sets.blocked.contains(*rank)),
    )
}

fn step_status(table: &JobTable, batch: &Batch, name: String, jobs: &RangeInclusive<Rank>) -> StepStatus {
    let [waiting, new, submitted, done] = Status::ALL.map(|status| count(table.sets.with(status), jobs));
    let [succeeded, failed, cancelled, skipped] =
        Outcome::ALL.map(|outcome| count(table.sets.ended(outcome), jobs));
    let id = (!jobs.is_empty())
        .then(|| format!("{}.{}-{}", batch.id, batch.index(*jobs.start()), batch.index(*jobs.end())));
    let jobs = waiting + new + submitted + done;
    StepStatus {
        name,
        id,
        jobs,
        waiting,
        new,
        submitted,
        succeeded,
        failed,
        cancelled,
        skipped,
        ..StepStatus::default()
    }
}

/// Lists the steps, skipping the first `after`. A plain batch has one step.
pub fn list_steps(table: &JobTable, selection: &Selection, after: usize, max: usize) -> Result<StepList> {
    let (batch, mut list, mut weight) = (table.batch(selection.batch)?, StepList::default(), 0);
    for wait in &batch.header.rare.waits {
        let edges = if wait.is_each { &mut list.after_each } else { &mut list.after };
        edges.push(Edge::new(&wait.id, wait.edge.when.clone()));
    }
    let Some(graph) = batch.workflow() else {
        list.steps
            .extend((after == 0).then(|| step_status(table, batch, batch.id.to_string(), &batch.ranks())));
        return Ok(list);
    };
    for Step { node, vertex, is_listed, .. } in graph.steps.iter().skip(after).take(max) {
        let counted = step_status(table, batch, node.name.clone(), &vertex.jobs);
        let stands_for = vertex.tally.stands_for.map(|number| graph.steps[number as usize].node.name.clone());
        let number = (after + list.steps.len()) as u32;
        let keeps = node.keep == Keep::Site
            && super::readers(graph, batch.id, number).iter().any(|reader| reader.gets_files());
        list.steps.push(StepStatus {
            stands_for,
            fans_out: !is_listed,
            keeps,
            ..counted.with_edges_of(node)
        });
        weight += node.weight();
        if weight >= limits::PAGE_BYTES {
            break;
        }
    }
    list.next = Some(after.saturating_add(list.steps.len()))
        .filter(|next| *next < graph.steps.len())
        .map(|next| next as u64);
    Ok(list)
}
