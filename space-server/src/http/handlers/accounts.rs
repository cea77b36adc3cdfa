//! Handles the routes for tokens, quotas, accounts and the audit log.

use crate::http::json;
use crate::http::parameters::{AFTER, MAX, NAME, SINCE, USER};
use crate::http::render::{self, with_audit_detail};
use crate::http::request::HttpRequest;
use crate::service::{Authorized, can};
use axum::http::StatusCode;
use axum::response::Response;
use space_core::error::Result;

pub async fn create_token(
    caller: Authorized<can::ManageServer>,
    mut request: HttpRequest,
) -> Result<Response> {
    let info = caller.create_token(request.json().await?, request.once()).await?;
    let roles: Vec<_> = info.roles.iter().map(|(space, role)| format!("{space}={role}")).collect();
    let response = render::json(StatusCode::CREATED, &info)?;
    Ok(with_audit_detail(response, format!("token {} for {} with {}", info.name, info.user, roles.join(","))))
}

pub async fn pilot_token(caller: Authorized<can::Take>, mut request: HttpRequest) -> Result<Response> {
    let info = caller.pilot_token(request.json().await?)?;
    Ok(with_audit_detail(render::json(StatusCode::CREATED, &info)?, format!("for {}", info.user)))
}

pub async fn tokens(caller: Authorized<can::ManageServer>, _: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.tokens().await?)
}

pub async fn revoke_token(caller: Authorized<can::ManageServer>, request: HttpRequest) -> Result<Response> {
    caller.revoke_token(request.segment(NAME).into(), request.once()).await?;
    render::no_content()
}

pub async fn replace_admin_token(
    caller: Authorized<can::ManageServer>,
    request: HttpRequest,
) -> Result<Response> {
    render::json(StatusCode::CREATED, &caller.replace_admin_token(request.once()).await?)
}

pub async fn quotas(caller: Authorized<can::ManageServer>, _: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.quotas())
}

pub async fn set_quota(caller: Authorized<can::ManageServer>, mut request: HttpRequest) -> Result<Response> {
    let quota = json::quota(request.json().await?)?;
    caller.set_quota(request.segment(USER).into(), quota).await?;
    Ok(with_audit_detail(render::no_content()?, serde_json::json!(quota).to_string()))
}

pub async fn account(caller: Authorized<can::ViewAccount>, request: HttpRequest) -> Result<Response> {
    render::json(StatusCode::OK, &caller.account(request.text(USER)).await?)
}

pub async fn audit(caller: Authorized<can::ManageServer>, request: HttpRequest) -> Result<Response> {
    let page = caller.audit_log(
        request.duration(SINCE)?,
        request.get(USER)?,
        request.get(AFTER)?,
        request.get(MAX)?,
    );
    render::json(StatusCode::OK, &page.await?)
}
