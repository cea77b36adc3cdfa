//! Wraps an open sled tree so that it fails instead of looping for ever, and so that its cache stays bounded.

use super::rows::{Rows, Visitor};
use bytes::Bytes;
use std::cell::RefCell;
use std::io;
use std::path::Path;

/// The rows per leaf, which is part of the stored format. A merge rewrites each leaf that it touches and an uncached read
/// unpacks one, so small leaves are fast, but each leaf also costs memory. `docs/reference/performance.md` compares sizes.
pub const LEAF_FANOUT: usize = 32;
/// Part of the stored format too, since [`super::lost_byte`] repeats the compression.
pub const COMPRESSION_LEVEL: i32 = 1;
const CACHE_BYTES: usize = 16 << 20;

/// When a leaf is not the one that its index expects, sled assumes a race with another thread, logs one of these messages
/// and retries. Only one thread uses our tree at a time, so the cause is damage and no retry would succeed.
const RETRIES: [&str; 6] =
    ["retry due to", "mismatch between", "key undershoot", "key overshoot", "undershot", "overshot"];

/// A logger that unwinds out of sled's retry loop. sled offers no other way to end it.
struct RetryBreaker;

const _: () = assert!(matches!(log::STATIC_MAX_LEVEL, log::LevelFilter::Trace));

impl log::Log for RetryBreaker {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target() == "sled::tree"
    }

    fn log(&self, record: &log::Record<'_>) {
        let is_retry = |message: &str| RETRIES.iter().any(|start| message.starts_with(start));
        if record.args().as_str().is_some_and(is_retry) && self.enabled(record.metadata()) {
            std::panic::resume_unwind(Box::new(()));
        }
    }

    fn flush(&self) {}
}

pub struct Handle {
    db: sled::Db<LEAF_FANOUT>,
    /// The key that was accessed last, which tells where to look for damage after a failure.
    latest: RefCell<Vec<u8>>,
}

/// sled writes its settings file at its first start without a sync, and never opens again if a crash has torn it.
/// Removing it is safe: it holds only the leaf size, which our format fixes, and sled recreates it.
fn remove_torn_settings(folder: &Path) -> io::Result<()> {
    let path = folder.join("durability_cookie");
    let is_whole =
        |bytes: &[u8]| bytes.len() == 64 && bytes[60..] == super::slabs::checksum(&bytes[..60]).to_le_bytes();
    if std::fs::read(&path).is_ok_and(|bytes| !is_whole(&bytes)) {
        std::fs::remove_file(path)
    } else {
        Ok(())
    }
}

impl Handle {
    pub fn open(folder: &Path) -> io::Result<Self> {
        if log::set_logger(&RetryBreaker).is_ok() {
            log::set_max_level(log::LevelFilter::Trace);
        }
        remove_torn_settings(folder)?;
        // sled's background flusher aborts the process on an I/O error.
        let mut config = sled::Config::new()
            .path(folder)
            .flush_every_ms(None)
            .cache_capacity_bytes(CACHE_BYTES)
            .zstd_compression_level(COMPRESSION_LEVEL);
        // Turn compaction off if we can. It loads all leaves that it moves into memory at once, even after mere reads.
        if super::slabs::can_punch_holes(folder) {
            config.target_heap_file_fill_ratio = 0.0;
        }
        config.open().map(|db| Self { db, latest: RefCell::default() })
    }

    fn note(&self, key: &[u8]) {
        key.clone_into(&mut self.latest.borrow_mut());
    }

    pub fn latest_key(&self) -> Vec<u8> {
        self.latest.borrow().clone()
    }

    /// Sets or removes a row, and returns what it held.
    pub fn set(&self, key: &[u8], value: Option<&[u8]>) -> io::Result<Option<sled::InlineArray>> {
        self.note(key);
        // Only `remove` merges leaves that have become empty; a batch would leave them for ever.
        value.map_or_else(|| self.db.remove(key), |value| self.db.insert(key, value))
    }

    /// Makes all changes since the last flush durable, in one atomic step.
    pub fn flush(&self) -> io::Result<()> {
        self.db.flush().map(drop)
    }
}

impl Rows for Handle {
    fn row(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.note(key);
        Ok(self.db.get(key)?.map(|value| Bytes::copy_from_slice(&value)))
    }

    fn each_from(&self, first: &[u8], visit: &mut Visitor<'_>) -> io::Result<()> {
        let leaves_read = || self.db.storage_stats().cache.cache_misses;
        // The range is open, because with an upper bound sled would still read every leaf after it.
        let mut rows = self.db.range(first..);
        self.note(first);
        loop {
            let before = leaves_read();
            let Some((key, value)) = rows.next().transpose()? else { return Ok(()) };
            // An iterator does not register its last leaves with the cache, so they would never be evicted. A `get` does.
            if leaves_read() > before {
                self.db.get(first)?;
                self.db.get(&key)?;
            }
            if !visit(&key, &value)? {
                return Ok(());
            }
            self.note(&key);
        }
    }
}
