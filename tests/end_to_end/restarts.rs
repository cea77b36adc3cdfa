//! Crashes of the server, and broken links.

use crate::relay::Relay;
use crate::world::{World, noise, until};
use rustix::process::Signal;
use space_client::blocking::Client;
use space_client::{Access, Id, JobSpec, Outcome, Query};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

#[test]
fn jobs_that_finish_during_an_outage_run_once_and_are_delivered() {
    let mut world = World::new();
    let _takers = ["a", "b"].map(|name| world.taker(name, &["--cpus", "10"]));
    let note = |file| format!("echo $SPACE_JOB_ID >>{}", world.path(file).display());
    let jobs = (0..20).map(|n| {
        JobSpec::shell(format!(
            "{}; {}; {}; seq 5000",
            note("begun"),
            world.gate(["early", "late"][n % 2]),
            note("ended")
        ))
    });
    world.client().submit(jobs).unwrap();
    let mut waiting = world.spawn(world.command("space").args(["wait", "1"]), "wait.log");
    world.words("begun", 20);
    until("the client waits too", || (world.client().info().unwrap().waiters == 3).then_some(()));
    let token = world.access().token;
    world.server = None;
    world.write("early", "");
    world.words("ended", 10);
    world.start_server(&[]);
    world.write("late", "");
    assert_eq!(waiting.exit_code(), Some(0), "{}", world.read("wait.log"));
    assert_eq!(
        (
            world.words("begun", 20).len(),
            world.space(&["cat", "1"]).ok().lines().count(),
            world.access().token
        ),
        (20, 100_000, token)
    );
}

#[test]
fn kills_under_load_lose_nothing_that_was_acknowledged() {
    let mut world = World::new();
    let (_taker, client) = (world.taker("t", &["--cpus", "4"]), world.client());
    let (mut seen, mut cursor) = (Vec::new(), 0);
    client.submit((1..=600).map(|n| JobSpec::program("echo").arg(n.to_string()))).unwrap();
    for round in 1..=6 {
        client.write(format!("<round>{round}</round>")).unwrap();
        for finished in client.results(1, cursor).take(100).map(Result::unwrap) {
            cursor = finished.cursor;
            seen.push(finished.job);
        }
        world.start_server(&[]);
    }
    assert_eq!(client.results(1, 0).map(|finished| finished.unwrap().job).collect::<Vec<_>>(), seen);
    assert_eq!(world.space(&["cat", "1"]).ok(), (1..=600).map(|n| format!("{n}\n")).collect::<String>());
    assert_eq!(client.count(&Query::new("<round/>")).unwrap(), 6);
}

#[test]
fn a_submission_whose_reply_is_lost_happens_once() {
    for restarts in [false, true] {
        let mut world = World::new();
        let relay = Relay::to(&world);
        relay.down.break_at.store(0, SeqCst);
        relay.cuts_at_break.store(true, SeqCst);
        let client = Client::new(Access::new(&relay.url, world.access().token)).unwrap();
        let submitting = std::thread::spawn(move || {
            client.submit((0..1000).map(|n| JobSpec::program("echo").arg(n.to_string())))
        });
        until("the reply is lost", || relay.cut.load(SeqCst).then_some(()));
        if restarts {
            world.start_server(&[]);
        }
        relay.cut.store(false, SeqCst);
        assert_eq!(
            (submitting.join().unwrap().unwrap().batch, world.client().info().unwrap().jobs),
            (1, 1000)
        );
    }
}

#[test]
fn a_late_report_changes_nothing() {
    let world = World::with_server(&["--lease", "2s"]);
    let (relay, client) = (Relay::to(&world), world.client());
    let _first = world.taker("first", &["--cpus", "1", "--access", &relay.access]);
    let note = |file| format!("echo x >>{}", world.path(file).display());
    client
        .submit([JobSpec::shell(format!(
            "{}; [ $SPACE_ATTEMPT = 2 ] && echo second && exit; {}; {}; exit 1",
            note("begun"),
            world.gate("go"),
            note("ended")
        ))])
        .unwrap();
    world.words("begun", 1);
    relay.cut.store(true, SeqCst);
    let _second = world.taker("second", &[]);
    client.wait(1).unwrap();
    world.write("go", "");
    world.words("ended", 1);
    relay.cut.store(false, SeqCst);
    world.space(&["run", "--site", "first", "--", "true"]).ok();
    let job = client.job(Id::Job(1, 1)).unwrap();
    assert_eq!(
        (job.outcome, job.taker.as_deref(), world.space(&["cat", "1"]).ok().as_str()),
        (Some(Outcome::Succeeded), Some("second"), "second\n")
    );
}

#[test]
fn a_failed_write_is_never_acknowledged() {
    let mut world = World::without_server();
    world.start_server_as(world.command("sh").args([
        "-c",
        "trap '' XFSZ; ulimit -f 2000; exec space-server \"$@\"",
        "sh",
    ]));
    let client = world.client();
    let submit =
        |seed| client.submit([JobSpec::program("echo").arg(noise(seed, 30_000).escape_ascii().to_string())]);
    let (acknowledged, error) = (0..5000).find_map(|seed| Some((seed, submit(seed).err()?))).unwrap();
    assert!(acknowledged > 0 && error.to_string().contains("storage error"), "{error}");
    assert_eq!(world.server.as_mut().unwrap().exit_code(), Some(3));
    assert!(world.read("server.log").contains("storage error"));
    world.start_server(&[]);
    for seed in 0..acknowledged {
        let job = client
            .read(&Query::new(format!("<Job><Batch>{}</Batch></Job>", seed + 1)))
            .unwrap()
            .remove(0)
            .job
            .unwrap();
        assert_eq!(job.arguments, [noise(seed, 30_000).escape_ascii().to_string()]);
    }
}

#[test]
fn a_stop_answers_waiters_and_another_format_is_refused() {
    let mut world = World::new();
    let client = world.client().with_patience(Duration::ZERO);
    let waiting = std::thread::spawn(move || client.take(&Query::new("").wait(Duration::MAX)));
    until("a take waits", || (world.client().info().unwrap().waiters == 1).then_some(()));
    world.server.as_ref().unwrap().signal(Signal::TERM);
    assert_eq!(waiting.join().unwrap().unwrap_err().status(), Some(503));
    assert_eq!(world.server.as_mut().unwrap().exit_code(), Some(0));
    std::fs::write(world.data().join("store/format"), "2\n").unwrap();
    world.sh("space-server --listen 127.0.0.1:0").ends(2, "has format 2");
}

#[test]
fn a_torn_end_of_the_log_is_harmless_and_damage_within_it_is_reported() {
    let mut world = World::new();
    let client = world.client();
    (0..300).for_each(|_| drop(client.submit([JobSpec::program("true")]).unwrap()));
    world.server = None;
    let logs = std::fs::read_dir(world.data().join("store/sled/metadata"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let log = logs.filter(|path| path.to_string_lossy().contains("/log_")).max().unwrap();
    let whole = std::fs::read(&log).unwrap();
    let damaged = [&whole[..1000], &[0; 8192], &whole[9192..]].concat();
    std::fs::write(&log, &damaged).unwrap();
    world.sh("space-server --listen 127.0.0.1:0").ends(2, log.to_str().unwrap()).ends(2, "restore");
    assert!(std::fs::read(&log).unwrap() == damaged);
    std::fs::write(&log, [&whole[..], &[0; 8192]].concat()).unwrap();
    world.start_server(&[]);
    assert_eq!(client.info().unwrap().jobs, 300);
}

#[test]
fn a_stalled_server_holds_it_against_no_taker() {
    let world = World::with_server(&["--lease", "2s"]);
    let _taker = world.taker("t", &[]);
    let lease =
        |term| world.client().take(&Query::new("<a/>").lease(term)).unwrap().remove(0).lease.unwrap().0;
    world.client().write("<a/>").unwrap();
    let token = lease(Duration::from_secs(3));
    world.server.as_ref().unwrap().signal(Signal::STOP);
    std::thread::sleep(Duration::from_secs(4));
    world.server.as_ref().unwrap().signal(Signal::CONT);
    world.client().renew(&token).unwrap();
    assert!(!world.read("server.log").contains("lapsed"));
}
