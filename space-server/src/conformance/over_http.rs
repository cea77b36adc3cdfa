//! Drives a real server through its REST interface.

use super::{Answer, Ask, Handle, Subject};
use crate::{Config, Server};
use reqwest::{Method, RequestBuilder, Response};
use serde::de::DeserializeOwned;
use space_model::wire::{Event, Explanation, Hints, Ids, Problem, SpaceInfo, Tuples};
use std::time::Duration;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

pub struct OverHttp {
    /// Dropping the runtime ends the server without a graceful shutdown.
    server: Option<(Runtime, String, String)>,
    runtime: Runtime,
    http: reqwest::Client,
    requests: Vec<JoinHandle<Answer>>,
    watchers: Vec<(Response, String)>,
    folder: tempfile::TempDir,
    /// The URL of a database, and its server.
    database: Option<(String, std::sync::Arc<test_support::postgres::Postgres>)>,
    /// The server that owns the space, if requests go to another.
    owner: Option<Runtime>,
    pub thresholds: std::sync::Arc<space_store::Thresholds>,
}

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

async fn json<T: DeserializeOwned>(response: Response) -> T {
    serde_json::from_slice(&response.bytes().await.unwrap()).unwrap()
}

impl OverHttp {
    pub fn new() -> Self {
        Self::on(None)
    }

    pub fn forwarded() -> Self {
        let server = test_support::postgres::Postgres::shared();
        Self::on(Some((server.new_database(), server)))
    }

    /// Retries the start, because the previous server's thread releases the store a moment after its runtime is dropped.
    fn start_server(&self, name: &str) -> (Runtime, String, String) {
        let (mut config, runtime) = (Config::new(self.folder.path().join(name)), runtime());
        config.listen.set_port(0);
        config.thresholds = Some(self.thresholds.clone());
        // A watcher that a test leaves unread must not be cut off on a slow machine.
        config.stall = Duration::from_secs(3600);
        config.files = Some(self.folder.path().join("files"));
        config.store = self.database.as_ref().map(|(url, _)| url.clone());
        config.secret_file = config.store.as_ref().map(|_| self.folder.path().join("secret"));
        let attempts = std::iter::repeat_with(|| {
            runtime
                .block_on(Server::start(config.clone()))
                .inspect_err(|_| std::thread::sleep(Duration::from_millis(10)))
        });
        let server = attempts.take(3000).find_map(Result::ok).expect("a server");
        let (url, token) = (server.url().into(), server.token().into());
        runtime.spawn(server.serve(std::future::pending()));
        (runtime, url, token)
    }

    fn on(database: Option<(String, std::sync::Arc<test_support::postgres::Postgres>)>) -> Self {
        let http = reqwest::Client::builder().no_proxy().tls_built_in_root_certs(false).build().unwrap();
        let mut subject = Self {
            server: None,
            runtime: runtime(),
            http,
            requests: Vec::new(),
            watchers: Vec::new(),
            folder: tempfile::tempdir().unwrap(),
            database,
            owner: None,
            thresholds: space_store::Thresholds::new(1, 1).into(),
        };
        subject.restart();
        subject
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.thresholds.adapt();
        let (_, url, token) = self.server.as_ref().unwrap();
        self.http
            .request(method, format!("{url}/v1/spaces/main{path}"))
            .bearer_auth(token)
            .header("accept", "application/json")
    }

    fn send(&self, request: RequestBuilder) -> Response {
        self.runtime.block_on(async { request.send().await.unwrap() })
    }
}

async fn answer(verb: &str, response: Response) -> Answer {
    let header = |name| response.headers().get(name).map_or("", |value| value.to_str().unwrap());
    let indexes =
        header("explain-index").split(", ").filter(|path| path.starts_with('/')).map(String::from).collect();
    let mut answer = Answer {
        explanation: Explanation { indexes, examined: header("explain-examined").parse().unwrap_or(0) },
        ..Answer::default()
    };
    match (response.status().as_u16(), verb) {
        (204, _) => {}
        (400.., _) => answer.refused = Some(json::<Problem>(response).await.status),
        (_, "count") => answer.count = json(response).await,
        (_, "read" | "take") => answer.tuples = json::<Tuples>(response).await.tuples,
        _ => answer.ids = json::<Ids>(response).await.ids,
    }
    answer
}

impl Subject for OverHttp {
    /// Each request takes two of the roughly thousand file descriptors that a process may have.
    fn crowd(&self) -> usize {
        100
    }

    fn start(&mut self, mut ask: Ask) -> Handle {
        if matches!(ask.verb, "read" | "take") && ask.get("max").is_none() {
            ask = ask.with("max", 1);
        }
        if matches!(ask.verb, "read" | "take" | "count") {
            ask = ask.with("explain", true);
        }
        let path = ask
            .lease
            .as_ref()
            .map_or(format!("/{}", ask.verb), |lease| format!("/leases/{lease}/{}", ask.verb));
        let request = self.request(Method::POST, &path).query(&ask.parameters).body(ask.body);
        let request =
            ask.key.into_iter().fold(request, |request, key| request.header("idempotency-key", key));
        self.requests
            .push(self.runtime.spawn(async move { answer(ask.verb, request.send().await.unwrap()).await }));
        self.requests.len() - 1
    }

    fn finish(&mut self, request: Handle) -> Answer {
        self.runtime.block_on(&mut self.requests[request]).unwrap()
    }

    fn hang_up(&mut self, request: Handle) {
        self.requests[request].abort();
    }

    fn info(&mut self) -> SpaceInfo {
        self.runtime.block_on(json(self.send(self.request(Method::GET, ""))))
    }

    fn set_hints(&mut self, hints: Hints) {
        let each = |kind, paths: Vec<String>| {
            paths.iter().map(|path| format!("<{kind} path='{path}'/>")).collect::<String>()
        };
        let body =
            format!("<Space>{}{}</Space>", each("Partition", hints.partitions), each("Index", hints.indexes));
        assert_eq!(self.send(self.request(Method::PUT, "").body(body)).status(), 200);
    }

    fn watch(&mut self, template: &str, after: Option<u64>) -> Handle {
        let response = self
            .send(self.request(Method::POST, "/watch").query(&[("after", after)]).body(template.to_owned()));
        self.watchers.push((response, String::new()));
        self.watchers.len() - 1
    }

    fn event(&mut self, watcher: Handle) -> Result<Event, u16> {
        let (response, unread) = &mut self.watchers[watcher];
        if !response.status().is_success() {
            return Err(response.status().as_u16());
        }
        loop {
            let Some(end) = unread.find("\n\n") else {
                let piece = self.runtime.block_on(async {
                    tokio::time::timeout(Duration::from_secs(60), response.chunk()).await
                });
                unread.push_str(&String::from_utf8_lossy(&piece.unwrap().unwrap().unwrap()));
                continue;
            };
            let message: String = unread.drain(..end + 2).collect();
            match message.split_once("data: ") {
                Some(("event: error\n", data)) => {
                    return Err(serde_json::from_str::<Problem>(data).unwrap().status);
                }
                Some((_, data)) => return Ok(serde_json::from_str(data).unwrap()),
                None => {}
            }
        }
    }

    fn pass(&mut self, time: Duration) {
        std::thread::sleep(time);
    }

    fn restart(&mut self) {
        (self.server, self.owner) = (None, None);
        self.server = Some(self.start_server("first"));
        if self.database.is_some() {
            // Once the first server has answered for the space it owns it, so the second has to forward.
            while !self.send(self.request(Method::GET, "")).status().is_success() {}
            self.owner = self.server.replace(self.start_server("second")).map(|(runtime, ..)| runtime);
        }
    }
}
