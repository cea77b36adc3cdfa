//! Handles the routes that submit batches and report on them.

use crate::blocking::blocking;
use crate::http::json;
use crate::http::parameters::{
    AFTER, AFTER_EACH, AFTER_JOBS, BATCH_ORDER, KEY, MAX, MAX_FAILS, MAX_RUNNING, NAME, OPEN, OWN_NAME,
    PRIORITY, UNFINISHED, WAIT,
};
use crate::http::render::{self, add_header, with_audit_detail};
use crate::http::request::HttpRequest;
use crate::service::{Authorized, Submission, can};
use axum::http::StatusCode;
use axum::response::Response;
use space_core::error::{Result, refuse};
use space_core::jobs::BatchFilter;
use space_model::limits;
use space_model::wire::{BatchStatus, Close, Part};

/// Reads the jobs in a request's body. Returns them with the warnings about them.
async fn read_part(request: &mut HttpRequest) -> Result<(Part, Vec<String>)> {
    let (is_json, limit) = (request.sends_json(), limits::BODY_BYTES);
    let bytes = if is_json { request.body(limit).await? } else { request.xml(limit).await? };
    let read = if is_json { json::submission } else { Submission::from_xml };
    let (mut part, warnings) = request.admission.pack(blocking(move || read(&bytes)).await?).await?;
    part.key = request.get(KEY)?.or(part.key);
    Ok((part, warnings))
}

pub async fn submit(caller: Authorized<can::Submit>, mut request: HttpRequest) -> Result<Response> {
    let (mut part, warnings) = read_part(&mut request).await?;
    part.name = request.get(NAME)?.or(part.name);
    part.priority = request.get(PRIORITY)?.unwrap_or(part.priority);
    part.max_fails = request.get(MAX_FAILS)?.or(part.max_fails);
    part.max_running = request.get(MAX_RUNNING)?.or(part.max_running);
    part.open |= request.flag(OPEN);
    part.after.extend(Submission::edges(request.text(AFTER_JOBS))?);
    part.after_each.extend(Submission::edges(request.text(AFTER_EACH))?);
    let status = BatchStatus { warnings, ..caller.submit(part, request.once()).await? };
    let mut response = render::message(&request, StatusCode::CREATED, "BatchStatus", &status)?;
    add_header(&mut response, "location", &format!("{}/batches/{}", caller.space_url()?, status.batch));
    Ok(with_audit_detail(response, format!("batch {}, jobs: {}", status.batch, status.jobs)))
}

pub async fn part(caller: Authorized<can::Change>, mut request: HttpRequest) -> Result<Response> {
    let part: Part = request.json().await?;
    let status = if part.last { StatusCode::CREATED } else { StatusCode::ACCEPTED };
    let batch = caller.submit(part, request.once()).await?;
    let jobs = if status == StatusCode::CREATED { format!(", jobs: {}", batch.jobs) } else { String::new() };
    Ok(with_audit_detail(render::json(status, &batch)?, format!("batch {}{jobs}", batch.batch)))
}

pub async fn append(caller: Authorized<can::Change>, mut request: HttpRequest) -> Result<Response> {
    let (part, warnings) = read_part(&mut request).await?;
    let status = BatchStatus { warnings, ..caller.append(request.id()?, part, request.once()).await? };
    let response = render::message(&request, StatusCode::OK, "BatchStatus", &status)?;
    Ok(with_audit_detail(response, format!("jobs: {}", status.id.as_deref().unwrap_or("none"))))
}

pub async fn close(caller: Authorized<can::Change>, mut request: HttpRequest) -> Result<Response> {
    let how = match request.body(limits::SPEC_BYTES).await?.trim_ascii() {
        [] => Close::default(),
        bytes => json::from_bytes(bytes)?,
    };
    let status = caller.close(request.id()?, how, request.once()).await?;
    render::message(&request, StatusCode::OK, "BatchStatus", &status)
}

pub async fn abandon(caller: Authorized<can::Change>, request: HttpRequest) -> Result<Response> {
    caller.abandon(request.id()?, request.once()).await?;
    render::no_content()
}

pub async fn list(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    let newest_first = match request.text(BATCH_ORDER) {
        None | Some("oldest") => false,
        Some("newest") => true,
        Some(_) => refuse!(Invalid, "order is either oldest or newest"),
    };
    let filter = BatchFilter {
        name: request.get(OWN_NAME)?,
        after: request.get(AFTER)?,
        newest_first,
        only_unfinished: request.flag(UNFINISHED),
        max: request.get(MAX)?.unwrap_or(usize::MAX),
    };
    render::message(&request, StatusCode::OK, "Batches", &caller.batches(filter).await?)
}

/// The reply's status: 202 if the caller asked to wait and the wait ran out first, otherwise 200.
pub fn waited(request: &HttpRequest, done: bool) -> StatusCode {
    if done || request.text(WAIT).is_none() { StatusCode::OK } else { StatusCode::ACCEPTED }
}

pub async fn status(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    let status = caller.batch_status(request.id()?).await?;
    render::message(&request, waited(&request, status.is_done()), "BatchStatus", &status)
}

pub async fn why(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    render::message(&request, StatusCode::OK, "Why", &caller.why(request.id()?).await?)
}

pub async fn steps(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    let steps = caller.steps(request.id()?, request.get(AFTER)?.unwrap_or(0), request.get(MAX)?).await?;
    render::message(&request, StatusCode::OK, "Steps", &steps)
}

pub async fn summaries(caller: Authorized<can::View>, mut request: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.summaries(request.json().await?).await?)
}

pub async fn descriptions(caller: Authorized<can::Submit>, request: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.descriptions(request.id()?).await?)
}

pub async fn archive(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    let (batch, pieces) = caller.archive(request.id()?).await?;
    let mut response = Response::new(axum::body::Body::from_stream(pieces));
    add_header(&mut response, "content-type", "application/octet-stream");
    render::attach(&mut response, &format!("batch-{batch}.zip"));
    Ok(response)
}

pub async fn quote(caller: Authorized<can::View>, mut request: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.quote(request.json().await?).await?)
}
