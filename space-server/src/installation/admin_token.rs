//! Replaces the admin's token, and keeps this server's `access.toml` in step with it.

use super::{Folder, Secrets, TOKEN, stored_hash};
use crate::auth::{Identity, Tokens, new_token};
use crate::registry::System;
use jiff::Timestamp;
use space_core::error::stopping;
use space_core::error::{Result, refuse};
use space_core::tuples::Keyed;
use space_model::limits;
use space_model::wire::AccessFile;
use space_store::{Postgres, StoredSecret};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

/// The setting that holds the idempotency key and time of the last replacement, so that a repeat does not
/// replace the token again.
const REPLACEMENT: &str = "replacement";
/// How long a replacement waits for the other servers to pick up the new token.
const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(20);

pub struct AdminToken {
    tokens: Arc<Tokens>,
    /// Weak, so that nothing is written after the server has released its data folder.
    folder: Weak<Folder>,
    /// The lock is held while the token changes.
    access: Mutex<AccessFile>,
    /// The secrets in the shared database. `None` with a local store, where `access.toml` has the only copy of the token.
    shared: Option<Secrets>,
}

/// Refuses while a 0.1.0 server is running, since it would keep accepting the old token. It first waits a while, because a killed
/// server stays in the membership table until its term ends.
fn refuse_beside_earlier_version(postgres: &Postgres) -> Result<()> {
    let began = Instant::now();
    while let Some((url, term)) = postgres.server_without_token_hash()? {
        if began.elapsed() > PATIENCE.min(2 * term + Duration::from_secs(1)) {
            refuse!(
                Conflict,
                "the admin's token was not replaced, since the server at {url} runs 0.1.0 and would keep the old one; upgrade or stop it first"
            );
        }
        std::thread::sleep(PAUSE);
    }
    Ok(())
}

/// All methods except `hash` block.
impl AdminToken {
    pub fn new(
        tokens: Arc<Tokens>,
        folder: &Arc<Folder>,
        access: AccessFile,
        shared: Option<Secrets>,
    ) -> Self {
        Self { tokens, folder: Arc::downgrade(folder), access: access.into(), shared }
    }

    /// The hash of the token that this server currently accepts, in the form that the database stores.
    pub fn hash(&self) -> String {
        stored_hash(&self.tokens.root())
    }

    fn access(&self) -> MutexGuard<'_, AccessFile> {
        self.access.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self, access: &AccessFile) -> Result<()> {
        self.folder.upgrade().ok_or_else(stopping)?.publish_access(access)
    }

    /// Writes `access.toml`, and returns what it holds.
    pub fn publish(&self) -> Result<AccessFile> {
        let access = self.access();
        self.write(&access).map(|()| access.clone())
    }

    /// Switches to the token from the database. The old token must stop working even if the file cannot be written.
    fn adopt(&self, access: &mut AccessFile, token: String) {
        if access.token != token {
            access.token = token;
            if let Err(error) = self.write(access) {
                tracing::error!("access.toml keeps the admin's old token until a restart: {error}");
            }
            self.tokens.set_root(access.token.clone());
            tracing::info!("the admin's token was replaced");
        }
    }

    fn read(&self, shared: &Secrets, access: &mut AccessFile) -> Result<StoredSecret> {
        let (token, stored) = shared.current(TOKEN)?;
        self.adopt(access, token);
        Ok(stored)
    }

    /// Picks up a replacement that another server has made.
    pub fn refresh(&self) -> Result<()> {
        self.shared.iter().try_for_each(|shared| self.read(shared, &mut self.access()).map(drop))
    }

    fn replace_here(&self, caller: &Identity) -> Result<String> {
        // Without this check, a request that was waiting for the lock with the old token would be given the new one.
        let check_caller = || match caller.is_revoked() {
            true => refuse!(Unauthorized, "the {} was revoked; get a new one", caller.via),
            false => Ok(()),
        };
        let (mut access, token) = (self.access(), new_token());
        if let Some(shared) = &self.shared {
            loop {
                let seen = self.read(shared, &mut access)?;
                check_caller()?;
                if shared.replace(TOKEN, &seen, &token)? {
                    break self.adopt(&mut access, token.clone());
                }
            }
        } else {
            check_caller()?;
            let mut new = access.clone();
            new.token.clone_from(&token);
            self.write(&new)?;
            *access = new;
            self.tokens.set_root(token.clone());
        }
        Ok(token)
    }

    /// Replaces the token, and returns the new one once no server accepts the old one.
    pub fn replace(&self, system: &System, caller: &Identity, keyed: Option<Keyed>) -> Result<String> {
        let (postgres, now) = (self.shared.as_ref().map(|shared| &shared.postgres), Timestamp::now());
        let latest: Option<(Keyed, Timestamp)> = system.setting(REPLACEMENT)?;
        let is_repeat =
            latest.is_some_and(|(its, time)| Some(its) == keyed && now < time + limits::IDEMPOTENCY_WINDOW);
        let token = if is_repeat {
            self.refresh().map(|()| self.tokens.root())?
        } else {
            postgres.map(refuse_beside_earlier_version).transpose()?;
            let token = self.replace_here(caller)?;
            keyed
                .map(|keyed| system.change_without_waiting(|tx| tx.set(REPLACEMENT, &Some((keyed, now)))))
                .transpose()?;
            token
        };
        let began = Instant::now();
        while let Some(url) = postgres.map(Postgres::server_with_old_token).transpose()?.flatten() {
            if began.elapsed() > PATIENCE {
                refuse!(
                    Unavailable,
                    "the admin's token is replaced, but the server at {url} has yet to hear of it"
                );
            }
            std::thread::sleep(PAUSE);
        }
        Ok(token)
    }
}
