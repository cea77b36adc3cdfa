//! Keeps a running summary of a batch's results, so that showing a batch costs the same for any number of jobs.
//!
//! The summary is derived from the list of results. So it is stored only now and then, and never for a small
//! batch. A reader adds the results that have come in since.

use super::failures::Groups;
use super::timeline::Chart;
use crate::error::Result;
use crate::store::{Key, Table, Tx, encode};
use crate::table::{Batch, Finished, JobTable, Selection, attempt_key, kept_attempts, result_key, run};
use crate::tuples::{Rank, Ranks};
use serde::{Deserialize, Serialize};
use space_model::job::{Attempt, Cause, Outcome};
use space_model::wire::{FailureGroup, TakerCount, Timeline};
use std::cmp::Reverse;
use std::collections::HashMap;

/// The digest is stored after this many new results, or after more if it is large.
const RESULTS: u64 = 256;

const BYTES_PER_RESULT: u64 = 32;

const EXAMPLES: usize = 5;

/// The most unfinished jobs whose attempts a timeline shows.
const UNDER_WAY: usize = 20_000;

/// Roughly the most earlier attempts of those jobs that a timeline reads.
const EARLIER: usize = 1000;

/// The digests of the large batches that are running, by batch.
#[derive(Default)]
pub struct Digests(HashMap<u64, Box<Digest>>);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Digest {
    /// The position of the last result that it includes.
    position: u64,
    failures: Groups,
    /// The jobs that were cancelled or skipped.
    dropped: Ranks,
    chart: Chart,
    /// The position at which it is stored next.
    due: u64,
}

fn key(batch: u64) -> Key {
    Key::new(Table::Digest).number(batch)
}

/// The attempts in a job's history that came after the result at `earlier`, which it had before a rerun.
fn attempts_since(
    tx: &Tx<'_>,
    (batch, rank): (u64, Rank),
    earlier: Option<u64>,
    attempts: u32,
    is_left_out: impl Fn(u32) -> bool,
) -> Result<Vec<Attempt>> {
    let earlier = earlier.map(|position| tx.get::<Finished>(&result_key(batch, position)));
    let known = earlier.transpose()?.flatten().map_or(0, |earlier| earlier.attempts);
    let numbers = kept_attempts(attempts).filter(|number| *number > known && !is_left_out(*number));
    numbers.filter_map(|number| tx.get(&attempt_key(rank, number)).transpose()).collect()
}

impl Digest {
    /// Counts jobs that have ended at its position. The outcomes that they had before a rerun are subtracted first.
    fn count(&mut self, batch: &Batch, ranks: &Ranks, outcome: Outcome, time: jiff::Timestamp) {
        if !batch.details.reopened.is_disjoint(ranks) {
            let earlier = batch.details.reopenings.iter().filter(|again| again.position < self.position);
            let repeated = earlier.fold(Ranks::new(), |all, again| all | (ranks & &again.ranks));
            let (failed, dropped) = (self.failures.remove(ranks), self.dropped.intersection_len(ranks));
            // The earlier results of purged jobs may have been deleted before they were counted.
            let succeeded =
                repeated.difference_len(&batch.details.purged.ranks).saturating_sub(failed + dropped);
            self.chart.count(time, Outcome::Succeeded, -(succeeded as i64));
            self.chart.count(time, Outcome::Failed, -(failed as i64));
            self.chart.count(time, Outcome::Skipped, -(dropped as i64));
            self.dropped -= ranks;
        }
        if matches!(outcome, Outcome::Cancelled | Outcome::Skipped) {
            self.dropped |= ranks;
        }
        self.chart.count(time, outcome, ranks.len() as i64);
    }
}

fn fold(table: &JobTable, tx: &Tx<'_>, id: u64, digest: &mut Digest, finished: &Finished) -> Result<()> {
    let (batch, result) = (table.batch(id)?, &finished.result);
    let (rank, last) = (batch.rank(finished.index), finished.last.as_ref().map(|(attempt, _)| attempt));
    let time = last.and_then(|attempt| attempt.ended).or(finished.ended).unwrap_or(batch.header.created);
    match (finished.outcome, batch.details.reopened.contains(rank)) {
        (Outcome::Succeeded, false) => digest.chart.count(time, Outcome::Succeeded, 1),
        (outcome, _) => digest.count(batch, &[rank].into(), outcome, time),
    }
    if finished.attempts > u32::from(last.is_some()) {
        let is_last = |number| last.is_some_and(|last| last.number == number);
        for attempt in attempts_since(tx, (id, rank), finished.earlier, finished.attempts, is_last)? {
            digest.chart.add(finished.index, &attempt, attempt.cause, None);
        }
    }
    if let Some(attempt) = last {
        digest.chart.add(finished.index, attempt, result.cause, result.run_seconds);
        digest.chart.add_run_time(attempt, finished.outcome, result.run_seconds);
    }
    if finished.outcome == Outcome::Failed {
        // Reasons that differ only in the job's sweep values, its taker or its kept folder form one group.
        let reason = result.bare_reason();
        let mut likeness = reason.to_owned();
        if result.cause.is_none_or(|cause| !cause.is_own() || cause == Cause::Output) {
            let bindings = table.describe(tx, rank, None)?.bindings;
            let taker = finished.taker().filter(|_| result.cause == Some(Cause::Lost));
            let own = bindings.visible().map(|(_, value)| value).chain(taker).filter(|text| !text.is_empty());
            likeness = own.fold(likeness, |reason, text| reason.replacen(text, "…", 1));
        }
        digest.failures.add(rank, (reason, likeness), result.cause, finished.taker());
    }
    Ok(())
}

fn catch_up(table: &JobTable, tx: &Tx<'_>, id: u64, digest: &mut Digest, position: u64) -> Result<()> {
    while digest.position < position {
        digest.position += 1;
        let batch = table.batch(id)?;
        if let Some(bulk) = batch.details.bulks.get(&digest.position) {
            digest.count(batch, &bulk.ranks, bulk.outcome, bulk.ended);
            digest.position += bulk.ranks.len() - 1;
        } else if let Some(finished) = tx.get(&result_key(id, digest.position))? {
            fold(table, tx, id, digest, &finished)?;
        }
    }
    Ok(())
}

impl Digests {
    /// Adds a batch's latest result.
    pub fn add_result(
        &mut self,
        table: &JobTable,
        tx: &mut Tx<'_>,
        id: u64,
        finished: &Finished,
    ) -> Result<()> {
        let batch = table.batch(id)?;
        let (position, is_last) = (batch.results, batch.unfinished == 1 && !batch.is_open());
        let mut digest = match self.0.remove(&id) {
            _ if position < RESULTS => return Ok(()),
            Some(digest) => digest,
            None => tx.get(&key(id))?.unwrap_or_default(),
        };
        catch_up(table, tx, id, &mut digest, position - 1)?;
        digest.position = position;
        fold(table, tx, id, &mut digest, finished)?;
        if is_last || position >= digest.due {
            let bytes = encode(&digest)?;
            digest.due = position + RESULTS.max(bytes.len() as u64 / BYTES_PER_RESULT);
            tx.put_bytes(key(id), bytes);
        }
        self.0.extend((!is_last).then_some((id, digest)));
        Ok(())
    }

    fn digest(&self, table: &JobTable, tx: &Tx<'_>, id: u64) -> Result<Box<Digest>> {
        let batch = table.batch(id)?;
        let (results, known) = (batch.results, self.0.get(&id).cloned());
        let mut digest = match known {
            Some(digest) => digest,
            None => tx.get(&key(id))?.unwrap_or_default(),
        };
        catch_up(table, tx, id, &mut digest, results).map(|()| digest)
    }

    /// Groups the selected jobs that are now FAILED by their reasons.
    pub fn failures(
        &self,
        table: &JobTable,
        tx: &Tx<'_>,
        selection: &Selection,
    ) -> Result<Vec<FailureGroup>> {
        let failed = run(selection.ranks.clone()) & table.sets.ended(Outcome::Failed);
        let mut groups = Vec::new();
        if failed.is_empty() {
            return Ok(groups);
        }
        for group in self.digest(table, tx, selection.batch)?.failures.0 {
            let (mut ranks, mut takers) = (Ranks::new(), Vec::new());
            for (taker, own) in group.takers {
                let own = own & &failed;
                takers.extend((!own.is_empty()).then(|| TakerCount { taker, jobs: own.len() }));
                ranks |= own;
            }
            let Some(first) = ranks.min() else { continue };
            let mut first = table.view(tx, first)?.info;
            first.contents_mut().for_each(|content| content.data = None);
            takers.sort_by_key(|count| (count.taker.is_none(), Reverse(count.jobs)));
            let batch = table.batch(selection.batch)?;
            groups.push(FailureGroup {
                jobs: ranks.len(),
                reason: first.reason.clone().filter(|_| ranks.len() == 1).unwrap_or(group.reason),
                cause: group.cause,
                first: Some(first),
                examples: ranks.iter().take(EXAMPLES).map(|rank| batch.job_id(rank)).collect(),
                takers,
            });
        }
        groups.sort_by_key(|group| Reverse(group.jobs));
        Ok(groups)
    }

    /// Builds a batch's timeline. Running attempts count up to the present.
    pub fn timeline(&self, table: &JobTable, tx: &Tx<'_>, id: u64) -> Result<Timeline> {
        let (mut chart, batch) = (self.digest(table, tx, id)?.chart, table.batch(id)?);
        let mut read = 0;
        for (rank, live) in table.live_in(batch).take(UNDER_WAY) {
            if live.attempts as usize > live.runs.len() && read < EARLIER {
                let is_under_way = |number| live.runs.iter().any(|run| run.attempt.number == number);
                let ended = attempts_since(tx, (id, *rank), live.earlier, live.attempts, is_under_way)?;
                ended.iter().for_each(|attempt| chart.add(batch.index(*rank), attempt, attempt.cause, None));
                read += ended.len().max(1);
            }
            for run in live.runs.iter().filter(|run| run.started) {
                chart.add_under_way(batch.index(*rank), &run.attempt, run.charge.since, tx.now.wall);
            }
        }
        Ok(chart.show(id, batch.header.created))
    }

    /// Frees the memory of a batch that has finished.
    pub fn forget(&mut self, id: u64) {
        self.0.remove(&id);
    }
}
