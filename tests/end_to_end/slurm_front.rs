//! Our own `sbatch` and Slurm's other commands, by themselves and beside the real ones.

use crate::callers::Caller;
use test_support::batch_system::{HASTY, Instance, enter};
use test_support::world::{Process, REPOSITORY, World, search_path, until};

/// Installs the front, and puts it first on the `PATH` of all that the world starts from now on.
pub fn install(world: &mut World) {
    world.sh("space slurm install ../front").ok();
    world.env.push(("PATH".into(), format!("{}:{}", world.path("../front").display(), search_path())));
}

fn with_taker(options: &[&str]) -> (World, Process) {
    let mut world = World::new();
    install(&mut world);
    let taker = world.taker("lab", options);
    (world, taker)
}

#[test]
#[ignore = "needs root and Slurm"]
fn the_same_scripts_give_the_same_output_as_with_the_real_slurm() {
    let scenario = format!("bash {REPOSITORY}/tests/slurm/scenario.sh 2>&1");
    let slurm = Instance::production();
    let (theirs, ours) = std::thread::scope(|scope| {
        let theirs = scope.spawn(|| {
            enter(slurm.process());
            let mut world = World::without_server();
            world.env = slurm.variables().into_iter().filter(|(name, _)| name != "PATH").collect();
            world.sh(&scenario).ok()
        });
        let (world, _taker) = with_taker(&["--cpus", "4"]);
        let ours = world.sh(&scenario).ok();
        (theirs.join().unwrap(), ours)
    });
    assert!(theirs.contains("step warned") && theirs.lines().count() > 150, "{theirs}");
    let difference = theirs.lines().zip(ours.lines()).find(|(theirs, ours)| theirs != ours);
    assert!(theirs == ours, "{difference:?}\n--- Slurm\n{theirs}\n--- ours\n{ours}");
}

#[test]
#[ignore = "needs root and Slurm"]
fn takers_find_the_real_slurm_behind_the_front_and_jobs_never_do() {
    let slurm = Instance::start("slurm-up");
    let mut world = slurm.world(&[]);
    install(&mut world);
    for (site, mode) in [("pilots", "pilot"), ("direct", "direct")] {
        let _head =
            world.site(site, &format!("backend = 'slurm'\nmode = '{mode}'\nwork = '{site}'\n{HASTY}"));
        let code = "srun -n1 printenv SLURM_JOB_ID SLURM_CLUSTER_NAME; /usr/bin/scancel $SLURM_JOB_ID 2>/dev/null || echo refused";
        let id = world.sh(&format!("sbatch -W -p {site} --parsable -o out --wrap '{code}'")).ok();
        assert_eq!(world.read("out"), format!("{id}jobspace\nrefused\n"));
    }
    assert_eq!(world.sh("sacct -nXP -o JobID,Partition").ok(), "1|pilots\n2|direct\n");
    assert!(world.sh("/usr/bin/squeue -h -t all").ok().lines().count() >= 2);
}

#[test]
fn a_taker_does_not_take_the_front_for_a_cluster() {
    let mut world = World::new();
    install(&mut world);
    world.write("site.toml", "backend = 'slurm'\nmode = 'pilot'");
    let taker = test_support::world::programs().join("job-taker");
    world.sh(&format!("PATH=../front {} --config site.toml", taker.display())).ends(2, "sbatch is not found");
    world.sh("space slurm install ../front && mkdir own && touch own/squeue").ok();
    world.sh("space slurm install own").ends(2, "another squeue");
}

#[test]
fn a_job_gets_the_environment_but_no_credential() {
    let (world, _taker) = with_taker(&[]);
    let access = world.access();
    let exports =
        format!("export SPACE_URL={} SPACE_TOKEN={1} COPY={1} OTHER=secret-{{}}", access.url, access.token);
    for list in ["ALL", "OTHER,SPACE_TOKEN,COPY"] {
        world
            .sh(&format!(
                "{exports}; sbatch -W -a 1 -o out --export={list} --wrap 'env; cat $SPACE_SLURM_JOB/*.json'"
            ))
            .ok();
        let seen = world.read("out");
        assert!(
            seen.contains("OTHER=secret-{}\n")
                && !seen.contains(&access.token)
                && !seen.contains("SPACE_URL"),
            "{seen}"
        );
    }
    let stored = |caller: Caller| caller.ask("GET ~/jobs/1/spec", "").is(200, "SlurmScript").text;
    let own = stored(Caller::admin(&world));
    assert!(own.contains("secret-") && !own.contains(&access.token));
    world.enrol("viewer", "--role viewer");
    assert_eq!(world.sh_as("viewer", "squeue -h -t all -o '%i %u' | sort").ok(), "1_1 admin\n2_1 admin\n");
    assert!(!world.sh_as("viewer", "space --json jobs; scontrol show job").ok().contains("secret-"));
}

#[test]
fn only_a_taker_that_sees_the_very_folder_gets_the_job() {
    let mut world = World::new();
    install(&mut world);
    world.sh("mkdir a && cd a && sbatch --wrap true && cd .. && mv a moved && cp -a moved a").ok();
    let _taker = world.taker("lab", &[]);
    world.shows("scontrol show job 1", "lab lacks the submitter's folder");
    world.sh("sbatch -W -o /dev/null --wrap true").ok();
    assert_eq!(world.sh("squeue -h -o '%i %r'").ok(), "1 ReqNodeNotAvail\n");
}

#[test]
fn users_see_and_cancel_only_their_own_jobs_and_never_other_batches() {
    let mut world = World::new();
    install(&mut world);
    ["ann", "bob"].into_iter().for_each(|name| drop(world.enrol(name, "--role user")));
    for name in ["ann", "bob"] {
        world.sh_as(name, "sbatch -J same --wrap true").ok();
    }
    world.sh("sbatch -J same --wrap true; space submit --name same -- true").ok();
    assert_eq!(
        world.sh_as("ann", "squeue -h -o %i; sacct -nP -o JobID -j 1,2,3,4; scancel 2 3").ok(),
        "1\n1\n"
    );
    assert_eq!(world.sh("squeue -h -n same -o %i").ok(), "1\n2\n3\n");
    world.sh("scancel -u $(id -un); scancel -n same; scancel 4").ok();
    assert_eq!(world.sh("squeue -h -o '%i %u'").ok(), "1 ann\n2 bob\n");
    assert_eq!(world.client().status(4).unwrap().new, 1);
}

#[test]
fn an_option_that_cannot_be_honoured_is_refused_by_name() {
    let (world, _taker) = with_taker(&[]);
    let options = [
        "--nodes=2",
        "--begin=tomorrow",
        "--reservation=r",
        "--bb=x",
        "--dependency=after:1",
        "--constraint=a*2",
    ];
    for option in options {
        let name = option.split('=').next().unwrap();
        world.sh(&format!("sbatch '{option}' --wrap true")).ends(1, name);
        world.write("job.sh", format!("#!/bin/sh\n#SBATCH {option}\ntrue"));
        world.sh("sbatch job.sh").ends(1, name);
    }
    world.sh("scancel --signal=USR1 1").ends(1, "--signal");
    world.sh("srun --mpi=pmix true").ends(1, "--mpi");
    world.sh("squeue -o %y").ends(1, "%y");
    assert_eq!(world.sh("space status --json").ok(), "");
}

#[test]
fn a_partition_is_a_site_or_a_tag() {
    let (world, _lab) = with_taker(&["--cpus", "2"]);
    let _big = world.site("big", "tags = ['fast']\ncpus = 3\ngpus = ['a', 'b']");
    let partitions = world.sh("sinfo -h -o '%P %c %G' | sort").ok();
    assert_eq!(partitions, "all* 2 (null)\nall* 3 gpu:2\nbig 3 gpu:2\nfast 3 gpu:2\nlab 2 (null)\n");
    for (options, taker) in
        [("-p lab", "lab"), ("-p fast", "big"), ("-C fast", "big"), ("-p lab,fast -c 3", "big")]
    {
        let id: u64 =
            world.sh(&format!("sbatch -W --parsable {options} --wrap true")).ok().trim().parse().unwrap();
        assert_eq!(world.client().job(id).unwrap().taker.unwrap(), taker);
    }
    world
        .sh("sbatch -W -o out -n2 --gpus-per-task=1 --wrap 'srun -l printenv CUDA_VISIBLE_DEVICES | sort'")
        .ok();
    assert_eq!(world.read("out"), "0: a\n1: b\n");
    world.sh("sbatch -J shy -x $(sinfo -h -p lab -o %n) --wrap true").ok();
    world.shows("scontrol show job", "a host other than");
}

#[test]
fn a_job_requeues_itself_and_submits_others() {
    let (world, _taker) = with_taker(&[]);
    let code = r#"echo "run ${SLURM_RESTART_COUNT:-0}"; [ "${SLURM_RESTART_COUNT:-0}" -lt 4 ] || exec sbatch -o inner --wrap 'echo $SLURM_JOB_ID $SLURM_CPUS_PER_TASK'
        scontrol requeue $SLURM_JOB_ID; sleep 600"#;
    world.write("job.sh", format!("#!/bin/sh\n#SBATCH -c 1 -o out -e err --open-mode=append\n{code}"));
    world.sh("sbatch -W job.sh").ok();
    assert_eq!(world.read("out"), "run 0\nrun 1\nrun 2\nrun 3\nrun 4\nSubmitted batch job 2\n");
    until("the inner job has run", || (world.read("inner") == "2\n").then_some(()));
    // The exit code of a requeued job's runner means nothing special in a script.
    world.sh("sbatch -W --wrap 'echo requeued by scontrol >&2; exit 75'").ends(75, "");
}

#[test]
fn jobs_are_listed_over_many_pages_and_after_a_restart() {
    let (mut world, _taker) = with_taker(&[]);
    world.sh("sbatch -H -a 1-2500 --wrap true && scancel 1_[1-1200] 1_1300 && sbatch -W --mem=20 -o /dev/null --wrap 'tail /dev/zero'").ends(1, "");
    for _ in 0..2 {
        let listed = world.sh("sacct -nXP -o JobID,State,ExitCode | sed 's/ by [0-9]*//'").ok();
        assert_eq!(
            listed,
            "1_[1-1200,1300]|CANCELLED|0:0\n1_[1201-1299,1301-2500]|PENDING|0:0\n2501|OUT_OF_MEMORY|0:125\n"
        );
        assert_eq!(world.sh("squeue -h -r -t all | wc -l; squeue -h -j 1250 -o %i").ok(), "2501\n1_1249\n");
        world.start_server(&[]);
    }
    // A finished batch of one job has given up its requirements, and gets them back.
    world.sh("scontrol requeue 2501").ok();
    world.sh("space wait 2501").ends(1, "");
    assert_eq!(world.client().job(2501).unwrap().attempts, 2);
}

/// Nextflow submits each task from a folder of its own, with a script as its `SlurmExecutor` and `BashWrapperBuilder` write it.
#[test]
fn the_commands_of_nextflow_work() {
    let (world, _taker) = with_taker(&[]);
    let submit = |task: u32, command: &str| {
        let folder = world.path(&format!("work/{task}")).display().to_string();
        let directives = [
            "-J nf-ALIGN_(1)",
            &format!("-o {folder}/.command.log"),
            "--no-requeue",
            "--signal B:USR2@30",
            "-c 1",
            "-t 01:00:00",
            "--mem 200M",
            "-p lab",
        ];
        let head: String = directives.map(|directive| format!("#SBATCH {directive}\n")).concat();
        let body = format!(
            "set -e\ntrap 'printf $? >{folder}/.exitcode' EXIT\ntrap 'exit 143' TERM INT USR2\n({command}) &\nwait $!\n"
        );
        world.write(
            &format!("work/{task}/.command.run"),
            format!("#!/bin/bash\n{head}# NEXTFLOW TASK: ALIGN (1)\n{body}"),
        );
        assert_eq!(
            world.sh(&format!("cd {folder} && sbatch .command.run")).ok(),
            format!("Submitted batch job {task}\n")
        );
    };
    submit(1, "echo begun; sleep 600");
    submit(2, "exit 3");
    (3..=70).for_each(|task| submit(task, "true"));
    let states = "squeue --noheader -o '%i %t' -t all -p lab -u $(id -un)";
    world.shows(&format!("{states} | grep -c CD"), "68");
    world.words("work/1/.command.log", 1);
    assert_eq!(world.shows(&format!("{states} | grep -v CD"), "1 R"), "2 F\n1 R\n");
    world.sh("scancel 1").ok();
    assert_eq!([world.words("work/1/.exitcode", 1), world.words("work/2/.exitcode", 1)], [["143"], ["3"]]);
}
