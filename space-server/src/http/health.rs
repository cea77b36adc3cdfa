//! Answers the liveness and readiness probes: whether to restart this server, and whether to send it requests.

use super::RequestContext;
use axum::response::{IntoResponse, Response};
use space_core::error::stopping;
use space_core::error::{Kind, Result, refuse};
use std::time::Duration;

/// A round that takes this long has hung. A database statement times out sooner.
const STUCK: Duration = Duration::from_secs(120);

fn ok() -> Result<Response> {
    Ok(([("content-type", "text/plain")], "ok\n").into_response())
}

/// The liveness probe. An unreachable database does not fail it, since a restart would not help.
pub async fn live(context: RequestContext) -> Result<Response> {
    if context.app.registry.all().iter().any(|space| space.engine.round_time() > STUCK) {
        refuse!(Unavailable, "a space has hung for minutes, perhaps on its disk; restart this server");
    }
    ok()
}

/// The readiness probe. It needs no token, so its errors name no space and no path.
pub async fn ready(context: RequestContext) -> Result<Response> {
    let app = &context.app;
    if app.stopping.is_cancelled() {
        return Err(stopping());
    }
    app.forwarder.iter().try_for_each(|forwarder| forwarder.cluster.check_heartbeat())?;
    if app.registry.all().iter().any(|space| space.engine.has_failed()) {
        return Err(
            Kind::Unavailable.because("the store cannot be written to; the server's log has the cause")
        );
    }
    live(context).await
}
