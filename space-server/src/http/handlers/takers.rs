//! Handles the takers' exchange, and the routes about takers and their health.

use crate::http::parameters::NAME;
use crate::http::render;
use crate::http::request::HttpRequest;
use crate::service::{Authorized, can};
use axum::http::StatusCode;
use axum::response::Response;
use percent_encoding::percent_decode_str;
use space_core::error::Result;
use space_model::wire::{Exchange, FolderCheck, RELAY, RemedyRequest};

pub async fn exchange(caller: Authorized<can::Exchange>, mut request: HttpRequest) -> Result<Response> {
    let exchange: Exchange = request.json().await?;
    let relay = request.header(RELAY).map(|name| percent_decode_str(name).decode_utf8_lossy().into_owned());
    if exchange.takers.iter().all(|report| report.finished.is_empty()) {
        request.free_head_and_body();
    }
    let joining = exchange.takers.iter().find(|report| report.holding.is_some());
    let detail = joining.map(|report| format!("taker {}", report.name));
    let response = render::json(StatusCode::OK, &caller.exchange(exchange, relay).await?)?;
    Ok(detail.into_iter().fold(response, render::with_audit_detail))
}

pub async fn list(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    render::message(&request, StatusCode::OK, "Takers", &caller.takers().await?)
}

pub async fn check_folders(caller: Authorized<can::Change>, mut request: HttpRequest) -> Result<Response> {
    let FolderCheck { folders } = request.json().await?;
    render::json(StatusCode::OK, &caller.check_folders(folders, request.once()).await?)
}

pub async fn drain(caller: Authorized<can::Control>, request: HttpRequest) -> Result<Response> {
    let changed = caller.drain_takers(request.segment(NAME).into(), request.once()).await?;
    render::message(&request, StatusCode::OK, "Changed", &changed)
}

pub async fn stop(caller: Authorized<can::Change>, request: HttpRequest) -> Result<Response> {
    let changed = caller.stop_takers(request.segment(NAME).into(), request.once()).await?;
    render::message(&request, StatusCode::OK, "Changed", &changed)
}

pub async fn sensors(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.sensor_history(request.segment(NAME).into()).await?)
}

pub async fn remedy(caller: Authorized<can::Change>, mut request: HttpRequest) -> Result<Response> {
    let RemedyRequest { name } = request.json().await?;
    render::json(
        StatusCode::OK,
        &caller.request_remedy(request.segment(NAME).into(), name, request.once()).await?,
    )
}

pub async fn incidents(caller: Authorized<can::View>, _: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.incidents().await?)
}
