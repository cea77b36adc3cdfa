//! The takers' route, and the list of takers.

use super::{Asked, expect_reply, files, render};
use crate::error::{Kind, Result, refuse};
use crate::machine::{Query, Reply, Request};
use axum::http::StatusCode;
use axum::response::Response;
use space_model::id::check_name;
use space_model::job::{Cause, JobResult};
use space_model::wire::{Exchange, TakerList};
use space_model::{limits, units};

pub async fn exchange(mut asked: Asked) -> Result<Response> {
    asked.is_report = true;
    let Exchange { mut takers, wait_seconds } = asked.json().await?;
    if takers.iter().all(|report| report.finished.is_empty()) {
        asked.let_go_of_body();
    }
    if takers.len() > limits::PAGE_ITEMS {
        refuse!(TooLarge, "an exchange speaks for at most {} takers", limits::PAGE_ITEMS);
    }
    for report in &mut takers {
        check_name("taker's name", &report.name)?;
        check_name("incarnation", &report.incarnation)?;
        for finished in &mut report.finished {
            match files::check_result(&asked, &finished.result).await {
                // Refusing the exchange would only make the taker send it again, for ever.
                Err(error) if error.kind == Kind::Invalid => {
                    let (exit_code, signal) = (finished.result.exit_code, finished.result.signal);
                    finished.result = JobResult::failure(
                        Cause::Staging,
                        format!("the taker's result was refused: {error}"),
                    );
                    (finished.result.exit_code, finished.result.signal) = (exit_code, signal);
                }
                checked => checked?,
            }
        }
    }
    expect_reply!(
        asked.call(None, units::seconds(wait_seconds), Request::Exchange(takers)).await?,
        Reply::Orders(reply)
    );
    render::json(StatusCode::OK, &reply)
}

pub async fn takers(asked: Asked) -> Result<Response> {
    expect_reply!(asked.query(Query::Takers).await?, Reply::Takers(takers));
    render::message(&asked, StatusCode::OK, "Takers", &TakerList { takers })
}
