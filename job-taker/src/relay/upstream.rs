//! Forwards one request from the relay to the server.

use crate::staging::Cache;
use axum::http::header::{ACCEPT, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, RANGE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use space_client::Client;
use space_model::wire::{BATCH_CREATED, IDEMPOTENCY_KEY, RELAY};
use std::sync::Arc;

pub struct Upstream {
    pub client: Client,
    pub name: HeaderValue,
    pub cache: Arc<Cache>,
}

impl Upstream {
    /// The headers to forward. The first relay in a chain adds its name.
    pub fn headers(&self, head: &Parts) -> HeaderMap {
        let [relay, key, created] = [RELAY, IDEMPOTENCY_KEY, BATCH_CREATED].map(HeaderName::from_static);
        let names = [ACCEPT, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, RANGE, key, created, relay.clone()];
        let mut headers: HeaderMap = names
            .into_iter()
            .filter_map(|name| Some((name.clone(), head.headers.get(name)?.clone())))
            .collect();
        headers.entry(relay).or_insert_with(|| self.name.clone());
        headers
    }

    pub async fn forward(
        &self,
        head: &Parts,
        headers: HeaderMap,
        body: Option<reqwest::Body>,
    ) -> space_client::Result<reqwest::Response> {
        self.client
            .forward(
                head.method.clone(),
                head.uri.path_and_query().map_or("", |target| target.as_str()),
                headers,
                body,
            )
            .await
    }
}
