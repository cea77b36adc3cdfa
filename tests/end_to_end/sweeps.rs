//! Sweeps from the command line.

use test_support::world::{REPOSITORY, Ran, World};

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
            && table.contains("\n1.3,\"b;c\",\"1,5\",1,DONE,SUCCEEDED,0,"),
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
    let options = [("--each-line", "é a\nb\n", "echo {}"), ("--table", "x,y\né,1\nb,2\n", "echo {x} {y}")];
    for (option, clean, code) in options {
        let run = |bytes: &[u8]| {
            Ran::of(
                world.command("space").args(["run", "--local", option, "-", "--shell", "--", code]),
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
fn other_encodings_are_named_and_never_guessed() {
    let world = World::without_server();
    world.write("mixed.csv", b"x\ncaf\xc3\xa9\nna\xefve\n");
    world.write("russian", b"\xcf\xf0\xe8\xe2\xe5\xf2\n");
    world.write("wide", b"a\0\n\0");
    let dry = |options: &str| world.sh(&format!("space submit --dry-run {options}"));
    dry("--table mixed.csv -- echo {x}").ends(2, "line 3, column 3");
    dry("--each-line russian -- echo {}").ends(2, "--encoding");
    dry("--each-line russian --encoding klingon -- echo {}").ends(2, "unknown");
    assert_eq!(dry("--each-line wide --encoding utf-16le -- echo {}").ok(), "1\techo a\n");
    let steps = "[[step]]\nname = 'a'\neach-line = 'russian'\ninput = 'russian'\ncommand = 'echo {}; cp russian list'\n\
        [[step]]\nname = 'b'\neach-line = 'step:a/list'\ncommand = 'echo {}'";
    world.write("flow.toml", format!("encoding = 'windows-1251'\n{steps}"));
    assert_eq!(world.sh("space run --local flow.toml").ok(), "Привет\nПривет\n");
}

#[test]
fn the_pieces_of_a_file_are_its_bytes() {
    let world = World::without_server();
    let bytes = b"\xef\xbb\xbf\n>a\r\n\r\n; n\xe9\nAC\0\n\n>b\nA\rC\n>c\n\nT";
    world.write("in", bytes);
    for (options, pieces) in
        [("--split-lines in:4 -- cat {}", 3), ("--split-fasta in:2 --shell -- 'cat # {/.}'", 2)]
    {
        let run = format!("space run --local {options} >out && cmp in out");
        world.sh(&run).ends(0, &format!("{pieces} jobs"));
    }
    assert_eq!(world.sh("seq 9 11 | space run --local --split-lines -:2 -- tr 1 X").ok(), "9\nX0\nXX\n");
    assert_eq!(world.sh("seq 2 | space run --local --split-lines -:2 -- cat {} -").ok(), "1\n2\n");
    for (bytes, fix) in [(&b"\xff\xfea\0\n\0"[..], "iconv"), (b"a\0\n\0", "iconv"), (b"a\rb\r", "bare CR")] {
        world.write("in", bytes);
        world.sh("space submit --dry-run --split-lines in:1 -- cat").ends(2, fix);
    }
}

#[test]
fn a_source_without_values_is_refused_with_the_reason() {
    let world = World::without_server();
    world.sh("touch none; echo x,y >header; mkdir folder").ok();
    for (source, reason) in [
        ("--each-line none", "has no line"),
        ("--split-lines none:1", "has no line"),
        ("--split-fasta none:1", "has no sequence"),
        ("--table header", "has no row below its header"),
        ("--each-file folder", "has no file"),
    ] {
        world.sh(&format!("space submit --dry-run {source} -- true")).ends(2, reason);
    }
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
    world.sh("space fetch last --into out --as '{file}'").ok();
    assert_eq!(world.read("out/stdout.1"), "2 in/a b.txt\n");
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
        test_support::world::until("the bad file is named", || {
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
    dry("--param dose=1 -- echo").ends(0, "values of --param are not used");
    dry(&format!("--commands {}", world.write("commands", "echo \\\n a\n"))).ends(2, "line 1");
    dry(&format!("--table {} -- true", world.write("nameless", "#\n"))).ends(2, "names no column");
    world.write("in/-n", "");
    dry("--each-file in -- wc -l").ends(0, "values of --each-file are not used; write {} where");
    assert_eq!(dry("--each-file \"$PWD/in/*\" -- cat {}").ok(), "1\tcat ./-n\n");
}

#[test]
fn mistakes_that_would_give_a_wrong_result_are_named() {
    let world = World::without_server();
    let dry = |options: &str| world.sh(&format!("space submit --dry-run {options}"));
    world.write("words", "a\n");
    dry("--shell -- 'echo a | grep -f words | wc -l'").ends(0, "add --input words");
    assert!(!dry("--shell -- 'echo a > words 2>&1' 2>&1").ok().contains("--input"));
    dry("--range 1-2 --range 3-4 -- grep '[0-9]{2}' {1} {2}").ends(2, "For the count, write {{2}}");
    assert!(dry("--range 1-1 --range 3-3 -- grep '[0-9]{{2}}' {1} {2}").ok().contains("[0-9]{2}"));
    assert!(dry("--range 1-1 --range 3-3 -- ls '[a-c]{2}' {1}").ok().contains("[a-c]3"));
    let first = "[[step]]\nname = 'a'\ncommand = 'echo 1'\n[[step]]\nname = 'b'\neach-line = 'step:a'\n";
    dry(&world.write("w.toml", format!("{first}range = '1-2'\ncommand = 'echo {{1}} {{2}}'")))
        .ends(2, "use param or table");
    assert!(world.sh("space run -j4 --overwrite -h").ok().contains("Examples:"));
}
