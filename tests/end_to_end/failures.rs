//! What follows a failure: retries, rules, replicas, and takers that are set aside.

use space_client::{Cause, Id, JobInfo, JobSpec, Outcome, TakerState};
use test_support::world::{REPOSITORY, World, is_alive, until};

pub fn job(world: &World, batch: u64, index: u64) -> JobInfo {
    world.client().job(Id::Job(batch, index)).unwrap()
}

fn causes(job: &JobInfo) -> Vec<Option<Cause>> {
    job.history.iter().map(|attempt| attempt.cause).collect()
}

#[test]
fn retries_go_to_another_taker_and_each_tells_its_story() {
    let world = World::new();
    let _takers = ["a", "b"].map(|name| world.taker(name, &[]));
    world.sh("space run --retries 3 --retry-delay 100ms --shell -- 'seq 9999 >&2; echo try $SPACE_ATTEMPT >&2; [ $SPACE_ATTEMPT = 4 ]'").ok();
    let history = job(&world, 1, 1).history;
    for (pair, pause) in history.windows(2).zip([100, 200, 400]) {
        assert!(
            pair[0].taker != pair[1].taker
                && pair[1].taken.duration_since(pair[0].ended.unwrap()).as_millis() >= pause - 10,
            "{pair:?}"
        );
    }
    let story = world.space(&["why", "1.1"]).ok();
    assert!(
        story.contains("failed: exited with code 1")
            && story.contains("    | 9999\n    | try 3\n    sensors: "),
        "{story}"
    );

    world.sh("space run --range 1-4 --retry-on 1,3 --retry-delay 1ms --shell -- 'echo bad {} >&2; exit $(({} / 2 + 1))'").ends(1, "4 failed");
    assert_eq!([1, 2, 3, 4].map(|index| job(&world, 2, index).attempts), [4, 1, 1, 4]);
    let groups = world.space(&["why", "2"]).ok();
    assert!(
        groups.lines().nth(1).unwrap().starts_with("  2 jobs failed, from 2.2 (2)")
            && groups.contains("code 2\n    | bad 2\n"),
        "{groups}"
    );
}

#[test]
fn the_limit_that_ended_a_try_grows() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.sh("space run --time 300ms --retry-on 75 --retry-growth 100 --retry-delay 1ms -- sleep 1").ok();
    world.sh("space run --memory 40M --retry-on 75 --retry-growth 10 --retry-delay 1ms -- dd if=/dev/zero of=/dev/null bs=100M count=2").ok();
    assert_eq!(
        [1, 2].map(|batch| causes(&job(&world, batch, 1))),
        [[Some(Cause::Time), None], [Some(Cause::Memory), None]]
    );
}

#[test]
fn a_doomed_batch_is_stopped_corrected_and_run_again() {
    let mut world = World::new();
    let _taker = world.taker("t", &["--cpus", "1"]);
    let script = |world: &World, code: &str| {
        world.sh(&format!("printf '#!/bin/sh\\n{code}' >work.sh; chmod +x work.sh")).ok()
    };
    script(&world, "[ $1 = 1 ] && echo first");
    world
        .sh("space run --range 1-500 --max-fails 3 -- ./work.sh {}")
        .ends(1, "1 succeeded, 3 failed, 496 skipped");
    script(&world, "echo second");
    world.sh("space retry 1.2").ends(0, "work.sh has changed").ends(0, "1 job queued again");
    world.sh("space wait 1").ends(1, "3 failed");
    assert!(
        !world.sh("space retry 1 --input work.sh --cpus 2").ends(0, "499 jobs").stderr.contains("changed")
    );
    world.start_server(&[]);
    until("the new needs show", || world.space(&["why", "1"]).ok().contains("t lacks 2 cores").then_some(()));
    world.sh("space hold 1.400-500").ends(0, "101 jobs");
    let _wide = world.taker("wide", &["--cpus", "4"]);
    world.sh("space wait 1.1-399").ok();
    world.start_server(&[]);
    world.sh("space wait 1 --timeout 10ms").ends(4, "on hold");
    world.sh("space release 1 && space wait 1").ends(0, "101 jobs released");
    assert_eq!(world.space(&["cat", "1"]).ok(), format!("first\n{}", "second\n".repeat(499)));
    assert_eq!(causes(&job(&world, 1, 2)), [Some(Cause::Exit), Some(Cause::Exit), None]);
    assert_eq!(world.client().results(1, 0).count(), 500 + 1 + 499);
}

#[test]
fn rules_name_exceptions_and_act_on_them() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let code = "case {} in 1) exit 1;; 2) seq 99999; echo NaN here;; 3) [ $SPACE_ATTEMPT = 2 ] || exit 75;; 4) echo full >&2; exit 9;; 5) exit 5;; 6) exit 6;; esac";
    let rules = "--on none:exit=1:succeed --on 'diverged:stdout=^NaN\\b:fail' --on busy:exit=75:retry --on disk:stderr=full:alternative --on old:exit=5:alternative";
    let alternatives =
        format!("--alternative 'disk=echo other {{}}' --alternative old={REPOSITORY}/examples/date.jsdl");
    world
        .sh(&format!("space run --range 1-6 --retry-delay 1ms {rules} {alternatives} --shell -- '{code}'"))
        .ends(1, "4 succeeded, 2 failed");
    let ends = [1, 2, 3, 4, 5, 6]
        .map(|index| job(&world, 1, index))
        .map(|job| (job.succeeded(), job.attempts, job.history[0].exception.clone().unwrap_or_default()));
    let expected = [
        (true, 1, "none"),
        (false, 1, "diverged"),
        (true, 2, "busy"),
        (true, 2, "disk"),
        (true, 2, "old"),
        (false, 1, ""),
    ];
    assert_eq!(
        ends,
        expected.map(|(succeeded, attempts, exception)| (succeeded, attempts, exception.into()))
    );
    assert_eq!(world.space(&["cat", "1.4"]).ok(), "other 4\n");
    let refused = [
        ("--on 'x:stdout=(:fail'", "unclosed group"),
        ("--on x:exit=1:alternative", "needs the alternative"),
        ("--at-most-once --retries 1", "at most once"),
    ];
    refused.into_iter().for_each(|(options, words)| {
        drop(world.sh(&format!("space submit {options} -- true")).ends(2, words))
    });
}

#[test]
fn the_first_replica_to_succeed_wins() {
    let world = World::new();
    let _takers = ["a", "b", "c"].map(|name| world.taker(name, &["--cpus", "4"]));
    let code = format!(
        "{}; case $SPACE_ATTEMPT in 1) sleep 600;; 2) exit 1;; 3) {};; esac",
        world.note("pids", "$$"),
        world.gate("go")
    );
    world.space(&["submit", "--replicas", "3", "--shell", "--", &code]).ok();
    let pids = world.words("pids", 3);
    until("one has failed", || causes(&job(&world, 1, 1))[1]);
    world.write("go", "");
    world.space(&["wait", "1"]).ok();
    until("the other is ended", || (!pids.iter().any(|pid| is_alive(pid))).then_some(()));
    let job = job(&world, 1, 1);
    assert_eq!(causes(&job), [Some(Cause::Superseded), Some(Cause::Exit), None]);
    assert_eq!(
        job.history.iter().map(|attempt| &attempt.taker).collect::<std::collections::BTreeSet<_>>().len(),
        3
    );
}

#[test]
fn an_idle_taker_duplicates_a_straggler() {
    let world = World::new();
    let _takers = ["a", "b"].map(|name| world.taker(name, &["--cpus", "2"]));
    world.sh("space run --range 1-9 --duplicate-stragglers --shell -- '[ {}$SPACE_ATTEMPT != 51 ] || sleep 600'").ok();
    assert_eq!(causes(&job(&world, 1, 5)), [Some(Cause::Superseded), None]);
}

#[test]
fn a_job_that_runs_at_most_once_fails_with_its_taker() {
    let world = World::with_server(&["--lease", "1s"]);
    let taker = world.taker("first", &[]);
    world
        .space(&[
            "submit",
            "--at-most-once",
            "--shell",
            "--",
            &format!("{}; sleep 600", world.note("runs", "x")),
        ])
        .ok();
    world.words("runs", 1);
    let _second = world.taker("second", &[]);
    drop(taker);
    world.space(&["wait", "1"]).ends(1, "1 failed");
    assert!(
        job(&world, 1, 1).reason.unwrap().contains("fate is unknown") && world.words("runs", 1).len() == 1
    );
}

#[test]
fn a_job_that_kills_what_runs_it_ends_and_takes_no_other_along() {
    let world = World::new();
    let _taker = world.taker("t", &["--cpus", "3"]);
    // The second child looks as any does in the moment that it executes its program.
    let note = world.note("pids", "$!");
    let killer = format!("sleep 600 & {note}; env -i setsid sleep 600 & {note}; kill -9 $PPID; wait");
    let jobs = ["sleep 1", &killer, "sleep 1"].map(|code| JobSpec::shell(code).retries(1));
    world.client().submit(jobs).unwrap();
    world.space(&["wait", "1"]).ends(1, "2 succeeded, 1 failed");
    assert_eq!(causes(&job(&world, 1, 2)), [Some(Cause::Lost); 6]);
    until("its children are gone", || {
        (!world.words("pids", 1).iter().any(|pid| is_alive(pid))).then_some(())
    });
}

#[test]
fn a_taker_without_a_work_folder_sets_itself_aside_until_it_has_one() {
    let world = World::new();
    let _takers = [
        world.taker("healthy", &["--cpus", "50"]),
        world.taker("broken", &["--cpus", "50", "--work", "work"]),
    ];
    world.sh("rm -r work; touch work; space run --range 1-200 --retries 2 -- sleep 1").ok();
    let shown = world.space(&["takers"]).ok();
    assert!(shown.contains("broken is set aside: the work folder"), "{shown}");
    assert!(world.client().results(1, 0).all(|finished| finished.unwrap().job.attempts == 1));
    world.sh("rm work; space run --site broken -- true").ok();
}

#[test]
fn only_a_taker_that_fails_what_others_run_is_set_aside_and_only_for_a_time() {
    let world = World::with_server(&["--lease", "10s"]);
    world.write("broken.toml", "[env]\nBROKEN = '1'");
    let _takers = [world.taker("healthy", &[]), world.taker("broken", &["--config", "broken.toml"])];
    world.sh("space run --range 1-100 --retries 1 --retry-delay 1ms -- false").ends(1, "100 failed");
    world.sh("space run --range 1-20 -- no-such-program").ends(1, "20 failed");
    assert!(!world.read("server.log").contains("set aside"));
    assert_eq!(
        (job(&world, 2, 1).outcome, causes(&job(&world, 2, 1))),
        (Some(Outcome::Failed), vec![Some(Cause::Start); 4])
    );

    world.sh("space submit --range 1-200 --retries 1 --retry-delay 1ms --shell -- '[ -z $BROKEN ] && sleep 0.01'").ok();
    until("it is set aside", || {
        world.space(&["takers"]).ok().contains("broken is set aside for another").then_some(())
    });
    world.space(&["wait", "3"]).ok();
    until("it works again", || {
        world.client().takers().unwrap().iter().all(|taker| taker.state == TakerState::Working).then_some(())
    });
    assert!(
        !world.read("server.log").lines().any(|line| line.contains("set aside") && line.contains("healthy"))
    );
}

#[test]
fn a_taker_that_fails_at_once_does_not_use_up_a_batch_of_long_jobs() {
    let world = World::with_server(&["--lease", "8s"]);
    let _healthy = world.taker("healthy", &["--cpus", "2"]);
    world.sh(&format!("space submit --range 1-500 --shell -- '[ -z $BROKEN ] && {}'", world.gate("go"))).ok();
    let client = world.client();
    until("two run", || (client.status(1).unwrap().running == 2).then_some(()));
    let _broken =
        world.taker("broken", &["--cpus", "2", "--config", &world.write("broken.toml", "env.BROKEN = '1'")]);
    until("it has failed some", || (job(&world, 1, 12).attempts > 0).then_some(()));
    world.write("go", "");
    assert_eq!(client.wait(1).unwrap().succeeded, 500);
}

#[test]
fn a_job_that_breaks_its_taker_ends_too() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world
        .sh("space run --site-retries 1 --shell -- 'seq 99999; rm -r \"$(dirname \"$PWD\")\"'")
        .ends(1, "1 failed");
    assert_eq!(causes(&job(&world, 1, 1)), [Some(Cause::Staging); 2]);
    world.sh("space run -- true").ok();
}
