//! Implements `--local`, which runs jobs without a server, and keeps what a later command needs to go on with them.

mod cache;
mod fingerprint;
mod records;
mod resume;
mod serve;
mod server;
mod stores;
mod streams;
mod variables;

pub use serve::Serve;

use crate::failure::{ErrorContext, Exit, Failure, Result, usage};
use crate::results::{LocalRun, Start};
use crate::terminal::{PROCESS, note, warn};
use fingerprint::Fingerprint;
use futures_util::FutureExt;
use job_taker::Site;
use records::{Record, folder_id};
use server::{LocalServer, with_server, with_taker};
use space_client::submission::{JobOptions, Submission};
use space_client::{Access, BatchStatus, Client};
use std::cell::RefCell;
use std::path::Path;
use stores::{KEPT_DAYS, Store};
use variables::Inherited;

/// The options of `space run` that concern `--local`.
pub struct Options<'a> {
    pub jobs: &'a JobOptions,
    pub site_file: Option<&'a Path>,
    pub cpus: Option<u32>,
    pub into: Option<&'a Path>,
    pub pattern: Option<&'a str>,
    pub resume: bool,
}

fn current_folder() -> Result<String> {
    folder_id(".".as_ref()).ok_or("it does not exist any more").within("the current folder")
}

/// Reads the jobs. Those that ask for reuse get only results that were made with what they would inherit now.
pub async fn read(jobs: &JobOptions, site_file: Option<&Path>) -> Result<Submission> {
    with_scope(Submission::read_local(jobs, &PROCESS).await?, site_file)
}

fn with_scope(mut submission: Submission, site_file: Option<&Path>) -> Result<Submission> {
    if submission.reuses() {
        let site_file = site_file.map(|path| std::fs::read(path).within(path.display())).transpose()?;
        let (inherited, site_file) = (Inherited::read(), site_file.unwrap_or_default());
        // All jobs of the batch get it, since a later run may ask to reuse those too.
        submission.work_mut().specs().into_iter().for_each(|spec| inherited.add_to_scope(spec, &site_file));
    }
    Ok(submission)
}

/// Reads the jobs, starts a server and a taker, and has `work` submit and follow the jobs.
pub async fn run(
    options: Options<'_>,
    work: impl AsyncFnOnce(&Client, Start, LocalRun<'_>) -> Result,
) -> Result {
    let mut site = options.site_file.map(Site::read).transpose()?.unwrap_or_default();
    site.cpus = options.cpus.or(site.cpus);
    let mut submission = match options.resume {
        true => read(options.jobs, options.site_file).await?,
        false => {
            with_scope(Submission::read_local_streaming(options.jobs, &PROCESS).await?, options.site_file)?
        }
    };
    let most_bytes = submission.reuses().then(cache::size_limit).transpose()?;
    let mut record = Record {
        folder: current_folder()?,
        into: options.into.and_then(folder_id),
        key: submission.key().map(String::from),
        is_stream: submission.is_stream(),
        started: jiff::Timestamp::now(),
        fingerprint: Fingerprint::of(submission.work_mut(), options.jobs.max_running),
        variables: Inherited::read().lasting(),
        scripts: variables::scripts_in_place(submission.work_mut().specs().into_iter().map(|spec| &*spec)),
        ..Record::default()
    };
    stores::remove_expired();
    let keyed = record.key.as_deref().and_then(Record::with_key);
    if let Some(Record { key: Some(key), store, .. }) = &keyed
        && Store::is_cache_at(store) != submission.reuses()
    {
        return Err(Exit::Server.because(format_args!(
            "the key \"{key}\" was used with other jobs, since only one of the two runs asks for reuse; use another key"
        )));
    }
    let (store, earlier) = match options.resume.then(|| resume::find(&record)).transpose()?.flatten() {
        Some((store, earlier)) => (store, Some(earlier)),
        None if submission.reuses() => (Store::cache(record.key.is_some())?, None),
        None => (record.key.as_deref().map_or_else(Store::new, Store::for_key)?, None),
    };
    if options.resume && earlier.is_none() && record.key.is_none() {
        note("this folder has no unfinished run, so all jobs run");
    }
    if let Some(keyed) = keyed.as_ref().filter(|_| earlier.is_none()) {
        note(format_args!("the key leads to the run of {}", keyed.started.strftime("%F %TZ")));
    }
    earlier.iter().chain(&keyed).take(1).for_each(|earlier| resume::warn_of_changes(earlier, &record));
    record.store.clone_from(&store.path);
    let (record, mut is_cut_short) = (RefCell::new(record), false);
    let outcome = with_server(&store, async |server| {
        let client = &server.client;
        if store.is_cache() {
            cache::hold_unfinished(client).await?;
        }
        let start = match &earlier {
            Some(earlier) => {
                if earlier.is_stream {
                    streams::complete(client, earlier.batch, submission).await?;
                }
                let now = record.borrow().clone();
                Start::Resumed(resume::resume(client, earlier, &now, &options).await?)
            }
            None => Start::New(submission),
        };
        let on_submitted = &|status: &BatchStatus| {
            let (mut record, batch, is_held) = (record.borrow_mut(), status.batch, store.is_cache());
            // The folder for the results exists by now.
            (record.batch, record.into) = (batch, options.into.and_then(folder_id));
            let saved = record.save();
            // A key may have led to an earlier batch.
            let released = async move { if is_held { client.release_held(batch).await } else { Ok(0) } };
            async { saved.and(released.await.map(drop).map_err(Failure::from)) }.boxed_local()
        };
        let run = async |taker| work(client, start, LocalRun { taker, on_submitted }).await;
        let outcome = with_taker(client, (site, &store), run).await;
        let mut record = record.borrow().clone();
        record.is_complete = outcome.is_ok();
        if record.is_stream && !record.is_complete && record.batch > 0 {
            is_cut_short = streams::is_cut_short(client, record.batch).await.unwrap_or(false);
        }
        finish(server, &store, &record, most_bytes).await.unwrap_or_else(|failure| warn(failure.message));
        outcome
    })
    .await;
    let record = Record { is_complete: outcome.is_ok(), ..record.into_inner() };
    let outcome = outcome.map_err(|failure| with_advice(failure, &record, &store, is_cut_short));
    let is_needed = store.is_cache() || record.key.is_some() || !record.is_complete;
    if is_needed && !Record::all_in(&store.path, None).is_empty() {
        store.keep()
    } else {
        store.remove()
    }
    remove_replaced(&record);
    outcome
}

/// Records that a run which stays in its store is complete, and keeps a cache within its bounds.
async fn finish(server: &LocalServer, store: &Store, record: &Record, most_bytes: Option<u64>) -> Result {
    if record.is_complete && (store.is_cache() || record.key.is_some()) {
        record.save()?;
    }
    match most_bytes.filter(|_| store.is_cache()) {
        Some(most) => cache::trim(server, store, record, most).await,
        None => Ok(()),
    }
}

/// Removes the stores of earlier, unfinished runs of the jobs that this run has completed. `--resume` would otherwise go back to them.
fn remove_replaced(record: &Record) {
    let earlier = if record.is_complete { Record::of_folder(&record.folder) } else { Vec::new() };
    for earlier in earlier.iter().filter(|earlier| earlier.is_replaced_by(record)) {
        match Store::try_open(&earlier.store) {
            // The cache's next run purges a batch that has no record.
            Ok(Some(store)) if store.is_cache() => earlier.remove(),
            Ok(Some(store)) => store.remove(),
            _ => {}
        }
    }
}

/// Ends the message of a run that did not succeed with how to go on.
fn with_advice(failure: Failure, record: &Record, store: &Store, is_cut_short: bool) -> Failure {
    let advice = match &store.temporary {
        _ if record.batch == 0 || failure.exit == Exit::PipeClosed => return failure,
        Some((_, why)) => format!("this run is not kept, so it cannot be resumed: {why}"),
        None if is_cut_short => {
            "see `space why --local`; this run was ended before all its input was read, so it cannot be resumed".into()
        }
        None if failure.exit == Exit::Failed => format!(
            "see `space why --local`; to run what has not succeeded, add --resume to this command within {KEPT_DAYS} days"
        ),
        // All that is left to fail with this status is saving.
        None if failure.exit == Exit::Usage => format!(
            "the results are kept for {KEPT_DAYS} days; to save them again, add --resume, with a new --into, or the same and --overwrite"
        ),
        None => format!("to go on, add --resume to this command within {KEPT_DAYS} days"),
    };
    let separator = if failure.message.is_empty() { "" } else { "\n" };
    failure.exit.because(format_args!("{}{separator}{advice}", failure.message))
}

/// Runs `work` with the cache's server and no taker, for a dry run.
pub async fn with_cache<T>(work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
    let store = Store::cache(false)?;
    let outcome = with_server(&store, async |server| work(&server.client).await).await;
    store.keep();
    outcome
}

/// Runs `work` with access to the latest run that this folder has kept, and with that run's batch.
pub async fn with_latest_run(work: impl AsyncFnOnce(Access, u64) -> Result) -> Result {
    let Some(record) = Record::of_folder(&current_folder()?).pop() else {
        usage!(
            "this folder has no run of --local that is kept; one that succeeds without --key or --reuse is removed at once"
        )
    };
    let Some(store) = Store::try_open(&record.store)? else {
        // The command that uses the store has its server running.
        return work(Access::from_file(Store::data(&record.store).join("access.toml"))?, record.batch).await;
    };
    if !record.is_complete {
        note("this run has stopped; to go on with it, add --resume to its command");
    }
    let outcome = with_server(&store, async |server| work(server.access.clone(), record.batch).await).await;
    store.keep();
    outcome
}
