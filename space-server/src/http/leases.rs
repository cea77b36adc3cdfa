//! Handles the routes that renew, release and complete a lease, and that attach outputs to a leased job.

use super::{RequestContext, files, render, tuples};
use axum::http::StatusCode;
use axum::response::Response;
use space_core::error::{Kind, Result};
use space_core::space::Token;
use space_core::state_machine::*;
use space_model::id::check_inside;
use space_model::job::{Completion, Content, JobResult};
use space_model::wire::Checkpoint;

pub fn token(context: &RequestContext) -> Result<Token> {
    context
        .text("lease")
        .and_then(Token::parse)
        .ok_or_else(|| Kind::StaleLease.because("this is not the token of a current lease"))
}

pub async fn renew(context: RequestContext) -> Result<Response> {
    context.ask(None, Renew(token(&context)?, context.duration("for")?)).await?;
    render::no_content()
}

pub async fn release(context: RequestContext) -> Result<Response> {
    context.change(Release(token(&context)?)).await?;
    render::no_content()
}

pub async fn complete(mut context: RequestContext) -> Result<Response> {
    let token = token(&context)?;
    let (write, warnings) = if context.sends_json() {
        let mut result: JobResult = context.json().await?;
        files::check_result(&context, &mut result).await?;
        (
            Write {
                completion: Some(Box::new(Completion { result, ..Completion::default() })),
                ..Write::default()
            },
            Vec::new(),
        )
    } else {
        tuples::prepare(&mut context, true).await?
    };
    // A lease is completed once, so its token is the idempotency key. No header can contain the NUL, so no user's key collides.
    let key = format!("\0{token}");
    let Written(ranks) = context.change_with_key(Some(key.as_bytes()), Complete(token, write)).await?;
    tuples::written(&context, StatusCode::OK, &ranks, warnings)
}

pub async fn checkpoint(mut context: RequestContext) -> Result<Response> {
    let (token, Checkpoint { files, writes }) = (token(&context)?, context.json().await?);
    let mut as_result = JobResult::exited(0);
    as_result.files = files;
    files::check_result(&context, &mut as_result).await?;
    context
        .change_with_key(None, SaveCheckpoint(token, Checkpoint { files: as_result.files, writes }))
        .await?;
    render::no_content()
}

async fn attach(context: &RequestContext, place: impl FnOnce(&mut JobResult, Content)) -> Result<Response> {
    let token = token(context)?;
    // Renewing first refuses a stale lease before its holder sends a large file.
    context.ask(None, Renew(token, None)).await?;
    let mut outputs = JobResult::default();
    place(&mut outputs, files::receive_content(context).await?);
    context.change_with_key(None, AttachOutputs(token, outputs)).await?;
    render::no_content()
}

pub async fn stdout(context: RequestContext) -> Result<Response> {
    attach(&context, |outputs, content| outputs.stdout = Some(content)).await
}

pub async fn stderr(context: RequestContext) -> Result<Response> {
    attach(&context, |outputs, content| outputs.stderr = Some(content)).await
}

pub async fn file(context: RequestContext) -> Result<Response> {
    let path = context.text("path").unwrap_or_default();
    check_inside(path)?;
    attach(&context, |outputs, content| drop(outputs.files.insert(path.into(), content))).await
}
