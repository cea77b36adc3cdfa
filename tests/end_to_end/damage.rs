//! A damaged data folder: each way in ends at once and names the file, and a salvage saves the rest.

use crate::crashes::model::letters;
use crate::storage::contents;
use space_client::blocking::Client;
use space_client::{Id, JobFilter, JobInfo, Outcome, Query, Status, WriteOptions};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use test_support::world::{Ran, World, noise, until};

const OFTEN: (&str, &str) = ("SPACE_TEST_THRESHOLDS", "20000,2000000");

/// Each tuple by its id, and each job with its output.
#[derive(PartialEq)]
struct Holdings(BTreeMap<String, String>, BTreeMap<String, (JobInfo, Vec<u8>)>);

impl Holdings {
    fn of(client: &Client) -> Self {
        let tuples = client.read(&Query::new("<T/>").max(1000)).unwrap();
        let with_output = |job: JobInfo| {
            let stdout =
                job.stdout.as_ref().and_then(|_| client.job(Id::Job(job.batch, job.index)).unwrap().stdout);
            (job.id.clone(), (job, client.bytes(stdout.as_ref()).unwrap_or_default()))
        };
        let jobs = client.jobs(&JobFilter::default()).map(|job| with_output(job.unwrap()));
        Self(tuples.into_iter().map(|tuple| (tuple.id, tuple.xml)).collect(), jobs.collect())
    }
}

/// Leaves a stopped server with records of most kinds, and a copy of its data folder as `whole`.
fn filled() -> (World, Holdings) {
    let mut world = World::without_server();
    world.start_server_as(world.command("space-server").envs([OFTEN]));
    let (taker, client) = (world.taker("t", &["--cpus", "4"]), world.client());
    let write = |numbers: std::ops::Range<u64>, length| {
        let tuples = numbers.map(|number| format!("<T>{}</T>", letters(number, length)));
        client.write_all(tuples, WriteOptions::default()).unwrap();
    };
    write(0..100, 300);
    world.write("input", noise(1, 50_000));
    world.write(
        "flow.toml",
        "[[step]]\nname = 'list'\ncommand = 'seq 3'\n[[step]]\nname = 'each'\neach-line = 'step:list'\ncommand = 'echo {}'\n",
    );
    for line in [
        "space submit --range 1-150 --input input --shell -- 'seq {} 400; test {} != 7'; space wait 1; space retry 1; space wait 1",
        "space submit --range 1-40 --after 1.1 -- echo {}; space wait 2; space purge 2.5-9",
        "space submit flow.toml && space wait 3 && space data put kept input",
        "space submit --range 1-50 --tag never -- true; space cancel 4.1-20; space submit --after 4.30 -- true",
    ] {
        let ran = world.sh(line);
        assert!(ran.code == Some(0) || ran.code == Some(1) && line.ends_with("wait 1"), "{ran:?}");
    }
    client.take(&Query::new("<T/>").max(10)).unwrap();
    (100..104).for_each(|number| write(number..number + 1, 70_000));
    (104..110).for_each(|number| write(number..number + 1, 2000));
    drop(taker);
    let holdings = Holdings::of(&client);
    world.server.as_mut().map(|server| (server.signal(rustix::process::Signal::TERM), server.exit_code()));
    world.sh(&format!("rm -f {0}/store/reserve && cp -a {0} whole", world.data().display())).ok();
    (world, holdings)
}

fn put_back(world: &mut World) {
    world.server = None;
    world.sh(&format!("rm -rf {0} salvaged backup && cp -a whole {0}", world.data().display())).ok();
}

/// The files of a part of the store that hold something, the largest first.
fn files(world: &World, folder: &str) -> Vec<PathBuf> {
    let mut files = world.files_in(&format!("jobspace/store/{folder}"));
    files.retain(|path| path.metadata().unwrap().len() > 12);
    files.sort_by_key(|path| (std::cmp::Reverse(path.metadata().unwrap().len()), path.clone()));
    files
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// A hang ends with the status 137.
fn server(world: &World, arguments: &str) -> Ran {
    world.sh(&format!("timeout -s KILL 60 space-server {arguments}"))
}

/// Returns what the new folder holds, and whether the salvage has listed anything.
fn salvage(world: &mut World) -> (Holdings, bool) {
    let before = contents(&world.data());
    let ran = server(world, "check --salvage salvaged");
    assert!(matches!(ran.code, Some(0 | 1)) && ran.stderr.contains("salvaged is written"), "{ran:?}");
    assert!(contents(&world.data()) == before);
    assert_eq!(ran.code == Some(1), !world.read("salvaged/missing.txt").is_empty());
    world.sh(&format!("rm -r {0} && cp -a salvaged {0}", world.data().display())).ok();
    world.start_server(&[]);
    (Holdings::of(&world.client()), ran.code == Some(1))
}

#[test]
fn each_way_in_names_the_damaged_file_and_the_way_back() {
    let (mut world, _) = filled();
    let slot = |path: &Path| path.file_name().unwrap().to_str().unwrap().parse::<usize>().unwrap();
    type Damage<'a> = &'a dyn Fn(&Path);
    let kinds: [(&str, Damage<'_>); 7] = [
        ("journal", &|path| edit(path, |bytes| bytes[20] ^= 1)),
        ("sled/slabs", &|path| edit(path, |bytes| bytes.fill(0))),
        ("sled/slabs", &|path| edit(path, Vec::clear)),
        ("sled/slabs", &|path| fs::remove_file(path).unwrap()),
        ("sled/slabs", &|path| edit(path, |bytes| bytes.rotate_left(slot(path)))),
        ("sled/metadata", &|path| edit(path, |bytes| bytes[20] ^= 1)),
        ("sled/metadata", &|path| edit(path, |bytes| bytes[0] ^= 1)),
    ];
    for (folder, damage) in kinds {
        put_back(&mut world);
        let mut paths = files(&world, folder);
        paths.retain(|path| folder != "sled/slabs" || path.metadata().unwrap().len() as usize > slot(path));
        paths.iter().for_each(|path| damage(path));
        // An older copy of the last leaf may have moved into its slot, so that the journal no longer fits.
        paths.push(format!("between {} and", world.data().join("store/sled").display()).into());
        for (way, code) in [("check", 1), ("backup backup", 1), ("--listen 127.0.0.1:0", 2)] {
            let ran = server(&world, way).ends(code, "--salvage").ends(code, "restore");
            assert!(
                paths.iter().any(|path| ran.stderr.contains(path.to_str().unwrap())),
                "{folder}: {ran:?}"
            );
        }
    }
    put_back(&mut world);
    let file = world.files_in("jobspace/files").remove(0);
    edit(&file, |bytes| bytes[0] ^= 1);
    server(&world, "check").ends(1, file.to_str().unwrap()).ends(1, "restore");
    // A crash can leave zeros behind the last commit.
    put_back(&mut world);
    edit(&files(&world, "journal")[0], |bytes| bytes.extend([0; 8192]));
    server(&world, "check").ok();
}

/// The first is what a start of 0.1.0 has left after a kill while sled opened.
#[test]
fn a_store_that_lacks_a_part_of_its_metadata_is_refused_and_salvaged() {
    let (mut world, whole) = filled();
    for damage in ["rm snapshot_*", "truncate -s 0 log_*", "rm *", "log=$(ls log_*); rm $log; mkdir $log"] {
        put_back(&mut world);
        world.sh(&format!("cd {}/store/sled/metadata && {damage}", world.data().display())).ok();
        server(&world, "--listen 127.0.0.1:0").ends(2, "store/sled").ends(2, "--salvage");
        let (saved, _) = salvage(&mut world);
        assert!(world.read("salvaged/missing.txt").contains("may be outdated"), "{damage}");
        assert!(whole.0.iter().all(|(id, tuple)| saved.0.get(id) == Some(tuple)), "{damage}");
        let mut succeeded = whole.1.iter().filter(|(_, (job, _))| job.succeeded());
        assert!(succeeded.all(|(id, (_, output))| saved.1[id].1 == *output), "{damage}");
    }
}

#[test]
fn a_job_whose_output_is_damaged_can_be_run_again() {
    let mut world = World::new();
    let _taker = world.taker("t", &[]);
    let damage = |world: &World, job| {
        let hash = world.client().job(Id::Job(1, job)).unwrap().stdout.unwrap().hash.unwrap();
        edit(&world.stored(&hash), |bytes| bytes[1000] ^= 1);
    };
    world.sh("space run --range 1-3 -- seq {} 9999 >all").ok();
    damage(&world, 1);
    // The same output from another job takes the damaged one's place.
    world
        .sh("space run -- seq 1 9999 >again && seq 1 9999 | cmp - again && space cat 1.1 | cmp - again")
        .ok();
    damage(&world, 2);
    world.server = None;
    salvage(&mut world);
    assert!(world.read("salvaged/missing.txt").contains("outputs of the jobs 2 of batch 1 are lost"));
    world.sh("space wait 1").ends(1, "");
    world.sh("space retry 1 && space wait 1 && space cat 1 | cmp - all").ok();
}

#[test]
fn a_new_store_leaves_the_files_of_another_alone() {
    let mut world = World::new();
    world.write("input", noise(1, 50_000));
    world.sh("space-server backup early && space data put kept input").ok();
    let data = world.data().display().to_string();
    world.server = None;
    world
        .sh(&format!("find {data}/files -type f -exec touch -d '3 days ago' {{}} + && mv {data}/store away"))
        .ok();
    for before in ["true", "space-server restore early"] {
        world.sh(before).ok();
        world.start_server(&[]);
        // The collection that removes this file would have removed the other too.
        world.sh("space data put other early && space data rm other").ok();
        until("a file is removed", || {
            (world.files_in("jobspace/files").iter().filter(|path| path.extension().is_some()).count() == 1)
                .then_some(())
        });
        world.server = None;
        world.sh(&format!("rm -r {data}/store")).ok();
    }
    assert!(world.read("server.log").contains("files of another store"));
    world.sh(&format!("mv away {data}/store")).ok();
    world.start_server(&[]);
    world.sh("space data get kept back && cmp back input").ok();
}

#[test]
#[ignore = "needs the right to mount"]
fn a_folder_that_is_mounted_read_only_can_be_checked_and_saved() {
    let mut world = World::new();
    world.sh("space submit -- true").ok();
    world.server = None;
    let tasks = "space-server check && space-server backup backup && space-server check --salvage saved";
    world
        .sh(&format!(
            "unshare -m sh -c 'mount --bind -o ro {0} {0} && ! touch {0}/x && {tasks}'",
            world.data().display()
        ))
        .ok();
}

#[test]
fn a_salvage_keeps_what_it_can_read_invents_nothing_and_lists_the_rest() {
    let ((mut world, whole), mut random) = (filled(), fastrand::Rng::with_seed(1));
    server(&world, "check --salvage whole").ends(2, "not empty");
    assert!(salvage(&mut world) == (Holdings(whole.0.clone(), whole.1.clone()), false));
    let (mut lists, mut kept, rounds) =
        (String::new(), 0, std::env::var("SALVAGES").map_or(25, |rounds| rounds.parse().unwrap()));
    for round in 0..rounds {
        put_back(&mut world);
        let (slabs, all) = (files(&world, "sled/slabs"), files(&world, ""));
        for _ in 0..random.usize(1..=6) {
            let among = if random.u8(..8) == 0 { &all } else { &slabs };
            edit(random.choice(among).unwrap(), |bytes| {
                let start = random.usize(..bytes.len());
                let end = bytes.len().min(start + random.choice([1, 4096]).unwrap());
                bytes[start..end].iter_mut().for_each(|byte| *byte ^= 0x55);
            });
        }
        let (saved, is_listed) = salvage(&mut world);
        let list = world.read("salvaged/missing.txt");
        println!("round {round}:\n{list}");
        assert!(is_listed || saved == whole);
        let is_outdated =
            list.contains("commits are missing") || list.contains("outdated") || list.contains("journal");
        assert!(is_outdated || saved.0.iter().all(|(id, tuple)| whole.0.get(id) == Some(tuple)));
        assert!(saved.0.len() >= whole.0.len() || list.contains("tuples") || is_outdated);
        for (id, (job, output)) in &saved.1 {
            let before = whole.1.get(id);
            assert!(
                !job.succeeded()
                    || before.is_none_or(|(old, old_output)| old.succeeded() && old_output == output),
                "{job:?}"
            );
            assert!(job.status == Status::Done || job.status == Status::Waiting || !is_listed, "{job:?}");
            let is_lost =
                before.is_some_and(|(old, _)| old.succeeded()) && job.outcome != Some(Outcome::Succeeded);
            assert!(!is_lost || list.contains(&format!("batch {}", job.batch)), "{job:?}");
            kept += usize::from(job.succeeded());
        }
        // The new folder is fit for work: what is lost runs again, and all can be purged.
        let (client, _taker) = (world.client(), world.taker("t", &["--cpus", "4", "--tag", "never"]));
        let batches: Vec<u64> = client.batches().map(|batch| batch.unwrap().batch).collect();
        for batch in &batches {
            assert!(
                client
                    .results(*batch, 0)
                    .take(client.status(*batch).unwrap().done as usize)
                    .all(|result| result.is_ok())
            );
            world.sh(&format!(
                "space why {batch}; space report {batch}; space retry {batch}; space release {batch}"
            ));
        }
        world.sh("space run -- true").ok();
        batches.iter().for_each(|batch| _ = client.cancel(*batch).unwrap());
        batches
            .iter()
            .max()
            .into_iter()
            .flat_map(|last| (1..=*last).rev())
            .filter(|batch| batches.contains(batch))
            .for_each(|batch| _ = client.purge(batch).unwrap());
        assert_eq!(client.info().unwrap().jobs, 1);
        lists += &list;
    }
    for words in ["are lost", "show as FAILED", "on hold", "set aside", "it may have held"] {
        assert!(lists.contains(words), "no round had {words:?}");
    }
    assert!(kept > rounds * whole.1.len() / 3, "{kept}");
}
