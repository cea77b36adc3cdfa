//! Runs a job's undo code in the folder of an attempt that has failed.

use super::messages::Update;
use super::{Job, command};
use crate::staging::JobPaths;
use space_model::job::{Cause, JobResult, end_of};
use space_model::spec::Amount;
use std::time::Duration;

const TIME: Duration = Duration::from_secs(300);
/// Added to a job's run number to get the run number of its undo.
const UNDOS: u64 = 1 << 59;

impl Job {
    /// Returns whether it has tried. If it has not, or has failed, the next attempt begins with the undo.
    pub(super) async fn undo(&self, paths: &JobPaths<'_>, result: &mut JobResult) -> bool {
        // Without its lease, another attempt may be under way, whose work the undo would destroy.
        let is_ours = !self.control.borrow().end && self.context.site.link.holds_leases();
        let has_failed = result.cause.is_some_and(|cause| cause != Cause::Lost) && result.status().is_some();
        if !is_ours || !has_failed || self.backend.is_remote() {
            return false;
        }
        let mut start = self.start.clone();
        start.assignment.spec.undo_only();
        let software = self.software.get().map(|(runtime, provided)| (*runtime, &**provided));
        let Ok(mut launch) =
            command::launch(&self.context, (&start, software), self.run + UNDOS, paths, &*self.backend)
        else {
            return false;
        };
        (launch.cpus, launch.pin_near, launch.patience, launch.epilogue) = (Amount::ZERO, None, None, None);
        (launch.keep_folder, launch.has_inputs, launch.temporary, launch.time) =
            (true, true, None, Some(TIME));
        let mut updates = self.backend.launch(launch);
        while let Some(update) = updates.recv().await {
            let Update::Ended(mut ended) = update else { continue };
            ended.result.judge();
            result.is_undone = ended.result.cause.is_none();
            if let Some((reason, failure)) = result.reason.as_mut().zip(ended.result.reason) {
                let said = ended.stderr.bytes.as_deref().and_then(end_of);
                reason.push_str(&format!(
                    "; {}",
                    said.unwrap_or(format!("its undo {failure}")).replace('\n', "; ")
                ));
            }
        }
        true
    }
}
