//! Sensors, the expressions that choose takers by them, and remedies.

use serde_json::{Value, json};
use test_support::world::{Process, World, until};

/// A taker whose sensor `level` reads the file `NAME.level`.
fn gauged(world: &World, name: &str, level: &str, more: &str) -> Process {
    world.write(&format!("{name}.level"), level);
    world.site(
        name,
        &format!("cpus = 4\n[sensors.level]\ncommand = ['cat', '{name}.level']\nevery = '1s'\n{more}"),
    )
}

fn taker(world: &World, name: &str) -> Value {
    world.space(&["takers", "--json"]).json().into_iter().find(|taker| taker["name"] == name).unwrap()
}

fn await_reading(world: &World, name: &str, sensor: &str, reading: Value) {
    until(&format!("{sensor} is {reading}"), || {
        (taker(world, name)["sensors"].get(sensor) == Some(&reading)).then_some(())
    });
}

fn takers_of(world: &World, batch: &str) -> String {
    let jobs = world.space(&["jobs", batch, "--json"]).json();
    jobs.iter().map(|job| job["taker"].as_str().unwrap()).collect()
}

fn get(world: &World, path: &str) -> String {
    let request = reqwest::blocking::Client::builder()
        .no_proxy()
        .build()
        .unwrap()
        .get(format!("http://{}{path}", world.address));
    request.bearer_auth(world.access().token).send().unwrap().text().unwrap()
}

#[test]
fn readings_reach_the_server_and_one_that_fails_or_hangs_is_unknown() {
    let world = World::new();
    let hanging = "[sensors.stuck]\ncommand = ['sh', '-c', 'test ! -e hang || exec sleep 600; echo 1']\nevery = '1s'\ntime = '1s'";
    let _taker = gauged(&world, "a", "42.5%\n", hanging);
    await_reading(&world, "a", "level", json!(42.5));
    await_reading(&world, "a", "stuck", json!(1.0));
    until("the built-in ones are read", || {
        let sensors = taker(&world, "a")["sensors"].clone();
        ["load", "free_memory", "free_disk", "disk_speed"]
            .iter()
            .all(|name| sensors[name].is_number())
            .then_some(())
    });
    world.sh("space run -- false").ends(1, "");
    assert!(world.sh("space why 1.1").ok().contains("level is 42.5"));
    assert!(get(&world, "/metrics").contains(r#"sensor="level",taker="a"} 42.5"#));

    world.write("a.level", "full");
    world.write("hang", "");
    ["level", "stuck"].iter().for_each(|sensor| await_reading(&world, "a", sensor, Value::Null));
    assert!(!get(&world, "/metrics").contains(r#"sensor="level""#));
    let history: Value = serde_json::from_str(&get(&world, "/v1/spaces/main/takers/a/sensors")).unwrap();
    let levels = history["sensors"]["level"].as_array().unwrap();
    assert!(levels.contains(&json!(42.5)) && levels.last() == Some(&Value::Null), "{levels:?}");

    let _quiet = world.site("b", "report_sensors = ['free_memory']");
    let sensors = until("it reports", || {
        Some(taker(&world, "b")["sensors"].clone()).filter(|sensors| sensors["free_memory"].is_number())
    });
    assert_eq!(sensors.as_object().unwrap().len(), 1);
}

#[test]
fn jobs_choose_takers_by_their_readings() {
    let world = World::new();
    let _takers =
        [("a", "1"), ("b", "5"), ("c", "broken")].map(|(name, level)| gauged(&world, name, level, ""));
    [("a", 1.0), ("b", 5.0)]
        .iter()
        .for_each(|(name, level)| await_reading(&world, name, "level", json!(level)));
    for (option, expected) in
        [("--require 'level < 3'", "aaa"), ("--rank level", "bbb"), ("--rank -level", "aaa")]
    {
        world.sh(&format!("space run --range 1-3 {option} -- echo {{}}")).ok();
        assert_eq!(takers_of(&world, "last"), expected, "{option}");
    }
    world.sh("space submit --require 'level > 7' -- true").ok();
    let why = world.sh("space why last").ok();
    assert!(
        why.contains("a lacks what the job requires, level > 7 (level is 1)")
            && why.contains("level is unknown"),
        "{why}"
    );
    world.write("c.level", "8");
    world.sh("space wait last").ok();
    assert_eq!(takers_of(&world, "last"), "c");
    world.sh("space submit --require 'level = 7' -- true").ends(2, "write ==");
}

#[test]
fn a_remedy_runs_a_limited_number_of_times_and_sets_its_taker_aside_meanwhile() {
    let world = World::new();
    let remedy = "[[remedies]]\nname = 'clean'\nwhen = 'level > 90'\nrepeats = 2\nthen = 'set-aside'\n\
                  run = ['sh', '-c', 'echo x >>cleanings; test -e stubborn || echo 10 >a.level']";
    let _taker = gauged(&world, "a", "95", remedy);
    let shown = world.shows("space incidents", "the condition is gone");
    assert!(shown.contains("remedy clean") && shown.contains("level > 90 (level is 95)"), "{shown}");
    world.sh("space run -- true").ok();

    world.write("stubborn", "");
    world.write("a.level", "99");
    world.shows("space incidents", "it was not run, having run 2 times");
    assert_eq!(
        (taker(&world, "a")["state"].as_str(), world.words("cleanings", 2).len()),
        (Some("set-aside"), 2)
    );
    world.sh("space submit -- true").ok();
    assert!(world.sh("space why last").ok().contains("its remedy clean has found level > 90"));
    world.write("a.level", "20");
    world.sh("space wait last").ok();
}

#[test]
fn a_remedy_is_asked_for_by_name_and_only_by_those_who_run_the_taker() {
    let world = World::new();
    world.enrol("ann", "--role user");
    world.enrol("site", "--role taker");
    let remedies = "[[remedies]]\nname = 'retire'\nthen = 'drain'\nrun = ['sh', '-c', 'echo /home/bob/secret >&2; exit 3']";
    let site = world.write("a.site", format!("shared_account = true\n{remedies}"));
    let mut taker = world.taker("a", &["--access", "site.toml", "--config", &site]);
    world.sh_as("ann", "space takers remedy a retire").ends(3, "only they or an admin");
    world.sh("space takers remedy a 'rm -rf x'").ends(3, "its site file has retire");
    world.sh("space takers remedy a retire").ok();
    assert_eq!(taker.exit_code(), Some(0));
    let [own, others] = [world.sh("space incidents").ok(), world.sh_as("ann", "space incidents").ok()];
    assert!(
        own.contains("/home/bob/secret") && own.contains("its command failed; the taker drains"),
        "{own}"
    );
    assert!(others.contains("remedy retire") && !others.contains("bob"), "{others}");
}

#[test]
#[ignore = "needs root"]
fn a_job_that_is_about_to_fill_a_disk_is_moved() {
    let world = World::new();
    world.write("small/x", "");
    let start = [
        "-m",
        "sh",
        "-c",
        "mount -t tmpfs -o size=60m none small && exec job-taker --work small \"$@\"",
        "sh",
    ];
    let _small = world.taker_as("small", world.command("unshare").args(start));
    let fill = format!(
        "{}; for n in $(seq 80); do head -c 1M /dev/zero >>scratch || exit; sleep 0.05; done; rm scratch",
        world.gate("go")
    );
    world.space(&["submit", "--shell", "--", &fill]).ok();
    world.shows("space jobs 1 --json", "SUBMITTED");
    let _large = world.taker("large", &[]);
    world.write("go", "");
    world.sh("space wait 1").ok();
    let story = world.sh("space why 1.1").ok();
    assert!(story.contains("about to fill the disk") && !story.contains("No space"), "{story}");
    assert!(
        takers_of(&world, "1") == "large" && world.sh("space incidents").ok().contains("full disk at small")
    );
}

#[test]
fn a_remedy_may_start_a_daemon_and_shows_no_reading_that_its_site_keeps_to_itself() {
    let world = World::new();
    let daemon = format!(
        "(while test ! -e go; do sleep 0.1; done; echo still here; {}) &",
        world.note("log", "alive")
    );
    let _taker = world.site(
        "a",
        &format!(
            "report_sensors = []\nsensors.secret.command = ['echo', '9517']\n\
             [[remedies]]\nwhen = 'secret > 90'\nrun = ['sh', '-c', '''{daemon}''']"
        ),
    );
    world.shows("space incidents", "it ran, and the condition still holds");
    assert!(!world.sh("space incidents").ok().contains("9517"));
    world.write("go", "");
    world.words("log", 1);
}
