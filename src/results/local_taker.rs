//! Gives the code that follows a run what it needs of `--local`, such as a way to stop the taker and to wait for its end.

use crate::failure::Result;
use futures_util::future::LocalBoxFuture;
use space_client::BatchStatus;
use space_client::submission::Submission;
use tokio::sync::watch;

pub struct LocalRun<'a> {
    pub taker: LocalTaker,
    /// Records the run, so that a later command can find it.
    pub on_submitted: &'a dyn Fn(&BatchStatus) -> LocalBoxFuture<'a, Result>,
}

/// The jobs to follow.
#[allow(clippy::large_enum_variant, reason = "a command has one")]
pub enum Start {
    New(Submission),
    #[cfg(feature = "local")]
    Resumed(BatchStatus),
}

/// A handle on the taker. The server outlives it, so that results can be saved after it has ended.
#[derive(Clone)]
pub struct LocalTaker {
    pub stop: watch::Sender<bool>,
    /// Closed when the taker has ended.
    pub alive: watch::Receiver<()>,
}

impl LocalTaker {
    /// Tells the taker to stop the running jobs and deliver the results of the finished ones.
    pub fn stop(&self) {
        self.stop.send_replace(true);
    }

    pub async fn ended(&self) {
        self.alive.clone().changed().await.ok();
    }
}
