//! Identifies the caller by one of our tokens, an OpenID Connect token, a client certificate or a browser session.

mod certificates;
mod identity;
mod oidc;
mod pilots;
mod roles;
mod sessions;
mod tokens;

pub use certificates::ClientCertificates;
pub use identity::Identity;
pub use oidc::{Issuer, Oidc};
pub use roles::{Roles, check_user};
pub use sessions::{Secret, Sessions, cookie_name, link_proof};
pub use tokens::{Tokens, new_token};

use space_core::error::{Result, refuse};
use space_store::{Key, Table};
use std::sync::Arc;

/// What a caller has presented. A token takes precedence over a session, and a session over a certificate.
#[derive(Default)]
pub struct Credentials<'a> {
    pub token: Option<&'a str>,
    pub session: Option<Secret>,
    /// A client certificate in DER form, which the TLS handshake has verified.
    pub certificate: Option<&'a [u8]>,
}

impl<'a> Credentials<'a> {
    pub fn token(token: &'a str) -> Self {
        Self { token: Some(token), ..Self::default() }
    }
}

pub struct Auth {
    pub tokens: Arc<Tokens>,
    pub sessions: Arc<Sessions>,
    pub issuer: Option<Issuer>,
    pub certificates: Option<ClientCertificates>,
}

impl Auth {
    /// Returns a function that keeps the tokens and sessions in step with their records in the system space.
    pub fn observer(&self) -> impl Fn(&Key, Option<&[u8]>) -> Result<()> + use<> {
        let (tokens, sessions) = (self.tokens.clone(), self.sessions.clone());
        move |key, record| match key {
            _ if key.is_in(Table::Token) => tokens.set(key.text()?, record),
            _ if key.is_in(Table::Session) => sessions.set(key.text()?, record),
            _ => Ok(()),
        }
    }

    pub async fn identify(&self, credentials: Credentials<'_>) -> Result<Arc<Identity>> {
        let Credentials { token, session, certificate } = credentials;
        let identity = match (token, &self.issuer, self.certificates.as_ref().zip(certificate)) {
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
