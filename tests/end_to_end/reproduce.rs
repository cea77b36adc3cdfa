//! `space reproduce`.

use serde_json::json;
use space_client::JobSpec;
use test_support::world::{Ran, World, until};

const HOSTILE: &str = "it's \"$(touch /dev/null/x)\" `id` \\ $HOME * #; end";

/// Asserts that the script prints what the job has printed, and returns how it ran.
#[track_caller]
fn same_as_job(world: &World, id: &str) -> Ran {
    world.sh(&format!("space reproduce {id}")).ends(0, &format!("sh job-{id}/run.sh"));
    let ran = world.sh(&format!("echo not for the job | job-{id}/run.sh"));
    let job = &world.sh(&format!("space jobs {id} --json")).json()[0];
    assert_eq!(ran.stdout, world.sh(&format!("space cat {id}")).stdout, "{ran:?}");
    assert_eq!(json!(ran.code), job["exit_code"], "{ran:?}");
    ran
}

#[test]
fn the_script_gives_what_the_job_gave() {
    let mut world = World::new();
    let _taker = world.taker("t", &["--cpus", "2"]);
    world.env.push(("BAD".into(), format!("{HOSTILE}\nsecond line")));
    world.write("values", format!("plain\n{HOSTILE}\n"));
    world.write("db/deep/a b", "stored\n".repeat(3000));
    world.write(
        "show.sh",
        r#"#!/bin/sh
        printf '[%s]\n' "$@" "$BAD" "$FROM_SETUP"; cat; wc db/deep/*; ls -A "$TMPDIR"; stat -c '%a %n' db/empty
        env | grep -E '^SPACE_(JOB|ATTEMPT|CPUS)|THREADS=' | sort; test $SPACE_ATTEMPT = 1 || exit 7; exit 1"#,
    );
    world.sh("chmod +x show.sh; mkdir -m 700 db/empty").ok();
    let options = "--each-line values --input db --env BAD --setup 'export FROM_SETUP={}' --cpus 2 --retries 1 --retry-delay 1ms";
    world.sh(&format!("space run {options} -- ./show.sh {{}} ''")).ends(1, "2 failed");
    let ran = same_as_job(&world, "1.2");
    assert!(ran.stdout.matches(HOSTILE).count() == 3 && ran.stdout.contains("SPACE_CPUS=2"), "{ran:?}");
    assert_eq!(world.sh("stat -c %a job-1.2/run.sh").ok(), "700\n");

    world.sh("space run --each-line values --shell -- 'cat <<<{} | rev'").ok();
    same_as_job(&world, "2.2");
    world.sh("space run --split-lines values:1 -- wc -c").ok();
    same_as_job(&world, "3.2");
    world
        .sh("space run --input db --on bad:exit=1:alternative --alternative 'bad=echo instead' -- false")
        .ok();
    assert_eq!(same_as_job(&world, "4.1").stdout, "instead\n");
    assert_eq!(world.sh("ls job-4.1; ls job-4.1/job").ok(), "job\nrun.sh\ndb\n");
}

#[test]
fn the_script_stays_out_of_the_jobs_way() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.write("run.sh", "echo the user\\'s own\n");
    world.write("a=b", "#!/bin/sh\necho no variable\n");
    world.sh("space run --input run.sh -- sh run.sh").ok();
    assert_eq!(same_as_job(&world, "1.1").stdout, "the user's own\n");
    world.sh("space run --input data:,text=note --shell -- 'ls; cat *'").ok();
    assert_eq!(same_as_job(&world, "2.1").stdout, "note\ntext");

    let spec: JobSpec = serde_json::from_value(json!({
        "executable": "a=b", "cwd": "-below", "stdin": "in", "stdout": "logs/all", "stderr": "logs/all", "env": { "odd-name": "1" },
        "inputs": [
            { "name": "a=b", "source": "data:,%23!/bin/sh%0Acat;%20echo%20said%20>&2" },
            { "name": "in", "source": "data:,V1%20V10", "replace": { "V1": "one", "V10": "ten" } },
            { "name": "in", "source": "data:,%20more%0A", "creation": "append" },
            { "name": "in", "source": "data:,never", "creation": "keep" },
        ],
    }))
    .unwrap();
    world.client().submit([spec]).unwrap();
    world.sh("space wait 3 && space reproduce 3 --into d && cd d && sh run.sh").ok();
    assert_eq!(world.read("d/job/-below/logs/all"), "one ten more\nsaid\n");
}

#[test]
fn inputs_come_from_earlier_steps() {
    let mut world = World::new();
    world.enrol("ann", "--role user");
    let _taker = world.taker("t", &["--access", "ann.toml"]);
    world.write(
        "flow.toml",
        r#"
        [[step]]
        name = "many"
        command = "mkdir d; cd d; for i in {1..10100}; do echo $i >$i; done"
        [[step]]
        name = "sweep"
        range = "1-2"
        command = "seq {}0000 >numbers; echo {}"
        [[step]]
        name = "each"
        after-each = "sweep"
        input = "step:sweep/numbers"
        command = "cksum numbers; echo {#} $SPACE_JOB_INDEX"
        [[step]]
        name = "all"
        input = ["step:sweep", "step:many/d/1010*=some", "step:many/d/7=seven"]
        command = "find . -type f | sort | xargs cksum"
        [[step]]
        name = "fan"
        each-file = "step:sweep/numbers"
        command = "wc -l {}"
        "#,
    );
    world.sh_as("ann", "space submit flow.toml && space wait 1").ok();
    world.env.push(("SPACE_ACCESS".into(), "ann.toml".into()));
    assert!(same_as_job(&world, "1.5").stdout.ends_with("2 5\n"));
    assert_eq!(same_as_job(&world, "1.6").stdout.lines().count(), 9);
    assert!(same_as_job(&world, "1.9").stdout.starts_with("20000 "));
    world.sh("space reproduce 1.7").ends(3, "only stands for a step that fans out");
    world.sh("space purge 1.2 && space reproduce 1.4").ends(3, "step sweep was purged");
}

#[test]
fn inputs_that_are_missing_or_have_changed_are_refused() {
    let world = World::new();
    world.write(
        "flow.toml",
        r#"
        [[step]]
        name = "first"
        command = "echo $SPACE_ATTEMPT; test $SPACE_ATTEMPT = 2"
        [[step]]
        name = "anyway"
        after = "first:always"
        input = "step:first/stdout"
        command = "cat stdout"
        [[step]]
        name = "then"
        input = "step:first/stdout"
        command = "cat stdout"
        "#,
    );
    world.sh("space submit flow.toml && space reproduce 1.3").ends(3, "step first, which is not DONE yet");
    let _taker = world.taker("t", &[]);
    world.sh("space wait 1; space reproduce 1.3").ends(3, "was skipped");
    assert_eq!(same_as_job(&world, "1.2").stdout, "1\n");
    world.sh("space retry 1 && space wait 1").ok();
    assert_eq!(same_as_job(&world, "1.3").stdout, "2\n");

    // A cancelled job does not run again with the step that it got its input from.
    world.write("cut.toml", world.read("flow.toml").replace("cat stdout", "sleep 600"));
    world.sh("space submit cut.toml").ok();
    until("the job runs", || {
        world.client().status(2).ok().filter(|status| status.running > 0 && status.failed > 0)
    });
    world.sh("space cancel 2.2; space wait 2; space retry 2 && space wait 2.1").ok();
    world.sh("space reproduce 2.2 --into again").ends(3, "was run again after job 2.2");
    assert!(!world.path("again").exists());

    world.sh("space reproduce 1").ends(2, "name one, such as 1.1");
    world.write("job-1.3/run.sh", "edited");
    world.sh("space reproduce 1.3").ends(2, "job-1.3 is not empty");
    world.sh("space reproduce 1.3 --into flow.toml").ends(2, "name a new folder");
    assert_eq!(world.read("job-1.3/run.sh"), "edited");
}

#[test]
fn what_only_a_site_or_the_owner_has_is_asked_for() {
    let world = World::new();
    world.enrol("vic", "--role viewer");
    world.sh("space submit --env KEY=secret -- printenv KEY").ok();
    world.sh_as("vic", "space reproduce 1").ends(0, "may see its variable KEY");
    assert!(!world.read("job-1.1/run.sh").contains("secret"));
    world.sh("job-1.1/run.sh").ends(2, "variable KEY; set it yourself");
    assert_eq!(world.sh("KEY=mine job-1.1/run.sh").ok(), "mine\n");

    let uri = format!("file://{}", world.write("far/db.txt", "fetched\n"));
    world.sh(&format!("space submit --input {uri} -- cat db.txt && space reproduce 2")).ends(0, &uri);
    world.sh("job-2.1/run.sh").ends(2, "save that as job/db.txt");
    assert_eq!(world.sh("cp far/db.txt job-2.1/job && job-2.1/run.sh").ok(), "fetched\n");

    world.sh("space submit --app Dock -- 'a b' && space reproduce 3").ends(0, "application Dock");
    world.sh("job-3.1/run.sh").ends(2, "set SPACE_PROGRAM");
    assert_eq!(world.sh("SPACE_PROGRAM='printf [%s]' job-3.1/run.sh").ok(), "[a b]");

    world
        .sh("space submit --cwd far -- ls && space reproduce 4")
        .ends(0, "/far, on the files that are there now");
    assert_eq!(world.sh("job-4.1/run.sh").ok(), "db.txt\n");

    world
        .sh("space submit --processes 3 -- printenv SPACE_PROCESSES && space reproduce 5")
        .ends(0, "mpirun -n 3");
    assert_eq!(world.sh("SPACE_LAUNCHER= job-5.1/run.sh").ok(), "3\n");
}

#[test]
fn a_failed_local_run_can_be_reproduced() {
    let world = World::without_server();
    world.write("in", "kept\n");
    world.sh("space run --local --input in --shell -- 'cat in; exit 5'").ends(1, "1 failed");
    world.sh("rm in && space reproduce --local --into d").ok();
    assert_eq!(world.sh("d/run.sh").ends(5, "").stdout, "kept\n");
}

#[test]
fn a_local_jobs_script_sees_its_files_and_the_users_thread_counts() {
    let world = World::without_server();
    world.write("list.sh", "echo * $OMP_NUM_THREADS ${MKL_NUM_THREADS-4} $RAYON_NUM_THREADS; exit 5");
    let ran = world.sh("OMP_NUM_THREADS=4 space run --local --input list.sh -- sh list.sh");
    assert_eq!(ran.ends(1, "1 failed").stdout, "list.sh 4 4 1\n");
    world.sh("space reproduce --local --into d").ok();
    assert_eq!(world.sh("OMP_NUM_THREADS=4 d/run.sh").ends(5, "").stdout, "list.sh 4 4 1\n");
    assert_eq!(world.sh("d/run.sh").ends(5, "").stdout, "list.sh 1 1 1\n");
}
