//! Handles the routes that renew, release and complete a lease, and that attach outputs to a leased job.

use super::tuples::{write_options, written};
use crate::http::parameters::{FOR, LEASE, PATH};
use crate::http::render;
use crate::http::request::HttpRequest;
use crate::service::{Authorized, OutputSlot, can};
use axum::http::StatusCode;
use axum::response::Response;
use space_core::error::Result;
use space_model::limits;

pub async fn renew(caller: Authorized<can::Renew>, request: HttpRequest) -> Result<Response> {
    caller.renew(request.segment(LEASE), request.duration(FOR)?).await?;
    render::no_content()
}

pub async fn release(caller: Authorized<can::Take>, request: HttpRequest) -> Result<Response> {
    caller.release_lease(request.segment(LEASE), request.once()).await?;
    render::no_content()
}

pub async fn complete(caller: Authorized<can::Take>, mut request: HttpRequest) -> Result<Response> {
    let ids = if request.sends_json() {
        let result = request.json().await?;
        caller.finish_job(request.segment(LEASE), result, request.once()).await?
    } else {
        let (options, xml) = (write_options(&request)?, request.xml(limits::BODY_BYTES).await?);
        caller.complete(request.segment(LEASE), xml, options, request.once()).await?
    };
    written(&request, StatusCode::OK, &ids)
}

pub async fn checkpoint(caller: Authorized<can::Upload>, mut request: HttpRequest) -> Result<Response> {
    let checkpoint = request.json().await?;
    caller.save_checkpoint(request.segment(LEASE), checkpoint).await?;
    render::no_content()
}

pub async fn stdout(caller: Authorized<can::Take>, request: HttpRequest) -> Result<Response> {
    caller.attach_output(request.segment(LEASE), OutputSlot::Stdout, request.stream()).await?;
    render::no_content()
}

pub async fn stderr(caller: Authorized<can::Take>, request: HttpRequest) -> Result<Response> {
    caller.attach_output(request.segment(LEASE), OutputSlot::Stderr, request.stream()).await?;
    render::no_content()
}

pub async fn file(caller: Authorized<can::Take>, request: HttpRequest) -> Result<Response> {
    let slot = OutputSlot::File(request.segment(PATH).into());
    caller.attach_output(request.segment(LEASE), slot, request.stream()).await?;
    render::no_content()
}
