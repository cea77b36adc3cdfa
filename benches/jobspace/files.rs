//! Large files beside curl and nginx, a shared input, and a large sweep beside `sort`.

use crate::{Samples, verdict};
use std::sync::atomic::Ordering;
use test_support::relay::Relay;
use test_support::world::{World, noise};

pub fn run(full: bool) {
    large_file(if full { 1_000_000_000 } else { 1_000_000 }, if full { 3 } else { 1 });
    shared_input(if full { 1000 } else { 10 }, if full { 100_000_000 } else { 1_000_000 });
    large_sweep(if full { 1_000_000 } else { 1000 });
}

/// In and out: the client sends the file, a taker fetches it and sends it back changed, and the
/// client fetches that. curl makes the same four transfers.
fn large_file(bytes: usize, repeats: u64) {
    let [mut ours, mut curl, mut durable] = [(); 3].map(|()| Samples::default());
    let mut peak = 0;
    for seed in 0..repeats {
        let world = World::new();
        if world.sh("command -v nginx && command -v curl").code != Some(0) {
            return println!("nginx or curl is absent");
        }
        let ((_nginx, url), taker) = (world.nginx(), world.taker("t", &[]));
        world.write("in", noise(seed, bytes));
        world.sh("sync").ok();
        let run = ["run", "--input", "in", "--into", "out", "--shell", "--", "echo >>in"];
        let client = ours.time(|| world.spawn(world.command("space").args(run), "run.log").peak_memory());
        assert_eq!(world.path("out/1/in").metadata().unwrap().len(), bytes as u64 + 1);
        peak = [
            peak,
            client,
            taker.memory("VmHWM").unwrap(),
            world.server.as_ref().unwrap().memory("VmHWM").unwrap(),
        ]
        .into_iter()
        .max()
        .unwrap();
        for (samples, check) in [(&mut curl, "true"), (&mut durable, "sync")] {
            world.sh("rm -rf out web a b; sync").ok();
            samples.time(|| world.sh(&format!("curl -fsST in {url}/a && {check} web/a && curl -fsSo a {url}/a && curl -fsST a {url}/b && {check} web/b && curl -fsSo b {url}/b")).ok());
        }
    }
    println!(
        "{bytes} bytes in and out: {}; curl and nginx {}, or {} with the uploads synced",
        ours.shown(),
        curl.shown(),
        durable.shown()
    );
    verdict("times the speed of the faster curl", curl.median().min(durable.median()) / ours.median(), 0.5..);
    verdict("MB in the largest of our processes", peak as f64 / 1e6, ..=100.0);
}

fn shared_input(jobs: u64, bytes: usize) {
    let world = World::new();
    let relays = [Relay::to(&world), Relay::to(&world)];
    let _takers = [("a", &relays[0]), ("b", &relays[1])]
        .map(|(name, relay)| world.taker(name, &["--cpus", "1", "--access", &relay.access]));
    world.write("db", noise(0, bytes));
    let mut samples = Samples::default();
    samples.time(|| world.sh(&format!("space run --range 1-{jobs} --input db -- test -s db")).ok());
    println!("{jobs} jobs on two takers, sharing {bytes} bytes: {}", crate::time(samples.median()));
    for relay in relays {
        verdict(
            "copies sent to a taker",
            relay.down.bytes.load(Ordering::SeqCst) as f64 / bytes as f64,
            ..1.1,
        );
    }
}

fn large_sweep(jobs: u64) {
    let world = World::new();
    world.sh(&format!("seq {jobs} >lines")).ok();
    let (mut ours, mut sort) = (Samples::default(), Samples::default());
    for _ in 0..5 {
        ours.time(|| world.sh("space submit --each-line lines -- echo {}").ok());
        sort.time(|| world.sh(&format!("seq {jobs} | sort -n >/dev/null")).ok());
    }
    assert_eq!(world.client().info().unwrap().jobs, 5 * jobs);
    println!("submitting {jobs} jobs with --each-line: {}; seq and sort {}", ours.shown(), sort.shown());
    verdict("times sort", ours.median() / sort.median(), ..=10.0);
}
