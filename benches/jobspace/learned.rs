//! `--memory auto` beside the exact size of each job, on a taker whose memory is what limits it.

use crate::{Samples, Size, verdict};
use space_client::JobSpec;
use test_support::world::World;

/// Turns a number between 0 and 1 into a peak between 1 and 10.
type Spread = fn(f64) -> f64;

const SPREADS: [(&str, Spread); 3] = [
    ("spread evenly", |x| 1.0 + 9.0 * x),
    ("mostly small", |x| 10f64.powf(x)),
    ("a fifth large, and the rest small", |x| if x < 0.8 { 1.0 } else { 10.0 }),
];
/// What the shell and its programs take, in MB.
const OVERHEAD: u64 = 2;

pub fn run(size: Size) {
    let (jobs, seconds) = size.of((300, 2), (4, 0));
    // Its buffer stays in use while `dd` waits for a reader.
    let code = format!("dd if=/dev/zero bs=SIZEM count=1 2>/dev/null | sleep {seconds}");
    for (name, spread) in SPREADS {
        let world = World::new();
        let _taker = world.site("t", "cpus = 64\nmemory = '640M'");
        // Multiples of the golden ratio cover the range evenly, and in no order.
        let peak = |job: u32| (8.0 * spread((f64::from(job) * 0.618_034).fract())) as u64;
        let peaks: Vec<u64> = (0..jobs).map(peak).collect();
        world.write("sizes", String::from_iter(peaks.iter().map(|peak| format!("{}\n", peak - OVERHEAD))));
        let [mut exact, mut learned] = <[Samples; 2]>::default();
        let job = |peak: &u64| {
            JobSpec::shell(code.replace("SIZE", &(peak - OVERHEAD).to_string())).memory(peak << 20)
        };
        exact.time(|| {
            world.client().submit(peaks.iter().map(job)).unwrap();
            world.sh("space wait last").ok()
        });
        let code = code.replace("SIZE", "{}");
        learned.time(|| {
            world.sh(&format!("space run --memory auto --each-line sizes --shell -- '{code}'")).ok()
        });
        let rows = world.sh("space jobs last --json").json();
        let again = rows.iter().filter(|row| row["attempts"].as_u64() > Some(1)).count();
        println!("  {name}: exact {}, auto {}; {again} of {jobs} ran again", exact.shown(), learned.shown());
        verdict("times the time with exact sizes", learned.median() / exact.median(), ..=1.2);
    }
}
