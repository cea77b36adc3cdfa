//! Cancels, holds, releases, retries and purges a batch, a range or one job, and changes a batch's goal.

use super::admission::{Authorized, Idempotency};
use super::permission::can;
use crate::blobs::{mentions, stored_inputs};
use space_core::error::{Result, refuse};
use space_core::state_machine::{Control, ControlJobs};
use space_model::id::Id;
use space_model::spec::Goal;
use space_model::wire::{Changed, Rerun};

impl Authorized<can::Control> {
    pub async fn cancel(&self, id: Id, only_unstarted: bool, once: Idempotency<'_>) -> Result<Changed> {
        let control = if only_unstarted { Control::CancelUnstarted } else { Control::Cancel };
        self.send(self.keyed(&once)?, ControlJobs(id, control)).await
    }

    pub async fn hold_jobs(&self, id: Id, once: Idempotency<'_>) -> Result<Changed> {
        self.send(self.keyed(&once)?, ControlJobs(id, Control::Hold)).await
    }

    pub async fn release_jobs(&self, id: Id, once: Idempotency<'_>) -> Result<Changed> {
        self.send(self.keyed(&once)?, ControlJobs(id, Control::Release)).await
    }

    pub async fn retry(&self, id: Id, rerun: Rerun, once: Idempotency<'_>) -> Result<Changed> {
        let mut holds = Vec::new();
        if let Some(changes) = &rerun.changes {
            changes.check_changes()?;
            if self.identity.is_browser {
                refuse!(Forbidden, "a session retries jobs only as they are; use a token to change them");
            }
            holds = self.hold_files(mentions(&space_store::encode(changes)?))?;
            // New inputs are granted to the jobs' owner, who may not be the caller.
            let owner = self.status_now(id.clone()).await?.owner;
            self.check_inputs(&owner, stored_inputs(std::iter::once(changes), []), &mut holds).await?;
        }
        self.commit(self.keyed(&once)?, ControlJobs(id, Control::Rerun(Box::new(rerun))), holds).await
    }
}

impl Authorized<can::Change> {
    pub async fn purge(&self, id: Id, once: Idempotency<'_>) -> Result<Changed> {
        self.send(self.keyed(&once)?, ControlJobs(id, Control::Purge)).await
    }

    pub async fn set_goal(&self, id: Id, goal: Goal, once: Idempotency<'_>) -> Result<Changed> {
        goal.check()?;
        self.send(self.keyed(&once)?, ControlJobs(id, Control::SetGoal(goal))).await
    }
}
