//! Takers that reach the server through other takers.

use crate::callers::{Answer, Caller};
use std::sync::atomic::Ordering::SeqCst;
use test_support::relay::Relay;
use test_support::world::{Process, World, noise, own_address, until};

/// A taker that only relays, and its URL.
fn gateway(world: &World, name: &str, options: &[&str]) -> (Process, String) {
    let address = own_address().to_string();
    (
        world.taker(name, &[&["--cpus", "0", "--relay-listen", &address], options].concat()),
        format!("http://{address}"),
    )
}

#[test]
fn a_site_has_one_connection_and_fetches_each_file_once() {
    let world = World::new();
    let link = Relay::to(&world);
    let (_gateway, url) = gateway(&world, "gate", &["--access", &link.access]);
    let _takers = ["a", "b", "c"].map(|name| world.taker(name, &["--cpus", "1", "--via", &url]));
    world.write("in", noise(1, 8 << 20));
    let script = format!("{}; {}; cat in", world.note("runs", "x"), world.gate("go"));
    world.space(&["submit", "--range", "1-3", "--input", "in", "--shell", "--", &script]).ok();
    world.words("runs", 3);
    world.sh("touch go; space wait 1 && space cat 1.3 | cmp - in").ok();
    assert!((8 << 20..9 << 20).contains(&link.down.bytes.load(SeqCst)));
    assert_eq!(link.connections.load(SeqCst), 1);
}

#[test]
fn a_pipe_is_fed_through_a_relay() {
    let world = World::new();
    let ((_gateway, url), _taker) = (gateway(&world, "gate", &[]), world.taker("t", &[]));
    world.write("via.toml", format!("url = {url:?}\ntoken = {:?}", world.access().token));
    let line = "(echo 1; until [ -s out ]; do sleep 0.05; done; echo 2) | space run --access via.toml --each-line - -- echo {} >out";
    world.sh(line).ok();
    assert_eq!(world.read("out"), "1\n2\n");
}

#[test]
fn relays_chain_and_a_taker_falls_back_to_the_next_address_up() {
    let world = World::new();
    let (outer, outer_url) = gateway(&world, "outer", &[]);
    let (inner, inner_url) = gateway(&world, "inner", &["--via", &outer_url]);
    let _taker = world.taker("node", &["--via", &format!("{inner_url},{outer_url}")]);
    let names: Vec<_> =
        world.sh("space takers").ok().lines().skip(1).map(|line| line[..9].trim_end().to_owned()).collect();
    assert_eq!(names, ["outer", "  inner", "    node"]);
    world
        .space(&[
            "submit",
            "--at-most-once",
            "--shell",
            "--",
            &format!("{}; {}", world.note("runs", "x"), world.gate("go")),
        ])
        .ok();
    world.words("runs", 1);
    for (relay, parent) in [(inner, Some("outer")), (outer, None)] {
        drop(relay);
        let has_moved =
            |taker: &space_client::TakerInfo| taker.name == "node" && taker.parent.as_deref() == parent;
        until("the taker has moved up", || {
            world.client().takers().unwrap().iter().any(has_moved).then_some(())
        });
    }
    world.sh("touch go; space wait 1").ok();
}

#[test]
fn a_relay_lends_neither_its_token_nor_its_cache() {
    let world = World::new();
    let [ann, bob] = ["ann", "bob"].map(|name| Caller::new(&world, name, "user"));
    let ((_gateway, url), hash) = (gateway(&world, "gate", &[]), ann.store("secret"));
    let ask = |caller: &Caller, path: &str, range: &str| {
        let request =
            reqwest::blocking::Client::builder().no_proxy().build().unwrap().get(format!("{url}{path}"));
        let request = caller.token.iter().fold(request, |request, token| request.bearer_auth(token));
        Answer::of(
            Some(range)
                .into_iter()
                .filter(|range| !range.is_empty())
                .fold(request, |request, range| request.header("range", range))
                .send()
                .unwrap(),
        )
    };
    let file = format!("/v1/spaces/main/files/{hash}");
    assert_eq!(
        ["", "bytes=2-", "bytes=1-2"].map(|range| ask(&ann, &file, range).text),
        ["secret", "cret", "ec"]
    );
    ask(&ann, &format!("/v1/spaces/main/files/{}", ann.store("")), "").is(200, "");
    ask(&bob, &file, "").is(404, "");
    ask(&Caller::with(&world, None), &file, "").is(403, "with a token");
    ask(&Caller::admin(&world), "/v1/tokens", "").is(403, "only the space main");
}

#[test]
#[ignore = "needs nginx"]
fn a_relay_works_behind_a_proxy_that_lacks_http2() {
    let (world, address) = (World::new(), own_address());
    let _nginx = world.nginx_with(
        address,
        "",
        &format!("location /jobs/ {{ proxy_pass http://{}/; }}", world.address),
    );
    let access = world
        .write("proxy.toml", format!("url = 'http://{address}/jobs'\ntoken = '{}'", world.access().token));
    let (_gateway, url) = gateway(&world, "gate", &["--access", &access]);
    let only = world.write("only.toml", format!("url = '{url}'\ntoken = '{}'", world.access().token));
    let _taker = world.taker("node", &["--access", &only]);
    world.write("in", noise(1, 2 << 20));
    world.sh("space run --input in -- cat in | cmp - in").ok();
}
