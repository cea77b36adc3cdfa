//! Holds what is known of the run times of similar jobs.

use super::blame::Blame;
use crate::estimates::{Processor, RunTimes};
use std::sync::Arc;

/// Statistics on jobs that are assumed to be alike: those of a batch, or of a workflow's step.
#[derive(Clone, Default)]
pub struct RuntimeStats {
    /// Their owner and task type.
    pub task: Arc<str>,
    pub declared_seconds: Option<f64>,
    pub run_times: RunTimes,
    /// The processor and run time of the latest success. Comparing it with the next gives the processors' relative speed.
    pub latest_run: Option<(Processor, f64)>,
    pub blame: Blame,
    pub peaks: super::peaks::Peaks,
}

impl RuntimeStats {
    pub fn new(task: impl Into<Arc<str>>, declared_seconds: Option<f64>) -> Self {
        Self { task: task.into(), declared_seconds, ..Self::default() }
    }
}
