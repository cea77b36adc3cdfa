//! Manages browser sessions and the one-time codes that start them. Only hashes are stored.
//!
//! A browser sends its cookies to every port of a host, and with requests that other pages make. So a session's secret has two
//! halves: the cookie, which no script can read, and a proof, which only the dashboard's own origin has.

use super::{Identity, Roles, Tokens};
use crate::random::{hex, random_seed};
use crate::registry::System;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use space_core::error::{Kind, Result, refuse};
use space_model::limits;
use space_model::wire::{Role, SignIn};
use space_store::{Key, Table, Tx, decode};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    user: String,
    roles: BTreeMap<String, Role>,
    /// The lookup key of the token that requested the sign-in, and when that token expires.
    parent: Option<u64>,
    parent_expires: Option<Timestamp>,
    until: Timestamp,
}

pub struct Secret {
    pub cookie: String,
    /// See [`link_proof`].
    pub proof: String,
}

/// The form of a page's proof that stands in links, and so in logs and histories. Only downloads accept it, and the proof itself
/// cannot be had from it.
pub fn link_proof(proof: &str) -> String {
    hash("link", proof)
}

#[derive(Default)]
pub struct Sessions(RwLock<HashMap<String, Record>>);

fn hash(kind: &str, secret: &str) -> String {
    format!("{:x}", Sha256::new().chain_update(kind).chain_update(secret).finalize())
}

fn key(hash: &str) -> Key {
    Key::new(Table::Session).name(hash)
}

fn random() -> String {
    hex(random_seed())
}

/// The name differs for each session, so that two servers on one host do not overwrite each other's cookies.
pub fn cookie_name(proof: &str) -> String {
    format!("jobspace-{:.12}", hash("name", proof))
}

impl Secret {
    /// Builds the secret from a request's proof and its `Cookie` headers.
    pub fn find<'a>(proof: &str, headers: impl Iterator<Item = &'a str>) -> Self {
        let name = cookie_name(proof);
        let mut cookies =
            headers.flat_map(|header| header.split(';')).filter_map(|pair| pair.trim().split_once('='));
        Self {
            cookie: cookies.find(|(its, _)| *its == name).unwrap_or_default().1.into(),
            proof: proof.into(),
        }
    }

    fn hash(&self) -> String {
        hash("session", &format!("{} {}", self.cookie, self.proof))
    }
}

impl Record {
    fn lasting(self, life: Duration) -> Self {
        let until = Timestamp::now().saturating_add(life).unwrap_or(Timestamp::MAX);
        Self { until: until.min(self.parent_expires.unwrap_or(until)), ..self }
    }
}

/// The methods that take a `System` block.
impl Sessions {
    fn all(&self) -> RwLockReadGuard<'_, HashMap<String, Record>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn current(&self, hash: &str) -> Option<Record> {
        self.all().get(hash).filter(|record| record.until > Timestamp::now()).cloned()
    }

    /// Applies a changed record of the system space. `None` means that it was deleted.
    pub fn set(&self, hash: &str, record: Option<&[u8]>) -> Result<()> {
        let (record, mut all) =
            (record.map(decode).transpose()?, self.0.write().unwrap_or_else(PoisonError::into_inner));
        all.remove(hash);
        all.extend(record.map(|record| (hash.into(), record)));
        Ok(())
    }

    fn make_room(&self, tx: &mut Tx<'_>, user: &str) {
        let (all, now) = (self.all(), Timestamp::now());
        all.iter().filter(|(_, record)| record.until <= now).for_each(|(hash, _)| tx.delete(key(hash)));
        let own = || all.iter().filter(|(_, record)| record.user == user && record.until > now);
        let first =
            own().min_by_key(|(_, record)| record.until).filter(|_| own().count() >= limits::USER_SESSIONS);
        first.into_iter().for_each(|(hash, _)| tx.delete(key(hash)));
    }

    pub fn invite(&self, system: &System, identity: &Identity) -> Result<SignIn> {
        let (user, roles, code) = (identity.user.to_string(), identity.roles.0.clone(), random());
        let record = Record {
            user,
            roles,
            parent: identity.token,
            parent_expires: identity.expires,
            until: Timestamp::MAX,
        }
        .lasting(limits::SIGN_IN_LIFE);
        system.change(|tx| {
            self.make_room(tx, &record.user);
            tx.put(key(&hash("code", &code)), &record)
        })?;
        Ok(SignIn {
            code,
            expires_seconds: record.until.duration_since(Timestamp::now()).as_secs_f64().max(0.0).round(),
        })
    }

    /// Exchanges a one-time code for a new session. Returns its secret, the page's proof and its user.
    pub fn start(&self, system: &System, tokens: &Tokens, code: &str) -> Result<(Secret, String, String)> {
        let (code, proof) = (hash("code", code), random());
        let secret = Secret { cookie: random(), proof: link_proof(&proof) };
        let invited = || {
            let record = self
                .current(&code)
                .filter(|record| record.parent.is_none_or(|parent| tokens.by_hash_prefix(parent).is_some()));
            record.ok_or_else(|| {
                Kind::Unauthorized
                    .because("this link was used before, or has expired; `space dashboard` makes a new one")
            })
        };
        // The code is checked first, so that an unauthenticated caller cannot cause a commit.
        let user = invited()?.user;
        system.change(|tx| {
            tx.delete(key(&code));
            tx.put(key(&secret.hash()), &invited()?.lasting(limits::SESSION_LIFE))
        })?;
        Ok((secret, proof, user))
    }

    pub fn end(&self, system: &System, secret: &Secret) -> Result<()> {
        system.change(|tx| {
            tx.delete(key(&secret.hash()));
            Ok(())
        })
    }

    pub(super) fn identify(&self, tokens: &Tokens, secret: &Secret) -> Result<Arc<Identity>> {
        let found = self.current(&secret.hash()).and_then(|record| match record.parent {
            Some(parent) => Some((tokens.by_hash_prefix(parent)?.revoked.clone(), record)),
            None => Some((None, record)),
        });
        let Some((revoked, record)) = found else {
            refuse!(Unauthorized, "the session has ended; `space dashboard` makes a new link")
        };
        Ok(Arc::new(Identity {
            user: record.user.into(),
            via: "dashboard".into(),
            roles: Roles(record.roles),
            expires: Some(record.until),
            revoked,
            is_browser: true,
            ..Identity::default()
        }))
    }
}
