//! Connects the spaces with the rest of the server.

use space_core::error::Error;
use space_core::state_machine::BackgroundTask;
use space_model::wire::Quotas;
use std::sync::Arc;
use tokio::sync::{Notify, watch};

/// The channels between the spaces and the rest of the server.
#[derive(Clone)]
pub struct Signals {
    /// Set to an error when the server cannot go on.
    pub alarm: watch::Sender<Option<Error>>,
    /// One for each kind of background task. It is notified when some space has work for that task.
    pub background_tasks: Arc<[Notify; BackgroundTask::ALL.len()]>,
    pub quotas: watch::Sender<Arc<Quotas>>,
}

impl Signals {
    /// Completes once some space has work for this background task.
    pub async fn wait_for_work(&self, background_task: BackgroundTask) {
        self.background_tasks[background_task as usize].notified().await
    }

    /// Raises the alarm if the error invalidates a space's state and reloading the space cannot fix it.
    pub fn report(&self, error: &Error) {
        if !error.is_retryable() && error.invalidates_state() {
            self.alarm.send_replace(Some(error.clone()));
        }
    }
}
