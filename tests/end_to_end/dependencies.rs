//! Batches that wait for other batches.

use space_client::{Id, Outcome, Status};
use test_support::world::{World, until};

fn states(world: &World, batch: u64) -> String {
    let state =
        |job: &serde_json::Value| job["outcome"].as_str().or(job["status"].as_str()).unwrap().to_owned();
    world
        .space(&["jobs", &batch.to_string(), "--json"])
        .json()
        .iter()
        .map(state)
        .collect::<Vec<_>>()
        .join(" ")
}

/// Runs one NEW job of a batch by the plain verbs.
fn finish(world: &World, job: &str, code: i32) {
    let template = format!("<Job><JobID>{job}</JobID><Status>NEW</Status></Job>");
    let lease = world.client().lease(&space_client::Query::new(template)).unwrap().pop().unwrap();
    lease.finish_job(&space_client::JobResult::exited(code)).unwrap();
}

#[test]
fn jobs_are_new_as_of_the_commit_that_finishes_their_last_parent() {
    let mut world = World::new();
    world.sh("space submit --range 1-3 -- true; space submit --after 1 -- true").ok();
    world.sh("space submit --after-each 1 --range 1-3 -- true; space submit --after 1.1-2,3.1 -- true").ok();
    world.sh("space submit --after-each 1 -- true").ends(2, "needs as many jobs, which is 3, and it has 1");
    world.sh("space submit --after 9 -- true").ends(3, "there is no batch 9");
    finish(&world, "1.1", 0);
    finish(&world, "1.2", 0);
    for _ in 0..2 {
        assert_eq!([2, 3, 4].map(|batch| states(&world, batch)), ["WAITING", "NEW NEW WAITING", "WAITING"]);
        world.start_server(&[]);
    }
    assert!(
        world.sh("space why 2").ok().contains("they wait for batch 1, and job 1.3 cannot start: no taker")
    );
    assert!(world.sh("space graph 3").ok().contains("\"1\" -> \"3\" [label=\"each\"]"));
    finish(&world, "3.1", 0);
    finish(&world, "1.3", 0);
    assert_eq!([2, 3, 4].map(|batch| states(&world, batch)), ["NEW", "SUCCEEDED NEW NEW", "NEW"]);
}

#[test]
fn what_can_no_longer_run_is_skipped_and_comes_back_with_a_retry() {
    let world = World::new();
    world.sh("space submit --range 1-2 -- true; space submit --after-each 1 --range 1-2 -- true").ok();
    world.sh("for after in 2 1:failure 1:always; do space submit --after $after -- true; done").ok();
    finish(&world, "1.2", 1);
    assert_eq!(
        [2, 3, 4, 5].map(|batch| states(&world, batch)),
        ["WAITING SKIPPED", "SKIPPED", "WAITING", "WAITING"]
    );
    let reason = world.client().job(Id::Job(3, 1)).unwrap().reason;
    assert_eq!(reason.as_deref(), Some("it depends on job 1.2, which failed"));
    finish(&world, "1.1", 0);
    assert_eq!([4, 5].map(|batch| states(&world, batch)), ["NEW", "NEW"]);
    world.sh("space retry 3").ends(0, "0 jobs queued again");
    world.sh("space retry 1").ends(0, "3 jobs queued again");
    assert_eq!(
        [2, 3, 4, 5].map(|batch| states(&world, batch)),
        ["NEW WAITING", "WAITING", "WAITING", "WAITING"]
    );
    let _taker = world.taker("t", &[]);
    world.sh("space wait 1 2 3 5").ok();
    world.sh("space wait 4").ends(1, "1 skipped");
}

#[test]
fn hold_cancel_and_purge_respect_dependants() {
    let mut world = World::new();
    world.sh("space submit -- true; space submit --after 1 -- false; space submit --after 2 -- true").ok();
    world.sh("space hold 2 3; space release 3").ok();
    finish(&world, "1.1", 0);
    assert_eq!([2, 3].map(|batch| states(&world, batch)), ["WAITING", "WAITING"]);
    assert!(
        world.client().status(3).unwrap().blocked.unwrap().contains("job 2.1 cannot start: it is on hold")
    );
    world.sh("space purge 1").ends(3, "batch 2 depends on these jobs");
    world.sh("space release 2; space cancel 2; space purge 1").ok();
    assert_eq!(states(&world, 3), "SKIPPED");
    world.start_server(&[]);
    // What it waited for had succeeded before it was purged.
    world.sh("space retry 2 --cancelled").ok();
    assert_eq!([2, 3].map(|batch| states(&world, batch)), ["NEW", "WAITING"]);
    finish(&world, "2.1", 1);
    world.sh("space purge 2").ok();
    world.start_server(&[]);
    world.sh("space retry 3").ends(0, "0 jobs");
    assert_eq!(world.client().job(Id::Job(3, 1)).unwrap().outcome, Some(Outcome::Skipped));
}

#[test]
fn retention_spares_a_batch_that_another_waits_for() {
    let world = World::with_server(&["--retain", "1s"]);
    world.sh("space submit -- true; space submit --after 1 -- true; space submit -- true").ok();
    finish(&world, "1.1", 0);
    finish(&world, "3.1", 0);
    until("the later batch is purged", || world.client().status(3).err());
    assert_eq!(world.client().job(Id::Job(1, 1)).unwrap().status, Status::Done);
    finish(&world, "2.1", 0);
    until("the parent is purged", || world.client().status(1).err());
}

#[test]
fn nobody_waits_for_jobs_that_they_cannot_see() {
    let world = World::new();
    world.enrol("ann", "--role user");
    world.sh("space submit -- true").ok();
    world.sh_as("ann", "space submit --after 1 -- true").ends(3, "there is no batch 1");
    world.sh_as("ann", "space graph 1").ends(3, "there is no batch 1");
}
