//! What one user has, another cannot see, change, or find out about.

use crate::callers::{Answer, Caller, NEW_JOB};
use serde_json::json;
use std::io::{BufRead, BufReader};
use test_support::world::{World, until};

fn two_users() -> (World, Caller, Caller) {
    let world = World::new();
    let [ann, bob] = ["ann", "bob"].map(|name| Caller::new(&world, name, "user"));
    (world, ann, bob)
}

fn count(caller: &Caller, template: &str) -> u64 {
    caller.ask("POST ~/count", template).json().as_u64().unwrap()
}

#[test]
fn tuples_are_their_writers_on_every_path_and_after_a_restart() {
    let (mut world, ann, bob) = two_users();
    Caller::admin(&world)
        .ask("PUT ~", "<Space><Partition path='/n'/><Index path='/n/@id'/></Space>")
        .is(200, "");
    let watching = bob.request("POST ~/watch", "").send().unwrap();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| bob.ask("POST ~/take?wait=1m", "<n/>"));
        until("bob waits and watches", || (bob.usage("waiters") == 2).then_some(()));
        ann.ask("POST ~/write", "<n id='1'>secret</n>").is(201, "");
        ann.submit(json!({ "command": ["secret"] }));
        bob.ask("POST ~/write", "<n id='2'>own</n>").is(201, "");
        waiting.join().unwrap().is(200, "own");
    });
    let replayed = bob.request("POST ~/watch?after=0", "").send().unwrap();
    for events in [watching, replayed] {
        let first = BufReader::new(events).lines().map(Result::unwrap).find(|line| line.starts_with("data:"));
        assert!(first.unwrap().contains("own"));
    }
    for _ in 0..2 {
        for template in ["", "<n/>", "<n id='1'/>", "<n>secret</n>", NEW_JOB] {
            assert_eq!((count(&bob, template), count(&ann, template).min(1)), (0, 1), "{template}");
            for verb in ["read", "take"] {
                let response = bob.request(&format!("POST ~/{verb}?explain"), template).send().unwrap();
                assert_eq!(
                    (response.status().as_u16(), response.headers()["explain-examined"].as_bytes()),
                    (204, &b"0"[..])
                );
            }
        }
        for route in ["GET ~", "GET /v1/spaces"] {
            let text = bob.ask(route, "").is(200, r#""tuples":0"#).text;
            assert!(!text.contains("secret"), "{text}");
        }
        world.start_server(&[]);
    }
    let lease = ann.lease("<n/>");
    for verb in ["renew", "release", "complete"] {
        bob.ask(&format!("POST ~/leases/{lease}/{verb}"), "").is(409, "");
    }
    ann.ask(&format!("POST ~/leases/{lease}/complete"), "").is(200, "");
}

#[test]
fn another_users_jobs_answer_as_jobs_that_do_not_exist() {
    let (world, ann, bob) = two_users();
    ann.submit(json!({ "command": ["x"], "sweep": [{ "names": [""], "values": { "list": ["a", "b"] } }] }));
    let lease = ann.lease(NEW_JOB);
    ann.ask(&format!("PUT ~/leases/{lease}/stdout"), "secret").is(204, "");
    bob.ask(&format!("PUT ~/leases/{lease}/stdout"), "forged").is(409, "");
    bob.ask(&format!("POST ~/leases/{lease}/complete"), json!({ "exit_code": 1 })).is(409, "");
    ann.ask(&format!("POST ~/leases/{lease}/complete"), json!({ "exit_code": 0 })).is(200, "");
    ann.ask("POST ~/parts", json!({ "pages": [{ "jobs": [{ "executable": "x" }] }] })).is(202, "");

    let routes = crate::rest::operations(&space_server::openapi());
    for (path, method) in routes.iter().filter(|(path, _)| path.contains("{id}")) {
        let ask = |batch: &str| {
            let id = if path.contains("/jobs/") { format!("{batch}.1") } else { batch.into() };
            let path = path.replace("{space}", "main").replace("{id}", &id).replace("{path}", "x");
            let Answer { status, text, .. } = bob.ask(&format!("{} {path}", method.to_uppercase()), "");
            (status, text.replace(batch, "N").replace(['1', '2', '7'], "N"))
        };
        assert_eq!([ask("1"), ask("2")], [ask("7"), ask("7")], "{method} {path}");
    }
    bob.ask("POST ~/parts", json!({ "batch": 2, "last": true })).is(404, "");
    bob.ask("GET ~/batches/last", "").is(404, "");
    assert_eq!(bob.ask("GET ~/batches", "").json()["batches"], json!([]));
    assert_eq!(bob.ask("GET ~/jobs", "").json()["jobs"], json!([]));
    assert!(
        !bob.join("b", json!({ "resources": { "cpus": 9 }, "many_owners": true }))
            .is(200, "")
            .text
            .contains("1.2")
    );
    assert_eq!(ann.ask("GET ~/takers", "").json()["takers"], json!([]));
    ann.ask("POST ~/take?taker=b", "<none/>").is(204, "");
    bob.ask("GET ~/account?user=ann", "").is(403, "");
    assert_eq!(ann.ask("GET ~/jobs/1.1/stdout", "").text, "secret");
    assert_eq!(Caller::new(&world, "eye", "viewer").ask("GET ~/jobs/1.1/stdout", "").text, "secret");
    assert_eq!(ann.usage("queued"), 2);
}

#[test]
fn keys_and_names_are_each_users_own() {
    let (_world, ann, bob) = two_users();
    let date =
        std::fs::read_to_string(format!("{}/examples/date.jsdl", test_support::world::REPOSITORY)).unwrap();
    let date = space_model::xml::Document::read(date.as_bytes()).unwrap();
    let namespace = space_model::job::NAMESPACE;
    let job = format!(
        "<Job xmlns='{namespace}'><JobID>mine</JobID><Status>NEW</Status><JSDL>{}</JSDL></Job>",
        date.text()
    );
    let answers = [(&ann, "a"), (&bob, "b")].map(|(caller, text)| {
        caller.ask("GET ~/jobs/mine", "").is(404, "");
        caller.ask("GET ~/data/d", "").is(404, "");
        assert_eq!(caller.ask("GET ~/uploads/u", "").json()["size"], 0);
        caller.ask("PUT ~/uploads/u", text).is(200, "");
        caller.ask("PUT ~/data/d", json!({ "source": caller.store(text) })).is(204, "");
        let written = caller.request("POST ~/write", &job).header("idempotency-key", "k").send().unwrap();
        [
            Answer::of(written).is(201, "").text,
            caller.ask("POST ~/batches?key=k", json!({ "command": ["x"] })).json()["batch"].to_string(),
            caller.ask("GET ~/jobs/mine", "").json()["owner"].to_string(),
        ]
    });
    assert!(answers[0].iter().zip(&answers[1]).all(|(anns, bobs)| anns != bobs), "{answers:?}");
    bob.ask("DELETE ~/data/d", "").is(204, "");
    assert_eq!(bob.ask("GET ~/data", "").json()["data"], json!([]));
    ann.ask("GET ~/data/d", "").is(200, &ann.store("a"));
}

#[test]
fn knowing_a_hash_gives_no_access() {
    let (world, ann, bob) = two_users();
    let hash = ann.store("secret");
    let tree = bob.store(&json!({ "x": { "file": hash } }).to_string());
    bob.ask(&format!("GET ~/files/{hash}"), "").is(404, "");
    bob.ask("POST ~/missing-files", json!({ "hashes": [hash] })).is(200, &hash);
    bob.ask("PUT ~/data/d", json!({ "source": hash })).is(400, "no file");
    for spec in [
        json!({ "command": ["cat"], "inputs": { "x": hash } }),
        json!({ "command": ["cat"], "inputs": { "x": format!("tree:{tree}") } }),
    ] {
        bob.ask("POST ~/batches", spec).is(400, "no file");
    }
    // A value is only text until a job is made of it.
    let swept = json!([{ "names": [""], "values": { "list": [hash, hash] } }]);
    bob.submit(json!({ "command": ["cat"], "inputs": { "x": "{}" }, "sweep": swept }));
    let site = Caller::new(&world, "site", "taker");
    site.ask(&format!("GET ~/files/{hash}?lease={}", site.lease(NEW_JOB)), "").is(404, "");
    let (lease, content) = (bob.lease(NEW_JOB), json!({ "hash": hash, "size": 6 }));
    bob.ask(&format!("GET ~/files/{hash}?lease={lease}"), "").is(404, "");
    bob.ask(&format!("PUT ~/leases/{lease}/checkpoint"), json!({ "files": { "x": content } }))
        .is(400, "no file");
    bob.ask(&format!("POST ~/leases/{lease}/complete"), json!({ "exit_code": 0, "stdout": content }))
        .is(400, "no file");

    assert_eq!(bob.store("secret"), hash);
    bob.ask(&format!("GET ~/files/{hash}"), "").is(200, "secret");
}

#[test]
fn a_taker_reaches_only_the_jobs_that_it_holds_and_their_files() {
    let (world, ann, bob) = two_users();
    let [north, south] = ["north", "south"].map(|name| Caller::new(&world, name, "taker"));
    let [input, other, bobs] = [ann.store("input"), ann.store("other"), bob.store("bob's")];
    ann.ask("POST ~/write", "<note/>").is(201, "");
    north.ask("POST ~/take", "").is(204, "");
    ann.submit(json!({ "command": ["cat", other, bobs], "inputs": { "x": input } }));
    let lease = north.lease(NEW_JOB);
    let fetch =
        |taker: &Caller, hash: &str| taker.ask(&format!("GET ~/files/{hash}?lease={lease}"), "").status;
    assert_eq!([&input, &other, &bobs].map(|hash| fetch(&north, hash)), [200, 404, 404]);
    north.ask(&format!("GET ~/files/{input}"), "").is(403, "lease");
    assert_eq!(fetch(&south, &input), 409);
    south.ask(&format!("POST ~/leases/{lease}/release"), "").is(409, "");

    let complete = format!("POST ~/leases/{lease}/complete");
    north.ask(&complete, json!({ "exit_code": 0, "stdout": { "hash": bobs, "size": 5 } })).is(400, "no file");
    let done = format!("<Job xmlns='{}'><Status>DONE</Status></Job>", space_model::job::NAMESPACE);
    north.ask(&complete, format!("<Tuples xmlns='urn:jobspace:1'>{done}<planted/></Tuples>")).is(403, "");
    let output = north.store("output");
    north.ask(&complete, json!({ "exit_code": 0, "stdout": { "hash": output, "size": 6 } })).is(200, "");
    assert_eq!(fetch(&north, &input), 409);
    assert_eq!([&ann, &bob].map(|user| user.ask(&format!("GET ~/files/{output}"), "").status), [200, 404]);
}

#[test]
fn a_shared_space_shows_all_until_it_is_private_again() {
    let (world, ann, bob) = two_users();
    let hash = ann.store("input");
    ann.ask("POST ~/write", "<n/>").is(201, "");
    ann.submit(json!({ "command": ["x"], "inputs": { "x": hash } }));
    world.sh("space spaces create main --shared").ok();
    assert_eq!(count(&bob, ""), 2);
    bob.ask(&format!("GET ~/files/{hash}"), "").is(200, "input");
    // Sharing what is stored lends nobody's account to another's programs.
    assert!(!bob.join("b", json!({ "resources": { "cpus": 1 } })).is(200, "").text.contains("1.1"));
    bob.ask("POST ~/batches/1/cancel", "").is(200, "");
    bob.ask("POST ~/batches/1/retry", json!({ "cancelled": true, "changes": { "command": ["his"] } }))
        .is(403, "run as ann");
    let watching = bob.request("POST ~/watch", "").send().unwrap();
    world.sh("space spaces create main --private").ok();
    assert!(watching.text().unwrap().contains("no longer shared"));
    assert_eq!(count(&bob, ""), 0);
}
