//! Handles the routes for the limits of a space.

use crate::http::parameters::NAME;
use crate::http::render;
use crate::http::request::HttpRequest;
use crate::service::{Authorized, can};
use axum::http::StatusCode;
use axum::response::Response;
use space_core::error::{Result, refuse};
use space_model::wire::NewLimit;

pub async fn list(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    render::message(&request, StatusCode::OK, "LimitList", &caller.limits().await?)
}

pub async fn put(caller: Authorized<can::ManageSpace>, mut request: HttpRequest) -> Result<Response> {
    let NewLimit { amount: amount @ Some(_) } = request.json().await? else {
        refuse!(Invalid, "a limit needs its amount, as in {{\"amount\":4}}");
    };
    caller.set_limit(request.segment(NAME), amount, request.once()).await?;
    render::no_content()
}

pub async fn delete(caller: Authorized<can::ManageSpace>, request: HttpRequest) -> Result<Response> {
    caller.set_limit(request.segment(NAME), None, request.once()).await?;
    render::no_content()
}
