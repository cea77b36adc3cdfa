//! A batch system that misbehaves. It is a mock, whose jobs are real.

use std::path::PathBuf;
use test_support::batch_system::HASTY;
use test_support::world::{Process, REPOSITORY, World, search_path, until};

pub fn mocked() -> World {
    let mut world = World::with_server(&["--lease", "6s"]);
    world.write("mock/calls", "");
    world.sh(&format!("mkdir bin; for name in sbatch squeue scancel sacct scontrol run; do ln -s {REPOSITORY}/tests/clusters/mock-slurm bin/$name; done")).ok();
    let [mock, bin, home] = ["mock", "bin", ""].map(|name| world.path(name).display().to_string());
    world.env = vec![
        ("MOCK".into(), mock),
        ("PATH".into(), format!("{bin}:{}", search_path())),
        ("HOME".into(), home),
    ];
    world
}

fn head(world: &World, mode: &str, lines: &str) -> Process {
    world.site("head", &format!("backend = 'slurm'\nmode = '{mode}'\n{HASTY}{lines}"))
}

fn calls(world: &World, command: &str) -> usize {
    world.read("mock/calls").lines().filter(|line| line.starts_with(command)).count()
}

/// Submits a job that notes its start in `runs`, waits for the file `go`, and prints a word.
fn submit_gated(world: &World, options: &str) {
    world
        .sh(&format!(
            "space submit {options} --shell -- 'echo early; {}; {}; echo late'",
            world.note("runs", "x"),
            world.gate("go")
        ))
        .ok();
}

fn no_batch_job_is_left(world: &World) {
    until("the queue is empty", || {
        (!["PENDING", "RUNNING"].iter().any(|state| world.sh("squeue").stdout.contains(state))).then_some(())
    });
}

#[test]
fn pilots_and_batch_jobs_run_in_the_active_environment() {
    for mode in ["pilot", "direct"] {
        let world = mocked();
        let _head = head(&world, mode, "");
        world.write("venv/pyvenv.cfg", "");
        let ran = world.sh("VIRTUAL_ENV=$PWD/venv space run --shell -- 'echo ${VIRTUAL_ENV##*/}'");
        assert_eq!(ran.ok(), "venv\n", "{mode}");
    }
}

#[test]
fn a_submission_that_failed_but_made_its_job_is_adopted() {
    let world = mocked();
    let failure = "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1";
    world.write("mock/sbatch.hook", format!("rm $MOCK/sbatch.hook; accept \"$@\"; {failure}"));
    let _head = head(&world, "direct", "");
    submit_gated(&world, "");
    world.shows("space status 1 --json", r#""running":1"#);
    world.write("go", "");
    world.sh("space wait 1").ok();
    assert_eq!((calls(&world, "sbatch"), world.words("runs", 1).len()), (1, 1));

    // This time its job shows only after the taker has looked for it, and submitted again.
    world.write(
        "mock/sbatch.hook",
        format!("echo 'rm $MOCK/sbatch.hook; accept \"$@\"' >$MOCK/sbatch.hook; {failure}"),
    );
    submit_gated(&world, "");
    world.sh("space wait 2").ok();
    no_batch_job_is_left(&world);
    assert_eq!((world.read("mock/last").trim(), world.words("runs", 2).len()), ("3", 2));
}

#[test]
fn queries_that_fail_or_hang_decide_nothing() {
    let world = mocked();
    let _head = head(&world, "direct", "batch.timeout = '4s'");
    submit_gated(&world, "--lost-retries 0");
    world.words("runs", 1);
    for (hook, polls) in [
        ("echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 1", 7),
        ("echo garbage; exit", 7),
        ("sleep 600", 2),
    ] {
        let before = calls(&world, "squeue");
        for name in ["squeue", "sacct"] {
            world.write(&format!("mock/{name}.hook"), hook);
        }
        until("it has asked again", || (calls(&world, "squeue") >= before + polls).then_some(()));
    }
    world.sh("rm mock/*.hook; touch go").ok();
    assert_eq!(world.sh("space wait 1 >&2 && space cat 1").ok(), "early\nlate\n");
    assert_eq!((calls(&world, "sbatch"), world.words("runs", 1).len()), (1, 1));
    assert!(world.read("head.log").contains("squeue timed out after 4s"));
}

#[test]
fn a_batch_job_that_vanishes_is_lost_and_frees_its_place() {
    let world = mocked();
    world.write("mock/sbatch.hook", "rm $MOCK/sbatch.hook; echo 77; exit");
    let _head = head(&world, "direct", "batch.max_jobs = 1");
    assert_eq!(world.sh("space run --range 1-3 -- echo {}").ok(), "1\n2\n3\n");
    assert!(world.sh("space why 1.1").ok().contains("batch job 77 is no longer known"));
}

#[test]
fn a_job_that_the_batch_system_requeues_never_runs_twice_at_once() {
    for state in ["PREEMPTED", "NODE_FAIL"] {
        let world = mocked();
        let _head = head(&world, "direct", "");
        world
            .sh(&format!(
                "space submit --shell -- '{}; trap \"{}; exit 1\" TERM; [ $SPACE_ATTEMPT = 2 ] || sleep 600'",
                world.note("runs", "start"),
                world.note("runs", "end")
            ))
            .ok();
        world.words("runs", 1);
        assert!(world.read("mock/calls").contains("--no-requeue"));
        // It requeues all the same.
        world.sh(&format!("echo {state} >mock/1.state; kill $(cat mock/1.pid); while [ -e mock/1.pid ]; do sleep 0.01; done; run 1; true")).ok();
        world.sh("space wait 1").ok();
        assert_eq!(world.words("runs", 3), ["start", "end", "start"]);
    }
}

#[test]
fn a_job_that_is_killed_at_a_limit_fails_by_that_limit() {
    for (state, cause) in [("TIMEOUT", "time limit"), ("OUT_OF_MEMORY", "memory limit")] {
        let world = mocked();
        let _head = head(&world, "direct", "");
        submit_gated(&world, "--retries 1 --retry-delay 10ms");
        for id in 1..=2 {
            world.words("runs", id);
            world.shows("cat jobspace-work/*/j*/mailbox/streams/1.stdout", "early");
            world.sh(&format!("echo {state} >mock/{id}.state; kill -9 $(cat mock/{id}.pid)")).ok();
        }
        world.sh("space wait 1").ends(1, "");
        assert_eq!(
            world
                .sh("space why 1.1")
                .ok()
                .matches(&format!("passed the batch system's {cause}"))
                .count()
                .min(2),
            2
        );
        assert_eq!(world.sh("space cat 1.1").stdout, "early\n");
    }
}

#[test]
fn a_submit_limit_costs_no_retry_and_a_refusal_shows_its_message() {
    let world = mocked();
    let hook = r#"
        case $* in *nowhere*) echo 'sbatch: error: invalid partition specified: nowhere' >&2; exit 1 ;; esac
        if [ $(cat $MOCK/*.state 2>/dev/null | grep -c -e PENDING -e RUNNING) -ge 5 ]; then
            echo x >>$MOCK/refusals; echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1
        fi"#;
    world.write("mock/sbatch.hook", hook);
    let _head = head(&world, "direct", "batch.tags.odd = ['--partition=nowhere']");
    submit_gated(&world, "--range 1-50 --site-retries 0 --lost-retries 0");
    world.sh("space submit --tag odd --priority 1 -- true").ok();
    world.shows("space takers", "QOSMaxSubmitJobPerUserLimit");
    world.write("go", "");
    world.sh("space wait 1").ok();
    world.sh("space wait 2").ends(1, "");
    assert!(world.sh("space why 2").ok().contains("invalid partition specified: nowhere"));
    assert_eq!(world.words("runs", 50).len(), 50);
    assert!(world.words("mock/refusals", 1).len() < 50, "it does not back off");
}

#[test]
fn the_queue_is_capped_and_a_stuck_job_goes_to_a_taker_that_is_free() {
    let world = mocked();
    world.write("mock/hold", "");
    let _head = head(&world, "direct", "batch.max_queued = 3\nbatch.patience = '1s'");
    world.sh("space submit --range 1-5 --at-most-once -- true; space submit --site head -- true").ok();
    let polls = until("three are queued", || (calls(&world, "sbatch") == 3).then(|| calls(&world, "squeue")));
    until("its patience has run out", || (calls(&world, "squeue") > polls + 8).then_some(()));
    assert_eq!((calls(&world, "sbatch"), calls(&world, "scancel")), (3, 0));
    assert!(world.sh("space tuple read '<Job><JobID>1.1</JobID></Job>'").ok().contains("<ServerJobID>"));
    let _laptop = world.taker("laptop", &["--cpus", "1"]);
    world.sh("space wait 1").ok();
    assert!(
        world
            .sh("space jobs 1 --json")
            .json()
            .iter()
            .all(|job| job["taker"] == "laptop" && job["attempts"] == 1)
    );
    until("only the job for this site is queued", || {
        (world.sh("squeue").ok().matches("PENDING").count() == 1).then_some(())
    });
}

#[test]
fn calls_keep_within_their_budget() {
    let world = mocked();
    world.write("mock/hold", "");
    let _head = world
        .site("head", "backend = 'slurm'\nmode = 'direct'\nbatch = { calls_per_minute = 4, poll = '10ms' }");
    let began = std::time::Instant::now();
    world.sh("space submit --range 1-10 -- true").ok();
    until("the budget is spent", || (calls(&world, "") >= 4).then_some(()));
    world.sh("space wait 1 --timeout 2s").ends(4, "");
    assert!(calls(&world, "") <= 4 * (1 + (began.elapsed().as_secs() as usize + 30) / 60));
}

#[test]
fn pilots_that_fail_are_tried_ever_more_seldom_and_say_why() {
    let world = mocked();
    world.write(
        "mock/sbatch.hook",
        "date +%s >>$MOCK/tries; echo 'sbatch: error: Invalid account' >&2; exit 1",
    );
    let _head = head(&world, "pilot", "");
    world.sh("space submit -- true").ok();
    world.shows("space why 1", "Invalid account");
    let tries: Vec<u64> = world.words("mock/tries", 3).iter().map(|time| time.parse().unwrap()).collect();
    assert!(tries[1] - tries[0] >= 2 && tries[2] - tries[1] >= 4, "{tries:?}");
    world.sh("rm mock/sbatch.hook; space wait 1").ok();
    until("the complaint is gone", || (!world.sh("space takers").ok().contains("Invalid")).then_some(()));
}

#[test]
fn a_pilot_that_nobody_needs_is_cancelled() {
    let world = mocked();
    world.write("mock/hold", "");
    let _head = head(&world, "pilot", "pilots.max_count = 2");
    world.sh("space submit --range 1-100 -- true").ok();
    until("two pilots wait", || (world.sh("squeue").ok().matches("PENDING").count() == 2).then_some(()));
    world.sh("space cancel 1").ok();
    no_batch_job_is_left(&world);
    assert_eq!(calls(&world, "sbatch"), 2);
}

#[test]
fn a_number_that_a_wrapper_prints_is_not_cancelled() {
    let world = mocked();
    world.sh("touch mock/hold; echo PENDING >mock/500.state; echo another >mock/500.name").ok();
    world.write("mock/sbatch.hook", "accept \"$@\"; echo $id; echo 500; exit");
    let _head = head(&world, "direct", "");
    world.sh("space submit -- true").ok();
    world.shows("space tuple read", "<ServerJobID>");
    world.sh("space cancel 1").ok();
    world.shows("squeue", "1|CANCELLED");
    assert_eq!(world.read("mock/500.state"), "PENDING\n");
}

#[test]
fn a_reason_that_we_do_not_know_is_shown() {
    for mode in ["direct", "pilot"] {
        let world = mocked();
        world.sh("touch mock/hold; echo WaitingForTheTide >mock/reason").ok();
        let _head = head(&world, mode, "");
        world.sh("space submit --range 1-2 -- true").ok();
        for line in ["space why 1", "space why 1.2", "space takers"] {
            world.shows(line, "WaitingForTheTide");
        }
        assert!(!world.sh("space status 1").ok().contains("cannot start"));
    }
}

#[test]
fn a_limit_without_a_name_is_told_from_a_full_queue_by_asking() {
    let world = mocked();
    let hook = r#"case $* in *--cpus-per-task=[34]*)
        echo "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)" >&2; exit 1
    esac"#;
    world.write("mock/sbatch.hook", hook);
    world.write("mock/dry-run.hook", hook);
    let _head = head(&world, "direct", "");
    world.sh("space run --cpus 3 --site-retries 0 -- true").ends(1, "QOS policy");
}

#[test]
fn a_pilot_that_cannot_run_its_jobs_says_why() {
    let world = mocked();
    let _head = head(&world, "pilot", "pilots.idle = '1s'");
    let mut spec = space_client::JobSpec::program("true");
    spec.requires.disk = Some(1 << 60);
    world.write("vast.jsdl", space_model::jsdl::write(&spec).to_string());
    world.sh("space submit vast.jsdl").ok();
    for line in ["space why 1", "space takers"] {
        assert!(world.shows(line, "ran no job").contains("free disk"));
    }
    world.sh("space cancel 1").ok();
    assert!(!world.sh("space takers").ok().contains("ran no job"));
}

#[test]
fn a_head_node_that_dies_as_it_clears_a_jobs_folder_loses_no_output() {
    let world = mocked();
    let first = head(&world, "direct", "");
    world
        .sh(&format!("space submit --shell -- 'seq 3000 | xargs touch; {}'", world.note("folder", "$PWD")))
        .ok();
    let folder = world.words("folder", 1).remove(0);
    until("its files go", || (std::fs::read_dir(&folder).map_or(0, Iterator::count) < 3000).then_some(()));
    drop(first);
    let _head = head(&world, "direct", "");
    assert_eq!(
        world.sh("space wait 1 && space fetch 1 --into got && ls got/1 | grep -c '[0-9]'").ok(),
        "3000\n"
    );
}

#[test]
fn a_pilot_that_is_refused_holds_up_no_other_kind() {
    let world = mocked();
    world.write("mock/sbatch.hook", "case $* in *nowhere*) echo 'invalid partition' >&2; exit 1 ;; esac");
    let _head = head(
        &world,
        "pilot",
        "pilots = { max_count = 1, idle = '1s' }\nbatch.tags.odd = ['--partition=nowhere']",
    );
    world.sh("space submit --tag odd -- true").ok();
    world.shows("space why 1", "invalid partition");
    world.sh("space wait $(space submit -- true) --timeout 100s").ok();
}

#[test]
fn one_quick_job_does_not_keep_the_long_ones_on_one_core() {
    let world = mocked();
    let _head = head(&world, "pilot", "pilots.idle = '100s'");
    world.sh("space run -- true").ok();
    world
        .sh(&format!(
            "space submit --range 1-21 --shell -- '[ {{}} = 1 ] && exit; {}; {}'",
            world.note("runs", "x"),
            world.gate("go")
        ))
        .ok();
    world.words("runs", 3);
    world.sh("touch go; space wait 2; space takers stop head").ok();
    no_batch_job_is_left(&world);
}

#[test]
fn a_pilot_keeps_out_of_its_head_nodes_files() {
    let world = mocked();
    world.enrol("lab", "--role user");
    let site = world.write("site", format!("backend = 'slurm'\nmode = 'pilot'\npilots.idle = '2s'\n{HASTY}"));
    let _head = world.taker("head", &["--access", "lab.toml", "--config", &site]);
    for file in ["$PWD/lab.toml", "$PWD/site", "$(echo $PWD/jobspace-work/job-taker-site-*/lock)"] {
        world
            .sh_as("lab", &format!("space run --site-retries 0 --input file://{file} -- true"))
            .ends(1, "the taker's own");
    }
}

#[test]
fn a_stuck_job_calls_for_a_pilot_elsewhere_and_moves_once_that_has_started() {
    let world = mocked();
    world.write(
        "mock/sbatch.hook",
        "case $* in *down*) touch $MOCK/hold; accept \"$@\"; wait; rm $MOCK/hold; echo $id; exit ;; esac",
    );
    let _head = head(&world, "direct", "batch.queue = 'down'\nbatch.patience = '1s'");
    world.sh("space submit -- true").ok();
    world.shows("space tuple read", "<ServerJobID>");
    let _south =
        world.site("south", &format!("backend = 'slurm'\nmode = 'pilot'\npilots.idle = '5s'\n{HASTY}"));
    world.sh("space wait 1 --timeout 100s").ok();
    assert!(world.sh("space jobs 1 --json").json()[0]["taker"].as_str().unwrap().starts_with("south."));
}

#[test]
fn the_sites_policy_holds_for_batch_jobs() {
    let world = mocked();
    world.sh("echo PENDING >mock/900.state; echo another >mock/900.name").ok();
    let plugin = format!(
        r#"["sh", "-c", "{}; if grep -q 'waiting.:0'; then echo all; fi"]"#,
        world.note("asked", "x")
    );
    let _head = head(
        &world,
        "direct",
        &format!(
            "plugin = {plugin}\nprologue = 'export WORD=loaded'\nepilogue = 'exit 7'\nlog_format = 'json'"
        ),
    );
    world.sh("space submit --shell -- 'echo $WORD'").ok();
    world.words("asked", 2);
    assert_eq!(calls(&world, "sbatch"), 0);
    assert_eq!(
        world.sh("rm mock/900.state; space wait 1 --timeout 100s >&2 && space cat 1").ok(),
        "loaded\n"
    );
    assert!(world.read("head.log").lines().any(|line| line.starts_with('{') && line.contains("epilogue")));
}

#[test]
fn a_deadline_takes_its_jobs_out_of_a_cheap_queue_that_is_stuck() {
    let world = mocked();
    world.write("mock/hold", "");
    let _takers =
        [head(&world, "direct", "price = 1\nbatch.patience = '1s'"), world.site("dear", "price = 5")];
    world.sh("space submit --range 1-3 --time 1s --deadline 12s -- true; space wait 1 --timeout 100s").ok();
    assert!(calls(&world, "sbatch") > 0);
}

/// A record that says only that it has format 99, in MessagePack.
const NEWER: &[u8] = b"\x81\xa6format\x63";

/// Submits a job whose batch job waits until the test says `run 1`, and returns its mailbox.
fn submit_held(world: &World, options: &str) -> PathBuf {
    world.write("mock/hold", "");
    world.sh(&format!("space submit {options} -- echo ran")).ok();
    world.shows("space tuple read", "<ServerJobID>");
    world.read("mock/1.folder").trim().into()
}

#[test]
fn a_batch_job_with_a_newer_brief_starts_nothing_and_says_why() {
    let world = mocked();
    let _head = head(&world, "direct", "");
    std::fs::write(submit_held(&world, "--site-retries 0").join("brief"), NEWER).unwrap();
    world.sh("run 1; space wait 1").ends(1, "");
    let job = world.sh("space jobs 1 --json").stdout;
    assert!(job.contains("before its job began") && job.contains("its brief has format 99"), "{job}");
}

#[test]
fn a_head_node_leaves_what_a_newer_one_has_stored_to_that() {
    let world = mocked();
    let first = head(&world, "direct", "");
    let mailbox = submit_held(&world, "");
    drop(first);
    let [record, format] = ["../record", "../../format"].map(|name| mailbox.join(name));
    for (file, newer) in [(record, NEWER), (format, &b"99\n"[..])] {
        let ours = std::fs::read(&file).unwrap();
        std::fs::write(&file, newer).unwrap();
        world.sh("job-taker --name head --config head.site").ends(2, "has format 99");
        assert_eq!((std::fs::read(&file).unwrap(), calls(&world, "scancel")), (newer.to_vec(), 0));
        std::fs::write(&file, ours).unwrap();
    }
    world.sh("rm mock/hold; run 1").ok();
    let _head = head(&world, "direct", "");
    assert_eq!(world.sh("space wait 1 >&2 && space cat 1").ok(), "ran\n");
}

#[test]
fn a_filter_in_the_users_profile_hides_no_batch_job() {
    let mut world = mocked();
    world.env.push(("SQUEUE_PARTITION".into(), "other".into()));
    world.write("mock/squeue.hook", "echo ${SQUEUE_PARTITION:-all} >>$MOCK/listed");
    let _head = head(&world, "direct", "");
    submit_held(&world, "");
    assert_eq!(world.words("mock/listed", 1)[0], "all");
}

#[test]
fn an_outcome_that_cannot_be_written_for_a_while_is_not_lost() {
    let world = mocked();
    let _head = head(&world, "direct", "");
    submit_gated(&world, "--lost-retries 0 --site-retries 0");
    world.words("runs", 1);
    let mailbox = world.read("mock/1.folder").trim().to_owned();
    world.sh(&format!("mkdir {mailbox}/outcome && touch go")).ok();
    world.shows(&format!("cat {mailbox}/log"), "trying again");
    world.sh(&format!("rmdir {mailbox}/outcome")).ok();
    assert_eq!(world.sh("space wait 1 >&2 && space cat 1").ok(), "early\nlate\n");
}

#[test]
fn a_head_node_adopts_a_job_whose_record_is_larger_than_a_job_may_write() {
    let world = mocked();
    let first = head(&world, "direct", "");
    let record = submit_held(&world, "--lost-retries 0 --site-retries 0").join("../record");
    drop(first);
    // One more key in its map, with 65 MiB.
    let mut bytes = std::fs::read(&record).unwrap();
    bytes[0] += 1;
    std::fs::write(record, [&bytes[..], b"\xa1x\xc6\x04\x10\0\0", &vec![0; 65 << 20]].concat()).unwrap();
    let _second = head(&world, "direct", "");
    assert_eq!(world.sh("run 1; space wait 1 >&2 && space cat 1").ok(), "ran\n");
}
