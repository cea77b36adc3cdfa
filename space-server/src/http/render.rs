//! Renders replies as JSON or XML, and errors as problem documents.

use super::request::HttpRequest;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::Value;
use space_core::error::{Error, Kind, Result};
use space_model::NAMESPACE;
use space_model::wire::Problem;
use space_model::xml::Element;

const NOT_IN_A_NAME: &percent_encoding::AsciiSet =
    &percent_encoding::NON_ALPHANUMERIC.remove(b'.').remove(b'-');

fn unwritable(error: serde_json::Error) -> Error {
    Kind::Internal.because(format!("the reply cannot be written: {error}"))
}

pub fn json(status: StatusCode, message: &impl Serialize) -> Result<Response> {
    let mut bytes = serde_json::to_vec(message).map_err(unwritable)?;
    bytes.push(b'\n');
    Ok((status, [(CONTENT_TYPE, "application/json")], bytes).into_response())
}

pub fn xml(status: StatusCode, text: String) -> Response {
    (status, [(CONTENT_TYPE, "application/xml; charset=utf-8")], text).into_response()
}

/// Renders a message as JSON if that was asked for, and otherwise as an XML element named `root`.
pub fn message(
    request: &HttpRequest,
    status: StatusCode,
    root: &str,
    message: &impl Serialize,
) -> Result<Response> {
    if request.wants_json() {
        return json(status, message);
    }
    Ok(xml(status, format!("{}\n", element(root, serde_json::to_value(message).map_err(unwritable)?))))
}

/// Plain values become attributes, and each item of a list becomes a child.
fn element(local: &str, value: Value) -> Element {
    let plain = |value: Value| if let Value::String(text) = value { text } else { value.to_string() };
    let Value::Object(fields) = value else { return Element::new(NAMESPACE, local).with_text(plain(value)) };
    fields.into_iter().fold(Element::new(NAMESPACE, local), |parent, (key, value)| match value {
        Value::Null => parent,
        Value::Array(items) => {
            parent.with_children(items.into_iter().map(|item| element(&item_name(&key), item)))
        }
        Value::Object(_) => parent.with_child(element(&capitalised(&key), value)),
        _ => parent.with_attribute(&key, plain(value)),
    })
}

fn item_name(list: &str) -> String {
    match list {
        "batches" => "BatchStatus".into(),
        "spaces" => "SpaceInfo".into(),
        "indexes" => "Index".into(),
        "hashes" => "Hash".into(),
        "after_each" => "AfterEach".into(),
        "gpu_sizes" => "GpuSize".into(),
        "first_of" => "FirstOf".into(),
        _ => capitalised(list.strip_suffix('s').unwrap_or(list)),
    }
}

fn capitalised(word: &str) -> String {
    word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect()
}

pub fn problem(error: &Error) -> Problem {
    let (status, word) = match error.kind {
        Kind::Invalid => (StatusCode::BAD_REQUEST, "invalid"),
        Kind::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
        Kind::Forbidden => (StatusCode::FORBIDDEN, "forbidden"),
        Kind::Stalled => (StatusCode::REQUEST_TIMEOUT, "stalled"),
        Kind::NotFound => (StatusCode::NOT_FOUND, "not-found"),
        Kind::MethodNotAllowed => (StatusCode::METHOD_NOT_ALLOWED, "method-not-allowed"),
        Kind::Conflict => (StatusCode::CONFLICT, "conflict"),
        Kind::StaleLease => (StatusCode::CONFLICT, "stale-lease"),
        Kind::TooFarBehind => (StatusCode::GONE, "too-far-behind"),
        Kind::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too-large"),
        Kind::BadRange => (StatusCode::RANGE_NOT_SATISFIABLE, "bad-range"),
        Kind::CallFailed => (StatusCode::UNPROCESSABLE_ENTITY, "call-failed"),
        Kind::Busy => (StatusCode::TOO_MANY_REQUESTS, "busy"),
        Kind::OverQuota => (StatusCode::TOO_MANY_REQUESTS, "over-quota"),
        Kind::BeyondQuota => (StatusCode::TOO_MANY_REQUESTS, "beyond-quota"),
        Kind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
        Kind::InTransit => (StatusCode::SERVICE_UNAVAILABLE, "in-transit"),
        Kind::Stopping => (StatusCode::SERVICE_UNAVAILABLE, "stopping"),
        Kind::Unavailable | Kind::Lost | Kind::Fenced => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        Kind::Full | Kind::Files | Kind::Storage | Kind::Stuck | Kind::Damaged => {
            (StatusCode::INSUFFICIENT_STORAGE, "storage")
        }
    };
    let title = status.canonical_reason().unwrap_or_default().into();
    Problem {
        kind: Problem::type_named(word),
        title,
        status: status.as_u16(),
        detail: error.detail.clone(),
        retry_after_seconds: match error.kind {
            Kind::Busy | Kind::Stopping => Some(1),
            Kind::InTransit => Some(0),
            Kind::OverQuota => Some(2),
            Kind::BeyondQuota => Some(3600),
            _ => None,
        },
    }
}

pub fn refusal(error: Error) -> Response {
    let problem = problem(&error);
    let status = StatusCode::from_u16(problem.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let mut response = json(status, &problem).unwrap_or_else(|_| status.into_response());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
    headers.extend(problem.retry_after_seconds.map(|seconds| (RETRY_AFTER, seconds.into())));
    if error.kind == Kind::Unauthorized {
        headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

/// The final event of a stream of server-sent events, which says why it ends.
pub fn last_event(error: &Error) -> String {
    format!("event: error\ndata: {}\n\n", serde_json::json!(problem(error)))
}

/// A handler's description of what it did, for the audit log.
#[derive(Clone)]
pub struct AuditDetail(pub String);

pub fn with_audit_detail(mut response: Response, detail: String) -> Response {
    response.extensions_mut().insert(AuditDetail(detail));
    response
}

pub fn no_content() -> Result<Response> {
    Ok(StatusCode::NO_CONTENT.into_response())
}

/// Adds a header, percent-encoding the characters that a header cannot hold.
pub fn add_header(response: &mut Response, name: &'static str, value: &str) {
    let encoded = percent_encoding::utf8_percent_encode(value, percent_encoding::CONTROLS).to_string();
    if let Ok(value) = HeaderValue::try_from(encoded) {
        response.headers_mut().insert(name, value);
    }
}

/// Makes a browser download the reply under this name instead of displaying it.
pub fn attach(response: &mut Response, name: &str) {
    let name = percent_encoding::utf8_percent_encode(name, NOT_IN_A_NAME);
    add_header(response, "content-disposition", &format!("attachment; filename*=UTF-8''{name}"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_and_an_unwritable_reply_are_internal_errors() {
        let panicked = crate::blocking::blocking::<()>(|| panic!("a bug")).await.unwrap_err();
        let with_list_as_key = std::collections::BTreeMap::from([([1], 1)]);
        for error in [panicked, json(StatusCode::OK, &with_list_as_key).unwrap_err()] {
            assert_eq!(refusal(error).status(), StatusCode::INTERNAL_SERVER_ERROR);
        }
    }
}
