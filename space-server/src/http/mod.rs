//! Implements the REST interface. Handlers parse a request, ask a space's engine, and render the reply.

mod access;
mod access_log;
mod audit;
mod backup;
mod batches;
mod control;
mod dashboard;
mod download;
mod exchange;
mod files;
mod forward;
mod health;
mod history;
mod jobs;
mod json;
mod leases;
mod metrics;
mod middleware;
mod openapi;
mod parameters;
mod rate_limiter;
pub mod render;
mod request_context;
mod routes;
mod sources;
mod spaces;
mod tuples;
mod watch;

pub use access_log::LOG_TARGET;
pub use audit::Audit;
pub use forward::Forwarder;
pub use openapi::openapi;
pub use rate_limiter::RateLimiter;

use crate::auth::Auth;
use crate::registry::Registry;
use axum::Router;
use axum::routing::{MethodFilter, on};
use parameters::Parameters;
use request_context::RequestContext;
use space_core::error::{Kind, Result};
use std::sync::Arc;

pub struct App {
    pub registry: Arc<Registry>,
    /// `None` unless the server shares a database with others.
    pub forwarder: Option<Forwarder>,
    pub stopping: tokio_util::sync::CancellationToken,
    pub auth: Auth,
    pub rate_limiter: Arc<RateLimiter>,
    pub audit: Audit,
    pub webhooks: crate::tasks::Webhooks,
    /// Counts requests by status class, such as `2xx`.
    pub requests: prometheus::IntCounterVec,
    /// A body that makes no progress for this long is given up.
    pub stall: std::time::Duration,
    pub behind_proxy: bool,
}

pub fn router(app: Arc<App>) -> Router {
    let mut router = Router::new();
    for route in routes::ROUTES {
        let Ok(method) = MethodFilter::try_from(route.method.clone()) else { continue };
        let app = app.clone();
        let handle = move |request| middleware::serve(app, route, request);
        router = router.route(&route.full_path(), on(method, handle));
    }
    router
        .fallback(async || {
            render::refusal(Kind::NotFound.because("there is no such route; /openapi.json lists them all"))
        })
        .method_not_allowed_fallback(async || {
            render::refusal(
                Kind::MethodNotAllowed
                    .because("this route takes another method; /openapi.json lists them all"),
            )
        })
}

/// Runs blocking or slow work on tokio's blocking pool, away from the threads that serve requests.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| match error.is_panic() {
        true => Kind::Internal.because("an internal error; the log has its cause"),
        false => space_core::error::stopping(),
    })?
}

/// Runs small work inline and large work with [`blocking`]. Switching threads costs more than parsing or
/// rendering a few kilobytes.
async fn blocking_if_large<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if bytes < 32 << 10 { work() } else { blocking(work).await }
}
