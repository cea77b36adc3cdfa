//! Saves consistent sets of a running job's checkpoint files.
//!
//! The program does not say when a set is complete. So its files are polled from the start, and `rounds.rs` infers that from
//! their changes. A set is copied while none of its files is open for writing, and the copy is kept only if nothing changed
//! meanwhile.

use super::rounds::{Rounds, Stamp, Stamps};
use super::{Backend, JobContext};
use crate::error::JobError;
use crate::os::account::acting_as;
use crate::os::disk::{off_thread, private_folder};
use crate::os::network;
use crate::os::processes::FileId;
use crate::staging::{self, JobPaths, OutputFiles};
use crate::transfer::retry_through_outage;
use space_model::job::Content;
use space_model::spec::Output;
use space_model::wire::Assignment;
use space_model::{limits, units};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

const DEFAULT_PERIOD: Duration = Duration::from_secs(600);
/// The shortest and longest interval for polling the files. The shortest is longer than the resolution of file times.
const POLL_INTERVALS: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));
/// A program's first set must stay unchanged for one checkpoint period, clamped to these bounds.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(60));
/// A warning is logged if a checkpoint is due but its files stay incomplete for this long.
const OVERDUE: Duration = Duration::from_secs(60);
/// A job may get its signal this long before we note that its time is up.
const SIGNAL_LAG: Duration = Duration::from_millis(100);
/// Small files are sent inline with the file list, up to this many bytes in total.
const INLINE_TOTAL: u64 = 256 << 10;

/// How long before the end of a time limit the last checkpoint starts.
pub fn lead(limit: Duration) -> Duration {
    (limit / 10).clamp(Duration::from_secs(2), Duration::from_secs(60)).min(limit / 2)
}

fn stamps(found: &OutputFiles) -> Stamps {
    let stamp = |file: &std::fs::Metadata| Stamp {
        inode: file.ino(),
        size: file.size(),
        created: file.created().ok().and_then(|created| created.duration_since(UNIX_EPOCH).ok()),
        // A program can set the mtime back, but not the ctime.
        changed: Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32),
    };
    found.iter().map(|(name, (_, file))| (name.clone(), stamp(file))).collect()
}

fn ids(found: &OutputFiles) -> Vec<FileId> {
    found.values().map(|(_, file)| FileId::of(file)).collect()
}

pub struct Checkpoints<'a> {
    context: &'a JobContext,
    backend: Arc<dyn Backend>,
    paths: &'a JobPaths<'a>,
    job: &'a Assignment,
    /// The stamps of the set that was last copied, or that the job started with.
    copied: Stamps,
    /// A copied set that the server does not have yet: the copies (numbered in name order), the originals, and `Rounds::writes`.
    unsent: Option<(TempDir, OutputFiles, u64)>,
    rounds: Rounds,
    began: Instant,
    /// How many seconds the file server's clock is ahead of ours.
    clock_offset: i64,
    /// When the job is, or was, told to end.
    stopped: Option<Instant>,
}

impl<'a> Checkpoints<'a> {
    pub async fn new(context: &'a JobContext, backend: Arc<dyn Backend>, paths: &'a JobPaths<'a>) -> Self {
        let cwd = paths.cwd.clone();
        let mut checkpoints = Self {
            context,
            backend,
            paths,
            job: paths.job,
            copied: Stamps::new(),
            unsent: None,
            rounds: Rounds::new(Stamps::new(), None, Duration::ZERO),
            began: Instant::now(),
            clock_offset: paths.rights.run(move |_| Ok(network::clock_offset(&cwd))).await.unwrap_or(0),
            stopped: None,
        };
        checkpoints.copied = stamps(&checkpoints.list().await.unwrap_or_default());
        let patience = checkpoints.period().clamp(PATIENCE.0, PATIENCE.1);
        checkpoints.rounds = Rounds::new(checkpoints.copied.clone(), checkpoints.named(), patience);
        checkpoints
    }

    /// How long ago the newest of these files was changed.
    fn age(&self, found: &OutputFiles) -> Duration {
        let newest = stamps(found).values().map(|stamp| stamp.changed).max().unwrap_or_default();
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Duration::new(now.as_secs().saturating_add_signed(self.clock_offset), now.subsec_nanos())
            .saturating_sub(newest)
    }

    fn period(&self) -> Duration {
        self.paths.spec.recovery.checkpoint_seconds.map_or(DEFAULT_PERIOD, units::seconds)
    }

    /// The names of the job's checkpoint files. None if any of them is a glob pattern.
    fn named(&self) -> Option<Vec<String>> {
        let patterns = &self.paths.spec.recovery.checkpoint;
        let plain = |pattern: &String| {
            (!pattern.contains(['*', '?', '[', '{', '\\'])).then(|| pattern.trim_start_matches("./").into())
        };
        patterns.iter().map(plain).collect()
    }

    async fn list(&self) -> Result<OutputFiles, JobError> {
        let mut found = OutputFiles::new();
        for pattern in &self.paths.spec.recovery.checkpoint {
            found.extend(staging::resolve(self.paths, &Output::matching(pattern)).await?);
        }
        found.retain(|name, _| !name.ends_with('/'));
        Ok(found)
    }

    /// Whether the job with this process has any of these files open for writing.
    async fn is_open(&self, files: &[FileId], process: Option<u32>) -> Result<bool, JobError> {
        let (backend, Some(process)) = (self.backend.clone(), process) else { return Ok(false) };
        let open = off_thread(move || Ok(backend.being_written(process))).await?;
        Ok(files.iter().any(|file| open.iter().any(|open| open.may_be(file))))
    }

    /// Polls the files and records their changes. Returns them, or None if the program is writing one.
    async fn look(&mut self, process: Option<u32>) -> Result<Option<OutputFiles>, JobError> {
        let found = self.list().await?;
        let (now, age) = (stamps(&found), self.age(&found));
        if !self.rounds.is_current(&now) {
            if self.is_open(&ids(&found), process).await? {
                return Ok(None);
            }
            self.rounds.note(now, self.began.elapsed(), age);
        }
        Ok(Some(found))
    }

    /// Sleeps until the next poll. Recently changed files are polled more often, unless listing them is slow.
    async fn pause(&self, looked: Instant, is_due: bool) {
        let share = if is_due { 100 } else { 10 };
        let pause = (self.rounds.unchanged_for(self.began.elapsed()) / share).max(4 * looked.elapsed());
        sleep(pause.clamp(POLL_INTERVALS.0, POLL_INTERVALS.1)).await;
    }

    /// Copies the files. Returns false if any of them changed during the copy.
    async fn copy(&mut self, found: OutputFiles, process: Option<u32>) -> Result<bool, JobError> {
        let (root, rights, before) = (self.context.root.clone(), self.paths.rights.clone(), stamps(&found));
        let (writes, files) = (self.rounds.writes, ids(&found));
        let copy = move || {
            let folder = private_folder(&root)?;
            for (number, (path, _)) in found.values().enumerate() {
                let mut file = acting_as(rights.account.as_ref(), || rights.open(path))??;
                std::io::copy(
                    &mut file,
                    &mut std::fs::File::create(folder.path().join(number.to_string()))?,
                )?;
            }
            Ok((folder, found, writes))
        };
        let copies = off_thread(copy).await;
        if self.is_open(&files, process).await? || stamps(&self.list().await?) != before {
            return Ok(false);
        }
        (self.unsent, self.copied) = (Some(copies?), before);
        Ok(true)
    }

    /// Waits for a complete set and copies it, unless nothing has changed since the last copy.
    async fn take(&mut self, process: u32) -> Result<(), JobError> {
        let mut overdue = Some(Instant::now() + OVERDUE);
        loop {
            let looked = Instant::now();
            if let Some(found) = self.look(Some(process)).await?
                && (found.is_empty()
                    || self.rounds.is_current(&self.copied)
                    || self.rounds.is_whole(self.began.elapsed()) && self.copy(found, Some(process)).await?)
            {
                return Ok(());
            } else if overdue.take_if(|overdue| *overdue < looked).is_some() {
                self.warn("its files have not been a whole set for a minute; leave out any that the program keeps open");
            }
            self.pause(looked, true).await;
        }
    }

    /// Polls the files until `due`. Returns early on a change if the last set was only presumed complete, so that it is replaced.
    async fn watch(&mut self, process: u32, due: Instant) {
        let is_presumed = self.has_set() && !self.rounds.knows_members();
        while Instant::now() < due && (!is_presumed || self.rounds.is_current(&self.copied)) {
            let looked = Instant::now();
            // Errors are ignored here, since taking the next set reports them.
            self.look(Some(process)).await.ok();
            tokio::time::timeout_at(due, self.pause(looked, false)).await.ok();
        }
    }

    fn warn(&self, error: impl Display) {
        tracing::warn!(job = self.job.id, "a checkpoint is not saved: {error}");
    }

    /// Takes a set, but gives up at `deadline`.
    async fn take_by(&mut self, process: u32, deadline: Instant) {
        let late = |_| Err(io::Error::other("its files were still incomplete when the time ran out").into());
        if let Err(error) = tokio::time::timeout_at(deadline, self.take(process)).await.unwrap_or_else(late) {
            self.warn(error);
        }
    }

    /// Takes a set of a job that is about to be handed back.
    pub async fn take_before_stop(&mut self, process: u32, deadline: Instant) {
        self.rounds.patience = self.rounds.patience.min(PATIENCE.0);
        self.take_by(process, deadline).await;
        if self.has_set() {
            self.stopped = Some(self.stopped.map_or(Instant::now(), |stopped| stopped.min(Instant::now())));
        }
    }

    pub fn has_set(&self) -> bool {
        !self.copied.is_empty()
    }

    /// Takes the files of a program that has exited cleanly. If it `was_asked` to stop, it may have exited in the middle of a
    /// round. Its files then count only if it wrote something after the request, or if they are in their usual order.
    pub async fn take_last(&mut self, was_asked: bool) {
        let taking = async {
            let Some(found) = self.look(None).await?.filter(|found| !found.is_empty()) else {
                return Ok(false);
            };
            let has_answered = |stopped: Instant| self.age(&found) < stopped.elapsed() + SIGNAL_LAG;
            let is_whole = !was_asked
                || self.stopped.is_some_and(has_answered)
                || self.rounds.knows_members() && self.rounds.is_in_order(self.began.elapsed());
            Ok(is_whole && !self.rounds.is_current(&self.copied) && self.copy(found, None).await?)
        };
        let taken: Result<bool, JobError> = taking.await;
        taken.inspect_err(|error| self.warn(error)).ok();
    }

    /// Uploads the latest set, and returns once the server has stored or refused it.
    pub async fn send(&mut self) {
        let Some((folder, found, writes)) = &self.unsent else { return };
        let (client, mut files, mut room) =
            (&self.context.client.for_lease(&self.job.lease), BTreeMap::new(), INLINE_TOTAL);
        let began = Instant::now();
        let sending = async {
            for (number, (name, (_, metadata))) in found.iter().enumerate() {
                let path = folder.path().join(number.to_string());
                let mut content = if metadata.len() <= room.min(limits::INLINE_BYTES as u64) {
                    room -= metadata.len();
                    Content::inline(tokio::fs::read(&path).await?)
                } else {
                    retry_through_outage(|| client.put_file(&path))
                        .await
                        .map(|file| Content::stored(file.hash, file.size))
                        .map_err(JobError::transfer)?
                };
                content.mode = Some(metadata.mode() & 0o777);
                files.insert(name.clone(), content);
            }
            let seconds = Some(began.elapsed().as_secs_f64());
            retry_through_outage(|| {
                client.save_checkpoint(&self.job.lease, files.clone(), (*writes, seconds))
            })
            .await
            .map_err(JobError::transfer)
        };
        if let Err(error) = sending.await {
            self.warn(error);
            self.copied.clear();
        }
        self.unsent = None;
    }

    /// Saves a set in each period, and one shortly before the job's time is up. Never returns.
    pub async fn keep_saving(&mut self, process: u32, time_up: Instant) {
        let (period, limit) = (self.period(), time_up.saturating_duration_since(Instant::now()));
        let last = time_up - lead(limit);
        (self.began, self.stopped) = (Instant::now(), Some(time_up));
        self.rounds.patience = self.rounds.patience.min(limit.mul_f64(0.8));
        while Instant::now() < time_up {
            let now = Instant::now();
            self.watch(process, time_up.min(if now < last { last.min(now + period) } else { now + period }))
                .await;
            if Instant::now() < time_up {
                self.take_by(process, time_up).await;
                self.send().await;
            }
        }
        std::future::pending().await
    }
}
