//! Messages for tokens, roles, quotas and the audit log. `docs/operating/security.md` explains them.

use super::message;
use crate::{Invalid, invalid, limits};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

/// The user of the token that the server writes into its own access file.
pub const ADMIN: &str = "admin";
/// The wildcard that means every space in a token's roles, and every user in the quotas.
pub const EVERY: &str = "*";

/// What a caller may do in a space. If several roles apply, the last in the order viewer, taker, user, admin wins.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Sees everything, and changes nothing.
    #[default]
    Viewer,
    /// Runs the jobs of many owners, and can access only the jobs that it holds.
    Taker,
    /// Sees and changes their own jobs, tuples and files.
    User,
    /// Sees and changes everything.
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Viewer => "viewer",
            Self::Taker => "taker",
            Self::User => "user",
            Self::Admin => "admin",
        })
    }
}

impl std::str::FromStr for Role {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let all = [Self::Viewer, Self::Taker, Self::User, Self::Admin];
        match all.into_iter().find(|role| role.to_string() == text) {
            Some(role) => Ok(role),
            None => invalid!("\"{text}\" is not a role; the roles are admin, user, taker and viewer"),
        }
    }
}

message! {
    #[serde(deny_unknown_fields)]
    pub struct NewToken {
        pub name: String,
        /// The user who owns whatever is created with the token. By default this is the token's name.
        pub user: Option<String>,
        /// The role for each space, by its name. `*` applies to all other spaces.
        pub roles: BTreeMap<String, Role>,
        /// How long the token is valid. By default it is valid until it is revoked.
        pub expires_seconds: Option<f64>,
    }

    /// Requests a token that lets a pilot act as a taker for the caller, and do nothing else.
    #[serde(deny_unknown_fields)]
    pub struct NewPilotToken {
        /// If set, the pilot takes only this owner's jobs.
        pub owner: Option<String>,
        pub expires_seconds: f64,
    }

    pub struct TokenInfo {
        pub name: String,
        pub user: String,
        pub roles: BTreeMap<String, Role>,
        #[cfg_attr(feature = "openapi", schema(value_type = String, format = DateTime))]
        pub created: Timestamp,
        #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, format = DateTime))]
        pub expires: Option<Timestamp>,
        /// The secret. It is included only in the reply that creates the token.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub token: Option<String>,
    }

    /// A one-time code that signs a browser in to the dashboard.
    pub struct SignIn {
        pub code: String,
        /// How long the code is valid.
        pub expires_seconds: f64,
    }

    /// A secret that a browser gets along with its session cookie. The cookie is valid only together with it.
    pub struct Session {
        pub proof: String,
        /// Takes its place in links, as the parameter `proof`.
        pub link: String,
    }

    pub struct TokenList {
        pub tokens: Vec<TokenInfo>,
    }

    /// A user's limits. `queued`, `running`, `tuples` and `bytes` apply to each space, and the others to the whole server.
    #[derive(Copy)]
    pub struct Quota {
        /// Jobs that are not DONE.
        pub queued: Option<u64>,
        /// Jobs that takers hold.
        pub running: Option<u64>,
        pub tuples: Option<u64>,
        /// The total size of tuples, descriptions, results and files.
        pub bytes: Option<u64>,
        /// Requests that wait, and watchers.
        pub waiters: Option<u64>,
        /// Requests a second.
        pub rate: Option<u64>,
        /// The user's share of the takers, relative to other users; 1 by default.
        pub weight: Option<u64>,
    }

    pub struct Quotas {
        /// Quotas by user name. Fields that are not set are taken from the entry `*`, except for the user `admin`.
        pub users: BTreeMap<String, Quota>,
    }

    /// What counts against a quota.
    #[derive(Copy)]
    pub struct Usage {
        pub queued: u64,
        pub running: u64,
        pub tuples: u64,
        pub bytes: u64,
        pub waiters: u64,
    }

    /// A user's quota and usage in one space.
    pub struct Account {
        pub user: String,
        /// The role is given only in the caller's own account.
        pub role: Option<Role>,
        pub quota: Quota,
        pub usage: Usage,
    }

    /// An audit log entry for a request that changed something or was denied.
    pub struct AuditEntry {
        #[cfg_attr(feature = "openapi", schema(value_type = String, format = DateTime))]
        pub time: Timestamp,
        /// None if the caller was not known.
        pub user: Option<String>,
        /// How the caller authenticated: `token NAME`, `JWT` or `certificate`.
        pub via: Option<String>,
        pub address: String,
        /// The method and the path.
        pub action: String,
        pub status: u16,
        /// What the request created, such as `batch 12`.
        pub detail: Option<String>,
        /// The request's id, as in the log and the header X-Request-Id.
        pub request: Option<String>,
        /// Above 1 if the entry sums up several similar requests within one minute.
        pub count: u64,
    }

    pub struct AuditPage {
        pub entries: Vec<AuditEntry>,
        /// The `after` for the next page, if there is one.
        pub next: Option<String>,
    }
}

impl Quotas {
    /// A user's effective quota, with the defaults filled in.
    pub fn of(&self, user: &str) -> Quota {
        let set = |name| self.users.get(name).copied().unwrap_or_default();
        let (own, all) = (set(user), set(EVERY));
        if user == ADMIN {
            return own;
        }
        Quota {
            queued: own.queued.or(all.queued),
            running: own.running.or(all.running),
            tuples: own.tuples.or(all.tuples),
            bytes: own.bytes.or(all.bytes),
            waiters: own.waiters.or(all.waiters).or(Some(limits::USER_WAITERS)),
            rate: own.rate.or(all.rate).or(Some(limits::USER_RATE)),
            weight: own.weight.or(all.weight),
        }
    }
}

/// The contents of an access file.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AccessFile {
    pub url: String,
    /// May be empty if a client certificate is given.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub token: String,
    pub space: Option<String>,
    /// The hash of the server's public key, as [`pin`] writes it. If it is set, the certificate is not checked otherwise.
    pub pin: Option<String>,
    /// Additional certificate authorities to trust. This, `certificate` and `key` are each PEM text or the path of a PEM file.
    pub ca: Option<String>,
    /// The client certificate, whose private key is in `key`.
    pub certificate: Option<String>,
    pub key: Option<String>,
}

/// Formats a public key's SHA-256 as a pin, in the form of curl's `--pinnedpubkey`.
pub fn pin(digest: &[u8]) -> String {
    format!("sha256//{}", BASE64_STANDARD.encode(digest))
}
