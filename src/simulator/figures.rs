//! Computes the summary statistics of a replay: makespan, waits, slowdown and utilisation.

use super::workflow::Workflow;
use serde::Serialize;
use space_client::Amount;
use space_core::replay::{Job, Run, Scenario};

/// For the slowdown, a job counts as running at least this many seconds. Otherwise very short jobs would dominate the mean.
const SLOWDOWN_MIN_SECONDS: f64 = 10.0;

#[derive(Serialize)]
pub struct ReplayStats {
    pub policy: String,
    pub mode: &'static str,
    pub jobs: usize,
    pub makespan_seconds: f64,
    pub lower_bound_seconds: f64,
    pub mean_wait_seconds: f64,
    pub p95_wait_seconds: f64,
    pub max_wait_seconds: f64,
    pub wide_jobs: usize,
    pub wide_mean_wait_seconds: f64,
    pub wide_max_wait_seconds: f64,
    pub mean_slowdown: f64,
    pub utilisation: f64,
    pub killed: u64,
}

fn seconds(milliseconds: u64) -> f64 {
    milliseconds as f64 / 1000.0
}

fn mean(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |sum, value| sum + value) / values.len().max(1) as f64
}

/// A lower bound on the makespan. It is the larger of the critical path, with each job on the fastest site that it fits, and
/// the total work divided by the total capacity.
fn lower_bound(Scenario { jobs, sites, .. }: &Scenario<'_>, workflow: Option<&Workflow>) -> f64 {
    let fastest = |job: &Job| {
        sites
            .iter()
            .filter(|site| site.cpus >= job.least_cpus().rounded_up())
            .map(|site| site.speed)
            .fold(0.0, f64::max)
    };
    let work: f64 =
        jobs.iter().map(|job| seconds(job.run_with(job.least_cpus())) * job.least_cpus().as_f64()).sum();
    let widest = Amount::whole(sites.iter().map(|site| site.cpus).max().unwrap_or(1));
    let power: f64 = sites.iter().map(|site| site.cpus as f64 * site.speed).sum();
    let end = |job: usize, ready| ready + (jobs[job].run as f64 / fastest(&jobs[job])) as u64;
    let ready = workflow
        .map_or_else(|| jobs.iter().map(|job| job.submit).collect(), |workflow| workflow.ready_times(end));
    jobs.iter()
        .zip(ready)
        .map(|(job, ready)| seconds(ready) + seconds(job.run_with(widest)) / fastest(job))
        .fold(work / power, f64::max)
}

impl ReplayStats {
    /// Jobs with at least `wide` CPUs also get separate statistics. In a workflow, a job's wait starts when its parents end.
    pub fn new(
        scenario: &Scenario<'_>,
        workflow: Option<&Workflow>,
        (runs, killed): (&[Run], u64),
        wide: u32,
    ) -> Self {
        let released = workflow.map(|workflow| workflow.as_released(scenario.jobs, runs));
        let both = || released.as_deref().unwrap_or(scenario.jobs).iter().zip(runs);
        let waits = |least: u32| {
            let mut waits: Vec<f64> = both()
                .filter(|(_, run)| run.cpus >= Amount::from(least))
                .map(|(job, run)| seconds(run.start - job.submit))
                .collect();
            waits.sort_unstable_by(f64::total_cmp);
            waits
        };
        let slowdown = |(job, run): (&Job, &Run)| {
            (seconds(run.end - job.submit) / seconds(run.end - run.start).max(SLOWDOWN_MIN_SECONDS)).max(1.0)
        };
        let (all, wide, makespan) =
            (waits(0), waits(wide), seconds(runs.iter().map(|run| run.end).max().unwrap_or(0)));
        let busy: f64 = runs.iter().map(|run| seconds(run.end - run.start) * run.cpus.as_f64()).sum();
        let cores: f64 = scenario.sites.iter().map(|site| site.cpus as f64).sum();
        Self {
            policy: scenario.policy.into(),
            mode: match scenario {
                Scenario { backfills: true, .. } => "backfill",
                Scenario { with_queues: true, .. } => "direct",
                _ => "pilot",
            },
            jobs: all.len(),
            makespan_seconds: makespan,
            lower_bound_seconds: lower_bound(scenario, workflow),
            mean_wait_seconds: mean(&all),
            p95_wait_seconds: all.get(all.len() * 95 / 100).copied().unwrap_or(0.0),
            max_wait_seconds: all.last().copied().unwrap_or(0.0),
            wide_jobs: wide.len(),
            wide_mean_wait_seconds: mean(&wide),
            wide_max_wait_seconds: wide.last().copied().unwrap_or(0.0),
            mean_slowdown: mean(&both().map(slowdown).collect::<Vec<_>>()),
            utilisation: busy / (cores * makespan).max(f64::EPSILON),
            killed,
        }
    }
}
