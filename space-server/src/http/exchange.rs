//! Handles the takers' exchange, and the routes that list and stop takers.

use super::{RequestContext, files, render};
use axum::http::StatusCode;
use axum::response::Response;
use space_core::error::{Kind, Result, refuse};
use space_core::state_machine::*;
use space_model::id::check_name;
use space_model::job::{Cause, JobResult};
use space_model::spec::{Offer, check_shared_folders};
use space_model::template::Template;
use space_model::wire::{Changed, Exchange, FolderCheck, RELAY, Stop, TakerList};
use space_model::{limits, units};

fn check_offer(context: &RequestContext, offer: &Offer) -> Result<()> {
    if context.caller.is_taker() && !offer.many_owners {
        refuse!(
            Forbidden,
            "a taker with the taker role runs the jobs of many owners, so its site file needs either [accounts], which maps them to local accounts, or shared_account = true"
        );
    } else if serde_json::to_vec(offer).is_ok_and(|bytes| bytes.len() > limits::OFFER_BYTES) {
        refuse!(
            TooLarge,
            "a taker's offer passes the limit of {} bytes; list fewer owners, applications or tags",
            limits::OFFER_BYTES
        );
    }
    offer.check()?;
    let template = offer.template.as_ref().map(|text| Template::read(text.as_bytes()));
    template.transpose().map_err(|error| error.within("the taker's template"))?;
    Ok(())
}

pub async fn exchange(mut context: RequestContext) -> Result<Response> {
    let Exchange { mut takers, wait_seconds } = context.json().await?;
    let relay = context
        .header(RELAY)
        .map(|name| percent_encoding::percent_decode_str(name).decode_utf8_lossy().into_owned());
    relay.iter().try_for_each(|name| check_name("relay's name", name))?;
    if takers.iter().all(|report| report.finished.is_empty()) {
        context.free_head_and_body();
    }
    if takers.len() > limits::TAKERS_PER_EXCHANGE {
        refuse!(TooLarge, "an exchange speaks for at most {} takers", limits::TAKERS_PER_EXCHANGE);
    }
    for report in &mut takers {
        check_name("taker's name", &report.name)?;
        check_name("incarnation", &report.incarnation)?;
        report.offer.iter().try_for_each(|offer| check_offer(&context, offer))?;
        for finished in &mut report.finished {
            match files::check_result(&context, &mut finished.result).await {
                // An invalid result becomes a failure. Refusing the exchange would only make the taker resend it for ever.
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
    let joining =
        takers.iter().find(|report| report.holding.is_some()).map(|report| format!("taker {}", report.name));
    let (wait, request) =
        (units::seconds(wait_seconds), space_core::state_machine::Exchange { reports: takers, relay });
    let reply = context.space()?.engine.call(context.caller.clone(), None, wait, request).await?;
    // A taker that is told to resync sends its results again, so their files must stay pinned.
    if !reply.takers.iter().any(|orders| orders.resync) {
        context.unpin_files(true).await;
    }
    Ok(joining.into_iter().fold(render::json(StatusCode::OK, &reply)?, super::access_log::with_audit_detail))
}

pub async fn takers(context: RequestContext) -> Result<Response> {
    let TakerList { takers } = context.query(ListTakers).await?;
    render::message(&context, StatusCode::OK, "Takers", &TakerList { takers })
}

pub async fn check_folders(mut context: RequestContext) -> Result<Response> {
    let FolderCheck { folders } = context.json().await?;
    check_shared_folders(&folders)?;
    let sightings = context.change(CheckFolders(folders)).await?;
    render::json(StatusCode::OK, &sightings)
}

async fn order(context: RequestContext, stop: Stop) -> Result<Response> {
    let request = StopTakers(context.text("name").unwrap_or_default().into(), stop);
    let Changed { changed } = context.change(request).await?;
    render::message(&context, StatusCode::OK, "Changed", &Changed { changed })
}

pub async fn drain(context: RequestContext) -> Result<Response> {
    order(context, Stop::Drain).await
}

pub async fn stop(context: RequestContext) -> Result<Response> {
    order(context, Stop::Now).await
}
