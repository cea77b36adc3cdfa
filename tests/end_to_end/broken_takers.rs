//! Takers that fail good jobs, or have too little time for them.

use crate::callers::Caller;
use serde_json::json;
use space_client::{Cause, Id, JobSpec};
use test_support::world::{World, until};

/// Lets the good taker go on once the broken one has failed the last batch.
fn assert_twelve_batches_survive(world: &World) {
    let client = world.client();
    until("it has failed the last", || client.job(Id::Job(12, 1)).unwrap().history.first()?.cause);
    world.write("go", "");
    assert_eq!((1..=12).map(|batch| client.wait(batch).unwrap().succeeded).sum::<u64>(), 12);
    world.shows("space takers", "broken is set aside for another");
}

#[test]
fn jobs_that_find_no_program_on_one_taker_run_on_another() {
    let world = World::new();
    let _takers =
        [world.taker("good", &["--cpus", "1"]), world.site("broken", "cpus = 2\nenv.PATH = '/nonexistent'")];
    let client = world.client();
    let code = format!("cat /dev/null || exit; {}", world.gate("go"));
    (0..12).for_each(|_| drop(client.submit([JobSpec::shell(&code)]).unwrap()));
    assert_twelve_batches_survive(&world);
}

#[test]
fn a_taker_that_fails_batch_after_batch_spoils_none() {
    let world = World::new();
    let _good = world.taker("good", &["--cpus", "1"]);
    let (client, code) = (world.client(), format!("[ -z $BROKEN ] && {}", world.gate("go")));
    let submit = || drop(client.submit([JobSpec::shell(&code)]).unwrap());
    (0..12).for_each(|_| submit());
    let _broken = world.site("broken", "cpus = 2\nenv.BROKEN = '1'");
    assert_twelve_batches_survive(&world);
}

#[test]
fn a_program_that_no_taker_has_fails_with_its_own_code() {
    let world = World::new();
    let _takers = ["a", "b"].map(|name| world.taker(name, &[]));
    for (batch, (options, attempts)) in (1..).zip([("", 2), ("--at-most-once", 1), ("--site-retries 0", 1)]) {
        world.sh(&format!("space run {options} --shell -- no-such-program")).ends(1, "code 127");
        assert_eq!(world.client().job(Id::Job(batch, 1)).unwrap().attempts, attempts);
    }
    assert!(!world.read("server.log").contains("set aside"));
}

#[test]
fn a_job_that_outlasts_its_taker_waits_for_one_with_more_time() {
    let world = World::new();
    let code = "[ $SPACE_ATTEMPT = 2 ] || sleep 600";
    world.space(&["submit", "--shell", "--", code]).ok();
    let short = || assert_eq!(world.site("short", "time = '1s'").exit_code(), Some(0));
    short();
    short();
    assert_eq!(world.client().job(Id::Job(1, 1)).unwrap().attempts, 1);
    let _long = world.site("long", "time = '1h'");
    world.space(&["wait", "1"]).ok();
}

#[test]
fn a_job_that_outlasts_every_taker_fails() {
    let world = World::new();
    world.sh("space submit -- sleep 600").ok();
    (0..3).for_each(|_| assert_eq!(world.site("short", "time = '1s'").exit_code(), Some(0)));
    let job = world.client().job(Id::Job(1, 1)).unwrap();
    assert_eq!((job.attempts, job.cause), (1, Some(Cause::Time)));
    assert!(job.reason.unwrap().contains("has outlasted its taker"));
}

#[test]
fn a_job_that_outlasts_a_whole_pilot_fails() {
    let world = World::new();
    let offer = json!({ "resources": { "cpus": 1 }, "queue": { "pilot_seconds": 0.8 } });
    let caller = Caller::admin(&world);
    caller.submit(json!({ "command": ["x"] }));
    caller.join("north", offer).is(200, "demand");
    let offer =
        |seconds: f64| json!({ "resources": { "cpus": 1 }, "site": "north", "seconds_left": seconds });
    let lease = caller.join("north.1", offer(1.0)).json()["takers"][0]["jobs"][0]["lease"].clone();
    std::thread::sleep(std::time::Duration::from_secs(1));
    let farewell = json!({
        "name": "north.1", "incarnation": "north.1", "number": 2, "state": "leaving", "offer": offer(0.0),
        "started": [{ "lease": lease }], "returned": [lease],
    });
    caller.ask("POST ~/exchange", json!({ "takers": [farewell] })).is(200, "");
    let job = world.client().job(Id::Job(1, 1)).unwrap();
    assert!(
        job.cause == Some(Cause::Time) && job.reason.unwrap().contains("no pilot or taker has more time")
    );
}
