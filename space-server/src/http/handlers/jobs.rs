//! Handles the routes that read jobs, their results and their outputs.

use super::batches::waited;
use super::download;
use crate::blocking::blocking_if_large;
use crate::http::parameters::{
    AFTER, AS_RUN, BATCH, DATA, MAX, OUTCOME, PATH, RESULT_ORDER, SEARCH, STATUS, STDOUT, TAKER,
};
use crate::http::render::{self, add_header};
use crate::http::request::HttpRequest;
use crate::service::{Authorized, OutputStream, can};
use axum::http::StatusCode;
use axum::response::Response;
use space_core::error::{Result, refuse};
use space_core::jobs::{Filter, JobView, Order, ResultPage};
use space_core::state_machine::JobPage;
use space_model::NAMESPACE;
use space_model::job::{JobInfo, Status};
use space_model::wire::{JobList, Results};
use space_model::xml::Element;

/// Which small outputs a reply in JSON includes.
#[derive(Clone, Copy)]
struct Included {
    all: bool,
    stdout: bool,
}

impl Included {
    fn in_reply_to(request: &HttpRequest) -> Self {
        Self { all: request.flag(DATA), stdout: request.flag(STDOUT) }
    }
}

fn info(view: JobView, included: Included) -> JobInfo {
    let mut info = view.info;
    let stdout = info.stdout.take_if(|_| included.stdout);
    info.contents_mut().filter(|_| !included.all).for_each(|content| content.data = None);
    info.stdout = stdout.or(info.stdout);
    info
}

pub async fn get(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    let view = caller.job(request.id()?).await?;
    let status = waited(&request, view.info.status == Status::Done);
    match request.wants_json() {
        true => render::json(status, &info(view, Included::in_reply_to(&request))),
        false => Ok(render::xml(status, format!("{}\n", view.tuple(&caller.space_url()?)?))),
    }
}

pub async fn spec(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    let id = request.id()?;
    let job = if request.flag(AS_RUN) { caller.job_as_run(id).await } else { caller.job(id).await };
    render::json(StatusCode::OK, &job?.spec)
}

/// Renders a page of jobs: in XML as Job tuples inside `envelope`, or in JSON as the value that `message` builds.
async fn page<M: serde::Serialize>(
    request: &HttpRequest,
    views: Vec<JobView>,
    envelope: Element,
    message: impl FnOnce(Vec<JobInfo>) -> M + Send + 'static,
) -> Result<Response> {
    let (url, as_json, included) =
        (request.admission.space_url()?, request.wants_json(), Included::in_reply_to(request));
    blocking_if_large(views.iter().map(JobView::weight).sum(), move || {
        if as_json {
            return render::json(
                StatusCode::OK,
                &message(views.into_iter().map(|view| info(view, included)).collect()),
            );
        }
        let tuples = views.iter().map(|view| view.tuple(&url)).collect::<Result<Vec<_>>>()?;
        Ok(render::xml(StatusCode::OK, format!("{}\n", envelope.with_children(tuples))))
    })
    .await
}

pub async fn list(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    let filter = Filter {
        status: request.get(STATUS)?,
        outcome: request.get(OUTCOME)?,
        taker: request.get(TAKER)?,
        search: request.get(SEARCH)?,
    };
    let JobPage { jobs: views, next } =
        caller.jobs(request.get(BATCH)?, filter, request.get(AFTER)?, request.get(MAX)?).await?;
    let envelope = next
        .iter()
        .fold(Element::new(NAMESPACE, "Jobs"), |envelope, next| envelope.with_attribute("next", next));
    page(&request, views, envelope, |jobs| JobList { jobs, next }).await
}

pub async fn results(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    let order = match request.text(RESULT_ORDER) {
        None | Some("finishing") => Order::Finishing,
        Some("index") => Order::Index,
        Some(_) => refuse!(Invalid, "order is either finishing or index"),
    };
    let ResultPage { jobs: views, cursors, cursor, complete, created, restored, .. } =
        caller.results(request.id()?, order, request.get(AFTER)?.unwrap_or(0), request.get(MAX)?).await?;
    let envelope = Element::new(NAMESPACE, "Results")
        .with_attribute("cursor", cursor.to_string())
        .with_attribute("complete", complete.to_string());
    page(&request, views, envelope, move |jobs| Results {
        jobs,
        cursors,
        cursor,
        complete,
        created: Some(created),
        restored,
    })
    .await
}

async fn output(
    caller: Authorized<can::View>,
    request: HttpRequest,
    stream: OutputStream,
) -> Result<Response> {
    let output = caller.output(request.id()?, stream).await?;
    let name = format!("{}-{}.txt", request.id()?, stream.name());
    let mut response = download::respond(&request, output.download, &name).await?;
    add_header(&mut response, "job-status", output.status.as_str());
    add_header(&mut response, "job-attempt", &output.attempt.to_string());
    Ok(response)
}

pub async fn stdout(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    output(caller, request, OutputStream::Stdout).await
}

pub async fn stderr(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    output(caller, request, OutputStream::Stderr).await
}

pub async fn file(caller: Authorized<can::View>, request: HttpRequest) -> Result<Response> {
    let path = request.segment(PATH);
    let file = caller.result_file(request.id()?, path).await?;
    download::respond(&request, file, path.rsplit('/').next().unwrap_or(path)).await
}
