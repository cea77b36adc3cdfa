//! Decides which jobs run again when kept files are lost, and which results a new one makes out of date.

use super::readers::{read_by, readers, with_dependants};
use crate::error::Result;
use crate::store::Tx;
use crate::table::{Batch, Finished, JobTable, result_key, run};
use crate::tuples::{Rank, Ranks};
use space_model::job::{JobInfo, JobResult, Outcome};
use space_model::spec::Bindings;
use space_model::workflow::{Edge, OutputSelector, Over, When};
use std::collections::BTreeMap;

/// Whether a job would be skipped if it were reopened alone, since it has lost the race of a first-of or repeat.
pub fn is_beaten(batch: &Batch, rank: Rank) -> bool {
    let Some((graph, number)) = batch.workflow().and_then(|graph| Some((graph, graph.step_number(rank)?)))
    else {
        return false;
    };
    graph.steps[number as usize].vertex.beaten > 0
        && !graph.steps.iter().any(|step| step.vertex.tally.stands_for == Some(number))
}

/// The jobs among `lost` that must run again: those whose files were asked for or an unfinished job gets, and so on backwards.
pub fn to_remake(table: &JobTable, batch: &Batch, lost: &Ranks) -> Ranks {
    let Some(graph) = batch.workflow() else { return Ranks::new() };
    let mut found = lost & &table.kept.asked_for;
    // A job that has started has its inputs.
    let mut consumers = (table.unfinished(&run(batch.ranks())) - &table.sets.running) | &found;
    for number in graph.order.iter().rev() {
        let own = run(graph.steps[*number as usize].vertex.jobs.clone()) & lost;
        if !own.is_empty() {
            let needed = read_by(graph, batch.id, *number, &own, &consumers).unwrap_or_default();
            consumers |= &needed;
            found |= needed;
        }
    }
    found
}

/// The jobs that get files of these.
pub fn consumers_of(batch: &Batch, jobs: &Ranks) -> Ranks {
    let Some((graph, (first, last))) = batch.workflow().zip(jobs.min().zip(jobs.max())) else {
        return Ranks::new();
    };
    let mut found = Ranks::new();
    for number in graph.steps_within(&(first..=last)) {
        let source = &graph.steps[number as usize];
        let own = run(source.vertex.jobs.clone()) & jobs;
        for reader in readers(graph, batch.id, number).iter().filter(|reader| reader.gets_files()) {
            found |= reader.jobs_after(source, &own);
        }
    }
    found
}

/// What a path selects of a result, each file with its source. Archives count whole, since only a taker looks into them.
fn selected(result: &JobResult, path: &str) -> (BTreeMap<String, String>, Vec<String>) {
    let mut job = JobInfo::new(0, 0, String::new());
    (job.stdout, job.stderr, job.files) =
        (result.stdout.clone(), result.stderr.clone(), result.files.clone());
    let archives = crate::files::archives(&job).map(String::from).collect();
    // A placeholder has another value for each job that reads, so it may select anything.
    let pick = OutputSelector::new(path, &Bindings::default()).ok().filter(|_| !path.contains('{'));
    let files = pick.unwrap_or(OutputSelector::Path(String::new())).from(job);
    (files.into_iter().map(|(name, file)| (name, file.source().to_string())).collect(), archives)
}

/// Compares a job's new result with its last success, which is at or before the position `earlier`. Returns the jobs that have
/// directly used something that differs. The inner error is why the new result cannot take the place of the old one.
pub fn outdated_by(
    table: &JobTable,
    tx: &Tx<'_>,
    (rank, mut earlier): (Rank, Option<u64>),
    new: &JobResult,
) -> Result<Result<Ranks, String>> {
    let (batch, mut outdated) = (table.batch_of(rank)?, Ranks::new());
    let Some((graph, number)) = batch.keeping().and_then(|graph| Some((graph, graph.step_number(rank)?)))
    else {
        return Ok(Ok(outdated));
    };
    let old = loop {
        let Some(position) = earlier else { return Ok(Ok(outdated)) };
        let finished: Finished = tx.require(&result_key(batch.id, position))?;
        if finished.outcome == Outcome::Succeeded {
            break finished.result;
        }
        earlier = finished.earlier;
    };
    let refusal = |why: String| Ok(Err(format!("it was run again, and {why}; submit the workflow anew")));
    let (readers, needs_success) = (readers(graph, batch.id, number), |edge: &Edge| {
        matches!(edge.when, When::Success | When::Without(_))
    });
    // After a failure the old results may stay, unless some step goes on all the same and could get both.
    if new.cause.is_some() && readers.iter().all(|reader| reader.step.node.edges().all(needs_success)) {
        return Ok(Ok(outdated));
    }
    for reader in readers {
        let mut differs = old.exception != new.exception || new.cause.is_some();
        if let Some(fan) = reader.fan.filter(|_| reader.step.is_listed && new.cause.is_none()) {
            let [(old, old_archives), (new, new_archives)] =
                [&old, new].map(|result| selected(result, &fan.path));
            let has_same_values =
                if fan.over == Over::Lines { old == new } else { old.keys().eq(new.keys()) };
            if differs || !has_same_values || old_archives != new_archives {
                return refusal(format!(
                    "its outputs are not those that step {} has fanned out over",
                    reader.step.node.name
                ));
            }
            differs |= fan.over == Over::Files && old != new;
        }
        if differs || reader.paths.iter().any(|path| selected(&old, path) != selected(new, path)) {
            outdated |= reader.jobs_after(&graph.steps[number as usize], &[rank].into());
        }
    }
    // A submission with such a job is refused, but a retry can make one.
    let once = batch
        .needs()
        .filter(|(needs, _)| needs.at_most_once)
        .fold(Ranks::new(), |all, (_, ranks)| all | &*ranks);
    let reached =
        if once.is_empty() { once } else { with_dependants(graph, batch.id, outdated.clone()) & once };
    match reached.iter().find(|other| table.live.contains_key(other) || !table.sets.blocked.contains(*other))
    {
        Some(other) => refusal(format!(
            "its outputs differ from those before job {}, which runs at most once",
            batch.job_id(other)
        )),
        None => Ok(Ok(outdated)),
    }
}
