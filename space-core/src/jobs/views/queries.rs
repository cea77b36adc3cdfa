//! Answers read-only queries about batches, jobs and takers.

use super::job::JobView;
use super::why::FORECASTS;
use crate::caller::Caller;
use crate::error::{Result, refuse};
use crate::jobs::graph::Graph;
use crate::jobs::scheduler::Target;
use crate::jobs::{Jobs, Selection, Topic, UNFINISHED, count, within};
use crate::space::{Rank, Ranks};
use crate::store::{Now, Tx};
use jiff::Timestamp;
use space_model::job::{JobInfo, Outcome, Status};
use space_model::limits;
use space_model::wire::{BatchList, BatchStatus, TakerInfo};
use std::borrow::Cow;
use std::ops::Bound;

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

/// Which batches to list.
#[derive(Debug, Clone, Copy)]
pub struct BatchFilter {
    pub after: Option<u64>,
    pub newest_first: bool,
    pub only_unfinished: bool,
    pub max: usize,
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
}

fn size(selection: &Selection) -> u64 {
    selection.ranks.end() + 1 - selection.ranks.start()
}

fn mentions(job: &JobInfo, text: &str) -> bool {
    let values = job.values.iter().map(|(name, value)| format!("{name}={value}"));
    let names = job.name.iter().chain(&job.step).chain([&job.id]).cloned();
    names.chain(values).any(|own| own.to_lowercase().contains(text))
}

impl Jobs {
    pub fn batch_status(&self, selection: &Selection, now: Now) -> Result<BatchStatus> {
        let batch = self.batch(selection.batch)?;
        let (header, target) = (&batch.header, batch.header.target.as_deref());
        let (with, ended) = (
            |status| count(self.sets.with(status), &selection.ranks),
            |outcome| count(self.sets.ended(outcome), &selection.ranks),
        );
        let [waiting, new, submitted, done] = Status::ALL.map(with);
        Ok(BatchStatus {
            batch: selection.batch,
            jobs: waiting + new + submitted + done,
            waiting,
            new,
            submitted,
            running: count(&self.sets.running, &selection.ranks),
            done,
            succeeded: ended(Outcome::Succeeded),
            failed: ended(Outcome::Failed),
            cancelled: ended(Outcome::Cancelled),
            skipped: ended(Outcome::Skipped),
            handled: self.count_handled(batch, selection),
            steps: batch.workflow().map_or(0, Graph::step_count),
            name: header.name.clone(),
            owner: header.owner.clone(),
            created: header.created,
            blocked: (new + waiting > 0 && submitted == 0).then(|| self.blocked(selection, now)).flatten(),
            cost: header.cost,
            deadline: batch.deadline(),
            probability: batch.deadline().and(target).map(Target::probability),
            budget: target.and_then(|target| target.budget),
            out_of_reach: batch
                .goal_state
                .as_ref()
                .filter(|_| batch.unfinished > 0)
                .and_then(|goal_state| goal_state.out_of_reach.clone()),
            ..BatchStatus::default()
        })
    }

    /// Like `batch_status`, with the expected finish. That costs more, since it examines the takers.
    pub fn batch_forecast(&self, selection: &Selection, now: Now) -> Result<BatchStatus> {
        let status = self.batch_status(selection, now)?;
        let finish = status.blocked.is_none().then(|| self.expected_finish(selection, now));
        let (finish_seconds, finish_spread_seconds) = finish.flatten().unzip();
        Ok(BatchStatus { finish_seconds, finish_spread_seconds, ..status })
    }

    /// The last selected job that is not DONE. Waiting for that one wakes a waiter least often.
    pub fn last_unfinished(&self, selection: &Selection) -> Option<Rank> {
        let last = |set: &Ranks| set.select(set.rank(*selection.ranks.end()).checked_sub(1)?);
        let unfinished = UNFINISHED.into_iter().filter_map(|status| last(self.sets.with(status)));
        unfinished.max().filter(|rank| selection.ranks.contains(rank))
    }

    pub fn list_batches(&self, caller: &Caller, filter: BatchFilter, now: Now) -> Result<BatchList> {
        let (after, max) = (filter.after.map_or(Bound::Unbounded, Bound::Excluded), filter.max);
        let batches: Box<dyn Iterator<Item = _>> = match filter.newest_first {
            true => Box::new(self.batches.range((Bound::Unbounded, after)).rev()),
            false => Box::new(self.batches.range((after, Bound::Unbounded))),
        };
        let mut batches = batches.filter(|(_, batch)| {
            (batch.unfinished > 0 || !filter.only_unfinished) && caller.sees(&batch.header.owner)
        });
        let mut forecasts = 0..FORECASTS;
        let listed = batches.by_ref().take(max).map(|(id, batch)| {
            let has_forecast = batch.unfinished > 0 && forecasts.next().is_some();
            let status = if has_forecast { Self::batch_forecast } else { Self::batch_status };
            status(self, &Selection { batch: *id, ranks: batch.ranks() }, now)
        });
        let listed: Vec<BatchStatus> = listed.collect::<Result<_>>()?;
        Ok(BatchList { next: batches.next().and(listed.last()).map(|status| status.batch), batches: listed })
    }

    /// A page of jobs in rank order, and the id of the job after which the next page starts.
    pub fn list(
        &mut self,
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
        &mut self,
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
        let known = if order == Order::Finishing { batch.results } else { size(selection) };
        if after > known {
            refuse!(
                Invalid,
                "the cursor {after} lies beyond the {known} results here; it belongs to another batch"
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
        let complete =
            cursor == known && (order == Order::Index || self.last_unfinished(selection).is_none());
        Ok(ResultPage { jobs, cursors, cursor, complete, topic, created })
    }

    pub fn list_takers(&self, caller: &Caller, now: Now) -> Vec<TakerInfo> {
        let takers = self.takers.all.values().filter(|taker| taker.is_seen_by(caller)).map(|taker| {
            let (offer, only) = (taker.offer.clone().unwrap_or_default(), caller.only());
            let is_seen = |rank| only.is_none() || self.owner(rank) == only;
            let held = || taker.held.keys().map(|token| token.rank).filter(|rank| is_seen(*rank));
            TakerInfo {
                name: taker.name.clone(),
                user: taker.user.to_string(),
                parent: offer.site.clone().or(taker.relay.clone()),
                mode: offer
                    .queue
                    .as_ref()
                    .map(|_| if offer.has_pilots() { "pilot" } else { "direct" }.into()),
                state: taker.state_for(only, now),
                reason: taker
                    .quarantine_reason(only, now)
                    .or(self.pilot_failure(taker, only))
                    .map(String::from),
                pending: self.describe_pending(taker, only),
                aside_seconds: taker
                    .aside(only, now)
                    .map(|aside| (aside.until - now.monotonic).as_secs_f64()),
                host: offer.host,
                resources: offer.resources,
                jobs: held().count() as u64,
                running: held().filter(|rank| self.sets.running.contains(*rank)).count() as u64,
                done: taker.done.iter().filter(|(owner, _)| caller.sees(owner)).map(|(_, done)| done).sum(),
                silent_seconds: if taker.parked.is_some() {
                    0.0
                } else {
                    now.monotonic.saturating_sub(taker.last_seen).as_secs_f64()
                },
                applications: offer.applications.into_keys().collect(),
                tags: offer.tags.into_iter().collect(),
            }
        });
        takers.collect()
    }
}
