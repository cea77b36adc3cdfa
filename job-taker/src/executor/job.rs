//! Runs one job: stages its inputs, executes it, stages its outputs and cleans up.

use super::messages::Remains;
use super::software::{self, Provided};
use super::{Backend, Control, JobContext, Progress};
use crate::error::{Context, JobError};
use crate::os::disk::{off_thread, remove_tree};
use crate::staging::{self, Interrupted, fingerprint};
use crate::state::Start;
use futures_util::future::OptionFuture;
use space_model::job::{Cause, JobResult};
use space_model::spec::Runtime;
use space_model::wire::Finished;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use tokio::sync::{mpsc, watch};

pub struct AttemptOutcome {
    /// The result, whose large outputs are still in the spool. If it is None, the job goes back to the space.
    pub result: Option<Box<JobResult>>,
    /// The result itself is in the spool too.
    pub is_spooled: bool,
    /// Why this taker can run no more jobs.
    pub fault: Option<io::Error>,
}

/// What a job's processes have left behind.
pub struct LeftBehind {
    pub folder: bool,
    pub remains: Remains,
}

impl LeftBehind {
    pub fn folder(folder: bool) -> Self {
        Self { folder, remains: Remains::default() }
    }
}

pub struct Job {
    pub(super) context: Arc<JobContext>,
    pub(super) start: Start,
    /// Identifies the job to the spawner, and names its folder.
    pub(super) run: u64,
    folder: PathBuf,
    /// Its image or environment, once that is ready.
    pub(super) software: OnceLock<(Runtime, Provided)>,
    pub(super) backend: Arc<dyn Backend>,
    pub(super) control: watch::Receiver<Control>,
    pub(super) starts: mpsc::UnboundedSender<Progress>,
}

pub(super) fn remove(folder: &Path) -> io::Result<()> {
    remove_tree(folder).context(|error| format!("cannot remove {}: {error}", folder.display()))
}

impl Job {
    pub fn new(
        context: Arc<JobContext>,
        start: Start,
        (run, backend): (u64, Arc<dyn Backend>),
        control: watch::Receiver<Control>,
        starts: mpsc::UnboundedSender<Progress>,
    ) -> Self {
        Self {
            folder: backend.folder(run),
            software: OnceLock::new(),
            backend,
            context,
            start,
            run,
            control,
            starts,
        }
    }

    pub async fn run(self) -> AttemptOutcome {
        let (mut result, folder_left) = self.attempt().await;
        // Spool the result before cleaning up. A restarted taker would otherwise adopt the job and stage a half-removed folder.
        let mut spooled = None;
        if self.backend.is_remote() && result.status().is_some() && result.cause != Some(Cause::Released) {
            self.spool(spooled.insert(Box::new(result.clone()))).await;
        }
        if folder_left {
            self.clean_up(&mut result).await;
        }
        // Check only after cleaning up, since a disk that the job's own files filled is no fault of the taker.
        let fault = if result.cause.is_some_and(Cause::is_site_fault) {
            self.context.check().await.err()
        } else {
            None
        };
        // A program that has run may be what broke the taker, so its attempt counts.
        let goes_back = result.cause == Some(Cause::Released) || fault.is_some() && result.status().is_none();
        if self.backend.is_remote() {
            // A restart must find either the batch job or its result.
            if !goes_back && spooled.as_deref() != Some(&result) {
                self.spool(&result).await;
            }
            self.backend.discard().await;
        }
        AttemptOutcome {
            result: (!goes_back).then(|| Box::new(result)),
            is_spooled: !goes_back && self.backend.is_remote(),
            fault,
        }
    }

    /// Spools and syncs the result. The batch job's folder is removed next, so this copy must survive a power cut.
    async fn spool(&self, result: &JobResult) {
        let has_files = result.uploads().next().is_some();
        let finished = Finished { lease: self.start.assignment.lease.clone(), result: result.clone() };
        self.context.spool.keep_synced(finished, has_files).await;
    }

    pub(super) async fn until(&self, asked: fn(&Control) -> bool) {
        self.control.clone().wait_for(asked).await.ok();
    }

    /// Gives up on `work` when the job is to end.
    pub(super) async fn unless_ended<T>(
        &self,
        work: impl Future<Output = Result<T, JobError>>,
    ) -> Result<T, JobError> {
        tokio::select! {
            biased;
            () = self.until(|control| control.end) => Err(JobError::Ended),
            done = work => done,
        }
    }

    /// Runs the attempt. Returns its result, and whether the job's folder still exists.
    async fn attempt(&self) -> (JobResult, bool) {
        let (context, spec) = (&*self.context, &self.start.assignment.spec);
        let job = &self.start.assignment;
        let admitted = spec.check().map_err(JobError::from).and_then(|()| context.policy.admit(job));
        let paths = match admitted.and_then(|account| context.staging.paths(job, account, &self.folder)) {
            Ok(paths) => paths,
            Err(reason) => return (JobResult::failure(Cause::Start, reason.to_string()), false),
        };
        // A batch job makes this check on its compute node.
        if !spec.requires.shared_folders.is_empty() && !self.backend.is_remote() {
            let folders = spec.requires.shared_folders.clone();
            if let Err(reason) = Box::pin(paths.rights.run(move |_| fingerprint::check_all(&folders))).await {
                return (JobResult::failure(Cause::Start, reason.to_string()), false);
            }
        }
        if spec.software().is_some() && spec.has_program() {
            match self.unless_ended(async { Ok(Box::pin(software::provide_for(context, job)).await) }).await {
                Ok(Ok(provided)) => provided.into_iter().for_each(|provided| _ = self.software.set(provided)),
                Ok(Err(failure)) => return (failure, false),
                Err(reason) => return (JobResult::failure(Cause::Start, reason.to_string()), false),
            }
        }
        let _shared_inputs = match self.unless_ended(staging::stage_shared(&context.staging, &paths)).await {
            Ok(in_use) => in_use,
            Err(reason) => return (JobResult::failure(Cause::Staging, reason.to_string()), false),
        };
        // A batch job has the undo in its script.
        let undoing =
            (job.must_undo && !self.backend.is_remote()).then(|| Box::pin(self.undo_earlier(&paths)));
        let undo_seconds = match OptionFuture::from(undoing).await.transpose() {
            Ok(seconds) => seconds.unwrap_or(0.0),
            Err(failure) => return (failure, true),
        };
        let staging = self.unless_ended(staging::stage_in(&context.staging, &paths));
        let staged = match self.backend.stage(Box::pin(staging)).await {
            Ok(staged) => staged,
            Err(reason) => return (JobResult::failure(Cause::Staging, reason.to_string()), true),
        };
        if self.is_cut_off() {
            return (super::undo::cut_off(), true);
        }
        let (mut result, LeftBehind { folder: folder_left, remains }) = match spec.has_program() {
            false => (JobResult::exited(0), LeftBehind::folder(true)),
            true if spec.recovery.checkpoint.is_empty() => self.execute(&paths, None).await,
            true => Box::pin(self.execute_with_checkpoints(&paths)).await,
        };
        result.run_seconds = result.run_seconds.map(|own| own + undo_seconds);
        if let Some((_, image)) =
            self.software.get().filter(|(_, image)| super::container::has_lost(image, &result))
        {
            // Without its folder, the cache fetches it again.
            let folder = image.folder.clone();
            off_thread(move || remove(&folder)).await.unwrap_or_else(|error| tracing::warn!("{error}"));
            result = JobResult::failure(Cause::Start, "its image was removed from this machine");
        }
        // Files inside the job's folder are checked during staging, which knows which of them are outputs.
        let outside = remains.interrupted.files.iter().find(|file| !paths.is_own(file.as_ref()));
        if remains.interrupted.was_working || outside.is_some() {
            result.fail(
                Cause::Output,
                Interrupted::reason(outside.map(|file| file.to_string_lossy()).as_deref()),
            );
        }
        // The undo comes first, since it may need files that staging moves away. A missing output shows only afterwards.
        let may_undo = spec.recovery.undo.is_some() && !Box::pin(self.undo(&paths, &mut result)).await;
        if (folder_left || !spec.files.outputs.is_empty())
            && !matches!(result.cause, Some(Cause::Released | Cause::Lost))
        {
            let staging =
                staging::stage_out(&context.staging, &paths, (staged, &remains.interrupted), &mut result);
            if let Err(reason) = Box::pin(self.unless_ended(staging)).await {
                result.fail(Cause::Staging, reason.to_string());
            }
        }
        if may_undo {
            Box::pin(self.undo(&paths, &mut result)).await;
        }
        if result.cause.is_none() {
            staging::take_back_copies(&context.staging, &paths).await;
        }
        if remains.temporary && !self.backend.is_remote() {
            self.remove_temporary().await;
        }
        (result, folder_left)
    }

    pub(super) async fn remove_temporary(&self) {
        let temporary = self.context.staging.temporary(&self.folder);
        off_thread(move || remove(&temporary)).await.unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    async fn clean_up(&self, result: &mut JobResult) {
        let (folder, assignment) = (self.folder.clone(), &self.start.assignment);
        let name =
            format!("{}-{}", assignment.id.replace('/', "_"), assignment.lease.get(..8).unwrap_or_default());
        let kept = self.context.root.with_file_name("failed").join(name);
        let keeps = self.context.site.keep_failed
            && result.cause.is_some_and(|cause| cause != Cause::Released)
            && !self.control.borrow().end;
        let cleaned = off_thread(move || {
            // In a world-writable work folder, another user may have created `failed` first.
            let is_ours = |failed: &Path| {
                let made = std::fs::create_dir_all(failed).and_then(|()| failed.symlink_metadata());
                made.is_ok_and(|made| made.uid() == rustix::process::geteuid().as_raw())
            };
            if keeps && kept.parent().is_some_and(is_ours) && std::fs::rename(&folder, &kept).is_ok() {
                return Ok(Some(kept));
            }
            remove(&folder).map(|()| None)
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
