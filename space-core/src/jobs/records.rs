//! The stored records of jobs, and their keys. A change of Status moves a small record between partitions.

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

/// The tables whose keys start with a batch's id, except `Table::Batch` itself.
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
    /// The exchanges of this incarnation of a taker, starting at the exchange with this number. The number lets a
    /// restarted server recognize a report that is older than the lease.
    Incarnation(String, u64),
    /// The client renews this lease by itself, each time for this term.
    Alone(Duration),
}

/// An attempt that is under way.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Run {
    /// The secret of its lease token.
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

/// The retry counters of a job, and the changes that its failures have made to it. A rerun resets them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RetryState {
    /// Tries that failed by the job's own fault. A try ends with the last of its replicas.
    pub failures: u32,
    /// Replicas of the current try that have failed.
    pub fallen: u32,
    pub site_failures: u32,
    /// Tries that were repeated on another taker, because the first taker may have been at fault.
    pub rechecks: u32,
    pub losses: u32,
    /// The job fails if its taker is lost once more.
    pub last_chance: bool,
    /// The takers where it failed, oldest first, each with whether the site was at fault.
    pub failed_on: Vec<(String, bool)>,
    /// The rule whose alternative it now runs.
    pub alternative: Option<String>,
    /// Limits that were raised after the job exceeded them.
    pub time_seconds: Option<f64>,
    pub memory: Option<u64>,
    /// Set once a taker has run out of time while running it. See [`Needs::least_time`].
    pub least_time: Option<Duration>,
    /// Its requirements with these changes applied. They replace those that its batch lists for it.
    pub needs: Option<Arc<Needs>>,
}

/// A job that has had an attempt and is not DONE.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Live {
    pub attempts: u32,
    pub runs: Vec<Run>,
    /// Attempts whose leases expired. They can be revived until a new attempt replaces them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lapsed: Vec<Run>,
    /// How many replicas it wants besides the first attempt.
    #[serde(skip_serializing_if = "is_default")]
    pub copies: u32,
    /// Whether it gets a second copy when it runs too long.
    #[serde(skip_serializing_if = "is_default")]
    pub may_straggle: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub has_checkpoint: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub course: RetryState,
    /// A failure that is not final yet. With `pause` set the job waits for evidence, and otherwise for another taker.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubted: Option<Box<Doubted>>,
    /// The end and the full length of its pause between tries.
    #[serde(skip_serializing_if = "is_default")]
    pub pause: Option<(Timestamp, Duration)>,
    /// The position of the result that it had before a rerun.
    #[serde(skip_serializing_if = "is_default")]
    pub earlier: Option<u64>,
    #[serde(skip)]
    pub timing: Timing,
    /// The ready queue that it is in.
    #[serde(skip)]
    pub queue: Option<QueueKey>,
}

/// A failure for which the taker may be to blame.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Doubted {
    pub run: Run,
    pub result: JobResult,
    /// Its taker, and when it failed. Both are lost when the space is reloaded.
    #[serde(skip)]
    pub origin: Option<(Holder, Duration)>,
}

/// Times on this server's monotonic clock. They are not stored, since they mean nothing after a reload.
#[derive(Debug, Clone, Default)]
pub struct Timing {
    /// The end of its pause, or else the next check of whether it straggles.
    pub due: Option<Duration>,
    /// The start of its latest attempt.
    pub began: Duration,
    pub straggles: bool,
    /// Until this time it prefers takers on which it has not just failed.
    pub avoid_until: Duration,
    /// When a taker last ran out of time for it, and how many takers with too little time have joined and left since.
    pub outlasted: (Duration, u32),
}

impl Live {
    pub fn key(&self, rank: Rank) -> Key {
        job_key(if self.runs.is_empty() { Status::New } else { Status::Submitted }, rank)
    }

    /// The taker that its tuple shows, which is that of the oldest running attempt.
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

/// An entry in a batch's append-only list of results.
#[derive(Serialize, Deserialize)]
pub struct Finished {
    pub index: u64,
    pub outcome: Outcome,
    pub attempts: u32,
    /// The attempt that was running when the job ended, if any, and the secret of its token.
    pub last: Option<(Attempt, u64)>,
    /// When the job ended. Set only if `last` is None.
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
    /// How many reopenings its batch had when it was written.
    pub reopenings: usize,
    /// How often the files were written, by its attempt and by the earlier attempts that this one resumed from.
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

/// The purged jobs of a batch that was purged only in part.
#[derive(Default, Serialize, Deserialize)]
pub struct Purged {
    pub ranks: Ranks,
    /// The purged jobs whose records are not deleted yet.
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

/// A DONE job that was taken from the space: the position of its result, and the secret and term of its lease.
/// Without a lease it is hidden permanently.
pub type Hidden = (u64, Option<(u64, Duration)>);

/// The payload of a log event, from which jobs can be shown as they were at that time.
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
