//! Runs one job: stages its inputs, executes it, stages its outputs and cleans up.

pub mod backend;
pub mod checkpoint;
pub mod command;
pub mod context;
mod execution;
mod live;
mod rounds;
mod rules;
pub mod scripts;
pub mod threads;

use crate::cluster::BatchJob;
use crate::host::disk::{off_thread, remove_tree};
use crate::host::fingerprint;
use crate::spawner::Interrupted;
use crate::staging::{self, JobPaths, Staged};
use crate::state::Start;
use backend::Backend;
use context::JobContext;
use execution::Left;
use space_model::job::{Cause, JobResult};
use space_model::wire::{Finished, Started};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use tokio::sync::{mpsc, watch};

/// The taker's requests to a running job.
#[derive(Debug, Clone, Copy, Default)]
pub struct Control {
    pub end: bool,
    pub follow: bool,
    /// If the job has checkpoint files, save them and give it back, so that it continues elsewhere.
    pub hand_back: bool,
    /// Give the job back if it has not started.
    pub recall: bool,
}

/// Events to report to the server before the job ends.
pub enum Progress {
    Process(String, u32),
    Batch(Started),
}

pub struct AttemptOutcome {
    /// The result, whose large outputs are still in the spool. If it is None, the job goes back to the space.
    pub result: Option<Box<JobResult>>,
    /// The result itself is in the spool too.
    pub is_spooled: bool,
    /// Why this taker can run no more jobs.
    pub fault: Option<String>,
}

pub struct Job {
    context: Arc<JobContext>,
    start: Start,
    /// Identifies the job to the spawner, and names its folder.
    run: u64,
    folder: PathBuf,
    backend: Arc<dyn Backend>,
    /// The same object as `backend`, if the job runs as a batch job.
    batch: Option<Arc<BatchJob>>,
    control: watch::Receiver<Control>,
    starts: mpsc::UnboundedSender<Progress>,
}

impl Job {
    pub fn new(
        context: Arc<JobContext>,
        start: Start,
        (run, batch): (u64, Option<BatchJob>),
        control: watch::Receiver<Control>,
        starts: mpsc::UnboundedSender<Progress>,
    ) -> Self {
        let batch = batch.map(Arc::new);
        let (folder, backend): (_, Arc<dyn Backend>) = match &batch {
            Some(batch) => (batch.folder(), batch.clone()),
            None => (context.root.join(run.to_string()), context.spawner.clone()),
        };
        Self { folder, backend, batch, context, start, run, control, starts }
    }

    pub async fn run(self) -> AttemptOutcome {
        let (mut result, folder_left) = self.attempt().await;
        // Spool the result before cleaning up. A restarted taker would otherwise adopt the job and stage a half-removed folder.
        let mut spooled = None;
        if self.batch.is_some() && result.status().is_some() && result.cause != Some(Cause::Released) {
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
        if let Some(batch) = &self.batch {
            // A restart must find either the batch job or its result.
            if !goes_back && spooled.as_deref() != Some(&result) {
                self.spool(&result).await;
            }
            Box::pin(batch.discard()).await;
        }
        AttemptOutcome {
            result: (!goes_back).then(|| Box::new(result)),
            is_spooled: !goes_back && self.batch.is_some(),
            fault,
        }
    }

    /// Spools and syncs the result. The batch job's folder is removed next, so this copy must survive a power cut.
    async fn spool(&self, result: &JobResult) {
        let has_files = result.contents().any(|content| content.hash.is_some());
        let finished = Finished { lease: self.start.assignment.lease.clone(), result: result.clone() };
        self.context.spool.keep_synced(finished, has_files).await;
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

    /// Runs the attempt. Returns its result, and whether the job's folder still exists.
    async fn attempt(&self) -> (JobResult, bool) {
        let (context, spec) = (&*self.context, &self.start.assignment.spec);
        let job = &self.start.assignment;
        let admitted = spec.check().map_err(|error| error.0).and_then(|()| context.policy.admit(job));
        let places = match admitted.and_then(|account| JobPaths::new(context, job, account, &self.folder)) {
            Ok(places) => places,
            Err(reason) => return (JobResult::failure(Cause::Start, reason), false),
        };
        // A batch job makes this check on its compute node.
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
        // Files inside the job's folder are checked during staging, which knows which of them are outputs.
        let outside = remains.cut.files.iter().find(|file| !places.is_own(file.as_ref()));
        if remains.cut.was_working || outside.is_some() {
            result.fail(
                Cause::Output,
                Interrupted::reason(outside.map(|file| file.to_string_lossy()).as_deref()),
            );
        }
        if (folder_left || !spec.outputs.is_empty())
            && !matches!(result.cause, Some(Cause::Released | Cause::Lost))
        {
            let staging = staging::stage_out(context, &places, (staged, &remains.cut), &mut result);
            if let Err(reason) = Box::pin(self.unless_ended(staging)).await {
                result.fail(Cause::Staging, reason);
            }
        }
        if remains.temporary && self.batch.is_none() {
            let temporary = context.scratch.join(staging::temporary_name(&self.folder));
            let removing = off_thread(move || {
                remove_tree(&temporary)
                    .map_err(|error| format!("cannot remove {}: {error}", temporary.display()))
            });
            removing.await.unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        (result, folder_left)
    }

    async fn stage_in(&self, places: &JobPaths<'_>) -> Result<Staged, String> {
        let staging = self.unless_ended(staging::stage_in(&self.context, places));
        match &self.batch {
            Some(batch) => Box::pin(batch.stage(staging)).await,
            None => staging.await,
        }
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
