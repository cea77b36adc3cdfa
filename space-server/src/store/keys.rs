//! The layout of the store. A key is a table's letter followed by big-endian numbers or a name.

use crate::error::{Result, damaged};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Table {
    /// Kept by the store itself.
    Epoch = b'!',
    /// Name: a counter, or the hints.
    Setting = b'#',
    /// Rank: a document's text.
    Body = b'B',
    /// Rank: what is known of a document without reading it.
    Document = b'D',
    /// Last event id: a run of events.
    Log = b'E',
    /// Number: the reply to a request with an idempotency key.
    Receipt = b'I',
    /// Batch id.
    Batch = b'b',
    /// Batch id and first position: jobs that ended together without running.
    Bulk = b'c',
    /// Name: data that users keep.
    Data = b'd',
    /// Rank: a DONE job that was taken or leased.
    Hidden = b'h',
    /// Status and rank: a job that somebody has touched.
    Job = b'j',
    /// A writer's own JobID: the job's rank.
    JobName = b'n',
    /// Batch id and page number: a page's extent.
    PageInfo = b'o',
    /// Batch id and page number: descriptions and values.
    Page = b'p',
    /// Batch id and position in finishing order: a result with its small outputs.
    Result = b'r',
    /// In the system space, by number: a space.
    Space = b's',
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(Vec<u8>);

impl Key {
    pub fn new(table: Table) -> Self {
        let mut bytes = Vec::with_capacity(17);
        bytes.push(table as u8);
        Self(bytes)
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    pub fn number(mut self, number: u64) -> Self {
        self.0.extend(number.to_be_bytes());
        self
    }

    pub fn name(mut self, name: &str) -> Self {
        self.0.extend(name.as_bytes());
        self
    }

    pub fn successor(self) -> Self {
        self.name("\0")
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The key's first, second or later number, counted from 0.
    pub fn part(&self, position: usize) -> Result<u64> {
        let bytes = self.0.get(1 + 8 * position..).and_then(<[u8]>::first_chunk);
        bytes.map(|bytes| u64::from_be_bytes(*bytes)).ok_or_else(|| damaged("a key is too short"))
    }
}
