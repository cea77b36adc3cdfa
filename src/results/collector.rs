//! Saves the results of `space run` as they arrive, and all finished ones if the command ends early. It runs on its own thread,
//! so saving continues while printing is blocked on a pipe.

use super::body::wait;
use super::local_taker::LocalTaker;
use super::saver::{Options, Parts, Saver};
use crate::failure::{ErrorContext, Result};
use futures_util::StreamExt;
use space_client::{BatchStatus, Client, Id, JobFilter, JobInfo, Status};
use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use tokio::sync::{mpsc, watch};

/// How many jobs are saved, and then printed, at a time.
const CHUNK: usize = 1000;

/// The longest pause before asking for more results. A request for each result would take the cores from short jobs.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Why `run` ends before its jobs have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EarlyEnd {
    /// The reader of standard output has closed the pipe.
    PipeClosed,
    Interrupted,
}

pub struct Collector {
    pub client: Client,
    pub batch: u64,
    /// The `--into` folder. Without it, only output files are saved (not stdout and stderr), in a new folder.
    pub into: Option<PathBuf>,
    pub options: Options,
    pub taker: Option<LocalTaker>,
    /// Set if steps keep files at their sites: those whose files are not saved.
    pub intermediate_steps: Option<BTreeSet<String>>,
    pub early_end: watch::Receiver<Option<EarlyEnd>>,
    /// The index of the last job whose output has been printed.
    pub printed: Arc<AtomicU64>,
}

#[derive(Default)]
pub struct Collected {
    /// None if there was nothing to save.
    pub saver: Option<Saver>,
    /// All jobs up to this index are saved. `later` holds the indexes that were saved after an early end.
    through: u64,
    later: HashSet<u64>,
    /// For a workflow that keeps files, its status before anything was saved.
    pub before: Option<BatchStatus>,
    pub read: super::MissingResults,
}

impl Collector {
    /// Hands each job to `printer` once it is saved. This blocks.
    pub fn run(self, printer: mpsc::Sender<Vec<JobInfo>>) -> (Collected, Result) {
        let mut collected = Collected::default();
        let followed = self.follow(&mut collected, printer);
        let is_whole = followed.as_ref().is_ok_and(|is_whole| *is_whole);
        // If a remote server has just failed, do not try it again now. The user can fetch the results later.
        let rescues = !is_whole && (followed.is_ok() || self.taker.is_some());
        let rescued = if rescues { self.save_after_early_end(&mut collected) } else { Ok(()) };
        if let Some(saver) = collected.saver.as_mut().filter(|_| is_whole || self.options.overwrite) {
            saver.clear_stale(|index| index <= collected.through || collected.later.contains(&index));
        }
        (collected, followed.and(rescued))
    }

    /// Saves the results in job order and passes them to the printer. Returns true if all were saved and printed.
    fn follow(&self, collected: &mut Collected, printer: mpsc::Sender<Vec<JobInfo>>) -> Result<bool> {
        // Until such a workflow is done, any result may yet be replaced.
        if let Some(steps) = &self.intermediate_steps {
            let settled = async {
                self.client.wait(self.batch).await?;
                super::await_kept_files(&self.client, &self.batch.into(), steps).await
            };
            let Some(status) = self.unless_ended(settled) else { return Ok(false) };
            collected.before = Some(status?);
        }
        let began = Instant::now();
        let mut chunks = self.client.results_in_order(self.batch, 0).ready_chunks(CHUNK);
        loop {
            let Some(chunk) = self.unless_ended(chunks.next()) else { return Ok(false) };
            let Some(chunk) = chunk else { break };
            let (mut jobs, is_keeping_up) = (Vec::with_capacity(chunk.len()), chunk.len() < CHUNK / 4);
            for finished in chunk {
                let job = finished?.job;
                self.save(collected, &job, if self.into.is_some() { Parts::All } else { Parts::Files })?;
                collected.through = job.index;
                collected.read.note(&job);
                jobs.push(job);
            }
            self.unless_ended(printer.send(jobs));
            // The pause grows with the run, so that it delays the end by about a hundredth at most.
            if is_keeping_up {
                std::thread::sleep((began.elapsed() / 200).min(LONGEST_PAUSE));
            }
        }
        // An empty list marks the end. The printer closes the channel once it has printed everything.
        self.unless_ended(printer.send(Vec::new()));
        self.unless_ended(printer.closed());
        Ok(self.printed.load(Ordering::Relaxed) == collected.through)
    }

    fn unless_ended<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut early_end = self.early_end.clone();
        wait(async {
            tokio::select! {
                biased;
                _ = early_end.wait_for(Option::is_some) => None,
                done = work => Some(done),
            }
        })
    }

    /// Saves what it can after an early end. The command may be killed while the jobs are stopping, so finished results are
    /// saved first, and then those that the local taker delivered as it stopped.
    fn save_after_early_end(&self, collected: &mut Collected) -> Result {
        self.taker.iter().for_each(LocalTaker::stop);
        self.save_finished(collected)?;
        let Some(taker) = &self.taker else { return Ok(()) };
        wait(taker.ended());
        self.save_finished(collected)
    }

    fn save_finished(&self, collected: &mut Collected) -> Result {
        // Output that will no longer be printed is saved instead, or it would be lost with the local server.
        let keeps_output = self.into.is_none()
            && self.taker.is_some()
            && *self.early_end.borrow() != Some(EarlyEnd::PipeClosed);
        let done = if keeps_output { self.printed.load(Ordering::Relaxed) } else { collected.through };
        let last = wait(self.client.status(self.batch)).map(|status| status.jobs + status.purged)?;
        if done >= last {
            return Ok(());
        }
        let mut filter = JobFilter::default();
        (filter.within, filter.status) = (Some(Id::Range(self.batch, done + 1..=last)), Some(Status::Done));
        let mut jobs = self.client.jobs(&filter);
        while let Some(job) = wait(jobs.next()).transpose()? {
            let parts = match self.into.is_some() || keeps_output {
                _ if !collected.later.insert(job.index) => continue,
                _ if job.index <= collected.through => Parts::Streams,
                true => Parts::All,
                false => Parts::Files,
            };
            self.save(collected, &job, parts)?;
        }
        Ok(())
    }

    fn save(&self, collected: &mut Collected, job: &JobInfo, parts: Parts) -> Result {
        let is_intermediate = self
            .intermediate_steps
            .as_ref()
            .zip(job.step.as_ref())
            .is_some_and(|(steps, step)| steps.contains(step));
        let mut job = Cow::Borrowed(job);
        if is_intermediate && job.succeeded() {
            job.to_mut().files.clear();
        }
        let has_output = parts != Parts::Files && (job.stdout.is_some() || job.stderr.is_some());
        let saver = match &mut collected.saver {
            _ if self.into.is_none() && job.files.is_empty() && !has_output => return Ok(()),
            Some(saver) => saver,
            none => {
                let root = self.into.clone().map_or_else(|| new_folder(self.batch), Ok)?;
                none.insert(Saver::new(self.client.clone(), root, self.options.clone()))
            }
        };
        saver.save(&job, parts)
    }
}

/// Creates a new results folder in the current folder, or in the temporary folder if that fails.
fn new_folder(batch: u64) -> Result<PathBuf> {
    let mut number = 1;
    loop {
        let name = if number == 1 { format!("results-{batch}") } else { format!("results-{batch}-{number}") };
        match std::fs::create_dir(&name) {
            Ok(()) => return Ok(name.into()),
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => number += 1,
            Err(error) => {
                let elsewhere = tempfile::Builder::new().prefix("space-results-").tempdir();
                return elsewhere
                    .map(tempfile::TempDir::keep)
                    .map_err(|_| error)
                    .within(format_args!("{name} (choose a place with --into)"));
            }
        }
    }
}
