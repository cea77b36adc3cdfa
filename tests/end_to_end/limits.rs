//! The fixed limits just beyond their values, and connections that stall.

use crate::callers::{Answer, Caller};
use serde_json::{Value, json};
use space_model::jsdl::{CORE, POSIX};
use space_model::limits::*;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;
use test_support::world::{World, until};

/// A server that is refused memory beyond 2 GiB, and killed after two minutes of computing.
fn capped(options: &str) -> World {
    let mut world = World::without_server();
    let line = format!("ulimit -d 2097152 && ulimit -t 120 && exec space-server {options} \"$@\"");
    world.start_server_as(world.command("sh").args(["-c", &line, "sh"]));
    world
}

fn repeat(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect()
}

fn job(key: &str, value: Value) -> String {
    json!({ "command": ["x"], key: value }).to_string()
}

fn envelope(tuples: String) -> String {
    format!("<Tuples xmlns='urn:jobspace:1'>{tuples}</Tuples>")
}

/// A route, a limit, a body with so many of what is limited, and words of the refusal.
type Case = (&'static str, usize, fn(usize) -> String, &'static str);

const SIZES: [Case; 17] = [
    ("POST ~/write", DOCUMENT_BYTES, |n| format!("<a>{}</a>", "x".repeat(n - 7)), "1M"),
    ("POST ~/write", DOCUMENT_DEPTH, |n| "<a>".repeat(n) + &"</a>".repeat(n), "depth"),
    ("POST ~/write", DOCUMENT_ELEMENTS, |n| format!("<a>{}</a>", "<b/>".repeat(n - 1)), "50000"),
    ("POST ~/write", ATTRIBUTES, |n| format!("<a {}/>", repeat(n, |n| format!("a{n}='' "))), "256"),
    ("POST ~/write", TUPLES_PER_WRITE, |n| envelope("<a/>".repeat(n)), "10000"),
    ("POST ~/count", TEMPLATE_BYTES, |n| format!("<z>{}</z>", "x".repeat(n - 7)), "64K"),
    ("POST ~/count", TEMPLATE_PARTS, |n| format!("<z>{}</z>", "<b/>".repeat(n - 1)), "256"),
    (
        "PUT /v1/spaces/hinted",
        HINTS,
        |n| format!("<Space>{}</Space>", repeat(n, |n| format!("<Index path='/a{n}'/>"))),
        "16",
    ),
    ("POST ~/batches", NAME_BYTES, |n| job("name", json!("x".repeat(n))), "200"),
    ("POST ~/batches", REPLICAS as usize, |n| job("replicas", json!(n)), "16"),
    (
        "POST ~/batches",
        RULES,
        |n| {
            job(
                "rules",
                (0..n).map(|n| json!({ "name": format!("r{n}"), "stderr": "x", "action": "fail" })).collect(),
            )
        },
        "32",
    ),
    (
        "POST ~/batches",
        AXES,
        |n| {
            job(
                "sweep",
                (0..n).map(|n| json!({ "names": [format!("a{n}")], "values": { "list": ["v"] } })).collect(),
            )
        },
        "32",
    ),
    (
        "POST ~/batches",
        JOBS_PER_BATCH as usize,
        |n| {
            job(
                "sweep",
                json!([{ "names": [""], "values": { "range": { "start": 1, "end": n, "step": 1 } } }]),
            )
        },
        "100000000",
    ),
    (
        "POST /v1/spaces/hinted/batches",
        NEEDS_PER_BATCH,
        |n| {
            json!({ "jobs": (1..=n).map(|n| json!({ "command": ["x"], "memory": n })).collect::<Value>() })
                .to_string()
        },
        "10000",
    ),
    ("POST ~/batches", BODY_BYTES, |n| format!(r#"{{"command":["x"]}}{}"#, " ".repeat(n - 17)), "16M"),
    (
        "POST ~/write",
        BODY_ELEMENTS,
        |n| {
            envelope(repeat((n - 1).div_ceil(40_000), |i| {
                format!("<a>{}</a>", "<b/>".repeat((n - 1 - i * 40_000).min(40_000) - 1))
            }))
        },
        "1000000",
    ),
    (
        "POST /v1/tokens",
        SPACES,
        |n| {
            json!({ "name": "t", "roles": (0..n).map(|n| (format!("s{n}"), json!("user"))).collect::<serde_json::Map<_, _>>() }).to_string()
        },
        "256",
    ),
];

#[test]
fn each_size_passes_at_its_limit_and_is_refused_just_beyond() {
    let world = capped("");
    let admin = Caller::admin(&world);
    for (route, limit, body, words) in SIZES {
        // A server that refuses by the length alone may hang up before the body is sent.
        let beyond = until("the refusal is read", || {
            admin.request(route, body(limit + 1)).send().ok().map(Answer::of)
        });
        assert!(
            matches!(beyond.status, 400 | 413) && beyond.text.contains(words),
            "{route} {limit}: {beyond:?}"
        );
        let at = admin.ask(route, body(limit));
        assert!(at.status < 300, "{route} {limit}: {at:?}");
    }
    let large = "x".repeat(SPEC_BYTES);
    for (route, body, words) in [
        ("POST ~/read?wait=86401s", String::new(), "a day"),
        ("POST ~/write?priority=-1001", "<a/>".into(), "priority"),
        ("POST ~/batches", "<Workflow xmlns='urn:jobspace:1' after_each=':'/>".into(), "no attribute after_each"),
        ("POST ~/batches", job("env", json!({ "A": large })), "1048576"),
        ("POST ~/batches", job("env", json!({ large.as_str(): "" })), "1048576"),
        ("POST ~/batches", job("tags", json!([large])), "1048576"),
        ("POST ~/parts", json!({ "pages": [{ "jobs": [{ "executable": "x", "hosts": [large, large] }] }] }).to_string(), "2097152"),
        ("POST ~/batches", json!({ "command": ["{}".repeat(9)], "sweep": [{ "names": [""], "values": { "list": [&large[..FILLED_BYTES / 9 + 1]] } }] }).to_string(), "8388608"),
    ] {
        let answer = admin.ask(route, body);
        assert!(matches!(answer.status, 400 | 413) && answer.text.contains(words), "{route}: {answer:?}");
    }
    admin.join("t", json!({ "tags": [&large[..OFFER_BYTES]] })).is(413, "65536");
    let lease = admin.lease(crate::callers::NEW_JOB);
    let files: serde_json::Map<_, _> =
        (0..=FILES_PER_JOB).map(|n| (n.to_string(), json!({ "size": 0, "data": "" }))).collect();
    admin
        .ask(&format!("POST ~/leases/{lease}/complete"), json!({ "exit_code": 0, "files": files }))
        .is(400, "10000");
    assert_eq!(admin.request("GET ~", "").header("x", &large[..64 << 10]).send().unwrap().status(), 431);
    assert!(world.server.as_ref().unwrap().memory("VmHWM").unwrap() < 1 << 30);
}

#[test]
fn the_definitions_of_one_batch_share_the_limits_on_sweeps() {
    let world = World::new();
    let definition = |sweep: &str| {
        format!(
            "<JobDefinition xmlns='{CORE}' xmlns:p='{POSIX}' xmlns:s='http://schemas.ogf.org/jsdl/2009/03/sweep' \
             xmlns:f='http://schemas.ogf.org/jsdl/2009/03/sweep/functions'><JobDescription><Application>\
             <p:POSIXApplication><p:Executable>x</p:Executable><p:WallTimeLimit>1</p:WallTimeLimit></p:POSIXApplication>\
             </Application></JobDescription>{sweep}</JobDefinition>"
        )
    };
    // A time limit cannot hold a placeholder, so each of its values takes a description.
    let at_the_limit = definition(
        "<s:Sweep><s:Assignment><s:DocumentNode><s:Match>//p:WallTimeLimit</s:Match></s:DocumentNode>\
         <f:LoopInteger start='1' end='100000'/></s:Assignment></s:Sweep>",
    );
    let batch = format!("<Batch xmlns='urn:jobspace:1'>{}{at_the_limit}</Batch>", definition(""));
    Caller::admin(&world).ask("POST ~/batches", batch).is(400, "100000 separate descriptions");
}

/// Sends one request more than `limit`, some at a time, and returns the one refusal.
fn only_refusal(limit: usize, ask: impl Fn(usize) -> Answer + Sync) -> Answer {
    let share = |first| {
        (first..=limit).step_by(16).map(&ask).filter(|answer| answer.status >= 300).collect::<Vec<_>>()
    };
    let mut refusals: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..16).map(|first| scope.spawn(move || share(first))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(refusals.len(), 1, "{:?}", refusals.first());
    refusals.remove(0)
}

#[test]
#[ignore = "takes a minute"]
fn each_count_is_refused_just_beyond_its_limit() {
    // On a busy machine, the first takers would be lost before the last have joined.
    let world = capped("--lease 1h");
    let (admin, ann) = (Caller::admin(&world), Caller::new(&world, "ann", "user"));
    world.sh("space quota set ann --rate 1000000").ok();
    let part = json!({ "pages": [{ "jobs": [{ "executable": "x" }] }] });
    only_refusal(USER_DRAFTS, |_| ann.ask("POST ~/parts", &part)).is(413, "1000");
    let data = json!({ "source": ann.store("x") });
    only_refusal(DATA_NAMES, |n| ann.ask(&format!("PUT ~/data/d{n}"), &data)).is(413, "10000");
    only_refusal(USER_TAKERS, |n| ann.join(&format!("t{n}"), json!({}))).is(429, "20000");
    only_refusal(SPACES - 1, |n| admin.ask(&format!("PUT /v1/spaces/s{n}"), "")).is(413, "256");
}

fn connect(world: &World, start: &str) -> TcpStream {
    let mut stream = TcpStream::connect(world.address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    stream.write_all(start.as_bytes()).unwrap();
    stream
}

fn head(caller: &Caller, route: &str, length: usize) -> String {
    let (route, token) = (route.replacen('~', "/v1/spaces/main", 1), caller.token.as_ref().unwrap());
    format!(
        "{route} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}\r\n\r\n"
    )
}

/// All that arrives until the server hangs up.
fn rest(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&bytes).into()
}

#[test]
fn one_users_open_requests_are_bounded_and_leave_room_for_others() {
    let world = capped("--stall 1h");
    let [ann, bob] = ["ann", "bob"].map(|name| Caller::new(&world, name, "user"));
    let watch = |_| {
        let mut stream = connect(&world, &head(&ann, "POST ~/watch", 0));
        stream.read_exact(&mut [0; 12]).map(|()| stream).unwrap()
    };
    let watchers: Vec<_> = (0..USER_WATCHERS).map(watch).collect();
    ann.ask("POST ~/watch", "").is(429, "100 watchers");
    let waiters: Vec<_> = (USER_WATCHERS..USER_WAITERS)
        .map(|_| connect(&world, &head(&ann, "POST ~/read?wait=1h", 0)))
        .collect();
    until("all of them wait", || (ann.usage("waiters") == USER_WAITERS).then_some(()));
    ann.ask("POST ~/read?wait=1m", "").is(429, "500 requests that wait");
    drop((watchers, waiters));
    let hold = || connect(&world, &head(&ann, "POST ~/write", BODY_BYTES));
    let mut held: Vec<_> = (0..USER_REQUESTS).map(|_| hold()).collect();
    until("all of them are under way", || {
        // One of them is refused if it arrives while the probe is under way.
        (ann.ask("GET ~", "").text.contains("256 requests under way")).then_some(()).or_else(|| {
            held.extend((held.len() < 300).then(hold));
            None
        })
    });
    ann.join("heartbeat", json!({})).is(200, "");
    bob.ask("POST ~/write", format!("<a>{}</a>", "x".repeat(DOCUMENT_BYTES - 7))).is(201, "");
}

#[test]
fn slow_uploads_hold_no_threads() {
    let world = capped("--stall 1h");
    let site = Caller::new(&world, "site", "taker");
    let _uploads: Vec<_> =
        (0..600).map(|n| connect(&world, &(head(&site, &format!("PUT ~/uploads/u{n}"), 9) + "x"))).collect();
    until("all have begun", || (world.files_in("jobspace/files").len() >= 600).then_some(()));
    Caller::admin(&world).store("x");
}

#[test]
fn an_http2_preface_may_arrive_in_pieces() {
    const SETTINGS: u8 = 4;
    let world = World::new();
    let mut stream = connect(&world, "P");
    // The pause lets the server see the first byte alone.
    std::thread::sleep(Duration::from_millis(200));
    stream.write_all(b"RI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
    let mut frame = [0; 9];
    stream.read_exact(&mut frame).unwrap();
    assert_eq!(frame[3], SETTINGS, "{frame:?}");
}

#[test]
fn stalled_connections_are_closed() {
    let world = capped("--stall 1s");
    let admin = Caller::admin(&world);
    let large = admin.store(&"x".repeat(40 << 20));
    let unread = connect(&world, &head(&admin, &format!("GET ~/files/{large}"), 0));
    let silent = ["", "GET /healthz HTTP/1.1\r\nHost:", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"]
        .map(|start| connect(&world, start));
    let halves =
        ["POST ~/write", "POST ~/files"].map(|route| connect(&world, &(head(&admin, route, 9) + "<a")));
    let mut dripping = connect(&world, &head(&admin, "POST ~/write", 60_000));
    until("a body that drips is cut off", || dripping.write_all(b" ").err());
    silent.into_iter().for_each(|stream| drop(rest(stream)));
    halves.into_iter().for_each(|stream| assert!(rest(stream).contains("408")));
    // A request that has asked to wait is not stalled.
    admin.ask("POST ~/read?wait=3s", "").is(204, "");
    let descriptors = format!("ls -l /proc/{}/fd", world.server.as_ref().unwrap().0.id());
    until("the download is given up", || {
        (!world.sh(&descriptors).stdout.contains(&large[2..])).then_some(())
    });
    assert!(rest(unread).len() < 40 << 20);

    let secure = capped("--stall 1s --tls");
    assert_eq!(rest(connect(&secure, "\x16\x03")), "");
}

#[test]
fn a_folder_of_files_that_do_not_exist_is_refused_within_bounds() {
    let world = World::new();
    let (ann, server) = (Caller::new(&world, "ann", "user"), world.server.as_ref().unwrap());
    // Each run of digits could be nine hashes.
    let digits = test_support::world::noise(1, 80_000 * 36);
    let runs =
        digits.chunks(36).map(|run| run.iter().map(|byte| format!("{byte:02x}")).collect::<String>() + " ");
    let list = ann.store(&runs.collect::<String>());
    let before = server.memory("VmHWM").unwrap();
    let submission = json!({ "command": ["x"], "inputs": { "x": format!("tree:{list}") } });
    ann.ask("POST ~/batches", submission).is(400, "");
    assert!(server.memory("VmHWM").unwrap() - before < 100 << 20);
}

#[test]
fn leases_that_a_taker_makes_up_are_all_ended_and_few_are_kept() {
    let world = World::new();
    let ann = Caller::new(&world, "ann", "user");
    ann.submit(json!({ "command": ["x"] }));
    let lease = ann.lease(crate::callers::NEW_JOB);
    let holding: Vec<_> = (0..1000).map(|n| format!("{n:08}{}", &lease[8..])).collect();
    let offer = json!({ "resources": { "cpus": STALE_LEASES + 1, "memory": 0, "gpus": 0 } });
    let report = json!({ "name": "t", "incarnation": "t", "number": 1, "holding": holding, "offer": offer });
    let reply = ann.ask("POST ~/exchange", json!({ "takers": [report] })).json();
    assert_eq!(reply["takers"][0]["end"].as_array().unwrap().len(), 1000);
    assert_eq!(ann.ask("GET ~/takers", "").json()["takers"][0]["jobs"], STALE_LEASES);
}
