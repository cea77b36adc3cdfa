//! Real replies of every route, against the OpenAPI document and the XML schemas.

use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::HeaderMap;
use serde_json::{Value, json};
use space_model::limits;
use std::collections::BTreeSet;
use test_support::world::{REPOSITORY, Ran, World};

const SPACE: &str = "/v1/spaces/{space}";

/// Makes requests, and checks each reply against the OpenAPI document.
struct Tour {
    world: World,
    http: Client,
    document: Value,
    compiler: boon::Compiler,
    schemas: boon::Schemas,
    accept: &'static str,
    visited: BTreeSet<(String, String)>,
    xml_replies: Vec<String>,
}

struct Reply {
    headers: HeaderMap,
    text: String,
}

impl Tour {
    fn new(accept: &'static str) -> Self {
        let (document, mut compiler) = (space_server::openapi(), boon::Compiler::new());
        compiler.add_resource("urn:openapi", document.clone()).unwrap();
        let http = Client::builder().no_proxy().tls_built_in_root_certs(false).build().unwrap();
        Self {
            world: World::new(),
            http,
            document,
            compiler,
            schemas: boon::Schemas::new(),
            accept,
            visited: BTreeSet::new(),
            xml_replies: Vec::new(),
        }
    }

    fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let url = format!("{}{}", self.world.access().url, path.replacen('~', "/v1/spaces/main", 1));
        self.http.request(method.parse().unwrap(), url).header("accept", self.accept)
    }

    fn validate(&mut self, content: &Value, text: &str) {
        let location = format!("urn:openapi{}", content["schema"]["$ref"].as_str().unwrap());
        let schema = self.compiler.compile(&location, &mut self.schemas).unwrap();
        self.schemas
            .validate(&serde_json::from_str(text).unwrap(), schema)
            .unwrap_or_else(|error| panic!("{text}: {error:#}"));
    }

    /// `route` is a method and a path, with the values of its parameters in braces.
    fn call(&mut self, route: &str, body: &str, status: u16) -> Reply {
        let (method, path) = route.split_once(' ').unwrap();
        let wanted: Vec<String> =
            path.split('?').next().unwrap().replacen('~', SPACE, 1).split('/').map(String::from).collect();
        let same = |part: &str, wanted: &String| {
            if wanted.starts_with('{') { part.starts_with('{') } else { part == wanted }
        };
        let mut templates = self.document["paths"].as_object().unwrap().keys();
        let template = templates
            .find(|template| {
                template.split('/').count() == wanted.len()
                    && template.split('/').zip(&wanted).all(|(part, wanted)| same(part, wanted))
            })
            .unwrap()
            .clone();
        let operation = self.document["paths"][&template][method.to_lowercase()].clone();
        self.visited.insert((template, method.to_lowercase()));

        let is_json = body.starts_with('{');
        if is_json && status < 400 {
            self.validate(&operation["requestBody"]["content"]["application/json"], body);
        }
        let request =
            self.request(method, &path.replace(['{', '}'], "")).bearer_auth(self.world.access().token);
        let response = request
            .header(
                "content-type",
                if is_json { "application/json" } else { "application/x-www-form-urlencoded" },
            )
            .body(body.to_owned())
            .send()
            .unwrap();
        let (actual, headers) = (response.status().as_u16(), response.headers().clone());
        let kind = headers
            .get("content-type")
            .map(|kind| kind.to_str().unwrap().split(';').next().unwrap().to_owned());
        let text = if kind.as_deref() == Some("text/event-stream") {
            String::new()
        } else {
            response.text().unwrap()
        };
        assert_eq!(actual, status, "{route}: {text}");
        let described =
            &operation["responses"][if status < 400 { status.to_string() } else { "default".into() }];
        assert!(
            described.is_object() && kind.as_ref().is_none_or(|kind| described["content"][kind].is_object()),
            "{route}: {kind:?} is not described"
        );
        match kind {
            Some(kind) if kind.ends_with("json") => self.validate(&described["content"][kind], &text),
            Some(kind) if kind.ends_with("xml") && !text.starts_with("<mine") => {
                self.xml_replies.push(text.clone())
            }
            _ => {}
        }
        Reply { headers, text }
    }

    fn lease(&mut self, template: &str) -> String {
        format!(
            "~/leases/{{{}}}",
            self.call("POST ~/take?lease=1h", template, 200).headers["lease"].to_str().unwrap()
        )
    }

    fn tuples(&mut self) {
        self.call("GET /healthz", "", 200);
        self.call("GET /readyz", "", 200);
        self.call("GET /openapi.json", "", 200);
        self.call("PUT /v1/spaces/{other}", "", 201);
        self.call("DELETE /v1/spaces/{other}", "", 204);
        self.call("PUT ~", "<Space><Partition path='/mine'/><Index path='/mine/@id'/></Space>", 200);
        self.call(
            "POST ~/write?ttl=1h&priority=2",
            "<Tuples xmlns='urn:jobspace:1'><mine xmlns=''>a</mine><mine xmlns='u'/></Tuples>",
            201,
        );
        assert_eq!(self.call("POST ~/read", "", 200).headers["tuple-id"], "1p2");
        self.call("POST ~/read?max=5&explain", "<mine/>", 200);
        self.call("POST ~/read?wait=10ms", "<none/>", 204);
        assert_eq!(self.call("POST ~/count", "", 200).text, "2\n");
        self.call("POST ~/watch?after=0", "", 200);
        for route in ["GET ~", "GET /v1/spaces"] {
            self.call(route, "", 200);
        }
        let lease = self.lease("<mine/>");
        self.call(&format!("POST {lease}/renew?for=2h"), "", 204);
        self.call(&format!("POST {lease}/release"), "", 204);
        self.call(&format!("POST {lease}/complete"), "", 409);
    }

    fn files(&mut self) -> String {
        self.call("PUT ~/uploads/{u}", "one ", 200);
        assert!(self.call("GET ~/uploads/{u}", "", 200).text.contains('4'));
        self.call("POST ~/files?upload=u&offset=9", "two", 409);
        let stored = self.call("POST ~/files?upload=u&offset=4", "two", 201).text;
        let hash =
            stored.split(|c: char| !c.is_ascii_hexdigit()).find(|word| word.len() == 64).unwrap().to_owned();
        assert_eq!(self.call(&format!("GET ~/files/{{{hash}}}"), "", 200).text, "one two");
        self.call("POST ~/missing-files", &json!({ "hashes": [hash] }).to_string(), 200);
        self.call("PUT ~/data/{d}", &json!({ "source": hash, "size": 7 }).to_string(), 204);
        for route in ["GET ~/data", "GET ~/data/{d}"] {
            self.call(route, "", 200);
        }
        self.call("PUT ~/data/{other}", &json!({ "source": hash }).to_string(), 204);
        self.call("DELETE ~/data/{d}", "", 204);
        hash
    }

    fn jobs(&mut self, hash: &str) {
        let date = space_model::xml::Document::read(
            &std::fs::read(format!("{REPOSITORY}/examples/date.jsdl")).unwrap(),
        )
        .unwrap();
        self.call(
            "POST ~/batches?key=k",
            &json!({ "command": ["wc", "in.txt"], "inputs": { "in.txt": hash }, "outputs": ["*.log"] })
                .to_string(),
            201,
        );
        self.call(
            "POST ~/batches",
            &format!("<Batch xmlns='urn:jobspace:1' name='n'>{0}{0}</Batch>", date.text()),
            201,
        );
        self.call("POST ~/batches", date.text(), 201);
        self.call("POST ~/parts", r#"{"pages": [{"jobs": [{"executable": "x"}]}]}"#, 202);
        self.call("DELETE ~/parts/{4}", "", 204);
        for route in ["GET ~/batches/{1}?wait=10ms", "GET ~/jobs/{1.1}?wait=10ms"] {
            self.call(route, "", 202);
        }
        self.call("GET ~/batches/{2}/why", "", 200);
        let steps = format!(
            "<Step name='a'>{0}</Step><Step name='b'><AfterEach step='a' on='failure'/>{0}</Step>",
            date.text()
        );
        let choice = "<Step name='c'><FirstOf step='a'/><FirstOf step='b'/></Step>";
        self.call(
            "POST ~/batches?after=3:always",
            &format!("<Workflow xmlns='urn:jobspace:1'>{steps}{choice}</Workflow>"),
            201,
        );
        self.call("GET ~/batches/{5}/steps", "", 200);
        self.call(
            "POST ~/summaries",
            r#"{"application": "Date", "finished_since": "2020-01-01T00:00:00Z"}"#,
            200,
        );
        self.call("POST ~/batches/{5}/cancel", "", 200);

        let lease = self.lease("<Job><Status>NEW</Status></Job>");
        self.call(
            &format!("PUT {lease}/checkpoint"),
            &json!({ "files": { "state": { "hash": hash, "size": 1 } } }).to_string(),
            204,
        );
        for name in ["stdout", "stderr", "files/{a.log}"] {
            self.call(&format!("PUT {lease}/{name}"), &"0123456789".repeat(name.len() * 100), 204);
        }
        self.call(&format!("POST {lease}/complete"), r#"{"exit_code":0}"#, 200);
        for route in ["GET ~/jobs/{1.1}/stdout", "GET ~/jobs/{1.1}/stderr", "GET ~/jobs/{1.1}/files/{a.log}"]
        {
            self.call(route, "", 200);
        }
        for path in ["~/jobs/1.1/stdout", "~/jobs/1.1/files/a.log"] {
            let response = self
                .request("GET", path)
                .bearer_auth(self.world.access().token)
                .header("range", "bytes=12-14")
                .send()
                .unwrap();
            assert_eq!((response.status().as_u16(), response.text().unwrap().as_str()), (206, "234"));
        }
        let report = json!({ "name": "t", "incarnation": "i", "number": 1, "holding": [], "offer": { "resources": { "cpus": 1 }, "applications": { "Date": null }, "tags": ["a"] } });
        assert!(
            self.call("POST ~/exchange", &json!({ "takers": [report] }).to_string(), 200)
                .text
                .contains("\"2.1\"")
        );
        self.call("POST ~/batches/{3}/goal", r#"{"deadline": "0s", "budget": 2}"#, 200);
        self.call("POST ~/batches?name=more&max_running=2", r#"{"open": true, "jobs": []}"#, 201);
        self.call("POST ~/batches/{more}/jobs?key=a", r#"{"command": ["x"], "reuse": true}"#, 200);
        self.call("GET ~/batches/{more}?wait=10ms", "", 202);
        self.call("POST ~/batches/{more}/close", r#"{"failure": "broken"}"#, 200);
        let routes = [
            "GET ~/batches/{3}",
            "GET ~/usage",
            "GET ~/takers",
            "POST ~/takers/{t}/drain",
            "POST ~/takers/{t}/stop",
            "POST ~/jobs/{2.1}/cancel",
            "POST ~/batches/{3}/cancel",
            "GET ~/batches?max=2",
            "GET ~/batches/{last}",
            "GET ~/jobs?max=3",
        ];
        for route in routes {
            self.call(route, "", 200);
        }
        for route in [
            "GET ~/jobs/{1.1}?data=true",
            "GET ~/batches/{1}/results",
            "POST ~/batches/{1}/source",
            "POST ~/read?max=9",
            "GET ~/jobs/{1.1}/spec",
            "GET /v1/backup",
            "GET ~/events",
            "GET ~/trend?since=1h",
            "GET ~/batches/{1}/failures",
            "GET ~/batches/{1}/timeline",
            "GET ~/batches/{1}/report",
            "GET /metrics",
            "GET /",
            "GET /web/{main.js}",
        ] {
            self.call(route, "", 200);
        }
        for jobs in ["~/jobs/{2.1}", "~/batches/{3}"] {
            self.call(&format!("POST {jobs}/retry"), r#"{"cancelled": true, "changes": {"cpus": 2}}"#, 200);
            self.call(&format!("DELETE {jobs}"), "", 409);
            for verb in ["hold", "release", "cancel", "retry"] {
                let changed = self.call(&format!("POST {jobs}/{verb}"), "", 200).text;
                assert_eq!(
                    changed.contains(":0") || changed.contains("\"0\""),
                    verb == "retry",
                    "{verb}: {changed}"
                );
            }
            self.call(&format!("DELETE {jobs}"), "", 200);
        }
    }

    fn services(&mut self) {
        let service = json!({ "name": "fit", "signature": "s", "inputs": [{ "name": "n", "type": "int", "default": 1 }] });
        let report = json!({ "name": "s", "incarnation": "s", "number": 1, "holding": [], "offer": { "services": [service], "remedies": ["clean"] }, "sensors": { "load": 1, "x": null }, "remedies": [{ "number": 1, "name": "clean" }] });
        self.call("POST ~/exchange", &json!({ "takers": [report] }).to_string(), 200);
        self.call("POST ~/services/{fit}/call?wait=10ms", "{}", 202);
        self.call("POST ~/services/{fit}/batches", r#"{"sweep": {"n": [1, 2]}}"#, 201);
        for route in
            ["services", "services/{fit}/openapi.json", "batches/{last}/descriptions", "batches/{1}/archive"]
        {
            self.call(&format!("GET ~/{route}"), "", 200);
        }
        self.call("POST ~/batches?max_running=1", r#"{"command": ["x"]}"#, 201);
        self.call("GET ~/batches/{last}/descriptions", "", 400);
    }

    fn health(&mut self) {
        self.call("GET ~/takers/{s}/sensors", "", 200);
        self.call("POST ~/takers/{s}/remedies", r#"{"name": "clean"}"#, 200);
        self.call("GET ~/incidents", "", 200);
        self.call("POST ~/quotes", r#"{"groups": []}"#, 200);
        self.call("POST ~/wanted-files", r#"{"hashes": []}"#, 200);
    }

    fn users(&mut self) {
        let token = r#"{"name": "ann", "roles": {"*": "user"}, "expires_seconds": 60}"#;
        self.call("POST /v1/tokens", token, 201);
        self.call("PUT /v1/quotas/{ann}", r#"{"queued": 5}"#, 204);
        for route in ["GET /v1/tokens", "GET /v1/quotas", "GET /v1/audit?max=3", "GET ~/account?user=ann"] {
            self.call(route, "", 200);
        }
        self.call("POST ~/pilot-tokens", r#"{"expires_seconds": 60}"#, 201);
        self.call("PUT ~/limits/{matlab}", r#"{"amount": 2.5}"#, 204);
        self.call("GET ~/limits", "", 200);
        self.call("DELETE ~/limits/{matlab}", "", 204);
        self.call("POST ~/folder-checks", r#"{"folders": {"/venv": "0"}}"#, 200);
        let code = self.call("POST /v1/sign-ins", "", 201).text;
        self.call("POST /v1/session", &code, 201);
        self.call("DELETE /v1/session", "", 204);
        self.call("DELETE /v1/tokens/{ann}", "", 204);
        self.call("POST /v1/admin-token", "", 201);
    }

    fn everything(accept: &'static str) -> Self {
        let mut tour = Self::new(accept);
        tour.tuples();
        let hash = tour.files();
        tour.jobs(&hash);
        tour.services();
        tour.health();
        tour.users();
        tour
    }
}

pub fn operations(document: &Value) -> BTreeSet<(String, String)> {
    let paths = document["paths"].as_object().unwrap().iter();
    paths
        .flat_map(|(path, methods)| {
            methods.as_object().unwrap().keys().map(|method| (path.clone(), method.clone()))
        })
        .collect()
}

#[test]
fn every_route_answers_as_the_openapi_document_says() {
    for accept in ["application/json", "*/*"] {
        let tour = Tour::everything(accept);
        assert_eq!(tour.visited, operations(&tour.document));
    }
}

#[test]
fn the_published_openapi_document_is_current() {
    let (path, current) =
        (format!("{REPOSITORY}/schemas/openapi.json"), format!("{:#}\n", space_server::openapi()));
    if std::env::var_os("UPDATE_SCHEMAS").is_some() {
        std::fs::write(&path, &current).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == current, "run UPDATE_SCHEMAS=1 cargo test");
}

#[test]
#[ignore = "needs xmllint"]
fn xml_replies_are_valid() {
    let tour = Tour::everything("*/*");
    assert!(tour.xml_replies.len() > 20);
    for (number, reply) in tour.xml_replies.iter().enumerate() {
        tour.world.write(&format!("replies/{number}"), reply);
    }
    tour.world
        .sh(&format!("xmllint --nonet --noout --schema {REPOSITORY}/schemas/jobspace.xsd replies/*"))
        .ok();
}

#[test]
#[ignore = "needs Schemathesis"]
fn generated_requests_cause_no_server_error() {
    let world = World::new();
    world.sh("space run --local -- true; echo x >x; space data put d x; space submit --range 1-9 --input x -- true").ok();
    // Left alone, it would hardly hit on a space or a batch that exists, and would wait for hours.
    let fixed = "'path.space' = 'main'\n'query.wait' = '1ms'";
    for (token, parameters, phases) in [
        (world.enrol("ann", "--role user"), fixed.into(), "fuzzing"),
        (
            world.access().token,
            format!("{fixed}\n'path.id' = '1'\n'path.user' = 'bob'"),
            "examples,coverage,fuzzing",
        ),
    ] {
        world.write(
            "schemathesis.toml",
            format!("headers.Authorization = 'Bearer {token}'\n[parameters]\n{parameters}"),
        );
        let options = format!("--checks not_a_server_error --seed 7 --max-examples 10 --phases {phases}");
        // One reply never ends, and after the other requests nothing would be left to try.
        let left_out = "--exclude-name 'POST /v1/spaces/{space}/watch' --exclude-name 'DELETE /v1/spaces/{space}' \
            --exclude-name 'POST /v1/admin-token'";
        let mut command = world.command("sh");
        command.env("PATH", std::env::var_os("PATH").unwrap()).arg("-c");
        command.arg(format!("schemathesis run {}/openapi.json {options} {left_out}", world.access().url));
        Ran::of(&mut command, b"").ok();
    }
    assert!(!world.read("server.log").contains("panicked"), "{}", world.read("server.log"));
}

#[test]
fn bad_requests_are_refused_by_name() {
    let mut tour = Tour::new("*/*");
    let many = |count| format!("<Tuples xmlns='urn:jobspace:1'>{}</Tuples>", "<a/>".repeat(count));
    let hints = (0..=limits::HINTS).map(|n| format!("<Index path='/a{n}'/>")).collect::<String>();
    let cases = [
        ("POST ~/write", "<a>\n<b></a>".into(), 400, "line 2, column 4"),
        (
            "POST ~/write",
            "<!DOCTYPE a [<!ENTITY e SYSTEM 'file:///etc/passwd'>]><a>&e;</a>".into(),
            400,
            "DOCTYPE",
        ),
        ("POST ~/write", "<a>".repeat(100_000), 400, "depth limit"),
        ("POST ~/write", many(limits::TUPLES_PER_WRITE + 1), 400, "limit of 10000"),
        ("POST ~/write?priority=1001", "<a/>".into(), 400, "priority"),
        ("POST ~/read", format!("<a>{}</a>", "<b/>".repeat(limits::TEMPLATE_PARTS)), 400, "limit is 256"),
        ("POST ~/read", " ".repeat(limits::TEMPLATE_BYTES + 1), 413, "limit of 64K"),
        ("POST ~/read?wait=30", String::new(), 400, "unit"),
        ("POST ~/read?wiat=1s", String::new(), 400, "wiat"),
        ("PUT ~", format!("<Space>{hints}</Space>"), 400, "16 hints"),
        ("POST ~/batches", r#"{"command": ["x"], "memory": "500M"}"#.into(), 400, "at memory: invalid type"),
        ("POST ~/batches", r#"{"jobs": [{"command": ["x", 1]}]}"#.into(), 400, "at jobs[0].command[1]:"),
        ("POST ~/batches", r#"{"comand": ["x"]}"#.into(), 400, "comand"),
        ("POST ~/batches", r#"{"command": ["x"], "outputs": ["../x"]}"#.into(), 400, "inside"),
        ("POST /v1/spaces/{none}/write", "<a/>".into(), 404, "no space"),
    ];
    for (route, body, status, words) in cases {
        let reply = tour.call(route, &body, status);
        assert!(reply.text.contains(words), "{route}: {}", reply.text);
    }
    tour.call("POST ~/write", &many(limits::TUPLES_PER_WRITE), 201);
    assert_eq!(tour.call("POST ~/count", "", 200).text, "10000\n");
}

#[test]
fn a_repeated_request_undoes_nothing_that_came_after_it() {
    let tour = Tour::new("application/json");
    let send = |method, key: &str, body: &'static str| {
        let request = tour.request(method, "/v1/spaces/s").bearer_auth(tour.world.access().token);
        let response = request.header("idempotency-key", key).body(body).send().unwrap();
        assert!(response.status().is_success(), "{method} {key}");
        response.text().unwrap()
    };
    let (first, second) = ("<Space><Index path='/first'/></Space>", "<Space><Index path='/second'/></Space>");
    for (method, key, body) in [
        ("PUT", "", ""),
        ("DELETE", "d", ""),
        ("PUT", "a", first),
        ("PUT", "", second),
        ("PUT", "a", first),
        ("DELETE", "d", ""),
    ] {
        send(method, key, body);
    }
    assert!(send("GET", "", "").contains("/second"));
}
