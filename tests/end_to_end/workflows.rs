//! Workflows, from their files to their results.

use serde_json::Value;
use space_client::{BatchOptions, JobSpec, Step, When, Workflow};
use std::collections::BTreeMap;
use test_support::world::{REPOSITORY, World};

/// A step for each line, whose keys are separated by ` ; `.
fn toml(steps: &str) -> String {
    let lines = steps.lines().map(str::trim).filter(|line| !line.is_empty());
    let step =
        |(name, keys): (&str, &str)| format!("[[step]]\nname = '{name}'\n{}\n", keys.replace(" ; ", "\n"));
    lines.map(|line| step(line.split_once(": ").unwrap())).collect()
}

/// The first letters of the outcomes of each step's jobs.
fn outcomes(world: &World, batch: &str) -> String {
    let mut steps = BTreeMap::<String, String>::new();
    for job in world.space(&["jobs", batch, "--json"]).json() {
        let letter = match job["outcome"].as_str() {
            Some("SKIPPED") => "-",
            outcome => &outcome.unwrap_or("?")[..1],
        };
        job["step"]
            .as_str()
            .into_iter()
            .for_each(|step| steps.entry(step.into()).or_default().push_str(letter));
    }
    steps.into_iter().map(|(step, letters)| format!("{step}:{letters}")).collect::<Vec<_>>().join(" ")
}

#[test]
fn outputs_flow_through_a_fan_out_and_a_merge_in_order() {
    let world = World::new();
    world.write("study/square.sh", "#!/bin/sh\necho $(($1 * $1)) >square; head -c 20000 /dev/zero >>large");
    let steps = r#"
        merge: input = ['step:twice/stdout', 'step:square/large'] ; command = 'cat twice/*/stdout; cat square/*/large | wc -c'
        list: command = 'seq 12; seq 5000 | sed "s/.*/  /"'
        square: each-line = 'step:list' ; command = ['./square.sh', '{}']
        twice: after-each = 'square' ; input = 'step:square/square' ; command = 'echo {#}:{}:$((2 * $(cat square)))'
        pieces: command = 'echo one >"a b.txt"; echo two >-c.txt; touch other'
        count: each-file = 'step:pieces/*.txt' ; param = { n = [1, 2] } ; command = 'echo {n} {} $(cat {})'
        none: each-file = 'step:pieces/*.nothing' ; command = 'false'
        last: input = 'step:none' ; command = 'ls none'"#;
    world.write("study/flow.toml", toml(steps));
    // The takers of a site reach only the inputs of the jobs that they hold.
    world.enrol("ann", "--role user");
    world.enrol("site", "--role taker");
    let site = world.write("site.site", "shared_account = true");
    let _takers = ["a", "b"].map(|name| world.taker(name, &["--access", "site.toml", "--config", &site]));
    world.sh_as("ann", "space submit study/flow.toml --key k; space wait 1").ok();
    let merged: String = (1..=12).map(|n| format!("{n}:{n}:{}\n", 2 * n * n)).collect();
    assert_eq!(world.sh("space cat 1 --step merge").ok(), merged + "240000\n");
    assert_eq!(
        world.sh("space cat 1 --step count").ok(),
        "1 ./-c.txt two\n2 ./-c.txt two\n1 a b.txt one\n2 a b.txt one\n"
    );
    assert_eq!(world.sh_as("ann", "space submit study/flow.toml --key k").ok(), "1\n");
    let status = world.sh("space status 1").ok();
    assert!(
        status.lines().any(|line| line.split_whitespace().take(6).eq(["twice", "12", "0", "0", "0", "12"])),
        "{status}"
    );
    assert!(world.sh("space graph 1").ok().contains("\"square\" -> \"twice\" [label=\"each\"]"));
    world.sh("space-server backup all && space-server check all").ok();
    assert_eq!(world.sh("space run --local study/flow.toml --into out | grep -c :").ok(), "24\n");
}

#[test]
fn a_handled_failure_does_not_fail_the_workflow() {
    let world = World::new();
    let steps = r#"
        fast: command = 'echo no room >&2; exit 9' ; on = 'full:exit=9:fail'
        slow: after = 'fast:failure' ; command = 'echo slow >result'
        solve: first-of = ['fast', 'slow']
        use: input = 'step:solve/result' ; command = 'cat result'
        tidy: after = 'fast:full' ; input = 'step:fast/stderr' ; command = 'cat stderr'
        only: after = 'fast' ; command = 'true'
        alarm: after = 'use:failure' ; command = 'true'
        end: after = ['only:always', 'use:always'] ; command = 'true'
        hare: command = 'sleep 600'
        tortoise: command = 'echo tortoise'
        race: first-of = ['hare', 'tortoise']
        prize: input = 'step:race/stdout' ; command = 'cat stdout'
        some: range = '1-3' ; command = 'test {} != 2'
        mend: after-each = 'some:failure' ; command = 'echo mended {}'"#;
    world.write("w.toml", format!("max-fails = 1\n{}", toml(steps)));
    let _taker = world.taker("t", &["--cpus", "4"]);
    let ran = world.sh("space run w.toml").ends(0, "as the workflow allows");
    assert_eq!(ran.stdout, "slow\nno room\ntortoise\ntortoise\nmended 2\n");
    assert_eq!(
        outcomes(&world, "1"),
        "alarm:- end:S fast:F hare:- mend:-S- only:- prize:S slow:S some:SFS tidy:S tortoise:S use:S"
    );
    let reasons = world.sh("space jobs 1").ok();
    for reason in
        ["step tortoise came first", "runs only if step use fails", "job 1.1 of step fast, which failed"]
    {
        assert!(reasons.contains(reason), "{reasons}");
    }
    world.sh("space retry 1").ends(0, "0 jobs");
    world.sh("space run --after 1 -- true; space purge 1 --step some; space wait 1").ok();
}

#[test]
fn a_repeat_ends_when_it_converges_and_fails_when_it_does_not() {
    let world = World::new();
    let steps = |rounds: u32| {
        toml(&format!(
            r#"halve: param = {{ part = ['a', 'b'] }} ; input = ['start=n', 'previous:judge/n'] ; command = 'echo $(($(cat n) / 4))'
            judge: input = 'step:halve/stdout' ; command = 'echo $(($(cat halve/*/stdout | paste -sd+))) | tee n' ; on = 'small:stdout=^\d$:succeed' ; repeat = {rounds} ; repeat-from = 'halve' ; until = 'small'
            report: input = 'step:judge/n' ; command = 'echo final $(cat n)'
            third: command = 'test {{round}} = 3' ; repeat = 5 ; until = 'success'"#
        ))
    };
    world.write("start", "64");
    let _taker = world.taker("t", &[]);
    world.write("w.toml", steps(5));
    world.sh("space submit w.toml; space wait 1").ok();
    assert_eq!(world.sh("space cat 1 --step judge --step report").ok(), "8\nfinal 8\n");
    assert!(
        outcomes(&world, "1").contains(
            "judge[3]:S judge[4]:- judge[5]:- report:S third[1]:F third[2]:F third[3]:S third[4]:-"
        )
    );
    world.write("w.toml", steps(2));
    world.sh("space run w.toml").ends(1, "has not ended with small");
    assert!(outcomes(&world, "2").contains("judge[2]:F report:-"));
}

#[test]
fn a_retry_resumes_from_the_failed_steps_and_keeps_finished_work() {
    let mut world = World::new();
    let (ran, mended) = (world.note("ran", "$0"), world.path("mended"));
    let steps = format!(
        r#"first: command = ['sh', '-c', '{ran}; seq 3', 'first']
        each: each-line = 'step:first' ; command = ['sh', '-c', '{ran}; test $0 != 2 -o -e {}', '{{}}']
        merge: input = 'step:each/stdout' ; command = 'ls each'
        lost: input = 'step:first/missing' ; command = 'cat missing'"#,
        mended.display()
    );
    world.write("w.toml", toml(&steps));
    let _taker = world.taker("t", &[]);
    world.sh("space run w.toml").ends(1, "job 1.1 of step first has no output missing");
    assert_eq!(outcomes(&world, "1"), "each:SFS first:S lost:F merge:-");
    world.sh("space purge 1 --step first").ends(3, "may need these jobs");
    world.sh("space retry 1 -- true").ends(2, "name one with --step");
    world.start_server(&[]);
    world.write("mended", "here\n");
    world.sh("space retry 1 --step lost --input mended=missing; space retry 1; space wait 1").ok();
    assert_eq!(world.sh("space cat 1 --step merge --step lost").ok(), "1\n2\n3\nhere\n");
    assert_eq!(world.sh("sort ran | xargs").ok(), "1 2 2 3 first\n");
}

#[test]
fn a_workflow_goes_on_after_a_restart_with_no_client() {
    let mut world = World::new();
    let workflow = Workflow::new()
        .step(Step::new("list", JobSpec::shell(format!("{}; seq 3", world.gate("go")))))
        .step(Step::new("each", JobSpec::program("echo").arg("{}")).each_line("list", "stdout"))
        .step(Step::new("sum", JobSpec::shell("cat each/*/stdout")).input("each", "stdout", ""))
        .step(Step::new("never", JobSpec::program("true")).after("sum", When::Failure));
    world.client().submit_workflow(&BatchOptions::default(), workflow).unwrap();
    world.sh("space hold 1 --step each --step sum").ok();
    let _taker = world.taker("t", &[]);
    world.write("go", "");
    for (done, next) in [("list", "each"), ("each", "sum")] {
        world.sh(&format!("space wait 1 --step {done}")).ok();
        world.start_server(&[]);
        world.sh(&format!("space release 1 --step {next}")).ok();
        world.shows("space status 1 --json", "\"fans_out\":false,\"after\":[\"list\"]");
    }
    assert!(world.client().wait(1).unwrap().is_success());
    assert_eq!(world.sh("space cat 1 --step sum").ok(), "1\n2\n3\n");
}

#[test]
fn mistakes_are_named_before_anything_runs() {
    let world = World::new();
    let cases = [
        ("a: command = 'x' ; after = 'b'\nb: command = 'x' ; input = 'step:a'", "a -> b -> a"),
        ("a: command = 'x' ; after = 'c'", "names the step c"),
        ("a: command = 'x'\na: command = 'y'", "two steps are named a"),
        (
            "a: command = 'x' ; each_line = 'f'",
            "line 4, column 1: each_line: there is no such key; did you mean each-line?",
        ),
        ("a: command = 'x' ; time = 30", "line 1, column 1: step a: invalid value '30' for 'time"),
        ("a: command = 'x' ; priority = 1", "put it above the first step"),
        ("a: cpus = 1", "nothing to run"),
        ("a: command = 'x' ; input = 'gone'", "step a: the input gone"),
        ("a: command = 'x", "line 3"),
    ];
    for (steps, words) in cases {
        world.write("w.toml", toml(steps));
        world.sh("space submit w.toml").ends(2, words);
        world.sh("space graph w.toml").ends(2, words);
    }
    world.sh("space submit w.toml w.toml").ends(2, "submit it alone");
    assert_eq!(world.client().info().unwrap().jobs, 0);
}

#[test]
fn a_steps_name_stays_text_in_the_graph() {
    let world = World::without_server();
    world.write(
        "w.toml",
        toml("a\"];x\\: command = 'x' ; range = '1-2'\nb: command = 'y' ; after = 'a\"];x\\:always'"),
    );
    assert!(
        world
            .sh("space graph - <w.toml")
            .ok()
            .contains(r#""a\"];x\\" -> "b" [label="always", style=dashed];"#)
    );
    let jobs = world.sh("space submit --dry-run --json w.toml").json();
    assert_eq!(jobs.iter().map(|job| job["after"].to_string()).collect::<Vec<_>>(), ["[]", "[]", "[1,2]"]);
}

#[test]
#[ignore = "needs curl and xmllint"]
fn the_manuals_document_is_valid_and_runs_over_rest() {
    let world = World::new();
    let manual = std::fs::read_to_string(format!("{REPOSITORY}/docs/reference/workflows.md")).unwrap();
    world.write("w.xml", manual.split("```xml\n").nth(1).unwrap().split("```").next().unwrap());
    world.sh(&format!("xmllint --nonet --noout --schema {REPOSITORY}/schemas/jobspace.xsd w.xml")).ok();
    let _taker = world.taker("t", &[]);
    world
        .sh(&format!(". {REPOSITORY}/examples/common.sh; call batches --data-binary @w.xml && space wait 1"))
        .ok();
    assert_eq!(world.sh("space cat 1 --step factor").ok(), "1:\n2: 2\n3: 3\n");
    assert_eq!(world.sh("space run w.xml").ok(), "1\n2\n3\n1:\n2: 2\n3: 3\n");
}

#[test]
#[ignore = "needs ../shared"]
fn pegasus_workflows_have_their_counts_and_critical_paths() {
    let world = World::without_server();
    let files = [
        ("Montage_25", 25, 45, 227.75, 46.51),
        ("Montage_1000", 1000, 2485, 11378.69, 368.46),
        ("CyberShake_30", 30, 52, 760.53, 221.84),
        ("Epigenomics_24", 24, 27, 17720.15, 5581.05),
        ("Inspiral_30", 30, 35, 6617.07, 1335.18),
    ];
    for (name, tasks, edges, sum, path) in files {
        let file = format!("{REPOSITORY}/../shared/workflows/{name}.xml");
        let listed = world.space(&["submit", "--dry-run", "--json", &file]);
        let (jobs, parents) = (listed.json(), |job: &Value| job["after"].as_array().unwrap().len());
        assert_eq!((jobs.len(), jobs.iter().map(parents).sum()), (tasks, edges), "{name}");
        assert_eq!(listed.stderr.contains("different sizes"), name != "Epigenomics_24", "{name}");
        assert_eq!(world.space(&["graph", &file]).ok().matches("->").count(), edges);
        for (cores, seconds) in [("1", sum), ("1000", path)] {
            let figures =
                &world.space(&["simulate", &file, "--sites", cores, "--policy", "fair", "--json"]).json()[0];
            assert_eq!(
                [&figures["makespan_seconds"], &figures["lower_bound_seconds"]].map(|time| (time
                    .as_f64()
                    .unwrap()
                    * 100.0)
                    .round()
                    / 100.0),
                [seconds; 2],
                "{name}"
            );
        }
    }
    let names = "mProjectPP mDiffFit mConcatFit mBgModel mBackground mImgTbl mAdd mShrink mJPEG".split(' ');
    world.write("site", names.fold("[applications]\n".to_owned(), |site, name| site + name + " = 'true'\n"));
    world
        .sh(&format!("space run --local --config site {REPOSITORY}/../shared/workflows/Montage_25.xml"))
        .ends(0, "25 succeeded");
}

#[test]
fn a_branch_that_has_lost_ends_whole_and_its_failures_are_handled() {
    let world = World::new();
    let steps = r#"
        prepare: command = 'sleep 600'
        slow: after = 'prepare' ; range = '1-2' ; command = 'true'
        loop: command = 'sleep 600' ; repeat = 3
        lone: command = 'false'
        stuck: after = 'lone' ; command = 'true'
        quick: after = 'stuck:always' ; command = 'echo won >o'
        pick: first-of = ['quick', 'slow', 'loop', 'stuck']
        use: input = 'step:pick/o' ; command = 'cat pick/1/o'"#;
    world.write("w.toml", toml(steps));
    let _taker = world.taker("t", &["--cpus", "4"]);
    assert_eq!(world.sh("space run w.toml").ok(), "won\n");
    assert_eq!(
        outcomes(&world, "1"),
        "lone:F loop[1]:- loop[2]:- loop[3]:- prepare:- quick:S slow:-- stuck:- use:S"
    );
}

#[test]
fn a_retry_of_what_a_finished_workflow_waited_for_leaves_it_as_it_is() {
    let mut world = World::new();
    let _taker = world.taker("t", &[]);
    world.write("w.toml", toml("a: command = 'false'\nfix: after = 'a:failure' ; command = 'true'\nc: after = 'a' ; command = 'true'"));
    world.sh("space submit -- false; space submit --after 1:failure w.toml; space submit --after 1:always w.toml").ok();
    world.sh("space wait 2 && space wait 3 && space purge 3.1").ok();
    world.start_server(&[]);
    world.sh("space retry 1 -- true && space wait 1 && space wait 2 && space wait 3").ok();
    assert_eq!(outcomes(&world, "3"), "c:- fix:S");
}

#[test]
fn nothing_is_overwritten_or_dropped_in_silence() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let run = |steps: &str| {
        world.write(
            "w.toml",
            toml(&format!("a: command = \"\"\"echo 1 >x ; \"\"\"\n{steps}")).replace('\n', "\r\n"),
        );
        world.sh("space run w.toml")
    };
    run("b: command = 'echo 2 >x'\nc: input = ['step:a=.', 'step:b=.'] ; command = 'true'")
        .ends(1, "both be its input x");
    run("b: input = 'step:a/x' ; cwd = '.' ; command = 'true'").ends(2, "would overwrite");
    run("b: input = 'step:a/../x' ; command = 'true'").ends(2, "names no output");
    run("b: each-line = 'step:a/none' ; command = 'true'").ends(1, "no output none");
    world.sh("space retry last --env A=1").ends(3, "has not fanned out");
    world.sh("space submit --after 1:failed -- true").ends(0, "an exception named failed");
    let large = Step::new("a", JobSpec::program("x").arg("x".repeat(100_000)))
        .repeat(space_client::Repeat::rounds(1000));
    assert!(Workflow::new().step(large).compile_within(32 << 20).unwrap_err().0.contains("too large"));
}
