//! The stored records of jobs, and their keys. A change of Status moves a small record between partitions.

use crate::error::Result;
use crate::store::{Key, Table, Tx, encode};
use crate::tuples::{Change, Event, Rank, Ranks, Space};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use space_model::job::{Attempt, Cause, Content, JobResult, Outcome, Status};
use space_model::limits;
use space_model::spec::JobSpec;
use std::collections::BTreeMap;
use std::time::Duration;

/// The tables whose keys start with a batch's id, except `Table::Batch` itself.
pub const BY_BATCH: [Table; 12] = [
    Table::Kept,
    Table::Keyed,
    Table::Append,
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
    /// The id of the job whose result this is a copy of.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reused_from: Option<String>,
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
    /// They were asked to run although they may have succeeded, so they reuse no earlier result.
    #[serde(default, skip_serializing_if = "is_default")]
    pub must_run: bool,
    /// Set if the server itself has them run again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub redo: Option<Redo>,
}

/// Why the server runs finished jobs again.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Redo {
    LostFiles,
    ChangedInput,
}

impl Redo {
    /// How the attempt whose result is given up shows in its job's history.
    pub fn as_result(self) -> JobResult {
        match self {
            Self::LostFiles => JobResult::failure(
                Cause::Lost,
                "the files that it had left at its site were lost, so it runs again",
            ),
            Self::ChangedInput => JobResult::failure(
                Cause::Superseded,
                "a lost file that it depends on was made again and differs, so it runs again",
            ),
        }
    }
}

/// The first 128 bits of the SHA-256 of a job's owner and of all that the job is given.
pub type ReuseKey = [u64; 2];

pub fn reuse_key([high, low]: ReuseKey) -> Key {
    Key::new(Table::Reuse).number(high).number(low)
}

/// An entry in the index for reuse: a job, the position of the result that it had under that key, and when that result was made.
#[derive(Serialize, Deserialize)]
pub struct Reusable(pub Rank, pub u64, pub Timestamp);

/// Succeeded jobs of one batch that the index for reuse has dealt with.
#[derive(Default, Serialize, Deserialize)]
pub struct Keyed {
    pub ranks: Ranks,
    /// Those of them that got an earlier job's result.
    pub reused: Ranks,
    /// The entries to delete with the batch. A job that cannot be reused has none.
    pub keys: Vec<ReuseKey>,
    /// How many reopenings the batch had. Later ones take their jobs out of this record.
    pub reopenings: usize,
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

impl Note {
    /// Adds an event about `count` jobs to the log.
    pub fn log(&self, space: &mut Space, change: Change, count: u64) -> Result<()> {
        if count > 0 && !space.log.is_off {
            space.log.append(Event::Others(change, count, encode(self)?));
        }
        Ok(())
    }
}

/// Copies the cause and reason of a result into an attempt's record.
pub fn tell(attempt: &mut Attempt, result: &JobResult) {
    attempt.cause = result.cause;
    attempt.reason = attempt.reason.take().or_else(|| result.reason.clone());
    attempt.exception.clone_from(&result.exception);
    if result.cause.is_some() {
        attempt.stderr_end = result.stderr_tail();
    }
}

/// Up to this many jobs that end together get a record each, which is faster to look up than a shared one.
pub const FEW: u64 = 16;

/// The numbers of the attempts that a job's history keeps.
pub fn kept_attempts(attempts: u32) -> std::ops::RangeInclusive<u32> {
    attempts.saturating_sub(limits::ATTEMPTS_KEPT as u32) + 1..=attempts
}

/// Stores an attempt that did not succeed, for the job's history.
pub fn record_attempt(tx: &mut Tx<'_>, rank: Rank, attempt: &Attempt, result: &JobResult) -> Result<()> {
    let mut attempt = attempt.clone();
    attempt.ended.get_or_insert(tx.now.wall);
    tell(&mut attempt, result);
    tx.put(attempt_key(rank, attempt.number), &attempt)
}
