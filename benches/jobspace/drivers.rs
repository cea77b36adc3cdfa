//! Clients that do as little as their protocol allows, so that the servers are what is measured.

use serde::Deserialize;
use space_client::JobSpec;
use std::cell::Cell;
use std::fmt::Write;
use std::net::SocketAddr;
use test_support::world::World;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::task::LocalSet::new()
        .block_on(&tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(), work)
}

pub fn distinct(number: u64) -> JobSpec {
    JobSpec::program("/opt/dock/bin/vina").args([
        "--ligand".into(),
        format!("ligands/{number:09}.pdbqt"),
        format!("--seed={}", number * 7919),
    ])
}

pub struct Connection {
    stream: BufReader<TcpStream>,
    line: String,
    pub body: Vec<u8>,
}

impl Connection {
    pub async fn to(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self { stream: BufReader::new(stream), line: String::new(), body: Vec::new() }
    }

    async fn line(&mut self) -> &str {
        self.line.clear();
        assert!(self.stream.read_line(&mut self.line).await.unwrap() > 0, "the server hung up");
        self.line.trim_end()
    }

    async fn read_body(&mut self, length: usize) {
        self.body.resize(length, 0);
        self.stream.read_exact(&mut self.body).await.unwrap();
    }

    /// Sends beanstalkd all of these commands at once, and returns the ids in its replies.
    async fn commands(&mut self, commands: impl Iterator<Item = String>, expected: &str) -> Vec<u64> {
        let (mut text, mut ids) = (String::new(), Vec::new());
        let count = commands.inspect(|command| text.extend([command, "\r\n"])).count();
        self.stream.write_all(text.as_bytes()).await.unwrap();
        for _ in 0..count {
            let mut numbers = self
                .line()
                .await
                .strip_prefix(expected)
                .unwrap()
                .split_whitespace()
                .map(|word| word.parse::<u64>().unwrap());
            ids.extend(numbers.next());
            if let Some(length) = numbers.next() {
                self.read_body(length as usize + 2).await;
            }
        }
        ids
    }

    pub async fn put(&mut self, numbers: std::ops::Range<u64>) {
        let bodies = numbers.map(|number| serde_json::to_string(&distinct(number)).unwrap());
        self.commands(bodies.map(|body| format!("put 0 0 120 {}\r\n{body}", body.len())), "INSERTED").await;
    }

    pub async fn reserve_and_delete(&mut self, count: usize) {
        let ids = self.commands(std::iter::repeat_n("reserve".into(), count), "RESERVED").await;
        self.commands(ids.into_iter().map(|id| format!("delete {id}")), "DELETED").await;
    }
}

/// One HTTP connection to the space `main`.
pub struct Http {
    pub connection: Connection,
    token: String,
    pub lease: String,
    pub wants_json: bool,
}

impl Http {
    pub async fn to(address: SocketAddr, token: &str) -> Self {
        Self {
            connection: Connection::to(address).await,
            token: token.into(),
            lease: String::new(),
            wants_json: false,
        }
    }

    /// Returns the status. A body that starts with a brace is declared JSON.
    pub async fn post(&mut self, path: &str, body: &str) -> u16 {
        self.send(format_args!("POST /v1/spaces/main/{path}"), body).await
    }

    pub async fn send(&mut self, route: impl std::fmt::Display, body: &str) -> u16 {
        let kind = if body.starts_with('{') { "json" } else { "xml" };
        let accept = if self.wants_json { "Accept: application/json\r\n" } else { "" };
        let head = format!("{route} HTTP/1.1\r\nHost: x\r\n{accept}Authorization: Bearer {}", self.token);
        let request = format!(
            "{head}\r\nContent-Type: application/{kind}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        self.connection.stream.write_all(request.as_bytes()).await.unwrap();
        let (status, mut length) = (self.connection.line().await[9..12].parse().unwrap(), 0);
        while let Some((name, value)) = self.connection.line().await.split_once(": ") {
            match name {
                "content-length" => length = value.parse().unwrap(),
                "lease" => value.clone_into(&mut self.lease),
                _ => {}
            }
        }
        self.connection.read_body(length).await;
        status
    }
}

#[derive(Deserialize)]
struct Reply<'a> {
    #[serde(borrow)]
    takers: [Orders<'a>; 1],
}

#[derive(Deserialize)]
struct Orders<'a> {
    #[serde(borrow, default)]
    jobs: Vec<Job<'a>>,
    resync: bool,
}

#[derive(Deserialize)]
struct Job<'a> {
    lease: &'a str,
    index: u64,
}

/// A taker that starts no process, and reports each job as done in its next exchange.
pub struct TakerState {
    name: String,
    slots: u64,
    number: u64,
    finished: String,
    holds: u64,
    /// Every hundredth job fails.
    has_failures: bool,
}

impl TakerState {
    pub fn new(name: String, slots: u64) -> Self {
        Self { name, slots, number: 0, finished: String::new(), holds: 0, has_failures: false }
    }

    /// The body of its next exchange.
    pub fn report(&mut self, wait_seconds: u32) -> String {
        self.number += 1;
        let offer = if self.number == 1 {
            format!(
                r#""holding":[],"offer":{{"resources":{{"cpus":{}}},"prefetch":{},"many_owners":true}},"#,
                self.slots,
                self.slots == 1
            )
        } else {
            String::new()
        };
        let (name, number, finished) = (&self.name, self.number, self.finished.trim_end_matches(','));
        let report = format!(
            r#"{{"name":"{name}","incarnation":"{name}","number":{number},{offer}"finished":[{finished}]}}"#
        );
        format!(r#"{{"wait_seconds":{wait_seconds},"takers":[{report}]}}"#)
    }

    /// Returns how many results the server has acknowledged with this reply.
    pub fn apply(&mut self, reply: &[u8]) -> u64 {
        let Reply { takers: [Orders { jobs, resync }] } = serde_json::from_slice(reply).unwrap();
        assert!(!resync, "the server has lost {}", self.name);
        self.finished.clear();
        for job in &jobs {
            write!(
                self.finished,
                r#"{{"lease":"{}","result":{{"exit_code":{},"run_seconds":0.001}}}},"#,
                job.lease,
                u8::from(self.has_failures && job.index % 100 == 0)
            )
            .unwrap();
        }
        std::mem::replace(&mut self.holds, jobs.len() as u64)
    }
}

/// Such a taker with a connection of its own.
pub struct Taker {
    http: Http,
    state: TakerState,
}

impl Taker {
    /// Returns once the server knows it.
    pub async fn join(address: SocketAddr, token: &str, name: String, slots: u64) -> Self {
        let mut taker = Self { http: Http::to(address, token).await, state: TakerState::new(name, slots) };
        taker.exchange(0).await;
        taker
    }

    pub async fn exchange(&mut self, wait_seconds: u32) -> u64 {
        assert_eq!(self.http.post("exchange", &self.state.report(wait_seconds)).await, 200);
        self.state.apply(&self.http.connection.body)
    }
}

/// Has four takers of 1,000 slots finish at least this many jobs, and leave.
pub fn finish_jobs(world: &World, jobs: u64) {
    end_jobs(world, jobs, false)
}

pub fn end_jobs(world: &World, jobs: u64, has_failures: bool) {
    let (left, token) = (Cell::new(jobs), world.access().token);
    let work = async |number| {
        let name = format!("{number}-{}", fastrand::u32(..));
        let mut taker = Taker::join(world.address, &token, name.clone(), 1000.min(jobs.div_ceil(4))).await;
        taker.state.has_failures = has_failures;
        while left.get() > 0 {
            let done = taker.exchange(0).await;
            left.set(left.get().saturating_sub(done));
            if done + taker.state.holds == 0 {
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            }
        }
        let leave = format!(
            r#"{{"takers":[{{"name":"{name}","incarnation":"{name}","number":{},"state":"leaving"}}]}}"#,
            taker.state.number + 1
        );
        assert_eq!(taker.http.post("exchange", &leave).await, 200);
    };
    block_on(futures_util::future::join_all((0..4).map(work)));
}
