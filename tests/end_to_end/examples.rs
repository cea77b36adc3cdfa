//! The examples, as they are shipped.

use test_support::world::{REPOSITORY, Ran, World, programs};

fn example(world: &World, line: &str) -> Ran {
    world.sh(&format!("{REPOSITORY}/examples/{line}"))
}

#[test]
#[ignore = "needs curl and jq"]
fn a_client_and_a_taker_need_only_curl_and_jq() {
    let world = World::new();
    world.space(&["submit", "--", "printf", "[%s]", "a b", "$(x)'"]).ok();
    world.space(&["submit", "--shell", "--", "echo oops >&2; exit 3"]).ok();
    example(&world, "curl-taker.sh 100ms").ok();
    assert_eq!(
        [
            world.space(&["cat", "1"]).ok(),
            world.space(&["cat", "2", "--stderr"]).ends(1, "did not succeed").stdout
        ],
        ["[a b][$(x)']", "oops\n"]
    );
    assert_eq!(world.space(&["jobs", "2", "--json"]).json()[0]["exit_code"], 3);

    world.write("words", "one two three\n");
    std::thread::scope(|scope| {
        let client = scope.spawn(|| example(&world, "curl-client.sh words").ok());
        world.space(&["tuple", "read", "--wait", "2m", "<Job><Status>NEW</Status></Job>"]).ok();
        example(&world, "curl-taker.sh 100ms").ok();
        assert_eq!(client.join().unwrap(), "3 in.txt\n");
    });
}

#[test]
#[ignore = "needs jq"]
fn a_master_and_workers_count_primes() {
    assert_eq!(example(&World::new(), "master-workers.sh").ok(), "1229 primes below 10000\n");
}

#[test]
fn a_rust_program_submits_a_hundred_thousand_jobs_and_resumes() {
    let program = programs().join("examples/submit_many");
    assert!(
        program.exists(),
        "`cargo test` builds the example, but with `--test` run `cargo build --examples` first"
    );
    let world = World::new();
    let first_run = world.spawn(&mut world.command(&program), "first.log");
    assert_eq!(world.words("first.log", 5).join(" "), "batch 1 has 100000 jobs");
    drop(first_run);
    // Running them all would take minutes and show nothing more.
    world.space(&["cancel", "1.13-100000"]).ok();
    world.write("factors.cursor", "1 99988");
    let _taker = world.taker("t", &[]);
    let output = Ran::of(&mut world.command(&program), b"").ok();
    assert!(output.lines().count() == 12 && output.contains("12: 2 2 3\n"), "{output}");
    assert_eq!(
        (Ran::of(&mut world.command(&program), b"").ok().as_str(), world.client().info().unwrap().jobs),
        ("", 100_000)
    );
}

#[test]
#[ignore = "needs autodock-vina"]
fn a_vina_screen_docks_each_ligand_as_vina_alone_does() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    assert_eq!(example(&world, "vina-screen.sh").ok().matches("VINA RESULT").count(), 3);
    world.sh("vina --config box.txt --ligand ligands/b.pdbqt --out alone --cpu 1 --seed 1 --max_evals 2000 && cmp alone docked/b/b-docked.pdbqt").ok();
}

const GLOBINS: &str = "/usr/share/EMBOSS/test/data/hmm/globins630.fa";

fn unsplit(world: &World, queries: &str) -> String {
    world.sh(&format!("makeblastdb -in {GLOBINS} -dbtype prot -out db >&2 && blastp -query {queries} -db db -outfmt 6 -evalue 1e-50")).ok()
}

#[test]
#[ignore = "needs ncbi-blast+ and emboss-test"]
fn blast_split_over_two_takers_is_identical_to_the_unsplit_run() {
    let world = World::new();
    let _takers = ["a", "b"].map(|name| world.taker(name, &["--cpus", "1"]));
    world.sh(&format!("awk '/^>/ && ++n > 130 {{ exit }} 1' {GLOBINS} >some.fa")).ok();
    let merged = example(&world, "blast-split.sh some.fa").ok();
    assert!(merged == unsplit(&world, "some.fa") && merged.lines().count() > 630);
    assert!(world.client().takers().unwrap().iter().all(|taker| taker.done > 1));
}

#[test]
#[ignore = "needs ncbi-blast+ and emboss-test"]
fn the_blast_workflow_finds_the_hits_of_the_unsplit_run() {
    let world = World::new();
    let _takers = ["a", "b"].map(|name| world.taker(name, &["--cpus", "1"]));
    let summary = world.sh(&format!("space run {REPOSITORY}/examples/blast/workflow.toml")).ok();
    world.sh("space fetch 1 --step merge --into . --as '{file}'").ok();
    let unsplit = unsplit(&world, GLOBINS);
    assert!(world.read("hits.tsv") == unsplit);
    assert!(summary.starts_with(&format!("{} hits for 630 queries", unsplit.lines().count())), "{summary}");
}

fn services(world: &World, name: &str) -> test_support::world::Process {
    let (site, mut taker) = (format!("{REPOSITORY}/examples/services/site.toml"), world.command("job-taker"));
    world.taker_as(
        name,
        taker.env("PATH", test_support::world::path_with_python()).args(["--cpus", "1", "--config", &site]),
    )
}

#[test]
#[ignore = "needs ncbi-blast+, emboss-test and Python"]
fn the_blast_service_finds_the_hits_of_the_unsplit_search() {
    let world = World::new();
    let _takers = ["a", "b"].map(|name| services(&world, name));
    world.sh(&format!("awk '/^>/ && ++n > 50 {{ exit }} 1' {GLOBINS} >some.fa")).ok();
    let merged = example(&world, "services/blast.sh some.fa").ok();
    let unsplit = world.sh(&format!(
        "makeblastdb -in {GLOBINS} -dbtype prot -out db >&2 && blastp -query some.fa -db db -outfmt 6 -evalue 1e-50 \
            -searchsp 10000000 -max_target_seqs 1000000 | sort -k1,1 -k12,12gr -k2,2"
    ));
    assert!(merged == unsplit.ok() && merged.lines().count() > 100);
    assert_eq!(world.client().status(1).unwrap().succeeded, 9);
}

#[test]
#[ignore = "needs scikit-learn"]
fn the_iris_model_is_loaded_once() {
    let world = World::new();
    let _taker = services(&world, "a");
    let answers = world.sh("space call iris --link --param length=1.4,4.3,6 --param width=0.2,1.3,2.2").ok();
    let species: Vec<_> = answers.lines().map(|line| line.split('"').nth(3).unwrap()).collect();
    assert_eq!(species, ["setosa", "versicolor", "virginica"]);
    let process = |index| {
        world.client().job(space_client::Id::Job(1, index)).unwrap().history[0].site_job_id.clone().unwrap()
    };
    assert_eq!(process(1), process(3));
}
