//! What happens to a job's processes.

use rustix::process::Signal;
use space_client::{Id, JobSpec, Outcome, Status};
use std::process::Stdio;
use test_support::world::{Ran, World, is_alive, until};

/// Starts sleepers that hide in every way, records their pids in the file `pids`, and goes on with `then`.
fn family(world: &World, then: &str) -> JobSpec {
    let sleeper = format!("sh -c 'echo $$ >>{}; exec sleep 600'", world.path("pids").display());
    let recorded = format!(
        "until [ $(cat {} 2>/dev/null | wc -l) = 4 ]; do sleep 0.01; done",
        world.path("pids").display()
    );
    JobSpec::shell(format!(
        "{sleeper} & (trap '' TERM; exec {sleeper}) & (setsid {sleeper} &); (setsid env -i {sleeper} &); {recorded}; echo begun; {then}"
    ))
}

fn assert_gone(pids: &[String]) {
    assert_eq!(pids.iter().filter(|pid| is_alive(pid)).collect::<Vec<_>>(), Vec::<&String>::new());
}

#[test]
fn cancel_ends_the_whole_tree_and_frees_the_slot() {
    let world = World::new();
    let (_taker, client) = (
        world.taker("t", &["--cpus", "1", "--config", &world.write("site", "grace = '300ms'")]),
        world.client(),
    );
    client
        .submit([
            family(&world, &format!("echo >{}; wait", world.path("waiting").display())),
            JobSpec::program("true"),
        ])
        .unwrap();
    until("the job waits", || world.path("waiting").exists().then_some(()));
    world.space(&["cancel", "1.1"]).ends(0, "1 job cancelled");
    assert_eq!(client.job(Id::Job(1, 1)).unwrap().outcome, Some(Outcome::Cancelled));
    world.space(&["wait", "1.2"]).ok();
    assert_gone(&world.words("pids", 4));
    assert_eq!(world.space(&["cat", "1.1"]).ends(1, "did not succeed").stdout, "begun\n");
}

#[test]
fn nothing_outlives_a_job_or_its_time_limit() {
    for (then, limit, reason) in [("true", 600, None), ("wait", 2, Some("passed its time limit of 2s"))] {
        let world = World::new();
        let (_taker, client) =
            (world.taker("t", &["--config", &world.write("site", "grace = '300ms'")]), world.client());
        client
            .wait(
                client
                    .submit([family(&world, then).time(std::time::Duration::from_secs(limit))])
                    .unwrap()
                    .batch,
            )
            .unwrap();
        assert_eq!(client.job(Id::Job(1, 1)).unwrap().reason.as_deref(), reason);
        assert_gone(&world.words("pids", 0));
        until("only the taker's own folder is left", || (world.temporary().len() == 1).then_some(()));
    }
}

#[test]
fn a_killed_taker_leaves_nothing_and_its_job_runs_again() {
    let world = World::with_server(&["--lease", "2s"]);
    let (taker, client) = (world.taker("first", &[]), world.client());
    client.submit([family(&world, "touch litter; wait")]).unwrap();
    let pids = world.words("pids", 4);
    drop(taker);
    until("all is gone", || {
        (world.temporary().is_empty() && !pids.iter().any(|pid| is_alive(pid))).then_some(())
    });
    world
        .space(&["tuple", "read", "--wait", "2m", "<Job><Status>NEW</Status><Attempts>1</Attempts></Job>"])
        .ok();
}

#[test]
fn the_first_signal_drains_and_the_second_gives_back() {
    let world = World::new();
    let (mut taker, client) = (world.taker("t", &["--cpus", "2"]), world.client());
    let gated =
        |gate| JobSpec::shell(format!("echo $$ >>{}; {}", world.path("pids").display(), world.gate(gate)));
    client.submit([gated("go"), gated("never"), gated("never")]).unwrap();
    let pids = world.words("pids", 2);
    taker.signal(Signal::TERM);
    until("it drains", || world.space(&["takers"]).ok().contains("draining").then_some(()));
    world.write("go", "");
    world.space(&["wait", "1.1"]).ok();
    assert_eq!(
        [2, 3].map(|index| client.job(Id::Job(1, index)).unwrap().status),
        [Status::Submitted, Status::New]
    );
    taker.signal(Signal::INT);
    assert_eq!(taker.exit_code(), Some(0));
    assert_gone(&pids);
    assert_eq!((client.status(1).unwrap().new, client.takers().unwrap().len()), (2, 0));
}

#[test]
fn signals_and_exit_codes_are_told_apart() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world
        .space(&["submit", "--commands", &world.write("commands", "kill -SEGV $$\nkill -KILL $$\nexit 139")])
        .ok();
    world.space(&["wait", "1"]).ends(1, "3 failed");
    let jobs: Vec<_> = world
        .client()
        .jobs(&Default::default())
        .map(Result::unwrap)
        .map(|job| (job.signal, job.exit_code))
        .collect();
    assert_eq!(jobs, [(Some(11), None), (Some(9), None), (None, Some(139))]);
    let status = world.space(&["status", "1"]).ok();
    assert!(["SIGSEGV", "SIGKILL", "code 139"].iter().all(|words| status.contains(words)), "{status}");
}

#[test]
fn a_program_that_cannot_start_says_why() {
    let world = World::without_server();
    let cases = [
        ("#!/bin/sh\r\ntrue\r\n", "Windows line ends"),
        ("#!/no/such\n", "interpreter /no/such"),
        ("true\n", "starts with #!"),
    ];
    for (script, words) in cases {
        world.write("x.sh", script);
        world.space(&["run", "--local", "--", "./x.sh"]).ends(1, words);
    }
    world.space(&["run", "--local", "--", "no-such-program"]).ends(1, "cannot start no-such-program");
    world.space(&["run", "--local", "--cwd", "/no/such", "--", "true"]).ends(1, "/no/such cannot be entered");
}

#[test]
fn a_job_sees_only_the_documented_environment() {
    let world = World::new();
    let access = world.access();
    let secrets = [
        ("SPACE_URL", access.url.as_str()),
        ("SPACE_TOKEN", &access.token),
        ("MARKER", "m"),
        ("PASSED", "p"),
    ];
    let site = world.write("site", "pass_env = ['PASS*', 'SPACE_*']\n[env]\nSET = 's'");
    let _taker = world
        .taker_as("t", world.command("job-taker").envs(secrets).args(["--cpus", "3", "--config", &site]));
    world.space(&["run", "--env", "FIRST=1", "--shell", "--", "export OTHER=1"]).ok();
    let env = world.space(&["run", "--cpus", "2", "--", "env"]).ok();
    let names: std::collections::BTreeSet<&str> = env
        .lines()
        .map(|line| line.split('=').next().unwrap())
        .filter(|name| !name.ends_with("_THREADS"))
        .collect();
    assert_eq!(
        names,
        [
            "CUDA_VISIBLE_DEVICES",
            "PASSED",
            "PATH",
            "PWD",
            "ROCR_VISIBLE_DEVICES",
            "SET",
            "SPACE_ATTEMPT",
            "SPACE_CPUS",
            "SPACE_JOB_ID",
            "SPACE_JOB_INDEX",
            "TMPDIR"
        ]
        .into()
    );
    assert!(
        ["SPACE_JOB_ID=2.1\n", "SPACE_JOB_INDEX=1\n", "SPACE_ATTEMPT=1\n", "SPACE_CPUS=2\n"]
            .iter()
            .all(|line| env.contains(line)),
        "{env}"
    );

    let local = Ran::of(world.command("space").envs(secrets).args(["run", "--local", "--", "env"]), b"").ok();
    assert!(local.contains("MARKER=m") && !local.contains("SPACE_TOKEN"), "{local}");
    let probe = "cat; ls -A; ls /proc/self/fd | wc -l; grep -E 'Sig(Blk|Ign)' /proc/self/status | cut -f2 | cut -c10-; [ $(cut -d' ' -f5 /proc/$$/stat) = $$ ]";
    assert_eq!(world.space(&["run", "--shell", "--", probe]).ok(), "4\n0000000\n0000000\n");
}

#[test]
fn a_gigabyte_of_output_grows_no_memory_and_holds_up_no_job() {
    let world = World::new();
    let taker = world.taker("t", &["--cpus", "2"]);
    let code = format!(
        "head -c 500000000 /dev/zero; {}; head -c 500000000 /dev/zero; head -c 100000000 /dev/zero >&2",
        world.gate("go")
    );
    world.space(&["submit", "--shell", "--", &code]).ok();
    world.space(&["run", "--range", "1-20", "--", "true"]).ok();
    world.write("go", "");
    world.space(&["wait", "1"]).ok();
    let mut cat = world.spawn(world.command("space").args(["cat", "1"]).stdout(Stdio::piped()), "cat.log");
    let mut output = cat.0.stdout.take().unwrap();
    let counting = std::thread::spawn(move || std::io::copy(&mut output, &mut std::io::sink()).unwrap());
    let peaks = [
        cat.peak_memory(),
        taker.memory("VmHWM").unwrap(),
        world.server.as_ref().unwrap().memory("VmHWM").unwrap(),
    ];
    assert_eq!(counting.join().unwrap(), 1_000_000_000);
    assert!(peaks.iter().all(|peak| *peak < 100_000_000), "{peaks:?}");
    let job = world.client().job(Id::Job(1, 1)).unwrap();
    assert!(job.stderr.unwrap().size == 100_000_000 && job.peak_memory.unwrap() < 100_000_000);
}

#[test]
fn output_is_bytes_and_a_cut_fails_the_job() {
    let world = World::new();
    let (_taker, client) = (world.taker("t", &["--max-output", "20K"]), world.client());
    let bytes = test_support::world::noise(1, 30_000);
    let file = world.write("bytes", &bytes);
    client
        .submit(["100", "9000", "30000"].map(|length| JobSpec::program("head").args(["-c", length, &file])))
        .unwrap();
    let outputs: Vec<_> = client
        .results_in_order(1, 0)
        .map(|finished| client.bytes(finished.unwrap().job.stdout.as_ref()).unwrap())
        .collect();
    assert!(
        outputs[0] == bytes[..100] && outputs[1] == bytes[..9000] && outputs[2][..20_480] == bytes[..20_480]
    );
    assert_eq!(
        String::from_utf8_lossy(&outputs[2][20_480..]),
        "\n[cut at the taker's limit of 20K: 9520 more bytes were dropped]\n"
    );
    world.space(&["wait", "1"]).ends(1, "2 succeeded, 1 failed");
    assert!(client.job(Id::Job(1, 3)).unwrap().reason.unwrap().contains("cut at the taker's max_output"));
    world.sh("space run --input job:1.3/stdout -- true").ends(3, "has not succeeded");
    world.sh("space run --on big:exit=1:succeed --shell -- 'seq 10000; exit 1'").ends(1, "max_output");
}

#[test]
fn prefetched_jobs_go_to_another_taker_when_one_turns_out_long() {
    let world = World::new();
    let _first = world.taker("first", &["--cpus", "1"]);
    let code =
        format!("[ {{}} != 50 ] || {{ echo >{}; {}; }}", world.path("stuck").display(), world.gate("never"));
    world.space(&["submit", "--range", "1-200", "--shell", "--", &code]).ok();
    until("the long job runs", || world.path("stuck").exists().then_some(()));
    let _second = world.taker("second", &["--cpus", "1"]);
    world.space(&["wait", "1.1-49", "1.51-200"]).ok();
    assert!(world.space(&["jobs", "1", "--json"]).json().iter().all(|job| job["attempts"] == 1));
}

#[test]
fn files_whose_names_are_too_long_to_list_come_back() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let code =
        r#"d=$(printf '\001%.0s' $(seq 250)); mkdir -p "$d/$d/$d"; cd "$d/$d/$d"; seq 1000 | xargs touch"#;
    world.space(&["run", "--shell", "--", code]).ok();
    assert_eq!(
        world.files_in("here/results-1/1").iter().filter(|path| path.as_os_str().len() > 750).count(),
        1000
    );
}

#[test]
fn no_job_sees_what_another_did_to_its_folder() {
    let world = World::new();
    let _taker = world.taker("t", &["--cpus", "1"]);
    let code =
        "echo $(ls -A; stat -c %a .) $PWD; case $(({} % 4)) in 1) chmod 751 .;; 2) touch .hidden;; esac";
    let seen = world.space(&["run", "--range", "1-40", "--shell", "--", code]).ok();
    let (traits, names): (std::collections::BTreeSet<_>, std::collections::BTreeSet<_>) =
        seen.lines().map(|line| line.rsplit_once(' ').unwrap()).unzip();
    assert_eq!((traits.len(), names.len()), (1, 40), "{seen}");
}

#[test]
fn under_pbs_a_job_stays_in_its_takers_session_and_its_orphans_still_end() {
    let world = World::without_server();
    let session = "cut -d\" \" -f6 /proc/$$/stat";
    let run = format!(
        "space run --local --shell -- '{session}; (sleep 600 >/dev/null 2>&1 & {})'",
        world.note("left", "$!")
    );
    let sessions = world.sh(&format!("{session}; PBS_JOBID=7.head {run}; {run}")).ok();
    let [own, under_pbs, usual] = sessions.lines().collect::<Vec<_>>()[..] else { panic!("{sessions}") };
    assert!(own == under_pbs && own != usual, "{sessions}");
    assert!(!world.words("left", 2).iter().any(|pid| is_alive(pid)));
}
