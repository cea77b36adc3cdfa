//! The in-memory state of a batch.

use super::graph::Graph;
use super::graph::Step;
use super::header::Header;
use super::records::{Bulk, Purged, Reopening};
use super::runtime_stats::RuntimeStats;
use super::sparse::{SharedDefault, Sparse};
use super::{Selection, run};
use crate::store::{Key, Table};
use crate::tuples::{Rank, Ranks};
use jiff::Timestamp;
use smallvec::SmallVec;
use space_model::spec::Needs;
use space_model::workflow::Keep;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, LazyLock};

/// The running totals of jobs and values up to and including a page, and a hash of that page.
pub struct Extent {
    pub jobs: u64,
    pub values: u64,
    pub digest: [u64; 2],
    /// See [`super::PageInfo::first_value`].
    pub first_value: u64,
}

/// A space may hold millions of batches with one job each, so this is kept to 256 bytes.
pub struct Batch {
    pub id: u64,
    pub header: Header,
    pub extents: SmallVec<[Extent; 1]>,
    /// The position of the latest result.
    pub results: u64,
    pub unfinished: u64,
    /// The size of its descriptions and results.
    pub bytes: u64,
    /// Batches of one task type share these until something is learned.
    pub runtime_stats: Arc<RuntimeStats>,
    pub graph: Option<Box<Graph>>,
    /// If it has a single job, what that requires. It is dropped once the job is DONE, unless it is needed for reuse.
    pub(super) single_needs: Option<Arc<Needs>>,
    /// Its key among the finished batches of `Retention`, while it is one of them.
    pub retained_since: i64,
    pub details: Sparse<Details>,
}

/// What a batch of a single job usually does not have.
#[derive(Default)]
pub struct Details {
    /// Its jobs, grouped by their requirements.
    pub(super) needs: Vec<(Arc<Needs>, Ranks)>,
    /// Groups of jobs that ended together, keyed by the position of the group's first result.
    pub bulks: BTreeMap<u64, Bulk>,
    /// The budget that is set aside for running attempts, in millionths of the unit of cost.
    pub pledged: i128,
    pub longest_value: usize,
    /// Its attempts that are under way. They are counted only if it has a limit on them.
    pub attempts: u64,
    pub reopenings: Vec<Reopening>,
    /// The union of the jobs in `reopenings`.
    pub reopened: Ranks,
    pub purged: Purged,
}

impl SharedDefault for Details {
    fn shared_default() -> &'static Self {
        static EMPTY: LazyLock<Details> = LazyLock::new(Details::default);
        &EMPTY
    }
}

impl Batch {
    pub fn new(id: u64, header: Header) -> Self {
        Self {
            id,
            header,
            extents: SmallVec::new(),
            results: 0,
            unfinished: 0,
            bytes: 0,
            runtime_stats: Arc::default(),
            graph: None,
            single_needs: None,
            retained_since: 0,
            details: Sparse::default(),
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
        self.header.first_rank.map_or(1, Rank::from)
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
        self.single_needs
            .iter()
            .chain(self.details.needs.iter().map(|(needs, _)| needs))
            .any(|needs| needs.reuse)
    }

    pub fn is_open(&self) -> bool {
        self.header.rare.opening.is_some_and(|opening| !opening.is_closed)
    }

    /// Whether all its jobs are DONE, and no more can come.
    pub fn is_finished(&self) -> bool {
        self.unfinished == 0 && !self.is_open()
    }

    /// How many more attempts its limit on running jobs allows.
    pub fn room(&self) -> u64 {
        self.header.rare.max_running.map_or(u64::MAX, |most| most.saturating_sub(self.details.attempts))
    }

    /// Whether it has one job, and can get no more.
    pub fn is_single(&self) -> bool {
        self.count() == 1 && self.header.rare.uploaded_pages.is_none()
    }

    /// Its jobs, grouped by their requirements. DONE jobs may be left out.
    pub fn needs(&self) -> impl Iterator<Item = (&Arc<Needs>, Cow<'_, Ranks>)> {
        let single = self.single_needs.iter().map(|needs| (needs, Cow::Owned(run(self.ranks()))));
        single.chain(self.details.needs.iter().map(|(needs, ranks)| (needs, Cow::Borrowed(ranks))))
    }

    pub fn needs_of(&self, rank: Rank) -> Option<&Arc<Needs>> {
        let group = || self.details.needs.iter().find(|(_, ranks)| ranks.contains(rank));
        self.single_needs.as_ref().or_else(|| group().map(|(needs, _)| needs))
    }

    pub fn set_needs(&mut self, groups: impl IntoIterator<Item = (Arc<Needs>, Ranks)>) {
        match self.is_single() {
            true => self.single_needs = groups.into_iter().next().map(|(needs, _)| needs),
            false => self.details.needs = groups.into_iter().collect(),
        }
    }

    pub fn add_needs(&mut self, needs: Arc<Needs>, ranks: Ranks) {
        if self.is_single() {
            return self.single_needs = Some(needs);
        }
        match self.details.needs.iter_mut().find(|(known, _)| *known == needs) {
            Some((_, group)) => *group |= ranks,
            None => self.details.needs.push((needs, ranks)),
        }
    }

    /// The reopenings that include this job, skipping the batch's first `first` reopenings.
    pub fn reopenings_of(&self, rank: Rank, first: usize) -> impl Iterator<Item = &Reopening> {
        let all = self
            .details
            .reopenings
            .get(first..)
            .filter(|_| self.details.reopened.contains(rank))
            .unwrap_or_default();
        all.iter().filter(move |reopening| reopening.ranks.contains(rank))
    }

    /// Whether the job was asked to run again after its result at this position.
    pub fn is_outdated(&self, rank: Rank, position: u64) -> bool {
        let later = self.details.reopenings.partition_point(|reopening| reopening.position < position);
        self.reopenings_of(rank, later).next().is_some()
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.header.rare.target.as_ref()?.deadline
    }

    pub fn workflow(&self) -> Option<&Graph> {
        self.graph.as_deref().filter(|graph| graph.is_workflow)
    }

    /// Its workflow, if a step of that keeps files at sites.
    pub fn keeping(&self) -> Option<&Graph> {
        self.graph.as_deref().filter(|graph| graph.keeps)
    }

    /// Whether this job's files may stay at its site.
    pub fn keeps(&self, rank: Rank) -> bool {
        self.keeping().and_then(|graph| graph.step_at(rank)).is_some_and(|step| step.node.keep == Keep::Site)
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
        step.map_or_else(|| Arc::make_mut(&mut self.runtime_stats), |step| &mut step.runtime_stats)
    }

    /// The exception that a job must end with to succeed.
    pub fn must_raise(&self, rank: Rank) -> Option<&str> {
        self.step_at(rank)?.node.must_raise.as_deref()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_batch_fits_into_256_bytes() {
        assert!(size_of::<super::Batch>() <= 256, "{}", size_of::<super::Batch>());
    }
}
