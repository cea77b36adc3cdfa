//! Handles the routes about the server itself: its probes, metrics, backup and OpenAPI document.

use crate::http::render;
use crate::http::request::HttpRequest;
use crate::service::{Authorized, can};
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use space_core::error::Result;

fn ok() -> Response {
    ([("content-type", "text/plain")], "ok\n").into_response()
}

pub async fn live(caller: Authorized<can::Connect>, _: HttpRequest) -> Result<Response> {
    caller.check_live().map(|()| ok())
}

pub async fn ready(caller: Authorized<can::Connect>, _: HttpRequest) -> Result<Response> {
    caller.check_ready().map(|()| ok())
}

pub async fn openapi(_: Authorized<can::Connect>, request: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &(request.app.openapi)())
}

pub async fn metrics(caller: Authorized<can::UseToken>, request: HttpRequest) -> Result<Response> {
    let text = caller.metrics(&request.app.requests).await?;
    Ok(([("content-type", "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

pub async fn backup(caller: Authorized<can::ManageServer>, _: HttpRequest) -> Result<Response> {
    Ok(([("content-type", "application/octet-stream")], Body::from_stream(caller.backup().await?))
        .into_response())
}
