//! Runs a job's undo code: after an attempt that has failed, or before one whose predecessor was not undone.

use super::job::remove;
use super::{Job, command, scripts};
use crate::error::JobError;
use crate::os::disk::off_thread;
use crate::staging::{self, JobPaths};
use space_model::job::{Cause, JobResult, end_of};
use space_model::spec::Amount;
use space_model::spec::undo::{UNDO_BEGINS, UNDO_FAILED};
use std::time::Duration;

const TIME: Duration = Duration::from_secs(300);
/// The time between two checks that the taker still holds its leases.
const CHECKS: Duration = Duration::from_millis(100);
/// Added to a job's run number to get the run number of its undo.
const UNDOS: u64 = 1 << 59;

pub(super) fn cut_off() -> JobResult {
    JobResult::failure(
        Cause::Lost,
        "its taker had no contact with the server, and ended it so that it can be undone",
    )
}

impl Job {
    /// Whether the server may give this job to another taker by now. Whatever still ran here would then add to that attempt's
    /// work, or destroy it, which matters for a job with an undo.
    pub(super) fn is_cut_off(&self) -> bool {
        self.ends_when_cut_off() && !self.context.site.leases.are_held()
    }

    fn ends_when_cut_off(&self) -> bool {
        let recovery = &self.start.assignment.spec.recovery;
        let may_move = !recovery.at_most_once && recovery.lost_retries != Some(0);
        recovery.undo.is_some() && may_move && !self.backend.is_remote()
    }

    pub(super) async fn until_cut_off(&self) {
        if !self.ends_when_cut_off() {
            return std::future::pending().await;
        }
        while !self.is_cut_off() {
            tokio::time::sleep(CHECKS).await;
        }
    }

    /// Returns the seconds that it took, and why it has failed.
    async fn run_undo(&self, paths: &JobPaths<'_>, has_folder: bool) -> (f64, Result<(), String>) {
        let mut start = self.start.clone();
        start.assignment.spec.undo_only();
        let (run, software) =
            (self.run + UNDOS, self.software.get().map(|(runtime, provided)| (*runtime, &**provided)));
        let mut launch = match command::launch(&self.context, (&start, software), run, paths, &*self.backend)
        {
            Ok(launch) => launch,
            Err(reason) => return (0.0, Err(format!("its undo cannot start: {reason}"))),
        };
        (launch.cpus, launch.pin_near, launch.patience) = (Amount::ZERO, None, None);
        (launch.keep_folder, launch.has_inputs) = (true, launch.has_inputs || has_folder);
        launch.time = Some(self.context.site.limits.time.map_or(TIME, |most| most.min(TIME)));
        let (epilogue, mut updates) = (launch.epilogue.clone(), self.backend.launch(launch));
        let stopping = async {
            tokio::select! {
                () = self.until(|control| control.end) => {}
                () = self.until_cut_off() => {}
            }
            self.backend.withdraw(run);
            self.backend.stop(run);
            std::future::pending().await
        };
        let ended = tokio::select! {
            ended = scripts::await_end(&*self.backend, run, &mut updates) => ended,
            never = stopping => never,
        };
        let Some(mut ended) = ended else { return (0.0, Err("its undo was lost".into())) };
        if let Some(epilogue) = epilogue {
            scripts::run_epilogue(&*self.backend, *epilogue, &ended.result).await;
        }
        if ended.remains.as_ref().is_some_and(|remains| remains.temporary) {
            self.remove_temporary().await;
        }
        ended.result.judge();
        if ended
            .stdout
            .bytes
            .as_ref()
            .is_some_and(|said| !String::from_utf8_lossy(said).contains(UNDO_BEGINS))
        {
            ended.result.fail(Cause::Other, "a setup line has ended it");
        }
        let said = ended
            .stderr
            .bytes
            .as_deref()
            .and_then(end_of)
            .map(|said| format!(": {}", said.replace('\n', "; ")));
        let JobResult { cause, exit_code, reason, run_seconds, .. } = ended.result;
        let failure = cause.map(|cause| match exit_code.filter(|_| cause == Cause::Exit) {
            Some(code) => format!("{UNDO_FAILED} {code}"),
            None => format!("its undo failed: {}", reason.unwrap_or_default()),
        });
        (
            run_seconds.unwrap_or(0.0),
            failure.map_or(Ok(()), |failure| Err(failure + &said.unwrap_or_default())),
        )
    }

    /// Takes back what earlier attempts have left, and returns the seconds that this took. The folder is removed afterwards, so
    /// that the program and its setup get a fresh one.
    pub(super) async fn undo_earlier(&self, paths: &JobPaths<'_>) -> Result<f64, JobResult> {
        let unstaged = |reason: JobError| JobResult::failure(Cause::Staging, reason.to_string());
        self.unless_ended(staging::stage_in(&self.context.staging, paths)).await.map_err(unstaged)?;
        if self.is_cut_off() {
            return Err(cut_off());
        }
        let (seconds, undone) = self.run_undo(paths, false).await;
        if let Err(reason) = undone {
            let mut result =
                if self.is_cut_off() { cut_off() } else { JobResult::failure(Cause::Start, reason) };
            result.run_seconds = Some(seconds);
            return Err(result);
        }
        let folder = paths.folder.to_owned();
        off_thread(move || remove(&folder)).await.map_err(|error| unstaged(error.into()))?;
        Ok(seconds)
    }

    /// Returns whether it has tried. If it has not, or has failed, the next attempt begins with the undo.
    pub(super) async fn undo(&self, paths: &JobPaths<'_>, result: &mut JobResult) -> bool {
        let is_ours = !self.control.borrow().end && !self.is_cut_off();
        let has_failed = result.cause.is_some_and(|cause| cause != Cause::Lost) && result.status().is_some();
        if !is_ours || !has_failed || self.backend.is_remote() {
            return false;
        }
        let (seconds, undone) = self.run_undo(paths, true).await;
        result.run_seconds = result.run_seconds.map(|own| own + seconds);
        result.is_undone = undone.is_ok();
        if let Some((reason, failure)) = result.reason.as_mut().zip(undone.err()) {
            reason.push_str(&format!("; {failure}"));
        }
        true
    }
}
