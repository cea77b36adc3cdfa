//! Streams changes as server-sent events. The stream pulls them from the log only as fast as its reader takes them, so a slow
//! reader costs the space nothing.

use super::{RequestContext, tuples};
use crate::registry::NamedSpace;
use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use space_core::caller::Caller;
use space_core::error::{Error, Kind, Result};
use space_core::state_machine::*;
use space_model::limits;
use space_model::template::Template;
use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::OwnedSemaphorePermit;

/// An idle stream sends its position in the log this often, which also shows that it is alive.
const HEARTBEAT: Duration = Duration::from_secs(15);

struct Watcher {
    space: Arc<NamedSpace>,
    caller: Caller,
    template: Arc<Template>,
    after: Option<u64>,
    as_json: bool,
    _permit: OwnedSemaphorePermit,
}

/// The final event, which says why the stream ends.
pub fn last_event(error: &Error) -> String {
    format!("event: error\ndata: {}\n\n", serde_json::json!(super::render::problem(error)))
}

pub async fn watch(mut context: RequestContext) -> Result<Response> {
    let resumed = context.header("last-event-id").map(str::parse).transpose();
    let resumed = resumed.map_err(|_| Kind::Invalid.because("Last-Event-ID must be the id of an event"))?;
    let (space, after) = (context.space()?, resumed.or(context.get("after")?));
    let full =
        |_| Kind::Busy.because(format!("this space has {} watchers, which is its limit", limits::WATCHERS));
    let _permit = space.watchers.clone().try_acquire_owned().map_err(full)?;
    let template = tuples::template(&mut context).await?;
    let mut watcher = Watcher {
        space,
        caller: context.caller.clone(),
        template,
        after,
        as_json: context.wants_json(),
        _permit,
    };
    // The reply starts only once the watcher has its position in the log, so it misses nothing that is written later.
    let first = watcher.next(Duration::ZERO).await?;
    let stream = futures_util::stream::unfold((Some(first), Some(watcher)), async |(first, watcher)| {
        let mut watcher = watcher?;
        let next = match first {
            Some(first) => Ok(first),
            None => watcher.next(HEARTBEAT).await,
        };
        Some(match next {
            Ok(text) => (Ok::<_, Infallible>(text), (None, Some(watcher))),
            Err(error) => (Ok(last_event(&error)), (None, None)),
        })
    });
    let headers = [
        (CONTENT_TYPE.as_str(), "text/event-stream"),
        (CACHE_CONTROL.as_str(), "no-cache"),
        ("x-accel-buffering", "no"),
    ];
    Ok((headers, Body::from_stream(stream)).into_response())
}

impl Watcher {
    /// Returns the next events, or a heartbeat comment if none come within `patience`.
    async fn next(&mut self, patience: Duration) -> Result<String> {
        let (start, mut text) = (Instant::now(), String::new());
        loop {
            let query = ReadEvents { template: self.template.clone(), after: self.after };
            let wait = patience.saturating_sub(start.elapsed());
            let EventPage { events, after } =
                self.space.engine.call(self.caller.clone(), None, wait, query).await?;
            self.after = Some(after);
            events.into_iter().try_for_each(|seen| self.render(seen, &mut text))?;
            if !text.is_empty() {
                return Ok(text);
            } else if start.elapsed() >= patience {
                return Ok(format!(": at {after}\n\n"));
            }
        }
    }

    fn render(&self, seen: TupleEvent, text: &mut String) -> Result<()> {
        let event = seen.event(&self.space.url)?;
        write!(text, "id: {}\nevent: {}\n", event.id, event.kind).ok();
        let data =
            if self.as_json { serde_json::json!(event).to_string() } else { event.xml.replace("\r\n", "\n") };
        data.split(['\n', '\r']).for_each(|line| text.extend(["data: ", line, "\n"]));
        text.push('\n');
        Ok(())
    }
}
