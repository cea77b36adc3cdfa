//! Rerunning an unchanged workflow beside Snakemake, and appending to small and large batches.

use crate::peers::find;
use crate::{Samples, Size, verdict};
use space_client::{Axis, BatchOptions, JobSpec, Range};
use test_support::world::World;

const WORKFLOW: &str = r#"
reuse = true
[[step]]
name = "copy"
each-file = "in/*"
command = "cat {} > copied"
[[step]]
name = "count"
after-each = "copy"
input = "step:copy/copied"
command = "wc -c < copied > counted"
"#;

const SNAKEFILE: &str = r#"
NAMES, = glob_wildcards("in/{name}")
rule all:
    input: expand("counted/{name}", name=NAMES)
rule copy:
    input: "in/{name}"
    output: "copied/{name}"
    shell: "cat {input} > {output}"
rule count:
    input: "copied/{name}"
    output: "counted/{name}"
    shell: "wc -c < {input} > {output}"
"#;

pub fn rerun(size: Size) {
    let (world, files, snakemake) = (World::new(), size.of(5000, 5), find("snakemake"));
    let _taker = world.taker("t", &[]);
    // Snakemake finds its outputs made already. That spares it the checks of its own records, so it is at its fastest.
    for folder in ["in", "copied", "counted"] {
        (0..files).for_each(|number| _ = world.write(&format!("{folder}/{number}"), number.to_string()));
    }
    world.write("w.toml", WORKFLOW);
    world.write("Snakefile", SNAKEFILE);
    let commands = ["space run --local w.toml --into local", "space run w.toml --into remote"];
    commands.iter().for_each(|command| _ = world.sh(command).ok());
    let (mut ours, mut theirs) = (<[Samples; 2]>::default(), Samples::default());
    for _ in 0..size.of(5, 1) {
        for (samples, command) in ours.iter_mut().zip(commands) {
            samples.time(|| world.sh(command).ends(0, &format!("({} reused)", 2 * files)));
        }
        if let Some(snakemake) = &snakemake {
            let line = format!("HOME=$PWD {} --cores 2 2>&1", snakemake.display());
            assert!(theirs.time(|| world.sh(&line).ok()).contains("Nothing to be done"));
        }
    }
    println!(
        "  {} unchanged jobs: --local {}; with a server {}",
        2 * files,
        ours[0].shown(),
        ours[1].shown()
    );
    if snakemake.is_some() {
        println!("  Snakemake {}", theirs.shown());
        verdict("--local, times Snakemake", ours[0].median() / theirs.median(), ..=0.1);
        verdict("with a server, times Snakemake", ours[1].median() / theirs.median(), ..=0.1);
    }
}

pub fn append(size: Size) {
    let (world, job) = (World::new(), JobSpec::program("true").arg("{}"));
    let client = world.client();
    let batches = [1, size.of(1_000_000, 100)].map(|jobs| {
        let listed = job.clone().sweep(Axis::list("", (0..jobs).map(|number| number.to_string())));
        client.submit_with(&BatchOptions::default().open(), [listed]).unwrap().batch
    });
    let mut samples = <[Samples; 2]>::default();
    for _ in 0..size.of(1000, 2) {
        for (samples, batch) in samples.iter_mut().zip(batches) {
            let ten = job.clone().sweep(Axis::range("", Range::new(1, 10, 1)));
            samples.time(|| client.append(batch, None, [ten]).unwrap());
        }
    }
    println!("  ten more jobs: {} in a new batch; {} in a large one", samples[0].shown(), samples[1].shown());
    verdict("times as long in the large batch", samples[1].median() / samples[0].median(), ..=1.2);
}
