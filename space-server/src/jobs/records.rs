//! What is stored of a job. A change of Status moves a small record between partitions.

use super::attempts::Charge;
use super::ready::QueueKey;
use crate::caller::Name;
use crate::space::{Holder, Rank, Ranks};
use crate::store::{Key, Table};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use space_model::job::{Attempt, Content, JobResult, Outcome, Status};
use space_model::spec::{JobSpec, Needs};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// The tables whose keys start with a batch's id, besides that of the batches themselves.
pub const BY_BATCH: [Table; 9] = [
    Table::Page,
    Table::PageInfo,
    Table::Result,
    Table::Bulk,
    Table::Reopening,
    Table::Held,
    Table::Purged,
    Table::Feed,
    Table::Digest,
];

pub fn partition(status: Status) -> Key {
    Key::new(Table::Job).number(status.as_str().as_bytes()[0].into())
}

pub fn job_key(status: Status, rank: Rank) -> Key {
    partition(status).number(rank)
}

pub fn result_key(batch: u64, position: u64) -> Key {
    Key::new(Table::Result).number(batch).number(position)
}

pub fn hidden_key(rank: Rank) -> Key {
    Key::new(Table::Hidden).number(rank)
}

pub fn attempt_key(rank: Rank, number: u32) -> Key {
    Key::new(Table::Attempt).number(rank).number(number.into())
}

pub fn checkpoint_key(rank: Rank) -> Key {
    Key::new(Table::Checkpoint).number(rank)
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub fn name_key(name: &str, owner: &str) -> Key {
    Key::new(Table::JobName).owned(name, owner)
}

/// Who keeps an attempt's lease alive.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Holding {
    /// The exchanges of this incarnation of a taker, from the one with this number on. After a
    /// restart the number still tells a report that is older than the lease.
    Incarnation(String, u64),
    /// Renewals of this one lease, each for this term.
    Alone(Duration),
}

/// An attempt that is under way.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Run {
    /// Of its token.
    pub secret: u64,
    pub attempt: Attempt,
    pub holding: Holding,
    /// The user who holds its lease.
    #[serde(default, skip_serializing_if = "Name::is_admin")]
    pub by: Name,
    pub started: bool,
    #[serde(default, skip_serializing_if = "Charge::is_plain")]
    pub charge: Charge,
    /// Outputs that it has uploaded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uploaded: Option<Box<JobResult>>,
    /// The `writes` of the checkpoint that it started from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub earlier_writes: u64,
}

/// What a job's failures so far have used up and changed. A rerun starts it afresh.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RetryState {
    /// Tries that failed by the job's own fault. A try ends with the last of its replicas.
    pub failures: u32,
    /// Replicas of the current try that have failed.
    pub fallen: u32,
    pub site_failures: u32,
    /// Tries that were repeated elsewhere, since their takers may have been at fault.
    pub rechecks: u32,
    pub losses: u32,
    /// One more lost taker ends it.
    pub last_chance: bool,
    /// The takers where it failed, the latest last, and whether the site was at fault.
    pub failed_on: Vec<(String, bool)>,
    /// The rule whose alternative it now runs.
    pub alternative: Option<String>,
    /// Limits that have grown.
    pub time_seconds: Option<f64>,
    pub memory: Option<u64>,
    /// Set once it has outlasted a taker. See [`Needs::least_time`].
    pub least_time: Option<Duration>,
    /// Set if these changes give it other needs than its batch has for it.
    pub needs: Option<Arc<Needs>>,
}

/// A job that has been touched and is not DONE.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Live {
    pub attempts: u32,
    pub runs: Vec<Run>,
    /// Attempts whose leases lapsed, and whose places no other has taken.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lapsed: Vec<Run>,
    /// The attempts that it wants beside the first.
    #[serde(skip_serializing_if = "is_default")]
    pub copies: u32,
    /// It gets a copy once it takes too long.
    #[serde(skip_serializing_if = "is_default")]
    pub may_straggle: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub has_checkpoint: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub course: RetryState,
    /// A failure that is not yet its result. With a pause it waits for evidence, and without for another taker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubted: Option<Box<Doubted>>,
    /// Until when it waits between tries, and how long that is in all.
    #[serde(skip_serializing_if = "is_default")]
    pub pause: Option<(Timestamp, Duration)>,
    /// The position of the result that it had before a rerun.
    #[serde(skip_serializing_if = "is_default")]
    pub earlier: Option<u64>,
    #[serde(skip)]
    pub timing: Timing,
    /// The ready queue that it stands in.
    #[serde(skip)]
    pub queue: Option<QueueKey>,
}

/// A failure for which the taker may be to blame.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Doubted {
    pub run: Run,
    pub result: JobResult,
    /// Its taker, and when it failed. The next owner knows neither.
    #[serde(skip)]
    pub origin: Option<(Holder, Duration)>,
}

/// Moments on the owner's clock, which mean nothing to the next owner.
#[derive(Debug, Clone, Default)]
pub struct Timing {
    /// The end of its pause, or else the next look at whether it straggles.
    pub due: Option<Duration>,
    /// The start of its latest attempt.
    pub began: Duration,
    pub straggles: bool,
    /// Until then it waits for a taker where it has not just failed.
    pub shuns_until: Duration,
    /// When it last outlasted a taker, and how many have come and gone since that had too little time.
    pub outlasted: (Duration, u32),
}

impl Live {
    pub fn key(&self, rank: Rank) -> Key {
        job_key(if self.runs.is_empty() { Status::New } else { Status::Submitted }, rank)
    }

    /// The taker that its tuple names.
    pub fn taker(&self) -> Option<&str> {
        self.runs.first().map(|run| run.attempt.taker.as_str())
    }

    pub fn has_room(&self) -> bool {
        self.runs.len() <= self.copies as usize + usize::from(self.timing.straggles)
    }
}

/// In the DONE partition: the position of the job's result, its outcome, its taker, the size of all its
/// results, and its exception.
#[derive(Serialize, Deserialize)]
pub struct Done(pub u64, pub Outcome, pub Option<String>, pub u64, pub Option<String>);

/// An entry in a batch's list of results, which only grows.
#[derive(Serialize, Deserialize)]
pub struct Finished {
    pub index: u64,
    pub outcome: Outcome,
    pub attempts: u32,
    /// The attempt that was current, if one was, and the secret of its token.
    pub last: Option<(Attempt, u64)>,
    /// When it ended, if no attempt tells that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ended: Option<Timestamp>,
    pub result: JobResult,
    /// The position of the result that the job had before a rerun.
    #[serde(default, skip_serializing_if = "is_default")]
    pub earlier: Option<u64>,
}

impl Finished {
    pub fn taker(&self) -> Option<&str> {
        self.last.as_ref().map(|(attempt, _)| attempt.taker.as_str())
    }
}

#[derive(Serialize, Deserialize)]
pub struct Checkpoint {
    pub attempt: u32,
    /// The alternative that wrote it, if one did.
    pub alternative: Option<String>,
    /// How many reopenings its batch had.
    pub reopenings: usize,
    /// How often its attempt, and those that this went on from, had written the files.
    #[serde(default)]
    pub writes: u64,
    pub files: BTreeMap<String, Content>,
}

/// Finished jobs that are to run again. Their results up to `position` no longer count.
#[derive(Serialize, Deserialize)]
pub struct Reopening {
    pub ranks: Ranks,
    pub position: u64,
    pub changes: Option<Box<JobSpec>>,
    /// Their checkpoints no longer count either.
    pub fresh: bool,
}

/// The purged jobs of a batch that still has others.
#[derive(Default, Serialize, Deserialize)]
pub struct Purged {
    pub ranks: Ranks,
    /// Those whose records are still there.
    pub untidy: Ranks,
    /// The position of the batch's latest result, which may be among those deleted.
    pub results: u64,
    /// Some of its results were lost to damage.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_gaps: bool,
}

/// Jobs that ended together without ever running. They take consecutive positions among the results.
#[derive(Serialize, Deserialize)]
pub struct Bulk {
    pub ranks: Ranks,
    pub outcome: Outcome,
    pub reason: String,
    pub ended: Timestamp,
}

/// A DONE job that was taken: the position of that result, and the secret and term of its lease
/// unless it is hidden for good.
pub type Hidden = (u64, Option<(u64, Duration)>);

/// What the log keeps to show jobs as they were.
#[derive(Serialize, Deserialize)]
pub enum Note {
    /// Untouched jobs from this rank on.
    New(Rank),
    /// Jobs that got this Status together.
    Many(Status, Ranks),
    /// A job, its Status, its attempts so far, and its taker if it has one.
    Live(Rank, Status, u32, Option<String>),
    /// A batch's results from this position on.
    Results(u64, u64),
}
