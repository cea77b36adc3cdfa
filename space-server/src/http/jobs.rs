//! Handles the routes that read jobs, their results and their outputs.

use super::download::{self, Bytes};
use super::{RequestContext, batches, blocking, blocking_if_large, render};
use axum::http::StatusCode;
use axum::response::Response;
use space_core::error::{Result, refuse};
use space_core::jobs::{Filter, JobView, Order, ResultPage};
use space_core::space::Token;
use space_core::state_machine::*;
use space_model::job::{Content, JobInfo, Status};
use space_model::wire::{JobList, Results, live_upload};
use space_model::xml::Element;
use space_model::{NAMESPACE, limits};

async fn view(context: &RequestContext) -> Result<JobView> {
    context.query(GetJob(context.id()?)).await
}

pub fn info(view: JobView, with_data: bool) -> JobInfo {
    let mut info = view.info;
    info.contents_mut().filter(|_| !with_data).for_each(|content| content.data = None);
    info
}

pub async fn get(context: RequestContext) -> Result<Response> {
    let view = view(&context).await?;
    let status = batches::waited(&context, view.info.status == Status::Done);
    match context.wants_json() {
        true => render::json(status, &info(view, context.flag("data"))),
        false => Ok(render::xml(status, format!("{}\n", view.tuple(&context.space()?.url)?))),
    }
}

pub async fn spec(context: RequestContext) -> Result<Response> {
    render::json(StatusCode::OK, &view(&context).await?.spec)
}

/// Renders a page of jobs: in XML as Job tuples inside `envelope`, or in JSON as the value that `message` builds.
async fn page<M: serde::Serialize>(
    context: &RequestContext,
    views: Vec<JobView>,
    envelope: Element,
    message: impl FnOnce(Vec<JobInfo>) -> M + Send + 'static,
) -> Result<Response> {
    let (url, as_json, with_data) =
        (context.space()?.url.clone(), context.wants_json(), context.flag("data"));
    blocking_if_large(views.iter().map(JobView::weight).sum(), move || {
        if as_json {
            return render::json(
                StatusCode::OK,
                &message(views.into_iter().map(|view| info(view, with_data)).collect()),
            );
        }
        let tuples = views.iter().map(|view| view.tuple(&url)).collect::<Result<Vec<_>>>()?;
        Ok(render::xml(StatusCode::OK, format!("{}\n", envelope.with_children(tuples))))
    })
    .await
}

pub async fn list(context: RequestContext) -> Result<Response> {
    let filter = Filter {
        status: context.get("status")?,
        outcome: context.get("outcome")?,
        taker: context.get("taker")?,
        search: context.text("search").map(str::to_lowercase),
    };
    let query = ListJobs {
        within: context.get("batch")?,
        filter,
        after: context.get("after")?,
        max: context.max()?.unwrap_or(limits::PAGE_ITEMS),
    };
    let JobPage { jobs: views, next } = context.query(query).await?;
    let envelope = next
        .iter()
        .fold(Element::new(NAMESPACE, "Jobs"), |envelope, next| envelope.with_attribute("next", next));
    page(&context, views, envelope, |jobs| JobList { jobs, next }).await
}

pub async fn results(context: RequestContext) -> Result<Response> {
    let order = match context.text("order") {
        None | Some("finishing") => Order::Finishing,
        Some("index") => Order::Index,
        Some(_) => refuse!(Invalid, "order is either finishing or index"),
    };
    let after = context.get("after")?.unwrap_or(0);
    let query =
        ListResults { of: context.id()?, order, after, max: context.max()?.unwrap_or(limits::PAGE_ITEMS) };
    let ResultPage { jobs: views, cursors, cursor, complete, created, .. } = context.query(query).await?;
    let envelope = Element::new(NAMESPACE, "Results")
        .with_attribute("cursor", cursor.to_string())
        .with_attribute("complete", complete.to_string());
    page(&context, views, envelope, move |jobs| Results {
        jobs,
        cursors,
        cursor,
        complete,
        created: Some(created),
    })
    .await
}

/// Sends a job's stdout or stderr. Until the job is DONE, this is what its taker has uploaded so far, and the
/// request makes the taker send more.
async fn stream(
    context: &RequestContext,
    name: &str,
    content: fn(JobInfo) -> Option<Content>,
) -> Result<Response> {
    let view = view(context).await?;
    let decided = view.info.history.iter().rfind(|attempt| Some(&attempt.taker) == view.info.taker.as_ref());
    let attempt = view
        .current
        .as_ref()
        .map(|(_, number, _)| *number)
        .or(decided.map(|attempt| attempt.number))
        .unwrap_or(view.info.attempts);
    let (status, files) = (view.info.status, context.space()?.files.clone());
    let mut response = match view.current.map(|(secret, _, by)| (Token { rank: view.rank, secret }, by)) {
        Some((token, by)) => {
            context.ask(None, FollowOutput(token)).await?;
            let upload = live_upload(&token.to_string(), name);
            let file = blocking(move || files.open_upload(by.as_str(), &upload)).await?;
            download::respond(context, file.map_or(Bytes::Inline(Default::default()), Bytes::Upload)).await?
        }
        None => download::content(context, content(view.info).unwrap_or_default()).await?,
    };
    render::attach(&mut response, &format!("{}-{name}.txt", context.id()?));
    render::add_header(&mut response, "job-status", status.as_str());
    render::add_header(&mut response, "job-attempt", &attempt.to_string());
    Ok(response)
}

pub async fn stdout(context: RequestContext) -> Result<Response> {
    stream(&context, "stdout", |info| info.stdout).await
}

pub async fn stderr(context: RequestContext) -> Result<Response> {
    stream(&context, "stderr", |info| info.stderr).await
}

pub async fn file(context: RequestContext) -> Result<Response> {
    let (mut info, path) = (view(&context).await?.info, context.text("path").unwrap_or_default());
    if !info.files.contains_key(path) {
        let wanted = path.to_owned();
        info =
            crate::files::outputs::unpack(&context.space()?.files, info, move |file| file == wanted).await?;
    }
    match info.files.remove(path) {
        Some(content) => download::content(&context, content).await,
        None => refuse!(NotFound, "job {} is {} and has no file \"{path}\"", info.id, info.status),
    }
}
