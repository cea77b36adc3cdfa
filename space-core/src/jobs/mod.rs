//! The state and rules of jobs, built on the space's ranks, leases, waiters and log.
//!
//! A batch is a range of consecutive ranks, so an untouched job (one with no attempt yet) costs a few bits.
//!
//! The files here hold the jobs' state. The folders follow a job's life: `intake` publishes it, `graph` tracks its
//! dependencies, `scheduler` gives it to one of the `takers`, and `attempts` follows it to its result. `control`
//! has what its owner can do to it, and `views` and `history` report on it.

mod attempts;
mod audit;
mod batch;
mod control;
mod graph;
mod history;
mod ids;
mod intake;
mod load;
mod pages;
mod quotas;
mod ready;
mod records;
mod salvage;
mod scheduler;
mod sets;
mod takers;
mod views;
mod webhook_outbox;

pub use graph::{IoKind, IoResult, IoTask};
pub use history::Wanted;
pub use intake::{PreparedPage, Upload};
pub use salvage::{fail_jobs_without_outputs, repair_batches};
pub use scheduler::{LargeInput, Walk};
pub use takers::ReportOutcome;
pub use views::{BatchFilter, Filter, JobView, Order, ResultPage};
pub use webhook_outbox::{Failure, PendingWebhook};

use crate::error::{Error, Kind, Result, damaged};
use crate::files::Grants;
use crate::meters::Meters;
use crate::schedule::{Estimates, Policy, Shares, UsageTable};
use crate::space::{Rank, Ranks, Space};
use crate::store::Tx;
use batch::{Batch, Batches};
use pages::Pages;
use records::Live;
use space_model::job::Status;
use space_model::wire::Quotas;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

/// The most timers and expired batches that one round handles.
const PER_ROUND: usize = 256;
/// The setting with the name of the space's policy.
const POLICY: &str = "policy";
const UNFINISHED: [Status; 3] = [Status::Waiting, Status::New, Status::Submitted];

/// The timeouts that the operator can set.
#[derive(Debug, Clone, Copy)]
pub struct Timeouts {
    /// How long a taker's leases outlive its last exchange.
    pub lease: Duration,
    /// The failure detector's targets: the time to suspect a dead taker, and the mean time between false suspicions.
    pub detection: Duration,
    pub between_mistakes: Duration,
    /// How long a batch is kept after its last job has finished.
    pub retain: Option<Duration>,
}

impl Default for Timeouts {
    fn default() -> Self {
        let [lease, detection, between_mistakes] = [120, 30, 3600].map(Duration::from_secs);
        Self { lease, detection, between_mistakes, retain: None }
    }
}

/// What a parked request can wait for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    /// This job is DONE.
    Job(Rank),
    /// This batch has another result.
    Results(u64),
    /// The log has another event.
    Log,
}

/// Consecutive jobs of one batch.
#[derive(Debug, Clone)]
pub struct Selection {
    pub batch: u64,
    pub ranks: RangeInclusive<Rank>,
}

#[derive(Default)]
pub struct Jobs {
    pub terms: Timeouts,
    pub quotas: Arc<Quotas>,
    pub grants: Grants,
    pub policy: &'static dyn Policy,
    pub usage_table: UsageTable,
    pub meters: Arc<Meters>,
    pub webhook_outbox: webhook_outbox::WebhookOutbox,
    trends: history::Trends,
    estimates: Estimates,
    shares: Shares,
    /// Unfinished batches with a deadline or a budget, by when they are next planned.
    plans_due: BTreeSet<(Duration, u64)>,
    /// Batches whose stored cost is out of date.
    unsaved_costs: BTreeSet<u64>,
    /// The bytes of each owner's descriptions and results.
    stored: HashMap<String, u64>,
    /// The owners whose jobs were held back by a quota at the end of the last round.
    held_back: BTreeSet<Arc<str>>,
    batches: Batches,
    drafts: intake::Drafts,
    by_key: HashMap<(String, String), u64>,
    latest: HashMap<String, u64>,
    pages: Pages,
    sets: sets::Sets,
    ready: ready::Ready,
    pub reviews: graph::Reviews,
    /// Jobs that have had an attempt and are not DONE.
    live: BTreeMap<Rank, Box<Live>>,
    timers: BTreeSet<(Duration, Rank)>,
    /// DONE jobs that were taken under a lease, each with the lease's secret.
    done_leases: BTreeMap<Rank, u64>,
    takers: takers::Takers,
    /// Finished batches, ordered by the end of their retention.
    expiring: BTreeSet<(Duration, u64)>,
    erasures: BTreeMap<u64, control::Erasure>,
    /// Batches with purged jobs whose records are not deleted yet.
    untidy: BTreeSet<u64>,
    /// Set when deleted records may have held the last reference to a file.
    pub has_garbage: bool,
    /// The topics whose parked requests are to be woken.
    pub signals: Vec<RangeInclusive<Topic>>,
}

impl Jobs {
    /// When [`Self::tick`] next has something to do.
    pub fn next_tick(&self) -> Option<Duration> {
        let timers = [self.timers.first(), self.expiring.first(), self.plans_due.first()]
            .into_iter()
            .flatten()
            .map(|(due, _)| *due);
        let is_idle = self.is_cleanup_done() && self.reviews.is_idle();
        timers.chain(self.next_draft_deadline()).chain((!is_idle).then_some(Duration::ZERO)).min()
    }

    /// Does the work that is due, such as timers, retention and cleanup. It must run before anything else in its
    /// round changes a job.
    pub fn tick(&mut self, tx: &mut Tx<'_>, space: &mut Space) -> Result<()> {
        self.note_trends(tx, &space.log)?;
        self.clean_up(tx)?;
        self.reviews.begin_round();
        self.drop_stale_draft(tx)?;
        self.review_plans(tx.now);
        let now = tx.now.monotonic;
        let due = |timers: &BTreeSet<(Duration, u64)>| {
            timers.first().filter(|(due, _)| *due <= now).map(|(_, which)| *which)
        };
        for _ in 0..PER_ROUND {
            match (due(&self.timers), due(&self.expiring)) {
                (Some(rank), _) => self.wake(tx, space, rank)?,
                (None, Some(batch)) => self.expire(tx, space, batch)?,
                (None, None) => break,
            }
        }
        Ok(())
    }

    pub fn set_policy(&mut self, tx: &mut Tx<'_>, policy: &'static dyn Policy) -> Result<()> {
        (self.policy, self.ready.changed) = (policy, true);
        tx.set(POLICY, &policy.name())
    }

    /// The batch that contains this rank, or None if the rank is not a job's.
    fn find_batch(&self, rank: Rank) -> Option<&Batch> {
        self.batches.at(rank)
    }

    fn batch_of(&self, rank: Rank) -> Result<&Batch> {
        self.find_batch(rank).ok_or_else(|| damaged("a job has no batch"))
    }

    fn batch_of_mut(&mut self, rank: Rank) -> Result<&mut Batch> {
        self.batches.at_mut(rank).ok_or_else(|| damaged("a job has no batch"))
    }

    fn batch_mut(&mut self, id: u64) -> Result<&mut Batch> {
        self.batches.get_mut(&id).ok_or_else(|| damaged("a record has no batch"))
    }

    fn batch(&self, id: u64) -> Result<&Batch> {
        self.batches.get(&id).ok_or_else(|| no_batch(id))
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
}

fn no_batch(id: u64) -> Error {
    Kind::NotFound
        .because(format!("there is no batch {id}, or it was purged; `space status` lists the batches"))
}

/// The members of a set within a range, in order.
fn within(set: &Ranks, range: RangeInclusive<Rank>) -> impl Iterator<Item = Rank> {
    let mut ranks = set.iter();
    ranks.advance_to(*range.start());
    ranks.take_while(move |rank| rank <= range.end())
}

fn count(set: &Ranks, range: &RangeInclusive<Rank>) -> u64 {
    if range.is_empty() { 0 } else { set.range_cardinality(range.clone()) }
}

fn run(range: RangeInclusive<Rank>) -> Ranks {
    let mut ranks = Ranks::new();
    if !range.is_empty() {
        ranks.insert_range(range);
    }
    ranks
}
