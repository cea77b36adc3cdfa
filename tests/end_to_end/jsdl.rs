//! JSDL: limits, staging, and the samples from other systems.

use space_model::jsdl::{CORE, POSIX};
use space_model::xml::{Document, escape};
use test_support::world::{REPOSITORY, Ran, World, is_alive, until};

fn shared(path: &str) -> String {
    format!("{REPOSITORY}/../shared/jsdl/{path}")
}

/// Runs shell code with further elements in its POSIXApplication and its JobDescription.
fn run(world: &World, code: &str, posix: &str, rest: &str) -> Ran {
    let program = format!(
        "<Executable>/bin/sh</Executable><Argument>-c</Argument><Argument>{}</Argument>",
        escape(code)
    );
    let text = format!(
        "<JobDefinition xmlns='{CORE}'><JobDescription>{rest}<Application><POSIXApplication xmlns='{POSIX}'>{program}{posix}</POSIXApplication></Application></JobDescription></JobDefinition>"
    );
    // A job whose staging fails is tried four times, by default with seven seconds of pauses.
    world.space(&["run", "--retry-delay=1ms", &world.write("jobs/job.jsdl", text)])
}

fn staging(name: &str, end: &str, uri: &str, rest: &str) -> String {
    format!("<DataStaging><FileName>{name}</FileName><{end}><URI>{uri}</URI></{end}>{rest}</DataStaging>")
}

fn flag(flag: &str) -> String {
    format!("<CreationFlag>{flag}</CreationFlag>")
}

#[test]
fn posix_limits_are_enforced() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let limit = |name: &str, value: u64| format!("<{name}Limit>{value}</{name}Limit>");
    let set = [
        ("OpenDescriptors", 17),
        ("StackSize", 1 << 20),
        ("CoreDump", 0),
        ("DataSegment", 1 << 30),
        ("LockedMemory", 4096),
        ("VirtualMemory", 1 << 31),
    ];
    let shown = run(
        &world,
        "for option in n s c d l v; do ulimit -$option; done",
        &set.map(|(name, value)| limit(name, value)).concat(),
        "",
    );
    assert_eq!(shown.ok(), "17\n1024\n0\n1048576\n4\n2097152\n");
    let passed = [
        ("FileSize", 1000, "exec head -c 5000 /dev/zero >f", "file size"),
        ("CPUTime", 1, "while :; do :; done", "CPU time"),
        ("WallTime", 1, "sleep 600", "time limit"),
        ("ProcessCount", 3, "sleep 600 & sleep 600 & sleep 600 & wait", "3 processes"),
        ("ThreadCount", 2, "sleep 600 & sleep 600 & wait", "2 threads"),
        ("Memory", 20 << 20, "head -c 90M /dev/zero | tail -c 80M | sleep 600", "memory limit of 20M"),
    ];
    for (name, value, code, reason) in passed {
        run(&world, code, &limit(name, value), "").ends(1, reason);
    }
}

#[test]
fn streams_folders_file_systems_and_staging_flags_are_honoured() {
    let world = World::new();
    let scratch = world.path("scratch");
    let _taker = world.taker(
        "t",
        &["--config", &world.write("site", format!("[file_systems]\nSCRATCH = '{}'", scratch.display()))],
    );
    for (name, text) in
        [("jobs/beside", "beside\n"), ("scratch/kept", "old\n"), ("log", "before\n"), ("precious", "old\n")]
    {
        world.write(name, text);
    }
    let (on_scratch, file) =
        ("<FilesystemName>SCRATCH</FilesystemName>", |name| format!("file://{}", world.path(name).display()));
    let stagings = [
        staging("in", "Source", "beside", ""),
        staging("in", "Source", "data:,inline%0A", &flag("append")),
        staging("kept", "Source", "data:,new", &(flag("dontOverwrite") + on_scratch)),
        staging(
            "gone",
            "Source",
            &file("log"),
            &format!("{on_scratch}<DeleteOnTermination>true</DeleteOnTermination>"),
        ),
        staging("out", "Target", &file("log"), &flag("Append")),
        staging("out", "Target", &file("precious"), &flag("dontOverwrite")),
        staging("out", "Target", "renamed", ""),
    ];
    let posix = "<Argument filesystemName='SCRATCH'>kept</Argument><Environment name='G' filesystemName='SCRATCH'>gone</Environment>\
        <Input>in</Input><Output>out</Output><Error>err</Error><WorkingDirectory>sub</WorkingDirectory>";
    run(&world, "cat - \"$0\" \"$G\"; basename $PWD >&2", posix, &stagings.concat()).ok();
    let expected = "beside\ninline\nold\nbefore\n";
    assert_eq!(
        [
            world.read("results-1/1/renamed"),
            world.read("results-1/1/err"),
            world.read("log"),
            world.read("precious")
        ],
        [expected, "sub\n", &format!("before\n{expected}"), "old\n"]
    );
    assert!(!scratch.join("gone").exists());
}

#[test]
fn a_file_sweep_gives_each_job_its_own_text() {
    let world = World::without_server();
    world.write("in.cfg", "seed=@S@ @S@\n");
    let sweep = "<Sweep xmlns='http://schemas.ogf.org/jsdl/2009/03/sweep'><Assignment><FileSweep><TemplateFile><FileName>in.cfg</FileName></TemplateFile>\
        <FileToken value='@S@'/></FileSweep><LoopDouble start='0.5' end='1' step='0.5'/></Assignment></Sweep>";
    let program = format!(
        "<Application><POSIXApplication xmlns='{POSIX}'><Executable>cat</Executable><Argument>in.cfg</Argument></POSIXApplication></Application>"
    );
    let text = format!(
        "<JobDefinition xmlns='{CORE}'><JobDescription>{program}{}</JobDescription>{sweep}</JobDefinition>",
        staging("in.cfg", "Source", "in.cfg", "")
    );
    assert_eq!(
        world.space(&["run", "--local", &world.write("job.jsdl", text)]).ok(),
        "seed=0.5 0.5\nseed=1.0 1.0\n"
    );
}

#[test]
fn the_site_bounds_staging_and_brings_other_schemes() {
    let world = World::new();
    let (open, secret) = (world.write("open/a", "a\n"), world.write("secret", "s"));
    std::os::unix::fs::symlink(&secret, world.path("open/link")).unwrap();
    let folder = world.path("open").display().to_string();
    let site = format!(
        "[staging]\nfolders = ['{folder}']\nhosts = ['vault']\n[staging.schemes.vault]\nget = ['sh', '-c', 'echo \"$0\" >\"$1\"', '{{uri}}', '{{path}}']\nput = ['cp', '{{path}}', '{folder}/put']"
    );
    let _taker = world.taker("t", &["--config", &world.write("site", site)]);
    let stagings = [
        staging("a", "Source", &open, ""),
        staging("v", "Source", "vault://vault/$(x)", ""),
        staging("v", "Target", "vault://vault/y", ""),
    ];
    assert_eq!(run(&world, "cat a v", "", &stagings.concat()).ok(), "a\nvault://vault/$(x)\n");
    assert_eq!(world.read("open/put"), "vault://vault/$(x)\n");
    for uri in [
        secret.clone(),
        format!("{folder}/link"),
        folder.clone(),
        format!("{folder}/../secret"),
        "http://localhost:1/".into(),
    ] {
        run(&world, "true", "", &staging("x", "Source", &uri, "")).ends(1, "does not allow");
    }
    run(&world, "echo >x", "", &staging("x", "Target", &secret, "")).ends(1, "does not allow");
}

#[test]
fn a_site_s_command_ends_with_all_that_it_started() {
    let world = World::new();
    let get = format!("sleep 600 & {}; wait", world.note("pids", "$!"));
    let site = format!("staging.hosts = ['vault']\nstaging.schemes.vault.get = ['sh', '-c', '{get}']");
    let _taker = world.site("t", &site);
    world.sh("space submit --input vault://vault/x -- true").ok();
    let pid = world.words("pids", 1).remove(0);
    world.sh("space cancel 1").ok();
    until("the command's child has ended", || (!is_alive(&pid)).then_some(()));
}

#[test]
#[ignore = "needs nginx"]
fn web_servers_are_sources_and_targets() {
    let world = World::new();
    let (_nginx, url) = world.nginx();
    let host = url.trim_start_matches("http://").split(':').next().unwrap();
    let _taker = world.taker("t", &["--config", &world.write("site", format!("staging.hosts = ['{host}']"))]);
    world.write("web/in", test_support::world::noise(1, 3 << 20));
    run(
        &world,
        "cp in out",
        "",
        &(staging("in", "Source", &format!("{url}/in"), "")
            + &staging("out", "Target", &format!("{url}/a/out"), "")),
    )
    .ok();
    world.sh(&format!("cmp web/in web/a/out && space run --input '{url}/in?a=b' -- test -s in")).ok();
    run(&world, "true", "", &staging("in", "Source", &format!("{url}/none"), "")).ends(1, "404");
    run(&world, "true", "", &staging("in", "Source", &format!("{url}/away"), "")).ends(1, "does not allow");
}

/// The rows of EXPECTED.tsv.
fn samples() -> Vec<Vec<String>> {
    let table = std::fs::read_to_string(shared("EXPECTED.tsv")).unwrap();
    let rows: Vec<Vec<String>> =
        table.lines().skip(1).map(|line| line.split('\t').map(String::from).collect()).collect();
    assert_eq!(rows.len(), std::fs::read_dir(shared("files")).unwrap().count());
    rows
}

#[test]
#[ignore = "needs ../shared"]
fn every_sample_gives_its_expected_verdict() {
    let world = World::without_server();
    for row in samples() {
        let ran = world.space(&["submit", "--dry-run", "--json", &shared(&format!("files/{}", row[0]))]);
        if row[1] == "refuse" {
            assert_eq!(ran.ends(2, &row[0]).stdout, "");
            continue;
        }
        let jobs = ran.ends(0, "nothing was submitted").json();
        let program = jobs[0]["executable"]
            .as_str()
            .map(String::from)
            .or(jobs[0]["application"].as_str().map(|name| format!("app:{name}")));
        assert_eq!(
            (jobs.len().to_string(), program.unwrap_or_default()),
            (row[2].clone(), row[3].clone()),
            "{}",
            row[0]
        );
        assert_eq!(
            jobs[0]["arguments"],
            serde_json::from_str::<serde_json::Value>(&row[4]).unwrap(),
            "{}",
            row[0]
        );
    }
}

#[test]
#[ignore = "needs ../shared"]
fn the_safe_samples_run() {
    let world = World::new();
    let _taker = world.taker("t", &["--cpus", "8"]);
    let sample = |name| shared(&format!("files/{name}.jsdl"));
    let sleepers = ["bespp-sleep-workdir", "bespp-sleep-hpc", "unicore-hpcp-sleep-ogf-namespace"].map(sample);
    world.space(&["submit", &sleepers[0], &sleepers[1], &sleepers[2]]).ok();
    let run = |name| world.space(&["run", "--into", name, &sample(name)]);
    assert_eq!(run("gridsam-helloworld").ok(), "hello world\n");
    assert_eq!(
        run("unicore-sweep-example1").ok(),
        ["cat", "dog", "bird"]
            .map(|animal| format!("The quick brown {animal} jumps over the lazy dog\n"))
            .concat()
    );
    for (name, file) in [
        ("unicore-date-redirect", "myout"),
        ("jsaga-date", "stdout.txt"),
        ("jsaga-job-wrapper", "stdout.txt"),
        ("unicore-ucc-date", "stdout"),
        ("unicore-date-cputime", "stdout"),
        ("unicore-date-inlinedata", "stdout"),
    ] {
        run(name).ok();
        assert!(world.read(&format!("{name}/1/{file}")).contains(':'), "{name}");
    }
    assert!(run("genesis2-ls").ok().is_empty() && run("unicore-ls-stagein").ok().contains("infile.txt"));
    run("unicore-false").ends(1, "exited with code 1");
    run("genesis2-ls-sweep-1000").ends(1, "1000 failed");
    world.space(&["wait", "1"]).ends(0, "3 succeeded");
}

#[test]
#[ignore = "needs ../shared and xmllint"]
fn the_jsdl_that_we_write_is_valid() {
    let world = World::new();
    let accepted = samples().into_iter().filter(|row| row[1] == "accept");
    let read = accepted.map(|row| {
        space_model::jsdl::read(
            Document::read(&std::fs::read(shared(&format!("files/{}", row[0]))).unwrap()).unwrap().root(),
        )
        .unwrap()
    });
    for (number, jobs) in read.enumerate() {
        world.write(
            &format!("written/{number}"),
            space_model::jsdl::write(&jobs.specs[0].jobs(1).next().unwrap().1).to_string(),
        );
    }
    world.write("a b%", "x");
    let options = "--range 1-1 --input 'a b%' --input 'http://host.invalid/a b[%' --output '*.x' --env 'K= v' --setup true --cpus 2 --memory 1G --gpus 1 --nodes 2 --time 1500ms";
    world.sh(&format!("space submit {options} --tag t --site s --host h --os plan9 --arch aarch64 --program-for x86=y -- x '' '<&>'")).ok();
    let tuple = Document::parse(&world.space(&["tuple", "read"]).ok()).unwrap();
    let holder = tuple.root().child("JSDL").unwrap();
    world.write("written/options", tuple.cut(&[tuple.root(), holder, &holder.children[0]]));
    world.sh(&format!("xmllint --nonet --noout --schema {} written/*", shared("xsd/all.xsd"))).ok();
}

#[test]
fn staging_loses_no_file() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let (folder, delete) =
        (world.path("wd").display().to_string(), "<DeleteOnTermination>true</DeleteOnTermination>");
    world.write("wd/mine", "mine");
    world.write("wd/occupied/x", "");
    let stagings = staging("mine", "Source", "data:,new", &(flag("dontOverwrite") + delete))
        + &staging("out", "Target", &format!("{folder}/occupied"), delete);
    run(&world, "echo made >out", &format!("<WorkingDirectory>{folder}</WorkingDirectory>"), &stagings)
        .ends(1, "cannot be sent");
    assert_eq!([world.read("wd/mine"), world.read("results-1/1/out")], ["mine", "made\n"]);

    let to_folder = staging("f", "Target", &format!("{folder}/run#1/"), "");
    run(
        &world,
        "echo o; echo f >f",
        "<WorkingDirectory>sub</WorkingDirectory><Output>../o.txt</Output>",
        &to_folder,
    )
    .ok();
    assert_eq!([world.read("results-2/1/o.txt"), world.read("wd/run#1/f")], ["o\n", "f\n"]);
    run(&world, "true", "<Output>../../escaped</Output>", "").ends(1, "leads out");

    let tokens = ["$V1", "$V10"]
        .map(|token| format!("<Replace xmlns='urn:jobspace:1' text='{token}'>{}</Replace>", token.len()));
    assert_eq!(
        run(&world, "cat in", "", &staging("in", "Source", "data:,$V1 $V10", &tokens.concat())).ok(),
        "3 4"
    );
}
