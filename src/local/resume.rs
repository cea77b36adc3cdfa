//! Finds the run that `--resume` goes on with, and queues its failed jobs again.

use super::Options;
use super::records::Record;
use super::stores::Store;
use super::variables::differing;
use crate::failure::{Result, usage};
use crate::ids::jobs;
use crate::results::Withdrawal;
use crate::terminal::{note, printable, warn};
use futures_util::{TryStreamExt, stream};
use space_client::{BatchStatus, Client, Id, JobInfo, Outcome, Rerun, When};
use space_model::text::counted;
use space_model::workflow::stem;
use std::collections::HashSet;

/// The most differences that a message names.
const NAMED: usize = 5;

fn listed(names: &[impl AsRef<str>]) -> String {
    let named = names.iter().take(NAMED).map(AsRef::as_ref).chain((names.len() > NAMED).then_some("more"));
    printable(&named.collect::<Vec<_>>().join("; ")).into()
}

/// The latest unfinished run of this folder that has the same jobs as `now`, and its store. None if the folder has no
/// unfinished run.
pub fn find(now: &Record) -> Result<Option<(Store, Record)>> {
    let mut runs = Record::of_folder(&now.folder);
    runs.retain(|run| !run.is_complete && run.key == now.key);
    let differences = |run: &Record| match run.is_stream {
        true => now.fingerprint.differences_from_stream(&run.fingerprint),
        false => now.fingerprint.differences(&run.fingerprint),
    };
    let Some(nearest) = runs.iter().rev().min_by_key(|run| differences(run).len()) else {
        return Ok(None);
    };
    if let differences @ [_, ..] = &differences(nearest)[..] {
        usage!(
            "this differs from the unfinished run of {} in: {}\nUndo that to resume it, or leave out --resume to start anew",
            nearest.started.strftime("%F %TZ"),
            listed(differences)
        );
    }
    let store = Store::open(&nearest.store)?;
    // Another command may have finished the run while this one waited for the store.
    let runs = Record::all_in(&store.path, Some(&now.folder));
    match runs.into_iter().find(|run| run.batch == nearest.batch && !run.is_complete) {
        Some(run) => return Ok(Some((store, run))),
        None if !Store::data(&store.path).exists() => store.remove(),
        None => {}
    }
    usage!("another command has finished this run meanwhile; leave out --resume to start anew")
}

/// Gives the unfinished jobs of each step the limits that the command now asks for.
async fn change_limits(client: &Client, earlier: &Record, now: &Record) -> Result {
    let (old, new) = (&earlier.fingerprint.limits, &now.fingerprint.limits);
    if old == new {
        return Ok(());
    }
    let (steps, mut changed) = (client.steps(earlier.batch).await?.steps, Vec::new());
    for step in &steps {
        // The rounds of a repeat have their step's limits, and a batch that is no workflow has one step.
        let name = [&step.name, stem(&step.name), ""].into_iter().find(|name| new.contains_key(*name));
        let limits = name.and_then(|name| new.get(name).filter(|limits| old.get(name) != Some(limits)));
        match limits.zip(step.id.as_ref()) {
            Some(_) if step.fans_out => usage!(
                "step {} has not fanned out yet, so its limits cannot change; resume with the old ones, or start anew",
                printable(&step.name)
            ),
            Some((limits, id)) => changed.push((id.parse::<Id>()?, limits.changes())),
            None => {}
        }
    }
    for (id, changes) in changed {
        // Only a retry changes jobs. It passes over those that are skipped because of others, so these come back first.
        client.retry(earlier.batch, &Rerun { cancelled: true, ..Rerun::default() }).await?;
        client.cancel(id.clone()).await?;
        client.retry(id, &Rerun { changes: Some(changes), cancelled: true, ..Rerun::default() }).await?;
    }
    Ok(())
}

/// Warns of what the jobs do not get from the command, and so may differ from an earlier run without a refusal.
pub fn warn_of_changes(earlier: &Record, now: &Record) {
    for (what, before, after) in [
        ("other values of these variables", &earlier.variables, &now.variables),
        ("other versions of these files", &earlier.scripts, &now.scripts),
    ] {
        if let names @ [_, ..] = &differing(after, before)[..] {
            warn(format_args!("the jobs that finished earlier ran with {what}: {}", listed(names)));
        }
    }
}

/// Lets all jobs of an earlier run that have not succeeded run again. What was saved of their failed tries is moved aside.
pub async fn resume(
    client: &Client,
    earlier: &Record,
    now: &Record,
    options: &Options<'_>,
) -> Result<BatchStatus> {
    let (batch, mut merged) = (earlier.batch, Vec::new());
    let finished = |outcome| jobs(client, Some(vec![batch.into()]), Some(outcome));
    let mut withdrawal = None;
    if let Some(root) = options.into.filter(|_| now.into.is_some() && now.into == earlier.into) {
        let mut files = Withdrawal::new(client, &client.status(batch).await?, root, options.pattern);
        for outcome in [Outcome::Failed, Outcome::Skipped, Outcome::Cancelled] {
            files = files.move_aside(finished(outcome)).await?;
        }
        // A step that has taken whatever there was runs again too, and so do those after it.
        let steps = client.steps(batch).await?.steps;
        if steps
            .iter()
            .flat_map(|step| step.after.iter().chain(&step.after_each))
            .any(|edge| edge.when == When::Always)
        {
            merged = finished(Outcome::Succeeded).try_collect().await?;
        }
        withdrawal = Some(files);
    }
    change_limits(client, earlier, now).await?;
    client
        .retry(batch, &Rerun { cancelled: true, max_fails: options.jobs.max_fails, ..Rerun::default() })
        .await?;
    if let Some(files) = withdrawal {
        if !merged.is_empty() {
            let staying: HashSet<u64> =
                finished(Outcome::Succeeded).map_ok(|job| job.index).try_collect().await?;
            merged.retain(|job: &JobInfo| !staying.contains(&job.index));
        }
        files.move_aside(Box::pin(stream::iter(merged.into_iter().map(Ok)))).await?.report();
    }
    client.release_held(batch).await?;
    let status = client.status(batch).await?;
    note(format_args!("resuming: {} of {} succeeded earlier", status.succeeded, counted(status.jobs, "job")));
    Ok(status)
}
