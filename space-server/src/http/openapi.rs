//! Builds the OpenAPI document from the table of routes and the wire types.

use super::json::OWN_KEYS;
use super::parameters::{BATCH_CREATED, IDEMPOTENCY, IN_PATHS, Parameter};
use super::route::{Payload, Route, Schema, Schemas, schema};
use super::routes::ROUTES;
use super::service_document::reference;
use crate::service::Right;
use serde_json::{Map, Value, json};
use space_model::wire;
use std::collections::BTreeMap;

/// The OpenAPI document of this version's REST interface.
pub fn openapi() -> Value {
    let (mut paths, mut schemas) = (json!({}), Schemas::new());
    for route in ROUTES {
        paths[route.full_path().replace("{*", "{")][route.method.as_str().to_lowercase()] =
            operation(route, &mut schemas);
    }
    // No route has these as its whole body.
    for add in [schema::<wire::Event>, schema::<wire::Problem>, schema::<wire::Tuples>] {
        add(&mut schemas);
    }
    let mut schemas = json!(BTreeMap::from_iter(schemas));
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
    for key in OWN_KEYS {
        submission["properties"][key] = schemas["Part"]["properties"][key].clone();
    }
    (schemas["SubmittedJob"], schemas["Submission"]) = (job, submission);
    schemas["Rerun"]["properties"]["changes"] = reference("SubmittedJob");
    json!({
        "openapi": "3.1.0",
        "info": { "title": "Jobspace", "version": env!("CARGO_PKG_VERSION"), "description": "The XML forms are in schemas/jobspace.xsd and schemas/job.xsd." },
        "security": [{ "token": [] }],
        "paths": paths,
        "components": { "schemas": schemas, "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } } },
    })
}

fn content(payload: Payload, schemas: &mut Schemas) -> Option<Value> {
    let text = json!({ "schema": { "type": "string" } });
    let mut named = |add: Schema| json!({ "schema": reference(&add(schemas)) });
    Some(match payload {
        Payload::Empty => return None,
        Payload::Xml => json!({ "application/xml": text }),
        Payload::Json(schema) => json!({ "application/json": named(schema) }),
        Payload::Either(schema) => json!({ "application/xml": text, "application/json": named(schema) }),
        Payload::Text(schema) => json!({ "text/plain": text, "application/json": named(schema) }),
        Payload::Bytes => json!({ "application/octet-stream": {} }),
        Payload::Events => json!({ "text/event-stream": text }),
        Payload::Media(kinds) => kinds.iter().map(|kind| (*kind, text.clone())).collect(),
    })
}

fn parameter(Parameter { name, kind, description }: Parameter, place: &str) -> Value {
    json!({ "name": name, "in": place, "required": place == "path", "description": description, "schema": { "type": kind } })
}

fn operation(route: &Route, schemas: &mut Schemas) -> Value {
    let path = route.full_path();
    let in_path = path
        .split('/')
        .filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'))
        .filter_map(|name| IN_PATHS.into_iter().find(|known| known.name == name.trim_start_matches('*')))
        .map(|known| parameter(known, "path"));
    let key = (route.method != "GET").then(|| parameter(IDEMPOTENCY, "header"));
    let changes_jobs =
        route.method != "GET" && ["/batches/{id}", "/jobs/{id}"].iter().any(|part| path.contains(part));
    let created = (changes_jobs && !path.ends_with("/source")).then(|| parameter(BATCH_CREATED, "header"));
    let in_query = route.query.iter().map(|known| parameter(*known, "query"));
    let parameters: Vec<Value> = in_path.chain(in_query).chain(key).chain(created).collect();
    let mut responses = Map::new();
    for status in route.statuses {
        let reason =
            axum::http::StatusCode::from_u16(*status).ok().and_then(|status| status.canonical_reason());
        let mut response = json!({ "description": reason });
        if let Some(content) = content(route.reply, schemas).filter(|_| *status != 204) {
            response["content"] = content;
        }
        responses.insert(status.to_string(), response);
    }
    responses.insert("default".into(), json!({ "description": "A refusal", "content": { "application/problem+json": { "schema": reference("Problem") } } }));
    let mut operation = json!({ "summary": route.summary, "parameters": parameters, "responses": responses });
    if let Some(content) = content(route.body, schemas) {
        operation["requestBody"] = json!({ "content": content });
    }
    if route.rule.right == Right::Public {
        operation["security"] = json!([]);
    }
    operation
}
