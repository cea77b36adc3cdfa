//! Restart files, which take a job from one attempt to the next.

use rustix::process::Signal;
use space_client::Id;
use test_support::world::World;

/// Counts to `last` in two files, of which the second is large and written slowly. It fails if it finds them apart.
fn counter(world: &World, last: u32) -> String {
    format!(
        "n=0; if [ -e a.state ]; then n=$(cat a.state); [ $(tail -1 b.state) = $n ] || exit 7; fi; echo from $n
         while [ $n -lt {last} ]; do n=$((n + 1)); echo $n >a.state; (seq 9999; sleep 0.05; echo $n) >b.state; {}; sleep 0.4; done",
        world.note("steps", "$n")
    )
}

fn resumed_at(world: &World) -> u32 {
    world.space(&["wait", "1"]).ok();
    world.space(&["cat", "1"]).ok().trim().strip_prefix("from ").unwrap().parse().unwrap()
}

#[test]
fn a_lost_job_goes_on_from_a_whole_set_on_another_taker() {
    let mut world = World::with_server(&["--lease", "2s"]);
    let first = world.taker("first", &[]);
    let code = counter(&world, 999).replace("sleep 0.4", "[ $SPACE_ATTEMPT = 2 ] && exit; sleep 0.4");
    world
        .space(&["submit", "--checkpoint", "*.state", "--checkpoint-every", "100ms", "--shell", "--", &code])
        .ok();
    let mut uploads = std::collections::BTreeSet::new();
    test_support::world::until("three sets have been sent", || {
        uploads.extend(
            world
                .files_in("jobspace/files")
                .into_iter()
                .filter(|path| !path.to_string_lossy().contains("uploads")),
        );
        (uploads.len() >= 3).then_some(())
    });
    drop(first);
    world.start_server(&["--lease", "2s"]);
    let _second = world.taker("second", &[]);
    assert!(resumed_at(&world) >= 2);
    assert!(world.space(&["why", "1.1"]).ok().contains("from the checkpoint of attempt 1"));
    world.space(&["purge", "1"]).ok();
    test_support::world::until("no set is left", || {
        (uploads.iter().filter(|path| path.exists()).count() <= 1).then_some(())
    });
}

#[test]
fn a_drain_saves_the_job_and_hands_it_back() {
    let world = World::new();
    let mut first = world.taker("first", &[]);
    let code = counter(&world, 999).replace("sleep 0.4", "[ $SPACE_ATTEMPT = 2 ] && exit; sleep 0.4");
    world.space(&["submit", "--checkpoint", "*.state", "--shell", "--", &code]).ok();
    world.words("steps", 2);
    first.signal(Signal::TERM);
    assert_eq!(first.exit_code(), Some(0));
    let _second = world.taker("second", &[]);
    assert!(resumed_at(&world) >= 2);
}

#[test]
fn a_job_gets_on_from_one_time_limit_to_the_next() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let options = "--checkpoint *.state --time 4s --retries 9 --retry-growth 1 --retry-delay 1ms --shell --";
    world
        .space(
            &["submit"]
                .into_iter()
                .chain(options.split(' '))
                .chain([&*counter(&world, 11)])
                .collect::<Vec<_>>(),
        )
        .ok();
    assert!(resumed_at(&world) > 0);
}

#[test]
fn what_a_program_saves_on_its_way_out_counts_until_a_fresh_start_is_asked_for() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let code = "cat state 2>/dev/null && exit 3; trap \"echo saved >state; exit 0\" TERM; sleep 600 & wait";
    world.sh(&format!("space run --checkpoint state --time 1s --shell -- '{code}'")).ends(1, "time limit");
    for (options, code) in [("", 3), ("--fresh", 0)] {
        world.sh(&format!("space retry 1 {options}; space wait 1")).ends(1, "1 failed");
        assert_eq!(world.client().job(Id::Job(1, 1)).unwrap().exit_code, Some(code));
    }
}

#[test]
fn a_program_that_is_interrupted_in_a_set_leaves_the_last_whole_one() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let code = "cat a b 2>/dev/null && exit; echo 1 >a; echo 1 >b; trap \"echo 2 >a; exit 1\" TERM; sleep 600 & wait";
    assert_eq!(
        world
            .sh(&format!(
                "space run --checkpoint '[ab]' --time 5s --retry-on 75 --retries 1 --shell -- '{code}'"
            ))
            .ok(),
        "1\n1\n"
    );
}

#[test]
fn a_drain_lets_a_job_finish_that_has_no_checkpoint() {
    let world = World::new();
    let mut taker = world.taker("t", &[]);
    world
        .space(&[
            "submit",
            "--checkpoint",
            "*.typo",
            "--shell",
            "--",
            &format!("{}; {}", world.note("runs", "x"), world.gate("go")),
        ])
        .ok();
    world.words("runs", 1);
    taker.signal(Signal::TERM);
    test_support::world::until("it says so", || world.read("t.log").contains("left to finish").then_some(()));
    world.write("go", "");
    assert_eq!((taker.exit_code(), world.client().status(1).unwrap().succeeded), (Some(0), 1));
}

#[test]
fn a_long_pause_inside_a_set_is_not_taken_for_its_end() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    // The second set stays long enough for a busy machine to copy it, and the third is never finished.
    let code = "cat a.cpt b.cpt 2>/dev/null && exit; save() { echo $1 >a.cpt; sleep $2; echo $1 >b.cpt; }
        save 1 1.2; sleep 0.3; save 2 1.2; sleep 2; save 3 600";
    let options = "--checkpoint '*.cpt' --checkpoint-every 1s --time 8s --retries 1 --retry-delay 1ms";
    assert_eq!(world.sh(&format!("space run {options} --shell -- '{code}'")).ok(), "2\n2\n");
}

#[test]
fn a_slow_replica_does_not_replace_the_set_of_a_fast_one() {
    let world = World::new();
    let _takers = ["a", "b"].map(|name| world.taker(name, &[]));
    let fast = "for i in $(seq 20); do echo $i >c; sleep 0.03; done; exit 75";
    let slow = format!("echo 1 >c; {}; echo 2 >c; exit 75", world.gate("go"));
    let code = format!("case $SPACE_ATTEMPT in 1) {fast};; 2) {slow};; *) cat c;; esac");
    let options = "submit --replicas 2 --checkpoint c --retry-on 75 --retry-delay 1ms --shell --";
    world.space(&options.split(' ').chain([&*code]).collect::<Vec<_>>()).ok();
    test_support::world::until("the fast one has ended", || {
        world.client().job(Id::Job(1, 1)).unwrap().history.first()?.cause
    });
    world.write("go", "");
    assert_eq!(world.sh("space wait 1 >&2; space cat 1").ok(), "20\n");
}
