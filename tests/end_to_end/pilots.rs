//! Pilots in the real Slurm and Grid Engine.

use crate::callers::Caller;
use serde_json::json;
use test_support::batch_system::{HASTY, Instance, enter};
use test_support::world::{Process, World, noise, until};

fn pilots(backend: &str, lines: &str) -> String {
    format!("backend = '{backend}'\nmode = 'pilot'\n{HASTY}{lines}")
}

fn submissions(world: &World) -> usize {
    world.sh("squeue -h -t all").ok().lines().count()
}

#[test]
fn a_pilots_token_only_runs_jobs_and_ends_with_its_takers() {
    let world = World::new();
    let [ann, bob] = ["ann", "bob"].map(|name| Caller::new(&world, name, "user"));
    let site = Caller::new(&world, "site", "taker");
    let pilot = |of: &Caller, wish| {
        Caller::with(&world, of.ask("POST ~/pilot-tokens", wish).json()["token"].as_str().map(String::from))
    };
    let (own, mapped) = (
        pilot(&ann, json!({ "expires_seconds": 600 })),
        pilot(&site, json!({ "expires_seconds": 600, "owner": "ann" })),
    );
    for user in [&bob, &ann, &ann] {
        user.submit(json!({ "command": ["x"] }));
    }
    for (pilot, job) in [(&own, "2.1"), (&mapped, "3.1")] {
        pilot.join("p", json!({ "resources": { "cpus": 1 }, "many_owners": true })).is(200, job);
        for route in ["POST ~/batches", "POST ~/take", "GET ~/jobs", "POST ~/pilot-tokens", "GET /v1/spaces"]
        {
            pilot.ask(route, "").is(403, "only to run jobs");
        }
    }
    let sites = site.store("another owner's output");
    mapped.ask("POST ~/missing-files", json!({ "hashes": [sites] })).is(200, &sites);
    ann.ask("POST ~/pilot-tokens", json!({ "expires_seconds": 600, "owner": "bob" })).is(403, "taker role");
    ann.ask("POST ~/pilot-tokens", json!({ "expires_seconds": 32 * 86_400 + 1 })).is(400, "at most");
    Caller::with(&world, own.token.clone().map(|token| token.replacen(".ey", ".eY", 1)))
        .ask("POST ~/files", "")
        .is(401, "wrong");
    let brief = pilot(&bob, json!({ "expires_seconds": 0.001 }));
    until("it expires", || (brief.ask("POST ~/files", "").status == 401).then_some(()));
    world.sh("space token revoke ann site").ok();
    for pilot in [own, mapped] {
        pilot.ask("POST ~/files", "").is(401, "revoked");
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn one_pilot_uses_both_its_nodes_for_many_jobs_and_leaves_when_idle() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let mut head =
        world.site("north", &pilots("slurm", "pilots = { max_count = 1, max_nodes = 2, idle = '2s' }"));
    world
        .space(&[
            "submit",
            "--site",
            "north",
            "--range",
            "1-200",
            "--shell",
            "--",
            &format!("{}; {}", world.note("runs", "x"), world.gate("go")),
        ])
        .ok();
    world.words("runs", 8);
    let tree = world.sh("space takers").ok();
    assert!(
        tree.contains("\nnorth ") && tree.contains("\n  north.1.n1 ") && tree.contains("\n  north.1.n2 "),
        "{tree}"
    );
    let seen = world
        .sh("cat jobspace-work/*/j*/mailbox/script; scontrol show job; cat /proc/[0-9]*/cmdline; true")
        .ok();
    assert!(seen.contains("NumNodes=2") && !seen.contains("jsq_ey") && !seen.contains(&world.access().token));
    assert!(!world.sh("cat jobspace-work/*/j*/mailbox/access.toml").ok().contains(&world.access().token));
    world.sh("touch go; space wait 1").ok();
    until("the pilot has left", || world.sh("squeue -h").ok().is_empty().then_some(()));
    assert_eq!(submissions(&world), 1);

    // A pilot that the batch system ends gives its jobs back, which spends nothing.
    let script = format!("{}; [ $SPACE_ATTEMPT = 2 ] || sleep 600", world.note("again", "x"));
    world.space(&["submit", "--lost-retries", "0", "--shell", "--", &script]).ok();
    world.words("again", 1);
    world.sh("scancel 2; space wait 2").ok();

    world
        .space(&["submit", "--shell", "--", &format!("{}; {}", world.note("last", "x"), world.gate("end"))])
        .ok();
    world.words("last", 1);
    world.sh("space takers drain north").ok();
    until("the pilot drains too", || {
        (world.sh("space takers").ok().matches("draining").count() == 2).then_some(())
    });
    world.sh("touch end; space wait 3").ok();
    assert_eq!(head.exit_code(), Some(0));
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_job_outlasts_its_pilots_by_checkpoints_and_one_that_cannot_fit_never_starts() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let _head = world.site("north", &pilots("slurm", "pilots.time = '20s'"));
    assert!(
        world
            .sh("space why $(space submit --time 11s -- true)")
            .ok()
            .contains("north lacks 11s of time left")
    );
    let script = "echo $SPACE_ATTEMPT >>state; [ $SPACE_ATTEMPT = 2 ] || sleep 600; cat state";
    assert_eq!(
        world.space(&["run", "--checkpoint", "state", "--lost-retries", "0", "--shell", "--", script]).ok(),
        "1\n2\n"
    );
    assert_eq!(
        (submissions(&world), world.sh("space status 1 --json").json()[0]["new"].as_u64()),
        (2, Some(1))
    );
}

#[test]
#[ignore = "needs root, Slurm, and the accounts that .ci/run creates"]
fn under_an_account_map_each_owner_gets_batch_jobs_of_their_own() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    for (name, role) in [("ann", "user"), ("bob", "user"), ("site", "taker")] {
        world.enrol(name, &format!("--role {role}"));
    }
    world.sh("cp $(command -v job-taker) program; chmod 1777 ../tmp").ok();
    let accounts = format!(
        "batch.program = '{}'\naccounts = {{ ann = 'jobspace-a', bob = 'jobspace-b' }}",
        world.path("program").display()
    );
    world.write("in", noise(1, 50_000));
    for mode in ["pilot", "direct"] {
        let site = world.write("site", format!("backend = 'slurm'\nmode = '{mode}'\n{HASTY}{accounts}"));
        let mut head = world.taker(mode, &["--access", "site.toml", "--config", &site]);
        for (owner, account) in [("ann", "jobspace-a"), ("bob", "jobspace-b")] {
            let told = world
                .sh_as(owner, "space run --input in --shell -- 'id -un >&2; cat in' | cmp - in")
                .ends(0, account);
            assert!(!told.stderr.contains("root"));
        }
        world.sh(&format!("space takers stop {mode}")).ok();
        assert_eq!(head.exit_code(), Some(0));
    }
    assert_eq!(
        world.sh("squeue -h -t all -S i -o %u | xargs").ok(),
        "jobspace-a jobspace-b jobspace-a jobspace-b\n"
    );
}

#[test]
#[ignore = "needs root, Slurm and ip"]
fn nodes_without_a_route_work_through_the_relay_and_outlast_its_restart() {
    let slurm = Instance::start("slurm-up");
    // The head node has a network of its own, with the server on its loopback and one link to the nodes.
    let mut network = std::process::Command::new("unshare");
    let mut network = Process(
        network
            .args(["-n", "sh", "-c", "echo; exec sleep 3600"])
            .stdout(std::process::Stdio::piped())
            .spawn()
            .unwrap(),
    );
    std::io::Read::read_exact(network.0.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    enter(network.0.id());
    let (nodes, mut command) = (slurm.process(), std::process::Command::new("sh"));
    let links = format!(
        "ip link set lo up && ip link add head type veth peer name nodes netns {nodes} && ip address add 10.9.0.1/24 dev head && ip link set head up &&
         nsenter -t {nodes} -n sh -c 'ip address add 10.9.0.2/24 dev nodes && ip link set nodes up'"
    );
    test_support::world::Ran::of(command.args(["-c", &links]), b"").ok();
    let mut world = World::with_server(&["--tls"]);
    world.env = slurm.variables();
    world.env.push(("HOME".into(), world.path("").display().to_string()));

    world.write("cut.site", pilots("slurm", ""));
    let checked = world.sh("job-taker check --config cut.site").ends(1, "").stdout;
    assert!(checked.contains("ok     test job") && checked.contains("--relay-listen"), "{checked}");
    let site = pilots("slurm", "relay_listen = '10.9.0.1:0'\npilots.max_count = 2");
    world.write("north.site", &site);
    world.sh("job-taker check --config north.site").ok();

    let head = world.site("north", &site);
    world.write("in", noise(1, 3 << 20));
    let script = format!("{}; {}; cat in", world.note("runs", "x"), world.gate("go"));
    world
        .space(&["submit", "--range", "1-8", "--input", "in", "--at-most-once", "--shell", "--", &script])
        .ok();
    world.words("runs", 8);
    drop(head);
    world.write("go", "");
    let _head = world.site("north", &site);
    world.sh("space wait 1 && space cat 1.8 | cmp - in").ok();
    assert_eq!(world.words("runs", 8).len(), 8);
}

#[test]
#[ignore = "needs root, Slurm and Grid Engine"]
fn one_batch_spans_two_clusters_and_a_laptop_while_both_head_nodes_are_killed() {
    let (slurm, sge) = (Instance::start("slurm-up"), Instance::start("sge-up"));
    let world = slurm.world(&[]);
    let [north, south] = [
        world.write(
            "north.site",
            pilots(
                "slurm",
                &format!("relay_listen = '{}'\npilots.max_count = 1", test_support::world::own_address()),
            ),
        ),
        world.write("south.site", format!("backend = 'sge'\nmode = 'direct'\n{HASTY}batch.max_jobs = 4")),
    ];
    let heads = || {
        let mut command = world.command("job-taker");
        [
            world.taker("north", &["--config", &north]),
            world.taker_as("south", command.envs(sge.variables()).args(["--config", &south])),
        ]
    };
    let (first, _laptop) = (heads(), world.taker("laptop", &["--cpus", "2"]));
    let script = format!("{}; {}; sleep 0.2; echo {{}}", world.note("runs", "{}"), world.gate("go"));
    world.space(&["submit", "--range", "1-200", "--shell", "--", &script]).ok();
    world.words("runs", 10);
    world.write("go", "");
    world.words("runs", 60);
    drop(first);
    let _heads = heads();
    assert_eq!(
        world.sh("space wait 1 >&2 && space cat 1").ok(),
        (1..=200).map(|n| format!("{n}\n")).collect::<String>()
    );
    let jobs = world.sh("space jobs 1 --json").json();
    for site in ["north.", "south", "laptop"] {
        assert!(jobs.iter().any(|job| job["taker"].as_str().unwrap().starts_with(site)), "{site}");
    }
    assert_eq!(world.words("runs", 200).len(), 200);
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn grid_engine_runs_pilots() {
    let sge = Instance::start("sge-up");
    let world = sge.world(&[]);
    let _head = world.site("south", &pilots("sge", "pilots = { max_count = 1, idle = '2s' }"));
    assert_eq!(world.sh("space run --range 1-100 -- echo x").ok().lines().count(), 100);
    until("the pilot has left", || world.sh("qstat").ok().is_empty().then_some(()));
    assert!(
        world.shows("qacct -j 1", "slots").lines().any(|line| line.split_whitespace().eq(["slots", "8"]))
    );
}
