//! Detects a taker that fails jobs which other takers run successfully.
//!
//! The evidence is a streak of failures in one batch, while other takers succeed with the same jobs or with jobs
//! in the same range of ranks. A batch that fails everywhere gives no such evidence. In a batch that fails often,
//! a long streak is likely by chance and so does not count.

use crate::tuples::{Holder, Rank};
use std::time::Duration;

/// A taker is blamed once its streak of failures has less than this probability of being chance.
const CHANCE: f64 = 1e-6;

/// The same threshold for a suspicion, which only slows the taker down in this batch.
const SUSPICION_CHANCE: f64 = 1e-3;

const LEAST_FAILURES: u64 = 5;

const LEAST_WITNESSES: u64 = 2;

/// The most takers whose streaks are tracked in one batch.
const FOLLOWED: usize = 64;

/// A taker's failures count only after it has succeeded again, so that two broken takers do not shield each other.
#[derive(Clone, Default)]
struct Tally {
    succeeded: u64,
    failed: u64,
}

impl Tally {
    fn add_success(&mut self, failures_before: u64) {
        (self.succeeded, self.failed) = (self.succeeded + 1, self.failed + failures_before);
    }

    pub fn failure_rate(&self) -> f64 {
        (self.failed + 1) as f64 / (self.succeeded + self.failed + 2) as f64
    }
}

#[derive(Clone)]
struct Streak {
    taker: Holder,
    failures: u64,
    first: Rank,
    last: Rank,
    /// The results of other takers for the jobs from `first` to `last`.
    others: Tally,
    /// Until then the taker gets no job of the batch.
    doubted_until: Duration,
}

#[derive(Clone, Default)]
pub struct Blame {
    streaks: Vec<Streak>,
    all: Tally,
}

impl Blame {
    fn streak(&self, taker: Holder) -> Option<&Streak> {
        self.streaks.iter().find(|streak| streak.taker == taker)
    }

    /// How many failures in a row the batch's failure rate cannot explain.
    pub fn unlikely_streak(&self) -> u64 {
        (SUSPICION_CHANCE.ln() / self.all.failure_rate().ln()).ceil().clamp(3.0, 30.0) as u64
    }

    /// Forgets the streaks, since they had another cause.
    pub fn acquit(&mut self) {
        self.streaks.clear();
    }

    pub fn is_failing(&self, taker: Holder) -> bool {
        self.streak(taker).is_some()
    }

    /// Whether the taker's streak of failures is too long for the batch's failure rate to explain.
    pub fn is_suspicious(&self, taker: Holder) -> bool {
        self.streak(taker).is_some_and(|streak| {
            streak.failures >= LEAST_FAILURES
                && self.all.failure_rate().powf(streak.failures as f64) < SUSPICION_CHANCE
        })
    }

    /// Suspends a taker for this batch. Otherwise one that fails instantly could use up all jobs before another has a result.
    pub fn doubt(&mut self, taker: Holder, until: Duration) {
        self.streaks
            .iter_mut()
            .filter(|streak| streak.taker == taker)
            .for_each(|streak| streak.doubted_until = until);
    }

    pub fn has_doubts(&self) -> bool {
        self.streaks.iter().any(|streak| !streak.doubted_until.is_zero())
    }

    pub fn doubts(&self, taker: Holder, now: Duration) -> bool {
        self.streak(taker).is_some_and(|streak| now < streak.doubted_until)
    }

    /// Records how an attempt ended. Returns the takers now shown to be at fault, each with the length of its streak.
    pub fn note(&mut self, taker: Holder, rank: Rank, succeeded: bool) -> Vec<(Holder, u64)> {
        let own = self
            .streaks
            .iter()
            .position(|streak| streak.taker == taker)
            .map(|position| self.streaks.remove(position));
        let covers = |streak: &Streak| (streak.first..=streak.last).contains(&rank);
        if succeeded {
            let failures = own.map_or(0, |streak| streak.failures);
            self.all.add_success(failures);
            self.streaks
                .iter_mut()
                .filter(|streak| covers(streak))
                .for_each(|streak| streak.others.add_success(failures));
        } else {
            let streak = own.unwrap_or(Streak {
                taker,
                failures: 0,
                first: rank,
                last: rank,
                others: Tally::default(),
                doubted_until: Duration::ZERO,
            });
            if streak.failures == 0 {
                // The batch fails on one more taker, so the suspended ones are probably not at fault.
                self.streaks.iter_mut().for_each(|other| other.doubted_until = Duration::ZERO);
            }
            self.streaks.drain(..self.streaks.len().saturating_sub(FOLLOWED - 1));
            self.streaks.push(Streak {
                failures: streak.failures + 1,
                first: streak.first.min(rank),
                last: streak.last.max(rank),
                ..streak
            });
        }
        let concerned = |streak: &&Streak| if succeeded { covers(streak) } else { streak.taker == taker };
        let at_fault = |streak: &&Streak| {
            let rate = streak.others.failure_rate().max(self.all.failure_rate());
            streak.failures >= LEAST_FAILURES
                && streak.others.succeeded >= LEAST_WITNESSES
                && rate.powf(streak.failures as f64) < CHANCE
        };
        self.streaks
            .iter()
            .filter(concerned)
            .filter(at_fault)
            .map(|streak| (streak.taker, streak.failures))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tuples::Leases;
    use std::collections::BTreeSet;

    /// The takers that are blamed when four run a batch. A failure takes a twentieth of the time of a success.
    fn blamed(seed: u64, fails: impl Fn(usize, Rank, &mut fastrand::Rng) -> bool) -> Vec<usize> {
        let (mut leases, random, mut blame) =
            (Leases::new([0; 32]), &mut fastrand::Rng::with_seed(seed), Blame::default());
        let takers = [(); 4].map(|()| leases.open(Default::default(), Default::default()));
        let (mut ends, mut blamed) =
            (BTreeSet::from_iter((0..16).map(|slot| (0, slot % 4, slot as Rank, false))), BTreeSet::new());
        for next in 16..5000 {
            let (time, taker, rank, failed) = ends.pop_first().unwrap();
            if time > 0 {
                blamed.extend(blame.note(takers[taker], rank, !failed).into_iter().map(|(holder, _)| holder));
            }
            let fails = fails(taker, next, random);
            ends.insert((time + random.u64(5..15) * if fails { 1 } else { 20 }, taker, next, fails));
        }
        (0..4).filter(|taker| blamed.contains(&takers[*taker])).collect()
    }

    #[test]
    fn broken_takers_are_blamed() {
        for seed in 0..10 {
            assert_eq!(blamed(seed, |taker, _, _| taker == 1), [1]);
            assert_eq!(blamed(seed, |taker, _, random| taker < 2 || random.f64() < 0.2), [0, 1]);
            assert_eq!(blamed(seed, |taker, rank, _| taker == 3 && rank > 2000), [3]);
        }
    }

    #[test]
    fn a_bad_batch_gets_nobody_blamed() {
        for seed in 0..10 {
            for share in [0.1, 0.5, 0.9, 1.0] {
                assert_eq!(blamed(seed, |_, _, random| random.f64() < share), [0; 0], "{seed} {share}");
            }
            for period in [2, 7, 100, 3000] {
                assert_eq!(blamed(seed, |_, rank, _| rank / period % 2 == 1), [0; 0], "{seed} {period}");
            }
        }
    }
}
