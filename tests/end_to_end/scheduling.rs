//! Estimates, shares, reservations and goals with real takers. `replay/tests.rs` in the server has the rules in detail.

use crate::callers::Caller;
use serde_json::{Value, json};
use space_model::jsdl;
use test_support::batch_system::{HASTY, Instance};
use test_support::world::{World, noise};

fn takers(world: &World, batch: u64) -> Vec<String> {
    let jobs = world.sh(&format!("space jobs {batch} --json")).json();
    jobs.iter().map(|job| job["taker"].as_str().unwrap().into()).collect()
}

fn status(world: &World, batch: u64) -> Value {
    world.sh(&format!("space status {batch} --json")).json().remove(0)
}

#[test]
fn run_times_outlive_the_server_and_give_a_finish_and_a_start() {
    let mut world = World::new();
    let taker = world.taker("one", &["--cpus", "1"]);
    world.sh("space run -- sleep 1; space purge 1").ok();
    drop(taker);
    world.start_server(&[]);
    world.sh("space submit --range 1-1000 -- sleep 600; space submit -- sleep 600").ok();
    assert_eq!(status(&world, 2)["finish_seconds"], Value::Null);
    let _taker = world.taker("one", &["--cpus", "1"]);
    world.shows("space status 2", "expected to finish at");
    assert!(status(&world, 2)["finish_seconds"].as_f64().unwrap() >= 999.0);
    assert!(world.sh("space why 3").ok().contains("expected start in"));
    assert!(
        world.sh("space why 3 --json").json()[0]["waiting"][0]["start_seconds"].as_f64().unwrap() >= 999.0
    );
}

#[test]
fn users_take_turns_and_see_their_own_usage() {
    let world = World::new();
    for (name, role) in [("ann", "user"), ("bob", "user"), ("site", "taker")] {
        world.enrol(name, &format!("--role {role}"));
    }
    world.sh("space quota set bob --weight 0").ends(2, "at least 1");
    assert!(
        world.sh("space quota set bob --weight 2; space quota list --json").ok().contains(r#""weight":2"#)
    );
    world.sh_as("ann", "space submit --priority 1000 --range 1-1000000 -- sleep 0.2").ok();
    let site = world.write("site.site", "cpus = 2\nshared_account = true\nprice = 3600");
    let _taker = world.taker("north", &["--access", "site.toml", "--config", &site]);
    world.sh_as("ann", "space wait 1.1-4").ok();
    world.sh_as("bob", "space wait $(space submit --range 1-10 -- sleep 0.2) --timeout 100s").ok();
    let own = world.sh_as("bob", "space usage --json").json();
    assert_eq!((own.len(), &own[0]["site"], &own[0]["attempts"]), (1, &"north".into(), &10.into()));
    let [hours, cost] = ["core_hours", "cost"].map(|key| own[0][key].as_f64().unwrap());
    assert!(cost >= 2.0 && (cost - 3600.0 * hours).abs() < 1e-6, "{own:?}");
    assert_eq!(
        ["", "--by site"].map(|by| world.sh(&format!("space usage --json {by}")).json().len()),
        [2, 1]
    );
}

#[test]
fn a_space_keeps_its_policy() {
    let mut world = World::new();
    world.sh("space spaces create lab --policy best").ends(2, "earliest-start");
    assert!(
        world
            .client()
            .in_space("lab")
            .unwrap()
            .set_policy("best")
            .unwrap_err()
            .to_string()
            .contains("there are fair")
    );
    world.sh("space spaces create lab --policy random").ok();
    world.start_server(&[]);
    let policies: Vec<_> = world.client().spaces().unwrap().into_iter().map(|space| space.policy).collect();
    assert_eq!(policies, ["random", "fair"]);
}

#[test]
fn a_wide_job_keeps_its_cores_while_short_ones_fill_in() {
    let world = World::new();
    let _taker = world.taker("two", &["--cpus", "2"]);
    let note = |word| world.note("order", word);
    world.sh(&format!("space submit --time 1h --shell -- '{}; {}'", note("first"), world.gate("go"))).ok();
    world.words("order", 1);
    for (options, word) in [("--cpus 2", "wide"), ("--time 2h", "long"), ("--time 1m", "short")] {
        world.sh(&format!("space submit {options} --shell -- '{}'", note(word))).ok();
    }
    assert!(world.sh("space wait 4 && space why 2").ok().contains("two keeps room"));
    world.sh("touch go; space wait 3").ok();
    assert_eq!(world.words("order", 4), ["first", "short", "wide", "long"]);
}

#[test]
fn a_large_input_leans_to_where_it_is_quick_to_reach_and_then_to_where_it_is() {
    let world = World::new();
    let _takers = [("far", "1M"), ("near", "1G")]
        .map(|(name, rate)| world.site(name, &format!("cpus = 1\nbandwidth = '{rate}'")));
    world.write("one", noise(1, 3 << 20));
    world.write("folder/other", noise(2, 3 << 20));
    // A taker counts only while its request waits at the server.
    let run = |options: &str| {
        test_support::world::until("both wait", || {
            (world.client().info().unwrap().waiters == 2).then_some(())
        });
        world.sh(&format!("space run {options} -- true")).ok();
    };
    ["--input one", "--input folder --site far", "--input folder", "--input folder", "--input one"]
        .into_iter()
        .for_each(run);
    assert_eq!([1, 3, 4, 5].map(|batch| takers(&world, batch).remove(0)), ["near", "far", "far", "near"]);
}

#[test]
fn a_goal_gets_the_cheap_site_keeps_to_its_budget_and_can_be_changed() {
    let world = World::new();
    let _takers = [("dear", 36_000), ("cheap", 3600)]
        .map(|(name, price)| world.site(name, &format!("cpus = 2\nprice = {price}")));
    world.sh("space run --deadline 1h --probability 99% --range 1-8 -- true").ok();
    assert_eq!(
        (takers(&world, 1), &status(&world, 1)["probability"]),
        (vec!["cheap".into(); 8], &0.99.into())
    );

    world
        .sh("space submit --budget 50 --time 1m -- sleep 0.1")
        .ends(0, "the jobs cost at least 60, and the budget is 50");
    assert!(world.sh("space status 2").ok().contains("a job may cost 60 there, and 50 is left"));
    world.sh("space goal last --budget 70; space wait 2").ok();
    assert!((0.1..60.0).contains(&status(&world, 2)["cost"].as_f64().unwrap()));

    let late = world.write(
        "late.jsdl",
        jsdl::write(&space_client::JobSpec::program("true").deadline(Default::default())).to_string(),
    );
    world.sh(&format!("space submit {late}")).ends(0, "the deadline has passed");
    world
        .sh("space submit --deadline 5m --time 1m --range 1-100 -- tail -f /dev/null")
        .ends(0, "the jobs need");
    world.sh("space goal 4 --none; space cancel 4").ok();
    assert_eq!(status(&world, 4)["deadline"], Value::Null);

    for (options, words) in [
        ("--deadline 90", "such as 2h"),
        ("--probability 0.5", "give one too"),
        ("--deadline 1h --probability 1", "below 1"),
        ("--budget=-1", "between 0"),
    ] {
        world.sh(&format!("space submit {options} -- true")).ends(2, words);
    }
    let several = [1.0, 2.0].map(|budget| space_client::JobSpec::program("true").budget(budget));
    assert!(world.client().submit(several).unwrap_err().to_string().contains("submit them apart"));
    let zoned = world.sh("TZ=UTC-2 space submit --json --deadline '2099-01-31 18:00' -- true").json();
    assert_eq!(zoned[0]["deadline"], "2099-01-31T16:00:00Z");
}

#[test]
fn jobs_that_fit_nobody_do_not_keep_the_others_from_a_plan() {
    let world = World::new();
    let _taker = world.site("t", "cpus = 2\nprice = 1");
    let job = |cpus| space_client::JobSpec::program("true").cpus(cpus).budget(100.0);
    world.client().submit((2..12).map(job)).unwrap();
    world.sh("space wait 1.1 --timeout 1m").ok();
}

#[test]
#[ignore = "needs libfaketime"]
fn a_lost_taker_is_paid_neither_for_prefetched_jobs_nor_for_the_servers_absence() {
    let mut world = World::new();
    let site = Caller::new(&world, "site", "taker");
    world.sh("space submit --range 1-50 --lost-retries 0 -- true").ok();
    let offer = json!({ "resources": { "cpus": 50 }, "many_owners": true, "price": 3600 });
    let lease = site.join("gone", offer).json()["takers"][0]["jobs"][0]["lease"].take();
    let started = json!({ "takers": [{ "name": "gone", "incarnation": "gone", "number": 2, "started": [{ "lease": lease }] }] });
    site.ask("POST ~/exchange", started).is(200, "");
    let day_later = "LD_PRELOAD=$(ls /usr/lib/*/faketime/libfaketimeMT.so.1) FAKETIME=+1d FAKETIME_DONT_FAKE_MONOTONIC=1 FAKETIME_FORCE_MONOTONIC_FIX=0";
    let mut server = world.command("sh");
    world.start_server_as(server.args([
        "-c",
        &format!("{day_later} exec space-server --lease 2s \"$@\""),
        "sh",
    ]));
    world.sh("space wait 1").ends(1, "50 failed");
    let usage = world.sh("space usage --json").json().remove(0);
    assert!(usage["attempts"] == 1 && (2.0..120.0).contains(&usage["cost"].as_f64().unwrap()), "{usage}");
}

#[test]
#[ignore = "needs root and Slurm"]
fn slurms_forecast_sends_a_job_to_the_earlier_site() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let site = |name, forecast| {
        let lines = format!(
            "backend = 'slurm'\nmode = 'direct'\n{HASTY}batch.patience = '1h'\nbatch.forecast = {forecast}"
        );
        world.site(name, &lines)
    };
    let _heads = [site("real", "true"), site("told", "['echo', '10m']")];
    let start = |site: &str| {
        let batch = world.sh(&format!("space submit --site {site} --time 1m -- true")).ok();
        let seconds = status(&world, batch.trim().parse().unwrap())["finish_seconds"].as_f64();
        world.sh(&format!("space cancel {batch}")).ok();
        seconds.unwrap_or(0.0)
    };
    test_support::world::until("the command has told", || (start("told") > 500.0).then_some(()));
    let taker = |options: &str| {
        let batch = world.sh(&format!("space submit {options} -- sleep 600")).ok().trim().parse().unwrap();
        world.shows(&format!("space status {batch} --json"), r#""submitted":1"#);
        takers(&world, batch).remove(0)
    };
    assert_eq!(taker("--time 1h --cpus 4"), "real");
    world.sh("sbatch --cpus-per-task 4 --time 60 --wrap 'sleep 600'").ok();
    test_support::world::until("Slurm has told", || (start("real") > 3000.0).then_some(()));
    assert_eq!(taker(""), "told");
}
