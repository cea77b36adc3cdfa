//! Jobs with a range of processes in a busy queue of a real Slurm: tuned, and always at their widest. The simulator predicts both
//! runs from the same plan.

use crate::cluster::with_slurm;
use crate::{Size, verdict};
use std::time::{Duration, Instant, SystemTime};
use test_support::batch_system::Instance;
use test_support::world::World;

/// The cores of the test cluster.
const CORES: u64 = 8;
const SERIAL_PART: f64 = 0.1;

/// A job of the plan, in seconds.
struct Job {
    submit: f64,
    /// With one process, if it has a range.
    run: f64,
    minutes: u64,
    /// None for ours, which have from one process to all cores. The others go straight to `sbatch`.
    cpus: Option<u64>,
}

/// A job's cores, and its flow time: the seconds from its submission to its end.
type Flow = (u64, f64);

pub fn run(size: Size) {
    with_slurm(size, measure);
}

/// The other users' jobs alone would use nine tenths of the cluster. They ask for more time than they need.
fn plan(size: Size, seed: u64) -> Vec<Job> {
    let (mut random, scale, mut jobs) = (fastrand::Rng::with_seed(seed), size.of(1.0, 0.01), Vec::new());
    for number in 0..size.of(18, 2) {
        let (submit, run) = (14.0 * f64::from(number) * scale, f64::from(random.u32(25..=55)) * scale);
        jobs.push(Job { submit, run, minutes: random.u64(1..=2), cpus: Some(random.u64(1..=4)) });
        if number % 3 == 1 {
            jobs.push(Job { submit: submit + 7.0 * scale, run: 30.0 * scale, minutes: 2, cpus: None });
        }
    }
    jobs
}

fn on_slurm(plan: &[Job], tunes: bool) -> Vec<Flow> {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let site = format!("backend = 'slurm'\nmode = 'direct'\nbatch.poll = '2s'\nbatch.tune = {tunes}");
    let (_head, ends) = (world.site("head", &site), world.path("ends").display().to_string());
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let (began, mut submitted) = (Instant::now(), Vec::new());
    for (number, Job { submit, run, minutes, cpus }) in plan.iter().enumerate() {
        std::thread::sleep(Duration::from_secs_f64(*submit).saturating_sub(began.elapsed()));
        submitted.push(now());
        let end = |cpus: &str| format!("echo $NUMBER {cpus} $(date +%s.%N) >>{ends}");
        if let Some(cpus) = cpus {
            let script = format!("sleep {run}; {}", end("$SLURM_NTASKS"));
            world
                .sh(&format!("NUMBER={number} sbatch -o /dev/null -n {cpus} -t {minutes} --wrap '{script}'"))
                .ok();
        } else {
            let seconds = format!("{run} * ({SERIAL_PART} + (1 - {SERIAL_PART}) / $SPACE_PROCESSES)");
            let script = format!(
                "[ $SLURM_PROCID = 0 ] || exit 0; sleep $(awk \"BEGIN {{ print {seconds} }}\"); {}",
                end("$SPACE_PROCESSES")
            );
            let options = format!("--processes 1-{CORES} --time {minutes}m --env NUMBER={number}");
            world.sh(&format!("space submit {options} --shell -- '{script}'")).ok();
        }
    }
    // Each wait is for one more job, since it gives up after two minutes.
    let words = (1..=plan.len()).fold(Vec::new(), |_, ended| world.words("ends", 3 * ended));
    let mut flows = vec![(0, 0.0); plan.len()];
    for end in words.chunks(3) {
        let number: usize = end[0].parse().unwrap();
        flows[number] = (end[1].parse().unwrap(), end[2].parse::<f64>().unwrap() - submitted[number]);
    }
    flows
}

fn simulated(plan: &[Job], tunes: bool) -> Vec<Flow> {
    let line = |Job { submit, run, minutes, cpus }: &Job| {
        let (program, cpus, limit) = (u8::from(cpus.is_none()), cpus.unwrap_or(1), 60 * minutes);
        format!("1 {submit} -1 {run} {cpus} -1 -1 -1 {limit} -1 1 1 -1 {program} -1 -1 -1 -1\n")
    };
    let world = World::without_server();
    world.write("trace", plan.iter().map(line).collect::<String>());
    world.write("ranges", format!("1 {}-{CORES} {SERIAL_PART}", if tunes { 1 } else { CORES }));
    let options = "--mode backfill --policy earliest-start --ranges ranges --runs runs";
    world.sh(&format!("space simulate trace --sites {CORES} {options}")).ok();
    let flow = |line: &str| {
        let fields: Vec<f64> = line.split(',').filter_map(|field| field.parse().ok()).collect();
        (fields[3] as u64, fields[2] - fields[0])
    };
    world.read("runs").lines().skip(1).map(flow).collect()
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

/// Prints a run beside its prediction, and returns the mean flow time of our jobs.
fn report(plan: &[Job], tunes: bool, real: &[Flow]) -> f64 {
    let predicted = simulated(plan, tunes);
    let of = |flows: &[Flow], is_ours: bool| -> Vec<Flow> {
        plan.iter()
            .zip(flows)
            .filter(|(job, _)| job.cpus.is_none() == is_ours)
            .map(|(_, flow)| *flow)
            .collect()
    };
    let mean_flow = |flows: &[Flow]| mean(flows.iter().map(|(_, seconds)| *seconds));
    for (source, flows) in [("Slurm", real), ("simulated", &predicted)] {
        let (ours, others) = (of(flows, true), of(flows, false));
        println!(
            "  {}, {source}: our jobs take {:.1} s with {:?} processes, and the others {:.1} s",
            if tunes { "tuned" } else { "widest" },
            mean_flow(&ours),
            ours.iter().map(|(cpus, _)| *cpus).collect::<Vec<_>>(),
            mean_flow(&others)
        );
    }
    let mut errors: Vec<_> =
        real.iter().zip(&predicted).map(|(real, own)| 100.0 * (own.1 / real.1 - 1.0).abs()).collect();
    errors.sort_by(f64::total_cmp);
    println!(
        "    error of a job's flow time: median {:.1}%, mean {:.1}%, largest {:.1}%",
        errors[errors.len() / 2],
        mean(errors.iter().copied()),
        errors[errors.len() - 1]
    );
    mean_flow(&of(real, true))
}

/// The jobs only sleep, so all runs go on at once, each in a Slurm of its own.
fn measure(size: Size) {
    let plans: Vec<_> = (1..=size.of(3, 1)).map(|seed| plan(size, seed)).collect();
    let runs: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = plans
            .iter()
            .map(|plan| [true, false].map(|tunes| scope.spawn(move || on_slurm(plan, tunes))))
            .collect();
        threads.into_iter().map(|pair| pair.map(|thread| thread.join().unwrap())).collect()
    });
    for (seed, (plan, [tuned, widest])) in (1..).zip(plans.iter().zip(&runs)) {
        println!("  seed {seed}, mean times from submission to end");
        let (tuned, widest) = (report(plan, true, tuned), report(plan, false, widest));
        verdict("times as soon as the widest", widest / tuned, 1.0..);
    }
}
