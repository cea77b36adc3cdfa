//! What is kept of a job until the table's columns are known.

use super::Cell;
use crate::JobInfo;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ops::Range;

type Fact = (&'static str, fn(&JobInfo) -> Cell);

/// The columns that every table has after the jobs' values.
pub const FACTS: [Fact; 13] = [
    ("status", |job| Cell::text(Some(job.status))),
    ("outcome", |job| Cell::text(job.outcome)),
    ("exit_code", |job| Cell::number(job.exit_code)),
    ("signal", |job| Cell::number(job.signal)),
    ("reason", |job| Cell::text(job.reason.as_ref())),
    ("taker", |job| Cell::text(job.taker.as_ref())),
    ("attempts", |job| Cell::number(Some(job.attempts))),
    ("taken", |job| Cell::text(job.history.last().map(|attempt| attempt.taken))),
    ("ended", |job| Cell::text(job.history.last().and_then(|attempt| attempt.ended))),
    ("run_seconds", |job| Cell::number(job.run_seconds)),
    ("cpu_seconds", |job| Cell::number(job.cpu_seconds)),
    ("peak_memory", |job| Cell::number(job.peak_memory)),
    ("step", |job| Cell::text(job.step.as_ref())),
];

#[derive(Serialize, Deserialize)]
pub enum Output {
    None,
    /// The values of a flat JSON object, each with the number of its key.
    Object(Vec<(usize, Cell)>),
    Text(String),
    /// Where the bytes are in the table's file of raw outputs.
    Raw(Range<u64>),
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub id: String,
    pub values: BTreeMap<String, String>,
    pub facts: Vec<Cell>,
    pub output: Output,
}

impl Row {
    pub fn new(job: JobInfo, output: Output) -> Self {
        let facts = FACTS.iter().map(|(_, cell)| cell(&job)).collect();
        Self { id: job.id, values: job.values, facts, output }
    }
}
