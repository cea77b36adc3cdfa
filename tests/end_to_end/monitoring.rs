//! Metrics, alert rules and JSON logs.

use crate::callers::Caller;
use serde_json::{Value, json};
use test_support::world::{REPOSITORY, World, own_address, until};

/// A server whose jobs have succeeded, failed and lost their taker, and the metrics of that taker.
fn eventful() -> World {
    let world = World::with_server(&["--lease", "2s"]);
    let taker = world.taker("a \"b\"", &["--metrics-file", "taker.prom", "--cpus", "3"]);
    world.sh("space run --range 0-2 --shell -- 'exit {}'").ends(1, "2 failed");
    until("the taker has counted", || {
        world.read("taker.prom").contains(r#"end="failed",space="main",taker="a \"b\""} 2"#).then_some(())
    });
    world
        .sh(&format!("space submit --at-most-once --shell -- '{}; sleep 600'", world.note("started", "x")))
        .ok();
    world.words("started", 1);
    drop(taker);
    world.sh("space wait 2; space submit --range 1-5 -- true").ok();
    world
}

#[test]
fn metrics_count_what_happens_and_show_a_user_only_their_own() {
    let world = eventful();
    let all = Caller::admin(&world).ask("GET /metrics", "").text;
    for line in [
        r#"jobspace_jobs{space="main",status="NEW"} 5"#,
        r#"jobspace_jobs{space="main",status="DONE"} 4"#,
        r#"jobspace_attempts_total{space="main",end="succeeded"} 1"#,
        r#"jobspace_wait_seconds_count{space="main"} 4"#,
        "jobspace_commit_seconds_bucket{",
        "jobspace_lapsed_leases_total{",
        r#"jobspace_requests_total{class="2xx"}"#,
    ] {
        assert!(all.contains(line), "{line} in {all}");
    }
    let ann = Caller::new(&world, "ann", "user");
    ann.submit(json!({ "command": ["true"] }));
    ann.request("POST ~/take?lease=1s", "<Job/>").send().unwrap();
    let lapsed = || {
        Caller::admin(&world)
            .ask("GET /metrics", "")
            .text
            .contains(r#"jobspace_lapsed_leases_total{space="main"} 2"#)
    };
    until("its lease has lapsed", || lapsed().then_some(()));
    let own = ann.ask("GET /metrics", "").is(200, r#"status="NEW"} 1"#).is(200, r#"status="DONE"} 0"#).text;
    assert!(!own.contains("_total") && !own.contains("_seconds"), "{own}");
    assert_eq!(Caller::new(&world, "site", "taker").ask("GET /metrics", "").text, "");
    world.sh("job-taker --metrics-file missing/t.prom").ends(2, "missing/t.prom");
}

#[test]
#[ignore = "needs Prometheus"]
fn prometheus_accepts_the_metrics_and_the_alert_rules() {
    let world = eventful();
    world.sh("space spaces create other").ok();
    world.write("server.prom", Caller::admin(&world).ask("GET /metrics", "").text);
    let (rules, address) = (format!("{REPOSITORY}/deploy/alerts.yml"), own_address());
    world.sh("promtool check metrics <server.prom && promtool check metrics <taker.prom").ok();
    world
        .sh(&format!("promtool check rules {rules} && promtool test rules {REPOSITORY}/tests/alerts.yml"))
        .ok();
    let (known, text) =
        (world.read("server.prom") + &world.read("taker.prom"), std::fs::read_to_string(&rules).unwrap());
    let words = text.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    words
        .filter(|word| word.starts_with("jobspace_"))
        .for_each(|name| assert!(known.contains(name), "{name}"));

    world.write("token", world.enrol("prometheus", "--role viewer"));
    let scrape = json!({ "job_name": "jobspace", "scrape_interval": "1s", "authorization": { "credentials_file": "token" }, "static_configs": [{ "targets": [world.address] }] });
    let config = world
        .write("prometheus.yml", json!({ "rule_files": [rules], "scrape_configs": [scrape] }).to_string());
    let options = [format!("--config.file={config}"), format!("--web.listen-address={address}")];
    let _prometheus = world.spawn(world.command("prometheus").args(options), "prometheus.log");
    world.shows(&format!("promtool query instant http://{address} 'sum(jobspace_jobs)'"), "=> 9 @");
}

#[test]
fn json_logs_name_each_request_by_the_id_that_its_caller_has() {
    let world = World::with_server(&["--log-format", "json"]);
    let _taker = world.taker("t", &["--log-format", "json"]);
    let admin = Caller::admin(&world);
    let id = |route: &str, own: &str| {
        let response =
            admin.request(route, json!({ "command": ["true"] })).header("x-request-id", own).send().unwrap();
        response.headers()["x-request-id"].to_str().unwrap().to_owned()
    };
    let (own, made) = (id("POST ~/batches", "my-id.1"), id("POST ~/batches/9/cancel", "no \"id\""));
    let lines =
        |log| world.read(log).lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>();
    let line = |id: &str| lines("server.log").into_iter().find(|line| line["request"] == id).unwrap();
    assert_eq!(json!([own, line(&own)["user"], line(&own)["status"]]), json!(["my-id.1", "admin", 201]));
    assert!(made.len() == 16 && line(&made)["detail"].as_str().unwrap().contains("no batch 9"));
    assert!(world.sh("space audit --json").ok().contains("my-id.1") && lines("t.log").len() > 1);
    assert!(!world.read("server.log").contains(&world.access().token));
    let failed = world.sh("space-server --log-format json");
    assert_eq!(serde_json::from_str::<Value>(&failed.stderr).unwrap()["level"], "ERROR");
}
