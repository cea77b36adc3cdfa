//! Identifies the caller by one of our tokens, an OpenID Connect token, a client certificate or a browser session.

mod admin;
mod certificates;
mod oidc;
mod pilots;
mod roles;
mod sessions;
mod tokens;

pub use admin::AdminToken;
pub use certificates::ClientCertificates;
pub use oidc::{Issuer, Oidc};
pub use roles::{Roles, check_user};
pub use sessions::{Secret, Sessions, cookie_name};
pub use tokens::{Tokens, new_token, token_from};

use jiff::Timestamp;
use space_core::error::{Result, refuse};
use std::sync::Arc;
use std::time::Duration;
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub struct Identity {
    pub user: Arc<str>,
    /// How the caller authenticated, for the audit log.
    pub via: String,
    pub roles: Roles,
    expires: Option<Timestamp>,
    revoked: Option<CancellationToken>,
    /// For a pilot's token: cancelled when the key that signed it is replaced.
    key_replaced: Option<CancellationToken>,
    /// The lookup key (the first 8 bytes of the hash) of the caller's token, if it is one of ours.
    token: Option<u64>,
    pub is_pilot: bool,
    pub is_browser: bool,
    /// For a site's pilot: the only owner whose jobs it takes.
    pub serves: Option<Arc<str>>,
}

impl Identity {
    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|expires| expires <= Timestamp::now())
    }

    fn is_revoked(&self) -> bool {
        self.revoked.as_ref().is_some_and(CancellationToken::is_cancelled)
    }

    /// Completes once the credential is revoked or has expired.
    pub async fn end(&self) {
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
    }
}

pub struct Auth {
    pub tokens: Arc<Tokens>,
    pub admin: Arc<AdminToken>,
    pub sessions: Arc<Sessions>,
    pub issuer: Option<Issuer>,
    pub certificates: Option<ClientCertificates>,
}

impl Auth {
    /// A token takes precedence over a session, and a session over the connection's certificate.
    pub async fn identify(
        &self,
        authorization: Option<&str>,
        session: Option<Secret>,
        certificate: Option<&[u8]>,
    ) -> Result<Arc<Identity>> {
        let bearer = authorization
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let identity = match (
            bearer.map(|(_, token)| token.trim()),
            &self.issuer,
            self.certificates.as_ref().zip(certificate),
        ) {
            (Some(token), ..) if token.starts_with(pilots::PREFIX) => self.tokens.find_pilot(token)?,
            (Some(token), Some(issuer), _) if token.contains('.') => Box::pin(issuer.identify(token)).await?,
            (Some(token), ..) => match self.tokens.find(token) {
                Some(identity) => identity,
                None => refuse!(
                    Unauthorized,
                    "the token is wrong or was revoked; ask an admin for a new one, made with `space token create`; the admin's own is in the server's access.toml"
                ),
            },
            (None, ..) if let Some(secret) = session => self.sessions.identify(&self.tokens, &secret)?,
            (None, _, Some((users, certificate))) => users.identify(certificate)?,
            (None, _, None) => refuse!(
                Unauthorized,
                "the token is missing; send \"Authorization: Bearer TOKEN\" with the one in your access file"
            ),
        };
        if let Some(expires) = identity.expires.filter(|_| identity.has_expired()) {
            refuse!(
                Unauthorized,
                "the {} of {} expired at {expires:.0}; get a new one",
                identity.via,
                identity.user
            );
        }
        Ok(identity)
    }
}
