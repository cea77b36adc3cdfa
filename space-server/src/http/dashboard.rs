//! The dashboard's files, and signing in to it.

use super::json;
use super::visit::noted;
use super::{Asked, blocking, render};
use crate::auth::cookie_name;
use crate::error::{Result, refuse};
use crate::web;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use space_model::limits;
use space_model::wire::{Session, SignIn};

pub async fn file(asked: Asked) -> Result<Response> {
    let Some((kind, text)) = web::file(asked.text("file").unwrap_or(web::PAGE)) else {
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

pub async fn invite(asked: Asked) -> Result<Response> {
    let Some(admission) = asked.admission.clone() else { refuse!(Unauthorized, "this needs a token") };
    let app = asked.app.clone();
    let sign_in =
        blocking(move || app.auth.sessions.invite(&app.registry.system, &admission.identity)).await?;
    render::json(StatusCode::CREATED, &sign_in)
}

/// Without a path the cookie goes to all that lies beside this route, under whatever prefix a proxy adds.
fn set_cookie(asked: &Asked, response: &mut Response, (proof, value): (&str, &str), seconds: u64) {
    let is_secure = asked.header("origin").is_some_and(|origin| origin.starts_with("https:"));
    let (name, secure) = (cookie_name(proof), if is_secure { "; Secure" } else { "" });
    render::add_header(
        response,
        "set-cookie",
        &format!("{name}={value}; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}"),
    );
}

pub async fn sign_in(mut asked: Asked) -> Result<Response> {
    let SignIn { code, .. } = json::from_bytes(&asked.body(1 << 10).await?)?;
    let app = asked.app.clone();
    let (secret, user) = blocking(move || app.auth.sessions.start(&app.registry.system, &code)).await?;
    let mut response = render::json(StatusCode::CREATED, &Session { proof: secret.proof.clone() })?;
    set_cookie(&asked, &mut response, (&secret.proof, &secret.cookie), limits::SESSION_LIFE.as_secs());
    Ok(noted(response, format!("{user} signs in")))
}

pub async fn sign_out(asked: Asked) -> Result<Response> {
    let (mut response, app) = (render::no_content()?, asked.app.clone());
    if let Some(secret) = asked.session() {
        set_cookie(&asked, &mut response, (&secret.proof, ""), 0);
        blocking(move || app.auth.sessions.end(&app.registry.system, &secret)).await?;
    }
    Ok(response)
}
