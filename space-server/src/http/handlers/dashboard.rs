//! Serves the dashboard's files, and signs browsers in and out.

use crate::auth::cookie_name;
use crate::http::json;
use crate::http::parameters::FILE;
use crate::http::render::{self, add_header, with_audit_detail};
use crate::http::request::HttpRequest;
use crate::service::{Authorized, can};
use crate::web;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use space_core::error::{Result, refuse};
use space_model::limits;
use space_model::wire::{Session, SignIn};

pub async fn file(_: Authorized<can::Connect>, request: HttpRequest) -> Result<Response> {
    let Some((kind, text)) = web::file(request.text(FILE).unwrap_or(web::PAGE)) else {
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

pub async fn invite(caller: Authorized<can::UseToken>, _: HttpRequest) -> Result<Response> {
    render::json(StatusCode::CREATED, &caller.invite_browser().await?)
}

/// The cookie has no `Path`, so the browser sends it to all routes beside this one, under whatever prefix a proxy adds.
fn set_cookie(request: &HttpRequest, response: &mut Response, (proof, value): (&str, &str), seconds: u64) {
    let is_secure = request.header("origin").is_some_and(|origin| origin.starts_with("https:"));
    let (name, secure) = (cookie_name(proof), if is_secure { "; Secure" } else { "" });
    add_header(
        response,
        "set-cookie",
        &format!("{name}={value}; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}"),
    );
}

pub async fn sign_in(caller: Authorized<can::Connect>, mut request: HttpRequest) -> Result<Response> {
    let SignIn { code, .. } = json::from_bytes(&request.body(1 << 10).await?)?;
    let (secret, proof, user) = caller.sign_in(code).await?;
    let mut response = render::json(StatusCode::CREATED, &Session { proof, link: secret.proof.clone() })?;
    set_cookie(&request, &mut response, (&secret.proof, &secret.cookie), limits::SESSION_LIFE.as_secs());
    Ok(with_audit_detail(response, format!("{user} signs in")))
}

pub async fn sign_out(caller: Authorized<can::Browse>, request: HttpRequest) -> Result<Response> {
    let mut response = render::no_content()?;
    if let Some(secret) = request.session() {
        set_cookie(&request, &mut response, (&secret.proof, ""), 0);
        caller.sign_out(secret).await?;
    }
    Ok(response)
}
