//! `job-taker init` and `job-taker check`.

use test_support::batch_system::Instance;
use test_support::world::World;

#[test]
fn check_names_what_is_wrong() {
    let mut world = World::new();
    let check = |world: &World, site: &str| {
        world.sh(&format!("job-taker check --config {}", world.write("site", site)))
    };
    assert!(check(&world, "").ok().contains("its file came back"));
    check(&world, "prolog = 'x'").ends(2, "did you mean `prologue`?");
    for (site, code, words) in [
        ("work = '/proc/x'", 2, "--work"),
        ("prologue = 'modul load x'", 1, "prologue failed"),
        ("plugin = ['false']", 1, "FAILED plug-in"),
        (
            "backend = 'commands'\nmode = 'direct'\nwork = 'w'\ncommands = { submit = ['bsub'], list = ['x'], cancel = ['x'], id_variable = 'X' }",
            2,
            "bsub is not found",
        ),
    ] {
        let ran = check(&world, site).ends(code, "");
        assert!(ran.stdout.contains(words), "{ran:?}");
    }
    assert!(
        check(&world, &format!("work = 'w'\nrelay_listen = '{}'", world.address)).ok().contains("is in use")
    );
    world.server = None;
    let ran = check(&world, "").ends(3, "");
    assert!(
        ran.stdout.contains("FAILED server: cannot reach") && ran.stdout.contains("ok     test job"),
        "{ran:?}"
    );
    assert_eq!(world.temporary(), Vec::<std::path::PathBuf>::new());
}

#[test]
#[ignore = "needs root, Slurm, Grid Engine, and the accounts that .ci/run creates"]
fn init_finds_the_batch_system_and_its_file_passes_the_check_without_root() {
    for (tool, commands, backend) in
        [("slurm-up", "sbatch squeue scancel sinfo", "slurm"), ("sge-up", "qsub qstat qdel qconf", "sge")]
    {
        let instance = Instance::start(tool);
        let world = instance.world(&[]);
        // Only this batch system's commands are to be found.
        let prepare = format!(
            "mkdir bin; cp $(command -v job-taker) bin; for name in {commands}; do ln -s $(command -v $name) bin; done"
        );
        world.sh(&format!("{prepare}; space token create me --role user --access-file me.toml; chown -R jobspace-a . ../tmp")).ok();
        let as_user = |path: &str, line: &str| {
            world.sh(&format!("setpriv --reuid jobspace-a --regid jobspace-a --clear-groups env PATH={path} job-taker {line}"))
        };
        as_user("$PWD/bin", "init").ends(0, &format!("wrote site.toml for {backend}"));
        as_user("$PWD/bin", "init").ends(2, "exists");
        let checked = as_user("$PWD/bin:/usr/bin", "check --access me.toml --config site.toml").ok();
        assert!(
            checked.contains("is in the queue") && checked.contains("a compute node reaches the server"),
            "{checked}"
        );
        assert_eq!(world.sh("ls jobspace-work").ok(), "");
    }
}
