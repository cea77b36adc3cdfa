//! Estimates that go by the size of a job.

use test_support::world::World;

#[test]
fn long_jobs_start_first_and_print_in_their_turn() {
    let world = World::new();
    let _taker = world.site("t", "cpus = 2");
    let command = format!("--shell -- '{}; sleep 0.1; echo {{n}}'", world.note("order", "{n}"));
    let printed = world.sh(&format!("space run --param n=1,2,3,4,5,40 --effort 'n * n' {command}")).ok();
    assert_eq!(printed, "1\n2\n3\n4\n5\n40\n");
    assert!(world.words("order", 6)[..2].contains(&"40".into()), "{}", world.read("order"));

    for number in 1..=6 {
        world.write(&format!("in/{number}"), vec![b'x'; if number == 6 { 9 << 20 } else { number << 18 }]);
    }
    let command = format!("--shell -- '{}; sleep 0.1'", world.note("files", "{}"));
    world.sh(&format!("space run --each-file 'in/*' {command}")).ok();
    assert!(world.words("files", 6)[..2].contains(&"in/6".into()), "{}", world.read("files"));
}

#[test]
fn a_wrong_expression_is_refused_with_its_cause() {
    let world = World::new();
    for (effort, words) in [("n *", "incomplete"), ("m * 2", "{m}"), ("range(10000000000)", "range")] {
        world.space(&["submit", "--param", "n=1,2", "--effort", effort, "--", "echo", "{n}"]).ends(2, words);
    }
    assert_eq!(world.sh("space jobs --json").ok(), "");
}
