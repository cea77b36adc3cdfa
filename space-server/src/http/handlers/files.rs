//! Handles uploads to and downloads from the file store.

use super::download;
use crate::http::parameters::{HASH, JOB_LEASE, OFFSET, UPLOAD};
use crate::http::render;
use crate::http::request::HttpRequest;
use crate::service::{Authorized, UploadOptions, can};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use space_core::error::Result;

fn upload_options(request: &HttpRequest) -> Result<UploadOptions<'_>> {
    Ok(UploadOptions {
        name: request.get(UPLOAD)?,
        offset: request.get(OFFSET)?.unwrap_or(0),
        lease: request.text(JOB_LEASE),
    })
}

pub async fn store(caller: Authorized<can::Upload>, request: HttpRequest) -> Result<Response> {
    let stored = caller.put_file(upload_options(&request)?, request.stream()).await?;
    match request.wants_json() {
        true => render::json(StatusCode::CREATED, &stored),
        false => Ok((StatusCode::CREATED, format!("{}\n", stored.hash)).into_response()),
    }
}

pub async fn append(caller: Authorized<can::Upload>, request: HttpRequest) -> Result<Response> {
    let received = caller.append(upload_options(&request)?, request.stream()).await?;
    render::message(&request, StatusCode::OK, "Received", &received)
}

pub async fn received(caller: Authorized<can::Upload>, request: HttpRequest) -> Result<Response> {
    let received = caller.received(request.segment(UPLOAD).into()).await?;
    render::message(&request, StatusCode::OK, "Received", &received)
}

pub async fn get(caller: Authorized<can::Download>, request: HttpRequest) -> Result<Response> {
    let hash = request.segment(HASH);
    download::respond(&request, caller.get_file(hash.into(), request.text(JOB_LEASE)).await?, hash).await
}

pub async fn missing(caller: Authorized<can::Upload>, mut request: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.missing_files(request.json().await?).await?)
}

pub async fn wanted(caller: Authorized<can::View>, mut request: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.want_files(request.json().await?).await?)
}
