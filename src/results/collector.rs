//! Saves the results of `run` as they come, and all that have come when it ends early. It has a thread
//! of its own, so that it goes on while the printing is stuck on a pipe.

use super::body::wait;
use super::saver::{Options, Parts, Saver};
use crate::failure::{Result, Within};
use crate::local::LocalTaker;
use futures_util::StreamExt;
use space_client::{Client, Id, JobFilter, JobInfo, Status};
use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use tokio::sync::{mpsc, watch};

/// The jobs that are saved, and then printed, together.
const CHUNK: usize = 1000;

/// Why `run` ends before its jobs have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EarlyEnd {
    /// Nobody wants the rest of the output.
    PipeClosed,
    Interrupted,
}

pub struct Collector {
    pub client: Client,
    pub batch: u64,
    /// Without it only files are saved, in a new folder.
    pub into: Option<PathBuf>,
    pub options: Options,
    pub taker: Option<LocalTaker>,
    pub early_end: watch::Receiver<Option<EarlyEnd>>,
    /// The index of the last job whose output has been printed.
    pub printed: Arc<AtomicU64>,
}

#[derive(Default)]
pub struct Collected {
    /// None if there was nothing to save.
    pub saver: Option<Saver>,
    /// The jobs up to this index are saved, and beyond it those in `later`.
    through: u64,
    later: HashSet<u64>,
}

impl Collector {
    /// Hands each job to `printer` once it is saved. This blocks.
    pub fn run(self, printer: mpsc::Sender<Vec<JobInfo>>) -> (Collected, Result) {
        let mut collected = Collected::default();
        let followed = self.follow(&mut collected, printer);
        let is_whole = followed.as_ref().is_ok_and(|is_whole| *is_whole);
        // With a server that has just failed, the results are better fetched later.
        let rescues = !is_whole && (followed.is_ok() || self.taker.is_some());
        let rescued = if rescues { self.rescue(&mut collected) } else { Ok(()) };
        if let Some(saver) = collected.saver.as_mut().filter(|_| is_whole || self.options.overwrite) {
            saver.clear_stale(|index| index <= collected.through || collected.later.contains(&index));
        }
        (collected, followed.and(rescued))
    }

    /// Tells whether all results were saved and printed.
    fn follow(&self, collected: &mut Collected, printer: mpsc::Sender<Vec<JobInfo>>) -> Result<bool> {
        let mut chunks = self.client.results_in_order(self.batch, 0).ready_chunks(CHUNK);
        loop {
            let Some(chunk) = self.unless_ended(chunks.next()) else { return Ok(false) };
            let Some(chunk) = chunk else { break };
            let mut jobs = Vec::with_capacity(chunk.len());
            for finished in chunk {
                let job = finished?.job;
                self.save(collected, &job, if self.into.is_some() { Parts::All } else { Parts::Files })?;
                collected.through = job.index;
                jobs.push(job);
            }
            self.unless_ended(printer.send(jobs));
        }
        // An empty list tells the printer that no more will come, and it hangs up once it has printed all.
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

    /// Stopping the jobs can take a while, in which the command may be killed. So what has finished is
    /// saved at once, and then what the taker has delivered as it stopped.
    fn rescue(&self, collected: &mut Collected) -> Result {
        self.taker.iter().for_each(LocalTaker::stop);
        self.save_finished(collected)?;
        let Some(taker) = &self.taker else { return Ok(()) };
        wait(taker.ended());
        self.save_finished(collected)
    }

    fn save_finished(&self, collected: &mut Collected) -> Result {
        // Output that was to be printed, and never will be, must not end with the local server.
        let keeps_output = self.into.is_none()
            && self.taker.is_some()
            && *self.early_end.borrow() != Some(EarlyEnd::PipeClosed);
        let done = if keeps_output { self.printed.load(Ordering::Relaxed) } else { collected.through };
        let last = wait(self.client.status(self.batch))?.jobs;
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
        let has_output = parts != Parts::Files && (job.stdout.is_some() || job.stderr.is_some());
        let saver = match &mut collected.saver {
            _ if self.into.is_none() && job.files.is_empty() && !has_output => return Ok(()),
            Some(saver) => saver,
            none => {
                let root = self.into.clone().map_or_else(|| new_folder(self.batch), Ok)?;
                none.insert(Saver::new(self.client.clone(), root, self.options.clone()))
            }
        };
        saver.save(job, parts)
    }
}

/// A folder that did not exist before: here, or among the temporary files if none can be made here.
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
