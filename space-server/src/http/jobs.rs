//! Jobs, their results and their outputs.

use super::download::{self, Bytes};
use super::{Asked, batches, blocking, expect_reply, render, sized};
use crate::error::{Result, refuse};
use crate::jobs::{Filter, JobView, Order, ResultPage};
use crate::machine::{Query, Reply, Request};
use crate::space::Token;
use axum::http::StatusCode;
use axum::response::Response;
use space_model::job::{Content, JobInfo, Status};
use space_model::wire::{JobList, Results, live_upload};
use space_model::xml::Element;
use space_model::{NAMESPACE, limits};

async fn view(asked: &Asked) -> Result<JobView> {
    expect_reply!(asked.query(Query::Job(asked.id()?)).await?, Reply::Jobs(mut jobs, _));
    jobs.pop().ok_or_else(super::mismatch)
}

pub fn info(view: JobView, with_data: bool) -> JobInfo {
    let mut info = view.info;
    info.contents_mut().filter(|_| !with_data).for_each(|content| content.data = None);
    info
}

pub async fn get(asked: Asked) -> Result<Response> {
    let view = view(&asked).await?;
    let status = batches::waited(&asked, view.info.status == Status::Done);
    match asked.wants_json() {
        true => render::json(status, &info(view, asked.flag("data"))),
        false => Ok(render::xml(status, format!("{}\n", view.tuple(&asked.space()?.url)?))),
    }
}

pub async fn spec(asked: Asked) -> Result<Response> {
    render::json(StatusCode::OK, &view(&asked).await?.spec)
}

/// Job tuples inside `envelope`, or as JSON whatever `message` makes of their infos.
async fn page<M: serde::Serialize>(
    asked: &Asked,
    views: Vec<JobView>,
    envelope: Element,
    message: impl FnOnce(Vec<JobInfo>) -> M + Send + 'static,
) -> Result<Response> {
    let (url, as_json, with_data) = (asked.space()?.url.clone(), asked.wants_json(), asked.flag("data"));
    sized(views.iter().map(JobView::weight).sum(), move || {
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

pub async fn list(asked: Asked) -> Result<Response> {
    let filter = Filter {
        status: asked.get("status")?,
        outcome: asked.get("outcome")?,
        taker: asked.get("taker")?,
        search: asked.text("search").map(str::to_lowercase),
    };
    let query = Query::Jobs {
        within: asked.get("batch")?,
        filter,
        after: asked.get("after")?,
        max: asked.max()?.unwrap_or(limits::PAGE_ITEMS),
    };
    expect_reply!(asked.query(query).await?, Reply::Jobs(views, next));
    let envelope = next
        .iter()
        .fold(Element::new(NAMESPACE, "Jobs"), |envelope, next| envelope.with_attribute("next", next));
    page(&asked, views, envelope, |jobs| JobList { jobs, next }).await
}

pub async fn results(asked: Asked) -> Result<Response> {
    let order = match asked.text("order") {
        None | Some("finishing") => Order::Finishing,
        Some("index") => Order::Index,
        Some(_) => refuse!(Invalid, "order is either finishing or index"),
    };
    let after = asked.get("after")?.unwrap_or(0);
    let query =
        Query::Results { of: asked.id()?, order, after, max: asked.max()?.unwrap_or(limits::PAGE_ITEMS) };
    expect_reply!(
        asked.query(query).await?,
        Reply::Results(ResultPage { jobs: views, cursors, cursor, complete, created, .. })
    );
    let envelope = Element::new(NAMESPACE, "Results")
        .with_attribute("cursor", cursor.to_string())
        .with_attribute("complete", complete.to_string());
    page(&asked, views, envelope, move |jobs| Results {
        jobs,
        cursors,
        cursor,
        complete,
        created: Some(created),
    })
    .await
}

/// Until the job is DONE, this is what its taker has sent of the stream, and asking for it makes
/// the taker send more.
async fn stream(asked: &Asked, name: &str, content: fn(JobInfo) -> Option<Content>) -> Result<Response> {
    let view = view(asked).await?;
    let decided = view.info.history.iter().rfind(|attempt| Some(&attempt.taker) == view.info.taker.as_ref());
    let attempt = view
        .current
        .as_ref()
        .map(|(_, number, _)| *number)
        .or(decided.map(|attempt| attempt.number))
        .unwrap_or(view.info.attempts);
    let (status, files) = (view.info.status, asked.space()?.files.clone());
    let mut response = match view.current.map(|(secret, _, by)| (Token { rank: view.rank, secret }, by)) {
        Some((token, by)) => {
            asked.ask(None, Request::Follow(token)).await?;
            let upload = live_upload(&token.to_string(), name);
            let file = blocking(move || files.open_upload(by.as_str(), &upload)).await?;
            download::respond(asked, file.map_or(Bytes::Inline(Default::default()), Bytes::Upload)).await?
        }
        None => download::content(asked, content(view.info).unwrap_or_default()).await?,
    };
    render::attach(&mut response, &format!("{}-{name}.txt", asked.id()?));
    render::add_header(&mut response, "job-status", status.as_str());
    render::add_header(&mut response, "job-attempt", &attempt.to_string());
    Ok(response)
}

pub async fn stdout(asked: Asked) -> Result<Response> {
    stream(&asked, "stdout", |info| info.stdout).await
}

pub async fn stderr(asked: Asked) -> Result<Response> {
    stream(&asked, "stderr", |info| info.stderr).await
}

pub async fn file(asked: Asked) -> Result<Response> {
    let (mut info, path) = (view(&asked).await?.info, asked.text("path").unwrap_or_default());
    if !info.files.contains_key(path) {
        let wanted = path.to_owned();
        info = crate::files::outputs::unpack(&asked.space()?.files, info, move |file| file == wanted).await?;
    }
    match info.files.remove(path) {
        Some(content) => download::content(&asked, content).await,
        None => refuse!(NotFound, "job {} is {} and has no file \"{path}\"", info.id, info.status),
    }
}
