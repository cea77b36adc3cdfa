//! All that a release's taker, head node, relay and pilot sent while they ran some jobs, and the requests that made those.

use super::{assert_kept, read, releases, without};
use crate::batch_failures::mocked;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use test_support::batch_system::HASTY;
use test_support::world::{World, own_address};

const JOBS: &str = r#"set -e
    seq 3000 >large; mkdir tree; echo leaf >tree/leaf
    space submit --name all --input large --input tree --env A=b --setup 'C=d' --time 1h --memory 100M --retries 0 --output 'o*' \
        --shell -- 'echo $A; cat large tree/leaf >out'
    space submit --on 'odd:stderr=oops:fail' --shell -- 'echo oops >&2; exit 3'
    space submit --checkpoint state --checkpoint-every 1s --shell -- 'echo 1 >state; echo begun; sleep 4'
    space submit -- sleep 600
"#;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Call {
    method: String,
    path: String,
    token: String,
    headers: BTreeMap<String, String>,
    body: String,
    status: u16,
    reply: String,
}

impl Call {
    fn send(&self, url: &str) -> (u16, String) {
        let http = reqwest::blocking::Client::builder().no_proxy().timeout(None).build().unwrap();
        let request = http.request(self.method.parse().unwrap(), format!("{url}{}", self.path));
        let request = self.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
        let response = request.bearer_auth(&self.token).body(self.body.clone()).send().unwrap();
        (response.status().as_u16(), response.text().unwrap())
    }

    fn receive(connection: &TcpStream) -> Option<Self> {
        let mut connection = BufReader::new(connection);
        let head: Vec<String> =
            connection.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let mut first = head.first()?.split(' ').map(String::from);
        let mut headers: BTreeMap<String, String> = head
            .iter()
            .filter_map(|line| line.split_once(": "))
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        assert!(!headers.contains_key("transfer-encoding"));
        let (length, mut body) =
            (headers.remove("content-length").map_or(0, |length| length.parse().unwrap()), String::new());
        // Only a relay's try of HTTP/2 has no host, and only its look at the server's health no token.
        headers.remove("host")?;
        let token = headers.remove("authorization").unwrap_or_default().replace("Bearer ", "");
        connection.take(length).read_to_string(&mut body).unwrap();
        Some(Self { method: first.next()?, path: first.next()?, token, headers, body, ..Self::default() })
    }
}

/// Passes each request on to the server, and keeps it with its reply in the order of arrival.
fn recorder(world: &World) -> (String, Arc<Mutex<Vec<Call>>>) {
    let (listener, calls) = (TcpListener::bind(own_address()).unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (url, address, recorded) = (world.access().url, listener.local_addr().unwrap(), calls.clone());
    std::thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            let (calls, url) = (recorded.clone(), url.clone());
            std::thread::spawn(move || {
                let call = Call::receive(&connection)?;
                let place = calls.lock().map(|mut calls| (calls.len(), calls.push(call.clone())).0).unwrap();
                let (status, reply) = call.send(&url);
                calls.lock().unwrap()[place] = Call { status, reply: reply.clone(), ..call };
                let length = reply.len();
                write!(
                    connection,
                    "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{reply}"
                )
                .ok()
            });
        }
    });
    (format!("http://{address}"), calls)
}

/// The admin's token and a site's, and the words that stand for them in the record.
fn tokens(world: &World) -> [[String; 2]; 2] {
    [["ADMIN-TOKEN".into(), world.access().token], ["SITE-TOKEN".into(), world.enrol("site", "--role taker")]]
}

fn record(release: &Path) {
    let mut world = mocked();
    world.start_server(&[]);
    let ((url, calls), tokens) = (recorder(&world), tokens(&world));
    for (name, [_, token]) in ["admin", "site"].iter().zip(&tokens) {
        world.write(&format!("{name}.toml"), format!("url = '{url}'\ntoken = '{token}'"));
    }
    let site = |name: &str, lines: &str| {
        let file =
            world.write("site", format!("cpus = 4\nshared_account = true\ntags = ['a']\nprice = 2\n{lines}"));
        world.taker(name, &["--access", "site.toml", "--config", &file])
    };
    world.sh_as("admin", JOBS).ok();
    let mut taker = site("old", "");
    world.sh("space cat 3 --follow; space wait 1 2 3").ends(1, "1 failed");
    world.sh_as("admin", "space cancel 4 && space takers drain old").ok();
    assert_eq!(taker.exit_code(), Some(0));

    world.sh_as("admin", "space submit --input large -- echo piloted").ok();
    let pilots =
        format!("backend = 'slurm'\nmode = 'pilot'\nrelay_listen = '{}'\npilots.idle = '1s'", own_address());
    let mut head = site("head", &format!("{pilots}\n{HASTY}"));
    world.sh("space wait 5").ok();
    world.shows("squeue", "COMPLETED");
    world.sh_as("admin", "space takers drain head").ok();
    assert_eq!(head.exit_code(), Some(0));

    let calls = calls.lock().unwrap();
    assert!(calls.iter().any(|call| call.headers.contains_key(space_model::wire::RELAY)));
    let lines =
        calls.iter().filter(|call| call.status > 0).map(|call| serde_json::to_string(call).unwrap() + "\n");
    let text = tokens.iter().fold(lines.collect::<String>(), |text, [word, token]| text.replace(token, word));
    std::fs::write(release.join("exchange.jsonl"), text).unwrap();
}

/// These depend on the time, on the order in which requests overtook each other, or on who was watching.
const PASSING: [&str; 10] =
    ["lease", "token", "name", "created", "expires", "resync", "end", "follow", "stop", "demand"];

#[test]
fn each_release_s_takers_are_understood_and_understand() {
    for release in releases("exchange.jsonl", record) {
        let world = World::new();
        // The record's tokens and leases, and what they are this time.
        let (mut secrets, mut orders) = (Vec::from(tokens(&world)), String::new());
        for line in read(&release, "exchange.jsonl").lines() {
            let line = secrets.iter().fold(line.to_owned(), |line, [old, new]| line.replace(old, new));
            let mut call: Call = serde_json::from_str(&line).unwrap();
            if call.path.ends_with("/exchange") {
                let mut exchange: Value = serde_json::from_str(&call.body).unwrap();
                exchange["wait_seconds"] = 0.into();
                call.body = exchange.to_string();
            }
            let (status, reply) = call.send(&world.access().url);
            assert_eq!(status, call.status, "{}: {reply}", call.path);
            orders += &reply;
            let [old, new] =
                [call.reply, reply].map(|text| serde_json::from_str(&text).unwrap_or(Value::String(text)));
            let jobs = |reply: &Value| reply["takers"][0]["jobs"].as_array().cloned().unwrap_or_default();
            let pair = |old: &Value, new: &Value| Some([old.as_str()?.to_owned(), new.as_str()?.to_owned()]);
            for (old, new) in jobs(&old).iter().zip(jobs(&new)) {
                // A taker refuses a description with a key that it does not know.
                assert_eq!(old["spec"], new["spec"]);
                secrets.extend(pair(&old["lease"], &new["lease"]));
            }
            secrets.extend(pair(&old["token"], &new["token"]));
            if call.token != world.access().token {
                assert_kept(&without(old, &PASSING), &new, &call.path);
            }
        }
        for order in [r#""end":[""#, r#""stop":"drain""#, r#""demand":[{"batch":5"#] {
            assert!(orders.contains(order), "{order}");
        }
        let results = "space cat 1 3 5; space fetch 1 --into got >&2; tail -n 2 got/1/out";
        assert_eq!(world.sh(results).ok(), "b\nbegun\npiloted\n3000\nleaf\n");
        let jobs = world.sh("space jobs 2 3 --json").json();
        assert!(jobs[0]["exit_code"] == 3 && jobs[0]["exception"] == "odd", "{jobs:?}");
        assert!(jobs[1]["history"][0]["checkpointed"].is_string(), "{jobs:?}");
    }
}
