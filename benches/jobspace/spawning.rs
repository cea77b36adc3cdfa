//! Real jobs on real takers, beside HyperQueue, `xargs` and GNU parallel.

use crate::peers::{HyperQueue, find};
use crate::{Samples, Size, time, verdict};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use test_support::world::World;

/// The limit for any broker: two threads that do nothing but start `date` and wait for it. Rust does that with `posix_spawn`.
fn bare_loop(world: &World, date: &Path, jobs: u64) {
    let out = std::fs::File::create(world.path("out")).unwrap();
    let half = || {
        let mut command = world.command(date);
        command.stdin(Stdio::inherit()).stdout(out.try_clone().unwrap());
        (0..jobs / 2).for_each(|_| assert!(command.status().unwrap().success()));
    };
    std::thread::scope(|scope| {
        scope.spawn(half);
        half();
    });
}

pub fn date(size: Size) {
    // Many short turns, since the machine's speed drifts more than the cases differ.
    let (jobs, date) = (size.of(10_000, 20), find("date").unwrap());
    let [mut ours, mut local, mut bare, mut xargs, mut parallel, mut in_files, mut streamed] =
        <[Samples; 7]>::default();
    for turn in 0..size.of(7, 1) {
        let world = World::new();
        let _taker = world.taker("t", &["--cpus", "2"]);
        let lines = |command: String, count: u64| {
            assert_eq!(world.sh(&format!("{command} >out; wc -l <out")).ok().trim(), count.to_string())
        };
        ours.time(|| lines(format!("space run --range 1-{jobs} -- date"), jobs));
        bare.time(|| bare_loop(&world, &date, jobs));
        local.time(|| lines(format!("space run --local -j2 --range 1-{jobs} -- date"), jobs));
        if find("xargs").is_some() {
            xargs.time(|| lines(format!("seq {jobs} | xargs -P2 -I% date"), jobs));
        }
        if turn % 3 > 0 {
            continue;
        }
        if find("parallel").is_some() {
            parallel.time(|| lines(format!("seq {} | HOME=. parallel -j2 -N0 date", jobs / 20), jobs / 20));
        }
        for (samples, output) in [(&mut in_files, "--stderr none"), (&mut streamed, "--stream log")] {
            if let Some(hq) = HyperQueue::start("hq", 2) {
                samples.time(|| hq.run(&format!("submit --array 1-{jobs} {output} --wait date")));
            }
        }
    }
    println!("  {jobs} jobs of date: {}; with --local {}", ours.rates(jobs), local.rates(jobs));
    let peers = [
        ("the bare loop", &bare, jobs, 0.9),
        ("xargs -P2", &xargs, jobs, 1.05),
        ("GNU parallel", &parallel, jobs / 20, 2.0),
        ("HyperQueue, output in files", &in_files, jobs, 2.0),
        ("HyperQueue, output streamed", &streamed, jobs, 2.0),
    ];
    for (name, theirs, count, target) in peers.into_iter().filter(|(_, samples, ..)| !samples.0.is_empty()) {
        println!("  {name}: {}", theirs.rates(count));
        let ratio = |ours: &Samples| jobs as f64 / ours.median() / (count as f64 / theirs.median());
        verdict("  times that, with a server", ratio(&ours), target..);
        verdict("  times that, with --local", ratio(&local), target..);
    }
}

/// The built-in sensors and four of the site's own, which are read each second, against a taker that reports none.
pub fn sensors(size: Size) {
    let own: String =
        (1..=4).map(|n| format!("sensors.s{n} = {{ command = ['echo', '1'], every = '1s' }}\n")).collect();
    let (jobs, mut samples) = (size.of(5000, 5), <[Samples; 3]>::default());
    for _ in 0..size.of(7, 1) {
        for (samples, site) in samples.iter_mut().zip(["report_sensors = []", "", &own]) {
            let world = World::new();
            let _taker = world.site("t", &format!("cpus = 2\n{site}"));
            samples.time(|| world.sh(&format!("space run --range 1-{jobs} -- date >out")).ok());
        }
    }
    let [none, built_in, own] = samples.each_ref().map(|samples| samples.rates(jobs));
    println!("  {jobs} jobs of date: {built_in}; with four more sensors {own}; with none reported {none}");
    verdict("times as long as with none", samples[1].median() / samples[0].median(), ..=1.03);
}

pub fn latency(size: Size) {
    let (world, hq) = (World::new(), HyperQueue::start("hq", 2));
    let (_taker, mut ours, mut theirs) =
        (world.taker("t", &["--cpus", "2"]), Samples::default(), Samples::default());
    let rest = || std::thread::sleep(Duration::from_millis(30));
    for _ in 0..size.of(300, 2) {
        rest();
        ours.time(|| {
            assert!(
                world
                    .command("space")
                    .args(["run", "--", "date"])
                    .stdout(Stdio::null())
                    .stderr(Stdio::null())
                    .status()
                    .unwrap()
                    .success()
            )
        });
        rest();
        theirs.0.extend(hq.as_ref().and_then(HyperQueue::time_one_job));
    }
    for (name, percent) in [("median", 50), ("99th percentile", 99)] {
        println!("  one job, {name}: {}", time(ours.percentile(percent)));
        if !theirs.0.is_empty() {
            verdict(
                &format!("times HyperQueue's {}", time(theirs.percentile(percent))),
                ours.percentile(percent) / theirs.percentile(percent),
                ..=0.5,
            );
        }
    }
}

pub fn sleeps(size: Size) {
    let (world, rounds) = (World::new(), size.of(100, 1));
    let (_taker, mut ours, mut xargs) =
        (world.taker("t", &["--cpus", "64"]), Samples::default(), Samples::default());
    for _ in 0..size.of(3, 1) {
        ours.time(|| world.sh(&format!("space run --range 1-{} -- sleep 0.1", 64 * rounds)).ok());
        xargs.time(|| world.sh(&format!("seq {} | xargs -P64 -I% sleep 0.1", 64 * rounds)).ok());
    }
    let share = |samples: &Samples| 10.0 * f64::from(rounds) / samples.median();
    println!(
        "  {} sleeps of 100 ms on 64 slots: {}; xargs reaches {:.1}% of the ideal",
        64 * rounds,
        ours.shown(),
        share(&xargs)
    );
    verdict("percent of the ideal", share(&ours), 98.0..);
}

/// Mostly short jobs with a long one now and then, on takers of 1, 2 and 6 slots, of which the first is four times as slow.
pub fn prefetch(size: Size) {
    let mut random = fastrand::Rng::with_seed(1);
    let times: String =
        (0..size.of(1500, 9)).map(|_| if random.u8(..100) == 0 { "500\n" } else { "5\n" }).collect();
    let [mut with, mut without] = <[Samples; 2]>::default();
    for _ in 0..size.of(7, 1) {
        for (samples, prefetch) in [(&mut with, true), (&mut without, false)] {
            let world = World::new();
            let _takers = [(1, 4), (2, 1), (6, 1)].map(|(cpus, slowness)| {
                let site = world.write(
                    &format!("{cpus}.toml"),
                    format!("cpus = {cpus}\nprefetch = {prefetch}\nenv.SLOWNESS = '{slowness}'"),
                );
                world.taker(&format!("t{cpus}"), &["--config", &site])
            });
            world.write("times", &times);
            samples.time(|| {
                world.sh("space run --each-line times --shell -- 'exec sleep $(({} * SLOWNESS))e-3'").ok()
            });
        }
    }
    println!("  with prefetching {}, without {}", with.shown(), without.shown());
    verdict("times that without", with.median() / without.median(), ..=1.05);
}

pub fn idle(size: Size) {
    let world = World::new();
    let taker = world.taker("t", &[]);
    world.sh(&format!("space run --range 1-{} -- true", size.of(2000, 2))).ok();
    let own = taker.0.id().to_string();
    let processes = world.sh(&format!("echo {own}; cat /proc/{own}/task/*/children")).ok();
    let sum = |files: &str, line: &str, word: usize| {
        let texts = processes
            .split_whitespace()
            .map(|pid| world.sh(&format!("cat /proc/{pid}/{files} | grep '^{line}'")).ok())
            .collect::<String>();
        texts
            .lines()
            .map(|line| line.split_whitespace().nth(word).unwrap().parse::<f64>().unwrap())
            .sum::<f64>()
    };
    // Threads that have nothing to do end after ten seconds.
    std::thread::sleep(Duration::from_secs(size.of(12, 0)));
    let (before, watched) = (sum("task/*/schedstat", "", 0), Duration::from_millis(size.of(21_000, 10)));
    std::thread::sleep(watched);
    verdict(
        "percent of a core, with its spawner",
        (sum("task/*/schedstat", "", 0) - before) / 1e7 / watched.as_secs_f64(),
        ..0.05,
    );
    println!(
        "  their resident memory, with shared pages counted twice: {:.1} MB",
        sum("status", "VmRSS:", 1) * 1.024e-3
    );
    verdict(
        "MB, with shared pages counted once",
        (sum("status", "RssAnon:", 1) * 1024.0 + taker.memory("RssFile").unwrap() as f64) / 1e6,
        ..15.0,
    );
}
