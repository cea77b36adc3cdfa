//! Handles the routes that write, read, take and count tuples.

use super::render::{self, add_header};
use super::{RequestContext, blocking_if_large};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use space_core::error::Result;
use space_core::space::{Rank, TupleId, check_priority};
use space_core::state_machine::*;
use space_model::id::check_name;
use space_model::job::{NAMESPACE, resembles_job};
use space_model::limits;
use space_model::template::Template;
use space_model::wire::{Explanation, Ids, Tuple, Tuples};
use space_model::xml::{read_tuples, write_tuples};
use std::sync::Arc;

/// Reads the tuples of a write or of a `complete`, and the warnings about the jobs among them.
pub async fn prepare(context: &mut RequestContext, completes: bool) -> Result<(Write, Vec<String>)> {
    let (priority, ttl) = (check_priority(context.get("priority")?.unwrap_or(0))?, context.duration("ttl")?);
    let (bytes, caller) = (context.xml(limits::BODY_BYTES).await?, context.caller.user.clone());
    let (write, jobs, has_lookalike) = blocking_if_large(bytes.len(), move || {
        let documents =
            if completes && bytes.trim_ascii().is_empty() { Vec::new() } else { read_tuples(&bytes)? };
        let (has_lookalike, mut jobs) =
            (documents.iter().any(|document| resembles_job(document.root())), Vec::new());
        Ok((
            Write::prepare(documents, &caller, completes, |job| {
                jobs.push((job.spec.clone(), job.warnings.clone()))
            })?,
            jobs,
            has_lookalike,
        ))
    })
    .await?;
    super::files::check_inputs(context, &context.caller.user, jobs.iter().map(|(spec, _)| spec), []).await?;
    let mut warnings: std::collections::BTreeSet<String> =
        jobs.into_iter().flat_map(|(_, warnings)| warnings).collect();
    warnings.extend(
        has_lookalike
            .then(|| format!("<Job> without xmlns=\"{NAMESPACE}\" is a plain tuple, and does not run")),
    );
    Ok((Write { priority, ttl, ..write }, warnings.into_iter().collect()))
}

pub fn written(
    context: &RequestContext,
    status: StatusCode,
    ranks: &[Rank],
    warnings: Vec<String>,
) -> Result<Response> {
    let ids = Ids { ids: ranks.iter().map(|rank| TupleId(*rank).to_string()).collect(), warnings };
    let mut response = render::message(context, status, "Ids", &ids)?;
    if let [id] = &ids.ids[..] {
        add_header(&mut response, "tuple-id", id);
    }
    Ok(response)
}

pub async fn write(mut context: RequestContext) -> Result<Response> {
    let (write, warnings) = prepare(&mut context, false).await?;
    let Written(ranks) = context.change(write).await?;
    written(&context, StatusCode::CREATED, &ranks, warnings)
}

pub async fn template(context: &mut RequestContext) -> Result<Arc<Template>> {
    Ok(Arc::new(Template::read(&context.xml(limits::TEMPLATE_BYTES).await?)?))
}

pub async fn read(mut context: RequestContext) -> Result<Response> {
    let after = context.get::<TupleId>("after")?.map(|id| id.0);
    let request = Read { after, max: context.max()?.unwrap_or(1), template: template(&mut context).await? };
    found(&context, context.ask(None, request).await?).await
}

pub async fn take(mut context: RequestContext) -> Result<Response> {
    let taker = context
        .text("taker")
        .map(|name| check_name("taker's name", name).map(|()| name.into()))
        .transpose()?;
    let (lease, max) = (context.duration("lease")?, context.max()?.unwrap_or(1));
    let request = Take { lease, taker, max, template: template(&mut context).await? };
    found(&context, context.ask(context.key()?, request).await?).await
}

pub async fn count(mut context: RequestContext) -> Result<Response> {
    let request = Count(template(&mut context).await?);
    let Counted { count, explanation } = context.ask(None, request).await?;
    let response = if context.wants_json() {
        render::json(StatusCode::OK, &count)?
    } else {
        format!("{count}\n").into_response()
    };
    Ok(explained(&context, response, &explanation))
}

fn explained(context: &RequestContext, mut response: Response, explanation: &Explanation) -> Response {
    if context.flag("explain") {
        let indexes =
            if explanation.indexes.is_empty() { "none".into() } else { explanation.indexes.join(", ") };
        add_header(&mut response, "explain-index", &indexes);
        add_header(&mut response, "explain-examined", &explanation.examined.to_string());
    }
    response
}

async fn found(context: &RequestContext, reply: Matches) -> Result<Response> {
    let Matches { found, explanation } = reply;
    let (url, as_json, enveloped) =
        (context.space()?.url.clone(), context.wants_json(), context.text("max").is_some());
    let response = blocking_if_large(found.iter().map(|found| found.body.weight()).sum(), move || {
        let mut tuples: Vec<Tuple> =
            found.into_iter().map(|found| tuple(found, &url)).collect::<Result<_>>()?;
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
    Ok(explained(context, response.await?, &explanation))
}

fn tuple(found: Found, url: &str) -> Result<Tuple> {
    let (lease, lease_seconds) = found.lease.map(|(token, term)| (token, term.as_secs_f64())).unzip();
    let mut tuple = Tuple {
        id: TupleId(found.rank).to_string(),
        lease,
        lease_seconds,
        xml: found.body.xml(url)?,
        ..Tuple::default()
    };
    if let Body::Job(mut job) = found.body {
        job.spec = job.to_run.map_or(job.spec, |spec| *spec);
        tuple.command = job.spec.default_command();
        tuple.inputs =
            Some(job.spec.inputs.iter().map(|input| (input.name.clone(), input.source.clone())).collect());
        (tuple.job, tuple.spec) = (Some(job.info.id), Some(job.spec));
    }
    Ok(tuple)
}
