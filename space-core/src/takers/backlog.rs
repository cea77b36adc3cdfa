//! Tracks the jobs that wait in a taker's batch system. Such a taker may forecast when a job would start, and give
//! back jobs that have waited too long.

use super::Taker;
use super::Takers;
use crate::store::Now;
use crate::table::{JobTable, QueueKey};
use crate::tuples::{Ranks, Token};
use space_model::spec::{Offer, Queue};
use space_model::units;
use std::collections::BTreeMap;
use std::time::Duration;

/// The wait in seconds that is assumed for a queue that gives no forecast, and for one that has proved slow.
pub const DEFAULT_WAIT: f64 = 1.0;

const SLOW: f64 = 1e9;

pub struct Waiting {
    pub queue: QueueKey,
    pub since: Duration,
    pub is_recalled: bool,
}

#[derive(Default)]
pub struct Backlog {
    /// The jobs that it holds and has not started.
    pub waiting: BTreeMap<Token, Waiting>,
    /// A job has waited longer than the queue's `patience_seconds`, and none has started in time since.
    pub is_slow: bool,
    /// A lower bound for the `since` of all waiting jobs.
    pub oldest: Duration,
    /// Pairs of a number of cores, and when a job with at most that many would start.
    forecast: Vec<(u64, Duration)>,
}

impl Taker {
    pub fn queue(&self) -> Option<&Queue> {
        self.offer.as_ref()?.queue.as_ref()
    }

    pub fn has_queue(&self) -> bool {
        self.queue().is_some()
    }

    pub fn forecasts(&self) -> bool {
        !self.backlog.forecast.is_empty()
    }

    /// Stores the forecast in an offer. Returns true if the taker has a forecast now or had one before.
    pub(super) fn note_forecast(&mut self, offer: &Offer, now: Now) -> bool {
        let starts = offer.queue.iter().flat_map(|queue| &queue.starts);
        let forecast =
            starts.map(|start| (start.cpus, now.monotonic + units::seconds(start.seconds))).collect();
        !std::mem::replace(&mut self.backlog.forecast, forecast).is_empty() || self.forecasts()
    }

    /// The wait that the taker has forecast for a job with this many cores.
    pub fn forecast_wait(&self, cores: u64, now: Now) -> Option<f64> {
        let forecast = &self.backlog.forecast;
        let (_, start) =
            forecast.get(forecast.partition_point(|(most, _)| *most < cores)).or(forecast.last())?;
        Some(start.saturating_sub(now.monotonic).as_secs_f64())
    }

    /// The wait that is assumed for a job given to this taker. A queue that has proved slow and forecasts no wait
    /// gets only the jobs that no other taker takes.
    pub fn wait(&self, cores: u64, now: Now) -> f64 {
        match self.forecast_wait(cores, now) {
            _ if !self.has_queue() => 0.0,
            Some(wait) if wait > 0.0 => wait,
            _ if self.backlog.is_slow => SLOW,
            told => told.unwrap_or(DEFAULT_WAIT),
        }
    }

    pub fn is_overdue(&self, since: Duration, now: Now) -> bool {
        self.queue().is_some_and(|queue| since + units::seconds(queue.patience_seconds) <= now.monotonic)
    }

    pub fn is_queue_full(&self) -> bool {
        self.queue().is_some_and(|queue| {
            self.held.len() as u64 >= queue.jobs || self.backlog.waiting.len() as u64 >= queue.waiting
        })
    }

    pub fn note_waiting(&mut self, token: Token, queue: &QueueKey, since: Duration) {
        if self.has_queue() {
            self.backlog.oldest =
                if self.backlog.waiting.is_empty() { since } else { since.min(self.backlog.oldest) };
            self.backlog.waiting.insert(token, Waiting { queue: queue.clone(), since, is_recalled: false });
        }
    }

    pub fn note_running(&mut self, token: Token, now: Now) {
        if let Some(waiting) = self.backlog.waiting.remove(&token) {
            self.backlog.is_slow = self.is_overdue(waiting.since, now);
        }
    }

    /// Marks its queue as slow, and these jobs as asked back. Returns true if it was not known to be slow.
    pub fn note_recalled(&mut self, tokens: &[Token]) -> bool {
        for token in tokens {
            self.backlog.waiting.entry(*token).and_modify(|waiting| waiting.is_recalled = true);
        }
        !std::mem::replace(&mut self.backlog.is_slow, true)
    }
}

impl Takers {
    /// The jobs that have waited too long in a site's queue. They stay in that queue and also count as demand for
    /// pilots, since a pilot is only known to be faster once it has started.
    pub fn stuck(&self, table: &JobTable, now: Now) -> BTreeMap<&QueueKey, Ranks> {
        let mut stuck = BTreeMap::<_, Ranks>::new();
        for site in self.each_site() {
            // A site lists a cancelled job until it has reported its end.
            let current = site.backlog.waiting.iter().filter(|(token, _)| table.run_of(**token).is_some());
            for (token, waiting) in current.filter(|(_, waiting)| site.is_overdue(waiting.since, now)) {
                stuck.entry(&waiting.queue).or_default().insert(token.rank);
            }
        }
        stuck
    }

    /// Wakes the slow sites, so that they are checked for jobs to give back.
    pub fn tell_slow_sites(&mut self) {
        let slow = self.each_site().filter(|site| site.backlog.is_slow && !site.backlog.waiting.is_empty());
        self.urgent.extend(slow.filter_map(|site| site.parked).collect::<Vec<_>>());
    }
}
