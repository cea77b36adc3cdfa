//! Workflows, beside `make` and a shell loop.

use crate::peers::find;
use crate::{Samples, Size, drivers, time, verdict};
use space_client::{Axis, BatchOptions, JobSpec, Range, Step, When, Workflow};
use space_model::xml::Document;
use std::fmt::Write;
use test_support::world::{REPOSITORY, World};

const SLOTS: &str = "16";

/// Each task sleeps for this share of its run time.
const SCALE: f64 = 0.02;

pub fn montage(size: Size) {
    let file = format!("{REPOSITORY}/../shared/workflows/Montage_{}.xml", size.of(1000, 25));
    let (Ok(bytes), Some(_)) = (std::fs::read(&file), find("make")) else {
        return println!("  left out, since it needs make and {file}");
    };
    let (workflow, _) = Workflow::read(&Document::read_large(&bytes).unwrap()).unwrap();
    let (mut makefile, mut steps, mut all) = (String::new(), String::new(), String::new());
    let plain = |name: &str| name.replace(['[', ']'], "_");
    for step in &workflow.steps {
        let (name, seconds) =
            (plain(&step.name), step.estimate.unwrap().as_secs_f64() * size.of(SCALE, 0.001));
        let parents: Vec<String> = step.after.iter().map(|edge| plain(&edge.from)).collect();
        writeln!(makefile, "{name}: {}\n\t@sleep {seconds:.4}", parents.join(" ")).unwrap();
        let keys = format!("name = '{name}'\nafter = {parents:?}\nestimate = '{seconds:.4}s'");
        writeln!(steps, "[[step]]\n{keys}\ncommand = ['sleep', '{seconds:.4}']").unwrap();
        write!(all, " {name}").unwrap();
    }
    let (mut ours, mut make) = (Samples::default(), Samples::default());
    for _ in 0..size.of(3, 1) {
        let world = World::new();
        let _taker = world.taker("t", &["--cpus", SLOTS]);
        world.write("Makefile", format!(".PHONY: all{all}\nall:{all}\n{makefile}"));
        world.write("montage.toml", &steps);
        ours.time(|| world.sh("space run montage.toml").ok());
        make.time(|| world.sh(&format!("make -j{SLOTS}")).ok());
    }
    println!("  {} sleeps on {SLOTS} slots: {}; make {}", workflow.steps.len(), ours.shown(), make.shown());
    verdict("times make", ours.median() / make.median(), ..=1.1);
}

fn chain_of(length: u64) -> String {
    let after = |number| if number > 1 { format!("after = 's{}'", number - 1) } else { String::new() };
    (1..=length)
        .map(|number| format!("[[step]]\nname = 's{number}'\ncommand = ['/bin/true']\n{}\n", after(number)))
        .collect()
}

pub fn chain(size: Size) {
    let (world, [mut ours, mut shell]) = (World::new(), <[Samples; 2]>::default());
    let (_taker, links) = (world.taker("t", &["--cpus", "2"]), size.of(1000, 5));
    world.write("chain.toml", chain_of(links));
    for _ in 0..size.of(7, 1) {
        ours.time(|| world.sh("space run chain.toml").ok());
        shell.time(|| world.sh(&format!("for n in $(seq {links}); do /bin/true; done")).ok());
    }
    println!("  a chain of {links}: {}; a shell loop {}", ours.shown(), shell.shown());
    verdict("times the loop", ours.median() / shell.median(), ..=2.0);
}

pub fn long_chain(size: Size) {
    let (world, mut long, many) = (World::new(), Samples::default(), size.of(100_000, 20));
    let _taker = world.taker("t", &["--cpus", "2"]);
    world.write("chain.toml", chain_of(many));
    long.time(|| world.sh("space run chain.toml").ends(0, &format!("{many} succeeded")));
    let memory = world.server.as_ref().and_then(|server| server.memory("VmHWM")).unwrap();
    println!(
        "  a chain of {many}: {}, and the server peaks at {} MB",
        time(long.median()),
        memory / 1_000_000
    );
}

/// The seconds and the server's growth in bytes for two steps of so many jobs, with a barrier between or without.
fn two_steps(jobs: u64, has_barrier: bool) -> (f64, f64) {
    let (world, mut samples) = (World::new(), Samples::default());
    let peak = || world.server.as_ref().and_then(|server| server.memory("VmHWM")).unwrap() as f64;
    let (sweep, before) =
        (JobSpec::program("true").sweep(Axis::range("", Range::new(1, jobs as i64, 1))), peak());
    let second = Step::new("b", sweep.clone());
    let second = if has_barrier { second.after("a", When::Success) } else { second };
    samples.time(|| {
        let workflow = Workflow::new().step(Step::new("a", sweep)).step(second);
        world.client().submit_workflow(&BatchOptions::default(), workflow).unwrap();
        drivers::finish_jobs(&world, 2 * jobs);
    });
    assert!(world.client().status(1).unwrap().is_success());
    (samples.median(), peak() - before)
}

pub fn barrier(size: Size) {
    let jobs = size.of(100_000, 200);
    let [small, large, free] = [(jobs / 10, true), (jobs, true), (jobs, false)].map(|(jobs, has_barrier)| {
        let mut runs: Vec<_> = (0..size.of(3, 1)).map(|_| two_steps(jobs, has_barrier)).collect();
        runs.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (seconds, bytes) = runs[runs.len() / 2];
        let barrier = if has_barrier { "a" } else { "no" };
        println!("  two steps of {jobs} with {barrier} barrier: {}, {:.0} MB", time(seconds), bytes / 1e6);
        (seconds, bytes)
    });
    // The pairs are a hundred times as many.
    verdict("time with ten times the jobs", large.0 / small.0, ..=15.0);
    verdict("memory with ten times the jobs", large.1 / small.1, ..=15.0);
    println!(
        "  over no barrier: {:.2} times the time, {:.2} times the memory",
        large.0 / free.0,
        large.1 / free.1
    );
}
