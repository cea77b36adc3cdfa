//! Holds the one table of jobs that all parts share: batches, the sets of jobs by Status, the ready queues, and the records of
//! jobs that have had an attempt. It answers questions about jobs.
//!
//! A batch is a range of consecutive ranks, so an untouched job (one with no attempt yet) costs a few bits.

mod batch;
mod batches;
mod blame;
mod candidates;
mod graph;
mod header;
mod ids;
mod index;
mod kept;
mod lists;
mod live;
mod pages;
mod peaks;
mod prepared_page;
mod quotas;
mod ready;
mod records;
mod runtime_stats;
mod sets;
mod sizes;
mod space_limits;
mod sparse;
mod step_order;
mod utilisation;
mod view;

pub use batch::{Batch, Extent};
pub use graph::{
    Condition, Dependency, Graph, GraphPosition, NO_JOBS, State, Step, Tally, Vertex, VertexId, WHOLE,
};
pub use header::{Header, Opening, RareFields, Target, Wait};
pub use kept::{Kept, KeptFiles};
pub use lists::{Filter, Order, ResultPage};
pub use live::{Booking, Charge, Doubted, Holding, Live, RetryState, Run, STRAGGLING};
pub use pages::{Description, StoredPage, page_key};
pub use prepared_page::{PageInfo, PreparedPage};
pub use ready::QueueKey;
pub use records::{
    BY_BATCH, Bulk, Checkpoint, Done, FEW, Finished, Hidden, Keyed, Note, Purged, Redo, Reopening, Reusable,
    ReuseKey, attempt_key, checkpoint_key, hidden_key, job_key, kept_attempts, name_key, partition,
    record_attempt, result_key, reuse_key,
};
pub use runtime_stats::{RuntimeStats, task_name};
pub use sizes::{Home, JobSize, LARGE, LargeInput, SizedJobs, start_of};
pub use space_limits::SpaceLimits;
pub use sparse::Sparse;
pub use view::JobView;

use crate::error::{Error, Kind, Result, damaged};
use crate::files::Grants;
use crate::store::Tx;
use crate::tuples::{Rank, Ranks};
use batches::Batches;
use pages::Pages;
use ready::Ready;
use sets::Sets;
use space_model::job::Status;
use space_model::wire::Quotas;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

pub const UNFINISHED: [Status; 3] = [Status::Waiting, Status::New, Status::Submitted];

/// Consecutive jobs of one batch.
#[derive(Debug, Clone)]
pub struct Selection {
    pub batch: u64,
    pub ranks: RangeInclusive<Rank>,
    /// The ID also stands for jobs that may yet be appended.
    pub is_open: bool,
}

#[derive(Default)]
pub struct JobTable {
    pub batches: Batches,
    pub sets: Sets,
    pub ready: Ready,
    /// Jobs that have had an attempt and are not DONE.
    pub live: BTreeMap<Rank, Box<Live>>,
    pub timers: BTreeSet<(Duration, Rank)>,
    /// DONE jobs that were taken under a lease, each with the lease's secret.
    pub done_leases: BTreeMap<Rank, u64>,
    /// The id of each owner's latest batch.
    pub latest: HashMap<String, u64>,
    /// The batches and drafts that have an idempotency key, by owner and key.
    pub by_key: HashMap<(String, String), u64>,
    pub quotas: Arc<Quotas>,
    pub space_limits: SpaceLimits,
    pub grants: Grants,
    pub sizes: sizes::Sizes,
    pub kept: KeptFiles,
    /// The bytes of each owner's descriptions and results.
    stored: HashMap<String, u64>,
    /// The owners whose jobs were held back by a quota at the end of the last round.
    held_back: BTreeSet<Arc<str>>,
    /// The batches that have reached their limit on running jobs since the quotas were last reviewed, or were at it then.
    full: BTreeSet<u64>,
    /// This is only a cache, so reading a job needs no mutable table.
    pages: RefCell<Pages>,
}

impl JobTable {
    /// A table without jobs. `Jobs::load` fills it.
    pub fn new(grants: Grants, space_limits: SpaceLimits) -> Self {
        Self { grants, space_limits, ..Self::default() }
    }

    /// The batch that contains this rank, or None if the rank is not a job's.
    pub fn find_batch(&self, rank: Rank) -> Option<&Batch> {
        self.batches.at(rank)
    }

    pub fn batch_of(&self, rank: Rank) -> Result<&Batch> {
        self.find_batch(rank).ok_or_else(|| damaged("a job has no batch"))
    }

    pub fn batch_of_mut(&mut self, rank: Rank) -> Result<&mut Batch> {
        self.batches.at_mut(rank).ok_or_else(|| damaged("a job has no batch"))
    }

    pub fn batch_mut(&mut self, id: u64) -> Result<&mut Batch> {
        self.batches.get_mut(&id).ok_or_else(|| damaged("a record has no batch"))
    }

    pub fn batch(&self, id: u64) -> Result<&Batch> {
        self.batches.get(&id).ok_or_else(|| no_batch(id))
    }

    pub fn runtime_stats(&self, rank: Rank) -> Option<&RuntimeStats> {
        self.find_batch(rank).map(|batch| batch.runtime_stats(rank))
    }

    pub fn describe(&self, tx: &Tx<'_>, rank: Rank, course: Option<&RetryState>) -> Result<Description> {
        self.pages.borrow_mut().describe(tx, self.batch_of(rank)?, rank, course)
    }

    pub fn descriptions(&self, tx: &Tx<'_>, batch: &Batch) -> Result<Vec<space_model::spec::JobSpec>> {
        self.pages.borrow_mut().descriptions(tx, batch)
    }

    pub fn owner(&self, rank: Rank) -> Option<&str> {
        self.find_batch(rank).map(|batch| batch.header.owner.as_str())
    }

    pub fn status(&self, rank: Rank) -> Option<Status> {
        self.sets.status(rank)
    }

    /// Whether templates can match this job.
    pub fn is_visible(&self, rank: Rank) -> bool {
        self.status(rank).is_some() && !self.sets.hidden.contains(rank)
    }

    /// Counts the jobs of one owner or of all: the total, and those that templates can match.
    pub fn counts(&self, only: Option<&str>) -> (u64, u64) {
        let sets = self.sets.owners().filter(|owner| only.is_none_or(|only| only == *owner));
        let sets = sets.filter_map(|owner| self.sets.of(owner));
        sets.fold((0, 0), |(all, seen), ranks| {
            (all + ranks.len(), seen + ranks.difference_len(&self.sets.hidden))
        })
    }

    /// Counts the jobs of one owner or of all, by Status.
    pub fn depths(&self, only: Option<&str>) -> [u64; 4] {
        Status::ALL.map(|status| self.sets.with(status)).map(|all| match only {
            Some(owner) => self.sets.of(owner).map_or(0, |own| own.intersection_len(all)),
            None => all.len(),
        })
    }

    /// The records of a batch's jobs. A batch may have no jobs, and a map panics on the inverted range that `ranks` gives then.
    pub fn live_in(&self, batch: &Batch) -> impl Iterator<Item = (&Rank, &Box<Live>)> + use<'_> {
        self.live.range(batch.first_rank()..batch.rank(batch.count() + 1))
    }

    pub fn unfinished(&self, ranks: &Ranks) -> Ranks {
        UNFINISHED.into_iter().fold(Ranks::new(), |all, status| all | (ranks & self.sets.with(status)))
    }

    /// The last selected job that is not DONE. Waiting for that one wakes a waiter least often.
    pub fn last_unfinished(&self, selection: &Selection) -> Option<Rank> {
        let last = |set: &Ranks| set.select(set.rank(*selection.ranks.end()).checked_sub(1)?);
        let unfinished = UNFINISHED.into_iter().filter_map(|status| last(self.sets.with(status)));
        unfinished.max().filter(|rank| selection.ranks.contains(rank))
    }

    /// The job to wait for until a selection is done. In an open batch that may be the next job to come, whose waiters are also
    /// woken when the batch is closed.
    pub fn awaited(&self, selection: &Selection) -> Option<Rank> {
        self.last_unfinished(selection).or(selection.is_open.then(|| selection.ranks.end() + 1))
    }
}

fn no_batch(id: u64) -> Error {
    Kind::NotFound
        .because(format!("there is no batch {id}, or it was purged; `space status` lists the batches"))
}

/// The members of a set within a range, in order.
pub fn within(set: &Ranks, range: RangeInclusive<Rank>) -> impl Iterator<Item = Rank> {
    let mut ranks = set.iter();
    ranks.advance_to(*range.start());
    ranks.take_while(move |rank| rank <= range.end())
}

pub fn count(set: &Ranks, range: &RangeInclusive<Rank>) -> u64 {
    if range.is_empty() { 0 } else { set.range_cardinality(range.clone()) }
}

pub fn run(range: RangeInclusive<Rank>) -> Ranks {
    let mut ranks = Ranks::new();
    if !range.is_empty() {
        ranks.insert_range(range);
    }
    ranks
}
