//! One job from its assignment to its result.

pub mod backend;
pub mod checkpoint;
pub mod command;
mod live;
mod rounds;
mod rules;
pub mod scripts;
pub mod threads;
pub mod workshop;

use crate::cluster::BatchJob;
use crate::ledger::Start;
use crate::machine::disk::{off_thread, remove_tree};
use crate::machine::fingerprint;
use crate::spawner::{Captured, Cut, Ended, Remains, Update, spill_path};
use crate::staging::{self, Places, Staged};
use backend::Backend;
use checkpoint::Checkpoints;
use rules::Written;
use space_client::Stream;
use space_model::job::{Cause, Content, JobResult};
use space_model::spec::Action;
use space_model::units;
use space_model::wire::{Finished, Started};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use workshop::Workshop;

/// How long a job that is handed back is watched for a whole set of restart files.
const LAST_CHECKPOINT: Duration = Duration::from_secs(90);

/// What is asked of a running job.
#[derive(Debug, Clone, Copy, Default)]
pub struct Control {
    pub end: bool,
    pub follow: bool,
    /// If it has restart files, it is to go on elsewhere.
    pub hand_back: bool,
    /// If it has not started, it is to go elsewhere.
    pub recall: bool,
}

/// What the server is to hear before the job ends.
pub enum Progress {
    Process(String, u32),
    Batch(Started),
}

pub struct Fate {
    /// Its large outputs are still in the spool. Without one, the job goes back to the space.
    pub result: Option<Box<JobResult>>,
    /// The result itself is in the spool too.
    pub is_spooled: bool,
    /// Why this taker can run no more jobs.
    pub fault: Option<String>,
}

/// What a job's processes have left.
struct Left {
    folder: bool,
    remains: Remains,
}

impl Left {
    fn folder(folder: bool) -> Self {
        Self { folder, remains: Remains::default() }
    }
}

pub struct Job {
    workshop: Arc<Workshop>,
    start: Start,
    /// Names the job to the spawner, and its folder.
    run: u64,
    folder: PathBuf,
    backend: Arc<dyn Backend>,
    /// The same, if the job becomes a batch job.
    batch: Option<Arc<BatchJob>>,
    control: watch::Receiver<Control>,
    starts: mpsc::UnboundedSender<Progress>,
}

impl Job {
    pub fn new(
        workshop: Arc<Workshop>,
        start: Start,
        (run, batch): (u64, Option<BatchJob>),
        control: watch::Receiver<Control>,
        starts: mpsc::UnboundedSender<Progress>,
    ) -> Self {
        let batch = batch.map(Arc::new);
        let (folder, backend): (_, Arc<dyn Backend>) = match &batch {
            Some(batch) => (batch.folder(), batch.clone()),
            None => (workshop.root.join(run.to_string()), workshop.spawner.clone()),
        };
        Self { folder, backend, batch, workshop, start, run, control, starts }
    }

    pub async fn run(self) -> Fate {
        let (mut result, folder_left) = self.attempt().await;
        // A restarted taker must not adopt the job and take what is left of its folder for its outputs.
        let mut spooled = None;
        if self.batch.is_some() && result.status().is_some() && result.cause != Some(Cause::Released) {
            self.spool(spooled.insert(Box::new(result.clone()))).await;
        }
        if folder_left {
            self.clean_up(&mut result).await;
        }
        // Only now, since a disk that the job's own files filled is no fault of the taker.
        let fault =
            if result.cause.is_some_and(Cause::is_sites) { self.workshop.check().await.err() } else { None };
        // A program that has run may be what broke the taker, so its attempt counts.
        let goes_back = result.cause == Some(Cause::Released) || fault.is_some() && result.status().is_none();
        if let Some(batch) = &self.batch {
            // A restart must find either the batch job or its result.
            if !goes_back && spooled.as_deref() != Some(&result) {
                self.spool(&result).await;
            }
            Box::pin(batch.discard()).await;
        }
        Fate {
            result: (!goes_back).then(|| Box::new(result)),
            is_spooled: !goes_back && self.batch.is_some(),
            fault,
        }
    }

    /// The batch job's folder is removed next, so a power cut must not take this copy too.
    async fn spool(&self, result: &JobResult) {
        let has_files = result.contents().any(|content| content.hash.is_some());
        let finished = Finished { lease: self.start.assignment.lease.clone(), result: result.clone() };
        self.workshop.spool.keep_synced(finished, has_files).await;
    }

    async fn until(&self, asked: fn(&Control) -> bool) {
        self.control.clone().wait_for(asked).await.ok();
    }

    /// Gives up on `work` when the job is to end.
    async fn unless_ended<T>(&self, work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
        tokio::select! {
            biased;
            () = self.until(|control| control.end) => Err("the job was ended".into()),
            done = work => done,
        }
    }

    /// Also tells whether the job's folder still exists.
    async fn attempt(&self) -> (JobResult, bool) {
        let (workshop, spec) = (&*self.workshop, &self.start.assignment.spec);
        let job = &self.start.assignment;
        let admitted = spec.check().map_err(|error| error.0).and_then(|()| workshop.policy.admit(job));
        let places = match admitted.and_then(|account| Places::new(workshop, job, account, &self.folder)) {
            Ok(places) => places,
            Err(reason) => return (JobResult::failure(Cause::Start, reason), false),
        };
        // A batch job looks on its node.
        if !spec.shared_folders.is_empty() && self.batch.is_none() {
            let folders = spec.shared_folders.clone();
            if let Err(reason) = Box::pin(places.rights.run(move |_| fingerprint::check_all(&folders))).await
            {
                return (JobResult::failure(Cause::Start, reason), false);
            }
        }
        let staged = match self.stage_in(&places).await {
            Ok(staged) => staged,
            Err(reason) => return (JobResult::failure(Cause::Staging, reason), true),
        };
        let (mut result, Left { folder: folder_left, remains }) = match spec.has_program() {
            false => (JobResult::exited(0), Left::folder(true)),
            true if spec.checkpoint.is_empty() => self.execute(&places, None).await,
            true => Box::pin(self.execute_with_checkpoints(&places)).await,
        };
        // Staging knows which of the job's own files are results.
        let outside = remains.cut.files.iter().find(|file| !places.is_own(file.as_ref()));
        if remains.cut.was_working || outside.is_some() {
            result.fail(Cause::Output, Cut::reason(outside.map(|file| file.to_string_lossy()).as_deref()));
        }
        if (folder_left || !spec.outputs.is_empty())
            && !matches!(result.cause, Some(Cause::Released | Cause::Lost))
        {
            let staging = staging::stage_out(workshop, &places, (staged, &remains.cut), &mut result);
            if let Err(reason) = Box::pin(self.unless_ended(staging)).await {
                result.fail(Cause::Staging, reason);
            }
        }
        if remains.temporary && self.batch.is_none() {
            let temporary = workshop.scratch.join(staging::temporary_name(&self.folder));
            let removing = off_thread(move || {
                remove_tree(&temporary)
                    .map_err(|error| format!("cannot remove {}: {error}", temporary.display()))
            });
            removing.await.unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        (result, folder_left)
    }

    async fn stage_in(&self, places: &Places<'_>) -> Result<Staged, String> {
        let staging = self.unless_ended(staging::stage_in(&self.workshop, places));
        match &self.batch {
            Some(batch) => Box::pin(batch.stage(staging)).await,
            None => staging.await,
        }
    }

    async fn execute_with_checkpoints(&self, places: &Places<'_>) -> (JobResult, Left) {
        let spec = places.spec;
        let mut checkpoints = Checkpoints::new(&self.workshop, self.backend.clone(), places).await;
        let (mut result, left) = self.execute(places, Some(&mut checkpoints)).await;
        if result.cause == Some(Cause::Cancelled) && !self.control.borrow().end {
            result.cause = Some(Cause::Released);
        }
        // A program that was killed may have been writing. One that exits with 0 when it is asked
        // to, or with a code that asks for a retry, has finished that.
        let asks_retry = result
            .exception
            .as_deref()
            .and_then(|name| spec.rule(name))
            .is_some_and(|rule| rule.action == Action::Retry);
        let was_asked = matches!(result.cause, Some(Cause::Time | Cause::Released));
        let in_order = result.exit_code.is_some_and(|code| {
            code == 0 && was_asked || code < 128 && (asks_retry || spec.retry_on.contains(&code))
        });
        if result.cause.is_some() {
            let saving = async {
                if in_order {
                    checkpoints.take_last(was_asked).await;
                }
                checkpoints.send().await;
                Ok(())
            };
            self.unless_ended(saving).await.ok();
        }
        (result, left)
    }

    /// Runs the program and judges its end.
    async fn execute(
        &self,
        places: &Places<'_>,
        checkpoints: Option<&mut Checkpoints<'_>>,
    ) -> (JobResult, Left) {
        let Some(Ended { mut result, stdout, stderr, folder_left, remains }) =
            self.supervise(places, checkpoints).await
        else {
            return (
                JobResult::failure(Cause::Lost, "its taker's process that starts jobs was killed"),
                Left::folder(false),
            );
        };
        let (spec, site) = (places.spec, &self.workshop.site);
        // A batch system that ends a pilot signals its jobs too. The pilot's own signal then gives this one back.
        if site.pilot_of.is_some() && result.cause.is_none() && result.status() == Some(128 + libc::SIGTERM) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        if let Some(said) = stderr.bytes.as_ref().filter(|_| site.prologue.is_some()) {
            scripts::blame_prologue(&mut result, said);
        }
        result.judge();
        if result.cause.is_some_and(|cause| cause != Cause::Released) || !spec.rules.is_empty() {
            let written = async |stream: Stream, redirected: &Option<String>, captured: &Captured| match (
                redirected,
                &captured.bytes,
            ) {
                (Some(name), _) => Written::File(places.open(&places.path(name)).await.ok()),
                (None, Some(bytes)) => Written::Bytes(bytes.clone()),
                (None, None) => Written::File(self.spilled(stream).await.ok()),
            };
            let streams = [
                written(Stream::Stdout, &spec.stdout, &stdout).await,
                written(Stream::Stderr, &spec.stderr, &stderr).await,
            ];
            let (spec, mut judged) = (spec.clone(), result.clone());
            let judging = off_thread(move || {
                rules::judge(&spec, &mut judged, &streams);
                Ok(judged)
            });
            result = judging.await.unwrap_or(result);
        }
        result.stdout = self.keep(Stream::Stdout, stdout, &mut result).await;
        result.stderr = self.keep(Stream::Stderr, stderr, &mut result).await;
        result.judge();
        (result, Left { folder: folder_left, remains: remains.map(|remains| *remains).unwrap_or_default() })
    }

    /// None if the spawner is gone.
    async fn supervise(
        &self,
        places: &Places<'_>,
        checkpoints: Option<&mut Checkpoints<'_>>,
    ) -> Option<Ended> {
        let (workshop, lease) = (&*self.workshop, &self.start.assignment.lease);
        let launch = match command::launch(workshop, &self.start, self.run, places) {
            Ok(launch) => launch,
            Err(reason) => return Some(Ended::unstarted(JobResult::failure(Cause::Start, reason), true)),
        };
        // In a batch job, the epilogue runs on the node.
        let (time, epilogue) = (launch.time, launch.epilogue.clone().filter(|_| self.batch.is_none()));
        let mut updates = self.backend.launch(launch);
        let process = match self.await_start(&mut updates).await? {
            Ok(process) => process,
            Err(ended) => return Some(*ended),
        };
        let time_up = Instant::now() + time.unwrap_or(units::LONGEST);
        if workshop.site.serves_many() {
            let (job, account) = (places.job, places.rights.account.as_ref().map(|account| &account.name));
            tracing::info!(job = job.id, owner = job.owner, account, process, "a job has started");
        }
        let saving = async {
            let Some(checkpoints) = checkpoints else { return std::future::pending().await };
            tokio::select! {
                () = Box::pin(checkpoints.keep_saving(process, time_up)) => {}
                () = self.until(|control| control.hand_back) => {}
            }
            Box::pin(checkpoints.take_before_stop(process, time_up.min(Instant::now() + LAST_CHECKPOINT)))
                .await;
            if !checkpoints.has_set() {
                tracing::warn!(
                    job = self.start.assignment.id,
                    "the job has no checkpoint to go on from, so it is left to finish"
                );
                std::future::pending().await
            }
        };
        let ending = async {
            tokio::select! {
                () = self.until(|control| control.end) => {}
                () = saving => {}
            }
            self.backend.stop(self.run);
            std::future::pending().await
        };
        let ended = tokio::select! {
            biased;
            update = updates.recv() => if let Some(Update::Ended(ended)) = update { *ended } else { return None },
            never = ending => never,
            never = live::send_while_followed(&workshop.client, (&self.backend, self.run), lease, self.control.clone()) => match never {},
        };
        if let Some(epilogue) = epilogue {
            Box::pin(scripts::run_epilogue(&workshop.spawner, *epilogue, &ended.result)).await;
        }
        Some(ended)
    }

    /// The job's first process, which is 0 in a batch job, or else how it has ended without one.
    async fn await_start(
        &self,
        updates: &mut mpsc::UnboundedReceiver<Update>,
    ) -> Option<Result<u32, Box<Ended>>> {
        let (lease, mut is_withdrawn) = (|| self.start.assignment.lease.clone(), false);
        loop {
            let update = tokio::select! {
                biased;
                update = updates.recv() => update?,
                () = self.until(|control| control.end || control.hand_back || control.recall), if !is_withdrawn => {
                    self.backend.withdraw(self.run);
                    is_withdrawn = true;
                    continue;
                }
            };
            let in_batch =
                |site_job_id, queued| Progress::Batch(Started { lease: lease(), site_job_id, queued });
            let (progress, process) = match update {
                Update::Queued(id) => (in_batch(id, true), None),
                Update::Dispatched(id) => (in_batch(id, false), Some(0)),
                Update::Started(process) => (Progress::Process(lease(), process), Some(process)),
                Update::Ended(ended) => return Some(Err(ended)),
            };
            self.starts.send(progress).ok();
            if let Some(process) = process {
                return Some(Ok(process));
            }
        }
    }

    async fn spilled(&self, stream: Stream) -> Result<std::fs::File, String> {
        let (backend, run) = (self.backend.clone(), self.run);
        off_thread(move || backend.open_stream(run, stream).map_err(|error| error.to_string())).await
    }

    /// A stream's content: a small one as it is, and a large one in the spool.
    async fn keep(&self, stream: Stream, captured: Captured, result: &mut JobResult) -> Option<Content> {
        let mut content = match captured.bytes {
            Some(bytes) if bytes.is_empty() => return None,
            Some(bytes) => Content::inline(bytes),
            None => {
                let path = spill_path(&self.workshop.root, self.run, stream.name());
                let stashed = async {
                    self.workshop
                        .spool
                        .stash(&self.start.assignment.lease, self.spilled(stream).await?, false)
                        .await
                }
                .await;
                tokio::fs::remove_file(path).await.ok();
                stashed
                    .map_err(|error| {
                        result
                            .fail(Cause::Staging, format!("its {} cannot be stored: {error}", stream.name()))
                    })
                    .ok()?
            }
        };
        content.dropped = captured.dropped;
        Some(content)
    }

    async fn clean_up(&self, result: &mut JobResult) {
        let (folder, assignment) = (self.folder.clone(), &self.start.assignment);
        let name =
            format!("{}-{}", assignment.id.replace('/', "_"), assignment.lease.get(..8).unwrap_or_default());
        let kept = self.workshop.root.with_file_name("failed").join(name);
        let keeps = self.workshop.site.keep_failed
            && result.cause.is_some_and(|cause| cause != Cause::Released)
            && !self.control.borrow().end;
        let cleaned = off_thread(move || {
            // In a folder that all can write to, somebody else may have made it first.
            let is_ours = |failed: &std::path::Path| {
                let made = std::fs::create_dir_all(failed).and_then(|()| failed.symlink_metadata());
                made.is_ok_and(|made| made.uid() == rustix::process::geteuid().as_raw())
            };
            if keeps && kept.parent().is_some_and(is_ours) && std::fs::rename(&folder, &kept).is_ok() {
                return Ok(Some(kept));
            }
            remove_tree(&folder)
                .map(|()| None)
                .map_err(|error| format!("cannot remove {}: {error}", folder.display()))
        });
        match (cleaned.await, &mut result.reason) {
            (Ok(Some(kept)), Some(reason)) => {
                reason.push_str(&format!("{}{}", space_model::job::KEPT_AT, kept.display()))
            }
            (Err(error), _) => tracing::warn!("{error}"),
            _ => {}
        }
    }
}
