//! Handles jobs that were still running when their taker's time ran out. Without a checkpoint such a job starts
//! from the beginning, so only a taker with more time may get it next.

use super::Attempts;
use super::lifecycle::Ending;
use super::verdict::{Next, add};
use crate::error::Result;
use crate::store::Now;
use crate::table::{Live, Run};
use crate::takers::Taker;
use crate::tuples::{Holder, Rank};
use space_model::job::{Cause, JobResult, Outcome};
use space_model::spec::Needs;
use space_model::units;
use space_model::units::format_duration;
use std::time::Duration;

/// A waiting job fails once this many takers with too little time for it have joined and left.
const TOO_SHORT: u32 = 2;

const ADVICE: &str = "give it --checkpoint, or start a taker or pilots with more time, and use `space retry`";

/// The part of a taker's lifetime that may pass before its first job starts.
fn margin(span: Duration) -> Duration {
    (span / 20).max(Duration::from_secs(2).min(span / 4))
}

impl Taker {
    /// The whole lifetime of this taker, or of each of its pilots. None if it lets every job finish.
    fn span(&self) -> Option<Duration> {
        let offer = self.offer.as_ref()?;
        let own = self.leaves.filter(|_| !offer.overtime).map(|leaves| leaves.saturating_sub(self.joined));
        offer.queue.as_ref().and_then(|queue| queue.pilot_seconds).map(units::seconds).or(own)
    }

    /// Whether the taker is near its end. This allows for jobs with checkpoints, which are handed back early by a
    /// tenth of its lifetime, and by at most a minute.
    fn is_out_of_time(&self, now: Now) -> bool {
        let early = |span: Duration| (span / 10).clamp(Duration::from_secs(2), Duration::from_secs(60));
        self.span()
            .zip(self.time_left(now))
            .is_some_and(|(span, left)| left <= early(span).min(span / 2) + margin(span) / 2)
    }

    /// Whether it could run such a job, even if it is quarantined or suspected at the moment.
    fn could_run(&self, owner: &str, needs: &Needs, time_left: Option<Duration>) -> bool {
        let has_all = |offer| needs.lacks(&self.name, offer, time_left).next().is_none();
        self.serves(owner) && self.offer.as_ref().is_some_and(has_all)
    }
}

impl Attempts<'_, '_> {
    fn has_taker_for(&self, owner: &str, needs: &Needs, now: Now) -> bool {
        self.takers.iter().any(|taker| taker.could_run(owner, needs, taker.time_left(now)))
    }

    /// Decides what happens to a job that a taker handed back. If the taker ran out of time, the job now requires more time.
    pub(super) fn after_hand_back(
        &self,
        (owner, needs): (&str, Needs),
        (holder, run): (Holder, &Run),
        live: &mut Live,
        result: &mut JobResult,
        now: Now,
    ) -> Next {
        let again = Next::Again(Duration::ZERO);
        let Some(taker) = self.takers.get(holder).filter(|taker| run.started && taker.is_out_of_time(now))
        else {
            return again;
        };
        if run.attempt.checkpointed.is_some() {
            return again;
        }
        let ran = units::seconds(run.elapsed(now));
        let had = ran + taker.time_left(now).unwrap_or_default();
        let fitting = || self.takers.iter().filter(|other| other.could_run(owner, &needs, None));
        let longest = fitting().filter_map(Taker::span).max().unwrap_or(had);
        // Doubling keeps the number of tries low, and rounding to a power of two keeps such jobs in few queues.
        let doubled = Duration::from_secs(((2.0 * had.as_secs_f64()).ceil() as u64).next_power_of_two());
        let reachable = longest - margin(longest);
        let least = match had + margin(had) / 10 < reachable {
            true => doubled.min(reachable),
            false => Duration::from_secs((longest.max(had) + margin(longest)).as_secs() + 1),
        };
        live.course.least_time = Some(least);
        live.timing.outlasted = (now.monotonic, 0);
        result.reason = Some(format!(
            "the time of its taker {} was up after the job had run for {}",
            taker.name,
            format_duration(ran)
        ));
        // A site reports its pilots' lifetime, so a job can fail at once. For other takers, one with more time may still join.
        let is_pilot = fitting().any(|site| site.name == taker.site() && site.holder != holder);
        let is_pilot = is_pilot && taker.site() != taker.name;
        let mut longer = needs.clone();
        longer.least_time = Some(least);
        if !is_pilot || !live.runs.is_empty() || self.has_taker_for(owner, &longer, now) {
            return again;
        }
        result.cause = Some(Cause::Time);
        add(result, &format!("no pilot or taker has more time; {ADVICE}"));
        Next::Done
    }

    /// Fails the jobs for which several takers in a row had too little time. `gone` is the taker that has just left.
    pub fn fail_outlasting(&mut self, gone: &Taker) -> Result<()> {
        let Some(span) = gone.span().filter(|_| gone.is_out_of_time(self.tx.now)) else { return Ok(()) };
        let hopeless = self.table.ready.queues_of(gone.only_for.as_ref()).filter(|(queue, _)| {
            queue.needs.least_time.is_some_and(|least| least > span)
                && gone.could_run(&queue.owner, &queue.needs, None)
                && !self.has_taker_for(&queue.owner, &queue.needs, self.tx.now)
        });
        for rank in hopeless.flat_map(|(_, ranks)| ranks.iter()).collect::<Vec<Rank>>() {
            let Some(live) = self.table.live.get_mut(&rank).filter(|live| live.runs.is_empty()) else {
                continue;
            };
            let (since, too_short) = &mut live.timing.outlasted;
            *too_short += u32::from(gone.joined > *since);
            if *too_short >= TOO_SHORT {
                let reason = format!(
                    "it has outlasted its taker, and those that came since stay for only {}; {ADVICE}",
                    format_duration(span)
                );
                let (live, result) = (self.take_record(rank, None)?, JobResult::failure(Cause::Time, reason));
                self.finish(rank, live, Ending { outcome: Outcome::Failed, run: None, result })?;
            }
        }
        Ok(())
    }
}
