//! The in-memory state of a batch, and the lookup of batches by id or by rank.

use super::Selection;
use super::graph::Graph;
use super::graph::Step;
use super::header::Header;
use super::records::{Bulk, Purged, Reopening};
use super::runtime_stats::RuntimeStats;
use crate::store::{Key, Table};
use crate::tuples::{Rank, Ranks};
use jiff::Timestamp;
use space_model::spec::Needs;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

/// The running totals of jobs and values up to and including a page, and a hash of that page.
pub struct Extent {
    pub jobs: u64,
    pub values: u64,
    pub digest: [u64; 2],
    /// See [`super::PageInfo::first_value`].
    pub first_value: u64,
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

    /// Its jobs, grouped by their requirements.
    pub needs: Vec<(Arc<Needs>, Ranks)>,
    pub longest_value: usize,
    pub unfinished: u64,
    /// Its attempts that are under way. They are counted only if it has a limit on them.
    pub attempts: u64,
    /// The size of its descriptions and results.
    pub bytes: u64,
    /// When retention purges it.
    pub expires: Option<Duration>,
    pub reopenings: Vec<Reopening>,
    /// The union of the jobs in `reopenings`.
    pub reopened: Ranks,
    pub purged: Purged,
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

            needs: Vec::new(),
            longest_value: 0,
            unfinished: 0,
            attempts: 0,
            bytes: 0,
            expires: None,
            reopenings: Vec::new(),
            reopened: Ranks::new(),
            purged: Purged::default(),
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

    pub fn first_rank(&self) -> Rank {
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

    pub fn whole(&self) -> Selection {
        Selection { batch: self.id, ranks: self.ranks(), is_open: self.is_open() }
    }

    /// Whether any of its jobs asks for reuse.
    pub fn reuses(&self) -> bool {
        self.needs.iter().any(|(needs, _)| needs.reuse)
    }

    pub fn is_open(&self) -> bool {
        self.header.opening.is_some_and(|opening| !opening.is_closed)
    }

    /// Whether all its jobs are DONE, and no more can come.
    pub fn is_finished(&self) -> bool {
        self.unfinished == 0 && !self.is_open()
    }

    /// How many more attempts its limit on running jobs allows.
    pub fn room(&self) -> u64 {
        self.header.max_running.map_or(u64::MAX, |most| most.saturating_sub(self.attempts))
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

    pub fn deadline(&self) -> Option<Timestamp> {
        self.header.target.as_ref()?.deadline
    }

    pub fn workflow(&self) -> Option<&Graph> {
        self.graph.as_deref().filter(|graph| graph.is_workflow)
    }

    /// Whether its jobs may have to wait for others.
    pub fn has_dependencies(&self) -> bool {
        self.graph.as_ref().is_some_and(|graph| !graph.steps.is_empty())
    }

    pub fn step_at(&self, rank: Rank) -> Option<&Step> {
        self.workflow()?.step_at(rank)
    }

    /// Whether this job is the placeholder of a step that has not fanned out yet.
    pub fn awaits_listing(&self, rank: Rank) -> bool {
        self.step_at(rank).is_some_and(|step| !step.is_listed)
    }

    pub fn step_name(&self, rank: Rank) -> Option<&str> {
        self.step_at(rank).map(|step| &*step.node.name)
    }

    /// The jobs that are assumed to be like this one: those of its step, or else of its batch.
    pub fn similar_jobs(&self, rank: Rank) -> RangeInclusive<Rank> {
        match self.workflow() {
            Some(graph) => graph.step_at(rank).map_or(rank..=rank, |step| step.vertex.jobs.clone()),
            None => self.ranks(),
        }
    }

    /// The statistics of this job's step, or else of its batch.
    pub fn runtime_stats(&self, rank: Rank) -> &RuntimeStats {
        self.step_at(rank).map_or(&self.runtime_stats, |step| &step.runtime_stats)
    }

    pub fn runtime_stats_mut(&mut self, rank: Rank) -> &mut RuntimeStats {
        let graph = self.graph.as_deref_mut().filter(|graph| graph.is_workflow);
        let step =
            graph.and_then(|graph| graph.step_number(rank).map(|number| &mut graph.steps[number as usize]));
        step.map_or(&mut self.runtime_stats, |step| &mut step.runtime_stats)
    }

    /// The exception that a job must end with to succeed.
    pub fn must_raise(&self, rank: Rank) -> Option<&str> {
        self.step_at(rank)?.node.must_raise.as_deref()
    }
}

/// The published batches. Dereferences to a map by id.
#[derive(Default)]
pub struct Batches {
    by_id: BTreeMap<u64, Batch>,
    by_first_rank: BTreeMap<Rank, u64>,
    /// The owner, name and id of each batch that has a name.
    by_name: BTreeSet<(String, String, u64)>,
    /// How many have a limit on running jobs.
    limited: usize,
}

fn name_entry(batch: &Batch) -> Option<(String, String, u64)> {
    Some((batch.header.owner.clone(), batch.header.name.clone()?, batch.id))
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
        self.by_name.extend(name_entry(&batch));
        self.limited += usize::from(batch.header.max_running.is_some());
        self.by_id.insert(batch.id, batch);
    }

    pub fn remove(&mut self, id: &u64) -> Option<Batch> {
        let batch = self.by_id.remove(id)?;
        self.by_first_rank.remove(&batch.first_rank());
        name_entry(&batch).map(|entry| self.by_name.remove(&entry));
        self.limited -= usize::from(batch.header.max_running.is_some());
        Some(batch)
    }

    /// The owner's latest batch of this name.
    pub fn named(&self, owner: &str, name: &str) -> Option<u64> {
        self.all_named(owner, name).next_back()
    }

    /// The owner's batches of this name, oldest first.
    pub fn all_named(&self, owner: &str, name: &str) -> impl DoubleEndedIterator<Item = u64> + use<'_> {
        let entry = |id| (owner.to_owned(), name.to_owned(), id);
        self.by_name.range(entry(0)..=entry(u64::MAX)).map(|(.., id)| *id)
    }

    /// The batch of this job, if it has a limit on running jobs.
    pub fn limited_at(&mut self, rank: Rank) -> Option<&mut Batch> {
        (self.limited > 0).then(|| self.at_mut(rank))?.filter(|batch| batch.header.max_running.is_some())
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
