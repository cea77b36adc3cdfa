//! `cargo bench [paper|lookup|files]` measures the real programs, each against a baseline in the
//! same run. Under `cargo test` everything runs at a tiny size, so that nothing rots.

mod files;
mod lookup;
mod paper;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/end_to_end/relay.rs"]
mod relay;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/end_to_end/world.rs"]
mod world;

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

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let full = arguments.iter().any(|argument| argument == "--bench");
    let wanted: Vec<&String> = arguments.iter().filter(|argument| !argument.starts_with('-')).collect();
    for (name, run) in [("paper", paper::run as fn(bool)), ("lookup", lookup::run), ("files", files::run)] {
        if wanted.is_empty() || wanted.iter().any(|wanted| *wanted == name) {
            println!("== {name}");
            run(full);
        }
    }
}
