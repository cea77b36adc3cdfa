//! Lists jobs and results, a page at a time.

use super::view::JobView;
use super::{JobTable, Selection, within};
use crate::effect::Topic;
use crate::error::{Result, refuse};
use crate::store::Tx;
use crate::tuples::{Rank, Ranks};
use jiff::Timestamp;
use space_model::job::{JobInfo, Outcome, Status};
use space_model::limits;
use std::borrow::Cow;

/// The most result positions that one page examines, since most of them may have been purged.
const PASSED_OVER: u64 = 10_000;

/// The most jobs that one page of a search examines.
const SEARCHED: usize = 4_000;

#[derive(Debug, Clone, Default)]
pub struct Filter {
    pub status: Option<Status>,
    pub outcome: Option<Outcome>,
    pub taker: Option<String>,
    /// Lower-case text to find in a job's id, name, step or values.
    pub search: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Finishing,
    /// By index, up to the first job that is not DONE.
    Index,
}

/// A page of results, and what to wait for if it is empty and not complete.
#[derive(Debug, Clone)]
pub struct ResultPage {
    pub jobs: Vec<JobView>,
    /// The cursor after each job, and after the whole page. Purged jobs leave gaps.
    pub cursors: Vec<u64>,
    pub cursor: u64,
    pub complete: bool,
    pub topic: Topic,
    /// When the batch was created.
    pub created: Timestamp,
    /// When the space was last restored from a backup, if that voids cursors of this kind.
    pub restored: Option<Timestamp>,
}

impl Selection {
    /// The number of its jobs, purged ones included.
    pub fn size(&self) -> u64 {
        (self.ranks.end() + 1).saturating_sub(*self.ranks.start())
    }
}

fn mentions(job: &JobInfo, text: &str) -> bool {
    let values = job.values.iter().map(|(name, value)| format!("{name}={value}"));
    let names = job.name.iter().chain(&job.step).chain([&job.id]).cloned();
    names.chain(values).any(|own| own.to_lowercase().contains(text))
}

impl JobTable {
    /// A page of jobs in rank order, and the id of the job after which the next page starts.
    pub fn list(
        &self,
        tx: &Tx<'_>,
        (only, selection): (Option<&str>, Option<Selection>),
        filter: &Filter,
        after: Option<Rank>,
        max: usize,
    ) -> Result<(Vec<JobView>, Option<String>)> {
        let (first, last) = selection.map_or((0, Rank::MAX), |selection| selection.ranks.into_inner());
        let range = after.map_or(first, |after| first.max(after + 1))..=last;
        let sets = match (filter.status, filter.outcome) {
            (None | Some(Status::Done), Some(outcome)) => vec![self.sets.ended(outcome)],
            (Some(_), Some(_)) => vec![],
            (Some(status), None) => vec![self.sets.with(status)],
            (None, None) => Status::ALL.map(|status| self.sets.with(status)).into(),
        };
        let (none, on) = (Ranks::new(), filter.taker.as_ref().map(|taker| self.sets.on(taker)));
        let bounds =
            only.map(|owner| self.sets.of(owner)).into_iter().chain(on).map(|set| set.unwrap_or(&none));
        let narrowed = |set| {
            bounds.clone().fold(Cow::Borrowed(set), |set: Cow<'_, Ranks>, bound| Cow::Owned(bound & &*set))
        };
        let sets: Vec<_> = sets.into_iter().map(narrowed).collect();
        let most = if filter.search.is_some() { SEARCHED } else { max };
        let mut ranks: Vec<Rank> =
            sets.iter().flat_map(|set| within(set, range.clone()).take(most + 1)).collect();
        ranks.sort_unstable();
        let (mut views, mut weight, mut seen) = (Vec::new(), 0, 0);
        while seen < ranks.len().min(most) && views.len() < max && weight < limits::PAGE_BYTES {
            let rank = ranks[seen];
            seen += 1;
            if let Some(text) = &filter.search {
                let view = self.view_untouched(tx, rank)?;
                if !mentions(&view.info, text) {
                    weight += view.weight();
                    continue;
                }
            }
            views.push(self.view(tx, rank)?);
            weight += views.last().map_or(0, JobView::weight);
        }
        let last = ranks[..seen].last().filter(|_| seen < ranks.len());
        Ok((views, last.map(|rank| self.batch_of(*rank).map(|batch| batch.job_id(*rank))).transpose()?))
    }

    /// A page of results. `after` is the cursor: the number of results that the caller has already read.
    pub fn results(
        &self,
        tx: &Tx<'_>,
        selection: &Selection,
        order: Order,
        after: u64,
        max: usize,
    ) -> Result<ResultPage> {
        let batch = self.batch(selection.batch)?;
        if order == Order::Finishing && selection.ranks != batch.ranks() {
            refuse!(
                Invalid,
                "results in finishing order are kept for whole batches; for a part of one, add order=index"
            );
        }
        let created = batch.header.created;
        let known = if order == Order::Finishing { batch.results } else { selection.size() };
        if after > known {
            refuse!(
                Invalid,
                "the cursor {after} lies beyond the {known} results here; it belongs to another batch, or an older backup was restored"
            );
        }
        let rank = |cursor: u64| selection.ranks.start() + cursor;
        let (mut jobs, mut cursors, mut cursor, mut weight) = (Vec::new(), Vec::new(), after, 0);
        while cursor < known.min(after + PASSED_OVER) && jobs.len() < max && weight < limits::PAGE_BYTES {
            let view = match (order, self.status(rank(cursor))) {
                (Order::Finishing, _) => self.view_result(tx, selection.batch, cursor + 1)?,
                (Order::Index, Some(Status::Done)) => Some(self.view(tx, rank(cursor))?),
                (Order::Index, Some(_)) => break,
                (Order::Index, None) => None,
            };
            cursor += 1;
            if let Some(view) = view {
                weight += view.weight();
                jobs.push(view);
                cursors.push(cursor);
            }
        }
        let topic =
            if order == Order::Index { Topic::Job(rank(cursor)) } else { Topic::Results(selection.batch) };
        let complete = cursor == known
            && !selection.is_open
            && (order == Order::Index || self.last_unfinished(selection).is_none());
        Ok(ResultPage { jobs, cursors, cursor, complete, topic, created, restored: None })
    }
}
