//! What the server makes of failures, with real processes: their causes, and quotes that allow for them.

use serde_json::Value;
use test_support::batch_system::{HASTY, Instance};
use test_support::world::{Process, World, until};

fn incidents(world: &World) -> Vec<Value> {
    world.space(&["incidents", "--json"]).json()
}

fn causes(world: &World) -> Vec<String> {
    incidents(world)
        .iter()
        .map(|incident| format!("{} {}", incident["cause"], incident["subject"]).replace('"', ""))
        .collect()
}

/// Each tells its jobs its name, as `NODE`.
fn nodes(world: &World, names: &[&str]) -> Vec<Process> {
    let sensor = |name| {
        format!("[sensors.scratch]\ncommand = ['sh', '-c', 'test -e {name}.broken && echo 0 || echo 500']")
    };
    names
        .iter()
        .map(|name| world.site(name, &format!("cpus = 2\nenv.NODE = '{name}'\n{}", sensor(name))))
        .collect()
}

fn states(world: &World) -> String {
    world.space(&["takers", "--json"]).json().iter().map(|taker| taker["state"].to_string()).collect()
}

#[test]
fn a_bad_node_is_set_aside_and_probed_back_in() {
    let world = World::with_server(&["--lease", "4s"]);
    let broken = world.write("b.broken", "");
    let _nodes = nodes(&world, &["a", "b", "c"]);
    let job = format!(
        "test ! -e {}$NODE.broken || {{ echo chunk {{}} is corrupt >&2; exit 1; }}; sleep 0.1",
        world.path("").display()
    );
    let run = || world.space(&["run", "--range", "1-60", "--shell", "--", &job]).ok();
    run();
    assert_eq!(causes(&world), ["node b"]);
    let incident = &incidents(&world)[0];
    assert!(incident["error"].as_str().unwrap().contains("is corrupt"));
    assert_eq!(incident["condition"], "scratch is 0, and 500 elsewhere");
    std::fs::remove_file(broken).unwrap();
    until("it is taken back", || {
        run();
        world.sh("space incidents").ok().contains("taken back").then_some(())
    });
}

#[test]
fn bad_inputs_and_a_bad_program_fail_and_blame_no_taker() {
    let mut world = World::new();
    let _nodes = nodes(&world, &["a", "b"]);
    let job = "--shell -- 'test {file} != y || { echo cannot parse {file} with {n} >&2; exit 1; }'";
    world.sh(&format!("space run --param file=x,y,z --param n=1,2,3,4 {job}")).ends(1, "4 failed");
    world.sh("space run --range 1-20 -- ls /no/such/{}").ends(1, "the program is the likely cause");
    assert!(!states(&world).contains("aside"));
    world.start_server(&[]);
    assert_eq!(causes(&world), ["input file=y", "program ls"]);
    world.enrol("ann", "--role user");
    assert_eq!(world.sh_as("ann", "space incidents --json").ok(), "");
}

/// Its jobs fail while the file `down` exists. The fifteenth makes it.
fn meets_an_outage(world: &World, options: &str) {
    let [down, once] = ["down", "once"].map(|name| world.path(name).display().to_string());
    let job = format!(
        "test {{}} != 15 || ! mkdir {once} 2>/dev/null || touch {down}; {}; test ! -e {down} || {{ echo db:5432: Connection refused >&2; exit 1; }}; sleep 0.2",
        world.note("runs", "{}")
    );
    world.sh(&format!("space submit --range 1-80 {options} --shell -- '{job}'")).ok();
    world.shows("space why last", "held back during an outage");
}

#[test]
fn jobs_are_held_back_during_an_outage_and_none_fails() {
    let world = World::new();
    let _nodes = nodes(&world, &["a", "b"]);
    meets_an_outage(&world, "");
    world.sh("space run -- true").ok();
    assert!(world.sh("space incidents --open").ok().contains("outage of something shared, seen on 2 nodes"));
    std::fs::remove_file(world.path("down")).unwrap();
    world.sh("space wait 1").ok();
    assert!(
        causes(&world) == ["outage 2 nodes"] && !states(&world).contains("aside"),
        "{:?}",
        incidents(&world)
    );
}

#[test]
fn an_outage_never_repeats_a_job_that_runs_at_most_once() {
    let world = World::new();
    let _nodes = nodes(&world, &["a", "b"]);
    meets_an_outage(&world, "--at-most-once");
    std::fs::remove_file(world.path("down")).unwrap();
    world.sh("space wait 1").ends(1, "");
    let failed = world.space(&["status", "1", "--json"]).json()[0]["failed"].as_u64().unwrap();
    assert!(world.words("runs", 80).len() == 80 && failed < 40, "{failed}");
}

#[test]
fn a_hold_ends_and_then_failures_count() {
    let world = World::with_server(&["--lease", "3s"]);
    let _nodes = nodes(&world, &["a"]);
    meets_an_outage(&world, "");
    world.sh("space wait 1").ends(1, "");
    assert!(world.sh("space incidents").ok().contains("in vain"));
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_site_whose_nodes_all_fail_is_set_aside() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let _north =
        world.site("north", &format!("backend = 'slurm'\nmode = 'direct'\nenv.BROKEN = '1'\n{HASTY}"));
    let _south = world.site("south", "cpus = 1");
    let job = "test -z \"$BROKEN\" || { echo libfoo.so is too old >&2; exit 1; }; sleep 0.5 # {}";
    world.space(&["run", "--range", "1-40", "--shell", "--", job]).ok();
    assert_eq!(causes(&world), ["site north"]);
}

#[test]
fn a_quote_submits_nothing_and_a_goal_out_of_reach_gets_alternatives() {
    let world = World::new();
    let _sites = [("cheap", "cpus = 1\nprice = 1"), ("dear", "cpus = 9\nprice = 5")]
        .map(|(name, text)| world.site(name, text));
    let jobs = "--range 1-10 --time 1h -- sleep 600{}";
    let quotes = world.sh(&format!("space submit --quote --json {jobs}")).json();
    let ways: Vec<_> = quotes
        .iter()
        .map(|quote| {
            [&quote["finish_seconds"], &quote["cost"]].map(|number| number.as_f64().unwrap().round())
        })
        .collect();
    assert_eq!(ways, [[36000.0, 10.0], [3600.0, 46.0]]);
    world.sh("space submit --quote -- sleep 1").ends(3, "give --time");
    assert_eq!(world.sh("space jobs --json").ok(), "");

    let table = world.sh(&format!("space submit --quote --deadline 2h --budget 20 {jobs}")).ok();
    assert!(table.contains("later") && table.contains("dearer") && !table.contains("as asked"), "{table}");
    let told =
        world.sh(&format!("space submit --deadline 2h --budget 20 {jobs}")).ends(0, "out of reach").stderr;
    let dearer =
        told.lines().find(|line| line.contains("dearer")).and_then(|line| line.split('`').nth(1)).unwrap();
    assert!(!world.sh(dearer).ends(0, "").stderr.contains("out of reach"), "{dearer}");
}

#[test]
fn a_stretch_of_bad_inputs_that_sounds_like_an_outage_holds_up_no_other_job() {
    let world = World::with_server(&["--lease", "9s"]);
    let job =
        "--range 1-30 --shell -- 'test {} -le 10 -o {} -gt 20 || { echo Connection refused >&2; exit 255; }'";
    let _taker = world.taker("a", &[]);
    world.sh(&format!("space run {job}")).ends(1, "20 succeeded, 10 failed");
}

#[test]
fn a_local_run_sits_out_an_outage() {
    let world = World::without_server();
    let down = world.path("down").display().to_string();
    let job = format!(
        "test {{}} -lt 9 || test $(cat {down} 2>/dev/null | wc -l) -gt 8 || {{ echo >>{down}; echo Connection refused >&2; exit 1; }}"
    );
    world
        .space(&["run", "--local", "--cpus", "1", "--range", "1-30", "--shell", "--", &job])
        .ends(0, "30 succeeded");
}

#[test]
fn a_job_whose_owner_has_ruled_out_retries_is_not_run_again_for_an_outage() {
    let world = World::new();
    let _taker = world.taker("a", &["--cpus", "1"]);
    let cases = [
        ("--retries 0", "Connection refused", 1),
        ("--retry-on 75", "Connection refused", 1),
        ("--site-retries 1", "Connection refused", 2),
        ("", "checked out 1 seat from the licence server", 1),
    ];
    for (batch, (options, error, attempts)) in (1..).zip(cases) {
        world.sh(&format!("space run {options} --range 1-4 --shell -- 'test {{}} != 4 || {{ echo {error} >&2; exit 7; }}'")).ends(1, "1 failed");
        assert_eq!(crate::failures::job(&world, batch, 4).attempts, attempts, "{options}");
    }
}

#[test]
fn a_bad_node_is_found_after_a_batch_has_failed_on_the_others() {
    let world = World::new();
    let _nodes = nodes(&world, &["a", "b", "c"]);
    world.sh("space run --site a,b --range 1-8 --shell -- 'sleep 0.1; test {} -lt 5'").ends(1, "4 failed");
    world
        .sh("space run --range 1-40 --shell -- 'test $NODE != c || { echo boom {} >&2; exit 1; }; sleep 0.3'")
        .ok();
}

#[test]
fn a_program_is_blamed_only_where_it_has_never_succeeded() {
    let world = World::new();
    let _taker = world.taker("a", &["--cpus", "1"]);
    world.sh("space run --range 1-5 -- test {} = 0").ends(1, "the program is the likely cause");
    world.sh("space submit --quote --time 1s -- test 1").ends(3, "have failed so far");
    let told = world.sh("space run --range 1-5 -- test {} != 1").ends(1, "1 failed").stderr;
    assert!(!told.contains("likely cause"), "{told}");
    world
        .sh("space run -- sleep 0.3; space submit --quote --time 100ms -- sleep 1")
        .ends(3, "more than --time allows");
    world
        .sh("space run -- sleep x; space run -- sleep x; space run --shell -- 'echo x >/dev/full'")
        .ends(1, "");
    assert_eq!(causes(&world), ["program test", "input some jobs of sleep", "disk a"]);
    world.sh("space submit --quote --time 1h --retries 4294967295 -- other").ok();
}
