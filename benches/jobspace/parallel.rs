//! `space parallel` beside GNU parallel, with the same command lines.

use crate::peers::find;
use crate::{Samples, Size, verdict};
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use test_support::world::World;

pub fn run(size: Size) {
    let world = World::without_server();
    let programs: Vec<_> =
        ["space parallel"].into_iter().chain(find("parallel").map(|_| "parallel")).collect();
    let bash = |line: &str| {
        let mut command = world.command("bash");
        command
            .args(["-c", &format!("{line}; exit $?")])
            .env("HOME", world.path(""))
            .env("PWD", world.path(""));
        command
    };
    let times = |rounds: u32, time: &dyn Fn(&str, &mut Samples)| {
        let mut all = <[Samples; 2]>::default();
        for _ in 0..size.of(rounds, 1) {
            programs.iter().zip(&mut all).for_each(|(program, samples)| time(program, samples));
        }
        all
    };
    // Each line prints one number for each job, and those must have this sum.
    let to_the_end = |line: &str, sum: u64| {
        times(3, &|program, samples| {
            let output = samples.time(|| bash(&line.replace("PARALLEL", program)).output().unwrap());
            let numbers =
                str::from_utf8(&output.stdout).unwrap().lines().map(|line| line.parse::<u64>().unwrap());
            assert_eq!(numbers.sum::<u64>(), sum, "{program}");
        })
    };
    let report = |what: &str,
                  [ours, theirs]: [Samples; 2],
                  shown: &dyn Fn(&Samples) -> String,
                  target: Option<f64>| {
        println!("  {what}: {}", shown(&ours));
        if !theirs.0.is_empty() {
            let ratio = theirs.median() / ours.median();
            println!("  GNU parallel: {}, ratio {ratio:.2}", shown(&theirs));
            target.into_iter().for_each(|target| verdict("times as fast", ratio, target..));
        }
    };

    let jobs = size.of(2_000, 4);
    for (what, command, target) in [("a program", "expr", Some(5.0)), ("shell code", "echo", None)] {
        let samples = to_the_end(&format!("seq {jobs} | PARALLEL -j2 {command}"), jobs * (jobs + 1) / 2);
        report(&format!("{jobs} short jobs, each {what}"), samples, &|samples| samples.rates(jobs), target);
    }

    let megabytes = size.of(500, 2);
    world.write("lines", format!("{}\n", "x".repeat(99)).repeat(megabytes as usize * 10_000));
    let samples = to_the_end("cat lines | PARALLEL -j2 --pipe wc -l", megabytes * 10_000);
    report("--pipe, in MB", samples, &|samples| samples.rates(megabytes), Some(2.0));

    let samples = times(21, &|program, samples| {
        let mut child = samples.time(|| {
            let mut child =
                bash(&format!("{program} -j2 echo ::: a b c d")).stdout(Stdio::piped()).spawn().unwrap();
            assert_eq!(
                BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap().len(),
                1
            );
            child
        });
        assert!(child.wait().unwrap().success());
    });
    report("the first result", samples, &Samples::shown, Some(3.0));
}
