//! Faults of servers and of their database, under load.

use crate::servers::Servers;
use rustix::process::Signal;
use space_client::Query;
use std::io::{Read, Write};
use std::sync::atomic::Ordering::SeqCst;
use test_support::relay::Relay;
use test_support::world::until;

/// Two servers, of which the first owns the space and reaches the database through a relay.
fn with_relay() -> (Servers, Relay) {
    let mut servers = Servers::planned(2);
    let relay = Relay::to_address(servers.postgres.address);
    servers.all[0].store = format!("postgres://jobspace@{}/postgres", relay.address);
    (servers.started(), relay)
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_owner_is_killed_and_each_server_is_restarted_in_turn() {
    let mut servers = Servers::planned(3);
    servers.options.push("--tls".into());
    servers.started().under_load(|servers, progress| {
        for _ in 0..2 {
            let owner = servers.owner();
            servers.all[owner].process = None;
            progress();
            assert_ne!(servers.owner(), owner);
            servers.start(owner);
        }
        for number in 0..3 {
            servers.process(number).signal(Signal::TERM);
            assert_eq!(servers.process(number).exit_code(), Some(0));
            // It has left the roll itself, so nobody waits for its term.
            let rows = format!("SELECT count(*) FROM jobspace_servers WHERE url = '{}'", servers.url(number));
            assert_eq!(servers.postgres.sql("postgres", &rows), "0");
            progress();
            servers.start(number);
        }
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn an_owner_that_was_frozen_commits_nothing_and_answers_nothing_stale() {
    Servers::planned(2).started().under_load(|servers, progress| {
        let (owner, client) = (servers.owner(), servers.client());
        let token = servers.world.enrol("ann", "--role user");
        client.write("<value>old</value>").unwrap();
        servers.process(owner).signal(Signal::STOP);
        progress();
        assert_eq!(client.take(&Query::new("<value/>")).unwrap().len(), 1);
        client.write("<value>new</value>").unwrap();
        servers.world.sh(&format!("SPACE_ACCESS= SPACE_TOKEN={} space --url {} token revoke ann", admin(servers), servers.url(1 - owner))).ok();
        // These wait in its sockets, and are the first that it sees.
        let send = |verb: &str, body: &str, token: &str| {
            let mut stream = std::net::TcpStream::connect(servers.all[owner].address).unwrap();
            let head = format!("POST /v1/spaces/main/{verb} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nAuthorization: Bearer {token}");
            write!(stream, "{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
            stream
        };
        let asked = [send("read", "<value/>", &admin(servers)), send("take", "<value>old</value>", &admin(servers)), send("count", "<value/>", &token)];
        servers.process(owner).signal(Signal::CONT);
        for (mut stream, right) in asked.into_iter().zip(["<value>new</value>", "HTTP/1.1 204", "HTTP/1.1 401"]) {
            let mut reply = String::new();
            stream.read_to_string(&mut reply).unwrap();
            assert!(reply.contains(right) || reply.starts_with("HTTP/1.1 503"), "{reply}");
        }
        until("it serves again", || (servers.status(owner, "/readyz") == Some(200)).then_some(()));
        assert_eq!(client.count(&Query::new("<value>new</value>")).unwrap(), 1);
    });
}

fn admin(servers: &Servers) -> String {
    servers.access_file(0).token
}

#[test]
#[ignore = "needs PostgreSQL"]
fn an_owner_that_is_cut_from_the_database_says_so_and_its_late_commit_is_void() {
    let (servers, relay) = with_relay();
    servers.under_load(|servers, progress| {
        relay.up.stalls.store(true, SeqCst);
        progress();
        assert_eq!(
            (servers.owner(), servers.status(0, "/readyz"), servers.status(0, "/healthz")),
            (1, Some(503), Some(200))
        );
        // What it had sent arrives only now.
        relay.up.stalls.store(false, SeqCst);
        until("it serves again", || (servers.status(0, "/readyz") == Some(200)).then_some(()));
        servers.all[1].process = None;
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_commit_whose_connection_breaks_happens_once() {
    let mut servers = Servers::planned(2);
    let relay = Relay::to_address(servers.postgres.address);
    servers
        .all
        .iter_mut()
        .for_each(|server| server.store = format!("postgres://jobspace@{}/postgres", relay.address));
    servers.started().under_load(|servers, progress| {
        for round in 1..=3 {
            *relay.up.break_behind.lock().unwrap() = Some(b"<once/>");
            servers.client().write("<once/>").unwrap();
            assert!(relay.up.break_behind.lock().unwrap().is_none());
            assert_eq!(servers.client().count(&Query::new("<once/>")).unwrap(), round);
            // And one in the midst of whatever comes next.
            relay.down.break_at.store(relay.down.bytes.load(SeqCst) + 500 * round, SeqCst);
            progress();
        }
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_database_crashes_and_then_its_standby_is_promoted() {
    let mut servers = Servers::planned(2);
    // A database that would acknowledge commits early is told not to.
    servers.postgres.sql("postgres", "ALTER DATABASE postgres SET synchronous_commit = off");
    let standby = servers.postgres.synchronous_standby();
    let both = format!("postgres://jobspace@{},{}/postgres", standby.address, servers.postgres.address);
    servers.all.iter_mut().for_each(|server| server.store.clone_from(&both));
    servers.started().under_load(|servers, progress| {
        servers.postgres.crash();
        until("no server is ready", || {
            (0..2).all(|number| servers.status(number, "/readyz") == Some(503)).then_some(())
        });
        servers.postgres.start();
        progress();
        servers.postgres.crash();
        standby.sql("postgres", "SELECT pg_promote()");
        progress();
    });
}
