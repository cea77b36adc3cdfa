//! Holds what all calls share, and identifies callers.

use super::audit::Audit;
use super::rate_limiter::RateLimiter;
use crate::auth::{Auth, Credentials, Identity};
use crate::cluster::Cluster;
use crate::installation::AdminToken;
use crate::registry::Registry;
use crate::tasks::Webhooks;
use space_core::error::Result;
use space_core::state_machine::ReleaseAll;
use std::sync::Arc;
use tokio_util::sync::CancellationToken;

/// A running server, as its front ends see it.
pub struct Service {
    pub(crate) registry: Arc<Registry>,
    /// `None` unless the server shares a database with others.
    pub(crate) cluster: Option<Arc<Cluster>>,
    pub(crate) stopping: CancellationToken,
    pub(crate) auth: Auth,
    pub(crate) admin_token: Arc<AdminToken>,
    pub(crate) rate_limiter: Arc<RateLimiter>,
    pub(crate) webhooks: Webhooks,
    /// Each front end records its requests here, in its own words.
    pub audit: Audit,
}

impl Service {
    pub async fn authenticate(&self, credentials: Credentials<'_>) -> Result<Arc<Identity>> {
        self.check_heartbeat()?;
        self.auth.identify(credentials).await
    }

    /// Ends every lease. A program that runs its server and its only taker in one process calls this at the start.
    pub async fn release_all(&self) -> Result<()> {
        for space in self.registry.all() {
            space.engine.call_as_admin(ReleaseAll).await?;
        }
        Ok(())
    }

    /// Frees the room of purged jobs now, and not in the background.
    pub async fn remove_unused_files(&self) -> Result<()> {
        crate::tasks::collect_now(&self.registry).await
    }

    /// Fails if this server has lost touch with a shared database, so that it may have missed a token's revocation.
    pub(super) fn check_heartbeat(&self) -> Result<()> {
        self.cluster.iter().try_for_each(|cluster| cluster.check_heartbeat())
    }
}
