//! What many batches of one job cost the server, and whether they slow the Slurm front's queries.

use crate::drivers::finish_jobs;
use crate::{Samples, Size, verdict};
use space_client::BatchOptions;
use test_support::world::World;

const SUBMITTERS: u64 = 32;

fn memory(world: &World) -> f64 {
    world.server.as_ref().unwrap().memory("RssAnon").unwrap() as f64
}

/// Submits copies of the job that `sbatch` has made, each with a name of its own. They need no folder, so that any taker fits.
fn submit(world: &World, count: u64) {
    let mut spec = world.client().spec(1).unwrap();
    (spec.requires.shared_folders, spec.command.env, spec.recovery.rules) = Default::default();
    (spec.command.executable, spec.requires.memory) = (Some("true".into()), None);
    std::thread::scope(|scope| {
        for submitter in 0..SUBMITTERS {
            let (client, spec) = (world.client(), &spec);
            scope.spawn(move || {
                for number in (submitter..count).step_by(SUBMITTERS as usize) {
                    client
                        .submit_with(&BatchOptions::default().name(format!("align-{number}")), [spec.clone()])
                        .unwrap();
                }
            });
        }
    });
}

pub fn stored(size: Size) {
    let (first, all) = size.of((200_000, 1_000_000), (10, 20));
    let [mut many, few] = [(); 2].map(|()| World::new());
    for world in [&many, &few] {
        world
            .sh("space slurm install front && for job in 1 2 3; do front/sbatch -H -J few --wrap true; done")
            .ok();
    }
    // The store's caches and the event log are full after the first jobs, so the rest shows what each batch costs.
    let mut sizes = Vec::new();
    for count in [first, all - first] {
        submit(&many, count);
        let queued = memory(&many);
        finish_jobs(&many, count);
        let finished = memory(&many);
        many.start_server(&[]);
        many.client().status(1).unwrap();
        sizes.push([queued, finished, memory(&many)]);
    }
    for (case, (before, after)) in
        ["queued", "finished", "after a restart"].iter().zip(sizes[0].iter().zip(&sizes[1]))
    {
        verdict(
            &format!("bytes for each batch of one job, {case}"),
            (after - before) / (all - first) as f64,
            ..500.0,
        );
    }
    for line in ["squeue", "squeue -j 1,2,3", "sacct -j 1,2,3", "sacct --name few -S now-1hour"] {
        let mut samples = <[Samples; 2]>::default();
        for _ in 0..size.of(51, 1) {
            for (world, samples) in [&few, &many].into_iter().zip(&mut samples) {
                assert_eq!(
                    samples.time(|| world.sh(&format!("front/{line}")).ok()).matches("few").count(),
                    3
                );
            }
        }
        let what = format!("`{line}` with {all} more stored: {}; times that without", samples[1].shown());
        verdict(&what, samples[1].median() / samples[0].median(), ..=1.2);
    }
}

/// Queued jobs that differ more: each in a folder of its own, as Nextflow's are, or each waiting for another.
pub fn kinds(size: Size) {
    let count = size.of(4_000, 4);
    for kind in ["in a folder of its own", "with a dependency"] {
        let world = World::new();
        world.sh("space slurm install front && front/sbatch -H --wrap true").ok();
        let (client, spec) = (world.client(), world.client().spec(1).unwrap());
        let submit = |number: u64| {
            let (mut spec, mut batch) = (spec.clone(), BatchOptions::default());
            spec.command.env.clear();
            match kind {
                "with a dependency" => batch = batch.after(1 + number / 500, space_client::When::Success),
                _ => {
                    spec.requires.shared_folders = spec
                        .requires
                        .shared_folders
                        .into_iter()
                        .map(|(path, print)| (format!("{path}/{number}"), print))
                        .collect()
                }
            }
            client.submit_with(&batch, [spec]).unwrap();
        };
        let [before, after] = [0..count, count..2 * count].map(|numbers| {
            numbers.for_each(submit);
            memory(&world)
        });
        verdict(&format!("bytes for each queued job {kind}"), (after - before) / count as f64, ..500.0);
    }
}
