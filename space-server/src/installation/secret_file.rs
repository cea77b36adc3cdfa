//! The secret file, whose key encrypts the secrets in a PostgreSQL database. Each server of that database has a copy.

use crate::random::hex;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::rand::{SecureRandom, SystemRandom};
use space_core::error::{Kind, Result, refuse};
use space_store::disk::{failure, sync_folder};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

/// Anybody with a database dump can try guesses offline, so a short password is not enough.
const SHORTEST: usize = 32;
const LONGEST: usize = 4096;

pub struct SecretFile {
    pub path: PathBuf,
    key: LessSafeKey,
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let filled = SystemRandom::new().fill(&mut bytes);
    filled.map(|()| bytes).map_err(|_| Kind::Invalid.because("the system gives no random numbers"))
}

impl SecretFile {
    /// None if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(LONGEST as u64 + 1).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => refuse!(
                Invalid,
                "the secret file {} cannot be read: {error}; let the server's account read it, or name another with --secret-file",
                path.display()
            ),
            Ok(_) => {}
        }
        // An editor or a secret manager may add or drop the trailing newline.
        let secret = bytes.trim_ascii();
        if secret.len() < SHORTEST || bytes.len() > LONGEST {
            refuse!(
                Invalid,
                "{} is not a secret file, which has {SHORTEST} to {LONGEST} random characters; copy that of another server, or if there is none, remove this one",
                path.display()
            );
        }
        let extracted = Salt::new(HKDF_SHA256, b"jobspace secret file").extract(secret);
        let key = extracted.expand(&[b"database"], &CHACHA20_POLY1305).map(UnboundKey::from);
        let key = key.map_err(|_| Kind::Invalid.because("no key can be derived from the secret file"))?;
        Ok(Some(Self { path: path.into(), key: LessSafeKey::new(key) }))
    }

    /// Servers that share the path may call this at the same time. They all get the file that was created first.
    pub fn read_or_create(path: &Path) -> Result<Self> {
        if let Some(file) = Self::read(path)? {
            return Ok(file);
        }
        let text = hex(random()?);
        let create = || {
            let folder = std::path::absolute(path)?.with_file_name("");
            let mut file = tempfile::NamedTempFile::new_in(&folder)?;
            writeln!(file, "{text}")?;
            file.as_file().sync_all()?;
            match file.persist_noclobber(path) {
                Err(refusal) if refusal.error.kind() != io::ErrorKind::AlreadyExists => Err(refusal.error),
                _ => sync_folder(&folder),
            }
        };
        create().map_err(failure(path))?;
        tracing::info!(file = %path.display(), "a secret file was made; every server of this database needs a copy");
        Self::read(path)?.ok_or_else(|| failure(path)(io::ErrorKind::NotFound.into()))
    }

    /// The result starts with its nonce, and can be decrypted only under the same name.
    pub fn encrypt(&self, name: &str, text: &str) -> Result<Vec<u8>> {
        let (nonce, mut bytes) = (random::<NONCE_LEN>()?, text.as_bytes().to_vec());
        self.key
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(name), &mut bytes)
            .map_err(|_| Kind::Invalid.because("a secret is too long to encrypt"))?;
        Ok([&nonce[..], &bytes].concat())
    }

    /// Returns `None` if the secret was encrypted with another file, or was modified.
    pub fn decrypt(&self, name: &str, encrypted: &[u8]) -> Option<String> {
        let (nonce, bytes) = encrypted.split_first_chunk()?;
        let mut bytes = bytes.to_vec();
        let text = self.key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), &mut bytes);
        String::from_utf8(text.ok()?.to_vec()).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_file_and_name_decrypt_an_unchanged_secret() {
        let folder = tempfile::tempdir().unwrap();
        let [ours, other] =
            ["ours", "other"].map(|name| SecretFile::read_or_create(&folder.path().join(name)).unwrap());
        let encrypted = ours.encrypt("token", "text").unwrap();
        assert_ne!(encrypted, ours.encrypt("token", "text").unwrap());
        assert_eq!((other.decrypt("token", &encrypted), ours.decrypt("key", &encrypted)), (None, None));
        for place in 0..encrypted.len() {
            let mut changed = encrypted.clone();
            changed[place] ^= 1;
            assert_eq!(
                (ours.decrypt("token", &changed), ours.decrypt("token", &encrypted[..place])),
                (None, None)
            );
        }
        std::fs::write(&other.path, std::fs::read_to_string(&ours.path).unwrap().trim()).unwrap();
        let copy = SecretFile::read(&other.path).unwrap().unwrap();
        assert_eq!(copy.decrypt("token", &encrypted).as_deref(), Some("text"));
    }
}
