//! Jobs that become batch jobs of the real Slurm and Grid Engine.

use rustix::process::Signal;
use test_support::batch_system::{HASTY, Instance};
use test_support::world::{REPOSITORY, World, noise, until};

fn direct(backend: &str, lines: &str) -> String {
    format!("backend = '{backend}'\nmode = 'direct'\n{HASTY}{lines}")
}

/// What must hold with every batch system. `list` prints its jobs.
fn jobs_run_fail_and_end(world: &World, id_variable: &str, list: &str) {
    world.write("in", noise(1, 100_000));
    let id = world
        .sh(&format!(
            "space run --input in --into got --shell -- 'cp in out; echo ${id_variable}' && cmp in got/1/out"
        ))
        .ok();
    assert!(world.sh("space tuple read").ok().contains(&format!("<ServerJobID>{}<", id.trim())));
    // Grid Engine would run this again, or park it.
    assert_eq!(
        world.sh("space run --range 99-100 --shell -- 'echo {}; exit {}'").ends(1, "code 99").stdout,
        "99\n100\n"
    );
    assert_eq!(
        world.sh("space run --time 1s --shell -- 'echo begun; sleep 600'").ends(1, "time limit of 1s").stdout,
        "begun\n"
    );
    world.sh("space submit --shell -- 'echo live; sleep 600'").ok();
    world.sh("space cat last --follow >followed & until [ -s followed ]; do sleep 0.1; done; space cancel last; wait").ok();
    assert_eq!(world.read("followed"), "live\n");
    until("no batch job is left", || world.sh(list).ok().is_empty().then_some(()));
    until("no folder is left", || world.sh("ls -d jobspace-work/*/j*").stdout.is_empty().then_some(()));
}

#[test]
#[ignore = "needs root and Slurm"]
fn slurm() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let _head = world.site("north", &direct("slurm", "batch.tags.huge = ['--nodes=9']"));
    jobs_run_fail_and_end(&world, "SLURM_JOB_ID", "squeue -h");
    let shown = world
        .sh("space run --cpus 3 --memory 100M --time 10m --shell -- 'scontrol show job $SLURM_JOB_ID'")
        .ok();
    for words in ["CPUs/Task=3", "MinMemoryNode=100M", "TimeLimit=00:12:00", "Requeue=0"] {
        assert!(shown.contains(words), "{shown}");
    }
    assert!(world.sh("space why $(space submit --cpus 5 -- true)").ok().contains("north lacks 5 cores"));
    assert_eq!(world.sh("space run --processes 3 --cpus 4 -- echo x").ok(), "x\nx\nx\n");
    world
        .sh("scontrol update partitionname=main state=drain; space submit --site-retries 0 -- true >closed")
        .ok();
    world.shows("space takers", "partition not available");
    world.sh("scontrol update partitionname=main state=up maxtime=30; space wait - <closed").ok();
    world.sh("space run --time 30m --site-retries 0 -- true").ends(1, "it asked for 31m5s");
    world.write("pilots.site", format!("backend = 'slurm'\nmode = 'pilot'\n{HASTY}"));
    assert!(
        world
            .sh("job-taker check --config pilots.site")
            .ends(1, "")
            .stdout
            .contains("lower time in [pilots]")
    );
    world.sh("space run --tag huge --site-retries 0 -- true").ends(1, "cannot start: Partition");

    let script = format!("{}; [ $SPACE_ATTEMPT = 2 ] || sleep 600", world.note("runs", "$SLURM_JOB_ID"));
    world.space(&["submit", "--shell", "--", &script]).ok();
    world.sh(&format!("scancel {} && space wait last", world.words("runs", 1)[0])).ok();
    assert!(
        world
            .sh("space why $(space status last --json | tr , '\\n' | sed -n 's/.*\"batch\"://p').1")
            .ok()
            .contains("ended as CANCELLED")
    );
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn grid_engine() {
    let sge = Instance::start("sge-up");
    let world = sge.world(&[]);
    let _head = world.site(
        "south",
        &direct("sge", "batch.tags.broken = ['-o', '/nowhere/log']\nlauncher = ['cat', '{hostfile}']"),
    );
    jobs_run_fail_and_end(&world, "JOB_ID", "qstat");
    let shown = world
        .sh("space run --cpus 3 --memory 30M --time 10m --shell -- 'echo slots $NSLOTS; qstat -j $JOB_ID'")
        .ok();
    assert!(["slots 3", "h_rt=665", "mem_free=10M"].iter().all(|words| shown.contains(words)), "{shown}");
    world.sh("space run --tag broken --site-retries 0 -- true").ends(1, "/nowhere/log");
    until("the parked job is deleted", || world.sh("qstat").ok().is_empty().then_some(()));

    assert_eq!(world.sh("space run --processes 2 --threads 3 -- /dev/null").ok(), "localhost\nlocalhost\n");
    world.sh("qmod -d all.q; space submit --memory 1M -- true").ok();
    world.shows("space why last", "disabled");
    world.sh("qmod -e all.q; qconf -mattr queue h_vmem 3G all.q; space wait last").ok();
    let greedy =
        "for n in 1 2 3 4; do perl -e \"\\$x = q(x); vec(\\$x, 1e9, 8) = 1; sleep 600\" & done; wait";
    world.space(&["run", "--time", "10m", "--shell", "--", greedy]).ends(1, "limit h_vmem");
}

#[test]
#[ignore = "needs root and Slurm"]
fn the_manuals_commands_define_a_batch_system() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let manual = std::fs::read_to_string(format!("{REPOSITORY}/docs/operating/clusters.md")).unwrap();
    let commands = manual
        .split("```")
        .find_map(|block| block.find("[commands]\n").map(|start| &block[start..]))
        .unwrap();
    let head = world.site("north", &direct("commands", &format!("cpus = 4\n{commands}")));
    jobs_run_fail_and_end(&world, "SLURM_JOB_ID", "squeue -h");
    drop(head);
    let _head = world.site(
        "east",
        &format!("backend = 'commands'\nmode = 'pilot'\ncpus = 4\npilots.max_nodes = 2\n{commands}"),
    );
    world.sh("space submit --site east --range 1-8 -- sleep 600").ok();
    assert!(world.shows("space takers", ".n2").contains("east"));
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_restarted_taker_adopts_its_batch_jobs_whether_they_wait_run_or_have_ended() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let head = world.site("north", &direct("slurm", ""));
    world.write("in", "input");
    let script = format!(
        "{}; until [ -e {}/go{{}} ]; do sleep 0.1; done; echo {{}} >out",
        world.note("runs", "{}"),
        world.path("").display()
    );
    world
        .space(&[
            "submit",
            "--range",
            "1-4",
            "--cpus",
            "4",
            "--at-most-once",
            "--input",
            "in",
            "--shell",
            "--",
            &script,
        ])
        .ok();
    let first = world.words("runs", 2).remove(0);
    until("all are submitted", || (world.sh("squeue -h").ok().lines().count() == 4).then_some(()));
    world.sh("job-taker --name north --config north.site").ends(2, "another taker named north");
    drop(head);
    world.write(&format!("go{first}"), "");
    world.words("runs", 3);
    let mut head = world.site("north", &direct("slurm", ""));
    world.sh("touch go1 go2 go3 go4; space wait 1 && space fetch 1 --into got").ok();
    assert_eq!(
        world.sh("cat got/*/out; ls got/1; squeue -h -t all | wc -l").ok(),
        "1\n2\n3\n4\nout\nstderr\nstdout\n4\n"
    );

    world.sh("space submit --range 1-3 --cpus 4 -- sleep 600").ok();
    world.shows("space status 2 --json", r#""running":2"#);
    head.signal(Signal::TERM);
    world.shows("space status 2 --json", r#""new":1"#);
    world.sh("space takers stop north").ok();
    assert_eq!((head.exit_code(), world.sh("squeue -h").ok()), (Some(0), String::new()));
    assert_eq!(world.sh("space status 2 --json").json()[0]["new"], 3);
}

#[test]
#[ignore = "needs root, Slurm and Open MPI"]
fn mpi_spans_two_nodes_through_either_launcher() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let source = r#"#include <mpi.h>
        #include <stdio.h>
        #include <stdlib.h>
        int main() {
            int rank, one = 1, all;
            MPI_Init(0, 0);
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            MPI_Allreduce(&one, &all, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
            printf("%s/%d/%s\n", getenv("SLURMD_NODENAME"), all, getenv("OMP_NUM_THREADS"));
            return MPI_Finalize();
        }"#;
    world.write("ranks.c", source);
    world.sh("mpicc ranks.c -o ranks").ok();
    // Both nodes are this machine, and have only loopback.
    let env = "env = { OMPI_MCA_oob_tcp_if_include = 'lo', OMPI_MCA_btl = 'self,tcp', OMPI_MCA_btl_tcp_if_include = 'lo', OMPI_MCA_mpi_yield_when_idle = '1', PMIX_MCA_gds = 'hash', SLURM_MPI_TYPE = 'pmix' }";
    let ranks = |options: &str| {
        world
            .sh(&format!("space run {options} -- ./ranks >ranks.out && sort ranks.out | uniq -c | xargs"))
            .ok()
    };
    let head = world.site("srun", &format!("backend = 'slurm'\nmode = 'pilot'\n{HASTY}{env}"));
    assert_eq!(ranks("--nodes 2"), "1 n1/2/1 1 n2/2/1\n");
    assert_eq!(ranks("--processes 2-64 --threads 2"), "2 n1/4/2 2 n2/4/2\n");
    assert!(world.sh("space why $(space submit --processes 9 -- true)").ok().contains("lacks 3 nodes"));
    drop(head);

    let launcher = "launcher = ['mpirun', '--allow-run-as-root', '--bind-to', 'none', '-np', '{processes}']";
    let _head = world.site("mpirun", &direct("slurm", &format!("{launcher}\n{env}\ntags = ['m']")));
    let mut spec = space_client::JobSpec::program(world.path("ranks").to_str().unwrap()).tag("m");
    spec.requires.parallel = serde_json::from_str(r#"{"variation": "http://www.ogf.org/jsdl/2007/02/jsdl-spmd/MPI", "processes": 4, "processes_per_node": 2}"#).unwrap();
    world.write("spmd.jsdl", space_model::jsdl::write(&spec).to_string());
    assert_eq!(
        world.sh("space run spmd.jsdl >ranks.out && sort ranks.out | uniq -c | xargs").ok(),
        "2 n1/4/1 2 n2/4/1\n"
    );
}
