//! Handles the routes for a space's history, and for a batch's failures, timeline and report.

use super::{RequestContext, blocking, render};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use space_core::error::{Result, refuse};
use space_core::jobs::{Filter, Wanted};
use space_core::state_machine::*;
use space_model::id::Id;
use space_model::job::{JobInfo, Outcome};
use space_model::limits;
use space_model::wire::Failures;
use std::time::Duration;

/// A report lists the first this many jobs, plus up to this many failed ones.
const REPORTED: usize = 1_000;

pub async fn events(context: RequestContext) -> Result<Response> {
    let wanted = Wanted {
        after: context.get("after")?.unwrap_or(0),
        since: context.since()?,
        batch: None,
        notable: context.flag("notable"),
        latest: context.flag("latest"),
        max: context.max()?.unwrap_or(limits::PAGE_ITEMS),
    };
    let history = context.query(GetHistory(wanted, context.get("batch")?)).await?;
    render::json(StatusCode::OK, &history)
}

pub async fn trend(context: RequestContext) -> Result<Response> {
    let span = context.duration("since")?.unwrap_or(Duration::from_secs(600));
    let trend = context.query(GetTrend(span)).await?;
    render::json(StatusCode::OK, &trend)
}

pub async fn failures(context: RequestContext) -> Result<Response> {
    let Failures { groups } = context.query(GetFailures(context.id()?)).await?;
    render::json(StatusCode::OK, &Failures { groups })
}

fn whole_batch(context: &RequestContext) -> Result<Id> {
    match context.id()? {
        id @ (Id::Batch(_) | Id::Last) => Ok(id),
        id => refuse!(Invalid, "this is kept for whole batches, and {id} is none; name one, such as 12"),
    }
}

pub async fn timeline(context: RequestContext) -> Result<Response> {
    let timeline = context.query(GetTimeline(whole_batch(&context)?)).await?;
    render::json(StatusCode::OK, &timeline)
}

async fn reported_jobs(context: &RequestContext, id: &Id, outcome: Option<Outcome>) -> Result<Vec<JobInfo>> {
    let filter = Filter { outcome, ..Filter::default() };
    let query = ListJobs { within: Some(id.clone()), filter, after: None, max: REPORTED };
    let JobPage { jobs: views, .. } = context.query(query).await?;
    Ok(views.into_iter().map(|view| super::jobs::info(view, false)).collect())
}

pub async fn report(context: RequestContext) -> Result<Response> {
    let status = context.query(GetStatus(whole_batch(&context)?)).await?;
    let (id, name) = (Id::Batch(status.batch), format!("batch-{}.html", status.batch));
    let Failures { groups: failures } = context.query(GetFailures(id.clone())).await?;
    let timeline = context.query(GetTimeline(id.clone())).await?;
    let steps = ListSteps { of: id.clone(), after: 0, max: limits::PAGE_ITEMS };
    let steps = context.query(steps).await?;
    let mut jobs = reported_jobs(&context, &id, None).await?;
    let last = jobs.last().map_or(0, |job| job.index);
    jobs.extend(
        reported_jobs(&context, &id, Some(Outcome::Failed)).await?.into_iter().filter(|job| job.index > last),
    );
    jobs.iter_mut().for_each(|job| (job.history, job.files) = Default::default());
    let space = context.space()?.name.clone();
    let page = blocking(move || {
        let summary = format!("Batch {}: {}", status.batch, status.summary());
        let data = serde_json::json!({
            "space": space, "made": Timestamp::now(), "status": status, "failures": failures,
            "timeline": timeline, "steps": steps, "jobs": jobs,
        });
        Ok(crate::web::report(&summary, &data))
    });
    let mut response = ([("content-type", "text/html; charset=utf-8")], page.await?).into_response();
    render::attach(&mut response, &name);
    Ok(response)
}
