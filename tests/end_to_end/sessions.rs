//! Signing in to the dashboard, and what a session may do.

use crate::callers::{Answer, Caller};
use serde_json::Value;
use test_support::world::World;

#[test]
fn a_code_starts_one_session_that_needs_both_its_halves() {
    let mut world = World::new();
    let (ann, stranger) = (Caller::new(&world, "ann", "user"), Caller::with(&world, None));
    ann.submit(serde_json::json!({ "command": ["true"] }));
    let start = || {
        let code = ann.ask("POST /v1/sign-ins", "").json();
        let response =
            stranger.request("POST /v1/session", &code).header("origin", "https://host").send().unwrap();
        let cookie = response.headers()["set-cookie"].to_str().unwrap().to_owned();
        assert!(cookie.ends_with("; HttpOnly; SameSite=Strict; Secure"), "{cookie}");
        stranger.ask("POST /v1/session", &code).is(401, "used before");
        let proof: Value = Answer::of(response).json()["proof"].take();
        [cookie.split(';').next().unwrap().to_owned(), proof.as_str().unwrap().to_owned()]
    };
    let ask = |route: &str, [cookie, proof]: &[String; 2]| {
        Answer::of(
            stranger
                .request(route, "")
                .header("cookie", cookie)
                .header("jobspace-proof", proof)
                .send()
                .unwrap(),
        )
    };
    let (first, second) = (start(), start());
    ask("GET ~/account", &first).is(200, "ann");
    ask("GET ~/account", &[first[0].clone(), second[1].clone()]).is(401, "session");
    Answer::of(stranger.request("POST ~/batches/1/cancel", "").header("cookie", &first[0]).send().unwrap())
        .is(401, "");
    for route in
        ["POST ~/write", "POST ~/take", "POST /v1/sign-ins", "POST ~/pilot-tokens", "DELETE ~/batches/1"]
    {
        ask(route, &first).is(403, "only the dashboard");
    }
    let changed =
        stranger.request("POST ~/batches/1/retry", serde_json::json!({ "changes": { "command": ["x"] } }));
    Answer::of(changed.header("cookie", &first[0]).header("jobspace-proof", &first[1]).send().unwrap())
        .is(403, "as they are");
    // Another site's page gets nowhere with the cookie, even if it has the proof from a link.
    let submit = |route: &str, headers: &[(&str, &str)]| {
        let request =
            stranger.request(route, serde_json::json!({ "command": ["x"] })).header("cookie", &first[0]);
        Answer::of(
            headers
                .iter()
                .fold(request, |request, (name, value)| request.header(*name, *value))
                .send()
                .unwrap(),
        )
    };
    let proof = ("jobspace-proof", &*first[1]);
    submit("POST ~/batches", &[]).is(401, "");
    let link = format!("{:x}", <sha2::Sha256 as sha2::Digest>::digest(format!("link{}", first[1])));
    submit(&format!("GET ~/batches/1/report?proof={link}"), &[]).is(200, "");
    submit(&format!("POST ~/batches?proof={link}"), &[]).is(400, "no parameter");
    submit("POST ~/batches", &[("jobspace-proof", &link)]).is(401, "");
    submit("POST ~/batches", &[proof, ("sec-fetch-site", "same-site")]).is(401, "");
    submit("OPTIONS ~/batches", &[("origin", "http://127.0.0.1:1")]).is(405, "");
    submit("POST ~/batches", &[proof, ("sec-fetch-site", "same-origin")]).is(201, "ann");
    ask("POST ~/batches/1/hold", &first).is(200, "1");
    ask("DELETE /v1/session", &first).is(204, "");

    world.start_server(&[]);
    ask("GET ~/account", &first).is(401, "session");
    ask("GET ~/account", &second).is(200, "ann");
    let unused = ann.ask("POST /v1/sign-ins", "").json();
    assert!(world.sh("space audit").ok().contains("ann signs in"));
    world.sh("space token revoke ann").ok();
    ask("GET ~/account", &second).is(401, "session");
    stranger.ask("POST /v1/session", unused).is(401, "");
    let cookie = second[0].split_once('=').unwrap().1;
    assert_eq!(world.sh(&format!("grep -rl -e {cookie} -e {} .. ", second[1])).stdout, "");
}

#[test]
fn pages_have_a_policy_and_outputs_are_attachments() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.sh(r#"space submit --shell -- 'echo x | tee "a\"; b.html"'; space wait 1"#).ok();
    let header = |route: &str, name: &str| {
        Caller::admin(&world).request(route, "").send().unwrap().headers()[name].to_str().unwrap().to_owned()
    };
    assert!(header("GET /", "content-security-policy").starts_with("default-src 'none'; script-src 'self';"));
    for (route, name) in [
        ("jobs/1.1/files/a%22;%20b.html", "a%22%3B%20b.html"),
        ("jobs/1.1/stdout", "1.1-stdout.txt"),
        ("batches/1/report", "batch-1.html"),
    ] {
        let route = format!("GET ~/{route}");
        assert_eq!(header(&route, "content-disposition"), format!("attachment; filename*=UTF-8''{name}"));
        assert_eq!(
            [header(&route, "x-content-type-options"), header(&route, "cache-control")],
            ["nosniff", "no-store"]
        );
    }
}
