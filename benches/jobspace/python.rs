//! No-op calls of the Python package, beside other executors.

use crate::peers::find;
use crate::{Size, time, verdict};
use serde_json::Value;
use test_support::world::{REPOSITORY, Ran, World};

pub fn run(size: Size) {
    let Some(python) = find("python") else { return };
    let world = World::new();
    let command = || world.command(&python);
    if Ran::of(command().args(["-c", "import jobspace"]), b"").code != Some(0) {
        return println!("  the package jobspace: absent");
    }
    // The peers start programs that lie beside this Python.
    let path = format!("{}:{}", test_support::world::search_path(), python.with_file_name("").display());
    let _taker = world.taker("t", &["--cpus", "2"]);
    let measure = |part: &str, count: u64| -> Vec<Value> {
        let script = format!("{REPOSITORY}/benches/jobspace/executors.py");
        // Ray's sockets need a short path.
        let short = tempfile::tempdir_in("/tmp").unwrap();
        let variables = [("PATH", path.as_ref()), ("HOME", short.path()), ("RAY_TMPDIR", short.path())];
        let printed = Ran::of(command().envs(variables).args([&script, part, &count.to_string()]), b"").ok();
        printed.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    };
    let rows: Vec<Value> =
        (0..size.of(3, 1)).flat_map(|_| measure(size.of("all", "ours"), size.of(30_000, 20))).collect();
    let median = |name: &str, key: &str| {
        let figures: Vec<f64> =
            rows.iter().filter(|row| row["name"] == name).filter_map(|row| row[key].as_f64()).collect();
        (!figures.is_empty()).then(|| crate::Samples(figures).median())
    };
    for name in ["Jobspace", "Jobspace, local", "ProcessPoolExecutor", "Ray", "Parsl", "Dask"] {
        match median(name, "rate").zip(median(name, "trip")) {
            Some((rate, trip)) => println!("  {name}: {rate:.0}/s, round trip {}", time(trip)),
            None => println!("  {name}: absent, or no network namespace for it"),
        }
    }
    let ratio = |peer: &str, key: &str| Some(median("Jobspace", key)? / median(peer, key)?);
    ratio("ProcessPoolExecutor", "rate")
        .inspect(|ratio| verdict("times ProcessPoolExecutor's rate", *ratio, 1.0..));
    ratio("Ray", "rate").inspect(|ratio| verdict("times Ray's rate", *ratio, 5.0..));
    ratio("Ray", "trip").inspect(|ratio| verdict("times Ray's round trip", *ratio, ..=1.5));
    let peaks = size.of([100_000, 1_000_000], [10, 20]).map(|items| {
        let row = measure("map", items).remove(0);
        let (rate, peak) = (row["rate"].as_f64().unwrap(), row["peak"].as_f64().unwrap());
        println!("  a map over {items} items: {rate:.0}/s, and {:.0} MB in the script", peak / 1e6);
        peak
    });
    verdict("times the memory, for ten times the items", peaks[1] / peaks[0], ..=1.2);
}
