//! Jobs through the server.

use super::bash;
use rustix::process::Signal;
use std::process::Stdio;
use test_support::world::{World, is_alive, until};

#[test]
fn a_line_gives_the_same_through_the_server() {
    let world = World::new();
    let _taker = world.taker("t", &["--cpus", "2"]);
    bash(&world, "seq 30000 >numbers").ok();
    for line in [
        "P -k --tag 'echo {1}{#}; cat {2} | wc -l; exit {1}' ::: 0 3 4 ::: numbers",
        "f() { echo \"$V {} ${#} $1 $PARALLEL_SEQ $PWD\"; }; export -f f; V='a{#}' P -k f ::: x y",
        r"printf '\xe9 $(x)\0' | P -0 printf %s | od -c",
        "P -N0 'env | grep THREADS' ::: 1; OMP_NUM_THREADS=3 P -N0 'env | grep THREADS' ::: 1",
        "P -k --pipe --block 50k 'cat; pwd' <numbers | cksum; ls",
        "P -kj2 --pipepart -a numbers --block -2 wc; seq 3 | P -k --pipe -N2 wc",
        "P -j1 --halt soon,fail=1 'echo {}; exit {}' ::: 0 7 0",
        "P --retries 3 'echo {} >>tries; echo out; false' ::: a; cat tries; rm tries",
        "P --timeout 0.2 --joblog log sleep ::: 600; cut -f1,7,9 log; rm log",
        "P --results r cat ::: numbers; cksum r/1/numbers/*; rm -r r",
        "P -kj1 'mkdir lock && sleep 0.05 && rmdir lock && echo' ::: 1 2 3",
        "P echo </dev/null",
        "umask 077; P -N0 umask ::: 1",
        "mkdir -p t; TMPDIR=$PWD/t P -k 'echo x >$TMPDIR/{}' ::: a; ls t; rm -r t",
        "ln -s . link; (cd link; P -k printenv ::: PWD); rm link",
        "find . -type f | P -k wc -c",
    ] {
        let [here, there] =
            [line.into(), line.replace("P -", "P --remote -").replace("P echo", "P --remote echo")]
                .map(|line: String| bash(&world, &line));
        assert_eq!((here.code, &here.stdout), (there.code, &there.stdout), "{line}: {there:?}");
    }
    bash(&world, "P --remote echo {%} ::: a").ends(255, "{%} cannot hold with --remote");
    bash(&world, r"printf 'a\nb\0' | P --remote echo").ends(255, "use -0");
    world.sh("space wait last").ends(1, "");
}

#[test]
fn our_credentials_stay_here() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let access = world.access();
    let line = format!(
        "export SPACE_URL={} SPACE_TOKEN={1} COPY={1} OTHER=kept; f() {{ echo secret; }}; export -f f; P --remote -N0 env ::: 1",
        access.url, access.token
    );
    let variables = bash(&world, &line).ok();
    assert!(
        variables.contains("OTHER=kept")
            && !variables.contains(&access.token)
            && !variables.contains("SPACE_URL")
    );
    let spec = world.client().spec("1.1".parse::<space_client::Id>().unwrap()).unwrap();
    assert!(!format!("{spec:?}").contains(&access.token));
    // Other users may read the command, but not the variables.
    assert!(variables.contains("echo secret") && !format!("{:?}", spec.command.arguments).contains("secret"));
    assert_eq!(spec.requires.shared_folders.len(), 1);
}

#[test]
fn jobs_wait_for_a_taker_and_end_with_the_command() {
    let world = World::new();
    let arguments = ["parallel", "--remote", "--joblog", "log", "echo $$ >>pids; exec sleep", ":::", "600"];
    let mut process = world.spawn(world.command("space").args(arguments), "parallel.log");
    until("the user is told", || {
        world.read("parallel.log").contains("no connected taker sees this folder").then_some(())
    });
    let _taker = world.taker("t", &[]);
    let pid = world.words("pids", 1).remove(0);
    process.signal(Signal::TERM);
    assert_eq!((process.exit_code(), world.read("log").lines().count()), (Some(255), 1));
    until("the job has ended", || (!is_alive(&pid)).then_some(()));
    world.sh("space wait last").ends(1, "");
}

#[test]
fn jobs_that_never_ran_are_left_for_resuming() {
    for is_hangup in [true, false] {
        let world = World::new();
        let _taker = world.taker("t", &["--cpus", "2"]);
        let job = format!("echo {{}} >>started; {}; echo {{}}", world.gate("go"));
        let line = ["--remote", "-kj1", "--joblog", "log", &job, ":::", "a", "b", "c"];
        let mut command = world.command("env");
        let mut process = world.spawn(
            command.args(["--default-signal", "space", "parallel"]).args(line).stdout(Stdio::null()),
            "parallel.log",
        );
        world.words("started", 1);
        if is_hangup {
            process.signal(Signal::HUP);
            until("the queued jobs are held", || {
                world.sh("space why 1").stdout.contains("on hold").then_some(())
            });
        } else {
            world.sh("space cancel 1.2-3").ok();
        }
        world.write("go", "");
        process.exit_code();
        assert_eq!((world.read("started"), world.read("log").lines().count()), ("a\n".into(), 2));
        assert_eq!(world.space(&[&["parallel", "--resume"][..], &line].concat()).ok(), "b\nc\n");
    }
}

#[test]
fn more_outputs_wait_for_a_slow_job_than_files_may_be_open() {
    let world = World::new();
    let _taker = world.taker("t", &["--cpus", "2"]);
    let job =
        "if [ {} = 1 ]; then until [ -e 99 ]; do sleep 0.01; done; fi; touch {}; yes {} | head -c 70000";
    let [there, here] = ["ulimit -n 64; P --remote", "P"]
        .map(|start| bash(&world, &format!("{start} -k '{job}' ::: {{1..99}} | cksum")).ok());
    assert_eq!(there, here);
}

#[test]
fn a_killed_run_is_not_resumed_beside_its_jobs() {
    let world = World::new();
    let line = ["parallel", "--remote", "--joblog", "log", "--resume", "echo", ":::", "a"];
    let mut process = world.spawn(world.command("space").args(line).stdout(Stdio::null()), "parallel.log");
    until("the job is queued", || world.client().spec(space_client::Id::Job(1, 1)).ok());
    process.signal(Signal::KILL);
    process.exit_code();
    world.space(&line).ends(255, "`space cancel 1`");
    world.sh("space cancel parallel").ok();
    let _taker = world.taker("t", &[]);
    assert_eq!(world.space(&line).ok(), "a\n");
}
