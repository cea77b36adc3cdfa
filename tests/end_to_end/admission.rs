//! When a site takes jobs, which ones, and what it runs around them.

use crate::callers::Caller;
use test_support::world::World;

#[test]
fn a_prologue_exports_and_an_epilogue_always_follows() {
    let world = World::new();
    let (broken, log) = (
        world.path("broken").display().to_string(),
        world.note("ends", "$SPACE_JOB_ID:$SPACE_EXIT_CODE:$OWN"),
    );
    let _taker = world.site("t", &format!("prologue = 'echo noise; test ! -e {broken}; export TOOL=loaded'\nepilogue = '{log}; rm -f core; false'"));
    assert_eq!(
        world
            .sh("space run --into got --env OWN=x --shell -- 'echo $TOOL; touch core kept' && ls got/1")
            .ok(),
        "loaded\nkept\nstderr\nstdout\n"
    );
    world.sh("space run --time 1s -- sleep 600").ends(1, "time limit");
    assert_eq!(world.words("ends", 2), ["1.1:0:", "2.1:143:"]);
    world.write("broken", "");
    world.sh("space run --site-retries 1 -- true").ends(1, "the site's prologue failed");
    assert_eq!(world.sh("space jobs 3 --json").json()[0]["attempts"], 2);
}

#[test]
fn outside_its_hours_it_takes_nothing_and_within_them_nothing_too_long() {
    let mut world = World::new();
    // A zone in which it is now noon, give or take half an hour.
    let now = jiff::Timestamp::now().as_second() % 86_400 / 3600;
    world.env.push(("TZ".into(), format!("XXX{}", now - 12)));
    let _night = world.site("night", "hours = ['18:00-06:00']");
    assert!(
        world
            .sh("space why $(space submit -- true)")
            .ok()
            .contains("night is set aside: it is outside its hours")
    );
    let _day = world.site("day", "hours = ['Mon-Sun 08:00-16:00']");
    world.sh("space wait 1 && space run --time 2h -- true").ok();
    assert!(world.sh("space why $(space submit --time 5h -- true)").ok().contains("day lacks 5h"));
}

#[test]
fn under_load_it_takes_nothing() {
    let world = World::new();
    let _load = world.spawn(
        world.command("sh").args(["-c", "while grep -q '^0.00' /proc/loadavg; do :; done"]),
        "load.log",
    );
    let _taker = world.site("t", "max_load = 0.0");
    world.shows("space takers", "beyond its max_load");
    let _other = world.site("other", "max_load = 10000.0");
    world.sh("space run --site other -- true").ok();
}

#[test]
fn a_template_selects_jobs_however_many_lie_before_them() {
    let world = World::new();
    world.sh("space submit --range 1-1000 -- echo {}").ok();
    let wanted = "<Job><JSDL><JobDefinition><JobDescription><Application><POSIXApplication><Argument>900</Argument></POSIXApplication></Application></JobDescription></JobDefinition></JSDL></Job>";
    let _picky = world.site("picky", &format!("template = '{wanted}'"));
    world.sh("space wait 1.900").ok();
    world.shows("space why 1", "its template or plug-in does not accept them");
    world.sh("space submit --range 1-5000000 -- true").ok();
    let _third = world.site("third", "template = '<Job><Batch>3</Batch></Job>'");
    world.sh("space run -- true").ok();
    assert_eq!(world.sh("space status 1 --json").json()[0]["done"], 1);
}

#[test]
fn a_template_looks_again_at_a_job_that_has_changed() {
    let world = World::new();
    let other = world.taker("other", &["--cpus", "1"]);
    let job = format!("[ {{}} != 1 ] || {{ {}; sleep 600; }}", world.note("runs", "x"));
    world.sh(&format!("space submit --replicas 2 --range 1-3 --shell -- '{job}'")).ok();
    world.words("runs", 1);
    let fresh = world.site("fresh", "template = '<Job><Batch>1</Batch><Status>NEW</Status></Job>'");
    world.sh("space wait 1.2-3 --timeout 1m && space cancel 1").ok();
    drop((other, fresh));

    let wanted = "<Job><JSDL><JobDefinition><JobDescription><Application><POSIXApplication><Executable>true</Executable></POSIXApplication></Application></JobDescription></JobDefinition></JSDL></Job>";
    let _picky = world.site("picky", &format!("template = '{wanted}'"));
    world.sh("space submit -- false").ok();
    world.shows("space why 2", "its template or plug-in does not accept them");
    world.sh("space cancel 2 && space retry 2 --cancelled -- true && space wait 2 --timeout 1m").ok();
}

#[test]
fn a_plugin_sees_the_measurements_and_accepts_and_ranks_batches() {
    let world = World::new();
    for name in ["a", "b", "c"] {
        world
            .space(&["submit", "--name", name, "--range", "1-2", "--shell", "--", &world.note("order", name)])
            .ok();
    }
    world.write("answer", "3 1");
    let _taker = world
        .site("t", "cpus = 1\nplugin = ['sh', '-c', 'cat >asked.new; mv -n asked.new asked; cat answer']");
    assert_eq!(world.words("order", 4), ["c", "c", "a", "a"]);
    let asked: serde_json::Value = serde_json::from_str(&world.read("asked")).unwrap();
    assert!(
        ["load", "free_memory", "free_disk"].iter().all(|key| asked[key].is_number())
            && asked["queue"]["waiting"] == 0,
        "{asked}"
    );
    assert_eq!((&asked["work"][1]["name"], &asked["work"][1]["jobs"]), (&"b".into(), &2.into()));
    world.write("answer", "yes");
    world.shows("space takers", "its plug-in failed");
    world.sh("echo all >answer; space wait 2").ok();
}

#[test]
fn a_launcher_starts_parallel_jobs_on_the_cores_that_they_claim() {
    let world = World::new();
    let _taker = world.site("t", "cpus = 6\nlauncher = ['env', 'SHAPE={processes}x{threads}']");
    let shape = |options: &str| {
        world.sh(&format!("space run {options} --shell -- 'echo $SHAPE $SPACE_CPUS $OMP_NUM_THREADS'"))
    };
    assert_eq!(shape("--processes 2-99 --threads 2").ok(), "3x2 6 2\n");
    shape("--processes 3-2").ends(2, "as in 2-3");
    shape("--processes 5 --nodes 2 --processes-per-node 2").ends(2, "hold 4 processes");
    assert!(world.sh("space why $(space submit --nodes 2 -- true)").ok().contains("t lacks 2 nodes"));
}

#[test]
fn a_taker_is_drained_or_stopped_by_its_user_or_an_admin() {
    let world = World::new();
    let [ann, bob] = ["ann", "bob"].map(|name| Caller::new(&world, name, "user"));
    world.enrol("site", "--role taker");
    let mut own = world.taker("own", &["--access", "ann.toml", "--cpus", "1"]);
    let script = format!("space submit --shell -- '{}; {}'", world.note("runs", "x"), world.gate("go"));
    world.sh_as("ann", &script).ok();
    world.words("runs", 1);
    let mut shared = world.taker(
        "shared",
        &["--access", "site.toml", "--config", &world.write("shared", "shared_account = true")],
    );
    world.sh_as("ann", &script).ok();
    world.words("runs", 2);
    bob.ask("POST ~/takers/own/stop", "").is(404, "no taker");
    ann.ask("POST ~/takers/shared/stop", "").is(403, "a taker of site");
    world.sh_as("ann", "space takers drain own").ok();
    world.sh("space takers stop shared").ok();
    assert_eq!(shared.exit_code(), Some(0));
    world.sh("touch go; space wait 1").ok();
    assert_eq!(
        (own.exit_code(), world.sh("space status 2 --json").json()[0]["new"].as_u64()),
        (Some(0), Some(1))
    );
}
