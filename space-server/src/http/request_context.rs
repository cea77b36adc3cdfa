//! Gives a handler its request: the authenticated caller, the checked parameters, the body and the space's engine.

use super::middleware::Admission;
use super::rate_limiter::BodyPermit;
use super::routes::Route;
use super::{App, Parameters};
use crate::files::{Hold, is_granted, mentions};
use crate::registry::NamedSpace;
use axum::body::{Body, Bytes, HttpBody};
use axum::http::header::{ACCEPT, AsHeaderName, CONTENT_TYPE};
use axum::http::request::Parts;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use space_core::caller::Caller;
use space_core::error::{Kind, Result, refuse};
use space_core::space::Keyed;
use space_core::state_machine::Request;
use space_model::id::Id;
use space_model::units::{format_size, parse_duration};
use space_model::wire::IDEMPOTENCY_KEY;
use space_model::{limits, text::excerpt};
use std::fmt::Display;
use std::str::FromStr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A body that is read into memory must arrive at this many bytes a second or more.
const SLOWEST: u64 = 1024;
/// A body up to this size needs no memory permit, since the connection limit bounds their total. Requests that wait for long
/// never have a larger body.
const SMALL_BODY: usize = limits::TEMPLATE_BYTES;

pub struct RequestContext {
    pub app: Arc<App>,
    pub caller: Caller,
    /// None on a public route.
    pub admission: Option<Arc<Admission>>,
    head: Parts,
    parameters: Arc<Parameters>,
    /// The lock only lets handlers share the request across awaits.
    body: Mutex<Body>,
    /// What [`Self::body`] has read.
    bytes: Bytes,
    /// Keep the files that the request names from being removed.
    holds: Mutex<Vec<Hold>>,
    /// The memory reserved for a large body.
    room: Option<BodyPermit>,
}

impl RequestContext {
    pub fn new(
        app: Arc<App>,
        route: &Route,
        (caller, admission): (Caller, Option<Arc<Admission>>),
        parameters: Arc<Parameters>,
        head: Parts,
        body: Body,
    ) -> Result<Self> {
        parameters.check(route.query)?;
        let (body, bytes) = (Mutex::new(body), Bytes::new());
        Ok(Self {
            app,
            caller,
            admission,
            head,
            parameters,
            body,
            bytes,
            holds: Mutex::default(),
            room: None,
        })
    }

    pub fn header(&self, name: impl AsHeaderName) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    pub fn session(&self) -> Option<crate::auth::Secret> {
        super::middleware::session(&self.head, &self.parameters)
    }

    pub fn wants_json(&self) -> bool {
        self.header(ACCEPT).is_some_and(|accept| accept.contains("application/json"))
    }

    pub fn sends_json(&self) -> bool {
        self.header(CONTENT_TYPE).is_some_and(|kind| kind.to_ascii_lowercase().contains("json"))
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.parameters.text(name)
    }

    pub fn flag(&self, name: &str) -> bool {
        let is_no = |value: &str| ["false", "0", "no", "off"].iter().any(|no| value.eq_ignore_ascii_case(no));
        self.parameters.all().any(|(given, value)| given == name && !is_no(value))
    }

    fn read<T, E: Display>(&self, name: &str, read: impl FnOnce(&str) -> Result<T, E>) -> Result<Option<T>> {
        self.text(name)
            .map(|text| {
                read(text)
                    .map_err(|error| Kind::Invalid.because(format!("{name}={}: {error}", excerpt(text))))
            })
            .transpose()
    }

    pub fn get<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>> {
        self.read(name, str::parse)
    }

    /// A duration that must be above zero.
    pub fn duration(&self, name: &str) -> Result<Option<Duration>> {
        match self.read(name, parse_duration)? {
            Some(Duration::ZERO) => refuse!(Invalid, "{name} must be longer than zero"),
            duration => Ok(duration),
        }
    }

    /// The time that the `since` parameter points back to, or 1970 if it is absent.
    pub fn since(&self) -> Result<jiff::Timestamp> {
        Ok(self
            .duration("since")?
            .and_then(|span| jiff::Timestamp::now().checked_sub(span).ok())
            .unwrap_or_default())
    }

    pub fn wait(&self) -> Result<Duration> {
        match self.read("wait", |text| if text == "0" { Ok(Duration::ZERO) } else { parse_duration(text) })? {
            Some(wait) if wait > limits::WAIT => {
                refuse!(Invalid, "a request waits at most a day; repeat it to wait longer")
            }
            wait => Ok(wait.unwrap_or_default()),
        }
    }

    /// The `max` parameter, capped at one page.
    pub fn max(&self) -> Result<Option<usize>> {
        match self.get::<usize>("max")? {
            Some(0) => refuse!(Invalid, "max must be at least 1"),
            max => Ok(max.map(|max| max.min(limits::PAGE_ITEMS))),
        }
    }

    pub fn id(&self) -> Result<Id> {
        Ok(self.text("id").unwrap_or_default().parse()?)
    }

    pub fn space(&self) -> Result<Arc<NamedSpace>> {
        self.app.registry.get(self.text("space").unwrap_or_default())
    }

    /// If another server owns this space, forwards this request and returns the reply. With `info_only`, it
    /// asks for the space's info as JSON instead.
    pub async fn forward_to_owner(
        &self,
        name: &str,
        info_only: bool,
    ) -> Result<Option<axum::response::Response>> {
        let Some((forwarder, peer)) = self.app.forwarder.as_ref().zip(self.head.extensions.get()) else {
            return Ok(None);
        };
        let Some(owner) = forwarder.locate(&self.app.registry, name, false).await? else { return Ok(None) };
        let mut head = self.head.clone();
        if info_only {
            head.uri = format!("/v1/spaces/{name}").parse().unwrap_or_default();
            head.headers.insert(ACCEPT, axum::http::HeaderValue::from_static("application/json"));
            head.headers.remove("content-length");
        }
        forwarder.send(owner, peer, head, self.bytes.clone().into()).await.map(Some)
    }

    /// The body's pieces as they arrive.
    pub fn stream(&self) -> impl futures_util::Stream<Item = Result<Bytes>> + Unpin + use<> {
        let pieces =
            std::mem::take(&mut *self.body.lock().unwrap_or_else(PoisonError::into_inner)).into_data_stream();
        Box::pin(futures_util::stream::unfold((pieces, self.app.stall), async |(mut pieces, stall)| {
            let piece = match tokio::time::timeout(stall, pieces.next()).await {
                Ok(piece) => {
                    piece?.map_err(|error| Kind::Invalid.because(format!("the body was cut short: {error}")))
                }
                Err(_) => Err(Kind::Stalled.because("the body stalled; send it again")),
            };
            Some((piece, (pieces, stall)))
        }))
    }

    /// The whole body, which is refused as soon as it is known to pass `limit`.
    pub async fn body(&mut self, limit: usize) -> Result<Bytes> {
        let too_large = || {
            Kind::TooLarge.because(format!(
                "the body passes this route's limit of {}; send it in parts, and large data as a file",
                format_size(limit as u64)
            ))
        };
        let length = self.body.get_mut().unwrap_or_else(PoisonError::into_inner).size_hint().exact();
        let length = length.map(|length| length.try_into().unwrap_or(usize::MAX));
        if length.is_some_and(|length| length > limit) {
            return Err(too_large());
        }
        // While this waits for memory, the body stays in the socket, which slows its sender down.
        let most = length.unwrap_or(limit);
        if let Some(admission) = self.admission.as_ref().filter(|_| most > SMALL_BODY) {
            self.room = Some(Box::pin(admission.pass.room(most)).await);
        }
        let (mut pieces, mut bytes, began) =
            (self.stream(), Vec::with_capacity(length.unwrap_or(0)), Instant::now());
        while let Some(piece) = pieces.next().await {
            bytes.extend_from_slice(&piece?);
            if bytes.len() > limit {
                return Err(too_large());
            } else if began.elapsed() > self.app.stall + Duration::from_secs(bytes.len() as u64 / SLOWEST) {
                refuse!(Stalled, "the body came at less than {SLOWEST} bytes a second; send it again");
            }
        }
        self.room =
            self.room.take().filter(|_| bytes.len() > SMALL_BODY).map(|room| room.shrunk_to(bytes.len()));
        self.bytes = bytes.into();
        self.hold_files(&self.bytes);
        Ok(self.bytes.clone())
    }

    /// Frees the body and the headers before a long wait. The headers would keep a buffer of the connection alive.
    pub fn free_head_and_body(&mut self) {
        (self.bytes, self.room, self.head.headers, self.head.uri, self.head.extensions) = Default::default();
    }

    /// Returns a blocking function that tells whether the caller may use a stored file.
    pub fn file_access_check(&self) -> Result<impl Fn(&str) -> Result<bool> + Send + use<>> {
        let (store, caller) = (self.app.registry.database.space(self.space()?.number), self.caller.clone());
        Ok(move |hash: &str| Ok(caller.sees_all || is_granted(&*store, hash, &caller.user)?))
    }

    /// Keeps the files that these bytes name from being removed while the request is under way.
    pub fn hold_files(&self, bytes: &[u8]) {
        if let Some(mentions) =
            Some(mentions(bytes).collect::<Vec<_>>()).filter(|mentions| !mentions.is_empty())
            && let Ok(space) = self.space()
        {
            self.holds.lock().unwrap_or_else(PoisonError::into_inner).push(space.files.hold(mentions));
        }
    }

    /// Unpins the files that the request names. Call it after the commit, when records keep those files alive. With
    /// `are_results`, each mention of a file stands for a separate upload, and removes one pin.
    pub async fn unpin_files(&self, are_results: bool) {
        let holds = std::mem::take(&mut *self.holds.lock().unwrap_or_else(PoisonError::into_inner));
        if !holds.is_empty()
            && let Ok(file_access_check) = self.file_access_check()
        {
            // Errors are ignored, since a leftover pin only delays the file's removal.
            super::blocking(move || Hold::unpin(holds, are_results, file_access_check)).await.ok();
        }
    }

    /// A body that is to be read as XML.
    pub async fn xml(&mut self, limit: usize) -> Result<Bytes> {
        let bytes = self.body(limit).await?;
        if bytes.trim_ascii_start().starts_with(b"{") {
            refuse!(
                Invalid,
                "line 1, column 1: this is not XML; where a route takes JSON, declare it with \"Content-Type: application/json\""
            );
        }
        Ok(bytes)
    }

    pub async fn json<T: DeserializeOwned + Send + 'static>(&mut self) -> Result<T> {
        let bytes = self.body(limits::BODY_BYTES).await?;
        super::blocking_if_large(bytes.len(), move || super::json::from_bytes(&bytes)).await
    }

    /// Sends a request that stores none of the files it names. With an idempotency key, a repeat gets the first reply.
    pub async fn ask<R: Request>(&self, key: Option<&[u8]>, request: R) -> Result<R::Reply> {
        let (keyed, wait) = (key.map(|key| self.keyed(key)), self.wait()?);
        self.space()?.engine.call(self.caller.clone(), keyed, wait, request).await
    }

    /// Like [`Self::ask`], for a request that stores the files it names. They are unpinned afterwards.
    pub async fn change_with_key<R: Request>(&self, key: Option<&[u8]>, request: R) -> Result<R::Reply> {
        let reply = self.ask(key, request).await?;
        self.unpin_files(false).await;
        Ok(reply)
    }

    pub fn keyed(&self, key: &[u8]) -> Keyed {
        // `wait` is left out of the comparison, because a repeat may have less time left to wait.
        let same = self
            .parameters
            .all()
            .filter(|(name, _)| *name != "wait")
            .flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
        let parts = [self.head.method.as_str().as_bytes(), self.head.uri.path().as_bytes(), &self.bytes]
            .into_iter()
            .chain(same);
        Keyed::new(&self.caller.user, key, &parts.collect::<Vec<_>>())
    }

    /// The idempotency key. An empty one counts as absent.
    pub fn key(&self) -> Result<Option<&[u8]>> {
        match self.head.headers.get(IDEMPOTENCY_KEY).map(|key| key.as_bytes()).filter(|key| !key.is_empty()) {
            Some(key) if key.len() > limits::NAME_BYTES => {
                refuse!(Invalid, "an idempotency key has at most {} bytes", limits::NAME_BYTES)
            }
            key => Ok(key),
        }
    }

    pub async fn change<R: Request>(&self, request: R) -> Result<R::Reply> {
        self.change_with_key(self.key()?, request).await
    }

    pub async fn query<R: Request>(&self, query: R) -> Result<R::Reply> {
        self.ask(None, query).await
    }
}
