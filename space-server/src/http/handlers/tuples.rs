//! Handles the routes that write, read, take and count tuples.

use crate::blocking::blocking_if_large;
use crate::http::parameters::{AFTER, EXPLAIN, MAX, PRIORITY, TAKER, TERM, TTL};
use crate::http::render::{self, add_header};
use crate::http::request::HttpRequest;
use crate::service::{Authorized, TakeOptions, WriteOptions, can, render_tuple};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use space_core::error::Result;
use space_core::state_machine::{Counted, Matches};
use space_model::limits;
use space_model::wire::{Explanation, Ids, Tuple, Tuples};
use space_model::xml::write_tuples;

pub fn write_options(request: &HttpRequest) -> Result<WriteOptions> {
    Ok(WriteOptions { priority: request.get(PRIORITY)?.unwrap_or(0), ttl: request.duration(TTL)? })
}

pub fn written(request: &HttpRequest, status: StatusCode, ids: &Ids) -> Result<Response> {
    let mut response = render::message(request, status, "Ids", ids)?;
    if let [id] = &ids.ids[..] {
        add_header(&mut response, "tuple-id", id);
    }
    Ok(response)
}

pub async fn write(caller: Authorized<can::Change>, mut request: HttpRequest) -> Result<Response> {
    let (options, xml) = (write_options(&request)?, request.xml(limits::BODY_BYTES).await?);
    written(&request, StatusCode::CREATED, &caller.write(xml, options, request.once()).await?)
}

pub async fn read(caller: Authorized<can::View>, mut request: HttpRequest) -> Result<Response> {
    let matches = caller.read(request.template().await?, request.get(AFTER)?, request.get(MAX)?).await?;
    found(&request, matches).await
}

pub async fn take(caller: Authorized<can::Take>, mut request: HttpRequest) -> Result<Response> {
    let options =
        TakeOptions { max: request.get(MAX)?, lease: request.duration(TERM)?, taker: request.get(TAKER)? };
    let matches = caller.take(request.template().await?, options, request.once()).await?;
    found(&request, matches).await
}

pub async fn count(caller: Authorized<can::View>, mut request: HttpRequest) -> Result<Response> {
    let Counted { count, explanation } = caller.count(request.template().await?).await?;
    let response = if request.wants_json() {
        render::json(StatusCode::OK, &count)?
    } else {
        format!("{count}\n").into_response()
    };
    Ok(explained(&request, response, &explanation))
}

fn explained(request: &HttpRequest, mut response: Response, explanation: &Explanation) -> Response {
    if request.flag(EXPLAIN) {
        let indexes =
            if explanation.indexes.is_empty() { "none".into() } else { explanation.indexes.join(", ") };
        add_header(&mut response, "explain-index", &indexes);
        add_header(&mut response, "explain-examined", &explanation.examined.to_string());
    }
    response
}

async fn found(request: &HttpRequest, Matches { found, explanation }: Matches) -> Result<Response> {
    let (url, as_json, enveloped) =
        (request.admission.space_url()?, request.wants_json(), request.text(MAX).is_some());
    let response = blocking_if_large(found.iter().map(|found| found.body.weight()).sum(), move || {
        let mut tuples: Vec<Tuple> =
            found.into_iter().map(|found| render_tuple(found, &url)).collect::<Result<_>>()?;
        if enveloped && !tuples.is_empty() {
            let parts =
                tuples.iter().map(|tuple| (tuple.id.as_str(), tuple.lease.as_deref(), tuple.xml.as_str()));
            return if as_json {
                render::json(StatusCode::OK, &Tuples { tuples })
            } else {
                Ok(render::xml(StatusCode::OK, write_tuples(parts)?))
            };
        }
        let Some(mut tuple) = tuples.pop() else { return render::no_content() };
        let mut response = match as_json && tuple.job.is_some() {
            true => render::json(StatusCode::OK, &tuple)?,
            false => render::xml(StatusCode::OK, std::mem::take(&mut tuple.xml)),
        };
        add_header(&mut response, "tuple-id", &tuple.id);
        tuple.lease.iter().for_each(|lease| add_header(&mut response, "lease", lease));
        Ok(response)
    });
    Ok(explained(request, response.await?, &explanation))
}
