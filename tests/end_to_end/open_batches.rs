//! Batches that take more jobs while they run.

use crate::callers::Caller;
use space_client::{Access, BatchOptions, Client, JobSpec};
use test_support::world::{World, until};

#[test]
fn an_open_batch_is_done_only_once_it_is_closed() {
    let mut world = World::new();
    let _taker = world.taker("t", &[]);
    assert_eq!(world.sh("space submit --open --name grow --param x=a,b -- echo {#} {x}").ok(), "1\n");
    world.sh("space submit --after grow -- echo after; space wait 1.1-2").ok();
    let mut waiting = world.spawn(world.command("space").args(["wait", "1"]), "wait.log");
    let mut following = world.spawn(world.command("sh").args(["-c", "space cat -f 1 > followed"]), "cat.log");
    for values in ["c,d", "e"] {
        world.sh("space wait 1 --timeout 100ms").ends(4, "jobs so far");
        world.sh("space cat 1").ends(4, "batch 1 is open");
        world.sh("space fetch 1 --into out").ends(4, "batch 1 is open");
        world.sh("space purge 1").ends(3, "batch 1 is open");
        assert_eq!(world.client().status(2).unwrap().waiting, 1);
        assert_eq!(
            world.sh(&format!("space submit --append grow --param y={values} -- echo {{#}} {{y}}")).ok(),
            "1\n"
        );
        world.start_server(&[]);
    }
    world.sh("space close grow; space close 1; space wait 1 2").ok();
    assert_eq!([waiting.exit_code(), following.exit_code()], [Some(0); 2]);
    assert_eq!([world.sh("space cat 1").ok(), world.read("followed")], ["1 a\n2 b\n3 c\n4 d\n5 e\n"; 2]);
    world.sh("space submit --append 1 -- true").ends(3, "batch 1 is closed");
    world.sh("space submit --append 2 -- true").ends(3, "submitted without --open");
    world.check();
}

#[test]
fn an_append_is_whole_and_safe_to_repeat() {
    let mut world = World::new();
    world.sh("space submit -- true; space submit --open --after 1").ok();
    let append = "space submit --append 2 --key k --range 1-3 --json -- true";
    for _ in 0..2 {
        let status = &world.sh(append).json()[0];
        assert_eq!(
            (&status["id"], &status["jobs"], &status["waiting"]),
            (&"2.1-3".into(), &3.into(), &3.into())
        );
        world.start_server(&[]);
    }
    world.sh("space submit --append 2 --key k -- false").ends(3, "other jobs were appended");
    let error = world.client().append(2, None, [JobSpec::program("true"), JobSpec::program("")]).unwrap_err();
    assert_eq!((error.status(), world.client().status(2).unwrap().jobs), (Some(400), 3));
    world.sh("space submit --append 2 --priority 1 -- true").ends(2, "--priority holds for a whole batch");
    world
        .sh("space submit --append 2 --range 1-2 --input 'f{#}' -- true")
        .ends(2, "gets its index only on the server");
    world.sh("space submit --open --cpus 2").ends(2, "give them with each --append");
    world.sh("space submit --after-each 2 --range 1-3 -- true").ends(3, "batch 2 is open");
    world.enrol("ann", "--role user");
    world.sh_as("ann", "space submit --open").ok();
    world.sh("space submit --append 3 -- true").ends(3, "only they can append");
    world.sh_as("ann", "space close 2").ends(3, "there is no batch 2");

    world.sh("space hold 2; space submit --append 2 -- true; space close 2").ok();
    assert_eq!(world.sh(append).json()[0]["jobs"], 4);
    let _taker = world.taker("t", &[]);
    world.sh("space wait 1").ok();
    assert_eq!(world.client().status(2).unwrap().waiting, 4);
    world.sh("space release 2; space wait 2").ok();
}

#[test]
fn a_batch_that_is_cut_short_never_passes_for_complete() {
    let world = World::with_server(&["--lease", "1s"]);
    let _taker = world.taker("t", &[]);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let client = Client::new(Access::from_file(world.data().join("access.toml")).unwrap()).unwrap();
    let [renewed, dropped, failed] = [(); 3].map(|()| {
        runtime.block_on(async {
            let batch = client.stream(&BatchOptions::default()).await.unwrap();
            batch.append([JobSpec::program("true")]).await.unwrap();
            batch
        })
    });
    drop(dropped);
    runtime.block_on(failed.fail("line 7 is broken")).unwrap();
    world
        .sh("space submit --after 2 -- true; space submit --open -- true; space wait 5.1; space cancel 5")
        .ok();
    until("the lease has ended", || world.client().status(2).unwrap().is_done().then_some(()));
    world.sh("space retry 2 3 5 --cancelled").ends(0, "0 jobs queued again");
    for (batch, words) in
        [(2, "1 succeeded, 1 failed"), (3, "1 failed"), (4, "1 skipped"), (5, "1 cancelled")]
    {
        world.sh(&format!("space wait {batch}")).ends(1, words);
    }
    assert!(world.sh("space why 2").ok().contains("has died or fallen silent"));
    world.sh("space submit --append 3 -- true").ends(3, "closed: line 7 is broken");
    Caller::admin(&world).ask("GET ~/batches/3/descriptions", "").is(400, "a copy would lack jobs");
    runtime.block_on(renewed.close()).unwrap();
    world.sh("space wait 1").ends(0, "1 job: 1 succeeded");
}

#[test]
fn a_batch_without_jobs_can_be_read_and_controlled() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world
        .space(&["submit", "--shell", "--", &format!("{}; {}", world.note("ran", "x"), world.gate("go"))])
        .ok();
    world.words("ran", 1);
    world
        .sh("space submit --open; space submit --open; space close 3; space submit --after 2,3 -- true")
        .ok();
    assert_eq!(Caller::admin(&world).ask("POST ~/batches/2/cancel?unstarted", "").json()["changed"], 0);
    for batch in [2, 3] {
        for verb in [
            "status",
            "jobs",
            "jobs --csv --stdout",
            "why",
            "graph",
            "events",
            "report",
            "report --swf",
            "hold",
            "release",
        ] {
            world.sh(&format!("space {verb} {batch}")).ok();
        }
        world
            .sh(&format!("space retry --succeeded {batch}; space goal {batch} --deadline 1h; space status"))
            .ok();
    }
    world
        .sh("space cat -f 3; space fetch 3 --into out; space close 2; space wait 2 3 4; space purge 4 2 3")
        .ok();
}
