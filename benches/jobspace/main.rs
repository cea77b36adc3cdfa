//! `cargo bench [PART...]` measures the real programs, each against a peer or a baseline in the
//! same run. Under `cargo test` everything runs at a tiny size, so that nothing rots.

mod cluster;
mod dashboard;
mod drivers;
mod everyday;
mod files;
mod learned;
mod lookup;
mod memory;
mod overhead;
mod paper;
mod parallel;
mod peers;
mod placement;
mod python;
mod relays;
mod scale;
mod security;
mod servers;
mod services;
mod simulate;
mod slurm_front;
mod spawning;
mod tuned;
mod workflows;

use std::time::Instant;

/// Times in seconds.
#[derive(Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn time<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let done = work();
        self.0.push(start.elapsed().as_secs_f64());
        done
    }

    pub fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() * percent / 100).min(sorted.len() - 1)]
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    /// The median rate and its range, where each time is that of `count` things.
    pub fn rates(&self, count: u64) -> String {
        let [median, least, most] = [50, 100, 0].map(|percent| count as f64 / self.percentile(percent));
        format!("{median:.0}/s ({least:.0} to {most:.0})")
    }

    /// The median, and the range in brackets.
    pub fn shown(&self) -> String {
        format!("{} ({} to {})", time(self.median()), time(self.percentile(0)), time(self.percentile(100)))
    }
}

pub fn time(seconds: f64) -> String {
    match seconds {
        ..0.001 => format!("{:.0} µs", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    }
}

/// Prints a figure beside the range that is its target.
pub fn verdict(what: &str, figure: f64, target: impl std::ops::RangeBounds<f64> + std::fmt::Debug) {
    println!(
        "  {what}: {figure:.2} (target {target:?}: {})",
        if target.contains(&figure) { "met" } else { "MISSED" }
    );
}

/// Whether this is a measurement, or only a check that the benchmarks still run.
#[derive(Clone, Copy)]
pub struct Size(bool);

impl Size {
    pub fn of<T>(self, full: T, tiny: T) -> T {
        if self.0 { full } else { tiny }
    }
}

type Part = (&'static str, fn(Size));

const PARTS: &[Part] = &[
    ("paper", |size| paper::run(size.0)),
    ("date", spawning::date),
    ("sensors", spawning::sensors),
    ("latency", spawning::latency),
    ("sleeps", spawning::sleeps),
    ("prefetch", spawning::prefetch),
    ("idle", spawning::idle),
    ("learned", learned::run),
    ("parallel", parallel::run),
    ("python", python::run),
    ("services", services::run),
    ("batches", overhead::batches),
    ("tuples", overhead::tuples),
    ("submit", overhead::submit),
    ("queued", scale::queued),
    ("restart", scale::restart),
    ("takers", scale::takers),
    ("relays", relays::run),
    ("churn", scale::churn),
    ("overload", scale::overload),
    ("memory", memory::run),
    ("security", security::run),
    ("cluster", cluster::run),
    ("sbatch", cluster::front),
    ("tuned", tuned::run),
    ("single", slurm_front::stored),
    ("single-kinds", slurm_front::kinds),
    ("simulate", simulate::run),
    ("montage", workflows::montage),
    ("chain", workflows::chain),
    ("long-chain", workflows::long_chain),
    ("barrier", workflows::barrier),
    ("kept", placement::kept),
    ("sizes", placement::sizes),
    ("rerun", everyday::rerun),
    ("append", everyday::append),
    ("postgres", servers::queue),
    ("failover", servers::failover),
    ("pages", dashboard::pages),
    ("dashboards", dashboard::cost),
    ("lookup", |size| lookup::run(size.0)),
    ("files", |size| files::run(size.0)),
];

fn main() {
    peers::isolate();
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: files.maximum, ..files },
    )
    .unwrap();
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let size = Size(arguments.iter().any(|argument| argument == "--bench"));
    let wanted: Vec<&String> = arguments.iter().filter(|argument| !argument.starts_with('-')).collect();
    for (name, run) in
        PARTS.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|wanted| wanted == name))
    {
        println!("== {name}");
        run(size);
    }
}
