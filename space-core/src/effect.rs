//! Defines what a change of jobs asks of the world outside them. The state machine acts on these at the end of a round.

use crate::tuples::Rank;
use std::ops::RangeInclusive;

/// What a parked request can wait for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    /// This job is DONE.
    Job(Rank),
    /// This batch has another result.
    Results(u64),
    /// The log has another event.
    Log,
}

/// Work that the state machine cannot do itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BackgroundTask {
    /// Some files may no longer be in use.
    FileCollection,
    /// A workflow has an I/O task.
    WorkflowIo,
    /// There are new webhook calls.
    Webhook,
}

impl BackgroundTask {
    pub const ALL: [Self; 3] = [Self::FileCollection, Self::WorkflowIo, Self::Webhook];
}

pub enum Effect {
    /// Wakes the parked requests that wait for these topics.
    Wake(RangeInclusive<Topic>),
    Run(BackgroundTask),
}
