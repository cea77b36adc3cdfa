//! Streams changes as server-sent events, only as fast as the reader takes them.

use crate::http::parameters::AFTER;
use crate::http::render;
use crate::http::request::HttpRequest;
use crate::service::{Authorized, can};
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use space_core::error::{Kind, Result};
use space_model::wire::Event;
use std::convert::Infallible;
use std::fmt::Write;
use std::time::Duration;

/// An idle stream sends its position in the log this often, which also shows that it is alive.
const HEARTBEAT: Duration = Duration::from_secs(15);

/// Renders some events as one chunk. Without any, it is a comment with the position in the log.
fn chunk((events, position): (Vec<Event>, u64), as_json: bool) -> String {
    let mut text = if events.is_empty() { format!(": at {position}\n\n") } else { String::new() };
    for event in events {
        write!(text, "id: {}\nevent: {}\n", event.id, event.kind).ok();
        let data =
            if as_json { serde_json::json!(event).to_string() } else { event.xml.replace("\r\n", "\n") };
        data.split(['\n', '\r']).for_each(|line| text.extend(["data: ", line, "\n"]));
        text.push('\n');
    }
    text
}

pub async fn watch(caller: Authorized<can::Watch>, mut request: HttpRequest) -> Result<Response> {
    let resumed = request.header("last-event-id").map(str::parse).transpose();
    let resumed = resumed.map_err(|_| Kind::Invalid.because("Last-Event-ID must be the id of an event"))?;
    let (after, as_json) = (resumed.or(request.get(AFTER)?), request.wants_json());
    let mut watcher = caller.watch(request.template().await?, after)?;
    // The reply starts only once the watcher has its position in the log, so it misses nothing that is written later.
    let first = chunk(watcher.next(Duration::ZERO).await?, as_json);
    let rest = stream::unfold(Some(watcher), move |watcher| async move {
        let mut watcher = watcher?;
        Some(match watcher.next(HEARTBEAT).await {
            Ok(events) => (chunk(events, as_json), Some(watcher)),
            Err(error) => (render::last_event(&error), None),
        })
    });
    let headers =
        [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
    Ok((headers, Body::from_stream(stream::iter([first]).chain(rest).map(Ok::<_, Infallible>)))
        .into_response())
}
