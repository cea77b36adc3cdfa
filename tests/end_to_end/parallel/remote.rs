//! Jobs through the server.

use super::bash;
use rustix::process::Signal;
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
        "export SPACE_URL={} SPACE_TOKEN={1} COPY={1} OTHER=kept; P --remote -N0 env ::: 1",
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
