//! Replays a workload through a space's real state machine, on a virtual clock. It implements `space simulate`, and is not an
//! interface for other programs. Times are in milliseconds.

mod backfill;
#[cfg(test)]
mod fault_tests;
mod grid;
#[cfg(test)]
mod protection_tests;
mod site;
#[cfg(test)]
mod tests;

use crate::error::{Result, refuse};
use crate::scheduler::{POLICIES, policy};
use crate::state_machine::SetPolicy;
use grid::Grid;
use space_model::spec::{Amount, Feature, JobSpec, Offer, Parallel, amdahl};
use space_model::workflow::Node;
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Job {
    pub submit: u64,
    /// The run time at speed 1.
    pub run: u64,
    pub limit: Option<u64>,
    pub cpus: Amount,
    pub user: i64,
    pub task: i64,
    /// If this is set, `run` is the run time with `cpus`, and the job's site picks another number.
    pub range: Option<Range>,
}

/// A range of processes with one core each, whose run time follows Amdahl's law.
#[derive(Clone, Copy)]
pub struct Range {
    pub least: u32,
    pub most: u32,
    pub serial_part: f64,
}

impl Job {
    pub fn least_cpus(&self) -> Amount {
        self.range.map_or(self.cpus, |range| range.least.into())
    }

    /// The run time at speed 1 with these cores, or as many of them as the job can use.
    pub fn run_with(&self, cpus: Amount) -> u64 {
        let Some(Range { most, serial_part, .. }) = self.range else { return self.run };
        let [own, recorded] =
            [cpus.min(most.into()), self.cpus].map(|cpus| amdahl(serial_part, cpus.rounded_up()));
        (self.run as f64 * own / recorded).round() as u64
    }

    /// Its arguments tell a virtual site how long it runs: with one core and by which serial part, if it has a range.
    fn spec(&self) -> JobSpec {
        let program = JobSpec::program(self.task.to_string());
        let mut spec = match self.range {
            None => program.arg(self.run.to_string()).cpus(self.cpus),
            Some(Range { least, most, serial_part }) => {
                let mut spec =
                    program.arg(self.run_with(Amount::ONE).to_string()).arg(serial_part.to_string());
                let parallel = spec.requires.parallel.insert(Parallel::default());
                (parallel.processes, parallel.max_processes) = (Some(least), Some(most));
                spec
            }
        };
        spec.requires.time_seconds = self.limit.map(|limit| Duration::from_millis(limit).as_secs_f64());
        spec
    }
}

pub struct Site {
    pub name: String,
    pub cpus: u64,
    pub speed: f64,
    /// Pairs of a time and the site's cores from then on, in order. The last one restores all cores.
    pub changes: Vec<(u64, u64)>,
}

/// The run of a job that reached its end.
#[derive(Debug, Clone, Copy, Default)]
pub struct Run {
    pub batch: u64,
    pub index: u64,
    pub site: usize,
    pub cpus: Amount,
    pub start: u64,
    pub end: u64,
}

pub struct Scenario<'a> {
    /// In the order of their submission. Each fits some site.
    pub jobs: &'a [Job],
    /// If not empty, the jobs form one workflow with these steps.
    pub steps: &'a [Node],
    pub sites: &'a [Site],
    pub policy: &'a str,
    /// The sites take jobs into queues of their own, and say when each would start.
    pub with_queues: bool,
    /// Those queues let a job start early if it delays no other.
    pub backfills: bool,
    /// The jobs' `--rank` and `--require`. With either, sites state their speed, and report their busy cores as `load`.
    pub rank: Option<String>,
    pub require: Option<String>,
    pub seed: u64,
}

/// The names of the policies, the default first.
pub fn policies() -> [&'static str; POLICIES.len()] {
    POLICIES.map(|policy| policy.name())
}

/// Returns a run for each job, and the number of runs that outages killed.
pub fn run(scenario: &Scenario<'_>) -> Result<(Vec<Run>, u64)> {
    let mut grid = Grid::new(scenario.seed)?;
    grid.ask("admin", SetPolicy(policy(scenario.policy)?))?;
    let has_expressions = scenario.rank.is_some() || scenario.require.is_some();
    let spec = |job: &Job| {
        let mut spec = job.spec();
        (spec.hints.rank, spec.hints.require) = (scenario.rank.clone(), scenario.require.clone());
        spec
    };
    for site in scenario.sites {
        let mut offer = Offer::default();
        (offer.resources.cpus, offer.cpu_type, offer.features) =
            (site.cpus, site.name.clone(), Feature::all_names());
        offer.nodes = 1;
        offer.speed = has_expressions.then_some(site.speed);
        let mut added = site::VirtualSite::new(&site.name, offer, site.speed, scenario.with_queues);
        added.reports_load = has_expressions;
        let number = grid.add_site(if scenario.backfills { added.backfilling() } else { added })?;
        site.changes.iter().for_each(|(time, cpus)| grid.resize_at(*time, number, *cpus));
    }
    if scenario.steps.is_empty() {
        for job in scenario.jobs {
            grid.advance(job.submit)?;
            grid.submit(&job.user.to_string(), 0, vec![spec(job)])?;
        }
    } else {
        grid.submit_steps("0", 0, scenario.jobs.iter().map(spec), scenario.steps.to_vec())?;
    }
    grid.finish()?;
    if grid.runs.len() != scenario.jobs.len() {
        let cause = if scenario.require.is_some() { "; no site meets --require for the others" } else { "" };
        refuse!(Conflict, "only {} of the {} jobs have run{cause}", grid.runs.len(), scenario.jobs.len());
    }
    grid.runs.sort_unstable_by_key(|run| (run.batch, run.index));
    Ok((grid.runs, grid.sites.iter().map(|site| site.killed).sum()))
}
