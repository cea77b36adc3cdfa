//! Results that wait for the server while their taker's machine reboots.

use crate::world::{Process, World, until};
use rustix::process::Signal;
use std::os::unix::fs::MetadataExt;

const SAFE: &str = "a result is safe in the spool";

fn await_log(world: &World, words: &str, count: usize) {
    until(&format!("the taker logs {words:?}"), || {
        (world.read("t.log").matches(words).count() >= count).then_some(())
    });
}

/// Starts a job with a small result and one with large outputs, which end once the file `go` is there.
fn start_jobs(world: &World) {
    let start = format!("{}; {}", world.note("runs", "x"), world.gate("go"));
    world.write("commands", format!("{start}; echo small\n{start}; seq 99999; seq 9999 >file"));
    world.sh("space submit --at-most-once --commands commands").ok();
    world.words("runs", 2);
}

fn reboot(world: &World, taker: Process) {
    drop(taker);
    until("the temporary folder is empty", || {
        world.sh(r#"rm -rf "$TMPDIR"/*"#).code.filter(|code| *code == 0)
    });
}

fn assert_delivered(world: &World) {
    world.sh("space wait 1 --timeout 1m && space fetch 1 --into out").ok();
    let lines =
        ["1/stdout", "2/stdout", "2/file"].map(|name| world.read(&format!("out/{name}")).lines().count());
    assert_eq!((lines, world.words("runs", 2).len()), ([1, 99_999, 9999], 2));
}

/// Returns the taker's log.
fn survive_two_reboots(mut world: World) -> String {
    let taker = world.taker("t", &["--cpus", "2"]);
    start_jobs(&world);
    world.server = None;
    world.write("go", "");
    await_log(&world, SAFE, 2);
    reboot(&world, taker);
    let heir = world.spawn(world.command("job-taker").args(["--name", "t"]), "t.log");
    await_log(&world, "spooled=2", 1);
    reboot(&world, heir);
    world.start_server(&[]);
    let mut taker = world.taker("t", &[]);
    assert_delivered(&world);
    taker.signal(Signal::TERM);
    assert_eq!(taker.exit_code(), Some(0));
    assert!(!world.files_in("").iter().any(|path| path.to_string_lossy().contains("job-taker-spool")));
    world.read("t.log")
}

#[test]
fn results_survive_reboots_in_the_state_folder() {
    assert!(survive_two_reboots(World::new()).contains("/state/job-taker/job-taker-spool-"));
}

#[test]
fn outputs_are_copied_to_a_home_on_another_file_system() {
    let (mut world, home) = (World::new(), tempfile::tempdir_in("/dev/shm").unwrap());
    assert_ne!(home.path().metadata().unwrap().dev(), world.path("").metadata().unwrap().dev());
    let home = home.path().display();
    world.env.extend([("XDG_STATE_HOME".into(), String::new()), ("HOME".into(), home.to_string())]);
    assert!(survive_two_reboots(world).contains(&format!("{home}/.local/state/job-taker/")));
}

#[test]
fn without_a_writable_home_results_wait_in_var_tmp() {
    let mut world = World::new();
    let file = world.write("no-folder", "");
    world.env.push(("XDG_STATE_HOME".into(), file));
    assert!(survive_two_reboots(world).contains("folder=/var/tmp/job-taker-spool-"));
}

#[test]
fn the_state_folder_is_not_written_while_the_server_answers() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.sh("space run --shell -- 'seq 99999; seq 9999 >file'").ok();
    assert!(!world.path("../state").exists());
}

#[test]
fn a_result_is_made_safe_while_the_server_hangs() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world
        .space(&["submit", "--shell", "--", &format!("{}; {}", world.note("runs", "x"), world.gate("go"))])
        .ok();
    world.words("runs", 1);
    world.server.as_ref().unwrap().signal(Signal::STOP);
    world.write("go", "");
    await_log(&world, SAFE, 1);
    assert!(!world.read("t.log").contains("keeps trying"), "the taker has not noticed an outage yet");
}
