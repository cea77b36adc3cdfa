//! Tokens, JWTs, profiles and the audit log.

use crate::callers::Caller;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use rcgen::KeyPair;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use test_support::world::{World, own_address, until};

#[test]
fn a_token_is_in_its_access_file_and_nowhere_else() {
    let mut world = World::without_server();
    world.start_server_as(world.command("space-server").env("SPACE_LOG", "trace"));
    let token = world.enrol("laptop", "--role user --user ann --spaces main --expires 1d");
    assert_eq!(world.path("laptop.toml").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    world.write("site.toml", "pass_env = ['*']");
    let mut taker = world.command("job-taker");
    taker.env("SPACE_URL", world.access().url).env("SPACE_TOKEN", &token).env("SPACE_LOG", "trace");
    let _taker = world.taker_as("t", taker.args(["--config", "site.toml"]));
    world
        .sh_as("laptop", "space run --shell -- 'env; cat /proc/$PPID/cmdline /proc/$PPID/environ' >seen")
        .ok();
    assert!(world.read("seen").contains("SPACE_JOB_ID"));
    world.sh("space token list >list; space audit >audit; space-server backup backup").ok();
    assert!(world.read("list").lines().any(|line| line.split_whitespace().take(3).eq([
        "laptop",
        "ann",
        "main=user"
    ])));
    for file in ["jobspace", "here", "tmp"].iter().flat_map(|folder| world.files_in(folder)) {
        let has_it = String::from_utf8_lossy(&std::fs::read(&file).unwrap_or_default()).contains(&token[4..]);
        assert_eq!(has_it, file.ends_with("laptop.toml"), "{}", file.display());
    }
    world.start_server(&[]);
    world.sh_as("laptop", "space status 1").ok();
    world.sh("space token create laptop --role user").ends(3, "revoke it first");
    world.sh("space token create other --role boss").ends(2, "not a role");
    world.sh("space token create other --role user --access-file laptop.toml").ends(2, "exists");
}

#[test]
fn revoking_ends_waits_streams_and_takers_for_good() {
    let mut world = World::with_server(&["--lease", "2s"]);
    let (ann, bob) = (Caller::new(&world, "ann", "user"), Caller::new(&world, "bob", "user"));
    let mut taker = world.taker("t", &["--access", "ann.toml"]);
    let watching = ann.request("POST ~/watch", "").send().unwrap();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| ann.ask("POST ~/take?wait=1h", ""));
        until("ann waits and watches", || (ann.usage("waiters") == 2).then_some(()));
        world.sh("space token revoke ann").ok();
        waiting.join().unwrap().is(401, "revoked");
    });
    assert!(watching.text().unwrap().contains("revoked"));
    assert_eq!(taker.exit_code(), Some(3));
    world.start_server(&[]);
    world.sh_as("ann", "space status").ends(3, "revoked");
    bob.ask("GET ~", "").is(200, "");
}

#[test]
fn expiry_ends_a_wait_too() {
    let world = World::new();
    let ann = Caller::with(&world, Some(world.enrol("ann", "--role user --expires 1s")));
    ann.ask("POST ~/take?wait=1h", "").is(401, "expired");
    ann.ask("GET ~", "").is(401, "expired at");
}

#[test]
fn profiles_name_servers_and_identities() {
    let world = World::new();
    for name in ["ann", "bob"] {
        world.enrol(name, "--role user");
    }
    let sh = |line: &str| world.sh(&format!("export XDG_CONFIG_HOME=$PWD/config; {line}"));
    let who = |line: &str| sh(&format!("{line} whoami --json")).json()[0]["user"].clone();
    sh("space profile add lab ann.toml && space profile add home bob.toml && rm ann.toml").ok();
    assert_eq!(
        [who("space"), who("space --profile lab"), who("SPACE_PROFILE=home space")],
        ["admin", "ann", "bob"]
    );
    assert_eq!(who("space profile use lab; space"), "ann");
    let listed = sh("space profile list").ok();
    assert!(listed.contains("yes") && !listed.contains("jsp_"), "{listed}");
    sh("space profile add lab bob.toml").ends(2, "--force");
    sh("space --profile lap status").ends(2, "lab");
    assert_eq!(who("space profile rm lab; space"), "admin");
}

#[test]
fn the_audit_log_tells_who_did_what_and_outlasts_a_crash() {
    let mut world = World::new();
    let (ann, stranger) = (Caller::new(&world, "ann", "user"), Caller::with(&world, Some("guess".into())));
    ann.submit(json!({ "command": ["x"] }));
    ann.ask("POST ~/batches/1/cancel", "").is(200, "");
    ann.ask("GET ~/batches/1", "").is(200, "");
    ann.ask("GET /v1/tokens", "").is(403, "");
    (0..200).for_each(|_| drop(stranger.ask("GET ~", "").is(401, "")));
    world.sh("space token revoke ann").ok();
    world.start_server(&[]);
    let entries = world.sh("space audit --json").json();
    let told = |entry: &Value| {
        ["user", "action", "status", "detail"].map(|key| entry[key].to_string().replace('"', "")).join(" ")
    };
    let (strangers, known): (Vec<_>, Vec<_>) =
        entries.iter().map(told).partition(|line| line.contains(" 401 "));
    assert_eq!(
        known,
        [
            "admin POST /v1/tokens 201 token ann for ann with *=user",
            "ann POST /v1/spaces/main/batches 201 batch 1, jobs: 1",
            "ann POST /v1/spaces/main/batches/1/cancel 200 jobs: 1",
            "ann GET /v1/tokens 403 null",
            "admin DELETE /v1/tokens/ann 204 null",
        ]
    );
    assert!((10..30).contains(&strangers.len()), "a flood fills the log: {}", strangers.len());
}

/// Serves an issuer's two documents, with the keys that the file `keys` has at the time.
fn issuer(world: &World) -> String {
    let (address, keys) = (own_address(), world.path("keys"));
    let listener = std::net::TcpListener::bind(address).unwrap();
    let discovery =
        json!({ "issuer": format!("http://{address}"), "jwks_uri": format!("http://{address}/keys") });
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: Vec<_> = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let body = if head[0].contains("/keys") {
                std::fs::read_to_string(&keys).unwrap()
            } else {
                discovery.to_string()
            };
            write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{body}").unwrap();
        }
    });
    format!("http://{address}")
}

#[test]
fn jwts_of_the_configured_issuer_count_and_no_others() {
    let mut world = World::without_server();
    let (url, [first, second]) = (issuer(&world), [(); 2].map(|()| KeyPair::generate().unwrap()));
    let settings = "audience = 'jobspace'\nroles = { '*' = 'viewer', 'group:chem' = { main = 'user' } }";
    world.write("server.toml", format!("[oidc]\nissuer = '{url}'\n{settings}"));
    world.start_server(&["--config", "server.toml"]);
    let publish = |id: &str, key: &KeyPair| {
        let [x, y] = [1, 33].map(|at| BASE64_URL_SAFE_NO_PAD.encode(&key.public_key_raw()[at..at + 32]));
        let symmetric = json!({ "kty": "oct", "kid": "shared", "k": "c2VjcmV0" });
        world.write(
            "keys",
            json!({ "keys": [{ "kty": "EC", "crv": "P-256", "kid": id, "x": x, "y": y }, symmetric] })
                .to_string(),
        );
    };
    let now = jiff::Timestamp::now().as_second();
    let sign = |algorithm, id: &str, key: EncodingKey, changes: Value| {
        let mut claims =
            json!({ "iss": url, "aud": "jobspace", "sub": "ann", "exp": now + 3600, "groups": ["chem"] });
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        jsonwebtoken::encode(&Header { kid: Some(id.into()), ..Header::new(algorithm) }, &claims, &key)
            .unwrap()
    };
    let jwt = |id, key: &KeyPair, changes| {
        sign(Algorithm::ES256, id, EncodingKey::from_ec_der(&key.serialize_der()), changes)
    };
    let ask = |world: &World, token: String| Caller::with(world, Some(token)).ask("GET ~/account", "");
    let account = |token| ask(&world, token);

    publish("1", &first);
    account(jwt("1", &first, json!({}))).is(200, r#""user":"ann","role":"user""#);
    for (changes, status, words) in [
        (json!({ "groups": [] }), 200, "viewer"),
        (json!({ "groups": ["/chem"] }), 200, r#""role":"user""#),
        (json!({ "groups": ["/other/chem"] }), 200, "viewer"),
        (json!({ "groups": null, "_claim_names": { "groups": "src1" } }), 401, "too many"),
        (json!({ "exp": now - 1 }), 401, "expired"),
        (json!({ "exp": null }), 401, "exp"),
        (json!({ "nbf": now + 3600 }), 401, "not valid yet"),
        (json!({ "aud": "mail" }), 401, "audience"),
        (json!({ "iss": "https://other.example.org" }), 401, "another issuer"),
        (json!({ "sub": "admin" }), 401, "cannot be the name"),
    ] {
        account(jwt("1", &first, changes)).is(status, words);
    }
    let good = jwt("1", &first, json!({}));
    let unsigned = format!(
        "{}.{}.",
        BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#),
        good.split('.').nth(1).unwrap()
    );
    let symmetric = |id, secret| sign(Algorithm::HS256, id, EncodingKey::from_secret(secret), json!({}));
    for token in [
        jwt("1", &second, json!({})),
        unsigned,
        symmetric("shared", b"secret"),
        symmetric("1", first.public_key_raw()),
    ] {
        account(token).is(401, "JWT is refused");
    }
    publish("2", &second);
    until("the new key counts", || (account(jwt("2", &second, json!({}))).status == 200).then_some(()));
    account(good).is(401, "none of the issuer's keys");

    world.write("server.toml", format!("[oidc]\nissuer = '{url}'\nuser_claim = 'email'\n{settings}"));
    world.start_server(&["--config", "server.toml"]);
    for (claim, is_verified, status) in
        [("email_verified", true, 200), ("xms_edov", true, 200), ("xms_edov", false, 401)]
    {
        let claims = json!({ "email": "ann@example.org", claim: is_verified });
        ask(&world, jwt("2", &second, claims))
            .is(status, if is_verified { "ann@example.org" } else { claim });
    }
}
