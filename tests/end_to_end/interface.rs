//! The names and shapes that scripts rely on, where no test of a feature has them.

use crate::callers::{Caller, NEW_JOB};
use serde_json::{Value, json};
use space_model::xml::Document;
use test_support::world::{Ran, World};

const DONE_JOB: &str = "<Job><Status>DONE</Status></Job>";

/// A request as `curl -d` makes it, and the reply's status, content type and text.
fn plain(world: &World, route: &str, body: &str) -> (u16, String, String) {
    let (client, request) = Caller::admin(world).request(route, body).build_split();
    let mut request = request.unwrap();
    request.headers_mut().remove("accept");
    request.headers_mut().insert("content-type", "application/x-www-form-urlencoded".parse().unwrap());
    let response = client.execute(request).unwrap();
    let kind = response.headers()["content-type"].to_str().unwrap().split(';').next().unwrap().into();
    (response.status().as_u16(), kind, response.text().unwrap())
}

/// A job tuple's elements in their order, each with its text unless it has children.
fn elements(world: &World, id: &str) -> Vec<String> {
    let job = Document::parse(&plain(world, &format!("GET ~/jobs/{id}"), "").2).unwrap();
    assert!(job.root().is("http://www.unicore.eu/unicore6/spaces/job", "Job"), "{}", job.text());
    let definition = job.root().child("JSDL").unwrap().child("JobDefinition").unwrap();
    assert!(definition.is("http://schemas.ggf.org/jsdl/2005/11/jsdl", "JobDefinition"));
    let children = job.root().children.iter();
    children
        .map(|child| match child.children.is_empty() {
            true => format!("{}={}", child.local(), child.text()),
            false => child.local().into(),
        })
        .collect()
}

/// Takes the next job, and ends it with this exit code.
fn finish(caller: &Caller, exit_code: i32) {
    let route = format!("POST ~/leases/{}/complete", caller.lease(NEW_JOB));
    caller.ask(&route, json!({ "exit_code": exit_code })).is(200, "");
}

fn ids(page: &Value) -> String {
    let jobs = page["jobs"].as_array().unwrap().iter();
    jobs.map(|job| job["id"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_job_tuple_has_its_elements_in_order_and_is_done_whatever_its_outcome() {
    let world = World::new();
    let admin = Caller::admin(&world);
    world.write("in.txt", "x");
    world.sh("space submit --range 1-2 --input in.txt -- wc in.txt").ok();
    let taken = admin.ask("POST ~/take?taker=north", NEW_JOB).json();
    assert_eq!(taken["command"], json!(["wc", "in.txt"]));
    assert!(taken["inputs"]["in.txt"].is_string(), "{taken}");
    assert!(elements(&world, "1.1").contains(&"Status=SUBMITTED".into()));

    let done = "<Job xmlns='http://www.unicore.eu/unicore6/spaces/job'><ServerJobID>48211</ServerJobID>\
                <Status>DONE</Status><ExitCode>3</ExitCode><Reason>no luck</Reason></Job>";
    let complete = format!("POST ~/leases/{}/complete", taken["lease"].as_str().unwrap());
    assert_eq!(plain(&world, &complete, done).0, 200);
    let address = format!("Address={}/v1/spaces/main/jobs/1.1", world.access().url);
    let expected = [
        "JobID=1.1",
        "ServerJobID=48211",
        "ServerID=north",
        "Status=DONE",
        &address,
        "JSDL",
        "Batch=1",
        "Owner=admin",
        "Outcome=FAILED",
        "ExitCode=3",
        "Reason=no luck",
        "Attempts=1",
    ];
    assert_eq!(elements(&world, "1.1"), expected);

    world.sh("space hold 1").ok();
    assert!(elements(&world, "1.2").contains(&"Status=WAITING".into()));
    world.sh("space cancel 1 && space submit --after 1 -- true").ok();
    for (id, outcome) in [("1.2", "CANCELLED"), ("2.1", "SKIPPED")] {
        admin.ask(&format!("GET ~/jobs/{id}?wait=1m"), "").is(200, outcome);
        let elements = elements(&world, id);
        assert!(elements.contains(&"Status=DONE".into()) && elements.contains(&format!("Outcome={outcome}")));
    }
}

#[test]
fn jobs_are_filtered_and_paged_and_a_retried_one_is_a_result_again() {
    let world = World::new();
    let admin = Caller::admin(&world);
    world.sh("space submit --range 1-3 -- true && space submit -- true").ok();
    [3, 0].into_iter().for_each(|exit_code| finish(&admin, exit_code));
    for (query, expected) in [
        ("batch=2", "2.1"),
        ("status=NEW", "1.3 2.1"),
        ("outcome=FAILED", "1.1"),
        ("batch=1&status=DONE&outcome=SUCCEEDED", "1.2"),
        ("max=2", "1.1 1.2"),
        ("max=2&after=1.2", "1.3 2.1"),
    ] {
        assert_eq!(ids(&admin.ask(&format!("GET ~/jobs?{query}"), "").json()), expected, "{query}");
    }
    let results = admin.ask("GET ~/batches/1/results", "").json();
    assert_eq!(ids(&results), "1.1 1.2");
    let later = |wait: &str| {
        ids(&admin
            .ask(&format!("GET ~/batches/1/results?after={}&wait={wait}", results["cursor"]), "")
            .json())
    };
    assert_eq!(later("10ms"), "");
    admin.ask("POST ~/batches/1/retry", "").is(200, "1");
    finish(&admin, 0);
    assert_eq!(later("1m"), "1.1");
}

#[test]
fn taking_a_done_job_only_hides_it_from_templates() {
    let world = World::new();
    let admin = Caller::admin(&world);
    world.sh("space submit --range 1-2 -- true").ok();
    [3, 0].into_iter().for_each(|exit_code| finish(&admin, exit_code));
    assert_eq!(plain(&world, "POST ~/take?max=9", DONE_JOB).2.matches("<Tuple ").count(), 2);
    assert_eq!(plain(&world, "POST ~/count", DONE_JOB), (200, "text/plain".into(), "0\n".into()));
    assert!(elements(&world, "1.1").contains(&"Outcome=FAILED".into()));
    let status = admin.ask("GET ~/batches/1?wait=1m", "").is(200, "").json();
    assert_eq!([&status["done"], &status["succeeded"], &status["failed"]], [2, 1, 1]);
    world.sh("space submit --after 1.2 -- true && space retry 1").ok();
    assert_eq!(ids(&admin.ask("GET ~/jobs?status=NEW", "").json()), "1.1 2.1");
}

#[test]
fn replies_have_their_envelopes_and_errors_are_problem_documents() {
    let world = World::new();
    let admin = Caller::admin(&world);
    let write = || admin.request("POST ~/write", "<a/>").header("idempotency-key", "k").send().unwrap();
    assert_eq!(write().text().unwrap(), write().text().unwrap());
    assert_eq!(admin.ask("POST ~/read", "<a/>").text, "<a/>");
    let taken = Document::parse(&plain(&world, "POST ~/take?max=9&lease=1h", "").2).unwrap();
    let [tuple] = &taken.root().children[..] else { panic!("{}", taken.text()) };
    assert!(taken.root().is("urn:jobspace:1", "Tuples") && tuple.is("urn:jobspace:1", "Tuple"));
    assert!(tuple.attribute("id") == Some("1") && tuple.child("a").is_some(), "{}", taken.text());
    admin.ask(&format!("POST ~/leases/{}/release", tuple.attribute("lease").unwrap()), "").is(204, "");

    let hash = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad\n";
    assert_eq!(plain(&world, "POST ~/files", "abc"), (201, "text/plain".into(), hash.into()));

    let (status, kind, text) = plain(&world, "GET ~/batches/9", "");
    assert_eq!((status, kind.as_str()), (404, "application/problem+json"));
    let problem: Value = serde_json::from_str(&text).unwrap();
    assert!(
        problem["status"] == 404 && ["type", "title", "detail"].iter().all(|key| problem[key].is_string())
    );
}

#[test]
fn flags_find_a_server_before_variables_and_those_before_the_data_folder() {
    let (world, other) = (World::new(), World::new());
    other.sh("space tuple write '<a/>'").ok();
    let (access, file) = (other.access(), other.data().join("access.toml").display().to_string());
    world.write("token", format!("{}\n", access.token));
    let (url, own) = (&access.url, world.data().join("access.toml").display().to_string());
    for (command, count) in [
        ("space".into(), "0\n"),
        (format!("SPACE_ACCESS={file} space"), "1\n"),
        (format!("SPACE_URL={url} SPACE_TOKEN={} space", access.token), "1\n"),
        (format!("SPACE_URL={url} SPACE_TOKEN=wrong space --access {own}"), "0\n"),
        (format!("SPACE_ACCESS={own} SPACE_TOKEN=wrong space --url {url} --token-file token"), "1\n"),
    ] {
        assert_eq!(world.sh(&format!("{command} tuple count")).ok(), count, "{command}");
    }
}

#[test]
fn the_servers_flags_win_over_its_file() {
    let mut world = World::without_server();
    world.write("server.toml", "lease = '01:30:00'\nfiles = 'unused'");
    world.start_server(&["--config", "server.toml", "--files", "shelf"]);
    let admin = Caller::admin(&world);
    admin.store("abc");
    assert!(!world.files_in("here/shelf").is_empty() && !world.path("unused").exists());
    world.sh("space submit -- true").ok();
    assert_eq!(admin.ask("POST ~/take", NEW_JOB).json()["lease_seconds"], 5400.0);
}

#[test]
fn last_is_the_callers_own_latest_batch() {
    let world = World::new();
    let token = world.sh("space token create ann --role user --access-file ann.toml").ok();
    assert_eq!(token.split_whitespace().count(), 1);
    world.sh("space submit -- true && space --access ann.toml submit -- true").ok();
    assert_eq!(world.sh("space status last --json").json()[0]["batch"], 1);
    assert_eq!(world.sh_as("ann", "space status last --json").json()[0]["batch"], 2);
}

#[test]
fn options_read_durations_sizes_steps_and_placeholders() {
    let world = World::new();
    world.sh("space submit --time 1-00:00:00 --memory 2GiB -- true").ok();
    let spec = Caller::admin(&world).ask("GET ~/jobs/1.1/spec", "").json();
    assert_eq!([&spec["time_seconds"], &spec["memory"]], [&json!(86_400.0), &json!(2u64 << 30)]);
    for bare in ["--time 90", "--memory 512"] {
        world.sh(&format!("space submit {bare} -- true")).ends(2, "give its unit");
    }
    let dry = |options: &str| world.sh(&format!("MINE=m space submit --dry-run {options}"));
    assert_eq!(dry("--range 1-9:4 -- echo {}").ok(), "1\techo 1\n2\techo 5\n3\techo 9\n");
    world.write("paths", "d/a.b\n");
    assert_eq!(
        dry("--each-line paths -- echo {.} {/} {/.} '{#}' '${X}' '{a,b}'").ok(),
        "1\techo d/a a.b a 1 '${X}' '{a,b}'\n"
    );
    assert_eq!(dry("--json --env MINE --env K=V -- true").json()[0]["env"], json!({ "K": "V", "MINE": "m" }));
}

#[test]
fn local_jobs_inherit_the_environment_less_the_credentials() {
    let world = World::without_server();
    let variables = [("MINE", "1"), ("SPACE_TOKEN", "secret"), ("SPACE_ACCESS", "secret.toml")];
    let mut run = world.command("space");
    let seen = Ran::of(run.args(["run", "--local", "-j", "1", "--", "env"]).envs(variables), b"").ok();
    assert!(seen.lines().any(|line| line == "MINE=1") && !seen.contains("secret"), "{seen}");
}
