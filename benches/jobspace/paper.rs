//! The paper's experiment: 100 jobs on 1, 2 and 4 takers of one slot each, beside `xargs -P` and the paper's own baseline.

use crate::{Samples, verdict};
use space_client::JobSpec;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;
use test_support::world::{REPOSITORY, World};

/// The baseline keeps this many jobs at each site, so that the next one is there when a job ends.
const PUSHED: usize = 2;
const POLL: Duration = Duration::from_millis(10);

/// The paper's baseline: a client deals the jobs out to the sites in turn, submits each by itself and polls it until it is
/// done. A site is a server of its own with one taker, so the two ways differ only in who chooses the site.
fn push_and_poll(sites: &[World], spec: &JobSpec, jobs: usize) {
    let follow = |number: usize, site: &World| {
        let (client, mut left, mut pushed) =
            (site.client(), (number..jobs).step_by(sites.len()), VecDeque::new());
        loop {
            let more = left.by_ref().take(PUSHED - pushed.len());
            pushed.extend(more.map(|_| client.submit([spec.clone()]).unwrap().batch));
            if pushed.is_empty() {
                return;
            }
            std::thread::sleep(POLL);
            pushed.retain(|batch| {
                let status = client.status(*batch).unwrap();
                assert_eq!(status.failed, 0);
                !status.is_done()
            });
        }
    };
    std::thread::scope(|scope| {
        for (number, site) in sites.iter().enumerate() {
            scope.spawn(move || follow(number, site));
        }
    });
}

pub fn run(full: bool) {
    let jobs = if full { 100 } else { 4 };
    let cases = [
        ("Date", format!("{REPOSITORY}/examples/date.jsdl"), "date", 21),
        ("sleep 0.1", "-- sleep 0.1".into(), "sleep 0.1", 3),
    ];
    for (name, ours, theirs, repeats) in cases {
        println!("{jobs} jobs of {name}");
        let mut alone = None;
        for slots in [1, 2, 4] {
            let world = World::new();
            let _takers: Vec<_> =
                (0..slots).map(|number| world.taker(&format!("t{number}"), &["--cpus", "1"])).collect();
            let sites: Vec<_> = (0..slots).map(|_| World::new()).collect();
            let _site_takers: Vec<_> = sites.iter().map(|site| site.taker("t", &["--cpus", "1"])).collect();
            let mut words = theirs.split(' ');
            let spec = JobSpec::program(words.next().unwrap()).args(words);
            let [mut space, mut xargs, mut pushing] = <[Samples; 3]>::default();
            for _ in 0..if full { repeats } else { 1 } {
                space.time(|| world.sh(&format!("space run --range 1-{jobs} {ours}")).ok());
                xargs.time(|| world.sh(&format!("seq {jobs} | xargs -P{slots} -I% {theirs}")).ok());
                pushing.time(|| push_and_poll(&sites, &spec, jobs as usize));
            }
            let mut shares = BTreeMap::new();
            for job in world.space(&["jobs", "last", "--json"]).json() {
                *shares.entry(job["taker"].to_string()).or_insert(0.0) += 1.0;
            }
            let speed_up = *alone.get_or_insert(space.median()) / space.median();
            println!(
                " {slots} takers: {}, speed-up {speed_up:.2}, last shares {:?}; xargs {}; push and poll {}",
                space.shown(),
                shares.values(),
                xargs.shown(),
                pushing.shown()
            );
            if name == "Date" {
                verdict("times xargs", space.median() / xargs.median(), ..=2.0);
            } else if slots == 4 {
                verdict("speed-up", speed_up, 3.8..);
                let even = f64::from(jobs) / f64::from(slots);
                verdict(
                    "percent from an even share",
                    shares.values().map(|share| (share / even - 1.0).abs() * 100.0).fold(0.0, f64::max),
                    ..=10.0,
                );
            }
        }
    }
}
