//! Jobs that get the results of earlier jobs.

use std::collections::BTreeSet;
use test_support::world::World;

/// What the jobs have noted in `ran` since the last call, sorted.
fn ran(world: &World) -> String {
    let mut words: Vec<_> = world.read("ran").split_whitespace().map(String::from).collect();
    world.write("ran", "");
    words.sort();
    words.join(" ")
}

fn script(world: &World, name: &str, code: &str) {
    world.write(
        name,
        format!(
            "#!/bin/sh\necho {}$1 >> {}\n{code}\n",
            name.trim_end_matches(".sh"),
            world.path("ran").display()
        ),
    );
    world.sh(&format!("chmod +x {name}")).ok();
}

const WORKFLOW: &str = r#"
reuse = true
[[step]]
name = "list"
command = ["./list.sh"]
[[step]]
name = "make"
each-line = "step:list/names"
command = ["./make.sh", "{}"]
[[step]]
name = "size"
after-each = "make"
input = "step:make/made"
command = ["./size.sh", "{}"]
[[step]]
name = "sum"
input = "step:size/size=sizes"
command = ["./sum.sh"]
"#;

fn edits_rerun_only_what_they_change(world: &World, run: &str) {
    world.write("w.toml", WORKFLOW);
    script(world, "list.sh", "printf 'a\\nb\\n' > names");
    script(world, "make.sh", "yes $1 | head -9000 > made");
    script(world, "size.sh", "wc -c < made > size");
    script(world, "sum.sh", "cat sizes/*/size");
    let (run, dry_run) = (format!("{run} w.toml --into out --overwrite"), format!("{run} w.toml --dry-run"));
    assert!(
        world
            .sh(&dry_run)
            .ends(0, "1 would run, 3 may run")
            .stdout
            .contains("# runs: no earlier job is like it")
    );
    assert_eq!((&*world.sh(&run).ok(), &*ran(world)), ("18000\n18000\n", "list makea makeb sizea sizeb sum"));
    world.sh("touch *.sh; rm -r out").ok();
    world.sh(&dry_run).ends(0, "6 would be reused; nothing");
    assert_eq!((&*world.sh(&run).ends(0, "(6 reused)").stdout, &*ran(world)), ("18000\n18000\n", ""));
    assert_eq!(world.sh("cat $(find out -name made) | wc -c").ok().trim(), "36000");

    // Only one output changes, and the size of that does not.
    script(world, "make.sh", "yes $1 | tr b c | head -9000 > made");
    let plan = world.sh(&format!("{dry_run} --json")).json();
    assert_eq!(plan.iter().map(|job| job["reused"] == true).collect::<Vec<_>>(), [true, false, false, false]);
    assert!(plan[1]["why"].as_str().unwrap().ends_with("in its input make.sh"), "{plan:?}");
    world.sh(&run).ok();
    assert_eq!(ran(world), "makea makeb sizeb");
    script(world, "list.sh", "printf 'new\\na\\nb\\n' > names");
    assert_eq!((&*world.sh(&run).ok(), &*ran(world)), ("36000\n18000\n18000\n", "list makenew sizenew sum"));
}

#[test]
fn after_an_edit_only_that_step_and_what_it_changes_run_again() {
    let mut world = World::new();
    let taker = world.taker("t", &[]);
    edits_rerun_only_what_they_change(&world, "space run");
    assert_eq!(world.sh("space status --json").json().len(), 4);
    // Reuse needs no taker, and outlasts a restart and the purge of the batches that made the results.
    drop(taker);
    for batch in world.sh("space status --json").json().iter().take(3) {
        world.sh(&format!("space purge {}", batch["batch"])).ok();
    }
    world.start_server(&[]);
    world.sh("space run w.toml --into again").ends(0, "(8 reused)");
    world.start_server(&[]);
    world.sh("space wait last").ends(0, "(8 reused)");
    assert!(world.sh("space why last.1").ok().contains("it did not run, and has the result of job"));
    world.check();
}

#[test]
fn local_runs_reuse_results_from_run_to_run() {
    edits_rerun_only_what_they_change(&World::without_server(), "space run --local");
}

#[test]
fn all_that_a_job_is_given_counts_and_its_limits_do_not() {
    let world = World::new();
    let _taker = world.taker("t", &["--cpus", "2"]);
    world.write("in", "1");
    world.write("lines", "a\n");
    world.write("folder/in", "1");
    let is_reused = |options: &str| {
        let line = format!(
            "space run --reuse --json --into out --overwrite --input in --input folder {options} --shell -- 'touch x y'"
        );
        world.sh(&line).json()[0]["reused"] == true
    };
    let variants = [
        "",
        "--env A=1",
        "--env A=2",
        "--setup true",
        "--output x",
        "--param a=1",
        "--param b=1",
        "--cpus 2",
        "--input in=other",
        "--split-lines lines:1",
    ];
    for (options, expected) in
        [false, true].into_iter().flat_map(|expected| variants.map(|options| (options, expected)))
    {
        assert_eq!(is_reused(options), expected, "{options}");
    }
    assert!(is_reused("--time 1h --memory 1G --retries 2 --name n --priority 3 --cpus 1"));
    for edit in ["echo 2 > in", "chmod +x in", "echo 2 > folder/in", "touch folder/new", "space purge last"] {
        world.sh(edit).ok();
        assert!(!is_reused("") && is_reused(""), "{edit}");
    }
    world.write("lines", "b\n");
    assert!(!is_reused("--split-lines lines:1"));
    world.sh("space run --reuse --cwd . -- true").ends(2, "(--cwd), whose files the server cannot compare");
    world.sh("space run --reuse --input http://127.0.0.1:1/a -- true").ends(2, "its input a is a URL");
}

#[test]
fn a_result_is_reused_only_by_its_owner_and_only_if_it_is_a_current_success() {
    let world = World::new();
    world.enrol("ann", "--role user");
    let _taker = world.taker("t", &[]);
    let state = world.write("state", "old");
    let job = format!("-- cat {state}");
    assert_eq!(world.sh(&format!("space run {job}")).ok(), "old");
    world.write("state", "new");
    assert_eq!(world.sh(&format!("space run --reuse {job}")).ok(), "old");
    world.sh_as("ann", &format!("space run --dry-run --reuse {job}")).ends(0, "1 would run");
    world.sh("space retry 2 --succeeded; space wait 2").ok();
    assert_eq!(world.sh(&format!("space run --reuse {job}")).ends(0, "1 reused").stdout, "new");
    world.sh("space retry last --succeeded -- echo other; space wait last").ok();
    assert_eq!(world.sh(&format!("space run --reuse {job}")).ok(), "new");
    world.sh("rm state").ok();
    world.sh(&format!("space run --reuse {job} {state}")).ends(1, "1 failed");
    world.write("state", "back");
    assert_eq!(world.sh(&format!("space run --reuse {job} {state}")).ok(), "backback");
}

#[test]
fn jobs_of_one_batch_never_stand_in_for_each_other() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let run = |values: &str, command: &str| {
        world.write("values", values.replace(' ', "\n"));
        let jobs = world.sh(&format!("space run --reuse --json --each-line values {command}")).json();
        let reused: String = jobs.iter().map(|job| if job["reused"] == true { 'r' } else { '-' }).collect();
        (reused, world.sh("space cat last").ok())
    };
    let (random, same) = ("--shell -- 'cat /proc/sys/kernel/random/uuid; : {}'", "x ".repeat(100));
    run("x", random);
    let (reused, first) = run(&same, random);
    assert_eq!((reused, first.lines().collect::<BTreeSet<_>>().len()), ("-".repeat(100), 100));
    assert_eq!(run(&same, random), ("r".repeat(100), first));
    assert_eq!([run("a b", random).0, run("c a b", random).0, run("b b c", random).0], ["--", "-rr", "--r"]);

    world.write("small.sh", "echo $SPACE_JOB_INDEX");
    world.write("folder/large.sh", format!("echo $SPACE_JOB_INDEX\n#{}", "x".repeat(9000)));
    let in_place = format!("-- sh {} {{}}", world.path("small.sh").display());
    world.sh("space data put named folder/large.sh").ok();
    let commands = [
        "--input data:named -- sh named {}",
        "--shell -- 'echo ${SPACE_JOB_ID#*.}; : {}'",
        "--shell -- 'echo $SPACE_JOB_INDEX; : {}'",
        "--input small.sh -- sh small.sh {}",
        "--input folder -- sh folder/large.sh {}",
        &in_place,
    ];
    for command in commands {
        run("a b c", command);
        assert_eq!(run("b a c", command), ("--r".into(), "1\n2\n3\n".into()), "{command}");
    }
    let step = |name| format!("[[step]]\nname = '{name}'\ncommand = 'cat /proc/sys/kernel/random/uuid'\n");
    world.write("w.toml", step("one") + &step("two"));
    let outputs = world.sh("space run --reuse w.toml").ok();
    assert_eq!(outputs.lines().collect::<BTreeSet<_>>().len(), 2);
    assert_eq!(world.sh("space run --reuse w.toml").ends(0, "2 reused").stdout, outputs);
}

#[test]
fn the_local_cache_knows_what_jobs_inherit_and_keeps_its_bound() {
    let world = World::without_server();
    let run = "space run --local --reuse --shell -- 'echo $WINDOW_SIZE'";
    assert_eq!(world.sh(&format!("WINDOW_SIZE=1 {run}")).ok(), "1\n");
    assert_eq!(world.sh(&format!("WINDOW_SIZE=2 {run}")).ok(), "2\n");
    let again = world.sh(&format!("mkdir other; cd other; SSH_TTY=x SHLVL=9 WINDOW_SIZE=1 {run}"));
    assert_eq!(again.ends(0, "1 reused").stdout, "1\n");

    let large = |number| {
        let line = format!(
            "SPACE_CACHE_SIZE=250K space run --local --reuse --json -- head -c 10000{number} /dev/urandom"
        );
        world.sh(&line).json()[0]["reused"] == true
    };
    assert_eq!([1, 2, 1, 3, 1, 2].map(large), [false, false, true, false, true, false]);
    let stored = world.sh("find $XDG_STATE_HOME -path '*/files/*' -size +90k | wc -l").ok();
    assert_eq!(stored.trim(), "2");
    world.sh("SPACE_CACHE_SIZE=much space run --local --reuse -- true").ends(2, "SPACE_CACHE_SIZE");
}

#[test]
fn a_copy_never_beats_a_newer_result() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let job = format!("-- cat {}", world.write("state", "old"));
    world.sh(&format!("space run {job}; space submit --open --reuse -- cat /dev/null; space wait 2.1")).ok();
    world.write("state", "new");
    world
        .sh(&format!("space run {job}; space submit --append 2 --reuse {job}; space close 2; space wait 2"))
        .ok();
    assert_eq!(world.sh(&format!("space run --reuse {job}")).ends(0, "1 reused").stdout, "new");

    let first = "reuse = true\n[[step]]\nname = 'a'\ncommand = 'touch a'\n";
    world.write(
        "w.toml",
        format!(
            "{first}[[step]]\nname = 'b'\nafter = 'a:always'\ninput = 'step:a/a'\ncommand = '{}'",
            &job[3..]
        ),
    );
    world.sh("space run w.toml --name first; space run w.toml").ok();
    world.write("state", "newest");
    world.sh("space retry first --step b --succeeded; space wait first").ok();
    assert_eq!(world.sh("space run w.toml").ends(0, "2 reused").stdout, "newest");
}
