//! Whether a server should be restarted, and whether it should be sent requests.

use super::RequestContext;
use crate::engine::stopping;
use crate::error::{Kind, Result, refuse};
use axum::response::{IntoResponse, Response};
use std::time::Duration;

/// No round takes this long, and a statement to the database is given up sooner.
const STUCK: Duration = Duration::from_secs(120);

fn ok() -> Result<Response> {
    Ok(([("content-type", "text/plain")], "ok\n").into_response())
}

/// A lost database is no reason: a restart would not bring it back.
pub async fn live(context: RequestContext) -> Result<Response> {
    if context.app.registry.all().iter().any(|space| space.engine.round_time() > STUCK) {
        refuse!(Unavailable, "a space has hung for minutes, perhaps on its disk; restart this server");
    }
    ok()
}

/// Anybody may ask, so the reasons name no space and no path.
pub async fn ready(context: RequestContext) -> Result<Response> {
    let app = &context.app;
    if app.stopping.is_cancelled() {
        return Err(stopping());
    }
    app.forwarder.iter().try_for_each(|forwarder| forwarder.cluster.check_touch())?;
    if app.registry.all().iter().any(|space| space.engine.has_failed()) {
        return Err(
            Kind::Unavailable.because("the store cannot be written to; the server's log has the cause")
        );
    }
    live(context).await
}
