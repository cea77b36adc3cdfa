//! Runs of `--local` that are kept, read and resumed.

use rustix::process::Signal;
use test_support::world::World;

fn stores(world: &World) -> usize {
    world.sh("ls $XDG_STATE_HOME/jobspace/local").ok().lines().count()
}

#[test]
fn a_run_goes_on_after_an_interruption_or_a_kill() {
    for (signal, reuse) in [(Signal::INT, ""), (Signal::KILL, ""), (Signal::KILL, "--reuse")] {
        let world = World::without_server();
        let job = format!(
            "{}; if [ {{}} = 3 ]; then {}; fi; echo {{}} | tee out",
            world.note("ran", "{}"),
            world.gate("go")
        );
        world.write("job", &job);
        let run = format!("space run --local -j 1 {reuse} --range 1-4 --into out --shell");
        let line = |option| format!("exec {run} {option} -- \"$(cat job)\"");
        let mut first = world.spawn(world.command("sh").args(["-c", &line(">/dev/null")]), "first.log");
        world.words("ran", 3);
        world.shows("space jobs --local 1.2", "SUCCEEDED");
        first.signal(signal);
        first.exit_code();
        assert_eq!(
            world.read("first.log").ends_with("add --resume to this command within 30 days\n"),
            signal == Signal::INT
        );
        let outcomes = || {
            world
                .sh("space jobs --local --json")
                .json()
                .iter()
                .map(|job| job["outcome"] == "SUCCEEDED")
                .collect::<Vec<_>>()
        };
        assert_eq!(outcomes(), [true, true, false, false]);
        // Another run in the same cache leaves these jobs alone.
        world.write("go", "");
        world.sh("mkdir other; cd other; space run --local --reuse -- true").ok();
        assert_eq!(outcomes(), [true, true, false, false]);

        assert_eq!(
            world.sh(&line("--resume")).ends(0, "2 of 4 jobs succeeded earlier").stdout,
            "1\n2\n3\n4\n"
        );
        assert_eq!(world.words("ran", 5), ["1", "2", "3", "3", "4"]);
        assert_eq!((world.sh("cat out/*/out").ok(), stores(&world)), ("1\n2\n3\n4\n".into(), 1));
    }
}

#[test]
fn failed_jobs_run_again_and_replace_only_their_own_files() {
    let world = World::without_server();
    let (fixed, note) = (world.path("fixed"), world.note("ran", "$1"));
    let script = format!(
        "{note}; if [ $1 = b ] && ! [ -e {} ]; then echo oops >&2; touch core; exit 3; fi; cat $1",
        fixed.display()
    );
    world.write("job.sh", &script);
    ["a", "b"].into_iter().for_each(|name| _ = world.write(name, name));
    let run = |options: &str| {
        world.sh(&format!(
            "space run --local --each-file '[ab]' --input job.sh --into out {options} -- sh job.sh {{}}"
        ))
    };
    assert!(run("").ends(1, "1 failed").stderr.ends_with("add --resume to this command within 30 days\n"));
    assert!(world.sh("space why --local").ok().contains("| oops"));
    assert!(world.sh("space why --local last.2").ok().contains("job 1.2 (b) is FAILED"));
    world.sh("mkdir other; cd other; space why --local").ends(2, "this folder has no run");

    for (file, text, words) in
        [("job.sh", &*script, "in: the input job.sh\n"), ("a", "a", "in: the input a\n")]
    {
        world.write(file, "edited");
        run("--resume").ends(2, words);
        world.write(file, text);
    }
    run("--resume --env A=1").ends(2, "in: the variables\n");
    run("--resume --tag t").ends(2, "in: an option");
    world
        .sh("space run --local --resume --each-file '[ab]' --input job.sh -- bash job.sh {}")
        .ends(2, "in: the command\n");
    run("--resume").ends(1, "the files of the failed tries are now in");
    world.write("fixed", "");
    world.write("out/1/notes", "mine");
    assert_eq!(run("--resume").ok(), "ab");
    assert_eq!(
        world.sh("sort ran | tr -d '\\n'; cat out/2/* out/1/notes; ls out/2").ok(),
        "abbbbminestderr\nstdout\n"
    );
    assert_eq!(stores(&world), 0);
    world.sh("space run --local --resume -- true").ends(0, "no unfinished run, so all jobs run");
}

#[test]
fn a_resumed_workflow_may_raise_the_limits_of_a_step() {
    let world = World::without_server();
    let workflow = |time: &str| {
        let (first, second) = (world.note("ran", "first"), world.gate("go"));
        let steps = format!(
            "[[step]]\nname = 'a'\ncommand = '''{first}'''\n[[step]]\nname = 'b'\nafter = 'a'\n{time}\ncommand = '''{second}; sleep 0.5'''\n"
        );
        world.write("w.toml", steps + "[[step]]\nname = 'c'\nafter = 'b'\ncommand = 'echo end'");
    };
    workflow("time = '0.1s'");
    world.sh("space run --local w.toml").ends(1, "1 succeeded, 1 failed, 1 skipped");
    world.write("go", "");
    workflow("");
    world.sh("space run --local --resume w.toml").ends(2, "can be changed but not left out");
    workflow("time = '1h'");
    assert_eq!(
        (&*world.sh("space run --local --resume w.toml").ok(), &*world.read("ran")),
        ("end\n", "first\n")
    );
}

#[test]
fn a_key_gives_the_same_batch_and_stores_expire() {
    let world = World::without_server();
    let run = "space run --local --key k --into out -- cat /proc/sys/kernel/random/uuid";
    assert_eq!(world.sh(run).ok(), world.sh(run).ok());
    world.sh("space run --local --key k -- true").ends(3, "with other jobs");
    assert_eq!(world.sh("space jobs --local --json").json().len(), 1);

    let flag = format!("space run --local -- test -e {}", world.path("flag").display());
    world.sh(&flag).ends(1, "1 failed");
    assert_eq!(stores(&world), 2);
    world.sh(&format!("touch flag; {flag}")).ok();
    assert_eq!(stores(&world), 1);
    world.sh("touch -d '31 days ago' $XDG_STATE_HOME/jobspace/local/*/lock; space run --local -- true").ok();
    assert_eq!(stores(&world), 0);

    world.sh("XDG_STATE_HOME=/dev/null space run --local -- true").ok();
    world.sh("XDG_STATE_HOME=/dev/null space run --local -- false").ends(1, "this run is not kept");
    assert_eq!(world.temporary(), [] as [std::path::PathBuf; 0]);
}

#[test]
fn resuming_replaces_no_file_that_a_failed_try_has_not_saved() {
    let world = World::without_server();
    let code =
        format!("test -e {} || {{ touch junk; exit 1; }}; echo new > mine", world.path("fixed").display());
    let run = |options: &str| {
        world.sh(&format!("space run --local --into . --as '{{file}}' {options} --shell -- '{code}'"))
    };
    world.write("mine", "precious");
    run("").ends(1, "1 failed");
    world.write("fixed", "");
    run("--resume").ends(2, "add --resume, with a new --into, or the same and --overwrite");
    assert_eq!((&*world.read("mine"), world.path("junk").exists()), ("precious", false));
    run("--resume --overwrite").ok();
    assert_eq!(world.read("mine"), "new\n");
}

#[test]
fn a_step_that_merged_what_there_was_runs_again_with_its_source() {
    let world = World::without_server();
    let fit = format!(
        "[[step]]\nname = 'fit'\nrange = '1-3'\ncommand = 'test {{}} != 2 -o -e {} && echo {{}} >r'\n",
        world.path("fixed").display()
    );
    let sum =
        "[[step]]\nname = 'sum'\nafter = 'fit:always'\ninput = 'step:fit/r'\ncommand = 'cat fit/*/r >sum'\n";
    world.write("w.toml", fit + sum + "[[step]]\nname = 'show'\ninput = 'step:sum/sum'\ncommand = 'cat sum'");
    assert_eq!(world.sh("space run --local w.toml --into out").ends(1, "1 failed").stdout, "1\n3\n");
    assert_eq!(world.sh("touch fixed; space run --local w.toml --into out --resume").ok(), "1\n2\n3\n");
    assert_eq!(world.read("out/sum/sum"), "1\n2\n3\n");
}

#[test]
fn changes_that_the_command_does_not_show_are_named() {
    let world = World::without_server();
    world.write("s.sh", "exit 1");
    world.sh("space run --local --cwd . -- sh s.sh").ends(1, "1 failed");
    world.write("s.sh", "echo mended");
    world.sh("space run --local --resume --cwd . -- sh s.sh").ends(0, "other versions of these files: s.sh");
    world
        .sh("A=1 space run --local --key k -- true; A=2 space run --local --key k -- true")
        .ends(0, "these variables: A");
    world.sh("space run --local --key k --reuse -- true").ends(3, "was used with other jobs");
}
