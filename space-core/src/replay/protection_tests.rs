//! Checks quotes and the planner's choice of protection against what then happens on virtual sites that interrupt jobs.
//!
//! `SEEDS=0..1000 cargo test --release -p space-core protection_tests -- --nocapture` prints the figures for more runs.

use super::grid::Grid;
use super::site::VirtualSite;
use crate::simulation::seeds;
use crate::state_machine::{GetQuotes, GetStatus};
use fastrand::Rng;
use space_model::id::Id;
use space_model::job::{Cause, JobResult};
use space_model::spec::{Axis, JobSpec, Offer, Range};
use space_model::wire::{Assignment, JobGroup, QuoteRequest};
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

/// The seconds that saving or restoring a checkpoint takes, as in Hwang and Kesselman's experiment.
const SAVE: f64 = 0.5;

/// Runs jobs whose attempts are interrupted after a random time. Times are in seconds.
struct Machines {
    random: Rng,
    between_failures: f64,
    /// The share by which run times vary, up or down.
    variation: f64,
    /// For each job, the checkpoints that its attempts take: when, and after how much work.
    checkpoints: HashMap<String, Vec<(f64, f64)>>,
}

impl Machines {
    fn run(&mut self, job: &Assignment, now: f64) -> (f64, JobResult) {
        let (recovery, usual) = (&job.spec.recovery, job.spec.command.arguments[0].parse::<f64>().unwrap());
        let work = usual * (1.0 + self.variation * (2.0 * self.random.f64() - 1.0));
        let interval =
            recovery.checkpoint_seconds.filter(|_| !recovery.checkpoint.is_empty()).unwrap_or(f64::MAX);
        let taken = self.checkpoints.entry(job.id.clone()).or_default();
        let mut done =
            taken.iter().filter(|(time, _)| *time <= now).map(|(_, done)| *done).fold(0.0, f64::max);
        let (mut time, lasts) =
            (if done > 0.0 { SAVE } else { 0.0 }, -self.between_failures * (1.0 - self.random.f64()).ln());
        while done + interval < work {
            (done, time) = (done + interval, time + interval + SAVE);
            taken.extend((time <= lasts).then_some((now + time, done)));
        }
        match time + work - done {
            end if end <= lasts => (end, JobResult::exited(0)),
            _ => (lasts, JobResult::failure(Cause::Lost, "its machine crashed")),
        }
    }
}

fn sites(takers: u64, cpus: u64, between_failures: f64, variation: f64) -> (Grid, Rc<RefCell<Machines>>) {
    let machines =
        Machines { random: Rng::with_seed(0), between_failures, variation, checkpoints: HashMap::new() };
    let (mut grid, machines) = (Grid::new(0).unwrap(), Rc::new(RefCell::new(machines)));
    for number in 0..takers {
        let (mut offer, machines) = (Offer::default(), machines.clone());
        (offer.resources.cpus, offer.site) = (cpus, Some("grid".into()));
        let mut site = VirtualSite::new(&format!("t{number}"), offer, 1.0, false);
        site.script = Some(Rc::new(move |job, now| {
            let (seconds, result) = machines.borrow_mut().run(job, now as f64 / 1000.0);
            ((seconds * 1000.0) as u64, result)
        }));
        grid.add_site(site).unwrap();
    }
    (grid, machines)
}

/// The seconds until all jobs have succeeded. None if one fails.
fn time_of(grid: &mut Grid, job: &JobSpec, jobs: i64) -> Option<f64> {
    let began = grid.now;
    let batch = grid
        .submit("ann", 0, vec![job.clone().sweep(Axis::range("n", Range::new(1, jobs, 1)))])
        .unwrap()
        .batch;
    grid.runs.clear();
    loop {
        grid.advance_to_next_end().unwrap();
        let status = grid.ask("ann", GetStatus(Id::Batch(batch))).unwrap();
        if status.is_done() {
            return status.is_success().then(|| (grid.now - began) as f64 / 1000.0);
        }
    }
}

#[test]
fn a_stated_probability_holds() {
    let runs = seeds(0..60);
    // Several rounds on few slots, and one round with room for replicas.
    for (takers, jobs, between_failures, deadline) in [(2, 12, 60.0, 43), (2, 12, 60.0, 49), (6, 4, 25.0, 14)]
    {
        let (mut grid, machines) = sites(takers, 2, between_failures, 0.2);
        let job = JobSpec::program("x").arg("10");
        time_of(&mut grid, &job, 200);
        let (job, mut stated, mut met) = (job.deadline(Duration::from_secs(deadline)), 0.0, 0.0);
        for seed in runs.clone() {
            machines.borrow_mut().random = Rng::with_seed(seed + 1);
            let group = JobGroup { spec: job.clone(), jobs, task: "x".into(), estimate_seconds: None };
            let request = QuoteRequest { groups: vec![group], goal: job.goal().unwrap(), max_running: None };
            let quotes = grid.ask("ann", GetQuotes(request)).unwrap().quotes;
            let in_time = quotes.iter().filter(|quote| quote.finish_seconds <= deadline as f64);
            stated += in_time.map(|quote| quote.probability).fold(0.0, f64::max);
            met +=
                f64::from(time_of(&mut grid, &job, jobs as i64).is_some_and(|time| time <= deadline as f64));
        }
        let count = runs.clone().count() as f64;
        let (stated, met) = (stated / count, met / count);
        println!("{jobs} jobs on {takers} takers by {deadline} s: stated {stated:.3}, met {met:.3}");
        // A few runs differ from the truth by chance.
        let chance = if count < 1000.0 { 2.0 * (stated * (1.0 - stated) / count).sqrt() } else { 0.0 };
        assert!((stated - met).abs() <= 0.03 + chance);
    }
}

/// A job of 30 s, with 20 checkpoints and three replicas, as in Hwang and Kesselman's "Grid Workflow" of 2003.
#[test]
fn the_planner_chooses_about_as_well_as_the_best_technique_at_every_failure_rate() {
    let (runs, mut plain) = (seeds(0..30), JobSpec::program("x").arg("30"));
    plain.recovery.lost_retries = Some(10_000);
    let (mut saving, replicated) = (plain.clone().checkpoint("state"), |job: &JobSpec| {
        let mut job = job.clone();
        job.recovery.replicas = Some(3);
        job
    });
    let mut planned = saving.clone().deadline(Duration::from_secs(31));
    (saving.recovery.checkpoint_seconds, planned.recovery.lost_retries) = (Some(1.5), None);
    let techniques = [plain.clone(), saving.clone(), replicated(&plain), replicated(&saving), planned];
    println!("seconds between failures: retries, checkpoints, replicas, both, planned");
    for between_failures in [10.0, 15.0, 20.0, 30.0, 50.0, 100.0] {
        let (mut grid, machines) = sites(3, 1, between_failures, 0.0);
        let means = techniques.clone().map(|job| {
            let times = runs.clone().map(|seed| {
                machines.borrow_mut().random = Rng::with_seed(seed);
                time_of(&mut grid, &job, 1).unwrap()
            });
            times.sum::<f64>() / runs.clone().count() as f64
        });
        println!("{between_failures}: {means:.1?}");
        let [retries, _, replicas, both, planned] = means;
        assert!(planned <= 1.1 * means[..4].iter().copied().fold(f64::MAX, f64::min));
        assert!(between_failures > 10.0 || both < replicas && replicas < retries);
        assert!(between_failures < 100.0 || replicas < both);
    }
}
