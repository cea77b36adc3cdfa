//! A taker takes only what fits.

use test_support::world::{World, until};

#[test]
fn a_job_that_fits_nobody_says_what_it_lacks_and_blocks_nobody() {
    let world = World::new();
    world.space(&["submit", "--", "true"]).ok();
    assert!(world.space(&["why", "last"]).ok().contains("no taker is connected"));
    let _small = world.taker("small", &["--cpus", "2", "--memory", "1G", "--time", "1h"]);
    let needs = [
        ("--cpus 3", "3 cores"),
        ("--memory 2G", "2G of memory"),
        ("--gpus 1", "1 GPU"),
        ("--time 2h", "2h of time left"),
        ("--tag rare", "the tag rare"),
        ("--site big", "site name big"),
        ("--host nowhere", "host name nowhere"),
        ("--arch sparc", "architecture sparc"),
        ("--os aix", "system aix"),
        ("--input sftp://host.invalid/x", "scheme sftp"),
        ("--nodes 2", "launcher"),
    ];
    for (option, lack) in needs {
        let why = world.sh(&format!("space why $(space submit {option} -- true)")).ok();
        assert!(why.contains("small lacks") && why.contains(lack), "{why}");
    }
    world.space(&["run", "--", "true"]).ok();
    let _waiting = world.spawn(world.command("space").args(["wait", "2"]), "wait.log");
    until("wait says why", || {
        world
            .read("wait.log")
            .contains("1 job cannot start: no taker fits: small lacks 3 cores")
            .then_some(())
    });
    let _big = world.taker("big", &["--cpus", "3", "--memory", "2G", "--tag", "rare"]);
    world.space(&["wait", "2", "3", "5", "6", "7"]).ok();
    world.space(&["run", "--local", "--tag", "rare", "--", "true"]).ends(1, "lacks the tag rare");
}

#[test]
fn jobs_are_packed_without_sharing_cores_memory_or_gpus() {
    let world = World::new();
    let _taker = world.taker_as(
        "t",
        world.command("job-taker").env("CUDA_VISIBLE_DEVICES", "4,7").args(["--cpus", "5", "--memory", "1G"]),
    );
    for (round, option) in ["--gpus 1", "--cpus 2", "--memory 400M"].into_iter().enumerate() {
        let (seen, gate) = (format!("seen{round}"), format!("go{round}"));
        world
            .sh(&format!(
                "space submit --range 1-3 {option} --shell -- 'echo gpu$CUDA_VISIBLE_DEVICES >>{}; {}'",
                world.path(&seen).display(),
                world.gate(&gate)
            ))
            .ok();
        let mut gpus = world.words(&seen, 2);
        gpus.sort();
        assert_eq!(gpus, if round == 0 { ["gpu4", "gpu7"] } else { ["gpu", "gpu"] });
        assert_eq!(world.space(&["status", "last", "--json"]).json()[0]["new"], 1, "{option}");
        world.write(&gate, "");
        world.space(&["wait", "last"]).ok();
    }
}

#[test]
fn a_taker_respects_its_affinity() {
    let world = World::new();
    // A process inherits the affinity of the thread that starts it.
    let mut one = rustix::thread::CpuSet::new();
    one.set(rustix::thread::sched_getcpu());
    let _taker = std::thread::scope(|scope| {
        scope.spawn(|| rustix::thread::sched_setaffinity(None, &one).map(|()| world.taker("t", &[]))).join()
    })
    .unwrap()
    .unwrap();
    assert_eq!(world.client().takers().unwrap()[0].resources.cpus, 1);
}

#[test]
fn the_site_maps_applications_and_picks_the_program_for_its_architecture() {
    let world = World::new();
    world
        .sh(&format!("job-taker --config {}", world.write("typo", "cpu = 2")))
        .ends(2, "unknown field `cpu`");
    let _taker = world.taker(
        "t",
        &[
            "--config",
            &world.write("site", "[applications]\nGreet = { command = ['echo', 'hello'], version = '2' }"),
        ],
    );
    let client = world.client();
    let greet = |version: &str| {
        let mut job = space_client::JobSpec::application("Greet").arg("world");
        job.command.application_version = Some(version.into());
        job
    };
    client.submit([greet("1"), greet("2"), space_client::JobSpec::application("Sleep").arg("0")]).unwrap();
    world.space(&["wait", "1.2-3"]).ok();
    assert_eq!(world.space(&["cat", "1.2-3"]).ok(), "hello world\n");
    assert!(client.why(1).unwrap()[0].reason.contains("the application Greet 1"));
    world.write("mine.sh", "#!/bin/sh\necho mine $1");
    assert_eq!(
        world
            .sh(&format!(
                "space run --arch sparc --program-for {}=./mine.sh -- false 1",
                std::env::consts::ARCH
            ))
            .ok(),
        "mine 1\n"
    );
}

#[test]
fn a_job_sees_only_the_gpus_that_it_was_given() {
    let world = World::without_server();
    let seen =
        "--shell -- 'echo ${CUDA_VISIBLE_DEVICES-all}/${ROCR_VISIBLE_DEVICES-all}/${ZE_AFFINITY_MASK-all}'";
    for (given, options, expected) in [
        ("CUDA_VISIBLE_DEVICES=", "", "//all"),
        ("ROCR_VISIBLE_DEVICES=3", "--gpus 1", "all/3/all"),
        ("ROCR_VISIBLE_DEVICES=3", "", "all//all"),
        ("ZE_AFFINITY_MASK=0.1", "--gpus 1", "all/all/0.1"),
        ("ZE_AFFINITY_MASK=0.1", "", "all/all/9999"),
    ] {
        assert_eq!(
            world.sh(&format!("{given} space run --local {options} {seen}")).ok().trim(),
            expected,
            "{given}"
        );
    }
}

#[test]
fn the_site_that_a_job_names_is_the_first_whose_lack_is_told() {
    let world = World::new();
    let _takers = [("a", "4"), ("b", "4"), ("c", "4"), ("z", "1")]
        .map(|(name, cpus)| world.taker(name, &["--cpus", cpus]));
    assert!(
        world
            .sh("space why $(space submit --site z --cpus 2 -- true)")
            .ok()
            .contains("no taker fits: z lacks 2 cores")
    );
}
