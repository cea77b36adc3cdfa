//! Holds what is known of the run times of similar jobs.

use super::blame::Blame;
use crate::estimates::{Processor, RunTimes};
use crate::size_fit::SizeFit;
use std::sync::Arc;

/// Statistics on jobs that are assumed to be alike: those of a batch, or of a workflow's step.
#[derive(Clone, Default)]
pub struct RuntimeStats {
    /// Their owner and task type.
    pub task: Arc<str>,
    pub declared_seconds: Option<f64>,
    pub run_times: RunTimes,
    /// How long it takes to save a checkpoint.
    pub save_times: RunTimes,
    /// The run times at speed 1, against the jobs' efforts.
    pub by_size: Option<Box<SizeFit>>,
    /// Whether any of their outputs was too large to be inline. None until one has ended.
    pub has_stored_outputs: Option<bool>,
    /// The processor, run time and effort of the latest success. Comparing it with the next gives the processors' relative speed.
    pub latest_run: Option<(Processor, f64, Option<f64>)>,
    pub blame: Blame,
    pub peaks: super::peaks::Peaks,
}

/// The name under which run times are learned.
pub fn task_name(owner: &str, task_type: &str) -> String {
    format!("{owner}/{task_type}")
}

impl RuntimeStats {
    pub fn new(task: impl Into<Arc<str>>, declared_seconds: Option<f64>) -> Self {
        Self { task: task.into(), declared_seconds, ..Self::default() }
    }

    /// The run time that is expected of one of these jobs, on the processors that they have had.
    pub fn mean_for(&self, effort: Option<f64>) -> Option<f64> {
        let mean = self.run_times.mean()?;
        let predicted = self.by_size.as_ref().zip(effort).and_then(|(fit, effort)| fit.predict(effort));
        Some(predicted.map_or(mean, |predicted| predicted.mean / self.run_times.speed()))
    }
}
