//! A server whose disk is full, by its own data or by somebody else's.

use crate::storage::{assert_holds, fill, heavy};
use space_client::{JobSpec, Query};
use std::fs;
use std::path::PathBuf;
use test_support::world::{Process, World, until};

/// A small file system on the world's data folder, which only processes in its mount namespace see.
struct SmallDisk(Process);

impl SmallDisk {
    fn new(world: &World, megabytes: u64) -> Self {
        fs::create_dir(world.data()).unwrap();
        let mount =
            format!("mount -t tmpfs -o size={megabytes}m none \"$0\" && echo mounted >&2 && exec sleep 3600");
        let holder = world
            .spawn(world.command("unshare").args(["-m", "sh", "-c", &mount]).arg(world.data()), "mount.log");
        world.words("mount.log", 1);
        Self(holder)
    }

    /// What runs a program inside.
    fn enter(&self, world: &World) -> String {
        format!("nsenter -m -t {} --wd={}", self.0.0.id(), world.path("").display())
    }

    /// A file in the data folder, as seen from outside.
    fn path(&self, world: &World, name: &str) -> PathBuf {
        format!("/proc/{}/root{}/{name}", self.0.0.id(), world.data().display()).into()
    }

    fn start_server(&self, world: &mut World, options: &str) {
        let start = format!("exec {} space-server {options} \"$@\"", self.enter(world));
        world.start_server_as(world.command("sh").args(["-c", &start, "sh"]));
        fs::copy(self.path(world, "access.toml"), world.data().join("access.toml")).unwrap();
    }

    /// Takes every byte that is free.
    fn fill_up(&self, world: &World) {
        world
            .sh(&format!("cat /dev/zero >>{}", self.path(world, "ballast").display()))
            .ends(1, "No space left");
    }
}

/// All that an owner needs to see where things stand and to save it.
fn assert_reads_work(world: &World, disk: &SmallDisk, backup: &str) {
    // The ballast may have taken what the store had just released from its reserve. Then it opens anew with more of that.
    let reads =
        "space status 1; test $? -le 1 && space jobs 1 >/dev/null && test $(space cat 1.1 | wc -c) = 8000";
    until("reads work", || (world.sh(reads).code == Some(0)).then_some(()));
    world.sh(&format!("{} space-server backup {backup}", disk.enter(world))).ok();
}

#[test]
#[ignore = "needs the right to mount"]
fn results_that_fill_the_disk_can_be_read_saved_and_purged() {
    let mut world = World::without_server();
    let disk = SmallDisk::new(&world, 40);
    disk.start_server(&mut world, "--lease 2s");
    let _taker = world.taker("t", &["--cpus", "4"]);
    let jobs = "--shell -- 'head -c 8000 /dev/urandom'";
    world.sh(&format!("space submit --range 1-2000 {jobs} && space wait 1")).ok();
    let counted =
        format!("--at-most-once --shell -- '{}; head -c 8000 /dev/urandom'", world.note("runs", "{}"));
    world.sh(&format!("space submit --range 1-2000 {counted} && space submit --tag never -- true")).ok();
    until("the disk is full", || world.read("server.log").contains("disk is full").then_some(()));
    assert_reads_work(&world, &disk, "live");

    disk.fill_up(&world);
    world.server = None;
    world.sh(&format!("{0} space-server backup stopped && {0} space-server check", disk.enter(&world))).ok();
    disk.start_server(&mut world, "--lease 2s");
    disk.fill_up(&world);
    assert_reads_work(&world, &disk, "restarted");
    world.sh("space submit -- true").ends(3, "space purge");
    // No lease lapses, although the taker's exchanges are refused for longer than that.
    assert!(!world.client().status_within(2, std::time::Duration::from_secs(4)).unwrap().is_done());
    world.sh("space cancel 3 && space purge 3 && space purge 1").ok();
    // The first batch's room is enough for the rest of the second, but not with what the ballast has taken.
    until("the second batch goes on", || world.read("server.log").contains("has room again").then_some(()));
    fs::remove_file(disk.path(&world, "ballast")).unwrap();
    world.sh("space wait 2").ok();
    assert_eq!(world.words("runs", 2000).len(), 2000);
}

#[test]
#[ignore = "needs the right to mount"]
fn the_server_goes_on_once_somebody_makes_room() {
    // The disk fills up before the first merge, and after it.
    for megabytes in [16, 40] {
        let mut world = World::without_server();
        let disk = SmallDisk::new(&world, 60 + megabytes);
        fs::write(disk.path(&world, "ballast"), vec![1; 60 << 20]).unwrap();
        disk.start_server(&mut world, "");
        let _taker = world.taker("t", &["--cpus", "1"]);
        world.client().submit([JobSpec::shell(format!("{}; seq 999999", world.gate("go")))]).unwrap();
        let mut waiting = world.spawn(world.command("space").args(["wait", "1"]), "wait.log");
        until("the client waits", || (world.client().info().unwrap().waiters == 2).then_some(()));
        let batches = fill(&world);
        disk.fill_up(&world);
        world.write("go", "");
        until("the output does not fit", || world.read("t.log").contains("file store").then_some(()));
        fs::remove_file(disk.path(&world, "ballast")).unwrap();
        assert_eq!(waiting.exit_code(), Some(0));
        until("it accepts jobs", || world.client().submit([heavy(0)]).ok());
        world.space(&["wait", "last"]).ok();
        assert_eq!(world.client().info().unwrap().jobs, batches.len() as u64 + 2);
        assert_holds(&world, batches);
    }
}

#[test]
#[ignore = "needs the right to mount"]
fn purges_here_and_there_make_room_on_a_disk_that_others_keep_full() {
    let mut world = World::without_server();
    let disk = SmallDisk::new(&world, 60);
    disk.start_server(&mut world, "");
    let client = world.client();
    client.write("<kept/>").unwrap();
    let (kept, purged): (Vec<_>, Vec<_>) = fill(&world).into_iter().partition(|(batch, _)| batch % 3 == 0);
    assert_eq!(client.take(&Query::new("<kept/>")).unwrap().len(), 1);
    disk.fill_up(&world);
    for (batch, _) in &purged {
        assert_eq!((client.cancel(*batch).unwrap(), client.purge(*batch).unwrap()), (1, 1));
    }
    until("it accepts jobs", || client.submit([heavy(0)]).ok());
    disk.start_server(&mut world, "");
    assert_holds(&world, kept);
}

#[test]
#[ignore = "needs the right to mount"]
fn a_request_that_is_too_large_blocks_no_other_and_a_running_job_can_be_cancelled() {
    let mut world = World::without_server();
    let disk = SmallDisk::new(&world, 30);
    disk.start_server(&mut world, "--lease 2s");
    let (client, _taker) = (world.client(), world.taker("t", &["--cpus", "2"]));
    let tuples = (0..9).map(|seed| format!("<T>{}</T>", crate::crashes::model::letters(seed, 1_000_000)));
    assert_eq!(client.write_all(tuples, Default::default()).unwrap_err().status(), Some(507));
    client.submit([JobSpec::shell(format!("{}; exec sleep 999", world.note("pid", "$$")))]).unwrap();
    client.submit([JobSpec::shell(format!("{}; {}", world.note("pid", "$$"), world.gate("go")))]).unwrap();
    let jobs = world.words("pid", 2);
    disk.fill_up(&world);
    world.write("go", "");
    until("a result is refused", || world.read("t.log").contains("too full").then_some(()));
    assert_eq!(client.cancel(1).unwrap(), 1);
    until("the job has ended", || (!jobs.iter().any(|job| test_support::world::is_alive(job))).then_some(()));
}

/// Such a folder has no reserve, and a journal that no longer fits into sled.
#[test]
#[ignore = "needs the right to mount"]
fn a_purge_frees_a_disk_that_filled_up_before_the_merge() {
    let mut world = World::without_server();
    world.start_server_as(world.command("space-server").env("SPACE_TEST_THRESHOLDS", "99000000,99000000"));
    world.client().submit((0..240).map(heavy)).unwrap();
    world.server = None;
    world.sh(&format!("rm {0}/store/reserve && mv {0} earlier", world.data().display())).ok();
    let disk = SmallDisk::new(&world, 27);
    world.sh(&format!("cp -a earlier/. {}", disk.path(&world, "").display())).ok();
    disk.start_server(&mut world, "");
    until("the merge fails", || world.read("server.log").contains("sled: the disk is full").then_some(()));
    world.sh("space cancel 1 && space purge 1").ok();
    until("it accepts jobs", || world.client().submit([heavy(0)]).ok());
}
