//! Decides when a job may start, and when a running one must end: --delay, --load, --memfree and --timeout.

use crate::failure::{ErrorContext, Result, usage};
use crate::parallel::Options;
use crate::parallel::run::lock;
use crate::parallel::units::Timeout;
use space_model::units::format_size;
use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// How often the machine's load and memory are looked at.
pub const INTERVAL: Duration = Duration::from_millis(100);
/// The median is that of the latest jobs, and counts only once a few have succeeded.
const MEDIAN_OF: std::ops::RangeInclusive<usize> = 3..=255;

pub struct Limits {
    delay: Duration,
    load: Option<f64>,
    memory: Option<u64>,
    timeout: Timeout,
    last_start: Mutex<Option<Instant>>,
    last_ending: Mutex<Option<Instant>>,
    times: Mutex<VecDeque<Duration>>,
}

/// The sum of the numbers after these keys.
fn read_numbers(path: &str, keys: &[&str]) -> Result<u64> {
    let text = std::fs::read_to_string(path).within(path)?;
    let number = |key: &&str| {
        text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    keys.iter().map(number).sum::<Option<u64>>().ok_or("it lacks what --load and --memfree need").within(path)
}

fn free_memory() -> Result<u64> {
    Ok(read_numbers("/proc/meminfo", &["MemAvailable:"])? << 10)
}

impl Limits {
    pub fn new(options: &Options) -> Result<Self> {
        if let Some(wanted) = options.memfree {
            let all = read_numbers("/proc/meminfo", &["MemTotal:"])? << 10;
            if wanted > all {
                usage!(
                    "this machine has only {} of memory, so no job would start; lower --memfree",
                    format_size(all)
                );
            }
        }
        Ok(Self {
            delay: options.delay.unwrap_or_default(),
            load: options.load.map(|load| load.on_this_machine().max(0.01)),
            memory: options.memfree,
            timeout: options.timeout.unwrap_or(Timeout::Never),
            last_start: Mutex::default(),
            last_ending: Mutex::default(),
            times: Mutex::default(),
        })
    }

    fn is_busy(&self) -> Result<bool> {
        // The thread that asks is one of those that run.
        let others = || {
            Ok::<_, crate::failure::Failure>(
                read_numbers("/proc/stat", &["procs_running", "procs_blocked"])?.saturating_sub(1),
            )
        };
        Ok(match self.load {
            Some(most) if others()? as f64 >= most => true,
            _ => self.memory.map_or(Ok(false), |wanted| free_memory().map(|free| free < wanted))?,
        })
    }

    pub fn wait_to_start(&self) -> Result {
        // The last job needs a moment to show in the machine's figures.
        let settling =
            if self.load.is_some() || self.memory.is_some() { INTERVAL / 10 } else { Duration::ZERO };
        let mut last_start = lock(&self.last_start);
        if let Some(last) = *last_start {
            std::thread::sleep(self.delay.max(settling).saturating_sub(last.elapsed()));
        }
        while self.is_busy()? {
            std::thread::sleep(INTERVAL);
        }
        *last_start = Some(Instant::now());
        Ok(())
    }

    pub fn note_success(&self, time: Duration) {
        if matches!(self.timeout, Timeout::OfMedian(_)) {
            let mut times = lock(&self.times);
            times.push_front(time);
            times.truncate(*MEDIAN_OF.end());
        }
    }

    /// How long a job that has run for this time can be left alone.
    pub fn patience(&self, time: Duration) -> Option<Duration> {
        let until_timeout = match self.timeout {
            Timeout::Never => None,
            Timeout::After(limit) => Some(limit.saturating_sub(time)),
            Timeout::OfMedian(_) => Some(INTERVAL),
        };
        until_timeout.into_iter().chain(self.memory.map(|_| INTERVAL)).min()
    }

    pub fn is_overdue(&self, time: Duration) -> bool {
        match self.timeout {
            Timeout::Never => false,
            Timeout::After(limit) => time >= limit,
            Timeout::OfMedian(factor) => {
                let mut times = Vec::from(lock(&self.times).clone());
                times.sort();
                MEDIAN_OF.contains(&times.len())
                    && time.as_secs_f64() > times[times.len() / 2].as_secs_f64() * factor
            }
        }
    }

    /// Whether the youngest job must end. After one has, the memory has a second to come back.
    pub fn needs_memory_back(&self, is_youngest: impl FnOnce() -> bool) -> Result<bool> {
        let Some(wanted) = self.memory else { return Ok(false) };
        let mut last = lock(&self.last_ending);
        let must_end = last.is_none_or(|last| last.elapsed().as_secs() >= 1)
            && is_youngest()
            && free_memory()? < wanted / 2;
        if must_end {
            *last = Some(Instant::now());
        }
        Ok(must_end)
    }
}
