//! The server's disk: failing, backed up and cleared.

use space_client::{Id, JobSpec, Query, Status};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use test_support::world::{World, noise, until};

pub fn heavy(seed: u64) -> JobSpec {
    let letters = noise(seed, 85_000).into_iter().map(|byte| b'@' + byte % 27).collect();
    JobSpec::program("true").arg(String::from_utf8(letters).unwrap())
}

pub fn assert_holds(world: &World, batches: impl IntoIterator<Item = (u64, u64)>) {
    let client = world.client();
    batches
        .into_iter()
        .for_each(|(batch, seed)| assert!(client.spec(Id::Job(batch, 1)).unwrap() == heavy(seed)));
}

/// Submits until that fails. Returns each acknowledged batch with its seed.
pub fn fill(world: &World) -> Vec<(u64, u64)> {
    let (client, mut batches) = (world.client(), Vec::new());
    let error = (0..5000)
        .find_map(|seed| client.submit([heavy(seed)]).map(|status| batches.push((status.batch, seed))).err())
        .unwrap();
    assert!(
        !batches.is_empty() && error.status() == Some(507) && error.to_string().contains("storage error"),
        "{error}"
    );
    assert!(world.read("server.log").contains("storage error"));
    batches
}

#[test]
fn a_failed_write_is_never_acknowledged() {
    let mut world = World::without_server();
    world.start_server_as(world.command("sh").args([
        "-c",
        "trap '' XFSZ; ulimit -f 2000; exec space-server \"$@\"",
        "sh",
    ]));
    let batches = fill(&world);
    world.start_server(&[]);
    assert_eq!(world.client().info().unwrap().jobs, batches.len() as u64);
    assert_holds(&world, batches);
}

#[test]
#[ignore = "needs strace"]
fn the_sync_comes_before_the_reply() {
    let world = World::new();
    let (server, calls) = (
        world.server.as_ref().unwrap().0.id().to_string(),
        "trace=pwrite64,write,writev,sendto,fsync,fdatasync,rename,renameat",
    );
    let mut strace = world.spawn(
        world.command("strace").args(["-f", "-y", "-s", "4000", "-e", calls, "-o", "trace", "-p", &server]),
        "strace.log",
    );
    until("strace is attached", || world.read("strace.log").contains("attached").then_some(()));
    let client = world.client();
    client.submit([JobSpec::program("submitted-job")]).unwrap();
    let lease = client.take(&Query::new("")).unwrap().remove(0).lease.unwrap().0;
    client
        .finish_job(&lease, &space_client::JobResult::failure(space_client::Cause::Exit, "finished-job"))
        .unwrap();
    client.put_bytes("stored-file").unwrap();
    strace.signal(rustix::process::Signal::INT);
    strace.exit_code();
    let trace = world.read("trace");
    let mut lines = trace.lines();
    for (written, place, syncs) in
        [("submitted-job", "/journal/", 1), ("finished-job", "/journal/", 1), ("stored-file", "/files/", 2)]
    {
        lines.find(|line| line.contains(written) && line.contains(place)).unwrap();
        let before_reply: Vec<_> = lines.by_ref().take_while(|line| !line.contains("HTTP/1.1 20")).collect();
        let begun = before_reply.iter().filter(|line| line.contains("sync(") && line.contains(place)).count();
        let ended = before_reply.iter().filter(|line| line.contains("sync") && line.ends_with("= 0")).count();
        assert!(begun >= syncs && ended >= begun, "{written}: {before_reply:#?}");
    }
}

#[test]
fn a_backup_made_under_load_is_restored_whole() {
    let mut world = World::new();
    let (taker, client) = (world.taker("t", &["--cpus", "4"]), world.client());
    world.write("folder/input", noise(1, 50_000));
    world.sh("space spaces create other; echo '<kept/>' | space --space other tuple write -").ok();
    world.sh("space submit --range 1-600 --input folder --shell -- 'echo {}; seq {} 3000 >file'").ok();
    world.sh("space submit --at-most-once --tag later -- true; space submit --tag later -- true; space wait 1.1-100").ok();
    let lease = client.take(&Query::new("<Job><Batch>3</Batch></Job>")).unwrap().remove(0).lease.unwrap().0;
    world.sh("space-server backup backup && space-server check backup").ok();
    world.sh("space-server check").ends(2, "stop it");
    world.sh("space-server backup backup").ends(2, "--force");
    drop(taker);
    world.server = None;
    world.sh("space-server restore backup").ends(2, "move it away");
    fs::remove_dir_all(world.data().join("store"))
        .and_then(|()| fs::remove_dir_all(world.data().join("files")))
        .unwrap();
    world.sh("head -c 100000 backup | space-server restore -").ends(1, "cut short");
    world.sh("space-server --listen 127.0.0.1:0").ends(2, "not finished");
    world.sh("space-server restore backup && space-server check && space-server backup stopped").ok();
    world.start_server(&[]);
    assert!(client.status(1).unwrap().succeeded >= 100);
    assert_eq!(client.renew(&lease).unwrap_err().status(), Some(409));
    assert_eq!(
        [2, 3].map(|batch| client.job(Id::Job(batch, 1)).unwrap().status),
        [Status::Waiting, Status::New]
    );
    let _taker = world.taker("t", &["--cpus", "4"]);
    world.sh("space wait 1 && space fetch 1 --into out && seq 7 3000 | cmp - out/7/file").ok();
    assert_eq!(world.space(&["cat", "1"]).ok(), world.sh("seq 600").ok());
    assert_eq!(world.sh("space --space other tuple count '<kept/>'").ok(), "1\n");
}

/// The names of all that lies in a folder, with the bytes of each file.
pub fn contents(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let paths = walkdir::WalkDir::new(folder).into_iter().flatten().map(walkdir::DirEntry::into_path);
    paths.map(|path| (path.clone(), fs::read(path).ok())).collect()
}

/// Leaves the backup `ours`, and the same as `later` under the first line of format 3. The server is gone.
pub fn world_with_backups() -> World {
    let mut world = World::new();
    world.client().put_bytes("a file").unwrap();
    world.sh("space submit -- true && space-server backup ours").ok();
    world.server = None;
    let ours = fs::read(world.path("ours")).unwrap();
    world.write(
        "later",
        [&b"jobspace backup 3"[..], ours.strip_prefix(b"jobspace backup 2").unwrap()].concat(),
    );
    world
}

/// The arguments of `space-server` with which it opens a store.
pub const WAYS_IN: [&str; 5] =
    ["--listen 127.0.0.1:0", "backup new", "check", "restore ours", "restore - <ours"];

#[test]
fn a_data_folder_of_a_later_format_is_refused_untouched() {
    let world = world_with_backups();
    let (format, marker) = (world.data().join("store/format"), world.data().join("restoring"));
    let refused = |way: &str, words: &str| {
        let before = contents(&world.data());
        world.sh(&format!("space-server {way}")).ends(2, words);
        assert!(contents(&world.data()) == before && !world.path("new").exists(), "{way}");
    };
    fs::remove_file(&format).unwrap();
    refused(WAYS_IN[0], "format is unknown");
    fs::write(&format, "3\n").and_then(|()| fs::remove_file(world.data().join("lock"))).unwrap();
    for way in WAYS_IN {
        refused(way, "has format 3");
        refused(&format!("{way} --store postgres://jobspace@{}/none", world.address), "has format 3");
    }
    // A later version's restore was cut short.
    fs::write(marker, "").unwrap();
    WAYS_IN.into_iter().for_each(|way| refused(way, "has format 3"));
}

#[test]
fn a_backup_of_a_later_format_is_refused_before_anything_is_written() {
    let world = world_with_backups();
    world.sh("head -c 100 ours | space-server --data unfinished restore -").ends(1, "cut short");
    let before = contents(&world.path(""));
    for way in ["check later", "check - <later", "restore later", "restore - <later"] {
        for folder in ["new", "unfinished"] {
            world.sh(&format!("space-server --data {folder} {way}")).ends(2, "backup has format 3");
            assert!(contents(&world.path("")) == before, "{way}");
        }
    }
}

#[test]
fn a_purge_frees_exactly_the_files_that_nothing_else_needs() {
    let mut world = World::new();
    let (_taker, client) = (world.taker("t", &[]), world.client());
    world.write("folder/shared", noise(1, 50_000));
    let unused = client.put_bytes("uploaded, and not yet used").unwrap().hash;
    let run = |options: &str| world.sh(&format!("space submit {options} && space wait last")).ok();
    run("--key k --range 1-3 --input folder --shell -- 'seq {} 9999'");
    run("--input folder --input job:1.1/stdout -- true");
    let stored = |world: &World, count| {
        until("files are removed", || (world.files_in("jobspace/files").len() == count).then_some(()))
    };
    stored(&world, 6);
    world.sh("space purge 1.2").ends(0, "1 job purged");
    stored(&world, 5);
    world.start_server(&[]);
    assert_eq!(client.results(1, 0).map(|finished| finished.unwrap().job.index).sum::<u64>(), 4);
    assert_eq!(
        (
            world.sh("space cat -f 1 | wc -l").ok().trim(),
            client.count(&Query::new("<Job><Batch>1</Batch></Job>")).unwrap()
        ),
        ("19996", 2)
    );
    world.sh("space purge 1 && space status 1").ends(3, "purged");
    stored(&world, 4);
    world.sh("space submit --key k --tag none -- true && space purge last").ends(3, "not DONE");
    world.sh("space purge 2").ok();
    stored(&world, 1);
    assert_eq!(world.files_in("jobspace/files"), [world.stored(&unused)]);
}

#[test]
fn the_disk_levels_off_under_churn_and_an_old_job_stays() {
    let mut world = World::with_server(&["--retain", "1s"]);
    let client = world.client();
    client.submit([JobSpec::program("old").tag("never")]).unwrap();
    let size = |world: &World| {
        world
            .files_in("jobspace")
            .iter()
            .filter(|path| !path.ends_with("reserve"))
            .filter_map(|path| Some(path.metadata().ok()?.blocks() * 512))
            .sum::<u64>()
    };
    // Each round writes a third of what the limit allows.
    for round in 0..8 {
        let batch = client.submit((0..200).map(|job| heavy(round * 200 + job))).unwrap().batch;
        client.cancel(batch).unwrap();
        until("the batch expires", || client.status_within(batch, Duration::ZERO).err());
    }
    assert!(size(&world) < 60 << 20, "{}", size(&world));
    world.start_server(&[]);
    assert_eq!((client.info().unwrap().jobs, client.status(1).unwrap().new), (1, 1));
}

#[test]
fn an_output_that_cannot_be_stored_waits_in_the_spool_and_holds_no_core_once_it_is_cancelled() {
    let world = World::new();
    fs::create_dir_all(world.data().join("files/1"))
        .and_then(|()| fs::write(world.data().join("files/1/uploads"), ""))
        .unwrap();
    let (mut taker, client) = (world.taker("t", &["--cpus", "1"]), world.client());
    let failures = |count| {
        until("an upload fails", || (world.read("t.log").matches("file store").count() > count).then_some(()))
    };
    world.sh("space submit -- seq 99999").ok();
    failures(0);
    world.sh("space cancel 1; space run -- true").ok();
    let before = world.read("t.log").matches("file store").count();
    world.sh("space submit --at-most-once -- seq 99999").ok();
    failures(before);
    taker.signal(rustix::process::Signal::TERM);
    taker.signal(rustix::process::Signal::INT);
    assert_eq!(taker.exit_code(), Some(0));
    fs::remove_file(world.data().join("files/1/uploads")).unwrap();
    let _next = world.taker("t", &[]);
    assert_eq!(client.wait(3).unwrap().succeeded, 1);
}

#[test]
fn a_file_stays_until_each_of_its_uploaders_has_used_it() {
    let world = World::new();
    let client = world.client();
    let [shared, _, own] = ["shared", "shared", "own"].map(|bytes| client.put_bytes(bytes).unwrap().hash);
    let tree = format!("tree:{}", client.put_bytes(format!(r#"{{"a":{{"file":"{own}"}}}}"#)).unwrap().hash);
    let submit = |source: &str| client.submit([JobSpec::program("x").input("a", source)]);
    client.submit([JobSpec::program("x").input("a", &shared).input("b", &own)]).unwrap();
    world.sh("space cancel 1; space purge 1").ok();
    until("one is removed", || (world.files_in("jobspace/files").len() == 2).then_some(()));
    submit(&shared).unwrap();
    assert!(submit(&tree).unwrap_err().to_string().contains(&own));
}

#[test]
fn the_new_input_of_a_retry_goes_with_its_batch() {
    let world = World::new();
    world.write("input", noise(1, 50_000));
    world.sh("space submit -- true && space cancel 1 && space retry 1 --cancelled --input input").ok();
    assert_eq!(world.files_in("jobspace/files").len(), 1);
    world.sh("space cancel 1 && space purge 1").ok();
    until("it is removed", || world.files_in("jobspace/files").is_empty().then_some(()));
}

#[test]
fn a_files_folder_that_is_absent_for_a_while_loses_nothing() {
    let mut world = World::new();
    world.write("folder/input", noise(1, 50_000));
    world.enrol("ann", "--role user");
    world.sh_as("ann", "space data put kept folder").ok();
    world.server = None;
    fs::rename(world.data().join("files"), world.path("unmounted")).unwrap();
    world.start_server(&[]);
    until("a collection gives up", || world.read("server.log").contains("were not removed").then_some(()));
    fs::rename(world.path("unmounted"), world.data().join("files")).unwrap();
    world.sh_as("ann", "space data get kept back && cmp folder/input back/input").ok();
    world.check();
}

#[test]
fn a_start_outwaits_a_killed_servers_child_that_still_has_the_lock() {
    let mut world = World::new();
    world.server = None;
    let mut holding = world.command("flock");
    let _child = world
        .spawn(holding.arg(world.data().join("lock")).args(["-c", "echo x >>held; sleep 0.3"]), "flock.log");
    world.words("held", 1);
    world.start_server(&[]);
    world.sh("space status").ok();
}
