//! Says why a job finds no result to reuse, for a dry run.

use super::is_alike;
use super::key::{Given, each_part};
use crate::error::Result;
use crate::store::Tx;
use crate::table::{Batch, JobTable};
use crate::tuples::{Rank, digest};
use space_model::job::{Outcome, Status};
use std::collections::BTreeSet;

/// How many of the latest batches are searched for a job to compare with.
const SEARCHED: usize = 64;
/// The most differences that are named.
const NAMED: usize = 3;

/// The job at the same position of the same step, in the latest similar batch that has this step.
fn counterpart(table: &JobTable, batch: &Batch, rank: Rank) -> Option<Rank> {
    let earlier = table.batches.range(..batch.id).rev().take(SEARCHED);
    let mut alike = earlier.filter(|earlier| !earlier.header.is_dry_run && is_alike(batch, earlier));
    let jobs = alike.find_map(|earlier| {
        match (
            batch.workflow().and_then(|graph| Some((graph, graph.step_number(rank)? as usize))),
            earlier.workflow(),
        ) {
            (None, None) => Some(earlier.ranks()),
            (Some((graph, number)), Some(theirs)) => {
                let name = &graph.steps[number].node.name;
                // Steps seldom move, and a workflow can have very many.
                let mut steps =
                    theirs.steps.iter().skip(number).take(1).chain(theirs.steps.iter().take(4096));
                steps
                    .find(|step| step.node.name == *name && step.is_listed)
                    .map(|step| step.vertex.jobs.clone())
            }
            _ => None,
        }
    })?;
    Some(jobs.start() + (rank - batch.similar_jobs(rank).start())).filter(|other| jobs.contains(other))
}

fn parts(given: &Given) -> Result<BTreeSet<(String, [u64; 2])>> {
    let mut parts = BTreeSet::new();
    each_part(&given.description, |part, bytes| _ = parts.insert((part.to_string(), digest(&[bytes]))))?;
    Ok(parts)
}

pub fn why_it_runs(table: &JobTable, tx: &Tx<'_>, rank: Rank) -> Result<String> {
    let given = match Given::of(table, tx, rank)? {
        Ok(given) if given.reuses => given,
        Err(why) if table.describe(tx, rank, None)?.spec.caching.reuse => return Ok(why),
        _ => return Ok("it does not ask for reuse".into()),
    };
    let other =
        counterpart(table, table.batch_of(rank)?, rank).filter(|other| table.status(*other).is_some());
    let Some(other) = other else { return Ok("no earlier job is like it".into()) };
    let id = table.batch_of(other)?.job_id(other);
    let ended = match table.status(other) {
        _ if table.sets.ended(Outcome::Succeeded).contains(other) => None,
        Some(Status::Done) => Some("did not succeed"),
        _ => Some("has not finished"),
    };
    let theirs = Given::of(table, tx, other)?.ok().filter(|_| ended.is_none());
    let Some(theirs) = theirs else {
        return Ok(format!("job {id} {}", ended.unwrap_or("cannot be compared with it")));
    };
    let differing: BTreeSet<_> =
        (&parts(&given)? ^ &parts(&theirs)?).into_iter().map(|(name, _)| name).collect();
    let mut named: Vec<_> = differing.iter().take(NAMED).map(String::as_str).collect();
    named.extend((differing.len() > NAMED).then_some("more"));
    Ok(match named[..] {
        _ if differing.contains("values") => "no earlier job is like it and has these values".into(),
        [] if given.may_read_index => format!("it may read its index, which is not that of job {id}"),
        [] => format!("job {id} was given the same, but has an equal sibling or got its result another way"),
        _ => format!("it differs from job {id} in its {}", named.join(", ")),
    })
}
