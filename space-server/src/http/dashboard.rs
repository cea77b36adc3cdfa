//! Serves the dashboard's files, and signs browsers in and out.

use super::access_log::with_audit_detail;
use super::json;
use super::{RequestContext, blocking, render};
use crate::auth::cookie_name;
use crate::web;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use space_core::error::{Result, refuse};
use space_model::limits;
use space_model::wire::{Session, SignIn};

pub async fn file(context: RequestContext) -> Result<Response> {
    let Some((kind, text)) = web::file(context.text("file").unwrap_or(web::PAGE)) else {
        refuse!(NotFound, "the dashboard has no such file")
    };
    let headers = [
        ("content-type", kind),
        ("content-security-policy", web::POLICY),
        ("cache-control", "no-cache"),
        ("cross-origin-opener-policy", "same-origin"),
        ("referrer-policy", "same-origin"),
    ];
    Ok((headers, text).into_response())
}

pub async fn invite(context: RequestContext) -> Result<Response> {
    let Some(admission) = context.admission.clone() else { refuse!(Unauthorized, "this needs a token") };
    let app = context.app.clone();
    let sign_in =
        blocking(move || app.auth.sessions.invite(&app.registry.system, &admission.identity)).await?;
    render::json(StatusCode::CREATED, &sign_in)
}

/// The cookie has no `Path`, so the browser sends it to all routes beside this one, under whatever prefix a proxy adds.
fn set_cookie(context: &RequestContext, response: &mut Response, (proof, value): (&str, &str), seconds: u64) {
    let is_secure = context.header("origin").is_some_and(|origin| origin.starts_with("https:"));
    let (name, secure) = (cookie_name(proof), if is_secure { "; Secure" } else { "" });
    render::add_header(
        response,
        "set-cookie",
        &format!("{name}={value}; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}"),
    );
}

pub async fn sign_in(mut context: RequestContext) -> Result<Response> {
    let SignIn { code, .. } = json::from_bytes(&context.body(1 << 10).await?)?;
    let app = context.app.clone();
    let (secret, user) = blocking(move || app.auth.sessions.start(&app.registry.system, &code)).await?;
    let mut response = render::json(StatusCode::CREATED, &Session { proof: secret.proof.clone() })?;
    set_cookie(&context, &mut response, (&secret.proof, &secret.cookie), limits::SESSION_LIFE.as_secs());
    Ok(with_audit_detail(response, format!("{user} signs in")))
}

pub async fn sign_out(context: RequestContext) -> Result<Response> {
    let (mut response, app) = (render::no_content()?, context.app.clone());
    if let Some(secret) = context.session() {
        set_cookie(&context, &mut response, (&secret.proof, ""), 0);
        blocking(move || app.auth.sessions.end(&app.registry.system, &secret)).await?;
    }
    Ok(response)
}
