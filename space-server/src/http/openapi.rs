//! Builds the OpenAPI document from the table of routes and the wire types.

use super::routes::{Payload, ROUTES, Right, Route};
use serde_json::{Map, Value, json};
use space_model::{job, spec, wire};
use utoipa::OpenApi;

#[derive(OpenApi)]
#[openapi(components(schemas(
    job::JobInfo,
    job::JobResult,
    spec::Goal,
    spec::JobSpec,
    wire::Account,
    wire::AuditPage,
    wire::BatchList,
    wire::Changed,
    wire::Checkpoint,
    wire::DataList,
    wire::Event,
    wire::Exchange,
    wire::ExchangeReply,
    wire::Failures,
    wire::History,
    wire::Session,
    wire::SignIn,
    wire::Timeline,
    wire::Trend,
    wire::Hashes,
    wire::Hints,
    wire::Ids,
    wire::JobList,
    wire::FolderCheck,
    wire::FolderSightings,
    wire::NewPilotToken,
    wire::NewToken,
    wire::Part,
    wire::Problem,
    wire::Quotas,
    wire::Received,
    wire::Rerun,
    wire::Results,
    wire::SpaceList,
    wire::StepList,
    wire::StoredFile,
    wire::TakerList,
    wire::TokenList,
    wire::Tuples,
    wire::UsageReport,
    wire::Why,
)))]
struct Schemas;

fn reference(name: &str) -> Value {
    json!({ "$ref": format!("#/components/schemas/{name}") })
}

/// The OpenAPI document of this version's REST interface.
pub fn openapi() -> Value {
    let mut schemas = json!(Schemas::openapi().components)["schemas"].take();
    schemas["Any"] = json!({});
    schemas["Count"] = json!({ "type": "integer", "minimum": 0 });
    schemas["Found"] = json!({ "description": "With max, the tuples. Without it, a job.", "anyOf": [reference("Tuples"), reference("Tuple")] });
    let mut job = schemas["JobSpec"].clone();
    job["properties"]["command"] = json!({ "description": "The executable and its arguments.", "type": "array", "items": { "type": "string" } });
    job["properties"]["inputs"] = json!({ "anyOf": [job["properties"]["inputs"], { "type": "object", "additionalProperties": { "type": "string" } }] });
    job["properties"]["outputs"]["items"] = json!({ "anyOf": [reference("Output"), { "type": "string" }] });
    let mut submission = job.clone();
    submission["description"] = json!("One job's description, or several under jobs.");
    submission["properties"]["jobs"] = json!({ "type": "array", "items": reference("SubmittedJob") });
    for key in super::batches::OWN_KEYS {
        submission["properties"][key] = schemas["Part"]["properties"][key].clone();
    }
    (schemas["SubmittedJob"], schemas["Submission"]) = (job, submission);
    schemas["Rerun"]["properties"]["changes"] = reference("SubmittedJob");
    let mut paths = json!({});
    for route in ROUTES {
        paths[route.full_path().replace("{*", "{")][route.method.as_str().to_lowercase()] = operation(route);
    }
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Jobspace", "version": env!("CARGO_PKG_VERSION"), "description": "The XML forms are in schemas/jobspace.xsd and schemas/job.xsd." },
        "security": [{ "token": [] }],
        "paths": paths,
        "components": { "schemas": schemas, "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } } },
    })
}

fn content(payload: Payload) -> Option<Value> {
    let text = json!({ "schema": { "type": "string" } });
    let named = |name| json!({ "schema": reference(name) });
    Some(match payload {
        Payload::Empty => return None,
        Payload::Xml => json!({ "application/xml": text }),
        Payload::Json(name) => json!({ "application/json": named(name) }),
        Payload::Either(name) => json!({ "application/xml": text, "application/json": named(name) }),
        Payload::Text(name) => json!({ "text/plain": text, "application/json": named(name) }),
        Payload::Bytes => json!({ "application/octet-stream": {} }),
        Payload::Events => json!({ "text/event-stream": text }),
        Payload::Media(kinds) => kinds.iter().map(|kind| (*kind, text.clone())).collect(),
    })
}

fn parameter(route: &Route, name: &str, place: &str) -> Value {
    let (kind, description) = match name {
        "space" => ("string", "The space's name."),
        "id" | "batch" => {
            ("string", "A batch (12), a job (12.7), a range (12.1-50), last, or a writer's own JobID.")
        }
        "lease" if place == "path" => ("string", "The lease's token."),
        "lease" if route.path != "~/take" => ("string", "The lease of the running job that the file is for."),
        "shared" => ("boolean", "Whether the space's users see and change each other's things."),
        "policy" => ("string", "fair, earliest-start or random."),
        "user" => ("string", "The user's name."),
        "since" => ("string", "How far back to start, such as 2d."),
        "lease" | "for" => ("string", "The lease's term, such as 90s."),
        "wait" => ("string", "How long to hold the reply, such as 30s."),
        "ttl" => ("string", "How long the tuples live, such as 1h."),
        "priority" => ("integer", "From -1000 to 1000; higher comes first."),
        "max_fails" => ("integer", "Once this many jobs have failed, the others end SKIPPED."),
        "max" => ("integer", "The most to return; a reply holds at most 1000."),
        "after" if route.method == "POST" && route.path == "~/batches" => {
            ("string", "IDs that all its jobs wait for, such as 12,13:always.")
        }
        "after_each" => ("string", "IDs whose jobs its own wait for, place by place."),
        "after" => ("string", "Continues behind this id or cursor."),
        "explain" => ("boolean", "Adds the headers Explain-Index and Explain-Examined."),
        "notable" => ("boolean", "Leaves out the jobs' changes of Status."),
        "latest" => ("boolean", "Gives the last events, and not the first."),
        "unfinished" => ("boolean", "Only those with jobs that are not DONE."),
        "search" => (
            "string",
            "A part of a job's id, name, step or NAME=VALUE, in any case. A page may be empty though more follow.",
        ),
        "proof" => ("string", "For the dashboard's links, in the place of the header Jobspace-Proof."),
        "file" => ("string", "The file's name."),
        "order" if route.path == "~/batches" => ("string", "oldest, or newest."),
        "taker" => ("string", "The jobs' ServerID."),
        "key" => ("string", "Submitting the same again under this key returns the same batch."),
        "name" => ("string", "The name."),
        "order" => ("string", "finishing, or index."),
        "data" => ("boolean", "Includes small outputs in JSON."),
        "status" => ("string", "WAITING, NEW, SUBMITTED or DONE."),
        "outcome" => ("string", "SUCCEEDED, FAILED, CANCELLED or SKIPPED."),
        "path" => ("string", "A path in the job's result."),
        "offset" if route.path.starts_with("~/jobs") => {
            ("integer", "The first byte to send. Beyond the end, the reply is empty.")
        }
        "length" => ("integer", "The most bytes to send."),
        "hash" => ("string", "The file's SHA-256."),
        "upload" => ("string", "A name of the sender's choice, under which the upload can resume."),
        "offset" => ("integer", "Where in the upload the body starts."),
        _ => ("string", "Makes the request safe to repeat for ten minutes."),
    };
    json!({ "name": name, "in": place, "required": place == "path", "description": description, "schema": { "type": kind } })
}

fn operation(route: &Route) -> Value {
    let path = route.full_path();
    let in_path = path
        .split('/')
        .filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'))
        .map(|name| parameter(route, name.trim_start_matches('*'), "path"));
    let key = (route.method != "GET").then(|| parameter(route, "Idempotency-Key", "header"));
    let parameters: Vec<Value> =
        in_path.chain(route.query.iter().map(|name| parameter(route, name, "query"))).chain(key).collect();
    let mut responses = Map::new();
    for status in route.statuses {
        let reason =
            axum::http::StatusCode::from_u16(*status).ok().and_then(|status| status.canonical_reason());
        let mut response = json!({ "description": reason });
        if let Some(content) = content(route.reply).filter(|_| *status != 204) {
            response["content"] = content;
        }
        responses.insert(status.to_string(), response);
    }
    responses.insert("default".into(), json!({ "description": "A refusal", "content": { "application/problem+json": { "schema": reference("Problem") } } }));
    let mut operation = json!({ "summary": route.summary, "parameters": parameters, "responses": responses });
    if let Some(content) = content(route.body) {
        operation["requestBody"] = json!({ "content": content });
    }
    if route.right == Right::Public {
        operation["security"] = json!([]);
    }
    operation
}
