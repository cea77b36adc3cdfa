//! Draws the load over time as SVG, with one panel per policy. It contains no user-supplied text, so nothing is escaped.

use space_core::replay::{Job, Run};
use space_model::units::format_duration;
use std::time::Duration;

/// The size of a panel's plot. There is one sample per unit of width.
const WIDTH: usize = 800;
const HEIGHT: f64 = 160.0;
const MARGIN: f64 = 70.0;
const BUSY: &str = "#2b6cb0";
const WAITING: &str = "#c05621";

/// Averages the total load over each sample's interval. A span `(start, end, amount)` adds `amount` while it lasts.
fn samples(spans: impl Iterator<Item = (u64, u64, f64)>, length: u64) -> Vec<f64> {
    let (mut samples, scale) = (vec![0.0; WIDTH], WIDTH as f64 / length as f64);
    for (start, end, amount) in spans {
        let (start, end) = (start as f64 * scale, end as f64 * scale);
        for (at, sample) in samples.iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize) {
            *sample += amount * (end.min(at as f64 + 1.0) - start.max(at as f64));
        }
    }
    samples
}

fn points(samples: &[f64], top: f64) -> String {
    samples
        .iter()
        .enumerate()
        .map(|(at, sample)| format!("{at},{:.1} ", HEIGHT * (1.0 - sample / top)))
        .collect()
}

fn panel(policy: &str, jobs: &[Job], runs: &[Run], cores: u64, length: u64) -> String {
    let busy = samples(runs.iter().map(|run| (run.start, run.end, run.cpus.as_f64())), length);
    let waiting = samples(jobs.iter().zip(runs).map(|(job, run)| (job.submit, run.start, 1.0)), length);
    let most = waiting.iter().copied().fold(1.0, f64::max).ceil();
    let (busy, waiting) = (points(&busy, cores as f64), points(&waiting, most));
    let tick = |quarter: u64| {
        let (x, time) =
            (WIDTH as u64 * quarter / 4, format_duration(Duration::from_millis(length * quarter / 4)));
        format!(
            r#"<text x="{x}" y="{}" text-anchor="middle">{}</text>"#,
            HEIGHT + 18.0,
            if quarter == 0 { "0" } else { &time }
        )
    };
    let (ticks, right): (String, _) = ((0..=4).map(tick).collect(), WIDTH + 6);
    format!(
        r#"<text y="-10"><tspan font-weight="bold">{policy}</tspan><tspan dx="20" fill="{BUSY}">busy cores (area)</tspan><tspan dx="20" fill="{WAITING}">waiting jobs (line)</tspan></text>
<polygon points="0,{HEIGHT} {busy}{WIDTH},{HEIGHT}" fill="{BUSY}" fill-opacity="0.5"/>
<polyline points="{waiting}" fill="none" stroke="{WAITING}" stroke-width="1.5"/>
<rect width="{WIDTH}" height="{HEIGHT}" fill="none" stroke="gray"/>
<text x="-6" y="10" text-anchor="end" fill="{BUSY}">{cores}</text><text x="{right}" y="10" fill="{WAITING}">{most}</text>
{ticks}"#
    )
}

/// All panels share one axis of time.
pub fn draw(jobs: &[Job], cores: u64, replays: &[(&str, Vec<Run>)]) -> String {
    let length = replays.iter().flat_map(|(_, runs)| runs).map(|run| run.end).fold(1, u64::max);
    let panels = replays.iter().enumerate().map(|(number, (policy, runs))| {
        let top = MARGIN / 2.0 + number as f64 * (HEIGHT + MARGIN);
        format!(
            "<g transform=\"translate({MARGIN} {top})\">\n{}\n</g>\n",
            panel(policy, jobs, runs, cores, length)
        )
    });
    let (width, height) = (WIDTH as f64 + 2.0 * MARGIN, replays.len() as f64 * (HEIGHT + MARGIN));
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13">
<title>Load over time</title>
<rect width="100%" height="100%" fill="white"/>
{}</svg>
"#,
        panels.collect::<String>()
    )
}
