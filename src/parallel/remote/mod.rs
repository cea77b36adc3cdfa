//! Runs the jobs through the server, as one open batch. One thread makes jobs, one appends them, one follows the results,
//! and one waits for a halt.

mod spec;
mod transfer;

use super::input::{Job, Jobs};
use super::run::lock;
use super::shell::Shell;
use super::signals::Signals;
use super::{Options, Run, local, say};
use crate::connect::Connect;
use crate::failure::{Exit, Result, usage};
use crate::results::run_blocking;
use futures_util::StreamExt;
use space_client::{BatchOptions, Client, Id, JobSpec};
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};
use tokio::runtime::Handle;
use transfer::Spill;

const BATCH_NAME: &str = "parallel";
/// The most unfinished jobs at the server. It bounds our memory when the input has no end.
const JOBS_AHEAD: usize = 10_000;
/// The weight of the jobs in one append. Escaping can multiply it, and it must stay below the limit for a request.
const APPEND_BYTES: usize = 1 << 20;
/// How long takers have to prove that they see the folder, and the server has to take note of our end.
const PATIENCE: Duration = Duration::from_secs(5);
/// The slots by which input is shared out without -j, if a joblog must still fit when takers have come or gone.
const LOGGED_SLOTS: usize = 64;
/// How often a halted batch is checked for jobs that still run.
const HALT_INTERVAL: Duration = Duration::from_millis(50);

struct Remote {
    run: Arc<Run>,
    runtime: Handle,
    client: Client,
    batch: u64,
    /// By their turn, the jobs at the server and the sizes of their blocks.
    unfinished: Mutex<HashMap<u64, (Job, u64)>>,
    /// Whether jobs may still be appended. It is held during an append.
    takes_jobs: Mutex<bool>,
    /// How many results have been dealt with.
    followed: AtomicU64,
}

/// The cores of the takers that see this folder.
async fn usable_cores(client: &Client, common: &JobSpec) -> Result<usize> {
    let (began, folders) = (Instant::now(), &common.requires.shared_folders);
    let seeing = loop {
        let sightings = client.check_folders(folders.clone()).await?;
        if sightings.pending == 0
            || began.elapsed() > if sightings.takers.is_empty() { PATIENCE } else { PATIENCE / 10 }
        {
            break sightings.takers;
        }
        tokio::time::sleep(began.elapsed().clamp(Duration::from_millis(2), Duration::from_millis(100))).await;
    };
    if seeing.is_empty() {
        say(
            "no connected taker sees this folder, so the jobs wait for one that does; `space run` needs no shared folder",
        );
    }
    let takers = client.takers().await?;
    Ok(takers
        .iter()
        .filter(|taker| seeing.contains(&taker.name))
        .map(|taker| taker.resources.cpus as usize)
        .sum())
}

/// A command that was killed could not cancel its jobs, and resuming beside them would run each twice at once.
async fn check_no_jobs_are_left(client: &Client, common: &JobSpec) -> Result {
    let mut batches = client.batches();
    while let Some(status) = batches.next().await.transpose()? {
        if status.name.as_deref() == Some(BATCH_NAME)
            && status.done < status.jobs
            && let Ok(first) = client.spec(Id::Job(status.batch, 1)).await
            && first.command.env.get(spec::RECORD) == common.command.env.get(spec::RECORD)
        {
            let batch = status.batch;
            usage!(
                "batch {batch} still has jobs of the run to be resumed; end them with `space cancel {batch}`"
            );
        }
    }
    Ok(())
}

pub async fn run(options: Options, shell: Shell, connect: &Connect) -> Result<i32> {
    let client = connect.client()?;
    let common = spec::common(&options, &shell, &connect.access()?)?;
    common.check_spec_size()?;
    if options.resumes() {
        check_no_jobs_are_left(&client, &common).await?;
    }
    let most = options.jobs.map(|slots| slots.on_this_machine().ceil() as u64).filter(|most| *most > 0);
    let cores = usable_cores(&client, &common).await?;
    let slots = most.map_or(cores.max(1), |most| most as usize);
    let shares = if most.is_none() && options.joblog.is_some() { LOGGED_SLOTS } else { slots };
    let run = Run::new(options, shell);
    let opener = run.clone();
    let jobs = run_blocking(move || opener.open(shares)).await?;

    let mut signals = Signals::listen()?;
    let batch = client
        .stream(&most.into_iter().fold(BatchOptions::default().name(BATCH_NAME), BatchOptions::max_running))
        .await?;
    let remote = Arc::new(Remote {
        run: run.clone(),
        runtime: Handle::current(),
        client: client.following(batch.status()).with_patience(Duration::MAX),
        batch: batch.status().batch,
        unfinished: Mutex::default(),
        takes_jobs: Mutex::new(true),
        followed: AtomicU64::new(0),
    });
    let (sender, receiver) = mpsc::sync_channel(256);
    let [maker, appender, follower, halter] = [(); 4].map(|()| remote.clone());
    run.spawn(move || maker.make(jobs, slots, &common, &sender))?;
    run.spawn(move || appender.append(&receiver))?;
    run.spawn(move || follower.follow())?;
    run.spawn(move || halter.halt())?;
    let explainer = tokio::spawn(explain_waiting(remote.clone(), cores > 0));
    let waited = signals.during(&run, Run::wait, |_| {}).await;
    explainer.abort();

    // The jobs that are cancelled below must not be logged as finished.
    run.abandon();
    let is_complete = waited.is_ok() && run.is_complete();
    let ending = async {
        if is_complete {
            return batch.close().await.map(drop);
        }
        batch.fail("`space parallel` stopped before all its jobs had run").await?;
        remote.client.cancel(remote.batch).await.map(drop)
    };
    // If the batch is gone, its number may belong to another by now.
    let is_over =
        |ended: space_client::Result<()>| ended.err().is_none_or(|error| error.status() == Some(404));
    if !tokio::time::timeout(PATIENCE, ending).await.is_ok_and(is_over) && !is_complete {
        say(format_args!(
            "the server did not answer, so jobs may go on; end them with `space cancel {}`",
            remote.batch
        ));
    }
    waited?;
    signals.during(&run, Run::conclude, |_| {}).await?
}

/// Says why jobs cannot start, whenever the reason changes.
async fn explain_waiting(remote: Arc<Remote>, mut is_news: bool) {
    let mut told = None;
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let Ok(status) = remote.client.status(remote.batch).await else { continue };
        if let Some(reason) =
            status.blocked.filter(|reason| status.submitted == 0 && told.as_ref() != Some(reason))
        {
            if is_news {
                say(format_args!("the jobs of batch {} cannot start: {reason}", remote.batch));
            }
            (told, is_news) = (Some(reason), true);
        }
    }
}

impl Remote {
    fn make(
        &self,
        mut jobs: Jobs,
        slots: usize,
        common: &JobSpec,
        specs: &mpsc::SyncSender<JobSpec>,
    ) -> Result {
        let options = &self.run.options;
        let ahead = match options.halt {
            // No job may wait at the server, since it would start before we can react to a result.
            Some(halt) if !halt.is_never() => slots,
            _ if options.has_blocks() => slots.saturating_mul(4),
            _ => JOBS_AHEAD.max(slots),
        };
        loop {
            let mut job = match jobs.next(1) {
                Ok(Some(job)) => job,
                ended => {
                    self.run.close(ended.map(drop));
                    return Ok(());
                }
            };
            let Some(turn) = self.run.admit(ahead, local::usable_files() / 2) else { return Ok(()) };
            let block = job.stdin.take();
            let source = block
                .as_ref()
                .map(|block| transfer::upload(&self.runtime, &self.client, block))
                .transpose()?;
            let spec = spec::of_job(common, &job, source);
            lock(&self.unfinished).insert(turn, (job, block.map_or(0, |block| block.len())));
            if specs.send(spec).is_err() {
                return Ok(());
            }
        }
    }

    /// Each append takes the jobs that were made during the one before.
    fn append(&self, specs: &mpsc::Receiver<JobSpec>) -> Result {
        while let Ok(first) = specs.recv() {
            let (mut weight, mut part) = (first.weight(), vec![first]);
            while weight < APPEND_BYTES
                && let Ok(spec) = specs.try_recv()
            {
                weight += spec.weight();
                part.push(spec);
            }
            let takes_jobs = lock(&self.takes_jobs);
            if !*takes_jobs {
                break;
            }
            self.runtime.block_on(self.client.append(self.batch, None, part))?;
        }
        Ok(())
    }

    /// After a halt or SIGHUP, keeps the jobs that wait at the server from starting, and ends the run with the running ones.
    fn halt(&self) -> Result {
        self.run.wait_until_halted();
        if self.run.is_over() {
            return Ok(());
        }
        *lock(&self.takes_jobs) = false;
        self.runtime.block_on(self.client.hold(self.batch))?;
        loop {
            let status = self.runtime.block_on(self.client.status(self.batch))?;
            if status.submitted == 0 && self.followed.load(Ordering::SeqCst) >= status.done {
                self.run.leave_unstarted();
                return Ok(());
            }
            std::thread::sleep(HALT_INTERVAL);
        }
    }

    fn follow(&self) -> Result {
        let (mut results, mut spill) = (self.client.results(self.batch, 0), Spill::default());
        let closed = |why: &str| {
            Exit::Server.because(format_args!("batch {} was closed at the server: {why}", self.batch))
        };
        while let Some(finished) = self.runtime.block_on(results.next()) {
            let info = finished?.job;
            let turn = info.index.wrapping_sub(1);
            let unfinished = lock(&self.unfinished).remove(&turn);
            match unfinished {
                Some((job, sent)) => {
                    let ended =
                        transfer::outcome(&self.runtime, &self.client, &job, sent, &info, &mut spill)?;
                    self.run.finish(turn, job, ended)?;
                }
                // Someone has retried a job that we have printed already.
                None if info.taker.is_some() => {}
                None => {
                    return Err(closed(info.reason.as_deref().unwrap_or("it has a job that is not ours")));
                }
            }
            self.followed.fetch_add(1, Ordering::SeqCst);
        }
        if self.run.is_complete() { Ok(()) } else { Err(closed("it takes no further jobs")) }
    }
}
