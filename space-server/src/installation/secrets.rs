//! Shares the admin token and the generated TLS key among the servers of a PostgreSQL database.
//!
//! The database has a hash of each, and a copy that is encrypted with the secret file. From that copy a
//! server writes its `access.toml` and `tls-key.pem`. All other keys are derived from the token.

use super::SecretFile;
use sha2::{Digest, Sha256};
use space_core::error::{Kind, Result, refuse};
use space_store::{Postgres, StoredSecret};
use std::path::Path;

/// The names of the secrets' rows. Schema version 1 kept them in plain text in settings of the same names.
pub const TOKEN: &str = "token";
pub const TLS_KEY: &str = "key";

const RECOVERY_HINT: &str = "if it is lost, stop all servers and run `space-server reset-secrets` with this server's options, which keeps all jobs";

pub struct Secrets {
    pub postgres: Postgres,
    file: SecretFile,
}

/// The hash that the database stores. It needs the prefix, since other tokens are derived from the admin token's plain SHA-256.
pub fn stored_hash(text: &str) -> String {
    format!("{:x}", Sha256::new().chain_update("stored").chain_update(text).finalize())
}

impl SecretFile {
    pub(super) fn to_store(&self, name: &str, text: &str) -> Result<StoredSecret> {
        Ok(StoredSecret { hash: stored_hash(text), encrypted: self.encrypt(name, text)? })
    }
}

impl Secrets {
    /// The first server of a database creates the secret file, and encrypts any secrets that version 0.1.0 left in plain text.
    pub fn open(postgres: Postgres, path: &Path) -> Result<Self> {
        let file = match postgres.secret(TOKEN)? {
            None => Some(SecretFile::read_or_create(path)?),
            Some(_) => SecretFile::read(path)?,
        };
        let Some(file) = file else {
            refuse!(
                Invalid,
                "the secret file {} is missing, and {} needs it; copy the file `secret` from the data folder of its first server, or name a copy with --secret-file; {RECOVERY_HINT}",
                path.display(),
                postgres.name()
            );
        };
        let secrets = Self { postgres, file };
        // The token comes first: when servers start together, the one that stores it decides which secret file is valid.
        for name in [TOKEN, TLS_KEY] {
            // Read the plain setting first, so that a secret that another server encrypts meanwhile is seen in one of its forms.
            let clear = secrets.postgres.setting(name)?;
            secrets.get(name)?;
            if let Some(clear) = clear {
                secrets.get_or_insert(name, &clear)?;
                secrets.postgres.forget_setting(name)?;
                let (what, flag) = if name == TOKEN {
                    ("admin's token", "--new-token")
                } else {
                    ("TLS key", "--new-tls-key")
                };
                tracing::warn!(
                    "the {what} is encrypted now, but earlier dumps of the database have it in clear; `space-server reset-secrets {flag}` replaces it"
                );
            }
        }
        Ok(secrets)
    }

    fn get(&self, name: &str) -> Result<Option<(String, StoredSecret)>> {
        let Some(stored) = self.postgres.secret(name)? else { return Ok(None) };
        let Some(text) = self.file.decrypt(name, &stored.encrypted) else {
            refuse!(
                Invalid,
                "{} is not the secret file of {}; put a copy of another server's in its place and restart; {RECOVERY_HINT}",
                self.file.path.display(),
                self.postgres.name()
            );
        };
        Ok(Some((text, stored)))
    }

    /// The decrypted secret and its row. Fails if it does not exist.
    pub fn current(&self, name: &str) -> Result<(String, StoredSecret)> {
        self.get(name)?.ok_or_else(|| {
            Kind::Invalid.because(
                "a row of jobspace_secrets was deleted; restart the servers, and the first stores its own",
            )
        })
    }

    /// Stores `proposal` unless the secret exists, and returns the secret.
    pub fn get_or_insert(&self, name: &str, proposal: &str) -> Result<String> {
        self.postgres.add_secret(name, &self.file.to_store(name, proposal)?)?;
        self.current(name).map(|(text, _)| text)
    }

    /// Replaces the secret if its row still equals `seen`, and returns whether it did.
    pub fn replace(&self, name: &str, seen: &StoredSecret, text: &str) -> Result<bool> {
        self.postgres.replace_secret(name, seen, &self.file.to_store(name, text)?)
    }
}
