//! Handles the routes for a space's history, and for a batch's failures, timeline and report.

use crate::http::parameters::{AFTER, BATCH, LATEST, MAX, NOTABLE, SINCE};
use crate::http::render;
use crate::http::request::HttpRequest;
use crate::service::{Authorized, EventFilter, can};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use space_core::error::Result;

pub async fn events(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    let filter = EventFilter {
        after: request.get(AFTER)?.unwrap_or(0),
        since: request.duration(SINCE)?,
        batch: request.get(BATCH)?,
        notable: request.flag(NOTABLE),
        latest: request.flag(LATEST),
        max: request.get(MAX)?,
    };
    render::json(StatusCode::OK, &caller.events(filter).await?)
}

pub async fn trend(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.trend(request.duration(SINCE)?).await?)
}

pub async fn failures(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.failures(request.id()?).await?)
}

pub async fn timeline(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.timeline(request.id()?).await?)
}

pub async fn report(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    let report = caller.report(request.id()?).await?;
    let mut response = ([("content-type", "text/html; charset=utf-8")], report.html).into_response();
    render::attach(&mut response, &format!("batch-{}.html", report.batch));
    Ok(response)
}
