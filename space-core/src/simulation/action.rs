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
