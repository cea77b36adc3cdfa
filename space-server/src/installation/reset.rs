//! Re-encrypts a database's secrets, after the secret file was lost or to replace a secret that has leaked.

use super::secrets::{TLS_KEY, TOKEN, stored_hash};
use super::{Folder, SecretFile, check_format};
use crate::auth::new_token;
use crate::config::Config;
use space_core::error::{Error, Kind, Result, refuse};
use space_listener::Tls;
use space_store::Purpose;

/// Which secrets are replaced. The others are kept.
#[derive(Debug, Clone, Copy)]
pub struct Replace {
    pub token: bool,
    pub tls_key: bool,
}

/// Re-encrypts a database's secrets with the configured secret file, which is created if it is missing. No server may be
/// using the database. A secret that the file cannot decrypt is taken from the data folder. This blocks.
pub fn reset_secrets(config: &Config, replace: Replace) -> Result<(), Error> {
    let Some(url) = &config.store else {
        refuse!(
            Invalid,
            "reset-secrets is for a database, so add --store; a store in the data folder holds no secrets, and removing access.toml or tls-key.pem replaces them at the next start"
        );
    };
    check_format(&config.data)?;
    let postgres = super::used_postgres(url)?;
    let Some(lock) = postgres.lock(Purpose::Maintenance)? else {
        refuse!(
            Conflict,
            "a server is using {}, and nothing was changed; stop all its servers first",
            postgres.name()
        );
    };
    let (folder, path) = (Folder::without_store(&config.data)?, config.secret_file());
    let file = SecretFile::read(&path)?;
    let kept = |name, own_file, flag, own: &dyn Fn() -> Result<Option<String>>| {
        let Some(stored) = postgres.secret(name)? else { return postgres.setting(name) };
        if let Some(text) = file.as_ref().and_then(|file| file.decrypt(name, &stored.encrypted)) {
            return Ok(Some(text));
        }
        // Compare the hash, since a server that was down may have a secret that has been replaced since.
        match own()?.filter(|own| stored_hash(own) == stored.hash) {
            Some(own) => Ok(Some(own)),
            None => refuse!(
                Conflict,
                "{} is missing or out of date, and nothing was changed; name the data folder of the server that ran last with --data, or add {flag}, after which access files must be handed out again",
                folder.path(own_file).display()
            ),
        }
    };
    let token = match replace.token {
        true => new_token(),
        false => kept(TOKEN, "access.toml", "--new-token", &|| folder.token().map(Some))?
            .map_or_else(|| folder.token(), Ok)?,
    };
    let key = match replace.tls_key {
        true => Some(Tls::new_key().map_err(|error| Kind::Invalid.because(error))?),
        false => kept(TLS_KEY, Tls::KEY_FILE, "--new-tls-key", &|| {
            space_store::disk::read(&folder.path(Tls::KEY_FILE))
        })?,
    };
    let file = file.map_or_else(|| SecretFile::read_or_create(&path), Ok)?;
    let all = [(TOKEN, token)].into_iter().chain(key.map(|key| (TLS_KEY, key)));
    let all = all.map(|(name, text)| Ok((name, file.to_store(name, &text)?))).collect::<Result<Vec<_>>>()?;
    lock.confirm()?;
    postgres.set_secrets(&all)
}
