//! Lists of numbers and paths, linked sources, and the pieces of FASTQ and of compressed files.

use test_support::world::{Ran, World};

fn dry(world: &World, options: &str) -> Ran {
    world.sh(&format!("space submit --dry-run {options}"))
}

fn reads(names: impl IntoIterator<Item = u32>, mate: u32) -> String {
    names.into_iter().map(|name| format!("@r{name}/{mate} note\nACGT\n+\n@III\n")).collect()
}

#[test]
fn linked_sources_are_paired_value_by_value() {
    let world = World::without_server();
    world.write("t.csv", "drug,dose\na,1\nb,2\nc,3\n");
    assert_eq!(
        dry(&world, "--link --range 0.1-0.3:0.1 --table t.csv --range 1,7-8 -- echo {1} {drug} {2}").ok(),
        "1\techo 0.1 a 1\n2\techo 0.2 b 7\n3\techo 0.3 c 8\n"
    );
    for (options, words) in [
        (
            "--link --range 1-3 --param x=a,b -- echo {} {x}",
            "--range 1-3 has 3 values and --param x=a,b has 2",
        ),
        ("--link --range 1-2 --range 3-4 -- echo {}", "{1}, {2}"),
        ("--link --range 1-99999999 --range 1-99999999 -- echo {1}", "at most 1000000"),
        ("--range 0-1000000:0.000001 -- echo {}", "1000000000001 values"),
        ("--link -- true", "--link pairs"),
        ("--null --range 1-2 -- true", "--null is for"),
        ("--header 1 --range 1-2 -- true", "--header is for"),
    ] {
        dry(&world, options).ends(2, words);
    }
    dry(&world, "--range 100 -- echo {}").ends(0, "write 1-100");
}

#[test]
fn listed_files_from_anywhere_keep_apart_and_find_their_neighbours() {
    let world = World::without_server();
    for name in ["raw/a/x.fq", "raw/b/x.fq", "here/raw/a/x.fq", "here/new\nline"] {
        world.write(name, format!("{name}\n"));
        world.write(&format!("{name}.idx"), format!("index of {name}\n"));
    }
    let run = "space run --local --each-file - --input {}.idx --shell -- 'echo {} $(cat {} {}.idx)'";
    assert_eq!(
        world.sh(&format!("cd here; find ../raw \"$(pwd -P)\" -name x.fq | sort | {run}")).ok(),
        "raw/a/x.fq raw/a/x.fq index of raw/a/x.fq\nraw/b/x.fq raw/b/x.fq index of raw/b/x.fq\n\
         raw/a/x.fq here/raw/a/x.fq index of here/raw/a/x.fq\n"
    );
    let outside = world.sh(&format!("cd here; echo {} | {run}", world.path("raw/b/x.fq").display())).ok();
    assert!(!outside.starts_with('/') && outside.ends_with("/raw/b/x.fq raw/b/x.fq index of raw/b/x.fq\n"));
    for (source, printed) in [("file - -- cat", "here/new\nline\n"), ("line - -- echo", "here/new\nline\n")] {
        let run = format!("find here -name '*line' -print0 | space run --local --null --each-{source} {{}}");
        assert_eq!(world.sh(&run).ok(), printed);
    }
    for (list, words) in [
        ("printf 'raw/a/x.fq\\n\\nnone\\n'", "standard input, line 3: \"none\": No such file"),
        ("find .", "find -type f"),
        ("find raw -print0", "add --null"),
    ] {
        world.sh(&format!("{list} | space submit --dry-run --each-file - -- cat {{}}")).ends(2, words);
    }
}

#[test]
fn linked_files_meet_their_partners() {
    let world = World::without_server();
    for name in ["a.fa", "a1.fa", "a_mate.fq", "a1_mate.fq", "before/x", "after/x", "here/x"] {
        world.write(name, format!("{name}\n"));
    }
    let run = |one: &str, other: &str| {
        let options = format!("--link --each-file '../{one}' --each-file '../{other}'");
        world
            .sh(&format!("cd here; space run --local {options} --shell -- 'echo {{2}} $(cat {{1}} {{2}})'"))
            .ok()
    };
    assert_eq!(run("*.fa", "*_mate.fq"), "a_mate.fq a.fa a_mate.fq\na1_mate.fq a1.fa a1_mate.fq\n");
    assert_eq!(run("before/*", "after"), "2/x before/x after/x\n");
}

#[test]
fn files_whose_names_show_a_wrong_pair_are_refused() {
    let world = World::without_server();
    world.sh("touch liver_R1_001.fq lung_R1_001.fq brain_R2_001.fq liver_R2_001.fq").ok();
    let link = |sources: &str| {
        let line = format!("space submit --dry-run --link {sources} -- cat {{1}} {{2}}");
        Ran::of(world.command("bash").args(["-c", &line]), b"")
    };
    link("--each-file '*_R1_*.fq' --each-file '*_R2_*.fq'")
        .ends(2, "would pair liver_R1_001.fq with brain_R2_001.fq");
    link("--each-file 'lu*_R1_001.fq' --each-file 'b*_R2_001.fq'").ends(2, "no names of these files");
    world.sh("touch mouse.db").ok();
    link("--each-file 'lu*_R1_001.fq' --each-file '*.db'").ends(0, "only their order pairs them");
    world.sh("mv brain_R2_001.fq lung_R2_001.fq").ok();
    link("--each-file <(ls *R1*) --each-file <(ls -r *R2*)").ends(2, "sort both lists alike");
    let sorted = link("--each-file <(ls *R1*) --each-file <(ls *R2*)");
    assert_eq!(sorted.stderr, "2 jobs; nothing was submitted\n");
    assert!(sorted.stdout.ends_with("cat lung_R1_001.fq lung_R2_001.fq\n"));
}

#[test]
fn paired_reads_are_split_alike_or_refused() {
    let world = World::without_server();
    world.write("a/reads.fq", reads(1..=3, 1));
    let link = "--link --split-fastq a/reads.fq:2 --split-fastq b/reads.fq.gz";
    let pack = |text: String| {
        world.write("b/reads.fq", text);
        world.sh("gzip -f b/reads.fq").ok();
    };
    pack(reads(1..=3, 2));
    assert_eq!(
        world
            .sh(&format!("space run --local {link}:2 --shell -- 'echo {{2}} $(grep -ho r./. {{1}} {{2}})'"))
            .ok(),
        "2/reads-1.fq r1/1 r2/1 r1/2 r2/2\n2/reads-2.fq r3/1 r3/2\n"
    );
    for (names, size, words) in [
        (vec![1, 2, 3, 4], 2, "a/reads.fq has 3 reads and b/reads.fq.gz has 4 reads"),
        (vec![1, 3, 2], 2, "read 2 is @r2/1 in a/reads.fq but @r3/2 in b/reads.fq.gz"),
        (vec![1, 2, 3, 4], 3, "give both the same number"),
    ] {
        pack(reads(names, 2));
        dry(&world, &format!("{link}:{size} -- cat {{1}} {{2}}")).ends(2, words);
    }
}

#[test]
fn a_file_that_ends_badly_submits_nothing() {
    let world = World::new();
    world.write("cut.fq", reads(1..=5, 1) + "@r6\nACGT\n+\nII");
    world.write("long", (1..50_000).map(|number| format!("{number}\n")).collect::<String>());
    world.sh("gzip <long | head -c 50000 >cut.gz").ok();
    for (line, words) in [
        ("space run --split-fastq cut.fq:1", "cut.fq, line 24: the read of line 21 has 4 bases but 2"),
        ("cat cut.fq | space submit --split-fastq -:1", "standard input, line 24"),
        ("space run --split-lines cut.gz:9000", "cut.gz: its gzip data is cut off"),
        ("cat cut.gz | space submit --split-lines -:9000", "standard input: its gzip data is cut off"),
    ] {
        world.sh(&format!("{line} -- cat")).ends(2, words);
    }
    assert_eq!(world.client().info().unwrap().jobs, 0);
    assert!(world.temporary().is_empty());
}

#[test]
fn a_large_compressed_file_is_split_in_little_memory() {
    let world = World::without_server();
    let line = "x".repeat(999);
    world
        .sh(&format!(
            "yes {line} | head -n 10000 | gzip >one; for n in $(seq 15); do cat one; done >big.txt.gz"
        ))
        .ok();
    let jobs =
        world.sh("ulimit -d 100000; space submit --dry-run --split-lines big.txt.gz:15000 -- wc {}").ok();
    assert!(jobs.starts_with("1\twc big-01.txt\n") && jobs.ends_with("10\twc big-10.txt\n"), "{jobs}");
}

#[test]
#[ignore = "needs bzip2, xz and zstd"]
fn the_files_of_real_compressors_are_split() {
    let world = World::without_server();
    world.write("half", reads(1..=3, 1));
    for (program, ending) in
        [("gzip", "gz"), ("bzip2", "bz2"), ("xz", "xz"), ("zstd --long=31", "zst"), ("pzstd", "zst")]
    {
        let file = format!("reads.fq.{ending}");
        world.sh(&format!("({program} -c <half; {program} -c <half) >{file}")).ok();
        let run = format!("space run --local --split-fastq {file}:4 -- grep -Hc ^+ {{}}");
        assert_eq!(world.sh(&run).ok(), "reads-1.fq:4\nreads-2.fq:2\n", "{program}");
        world.sh(&format!("truncate -s -3 {file}; {run}")).ends(2, "cut off");
    }
}

#[test]
fn steps_and_their_fan_outs_take_the_same_options() {
    let world = World::without_server();
    world.write("flow/t.csv", "h\n1\n2\n3\n");
    let steps = r#"
        [[step]]
        name = "a"
        link = true
        header = 1
        split-lines = "t.csv:2"
        param = { n = [5, 6] }
        command = "echo {n} $(cat {})"
        [[step]]
        name = "list"
        command = 'printf "x\ny\0z\0" >list'
        [[step]]
        name = "each"
        each-line = "step:list/list"
        null = true
        command = "echo '<{}>'"
        [[step]]
        name = "next"
        after-each = "each"
        command = "echo '[{}]'"
    "#;
    world.write("flow/w.toml", steps);
    let printed = world.sh("space run --local flow/w.toml").ok();
    for expected in ["5 h 1 2\n6 h 3\n", "<x\ny>\n<z>\n", "[x\ny]\n[z]\n"] {
        assert!(printed.contains(expected), "{printed}");
    }
    dry(&world, "--link flow/w.toml").ends(2, "belong to its steps");
    world.write("flow/w.toml", steps.replace("null = true", "link = true"));
    dry(&world, "flow/w.toml").ends(2, "step each: link cannot pair");
}

#[test]
fn linked_names_and_lines_that_show_a_shift_are_refused() {
    let world = World::without_server();
    world.sh("mkdir r1 r2; touch r1/aR1.fq r1/bR1.fq r1/cR1.fq r2/aR2.fq r2/bR2.fq r2/cR2.fq").ok();
    world.sh("touch s1_L7.fq s2_L5.fq s10_L6.fq s1R.fa s2R.fa s10R.fa").ok();
    world.write("one", "a\n\nb\nc\n");
    world.write("other", "1\n2\n\n3\n");
    world.write("alike", "1\n\n2\n3\n\n");
    let link = |sources: &str, words: &str| {
        let line = format!("space submit --dry-run --link {sources} -- echo {words}");
        Ran::of(world.command("bash").args(["-c", &line]), b"")
    };
    link("--each-file <(ls r1/*) --each-file <(ls -r r2/*)", "{1} {2}").ends(2, "sort both lists alike");
    let sorted = link("--each-file <(ls r1/*) --each-file <(ls r2/*)", "{1} {2}");
    assert_eq!(sorted.stderr, "3 jobs; nothing was submitted\n");

    link("--each-line one --each-line other", "{1} {2}")
        .ends(2, "line 3 of --each-line one with line 2 of --each-line other");
    link("--each-line one --each-line alike", "{1} {2}").ok();

    for files in ["--each-file '*.fq'", "--each-file '*.fa'"] {
        link(&format!("--param n=s1,s2,s10 {files}"), "{n} {}").ends(2, "but its name has s10");
        link(&format!("--param n=s10,s1,s2 --param control=s1,s2,s10 {files}"), "{n} {control} {}").ok();
        link(&format!("--param n=k1,k2,k10 {files}"), "{n} {}").ok();
    }
}

#[test]
fn what_is_still_compressed_is_not_taken_for_lines() {
    let world = World::without_server();
    world.sh("seq 999 | gzip >list.gz; gzip <list.gz >twice.gz; head -c 1 list.gz >cut.gz").ok();
    world.write("old.lzma", b"\x5d\0\0\x80\0\xff\xff\xff\xff\xff\xff\xff\xff\0\x18\x82\n\x82\x8f\x22");
    for (options, words) in [
        ("--split-lines twice.gz:1", "twice.gz: it is compressed with gzip, and only one layer"),
        ("--split-lines old.lzma:1", "compressed with lzma"),
        ("--split-lines cut.gz:1", "cut.gz: its compressed data is cut off"),
        ("--each-line list.gz", "list.gz: it is compressed with gzip"),
    ] {
        dry(&world, &format!("{options} -- echo {{}}")).ends(2, words);
    }
    world.sh("cat list.gz | space run --local --each-line - -- echo {}").ends(2, "compressed with gzip");
}

#[test]
fn a_table_is_split_between_its_rows() {
    let world = World::without_server();
    world.write("t.csv", "h\n\"a\nb\"\nc\n\n");
    let printed = world.sh("gzip t.csv; space run --local --split-lines t.csv.gz:1 --header 1 -- cat").ok();
    assert_eq!(printed, "h\n\"a\nb\"\nh\nc\n");
}
