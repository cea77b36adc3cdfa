//! A data folder, a backup and a PostgreSQL dump of one installation, and the spool of its taker.

use super::{assert_kept, fingerprint, read, releases, without};
use crate::callers::Caller;
use rustix::process::Signal;
use serde_json::{Map, Value, json};
use std::path::{Path, PathBuf};
use test_support::postgres::Postgres;
use test_support::world::{World, own_address, until};

/// Jobs for the tag `later` are left for the version that opens this.
const HISTORY: &str = r#"set -e
    space token create ann --role user --access-file ann.toml
    space token create gone --role user && space token revoke gone
    space quota set ann --queued 500
    space dashboard
    seq 3000 >large; mkdir tree; echo leaf >tree/leaf
    space data put kept large
    space run --key first --name first --webhook http://$NOBODY/hook --param word=a,b --input large --input tree --shell -- 'echo {word}; cat large tree/leaf >out'
    space run --range 0-1 --retries 1 --retry-delay 1ms --shell -- 'echo try $SPACE_ATTEMPT >&2; exit {}' || true
    space submit --range 1-40 --tag later --priority 5 --deadline 2120-01-01T00:00:00Z --budget 9 -- echo {}
    space cancel 3.1-30; space hold 3.31-35
    printf '[[step]]\nname="list"\ncommand="seq 2"\n[[step]]\nname="each"\neach-line="step:list/stdout"\ntag="later"\ncommand="echo {}0"\n' >flow.toml
    printf '[[step]]\nname="merge"\ninput="step:each/stdout"\ncommand="cat each/*/stdout"\n' >>flow.toml
    space submit flow.toml; space wait 4.1
    space submit --after 3.36-40 -- echo behind
    space run -- true; space purge 6
    space spaces create other --partition /Task/kind --index /Task/@id
    echo '<Task id="7"><kind>größe</kind></Task>' | space --space other tuple write -
    echo '<Task id="8"><kind>b</kind></Task>' | space --space other tuple write --priority 3 --ttl 30000d -
    echo '<note>of ann</note>' | space --access ann.toml tuple write -
    echo '<Job xmlns="http://www.unicore.eu/unicore6/spaces/job"><JobID>mine</JobID><Status>NEW</Status><JSDL><JobDefinition
        xmlns="http://schemas.ggf.org/jsdl/2005/11/jsdl"><JobDescription><Application><ApplicationName>Date</ApplicationName>
        </Application></JobDescription></JobDefinition></JSDL></Job>' | space tuple write -
    space wait mine
    space run --range 1-300 --shell -- 'case {} in 7) seq 1000;; 8|9) exit $((SPACE_ATTEMPT == 1 || {} == 9));; esac' || true
    space retry 8.8 --env A=b; space wait 8.8; space purge 8.11-20
    space tuple take '<Job><JobID>8.1</JobID></Job>'
    job-taker --access ann.toml --name anns &
    space --access ann.toml run --input large -- cp large copy
    kill $!; wait
    job-taker --name saver --tag resume &
    space submit --tag resume --checkpoint state --shell -- "cat state || { echo saved >state; touch $PWD/saved; sleep 600; }"
    until [ -e saved ]; do sleep 0.1; done
    kill $!; wait
    # Enough for the journal to be merged into sled.
    space spaces create filler
    printf '<a>%1000000s</a>' x >filler.xml
    for n in $(seq 9); do space --space filler tuple write filler.xml; done
    space spaces rm filler
"#;

const QUESTIONS: [&str; 30] = [
    "GET /v1/tokens",
    "GET /v1/quotas",
    "GET ~/data",
    "GET ~/account?user=ann",
    "GET ~/batches?max=9",
    "GET ~/jobs?batch=1",
    "GET ~/jobs?batch=2",
    "GET ~/jobs?batch=3",
    "GET ~/jobs?batch=4",
    "GET ~/jobs?batch=5",
    "GET ~/jobs/mine",
    "GET ~/jobs?batch=8&max=25",
    "GET ~/jobs/8.7/stdout",
    "GET ~/jobs/8.8/spec",
    "GET ~/batches/8/failures",
    "GET ~/batches/8/timeline",
    "GET ~/jobs/9.1/files/copy",
    "GET ~/jobs/10.1",
    "POST ~/count <Job><Batch>8</Batch></Job>",
    "GET ~/jobs/1.2/spec",
    "GET ~/jobs/1.2/files/out",
    "GET ~/jobs/2.2/stderr",
    "GET ~/batches/1/results?data=true",
    "GET ~/batches/2/failures",
    "GET ~/batches/4/steps",
    "GET ~/events?batch=2",
    "POST /v1/spaces/other/read?max=9",
    "POST /v1/spaces/other/count <Task id='7'/>",
    "POST /v1/spaces/other/count <Task><kind>b</kind></Task>",
    "POST ~/read?max=9 <note/>",
];

fn answer(world: &World, question: &str) -> Value {
    let (route, template) = question.split_at(question.find(" <").unwrap_or(question.len()));
    let text = Caller::admin(world).ask(route, template.trim()).is(200, "").text;
    let free_to_change =
        ["blocked", "out_of_reach", "finish_seconds", "finish_spread_seconds", "cursor", "detail", "quota"];
    without(serde_json::from_str(&text).unwrap_or_else(|_| text.into()), &free_to_change)
}

fn record(release: &Path) {
    let nobody = own_address().to_string();
    let (options, release) = (["--webhook-host", &nobody], release.display());
    let mut world = World::with_server(&options);
    let taker = world.site("t", "cpus = 2\nprice = 1.5\nspool = 'spool'");
    world.sh(&format!("NOBODY={nobody}; {HISTORY}")).ok();
    let has_bytes = |path: &PathBuf| path.metadata().is_ok_and(|file| file.len() > 0);
    until("all that is in sled", || {
        world.files_in("jobspace/store/sled/slabs").iter().any(has_bytes).then_some(())
    });
    world.server.as_mut().map(|server| (server.signal(Signal::TERM), server.exit_code()));
    world.start_server(&options);
    let wait = format!("{}; {}", world.note("begun", "x"), world.gate("go"));
    world.sh(&format!("space submit --param n=1,3000 --shell -- '{wait}; seq {{n}}; seq {{n}} >file'")).ok();
    world.words("begun", 2);
    world.shows("space status 11 --json", r#""running":2"#);
    let answers: Map<_, _> =
        QUESTIONS.map(|question| (question.into(), answer(&world, question))).into_iter().collect();
    world.sh(&format!("space-server backup {release}/backup")).ok();
    world.server = None;
    world.write("go", "");
    world.shows(r#"cat spool/*/*/*/result.json | grep -o '"boot":null' | wc -l"#, "2");
    drop(taker);

    let postgres = Postgres::new();
    let url = postgres.new_database();
    world.write("answers.json", format!("{:#}\n", json!(answers)));
    let pack = "tar --owner 0 --group 0 --sparse -czf";
    world
        .sh(&format!(
            "set -e; space-server restore {release}/backup --store {url} --data second
            pg_dump --no-owner {url} | grep -v '^.\\(un\\)\\?restrict ' >second/dump.sql
            {pack} {release}/postgres.tar.gz -C second .
            {pack} {release}/folder.tar.gz -C ../jobspace .
            {pack} {release}/spool.tar.gz -C spool/* .
            sed -n 's/^token = //p' ann.toml | xargs >{release}/token; cp answers.json {release}"
        ))
        .ok();
}

fn each_release() -> Vec<PathBuf> {
    static RECORDING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _alone = RECORDING.lock();
    releases("answers.json", record)
}

/// It answers as its release did, and its unfinished work goes on.
fn assert_whole(world: &mut World, release: &Path) {
    world.start_server(&[]);
    for (question, old) in serde_json::from_str::<Map<_, _>>(&read(release, "answers.json")).unwrap() {
        assert_kept(&old, &answer(world, &question), &question);
    }
    Caller::with(world, Some(read(release, "token").trim().into()))
        .ask("POST ~/read", "<note/>")
        .is(200, "of ann");
    // The webhook was still due, and this server does not allow its host.
    world.shows("space events 1", "webhook-failed");
    assert!(world.sh("space usage --json").json().iter().any(|row| row["site"] == "anns"));
    let _taker = world.taker("new", &["--tag", "later,resume", "--cpus", "4"]);
    let rest = "space release 3.31-35 >&2 && space wait 3.31-40 4 5 10 >&2 && space cat 3.40 5 10 && space cat 4 --step merge";
    assert_eq!(world.sh(rest).ok(), "40\nbehind\nsaved\n10\n20\n");
    world.sh("space submit --key first -- true").ends(3, "first");
    assert_eq!(
        world.sh("space run --input data:kept -- tail -n 1 kept && space submit -- true").ok(),
        "3000\n13\n"
    );
    world.check();
}

pub fn unpack(world: &World, archive: PathBuf, folder: &str) {
    world
        .sh(&format!("mkdir -p {folder} && tar --no-same-owner -C {folder} -xzf '{}'", archive.display()))
        .ok();
}

#[test]
fn each_release_s_data_folder_opens_whole() {
    for release in each_release() {
        let mut world = World::without_server();
        unpack(&world, release.join("folder.tar.gz"), "../jobspace");
        assert_whole(&mut world, &release);
    }
}

#[test]
fn each_release_s_backup_is_restored_whole() {
    for release in each_release() {
        let mut world = World::without_server();
        world.sh(&format!("space-server restore '{}/backup'", release.display())).ok();
        assert_whole(&mut world, &release);
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn each_release_s_database_opens_whole() {
    let postgres = Postgres::shared();
    for release in each_release() {
        let (mut world, url) = (World::without_server(), postgres.new_database());
        unpack(&world, release.join("postgres.tar.gz"), "../jobspace");
        world.sh(&format!("psql -Xq -v ON_ERROR_STOP=1 -f ../jobspace/dump.sql {url}")).ok();
        world.store = Some(format!("--store={url}"));
        assert_whole(&mut world, &release);
    }
}

#[test]
fn each_release_s_spool_is_delivered() {
    // In a place that the site names, and in the temporary folder, where it lies without one.
    let places: [(&str, &[&str]); 2] = [("spool", &["--spool", "spool"]), ("../tmp", &[])];
    for (release, (place, options)) in
        each_release().into_iter().flat_map(|release| places.map(|place| (release.clone(), place)))
    {
        let mut world = World::without_server();
        unpack(&world, release.join("folder.tar.gz"), "../jobspace");
        world.start_server(&[]);
        // This is how every release has named a spool for its account, host and space.
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let whose = format!("{host} {}/v1/spaces/main", world.access().url);
        let name = fingerprint(&whose);
        let spool = format!("{place}/job-taker-spool-{}", rustix::process::geteuid().as_raw());
        unpack(&world, release.join("spool.tar.gz"), &spool);
        world.sh(&format!("cd {spool}; chmod 700 .; old=$(ls); mv $old {name:016x}-${{old#*-}}")).ok();

        let _taker = world.taker("t", options);
        world.sh("space wait 11 --timeout 1m && space fetch 11 --into out").ok();
        let lines =
            ["1/stdout", "2/stdout", "2/file"].map(|name| world.read(&format!("out/{name}")).lines().count());
        assert_eq!(lines, [1, 3000, 3000]);
        assert!(world.sh("space jobs 11 --json").json().iter().all(|job| job["attempts"] == 1));
        until("the spool is empty", || {
            (!world.files_in("").iter().any(|path| path.ends_with("result.json"))).then_some(())
        });
    }
}
