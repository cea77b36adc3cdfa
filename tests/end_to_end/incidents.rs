//! What the server makes of failures, with real processes: their causes, undoing them, and quotes that allow for them.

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
fn an_undo_runs_before_each_retry_also_after_its_taker_was_lost() {
    let world = World::with_server(&["--lease", "3s"]);
    let [did, undid] = ["did", "undid-{}-$(cat row 2>/dev/null)"].map(|word| world.note("log", word));
    let job = format!(
        "{did}; echo $SPACE_ATTEMPT >row; test $SPACE_ATTEMPT != 2 || sleep 600; test $SPACE_ATTEMPT = 3"
    );
    let first = world.taker("a", &[]);
    world
        .space(&["submit", "--range", "7", "--retries", "1", "--undo", &undid, "--shell", "--", &job])
        .ends(0, "");
    world.words("log", 3);
    drop(first);
    let _second = world.taker("b", &[]);
    world.sh("space wait 1").ok();
    assert_eq!(world.words("log", 5), ["did", "undid-7-1", "did", "undid-7-", "did"]);

    let job = format!("{}; false", world.note("runs", "x"));
    world
        .space(&["run", "--retries", "1", "--undo", "exit 9", "--shell", "--", &job])
        .ends(1, "its undo failed with code 9");
    assert_eq!(world.words("runs", 1).len(), 1);
    world.sh("space submit --undo true --replicas 2 -- true").ends(2, "replica");
    world.sh("space submit --checkpoint auto -- true").ends(2, "no --checkpoint auto");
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
