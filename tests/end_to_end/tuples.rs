//! `space tuple` and `space spaces`.

use test_support::world::{World, until};

#[test]
fn the_verbs_work_from_the_command_line() {
    let world = World::new();
    let events = std::fs::File::create(world.path("events")).unwrap();
    let _watch = world
        .spawn(world.command("space").args(["tuple", "watch", "<T n='2'/>"]).stdout(events), "watch.log");
    world.words("watch.log", 1);
    world.write("latin.xml", b"\r\n<?xml version='1.0' encoding='ISO-8859-1'?><T n='2'>\xe9</T>\r\n");
    assert_eq!(
        world.sh("echo '<T n=\"3\"/>' | space tuple write '<T n=\"1\"/>' latin.xml -").ok(),
        "1\n2\n3\n"
    );
    assert_eq!(world.space(&["tuple", "read", "--after", "1", "<T>é</T>"]).ok(), "<T n='2'>é</T>\n");
    let taken = world.space(&["tuple", "take", "--json", "--lease", "1h", "<T n='2'/>"]).json().remove(0);
    assert_eq!(world.space(&["tuple", "count", "<T/>"]).ok(), "2\n");
    world.space(&["tuple", "complete", taken["lease"].as_str().unwrap(), "<Done/>"]).ok();
    world.space(&["tuple", "renew", taken["lease"].as_str().unwrap()]).ends(3, "not current");
    assert_eq!(world.space(&["tuple", "take", "--max", "9"]).ok().lines().count(), 3);
    world.space(&["tuple", "take", "--wait", "20ms"]).ends(4, "no tuple");
    world.space(&["tuple", "write", "<a/>", "<a x='1' x='2'/>"]).ends(2, "line 1, column 10");
    let kinds =
        until("three events", || Some(world.read("events")).filter(|events| events.lines().count() == 3));
    assert_eq!(
        kinds.lines().map(|line| line.split(' ').nth(1).unwrap()).collect::<Vec<_>>(),
        ["write", "lease", "take"]
    );
}

#[test]
fn spaces_are_separate_and_survive_until_deleted() {
    let mut world = World::new();
    world.space(&["--space", "w", "tuple", "count"]).ends(3, "no space");
    world.space(&["spaces", "create", "w", "--index", "T/id"]).ends(2, "not a path");
    world.space(&["spaces", "create", "w", "--index", "/T/@id", "--partition", "/T"]).ok();
    world.space(&["--space", "w", "tuple", "write", "<T id='1'>x</T>", "<T id='2'>x</T>"]).ok();
    let _taker = world.taker("t", &["--space", "w"]);
    world.space(&["--space", "w", "run", "--", "seq", "9999"]).ok();
    world.start_server(&[]);
    until("the hints are built", || (!world.space(&["spaces"]).ok().contains("being built")).then_some(()));
    world
        .space(&["--space", "w", "tuple", "count", "--explain", "<T id='2'/>"])
        .ends(0, "indexes: /T/@id; examined: 1");
    assert_eq!(
        world.space(&["spaces", "show", "w", "--json"]).json()[0]["partitions"][0]["counts"][0]["tuples"],
        2
    );
    assert_eq!(world.space(&["tuple", "count"]).ok(), "0\n");
    world.space(&["spaces", "rm", "main"]).ends(3, "default");
    world.space(&["spaces", "rm", "w"]).ok();
    assert_eq!(std::fs::read_dir(world.data().join("files")).unwrap().count(), 0);
    world.start_server(&[]);
    assert_eq!(world.space(&["spaces", "--json"]).json().len(), 1);
    assert_eq!(world.space(&["spaces", "create", "w", "--json"]).json()[0]["tuples"], 0);
}

#[test]
fn large_bodies_stay_in_the_store() {
    let mut world = World::new();
    let client = world.client();
    let body = |n: u32| format!("<Large n='{n}'>{}</Large>", format!("{n:08} ").repeat(10_000));
    for first in (0..4000).step_by(20) {
        client.write_all((first..first + 20).map(body), Default::default()).unwrap();
    }
    let peak = world.server.as_ref().unwrap().memory("VmHWM").unwrap();
    assert!(peak < 4000 * 90_000 * 2 / 3, "the server held {peak} bytes");
    world.start_server(&[]);
    let read = |n| client.read(&space_client::Query::new(format!("<Large n='{n}'/>"))).unwrap().remove(0).xml;
    assert!([0, 1999, 3999].into_iter().all(|n| read(n) == body(n)));
}
