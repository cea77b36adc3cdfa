//! Submission through the client crate, from folders that are not the process's own.

use space_client::submission::{Context, JobOptions, Notice, Submission, Sweep};
use space_client::{Client, Error};
use std::sync::{Barrier, mpsc};
use test_support::world::World;

const WORKFLOW: &str = r#"
[[step]]
name = "first"
input = "own.txt"
command = "cat own.txt"

[[step]]
name = "second"
input = "step:first/stdout=earlier"
each-file = "../parts/1.*"
command = "cat earlier {}"
"#;

#[test]
fn two_threads_submit_from_two_folders_at_once() {
    let world = World::new();
    let (_taker, client, together) = (world.taker("t", &["--cpus", "2"]), world.client(), Barrier::new(2));
    let submit_from = |name: &'static str| {
        for file in ["parts/1.txt", "parts/2.txt", "db/x/ref", "in/s1", "in/s2", "flow/own.txt"] {
            world.write(&format!("{name}/{file}"), format!("{name}/{file} "));
        }
        world.write(&format!("{name}/samples.csv"), format!("id,reads\n{name}1,in/s1\n{name}2,in/s2\n"));
        world.write(&format!("{name}/flow/flow.toml"), WORKFLOW);
        let (sender, notices) = mpsc::channel();
        let context = Context::new(world.path(name)).on_notice(move |notice| sender.send(notice).unwrap());

        let mut sweep = JobOptions::parse(["--input", "db", "--", "cat", "{}", "db/x/ref"]).unwrap();
        sweep.sweeps.push(Sweep::EachFile, "parts/*.txt");
        let others = [
            &["--table", "samples.csv", "--input", "{reads}", "--shell", "--", "echo {id}; cat {reads}"][..],
            &["flow/flow.toml"],
            &["--each-line", "-", "--cwd", "in", "--", "cat", "{}"],
            &["--param", &format!("{name}=1"), "--", "true"],
        ];
        let others = others.map(|words| JobOptions::parse(words.iter().copied()).unwrap());
        let context = context.stdin(&b"s2\n"[..]);
        let submit = |options: &JobOptions| {
            together.wait();
            client.submit_from(options, &context)
        };
        let batches: Vec<_> = [sweep].iter().chain(&others).map(submit).collect();
        let results = batches.into_iter().flat_map(|batch| client.results_in_order(batch.unwrap().batch, 0));
        let outputs = results.map(|finished| client.bytes(finished.unwrap().job.stdout.as_ref()).unwrap());
        let expected = [
            "@/parts/1.txt @/db/x/ref ",
            "@/parts/2.txt @/db/x/ref ",
            "@1\n@/in/s1 ",
            "@2\n@/in/s2 ",
            "@/flow/own.txt ",
            "@/flow/own.txt @/parts/1.txt ",
            "@/in/s2 ",
            "",
        ];
        let outputs: Vec<_> = outputs.map(|bytes| String::from_utf8(bytes).unwrap()).collect();
        assert_eq!(outputs, expected.map(|text| text.replace('@', name)));
        let unused = format!("the values of --param are not used; write {{{name}}} where they belong");
        let warnings: Vec<_> =
            notices.try_iter().filter(|notice| matches!(notice, Notice::Warning(_))).collect();
        assert_eq!(warnings, [Notice::Warning(unused)]);
    };
    std::thread::scope(|threads| {
        threads.spawn(|| submit_from("north"));
        threads.spawn(|| submit_from("south"));
    });
}

/// Spawning the task also proves that the futures are `Send`.
#[tokio::test]
async fn a_submission_has_only_what_its_context_gives() {
    let world = World::without_server();
    world.write("list", "a\n");
    let context = Context::new(world.path(""));
    let client = Client::new(space_client::Access::new(format!("http://{}", world.address), "")).unwrap();
    let error = async |words: &[&str]| {
        let options = JobOptions::parse(words.iter().copied()).unwrap();
        let (context, client) = (context.clone(), client.clone());
        let task = async move { Submission::read(&options, &context, None).await?.submit(&client).await };
        tokio::spawn(task).await.unwrap().unwrap_err()
    };
    assert!(std::path::Path::new("Cargo.toml").exists());
    let missing = error(&["--input", "Cargo.toml", "--", "true"]).await;
    assert!(
        matches!(&missing, Error::Local(text) if text.starts_with("the input Cargo.toml: ")),
        "{missing}"
    );
    for (words, cause) in [
        (&["--each-line", "-", "--", "echo", "{}"][..], "no standard input"),
        (&["--each-file", "src/*.rs", "--", "cat", "{}"], "no file matches src/*.rs"),
        (&["--each-line", "list", "--", "echo", "{}"], "a dry run"),
    ] {
        let error = error(words).await;
        assert!(matches!(&error, Error::Invalid(text) if text.contains(cause)), "{error}");
    }
    assert!(
        JobOptions::parse(["--cpus", "many"]).unwrap_err().to_string().starts_with("invalid value 'many'")
    );
}
