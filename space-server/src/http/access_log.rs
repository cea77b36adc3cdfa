//! Gives each request an id, and records it in the audit log, the server's log and the request counter.

use super::app::App;
use super::parameters::Parameters;
use super::render::{AuditDetail, refusal};
use super::route::Route;
use crate::service::{Class, Identity, Right};
use axum::http::HeaderValue;
use axum::http::request::Parts;
use axum::response::Response;
use space_core::error::Result;
use space_model::text::excerpt;
use space_model::wire::{AuditEntry, REQUEST_ID};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

/// The `tracing` target of log lines about requests.
pub const LOG_TARGET: &str = "request";

/// The status in the audit log of a request whose caller hung up. It may have been carried out.
const HUNG_UP: u16 = 499;

/// Collects the facts about one request, and logs them when it is dropped.
pub struct AccessLog {
    pub app: Arc<App>,
    pub route: &'static Route,
    pub parameters: Arc<Parameters>,
    pub address: Option<IpAddr>,
    /// Once `receive` has succeeded, this is `None` only on a public route.
    pub identity: Option<Arc<Identity>>,
    /// The request was forwarded, so the server that carries it out logs it instead.
    pub is_forwarded: bool,
    id: HeaderValue,
    began: Instant,
    status: u16,
    detail: Option<String>,
    refusal: Option<String>,
}

/// Uses the caller's request id if it is short and plain, or else a random one. It is copied, so that it does not keep the
/// connection's buffer alive.
fn request_id(head: &Parts) -> HeaderValue {
    let is_plain = |id: &&[u8]| {
        (1..=64).contains(&id.len())
            && id.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte))
    };
    match head.headers.get(REQUEST_ID).map(HeaderValue::as_bytes).filter(is_plain) {
        Some(id) => HeaderValue::from_bytes(id),
        None => format!("{:016x}", fastrand::u64(..)).try_into(),
    }
    .unwrap_or(0.into())
}

impl AccessLog {
    pub fn new(app: Arc<App>, route: &'static Route, head: &mut Parts) -> Self {
        let id = request_id(head);
        if app.forwarder.is_some() {
            head.headers.insert(REQUEST_ID, id.clone());
        }
        Self {
            app,
            route,
            parameters: Arc::default(),
            address: None,
            identity: None,
            is_forwarded: false,
            id,
            began: Instant::now(),
            status: HUNG_UP,
            detail: None,
            refusal: None,
        }
    }

    fn id(&self) -> &str {
        self.id.to_str().unwrap_or_default()
    }

    /// A span that adds the request id to everything logged inside it.
    pub fn span(&self) -> tracing::Span {
        tracing::info_span!(target: LOG_TARGET, "request", request = self.id())
    }

    pub fn end(mut self, answer: Result<Response>) -> Response {
        self.refusal = answer.as_ref().err().map(|error| error.detail.clone());
        let mut response = answer.unwrap_or_else(refusal);
        (self.status, self.detail) = (
            response.status().as_u16(),
            response.extensions_mut().remove().map(|AuditDetail(detail)| detail),
        );
        let headers = response.headers_mut();
        headers.insert(REQUEST_ID, self.id.clone());
        // The takers' many replies skip these headers, since they reach no browser and no cache.
        if self.route.method == "GET" || self.route.rule.right != Right::Work || self.detail.is_some() {
            headers.insert("x-content-type-options", HeaderValue::from_static("nosniff"));
            headers
                .entry("content-security-policy")
                .or_insert(HeaderValue::from_static("default-src 'none'; frame-ancestors 'none'"));
            headers.entry("cache-control").or_insert(HeaderValue::from_static("no-store"));
        }
        response
    }

    fn action(&self) -> String {
        // A lease's token is a secret, so it is left out. So is an upload's name, which for live output contains that token.
        let shown = |part: &str| match part.strip_prefix('{').map(|name| name.trim_matches(['*', '}'])) {
            None | Some("lease" | "upload") => part.to_owned(),
            Some(name) => excerpt(self.parameters.named(name).unwrap_or_default()).into(),
        };
        let path: Vec<_> = self.route.full_path().split('/').map(shown).collect();
        format!("{} {}", self.route.method, path.join("/"))
    }

    /// How many requests of this class get their own audit line each minute, or `None` if they are not audited.
    fn audited_lines(&self) -> Option<u64> {
        let (route, has_detail) = (self.route, self.detail.is_some());
        match (self.status, route.rule.right) {
            (401 | 403 | 429, _) => Some(10),
            _ if route.is_for_admins() => Some(u64::MAX),
            _ if route.method == "GET" => None,
            (_, Right::Work | Right::Change | Right::Known) => {
                (route.rule.class != Class::Heartbeat || has_detail).then_some(100)
            }
            _ => has_detail.then_some(100),
        }
    }
}

impl Drop for AccessLog {
    fn drop(&mut self) {
        if self.is_forwarded {
            return;
        }
        let (identity, class) = (self.identity.as_ref(), (self.status / 100).clamp(1, 5) as usize);
        self.app.requests.with_label_values(&[["1xx", "2xx", "3xx", "4xx", "5xx"][class - 1]]).inc();
        let user = identity.map(|identity| &*identity.user);
        let is_audited = self.audited_lines().is_some_and(|lines| {
            let request_class = (
                identity.map(|identity| identity.user.clone()),
                self.route.method.as_str(),
                self.route.path,
                self.status,
            );
            self.app.service.audit.record(request_class, lines, || AuditEntry {
                time: jiff::Timestamp::now(),
                user: user.map(String::from),
                via: identity.map(|identity| identity.via.clone()),
                address: self.address.map(|address| address.to_string()).unwrap_or_default(),
                action: self.action(),
                status: self.status,
                detail: self.detail.clone(),
                request: Some(self.id().into()),
                count: 0,
            })
        });
        macro_rules! log {
            ($level:ident) => {
                tracing::$level!(
                    target: LOG_TARGET,
                    request = self.id(),
                    user,
                    action = self.action(),
                    status = self.status,
                    seconds = self.began.elapsed().as_secs_f64(),
                    detail = self.detail.as_deref().or(self.refusal.as_deref()),
                    "answered"
                )
            };
        }
        if is_audited || self.refusal.is_some() && self.identity.is_some() && self.status != 429 {
            log!(info)
        } else {
            log!(debug)
        }
    }
}
