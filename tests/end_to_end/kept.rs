//! Outputs that stay at the site that made them.

use rustix::process::Signal;
use serde_json::Value;
use std::path::PathBuf;
use test_support::batch_system::{HASTY, Instance};
use test_support::world::{Process, World, until};

/// The size of the files that the steps make.
const BYTES: u64 = 3_000_000;

fn step(name: &str, keys: &str, command: &str) -> String {
    format!("[[step]]\nname = '{name}'\n{}\ncommand = '''{command}'''\n", keys.replace(" ; ", "\n"))
}

/// A step that notes each run in `runs`, and leaves `out` at its site.
fn keeping(world: &World, name: &str, keys: &str, command: &str) -> String {
    step(name, &format!("keep = 'site' ; {keys}"), &format!("{}; {command}", world.note("runs", name)))
}

fn made_from(source: &str) -> String {
    format!("{source} | head -c {BYTES} >out")
}

fn kept(world: &World) -> Vec<PathBuf> {
    let mut files = world.files_in("tmp");
    files.retain(|path| path.components().any(|part| part.as_os_str() == "kept"));
    files
}

fn large_on_server(world: &World) -> usize {
    let is_large = |path: &&PathBuf| path.metadata().is_ok_and(|file| file.len() >= BYTES);
    world.files_in("jobspace/files").iter().filter(is_large).count()
}

fn job(world: &World, id: &str) -> Value {
    world.space(&["jobs", id, "--json"]).json().remove(0)
}

fn await_runs(world: &World, count: u64) {
    until("so many have succeeded", || {
        let jobs = world.space(&["jobs", "1", "--json"]).json();
        (jobs.iter().filter(|job| job["outcome"] == "SUCCEEDED").count() as u64 == count).then_some(())
    });
}

/// Ends a taker without warning, and its disk with it.
fn destroy(world: &World, taker: Process) {
    drop(taker);
    kept(world).iter().for_each(|path| std::fs::remove_file(path).unwrap());
}

fn impatient() -> World {
    World::with_server(&["--lease", "3s"])
}

#[test]
fn jobs_go_to_their_files_and_only_what_is_fetched_reaches_the_server() {
    let world = World::new();
    world.enrol("ann", "--role user");
    world.enrol("site", "--role taker");
    let site = world.write("site.site", "shared_account = true");
    let options = ["--access", "site.toml", "--config", &site, "--cpus", "2"];
    let _takers = ["a", "b"].map(|name| world.taker(name, &options));
    let steps = [
        keeping(&world, "make", "range = '1-4'", &made_from("yes {}")),
        keeping(&world, "turn", "after-each = 'make' ; input = 'step:make/out'", "tr 1-4 a-d <out >new"),
        step("sum", "after-each = 'turn' ; input = 'step:turn/new'", "echo $(head -n 1 new) $(wc -c <new)"),
    ];
    world.write("w.toml", steps.concat());
    let printed = world.sh_as("ann", "space run w.toml").ok();
    assert_eq!(printed, ["a", "b", "c", "d"].map(|line| format!("{line} {BYTES}\n")).concat());
    assert_eq!((large_on_server(&world), kept(&world).len()), (0, 8));
    for index in 1..=4 {
        let takers = [0, 4, 8].map(|step| job(&world, &format!("1.{}", index + step))["taker"].clone());
        assert!(takers.iter().all(|taker| *taker == takers[0]), "{takers:?}");
    }
    assert!(world.sh("space takers").ok().contains("of kept outputs"));

    world.sh_as("ann", "space fetch 1.6 --into got").ok();
    assert_eq!(world.sh("cat $(find got -name new) | uniq").ok(), "b\n");
    assert_eq!(large_on_server(&world), 1);
    world.sh("space-server backup all && space-server check all").ok();
    world.sh("space purge 1").ok();
    until("the sites have removed all", || kept(&world).is_empty().then_some(()));
}

#[test]
fn a_file_that_another_site_needs_is_sent_after_both_sides_have_restarted() {
    let mut world = World::new();
    let first = world.taker("a", &[]);
    let steps = [
        keeping(&world, "make", "site = 'a' ; range = '1-2'", &made_from("yes {}")),
        step("each", "site = 'b' ; each-file = 'step:make/out'", "uniq {}"),
        step("all", "site = 'b' ; input = 'step:make/out'", "cat make/*/out | wc -c"),
    ];
    world.write("w.toml", steps.concat());
    world.sh("space submit w.toml").ok();
    world.shows("space jobs 1 --step make --json | grep -c SUCCEEDED", "2");
    drop(first);
    world.start_server(&[]);
    let _takers = ["a", "b"].map(|name| world.taker(name, &[]));
    world.sh("space wait 1").ok();
    assert_eq!(world.sh("space cat 1 --step each; space cat 1 --step all").ok(), "1\n2\n6000000\n");
    assert_eq!(world.words("runs", 2), ["make", "make"]);
}

/// `early` reads the file at the site that made it, which is then lost before `late` has read it.
fn lose_a_file(source: &str) -> (World, Process) {
    let world = impatient();
    let first = world.taker("a", &[]);
    let early = format!("{}; cksum <new", world.note("runs", "early"));
    let steps = [
        keeping(&world, "make", "", &made_from(source)),
        keeping(&world, "turn", "input = 'step:make/out'", "tr a b <out >new"),
        step("early", "input = 'step:turn/new'", &early),
        step("late", "site = 'b' ; input = 'step:turn/new'", "cksum <new"),
    ];
    world.write("w.toml", steps.concat());
    world.sh("space submit w.toml").ok();
    await_runs(&world, 3);
    destroy(&world, first);
    let second = world.taker("b", &[]);
    world.sh("space wait 1").ok();
    assert_eq!(world.sh("space cat 1.3").ok(), world.sh("space cat 1.4").ok());
    assert!(world.sh("space why 1.1").ok().contains("lost"));
    (world, second)
}

#[test]
fn lost_files_are_made_again_as_far_back_as_needed() {
    let (world, _taker) = lose_a_file("yes a");
    assert_eq!(world.words("runs", 5), ["make", "turn", "early", "make", "turn"]);
}

#[test]
fn jobs_that_used_a_file_run_again_if_it_comes_out_differently() {
    let (world, _taker) = lose_a_file("cat /dev/urandom");
    assert_eq!(world.words("runs", 6), ["make", "turn", "early", "make", "turn", "early"]);
}

#[test]
fn a_fetch_has_damaged_files_made_again_and_saves_the_new_ones() {
    let world = World::new();
    let _taker = world.taker("a", &["--cpus", "3"]);
    // The second runs end only if all three are under way together.
    let together =
        format!("until [ $(($(wc -l <{}) % 3)) = 0 ]; do sleep 0.05; done", world.path("runs").display());
    let command = format!("{together}; {}; cksum <out", made_from("cat /dev/urandom"));
    world.write("w.toml", keeping(&world, "make", "range = '1-3'", &command));
    world.sh("space submit w.toml; space wait 1").ok();
    kept(&world).iter().for_each(|path| std::fs::write(path, vec![b'x'; BYTES as usize]).unwrap());
    world.sh("space fetch 1 --into got && for n in 1 2 3; do cksum <got/make/$n/out | cmp - got/make/$n/stdout || exit; done").ok();
    assert_eq!(world.words("runs", 6).len(), 6);
}

#[test]
fn a_fetch_of_a_workflow_does_not_bring_back_what_only_its_steps_needed() {
    let world = impatient();
    let taker = world.taker("a", &[]);
    let steps = keeping(&world, "make", "", &made_from("yes a"))
        + &step("use", "input = 'step:make/out'", "uniq out");
    world.write("w.toml", steps);
    world.sh("space submit w.toml; space wait 1").ok();
    destroy(&world, taker);
    world.sh("space fetch 1 --into got").ends(0, "--step make");
    assert_eq!((&*world.read("got/use/stdout"), world.words("runs", 1).len()), ("a\n", 1));
}

#[test]
fn steps_that_take_whatever_a_job_has_left_never_get_two_versions() {
    let world = impatient();
    let first = world.taker("a", &[]);
    let make = format!("{}; test $SPACE_ATTEMPT = 1", made_from("yes $SPACE_ATTEMPT"));
    let reads = "after = 'make:always' ; input = 'step:make/out'";
    let steps = [
        keeping(&world, "make", "", &make),
        step("early", reads, "uniq out"),
        step("late", &format!("site = 'b' ; {reads}"), "uniq out"),
    ];
    world.write("w.toml", steps.concat());
    world.sh("space submit w.toml").ok();
    await_runs(&world, 2);
    destroy(&world, first);
    let _second = world.taker("b", &[]);
    world.sh("space wait 1").ends(1, "");
    assert_eq!(world.sh("space cat 1.2 1.3").ok(), "2\n2\n");
}

#[test]
fn a_draining_taker_first_saves_what_is_still_needed() {
    let world = World::new();
    let mut first = world.taker("a", &[]);
    let steps = [
        keeping(&world, "make", "", &made_from("yes a")),
        keeping(&world, "turn", "input = 'step:make/out'", "tr a b <out >new"),
        step("late", "site = 'b' ; input = 'step:turn/new'", "uniq new"),
    ];
    world.write("w.toml", steps.concat());
    world.sh("space submit w.toml").ok();
    await_runs(&world, 2);
    first.signal(Signal::TERM);
    assert_eq!((first.exit_code(), large_on_server(&world)), (Some(0), 1));
    destroy(&world, first);
    let _second = world.taker("b", &[]);
    assert_eq!(world.sh("space wait 1 >&2 && space cat 1.3").ok(), "b\n");
    assert_eq!(world.words("runs", 2).len(), 2);
}

#[test]
fn a_store_keeps_no_more_than_its_site_allows() {
    let world = World::new();
    let _taker = world.site("a", "cpus = 8\nstore = '10MB'");
    world.write("w.toml", keeping(&world, "make", "range = '1-8'", &made_from("yes {}")));
    world.sh("space submit w.toml; space wait 1").ok();
    assert!(kept(&world).len() <= 3);
    let lines = world.sh("space fetch 1 --into got >&2 && cat $(find got -name out | sort) | uniq").ok();
    assert_eq!((&*lines, world.words("runs", 8).len()), ("1\n2\n3\n4\n5\n6\n7\n8\n", 8));
}

#[test]
fn a_job_that_runs_at_most_once_cannot_rest_on_kept_files() {
    let world = World::new();
    let own = keeping(&world, "make", "at-most-once = true", "true");
    let later = keeping(&world, "make", "", "true")
        + &step("pay", "at-most-once = true ; input = 'step:make'", "true");
    for steps in [own, later] {
        world.write("w.toml", steps);
        world.sh("space submit w.toml").ends(2, "at most once");
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn the_nodes_of_a_cluster_share_kept_files() {
    for mode in ["pilot", "direct"] {
        let slurm = Instance::start("slurm-up");
        let world = slurm.world(&[]);
        let _head = world.site("north", &format!("backend = 'slurm'\nmode = '{mode}'\n{HASTY}"));
        let steps = [
            keeping(&world, "make", "range = '1-4'", &made_from("yes {}")),
            step("all", "input = 'step:make/out'", "cat make/*/out | uniq"),
        ];
        world.write("w.toml", steps.concat());
        assert_eq!(world.sh("space run w.toml").ok(), "1\n2\n3\n4\n");
        assert_eq!(large_on_server(&world), 0, "{mode}");
    }
}

#[test]
fn the_last_round_of_a_repeat_and_the_winner_of_a_race_are_made_again() {
    let race = "[[step]]\nname = 'it'\nfirst-of = ['hare', 'tortoise']\n";
    for is_race in [false, true] {
        let world = impatient();
        let (first, make) = (world.taker("a", &[]), made_from("yes a"));
        let source = match is_race {
            true => keeping(&world, "hare", "", &make) + &step("tortoise", "", "sleep 600") + race,
            false => keeping(&world, "it", "repeat = 2", &make),
        };
        world.write("w.toml", source + &step("late", "site = 'b' ; input = 'step:it/out'", "uniq out"));
        world.sh("space submit w.toml").ok();
        await_runs(&world, if is_race { 1 } else { 2 });
        destroy(&world, first);
        let _second = world.taker("b", &[]);
        assert_eq!(world.sh("space wait 1 >&2 && space cat 1 --step late").ok(), "a\n");
    }
}
