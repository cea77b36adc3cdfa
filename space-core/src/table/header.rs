//! Defines the stored record of a batch: its owner, its goal and what it waits for.

use super::records::is_default;
use super::sparse::{SharedDefault, Sparse};
use crate::error::Result;
use crate::store::Now;
use crate::tuples::{Rank, Ranks};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use space_model::spec::Goal;
use space_model::workflow::Edge;
use std::num::NonZero;
use std::sync::{Arc, LazyLock};

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    pub owner: String,
    pub name: Option<Box<str>>,
    pub priority: i16,
    pub created: Timestamp,
    /// Set by the commit that publishes the batch.
    pub first_rank: Option<NonZero<Rank>>,
    /// No job of it runs. See [`space_model::wire::Part::dry_run`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_dry_run: bool,
    /// See [`space_model::wire::Part::has_result_inputs`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_result_inputs: bool,
    /// When its last job became DONE. None while a job is unfinished.
    pub finished: Option<Timestamp>,
    /// The key for run time estimates: its owner and the task type of its first job.
    #[serde(default)]
    pub task: Arc<str>,
    /// Whether `{{name}}` is the text `{name}`. In a batch that 0.1.0 stored, it is the value in braces.
    #[serde(default)]
    pub has_escapes: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub utilisation: super::utilisation::Utilisation,
    #[serde(flatten)]
    pub rare: Sparse<RareFields>,
}

/// The fields of a header that most batches leave empty.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RareFields {
    #[serde(skip_serializing_if = "is_default")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_fails: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_running: Option<u64>,
    /// Set if it was submitted as an open batch.
    #[serde(skip_serializing_if = "is_default")]
    pub opening: Option<Opening>,
    #[serde(skip_serializing_if = "is_default")]
    pub webhook: Option<String>,
    /// Set to the number of its jobs once the batch is removed and only its records are left to delete.
    #[serde(skip_serializing_if = "is_default")]
    pub erasing: Option<u64>,

    #[serde(skip_serializing_if = "is_default")]
    pub target: Option<Box<Target>>,
    /// The cost of the attempts that have ended.
    #[serde(skip_serializing_if = "is_default")]
    pub cost: f64,
    #[serde(skip_serializing_if = "is_default")]
    pub waits: Vec<Wait>,
    /// Its jobs that can never run, because a dependency was not met and the jobs it referred to were purged.
    #[serde(skip_serializing_if = "Ranks::is_empty")]
    pub barred: Ranks,
    /// The number of uploaded pages. Set only if more pages may follow, by appends or by steps that fan out.
    #[serde(skip_serializing_if = "is_default")]
    pub uploaded_pages: Option<usize>,
}

impl SharedDefault for RareFields {
    fn shared_default() -> &'static Self {
        static EMPTY: LazyLock<RareFields> = LazyLock::new(RareFields::default);
        &EMPTY
    }
}

/// The state of a batch that was submitted open.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Opening {
    /// It is closed as failed if its owner stops appending.
    pub is_stream: bool,
    /// Appended jobs start on hold.
    pub is_held: bool,
    pub is_closed: bool,
    /// It was closed before its input had ended. Its last job says why, and never runs.
    pub is_cut_short: bool,
}

const PROBABILITY: f64 = 0.9;

/// A goal as it is stored.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub deadline: Option<Timestamp>,
    pub probability: Option<f64>,
    pub budget: Option<f64>,
}

impl Target {
    /// Returns a copy in which the fields that a goal sets are replaced.
    pub fn amended(&self, goal: &Goal, now: Timestamp) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            deadline: goal.deadline_from(now)?.or(self.deadline),
            probability: goal.probability.or(self.probability),
            budget: goal.budget.or(self.budget),
        }))
    }

    pub fn probability(&self) -> f64 {
        self.probability.unwrap_or(PROBABILITY)
    }

    pub fn seconds_left(&self, now: Now) -> f64 {
        self.deadline.map_or(f64::INFINITY, |deadline| deadline.duration_since(now.wall).as_secs_f64())
    }
}

/// Jobs of another batch that a batch waits for.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    /// The dependency as it was submitted.
    pub edge: Edge,
    pub is_each: bool,
    /// The same jobs as a numeric ID, such as `7` or `7.1-10`.
    pub id: String,
    pub batch: u64,
    pub span: (Rank, Rank),
    /// Some of these jobs were purged. The waiting batch's `barred` then says which waiting jobs can never start.
    #[serde(default)]
    pub is_cut: bool,
}

impl Wait {
    /// Cuts the dependency if its batch no longer exists. Returns true if this call has cut it.
    pub fn cut_unless(&mut self, exists: impl Fn(u64) -> bool) -> bool {
        !exists(self.batch) && !std::mem::replace(&mut self.is_cut, true)
    }
}
