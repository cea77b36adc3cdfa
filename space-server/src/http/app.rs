//! Holds what all HTTP requests share.

use super::forward::Forwarder;
use crate::service::Service;
use std::sync::Arc;
use std::time::Duration;

pub struct App {
    pub service: Arc<Service>,
    /// `None` unless the server shares a database with others.
    pub forwarder: Option<Forwarder>,
    /// Counts requests by status class, such as `2xx`.
    pub requests: prometheus::IntCounterVec,
    /// A body that makes no progress for this long is given up.
    pub stall: Duration,
    pub behind_proxy: bool,
    /// Builds the OpenAPI document. It is passed in, since it describes the handler that serves it.
    pub openapi: fn() -> serde_json::Value,
}
