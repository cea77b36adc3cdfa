//! What users are shown of jobs: no secrets of others, no escape codes, and nothing twice.

use test_support::world::{World, until};

#[test]
fn only_its_owner_and_admins_read_a_jobs_variables() {
    let world = World::new();
    world.sh("space spaces create main --shared").ok();
    let tokens = [("ann", "user"), ("bob", "user"), ("eve", "viewer")]
        .map(|(name, role)| world.enrol(name, &format!("--role {role}")));
    let guess = |value: &str| {
        format!(
            "'<Job><JSDL><JobDefinition><JobDescription><Application><POSIXApplication><Environment>{value}\
             </Environment></POSIXApplication></Application></JobDescription></JobDefinition></JSDL></Job>'"
        )
    };
    let (right, wait) = (guess("s3cret"), |name: &str, template: &str| {
        let line =
            format!("SPACE_ACCESS={name}.toml exec space tuple read --wait 1m {template} >{name}.read");
        world.spawn(world.command("sh").args(["-c", &line]), "read.log")
    });
    let (mut owner, _guesser, mut reader) =
        (wait("ann", &right), wait("eve", &right), wait("bob", "'<Job/>'"));
    let waiters = || world.client().info().unwrap().waiters;
    until("all three wait", || (waiters() == 3).then_some(()));
    world.sh_as("ann", "space submit --env KEY=s3cret --param 'v=a b' --shell -- 'echo {v}'").ok();
    assert_eq!((owner.exit_code(), reader.exit_code(), waiters()), (Some(0), Some(0), 1));
    assert!(world.read("ann.read").contains("s3cret"));
    assert!(world.read("bob.read").contains(">(hidden)<") && world.read("bob.read").contains(">a b<"));

    let job = format!(
        "<Job xmlns='{}'><JSDL><JobDefinition xmlns='http://schemas.ggf.org/jsdl/2005/11/jsdl'><JobDescription>\
         <Application><POSIXApplication xmlns='http://schemas.ggf.org/jsdl/2005/11/jsdl-posix'>\
         <Executable>true</Executable><Environment name='KEY'>s3cret</Environment></POSIXApplication>\
         </Application></JobDescription></JobDefinition></JSDL></Job>",
        space_model::job::NAMESPACE
    );
    world.write("job.xml", job);
    world.sh_as("ann", "space tuple write - <job.xml").ok();
    let _taker = world.taker("t", &["--access", "ann.toml"]);
    world.sh("space wait 1 2 --timeout 1m").ok();

    let url = format!("http://{}/v1/spaces/main", world.address);
    for (name, token) in ["ann", "bob", "eve"].into_iter().zip(&tokens) {
        let curl = format!("curl -sfN -H 'Authorization: Bearer {token}' {url}");
        for line in [
            "space tuple read '<Job/>' --max 9".into(),
            format!("{curl}/read -H 'Accept: application/json' -H 'Content-Type: application/xml' -d '<Job/>'"),
            format!("{curl}/jobs"),
            format!("{curl}/jobs/2.1"),
            format!("{curl}/jobs/1.1/spec"),
            format!("{curl}/batches/2/results"),
            "space tuple watch '<Job/>' --after 0 >$$ & timeout 60 sh -c \"until [ -s $$ ]; do sleep 0.02; done\"; kill $!; cat $$".into(),
        ] {
            let seen = world.sh_as(name, &line).ok();
            assert_eq!((seen.contains("KEY"), seen.contains("s3cret")), (true, name == "ann"), "{name}: {line}");
        }
        let count = world.sh_as(name, &format!("space tuple count {right}")).ok();
        assert_eq!(count, if name == "ann" { "2\n" } else { "0\n" });
    }
    assert!(!world.sh_as("bob", "space tuple take '<Job><Batch>2</Batch></Job>'").ok().contains("s3cret"));
    assert!(world.sh("space tuple read '<Job/>'").ok().contains("s3cret"));
}

#[test]
fn a_terminal_gets_no_escape_codes_and_a_pipe_the_exact_value() {
    let world = World::new();
    world.space(&["submit", "--param", "v=\u{1b}[2J", "--", "echo", "{v}"]).ok();
    assert!(world.sh("space jobs 1 --csv").ok().contains("\u{1b}[2J"));
    let shown = world.sh("script -qec 'space jobs 1 --csv' /dev/null").ok();
    assert!(shown.contains("\\u{1b}[2J") && !shown.contains('\u{1b}'), "{shown:?}");
}

#[test]
fn equal_failures_are_told_once() {
    let world = World::new();
    let _taker = world.taker("t", &["--keep-failed", "--work", "work"]);
    world
        .sh("space run --range 1-3 --retries 1 --retry-delay 1ms --shell -- 'echo Traceback >&2; exit 3'")
        .ends(1, "");
    assert!(world.sh("space why 1").ok().contains("3 jobs failed, from 1.1 (1), on t: exited with code 3\n"));
    let story = world.sh("space why 1.2").ok();
    assert!(story.matches("Traceback").count() == 1 && story.contains("is kept at"), "{story}");
    let ran = world.sh("space run -- true && space retry 2").ends(0, "all of these have succeeded");
    assert!(!ran.stderr.contains("--step"));
}
