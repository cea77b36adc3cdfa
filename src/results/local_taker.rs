//! Lets the code that collects results stop the taker of `--local`, and wait for its end.

use tokio::sync::watch;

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
