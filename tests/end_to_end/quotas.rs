//! Each quota just beyond its value, and users who would crowd others out.

use crate::callers::{Answer, Caller, NEW_JOB};
use serde_json::{Value, json};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use test_support::world::{World, until};

fn limited(options: &str) -> (World, Caller, Caller) {
    let mut world = World::new();
    let [ann, bob] = ["ann", "bob"].map(|name| Caller::new(&world, name, "user"));
    world.sh(&format!("space quota set ann {options}")).ok();
    world.start_server(&[]);
    (world, ann, bob)
}

fn jobs(count: usize) -> Value {
    json!({ "jobs": vec![json!({ "command": ["true"] }); count] })
}

#[track_caller]
fn is_refused(answer: Answer, words: &str) {
    assert!(answer.is(429, words).retry_after.is_some_and(|seconds| seconds > 0));
}

#[test]
fn queued_jobs() {
    let (mut world, ann, bob) = limited("--queued 3");
    world.sh_as("ann", "space submit --range 1-4 -- true").ends(3, "quota of 3");
    ann.submit(jobs(3));
    world.start_server(&[]);
    is_refused(ann.ask("POST ~/batches", jobs(1)), "ann has 3");
    is_refused(
        ann.ask("POST ~/parts", json!({ "pages": [{ "jobs": [{ "executable": "x" }] }] })),
        "ann has 3",
    );
    bob.submit(jobs(4));

    let mut patient = world
        .spawn(world.command("space").args(["submit", "--access", "ann.toml", "--", "true"]), "submit.log");
    until("the client says that it waits", || {
        world.read("submit.log").contains("still trying").then_some(())
    });
    ann.ask("POST ~/jobs/last/cancel", "").is(200, "");
    assert_eq!(patient.exit_code(), Some(0));
    assert_eq!(ann.usage("queued"), 1);
}

#[test]
fn a_submission_that_passes_the_quota_midway_leaves_nothing_behind() {
    let (world, ann, _) = limited("--bytes 1500K");
    world.write("lines", (0..40_000).map(|n| format!("{n:0100}\n")).collect::<String>());
    world.sh_as("ann", "space submit --each-line lines -- echo {}").ends(3, "quota");
    assert_eq!([ann.usage("queued"), ann.usage("bytes")], [0, 0]);
}

#[test]
fn running_jobs() {
    let (world, ann, bob) = limited("--running 2");
    ann.submit(jobs(5));
    bob.submit(jobs(3));
    let site = Caller::new(&world, "site", "taker");
    let reply = site.join("s", json!({ "resources": { "cpus": 9 }, "many_owners": true })).json();
    let ids: Vec<_> =
        reply["takers"][0]["jobs"].as_array().unwrap().iter().map(|job| job["id"].clone()).collect();
    assert_eq!(ids, ["1.1", "2.1", "1.2", "2.2", "2.3"]);
    site.ask("POST ~/take", NEW_JOB).is(204, "");
    assert!(world.sh_as("ann", "space why 1").ok().contains("quota"));
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| ann.ask("POST ~/take?wait=1m", NEW_JOB));
        until("ann waits", || (ann.usage("waiters") == 1).then_some(()));
        ann.ask("POST ~/jobs/1.1/cancel", "").is(200, "");
        waiting.join().unwrap().is(200, "1.3");
    });
    assert_eq!(ann.usage("running"), 2);
}

#[test]
fn tuples() {
    let (_world, ann, bob) = limited("--tuples 2");
    let two = "<Tuples xmlns='urn:jobspace:1'><a xmlns=''/><a xmlns=''/></Tuples>";
    ann.ask("POST ~/write", two).is(201, "");
    is_refused(ann.ask("POST ~/write", "<a/>"), "quota of 2");
    let complete = format!("POST ~/leases/{}/complete", ann.lease("<a/>"));
    is_refused(ann.ask(&complete, two), "quota of 2");
    ann.ask(&complete, "<b/>").is(200, "");
    (0..2).for_each(|_| drop(bob.ask("POST ~/write", two).is(201, "")));
}

#[test]
fn stored_bytes() {
    let (world, ann, bob) = limited("--bytes 100K");
    let text = |letter: &str, bytes| letter.repeat(bytes);
    is_refused(ann.ask("POST ~/files", text("a", 102_401)), "quota of 100K");
    ann.submit(json!({ "command": ["x"], "inputs": { "x": ann.store(&text("b", 100_000)) } }));
    is_refused(ann.ask("POST ~/files", text("c", 3000)), "quota of 100K");
    is_refused(ann.ask("PUT ~/uploads/u", text("c", 3000)), "quota of 100K");
    is_refused(ann.ask("POST ~/write", format!("<a>{}</a>", text("d", 3000))), "quota of 100K");
    is_refused(ann.ask("POST ~/batches", json!({ "command": [text("e", 3000)] })), "quota of 100K");
    ann.ask("POST ~/batches/1/cancel", "").is(200, "");
    let retry = |bytes| {
        ann.ask(
            "POST ~/batches/1/retry",
            json!({ "cancelled": true, "changes": { "description": text("f", bytes) } }),
        )
    };
    retry(1500).is(200, "");
    is_refused(retry(1500), "quota of 100K");
    bob.store(&text("a", 102_401));
    world.sh("space quota set site --bytes 1K").ok();
    is_refused(Caller::new(&world, "site", "taker").ask("POST ~/files", text("g", 1025)), "quota of 1K");
    world.sh_as("ann", "space cancel 1 && space purge 1").ok();
    until("the purge frees the bytes", || (ann.usage("bytes") == 0).then_some(()));
    ann.store(&text("f", 102_400));
}

#[test]
fn late_and_earlier_results_count_as_stored_also_after_a_restart() {
    let (mut world, ann, _) = limited("--bytes 1M");
    let _taker = world.taker("t", &["--access", "ann.toml"]);
    let job = format!("seq 1500; [ $SPACE_ATTEMPT = 1 ] || exit 0; {}; sleep 600", world.note("runs", "x"));
    world.sh_as("ann", &format!("space submit --shell -- '{job}'")).ok();
    world.words("runs", 1);
    let (before, output) = (ann.usage("bytes"), 6393);
    world.sh("space cancel 1").ok();
    until("the late output counts", || (ann.usage("bytes") > before + output).then_some(()));
    world.sh("space retry 1 --cancelled && space wait 1").ok();
    let bytes = ann.usage("bytes");
    world.start_server(&[]);
    assert!(bytes > before + 2 * output && ann.usage("bytes") == bytes, "{bytes}");
}

#[test]
fn waiters() {
    let (_world, ann, bob) = limited("--waiters 2");
    let watch = |caller: &Caller| caller.request("POST ~/watch", "").send().unwrap();
    let (mut anns, bobs) = (vec![watch(&ann), watch(&ann)], [(); 3].map(|()| watch(&bob)));
    assert!(anns.iter().chain(&bobs).all(|response| response.status() == 200));
    is_refused(ann.ask("POST ~/read?wait=1m", ""), "2 requests that wait");
    ann.ask("POST ~/read", "").is(204, "");
    anns.pop();
    until("a closed watch frees its place", || {
        (ann.ask("POST ~/read?wait=1ms", "").status == 204).then_some(())
    });
}

#[test]
fn the_rate_which_the_client_obeys() {
    let (world, ann, bob) = limited("--rate 1");
    let refusal =
        until("ann is too fast", || Some(ann.ask("GET ~", "")).filter(|answer| answer.status != 200));
    is_refused(refusal, "1 requests a second");
    (0..20).for_each(|_| drop(bob.ask("GET ~", "").is(200, "")));
    let client = space_client::Access::from_file(world.path("ann.toml"))
        .and_then(space_client::blocking::Client::new)
        .unwrap();
    (0..3).for_each(|_| drop(client.write("<a/>").unwrap()));
    let refusals = world
        .sh("space audit --user ann")
        .ok()
        .lines()
        .filter(|line| line.contains(" 429 ") && line.contains("write"))
        .count();
    assert!((1..=3).contains(&refusals), "the client tried {refusals} times too early");
}

#[test]
fn a_flood_costs_no_lease_and_holds_nobody_up() {
    let world = World::with_server(&["--lease", "5s"]);
    let [ann, _] = ["ann", "bob"].map(|name| Caller::new(&world, name, "user"));
    let _takers =
        ["ann", "bob"].map(|name| world.taker(name, &["--access", &format!("{name}.toml"), "--cpus", "2"]));
    let long = format!("space submit --shell -- '{}; {}'", world.note("runs", "x"), world.gate("go"));
    ["ann", "bob"].into_iter().for_each(|name| drop(world.sh_as(name, &long).ok()));
    world.words("runs", 2);
    let (is_over, sent) = (AtomicBool::new(false), AtomicU64::new(0));
    let many = format!("<Tuples xmlns='urn:jobspace:1'>{}</Tuples>", "<a><b/></a>".repeat(200));
    std::thread::scope(|scope| {
        for number in 0..64 {
            let (route, body) = if number % 2 == 0 {
                ("POST ~/write?ttl=2s", &*many)
            } else {
                ("POST ~/count", "<a><c/></a>")
            };
            let (ann, is_over, sent) = (&ann, &is_over, &sent);
            scope.spawn(move || {
                while !is_over.load(SeqCst) {
                    sent.fetch_add(u64::from(ann.request(route, body).send().is_ok()), SeqCst);
                }
            });
        }
        // Longer than a lease, so that one would lapse if its heartbeats were starved.
        let ran = world.sh_as("bob", "space run --range 1-6 -- sleep 1");
        is_over.store(true, SeqCst);
        ran.ok();
    });
    world.write("go", "");
    world.sh("space wait 1 && space wait 2").ok();
    assert!(sent.into_inner() > 64);
    assert_eq!(world.words("runs", 2).len(), 2);
}
