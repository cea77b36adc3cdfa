//! Calls of a resident service, beside a process for each call and beside the Python package's calls.

use crate::peers::find;
use crate::{Samples, Size, time, verdict};
use serde_json::Value;
use test_support::world::{REPOSITORY, Ran, World};

const PROGRAM: &str = "import json, sys, time
time.sleep(float(sys.argv[1]))
for line in sys.stdin:
    print(json.dumps(json.loads(line)))";

pub fn run(size: Size) {
    let Some(python) = find("python") else { return };
    let world = World::new();
    world.write("echo.py", PROGRAM);
    let table = |(name, is_resident, load): (&str, bool, u32)| {
        format!(
            "[services.{name}]\ncommand = [{python:?}, 'echo.py', '{load}']\nresident = {is_resident}\n\
             inputs.value = 'int'\noutputs.value = 'int'\n"
        )
    };
    let load = size.of(1, 0);
    let tables = [("resident", true, load), ("each", false, load), ("noop", true, 0)].map(table).concat();
    let _taker = world.site("t", &format!("cpus = 2\n{tables}"));
    let rate = |name: &str, calls: usize| {
        let mut taken = Samples::default();
        let answers =
            taken.time(|| world.sh(&format!("space call {name} --range 1-{calls} 'value={{}}'")).ok());
        assert_eq!(answers.lines().count(), calls);
        println!("  {calls} calls, {name}, with its start: {:.1}/s", calls as f64 / taken.median());
        calls as f64 / taken.median()
    };
    let ratio = rate("resident", size.of(1_000, 2)) / rate("each", size.of(20, 2));
    verdict("times the rate of a process for each call", ratio, 100.0..);

    if Ran::of(world.command(&python).args(["-c", "import jobspace"]), b"").code != Some(0) {
        return println!("  the package jobspace: absent");
    }
    let words = [
        format!("{REPOSITORY}/benches/jobspace/executors.py"),
        "service".into(),
        size.of(30_000, 20).to_string(),
    ];
    let rounds = (0..size.of(3, 1)).flat_map(|_| Ran::of(world.command(&python).args(&words), b"").json());
    let rows: Vec<Value> = rounds.collect();
    let [service, function] = ["Service", "Function"].map(|name| {
        let of = |key: &str| {
            Samples(
                rows.iter().filter(|row| row["name"] == name).filter_map(|row| row[key].as_f64()).collect(),
            )
        };
        println!("  {name}: {:.0}/s, round trip {}", of("rate").median(), time(of("trip").median()));
        of("rate").median()
    });
    verdict("times the rate of Python's no-op calls", service / function, 1.0..);
}
