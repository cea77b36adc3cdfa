//! Requests that follow the estimates: the width and time of a job with a range of processes, and the time of pilots.

use test_support::batch_system::{HASTY, Instance};
use test_support::world::{World, search_path, until};

fn slurm_site(mode: &str, lines: &str) -> String {
    format!("backend = 'slurm'\nmode = '{mode}'\n{HASTY}{lines}")
}

/// Leaves two of the cluster's eight cores free for ten hours.
fn occupy(world: &World) -> String {
    let id = world.sh("sbatch --parsable -o /dev/null -n 6 -t 600 --wrap 'sleep 600'").ok();
    world.shows("squeue -h -o %T", "RUNNING");
    id.trim().into()
}

/// The cores and the time limit of each of the taker's batch jobs so far.
fn requests(world: &World) -> Vec<String> {
    let all = world.sh("squeue -h -t all -S i -o '%j %C %l'").ok();
    all.lines().filter_map(|line| Some(line.strip_prefix('j')?.split_once(' ')?.1.into())).collect()
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_range_gets_the_width_that_ends_first_and_keeps_it_when_it_is_adopted() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let head = world.site("north", &slurm_site("direct", ""));
    let note = world.note("runs", "$SPACE_PROCESSES/$SPACE_CPUS");
    let submit = format!("space submit --processes 1-8 --time 1h --shell -- '{note}; {}'", world.gate("go"));
    let other = occupy(&world);
    world.sh(&submit).ok();
    assert_eq!(world.words("runs", 2), ["2/2"; 2]);
    drop(head);
    let _head = world.site("north", &slurm_site("direct", ""));
    world.sh("touch go; space wait 1").ok();
    let job = world.sh("space jobs 1 --json").json().remove(0);
    assert_eq!(job["processes"], 2);
    let charged = world.sh("space usage --json").json()[0]["core_hours"].as_f64().unwrap() * 3600.0;
    assert!((charged / job["run_seconds"].as_f64().unwrap() - 2.0).abs() < 0.01, "{charged} for {job}");

    // Now there is an estimate, which also shortens the time.
    world.sh(&format!("scancel {other}")).ok();
    until("the cluster is idle", || world.sh("squeue -h").ok().is_empty().then_some(()));
    world.sh(&format!("{submit}; space wait 2")).ok();
    assert_eq!(world.words("runs", 10)[2..], ["8/4"; 8]);

    occupy(&world);
    world.sh(&submit.replace("--time", "--at-most-once --time")).ok();
    world.shows("space why 3", "waiting for the batch system");
    assert_eq!(requests(&world), ["2 1:02:00", "8 2:00", "8 1:02:00"]);
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_job_whose_tuned_request_fails_runs_again_with_a_full_one() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let _head = world.site("north", &slurm_site("direct", ""));
    world.sh("scontrol update partitionname=main defaulttime=600").ok();
    // A job that is ended for its estimate must not pass for finished, even if it then exits with 0.
    let script = format!(
        "trap \"exit 0\" TERM; [ $SPACE_ATTEMPT = 2 ] || [ ! -e {} ] || sleep 60; echo $SPACE_ATTEMPT",
        world.path("slow").display()
    );
    let run = format!("space run --processes 1-2 --site-retries 0 --lost-retries 0 --shell -- '{script}'");
    assert_eq!(world.sh(&run).ok(), "1\n1\n");
    assert_eq!(world.sh(&format!("touch slow; {run}")).ok(), "2\n2\n");
    assert_eq!(requests(&world), ["2 10:00:00", "2 2:00", "2 10:00:00"]);

    // The queue's own time is enough for the job, but the estimate's margins exceed it.
    world.sh("rm slow; scontrol update partitionname=main defaulttime=1 maxtime=1").ok();
    assert_eq!(world.sh(&run).ok(), "1\n1\n");
    assert_eq!(requests(&world)[3..], ["2 2:00", "2 1:00"]);
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_sites_own_forecast_is_asked_and_without_an_answer_the_widest_is_taken() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let forecast = world.write("forecast", "[ -e broken ] && exit 1; [ $1 = 1 ] && echo 0s || echo 1d");
    let lines = format!("batch.forecast = ['sh', '{forecast}', '{{cpus}}']");
    let _head = world.site("north", &slurm_site("direct", &lines));
    let run = "space run --processes 1-3 --shell -- 'echo $SPACE_PROCESSES'";
    assert_eq!(world.sh(run).ok(), "1\n");
    assert_eq!(world.sh(&format!("touch broken; {run}")).ok(), "3\n3\n3\n");
}

#[test]
fn a_taker_without_a_batch_system_reports_the_width_too() {
    let world = World::new();
    let _taker = world.site("lab", "cpus = 3\nlauncher = ['env']");
    world.sh("space run --processes 1-8 -- true && space run --processes 2 -- true").ok();
    let processes = |batch| world.sh(&format!("space jobs {batch} --json")).json()[0]["processes"].as_u64();
    assert_eq!([processes(1), processes(2)], [Some(3), None]);
}

#[test]
#[ignore = "needs root and Slurm"]
fn pilots_get_the_time_and_the_cores_that_their_jobs_are_expected_to_need() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    world.write("wrong.site", slurm_site("pilot", "pilots.max_time = '1m'"));
    assert!(world.sh("job-taker --config wrong.site").stderr.contains("max_time in [pilots] is below time"));
    let lines = "pilots = { max_count = 1, min_time = '2m', max_time = '10h', idle = '1s' }";
    let _head = world.site("north", &slurm_site("pilot", lines));
    let sweep = "--range 1-20 -- echo x";
    for jobs in [sweep, sweep, "--at-most-once -- echo x", "--time 3h -- true"] {
        world.sh(&format!("space run {jobs}")).ok();
        until("the pilot has left", || world.sh("squeue -h").ok().is_empty().then_some(()));
    }
    assert_eq!(requests(&world), ["4 1:00:00", "1 2:00", "1 1:00:00", "1 3:04:00"]);
}

const BRIEF_PILOTS: &str = "pilots = { max_count = 1, time = '20s', max_time = '10m' }";

#[test]
#[ignore = "needs root and Slurm"]
fn a_pilot_gets_more_time_for_a_job_that_needs_it() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let _head = world.site("north", &slurm_site("pilot", BRIEF_PILOTS));
    // The pilot would stop after 10 s, and the job may not run again.
    world.sh("space run --at-most-once -- sleep 24").ok();
    assert_eq!(requests(&world).len(), 1);
    assert!(world.read("north.log").contains("a pilot has got more time"));
}

#[test]
#[ignore = "needs root, Slurm, and the accounts that .ci/run creates"]
fn when_slurm_refuses_more_time_the_next_pilot_is_longer() {
    let slurm = Instance::start("slurm-up");
    let mut world = slurm.world(&[]);
    // The taker asks as an ordinary user.
    let scontrol = "#!/bin/sh\nexec setpriv --reuid jobspace-a --regid jobspace-a --clear-groups /usr/bin/scontrol \"$@\"\n";
    world.write("bin/scontrol", scontrol);
    world.sh("chmod +x bin/scontrol").ok();
    world.env.push(("PATH".into(), format!("{}:{}", world.path("bin").display(), search_path())));
    let _head = world.site("north", &slurm_site("pilot", BRIEF_PILOTS));
    assert_eq!(world.sh("space run --shell -- 'sleep 12; echo $SPACE_ATTEMPT'").ok(), "2\n");
    assert_eq!(requests(&world).len(), 2);
    assert!(world.read("north.log").contains("so the next will be longer"));
}
