//! Events, trends, a batch's digest, and the export as a trace.

use crate::callers::Caller;
use serde_json::{Value, json};
use space_model::wire::{Exchange, ExchangeReply};
use test_support::world::{World, until};

fn kinds(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["kind"].as_str().unwrap()).collect()
}

#[test]
fn events_tell_a_run_to_its_owner_also_after_a_crash() {
    let mut world = World::new();
    world.enrol("ann", "--role user");
    world.enrol("bob", "--role user");
    let mut follow = world.command("space");
    follow
        .args(["events", "--follow", "--access", "ann.toml"])
        .stdout(std::fs::File::create(world.path("followed")).unwrap());
    let _follower = world.spawn(&mut follow, "follower.log");
    let taker = world.taker("north", &["--access", "ann.toml"]);
    world
        .sh_as(
            "ann",
            "space run --name fit --retries 1 --retry-delay 0s --shell -- 'exit $((SPACE_ATTEMPT == 1))'",
        )
        .ok();
    world.sh_as("bob", "space submit --range 1-100000 -- true && space cancel last && space purge last").ok();
    drop(taker);
    until("it has followed", || world.read("followed").contains("batch-finished").then_some(()));

    world.start_server(&[]);
    let events = world.sh_as("ann", "space events --json").json();
    let story = [
        "batch-submitted",
        "job-taken",
        "attempt-failed",
        "job-queued",
        "job-taken",
        "job-done",
        "batch-finished",
    ];
    assert_eq!(kinds(&events), [&["taker-joined"][..], &story].concat());
    let done = &events[6];
    assert_eq!(
        json!([done["job"], done["outcome"], done["taker"], done["attempt"]]),
        json!(["1.1", "SUCCEEDED", "north", 2])
    );
    assert_eq!(
        kinds(&world.sh_as("bob", "space events --json").json()),
        ["batch-submitted", "cancelled", "batch-finished", "purged"]
    );
    assert_eq!(kinds(&world.sh("space events --json 1").json()), story);
    assert_eq!(world.sh_as("bob", "space events 1").ok(), "");
    assert_eq!(
        world.sh(&format!("space events --json --notable --after {} 1", done["id"])).json(),
        events[7..]
    );

    let (admin, mut paged, mut after) = (Caller::admin(&world), Vec::new(), json!(0));
    while let Some(event) =
        admin.ask(&format!("GET ~/events?max=1&after={after}"), "").json()["events"].get(0)
    {
        after = event["id"].clone();
        paged.push(event.clone());
    }
    assert_eq!(paged, world.sh("space events --json --since 1h").json());
    assert_eq!(admin.ask("GET ~/events?max=3&latest", "").json()["events"], json!(paged[paged.len() - 3..]));
    world.sh_as("ann", "space submit --name later -- true").ok();
    until("it follows on", || world.read("followed").contains("later").then_some(()));
    assert_eq!(world.read("followed").lines().count(), 9);

    let now = |who: &str| {
        let token = world.sh(&format!("sed -n 's/^token = \"\\(.*\\)\"/\\1/p' {who}.toml")).ok();
        let trend = Caller::with(&world, Some(token.trim().into())).ask("GET ~/trend", "").json();
        let point = trend["points"].as_array().unwrap().last().unwrap();
        json!([point["new"], point["succeeded"], point["attempts"]])
    };
    assert_eq!([now("ann"), now("bob")], [json!([1, 1, 2]), json!([0, 0, 0])]);
}

/// Has a taker of this name report an exit code for each of so many jobs.
fn finish(admin: &Caller, name: &str, jobs: usize, code: impl Fn(u64) -> i32) {
    let reply: ExchangeReply =
        serde_json::from_value(admin.join(name, json!({ "resources": { "cpus": jobs } })).json()).unwrap();
    assert_eq!(reply.takers[0].jobs.len(), jobs);
    let finished = reply.takers[0].jobs.iter().map(
        |job| json!({ "lease": job.lease, "result": { "exit_code": code(job.index), "run_seconds": 2.0 } }),
    );
    let report = json!({ "name": name, "incarnation": name, "number": 2, "state": "leaving", "finished": finished.collect::<Vec<_>>() });
    let exchange: Exchange = serde_json::from_value(json!({ "takers": [report] })).unwrap();
    admin.ask("POST ~/exchange", json!(exchange)).json();
}

#[test]
fn a_large_batch_is_summed_up_across_crashes_and_retries() {
    let mut world = World::new();
    world.sh("space submit --range 1-9000 -- true").ok();
    let admin = Caller::admin(&world);
    let sums = || {
        let (timeline, failures) = (
            admin.ask("GET ~/batches/1/timeline", "").json(),
            admin.ask("GET ~/batches/1/failures", "").json(),
        );
        let last =
            ["succeeded", "failed", "dropped"].map(|key| timeline[key].as_array().unwrap().last().cloned());
        let groups = failures["groups"]
            .as_array()
            .unwrap()
            .iter()
            .map(|group| json!([group["reason"], group["jobs"]]));
        let attempts: u64 =
            timeline["sites"].as_array().unwrap().iter().map(|site| site["attempts"].as_u64().unwrap()).sum();
        json!([last, groups.collect::<Vec<_>>(), attempts])
    };
    finish(&admin, "a", 300, |index| i32::from(index % 10 == 0));
    world.start_server(&[]);
    assert_eq!(sums(), json!([[270, 30, 0], [["exited with code 1", 30]], 300]));
    finish(&admin, "b", 400, |index| 2 * i32::from(index % 100 == 0));
    let page = admin.ask("GET ~/jobs?batch=1&search=8765", "").json();
    assert_eq!((&page["jobs"], &page["next"]), (&json!([]), &json!("1.4000")));
    assert_eq!(
        admin.ask("GET ~/jobs?batch=1&search=8765&after=1.8000", "").json()["jobs"][0]["id"],
        "1.8765"
    );
    assert_eq!(admin.ask("GET ~/jobs?taker=b&outcome=FAILED", "").json()["jobs"][0]["id"], "1.400");
    world.sh("space cancel 1; space retry 1.1-100").ok();
    finish(&admin, "c", 10, |index| 2 * i32::from(index == 10));
    let expected = json!([[675, 25, 8300], [["exited with code 1", 20], ["exited with code 2", 5]], 710]);
    assert_eq!(sums(), expected);
    world.start_server(&[]);
    assert_eq!(sums(), expected);
    assert!(
        world
            .sh("space why 1.1-400")
            .ok()
            .contains("2 jobs failed, from 1.10 (10), on b, c: exited with code 2")
    );
    let report = world.sh("space report 1").ok();
    assert!(report.contains("<title>Batch 1: 9000 jobs: 675 succeeded") && report.len() < 1 << 20);
    world.sh("space report 1.1").ends(2, "one whole batch");
    world.check();
}

#[test]
fn a_run_exports_as_a_trace_that_the_simulator_reads() {
    let world = World::new();
    let _taker = world.taker("t", &["--cpus", "4"]);
    world
        .sh("space run --range 1-4 --cpus 2 -- sleep 0.2; space submit --tag none -- true; space cancel last")
        .ok();
    let trace =
        world.sh("space report 1 2 --swf | tee whole.swf; space report 1 --swf --precise >precise.swf").ok();
    let jobs: Vec<Vec<i64>> = trace
        .lines()
        .filter(|line| !line.starts_with(';'))
        .map(|line| line.split(' ').map(|word| word.parse().unwrap()).collect())
        .collect();
    assert_eq!(
        jobs.iter().map(|job| [job[0], job[4], job[10]]).collect::<Vec<_>>(),
        [[1, 2, 1], [2, 2, 1], [3, 2, 1], [4, 2, 1], [5, -1, 5]]
    );
    for file in ["whole.swf", "precise.swf"] {
        let runs = world
            .read(file)
            .lines()
            .filter(|line| !line.starts_with(';'))
            .map(|line| line.split(' ').nth(3).unwrap().parse::<f64>().unwrap().max(0.0))
            .sum::<f64>();
        let replay = world.sh(&format!("space simulate --json {file} --sites 2 --policy fair")).json();
        assert!(
            runs >= 0.8 && (replay[0]["makespan_seconds"].as_f64().unwrap() - runs).abs() < 1e-6,
            "{replay:?}"
        );
    }
}

#[test]
fn a_job_between_tries_shows_its_attempts_and_equal_reasons_are_one_group() {
    let world = World::new();
    let (_taker, admin) = (world.taker("t", &[]), Caller::admin(&world));
    world.sh("space submit --retries 1 --retry-delay 1h --range 1-3 -- false").ok();
    world.shows("space status 1 --json", r#""waiting":3"#);
    let failures = || admin.ask("GET ~/batches/1/timeline", "").json()["sites"][0]["failures"].take();
    assert_eq!(failures(), 3);
    world.sh("space cancel 1.1").ok();
    assert_eq!(failures(), 3);

    world.sh("space run --range 1-6 --output result_1.csv -- true {}").ends(1, "6 failed");
    assert_eq!(admin.ask("GET ~/batches/2/failures", "").json()["groups"][0]["jobs"], 6);
}
