//! Creates, finds and revokes the server's own tokens. Only their hashes are stored.

use super::{Identity, Roles, check_user};
use crate::random::{hex, random_seed};
use crate::registry::System;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use space_core::error::{Result, refuse};
use space_core::tuples::Keyed;
use space_model::id::check_plain_name;
use space_model::wire::{ADMIN, EVERY, NewToken, Role, TokenInfo};
use space_model::{limits, units};
use space_store::{Key, Table, decode};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};
use subtle::ConstantTimeEq;
use tokio_util::sync::CancellationToken;

type Hash = [u8; 32];

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    info: TokenInfo,
    hash: Hash,
    /// The idempotency key of the request that created it, so that a repeat gets the same token.
    keyed: Option<Keyed>,
    salt: Hash,
}

/// The setting that holds the keys of recent revocations, so that a repeat does not revoke a newer token of the same name.
const REVOCATIONS: &str = "revocations";

/// The admin's token, which is in the server's access file and has no record.
#[derive(Default)]
struct Root {
    token: String,
    replaced: CancellationToken,
}

pub struct Tokens {
    root: RwLock<Root>,
    /// Keyed by the first 8 bytes of the hash, so the timing of a lookup reveals nothing about a token.
    by_hash: RwLock<HashMap<u64, (Hash, Arc<Identity>)>>,
    records: Mutex<BTreeMap<String, Record>>,
}

/// Formats a token. The prefix `jsp_` lets secret scanners recognize it.
fn token_from(secret: Hash) -> String {
    format!("jsp_{}", hex(secret))
}

pub fn new_token() -> String {
    token_from(random_seed())
}

fn hash(token: &str) -> Hash {
    Sha256::digest(token).into()
}

fn start(hash: &Hash) -> u64 {
    hash[..8].iter().fold(0, |word, byte| word << 8 | u64::from(*byte))
}

fn key(name: &str) -> Key {
    Key::new(Table::Token).name(name)
}

/// `create` and `revoke` block.
impl Tokens {
    pub fn new(root: String) -> Self {
        let tokens = Self { root: RwLock::default(), by_hash: RwLock::default(), records: Mutex::default() };
        tokens.set_root(root);
        tokens
    }

    /// Sets the admin's token. This ends the previous one, with its requests and sessions, and all pilots' tokens.
    pub fn set_root(&self, token: String) {
        let (new, replaced) = (hash(&token), CancellationToken::new());
        let roles = Roles([(EVERY.into(), Role::Admin)].into());
        let admin = Identity {
            user: ADMIN.into(),
            via: format!("token {ADMIN}"),
            roles,
            revoked: Some(replaced.clone()),
            token: Some(start(&new)),
            ..Identity::default()
        };
        let mut root = self.root.write().unwrap_or_else(PoisonError::into_inner);
        let mut by_hash = self.by_hash.write().unwrap_or_else(PoisonError::into_inner);
        let earlier = std::mem::replace(&mut *root, Root { token, replaced });
        by_hash.remove(&start(&hash(&earlier.token)));
        by_hash.insert(start(&new), (new, admin.into()));
        earlier.replaced.cancel();
    }

    fn read_root(&self) -> RwLockReadGuard<'_, Root> {
        self.root.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn root(&self) -> String {
        self.read_root().token.clone()
    }

    fn records(&self) -> MutexGuard<'_, BTreeMap<String, Record>> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Applies a changed or deleted (`None`) record of the system space. This ends the requests of the
    /// previous token of that name.
    pub fn set(&self, name: &str, record: Option<&[u8]>) -> Result<()> {
        let (record, records) = (record.map(decode).transpose()?, &mut self.records());
        self.forget(records, name);
        record.into_iter().for_each(|record| self.add(records, record));
        Ok(())
    }

    fn add(&self, records: &mut BTreeMap<String, Record>, record: Record) {
        let TokenInfo { name, user, roles, expires, .. } = record.info.clone();
        let identity = Identity {
            user: user.into(),
            via: format!("token {name}"),
            roles: Roles(roles),
            expires,
            revoked: Some(Default::default()),
            token: Some(start(&record.hash)),
            ..Identity::default()
        };
        self.by_hash
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(start(&record.hash), (record.hash, identity.into()));
        records.insert(name, record);
    }

    fn forget(&self, records: &mut BTreeMap<String, Record>, name: &str) {
        let mut by_hash = self.by_hash.write().unwrap_or_else(PoisonError::into_inner);
        let gone = records.remove(name).and_then(|record| by_hash.remove(&start(&record.hash)));
        gone.iter()
            .filter_map(|(_, identity)| identity.revoked.as_ref())
            .for_each(|revoked| revoked.cancel());
    }

    pub fn find(&self, token: &str) -> Option<Arc<Identity>> {
        let (hash, by_hash) = (hash(token), self.by_hash.read().unwrap_or_else(PoisonError::into_inner));
        by_hash
            .get(&start(&hash))
            .filter(|(known, _)| known.ct_eq(&hash).into())
            .map(|(_, identity)| identity.clone())
    }

    pub(super) fn by_hash_prefix(&self, start: u64) -> Option<Arc<Identity>> {
        Some(self.by_hash.read().unwrap_or_else(PoisonError::into_inner).get(&start)?.1.clone())
    }

    /// The key that signs pilots' tokens, and a `CancellationToken` that fires when the key is replaced.
    pub(super) fn signing_key(&self) -> (Hash, CancellationToken) {
        let root = self.read_root();
        (
            Sha256::new().chain_update("pilots").chain_update(&root.token).finalize().into(),
            root.replaced.clone(),
        )
    }

    /// The secret with which the servers of one database authenticate to each other.
    pub fn servers_secret(&self) -> String {
        format!(
            "{:x}",
            Sha256::new().chain_update("servers").chain_update(&self.read_root().token).finalize()
        )
    }

    pub fn list(&self) -> Vec<TokenInfo> {
        self.records().values().map(|record| record.info.clone()).collect()
    }

    /// With an idempotency key, the token is derived from that key, a salt and the admin's token. So a repeat gets the same
    /// token, although the store holds only the salt of these three.
    pub fn create(
        &self,
        system: &System,
        new: NewToken,
        request: Option<(Keyed, Vec<u8>)>,
    ) -> Result<TokenInfo> {
        let NewToken { name, user, roles, expires_seconds } = new;
        let (user, roles, created) = (user.unwrap_or_else(|| name.clone()), Roles(roles), Timestamp::now());
        check_plain_name("token's name", &name)?;
        check_user(&user)?;
        roles.check()?;
        if name == ADMIN {
            refuse!(Conflict, "\"{ADMIN}\" is the name of the server's own token; choose another");
        } else if user == ADMIN && roles.0.values().any(|role| *role != Role::Admin) {
            refuse!(Invalid, "the user {ADMIN} has no other role than admin; name another user");
        } else if expires_seconds
            .is_some_and(|seconds| !(seconds > 0.0 && seconds <= units::LONGEST.as_secs_f64()))
        {
            refuse!(Invalid, "a token lasts longer than zero and less than 100 years");
        }
        let (keyed, secret) =
            request.map_or_else(|| (None, random_seed().into()), |(keyed, key)| (Some(keyed), key));
        let root = hash(&self.root());
        let token = |salt: &Hash| {
            token_from(
                Sha256::new().chain_update(salt).chain_update(root).chain_update(&secret).finalize().into(),
            )
        };
        // The hash is compared because, after the admin's token is replaced, a repeat would derive a
        // token that does not work.
        let is_repeat_of = |record: &Record| {
            keyed.is_some()
                && record.keyed == keyed
                && created < record.info.created + limits::IDEMPOTENCY_WINDOW
                && hash(&token(&record.salt)) == record.hash
        };
        system.change(|tx| {
            let records = self.records();
            match records.get(&name) {
                Some(record) if is_repeat_of(record) => {
                    return Ok(TokenInfo { token: Some(token(&record.salt)), ..record.info.clone() });
                }
                Some(record) if record.info.expires.is_none_or(|expires| expires > created) => {
                    refuse!(
                        Conflict,
                        "there is a token named {name}; revoke it first, or choose another name and add --user {user}"
                    )
                }
                None if records.len() >= limits::TOKENS => {
                    refuse!(TooLarge, "a server has at most {} tokens; revoke some", limits::TOKENS)
                }
                _ => {}
            }
            let expires = expires_seconds
                .map(|seconds| created.saturating_add(units::seconds(seconds)).unwrap_or(Timestamp::MAX));
            let (user, roles, salt) = (user.clone(), roles.0.clone(), random_seed());
            let info = TokenInfo { name: name.clone(), user, roles, created, expires, token: None };
            let record = Record { info: info.clone(), hash: hash(&token(&salt)), keyed, salt };
            tx.put(key(&name), &record)?;
            Ok(TokenInfo { token: Some(token(&salt)), ..info })
        })
    }

    /// Revokes a token, and ends its requests that are under way.
    pub fn revoke(&self, system: &System, name: &str, keyed: Option<Keyed>) -> Result<()> {
        system.change(|tx| {
            let mut revocations: Vec<Keyed> = tx.setting(REVOCATIONS)?;
            if keyed.is_some_and(|keyed| revocations.contains(&keyed)) {
                return Ok(());
            } else if name == ADMIN {
                refuse!(
                    Conflict,
                    "the server's own token cannot be revoked; `space token replace-admin` replaces it"
                );
            } else if !self.records().contains_key(name) {
                refuse!(
                    NotFound,
                    "no token is named {:?}; `space token list` shows the names",
                    space_model::text::excerpt(name)
                );
            }
            tx.delete(key(name));
            revocations.splice(..0, keyed);
            revocations.truncate(1000);
            tx.set(REVOCATIONS, &revocations)
        })
    }
}
