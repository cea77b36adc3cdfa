//! A transaction, which is all that the state machine sees: the time, and the store with the uncommitted changes.

use super::{Changes, Key, Store, Table, decode, encode};
use crate::error::{Result, damaged};
use bytes::Bytes;
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::time::Duration;

#[derive(Debug, Clone, Copy, Default)]
pub struct Now {
    /// The time since this instance of the space was loaded. Every timeout uses this.
    pub monotonic: Duration,
    /// For records that people read, and lifetimes that span a restart.
    pub wall: Timestamp,
}

/// Collects the changes of one commit.
pub struct Tx<'a> {
    pub now: Now,
    store: &'a dyn Store,
    changes: Changes,
    size: u64,
}

impl<'a> Tx<'a> {
    pub fn new(store: &'a dyn Store, now: Now) -> Self {
        Self { now, store, changes: Changes::new(), size: 0 }
    }

    /// The store without this commit's changes, for loading.
    pub fn committed(&self) -> &'a dyn Store {
        self.store
    }

    pub fn bytes(&self, key: &Key) -> Result<Option<Bytes>> {
        match self.changes.get(key) {
            Some(change) => Ok(change.clone()),
            None => self.store.get(key),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        self.bytes(key)?.map(|bytes| decode(&bytes)).transpose()
    }

    /// Reads a record that must exist according to the state in memory. A missing one counts as damage.
    pub fn require<T: DeserializeOwned>(&self, key: &Key) -> Result<T> {
        self.get(key)?
            .ok_or_else(|| damaged(format_args!("the record {} is missing", key.as_bytes().escape_ascii())))
    }

    pub fn put(&mut self, key: Key, record: &impl Serialize) -> Result<()> {
        self.put_bytes(key, encode(record)?);
        Ok(())
    }

    pub fn put_bytes(&mut self, key: Key, bytes: Bytes) {
        self.size += bytes.len() as u64;
        self.changes.insert(key, Some(bytes));
    }

    pub fn delete(&mut self, key: Key) {
        self.changes.insert(key, None);
    }

    pub fn setting<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        Ok(self.get(&Key::new(Table::Setting).name(name))?.unwrap_or_default())
    }

    pub fn set(&mut self, name: &str, value: &impl Serialize) -> Result<()> {
        self.put(Key::new(Table::Setting).name(name), value)
    }

    /// The total size in bytes of all values that were put.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn into_changes(self) -> Changes {
        self.changes
    }
}
