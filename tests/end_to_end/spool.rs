//! Results that wait for the server while their taker's machine reboots.

use rustix::process::Signal;
use std::os::unix::fs::MetadataExt;
use test_support::world::{Process, World, until};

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
fn results_survive_where_the_state_folder_is_a_link_to_the_work_folder() {
    let mut world = World::new();
    world.sh("mkdir work ../state && ln -s ../here/work ../state/job-taker").ok();
    let taker = world.taker("t", &["--cpus", "2", "--work", "work"]);
    start_jobs(&world);
    world.server = None;
    world.write("go", "");
    await_log(&world, SAFE, 2);
    reboot(&world, taker);
    let heir = world.spawn(world.command("job-taker").args(["--name", "t", "--work", "work"]), "t.log");
    await_log(&world, SAFE, 4);
    reboot(&world, heir);
    world.start_server(&[]);
    let _taker = world.taker("t", &["--work", "work"]);
    assert_delivered(&world);
    assert!(!world.read("t.log").contains("/var/tmp/job-taker-spool"));
}

/// Has the jobs with these options and this code end while the server is away, and returns their taker.
fn spool_jobs(world: &mut World, jobs: &[(&str, &str)]) -> Process {
    let taker = world.taker("t", &["--cpus", "9"]);
    for (options, code) in jobs {
        let start = format!("{}; {}", world.note("runs", "x"), world.gate("go"));
        world.sh(&format!("space submit {options} --shell -- '{start}; {code}'")).ok();
    }
    world.words("runs", jobs.len());
    world.server = None;
    world.write("go", "");
    await_log(world, SAFE, jobs.len());
    taker
}

/// Changes the one file in the state folder that has these words.
fn damage(world: &World, words: &str, change: impl Fn(String) -> String) {
    let texts =
        world.files_in("state").into_iter().map(|path| (std::fs::read_to_string(&path).unwrap(), path));
    let [(text, path)] = Vec::from_iter(texts.filter(|(text, _)| text.contains(words))).try_into().unwrap();
    std::fs::write(path, change(text)).unwrap();
}

#[test]
fn a_result_that_is_damaged_in_the_spool_does_not_succeed() {
    let (mut world, once) = (World::new(), "--at-most-once");
    let jobs = [
        (once, "echo shortened; seq 9999"),
        (once, "echo changed; seq 9999"),
        (once, "echo 1"),
        (once, "echo old; seq 9999"),
        ("", "echo 2"),
        (once, "echo intact; seq 9999"),
    ];
    let taker = spool_jobs(&mut world, &jobs);
    reboot(&world, taker);
    damage(&world, "shortened\n", |text| text[..1000].into());
    damage(&world, "changed\n", |text| text.replace("5000", "5001"));
    // These are the outputs 1, 2 and 3 in Base64.
    damage(&world, "MQo=", |text| text.replace("MQo=", "Mwo="));
    damage(&world, "Mgo=", |text| text.replace("Mgo=", "Mwo=").replace("checksum", "checksun"));
    // Version 0.1.0 wrote no checksums.
    damage(&world, "old\n", |text| text[..1000].into());
    damage(&world, r#""size":48892"#, |text| {
        let mut record: serde_json::Map<_, _> = serde_json::from_str(&text).unwrap();
        record.retain(|key, _| key != "checksum" && key != "hashes");
        serde_json::to_string(&record).unwrap()
    });
    // Passing through a further taker must not make the damage look right.
    let heir = world.spawn(world.command("job-taker").args(["--name", "t"]), "t.log");
    await_log(&world, "spooled=6", 1);
    reboot(&world, heir);
    world.start_server(&[]);
    let _taker = world.taker("t", &[]);
    for batch in 1..=4 {
        let client = world.client();
        assert_eq!(client.wait(batch).unwrap().failed, 1, "batch {batch}");
        let job = client.job(space_client::Id::Job(batch, 1)).unwrap();
        assert!(job.reason.as_ref().unwrap().contains("damaged in the taker's spool"), "{job:?}");
    }
    assert_eq!(world.sh("space wait 5 6 && space cat 5 && space cat 6 | wc -l").ok(), "2\n10000\n");
    assert_eq!(world.words("runs", 7).len(), 7);
}

#[test]
fn a_taker_that_lives_on_notices_a_damaged_output_too() {
    let mut world = World::new();
    // An upload keeps a smaller output in memory, and would deliver it intact.
    let _taker = spool_jobs(&mut world, &[("--at-most-once", "echo changed; seq 99999")]);
    damage(&world, "changed\n", |text| text.replace("5000", "5001"));
    world.start_server(&[]);
    world.sh("space wait 1").ends(1, "1 failed");
    assert!(world.sh("space why 1").ok().contains("damaged in the taker's spool"));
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
