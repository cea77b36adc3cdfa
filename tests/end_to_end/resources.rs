//! Parts of cores and GPUs, named resources, limits of the space, disk, learned memory and pinning.

use serde_json::Value;
use std::os::unix::fs::PermissionsExt;
use test_support::batch_system::{HASTY, Instance};
use test_support::world::{World, search_path, until};

/// Submits jobs that each note a word in the file `name`, and then wait for the file `NAME.go`.
fn hold(world: &World, name: &str, options: &str, word: &str) {
    let code = format!("echo {word} >>{}; {}", world.path(name).display(), world.gate(&format!("{name}.go")));
    world.sh(&format!("space submit --name {name} {options} --shell -- '{code}'")).ok();
}

/// The sorted words of the jobs that have started, once the server holds back the rest.
fn started(world: &World, name: &str, count: usize) -> Vec<String> {
    let mut words = world.words(name, count);
    assert_eq!(world.sh(&format!("space status {name} --json")).json()[0]["submitted"], count, "{words:?}");
    words.sort();
    words
}

fn finish(world: &World, name: &str) {
    world.write(&format!("{name}.go"), "");
    world.sh(&format!("space wait {name}")).ok();
}

/// Shell code that takes this much memory, as `tail` must for one long line, and keeps it until `then` has run.
fn taking(megabytes: &str, then: &str) -> String {
    format!("(head -c {megabytes}M /dev/zero; {then}) | tail -n 1 >/dev/null")
}

#[test]
fn parts_of_cores_and_named_resources_are_shared_out() {
    let world = World::new();
    let _taker =
        world.site("t", "cpus = 1\nprices.fpga = 3600000\n[resources]\nfpga = ['a', 'b']\nscratch-io = 1.5");
    hold(&world, "parts", "--range 1-5 --cpus 0.25", "$SPACE_CPUS");
    assert_eq!(started(&world, "parts", 4), ["1"; 4]);
    finish(&world, "parts");
    hold(&world, "items", "--range 1-3 --cpus 0.1 --resource FPGA", "$SPACE_RESOURCE_FPGA");
    hold(&world, "counts", "--range 1-4 --cpus 0.1 --resource scratch-io=0.5", "$SPACE_RESOURCE_SCRATCH_IO");
    assert_eq!(
        (started(&world, "items", 2), started(&world, "counts", 3).len()),
        (vec!["a".into(), "b".into()], 3)
    );
    assert!(
        world.sh("space takers").ok().contains("t has 1.5 of scratch-io (1.5 in use); 2 of fpga (2 in use)")
    );
    ["items", "counts"].into_iter().for_each(|name| finish(&world, name));
    assert!(world.sh("space status items --json").json()[0]["cost"].as_f64().unwrap() > 1.0);
    for (options, words) in [
        ("--resource fpga=3", "t lacks 3 of fpga"),
        ("--resource fgpa", "the resource fgpa (list it"),
        ("--gpu-memory 1G", "t lacks 1 GPU"),
    ] {
        assert!(
            world.sh(&format!("space submit {options} -- true && space why last")).stdout.contains(words)
        );
    }
    for (options, words) in [
        ("--cpus 0.0001", "finer than a thousandth"),
        ("--cpus 0", "at least 0.001"),
        ("--gpus 1.5", "lies on one card"),
        ("--resource gpus=1", "--gpus"),
        ("--resource fpga=0", "leave that resource out"),
        ("--cpus 0.5 --nodes 2", "whole cores"),
        ("--memory auto --at-most-once", "give its size"),
    ] {
        world.sh(&format!("space submit {options} -- true")).ends(2, words);
    }
}

#[test]
fn gpus_are_packed_by_their_memory_also_after_a_restart() {
    let mut world = World::new();
    let listing = r#"#!/bin/sh
case $1 in
-L) printf 'GPU 0: NVIDIA L4 (UUID: GPU-small)\nGPU 1: NVIDIA A40 (UUID: GPU-large)\n' ;;
*) printf '0, GPU-small, 24576, 00000000:3B:00.0\n1, GPU-large, 49152, 00000000:AF:00.0\n' ;;
esac"#;
    std::fs::set_permissions(world.write("bin/nvidia-smi", listing), PermissionsExt::from_mode(0o755))
        .unwrap();
    let path = format!("{}:{}", world.path("bin").display(), search_path());
    let _taker = world.taker_as("t", world.command("job-taker").args(["--cpus", "16"]).env("PATH", path));
    let word = "$CUDA_VISIBLE_DEVICES:$SPACE_GPU_MEMORY";
    hold(&world, "small", "--gpu-memory 16G", word);
    hold(&world, "large", "--range 1-2 --gpu-memory 30G", word);
    assert_eq!(started(&world, "small", 1), ["GPU-small:17179869184"]);
    assert_eq!(started(&world, "large", 1), ["GPU-large:32212254720"]);
    world.sh("space cancel large.2").ok();
    world.start_server(&[]);
    hold(&world, "rest", "--range 1-9 --gpu-memory 8G", "$CUDA_VISIBLE_DEVICES");
    assert_eq!(started(&world, "rest", 3), ["GPU-large", "GPU-large", "GPU-small"]);
    world.write("large.go", "");
    ["small", "rest"].into_iter().for_each(|name| finish(&world, name));
    let told = world.sh("space run --gpus 0.5 --shell -- 'echo $SPACE_GPU_FRACTION $SPACE_GPU_MEMORY'").ok();
    assert_eq!(told, "0.5 12884901888\n");
    let reused =
        |size| world.sh(&format!("space run --reuse --gpu-memory {size} -- printenv SPACE_GPU_MEMORY")).ok();
    assert_ne!(reused("1G"), reused("2G"));
    assert!(
        world
            .sh("space submit --gpu-memory 50G -- true && space why last")
            .stdout
            .contains("known to have 50G")
    );
}

#[test]
fn a_limit_holds_over_takers_and_restarts_and_until_a_cancelled_job_has_ended() {
    let mut world = World::new();
    let _takers = ["a", "b"].map(|name| world.site(name, "cpus = 2\ngrace = '10m'\nresources.fpga = 1"));
    world.sh("space limit set fpga 1").ends(3, "choose another name");
    world.sh("space limit set MATLAB 3").ok();
    hold(&world, "first", "--range 1-4 --resource matlab --setup \"trap '' TERM\"", "{}");
    assert_eq!(started(&world, "first", 3), ["1", "2", "3"]);
    world.start_server(&[]);
    until("both takers are back", || {
        (world.sh("space takers --json").json().iter().filter(|taker| taker["host"] != "").count() == 2)
            .then_some(())
    });
    assert!(
        world.sh("space why first").stdout.contains("they wait for 1 of matlab, of which the space has 3")
    );
    world.sh("space cancel first.1").ok();
    assert_eq!(world.sh("space limit list --json").json()[0]["used"], 3.0);
    assert_eq!(world.sh("space status first --json").json()[0]["new"], 1);
    world.sh("space limit set matlab 4").ok();
    world.words("first", 4);
    hold(&world, "large", "--resource matlab=4", "large");
    hold(&world, "small", "--resource matlab=0.5", "small");
    world.write("first.go", "");
    assert_eq!((started(&world, "large", 1).len(), world.read("small")), (1, String::new()));
    world.sh("space limit rm matlab; space limit rm matlab").ends(3, "no limit is named");
    assert!(world.sh("space why small").stdout.contains("the resource matlab"));
    world.enrol("ann", "--role user");
    world.sh_as("ann", "space limit set matlab 9").ends(3, "admin");
    world.write("late.toml", "resources.late = 1");
    let late = world.sh("space limit set late 1; job-taker --config late.toml");
    assert!(late.code != Some(0) && late.stderr.contains("late is a limit of the space"), "{late:?}");
}

#[test]
fn a_cancelled_job_keeps_its_licence_over_a_restart_while_its_taker_is_silent() {
    [false, true].into_iter().for_each(cancel_at_a_silent_taker);
}

fn cancel_at_a_silent_taker(restarts_first: bool) {
    let mut world = World::new();
    let silent = world.site("silent", "cpus = 1");
    world.sh("space limit set matlab 1").ok();
    hold(&world, "first", "--resource matlab", "1");
    started(&world, "first", 1);
    world.sh(&format!("kill -STOP {}", silent.0.id())).ok();
    if restarts_first {
        world.start_server(&[]);
    }
    world.sh("space cancel first").ok();
    hold(&world, "second", "--resource matlab", "2");
    world.start_server(&[]);
    let _other = world.site("other", "cpus = 1");
    world.sh("space run -- true").ok();
    assert_eq!(world.sh("space status second --json").json()[0]["new"], 1);
    world.sh(&format!("kill -CONT {}", silent.0.id())).ok();
    finish(&world, "second");
    assert_eq!(world.sh("space limit list --json").json()[0]["used"], 0.0);
}

#[test]
fn later_jobs_do_not_keep_one_from_starting_that_needs_two_limits() {
    let world = World::new();
    let _taker = world.site("t", "cpus = 4");
    world.sh("space limit set a 1; space limit set b 1").ok();
    for name in ["a", "b"] {
        hold(&world, name, &format!("--resource {name}"), name);
        started(&world, name, 1);
    }
    hold(&world, "both", "--resource a --resource b", "both");
    hold(&world, "later", "--resource a", "later");
    finish(&world, "a");
    assert_eq!(world.sh("space status later --json").json()[0]["new"], 1);
    ["b", "both", "later"].into_iter().for_each(|name| finish(&world, name));
}

#[test]
fn disk_is_booked_and_enforced() {
    let world = World::new();
    let _taker = world.site("t", "cpus = 4\ndisk = '25M'");
    hold(&world, "booked", "--range 1-3 --disk 10M", "x");
    assert_eq!(started(&world, "booked", 2).len(), 2);
    finish(&world, "booked");
    world.sh("space run --disk 2M --shell -- 'head -c 1M /dev/urandom >$TMPDIR/f'").ok();
    for code in ["head -c 3M /dev/urandom >f", "head -c 3M /dev/urandom >$TMPDIR/f; sleep 600"] {
        world.sh(&format!("space run --disk 2M --shell -- '{code}'")).ends(1, "passed its disk limit of 2M");
    }
}

#[test]
fn a_resumed_run_may_have_more_disk_and_learned_memory() {
    let world = World::without_server();
    let run =
        |options| world.sh(&format!("space run --local {options} --shell -- 'head -c 2M /dev/zero >f'"));
    run("--disk 1M --memory 100M").ends(1, "disk limit");
    run("--resume --memory 100M").ends(2, "not left out");
    run("--resume --disk 9M --memory auto").ok();
}

#[test]
fn learned_memory_shrinks_to_the_jobs_and_an_outlier_runs_again() {
    let world = World::new();
    let _taker = world.site("t", "cpus = 2\nmemory = '1G'");
    let code = format!("echo $SPACE_MEMORY; [ {{}} != 8 ] || {{ {}; }}", taking("150", "sleep 1"));
    let limits = world.sh(&format!("space run --range 1-8 --memory auto --shell -- '{code}'")).ok();
    let limits: Vec<u64> = limits.lines().map(|line| line.parse::<u64>().unwrap() >> 20).collect();
    assert!(limits[0] == 1024 && limits[6] <= 128 && limits[7] > 150, "{limits:?}");
    let outlier = world.sh("space jobs last.8 --json").json().remove(0);
    assert!(outlier["attempts"].as_u64() > Some(1), "{outlier}");
    world
        .sh(&format!("space run --memory auto --shell -- '{}'", taking("1200", "sleep 600")))
        .ends(1, "memory");
    assert!(!world.sh("space takers").ok().contains("set aside"));
    world.sh("space run --memory 900M -- true").ends(0, "asked for 900M of memory used at most");
    assert!(world.sh("space status last --json").json()[0]["advice"].is_string());
    assert_eq!(world.sh("space status 1 --json").json()[0]["advice"], Value::Null);
    let code = format!("[ {{}} = 1 ] || {{ {}; false; }}", taking("150", "sleep 1"));
    world.sh(&format!("space run --range 1-2 --memory 300M --shell -- '{code}'")).ends(1, "1 succeeded");
    assert_eq!(world.sh("space status last --json").json()[0]["advice"], Value::Null);
}

#[test]
fn jobs_that_outgrow_their_taker_together_make_room_and_none_fails() {
    let world = World::new();
    let _taker = world.site("t", "cpus = 4\nmemory = '400M'");
    let code = taking("170", &world.gate("go"));
    world.sh(&format!("space submit --range 1-4 --memory auto --shell -- '{code}'")).ok();
    world.shows("space events --json", "and its taker had no more");
    world.write("go", "");
    world.sh("space wait 1").ok();
}

#[test]
#[ignore = "needs root, and two cores"]
fn takers_pin_jobs_to_different_cores_unless_they_offer_too_many() {
    // The locks on cores are names in the network namespace, so other tests' jobs do not hold those of a new one.
    let script = r#"ip link set lo up
        space-server --listen 127.0.0.1:7878 2>/dev/null & server=$!
        trap 'kill $(jobs -p); wait' EXIT
        for name in a b; do job-taker --name $name --cpus 1 2>/dev/null & done
        job-taker --name many --cpus 9999 2>/dev/null &
        cores='grep Cpus_allowed_list /proc/self/status | cut -f2'
        for site in a b; do
            space submit --site $site --cpus 1 --shell -- "$cores >$PWD/$site; until [ -e $PWD/go ]; do sleep 0.05; done" >/dev/null
        done
        until [ -s a ] && [ -s b ]; do sleep 0.05; done
        touch go; cat a b
        space run --site many --cpus 1 --shell -- "$cores"; space run --site a --shell -- "$cores"; eval "$cores""#;
    let world = World::without_server();
    let printed = world.sh(&format!("unshare --net bash {}", world.write("script", script))).ok();
    let [a, b, oversubscribed, unasked, all] = printed.lines().collect::<Vec<_>>()[..] else {
        panic!("{printed}")
    };
    assert!(
        a.parse::<u32>().unwrap() != b.parse::<u32>().unwrap() && oversubscribed == all && unasked == all,
        "{printed}"
    );
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_pilot_is_sized_for_parts_of_cores_and_has_the_nodes_items() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let site =
        format!("backend = 'slurm'\nmode = 'pilot'\n{HASTY}pilots.max_count = 1\nresources.fpga = ['a']");
    let _head = world.site("north", &site);
    hold(&world, "parts", "--range 1-8 --cpus 0.25", "x");
    assert_eq!(started(&world, "parts", 8).len(), 8);
    let takers = world.sh("space takers --json").json();
    assert_eq!(takers.iter().find(|taker| taker["parent"] == "north").unwrap()["resources"]["cpus"], 2);
    finish(&world, "parts");
    assert_eq!(
        world.sh("space run --memory auto --resource fpga --shell -- 'echo $SPACE_RESOURCE_FPGA'").ok(),
        "a\n"
    );
}
