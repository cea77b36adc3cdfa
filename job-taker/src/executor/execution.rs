//! Runs a job's program and determines its result.

use super::checkpoint::Checkpoints;
use super::job::LeftBehind;
use super::messages::{Captured, Ended, Update, spill_path};
use super::rules::{self, Written};
use super::{Job, Progress, command, live, scripts};
use crate::os::disk::off_thread;
use crate::staging::JobPaths;
use space_client::Stream;
use space_model::job::{Cause, Content, JobResult};
use space_model::spec::Action;
use space_model::units;
use space_model::wire::Started;
use std::io;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::Instant;

/// How long to wait for a complete checkpoint from a job that is being handed back.
const LAST_CHECKPOINT: Duration = Duration::from_secs(90);

impl Job {
    pub(super) async fn execute_with_checkpoints(&self, paths: &JobPaths<'_>) -> (JobResult, LeftBehind) {
        let spec = paths.spec;
        let mut checkpoints = Checkpoints::new(&self.context, self.backend.clone(), paths).await;
        let (mut result, left) = self.execute(paths, Some(&mut checkpoints)).await;
        if result.cause == Some(Cause::Cancelled) && !self.control.borrow().end {
            result.cause = Some(Cause::Released);
        }
        // A killed program may have been in the middle of a write. Its files are trusted only if it exits with 0 when asked to
        // stop, or with a code that asks for a retry.
        let asks_retry = result
            .exception
            .as_deref()
            .and_then(|name| spec.rule(name))
            .is_some_and(|rule| matches!(rule.action, Action::Retry | Action::Requeue));
        let was_asked = matches!(result.cause, Some(Cause::Time | Cause::Released));
        let in_order = result.exit_code.is_some_and(|code| {
            code == 0 && was_asked || code < 128 && (asks_retry || spec.recovery.retry_on.contains(&code))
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

    /// Runs the program, and builds its result from the exit status, the job's rules and the output.
    pub(super) async fn execute(
        &self,
        paths: &JobPaths<'_>,
        checkpoints: Option<&mut Checkpoints<'_>>,
    ) -> (JobResult, LeftBehind) {
        let Some(Ended { mut result, stdout, stderr, folder_left, remains }) =
            self.supervise(paths, checkpoints).await
        else {
            return (
                JobResult::failure(Cause::Lost, "its taker's process that starts jobs was killed"),
                LeftBehind::folder(false),
            );
        };
        let (spec, site) = (paths.spec, &self.context.site);
        // A batch system that ends a pilot signals its jobs too. Wait for the pilot's own signal, which gives this job back.
        if site.pilot_of.is_some() && result.cause.is_none() && result.status() == Some(128 + libc::SIGTERM) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        if let Some(said) = stderr.bytes.as_ref().filter(|_| site.prologue.is_some()) {
            scripts::blame_prologue(&mut result, said);
        }
        if result.cause == Some(Cause::Cancelled)
            && spec.recovery.undo.is_some()
            && !self.control.borrow().end
        {
            result = super::undo::cut_off();
        }
        result.processes = command::processes(&self.context, paths.job, &*self.backend);
        result.judge();
        if result.cause.is_some_and(|cause| cause != Cause::Released) || !spec.recovery.rules.is_empty() {
            let written = async |stream: Stream, redirected: &Option<String>, captured: &Captured| match (
                redirected,
                &captured.bytes,
            ) {
                (Some(name), _) => Written::File(paths.open(&paths.path(name)).await.ok()),
                (None, Some(bytes)) => Written::Bytes(bytes.clone()),
                (None, None) => Written::File(self.spilled(stream).await.ok()),
            };
            let streams = [
                written(Stream::Stdout, &spec.command.stdout, &stdout).await,
                written(Stream::Stderr, &spec.command.stderr, &stderr).await,
            ];
            let (spec, mut judged, has_undone) = (spec.clone(), result.clone(), self.undoes_in_script());
            let judging = off_thread(move || {
                if let Some(reason) = streams[1].failed_undo().filter(|_| has_undone) {
                    return Ok(JobResult::failure(Cause::Start, reason));
                }
                rules::judge(&spec, &mut judged, &streams);
                Ok(judged)
            });
            result = judging.await.unwrap_or(result);
        }
        result.stdout = self.keep(Stream::Stdout, stdout, &mut result).await;
        result.stderr = self.keep(Stream::Stderr, stderr, &mut result).await;
        result.judge();
        (
            result,
            LeftBehind { folder: folder_left, remains: remains.map(|remains| *remains).unwrap_or_default() },
        )
    }

    fn undoes_in_script(&self) -> bool {
        self.start.assignment.must_undo && self.backend.is_remote()
    }

    /// Launches the program and waits for its end. None if the spawner is gone.
    async fn supervise(
        &self,
        paths: &JobPaths<'_>,
        checkpoints: Option<&mut Checkpoints<'_>>,
    ) -> Option<Ended> {
        let (context, lease) = (&*self.context, &self.start.assignment.lease);
        let software = self.software.get().map(|(runtime, provided)| (*runtime, &**provided));
        let undoing = self.undoes_in_script().then(|| {
            let mut start = Box::new(self.start.clone());
            start.assignment.spec.undo_first();
            start
        });
        let mut launch = match command::launch(
            context,
            (undoing.as_deref().unwrap_or(&self.start), software),
            self.run,
            paths,
            &*self.backend,
        ) {
            Ok(launch) => launch,
            Err(reason) => {
                return Some(Ended::unstarted(JobResult::failure(Cause::Start, reason.to_string()), true));
            }
        };
        launch.keep_folder |= paths.spec.recovery.undo.is_some();
        // In a batch job, the epilogue runs on the node.
        let (time, epilogue) = (launch.time, launch.epilogue.clone().filter(|_| !self.backend.is_remote()));
        let mut updates = self.backend.launch(launch);
        let process = match self.await_start(&mut updates).await? {
            Ok(process) => process,
            Err(ended) => return Some(*ended),
        };
        let _running =
            context.site.pilots.lifetime.as_ref().map(|lifetime| lifetime.note_start(paths.job, time));
        let time_up = Instant::now() + time.unwrap_or(units::LONGEST);
        if context.site.serves_many() {
            let (job, account) = (paths.job, paths.rights.account.as_ref().map(|account| &account.name));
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
                () = self.until_cut_off() => {}
            }
            self.backend.stop(self.run);
            std::future::pending().await
        };
        let ended = tokio::select! {
            biased;
            update = updates.recv() => if let Some(Update::Ended(ended)) = update { *ended } else { return None },
            never = ending => never,
            never = live::send_while_followed(&context.client, (&self.backend, self.run), lease, self.control.clone()) => match never {},
        };
        if let Some(epilogue) = epilogue {
            Box::pin(scripts::run_epilogue(&*self.backend, *epilogue, &ended.result)).await;
        }
        Some(ended)
    }

    /// Waits for the start and returns the job's first process id (0 in a batch job), or the job's end if it never started.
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

    async fn spilled(&self, stream: Stream) -> io::Result<std::fs::File> {
        let (backend, run) = (self.backend.clone(), self.run);
        off_thread(move || backend.open_stream(run, stream)).await
    }

    /// Stores a stream's output: inline if it is small, and in the spool if it is large.
    async fn keep(&self, stream: Stream, captured: Captured, result: &mut JobResult) -> Option<Content> {
        let mut content = match captured.bytes {
            Some(bytes) if bytes.is_empty() => return None,
            Some(bytes) => Content::inline(bytes),
            None => {
                let path = spill_path(&self.context.root, self.run, stream.name());
                let stashed = async {
                    self.context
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
}
