//! The key-value store below each space. It only reads a key, scans a range, and commits changes atomically.

mod keys;
pub mod memory;
mod tx;

pub use keys::{Key, Table};
pub use tx::{Now, Tx};

use crate::error::{Error, Kind, Result, damaged};
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::ops::Range;

/// The version of the record format in backups and in PostgreSQL. Format 2 only adds tables and fields, so records of format 1
/// are read as they are. But a reader of format 1 would skip the additions, and so run jobs wrongly.
pub const FORMAT: u32 = 2;

/// The error for data in a format that this version cannot read.
pub fn other_format(what: impl std::fmt::Display, format: &str, latest: u32) -> Error {
    Kind::Conflict.because(format!(
        "{what} has format {}, and this server reads up to format {latest}; nothing was changed, so use the version that wrote it, or a later one",
        space_model::text::excerpt(format)
    ))
}

/// Keys with their new values. `None` deletes the key.
pub type Changes = BTreeMap<Key, Option<Bytes>>;

/// Limits a scan. The record that reaches either limit is the last one returned.
#[derive(Debug, Clone, Copy)]
pub struct Limit {
    pub records: usize,
    pub bytes: usize,
}

impl Limit {
    /// The page size for iterating over a range of any length.
    pub const SOME: Self = Self { records: 256, bytes: 1 << 20 };

    pub fn is_reached(self, records: usize, bytes: usize) -> bool {
        records >= self.records || bytes >= self.bytes
    }
}

/// Whether the store's disk has space for a given number of bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Room {
    Plenty,
    /// The bytes fit, but little space is left.
    Low,
    Lacking,
}

/// Makes a commit durable. It may run on another thread.
pub type PendingCommit = Box<dyn FnOnce() -> Result<()> + Send>;

/// The records of one space.
pub trait Store: Send {
    fn get(&self, key: &Key) -> Result<Option<Bytes>>;

    fn get_many(&self, keys: &[Key]) -> Result<Vec<Option<Bytes>>> {
        keys.iter().map(|key| self.get(key)).collect()
    }

    /// The first records of a range, in key order.
    fn scan_up_to(&self, keys: &Range<Key>, limit: Limit) -> Result<Vec<(Key, Bytes)>>;

    fn scan(&self, keys: &Range<Key>, records: usize) -> Result<Vec<(Key, Bytes)>> {
        self.scan_up_to(keys, Limit { records, bytes: usize::MAX })
    }

    /// Whether this many more bytes fit. A store that is short of space tries to free some first.
    fn room(&self, _wanted: u64) -> Room {
        Room::Plenty
    }

    /// Whether a read would now have to wait for other work.
    fn is_busy(&self) -> bool {
        false
    }

    /// Starts a new epoch, so that no earlier owner can commit again.
    fn claim(&self) -> Result<u64>;

    /// Fails if a later epoch has begun. Only stores that other processes can claim need to check.
    fn confirm(&self, _epoch: u64) -> Result<()> {
        Ok(())
    }

    /// Applies all of the changes or none. They are on disk when this returns.
    fn commit(&self, epoch: u64, changes: Changes) -> Result<()>;

    /// Like [`Self::commit`], but may leave the writing to the caller, who must finish it before the next commit. Until then
    /// the changes show only through this handle.
    fn begin_commit(&self, epoch: u64, changes: Changes) -> Result<Option<PendingCommit>> {
        self.commit(epoch, changes).map(|()| None)
    }
}

impl dyn Store + '_ {
    /// Visits the committed records whose keys start with `prefix`.
    pub fn each<T: DeserializeOwned>(
        &self,
        prefix: &Key,
        mut visit: impl FnMut(&Key, T) -> Result<()>,
    ) -> Result<()> {
        self.each_raw(prefix, |key, value| visit(key, decode(value)?))
    }

    pub fn each_raw(&self, prefix: &Key, visit: impl FnMut(&Key, &Bytes) -> Result<()>) -> Result<()> {
        self.each_in(prefix.clone().all(), visit)
    }

    pub fn each_in(
        &self,
        mut keys: Range<Key>,
        mut visit: impl FnMut(&Key, &Bytes) -> Result<()>,
    ) -> Result<()> {
        while let records @ [.., (last, _)] = &self.scan_up_to(&keys, Limit::SOME)?[..] {
            keys.start = last.clone().successor();
            records.iter().try_for_each(|(key, value)| visit(key, value))?;
        }
        Ok(())
    }
}

/// Records are MessagePack with named fields, so that a later version can add fields.
pub fn encode(record: &impl Serialize) -> Result<Bytes> {
    // Most records fit in this buffer. The copy has no spare capacity, since it stays in memory until the next merge.
    let mut bytes = Vec::with_capacity(512);
    match rmp_serde::encode::write_named(&mut bytes, record) {
        Ok(()) => Ok(Bytes::copy_from_slice(&bytes)),
        Err(error) => Err(Kind::Damaged.because(format!("a record cannot be encoded: {error}"))),
    }
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes).map_err(|error| damaged(format_args!("a record cannot be read ({error})")))
}
