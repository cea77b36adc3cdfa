//! An open sled tree, made to fail where sled would loop for ever, and to keep its cache bounded.

use super::records::{Rows, Visitor};
use bytes::Bytes;
use std::cell::RefCell;
use std::io;
use std::path::Path;

/// Part of the stored format. A merge rewrites each leaf that it touches and a cold read
/// unpacks one, so small leaves are fast; each leaf also costs memory. `docs/performance.md`
/// compares sizes.
pub const LEAF_FANOUT: usize = 32;
const CACHE_BYTES: usize = 16 << 20;

/// When a leaf is not the one that its index expects, sled assumes a race with another thread, logs one of
/// these and tries again. Only one thread uses the tree at a time, so it is damage, and no try would succeed.
const RETRIES: [&str; 6] =
    ["retry due to", "mismatch between", "key undershoot", "key overshoot", "undershot", "overshot"];

/// Unwinds out of such a loop. sled offers no other way to end one.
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
    /// The latest key in use, which tells where to look for the damage after a failure.
    latest: RefCell<Vec<u8>>,
}

/// sled writes this file in place at its first start, without a sync, and refuses for good one that a crash
/// has torn. It holds only the leaves' size, which the format fixes, and sled makes it anew.
fn remove_torn_settings(folder: &Path) -> io::Result<()> {
    let path = folder.join("durability_cookie");
    let is_whole = |bytes: &[u8]| {
        bytes.len() == 64 && bytes[60..] == (crc32fast::hash(&bytes[..60]) ^ 0xaf).to_le_bytes()
    };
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
        super::metadata::prepare(folder)?;
        // sled's background flusher aborts the process on an I/O error.
        let mut config = sled::Config::new()
            .path(folder)
            .flush_every_ms(None)
            .cache_capacity_bytes(CACHE_BYTES)
            .zstd_compression_level(1);
        // To shrink a file, sled reads all leaves that it moves into memory at once, and does so after reads too.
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
        // Given an end, sled would still read every leaf behind it.
        let mut rows = self.db.range(first..);
        self.note(first);
        loop {
            let before = leaves_read();
            let Some((key, value)) = rows.next().transpose()? else { return Ok(()) };
            // An iterator never tells the cache of the last leaves that it has read, so they would stay for ever.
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
