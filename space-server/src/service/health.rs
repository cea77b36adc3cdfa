//! Tells whether this server should be restarted, and whether it should be sent requests.

use super::admission::Authorized;
use super::permission::can;
use space_core::error::{Result, refuse, stopping};
use std::time::Duration;

/// A round that takes this long has hung. A database statement times out sooner.
const STUCK: Duration = Duration::from_secs(120);

/// Anybody may ask, so the errors name no space and no path.
impl Authorized<can::Connect> {
    /// An unreachable database does not fail this, since a restart would not help.
    pub fn check_live(&self) -> Result<()> {
        if self.service.registry.all().iter().any(|space| space.engine.round_time() > STUCK) {
            refuse!(Unavailable, "a space has hung for minutes, perhaps on its disk; restart this server");
        }
        Ok(())
    }

    pub fn check_ready(&self) -> Result<()> {
        if self.service.stopping.is_cancelled() {
            return Err(stopping());
        }
        self.service.check_heartbeat()?;
        if self.service.registry.all().iter().any(|space| space.engine.has_failed()) {
            refuse!(Unavailable, "the store cannot be written to; the server's log has the cause");
        }
        self.check_live()
    }
}
