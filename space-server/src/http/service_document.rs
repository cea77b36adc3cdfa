//! Builds the OpenAPI document of one service. It is of version 3.0, which most generators of clients read.

use serde_json::{Map, Value, json};
use space_model::service::{Field, Service, Type};

pub fn reference(name: &str) -> Value {
    json!({ "$ref": format!("#/components/schemas/{name}") })
}

fn schema(field: &Field, file: &Value) -> Value {
    let mut item = match field.kind {
        Type::Int => json!({ "type": "integer", "format": "int64" }),
        Type::Float => json!({ "type": "number", "format": "double" }),
        Type::Bool => json!({ "type": "boolean" }),
        Type::String => json!({ "type": "string" }),
        Type::File => file.clone(),
    };
    // Generators make an enumeration only of texts and whole numbers.
    let is_listed = !field.choices.is_empty() && matches!(field.kind, Type::Int | Type::String);
    let bounds =
        [("minimum", field.min), ("maximum", field.max)].map(|(key, bound)| (key, bound.map(Value::from)));
    for (key, value) in bounds.into_iter().chain([("enum", is_listed.then(|| json!(field.choices)))]) {
        value.into_iter().for_each(|value| item[key] = value);
    }
    let mut whole = if field.list { json!({ "type": "array", "items": item }) } else { item };
    let help: Vec<_> =
        field.help.iter().cloned().chain(field.constraint().map(|words| format!("It is {words}."))).collect();
    if !help.is_empty() {
        whole["description"] = help.join(" ").into();
    }
    if let Some(default) = field.default.clone().filter(|_| field.kind != Type::File && !field.list) {
        whole["default"] = default;
    }
    whole
}

fn object(fields: &[Field], file: &Value, is_required: fn(&Field) -> bool) -> Value {
    let properties: Map<_, _> =
        fields.iter().map(|field| (field.name.clone(), schema(field, file))).collect();
    let mut object = json!({ "type": "object", "properties": properties, "additionalProperties": false });
    let required: Vec<_> =
        fields.iter().filter(|field| is_required(field)).map(|field| &field.name).collect();
    if !required.is_empty() {
        object["required"] = json!(required);
    }
    object
}

pub fn of(service: &Service, space: &str) -> Value {
    let json_of = |name| json!({ "application/json": { "schema": reference(name) } });
    let bytes = json!({ "application/octet-stream": { "schema": { "type": "string", "format": "binary" } } });
    let refusal = |description| json!({ "description": description, "content": { "application/problem+json": { "schema": reference("Problem") } } });
    let text = json!({ "type": "string" });
    let in_path = |name| json!({ "name": name, "in": "path", "required": true, "schema": text });
    let accept = json!({ "name": "Accept", "in": "header", "schema": { "type": "string", "default": "application/json" } });
    let given_file = json!({
        "description": "A source: the hash of an upload, a URL, data:NAME, or job:ID/NAME from an earlier answer.",
        "oneOf": [text, reference("NamedFile")],
    });
    let made_file = json!({ "type": "string", "description": "job:ID/NAME" });
    let base = format!("/v1/spaces/{space}");
    json!({
        "openapi": "3.0.3",
        "info": { "title": service.name, "version": service.version.as_deref().unwrap_or("0"), "description": service.help.as_deref().unwrap_or_default() },
        "security": [{ "token": [] }],
        "paths": {
            format!("{base}/services/{}/call", service.title()): { "post": {
                "operationId": "call",
                "summary": "Calls the service, and waits for its answer",
                "requestBody": { "required": true, "content": json_of("Arguments") },
                "responses": {
                    "200": { "description": "The answer", "content": json_of("Answer") },
                    "202": { "description": "The call has not ended within a day. The header Location names its job." },
                    "400": refusal("The call was not queued"),
                    "422": refusal("The call has failed"),
                },
            } },
            format!("{base}/files"): { "post": {
                "operationId": "upload",
                "summary": "Stores a file, whose hash a call can then name",
                "parameters": [accept],
                "requestBody": { "required": true, "content": bytes },
                "responses": { "201": { "description": "The stored file", "content": json_of("StoredFile") } },
            } },
            format!("{base}/jobs/{{id}}/files/{{name}}"): { "get": {
                "operationId": "download",
                "summary": "The file that an answer calls job:ID/NAME",
                "parameters": [in_path("id"), in_path("name")],
                "responses": { "200": { "description": "Its bytes", "content": bytes } },
            } },
        },
        "components": {
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
            "schemas": {
                "Arguments": object(&service.inputs, &given_file, |field| field.default.is_none()),
                "Answer": object(&service.outputs, &made_file, |_| true),
                "NamedFile": { "type": "object", "required": ["name", "source"], "properties": { "name": text, "source": text } },
                "StoredFile": { "type": "object", "required": ["hash", "size"], "properties": { "hash": text, "size": { "type": "integer" } } },
                "Problem": { "type": "object", "required": ["detail"], "properties": { "detail": text } },
            },
        },
    })
}
