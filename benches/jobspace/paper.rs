//! The paper's experiment: 100 jobs on 1, 2 and 4 takers of one slot each, beside `xargs -P`.

use crate::{Samples, verdict};
use std::collections::BTreeMap;
use test_support::world::{REPOSITORY, World};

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
            let (mut space, mut xargs) = (Samples::default(), Samples::default());
            for _ in 0..if full { repeats } else { 1 } {
                space.time(|| world.sh(&format!("space run --range 1-{jobs} {ours}")).ok());
                xargs.time(|| world.sh(&format!("seq {jobs} | xargs -P{slots} -I% {theirs}")).ok());
            }
            let mut shares = BTreeMap::new();
            for job in world.space(&["jobs", "last", "--json"]).json() {
                *shares.entry(job["taker"].to_string()).or_insert(0.0) += 1.0;
            }
            let speed_up = *alone.get_or_insert(space.median()) / space.median();
            println!(
                " {slots} takers: {}, speed-up {speed_up:.2}, last shares {:?}; xargs {}",
                space.shown(),
                shares.values(),
                xargs.shown()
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
