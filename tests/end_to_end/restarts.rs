//! Crashes of the server, and broken links.

use rustix::process::Signal;
use space_client::blocking::Client;
use space_client::{Access, Id, JobSpec, Outcome, Query};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use test_support::relay::Relay;
use test_support::world::{World, noise, until};

#[test]
pub fn jobs_that_finish_during_an_outage_run_once_and_are_delivered() {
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
pub fn kills_under_load_lose_nothing_that_was_acknowledged() {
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
pub fn a_submission_whose_reply_is_lost_happens_once() {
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
pub fn a_late_report_changes_nothing() {
    let world = World::with_server(&["--lease", "2s"]);
    let (relay, client) = (Relay::to(&world), world.client());
    let _first = world.taker("first", &["--cpus", "1", "--access", &relay.access]);
    let note = |file| format!("echo x >>{}", world.path(file).display());
    client
        .submit([JobSpec::shell(format!(
            "{}; [ -n \"$IS_SECOND\" ] && echo second && exit; {}; {}; exit 1",
            note("begun"),
            world.gate("go"),
            note("ended")
        ))])
        .unwrap();
    world.words("begun", 1);
    relay.cut.store(true, SeqCst);
    // On a busy machine it can lose a lease too, so the job goes by its taker and not by its attempt.
    let _second = world.site("second", "env.IS_SECOND = '1'");
    world.sh("space wait 1").ok();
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
pub fn results_outlive_their_taker_in_its_spool() {
    let mut world = World::new();
    let taker = world.taker("t", &["--cpus", "3"]);
    let job =
        |gate, then| JobSpec::shell(format!("{}; {}; {then}", world.note("begun", "x"), world.gate(gate)));
    world
        .client()
        .submit([job("go", "echo small"), job("go", "seq 99999; seq 9999 >file"), job("later", "true")])
        .unwrap();
    world.words("begun", 3);
    world.server = None;
    world.write("go", "");
    let spooled =
        |world: &World| world.files_in("state").iter().filter(|path| path.ends_with("result.json")).count();
    until("both are in the spool", || (spooled(&world) == 2).then_some(()));
    drop(taker);
    world.write("later", "");
    // As if the first taker had died before it noticed the outage.
    world.sh("cp -a --remove-destination ../state/job-taker/* ../tmp; rm -r ../state; find ../tmp -name first -delete").ok();
    world.sh(r#"sed -i "s/\"boot\":null/\"boot\":\"$(cat /proc/sys/kernel/random/boot_id)\"/" ../tmp/*/*/*/result.json"#).ok();
    world.sh(r#"sed -i 's/"checksum":"[^"]*",//; s/"hashes":{[^}]*},//' ../tmp/*/*/*/result.json"#).ok();
    let relay = format!("http://{}", test_support::world::own_address());
    let mut taker = world.spawn(world.command("job-taker").args(["--name", "t", "--via", &relay]), "t.log");
    world.shows(r#"cat ../state/*/*/*/*/result.json | grep -o '"boot":null' | wc -l"#, "2");
    world.start_server(&[]);
    // The job that died with the taker does not wait for its lease to lapse.
    world.sh("space wait 1 --timeout 1m && space fetch 1 --into out").ok();
    let lines =
        ["1/stdout", "2/stdout", "2/file"].map(|name| world.read(&format!("out/{name}")).lines().count());
    assert_eq!((lines, world.words("begun", 4).len()), ([1, 99_999, 9999], 4));
    taker.signal(Signal::TERM);
    assert_eq!(
        (taker.exit_code(), world.files_in("tmp"), world.files_in("state")),
        (Some(0), vec![], vec![])
    );
}

#[test]
pub fn half_an_output_is_never_offered() {
    for spool in ["first", "elsewhere"] {
        let world = World::with_server(&["--lease", "2s"]);
        let (relay, client, bytes) = (Relay::to(&world), world.client(), noise(1, 100 << 20));
        relay.up.break_at.store(50 << 20, SeqCst);
        relay.cuts_at_break.store(true, SeqCst);
        let taker = world.taker("first", &["--access", &relay.access, "--spool", "first"]);
        client.submit([JobSpec::program("cp").args([&world.write("large", &bytes), "out"])]).unwrap();
        until("half has arrived", || relay.cut.load(SeqCst).then_some(()));
        drop(taker);
        assert!(client.job(Id::Job(1, 1)).unwrap().files.is_empty());
        let depending = "space run --input job:1.1/out -- cmp out \"$PWD/large\"";
        world.sh(depending).ends(3, "not DONE");
        relay.cut.store(false, SeqCst);
        let _second = world.taker("second", &["--access", &relay.access, "--spool", spool]);
        client.wait(1).unwrap();
        world.sh(depending).ok();
        assert_eq!(client.job(Id::Job(1, 1)).unwrap().attempts, if spool == "first" { 1 } else { 2 });
    }
}

#[test]
fn a_silent_taker_is_suspected_and_keeps_its_jobs() {
    let world = World::with_server(&["--detect", "1s"]);
    let (silent, client) = (world.taker("silent", &["--cpus", "2"]), world.client());
    client.submit([JobSpec::shell(world.gate("go"))]).unwrap();
    until("it runs", || (client.status(1).unwrap().running == 1).then_some(()));
    silent.signal(Signal::STOP);
    until("it is suspected", || world.space(&["takers"]).ok().contains("suspected").then_some(()));
    client.submit([JobSpec::program("true")]).unwrap();
    assert!(client.status(2).unwrap().blocked.unwrap().contains("suspected"));
    let _other = world.taker("other", &[]);
    client.wait(2).unwrap();
    silent.signal(Signal::CONT);
    until("it is trusted again", || (!world.space(&["takers"]).ok().contains("suspected")).then_some(()));
    world.write("go", "");
    let ends = [1, 2]
        .map(|batch| client.results(batch, 0).next().unwrap().unwrap().job)
        .map(|job| (job.taker.unwrap(), job.attempts));
    assert_eq!(ends, [("silent".into(), 1), ("other".into(), 1)]);
}

#[test]
#[ignore = "needs libfaketime"]
fn jumps_of_the_wall_clock_change_nothing() {
    let mut world = World::without_server();
    let library = world.sh("ls /usr/lib/*/faketime/libfaketimeMT.so.1").ok();
    let settings = [
        ("LD_PRELOAD", library.trim()),
        ("FAKETIME_TIMESTAMP_FILE", &world.write("clock", "+0")),
        ("FAKETIME_NO_CACHE", "1"),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
        ("FAKETIME_FORCE_MONOTONIC_FIX", "0"),
    ];
    world.start_server_as(
        world.command("space-server").args(["--lease", "3s", "--retain", "1h"]).envs(settings),
    );
    let (doomed, client) = (world.taker("doomed", &[]), world.client());
    world.space(&["run", "--", "true"]).ok();
    client
        .submit([JobSpec::shell(format!("[ $SPACE_ATTEMPT = 2 ] || {}", world.gate("never")))
            .time(Duration::from_secs(3600))])
        .unwrap();
    until("it runs", || (client.status(2).unwrap().running == 1).then_some(()));
    let _healthy = world.taker("healthy", &[]);
    let before = client.status(2).unwrap().created;
    for (offset, hours) in [("+2h", 2), ("-2h", -2)] {
        world.sh(&format!("echo {offset} >next; mv next clock")).ok();
        let created = client.submit([JobSpec::program("true")]).unwrap().created;
        assert_eq!((created.duration_since(before).as_secs_f64() / 3600.0).round() as i32, hours);
        // A whole lease passes.
        assert_eq!(client.status_within(2, Duration::from_secs(4)).unwrap().running, 1);
    }
    assert_eq!((client.job(Id::Job(2, 1)).unwrap().attempts, client.status(1).unwrap().done), (1, 1));
    drop(doomed);
    client.wait(2).unwrap();
    let story = world.space(&["why", "2.1"]).ok();
    assert!(story.contains("for 0ms: lost") && story.contains("attempt 2 on healthy"), "{story}");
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
    std::fs::write(world.data().join("store/format"), "99\n").unwrap();
    world.sh("space-server --listen 127.0.0.1:0").ends(2, "has format 99");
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
    assert!(!world.read("server.log").contains("was lost"));
}

fn restore_backup(world: &mut World) {
    world.server = None;
    world.sh("mv ../jobspace/store old && space-server restore backup").ok();
    world.start_server(&[]);
}

#[test]
fn a_wait_across_a_restore_keeps_to_its_own_batch() {
    let mut world = World::new();
    let (taker, client) = (world.taker("t", &["--cpus", "4"]), world.client());
    let gate = world.gate("go");
    let start = |name: &str, arguments: &[&str]| {
        let out = std::fs::File::create(world.path(&format!("{name}.out"))).unwrap();
        world.spawn(world.command("space").args(arguments).stdout(out), &format!("{name}.log"))
    };
    // The first job of each batch ends at once, and shows that the command has begun to wait.
    let run = |name: &str| {
        let code = format!("[ {{}} = 1 ] || {gate}; echo {name} {{}}");
        let run = start(name, &["run", "--range", "1-2", "--shell", "--", &code]);
        world.words(&format!("{name}.out"), 2);
        run
    };
    let mut kept = run("kept");
    world.sh("space-server backup backup").ok();
    let (replaced, missing) = (run("replaced"), run("missing"));
    let wait = start("wait", &["wait", "1.1", "2"]);
    until("`space wait` has begun", || world.read("wait.log").contains("is done").then_some(()));
    let mut streams = [client.results(2, 0), client.results_in_order(2, 0), client.results_in_order(1, 0)];
    streams.iter_mut().for_each(|stream| assert_eq!(stream.next().unwrap().unwrap().job.index, 1));

    let mut gone = [("replaced", replaced), ("missing", missing), ("wait", wait)];
    gone.iter().for_each(|(_, command)| command.signal(Signal::STOP));
    drop(taker);
    restore_backup(&mut world);
    world.write("go", "");
    let _taker = world.taker("t", &["--cpus", "4"]);
    world.sh("space run --range 1-2 -- echo other").ends(0, "batch 2");

    for (name, command) in &mut gone {
        command.signal(Signal::CONT);
        assert_eq!(command.exit_code(), Some(3), "{name}");
        assert!(world.read(&format!("{name}.log")).contains(" is gone: "), "{name}");
        assert!(!world.read(&format!("{name}.out")).contains("other"), "{name}");
    }
    let [finishing, in_order, of_kept] = streams.map(|mut stream| stream.next().unwrap());
    for error in [finishing.unwrap_err(), in_order.unwrap_err()] {
        assert!(error.to_string().starts_with("batch 2 is gone") && !error.is_transient(), "{error}");
    }
    assert_eq!(of_kept.unwrap().job.index, 2);
    assert_eq!((kept.exit_code(), &*world.read("kept.out")), (Some(0), "kept 1\nkept 2\n"));
}

#[test]
fn a_restore_fails_a_pipe_that_has_lost_jobs_and_a_reader_in_finishing_order() {
    let mut world = World::new();
    let (taker, client) = (world.taker("t", &["--cpus", "4"]), world.client());
    let feed = format!("echo 1; {}; echo 2; {}; echo 3", world.gate("saved"), world.gate("restored"));
    let line = format!("({feed}) | space run --each-line - --shell -- '{}; echo {{}}'", world.gate("go"));
    let mut run =
        world.spawn(world.command("sh").args(["-c", &line]).stdout(std::process::Stdio::null()), "run.log");
    let await_jobs =
        |jobs| until("jobs arrive", || client.status(1).ok().filter(|status| status.jobs == jobs));
    await_jobs(1);
    client.submit((1..=2).map(|_| JobSpec::program("true").tag("never"))).unwrap();
    world.sh("space-server backup backup && touch saved && space cancel 2.1").ok();
    await_jobs(2);
    let mut results = client.results(2, 0);
    assert_eq!(results.next().unwrap().unwrap().job.index, 1);

    drop(taker);
    restore_backup(&mut world);
    world.sh("space cancel 2.2 && space cancel 2.1 && touch restored go").ok();
    let _taker = world.taker("t", &["--cpus", "4"]);
    assert!(results.next().unwrap().unwrap_err().to_string().contains("restored from a backup"));
    assert!(run.exit_code() != Some(0) && world.read("run.log").contains("restored from a backup"));
}

#[test]
fn a_stream_that_has_lost_its_last_job_in_a_restore_is_complete_for_nobody() {
    let mut world = World::new();
    let (_taker, runtime) = (world.taker("t", &[]), tokio::runtime::Runtime::new().unwrap());
    let client =
        space_client::Client::new(Access::from_file(world.data().join("access.toml")).unwrap()).unwrap();
    let stream = runtime.block_on(client.stream(&Default::default())).unwrap();
    let append = |word| runtime.block_on(stream.append([JobSpec::program("echo").arg(word)])).unwrap();
    append("kept");
    world.sh("space wait 1.1 && space-server backup backup").ok();
    append("lost");
    let out = std::fs::File::create(world.path("out")).unwrap();
    let mut cat = world.spawn(world.command("space").args(["cat", "--follow", "1"]).stdout(out), "cat.log");
    world.words("out", 2);

    restore_backup(&mut world);
    assert!(runtime.block_on(stream.close()).unwrap_err().to_string().contains("cut short"));
    assert!(cat.exit_code() != Some(0) && world.read("cat.log").contains("restored from a backup"));
}

#[test]
fn no_change_reaches_the_batch_that_has_got_a_number_in_a_restore() {
    let (mut world, runtime) = (World::new(), tokio::runtime::Runtime::new().unwrap());
    world.sh("space-server backup backup && space submit --open -- true").ok();
    let client =
        space_client::Client::new(Access::from_file(world.data().join("access.toml")).unwrap()).unwrap();
    let client = client.following(&runtime.block_on(client.status(1)).unwrap());
    let change_all = async || {
        let appended = client.append(1, None, [JobSpec::program("true")]).await.map(drop);
        let (held, closed) = (client.hold(1).await.map(drop), client.close(1).await.map(drop));
        [appended, held, closed, client.cancel(1).await.map(drop), client.purge(1).await.map(drop)]
    };
    runtime.block_on(change_all()).into_iter().for_each(Result::unwrap);

    restore_backup(&mut world);
    world.sh("space submit --open -- true").ok();
    for changed in runtime.block_on(change_all()) {
        assert!(changed.unwrap_err().to_string().contains("belongs to other jobs"));
    }
    let status = world.client().status(1).unwrap();
    assert!(status.open && status.jobs == 1 && status.done == 0);
}

#[test]
fn the_client_s_wait_fails_when_its_number_names_another_batch() {
    let mut world = World::new();
    let client = world.client();
    world.sh("space-server backup backup && space submit -- true").ok();
    let waiter = world.client();
    let waiting = std::thread::spawn(move || waiter.wait(1));
    // Its first request waits too, but only for a moment.
    let mut seen = 0;
    until("the client waits", || {
        seen = if client.info().unwrap().waiters == 1 { seen + 1 } else { 0 };
        (seen == 10).then_some(())
    });
    world.server = None;
    world.sh("mv ../jobspace/store old && space-server restore backup").ok();
    // The other batch is made at an address where the waiting client cannot see the server without it.
    let address = std::mem::replace(&mut world.address, test_support::world::own_address());
    world.start_server(&[]);
    world.sh("space submit -- true && space cancel 1").ok();
    world.address = address;
    world.start_server(&[]);
    assert!(waiting.join().unwrap().unwrap_err().to_string().contains("belongs to other jobs"));
}
