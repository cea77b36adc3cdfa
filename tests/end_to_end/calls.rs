//! Calls and their workers. `python/tests` has more, through the Python package.

use crate::callers::{ACCOUNTS, Caller, taker_for_many};
use serde_json::{Value, json};
use test_support::batch_system::{HASTY, Instance};
use test_support::world::{Ran, World, path_with_python};

/// Runs each call as shell code, in its working directory.
const WORKER: &str = r#"while read -r line; do
    cd "$(echo "$line" | sed 's/.*"cwd":"\([^"]*\)".*/\1/')"
    eval "$(echo "$line" | sed 's/^{"call":"\(.*\)","folder".*/\1/; s/\\"/"/g')"
done"#;
const ANSWER: &str = r#"echo '{"a":1}'"#;

fn call(code: &str) -> Value {
    json!({ "executable": "sh", "arguments": ["-c", WORKER], "call": code })
}

fn run(world: &World, caller: &Caller, job: Value) -> Value {
    let batch = caller.submit(job);
    world.sh(&format!("space wait {batch}"));
    let mut job = world.sh(&format!("space jobs {batch} --json")).json().remove(0);
    job["printed"] = world.sh(&format!("space cat {batch}")).stdout.into();
    job
}

#[test]
fn a_worker_that_breaks_the_protocol_fails_only_the_call_at_hand() {
    let world = World::new();
    let (_taker, admin) = (world.taker("t", &["--cpus", "1"]), Caller::admin(&world));
    let worker = || {
        let job = run(&world, &admin, call(&format!("echo $$ >&4; {ANSWER}")));
        assert_eq!(job["outcome"], "SUCCEEDED", "{job}");
        job["printed"].clone()
    };
    let mut earlier = worker();
    for (code, words, is_replaced) in [
        (r#"echo '{"error":"no such width"}'"#, "no such width", false),
        ("echo rubbish", "not one JSON object", true),
        ("echo [null]", "not one JSON object", true),
        ("yes 1 | tr -d [:space:]", "limit of 8192 bytes", true),
        ("exit 0", "gave no answer", true),
        ("kill -9 $$", "SIGKILL", true),
    ] {
        let job = run(&world, &admin, call(code));
        assert!(job["outcome"] == "FAILED" && job["reason"].as_str().unwrap().contains(words), "{job}");
        let next = worker();
        assert_eq!(next != std::mem::replace(&mut earlier, next.clone()), is_replaced, "{code}");
    }
    assert_eq!(run(&world, &admin, call(&format!("{ANSWER}; exit 3")))["outcome"], "SUCCEEDED");
    world.sh("space reproduce 1.1").ends(2, "is a call");
}

#[test]
fn owners_share_no_worker_and_cannot_read_each_others_calls() {
    let world = World::new();
    let [ann, bob] = ["ann", "bob"].map(|name| Caller::new(&world, name, "user"));
    let _taker = taker_for_many(&world, "shared_account = true");
    let [first, other, second] = [&ann, &bob, &ann].map(|owner| {
        let (mut job, hash) = (call(&format!("echo $$ $SPACE_SHARED >&4; {ANSWER}")), owner.store("secret"));
        job["inputs"] = json!({ format!(".shared/{hash}"): hash });
        run(&world, owner, job)["printed"].clone()
    });
    assert!(first == second && first != other, "{first} {other} {second}");
    ann.ask("GET ~/jobs/1.1/spec", "").is(200, "SPACE_SHARED");
    let viewer = Caller::new(&world, "vi", "viewer");
    for route in ["GET ~/jobs/1.1/spec", "GET ~/jobs/1.1"] {
        let text = viewer.ask(route, "").is(200, "").text;
        assert!(!text.contains("SPACE_SHARED") && !text.contains(".shared/"), "{text}");
    }
}

#[test]
#[ignore = "needs root, and the accounts jobspace-a and jobspace-b"]
fn a_call_has_its_owners_account_and_only_that_reads_its_shared_inputs() {
    let world = World::new();
    world.sh("chmod 755 . .. ../tmp").ok();
    let [ann, bob] = ["ann", "bob"].map(|name| Caller::new(&world, name, "user"));
    let _taker = taker_for_many(&world, ACCOUNTS);
    let hash = ann.store("secret");
    let mut job = call(&format!(
        "id -un >&4; echo $SPACE_SHARED >&4; cat $SPACE_SHARED/{hash} >&4; touch made; {ANSWER}"
    ));
    job["inputs"] = json!({ format!(".shared/{hash}"): hash });
    let mut folder = String::new();
    for _ in 0..2 {
        let done = run(&world, &ann, job.clone());
        let lines: Vec<&str> = done["printed"].as_str().unwrap().lines().collect();
        assert!(
            matches!(lines[..], ["jobspace-a", _, "secret"]) && done["files"]["made"].is_object(),
            "{done}"
        );
        folder = lines[1].into();
    }
    let tried = run(&world, &bob, call(&format!("cat {folder}/{hash} >&4 2>&4; {ANSWER}")));
    assert!(tried["printed"].as_str().unwrap().contains("Permission denied"), "{tried}");
}

#[test]
#[ignore = "needs root, Slurm and the Python package"]
fn python_calls_run_in_a_pilot() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let site = |mode| {
        format!(
            "backend = 'slurm'\nmode = '{mode}'\n{HASTY}pass_env = ['SLURM_*']\npilots = {{ max_count = 1, idle = '2s' }}"
        )
    };
    let _head = world.site("north", &site("pilot"));
    let _direct = world.site("south", &site("direct").replace("pilots =", "# "));
    let script = "import jobspace, os
with jobspace.Executor() as pool:
    print(set(pool.map(lambda _: os.environ['SLURM_JOB_ID'], range(100))))
    waiting = pool.options(site='south').submit(abs, 1)
    while not waiting.job_id: pass
    print(waiting.why(), waiting.cancel())";
    let printed =
        Ran::of(world.command("env").env("PATH", path_with_python()).args(["python", "-c", script]), b"")
            .ok();
    assert!(printed.starts_with("{'1'}\n") && printed.contains("pilots to run calls in"), "{printed}");
}
