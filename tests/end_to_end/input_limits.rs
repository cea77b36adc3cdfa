//! The command refuses what passes a limit early: in little memory, and before it uploads anything.

use test_support::world::{World, noise};

/// Far less than the endless inputs take before they reach their limits.
const LITTLE_MEMORY: &str = "ulimit -d 200000";

#[test]
fn endless_lists_are_refused_in_little_memory() {
    let world = World::new();
    for options in
        ["--each-line - -- echo {}", "--commands -", "--table - -- echo {y}", "--split-lines -:1 -- cat {}"]
    {
        let refused = world.sh(&format!("{LITTLE_MEMORY}; yes | space submit {options}"));
        refused.ends(2, "limit of 100000000 jobs in a batch; split it");
    }
    let long_lines =
        format!("{LITTLE_MEMORY}; yes {} | space submit --each-line - -- echo {{}}", "x".repeat(999));
    world.sh(&long_lines).ends(2, "limit of 1G for a stream; save it");
    assert!(world.temporary().is_empty());
}

#[test]
fn every_other_reader_stops_at_its_limit() {
    let world = World::new();
    for (line, words) in [
        ("yes | space submit -", "limit of 16M for an XML file"),
        ("yes | space graph -", "limit of 16M for an XML file"),
        ("space submit /dev/zero /dev/zero", "limit of 16M for an XML file"),
        ("yes '[[step]]' | space submit -", "limit of 1G for a stream"),
        ("yes | space tuple write -", "limit of 16M for one write"),
        ("yes | space tuple take -", "limit of 64K for a template"),
        ("yes 1 | space cancel -", "limit of 100000000 jobs"),
        ("yes | space deploy -", "limit of 16M for a list of hosts"),
        ("space simulate /dev/zero --sites 4", "limit of 1G for a stream"),
        ("space submit --each-line /dev/zero -- echo {}", "NUL"),
        ("space submit --split-fasta /dev/zero:1 -- cat {}", "no text"),
        ("job-taker --config /dev/zero", "limit of 16M for settings"),
        ("space tuple take --wait 2d", "the limit for one wait is a day"),
        ("space tuple read --wait 86401s", "the limit for one wait is a day"),
    ] {
        world.sh(&format!("{LITTLE_MEMORY}; {line}")).ends(2, words);
    }
    world
        .sh(&format!("{LITTLE_MEMORY}; space --access /dev/zero status"))
        .ends(3, "limit of 16M for settings");
    world.sh("space tuple write '<a/>' && space tuple take --wait 1d '<a/>'").ok();
}

#[test]
fn lists_and_workflows_may_be_larger_than_a_request() {
    let world = World::without_server();
    world.write("list", format!("{}\n", "x".repeat(999_999)).repeat(40));
    for source in ["cat list |", "<list"] {
        world.sh(&format!("{source} space submit --dry-run --each-line - -- true")).ends(0, "40 jobs");
    }
    world.sh("(echo '[[step]]'; echo 'name = \"a\"'; echo 'command = \"true\"'; sed 's/^/#/' list) | space submit --dry-run -").ends(0, "1 job");
}

/// Long names let few files pass the limit of a description.
fn write_many_files(world: &World) -> String {
    let folder = format!("i/{0}/{0}/{0}", "f".repeat(250));
    for number in 0..1500 {
        world.write(&format!("{folder}/{number}"), (number % 7).to_string());
    }
    folder
}

#[test]
fn a_pattern_with_very_many_files_stages_what_it_matches() {
    let world = World::new();
    let (_taker, folder) = (world.taker("t", &[]), write_many_files(&world));
    world.sh(&format!("cd {folder}; mkdir -p sub/empty; echo a >sub/.a; chmod 750 7; echo >.hidden")).ok();
    world.write("extra", "extra");
    world.write("list.sh", r"(find i -printf '%p %y %m\n'; grep -r '' i) | sort | cksum");
    let inputs = format!("--input list.sh --input '{folder}/*' --input extra=i/extra");
    let staged = world.sh(&format!("space run {inputs} -- sh list.sh")).ok();
    assert_eq!(staged, world.sh(&format!("rm {folder}/.hidden; cp extra i; sh list.sh")).ok());
    assert_eq!(world.client().spec(space_client::Id::Job(1, 1)).unwrap().files.inputs.len(), 2);
    world
        .sh(&format!("space submit {inputs} --input extra={folder}/7 -- true"))
        .ends(2, "two different inputs");
}

#[test]
fn nothing_is_uploaded_for_a_batch_that_is_too_large() {
    let world = World::new();
    world.write("large", noise(1, 100_000));
    for number in 0..3500 {
        world.write(&format!("flat/{number:0250}"), "");
    }
    world.write(
        "flow.toml",
        "[[step]]\nname = 'a'\ncommand = 'true'\ninput = ['large', 'FLAT/*']"
            .replace("FLAT", world.path("flat").to_str().unwrap()),
    );
    world.write("long", "x".repeat(1_000_000));
    for (arguments, words) in [
        (r#"--input "$PWD/flat/*" -- true"#, "description passes the limit of 1048576 bytes"),
        ("flow.toml", "description passes the limit of 1048576 bytes"),
        ("--each-line long -- echo {}{}{}{}{}{}{}{}{}", "limit of 8388608 bytes"),
        (&format!("--name {} -- true", "n".repeat(201)), "1 to 200 bytes"),
    ] {
        world.sh(&format!("space submit --input large {arguments}")).ends(2, words);
    }
    let stored = || world.files_in("jobspace/files").len();
    let before = stored();
    world.sh("space submit --input large -- true").ok();
    assert_eq!(stored(), before + 1);
}
