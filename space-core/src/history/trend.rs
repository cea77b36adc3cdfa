//! Records each owner's job counts by Status over time, in fine steps for the recent past and coarse ones for a month.
//!
//! A time step is recorded by the first round after it, before that round changes anything. So an idle space needs
//! no timer, and a crash loses nothing.

use crate::accounting::Accounting;
use crate::error::{Result, damaged};
use crate::store::{Key, Table, Tx};
use crate::table::JobTable;
use crate::tuples::Log;
use jiff::Timestamp;
use space_model::job::{Outcome, Status};
use space_model::wire::{Trend, TrendPoint};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

const STEP_SECONDS: [i64; 4] = [2, 30, 600, 10_800];

const STEPS: usize = 300;

/// In the order of [`TrendPoint`].
type Counts = [i64; 7];

#[derive(Default)]
pub struct Trends {
    /// For each owner and step length, the time steps in which the counts changed.
    owners: BTreeMap<String, [VecDeque<(i64, Counts)>; STEP_SECONDS.len()]>,
    /// The id of the last log event that the trends include.
    noted: u64,
}

fn key(tier: usize, step: i64, owner: &str) -> Key {
    Key::new(Table::Trend).number(tier as u64).number(step as u64).name(owner)
}

fn step_at(time: Timestamp, tier: usize) -> i64 {
    time.as_second().max(0) / STEP_SECONDS[tier]
}

impl Trends {
    pub fn load(tx: &Tx<'_>) -> Result<Self> {
        let mut trends = Self::default();
        tx.committed().each(&Key::new(Table::Trend), |key, (owner, counts): (String, Counts)| {
            let steps = trends.owners.entry(owner).or_default().get_mut(key.part(0)? as usize);
            steps
                .ok_or_else(|| damaged("a trend has no length of step"))?
                .push_back((key.part(1)? as i64, counts));
            Ok(())
        })?;
        Ok(trends)
    }

    fn note(&mut self, tx: &mut Tx<'_>, owner: &str, counts: Counts, time: Timestamp) -> Result<()> {
        let tiers = self.owners.entry(owner.into()).or_default();
        for (tier, steps) in tiers.iter_mut().enumerate() {
            let (last, earlier) = steps.back().copied().unwrap_or_default();
            if earlier == counts {
                continue;
            }
            // The clock may have been set back.
            let step = step_at(time, tier).max(last);
            steps.pop_back_if(|(last, _)| *last == step);
            steps.push_back((step, counts));
            tx.put(key(tier, step, owner), &(owner, counts))?;
            // One extra step is kept, to give the counts before the first step that is shown.
            let is_full = steps.len() > STEPS + 1;
            steps
                .pop_front_if(|_| is_full)
                .into_iter()
                .for_each(|(oldest, _)| tx.delete(key(tier, oldest, owner)));
        }
        Ok(())
    }

    /// The owners who have jobs, or have had some.
    pub fn owners<'a>(&'a self, table: &'a JobTable) -> impl Iterator<Item = &'a str> {
        let former = self.owners.keys().filter(|owner| table.sets.of(owner).is_none());
        table.sets.owners().chain(former.map(String::as_str))
    }

    pub fn record(
        &mut self,
        table: &JobTable,
        accounting: &Accounting,
        tx: &mut Tx<'_>,
        log: &Log,
    ) -> Result<()> {
        let is_over = |time: &Timestamp| step_at(*time, 0) != step_at(tx.now.wall, 0);
        if let Some(time) = log.last_time().filter(|_| self.noted != log.last_id()).filter(is_over) {
            self.noted = log.last_id();
            let all: Vec<_> = self
                .owners(table)
                .map(|owner| (owner.to_owned(), count_all(table, accounting, owner)))
                .collect();
            all.into_iter().try_for_each(|(owner, counts)| self.note(tx, &owner, counts, time))?;
        }
        Ok(())
    }

    /// The trend of one owner or of all, over the last `span`.
    pub fn trend(
        &self,
        table: &JobTable,
        accounting: &Accounting,
        only: Option<&str>,
        span: Duration,
        now: Timestamp,
    ) -> Trend {
        let span = span.as_secs() as i64;
        let tier = STEP_SECONDS
            .iter()
            .position(|seconds| span <= seconds * STEPS as i64)
            .unwrap_or(STEP_SECONDS.len() - 1);
        let (seconds, last) = (STEP_SECONDS[tier], step_at(now, tier));
        let before = last - (span / seconds).clamp(1, STEPS as i64);
        let mut changes = BTreeMap::from([(before, Counts::default()), (last, Counts::default())]);
        for owner in self.owners(table).filter(|owner| only.is_none_or(|only| only == *owner)) {
            let noted = self.owners.get(owner).into_iter().flat_map(|tiers| &tiers[tier]).copied();
            let mut earlier = Counts::default();
            for (step, counts) in noted.chain([(last, count_all(table, accounting, owner))]) {
                let change = changes.entry(step.clamp(before, last)).or_default();
                *change = std::array::from_fn(|kind| change[kind] + counts[kind] - earlier[kind]);
                earlier = counts;
            }
        }
        let points = changes.into_iter().scan(Counts::default(), |sum, (step, change)| {
            *sum = std::array::from_fn(|kind| sum[kind] + change[kind]);
            let [waiting, new, submitted, succeeded, failed, dropped, attempts] =
                sum.map(|count| count.max(0) as u64);
            Some(TrendPoint {
                unix_seconds: step * seconds,
                waiting,
                new,
                submitted,
                succeeded,
                failed,
                dropped,
                attempts,
            })
        });
        Trend { step_seconds: seconds as u64, points: points.collect() }
    }
}

fn count_all(table: &JobTable, accounting: &Accounting, owner: &str) -> Counts {
    let of = |set| table.sets.of(owner).map_or(0, |own| own.intersection_len(set));
    let [waiting, new, submitted] =
        [Status::Waiting, Status::New, Status::Submitted].map(|status| of(table.sets.with(status)));
    let [succeeded, failed, cancelled, skipped] = Outcome::ALL.map(|outcome| of(table.sets.ended(outcome)));
    let attempts = accounting.usage_table().report(Some(owner)).iter().map(|usage| usage.attempts).sum();
    [waiting, new, submitted, succeeded, failed, cancelled + skipped, attempts].map(|count| count as i64)
}
