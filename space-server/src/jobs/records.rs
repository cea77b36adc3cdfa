//! What is stored of a job. A change of Status moves a small record between partitions.

use crate::space::{Rank, Ranks};
use crate::store::{Key, Table};
use serde::{Deserialize, Serialize};
use space_model::job::{Attempt, JobResult, Outcome, Status};
use std::time::Duration;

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

pub fn name_key(name: &str) -> Key {
    Key::new(Table::JobName).name(name)
}

/// Who keeps an attempt's lease alive.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Holding {
    /// The exchanges of this incarnation of a taker.
    Incarnation(String),
    /// Renewals of this one lease, each for this term.
    Alone(Duration),
}

/// A job that has been touched and is not DONE.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Live {
    pub attempts: u32,
    pub history: Vec<Attempt>,
    /// Of the last attempt's token.
    pub secret: u64,
    /// Set while the job is SUBMITTED.
    pub holding: Option<Holding>,
    pub started: bool,
    /// Outputs that the current attempt has uploaded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uploaded: Option<Box<JobResult>>,
}

impl Live {
    pub fn status(&self) -> Status {
        if self.holding.is_some() { Status::Submitted } else { Status::New }
    }

    /// The taker that has the job now.
    pub fn taker(&self) -> Option<&str> {
        self.history.last().filter(|_| self.holding.is_some()).map(|attempt| attempt.taker.as_str())
    }
}

/// In the DONE partition: the position of the job's result, its outcome and its taker.
#[derive(Serialize, Deserialize)]
pub struct Done(pub u64, pub Outcome, pub Option<String>);

/// An entry in a batch's list of results, which only grows.
#[derive(Serialize, Deserialize)]
pub struct Finished {
    pub index: u64,
    pub outcome: Outcome,
    pub attempts: u32,
    pub history: Vec<Attempt>,
    /// Of the token of the attempt that was current, if one was.
    pub secret: Option<u64>,
    pub result: JobResult,
}

impl Finished {
    pub fn taker(&self) -> Option<&str> {
        self.history.last().filter(|_| self.secret.is_some()).map(|attempt| attempt.taker.as_str())
    }
}

/// Jobs that ended together without ever running. They take consecutive positions among the results.
#[derive(Serialize, Deserialize)]
pub struct Bulk {
    pub ranks: Ranks,
    pub outcome: Outcome,
    pub reason: String,
}

/// A DONE job that was taken: the secret and term of its lease, or none if it is hidden for good.
pub type Hidden = Option<(u64, Duration)>;

/// What the log keeps to show jobs as they were.
#[derive(Serialize, Deserialize)]
pub enum Note {
    /// Untouched jobs from this rank on.
    New(Rank),
    /// A job, its attempts so far, and its taker if it has one.
    Live(Rank, u32, Option<String>),
    /// A batch's results from this position on.
    Results(u64, u64),
}
