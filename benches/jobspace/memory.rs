//! The memory that a backup, a check, a restore and a start take, with some data and with ten times as much.

use crate::{Size, verdict};
use space_client::{JobSpec, Query, WriteOptions};
use test_support::world::{World, noise};

const TASKS: [&str; 5] = ["a start", "a server during a backup", "a backup", "a check", "a restore"];

/// Stores about so many megabytes.
type Filler = fn(&World, u64);

fn letters(seed: u64, length: usize) -> String {
    String::from_utf8(noise(seed, length).into_iter().map(|byte| b'a' + byte % 26).collect()).unwrap()
}

fn tuples(world: &World, megabytes: u64) {
    let client = world.client();
    for first in (0..megabytes * 200).step_by(200) {
        let tuples = (first..first + 200).map(|number| format!("<T>{}</T>", letters(number, 5000)));
        client.write_all(tuples, WriteOptions::default()).unwrap();
    }
}

fn jobs(world: &World, megabytes: u64) {
    world.client().submit((0..megabytes * 625).map(|job| JobSpec::shell(letters(job, 1000)))).unwrap();
}

/// The reply to each take is kept for its idempotency key.
fn taken(world: &World, megabytes: u64) {
    tuples(world, megabytes);
    let client = world.client();
    while !client.take(&Query::new("<T/>").max(1000)).unwrap().is_empty() {}
}

/// The peak of each of [`TASKS`].
fn peaks(fill: Filler, megabytes: u64) -> [u64; 5] {
    let mut world = World::new();
    fill(&world, megabytes);
    world.start_server(&[]);
    let server = |world: &World| world.server.as_ref().unwrap().memory("VmHWM").unwrap();
    let start = server(&world);
    world.sh("space-server backup live && rm live").ok();
    let live = server(&world);
    world.server = None;
    let task = |line: &str| {
        world.spawn(world.command("space-server").args(line.split(' ')), "task.log").peak_memory()
    };
    [start, live, task("backup stopped"), task("check"), task("restore stopped --data restored")]
}

pub fn run(size: Size) {
    let megabytes = size.of([80, 800], [1, 2]);
    let cases: [(&str, Filler); 3] =
        [("tuples of 5 KB", tuples), ("queued jobs of 1 KB", jobs), ("the replies to takes", taken)];
    for (case, fill) in cases {
        let [small, large] = megabytes.map(|megabytes| peaks(fill, megabytes));
        for (task, (small, large)) in TASKS.iter().zip(small.into_iter().zip(large)) {
            let what = format!("{case}, {task}: {} MB and {} MB", small / 1_000_000, large / 1_000_000);
            verdict(&what, large as f64 / small.max(1) as f64, ..=1.5);
        }
    }
}
