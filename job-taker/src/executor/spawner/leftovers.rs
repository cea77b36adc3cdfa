//! Decides how long to wait for the background processes that remain when a job's first process exits.
//!
//! They may still be writing the job's result, as in `sort > >(gzip >out.gz)`, or they may be servers that never exit.

use crate::os::processes::{self, Stat};
use crate::staging::Interrupted;
use std::collections::{BTreeSet, HashMap};
use std::fs::Metadata;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

/// Processes that have neither computed nor written for this long are ended.
const IDLE: Duration = Duration::from_secs(3);
/// How long to wait for processes that write but do not compute, such as a logging loop.
const WRITING: Duration = Duration::from_secs(60);
/// How long to wait for processes that compute but have no output open, such as a polling loop.
const COMPUTING: Duration = Duration::from_secs(600);
/// A script that sleeps for so many seconds is in the middle of its work. A shorter sleep is a polling loop's, and a
/// longer one a watchdog's.
const PAUSE: std::ops::RangeInclusive<f64> = 1.0..=30.0;

/// What is known of a job apart from its processes.
pub struct JobActivity<'a> {
    pub folder: &'a Path,
    pub cwd: &'a Path,
    pub temporary: Option<&'a Path>,
    /// The CPU time of its processes that have ended.
    pub cpu: Duration,
    /// The bytes of its standard output and error so far.
    pub printed: u64,
}

pub struct Leftovers {
    /// The start of the current observation period, with the CPU time and the bytes printed at that moment.
    began: Instant,
    cpu: Duration,
    printed: u64,
    files: u64,
    /// What each process had written by then.
    written: HashMap<i32, u64>,
    /// The number of samples in this period, and how many found a process running, or waiting for a core or the disk.
    samples: (u32, u32),
    /// A script was seen pausing in the second half of this period.
    has_paused: bool,
    /// When the processes were last seen computing with an output open, and when last computing at all.
    last_output: Instant,
    last_computing: Instant,
}

fn cpu(stats: &[(i32, Stat)], activity: &JobActivity<'_>) -> Duration {
    stats.iter().map(|(_, stat)| stat.cpu).sum::<Duration>() + activity.cpu
}

/// The bytes written by each process. Only single-threaded ones count: threads wake each other by writing, even when idle.
fn written(stats: &[(i32, Stat)]) -> HashMap<i32, u64> {
    let bytes = |(pid, stat): &(i32, Stat)| {
        (*pid, (stat.threads == 1).then(|| processes::bytes_written(*pid)).flatten().unwrap_or(0))
    };
    stats.iter().map(bytes).collect()
}

/// The files that may be results, and that these processes have open for writing.
fn open_results(stats: &[(i32, Stat)], activity: &JobActivity<'_>) -> Vec<(std::path::PathBuf, Metadata)> {
    // `sleep` only inherits its descriptors, and never writes to them.
    let writers = stats.iter().filter(|(_, stat)| stat.name != "sleep");
    let open = writers.flat_map(|(pid, _)| processes::open_for_writing(*pid)).filter_map(|descriptor| {
        let (path, file) = (descriptor.read_link().ok()?, descriptor.metadata().ok()?);
        let is_result = path.starts_with(activity.folder)
            || !activity.temporary.is_some_and(|temporary| path.starts_with(temporary))
                && (path.starts_with(activity.cwd) || descriptor.ends_with("1"));
        (is_result && file.is_file() && file.nlink() > 0).then_some((path, file))
    });
    open.collect()
}

/// A hash of the metadata of the job's files. Their times are not compared with our clock, since a file server has its own.
fn files(open: &[(std::path::PathBuf, Metadata)], activity: &JobActivity<'_>) -> u64 {
    let own =
        walkdir::WalkDir::new(activity.folder).into_iter().filter_map(|entry| entry.ok()?.metadata().ok());
    let all = own.chain(open.iter().map(|(_, file)| file.clone()));
    let stamps: BTreeSet<_> =
        all.map(|file| (file.ino(), file.len(), file.mtime(), file.mtime_nsec())).collect();
    BuildHasherDefault::<DefaultHasher>::new().hash_one(stamps)
}

/// Whether a script is in a `sleep` that is a pause in its work.
fn is_paused(stats: &[(i32, Stat)]) -> bool {
    stats.iter().filter(|(_, stat)| stat.name == "sleep").any(|(pid, stat)| {
        let seconds =
            processes::first_argument(*pid).and_then(|time| time.trim_end_matches('s').parse().ok());
        stats.iter().any(|(other, _)| *other == stat.parent)
            && seconds.is_some_and(|seconds| PAUSE.contains(&seconds))
    })
}

impl Leftovers {
    pub fn new(stats: &[(i32, Stat)], activity: &JobActivity<'_>, now: Instant) -> Self {
        let (began, cpu) = (now, cpu(stats, activity));
        let (printed, written) = (activity.printed, written(stats));
        let files = files(&open_results(stats, activity), activity);
        Self {
            began,
            cpu,
            printed,
            files,
            written,
            samples: (0, 0),
            has_paused: false,
            last_output: now,
            last_computing: now,
        }
    }

    /// Returns None to keep waiting, or else what killing the processes now would interrupt. `is_last` ends the wait after the
    /// current period, and `is_urgent` ends it at once.
    pub fn poll(
        &mut self,
        stats: &[(i32, Stat)],
        activity: &JobActivity<'_>,
        (is_last, is_urgent): (bool, bool),
        now: Instant,
    ) -> Option<Interrupted> {
        let is_running = stats.iter().any(|(_, stat)| stat.is_running);
        self.samples = (self.samples.0 + 1, self.samples.1 + u32::from(is_running));
        let period = now - self.began;
        self.has_paused = self.has_paused || period > IDLE / 2 && is_paused(stats);
        if period < IDLE && !is_urgent {
            return None;
        }
        // Use both signs. A busy machine gives a process little CPU time, and a process may work while its main thread sleeps.
        let computes =
            2 * self.samples.1 > self.samples.0 || cpu(stats, activity).saturating_sub(self.cpu) > period / 3;
        let open = open_results(stats, activity);
        let works = computes
            || activity.printed > self.printed
            || written(stats).iter().any(|(pid, bytes)| bytes > self.written.get(pid).unwrap_or(&0))
            || self.has_paused
            || files(&open, activity) != self.files;
        let last_computing = if computes { now } else { self.last_computing };
        let last_output = if computes && !open.is_empty() { now } else { self.last_output };
        if works && !is_last && !is_urgent && now - last_computing < WRITING && now - last_output < COMPUTING
        {
            *self = Self { last_computing, last_output, ..Self::new(stats, activity, now) };
            return None;
        }
        Some(Interrupted {
            was_working: works,
            files: open.into_iter().map(|(path, _)| path.into()).collect(),
        })
    }
}
