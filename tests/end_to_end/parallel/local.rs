//! Jobs on this machine, without GNU parallel to compare with.

use super::{bash, files};
use rustix::process::Signal;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use test_support::world::{World, is_alive, until};

#[test]
fn values_are_combined_and_filled_in() {
    let world = World::without_server();
    for (line, expected) in [
        ("P -k echo {2}-{1/.} {#} ::: d/a.x b ::: 1 2 :::+ y z", "1-a 1\n2-a 2\n1-b 3\n2-b 4\n"),
        ("P -k --link echo ::: a b c ::: 1 2", "a 1\nb 2\nc 1\n"),
        (r"printf 'n,v\nx, 1\n' | P --header : --colsep , echo {v}{n}", "1x\n"),
        ("P -kj2 -X echo p{} ::: 1 2 3", "p1 p2\np3\n"),
        ("P -k --tag -N2 echo {2} ::: a b c", "a b\tb\nc\t\n"),
        ("P --dry --JOBS=1 -qI@ sh -c 'echo @' ::: \"it's\"", "sh -c 'echo it'\"'\"'s'\n"),
        ("P echo --json --url x -h -- ::: --help", "--json --url x -h -- --help\n"),
        ("f() { echo in $1; }; export -f f; P f ::: x", "in x\n"),
        ("date() { echo mine; }; export -f date; P -N0 date ::: x", "mine\n"),
        ("echo 'echo plain $1' >s; chmod +x s; P ./s ::: x", "plain x\n"),
        ("printf 'a\\n./.jobspace-folder\\n' | P echo", "a\n"),
        ("PARALLEL='--tag -k' P echo ::: a", "a\ta\n"),
        (r"printf '\xe9 $(x)\n;\0' | P -0 printf %s | od -An -c | tr -d ' '", "351$(x)\\n;\n"),
        ("P -N0 printenv OMP_NUM_THREADS ::: 1; echo $?", "1\n"),
        ("seq 7 | P -k --pipe --header : -N3 paste -s", "1\t2\t3\t4\n1\t5\t6\t7\n"),
        ("seq 300000 >f; P -k --pipe --block 99k cat <f | cmp - f; P -k --pipepart -a f cat | cmp - f", ""),
        ("seq 300000 | P --pipe head -1 | wc -l", "2\n"),
        ("seq 40000 | P -j1 -X echo | wc -w", "40000\n"),
        ("P --load 1000 --memfree 1k --delay 0.01 --timeout 1h -k echo ::: a b", "a\nb\n"),
    ] {
        assert_eq!(bash(&world, line).ok(), expected, "{line}");
    }
    bash(&world, "seq 3 | P --bar true").ends(0, "100% 3/3 done");
}

#[test]
fn mistakes_are_named_before_anything_runs() {
    let world = World::without_server();
    world.write("log", "kept\n");
    for (options, words) in [
        ("-S host", "-S is not supported; start takers"),
        ("--workd x", "--workdir is not supported"),
        ("-kv", "-v is not supported"),
        ("--profile x", "--profile is not supported"),
        ("--json", "--json is not an option"),
        ("--re", "could be"),
        ("-j many", "write a number"),
        ("--halt now", "now,fail=1"),
        ("--resume", "needs --joblog"),
        ("--resume --joblog log", "line 1 is no line of a joblog"),
        ("--joblog log -a missing", "missing: No such file"),
        ("--space other", "add --remote"),
        ("--remote --lb", "--line-buffer cannot hold with --remote"),
        ("--pipe", "takes no values"),
        ("--colsep '('", "--colsep needs a regular expression"),
        ("-I ''", "-I needs a text"),
        ("--memfree 9P", "lower --memfree"),
        ("echo {= s/a/b/ =} \\;", "Perl expressions"),
    ] {
        bash(&world, &format!("P {options} touch ::: made")).ends(255, words);
    }
    bash(&world, r"printf 'made\0' | P touch").ends(255, "use -0");
    bash(&world, "TMPDIR=/missing P touch ::: made").ends(255, "set TMPDIR");
    assert_eq!(files(&world.path("")), [("log".into(), "kept\\n".into())].into());
}

#[test]
fn failures_are_counted_retried_logged_and_resumed() {
    let world = World::without_server();
    bash(&world, "P exit ::: {1..150}").ends(101, "");
    bash(&world, "P 'kill $$ #' ::: 1").ends(1, "");
    assert_eq!(
        bash(&world, "P -j1 --halt soon,fail=1 'echo {}; exit {}' ::: 0 7 0").ends(7, "halting").stdout,
        "0\n7\n"
    );
    let line = "-k --joblog log 'echo {} | tee -a tries; test -e {}' ::: a b c";
    world.write("b", "");
    assert_eq!(bash(&world, &format!("P --retries 2 {line}")).ends(2, "").stdout, "a\nb\nc\n");
    assert_eq!(world.read("tries").lines().count(), 5);
    // As after a crash in the middle of the last line.
    world.write("log", world.read("log").trim_end());
    assert_eq!(bash(&world, &format!("P --resume {line}")).ends(1, "").stdout, "c\n");
    assert_eq!(bash(&world, &format!("touch a c; P --resume-failed {line}")).ok(), "a\nc\n");
    assert_eq!(bash(&world, "cut -f1,7 log | paste -s").ok(), "Seq\tExitval\t1\t1\t2\t0\t3\t1\t1\t0\t3\t0\n");
}

#[test]
fn results_of_different_jobs_never_share_a_file() {
    let world = World::without_server();
    bash(&world, "P --results r echo ::: a/b . .. ''; seq 2 | P --pipe -N1 --results p cat").ok();
    let saved = [r"r/1/a\_b", r"r/1/\.", r"r/1/\..", "r/1", "p/1", "p/2"]
        .map(|name| world.read(&format!("{name}/stdout")));
    assert_eq!(saved, ["a/b\n", ".\n", "..\n", "\n", "1\n", "2\n"]);
    // A job that was interrupted has its output files, but no `seq`.
    bash(&world, "P --results q echo old ::: a b; rm q/1/b/seq; P --resume --results q echo new ::: a b")
        .ok();
    assert_eq!([world.read("q/1/a/stdout"), world.read("q/1/b/stdout")], ["old a\n", "new b\n"]);
}

#[test]
fn jobs_and_lines_come_while_the_input_flows() {
    let world = World::without_server();
    let job = format!("echo {{}}; {}; echo end", world.gate("go"));
    let mut command = world.command("space");
    command.args(["parallel", "-kj2", "--lb", "--tag", &job]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut process = world.spawn(&mut command, "parallel.log");
    let (mut input, output) = (process.0.stdin.take().unwrap(), process.0.stdout.take().unwrap());
    let mut lines = BufReader::new(output).lines().map(Result::unwrap);
    input.write_all(b"a\nb\n").unwrap();
    assert_eq!(lines.next().unwrap(), "a\ta");
    world.write("go", "");
    assert_eq!(lines.by_ref().take(3).collect::<Vec<_>>(), ["a\tend", "b\tb", "b\tend"]);
    drop(input);
    assert_eq!((lines.next(), process.exit_code()), (None, Some(0)));
    assert_eq!(bash(&world, "yes | P echo | head -1; echo ${PIPESTATUS[1]}").ok(), "y\n141\n");
}

#[test]
fn large_outputs_and_inputs_take_little_memory() {
    let world = World::without_server();
    for options in ["-k", "-k --lb"] {
        let line =
            format!("exec space parallel {options} -j3 head -c 100M ::: /dev/zero /dev/zero >/dev/null");
        assert!(
            world.spawn(world.command("sh").args(["-c", &line]), "parallel.log").peak_memory() < 80 << 20
        );
    }
    let line = "exec space parallel -j2 --pipe --recend '' wc -c < <(head -c 200M /dev/zero) >/dev/null";
    assert!(world.spawn(world.command("bash").args(["-c", line]), "parallel.log").peak_memory() < 80 << 20);
    // More outputs wait for the first job than files may be open.
    let job =
        "if [ {} = 1 ]; then until [ -e 9 ]; do sleep 0.01; done; fi; touch {}; head -c 70000 /dev/zero";
    assert_eq!(
        bash(&world, &format!("ulimit -n 110; P -kj3 '{job}' ::: {{1..120}} | wc -c")).ok(),
        "8400000\n"
    );
}

#[test]
fn whole_process_groups_are_ended() {
    let stubborn = "sh -c 'trap \"\" TERM; echo $$ >>pids; exec sleep 600' & wait";
    let assert_ended = |world: &World| {
        let pid = world.words("pids", 1).remove(0);
        until("the job's child has ended", || (!is_alive(&pid)).then_some(()));
    };
    for signal in [Signal::INT, Signal::TERM] {
        let world = World::without_server();
        let arguments = ["--default-signal", "space", "parallel", "--joblog", "log", ":::", stubborn];
        let mut process = world.spawn(world.command("env").args(arguments), "parallel.log");
        world.words("pids", 1);
        process.signal(signal);
        assert_eq!((process.exit_code(), world.read("log").lines().count()), (Some(255), 1));
        assert_ended(&world);
    }
    let world = World::without_server();
    let failing = "until [ -s pids ]; do sleep 0.01; done; exit 9";
    world.space(&["parallel", "-j2", "--halt", "now,fail=1", ":::", stubborn, failing]).ends(9, "job 2");
    assert_ended(&world);
    let world = World::without_server();
    world
        .space(&["parallel", "--timeout", "2", "--joblog", "log", ":::", stubborn])
        .ends(1, "job 1 timed out");
    assert!(world.read("log").contains("\t-1\t15\t"));
    assert_ended(&world);
    bash(&world, "P -j1 --timeout 5000% sleep ::: 0 0 0 600").ends(1, "job 4 timed out");
}

#[test]
fn input_that_is_shared_by_slots_resumes_only_with_the_same_split() {
    let world = World::without_server();
    bash(&world, "seq 1000 >numbers").ok();
    for job in [
        "--pipepart -a numbers 'test {#} != $FAILING && cat'",
        "-X 'test {#} != $FAILING && printf \"%s\\n\" {}' :::: numbers",
    ] {
        let run =
            |failing, options| bash(&world, &format!("FAILING={failing} P --joblog log {options} {job}"));
        let first = run(3, "-j4").ends(1, "").stdout;
        assert_eq!(run(0, "-j2 --resume-failed").ends(255, "resume with the same -j").stdout, "");
        assert_eq!((first + &run(0, "-j4 --resume-failed").ok()).lines().count(), 1000, "{job}");
    }
    bash(&world, "P --pipepart -a numbers --results r --resume cat").ends(255, "give --block SIZE");
}

#[test]
fn output_is_never_lost_in_silence() {
    let world = World::without_server();
    bash(&world, "P --halt now,success=1 echo ::: a >/dev/full").ends(255, "No space left");
    assert_eq!(bash(&world, "seq 2 | P --pipe --header 9 cat").ok(), "1\n2\n");
    let job = "kill -USR1 $PARALLEL_PID; until [ -s said ]; do sleep 0.01; done; echo";
    assert_eq!(bash(&world, &format!("P '{job}' ::: a 2>said")).ok(), "a\n");
}
