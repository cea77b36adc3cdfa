//! Describes who is calling, and how long their credential lasts.

use super::Roles;
use jiff::Timestamp;
use space_core::error::{Error, Kind, Result, refuse};
use std::sync::Arc;
use std::time::Duration;
use tokio_util::sync::CancellationToken;

/// An authenticated user. The default is nobody, who may make only public calls.
#[derive(Default)]
pub struct Identity {
    pub user: Arc<str>,
    /// How the caller authenticated, for the audit log.
    pub via: String,
    pub(crate) roles: Roles,
    pub(super) expires: Option<Timestamp>,
    pub(super) revoked: Option<CancellationToken>,
    /// For a pilot's token: cancelled when the key that signed it is replaced.
    pub(super) key_replaced: Option<CancellationToken>,
    /// The lookup key (the first 8 bytes of the hash) of the caller's token, if it is one of ours.
    pub(super) token: Option<u64>,
    pub(crate) is_pilot: bool,
    pub(crate) is_browser: bool,
    /// For a site's pilot: the only owner whose jobs it takes.
    pub(crate) serves: Option<Arc<str>>,
}

impl Identity {
    pub(crate) fn has_expired(&self) -> bool {
        self.expires.is_some_and(|expires| expires <= Timestamp::now())
    }

    fn ended(&self) -> Error {
        Kind::Unauthorized.because(format!("the {} was revoked or has expired; get a new one", self.via))
    }

    /// Fails for nobody, and if the credential has ended since it was authenticated.
    pub(crate) fn check_current(&self) -> Result<()> {
        if self.user.is_empty() {
            refuse!(Unauthorized, "this needs a token");
        }
        let is_replaced = self.key_replaced.as_ref().is_some_and(CancellationToken::is_cancelled);
        if self.is_revoked() || is_replaced || self.has_expired() { Err(self.ended()) } else { Ok(()) }
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.revoked.as_ref().is_some_and(CancellationToken::is_cancelled)
    }

    /// Completes once the credential is revoked or has expired, with the error for its requests.
    pub(crate) async fn end(&self) -> Error {
        let expiry = async {
            let Some(expires) = self.expires else { return std::future::pending().await };
            while let Ok(left) = Duration::try_from(expires.duration_since(Timestamp::now())) {
                Box::pin(tokio::time::sleep(left.min(Duration::from_secs(60)))).await;
            }
        };
        match (self.revoked.as_ref(), self.key_replaced.as_ref()) {
            // Boxing this rare case keeps the future small for all other callers.
            (Some(one), Some(other)) => {
                _ = Box::pin(one.run_until_cancelled(other.run_until_cancelled(expiry))).await
            }
            (Some(only), None) | (None, Some(only)) => _ = only.run_until_cancelled(expiry).await,
            (None, None) => expiry.await,
        }
        self.ended()
    }
}
