//! Shows how far jobs have come, and says why when none can start.

use crate::failure::Result;
use crate::terminal::{BAR, note, warn};
use indicatif::{ProgressBar, ProgressStyle};
use space_client::{BatchStatus, Client, Id};
use space_model::text::counted;
use space_model::units;
use std::time::{Duration, Instant};

/// Jobs must be blocked for this long before the user is told, since a taker may be just starting.
const BLOCKED_MESSAGE_DELAY: Duration = Duration::from_millis(900);

/// A bar on standard error, if that is a terminal. It is cleared when this is dropped.
pub struct Progress {
    bar: ProgressBar,
    blocked: Option<(String, Instant)>,
    reported: Option<String>,
    has_warned: bool,
}

impl Progress {
    pub fn new(jobs: u64) -> Self {
        let style = ProgressStyle::with_template("[{elapsed_precise}] {bar:30} {pos}/{len} {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = BAR.get_or_init(|| ProgressBar::new(jobs).with_style(style)).clone();
        bar.reset();
        bar.set_length(jobs);
        Self { bar, blocked: None, reported: None, has_warned: false }
    }

    /// Shows progress until all jobs are DONE. `has_all_takers` means that no further taker can connect, as with `--local`; jobs that
    /// fit no connected taker are then cancelled.
    pub async fn follow(&mut self, client: &Client, id: &Id, has_all_takers: bool) -> Result<BatchStatus> {
        let every = Duration::from_millis(if self.bar.is_hidden() { 500 } else { 100 });
        loop {
            let status = client.status_within(id.clone(), every).await?;
            self.show(&status);
            if status.is_done() {
                return Ok(status);
            } else if has_all_takers
                && self.reported.is_some()
                && status.blocked == self.reported
                && !client.takers().await?.is_empty()
            {
                client.cancel(id.clone()).await?;
            }
        }
    }

    fn show(&mut self, status: &BatchStatus) {
        let failed = if status.failed > 0 { format!(", {} failed", status.failed) } else { String::new() };
        self.bar.set_length(status.jobs);
        self.bar.set_position(status.done);
        let left = status.finish_seconds.map(|seconds| format!(", about {} left", format_estimate(seconds)));
        self.bar.set_message(format!("{} with takers{failed}{}", status.submitted, left.unwrap_or_default()));
        self.has_warned = self.has_warned || warn_of_goal(status);
        let earlier = self.blocked.take().filter(|(reason, _)| Some(reason) == status.blocked.as_ref());
        self.blocked = earlier.or_else(|| Some((status.blocked.clone()?, Instant::now())));
        if let Some((reason, _)) = self.blocked.as_ref().filter(|(reason, since)| {
            since.elapsed() >= BLOCKED_MESSAGE_DELAY && Some(reason) != self.reported.as_ref()
        }) {
            note(format_args!("{} cannot start: {reason}", counted(status.new + status.waiting, "job")));
            self.reported = Some(reason.clone());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// Formats an estimated duration, rounded up to whole seconds.
pub fn format_estimate(seconds: f64) -> String {
    units::format_duration(units::seconds(seconds.ceil().max(1.0)))
}

/// Warns if the batch cannot meet its deadline or budget. Returns true if it warned.
pub fn warn_of_goal(status: &BatchStatus) -> bool {
    status
        .out_of_reach
        .iter()
        .for_each(|why| warn(format_args!("the goal of batch {} is out of reach: {why}", status.batch)));
    status.alternatives.iter().for_each(|quote| note(crate::quotes::alternative(quote, status.batch)));
    status.out_of_reach.is_some()
}
