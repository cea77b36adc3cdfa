//! `space simulate`.

use serde_json::Value;
use space_model::xml::Document;
use test_support::world::{REPOSITORY, World};

/// Submit time, run time and CPUs.
fn trace(jobs: &[(i64, i64, i64)]) -> String {
    let line = |(submit, run, cpus): &(i64, i64, i64)| {
        format!("1 {submit} -1 {run} {cpus} -1 -1 -1 -1 -1 1 7 -1 -1 1 -1 -1 -1\n")
    };
    format!("; UnixStartTime: 5000\n{}", jobs.iter().map(line).collect::<String>())
}

fn figures(world: &World, arguments: &str, keys: &[&str]) -> Vec<f64> {
    let all: Vec<Value> = world.sh(&format!("space simulate --json {arguments}")).ends(0, "").json();
    all.iter().flat_map(|policy| keys.iter().map(|key| policy[key].as_f64().unwrap())).collect()
}

const HEADLINE: [&str; 2] = ["makespan_seconds", "mean_wait_seconds"];

#[test]
fn a_small_trace_gives_the_figures_that_can_be_worked_out() {
    let world = World::without_server();
    world.write(
        "t.swf",
        trace(&[(10, 100, 2), (10, 40, 1), (20, 30, 1), (30, 20, 2), (40, -1, 1), (50, 1, 9)]),
    );
    // The third job starts on the small site at 50, and the fourth on the large one at 110.
    let keys =
        [&HEADLINE[..], &["max_wait_seconds", "utilisation", "mean_slowdown", "wide_mean_wait_seconds"]]
            .concat();
    let worked_out = [120.0, 27.5, 80.0, 310.0 / 360.0, 2.25, 40.0];
    assert_eq!(figures(&world, "t.swf --sites 2,1 --wide 2 --policy earliest-start", &keys), worked_out);
    world.write("sites", "# name, CPUs and speed\r\nlarge 2 2\r\nsmall 1\r\n");
    assert_eq!(
        figures(&world, "t.swf --sites sites --policy earliest-start --density 10", &HEADLINE),
        [70.0, 21.75]
    );

    world.write(
        "machines",
        "0\tlarge\t4000\t1\tXeon\tlinux\tp\t1\t2\n1\tsmall\t1000\t1\tXeon\tlinux\tp\t1\t1\n",
    );
    assert_eq!(
        figures(&world, "t.swf --sites machines --clock-speeds --policy earliest-start", &HEADLINE[..1]),
        [120.0]
    );

    // The first job is cut off at 60, and runs again from 70 on.
    world.write("one.swf", trace(&[(10, 100, 2)]));
    world.write("outages", "5060 site1 10 1\n5065 site1 2 1\n");
    let keys = ["makespan_seconds", "killed"];
    assert_eq!(figures(&world, "one.swf --sites 2 --outages outages", &keys), [160.0, 1.0].repeat(3));

    let ran = world
        .sh("gzip <t.swf | space simulate - --sites 2,1 --svg load.svg")
        .ends(0, "more CPUs than any site: 1 job");
    assert!(
        ran.stdout.lines().count() == 4 && ran.stderr.contains("no run time or no CPUs: 1 job"),
        "{ran:?}"
    );
    let chart = Document::read(world.read("load.svg").as_bytes()).unwrap();
    assert_eq!(chart.root().children.iter().filter(|panel| panel.child("polygon").is_some()).count(), 3);
}

#[test]
fn expressions_choose_among_the_sites() {
    let world = World::without_server();
    world.write("t.swf", trace(&[(0, 100, 1), (1, 100, 1)]));
    world.write("sites", "slow 4 1\nfast 1 2\n");
    for (option, makespan) in [
        ("--require 'speed > 1'", 100.0),
        ("--rank cpus", 101.0),
        ("--rank cpus --require 'cpus > 1 and load < 1'", 200.0),
    ] {
        assert_eq!(
            figures(&world, &format!("t.swf --sites sites --policy fair {option}"), &HEADLINE[..1]),
            [makespan]
        );
    }
    world.sh("space simulate t.swf --sites sites --rank free_disk").ends(2, "no free_disk");
}

#[test]
fn a_malformed_line_is_named_by_its_number() {
    let world = World::without_server();
    let good = trace(&[(0, 1, 1)]);
    world.write("t.swf", &good);
    for (text, options, words) in [
        (
            format!("{good}\n1 2 3\n"),
            "bad --sites 1",
            "bad, line 4: a job has 18 columns, and this line has 3",
        ),
        (good.replace(" 7 ", " ann "), "bad --sites 1", "line 2: the user is \"ann\""),
        (good.replace('\n', "\r\n") + "x\r\n", "bad --sites 1", "line 3"),
        (trace(&[(0, i64::MAX, 1)]), "bad --sites 1", "line 2: the run time"),
        (String::new(), "bad --sites 1", "has no job"),
        ("a 1\na 2".into(), "t.swf --sites bad", "line 2: an earlier site"),
        (String::new(), "t.swf --sites 1,0", "site 2"),
        ("0 north 1".into(), "t.swf --sites 1 --outages bad", "line 1: no site is named"),
        ("10 site1 1".into(), "t.swf --sites 1 --outages bad", "add --epoch 0"),
        (String::new(), "t.swf --sites '8 16'", "as in 8,16"),
        ("1230768000 site1 1".into(), "t.swf --sites 1 --outages bad", "--epoch"),
    ] {
        world.write("bad", text);
        world.sh(&format!("space simulate {options}")).ends(2, words);
    }
}

/// The makespan in days and the mean wait in hours. We thank the Czech National Grid Infrastructure
/// MetaCentrum for this workload log, which Dalibor Klusáček has made public.
fn metacentrum(policy: &str) -> (f64, f64) {
    let traces = format!("{REPOSITORY}/../shared/traces");
    let arguments = format!(
        "{traces}/METACENTRUM-2009-2.swf.gz --sites {traces}/metacentrum.mwf.machines --policy {policy}"
    );
    let figures = figures(&World::without_server(), &arguments, &HEADLINE);
    ((figures[0] / 864.0).round() / 100.0, (figures[1] / 3.6).round() / 1000.0)
}

#[test]
#[ignore = "needs ../shared"]
fn earliest_start_matches_an_independent_script_on_a_real_trace() {
    assert_eq!(metacentrum("earliest-start"), (197.85, 0.409));
}

#[test]
#[ignore = "needs ../shared"]
fn the_default_policy_reaches_the_lower_bound_on_a_real_trace() {
    let (days, hours) = metacentrum("fair");
    assert!(days == 197.85 && hours <= 0.45, "{days} days, {hours} hours");
}

#[test]
fn backfilling_sites_go_by_time_limits_and_tune_ranges() {
    let world = World::without_server();
    // Submit time, run time, CPUs, time limit and executable.
    let line = |(submit, run, cpus, limit, program): (u64, u64, u64, u64, u64)| {
        format!("1 {submit} -1 {run} {cpus} -1 -1 -1 {limit} -1 1 7 -1 {program} 1 -1 -1 -1\n")
    };
    let runs = |jobs: &[_], options: &str| {
        world.write("t.swf", jobs.iter().copied().map(line).collect::<String>());
        world
            .sh(&format!("space simulate t.swf --sites 8 --policy earliest-start --runs runs {options}"))
            .ok();
        world.sh("tail -n +2 runs | cut -d, -f3-5 | xargs").ok()
    };
    // The third job would be over in time, but its limit does not say so.
    let jobs = [(0, 600, 6, 600, 1), (1, 60, 8, 60, 1), (2, 10, 2, 900, 1), (3, 10, 2, 60, 1)];
    assert_eq!(runs(&jobs, "--mode backfill"), "0,600,6 600,660,8 660,670,2 3,13,2\n");
    assert_eq!(runs(&jobs, "--mode direct"), "0,600,6 600,660,8 660,670,2 660,670,2\n");

    // The last job takes far longer than its estimate, so it is ended and runs again with all cores.
    world.write("ranges", "2 1-8 0");
    let jobs = [(0, 600, 6, 600, 1), (1, 10, 8, 600, 2), (100, 100, 8, 600, 2)];
    assert_eq!(runs(&jobs, "--mode backfill --ranges ranges"), "0,600,6 1,41,2 600,700,8\n");
    assert_eq!(runs(&jobs, "--mode pilot --ranges ranges"), "0,600,6 600,610,8 610,710,8\n");
    for (text, words) in [
        ("2 8-1 0", "line 1"),
        ("2 1-8 2", "between 0 and 1"),
        ("2 1-8", "EXECUTABLE LEAST-MOST SERIAL"),
        ("3 1-8 0", "names no executable"),
    ] {
        world.write("ranges", text);
        world.sh("space simulate t.swf --sites 8 --ranges ranges").ends(2, words);
    }
}
