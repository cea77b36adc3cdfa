//! Implements the REST interface. Its handlers parse a request, make a call of the service, and render the reply.

mod access_log;
mod app;
mod forward;
mod handlers;
mod json;
mod middleware;
mod openapi;
mod parameters;
pub mod render;
mod request;
mod route;
mod routes;
mod service_document;

pub use access_log::LOG_TARGET;
pub use openapi::openapi;

use crate::config::Config;
use crate::service::Service;
use axum::Router;
use axum::routing::{MethodFilter, on};
use space_core::error::Kind;
use space_core::meters::counters;
use std::sync::Arc;

pub fn router(service: Arc<Service>, config: &Config) -> Router {
    let app = Arc::new(app::App {
        forwarder: forward::Forwarder::new(&service, config.stall),
        service,
        requests: counters("jobspace_requests_total", "Requests that were answered.", &["class"]),
        stall: config.stall,
        behind_proxy: config.behind_proxy,
        openapi,
    });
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
