//! Virtualenvs and conda environments, which jobs use where they are.

use space_client::Id;
use test_support::world::{World, until};

/// Its `tool` prints the environment that it lies in and the one that is active. Its `date` hides the system's.
fn environment(world: &World, name: &str, sign: &str) -> String {
    world.write(&format!("{name}/{sign}"), "");
    world.write(&format!("{name}/lib"), name);
    for program in ["tool", "date"] {
        let code = "#!/bin/sh\necho $(cat \"${0%/*}/../lib\") ${VIRTUAL_ENV##*/}${CONDA_PREFIX##*/} $EXTRA\n";
        world.write(&format!("{name}/bin/{program}"), code);
    }
    world.sh(&format!("chmod +x '{name}'/bin/*")).ok();
    let variable = if sign == "pyvenv.cfg" { "VIRTUAL_ENV" } else { "CONDA_PREFIX" };
    format!("export {variable}=\"$PWD/{name}\" PATH=\"$PWD/{name}/bin:$PATH\";")
}

#[test]
fn a_program_of_an_environment_runs_where_it_is() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    environment(&world, ".venv", "pyvenv.cfg");
    environment(&world, "conda", "conda-meta/history");
    world.write(".venv/bin/activate", "export EXTRA=sourced");
    world.write("work/lines", "../conda/bin/tool | cat\n");
    for (line, output) in [
        ("space run --local -- .venv/bin/tool", ".venv\n"),
        ("space run --shell -- '.venv/bin/tool; echo done'", ".venv\ndone\n"),
        ("space run --shell -- '. .venv/bin/activate; echo $EXTRA'", "sourced\n"),
        (
            "space run --setup 'source .venv/bin/activate' --shell -- 'true; PATH=.venv/bin:$PATH date'",
            ".venv sourced\n",
        ),
        ("space run -- env EXTRA=x .venv/bin/tool", ".venv x\n"),
        ("space run --shell -- 'test -e .venv/bin/tool || echo its own .venv'", "its own .venv\n"),
        ("cd work; space run -- ../.venv/bin/tool", ".venv\n"),
        ("cd work; space run --local --commands lines", "conda\n"),
    ] {
        let ran = world.sh(line);
        assert!(!ran.stderr.contains("warning"), "{}", ran.stderr);
        assert_eq!(ran.ok(), output, "{line}");
    }
}

#[test]
fn jobs_run_in_the_active_environment_on_takers_that_see_it() {
    let mut world = World::new();
    let [venv, conda] = [("my venv", "pyvenv.cfg"), ("conda", "conda-meta/history")]
        .map(|(name, sign)| environment(&world, name, sign));
    world.write("conda/etc/conda/activate.d/extra.sh", "export EXTRA=hook");
    let _blind = world.site("blind", "wrapper = ['env']");
    let own = format!("{venv} space run --key own -- date +system");
    assert_eq!(world.sh(&own).ends(0, "sites' own programs").stdout, "system\n");

    let taker = world.taker("seeing", &[]);
    let active = format!("{venv} space run --key active --range 1-3 -- date +system");
    assert_eq!(world.sh(&active).ends(0, "run in your environment").stdout, "my venv my venv\n".repeat(3));
    assert_eq!(world.sh(&format!("{conda} space run --shell -- tool")).ok(), "conda conda hook\n");
    assert_eq!(world.sh(&format!("{venv} space run --site blind -- date +system")).ok(), "system\n");
    assert_eq!(world.sh(&own).ends(0, "sites' own programs").stdout, "system\n");

    world
        .sh(&format!("space submit -- sh -c '{}'; {venv} space submit --after 5 -- tool", world.gate("go")))
        .ok();
    world.sh("space takers stop seeing").ok();
    until("it has left", || (world.client().takers().unwrap().len() == 1).then_some(()));
    drop(taker);
    world.sh(&active).ends(0, "run in your environment");
    world.start_server(&[]);
    world.write("go", "");
    world.shows("space why 6", "blind lacks the submitter's folder");
    let _again = world.taker("again", &[]);
    assert_eq!(world.sh("space wait 6 >&2; space cat 6").ok(), "my venv my venv\n");
    assert_eq!(world.client().job(Id::Job(6, 1)).unwrap().attempts, 1);
}
