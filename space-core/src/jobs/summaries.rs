//! Lists the jobs of many batches at once, from indexes, for programs that submit one job at a time and then poll.

use super::Jobs;
use crate::caller::Caller;
use crate::error::{Result, refuse};
use crate::scheduler::FORECASTS;
use crate::store::{Now, Tx};
use crate::table::{Batch, UNFINISHED, within};
use crate::tuples::{Rank, Ranks, Space, Token};
use space_model::id::Id;
use space_model::job::Status;
use space_model::limits;
use space_model::wire::{BatchSummary, JobSummary, Summaries, SummaryCursor, SummaryQuery};
use std::ops::RangeInclusive;

/// The most batches that one page looks at.
const EXAMINED: usize = 10_000;
const STDOUT_BYTES: u64 = 256;

/// Jobs of one batch, and the cursor that leads to them.
type Candidate<'a> = (SummaryCursor, &'a Batch, RangeInclusive<Rank>);

fn cursor(position: u64, finished: Option<i64>) -> SummaryCursor {
    SummaryCursor { position, finished, jobs: 0 }
}

/// The end of the stretch from `first` on that lies wholly inside or wholly outside a set.
fn end_of_stretch(set: &Ranks, first: Rank, last: Rank) -> Rank {
    if !set.contains(first) {
        return within(set, first..=last).next().map_or(last, |next| next - 1);
    }
    let (mut low, mut high) = (first, last);
    while low < high {
        let middle = high - (high - low) / 2;
        if set.contains_range(first..=middle) { low = middle } else { high = middle - 1 }
    }
    low
}

impl Jobs {
    fn named_by_id(&self, id: &Id) -> Option<(&Batch, RangeInclusive<Rank>)> {
        let (batch, first, last) = match id {
            Id::Batch(number) => (self.table.batches.range(..=number).next_back()?, 1, u64::MAX),
            Id::Job(batch, index) => (self.table.batches.get(batch)?, *index, *index),
            Id::Range(batch, indexes) => (self.table.batches.get(batch)?, *indexes.start(), *indexes.end()),
            _ => return None,
        };
        (first <= batch.count()).then(|| (batch, batch.rank(first)..=batch.rank(last.min(batch.count()))))
    }

    fn next_unfinished(&self, ranks: RangeInclusive<Rank>) -> Option<Rank> {
        let first = |status| within(self.table.sets.with(status), ranks.clone()).next();
        UNFINISHED.into_iter().filter_map(first).min()
    }

    /// The unfinished batches come first, so that one that finishes between two pages is not missed.
    fn recent(&self, query: &SummaryQuery, now: Now) -> impl Iterator<Item = Candidate<'_>> {
        let from = query.after.clone().unwrap_or_default();
        let batch_from = |rank| self.table.find_batch(self.next_unfinished(rank..=Rank::MAX)?);
        let first = batch_from(from.position).filter(|_| from.finished.is_none());
        let unfinished = std::iter::successors(first, move |batch| batch_from(batch.ranks().end() + 1));
        let after = from.finished.map(|finished| (finished, from.position.saturating_sub(1)));
        let finished = query.finished_since.map(|time| self.retention.finished_since(time, after, now));
        let finished = finished.into_iter().flatten().filter_map(|(finished, id)| {
            self.table.batches.get(&id).map(|batch| (cursor(id, Some(finished)), batch))
        });
        let all = unfinished.map(|batch| (cursor(batch.first_rank(), None), batch)).chain(finished);
        all.map(|(cursor, batch)| (cursor, batch, batch.ranks()))
    }

    fn summarise_from(
        &self,
        tx: &Tx<'_>,
        space: &Space,
        batch: &Batch,
        ranks: RangeInclusive<Rank>,
    ) -> Result<JobSummary> {
        let ((first, last), sets) = (ranks.into_inner(), &self.table.sets);
        let (held, dependent) = (sets.held.contains(first), sets.blocked.contains(first));
        let index = batch.index(first);
        let summary = JobSummary { first: index, last: index, held, dependent, ..JobSummary::default() };
        let (live, status) = (self.table.live.get(&first), self.table.status(first));
        if let Some(status) = status.filter(|status| live.is_none() && *status != Status::Done) {
            let touched = self.table.live.range(first..=last).next().map(|(rank, _)| rank - 1);
            let sets = [sets.with(status), &sets.held, &sets.blocked].into_iter();
            let last = sets.fold(touched.unwrap_or(last), |last, set| end_of_stretch(set, first, last));
            return Ok(JobSummary { last: batch.index(last), ..summary });
        }
        let mut job = self.table.view(tx, first)?.info;
        job.history.drain(..job.history.len().saturating_sub(1));
        job.stdout.take_if(|stdout| stdout.size > STDOUT_BYTES);
        (job.stderr, job.files) = Default::default();
        let run = live.and_then(|live| live.runs.iter().find(|run| run.started));
        let started = run.map(|run| run.charge.since.unwrap_or(run.attempt.taken));
        let holder = run.and_then(|run| space.leases.holder(Token { rank: first, secret: run.secret }));
        let offer = holder.and_then(|holder| self.takers.get(holder)?.offer.as_ref());
        let offer = offer.filter(|offer| offer.queue.is_none());
        Ok(JobSummary { host: offer.map(|offer| offer.host.clone()), job: Some(job), started, ..summary })
    }

    pub fn summaries(
        &self,
        tx: &Tx<'_>,
        space: &Space,
        caller: &Caller,
        query: &SummaryQuery,
    ) -> Result<Summaries> {
        if query.ids.len() > limits::PAGE_ITEMS {
            refuse!(TooLarge, "a query has at most {} IDs; send several", limits::PAGE_ITEMS);
        }
        let ids = query.ids.iter().map(|id| id.parse()).collect::<Result<Vec<Id>, _>>()?;
        let from = query.after.clone().unwrap_or_default();
        let candidates: Box<dyn Iterator<Item = Candidate<'_>>> = match (&query.name, query.finished_since) {
            _ if !ids.is_empty() => {
                let ids = (0..).zip(&ids).filter(|(position, _)| *position >= from.position);
                Box::new(ids.filter_map(|(position, id)| {
                    self.named_by_id(id).map(|(batch, ranks)| (cursor(position, None), batch, ranks))
                }))
            }
            (Some(name), Some(_)) => {
                let named = self.table.batches.all_named(&caller.user, name, from.position..);
                Box::new(named.map(|batch| (cursor(batch.id, None), batch, batch.ranks())))
            }
            _ => Box::new(self.recent(query, tx.now)),
        };
        let is_wanted = |batch: &Batch| {
            let header = &batch.header;
            let is_named = |name| *header.owner == *caller.user && header.name.as_deref() == Some(name);
            let is_recent = |finished| query.finished_since.is_some_and(|since| since <= finished);
            caller.sees(&header.owner)
                && !header.is_dry_run
                && batch.count() > 0
                && header.task.ends_with(&query.application)
                && (!ids.is_empty()
                    || query.name.as_deref().is_none_or(is_named) && header.finished.is_none_or(is_recent))
        };
        let (mut page, mut items, mut weight, mut explained) = (Summaries::default(), 0, 0, 0..FORECASTS);
        for (examined, (cursor, batch, ranks)) in candidates.enumerate() {
            if examined >= EXAMINED || items >= limits::PAGE_ITEMS || weight >= limits::PAGE_BYTES {
                return Ok(Summaries { next: Some(cursor), ..page });
            } else if !is_wanted(batch) {
                continue;
            }
            let spec = self.table.describe(tx, batch.first_rank(), None)?.spec;
            (items, weight) = (items + 1, weight + spec.weight());
            if spec.command.application.as_ref() != Some(&query.application) {
                continue;
            }
            let is_resumed = (cursor.position, cursor.finished) == (from.position, from.finished);
            let (first, last) = ranks.into_inner();
            let find = |start: Rank| match query.without_done_jobs {
                _ if query.without_jobs => None,
                true => self.next_unfinished(start..=last),
                false => within(self.table.sets.of(&batch.header.owner)?, start..=last).next(),
            };
            let (mut jobs, mut next) =
                (Vec::new(), find(first.saturating_add(if is_resumed { from.jobs } else { 0 })));
            while let Some(rank) =
                next.filter(|_| jobs.is_empty() || items < limits::PAGE_ITEMS && weight < limits::PAGE_BYTES)
            {
                let summary = self.summarise_from(tx, space, batch, rank..=last)?;
                next = find(batch.rank(summary.last) + 1);
                (items, weight) = (items + 1, weight + summary.job.as_ref().map_or(0, |_| spec.weight() / 8));
                jobs.push(summary);
            }
            let is_idle = !jobs.is_empty() && jobs.iter().all(|summary| summary.job.is_none());
            let explains = is_idle && explained.next().is_some();
            page.batches.push(BatchSummary {
                batch: batch.id,
                owner: batch.header.owner.clone(),
                is_own: *batch.header.owner == *caller.user,
                created: batch.header.created,
                finished: batch.header.finished,
                arguments: if spec.command.call.is_none() { spec.command.arguments } else { Vec::new() },
                blocked: explains.then(|| self.scheduler().blocked(&batch.whole(), tx.now)).flatten(),
                jobs,
            });
            if let Some(rank) = next {
                return Ok(Summaries { next: Some(SummaryCursor { jobs: rank - first, ..cursor }), ..page });
            }
        }
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stretch_ends_where_membership_changes() {
        let set: Ranks = (10..=20).chain(22..=22).collect();
        let ends = [1, 10, 15, 20, 21, 22, 23].map(|first| end_of_stretch(&set, first, 30));
        assert_eq!(ends, [9, 20, 20, 20, 21, 22, 30]);
        assert_eq!(end_of_stretch(&set, 10, 12), 12);
    }
}
