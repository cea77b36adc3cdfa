//! Goes through the crash points of a recorded run, and has each checked.

use super::disk::{Crash, Disk, Image};
use super::trace::Call;
use std::collections::HashSet;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// The calls that a failure shows.
const SHOWN: usize = 12;

pub type Outcome<T = ()> = Result<T, String>;

/// Whether every crash point is to be checked. Otherwise a seeded share is.
pub fn checks_all() -> bool {
    std::env::var("CRASHES").is_ok_and(|share| share == "all")
}

/// A program's calls, and how many of them had ended at each of its acknowledgements.
#[derive(Clone)]
pub struct Run {
    pub disk: Disk,
    pub calls: Vec<Call>,
    pub acknowledgements: Vec<usize>,
}

/// A crash after some calls.
#[derive(Debug, Clone, Copy)]
pub struct Point {
    pub calls: usize,
    pub crash: Crash,
    pub acknowledged: usize,
}

/// This many points, chosen by a seed.
pub fn sample(mut points: Vec<Point>, count: usize, seed: u64) -> Vec<Point> {
    fastrand::Rng::with_seed(seed).shuffle(&mut points);
    points.truncate(count);
    points
}

/// All points if all are to be checked, and otherwise a sample.
pub fn share(points: Vec<Point>, count: usize, seed: u64) -> Vec<Point> {
    sample(points, if checks_all() { usize::MAX } else { count }, seed)
}

impl Run {
    /// Fails unless the calls explain what the program has left in its folder.
    pub fn new(disk: Disk, calls: Vec<Call>, acknowledgements: Vec<usize>, root: &Path) -> Self {
        let run = Self { disk, calls, acknowledgements };
        let (replayed, real) = (run.disk_after(run.calls.len()).image(Crash::Kill), Image::read(root));
        let differs = |path: &&std::path::PathBuf| real.0.get(*path) != replayed.0.get(*path);
        let different: Vec<_> = real.0.keys().chain(replayed.0.keys()).filter(differs).collect();
        assert!(different.is_empty(), "the replay differs in {different:?}");
        run
    }

    pub fn disk_after(&self, calls: usize) -> Disk {
        let mut disk = self.disk.clone();
        self.calls[..calls].iter().for_each(|call| _ = disk.apply(call));
        disk
    }

    /// Each kind of crash, after each call that changes the disk or acknowledges something.
    pub fn points(&self) -> Vec<Point> {
        let (mut disk, mut points) = (self.disk.clone(), Vec::new());
        for (calls, call) in (1..).zip(&self.calls) {
            if disk.apply(call) | self.acknowledgements.contains(&calls) {
                let acknowledged = self.acknowledgements.iter().filter(|at| **at <= calls).count();
                let crashes = [Crash::Kill, Crash::LoseAll, Crash::LoseData, Crash::Tear(calls as u64)];
                points.extend(crashes.map(|crash| Point { calls, crash, acknowledged }));
            }
        }
        points
    }

    pub fn share(&self, count: usize, seed: u64) -> Vec<Point> {
        share(self.points(), count, seed)
    }

    pub fn describe(&self, point: Point, failure: String) -> String {
        let show = |call: &Call| format!("{call:?}").chars().take(120).collect::<String>();
        let calls = self.calls[..point.calls].iter().filter(|call| !matches!(call, Call::Output(_)));
        let mut last: Vec<_> = calls.rev().take(SHOWN).map(show).collect();
        last.reverse();
        format!("{point:?} after:\n{}\n{failure}", last.join("\n"))
    }
}

/// The states that were checked, each with what was expected of it. Many points leave the same.
#[derive(Default)]
pub struct Checked(Mutex<HashSet<([u8; 32], String)>>);

impl Checked {
    pub fn is_new(&self, image: &Image, expected: impl std::fmt::Debug) -> bool {
        self.0.lock().unwrap().insert((image.digest(), format!("{expected:?}")))
    }

    pub fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }
}

/// Checks points until one fails. Workers often wait for a process, so each core has two.
pub fn check_each<W>(
    run: &Run,
    points: &[Point],
    worker: fn() -> W,
    check: impl Fn(&W, Point) -> Outcome + Sync,
) -> Outcome {
    let next = AtomicUsize::new(0);
    let work = || {
        let worker = worker();
        while let Some(point) = points.get(next.fetch_add(1, SeqCst)) {
            check(&worker, *point)
                .map_err(|failure| run.describe(*point, failure))
                .inspect_err(|_| next.store(points.len(), SeqCst))?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().unwrap().get();
        let threads: Vec<_> = (0..2 * cores).map(|_| scope.spawn(work)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}
