//! The job rules, on top of the space's ranks, leases, waiters and log.
//!
//! A batch is a run of consecutive ranks, so a job that nobody has touched costs a few bits.

mod batch;
mod exchange;
mod lifecycle;
mod locality;
mod queries;
mod ready;
mod records;
mod sets;
mod takers;
mod upload;
mod view;

pub use exchange::Heard;
pub use queries::{Filter, Order};
pub use upload::{PreparedPage, Upload};
pub use view::JobView;

use crate::error::{Result, damaged, refuse};
use crate::space::{Rank, Ranks, Space, Token};
use crate::store::{Key, Table, Tx};
use batch::{Batch, Pages};
use records::{Bulk, Done, Holding, Live};
use space_model::id::Id;
use space_model::job::Status;
use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;
use std::time::Duration;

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

pub struct Jobs {
    /// How long a taker's leases outlive its last exchange.
    lease: Duration,
    batches: BTreeMap<u64, Batch>,
    drafts: upload::Drafts,
    by_first_rank: BTreeMap<Rank, u64>,
    by_key: HashMap<(String, String), u64>,
    latest: HashMap<String, u64>,
    pages: Pages,
    sets: sets::Sets,
    ready: ready::Ready,
    /// Jobs that have been touched and are not DONE.
    live: BTreeMap<Rank, Live>,
    takers: takers::Takers,
    /// Topics to wake.
    pub signals: Vec<RangeInclusive<Topic>>,
}

impl Jobs {
    pub fn load(tx: &Tx<'_>, space: &mut Space, lease: Duration) -> Result<Self> {
        let mut jobs = Self {
            lease,
            batches: BTreeMap::new(),
            drafts: upload::Drafts::default(),
            by_first_rank: BTreeMap::new(),
            by_key: HashMap::new(),
            latest: HashMap::new(),
            pages: Pages::new(),
            sets: sets::Sets::default(),
            ready: ready::Ready::default(),
            live: BTreeMap::new(),
            takers: takers::Takers::default(),
            signals: Vec::new(),
        };
        jobs.load_batches(tx)?;
        jobs.load_finished(tx, space)?;
        jobs.load_live(tx, space)?;
        let taken = jobs.sets.with(Status::Done) | jobs.sets.with(Status::Submitted);
        jobs.ready.remove_all(&taken);
        Ok(jobs)
    }

    fn load_finished(&mut self, tx: &Tx<'_>, space: &mut Space) -> Result<()> {
        let store = tx.committed();
        store.each(&records::partition(Status::Done), |key, Done(position, outcome, taker): Done| {
            let rank = key.part(1)?;
            self.sets.finish(rank, outcome, taker.as_deref());
            let batch = self.batch_of_mut(rank)?;
            batch.results = batch.results.max(position);
            Ok(())
        })?;
        store.each(&Key::new(Table::Bulk), |key, bulk: Bulk| {
            self.sets.finish_all(&bulk.ranks, bulk.outcome);
            let batch =
                self.batches.get_mut(&key.part(0)?).ok_or_else(|| damaged("a result has no batch"))?;
            batch.results = batch.results.max(key.part(1)? + bulk.ranks.len() - 1);
            batch.bulks.insert(key.part(1)?, bulk);
            Ok(())
        })?;
        store.each(&Key::new(Table::Hidden), |key, lease: records::Hidden| {
            let rank = key.part(0)?;
            self.sets.hidden.insert(rank);
            lease
                .into_iter()
                .for_each(|(secret, term)| space.leases.grant_alone(Token { rank, secret }, term, tx.now));
            Ok(())
        })
    }

    fn load_live(&mut self, tx: &Tx<'_>, space: &mut Space) -> Result<()> {
        for status in [Status::New, Status::Submitted] {
            tx.committed().each(&records::partition(status), |key, live: Live| {
                let token = Token { rank: key.part(1)?, secret: live.secret };
                match &live.holding {
                    Some(Holding::Alone(term)) => space.leases.grant_alone(token, *term, tx.now),
                    Some(Holding::Incarnation(incarnation)) => {
                        let holder = self.takers.join(
                            live.taker().unwrap_or_default(),
                            incarnation,
                            self.lease,
                            tx.now,
                            &mut space.leases,
                        );
                        space.leases.grant(token, holder);
                        self.takers.hold(holder, token, takers::Held::default());
                    }
                    None => {}
                }
                if let Some(taker) = live.taker() {
                    self.sets.submit(token.rank, taker, live.started);
                }
                self.live.insert(token.rank, live);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// The batch that a rank lies in, if it is a job's.
    fn find_batch(&self, rank: Rank) -> Option<&Batch> {
        let (_, id) = self.by_first_rank.range(..=rank).next_back()?;
        self.batches.get(id).filter(|batch| batch.ranks().contains(&rank))
    }

    fn batch_of(&self, rank: Rank) -> Result<&Batch> {
        self.find_batch(rank).ok_or_else(|| damaged("a job has no batch"))
    }

    fn batch_of_mut(&mut self, rank: Rank) -> Result<&mut Batch> {
        let id = self.batch_of(rank)?.id;
        self.batches.get_mut(&id).ok_or_else(|| damaged("a job has no batch"))
    }

    fn batch(&self, id: u64) -> Result<&Batch> {
        match self.batches.get(&id) {
            Some(batch) => Ok(batch),
            None => refuse!(NotFound, "there is no batch {id}; `space status` lists the batches"),
        }
    }

    pub fn status(&self, rank: Rank) -> Option<Status> {
        self.sets.status(rank)
    }

    /// Whether templates see this job.
    pub fn is_visible(&self, rank: Rank) -> bool {
        self.status(rank).is_some() && !self.sets.hidden.contains(rank)
    }

    /// All jobs, and those of them that templates see.
    pub fn counts(&self) -> (u64, u64) {
        let all = Status::ALL.iter().map(|status| self.sets.with(*status).len()).sum();
        (all, all - self.sets.hidden.len())
    }

    pub fn select(&self, tx: &Tx<'_>, caller: &str, id: &Id) -> Result<Selection> {
        let whole = |id| self.batch(id).map(|batch| Selection { batch: id, ranks: batch.ranks() });
        let part = |id, first: u64, last: u64| {
            let batch = self.batch(id)?;
            if first == 0 || first > batch.count() {
                refuse!(NotFound, "there is no job {id}.{first}; batch {id} has {} jobs", batch.count());
            }
            Ok(Selection { batch: id, ranks: batch.rank(first)..=batch.rank(last.min(batch.count())) })
        };
        match id {
            Id::Batch(batch) => whole(*batch),
            Id::Job(batch, index) => part(*batch, *index, *index),
            Id::Range(batch, indexes) => part(*batch, *indexes.start(), *indexes.end()),
            Id::Last => match self.latest.get(caller) {
                Some(batch) => whole(*batch),
                None => refuse!(NotFound, "there is no last batch, since you have submitted none"),
            },
            _ => match tx.get::<Rank>(&records::name_key(&id.to_string()))? {
                Some(rank) => Ok(Selection { batch: self.batch_of(rank)?.id, ranks: rank..=rank }),
                None => refuse!(NotFound, "there is no job with the JobID \"{id}\""),
            },
        }
    }
}

/// The members of a set within a range, in order.
fn within(set: &Ranks, range: RangeInclusive<Rank>) -> impl Iterator<Item = Rank> {
    let mut ranks = set.iter();
    ranks.advance_to(*range.start());
    ranks.take_while(move |rank| rank <= range.end())
}

fn run(range: RangeInclusive<Rank>) -> Ranks {
    let mut ranks = Ranks::new();
    if !range.is_empty() {
        ranks.insert_range(range);
    }
    ranks
}
