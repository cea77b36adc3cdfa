//! Finds the run that `--resume` goes on with, and queues its failed jobs again.

use super::records::Record;
use super::stores::Store;
use super::variables::differing;
use crate::failure::{Result, usage};
use crate::ids::jobs;
use crate::results::Resumed;
use crate::terminal::{note, printable, warn};
use futures_util::TryStreamExt;
use space_client::{Client, Id, Outcome, Rerun};
use space_model::text::counted;
use space_model::workflow::stem;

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

/// Lets all jobs of an earlier run that have not succeeded run again.
pub async fn resume(
    client: &Client,
    earlier: &Record,
    now: &Record,
    max_fails: Option<u64>,
) -> Result<Resumed> {
    if let names @ [_, ..] = &differing(&now.variables, &earlier.variables)[..] {
        warn(format_args!("the finished jobs ran with other values of these variables: {}", listed(names)));
    }
    change_limits(client, earlier, now).await?;
    client.retry(earlier.batch, &Rerun { cancelled: true, max_fails, ..Rerun::default() }).await?;
    client.release_held(earlier.batch).await?;
    let status = client.status(earlier.batch).await?;
    note(format_args!("resuming: {} of {} succeeded earlier", status.succeeded, counted(status.jobs, "job")));
    let mut saved_before = None;
    if now.into.is_some() && now.into == earlier.into {
        let succeeded = jobs(client, Some(vec![earlier.batch.into()]), Some(Outcome::Succeeded));
        saved_before = Some(succeeded.map_ok(|job| job.index).try_collect().await?);
    }
    Ok(Resumed { status, saved_before })
}
