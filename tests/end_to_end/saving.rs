//! `run`, `fetch` and `data` lose no finished work, replace nothing unasked, and leave nothing stale.

use rustix::process::{Pid, Signal, kill_process_group};
use space_client::{Content, JobResult, JobSpec, Query};
use space_model::job::archive::{Member, Writer};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::atomic::Ordering::SeqCst;
use test_support::relay::Relay;
use test_support::world::{World, until};

fn files(world: &World, folder: &str) -> String {
    world
        .sh(&format!("cd {folder}; find . -type f ! -path './.stale-*' | LC_ALL=C sort | xargs"))
        .ok()
        .replace("./", "")
}

/// Of four jobs on two cores, the first and the last wait. So two have finished once the last has started.
fn two_finish(world: &World, first: &str) -> String {
    let (started, gate) = (world.note("started", "{}"), world.gate("go"));
    format!("case {{}} in 1) {first};; 4) {started}; {gate};; esac; echo r{{}} >r.txt; echo out{{}}")
}

#[test]
fn a_signal_saves_all_that_has_finished() {
    for (signal, into) in [(Signal::INT, true), (Signal::TERM, false), (Signal::HUP, true)] {
        let world = World::without_server();
        let code = two_finish(&world, &world.gate("go"));
        let mut command = world.command("space");
        command.args(["run", "--local", "-j2", "--range", "1-4"]).args(into.then_some("--into=results-1"));
        let mut run = world.spawn(command.args(["--shell", "--", &code]).process_group(0), "run.log");
        world.words("started", 1);
        kill_process_group(Pid::from_child(&run.0), signal).unwrap();
        assert_eq!(run.exit_code(), Some(130), "{}", world.read("run.log"));
        assert_eq!(world.sh("cat results-1/*/r.txt results-1/*/stdout").ok(), "r2\nr3\nout2\nout3\n");
    }
}

#[test]
fn a_signal_leaves_no_part_of_a_download() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let code = "head -c 4M /dev/urandom >big";
    world.sh(&format!("space wait $(space submit --shell -- '{code}')")).ok();
    world.sh("space wait $(space submit --input job:1.1/big=big -- true)").ok();
    let cases: [(&[&str], _); 3] = [
        (&["fetch", "1"], None),
        (&["reproduce", "2.1"], None),
        (&["run", "--shell", "--", code], Some(130)),
    ];
    for (words, exit_code) in cases {
        let (verb, relay) = (words[0], Relay::to(&world));
        relay.down.break_at.store(1 << 20, SeqCst);
        relay.cuts_at_break.store(true, SeqCst);
        let mut command = world.command("space");
        command.args([verb, "--into", verb, "--access", &relay.access]).args(&words[1..]);
        let mut saving = world.spawn(&mut command, &format!("{verb}.log"));
        until("the download is cut off", || relay.cut.load(SeqCst).then_some(()));
        assert!(files(&world, verb).contains(".part-"), "{verb}");
        saving.signal(Signal::TERM);
        assert_eq!(saving.exit_code(), exit_code, "{verb}");
        assert_eq!(files(&world, verb).trim(), "", "{verb}");
    }
}

#[test]
fn a_closed_or_stuck_pipe_loses_nothing() {
    for closes in [true, false] {
        let world = World::without_server();
        let code = two_finish(&world, &format!("{}; seq 200000", world.gate("first")));
        let mut command = world.command("space");
        command.args(["run", "--local", "-j2", "--range", "1-4", "--into", "r", "--shell", "--", &code]);
        let mut run = world.spawn(command.stdout(Stdio::piped()), "run.log");
        world.words("started", 1);
        drop(run.0.stdout.take_if(|_| closes));
        world.write("first", "");
        if let Some(pipe) = &mut run.0.stdout {
            std::io::Read::read_exact(pipe, &mut [0]).unwrap();
            run.signal(Signal::TERM);
        }
        assert_eq!(run.exit_code(), Some(if closes { 141 } else { 130 }));
        assert_eq!(world.sh("cat r/*/r.txt").ok(), "r1\nr2\nr3\n");
    }
}

#[test]
fn a_path_that_cannot_be_written_costs_no_result() {
    let world = World::without_server();
    world.write("r/2", "mine");
    world
        .sh("space run --local --range 1-3 --into r --shell -- 'echo {} >f'")
        .ends(2, "r/2 is a link or a file");
    assert_eq!(world.sh("cat r/1/f r/job-1.2/f r/3/f r/2").ok(), "1\n2\n3\nmine");
}

#[test]
fn a_second_run_is_refused_or_leaves_nothing_of_the_first() {
    for (pattern, left) in
        [("", "1/b 1/stderr 1/stdout\n"), ("--as 'v{}'", "v1/b v1/stderr v2/d/a v2/stderr\n")]
    {
        let world = World::without_server();
        let run = |rest: &str| world.sh(&format!("space run --local --into r {pattern} {rest}"));
        run("--range 1-2 --shell -- 'mkdir d; echo >d/a; echo old >&2'").ok();
        let second = format!("--range 1-1 --shell -- 'echo >b; {}'", world.note("ran", "x"));
        run(&second).ends(2, "holds earlier results");
        assert!(!world.path("ran").exists());
        run(&format!("--overwrite {second}")).ends(0, "r/.stale-");
        assert_eq!(files(&world, "r"), left);
        assert_eq!(
            world.sh("cat r/*1/stderr r/.stale-*/*1/d/a; ls r/*1").ok().lines().take(2).collect::<Vec<_>>(),
            ["", "b"]
        );
    }
}

#[test]
fn a_file_of_the_users_is_replaced_only_when_asked() {
    let world = World::without_server();
    world.write("a.txt", "source\n");
    let run = |rest: &str| world.sh(&format!("space run --local --into . --as '{{file}}' {rest}"));
    run("--output a.txt -- touch a.txt").ends(2, "nothing was submitted");
    run("--shell -- 'echo one >a.txt'").ends(2, "a.txt exists and differs");
    run("--shell -- 'echo two >a.txt'").ends(2, "--overwrite");
    assert_eq!(world.sh("cat a.txt job-1.1/a.txt job-1.1-2/a.txt").ok(), "source\none\ntwo\n");
    run("--overwrite --shell -- 'echo three >a.txt'").ok();
    assert_eq!(world.read("a.txt"), "three\n");

    // A folder that the user has made is not the job's own.
    world.write("samples/s1/reads", "");
    world.sh("space run --local --param s=s1 --into samples --as {s} --overwrite -- touch out").ok();
    assert_eq!(files(&world, "samples"), "s1/out s1/reads\n");
}

#[test]
fn fetch_and_data_replace_only_when_asked() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.sh("space run --into r --shell -- 'echo job >a' && echo edit >r/1/a").ok();
    for _ in 0..2 {
        world.sh("space fetch 1 --into r").ends(2, "r/1/a exists and differs");
    }
    assert_eq!(world.sh("cat r/1/a r/job-*/a").ok(), "edit\njob\n");
    world
        .sh("space submit -- touch b && space wait 2 && space fetch 2 --into r")
        .ends(2, "r/1/a is not from these jobs");
    world.sh("space fetch 2 --into r --overwrite").ok();
    assert_eq!(files(&world, "r/1"), "b stderr stdout\n");

    world.sh("touch -d '1 minute' r/1/plot && space fetch 2 --into r").ok();

    world.sh("echo 1 >x; echo 2 >y; space data put d x && space data put d x").ok();
    world.sh("space data put d y").ends(2, "--overwrite");
    world.sh("space data get d y").ends(2, "--overwrite");
    assert_eq!(world.sh("space data get d - && cat y").ok(), "1\n2\n");
    assert_eq!(
        world.sh("space data put d y --overwrite && space data get d x --overwrite && cat x").ok(),
        "2\n"
    );
}

#[test]
fn streams_get_names_of_their_own() {
    let world = World::without_server();
    world.sh("space run --local --range 1-2 --into a --as '{file}' --shell -- 'echo {} | tee f{}'").ok();
    assert_eq!((&*files(&world, "a"), &*world.read("a/stdout.2")), ("f1 f2 stdout.1 stdout.2\n", "2\n"));
    world.sh("space run --local --param x=x --param y=1,2 --into b --as {x} -- echo {y}").ok();
    assert_eq!(files(&world, "b"), "x/stdout x/stdout.2\n");
    world.sh("space run --local --into c --shell -- 'echo 1 >stdout; echo 2 >stdout.stream; echo 3'").ok();
    assert_eq!(world.sh("cd c/1; cat stdout stdout.stream stdout.stream.stream").ok(), "1\n2\n3\n");
}

#[test]
fn listed_and_packed_files_come_back_with_their_modes_and_times() {
    let world = World::new();
    let client = world.client();
    let time = Some(1_000_000_000_123_456_789);
    let mut archive = Writer::new(Vec::new()).unwrap();
    for (name, size, mode) in
        [("p/", 0, 0o550), ("p/caf\u{10FEE9}", 3, 0o666), ("p/large", 2 << 20, 0o4755), ("stdout", 1, 0o600)]
    {
        let member = Member { name: name.into(), size, mode, modified: time };
        archive.add(&member, std::io::Read::take(std::io::repeat(b'x'), size)).unwrap();
    }
    let stored = client.put_bytes(archive.finish().unwrap()).unwrap();
    let (mut packed, mut result) = (Content::stored(stored.hash, stored.size), JobResult::exited(0));
    packed.packed = 4;
    result.files.insert("files.tar.zst".into(), packed);
    for (name, mode) in [("d/", 0o500), ("d/f", 0o4777)] {
        let mut content = Content::inline("");
        (content.mode, content.modified) = (Some(mode), time);
        result.files.insert(name.into(), content);
    }
    result.stdout = Some(Content::inline("printed"));
    client.submit([JobSpec::program("true")]).unwrap();
    client.lease(&Query::new("<Job/>")).unwrap().remove(0).finish_job(&result).unwrap();

    let fetch = "umask 027; space fetch 1 --into r --json";
    assert_eq!(world.sh(fetch).json()[0]["written"], 6);
    let list = "cd r/1; export LC_ALL=C; find . -mindepth 1 ! -newermt 2002-01-01 -printf '%P %m %T@\\n' | sort | tr '\\351' E";
    let modes = ["d 500", "d/f 750", "p 550", "p/cafE 640", "p/large 750", "stdout 600"];
    assert_eq!(world.sh(list).ok(), modes.map(|line| format!("{line} 1000000000.1234567890\n")).concat());
    assert_eq!(world.sh("cat r/1/stdout.stream; wc -c <r/1/p/large").ok(), "printed2097152\n");
    assert_eq!(world.sh(fetch).ends(0, "").json()[0]["unchanged"], 6);
    world.sh(&format!("echo edit >r/1/p/large; {fetch} --overwrite && chmod -R u+w r")).ok();
    assert_eq!(world.read("r/1/p/large").len(), 2 << 20);
}

#[test]
fn a_part_of_the_results_does_not_pass_for_all() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let code = format!("echo {{}}; case {{}} in 2) exit 1;; 3) {};; esac", world.gate("go"));
    world.space(&["submit", "--range", "1-3", "--shell", "--", &code]).ok();
    world.sh("space wait 1.1-2").ends(1, "");
    assert_eq!(world.sh("space cat 1").ends(4, "leaves out 1 job").stdout, "1\n2\n");
    world.sh("space fetch 1 --into r").ends(4, "leaves out 1 job");
    world.write("go", "");
    until("the batch is done", || world.client().status(1).unwrap().is_done().then_some(()));
    world.sh("space fetch 1 --into r").ends(1, "1 job that did not succeed");
    assert_eq!(world.sh("cat r/*/stdout && space cat 1.1 1.3").ok(), "1\n2\n3\n1\n3\n");
}

#[test]
fn files_of_another_run_do_not_pass_for_output_in_a_shared_folder() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let run = |more: &str, code: &str| world.sh(&format!("space run --range 1-2 {more} --shell -- '{code}'"));
    run("--into p --as {}-{file}", "echo old >hits").ok();
    world.write("p/2-notes", "mine");
    run("--into p --as {}-{file}", "[ {} = 2 ] || echo old >hits").ends(2, "p/2-hits is not from these jobs");
    run("--into p --as {}-{file} --overwrite", "[ {} = 2 ] || echo new >hits").ok();
    assert_eq!(world.sh("ls p").ok(), "1-hits\n2-notes\n");

    // The later batch's file is newer than the earlier one's end, as one that the user adds would be.
    world
        .sh("space run -- true; space submit -- touch hit; space wait 5; sleep 0.02; space fetch 5 --into r")
        .ok();
    world.sh("space fetch 4 --into r").ends(2, "r/1/hit is not from these jobs");

    world.sh("space run --param d=a --param s=1,2 --into q --as {d} -- touch {d}{s}; space fetch 6.2 --into q --as {d}").ok();
}

#[test]
fn results_are_named_by_step_and_saved_only_once() {
    let world = World::without_server();
    let steps = "[[step]]\nname = 'a'\ncommand = 'echo echo 1 >p; chmod +x p'\n[[step]]\nname = 'b'\ninput = 'step:a/p'\ncommand = './p >q'";
    let run = format!("space run --local {} --into out --as '{{step}}' 2>&1", world.write("w.toml", steps));
    assert!(!world.sh(&run).ok().contains("no file ./p"));
    assert_eq!(world.sh("cat out/a/p out/b/q").ok(), "echo 1\n1\n");

    let run = "space run --local --into one --as '{file}' --shell";
    world.sh(&format!("{run} -- 'echo 1 >r'")).ok();
    world.sh(&format!("{run} -- 'echo 2 >r'")).ends(2, "--overwrite");
    assert_eq!(world.sh("cat one/r one/job-1.1/r").ok(), "1\n2\n");
    world.sh(&format!("{run} --overwrite -- 'echo 2 >r'")).ok();
    assert_eq!(world.sh("ls one").ok(), "r\n");
}

#[test]
fn a_purge_hides_no_other_result_from_fetch() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.sh("space run --range 1-5 --into r --shell -- 'echo {} >f' && space purge 1.2-3").ok();
    world.sh("space fetch 1 --into r --overwrite && space fetch 1.5 --into q").ok();
    assert_eq!(world.sh("cat r/*/f q/*/f").ok(), "1\n2\n3\n4\n5\n5\n");
    for _ in 0..2 {
        world.sh("space fetch 1 --into c --as '{file}' --overwrite").ends(2, "would both be saved");
    }
    assert_eq!(world.sh("ls -A c").ok(), "f\njob-1.4\njob-1.5\n");
}

#[test]
fn the_folders_of_other_values_stay_and_are_named() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.write("out/mine/notes", "");
    let into = "--into out --as '{s}' --overwrite";
    for line in [format!("space run --param s=a,b,c {into} -- echo {{s}}"), format!("space fetch 1.2 {into}")]
    {
        assert!(!world.sh(&line).ends(0, "").stderr.contains("other jobs"));
    }
    world
        .sh(&format!("space run --param s=a,b {into} -- echo new {{s}}"))
        .ends(0, "1 folder with the results of other jobs, such as out/c");
    assert_eq!(world.sh("cat out/*/stdout").ok(), "new a\nnew b\nc\n");
}
