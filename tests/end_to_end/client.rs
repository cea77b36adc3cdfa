//! The client crate.

use serde::{Deserialize, Serialize};
use space_client::{BatchOptions, Id, JobResult, JobSpec, Query};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use test_support::world::{World, until};

#[test]
fn a_submission_that_breaks_off_shows_nothing_and_resumes_under_its_key() {
    let world = World::new();
    let (client, options) = (world.client(), BatchOptions::default().key("k"));
    let job = |n: u32| JobSpec::program("echo").arg(format!("{n:0500}"));
    let dying = (0..6000).map(|n| if n < 5000 { job(n) } else { std::panic::resume_unwind(Box::new(())) });
    assert!(catch_unwind(AssertUnwindSafe(|| client.submit_with(&options, dying))).is_err());
    let spoilt = (0..5000).map(job).chain([JobSpec::default()]);
    assert!(client.submit(spoilt).unwrap_err().to_string().starts_with("description 5001"));
    assert_eq!(client.info().unwrap().jobs, 0);
    let status = client.submit_with(&options, (0..6000).map(job)).unwrap();
    assert_eq!((status.batch, status.jobs), (1, 6000));
    assert_eq!(client.read(&Query::new("<Job><JobID>1.6000</JobID></Job>")).unwrap()[0].job, Some(job(5999)));
}

#[test]
fn results_come_as_they_finish_and_any_job_can_be_awaited() {
    let world = World::new();
    let (_taker, client) = (world.taker("t", &["--cpus", "3"]), world.client());
    client.submit(["1", "2", "3"].map(|gate| JobSpec::shell(world.gate(gate)))).unwrap();
    let mut cursor = 0;
    for index in [3, 1] {
        world.write(&index.to_string(), "");
        assert_eq!(client.wait_any([Id::Job(1, 2), Id::Job(1, index)]).unwrap().0, Id::Job(1, index));
        let finished = world.client().results(1, cursor).next().unwrap().unwrap();
        assert_eq!(finished.job.index, index);
        cursor = finished.cursor;
    }
    assert_eq!(client.cancel(1).unwrap(), 1);
    assert_eq!(
        client.results(1, cursor).map(|finished| finished.unwrap().job.index).collect::<Vec<_>>(),
        [2]
    );
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Task {
    #[serde(rename = "@kind")]
    kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    n: Option<u64>,
}

#[test]
fn a_guard_renews_its_lease_and_releases_it_when_dropped() {
    let world = World::new();
    let client = world.client();
    let task = Task { kind: "a<b".into(), n: Some(12) };
    client.write_value(&task).unwrap();
    let query = Query::like(&Task { kind: "a<b".into(), n: None }).unwrap().lease(Duration::from_secs(3));
    let lease = client.lease(&query).unwrap().remove(0);
    assert_eq!(lease.tuple().parse::<Task>().unwrap(), task);
    assert!(client.read(&query.clone().wait(Duration::from_secs(4))).unwrap().is_empty() && !lease.is_lost());
    drop(lease);
    let lease = client.lease(&query).unwrap().remove(0);
    client.release(&lease.tuple().lease.as_ref().unwrap().0).unwrap();
    until("the guard notices", || lease.is_lost().then_some(()));
    client.lease(&query).unwrap().remove(0).complete(["<Answer/>"]).unwrap();
    assert_eq!(
        client.read(&Query::new("").max(9)).unwrap().iter().map(|tuple| &tuple.xml).collect::<Vec<_>>(),
        ["<Answer/>"]
    );

    client.submit([JobSpec::program("true")]).unwrap();
    let mut result = JobResult::default();
    result.exit_code = Some(0);
    client.lease(&Query::new("<Job/>")).unwrap().remove(0).finish_job(&result).unwrap();
    assert_eq!(client.status(1).unwrap().succeeded, 1);
}

#[test]
fn a_watch_carries_on_across_a_restart() {
    let mut world = World::new();
    let client = world.client();
    let events = client.watch(&Query::new("<n/>"), None).unwrap();
    for n in 0..3 {
        client.write(format!("<n>{n}</n>")).unwrap();
        world.start_server(&[]);
    }
    assert_eq!(
        events.take(3).map(|event| event.unwrap().xml).collect::<Vec<_>>(),
        ["<n>0</n>", "<n>1</n>", "<n>2</n>"]
    );
}
