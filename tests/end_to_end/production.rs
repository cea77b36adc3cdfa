//! A Slurm as real sites have it: with accounting, limits, reserved cores, GPUs and many partitions.

use test_support::batch_system::{HASTY, Instance};
use test_support::world::{Process, World, until};

fn site(mode: &str, queue: &str, lines: &str) -> String {
    format!("backend = 'slurm'\nmode = '{mode}'\nbatch.queue = '{queue}'\npilots.idle = '2s'\n{HASTY}{lines}")
}

/// A head node that is named after its mode and its partitions.
fn head(world: &World, mode: &str, queue: &str, lines: &str) -> Process {
    world.site(&format!("{mode}-{}", queue.replace(',', "-")), &site(mode, queue, lines))
}

const SHOW: &str = "--shell -- 'scontrol show job $SLURM_JOB_ID'";

#[test]
#[ignore = "needs root and Slurm"]
fn a_job_waits_while_any_of_its_partitions_can_take_it() {
    let slurm = Instance::production();
    let world = slurm.world(&[]);
    let filler = world.sh("sbatch --parsable -p long -c 2 --wrap 'sleep 600'").ok();
    let _head = head(&world, "direct", "long,short", "");
    world.sh("space submit --time 1h --site-retries 0 -- true").ok();
    world.shows("space why 1", "PartitionTimeLimit");
    // One is too small for it, and the other too short.
    world.sh("space run --time 1h --cpus 3 --site-retries 0 -- true").ends(1, "cannot start: ");
    world.sh(&format!("scancel {} && space wait 1", filler.trim())).ok();
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_job_waits_for_a_drained_node_and_says_so() {
    let slurm = Instance::production();
    let world = slurm.world(&[]);
    world.sh("scontrol update nodename=drained state=drain reason=repairs").ok();
    let _heads = ["direct", "pilot"].map(|mode| head(&world, mode, "drained", ""));
    for (batch, mode) in [(1, "direct"), (2, "pilot")] {
        world.sh(&format!("space submit --site {mode}-drained --site-retries 0 -- true")).ok();
        // Slurm has several ways to say so.
        until("the reason is shown", || {
            let [reasons, why] = ["squeue -h -p drained -S i -o %r".into(), format!("space why {batch}")]
                .map(|line| world.sh(&line).ok());
            reasons.lines().nth(batch - 1).filter(|reason| why.contains(&format!(": {reason}"))).map(drop)
        });
    }
    assert_eq!(world.sh("space takers").ok().matches("waits in the batch system").count(), 2);
    world.sh("scontrol update nodename=drained state=resume; space wait 1 2").ok();
}

#[test]
#[ignore = "needs root and Slurm"]
fn pilots_ask_for_no_more_than_a_node_hands_out() {
    let slurm = Instance::production();
    for (queue, cpus, memory) in
        [("reserved", 4, Some(5000)), ("capped", 3, Some(8000)), ("untracked", 4, None)]
    {
        let world = slurm.world(&[]);
        let _head = head(&world, "pilot", queue, "pilots.max_count = 1");
        let offered = &world.sh("space takers --json").json()[0]["resources"];
        assert!(
            offered["cpus"] == cpus
                && memory.is_none_or(|megabytes: u64| offered["memory"] == megabytes << 20)
        );
        let each = memory.unwrap_or(400) / cpus;
        world.sh(&format!("space run --range 1-20 --memory {each}M -- true")).ok();
        let log = world.read(&format!("pilot-{queue}.log"));
        assert!(log.contains(&format!("cpus={cpus} ")) || log.contains(&format!("cpus={cpus}\n")), "{log}");
        assert!(!log.contains("refused"), "{log}");
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn limits_on_one_job_are_final_and_those_on_several_are_waited_for() {
    let slurm = Instance::production();
    let world = slurm.world(&[]);
    let tags = ["narrow", "brief", "single", "deny-account", "deny-submit"]
        .map(|qos| format!("{qos} = ['--qos={qos}']"));
    let _head = head(
        &world,
        "direct",
        "limited",
        &format!("batch.tags = {{ {}, small = ['-A', 'small'] }}", tags.join(", ")),
    );
    for (options, reason) in [
        ("--tag narrow --cpus 3", "QOSMaxCpuPerJobLimit"),
        ("--tag brief --time 1h", "QOSMaxWallDurationPerJobLimit"),
        ("--tag small --cpus 4", "AssocMaxCpuPerJobLimit"),
        ("--tag deny-account --cpus 3", "MaxCpuPerAccount"),
    ] {
        world.sh(&format!("space run {options} --site-retries 0 -- true")).ends(1, reason);
    }
    for (qos, reason) in [("single", "QOSMaxJobsPerUserLimit"), ("deny-submit", "MaxSubmitJobsPerAccount")] {
        world
            .sh(&format!(
                "space submit --range 1-2 --tag {qos} --site-retries 0 --shell -- '{}'",
                world.gate(qos)
            ))
            .ok();
        world.shows("space why last", reason);
        world.shows("space takers", reason);
        world.sh(&format!("touch {qos}; space wait last")).ok();
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_pilot_that_is_refused_shrinks_and_the_check_names_the_setting() {
    let slurm = Instance::production();
    for (qos, reason, advice) in [
        ("narrow", "QOSMaxCpuPerJobLimit", "lower cpus"),
        ("brief", "QOSMaxWallDurationPerJobLimit", "lower time in [pilots]"),
        ("deny-account", "MaxCpuPerAccount", "lower cpus"),
    ] {
        let world = slurm.world(&[]);
        let mut head = head(&world, "pilot", "spare", &format!("cpus = 4\nbatch.options = ['--qos={qos}']"));
        world.sh("space run --range 1-8 -- true").ok();
        world.shows("space takers", reason);
        // A job that can never have a pilot holds up no other.
        world.sh("space submit --cpus 3 --time 30m -- true; space run -- true").ok();
        world.shows("space why 2", reason);
        world.sh("space cancel 2; space takers stop pilot-spare").ok();
        // Behind its pilots, the check's batch jobs would only wait.
        assert_eq!(head.exit_code(), Some(0));
        let checked = world.sh("job-taker check --config pilot-spare.site").ends(1, "").stdout;
        assert!(
            checked.contains(reason) && checked.contains(advice) && checked.matches("; lower").count() == 1,
            "{checked}"
        );
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn pilots_fit_themselves_to_a_partitions_time_and_to_a_minimum() {
    let slurm = Instance::production();
    for (queue, lines, reason) in
        [("short", "", "PartitionTimeLimit"), ("wide", "batch.options = ['--qos=wide']", "QOSMinCpu")]
    {
        let world = slurm.world(&[]);
        let _head = head(&world, "pilot", queue, lines);
        world.sh("space run -- true").ok();
        world.shows("space takers", reason);
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_parallel_job_that_ends_in_order_when_it_is_preempted_runs_again() {
    let slurm = Instance::production();
    let world = slurm.world(&[]);
    let _head = head(&world, "direct", "borrowed", "");
    let started = world.note("runs", "x");
    let script = format!(
        "trap 'echo partial; exit 0' TERM; {started}; [ $SPACE_ATTEMPT = 2 ] || sleep 600; echo whole"
    );
    world.space(&["submit", "--processes", "2", "--shell", "--", &script]).ok();
    world.words("runs", 2);
    assert_eq!(
        world.sh("sbatch -Q -p owned -c 2 --wrap true; space wait 1 >&2 && space cat 1").ok(),
        "whole\nwhole\n"
    );
    assert!(world.sh("space why 1").ok().contains("lost: its batch job"));
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_pilot_that_alone_passes_a_users_limit_shrinks() {
    let slurm = Instance::production();
    let world = slurm.world(&[]);
    let _head =
        head(&world, "pilot", "personal", "batch.options = ['--qos=personal']\nbatch.patience = '100ms'");
    world.sh("space run --range 1-4 -- true").ok();
    world.shows("space takers", "QOSMaxCpuPerUserLimit");
}

#[test]
#[ignore = "needs root and Slurm"]
fn jobs_get_the_gpus_of_any_maker_and_a_pilot_without_its_own_fails() {
    let slurm = Instance::production();
    let world = slurm.world(&[]);
    for (queue, variable) in [("nvidia", "CUDA_VISIBLE_DEVICES"), ("amd", "ROCR_VISIBLE_DEVICES")] {
        for mode in ["pilot", "direct"] {
            let _head = head(&world, mode, queue, "");
            let (on, seen) = (format!("--site {mode}-{queue}"), format!("{mode}-{queue}-seen"));
            let script = format!(
                "{}; {}",
                world.note(&seen, &format!("${variable}")),
                world.gate(&format!("{seen}-go"))
            );
            world.sh(&format!("space submit {on} --range 1-2 --gpus 1 --shell -- '{script}'")).ok();
            let mut ids = world.words(&seen, 2);
            ids.sort();
            assert_eq!(ids, ["0", "1"], "{mode} {queue}");
            assert_eq!(
                world
                    .sh(&format!(
                        "touch {seen}-go; space wait last >&2; space run {on} -- printenv {variable}"
                    ))
                    .ok(),
                "\n"
            );
        }
    }
    let _heads = ["pilot", "direct"].map(|mode| head(&world, mode, "hidden", ""));
    let checked = world.sh("job-taker check --config direct-hidden.site").ends(1, "").stdout;
    assert!(checked.contains("only 0 of the 2 GPUs"), "{checked}");
    world
        .sh("space run --site direct-hidden --gpus 1 --site-retries 0 -- true")
        .ends(1, "only 0 of the 1 GPUs");
    world.sh("space submit --site pilot-hidden --gpus 1 -- true").ok();
    world.shows("space why last", "only 0 of the 1 GPUs");
    world.sh("space run --site pilot-hidden -- true").ok();
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_job_gets_its_memory_whatever_the_sites_options_say() {
    let slurm = Instance::production();
    let world = slurm.world(&[]);
    let _head = head(
        &world,
        "direct",
        "whole",
        "batch.tags = { each = ['--mem-per-cpu', '200'], all = ['--mem=200'] }",
    );
    for (options, words) in [
        ("--tag each --cpus 2 --memory 1000M", "MinMemoryCPU=500M"),
        ("--tag each", "MinMemoryCPU=200M"),
        ("--tag all --memory 1000M", "MinMemoryNode=1000M"),
    ] {
        let shown = world.sh(&format!("space run {options} {SHOW}")).ok();
        assert!(shown.contains(words), "{options}: {shown}");
    }
    let mut spec = space_client::JobSpec::shell("scontrol show job $SLURM_JOB_ID").memory(6 << 30);
    spec.requires.exclusive = true;
    world.write("exclusive.jsdl", space_model::jsdl::write(&spec).to_string());
    assert!(world.sh("space run exclusive.jsdl").ok().contains("mem=7000M"));
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_taker_inside_an_allocation_hands_none_of_that_on() {
    let slurm = Instance::production();
    let world = slurm.world(&[]);
    world.write("inner.site", site("direct", "main", "batch.options = ['--clusters=test']"));
    let taker = "srun -p main -n 1 --mem-per-cpu=50 job-taker --name inner --config inner.site";
    world.sh(&format!("sbatch -p main --mem-per-cpu=50 -o inner.log --wrap '{taker}'")).ok();
    assert_eq!(world.sh("space run --processes 2 --memory 300M --site-retries 0 -- echo x").ok(), "x\nx\n");
    world.sh("space takers stop inner").ok();
}

#[test]
#[ignore = "needs root, Slurm, and the accounts that .ci/run creates"]
fn a_mapped_account_submits_with_all_its_groups() {
    let slurm = Instance::production();
    let world = slurm.world(&[]);
    world.enrol("ann", "--role user");
    world.enrol("site", "--role taker");
    world.sh("cp $(command -v job-taker) program; chmod 1777 ../tmp; install -d -m 750 -g jobspace-project project").ok();
    let program = world.path("program");
    let lines = format!(
        "work = 'project/work'\nbatch.program = '{}'\naccounts = {{ ann = 'jobspace-a' }}",
        program.display()
    );
    let _head = world.taker(
        "head",
        &["--access", "site.toml", "--config", &world.write("site", site("direct", "main", &lines))],
    );
    let groups = world.sh_as("ann", "space run --site-retries 0 -- id -Gn").ok();
    let sorted =
        |groups: &str| std::collections::BTreeSet::from_iter(groups.split_whitespace().map(String::from));
    assert_eq!(sorted(&groups), sorted(&world.sh("id -Gn jobspace-a").ok()));
    assert!(groups.contains("jobspace-project"), "{groups}");
}
