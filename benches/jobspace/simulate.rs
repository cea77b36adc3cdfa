//! The replay of the MetaCentrum trace, beside `sort` on the same text.

use crate::{Samples, Size, verdict};
use test_support::world::{REPOSITORY, World};

pub fn run(size: Size) {
    let (world, traces) = (World::without_server(), format!("{REPOSITORY}/../shared/traces"));
    if !std::path::Path::new(&traces).exists() {
        return println!("  left out, since {traces} is absent");
    }
    world
        .sh(&format!(
            "gzip -dc {traces}/METACENTRUM-2009-2.swf.gz | head -n {} >trace",
            size.of(u32::MAX, 300)
        ))
        .ok();
    let simulate = |options: &str| {
        world.sh(&format!("space simulate trace --sites {traces}/metacentrum.mwf.machines {options}")).ok()
    };
    let (both, outages) = (
        "--policy fair,earliest-start",
        format!("--outages {traces}/metacentrum.mwf.failures --epoch 1228910204"),
    );
    let seeds = (1..=3).map(|seed| format!("--policy random --seed {seed}"));
    for options in
        [both.into(), format!("{both} {outages}"), format!("{both} --density 4")].into_iter().chain(seeds)
    {
        println!("{options}\n{}", simulate(&options));
    }
    let (mut ours, mut sort) = (Samples::default(), Samples::default());
    for _ in 0..size.of(3, 1) {
        ours.time(|| simulate("--policy fair"));
        sort.time(|| world.sh("sort trace >/dev/null").ok());
    }
    println!("  one replay: {}; sort {}", ours.shown(), sort.shown());
    verdict("times sort", ours.median() / sort.median(), ..=10.0);
}
