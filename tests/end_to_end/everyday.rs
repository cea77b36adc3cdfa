//! Limits on running jobs, names as IDs, and reruns of jobs that have succeeded.

use space_client::{JobResult, Query};
use test_support::world::World;

#[test]
fn a_batch_runs_no_more_jobs_than_its_limit_over_all_takers_and_restarts() {
    let mut world = World::new();
    let _takers = ["a", "b"].map(|name| world.taker(name, &["--cpus", "4"]));
    let job = format!("{}; {}", world.note("started", "{}"), world.gate("go"));
    world.space(&["submit", "--max-running", "3", "--range", "1-8", "--shell", "--", &job]).ok();
    world.words("started", 3);
    for _ in 0..2 {
        // A later batch passes the limited one, so the takers had their chance to take more of that.
        world.sh("space run --range 1-20 -- true").ok();
        assert_eq!(world.client().status(1).unwrap().submitted, 3);
        assert!(
            world
                .sh("space why 1")
                .ok()
                .contains("5 jobs queued, from 1.4: their batch has reached its limit")
        );
        world.start_server(&[]);
    }
    world.write("go", "");
    world.sh("space wait 1").ok();
    let jobs = world.sh("space jobs 1 --json").json();
    let times = |job: &serde_json::Value| {
        ["taken", "ended"]
            .map(|key| job["history"][0][key].as_str().unwrap().parse::<space_client::Timestamp>().unwrap())
    };
    let at_once =
        |time| jobs.iter().map(times).filter(|[taken, ended]| (*taken..*ended).contains(&time)).count();
    assert_eq!(jobs.iter().map(|job| at_once(times(job)[0])).max(), Some(3));
    world.sh("space submit --max-running 0 -- true").ends(2, "--max-running");
}

#[test]
fn plain_takes_keep_to_the_limit_too() {
    let world = World::new();
    world.sh("space submit --max-running 2 --range 1-5 -- true").ok();
    let new = Query::new("<Job><Status>NEW</Status></Job>").max(5);
    let mut leases = world.client().lease(&new).unwrap();
    assert_eq!((leases.len(), world.client().lease(&new).unwrap().len()), (2, 0));
    leases.pop().unwrap().finish_job(&JobResult::exited(0)).unwrap();
    assert_eq!(world.client().lease(&new).unwrap().len(), 1);
}

#[test]
fn a_name_stands_for_its_owners_latest_batch() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.enrol("ann", "--role user");
    for (name, word) in [("fit", "old"), ("fit", "new"), ("1", "number"), ("v1.2", "dotted"), ("own", "name")]
    {
        world.sh(&format!("space run --name {name} --range 1-3 --shell -- 'echo {word}{{}} | tee out'")).ok();
    }
    world.sh_as("ann", "space submit --name fit -- true").ok();
    let cat = |ids: &str| world.sh(&format!("space cat {ids}")).ok().replace('\n', " ");
    assert_eq!(cat("fit 1.1 v1.2.3 fit.2-3 last.3"), "new1 new2 new3 old1 dotted3 new2 new3 name3 ");
    assert_eq!(world.sh("space run --after fit --input job:fit.2/out -- cat out").ok(), "new2\n");
    assert_eq!(world.sh("space run --input job:fit -- cat fit/3/out").ok(), "new3\n");
    world.sh("space events fit; space graph fit; space report fit; space dashboard fit; space fetch fit --into o").ok();
    let (namespace, date) = (space_model::job::NAMESPACE, include_str!("../../examples/date.jsdl"));
    let date = date.split_once("?>").map_or(date, |(_, rest)| rest);
    world
        .client()
        .write(format!("<Job xmlns='{namespace}'><JobID>own</JobID><JSDL>{date}</JSDL></Job>"))
        .unwrap();
    assert_eq!(world.sh("space jobs own --json").json().len(), 1);
    world.sh("space cat fit.9").ends(3, "there is no job 2.9");
    world.sh_as("ann", "space status own.1").ends(3, "no batch of yours with that name");
}

#[test]
fn succeeded_jobs_run_again_with_all_that_depends_on_them() {
    let mut world = World::new();
    let _taker = world.taker("t", &[]);
    let (state, ran) = (world.write("state", "old"), world.path("ran"));
    let ran = ran.display();
    let workflow = format!(
        r#"
        [[step]]
        name = "read"
        range = "1-3"
        command = "echo read{{}} >> {ran}; cp {state} a"
        [[step]]
        name = "copy"
        after-each = "read"
        input = "step:read/a"
        command = "echo copy{{}} >> {ran}; cp a b"
        [[step]]
        name = "join"
        input = "step:copy/b=all"
        command = "echo join >> {ran}; cat all/*/b"
        [[step]]
        name = "other"
        command = "echo other >> {ran}"
        "#
    );
    world.write("w.toml", workflow);
    world
        .sh(&format!("space submit w.toml; space run --after 1 --shell -- 'echo next >> {ran}'; rm ran"))
        .ok();
    world.write("state", "new");
    world.sh("space retry 1.2").ends(0, "for those add --succeeded");
    world.sh("space retry 1.2 --succeeded").ends(0, "4 jobs queued again");
    world.sh("space wait 1 2").ok();
    assert_eq!(world.read("ran"), "read2\ncopy2\njoin\nnext\n");
    world.start_server(&[]);
    assert_eq!(world.sh("space cat 1 --step join").ok(), "oldnewold");

    world
        .space(&[
            "submit",
            "--after",
            "1",
            "--shell",
            "--",
            &format!("{}; {}", world.note("late", "x"), world.gate("go")),
        ])
        .ok();
    world.words("late", 1);
    world
        .sh("space retry 1.1 --succeeded")
        .ends(3, "job 3.1 has started with the results that would be replaced");
    world.write("go", "");

    world
        .sh("space run --name source -- echo; space run --after source --input job:source/stdout=p -- true")
        .ok();
    world.sh("space retry source --succeeded").ends(3, "with the old results that it got as job: inputs");

    let fan = "[[step]]\nname = 'list'\ncommand = 'seq 2 > n'\n[[step]]\nname = 'each'\neach-line = 'step:list/n'\ncommand = 'echo {}'";
    world.write("fan.toml", fan);
    world.sh("space run fan.toml").ok();
    world
        .sh("space retry last --succeeded")
        .ends(3, "step each has fanned out over the outputs of step list");
    world.sh("space retry last --step each --succeeded").ends(0, "2 jobs queued again");
    world.sh("space wait last").ok();
}
