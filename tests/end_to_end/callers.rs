//! Somebody who speaks plain HTTP with a token of their own.

use reqwest::blocking::{Client, RequestBuilder, Response};
use serde_json::{Value, json};
use test_support::world::World;

pub const NEW_JOB: &str = "<Job><Status>NEW</Status></Job>";

#[derive(Clone)]
pub struct Caller {
    http: Client,
    url: String,
    pub token: Option<String>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub text: String,
    pub retry_after: Option<u64>,
}

impl Answer {
    pub fn of(response: Response) -> Self {
        let retry_after =
            response.headers().get("retry-after").map(|value| value.to_str().unwrap().parse().unwrap());
        Self { status: response.status().as_u16(), retry_after, text: response.text().unwrap() }
    }

    /// Asserts the status, and that the body has these words.
    #[track_caller]
    pub fn is(self, status: u16, words: &str) -> Self {
        assert!(
            self.status == status && self.text.contains(words),
            "expected {status} and {words:?}: {self:?}"
        );
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        assert!(self.status < 300, "{self:?}");
        serde_json::from_str(&self.text).unwrap()
    }
}

impl Caller {
    pub fn with(world: &World, token: Option<String>) -> Self {
        let http = Client::builder()
            .no_proxy()
            .tls_built_in_root_certs(false)
            .timeout(std::time::Duration::from_secs(120));
        Self { http: http.build().unwrap(), url: world.access().url, token }
    }

    pub fn admin(world: &World) -> Self {
        Self::with(world, Some(world.access().token))
    }

    pub fn new(world: &World, name: &str, role: &str) -> Self {
        Self::with(world, Some(world.enrol(name, &format!("--role {role}"))))
    }

    /// `route` is a method and a path, in which `~` stands for the space `main`.
    pub fn request(&self, route: &str, body: impl ToString) -> RequestBuilder {
        let ((method, path), body) = (route.split_once(' ').unwrap(), body.to_string());
        let url = format!("{}{}", self.url, path.replacen('~', "/v1/spaces/main", 1));
        let kind = if body.starts_with('{') { "application/json" } else { "application/xml" };
        let request = self.http.request(method.parse().unwrap(), url).header("content-type", kind);
        self.token
            .iter()
            .fold(request.header("accept", "application/json").body(body), RequestBuilder::bearer_auth)
    }

    pub fn ask(&self, route: &str, body: impl ToString) -> Answer {
        Answer::of(self.request(route, body).send().unwrap())
    }

    pub fn store(&self, text: &str) -> String {
        self.ask("POST ~/files", text).json()["hash"].as_str().unwrap().into()
    }

    pub fn submit(&self, spec: Value) -> u64 {
        self.ask("POST ~/batches", spec).json()["batch"].as_u64().unwrap()
    }

    /// Takes the best match, and returns its lease.
    pub fn lease(&self, template: &str) -> String {
        let response = self.request("POST ~/take?lease=1h", template).send().unwrap();
        assert_eq!(response.status(), 200);
        response.headers()["lease"].to_str().unwrap().into()
    }

    /// The first report of a taker with this offer.
    pub fn join(&self, name: &str, offer: Value) -> Answer {
        let report = json!({ "name": name, "incarnation": name, "number": 1, "holding": [], "offer": offer });
        self.ask("POST ~/exchange", json!({ "takers": [report] }))
    }

    /// What of their quota they have used.
    pub fn usage(&self, what: &str) -> u64 {
        self.ask("GET ~/account", "").json()["usage"][what].as_u64().unwrap()
    }
}

/// `.ci/run` creates these.
pub const ACCOUNTS: &str = "[accounts]\nann = 'jobspace-a'\nbob = 'jobspace-b'";

/// Starts the taker `t` with the role taker and this site file.
pub fn taker_for_many(world: &World, site: &str) -> test_support::world::Process {
    world.enrol("site", "--role taker");
    world.taker("t", &["--access", "site.toml", "--config", &world.write("t.site", site)])
}
