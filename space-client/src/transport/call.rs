//! Defines a request that can be retried, and its response.

use crate::{Error, Result};
use bytes::Bytes;
use reqwest::Method;
use reqwest::header::HeaderMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::time::Duration;

/// The longest wait of one long poll, so that a dead connection is noticed.
pub(crate) const POLL: Duration = Duration::from_secs(30);

/// One request, which can be sent any number of times.
#[derive(Clone)]
pub(crate) struct Call {
    pub(super) method: Method,
    /// The path segments, relative to the space's URL. If the first is empty, the rest are relative to `/v1`.
    pub(super) path: Vec<String>,
    pub(super) query: Vec<(&'static str, String)>,
    pub(super) body: Option<(&'static str, Bytes)>,
    pub(super) key: Option<String>,
    pub(super) wait: Duration,
}

pub(crate) struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Call {
    pub fn new(method: Method, path: &[&str]) -> Self {
        Self {
            method,
            path: path.iter().map(|part| (*part).into()).collect(),
            query: Vec::new(),
            body: None,
            key: None,
            wait: Duration::ZERO,
        }
    }

    pub fn get(path: &[&str]) -> Self {
        Self::new(Method::GET, path)
    }

    pub fn post(path: &[&str]) -> Self {
        Self::new(Method::POST, path)
    }

    /// Adds an idempotency key, so that a request that changes something can be retried safely.
    pub fn keyed(mut self) -> Self {
        self.key = Some(uuid::Uuid::new_v4().to_string());
        self
    }

    pub fn with(mut self, name: &'static str, value: Option<impl ToString>) -> Self {
        self.query.extend(value.map(|value| (name, value.to_string())));
        self
    }

    pub fn duration(self, name: &'static str, duration: Option<Duration>) -> Self {
        self.with(name, duration.map(|duration| format!("{}ms", duration.as_micros().div_ceil(1000))))
    }

    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait = wait.min(POLL);
        let wait = Some(self.wait).filter(|wait| !wait.is_zero());
        self.duration("wait", wait)
    }

    pub fn body(mut self, kind: &'static str, body: impl Into<Bytes>) -> Self {
        self.body = Some((kind, body.into()));
        self
    }

    pub fn body_size(&self) -> usize {
        self.body.as_ref().map_or(0, |(_, body)| body.len())
    }

    pub fn xml(self, text: impl Into<Bytes>) -> Self {
        self.body("application/xml", text)
    }

    pub fn json(self, message: &impl Serialize) -> Result<Self> {
        Ok(self.body(
            "application/json",
            serde_json::to_vec(message).map_err(|error| Error::Invalid(error.to_string()))?,
        ))
    }
}

impl Answer {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body).map_err(|error| {
            Error::BadReply(format!("the reply is not a Jobspace server's ({error}); check the URL"))
        })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}
