//! Notices when jobs that used to succeed begin to fail alike, and holds them back for a bounded time.
//!
//! A *streak* is a run of such failures, during which no job that started later has done well. Once it is too long to be chance,
//! the nodes that have failed get only a probe now and then. Other nodes are not held back: they either fail too, or end the streak.

use crate::tuples::{Rank, Ranks};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

/// The shortest and longest time between two probes.
const PROBES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
/// The most streaks of one owner, and the most batches or steps in one.
const STREAKS: usize = 8;
const GROUPS: usize = 64;

pub struct Hold {
    pub until: Duration,
    /// The time between probes, and when the next is allowed.
    pub interval: Duration,
    due: Duration,
    may_probe: bool,
}

#[derive(Default)]
pub struct Streak {
    pub likeness: String,
    pub error: String,
    /// The times of its first and its latest failure, and the longest that a failed attempt has taken.
    pub since: Duration,
    pub latest: Duration,
    pub longest: Duration,
    pub failures: u64,
    pub jobs: Ranks,
    /// How many of those had not been through several streaks already.
    pub new_jobs: u64,
    /// The batches or steps that have failed.
    pub groups: Vec<RangeInclusive<Rank>>,
    pub tasks: BTreeSet<Arc<str>>,
    pub nodes: BTreeSet<String>,
    pub sites: BTreeSet<String>,
    /// Most nodes have failed, and not only those of one site among several.
    pub is_everywhere: bool,
    pub hold: Option<Hold>,
    /// The hold has run out, so failures count.
    pub is_spent: bool,
    pub incident: Option<u64>,
}

impl Streak {
    pub fn covers(&self, rank: Rank) -> bool {
        self.groups.iter().any(|group| group.contains(&rank))
    }

    pub fn add_group(&mut self, group: RangeInclusive<Rank>) {
        if !self.covers(*group.start()) && self.groups.len() < GROUPS {
            self.groups.push(group);
        }
    }

    /// An attempt that has run for this long has passed the point at which the others failed.
    pub fn patience(&self) -> Duration {
        (3 * self.longest).max(2 * PROBES.0)
    }

    pub fn begin_hold(&mut self, now: Duration, length: Duration) {
        self.hold =
            Some(Hold { until: now + length, interval: PROBES.0, due: now + PROBES.0, may_probe: false });
    }

    /// Allows the next probe, if that is due.
    pub fn renew_probe(&mut self, now: Duration) {
        if let Some(hold) = self.hold.as_mut().filter(|hold| hold.due <= now) {
            hold.interval = hold.interval.mul_f64(1.5).min(PROBES.1);
            (hold.due, hold.may_probe) = (now + hold.interval, true);
        }
    }

    pub fn due(&self) -> Option<Duration> {
        self.hold.as_ref().map(|hold| hold.due.min(hold.until))
    }
}

/// The streaks by owner. One owner's failures never hold up another's jobs.
#[derive(Default)]
pub struct Outages(BTreeMap<String, Vec<Streak>>);

impl Outages {
    pub fn of(&self, owner: &str) -> &[Streak] {
        self.0.get(owner).map_or(&[], Vec::as_slice)
    }

    /// Takes an owner's streak out, to be changed and put back.
    pub fn take(&mut self, owner: &str, is_it: impl Fn(&Streak) -> bool) -> Option<Streak> {
        let streaks = self.0.get_mut(owner)?;
        let streak = streaks.remove(streaks.iter().position(is_it)?);
        if streaks.is_empty() {
            self.0.remove(owner);
        }
        Some(streak)
    }

    pub fn put(&mut self, owner: &str, streak: Streak) {
        if self.of(owner).len() >= STREAKS && self.take(owner, |other| other.hold.is_none()).is_none() {
            return;
        }
        self.0.entry(owner.into()).or_default().push(streak);
    }

    /// The owner whose hold is to be looked at next, and when.
    pub fn next_due(&self) -> Option<(Duration, &str)> {
        let each =
            self.0.iter().flat_map(|(owner, streaks)| streaks.iter().map(move |streak| (streak, owner)));
        each.filter_map(|(streak, owner)| Some((streak.due()?, owner.as_str()))).min()
    }

    /// The streak that holds a job back from a node, apart from probes.
    pub fn holding(&self, owner: &str, rank: Rank, node: &str) -> Option<&Streak> {
        self.of(owner)
            .iter()
            .find(|streak| streak.hold.is_some() && streak.covers(rank) && streak.nodes.contains(node))
    }

    pub fn forbids(&self, owner: &str, rank: Rank, node: &str) -> bool {
        self.holding(owner, rank, node)
            .and_then(|streak| streak.hold.as_ref())
            .is_some_and(|hold| !hold.may_probe)
    }

    pub fn holds_at_site(&self, owner: &str, rank: Rank, site: &str) -> bool {
        self.of(owner)
            .iter()
            .any(|streak| streak.hold.is_some() && streak.covers(rank) && streak.sites.contains(site))
    }

    pub fn note_start(&mut self, owner: &str, rank: Rank, node: &str) {
        let streaks = self.0.get_mut(owner).into_iter().flatten();
        for streak in streaks.filter(|streak| streak.covers(rank) && streak.nodes.contains(node)) {
            streak.hold.iter_mut().for_each(|hold| hold.may_probe = false);
        }
    }
}
