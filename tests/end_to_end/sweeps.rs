//! Sweeps from the command line.

use crate::world::{REPOSITORY, Ran, World};

#[test]
fn sources_multiply_and_placeholders_work_everywhere() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.write("doses.csv", "Screen 4\r\n Drug ;dose\r\na;007\r\n\"b;c\";1,5\r\n");
    for name in ["cfg/1.txt", "cfg/2.txt"] {
        world.write(name, format!("{name}\n"));
    }
    let run = r#"space run --table doses.csv --param seed=1,2 --input 'cfg/{seed}.txt=in' --env 'D={dose}' --output 'out-{seed}' \
        --into saved --as '{drug}-{seed}/{file}' --shell -- 'echo {#} {drug} $D $(cat in) | tee out-{seed} other'"#;
    assert_eq!(
        world.sh(run).ok(),
        "1 a 007 cfg/1.txt\n2 a 007 cfg/2.txt\n3 b;c 1,5 cfg/1.txt\n4 b;c 1,5 cfg/2.txt\n"
    );
    assert!(world.read("saved/b;c-2/out-2").starts_with('4') && !world.path("saved/a-1/other").exists());
    assert_eq!(
        world.space(&["cat", "last", "--where", "seed=2", "--where", "drug=a"]).ok(),
        "2 a 007 cfg/2.txt\n"
    );
    let table = world.space(&["jobs", "last", "--csv"]).ok();
    assert!(
        table.starts_with("id,Drug,dose,seed,status,outcome,")
            && table.contains("\n1.3,b;c,\"1,5\",1,DONE,SUCCEEDED,0,"),
        "{table}"
    );

    assert_eq!(world.sh("echo x | space run --each-line - --range 8-9 -- echo {2}{1}").ok(), "8x\n9x\n");
    world.sh("space submit --range 1-2 --range 1-2 -- echo {}").ends(2, "{1}, {2}");
    let template = std::fs::read_to_string(format!("{REPOSITORY}/examples/date.jsdl"))
        .unwrap()
        .replace(">date<", ">day {}<");
    world.space(&["submit", &world.write("day.jsdl", template), "--range", "5-6"]).ok();
    assert_eq!(world.space(&["jobs", "last", "--json"]).json()[1]["name"], "day 6");
}

#[test]
fn a_value_stays_one_piece_of_text() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let values = "a  b\n$(touch x); `id` '\"\n=1+1\n*\n{#}\n";
    let list = world.write("list", values);
    assert_eq!(world.space(&["run", "--each-line", &list, "--", "printf", "%s\n", "{}"]).ok(), values);
    assert_eq!(
        world
            .space(&[
                "run",
                "--each-line",
                &list,
                "--output",
                "{}",
                "--shell",
                "--",
                "printf '%s\n' {} | tee \"{}\""
            ])
            .ok(),
        values
    );
    assert!(world.space(&["jobs", "2", "--csv"]).ok().contains("2.3,'=1+1,"));
}

#[test]
fn files_as_people_save_them_give_the_same_jobs() {
    let world = World::without_server();
    let options = [
        ("--each-line", "é a\nb\n", "echo {}"),
        ("--table", "x,y\né,1\nb,2\n", "echo {x} {y}"),
        ("--split-lines", "é\nb\nc\n", "cat {}; echo"),
        ("--split-fasta", ">é\nAC\nGT\n>b\nA\n>c\nT\n", "cat {}; echo"),
    ];
    for (option, clean, code) in options {
        let run = |bytes: &[u8]| {
            Ran::of(
                world.command("space").args([
                    "run",
                    "--local",
                    option,
                    if option.contains("split") { "-:2" } else { "-" },
                    "--shell",
                    "--",
                    code,
                ]),
                bytes,
            )
            .ok()
        };
        let (expected, windows) = (run(clean.as_bytes()), format!("\u{feff}{}", clean.replace('\n', "\r\n")));
        assert!(expected.contains('é'));
        let saved = [
            windows.clone().into_bytes(),
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            format!("\n{}", clean.replace('\n', "\n\n")).into(),
            clean.trim_end().into(),
        ];
        for bytes in saved {
            assert_eq!(run(&bytes), expected, "{option} {}", bytes.escape_ascii());
        }
    }
    world
        .space(&["submit", "--dry-run", "--split-fasta", &(world.write("x", "ACGT\n") + ":1"), "--", "true"])
        .ends(2, "line 1");
}

#[test]
fn each_file_stages_its_files_and_names_the_results() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.write("in/a b.txt", "1 2\n");
    world.write("in/c.txt", "x\n".repeat(5000));
    assert_eq!(
        world
            .sh("space run --each-file 'in/*.txt' --shell -- 'wc -w {} | tee {/.}.count'")
            .ends(0, "2 files in results-1")
            .stdout,
        "2 in/a b.txt\n5000 in/c.txt\n"
    );
    world.sh("space fetch last --into out --as '{/.}/{file}'").ok();
    assert_eq!(
        [world.read("out/a b/a b.count"), world.read("results-1/2/c.count")],
        ["2 in/a b.txt\n", "5000 in/c.txt\n"]
    );
    world.sh("space fetch last --into out --as '{file}'").ends(2, "both be saved");
    assert_eq!(
        world.sh("space run --cwd in --each-file \"$PWD/in/c*\" --shell -- 'echo {} >here; ls'").ok(),
        "a b.txt\nc.txt\nhere\n"
    );
    assert_eq!(world.read("in/here").trim(), world.path("in/c.txt").to_str().unwrap());
    world.sh("space submit --each-file 'none/*' -- true").ends(2, "no file matches none/*");
}

#[test]
fn a_watched_folder_submits_each_file_once() {
    let world = World::new();
    let job = std::fs::read(format!("{REPOSITORY}/examples/date.jsdl")).unwrap();
    world.write("drop/bad.jsdl", "<a>");
    for (round, name) in [(1, "drop/a.jsdl"), (2, "drop/b.jsdl")] {
        let ids = std::fs::File::create(world.path("ids")).unwrap();
        let _watch =
            world.spawn(world.command("space").args(["submit", "--watch", "drop"]).stdout(ids), "watch.log");
        world.write(name, &job);
        world.words("ids", round);
        assert_eq!(world.client().info().unwrap().jobs, round as u64);
        crate::world::until("the bad file is named", || {
            world.read("watch.log").contains("bad.jsdl is not submitted").then_some(())
        });
    }
}

#[test]
fn a_pattern_that_cannot_name_a_file_loses_none() {
    let world = World::without_server();
    world.sh("space run --local --as '../x{}' -- true").ends(2, "stays inside");
    world.sh("space run --local --range 1-3 --as '{file}' --into flat --shell -- 'echo {} >r{}; echo {} >same'").ends(2, "both be saved");
    assert_eq!(
        world.sh("cd flat; find . -type f | sort | xargs").ok(),
        "./job-1.2/same ./job-1.3/same ./r1 ./r2 ./r3 ./same\n"
    );
    let long = "x".repeat(256);
    world
        .sh(&format!("space run --local --param v={long},short --as '{{v}}' --into o -- touch f"))
        .ends(2, "too long");
    assert_eq!(world.sh("find o -name f | sort | xargs").ok(), "o/job-1.1/f o/short/f\n");
}

#[test]
fn likely_mistakes_are_named() {
    let world = World::without_server();
    let dry = |options: &str| world.sh(&format!("space submit --dry-run {options}"));
    dry("--param dose=1 -- echo {dose} {doze}").ends(0, "{doze} names no value");
    dry(&format!("--table {} -- echo {{}}", world.write("bare", "x\ny\n")))
        .ends(0, "line 1 is taken as the header");
    dry(&format!("--split-lines {}:4 -- cat {{}}", world.write("reads", "@r\n\n+\n\n")))
        .ends(0, "line 2: blank lines are dropped");
    dry(&format!("--commands {}", world.write("commands", "echo \\\n a\n"))).ends(2, "line 1");
    dry(&format!("--table {} -- true", world.write("nameless", "#\n"))).ends(2, "names no column");
    world.write("in/-n", "");
    assert_eq!(dry("--each-file \"$PWD/in/*\" -- cat {}").ok(), "1\tcat ./-n\n");
}
