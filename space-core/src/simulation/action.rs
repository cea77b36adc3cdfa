//! Defines what a simulated owner does.

use super::graphs::Edges;
use space_model::spec::JobSpec;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ControlKind {
    Cancel,
    Hold,
    Release,
    Retry,
    Purge,
}

#[derive(Clone)]
pub enum OwnerAction {
    Submit(Vec<JobSpec>, Edges, Option<u64>),
    /// A batch, and some of its indexes.
    Control(ControlKind, u64, std::ops::RangeInclusive<u64>),
}

/// Some batches have a limit on running jobs. It follows from their size, so that it costs no random number.
pub fn max_running(specs: &[JobSpec]) -> Option<u64> {
    Some(specs.iter().map(JobSpec::count).sum::<u64>()).filter(|jobs| jobs % 3 == 1).map(|jobs| 1 + jobs % 2)
}

/// Whether a retry of these jobs includes the succeeded ones.
pub fn includes_succeeded(batch: u64, indexes: &std::ops::RangeInclusive<u64>) -> bool {
    (batch + indexes.start()).is_multiple_of(3)
}
