//! `--undo` takes back what a failed attempt has done, and never touches what a later one does.

use rustix::process::Signal;
use test_support::batch_system::{HASTY, Instance};
use test_support::world::World;

#[test]
fn an_undo_runs_before_each_retry_also_after_its_taker_was_lost() {
    let world = World::with_server(&["--lease", "6s"]);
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

/// The job's rules would turn the undo's exit code into a success, and its words into a failure.
fn rules_are_not_about_the_undo(world: &World) {
    let rules = "--retries 2 --retry-delay 1ms --on none:exit=1:succeed --on gone:stderr=DELETE:fail";
    let job = format!("--shell -- '{}; test $SPACE_ATTEMPT = 2 || exit 2'", world.note("runs", "x"));
    world
        .sh(&format!("space run {rules} --undo 'set -e; false; true' {job}"))
        .ends(1, "its undo failed with code 1");
    assert_eq!(world.words("runs", 1).len(), 1);
    let undo = format!("echo DELETE; {}; test $SPACE_ATTEMPT = 2", world.note("undone", "$SPACE_ATTEMPT"));
    world.sh(&format!("space run {rules} --undo '{undo}' {job}")).ok();
    assert_eq!(world.words("undone", 1).last().unwrap(), "2");
}

#[test]
fn a_jobs_rules_do_not_judge_its_undo() {
    let world = World::new();
    let _taker = world.taker("a", &[]);
    rules_are_not_about_the_undo(&world);
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_batch_job_of_its_own_begins_with_the_undo() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let _site = world.site("north", &format!("backend = 'slurm'\nmode = 'direct'\n{HASTY}"));
    rules_are_not_about_the_undo(&world);
}

#[test]
fn a_retry_waits_until_a_cancelled_attempt_or_its_undo_has_ended() {
    for is_in_undo in [false, true] {
        let world = World::new();
        let _takers = ["a", "b"].map(|name| world.taker(name, &[]));
        let [began, ended, undid, did] =
            ["began", "ended", "undid", "did"].map(|word| world.note("log", word));
        let slow = format!(
            "test $SPACE_ATTEMPT = 2 || {{ trap 'sleep 1; {ended}; exit 1' TERM; {began}; sleep 600 & wait; }}"
        );
        let (undo, job) = match is_in_undo {
            true => (format!("{slow}; {undid}"), format!("test $SPACE_ATTEMPT = 2 && {did}")),
            false => (undid, format!("{slow}; {did}")),
        };
        world.space(&["submit", "--undo", &undo, "--shell", "--", &job]).ok();
        world.words("log", 1);
        world.sh("space cancel 1; space retry 1 --cancelled && space wait 1").ok();
        assert_eq!(world.words("log", 4), ["began", "ended", "undid", "did"]);
    }
}

#[test]
fn a_taker_that_is_cut_off_ends_a_job_that_has_an_undo() {
    let world = World::with_server(&["--lease", "6s"]);
    let _taker = world.taker("a", &[]);
    let [began, ended, undid, did] = ["began", "ended", "undid", "did"].map(|word| world.note("log", word));
    let job = format!(
        "test $SPACE_ATTEMPT = 2 || {{ trap '{ended}; exit 0' TERM; {began}; sleep 600 & wait; }}; {did}"
    );
    world.space(&["submit", "--undo", &undid, "--shell", "--", &job]).ok();
    world.words("log", 1);
    world.server.as_ref().unwrap().signal(Signal::STOP);
    world.words("log", 2);
    world.server.as_ref().unwrap().signal(Signal::CONT);
    world.sh("space wait 1").ok();
    assert_eq!(world.words("log", 4), ["began", "ended", "undid", "did"]);
}

#[test]
fn an_undo_has_the_sites_prologue_and_epilogue_and_can_be_given_to_a_workflow() {
    let world = World::new();
    let [before, after, undid] = ["before", "after", "undid"].map(|word| world.note("log", word));
    let _taker = world.site("a", &format!("prologue = '''{before}'''\nepilogue = '''{after}'''"));
    world.write("w.toml", "[[step]]\nname = 'one'\ncommand = 'false'");
    world.space(&["run", "w.toml", "--undo", &undid]).ends(1, "1 failed");
    assert_eq!(world.words("log", 5), ["before", "after", "before", "undid", "after"]);
}

#[test]
fn an_undo_leaves_the_next_attempt_a_fresh_folder_and_no_setup_line_skips_it() {
    let world = World::new();
    let _taker = world.taker("a", &[]);
    let undo =
        format!("test -d \"$TMPDIR\" && touch junk \"$TMPDIR/junk\" && {}", world.note("log", "undid"));
    let job = format!(
        "test ! -e junk -a ! -e \"$TMPDIR/junk\" && {} && test $SPACE_ATTEMPT = 2",
        world.note("log", "did")
    );
    for (run, setup) in [(1, "mkdir w && cd w"), (2, "test -e done && exit 0; touch done"), (3, "exec >log")]
    {
        world
            .space(&["run", "--retries", "1", "--setup", setup, "--undo", &undo, "--shell", "--", &job])
            .ok();
        assert_eq!(world.words("log", 3 * run), ["did", "undid", "did"].repeat(run));
    }
}

#[test]
fn a_retry_waits_for_a_cancelled_attempt_also_after_a_restart() {
    [false, true].into_iter().for_each(retry_past_a_silent_taker);
}

fn retry_past_a_silent_taker(restarts_first: bool) {
    let mut world = World::new();
    let first = world.taker("a", &[]);
    let [began, ended, undid] = ["began", "ended", "undid"].map(|word| world.note("log", word));
    let job =
        format!("test $SPACE_ATTEMPT = 2 || {{ trap '{ended}; exit 1' TERM; {began}; sleep 600 & wait; }}");
    world.space(&["submit", "--undo", &undid, "--shell", "--", &job]).ok();
    world.words("log", 1);
    first.signal(Signal::STOP);
    if restarts_first {
        world.start_server(&[]);
    }
    world.sh("space cancel 1; space retry 1 --cancelled").ok();
    world.start_server(&[]);
    let _second = world.taker("b", &["--cpus", "1"]);
    // That taker goes by the order of submission, so it has passed over the retry.
    world.sh("space run -- true").ok();
    first.signal(Signal::CONT);
    world.sh("space wait 1").ok();
    assert_eq!(world.words("log", 3), ["began", "ended", "undid"]);
}
