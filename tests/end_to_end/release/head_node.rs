//! What a release's head nodes left when they were killed: a batch job that has ended since, and a pilot that waits.

use super::stored::unpack;
use super::{fingerprint, releases};
use crate::batch_failures::mocked;
use std::path::Path;
use test_support::batch_system::HASTY;
use test_support::world::{Process, World};

const MODES: [&str; 2] = ["direct", "pilot"];

fn head(world: &World, mode: &str) -> Process {
    world.site(
        mode,
        &format!("backend = 'slurm'\nmode = '{mode}'\nwork = '{mode}'\ntags = ['{mode}']\n{HASTY}"),
    )
}

fn record(release: &Path) {
    let mut world = mocked();
    let heads = MODES.map(|mode| head(&world, mode));
    world.write("mock/hold", "");
    world.sh("space submit --tag direct --at-most-once --shell -- 'echo ran; seq 3000 >file'").ok();
    world.shows("space tuple read", "<ServerJobID>");
    world.sh("space submit --tag pilot -- true").ok();
    world.shows("squeue", "2|PENDING");
    world.server = None;
    drop(heads);
    let pack = format!("tar --owner 0 --group 0 --sparse -czf {}/head.tar.gz", release.display());
    world.sh(&format!("run 1 && rm mock/calls && {pack} direct pilot mock -C .. jobspace")).ok();
}

#[test]
fn each_release_s_batch_jobs_are_adopted() {
    for release in releases("head.tar.gz", record) {
        let mut world = mocked();
        world.server = None;
        unpack(&world, release.join("head.tar.gz"), ".");
        world.sh("rm -r ../jobspace && mv jobspace ..").ok();
        world.start_server(&[]);
        for (mode, id) in MODES.into_iter().zip(1..) {
            // This is how every release has named its folder and its batch jobs.
            let (url, account) = (world.access().url, rustix::process::geteuid().as_raw());
            let whose = fingerprint(&format!("{mode} {url}/v1/spaces/main {account}"));
            let home = world.path(mode).canonicalize().unwrap().join(format!("job-taker-site-{whose:016x}"));
            let home = home.to_str().unwrap();
            let old = world.read(&format!("mock/{id}.name")).trim().to_owned();
            let new = format!("j{:06x}{}", fingerprint(home) >> 8 & 0xff_ffff, &old[7..]);
            world.sh(&format!("mv {mode}/job-taker-site-* {home} && mv {home}/{old} {home}/{new}")).ok();
            world.write(&format!("mock/{id}.name"), new);
        }
        let _heads = MODES.map(|mode| head(&world, mode));
        world.sh("space wait 1 --timeout 1m && space fetch 1 --into out").ok();
        assert_eq!(
            (world.read("out/1/stdout"), world.read("out/1/file").lines().count()),
            ("ran\n".into(), 3000)
        );
        // The pilot is neither replaced nor cancelled, until nothing is left for it.
        assert!(
            !world.read("mock/calls").contains("sbatch") && !world.read("mock/calls").contains("scancel 2")
        );
        world.sh("space cancel 2").ok();
        world.shows("squeue", "2|CANCELLED");
    }
}
