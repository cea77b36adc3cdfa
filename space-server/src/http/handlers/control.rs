//! Handles the routes that cancel, hold, release, retry and purge jobs, and change a batch's goal.

use crate::http::json;
use crate::http::parameters::UNSTARTED;
use crate::http::render::{self, with_audit_detail};
use crate::http::request::HttpRequest;
use crate::service::{Authorized, can};
use axum::http::StatusCode;
use axum::response::Response;
use space_core::error::{Result, refuse};
use space_model::limits;
use space_model::wire::{Changed, Rerun};

fn changed(request: &HttpRequest, changed: Changed) -> Result<Response> {
    let response = render::message(request, StatusCode::OK, "Changed", &changed)?;
    Ok(with_audit_detail(response, format!("jobs: {}", changed.changed)))
}

pub async fn cancel(caller: Authorized<can::Control>, request: HttpRequest) -> Result<Response> {
    changed(&request, caller.cancel(request.id()?, request.flag(UNSTARTED), request.once()).await?)
}

pub async fn hold(caller: Authorized<can::Control>, request: HttpRequest) -> Result<Response> {
    changed(&request, caller.hold_jobs(request.id()?, request.once()).await?)
}

pub async fn release(caller: Authorized<can::Control>, request: HttpRequest) -> Result<Response> {
    changed(&request, caller.release_jobs(request.id()?, request.once()).await?)
}

pub async fn purge(caller: Authorized<can::Change>, request: HttpRequest) -> Result<Response> {
    changed(&request, caller.purge(request.id()?, request.once()).await?)
}

pub async fn goal(caller: Authorized<can::Change>, mut request: HttpRequest) -> Result<Response> {
    let goal = request.json().await?;
    changed(&request, caller.set_goal(request.id()?, goal, request.once()).await?)
}

pub async fn retry(caller: Authorized<can::Control>, mut request: HttpRequest) -> Result<Response> {
    let rerun = match request.body(2 * limits::SPEC_BYTES).await?.trim_ascii() {
        [] => Rerun::default(),
        bytes if request.sends_json() => json::rerun(bytes)?,
        _ => refuse!(
            Invalid,
            "a retry takes no body, or JSON that is declared with \"Content-Type: application/json\""
        ),
    };
    changed(&request, caller.retry(request.id()?, rerun, request.once()).await?)
}
