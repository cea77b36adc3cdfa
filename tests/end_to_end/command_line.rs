//! The main path through the `space` command.

use rustix::process::Signal;
use serde_json::json;
use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use test_support::world::{REPOSITORY, Ran, World, until};

#[test]
fn the_readmes_command_runs_a_hundred_jobs_and_leaves_nothing() {
    let world = World::without_server();
    let ran = world
        .space(&["run", "--local", &format!("{REPOSITORY}/examples/date.jsdl"), "--range", "1-100"])
        .ends(0, "100 jobs: 100 succeeded in");
    assert_eq!(
        (ran.stdout.lines().filter(|line| line.contains(':')).count(), ran.stderr.lines().count()),
        (100, 1)
    );
    assert_eq!((world.temporary(), std::fs::read_dir(world.path("")).unwrap().count()), (vec![], 0));
}

#[test]
fn separate_processes_share_a_batch() {
    let world = World::new();
    assert_eq!(
        std::fs::metadata(world.data().join("access.toml")).unwrap().permissions().mode() & 0o777,
        0o600
    );
    let _takers = ["north", "south"].map(|name| world.taker(name, &["--cpus", "1"]));
    let code = format!("{}; echo {{}}; echo e{{#}} >&2; [ {{}} != 17 ]", world.gate("go"));
    assert_eq!(world.space(&["submit", "--range", "11-30", "--shell", "--", &code]).ok(), "1\n");
    until("both takers run a job", || {
        (world.space(&["status", "1", "--json"]).json()[0]["running"] == 2).then_some(())
    });
    world.space(&["wait", "last", "--timeout", "50ms"]).ends(4, "timed out");
    world.write("go", "");
    world.space(&["wait", "last"]).ends(1, "19 succeeded, 1 failed");

    let status = world.space(&["status", "--json"]).json().remove(0);
    for (key, count) in [
        ("batch", 1),
        ("jobs", 20),
        ("waiting", 0),
        ("new", 0),
        ("submitted", 0),
        ("running", 0),
        ("done", 20),
        ("succeeded", 19),
        ("failed", 1),
        ("cancelled", 0),
        ("skipped", 0),
    ] {
        assert_eq!(status[key], count, "{key}");
    }
    let failed = world.space(&["jobs", "1", "--failed", "--json"]).json().remove(0);
    for (key, value) in json!({"id": "1.7", "batch": 1, "status": "DONE", "outcome": "FAILED", "exit_code": 1, "signal": null, "attempts": 1, "owner": "admin"}).as_object().unwrap() {
        assert_eq!(failed.get(key), Some(value), "{key}");
    }
    assert!(
        ["run_seconds", "cpu_seconds", "peak_memory"].iter().all(|key| failed[key].as_f64().unwrap() > 0.0),
        "{failed}"
    );
    let takers: BTreeSet<String> = world
        .space(&["jobs", "--json"])
        .json()
        .iter()
        .map(|job| job["taker"].as_str().unwrap().into())
        .collect();
    assert_eq!(
        (takers, world.space(&["takers", "--json"]).json().len()),
        (["north".into(), "south".into()].into(), 2)
    );
    assert_eq!(
        world.space(&["cat", "1"]).ends(1, "did not succeed").stdout,
        (11..=30).map(|n| format!("{n}\n")).collect::<String>()
    );
    assert_eq!(world.sh("echo 1.2-3 | space cat - --stderr --label").ok(), "1.2\te2\n1.3\te3\n");
    let why = format!(
        "1 job failed, from 1.7 (17), on {}: exited with code 1\n    | e7",
        failed["taker"].as_str().unwrap()
    );
    assert!(world.space(&["why", "1"]).ok().contains(&why));
    world.space(&["wait", "1.1-6"]).ok();
    world.space(&["fetch", "1", "--into", "out"]).ends(1, "did not succeed");
    assert_eq!([world.read("out/20/stdout"), world.read("out/20/stderr")], ["30\n", "e20\n"]);
}

#[test]
fn arguments_arrive_unchanged() {
    let arguments = ["", "a b", "'\"", "$HOME", "*", "line\nbreak", "<>&", "-n", " padded ", "{}", "\u{1b}é"];
    let ran = World::without_server()
        .space(&[&["run", "--local", "--", "printf", "[%s]"], &arguments[..]].concat());
    assert_eq!(ran.ok(), arguments.map(|argument| format!("[{argument}]")).concat());
}

#[test]
fn a_command_file_gives_one_job_for_each_real_line() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    for text in [
        "\necho a\n\n  \necho {} b\n\n",
        "echo a\r\n\r\necho {} b\r\n",
        "\u{feff}echo a\n# note\\\necho {} b",
    ] {
        assert_eq!(
            world.space(&["run", "--commands", &world.write("commands", text)]).ok(),
            "a\n{} b\n",
            "{text:?}"
        );
    }
    world.space(&["submit", "--commands", &world.write("commands", "")]).ends(2, "holds no command");
}

#[test]
fn one_bad_file_names_itself_and_nothing_is_submitted() {
    let world = World::new();
    let good = std::fs::read(format!("{REPOSITORY}/examples/date.jsdl")).unwrap();
    for name in ["jobs/a.jsdl", "jobs/c.xml"] {
        world.write(name, &good);
    }
    for (bad, words) in [
        ("<a>\n <b></a>", "b.jsdl: line 2, column 5"),
        ("<!DOCTYPE a SYSTEM 'x'><a/>", "b.jsdl: line 1, column 1: a DOCTYPE"),
        ("<a/>", "b.jsdl: there is no JobDefinition"),
    ] {
        world.write("jobs/b.jsdl", bad);
        world.space(&["submit", "jobs"]).ends(2, words);
    }
    assert_eq!(world.space(&["status", "--json"]).ok(), "");
    std::fs::remove_file(world.path("jobs/b.jsdl")).unwrap();
    assert_eq!(world.space(&["submit", "jobs", "--json"]).json()[0]["jobs"], 2);
}

#[test]
fn a_piped_workflow_is_known_by_its_steps_however_late_they_come() {
    let text = format!("#{}\n[[step]]\nname = 'a'\ncommand = ['true']\n", "é".repeat(3000));
    let world = World::without_server();
    let ran = Ran::of(world.command("space").args(["submit", "--dry-run", "-"]), text.as_bytes());
    assert_eq!(ran.ok(), "1\ta\ttrue\n");
}

#[test]
fn a_key_returns_the_same_batch_and_refuses_other_jobs() {
    let world = World::new();
    let submit = |range| world.space(&["submit", "--key", "k", "--range", range, "--", "true"]);
    assert_eq!([submit("1-5").ok(), submit("1-5").ok()], ["1\n", "1\n"]);
    submit("1-6").ends(3, "another key");
}

#[test]
fn errors_have_their_exit_statuses_and_name_the_fix() {
    let mut world = World::without_server();
    world.space(&["status"]).ends(3, "--local").ends(3, "space-server");
    let job =
        world.space(&["submit", "--dry-run", "--json", "--", "/bin/echo", "hello world"]).json().remove(0);
    assert_eq!(
        [&job["index"], &job["executable"], &job["application"], &job["arguments"], &job["after"]],
        [&json!(1), &json!("/bin/echo"), &json!(null), &json!(["hello world"]), &json!([])]
    );
    world.space(&["submit", "--time", "30:00", "--", "true"]).ends(2, "1h30m");
    world.space(&["submit", "--range", "1-100000", "--range", "1-100000", "--", "true"]).ends(2, "limit");
    world.start_server(&[]);
    world.space(&["status", "7"]).ends(3, "no batch 7");
    world.space(&["status", "7.x.1", "0"]).ends(2, "not an ID");
    world
        .space(&["status", "--url", &world.access().url, "--token-file", &world.write("token", "wrong\n")])
        .ends(3, "token");
    Ran::of(world.command("job-taker").env("SPACE_URL", world.access().url).env("SPACE_TOKEN", "wrong"), b"")
        .ends(3, "token");
    world.sh("space-server --listen 127.0.0.1:0").ends(2, "another server is using");
    world.server = None;
    world.space(&["status"]).ends(3, "cannot reach");
}

#[test]
fn lists_take_commas_and_json_is_printed_or_refused() {
    let world = World::new();
    let _taker = world.taker("t", &["--tag", "a,b", "--tag", "c"]);
    let json = |line: &str| world.sh(&format!("space {line} --json")).ends(0, "").json().remove(0);
    assert_eq!(json("takers list")["tags"].as_array().unwrap().len(), 3);
    world.sh("space run --tag a,c --site other,t -- echo x").ok();
    assert_eq!(json("why 1.1")["history"][0]["taker"], "t");
    assert_eq!(json("fetch 1 --into out"), json!({ "into": "out", "written": 2, "unchanged": 0 }));
    assert_eq!(json("fetch 1 --into out"), json!({ "into": "out", "written": 0, "unchanged": 2 }));
    world.sh("space cat 1 --json").ends(2, "space jobs --json");
    world.sh("space data get name - --json").ends(2, "space data list --json");
    assert_eq!(json("takers drain t"), json!({ "changed": 1 }));
}

#[test]
fn ctrl_c_says_what_becomes_of_the_jobs() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    for (local, name, words) in
        [(None, "remote", "keep running as batch 1"), (Some("--local"), "local", "stopped")]
    {
        let code = format!("echo $$ >{}; {}", world.path(name).display(), world.gate("go"));
        let mut run = world
            .spawn(world.command("space").arg("run").args(local).args(["--shell", "--", &code]), "run.log");
        let pid = world.words(name, 1).remove(0);
        until("the batch is known to the command", || {
            (local.is_some() || world.client().info().unwrap().waiters >= 2).then_some(())
        });
        run.signal(Signal::INT);
        assert_eq!(run.exit_code(), Some(130));
        assert!(world.read("run.log").contains(words), "{}", world.read("run.log"));
        assert_eq!(test_support::world::is_alive(&pid), local.is_none());
    }
}

#[test]
fn run_can_be_interrupted_while_nobody_reads_its_output() {
    let world = World::without_server();
    let mut run = world.spawn(
        world
            .command("space")
            .args(["run", "--local", "--", "seq", "1000000"])
            .stdout(std::process::Stdio::piped()),
        "run.log",
    );
    std::io::Read::read_exact(run.0.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    run.signal(Signal::TERM);
    assert_eq!(run.exit_code(), Some(130));
}

#[test]
fn help_is_installed_as_a_share_folder_has_it() {
    let world = World::without_server();
    world.space(&["install-help", "share"]).ends(0, "under share");
    let has = |file: String, words: &str| {
        let text = world.read(&format!("share/{file}")).replace("\\-", "-");
        assert!(text.contains(words), "{file} lacks {words}");
    };
    for (program, option) in
        [("space", "each-file"), ("space-server", "retain"), ("job-taker", "relay-listen")]
    {
        has(format!("bash-completion/completions/{program}"), option);
        has(format!("zsh/site-functions/_{program}"), option);
        has(format!("fish/vendor_completions.d/{program}.fish"), option);
    }
    for (page, words) in [
        ("space", "Exit status"),
        ("space-submit", "--split-fasta"),
        ("space-tuple-take", "--lease"),
        ("space-server", "--retain"),
        ("space-server-backup", "--force"),
        ("job-taker", "--relay-listen"),
        ("job-taker-check", "--timeout"),
    ] {
        has(format!("man/man1/{page}.1"), words);
    }
    assert!(!world.read("share/zsh/site-functions/_space").contains(":FILE:N:"));
    world.space(&["install-help", &world.write("file", "")]).ends(2, "file/bash-completion");
}

#[test]
#[ignore = "needs Bash"]
fn bash_completes_the_options_of_each_programs_verbs() {
    let world = World::without_server();
    world.space(&["install-help", "."]).ok();
    let code = r#". "bash-completion/completions/$1"; COMP_WORDS=("$@"); COMP_CWORD=2
        "_${1//-/__}" "$1" "$3" "$2"; echo "${COMPREPLY[*]}""#;
    for (line, completed) in [
        ("space submit --each-f", "--each-file\n"),
        ("space-server backup --fo", "--force\n"),
        ("job-taker check --timeo", "--timeout\n"),
    ] {
        let ran = Ran::of(world.command("bash").args(["-c", code, "bash"]).args(line.split(' ')), b"");
        assert_eq!(ran.ok(), completed, "{line}");
    }
}

#[test]
fn first_mistakes_are_told_their_fix() {
    let world = World::new();
    world.write("fit.sh", "#!/bin/sh\necho fitted");
    world.sh("space submit ./fit.sh").ends(2, "put -- before it");
    world.sh("space submit --dry-run -- sh fit.sh").ends(0, "add --input fit.sh");
    world.sh("space submit --dry-run -- fit.sh").ends(0, "write ./fit.sh");
    for fine in ["-- ./fit.sh", "--input fit.sh -- sh fit.sh", "--cwd . -- sh fit.sh"] {
        assert!(!world.sh(&format!("space submit --dry-run {fine}")).stderr.contains("not copied"));
    }
    world.sh(&format!("XDG_DATA_HOME=$PWD space ready {}", world.access().url)).ok();

    let _taker = world.taker("t", &[]);
    world.sh("mkdir in; touch in/a in/b; space run --each-file 'in/*' -- false {}").ends(1, "2 failed");
    world.sh("echo new >in/b; space retry 1").ends(0, "job 1.2 gets the old one");
    world.sh("space wait 1; space retry 1 --input in/b").ends(0, "only some jobs, such as 1.2");
}
