//! The call that a finished batch makes.

use crate::servers::Servers;
use serde_json::Value;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use test_support::world::{World, own_address, until};

/// Answers the next call, and returns its idempotency key and its body.
fn receive(listener: &TcpListener, reply: &str) -> (String, Value) {
    let mut stream = BufReader::new(listener.accept().unwrap().0);
    let head: Vec<String> =
        stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name)).unwrap().to_owned();
    let mut body = vec![0; header("content-length: ").parse().unwrap()];
    stream.read_exact(&mut body).unwrap();
    assert_eq!(head[0], "POST /secret HTTP/1.1");
    write!(stream.get_mut(), "HTTP/1.1 {reply}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n").ok();
    (header("idempotency-key: "), serde_json::from_slice(&body).unwrap())
}

#[test]
fn a_webhook_is_called_through_failures_a_crash_and_a_purge() {
    let (address, elsewhere) = (own_address(), own_address());
    let options = ["--webhook-host", &address.to_string()];
    let mut world = World::with_server(&options);
    let _taker = world.taker("t", &[]);
    world
        .sh(&format!("space submit --webhook http://{elsewhere}/secret -- true"))
        .ends(3, &format!("--webhook-host {elsewhere}"));
    world.sh("space submit --webhook nonsense -- true").ends(2, "http://");
    let submit = format!("space run --range 0-1 --webhook http://{address}/secret --shell -- 'exit {{}}'");
    world.sh(&submit).ends(1, "1 failed");
    world.shows("space events 1", "webhook-delayed");
    world.sh("space purge 1").ok();

    world.server = None;
    let listener = TcpListener::bind(address).unwrap();
    world.start_server(&options);
    let (key, body) = receive(&listener, "503 Busy");
    assert!(body["status"]["failed"] == 1 && body["success"] == false && body["space"] == "main", "{body}");
    assert_eq!(receive(&listener, "200 OK"), (key.clone(), body));
    world.shows("space events 1", "webhook-called");

    world.sh(&submit).ends(1, "1 failed");
    assert_ne!(receive(&listener, &format!("307 Moved\r\nlocation: http://{elsewhere}/")).0, key);
    let events = world.shows("space events 2", "webhook-failed");
    assert!(events.contains("307") && !(events + &world.read("server.log")).contains("secret"));
    world.sh("space retry 2 -- true").ok();
    assert_eq!(receive(&listener, "204 Done").1["success"], true);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_space_that_is_loaded_again_during_a_call_still_calls() {
    let (mut servers, address) = (Servers::planned(1), own_address());
    servers.options.push(format!("--webhook-host={address}"));
    let (mut servers, listener) = (servers.started(), TcpListener::bind(address).unwrap());
    servers
        .world
        .sh(&format!("space submit --webhook http://{address}/secret -- true && space cancel 1"))
        .ok();
    let unanswered = listener.accept().unwrap();
    servers.postgres.crash();
    until("it is not ready", || (servers.status(0, "/readyz") == Some(503)).then_some(()));
    servers.postgres.start();
    servers.world.sh("space status 1").ok();
    drop(unanswered);
    assert_eq!(receive(&listener, "200 OK").1["success"], false);
    servers.world.shows("space events 1", "webhook-called");
}
