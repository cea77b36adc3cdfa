//! Records which users may read each stored file. Knowing a hash is not enough: a user gets access by uploading the
//! bytes, or when one of their jobs makes the file. The file then counts against their quota.

use crate::error::Result;
use crate::store::{Key, Store, Table, Tx};
use space_model::wire::ADMIN;
use std::collections::HashMap;

fn key(hash: &str, user: &str) -> Key {
    Key::new(Table::Grant).owned(hash, user)
}

/// `admin` may read all files, and needs no grant.
pub fn is_granted(store: &dyn Store, hash: &str, user: &str) -> Result<bool> {
    Ok(user == ADMIN || store.get(&key(hash, user))?.is_some())
}

/// The total size of each user's files.
#[derive(Default)]
pub struct Grants(HashMap<String, u64>);

impl Grants {
    pub fn load(tx: &Tx<'_>) -> Result<Self> {
        let mut grants = Self::default();
        tx.committed().each(&Key::new(Table::Grant), |key, size: u64| {
            *grants.0.entry(key.name_and_owner()?.1.into()).or_default() += size;
            Ok(())
        })?;
        Ok(grants)
    }

    pub fn bytes(&self, user: &str) -> u64 {
        self.0.get(user).copied().unwrap_or(0)
    }

    pub fn has(tx: &Tx<'_>, hash: &str, user: &str) -> Result<bool> {
        Ok(user == ADMIN || tx.bytes(&key(hash, user))?.is_some())
    }

    pub fn add(&mut self, tx: &mut Tx<'_>, hash: &str, size: u64, user: &str) -> Result<()> {
        if !Self::has(tx, hash, user)? {
            tx.put(key(hash, user), &size)?;
            *self.0.entry(user.into()).or_default() += size;
        }
        Ok(())
    }

    pub fn remove(&mut self, tx: &mut Tx<'_>, key: Key) -> Result<()> {
        if let Some((size, bytes)) = tx.get::<u64>(&key)?.zip(self.0.get_mut(key.name_and_owner()?.1)) {
            *bytes = bytes.saturating_sub(size);
        }
        tx.delete(key);
        Ok(())
    }
}
