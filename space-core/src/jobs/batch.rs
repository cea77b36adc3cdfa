//! The in-memory state of a batch, and the lookup of batches by id or by rank.

use super::attempts::Blame;
use super::graph::{Graph, Wait};
use super::history::Digest;
use super::records::{Bulk, Purged, Reopening, is_default};
use super::scheduler::{GoalState, LargeInput, Target};
use crate::schedule::{Processor, RunTimes};
use crate::space::{Rank, Ranks};
use crate::store::{Key, Table};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use space_model::spec::Needs;
use std::collections::BTreeMap;
use std::ops::{Deref, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    pub owner: String,
    pub name: Option<String>,
    pub key: Option<String>,
    pub priority: i16,
    pub created: Timestamp,
    /// Set by the commit that publishes the batch.
    pub first_rank: Option<Rank>,
    pub max_fails: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub webhook: Option<String>,
    /// When its last job became DONE. None while a job is unfinished.
    pub finished: Option<Timestamp>,
    /// Set to the number of its jobs once the batch is removed and only its records are left to delete.
    pub erasing: Option<u64>,
    /// The key for run time estimates: its owner and the task type of its first job.
    #[serde(default)]
    pub task: Arc<str>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub large_inputs: Vec<LargeInput>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<Box<Target>>,
    /// The cost of the attempts that have ended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cost: f64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waits: Vec<Wait>,
    /// Its jobs that can never run, because a dependency was not met and the jobs it referred to were purged.
    #[serde(default, skip_serializing_if = "Ranks::is_empty")]
    pub barred: Ranks,
    /// The number of uploaded pages. Set only if steps may add more pages by fanning out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uploaded_pages: Option<usize>,
    /// Whether `{{name}}` is the text `{name}`. In a batch that 0.1.0 stored, it is the value in braces.
    #[serde(default)]
    pub has_escapes: bool,
}

/// The running totals of jobs and values up to and including a page, and a hash of that page.
pub struct Extent {
    pub jobs: u64,
    pub values: u64,
    pub digest: [u64; 2],
}

pub struct Batch {
    pub id: u64,
    pub header: Header,
    pub extents: Vec<Extent>,
    /// The position of the latest result.
    pub results: u64,
    /// Groups of jobs that ended together, keyed by the position of the group's first result.
    pub bulks: BTreeMap<u64, Bulk>,
    pub runtime_stats: RuntimeStats,
    pub graph: Option<Box<Graph>>,
    /// The budget that is set aside for running attempts, in millionths of the unit of cost.
    pub pledged: i128,
    pub goal_state: Option<Box<GoalState>>,
    /// Its jobs, grouped by their requirements.
    pub needs: Vec<(Arc<Needs>, Ranks)>,
    pub longest_value: usize,
    pub unfinished: u64,
    /// The size of its descriptions and results.
    pub bytes: u64,
    /// When retention purges it.
    pub expires: Option<Duration>,
    pub reopenings: Vec<Reopening>,
    /// The union of the jobs in `reopenings`.
    pub reopened: Ranks,
    pub purged: Purged,
    /// The summary of its results, kept in memory only while a large batch runs.
    pub digest: Option<Box<Digest>>,
}

/// Statistics on jobs that are assumed to be alike: those of a batch, or of a workflow's step.
#[derive(Default)]
pub struct RuntimeStats {
    /// Their owner and task type.
    pub task: Arc<str>,
    pub declared_seconds: Option<f64>,
    pub run_times: RunTimes,
    /// The processor and run time of the latest success. Comparing it with the next gives the processors' relative speed.
    pub latest_run: Option<(Processor, f64)>,
    pub blame: Blame,
}

impl RuntimeStats {
    pub fn new(task: impl Into<Arc<str>>, declared_seconds: Option<f64>) -> Self {
        Self { task: task.into(), declared_seconds, ..Self::default() }
    }
}

impl Batch {
    pub fn new(id: u64, header: Header) -> Self {
        Self {
            id,
            header,
            extents: Vec::new(),
            results: 0,
            bulks: BTreeMap::new(),
            runtime_stats: RuntimeStats::default(),
            graph: None,
            pledged: 0,
            goal_state: None,
            needs: Vec::new(),
            longest_value: 0,
            unfinished: 0,
            bytes: 0,
            expires: None,
            reopenings: Vec::new(),
            reopened: Ranks::new(),
            purged: Purged::default(),
            digest: None,
        }
    }

    pub fn key(id: u64) -> Key {
        Key::new(Table::Batch).number(id)
    }

    pub fn count(&self) -> u64 {
        self.extents.last().map_or(0, |extent| extent.jobs)
    }

    pub fn values(&self) -> u64 {
        self.extents.last().map_or(0, |extent| extent.values)
    }

    fn first_rank(&self) -> Rank {
        self.header.first_rank.unwrap_or(1)
    }

    pub fn rank(&self, index: u64) -> Rank {
        self.first_rank() + index - 1
    }

    pub fn index(&self, rank: Rank) -> u64 {
        rank - self.first_rank() + 1
    }

    pub fn job_id(&self, rank: Rank) -> String {
        format!("{}.{}", self.id, self.index(rank))
    }

    pub fn ranks(&self) -> RangeInclusive<Rank> {
        self.first_rank()..=self.rank(self.count())
    }

    pub fn add_needs(&mut self, needs: Arc<Needs>, ranks: Ranks) {
        match self.needs.iter_mut().find(|(known, _)| *known == needs) {
            Some((_, group)) => *group |= ranks,
            None => self.needs.push((needs, ranks)),
        }
    }

    /// The reopenings that include this job, skipping the batch's first `first` reopenings.
    pub fn reopenings_of(&self, rank: Rank, first: usize) -> impl Iterator<Item = &Reopening> {
        let all = self.reopenings.get(first..).filter(|_| self.reopened.contains(rank)).unwrap_or_default();
        all.iter().filter(move |reopening| reopening.ranks.contains(rank))
    }

    /// Whether the job was asked to run again after its result at this position.
    pub fn is_outdated(&self, rank: Rank, position: u64) -> bool {
        let later = self.reopenings.partition_point(|reopening| reopening.position < position);
        self.reopenings_of(rank, later).next().is_some()
    }
}

/// The published batches. Dereferences to a map by id.
#[derive(Default)]
pub struct Batches {
    by_id: BTreeMap<u64, Batch>,
    by_first_rank: BTreeMap<Rank, u64>,
}

impl Deref for Batches {
    type Target = BTreeMap<u64, Batch>;

    fn deref(&self) -> &Self::Target {
        &self.by_id
    }
}

impl Batches {
    pub fn insert(&mut self, batch: Batch) {
        self.by_first_rank.insert(batch.first_rank(), batch.id);
        self.by_id.insert(batch.id, batch);
    }

    pub fn remove(&mut self, id: &u64) -> Option<Batch> {
        self.by_id.remove(id).inspect(|batch| _ = self.by_first_rank.remove(&batch.first_rank()))
    }

    pub fn get_mut(&mut self, id: &u64) -> Option<&mut Batch> {
        self.by_id.get_mut(id)
    }

    fn last_from(&self, rank: Rank) -> Option<u64> {
        self.by_first_rank.range(..=rank).next_back().map(|(_, id)| *id)
    }

    pub fn at(&self, rank: Rank) -> Option<&Batch> {
        self.by_id.get(&self.last_from(rank)?).filter(|batch| batch.ranks().contains(&rank))
    }

    pub fn at_mut(&mut self, rank: Rank) -> Option<&mut Batch> {
        let id = self.last_from(rank)?;
        self.by_id.get_mut(&id).filter(|batch| batch.ranks().contains(&rank))
    }
}
