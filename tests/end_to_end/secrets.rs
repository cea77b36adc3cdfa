//! What a dump of PostgreSQL gives away, and the secret file that keeps the token and the TLS key out of it.

use crate::release::unpack;
use crate::servers::Servers;
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};
use std::os::unix::fs::PermissionsExt;
use test_support::world::{REPOSITORY, Ran, until};

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Two servers with TLS, each with its secret file in its own data folder. None runs yet.
fn planned() -> Servers {
    let mut servers = Servers::planned(2);
    servers.options.retain(|option| !option.starts_with("--secret-file"));
    servers.options.push("--tls".into());
    servers
}

/// Runs `space-server` on a server's data folder and the database, until it ends.
fn run(servers: &Servers, number: usize, words: &str) -> Ran {
    let store = &servers.all[number].store;
    let line = format!(
        "space-server --data server{number} --store {store} --files files --listen 127.0.0.1:0 {words}"
    );
    servers.world.sh(&line)
}

fn stop_all(servers: &mut Servers) {
    servers.all.iter_mut().for_each(|server| server.process = None);
    let sql = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'jobspace'";
    until("the database has noticed", || (servers.postgres.sql("postgres", sql) == "0").then_some(()));
}

fn start_both(servers: &mut Servers) {
    servers.start(0);
    servers.world.sh("mkdir -p server1 && cp server0/secret server1").ok();
    servers.start(1);
    assert!(servers.access_file(0) == servers.access_file(1));
}

/// The names of the first server's secrets that a dump or a backup shows, as bytes, in hex or in MessagePack.
fn secrets_in(servers: &Servers, file: &str) -> Vec<&'static str> {
    let (world, token) = (&servers.world, servers.access_file(0).token);
    let derived = |prefix| Sha256::new().chain_update(prefix).chain_update(&token).finalize().to_vec();
    let key = world.read("server0/tls-key.pem");
    // The first line of the PEM ends with a part of the private key.
    let line = key.lines().nth(1).unwrap();
    let secrets = [
        ("token", token.as_bytes()[4..].to_vec()),
        ("what other tokens are derived from", derived("")),
        ("pilots' key", derived("pilots")),
        ("servers' secret", derived("servers")),
        ("TLS key", line.as_bytes().to_vec()),
        ("TLS key", BASE64_STANDARD.decode(line).unwrap()),
        ("secret file", world.read("server0/secret").trim().into()),
    ];
    let all = hex(&std::fs::read(world.path(file)).unwrap());
    let is_shown = |secret: &[u8]| {
        let packed =
            secret.iter().flat_map(|byte| (*byte >= 0x80).then_some(0xcc).into_iter().chain([*byte]));
        let forms = [secret.to_vec(), packed.collect(), hex(secret).into()];
        !secret.is_empty()
            && forms.iter().any(|form| all.contains(&hex(form)) || all.contains(&hex(hex(form).as_bytes())))
    };
    secrets.into_iter().filter(|(_, secret)| is_shown(secret)).map(|(name, _)| name).collect()
}

fn dump(servers: &Servers) -> String {
    servers.world.sh(&format!("pg_dump {} >dump", servers.all[0].store)).ok();
    servers.world.read("dump")
}

#[track_caller]
fn assert_nothing_shows(servers: &Servers) {
    let text = dump(servers);
    let rows = text.split_once("COPY public.jobspace_secrets").unwrap().1.split("\\.\n").next().unwrap();
    assert!(rows.contains("\ntoken\t") && rows.contains("\nkey\t"), "{rows}");
    run(servers, 0, "backup --force backup").ok();
    for file in ["dump", "backup"] {
        assert_eq!(secrets_in(servers, file), [""; 0], "{file}");
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_dump_or_a_backup_has_no_token_and_no_key() {
    let mut servers = planned();
    start_both(&mut servers);
    let world = &servers.world;
    assert_eq!(world.path("server0/secret").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let ann = world.enrol("ann", "--role user");
    world.sh("space dashboard && space submit -- true").ok();
    assert_nothing_shows(&servers);
    assert!(!world.read("dump").contains(&ann[4..]) && !world.read("dump").contains(&hex(ann.as_bytes())));
    let hash = servers.postgres.sql("postgres", "SELECT hash FROM jobspace_secrets WHERE name = 'token'");
    world.sh(&format!("sed 's/^token.*/token = \"{hash}\"/' ann.toml >thief.toml")).ok();
    world.sh_as("thief", "space status").ends(3, "the token is wrong");
    world.sh("space token replace-admin").ok();
    assert_nothing_shows(&servers);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_database_of_0_1_0_loses_its_clear_secrets_and_keeps_its_access_files() {
    let mut servers = planned();
    let (world, url) = (&servers.world, &servers.all[0].store);
    unpack(world, format!("{REPOSITORY}/tests/releases/0.1.0/postgres.tar.gz").into(), ".");
    world.sh(&format!("psql -Xq -v ON_ERROR_STOP=1 -f dump.sql {url}")).ok();
    // No server had started on the recorded database. The first would have left these rows and files.
    let (token, key) = (format!("jsp_{}", "5a".repeat(32)), rcgen::KeyPair::generate().unwrap());
    let (pem, pin) = (key.serialize_pem(), space_model::wire::pin(&Sha256::digest(key.public_key_der())));
    let rows = format!("INSERT INTO jobspace_settings VALUES ('token', '{token}'), ('key', '{pem}')");
    servers.postgres.sql("postgres", &rows);
    let access = format!("url = '{}'\ntoken = '{token}'\npin = '{pin}'", servers.url(0));
    world.write("old.toml", &access);
    world.write("server0/access.toml", access);
    world.write("server0/tls-key.pem", pem);
    dump(&servers);
    assert_eq!(secrets_in(&servers, "dump"), ["token", "TLS key"]);

    // The database's secrets count, and the key is encrypted even by a server that does not use it.
    world.sh("rm -r server0").ok();
    servers.options.pop();
    servers.start(0);
    assert_eq!(servers.postgres.sql("postgres", "SELECT name FROM jobspace_settings"), "files");
    assert!(servers.world.read("server0.log").contains("earlier dumps"));
    servers.options.push("--tls".into());
    start_both(&mut servers);
    assert_nothing_shows(&servers);
    let jobs = servers.world.sh_as("old", "space jobs 1 --json").ok();

    stop_all(&mut servers);
    run(&servers, 0, "reset-secrets --new-token --new-tls-key").ok();
    start_both(&mut servers);
    assert_nothing_shows(&servers);
    let (world, new) = (&servers.world, servers.access_file(1));
    world.sh_as("old", "space status").ends(3, "no secure connection");
    world.sh(&format!("sed -i \"s|^pin.*|pin = '{}'|\" old.toml", new.pin.unwrap())).ok();
    world.sh_as("old", "space status").ends(3, "the token is wrong");
    assert_eq!(world.sh("space jobs 1 --json").ok(), jobs);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_missing_wrong_or_lost_secret_file_is_named_and_costs_no_job() {
    let mut servers = planned();
    servers.start(0);
    let stored =
        |servers: &Servers| servers.postgres.sql("postgres", "SELECT * FROM jobspace_secrets ORDER BY 1");
    let (world, before) = (&servers.world, stored(&servers));
    world.sh("space submit --range 1-3 -- echo {}").ok();
    run(&servers, 1, "").ends(2, "server1/secret is missing").ends(2, "reset-secrets");
    assert!(!world.path("server1/secret").exists());
    for (text, words) in
        [("x".repeat(64), "is not the secret file of"), ("short".into(), "is not a secret file")]
    {
        world.write("server1/secret", text);
        run(&servers, 1, "").ends(2, words).ends(2, "another server");
    }
    run(&servers, 1, "--secret-file files").ends(2, "cannot be read");
    run(&servers, 1, "reset-secrets").ends(2, "stop all its servers");
    world.sh("space-server --secret-file x").ends(2, "add --store");
    world.sh("space-server reset-secrets").ends(2, "add --store");
    assert_eq!(stored(&servers), before);

    // The second server misses a replacement, and then all copies of the secret file are lost.
    start_both(&mut servers);
    servers.all[1].process = None;
    servers.world.sh("space token replace-admin && rm server0/secret server1/secret").ok();
    let access = servers.access_file(0);
    stop_all(&mut servers);
    run(&servers, 0, "").ends(2, "server0/secret is missing");
    run(&servers, 0, "backup backup").ok();
    run(&servers, 1, "reset-secrets").ends(2, "server1/access.toml is missing or out of date");
    stop_all(&mut servers);
    run(&servers, 0, "reset-secrets").ok();
    start_both(&mut servers);
    assert!(servers.access_file(1) == access);

    // Now the data folders are lost as well.
    stop_all(&mut servers);
    servers.world.sh("rm -r server0 server1").ok();
    run(&servers, 0, "reset-secrets --new-token").ends(2, "add --new-tls-key");
    stop_all(&mut servers);
    run(&servers, 0, "reset-secrets --new-token --new-tls-key").ok();
    start_both(&mut servers);
    let new = servers.access_file(0);
    assert!(new.token != access.token && new.pin != access.pin);
    let _taker = servers.world.taker("t", &[]);
    assert_eq!(servers.world.sh("space wait 1 >&2 && space cat 1").ok(), "1\n2\n3\n");
}
