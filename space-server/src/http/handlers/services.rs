//! Handles the routes that list, describe and call services.

use crate::http::parameters::{NAME, SITE, SPACE};
use crate::http::render::{self, add_header, with_audit_detail};
use crate::http::request::HttpRequest;
use crate::http::service_document;
use crate::service::{Authorized, can};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use space_core::error::Result;
use space_model::wire::Calls;

fn sites(request: &HttpRequest) -> Vec<String> {
    request.text(SITE).map(String::from).into_iter().collect()
}

pub async fn list(caller: Authorized<can::View>, _: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.services(&[], &[]).await?)
}

pub async fn document(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    let (title, sites) = (request.segment(NAME), sites(&request));
    let service = caller.services(&[title], &sites).await?.find(title, &sites)?;
    render::json(StatusCode::OK, &service_document::of(&service, request.segment(SPACE)))
}

pub async fn call(caller: Authorized<can::Submit>, mut request: HttpRequest) -> Result<Response> {
    let mut calls = Calls { arguments: request.json().await?, ..Calls::default() };
    calls.settings.requires.sites = sites(&request);
    let service = caller.service(request.segment(NAME), &calls.settings.requires.sites).await?;
    let batch = caller.call(&service, calls, request.once()).await?.batch;
    request.free_head_and_body();
    let mut response = match caller.answer(&service, batch).await? {
        Some(answer) => render::json(StatusCode::OK, &answer)?,
        None => StatusCode::ACCEPTED.into_response(),
    };
    add_header(&mut response, "location", &format!("{}/jobs/{batch}.1", caller.space_url()?));
    Ok(with_audit_detail(response, format!("batch {batch}, jobs: 1")))
}

pub async fn submit(caller: Authorized<can::Submit>, mut request: HttpRequest) -> Result<Response> {
    let calls: Calls = request.json().await?;
    let service = caller.service(request.segment(NAME), &calls.settings.requires.sites).await?;
    let status = caller.call(&service, calls, request.once()).await?;
    let response = render::json(StatusCode::CREATED, &status)?;
    Ok(with_audit_detail(response, format!("batch {}, jobs: {}", status.batch, status.jobs)))
}
