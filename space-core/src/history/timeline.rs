//! Charts a batch's attempts and results over time. The length of a time step doubles as the batch goes on. Times
//! are in milliseconds since 1970.

use super::failures::entry;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use space_model::job::{Attempt, Cause, Outcome};
use space_model::units;
use space_model::wire::{AttemptSpan, RunTimes, SiteTimeline, Timeline};
use std::collections::BTreeMap;

const STEPS: i64 = 160;

const SITES: usize = 32;

/// Attempts are shown individually only if there are at most this many.
const SPANS: usize = 400;

/// The histogram of run times has this many classes for each doubling of the time.
const CLASSES: f64 = 8.0;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Site {
    name: Option<String>,
    attempts: u64,
    failures: u64,
    successes: u64,
    success_seconds: f64,
    /// For each time step, the total time that attempts ran and how many failed.
    steps: BTreeMap<i64, (u64, u32)>,
}

/// A job's index, the attempt's number, its site, its start and end, its cause, and whether it is under way.
pub type Span = (u64, u32, u32, (i64, i64), Option<Cause>, bool);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Chart {
    /// The earliest and the latest time.
    reach: Option<(i64, i64)>,
    /// A time is in the step `time >> shift`.
    shift: u32,
    sites: Vec<Site>,
    /// For each time step, the change in the numbers of succeeded, failed and dropped jobs.
    results: BTreeMap<i64, [i64; 3]>,
    spans: Vec<Span>,
    has_too_many_spans: bool,
    /// For each class of run time, the numbers of succeeded and failed jobs.
    run_times: BTreeMap<u16, [u64; 2]>,
}

fn halve<T: Default>(steps: &mut BTreeMap<i64, T>, add: impl Fn(&mut T, T)) {
    for (step, value) in std::mem::take(steps) {
        add(steps.entry(step >> 1).or_default(), value);
    }
}

/// An attempt's start and end. A job may have waited at its taker, so the start is the end minus the run time.
fn times(attempt: &Attempt, run_seconds: Option<f64>) -> (i64, i64) {
    let taken = attempt.taken.as_millisecond();
    let end = attempt.ended.map_or(taken, Timestamp::as_millisecond).max(taken);
    (run_seconds.map_or(taken, |seconds| taken.max(end - units::seconds(seconds).as_millis() as i64)), end)
}

impl Chart {
    fn cover(&mut self, (from, to): (i64, i64)) {
        let (first, last) = self.reach.map_or((from, to), |(first, last)| (first.min(from), last.max(to)));
        self.reach = Some((first, last));
        while (last >> self.shift) - (first >> self.shift) >= STEPS {
            self.shift += 1;
            halve(&mut self.results, |sum, more| *sum = std::array::from_fn(|kind| sum[kind] + more[kind]));
            for site in &mut self.sites {
                halve(&mut site.steps, |sum, more| *sum = (sum.0 + more.0, sum.1.saturating_add(more.1)));
            }
        }
    }

    pub fn count(&mut self, time: Timestamp, outcome: Outcome, jobs: i64) {
        let time = time.as_millisecond();
        self.cover((time, time));
        self.results.entry(time >> self.shift).or_default()[(outcome as usize).min(2)] += jobs;
    }

    fn occupy(
        &mut self,
        index: u64,
        attempt: &Attempt,
        (from, to): (i64, i64),
        cause: Option<Cause>,
    ) -> &mut Site {
        self.cover((from, to));
        let name = Some(attempt.site.as_deref().unwrap_or(&attempt.taker));
        let name = name.filter(|_| {
            self.sites.len() < SITES || self.sites.iter().any(|site| site.name.as_deref() == name)
        });
        let new = || Site { name: name.map(String::from), ..Site::default() };
        let (place, site) = entry(&mut self.sites, |site| site.name.as_deref() == name, new);
        for step in from >> self.shift..=to >> self.shift {
            let overlap = to.min((step + 1) << self.shift) - from.max(step << self.shift);
            site.steps.entry(step).or_default().0 += overlap as u64;
        }
        if self.spans.len() == SPANS {
            (self.spans, self.has_too_many_spans) = (Vec::new(), true);
        } else if !self.has_too_many_spans {
            self.spans.push((
                index,
                attempt.number,
                place as u32,
                (from, to),
                cause,
                attempt.ended.is_none(),
            ));
        }
        site
    }

    /// Adds an attempt that has ended.
    pub fn add(&mut self, index: u64, attempt: &Attempt, cause: Option<Cause>, run_seconds: Option<f64>) {
        let (from, to) = times(attempt, run_seconds);
        self.cover((from, to));
        let last_step = to >> self.shift;
        let site = self.occupy(index, attempt, (from, to), cause);
        site.attempts += 1;
        match cause {
            None => {
                site.successes += 1;
                site.success_seconds += run_seconds
                    .map_or((to - from) as f64 / 1e3, |seconds| units::seconds(seconds).as_secs_f64());
            }
            Some(Cause::Released | Cause::Cancelled | Cause::Superseded) => {}
            Some(_) => {
                site.failures += 1;
                let (_, failing) = site.steps.entry(last_step).or_default();
                *failing = failing.saturating_add(1);
            }
        }
    }

    /// Adds a running attempt. `since` is when it left a batch system's queue.
    pub(super) fn add_under_way(
        &mut self,
        index: u64,
        attempt: &Attempt,
        since: Option<Timestamp>,
        now: Timestamp,
    ) {
        let from = since.unwrap_or(attempt.taken).min(now);
        self.occupy(index, attempt, (from.as_millisecond(), now.as_millisecond()), None);
    }

    pub(super) fn add_run_time(&mut self, attempt: &Attempt, outcome: Outcome, run_seconds: Option<f64>) {
        let (from, to) = times(attempt, None);
        let milliseconds =
            run_seconds.map_or((to - from) as f64, |seconds| units::seconds(seconds).as_secs_f64() * 1e3);
        if let Outcome::Succeeded | Outcome::Failed = outcome {
            let class = (CLASSES * milliseconds.max(1.0).log2()) as u16;
            self.run_times.entry(class).or_default()[outcome as usize] += 1;
        }
    }

    pub fn show(self, batch: u64, created: Timestamp) -> Timeline {
        let Some((first, last)) = self.reach else {
            return Timeline { start: created, ..Timeline::default() };
        };
        let (steps, length) = (first >> self.shift..=last >> self.shift, 1i64 << self.shift);
        let start = steps.start() * length;
        let seconds = |time: i64| (time - start) as f64 / 1e3;
        let [succeeded, failed, dropped] = [0usize, 1, 2].map(|kind| {
            let sums = steps.clone().scan(0i64, |sum, step| {
                *sum += self.results.get(&step).map_or(0, |changes| changes[kind]);
                Some((*sum).max(0) as u64)
            });
            sums.collect()
        });
        let site = |site: Site| {
            let each = steps.clone().map(|step| site.steps.get(&step).copied().unwrap_or_default());
            let (running, failing) =
                each.map(|(time, failing)| (time as f32 / length as f32, failing)).unzip();
            let mean_seconds = (site.successes > 0).then(|| site.success_seconds / site.successes as f64);
            SiteTimeline {
                name: site.name,
                attempts: site.attempts,
                failures: site.failures,
                mean_seconds,
                running,
                failing,
            }
        };
        let span = |(index, attempt, site, (from, to), cause, under_way): Span| AttemptSpan {
            job: format!("{batch}.{index}"),
            attempt,
            site,
            from_seconds: seconds(from),
            to_seconds: seconds(to),
            cause,
            under_way,
        };
        let bound = |class: u16| (f64::from(class) / CLASSES).exp2() / 1e3;
        let class = |(class, [succeeded, failed]): (u16, [u64; 2])| RunTimes {
            from_seconds: bound(class),
            to_seconds: bound(class + 1),
            succeeded,
            failed,
        };
        Timeline {
            start: Timestamp::from_millisecond(start).unwrap_or(created),
            step_seconds: length as f64 / 1e3,
            seconds: seconds(last),
            succeeded,
            failed,
            dropped,
            sites: self.sites.into_iter().map(site).collect(),
            attempts: (!self.has_too_many_spans).then(|| self.spans.into_iter().map(span).collect()),
            run_times: self.run_times.into_iter().map(class).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_time_and_no_result_is_lost_as_the_steps_double() {
        let (random, mut chart, mut milliseconds) = (&mut fastrand::Rng::with_seed(1), Chart::default(), 0);
        for index in 1..=1000 {
            let (from, length) =
                (1_700_000_000_000 + random.i64(-index * 99..index * 999), random.i64(0..index * 9));
            let mut attempt = Attempt::default();
            attempt.taken = Timestamp::from_millisecond(from).unwrap();
            let ended = Timestamp::from_millisecond(from + length).unwrap();
            (attempt.taker, attempt.ended) = (random.u8(..50).to_string(), Some(ended));
            chart.add(index as u64, &attempt, (index % 10 == 0).then_some(Cause::Exit), None);
            chart.count(ended, Outcome::Succeeded, 1);
            milliseconds += length;
        }
        let shown = chart.show(1, Timestamp::UNIX_EPOCH);
        assert!((80..=160).contains(&shown.succeeded.len()) && shown.attempts.is_none());
        assert_eq!((shown.succeeded.last(), shown.sites.len()), (Some(&1000), SITES + 1));
        assert_eq!(shown.sites.iter().flat_map(|site| &site.failing).sum::<u32>(), 100);
        let running: f64 = shown.sites.iter().flat_map(|site| &site.running).copied().map(f64::from).sum();
        assert!((running * shown.step_seconds * 1e3 - milliseconds as f64).abs() < 10.0);
    }
}
