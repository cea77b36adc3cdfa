//! Replacing the admin's token, on a server with its own store and on several with a database.

use crate::callers::{Answer, Caller};
use crate::servers::{Servers, on_postgres};
use rustix::process::Signal;
use serde_json::json;
use test_support::world::{World, until};

#[test]
fn replacing_ends_the_old_token_and_all_that_came_from_it() {
    let mut world = World::new();
    let (old, ann) = (Caller::admin(&world), Caller::new(&world, "ann", "user"));
    let pilot = ann.ask("POST ~/pilot-tokens", json!({ "expires_seconds": 3600 })).json();
    let pilot = Caller::with(&world, pilot["token"].as_str().map(String::from));
    pilot.store("abc");
    let code = old.ask("POST /v1/sign-ins", "").is(201, "code").text;
    let create = |caller: &Caller| {
        let request = caller.request("POST /v1/tokens", json!({ "name": "bob", "roles": { "*": "user" } }));
        Answer::of(request.header("idempotency-key", "k").send().unwrap())
    };
    let bob = Caller::with(&world, create(&old).json()["token"].as_str().map(String::from));
    // This taker reads the server's own file, and so finds the new token there.
    let _taker = world.taker("t", &[]);
    world.sh("space token revoke admin").ends(3, "replace-admin");

    let watching = old.request("POST ~/watch", "").send().unwrap();
    let printed = world.sh("space token replace-admin --access-file new.toml").ok();
    assert!(watching.text().unwrap().contains("revoked"));
    assert_eq!(printed.trim(), world.access().token);
    assert!(world.sh("space audit").ok().contains("POST /v1/admin-token"));
    Caller::with(&world, None).ask("POST /v1/session", code).is(401, "");
    create(&Caller::admin(&world)).is(409, "there is a token named bob");
    for _ in 0..2 {
        old.ask("GET ~", "").is(401, "access.toml");
        pilot.ask("POST ~/files", "abc").is(401, "replaced");
        [&ann, &bob].into_iter().for_each(|user| drop(user.ask("GET ~", "").is(200, "")));
        assert_eq!(world.sh_as("new", "space run -- echo ran").ok(), "ran\n");
        world.start_server(&[]);
    }
}

#[test]
fn a_repeated_replacement_happens_once_and_of_rival_ones_only_one() {
    let world = World::new();
    let replace = |caller: &Caller, key: &str| {
        Answer::of(caller.request("POST /v1/admin-token", "").header("idempotency-key", key).send().unwrap())
    };
    let first = replace(&Caller::admin(&world), "k").json();
    assert_eq!(replace(&Caller::admin(&world), "k").json()["token"], first["token"]);
    let admin = Caller::admin(&world);
    let mut statuses = std::thread::scope(|scope| {
        let (admin, replace) = (&admin, &replace);
        ["a", "b", "c", "d"]
            .map(|key| scope.spawn(move || replace(admin, key).status))
            .map(|one| one.join().unwrap())
    });
    statuses.sort();
    assert_eq!(statuses, [201, 401, 401, 401]);
}

#[test]
fn removing_the_access_file_replaces_the_token_at_the_next_start() {
    let mut world = World::new();
    let old = Caller::admin(&world);
    world.start_server(&[]);
    old.ask("POST ~/write", "<kept/>").is(201, "");
    std::fs::remove_file(world.data().join("access.toml")).unwrap();
    for _ in 0..2 {
        world.start_server(&[]);
        old.ask("GET ~", "").is(401, "");
        assert_eq!(world.sh("space tuple count '<kept/>'").ok(), "1\n");
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn one_server_with_a_database_does_the_same() {
    let _kept = test_support::postgres::Postgres::shared();
    on_postgres(replacing_ends_the_old_token_and_all_that_came_from_it);
    on_postgres(a_repeated_replacement_happens_once_and_of_rival_ones_only_one);
    on_postgres(removing_the_access_file_replaces_the_token_at_the_next_start);
}

fn status(servers: &Servers, number: usize, token: &str) -> u16 {
    let http =
        reqwest::blocking::Client::builder().no_proxy().tls_built_in_root_certs(false).build().unwrap();
    let request = http.get(format!("{}/v1/spaces/main", servers.url(number)));
    request.bearer_auth(token).send().unwrap().status().as_u16()
}

#[test]
#[ignore = "needs PostgreSQL"]
fn no_server_accepts_the_old_token_whether_it_ran_was_frozen_or_was_down() {
    let mut servers = Servers::planned(3).started();
    let assert_replaced = |servers: &Servers, old: &str| {
        for number in 0..3 {
            // A server that has lost touch with the database refuses everybody.
            let answer = || Some(status(servers, number, old)).filter(|status| *status != 503);
            assert_eq!(until("it answers", answer), 401);
            let new = servers.access_file(0).token;
            assert_eq!(servers.access_file(number).token, new);
            until("the new one works", || (status(servers, number, &new) == 200).then_some(()));
        }
    };
    let old = servers.access_file(0).token;
    servers.process(1).signal(Signal::STOP);
    servers.all[2].process = None;
    servers.world.sh("space token replace-admin").ok();
    servers.process(1).signal(Signal::CONT);
    servers.start(2);
    assert_replaced(&servers, &old);

    let old = servers.access_file(0).token;
    std::fs::remove_file(servers.world.path("server2/access.toml")).unwrap();
    servers.start(2);
    assert_replaced(&servers, &old);

    // The servers' own secret changes too, which must not get another user's forwarded requests refused.
    let ann = servers.world.enrol("ann", "--role user");
    std::thread::scope(|scope| {
        let replacing = scope.spawn(|| {
            servers.world.sh("for n in 1 2 3 4 5; do space token replace-admin || exit; done").ok()
        });
        while !replacing.is_finished() {
            (0..3).for_each(|number| assert!(matches!(status(&servers, number, &ann), 200 | 503)));
        }
        assert_replaced(&servers, replacing.join().unwrap().lines().nth(3).unwrap());
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn it_is_not_replaced_while_a_server_of_0_1_0_runs() {
    let servers = Servers::planned(1).started();
    let old = servers.access_file(0).token;
    // This is that version's heartbeat.
    let beat = "INSERT INTO jobspace_servers VALUES ('old', 'http://127.0.0.1:1', NULL, 2000, 1, 0, true)
        ON CONFLICT (id) DO UPDATE SET beat = jobspace_servers.beat + 1";
    servers.postgres.sql("postgres", beat);
    std::thread::scope(|scope| {
        let replacing = scope.spawn(|| servers.world.sh("space token replace-admin"));
        until("it has ended", || {
            servers.postgres.sql("postgres", beat);
            replacing.is_finished().then_some(())
        });
        replacing.join().unwrap().ends(3, "http://127.0.0.1:1 runs 0.1.0");
    });
    assert_eq!(servers.access_file(0).token, old);
    servers.world.sh("space token replace-admin").ok();
    assert_ne!(servers.access_file(0).token, old);
}
