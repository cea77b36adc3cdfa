//! Gives a handler its request: the parameters, the headers and the body.

use super::app::App;
use super::parameters::{PROOF, Parameters, WAIT};
use crate::auth::link_proof;
use crate::blocking::blocking_if_large;
use crate::service::{Admission, BodyPermit, Idempotency, Secret};
use axum::body::{Body, Bytes, HttpBody};
use axum::http::header::{ACCEPT, AsHeaderName, CONTENT_TYPE, COOKIE};
use axum::http::request::Parts;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use space_core::error::{Kind, Result, refuse};
use space_model::limits;
use space_model::template::Template;
use space_model::units::format_size;
use space_model::wire::IDEMPOTENCY_KEY;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A body that is read into memory must arrive at this many bytes a second or more.
const SLOWEST: u64 = 1024;
/// A body up to this size needs no memory permit, since the connection limit bounds their total. Requests that wait for long
/// never have a larger body.
const SMALL_BODY: usize = limits::TEMPLATE_BYTES;

/// A request that has been admitted. It derefs to its parameters.
pub struct HttpRequest {
    pub app: Arc<App>,
    pub admission: Arc<Admission>,
    head: Parts,
    parameters: Arc<Parameters>,
    /// The lock only lets handlers share the request across awaits.
    body: Mutex<Body>,
    /// What [`Self::body`] has read.
    bytes: Bytes,
    /// The memory reserved for a large body.
    room: Option<BodyPermit>,
}

impl std::ops::Deref for HttpRequest {
    type Target = Parameters;

    fn deref(&self) -> &Parameters {
        &self.parameters
    }
}

/// Reads both halves of a browser's session secret. A link cannot set a header, so it has its own form of the proof in the query.
pub fn session(head: &Parts, parameters: &Parameters) -> Option<Secret> {
    let proof = head.headers.get("jobspace-proof").and_then(|value| value.to_str().ok()).map(link_proof);
    let proof = proof.or(parameters.text(PROOF).map(String::from))?;
    Some(Secret::find(&proof, head.headers.get_all(COOKIE).iter().filter_map(|value| value.to_str().ok())))
}

impl HttpRequest {
    pub fn new(
        app: Arc<App>,
        admission: Arc<Admission>,
        parameters: Arc<Parameters>,
        head: Parts,
        body: Body,
    ) -> Self {
        Self { app, admission, head, parameters, body: body.into(), bytes: Bytes::new(), room: None }
    }

    pub fn header(&self, name: impl AsHeaderName) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    pub fn session(&self) -> Option<Secret> {
        session(&self.head, &self.parameters)
    }

    pub fn wants_json(&self) -> bool {
        self.header(ACCEPT).is_some_and(|accept| accept.contains("application/json"))
    }

    pub fn sends_json(&self) -> bool {
        self.header(CONTENT_TYPE).is_some_and(|kind| kind.to_ascii_lowercase().contains("json"))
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
        let Some(owner) = forwarder.locate(name, false).await? else { return Ok(None) };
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
        if most > SMALL_BODY {
            self.room = Box::pin(self.admission.reserve_memory(most)).await;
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
        Ok(self.bytes.clone())
    }

    /// Frees the body and the headers before a long wait. The headers would keep a buffer of the connection alive.
    pub fn free_head_and_body(&mut self) {
        (self.bytes, self.room, self.head.headers, self.head.uri, self.head.extensions) = Default::default();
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
        blocking_if_large(bytes.len(), move || super::json::from_bytes(&bytes)).await
    }

    pub async fn template(&mut self) -> Result<Template> {
        Ok(Template::read(&self.xml(limits::TEMPLATE_BYTES).await?)?)
    }

    /// The request's idempotency key, of which an empty one counts as absent, and all that a repeat must have in common
    /// with it. Call this after reading the body.
    pub fn once(&self) -> Idempotency<'_> {
        let key =
            self.head.headers.get(IDEMPOTENCY_KEY).map(|key| key.as_bytes()).filter(|key| !key.is_empty());
        // `wait` is left out, because a repeat may have less time left to wait.
        let parameters = self.all().filter(|(name, _)| *name != WAIT.name);
        let parameters = parameters.flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
        let start = [self.head.method.as_str().as_bytes(), self.head.uri.path().as_bytes(), &self.bytes];
        Idempotency { key, content: start.into_iter().chain(parameters).collect() }
    }
}
