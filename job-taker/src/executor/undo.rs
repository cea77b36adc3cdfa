//! Runs a job's undo code: after an attempt that has failed, or before one whose predecessor was not undone.

use super::messages::Update;
use super::{Job, command, scripts};
use crate::staging::JobPaths;
use space_model::job::{Cause, JobResult, end_of};
use space_model::spec::Amount;
use space_model::spec::undo::UNDO_FAILED;
use std::time::Duration;

const TIME: Duration = Duration::from_secs(300);
/// The time between two checks that the taker still holds its leases.
const CHECKS: Duration = Duration::from_millis(100);
/// Added to a job's run number to get the run number of its undo.
const UNDOS: u64 = 1 << 59;

impl Job {
    /// Waits until the server may give a job that has an undo to another taker. Whatever still ran here would then add to that
    /// attempt's work, or destroy it.
    pub(super) async fn until_cut_off(&self) {
        if self.start.assignment.spec.recovery.undo.is_none() || self.backend.is_remote() {
            return std::future::pending().await;
        }
        while self.context.site.link.holds_leases() {
            tokio::time::sleep(CHECKS).await;
        }
    }

    /// Returns the seconds that it took, and why it has failed.
    async fn run_undo(&self, paths: &JobPaths<'_>) -> (f64, Result<(), String>) {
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
        (launch.keep_folder, launch.temporary) = (true, None);
        launch.time = Some(self.context.site.limits.time.map_or(TIME, |most| most.min(TIME)));
        let (epilogue, mut updates) = (launch.epilogue.clone(), self.backend.launch(launch));
        let stopping = async {
            tokio::select! {
                () = self.until(|control| control.end) => {}
                () = self.until_cut_off() => {}
            }
            self.backend.stop(run);
            std::future::pending().await
        };
        let ending = async {
            loop {
                if let Update::Ended(ended) = updates.recv().await? {
                    return Some(ended);
                }
            }
        };
        let ended = tokio::select! {
            ended = ending => ended,
            never = stopping => never,
        };
        let Some(mut ended) = ended else { return (0.0, Err("its undo was lost".into())) };
        if let Some(epilogue) = epilogue {
            scripts::run_epilogue(&*self.backend, *epilogue, &ended.result).await;
        }
        ended.result.judge();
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

    /// Takes back what earlier attempts have left, and returns the seconds that this took. A batch job does so in its script.
    pub(super) async fn undo_earlier(&self, paths: &JobPaths<'_>) -> Result<f64, JobResult> {
        if !self.start.assignment.must_undo || self.backend.is_remote() {
            return Ok(0.0);
        }
        let (seconds, undone) = Box::pin(self.run_undo(paths)).await;
        undone.map(|()| seconds).map_err(|reason| {
            let mut result = JobResult::failure(Cause::Start, reason);
            result.run_seconds = Some(seconds);
            result
        })
    }

    /// Returns whether it has tried. If it has not, or has failed, the next attempt begins with the undo.
    pub(super) async fn undo(&self, paths: &JobPaths<'_>, result: &mut JobResult) -> bool {
        let is_ours = !self.control.borrow().end && self.context.site.link.holds_leases();
        let has_failed = result.cause.is_some_and(|cause| cause != Cause::Lost) && result.status().is_some();
        if !is_ours || !has_failed || self.backend.is_remote() {
            return false;
        }
        let (seconds, undone) = self.run_undo(paths).await;
        result.run_seconds = result.run_seconds.map(|own| own + seconds);
        result.is_undone = undone.is_ok();
        if let Some((reason, failure)) = result.reason.as_mut().zip(undone.err()) {
            reason.push_str(&format!("; {failure}"));
        }
        true
    }
}
