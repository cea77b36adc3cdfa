//! Handles the routes for named data, and for making inputs of results.

use crate::http::parameters::{NAME, PATH};
use crate::http::render;
use crate::http::request::HttpRequest;
use crate::service::{Authorized, can};
use axum::http::StatusCode;
use axum::response::Response;
use space_core::error::Result;
use space_model::wire::Data;

pub async fn of_results(caller: Authorized<can::Change>, request: HttpRequest) -> Result<Response> {
    let data = caller.source_of_results(request.id()?, request.text(PATH).unwrap_or_default()).await?;
    render::message(&request, StatusCode::OK, "Data", &data)
}

pub async fn list(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    render::message(&request, StatusCode::OK, "DataList", &caller.list_data().await?)
}

pub async fn get(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    render::message(&request, StatusCode::OK, "Data", &caller.data(request.segment(NAME)).await?)
}

pub async fn put(caller: Authorized<can::Change>, mut request: HttpRequest) -> Result<Response> {
    let data = Data { name: request.segment(NAME).into(), ..request.json().await? };
    caller.put_data(data, request.once()).await?;
    render::no_content()
}

pub async fn delete(caller: Authorized<can::Change>, request: HttpRequest) -> Result<Response> {
    caller.remove_data(request.segment(NAME), request.once()).await?;
    render::no_content()
}
