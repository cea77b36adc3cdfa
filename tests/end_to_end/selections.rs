//! Commands whose jobs grow, or are purged or retried, while they run.

use test_support::world::{World, until};

fn start(world: &World, name: &str, line: &str) -> test_support::world::Process {
    world.spawn(world.command("sh").args(["-c", &format!("exec {line} >{name}.out")]), &format!("{name}.log"))
}

#[test]
fn a_step_is_waited_for_until_it_has_fanned_out() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let list = format!("[[step]]\nname = 'list'\ncommand = \'\'\'{}; seq 3\'\'\'\n", world.gate("go"));
    world.write(
        "fan.toml",
        format!(
            "{list}[[step]]\nname = 'f'\neach-line = 'step:list'\ncommand = 'echo f{{}}; test {{}} != 2'"
        ),
    );
    world.sh("space submit fan.toml").ok();
    let mut cat = start(&world, "cat", "space cat -f 1 --step f");
    let mut wait = start(&world, "wait", "space wait 1 --step f");
    let mut one = start(&world, "one", "space cat -f 1 --where =3");
    until("all three wait", || (world.client().info().unwrap().waiters >= 4).then_some(()));
    world.write("go", "");
    assert_eq!([cat.exit_code(), wait.exit_code(), one.exit_code()], [Some(1), Some(1), Some(0)]);
    assert_eq!([world.read("cat.out"), world.read("one.out")], ["f1\nf2\nf3\n", "f3\n"]);
}

#[test]
fn a_first_of_step_is_waited_for_until_it_has_chosen() {
    let world = World::new();
    let _taker = world.taker("t", &["--cpus", "2"]);
    let step = |name, code: &str| format!("[[step]]\nname = '{name}'\ncommand = '{code}'\n");
    let options =
        step("fast", "echo wrong; false") + &step("slow", &format!("{}; echo right", world.gate("go")));
    world.write("solve.toml", options + "[[step]]\nname = 'solve'\nfirst-of = ['fast', 'slow']");
    world.sh("space submit solve.toml; space wait 1.1").ends(1, "1 failed");
    world.sh("space wait 1 --step solve --timeout 50ms").ends(4, "the step slow has not ended");
    let mut cat = start(&world, "cat", "space cat -f 1 --step solve");
    until("it waits", || (world.client().info().unwrap().waiters >= 2).then_some(()));
    world.write("go", "");
    assert_eq!((cat.exit_code(), &*world.read("cat.out")), (Some(0), "right\n"));
}

#[test]
fn a_purge_fails_cat_and_a_table_only_if_they_lack_the_job() {
    let world = World::new();
    let _taker = world.taker("t", &["--cpus", "3"]);
    let job = world.write("job.sh", format!("echo $1; [ $1 != 2 ] || {}", world.gate("go")));
    let mut table =
        start(&world, "table", &format!("space run --csv --range 1-3 -- sh {:?} {{}}", world.path(&job)));
    until("two jobs are done", || world.client().status(1).ok().filter(|status| status.done == 2));
    let mut read = start(&world, "read", "space cat -f 1.1 1.1-1 1.2");
    let mut unread = start(&world, "unread", "space cat -f 1.2 1.3-3");
    [("read.out", 3), ("unread.out", 1)].into_iter().for_each(|(name, count)| drop(world.words(name, count)));
    world.sh("space purge 1.1 1.3 && touch go").ok();
    assert_eq!([read.exit_code(), unread.exit_code(), table.exit_code()], [Some(0), Some(3), Some(3)]);
    assert!(world.read("table.log").contains("the table leaves out"));
}

#[test]
fn jobs_with_a_value_are_not_complete_while_their_batch_is_open() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.sh("space submit --open --param k=a,b -- echo one {k} && space wait 1.1-2").ok();
    world.sh("space cat 1 --where k=a").ends(4, "batch 1 is open");
    world.sh("space fetch 1 --where k=a --into out").ends(4, "batch 1 is open");
    let mut cat = start(&world, "cat", "space cat -f 1 --where k=a");
    until("it waits", || world.read("cat.log").contains("to be closed").then_some(()));
    world.sh("space submit --append 1 --param k=a,b -- echo two {k} && space close 1").ok();
    assert_eq!((cat.exit_code(), &*world.read("cat.out")), (Some(0), "one a\ntwo a\n"));
}

/// Runs four jobs, of which the second waits for the file `go`, and the first fails until the file `mended` is there.
fn run_and_follow(world: &World, meanwhile: &str) -> [(Option<i32>, String); 2] {
    let _taker = world.taker("t", &["--cpus", "4"]);
    let mended = world.path("mended");
    let code = format!("echo $1; [ $1 != 2 ] || {}; [ $1 != 1 ] || [ -e {mended:?} ]", world.gate("go"));
    world.write("job.sh", code);
    let mut run =
        start(world, "run", &format!("space run --range 1-4 -- sh {:?} {{}}", world.path("job.sh")));
    world.words("run.out", 1);
    let mut cat = start(world, "cat", "space cat -f 1");
    world.words("cat.out", 1);
    world.sh(&format!("{meanwhile} && touch go")).ok();
    [(run.exit_code(), world.read("run.log")), (cat.exit_code(), world.read("cat.log"))]
}

#[test]
fn a_job_that_is_purged_before_it_is_read_fails_the_reader() {
    let world = World::new();
    world.write("mended", "");
    for (code, log) in run_and_follow(&world, "space wait 1.3-4 && space purge 1.1 1.3-4") {
        assert!(code == Some(3) && log.contains("leaves out 2 jobs"), "{log}");
    }
    assert_eq!(world.sh("space cat 1 && space cat -f 1").ok(), "2\n2\n");
    for line in ["wait 1.3-4", "cat 1.3-4", "cat -f 1.3-4", "fetch 1.3-4 --into out"] {
        world.sh(&format!("space {line}")).ends(3, "were purged");
    }
}

#[test]
fn a_failure_that_was_read_fails_the_reader_although_a_retry_has_mended_it() {
    for (code, log) in run_and_follow(&World::new(), "touch mended && space retry 1.1 && space wait 1.1") {
        assert!(code == Some(1) && log.contains("has been retried"), "{log}");
    }
}

#[test]
fn a_pipe_s_batch_takes_no_jobs_from_others() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.write(
        "feed.sh",
        format!("(echo 1; {}; echo 2) | space run --each-line - -- echo {{}}", world.gate("go")),
    );
    let mut run = start(&world, "run", "sh feed.sh");
    world.words("run.out", 1);
    world.sh("space submit --append 1 -- echo other").ends(3, "only from the program that has opened it");
    world.write("go", "");
    assert_eq!((run.exit_code(), &*world.read("run.out")), (Some(0), "1\n2\n"));
}
