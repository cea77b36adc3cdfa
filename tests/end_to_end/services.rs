//! Services and their calls, from the command line, Rust and REST.

use crate::callers::{ACCOUNTS, Caller, taker_for_many};
use serde_json::{Value, json};
use test_support::batch_system::{HASTY, Instance};
use test_support::world::{Process, World, until};

/// Each program gets the request as `$line`, and `value NAME` prints a plain argument.
const PRELUDE: &str = r#"value() { printf '%s\n' "$line" | sed "s/.*\"$1\":\"\{0,1\}\([^,\"}]*\).*/\1/"; }"#;

const PROGRAMS: [(&str, &str); 4] = [
    ("area", r#"awk "BEGIN { printf \"{\\\"area\\\": %s}\\n\", $(value width) * $(value height) }""#),
    ("echo", r#"printf '%s\n' "$line""#),
    (
        "upper",
        r#"cat "$(value text)" | tr a-z A-Z >upper.txt; echo "{\"upper\": \"upper.txt\", \"name\": \"$(basename "$(value text)")\"}""#,
    ),
    ("act", r#"eval "$(value code)""#),
];

pub const SITE: &str = r#"
[services.area]
command = ["sh", "area.sh"]
resident = true
help = "The area of a rectangle"
inputs = { width = "float", height = { type = "float", default = 1, min = 0, help = "In metres" } }
outputs = { area = "float" }

[services.echo]
command = ["sh", "./echo.sh"]
inputs = { text = "string", numbers = { type = ["int"], default = [] }, mode = { type = "string", choices = ["a", "b"], default = "a" } }
outputs = { text = "string", numbers = ["int"], mode = "string" }

[services.list]
command = ["sh", "echo.sh"]
inputs = { words = ["string"] }
outputs = { words = ["string"] }

[services.upper]
command = ["sh", "upper.sh"]
resident = true
inputs = { text = "file" }
outputs = { upper = "file", name = "string" }

[services.act]
command = ["sh", "act.sh"]
resident = true
inputs = { code = "string" }
outputs = { pid = "int", file = { type = "file", default = "" } }
"#;

pub fn write_programs(world: &World) {
    let helpers =
        r#"answer() { echo "{\"pid\": $$${1:+, \"file\": \"$1\"}}"; }; pair() { echo "{\"$1\": \"$2\"}"; }"#;
    for (name, code) in PROGRAMS {
        world.write(
            &format!("{name}.sh"),
            format!("{PRELUDE}\n{helpers}\nwhile read -r line; do {code}; done\n"),
        );
    }
}

fn site(world: &World, name: &str, text: &str) -> Process {
    write_programs(world);
    world.site(name, &format!("cpus = 1\napplications_only = true\n{text}"))
}

fn pid(printed: String) -> Value {
    serde_json::from_str::<Value>(&printed).unwrap()["pid"].clone()
}

#[test]
fn a_call_is_checked_before_it_is_queued_and_its_arguments_stay_data() {
    let world = World::new();
    world.sh("space call area width=2").ends(2, "start a taker whose site file has it");
    let _taker = site(&world, "lab", SITE);
    assert!(world.sh("space services").ok().contains("width: float, height: float = 1.0"));
    assert!(world.sh("space services area").ok().contains("height: float = 1.0, at least 0  In metres"));
    world.write("typo.csv", "width,hieght\n1,2\n");
    for (words, refusal) in [
        ("area", "the argument width is missing"),
        ("area width=x", "the argument width: \"x\" is not a number"),
        ("area width=1 height=-1", "height: -1.0 is not a number that is at least 0"),
        ("area width=1 depth=2", "no argument \"depth\""),
        ("area width=1 width=2", "width is given twice"),
        ("area width", "write NAME=VALUE"),
        ("area --param width=1,x,3", "the argument width: \"x\""),
        ("area --param width=1,x,3 --dry-run", "the argument width: \"x\""),
        ("area width=1 --param width=2,3", "both a value and a sweep"),
        ("area --table typo.csv", "did you mean height"),
        ("area width=1 --env LD_PRELOAD=x", "cannot choose its service's variables"),
        ("area width=1 --setup true", "cannot choose its service's setup"),
        ("echo text=a mode=c", "one of a, b"),
        ("upper text=missing.txt", "missing.txt"),
        ("aera width=1", "on offer: act, area"),
    ] {
        world.sh(&format!("space call {words}")).ends(2, refusal);
    }
    assert_eq!(world.client().batches().count(), 0);

    assert_eq!(world.sh("space call area width=2 height=3").ok(), "{\"area\":6.0}\n");
    let text = "$(touch x) `y` {} {text} \"'\n{fs:ROOT}/a \\ é";
    let echoed = world.space(&["call", "echo", &format!("text={text}"), "numbers=1, 2"]).json().remove(0);
    assert_eq!(echoed, json!({ "text": text, "numbers": [1, 2], "mode": "a" }));
    let echoed: Value = world.client().call("echo", json!({ "text": text })).unwrap();
    assert_eq!(echoed["text"], text);

    // The server does not check parts, so the taker must.
    let unchecked = |arguments: Value| {
        let job = json!({ "application": "upper", "service": "", "arguments": arguments });
        let batch =
            Caller::admin(&world).ask("POST ~/parts", json!({ "pages": [{ "jobs": [job] }], "last": true }));
        world.sh(&format!("space wait {0}; space why {0}", batch.is(201, "").json()["batch"])).stdout
    };
    assert!(unchecked(json!(["text=/etc/passwd"])).contains("the argument text: the call has no input"));
}

#[test]
fn sweeps_reuse_files_and_workflows_apply_to_calls() {
    let world = World::new();
    let _taker = site(&world, "lab", SITE);
    let areas = |words: &str| {
        let answers = world.sh(&format!("space call area {words}")).json();
        Vec::from_iter(answers.iter().map(|answer| answer["area"].as_f64().unwrap()))
    };
    assert_eq!(areas("--param width=1,2 --param height=3,4 --reuse"), [3.0, 4.0, 6.0, 8.0]);
    assert_eq!(areas("--param width=2,5 --param height=4 --reuse"), [8.0, 20.0]);
    assert_eq!(world.sh("space jobs last --json").json()[0]["reused"], true);
    assert_eq!(areas("--range 1-3 'width={}'"), [1.0, 2.0, 3.0]);
    world.write("sizes.csv", "Rooms\n\nRoom;Width;Height\nhall;2;3\n;;\nbath;4;\n");
    assert_eq!(areas("--table sizes.csv"), [6.0, 4.0]);
    assert!(world.sh("space call area width=7 --csv").ok().trim_end().ends_with(",7.0"));

    world.write("in/a b.txt", "one");
    world.write("in/c.txt", "two");
    world.write("files.csv", format!("text\n{}\ndata:named\n", world.path("in/a b.txt").display()));
    world.sh("space data put named in/c.txt").ok();
    for (words, expected) in [
        ("'text=in/a b.txt'", "ONE"),
        ("text=job:last.1/upper.txt", "ONE"),
        ("text=data:named", "TWO"),
        ("--each-file 'in/*' 'text={}'", "ONETWO"),
        ("--param n=c 'text=in/{n}.txt'", "TWO"),
        ("--table files.csv", "ONETWO"),
    ] {
        let line =
            format!("rm -rf out; space call upper {words} --into out >/dev/null && cat out/*/upper.txt");
        assert_eq!(world.sh(&line).ok(), expected, "{words}");
    }
    let answer = world.sh("space call upper 'text=in/a b.txt' --into again").json().remove(0);
    assert_eq!(answer, json!({ "upper": "upper.txt", "name": "a b.txt" }));

    world.write(
        "flow.toml",
        "[[step]]\nname = 'first'\nservice = 'upper'\ncommand = { text = 'in/c.txt' }\n\
         [[step]]\nname = 'second'\nservice = 'upper'\ncommand = { text = 'step:first/upper.txt' }\n\
         [[step]]\nname = 'each'\nservice = 'echo'\neach-line = 'step:second/upper.txt'\ncommand = ['text={}']\n\
         [[step]]\nname = 'lists'\nservice = 'list'\ncommand = { words = ['a,b', ' c'] }",
    );
    let answers = world.sh("space run flow.toml --into flow").json();
    assert_eq!(answers[1]["name"], "upper.txt");
    assert!(
        answers.iter().any(|answer| answer["text"] == "TWO")
            && answers.contains(&json!({ "words": ["a,b", " c"] }))
    );
}

#[test]
fn a_resident_process_that_misbehaves_fails_only_the_call_at_hand() {
    let world = World::new();
    let _taker = site(
        &world,
        "lab",
        &format!(
            "{SITE}idle = '1h'\n[services.once]\ncommand = ['sh', 'act.sh']\ninputs.code = 'string'\noutputs.pid = 'int'"
        ),
    );
    let call = |service: &str, code: &str| {
        world.sh(&format!("space call {service} --site-retries 0 --time 3s 'code={code}'"))
    };
    let mut earlier = pid(call("act", "answer").ok());
    for (code, words, is_replaced) in [
        ("pair error wrong", "failed: wrong", false),
        ("echo half >file; pair error wrong", "failed: wrong", true),
        ("echo loading", "belongs on standard error", true),
        ("pair pid seven", "the output pid: \"seven\" is not a whole number", true),
        ("pair other 1", "no output \"other\"", true),
        ("answer missing", "the output file: \"missing\"", true),
        ("answer /etc/passwd", "not below the program's working directory", true),
        ("ln -s /etc/passwd link; answer link", "not below", true),
        ("exec 7>half; answer half", "still has it open", true),
        ("exit 0", "gave no answer", true),
        ("kill -9 $$", "SIGKILL", true),
        ("sleep 600", "time limit", true),
    ] {
        call("act", code).ends(1, words);
        let next = pid(call("act", "answer").ok());
        assert_eq!(next != std::mem::replace(&mut earlier, next.clone()), is_replaced, "{code}");
    }
    for _ in 0..2 {
        assert!(call("act", "echo >real; ln -s real link && answer link").ok().contains("\"link\""));
    }
    // A second line must not become the next call's answer.
    world.write("codes", "answer; sleep 1; echo 1 >stale; answer stale\nanswer\n");
    let answers = world.sh("space call act --each-line codes 'code={}'").ok();
    assert!(answers.lines().count() == 2 && !answers.contains("stale"), "{answers}");
    assert!(world.sh("space why last.2").stdout.contains("an earlier call twice"));
    call("once", "answer; exit 3").ends(1, "exited with code 3");
    call("once", "answer; answer").ends(1, "not one JSON object");
    call("once", "true").ends(1, "gave no answer");
    assert_ne!(pid(call("once", "answer").ok()), pid(call("once", "answer").ok()));
}

#[test]
fn calls_go_to_the_warm_taker_until_its_process_ends() {
    let world = World::new();
    let _takers = ["a", "b", "c"].map(|name| site(&world, name, &format!("{SITE}idle = '1h'")));
    let pids: Vec<_> = (0..6).map(|_| pid(world.sh("space call act code=answer").ok())).collect();
    assert!(pids.iter().all(|pid| *pid == pids[0]), "{pids:?}");

    let _brief = site(&world, "brief", &format!("{SITE}idle = '100ms'"));
    let brief = pid(world.sh("space call act code=answer --site brief").ok()).to_string();
    until("the idle process ends", || (!test_support::world::is_alive(&brief)).then_some(()));
}

#[test]
fn users_share_a_process_only_if_the_site_says_so() {
    let world = World::new();
    write_programs(&world);
    let [ann, bob] = ["ann", "bob"].map(|name| Caller::new(&world, name, "user"));
    let common = "[services.common]\ncommand = ['sh', 'act.sh']\nresident = true\nshared = true\ninputs.code = 'string'\noutputs.pid = 'int'";
    let _taker = taker_for_many(&world, &format!("shared_account = true\n{SITE}{common}"));
    for (service, is_shared) in [("act", false), ("common", true)] {
        let call = |user: &Caller| {
            user.ask(&format!("POST ~/services/{service}/call"), json!({ "code": "answer" }))
                .is(200, "")
                .json()
        };
        let [first, other, second] = [&ann, &bob, &ann].map(call);
        assert!(first == second && (first == other) == is_shared, "{first} {other} {second}");
    }
    // Nobody's own taker can stand in the way of another user's calls.
    let conflicting = json!({ "services": [{ "name": "area", "signature": "other" }] });
    bob.join("own", conflicting).is(200, "another signature");
    ann.ask("POST ~/services/area/call", json!({ "width": 1 })).is(200, "1.0");
    bob.ask("POST ~/services/area/call", json!({ "width": 1 })).is(400, "different signatures");
    bob.ask("POST ~/services/upper/call", json!({ "text": ann.store("secret") })).is(400, "no file");
}

#[test]
fn two_sites_with_different_signatures_are_told() {
    let world = World::new();
    let _north = site(&world, "north", SITE);
    let _south = site(&world, "south", &SITE.replace("default = 1", "default = 2"));
    for (told, about) in [("north", "south"), ("south", "north")] {
        let notice = format!("{about} offers the service area with another signature");
        until("the site is told", || world.read(&format!("{told}.log")).contains(&notice).then_some(()));
    }
    assert!(world.sh("space services").ok().contains("north (another signature at south)"));
    world.sh("space call area width=1").ends(2, "north, south offer area with different signatures");
    assert_eq!(world.sh("space call area width=1 --site south").ok(), "{\"area\":2.0}\n");
    world.sh("space call echo text=a").ok();
}

#[test]
fn a_bad_declaration_names_its_place() {
    let world = World::without_server();
    for (table, words) in [
        ("inputs.a = 'int'", "it needs a command"),
        ("command = ['./missing.py']", "no ./missing.py beside the site file"),
        ("command = ['x']\ninputs.a = 'integer'", "inputs: a: its type must be"),
        ("command = ['x']\ninputs.a = { type = 'int', default = 5, max = 3 }", "a: default: 5 is not"),
        ("command = ['x']\ninputs.a = { type = 'int', defualt = 5 }", "defualt"),
        ("command = ['x']\noutputs.error = 'string'", "reports a failure"),
        ("command = ['x']\nshared = true", "add resident = true"),
    ] {
        world.write("site.toml", format!("[services.fit]\n{table}"));
        world.sh("job-taker check --config site.toml").ends(2, words);
    }
}

#[test]
fn rest_calls_in_one_request_and_chains_files() {
    let world = World::new();
    let (_taker, admin) = (site(&world, "lab", SITE), Caller::admin(&world));
    let call =
        |service: &str, arguments: Value| admin.ask(&format!("POST ~/services/{service}/call"), arguments);
    assert_eq!(call("area", json!({ "width": 2, "height": 3 })).is(200, "").json(), json!({ "area": 6.0 }));
    call("area", json!({ "width": "2" })).is(400, "the argument width");
    call("act", json!({ "code": "pair error wrong" })).is(422, "job 2.1: wrong");
    let first =
        call("upper", json!({ "text": { "name": "../a.txt", "source": "data:,abc" } })).is(200, "").json();
    assert_eq!(first, json!({ "upper": "job:3.1/upper.txt", "name": "a.txt" }));
    call("upper", json!({ "text": first["upper"] })).is(200, "job:4.1/upper.txt");
    admin.ask("GET ~/jobs/4.1/files/upper.txt", "").is(200, "ABC");
    call("upper", json!({ "text": "data:none" })).is(404, "the argument text");
    let long = "x".repeat(100_000);
    assert_eq!(call("echo", json!({ "text": long })).is(200, "").json()["text"], long);
    let archived = |batch: &Value| {
        let archive =
            admin.request(&format!("GET ~/batches/{batch}/archive"), "").send().unwrap().bytes().unwrap();
        let mut archive = zip::ZipArchive::new(std::io::Cursor::new(archive)).unwrap();
        (archive.len(), std::io::read_to_string(archive.by_name("results.csv").unwrap()).unwrap())
    };
    assert_eq!(archived(&json!(5)).1.matches(&long).count(), 2);
    let copied =
        json!({ "table": format!("text{}", "\nf".repeat(4000)), "files": { "f": format!("data:,{long}") } });
    admin.ask("POST ~/services/upper/batches", copied).is(400, "at most 100000 calls");
    admin
        .ask("POST ~/batches", json!({ "application": "area", "service": "old" }))
        .is(400, "another signature");

    admin
        .ask("POST ~/batches", json!({ "application": "area", "service": "", "arguments": ["width=x"] }))
        .is(400, "width");
    let rows = json!({ "rows": [{ "text": "=1+1" }, { "text": "b", "numbers": [1] }], "sweep": { "mode": ["a", "b"] } });
    let batch = admin.ask("POST ~/services/echo/batches", rows).is(201, "").json()["batch"].clone();
    world.sh(&format!("space wait {batch}")).ok();
    let (entries, table) = archived(&batch);
    assert_eq!(entries, 5);
    assert_eq!(
        table.lines().nth(2).unwrap(),
        format!("{batch}.2,b,[],'=1+1,b,[],'=1+1,SUCCEEDED,,2.stdout.txt")
    );
}

#[test]
fn a_wrapper_and_a_restart_of_the_server_change_no_answer() {
    let mut world = World::new();
    let _taker = site(&world, "lab", &format!("wrapper = ['env']\n{SITE}"));
    world.write("a.txt", "one");
    let batch = world.sh("space call act 'code=touch scrap; echo kept >file; answer file' --detach").ok();
    world.start_server(&[]);
    world.sh(&format!("space wait {0} && space fetch {0} --into out", batch.trim())).ok();
    assert_eq!((world.read("out/1/file"), world.files_in("here/out/1").len()), ("kept\n".into(), 3));
    world.shows("space services", "upper");
    assert_eq!(world.sh("space call upper text=a.txt --into up >/dev/null; cat up/1/upper.txt").ok(), "ONE");
}

#[test]
#[ignore = "needs root, and the accounts jobspace-a and jobspace-b"]
fn a_service_runs_under_its_callers_account() {
    let world = World::new();
    write_programs(&world);
    world.sh("chmod 755 . .. ../tmp; chmod 644 act.sh").ok();
    let ann = Caller::new(&world, "ann", "user");
    let _taker = taker_for_many(&world, &format!("{ACCOUNTS}\n{SITE}"));
    for batch in 1..=2 {
        ann.ask("POST ~/services/act/call", json!({ "code": "id -un >who; answer who" })).is(200, "/who");
        ann.ask(&format!("GET ~/jobs/{batch}.1/files/who"), "").is(200, "jobspace-a");
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn services_are_on_offer_behind_a_batch_system_without_a_pilot() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    write_programs(&world);
    let _pilots = world.site(
        "north",
        &format!(
            "backend = 'slurm'\nmode = 'pilot'\n{HASTY}pilots = {{ max_count = 1, idle = '2s' }}\n{SITE}"
        ),
    );
    let _direct = world.site("south", &format!("backend = 'slurm'\nmode = 'direct'\n{HASTY}\n{SITE}"));
    assert!(
        world.sh("space services").ok().contains("north, south")
            && world.client().takers().unwrap().len() == 2
    );
    world.write("a.txt", "one");
    for site in ["north", "south"] {
        let line = format!(
            "space call upper text=a.txt --site {site} --into {site} >/dev/null && cat {site}/1/upper.txt"
        );
        assert_eq!(world.sh(&line).ok(), "ONE");
    }
    assert_eq!(world.sh("space call echo text=a --site south").json()[0]["text"], "a");
}
