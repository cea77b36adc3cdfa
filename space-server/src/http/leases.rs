//! Renew, release and complete, and the outputs of a leased job.

use super::{Asked, expect_reply, files, render, tuples};
use crate::error::{Kind, Result};
use crate::machine::{Reply, Request, Write};
use crate::space::Token;
use axum::http::StatusCode;
use axum::response::Response;
use space_model::id::check_inside;
use space_model::job::{Completion, Content, JobResult};
use space_model::wire::Checkpoint;

pub fn token(asked: &Asked) -> Result<Token> {
    asked
        .text("lease")
        .and_then(Token::parse)
        .ok_or_else(|| Kind::StaleLease.because("this is not the token of a current lease"))
}

pub async fn renew(asked: Asked) -> Result<Response> {
    asked.ask(None, Request::Renew(token(&asked)?, asked.duration("for")?)).await?;
    render::no_content()
}

pub async fn release(asked: Asked) -> Result<Response> {
    asked.change(Request::Release(token(&asked)?)).await?;
    render::no_content()
}

pub async fn complete(mut asked: Asked) -> Result<Response> {
    let token = token(&asked)?;
    let (write, warnings) = if asked.sends_json() {
        let mut result: JobResult = asked.json().await?;
        files::check_result(&asked, &mut result).await?;
        (
            Write {
                completion: Some(Box::new(Completion { result, ..Completion::default() })),
                ..Write::default()
            },
            Vec::new(),
        )
    } else {
        tuples::prepare(&mut asked, true).await?
    };
    // A lease is completed once, so it is its own idempotency key. No header can hold this one.
    let key = format!("\0{token}");
    expect_reply!(
        asked.change_under(Some(key.as_bytes()), Request::Complete(token, write)).await?,
        Reply::Written(ranks)
    );
    tuples::written(&asked, StatusCode::OK, &ranks, warnings)
}

pub async fn checkpoint(mut asked: Asked) -> Result<Response> {
    let (token, Checkpoint { files, writes }) = (token(&asked)?, asked.json().await?);
    let mut as_result = JobResult::exited(0);
    as_result.files = files;
    files::check_result(&asked, &mut as_result).await?;
    asked
        .change_under(None, Request::Checkpoint(token, Checkpoint { files: as_result.files, writes }))
        .await?;
    render::no_content()
}

async fn attach(asked: &Asked, place: impl FnOnce(&mut JobResult, Content)) -> Result<Response> {
    let token = token(asked)?;
    // A stale lease is told so before it sends a large file.
    asked.ask(None, Request::Renew(token, None)).await?;
    let mut outputs = JobResult::default();
    place(&mut outputs, files::receive_content(asked).await?);
    asked.change_under(None, Request::Attach(token, Box::new(outputs))).await?;
    render::no_content()
}

pub async fn stdout(asked: Asked) -> Result<Response> {
    attach(&asked, |outputs, content| outputs.stdout = Some(content)).await
}

pub async fn stderr(asked: Asked) -> Result<Response> {
    attach(&asked, |outputs, content| outputs.stderr = Some(content)).await
}

pub async fn file(asked: Asked) -> Result<Response> {
    let path = asked.text("path").unwrap_or_default();
    check_inside(path)?;
    attach(&asked, |outputs, content| drop(outputs.files.insert(path.into(), content))).await
}
