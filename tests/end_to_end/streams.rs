//! `space run` starts jobs while their pipe still flows.

use rustix::process::{Pid, Signal, kill_process_group};
use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Stdio};
use test_support::world::{Process, Ran, World, until};

/// Starts `space run OPTIONS` on a pipe, with its output in the files `out` and `log`.
fn start(world: &World, options: &str) -> (Process, ChildStdin) {
    let mut command = world.command("bash");
    command.args(["-c", &format!("exec space run {options}")]);
    command.stdin(Stdio::piped()).stdout(File::create(world.path("out")).unwrap());
    let mut run = world.spawn(&mut command, "log");
    let pipe = run.0.stdin.take().unwrap();
    (run, pipe)
}

/// Writes `first`, waits until a job has printed, and then writes `second` and ends the pipe.
fn in_two_parts(world: &World, options: &str, first: &[u8], second: &[u8]) -> Ran {
    let (mut run, mut pipe) = start(world, options);
    pipe.write_all(first).unwrap();
    world.words("out", 1);
    pipe.write_all(second).unwrap();
    drop(pipe);
    Ran { code: run.exit_code(), stdout: world.read("out"), stderr: world.read("log") }
}

#[test]
fn a_job_is_the_same_whether_its_pipe_is_streamed_or_read_whole() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.sh("mkdir a b; echo A >a/x; echo B >b/x; echo 1 >n1; echo 2 >n2; echo shared >all").ok();
    let lines: String = (2..=12).map(|number| format!("{number}\n")).collect();
    let large = format!(">b\n{}\n", "C".repeat(9000));
    for (options, first, second) in [
        ("--each-line - --shell -- 'echo {#} {}'", "\u{feff}é\r\nb", " c\r\n\r\nd"),
        ("--each-line <(cat) --null --shell -- 'echo {#} {}'", "a\0", "b\nc\0"),
        (
            "--each-file - --input 'n{#}' --input all --shell -- 'echo {} $(cat {} n{#} all)'",
            "a/x\n",
            "./b/x\n",
        ),
        ("--split-lines -:1 --header 1 --shell -- 'echo {} $(cat {})'", "h\n1\n", &lines),
        ("--split-fasta <(cat):1 -- wc -c {}", ">a\nA\n>x\n", &large),
        ("--split-fastq -:1 -- cat", "@a\nA\n+\n@\n", "@b\nC\n+\nI\n"),
    ] {
        let streamed = in_two_parts(&world, options, first.as_bytes(), second.as_bytes()).ok();
        let values =
            || world.sh("space jobs last --json").json().into_iter().map(|job| job["values"].clone());
        let streamed_values: Vec<_> = values().collect();
        let line = format!("space submit {options} >/dev/null && space wait last && space cat last");
        let whole = Ran::of(world.command("bash").args(["-c", &line]), [first, second].concat().as_bytes());
        assert_eq!(streamed, whole.ok(), "{options}");
        assert!(streamed_values.len() > 1 && values().eq(streamed_values), "{options}");
    }
}

#[test]
fn all_jobs_of_a_stream_get_the_inputs_as_they_were_at_its_start() {
    let world = World::without_server();
    world.write("all", "old\n");
    let (mut run, mut pipe) = start(&world, "--local --each-line - --input all -- grep -H {} all");
    pipe.write_all(b"o\n").unwrap();
    world.words("out", 1);
    world.write("all", "new\n");
    pipe.write_all(b"l\n").unwrap();
    drop(pipe);
    assert_eq!((run.exit_code(), &*world.read("out")), (Some(0), "all:old\nall:old\n"));
}

#[test]
fn a_pipe_that_turns_out_broken_fails_the_batch() {
    let world = World::without_server();
    world.sh("echo a >a; gzip -k a").ok();
    let packed = std::fs::read(world.path("a.gz")).unwrap();
    for (options, first, second, words) in [
        ("--each-line - -- echo {}", &b"a\n"[..], &b"\xff\n"[..], "line 2, column 1"),
        ("--each-file - -- cat {}", b"a\n", b"none\n", "line 2: \"none\""),
        ("--each-line - --input {} -- cat {}", b"a\n", b"none\n", "the input none"),
        ("--split-fastq -:1 -- grep -x a", b"@r\na\n+\nI\n", b"@s\na\n", "inside the read of line 5"),
        ("--split-lines -:1 -- cat", &packed, &packed[..11], "cut off"),
    ] {
        let ran = in_two_parts(&world, &format!("--local {options}"), first, second);
        let ran = ran.ends(1, "the input is incomplete after 1 job").ends(1, words);
        assert_eq!(ran.stdout, "a\n");
    }
    assert!(world.temporary().is_empty());
}

#[test]
fn ctrl_c_does_not_pass_for_the_end_of_the_pipe() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let line = format!("exec space run --each-line <(echo a; {}) -- echo {{}} >out", world.gate("never"));
    let mut run = world.spawn(world.command("bash").args(["-c", &line]).process_group(0), "log");
    world.words("out", 1);
    kill_process_group(Pid::from_child(&run.0), Signal::TERM).unwrap();
    assert_eq!(run.exit_code(), Some(130), "{}", world.read("log"));
    world.sh("space wait 1").ends(1, "1 succeeded, 1 failed");
}

#[test]
fn the_batch_of_a_killed_command_fails() {
    let world = World::with_server(&["--lease", "2s"]);
    let (run, mut pipe) = start(&world, "--each-line - -- echo {}");
    let _taker = world.taker("t", &[]);
    pipe.write_all(b"a\n").unwrap();
    world.words("out", 1);
    drop(run);
    world.sh("space wait 1").ends(1, "1 succeeded, 1 failed");
}

#[test]
fn an_endless_pipe_waits_for_the_takers_and_ends_with_its_batch() {
    let world = World::new();
    let (mut run, _pipe) = start(&world, "--each-line <(yes) -- echo {}");
    let jobs = || world.client().info().unwrap().jobs;
    until("the queue is full", || (jobs() >= 10_000).then_some(()));
    // This is said only after a while, in which an unbounded queue would have grown.
    until("the wait is explained", || world.read("log").contains("cannot start").then_some(()));
    assert!(jobs() < 12_000, "{}", jobs());
    world.sh("space cancel 1").ok();
    assert_eq!(run.exit_code(), Some(1), "{}", world.read("log"));
}

#[test]
fn a_key_makes_run_read_the_whole_pipe() {
    let world = World::new();
    let (mut run, mut pipe) = start(&world, "--key k --each-line - -- echo {}");
    // This is more than the pipe holds, so the command has read values when it returns.
    pipe.write_all("a\n".repeat(500_000).as_bytes()).unwrap();
    pipe.write_all(b"\xff\n").unwrap();
    drop(pipe);
    assert_eq!((run.exit_code(), world.client().info().unwrap().jobs), (Some(2), 0));
}

#[test]
fn a_killed_stream_is_resumed_with_the_rest_of_its_input() {
    for (source, value) in [("--each-line -", "echo {}"), ("--split-lines -:1", "cat")] {
        let world = World::without_server();
        let options =
            format!("--local {source} --shell -- 'echo >> {}; {value}'", world.path("ran").display());
        let (mut run, mut pipe) = start(&world, &options);
        // A piece is complete once the next line has begun.
        pipe.write_all(b"a\nb\nc").unwrap();
        world.words("out", 2);
        run.signal(Signal::KILL);
        run.exit_code();
        let resume = |input: &str, more: &str| {
            world.sh(&format!("printf '{input}' | space run --resume {more} {options}"))
        };
        resume("a\nx\nc\n", "").ends(2, "this differs from");
        resume("a\n", "").ends(2, "has 2 jobs, and this input gives 1");
        resume("a\nb\nc\n", "--tag t").ends(2, "in: an option");
        assert_eq!(
            resume("a\nb\nc\nd\n", "").ends(0, "2 of 4 jobs succeeded earlier").stdout,
            "a\nb\nc\nd\n"
        );
        assert_eq!(world.read("ran").lines().count(), 4);
    }
}

#[test]
fn a_stream_whose_input_was_broken_is_not_resumed() {
    let world = World::without_server();
    let options = "--local --each-line - -- echo {}";
    in_two_parts(&world, options, b"a\n", b"\xff").ends(1, "cannot be resumed");
    world.sh(&format!("echo a | space run --resume {options}")).ends(2, "before all its input was read");
}

#[test]
fn a_stream_that_somebody_closes_does_not_pass_for_complete() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let (mut run, mut pipe) = start(&world, "--each-line - -- echo {}");
    pipe.write_all(b"a\n").unwrap();
    world.words("out", 1);
    world.sh("space close last").ends(0, "1 failed");
    assert_eq!(run.exit_code(), Some(1));
    assert!(world.read("log").contains("closed the batch before its input had ended"));
}
