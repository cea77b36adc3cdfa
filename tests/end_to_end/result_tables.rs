//! `space run --csv` and `space jobs --csv --stdout`.

use rustix::process::Signal;
use space_client::result_table::Cell;
use std::collections::HashMap;
use test_support::world::{World, until};

const FACTS: &str = "status,outcome,exit_code,signal,reason,taker,attempts,taken,ended,run_seconds,cpu_seconds,peak_memory,step";

fn rows(table: &str) -> Vec<HashMap<String, String>> {
    csv::Reader::from_reader(table.as_bytes()).deserialize().map(Result::unwrap).collect()
}

fn column(table: &str, name: &str) -> Vec<String> {
    rows(table).into_iter().map(|mut row| row.remove(name).unwrap()).collect()
}

/// Writes `out/1`, `out/2` and so on, and returns the options for jobs that print them.
fn printing(world: &World, outputs: &[&[u8]]) -> String {
    (1..).zip(outputs).for_each(|(number, bytes)| drop(world.write(&format!("out/{number}"), bytes)));
    format!(
        "--param n={} --input out/{{n}}=text -- cat text",
        Vec::from_iter((1..=outputs.len()).map(|n| n.to_string())).join(",")
    )
}

#[test]
fn objects_become_columns_and_other_output_is_one() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let jobs = printing(
        &world,
        &[
            br#"{"loss": 0.10, "n": 12345678901234567890, "status": "ok", "best": true}"#,
            b"{\n \"=cmd\": \"@x\", \"loss\": -1e-400, \"best\": null\n}\n",
            b"two, \"quoted\"\nlines\n\n",
            br#"{"nested": [1]}"#,
            b"=1+1\n",
            b"-5\n",
            b"",
        ],
    );
    let table = world.sh(&format!("space run --csv {jobs}")).ok();
    assert_eq!(
        table.lines().next().unwrap(),
        format!("id,n,{FACTS},loss,stdout.n,stdout.status,best,'=cmd,stdout")
    );
    assert_eq!(column(&table, "loss")[..3], ["0.10", "-1e-400", ""]);
    assert_eq!(column(&table, "stdout.n")[..2], ["12345678901234567890", ""]);
    assert_eq!(column(&table, "best")[..2], ["true", ""]);
    assert_eq!(column(&table, "'=cmd")[..2], ["", "'@x"]);
    assert_eq!(
        column(&table, "stdout"),
        ["", "", "two, \"quoted\"\nlines\n", r#"{"nested": [1]}"#, "'=1+1", "-5", ""]
    );
    assert!(column(&table, "peak_memory").iter().all(|bytes| bytes.parse::<u64>().is_ok()));

    assert_eq!(world.sh("space jobs 1 --csv --stdout").ok(), table);
    assert_eq!(world.sh("space jobs 1 --csv | head -1").ok(), format!("id,n,{FACTS}\n"));
    assert!(world.sh("space jobs 1.1 --csv --stdout | head -1").ok().ends_with(",best\n"));
    let in_rust = world.client().table(1).unwrap();
    assert_eq!(in_rust.columns()[19], "=cmd");
    let last: Vec<Cell> = in_rust.map(|row| row.unwrap().pop().unwrap()).collect();
    assert!(matches!(&last[4], Cell::Text(text) if text == "=1+1"), "{last:?}");

    world.sh("space jobs 1 --stdout").ends(2, "--csv");
    world.sh("space run --csv --json -- true").ends(2, "either --csv or --json");
}

#[test]
fn long_and_binary_outputs_are_whole() {
    let world = World::without_server();
    let long = format!("-{}", "€\"\\,\n".repeat(400_000));
    let jobs = printing(&world, &[long.as_bytes(), b"caf\xe9 \\x41\0\n", b"short\n", b"\xe2\x82"]);
    let ran = world.sh(&format!("space run --local --csv {jobs}")).ends(0, "2 jobs, from 1.2, is not UTF-8");
    let outputs = column(&ran.stdout, "stdout");
    assert!(outputs[0] == format!("'{}", long.trim_end()));
    assert_eq!(outputs[1..], [r"caf\xe9 \\x41\x00", "short", r"\xe2\x82"]);
}

#[test]
fn failures_and_files_are_as_without_the_table() {
    let world = World::without_server();
    let ran = world.sh("space run --local --csv --range 1-2 --shell -- 'echo out{}; echo said{} >&2; echo {} >f; test {} = 1'");
    let ran = ran.ends(1, "said1\nsaid2\njob 1.2 (2) failed: exited with code 1");
    assert_eq!(ran.stdout.lines().count(), 3);
    assert_eq!(column(&ran.stdout, "outcome"), ["SUCCEEDED", "FAILED"]);
    assert_eq!(column(&ran.stdout, "stdout"), ["out1", "out2"]);
    assert_eq!(world.sh("cat results-1/*/*").ok(), "1\n2\n");

    world.sh("space run --local --csv -- echo kept >/dev/full").ends(2, "cannot be written");
    assert_eq!(world.read("results-1-2/1/stdout"), "kept\n");
}

#[test]
fn an_interrupted_local_run_prints_its_table_and_saves_the_output() {
    let world = World::without_server();
    let code = format!("echo out{{}}; echo ended{{}} >&2; test {{}} = 1 || {}", world.gate("never"));
    let mut command = world.command("space");
    command.args(["run", "--local", "-j", "1", "--csv", "--range", "1-3", "--shell", "--", &code]);
    let mut run = world.spawn(command.stdout(std::fs::File::create(world.path("table")).unwrap()), "run.log");
    until("the first job is shown", || world.read("run.log").contains("ended1").then_some(()));
    run.signal(Signal::INT);
    assert_eq!(run.exit_code(), Some(130));
    assert_eq!(column(&world.read("table"), "stdout"), ["out1", "", ""]);
    assert_eq!(column(&world.read("table"), "outcome"), ["SUCCEEDED", "", ""]);
    assert_eq!(world.read("results-1/1/stdout"), "out1\n");
}

#[test]
fn memory_grows_neither_with_the_jobs_nor_with_an_output() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.write("wide", format!("{}\n", "v".repeat(2000)));
    world.sh("space submit --tag none --range 1-2000 --each-line wide -- true {1} {2}").ok();
    world.sh("space submit --tag none --range 1-20000 --each-line wide -- true {1} {2}").ok();
    world.sh("space submit --shell -- 'yes | head -c 40000000' && space wait 3").ok();
    let peak = |batch| {
        let mut command = world.command("space");
        command
            .args(["jobs", batch, "--csv", "--stdout"])
            .stdout(std::fs::File::create(world.path("table")).unwrap());
        let peak = world.spawn(&mut command, "jobs.log").peak_memory();
        (peak, world.path("table").metadata().unwrap().len())
    };
    let (few, _) = peak("1");
    for (peak, bytes) in [peak("2"), peak("3")] {
        assert!(bytes > 40_000_000 && peak < few + (20 << 20), "{few} {peak} {bytes}");
    }
}

#[test]
fn padded_numbers_stay_numbers_and_other_separators_are_quoted() {
    let world = World::without_server();
    let jobs = printing(&world, &[b"  -1.500\n", b"-1.5\r", b"-Inf\n", b" -1+1\n", b"a;=1\n", b"a\t=1\n"]);
    let table = world.sh(&format!("space run --local --csv {jobs}")).ok();
    assert_eq!(column(&table, "stdout"), ["  -1.500", "-1.5\r", "-Inf", "' -1+1", "a;=1", "a\t=1"]);
    assert!(table.contains(",\"a;=1\"\n") && table.contains(",\"a\t=1\"\n"), "{table}");
}
