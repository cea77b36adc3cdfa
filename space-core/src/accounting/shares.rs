//! Implements fair share: the user with the least recent usage, divided by their weight, goes next.

use crate::error::Result;
use crate::store::{Key, Table, Tx};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

const HALF_LIFE: f64 = 86_400.0;
/// Every 16th start ignores past usage and counts only the cores in use, so that heavy past use shuts nobody out.
const IGNORE_PAST_EVERY: u64 = 16;

/// The factor of exponential decay from `then` to `now`.
pub fn decay_factor(then: Timestamp, now: Timestamp) -> f64 {
    (-now.duration_since(then).as_secs_f64().max(0.0) / HALF_LIFE).exp2()
}

/// A user's place in the fair-share order. The lowest goes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn(u64, u64);

#[derive(Default, Serialize, Deserialize)]
struct Account {
    /// The core-seconds of finished attempts, decayed up to `as_of`.
    used: f64,
    as_of: Timestamp,
    /// Three sums over the running attempts: cores, cores × expected milliseconds, and cores × start time in milliseconds. They
    /// are integers, so that they return to exactly zero.
    #[serde(skip)]
    held: [i128; 3],
    #[serde(skip)]
    latest_start: u64,
}

impl Account {
    fn past(&self, now: Timestamp) -> f64 {
        self.used * decay_factor(self.as_of, now)
    }
}

#[derive(Default)]
pub struct Shares {
    accounts: HashMap<Arc<str>, Account>,
    starts: u64,
    unsaved: BTreeSet<Arc<str>>,
}

impl Shares {
    pub fn load(tx: &Tx<'_>) -> Result<Self> {
        let mut shares = Self::default();
        tx.committed().each(&Key::new(Table::Share), |key, account: Account| {
            shares.accounts.insert(key.text()?.into(), account);
            Ok(())
        })?;
        Ok(shares)
    }

    pub fn save(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        std::mem::take(&mut self.unsaved)
            .into_iter()
            .try_for_each(|user| tx.put(Key::new(Table::Share).name(&user), &self.accounts.get(&user)))
    }

    fn change(&mut self, user: &str, change: impl FnOnce(&mut Account)) {
        match self.accounts.get_mut(user) {
            Some(account) => change(account),
            None => change(self.accounts.entry(user.into()).or_default()),
        }
    }

    pub fn note_start(&mut self, user: &str) {
        self.starts += 1;
        let starts = self.starts;
        self.change(user, |account| account.latest_start = starts);
    }

    /// Adds the thousandths of cores that a running attempt counts for. Call it with negative `cores` to remove the attempt again.
    pub fn hold(&mut self, user: &str, cores: i64, since: Timestamp, expected: f64) {
        let factors = [1, (expected * 1000.0) as i64, since.as_millisecond()];
        self.change(user, |account| {
            for (sum, factor) in account.held.iter_mut().zip(factors) {
                *sum += i128::from(cores) * i128::from(factor);
            }
        });
    }

    pub fn charge(&mut self, user: &str, core_seconds: f64, now: Timestamp) {
        self.change(user, |account| (account.used, account.as_of) = (account.past(now) + core_seconds, now));
        if !self.unsaved.contains(user) {
            self.unsaved.insert(user.into());
        }
    }

    /// Running attempts count with their expected time or their elapsed time, whichever sum is larger.
    pub fn turn(&self, user: &str, weight: f64, now: Timestamp) -> Turn {
        let Some(account) = self.accounts.get(user) else { return Turn::default() };
        let [cores, expected, since] = account.held;
        let usage = match (self.starts + 1).is_multiple_of(IGNORE_PAST_EVERY) {
            true => cores as f64 / 1000.0,
            false => {
                account.past(now)
                    + expected.max(cores * i128::from(now.as_millisecond()) - since) as f64 / 1e6
            }
        };
        // Non-negative floats sort in the same order as their bits.
        Turn((usage / weight).abs().to_bits(), account.latest_start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_halves_each_day() {
        let (mut shares, day) =
            (Shares::default(), |days: i64| Timestamp::from_second(days * 86_400).unwrap());
        shares.charge("early", 100.0, day(0));
        shares.charge("late", 25.0, day(2));
        assert_eq!(shares.turn("early", 1.0, day(3)), shares.turn("late", 1.0, day(3)));
        assert!(shares.turn("early", 1.1, day(3)) < shares.turn("late", 1.0, day(3)));
    }
}
