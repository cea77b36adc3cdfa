//! The sled tree, which holds the records that have been merged from the journal.

mod errors;
mod handle;
mod leaf;
mod lost_byte;
mod metadata;
mod opening;
mod reader;
mod records;
mod rows;
pub mod salvage;
mod slabs;

pub use records::Change;

use super::Thresholds;
use super::reserve::Reserve;
use crate::disk::{create_folder, sync_folder, sync_tree};
use crate::{Key, Limit};
use bytes::Bytes;
use errors::{catch, failure, is_damage};
use handle::Handle;
use lost_byte::{Completed, Watch};
use metadata::Metadata;
use opening::{prepare, retry};
use reader::Reader;
use records::{RECENT, Recent, Records, Writer};
use rows::Rows;
use space_core::error::{Error, Kind, Result};
use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Opening gets slower as the store grows. If it takes longer than this, the next reopening is delayed in proportion,
/// which bounds the share of time spent on it.
const QUICK_OPENING: Duration = Duration::from_millis(160);
/// The estimated memory of a leaf, besides the records just written to it.
const LEAF_BYTES: usize = 2 << 10;
/// sled caches 512 leaves whatever their size. Records of this size or more would take the cache far past its capacity.
const LARGE_RECORD: u64 = 2 << 10;
/// Bounds how many bytes one flush rewrites. The lower value applies on a nearly full disk.
const FLUSH_BYTES: Range<u64> = 2 << 20..64 << 20;
/// Free slots are returned to the file system once the removed bytes reach this many times the reopening threshold.
const FREEING_FACTOR: u64 = 4;
/// The key of the row with the journal position merged so far. No space has this number.
const MERGED: [u8; 4] = [0xff; 4];

/// The free disk space needed to merge `bytes`. sled cannot recover from a failed write, so no merge starts with less.
/// sled pads a leaf by up to half its size.
pub fn room_to_merge(bytes: u64) -> u64 {
    FLUSH_BYTES.start + (1 << 20) + bytes + bytes / 2
}

enum Source {
    /// sled is not opened until the first merge, since opening it waits for the program `sync`.
    Empty,
    Sled(Box<Handle>),
    ReadOnly(Reader),
}

pub struct Tree {
    folder: PathBuf,
    /// Where records are read from, or the error that made the tree unusable.
    source: Result<Source>,
    thresholds: Arc<Thresholds>,
    reserve: Arc<Reserve>,
    /// The groups of sixteen neighbouring keys written since sled was opened. Each is counted as one leaf.
    written_runs: HashSet<Vec<u8>>,
    /// The memory left for written leaves and large scanned ones. sled never pages them out, so it is reopened at zero.
    memory_left: u64,
    /// The bytes of the records removed since free slots were last returned to the file system.
    removed: u64,
    recent: Recent,
    /// The leaves that the last flush has cut, which the next opening stores whole.
    completed: Vec<Completed>,
}

fn merged(rows: &dyn Rows) -> io::Result<Option<u64>> {
    Ok(rows.row(&MERGED)?.and_then(|value| value.first_chunk().copied()).map(u64::from_be_bytes))
}

impl Tree {
    /// Opens the tree read-only. It cannot merge before [`Self::make_writable`].
    pub fn read(folder: &Path, thresholds: Arc<Thresholds>, reserve: Arc<Reserve>) -> Result<Self> {
        Ok(Self {
            folder: folder.into(),
            source: Ok(Source::ReadOnly(Reader::open(folder).map_err(|error| failure(folder, &error))?)),
            thresholds,
            reserve,
            written_runs: HashSet::new(),
            memory_left: 0,
            removed: 0,
            recent: Recent::new(RECENT),
            completed: Vec::new(),
        })
    }

    pub fn make_writable(&mut self) -> Result<()> {
        // A killed process may have left unsynced writes, which must be durable before anything builds on them.
        let sync = || create_folder(&self.folder).and_then(|()| sync_tree(&self.folder));
        let is_empty = sync().and_then(|()| Ok(std::fs::read_dir(&self.folder)?.next().is_none()));
        self.source = Ok(Source::Empty);
        if is_empty.map_err(|error| failure(&self.folder, &error))? { Ok(()) } else { self.reopen() }
    }

    fn reopen(&mut self) -> Result<()> {
        let was_open = matches!(self.source, Ok(Source::Sled(_)));
        tracing::debug!("opening sled");
        self.close();
        self.reserve.release_for(self.room_to_open());
        let (completed, mut start) = (std::mem::take(&mut self.completed), Instant::now());
        let open = || {
            prepare(&self.folder, was_open.then_some(&completed))?;
            start = Instant::now();
            Handle::open(&self.folder).map(Box::new)
        };
        let opened = catch(|| {
            let handle = retry(open)?;
            // sled does not sync the directory entry of its metadata folder after creating it.
            (!was_open).then(|| sync_folder(&self.folder)).transpose().map(|_| Source::Sled(handle))
        });
        self.source = opened.map_err(|error| failure(&self.folder, &error));
        self.source.as_ref().map_err(Error::clone)?;
        self.reserve.expect_opening(self.room_to_open());
        let slowness = start.elapsed().div_duration_f64(QUICK_OPENING).max(1.0);
        self.memory_left = (self.thresholds.reopen_bytes.load(Relaxed) as f64 * slowness) as u64;
        self.written_runs = HashSet::new();
        if was_open {
            self.thresholds.reopenings.fetch_add(1, Relaxed);
            tracing::debug!(took = ?start.elapsed(), "reopened sled");
        }
        Ok(())
    }

    fn room_to_open(&self) -> u64 {
        (256 << 10) + 2 * metadata::size(&self.folder)
    }

    /// Returns the disk space of removed records to the file system.
    pub fn free_unused(&mut self) -> Result<()> {
        if !matches!(self.source, Ok(Source::Sled(_))) {
            return Ok(());
        }
        // Only after reopening is it certain which slots are free, and that sled's background thread is idle.
        self.reopen()?;
        self.removed = 0;
        let free = || match Metadata::read(&self.folder)? {
            Metadata { damage, .. } if !damage.is_empty() => Ok(()),
            metadata => slabs::free_all_but(&self.folder, metadata.slots()),
        };
        free().unwrap_or_else(|error| {
            tracing::warn!("no room was freed in {}: {error}", self.folder.display())
        });
        tracing::debug!("freed sled's unused slots");
        Ok(())
    }

    pub fn close(&mut self) {
        if self.source.is_ok() {
            self.source = Err(space_core::error::stopping());
        }
    }

    fn with_sled<T>(&mut self, work: impl FnOnce(&Handle, &mut Recent) -> io::Result<T>) -> Result<T> {
        let Source::Sled(handle) = self.source.as_ref().map_err(Error::clone)? else {
            return Err(Kind::Stuck.because("the store was opened only for reading"));
        };
        let outcome = catch(|| work(handle, &mut self.recent)).map_err(|error| {
            // sled's errors name no file, so our own reader checks the leaf to find it.
            let found = || Reader::open(&self.folder)?.check_around(&handle.latest_key());
            let named = is_damage(&error).then(found).and_then(Result::err).filter(is_damage);
            failure(&self.folder, &named.unwrap_or(error))
        });
        // After any failure sled's destructor, which flushes, can hang.
        outcome.inspect_err(|error| std::mem::forget(std::mem::replace(&mut self.source, Err(error.clone()))))
    }

    fn with<T: Default>(&mut self, work: impl FnOnce(&dyn Rows, &mut Recent) -> io::Result<T>) -> Result<T> {
        match self.source.as_ref().map_err(Error::clone)? {
            Source::Empty => Ok(T::default()),
            Source::Sled(_) => self.with_sled(|handle, recent| work(handle, recent)),
            Source::ReadOnly(reader) => {
                work(reader, &mut self.recent).map_err(|error| failure(&self.folder, &error))
            }
        }
    }

    pub fn get(&mut self, space: u32, key: &Key) -> Result<Option<Bytes>> {
        self.with(|rows, recent| Records(rows).get(space, key, recent))
    }

    pub fn scan(&mut self, space: u32, keys: Range<&Key>, limit: Limit) -> Result<Vec<(Key, Bytes)>> {
        let records = self.with(|rows, _| Records(rows).scan(space, keys, limit))?;
        // A scan with a byte limit is one page of an iteration over a whole table, which can fill sled's cache.
        if limit.bytes < usize::MAX && matches!(self.source, Ok(Source::Sled(_))) {
            let large =
                records.iter().map(|(_, value)| value.len() as u64).filter(|size| *size >= LARGE_RECORD);
            self.memory_left = self.memory_left.saturating_sub(large.sum());
            if self.memory_left == 0 && self.reserve.with_free() >= self.room_to_open() {
                self.reopen()?;
            }
        }
        Ok(records)
    }

    /// The position up to which the journal has been merged into the tree.
    pub fn merged(&mut self) -> Result<u64> {
        self.with(|rows, _| merged(rows)).map(Option::unwrap_or_default)
    }

    /// Makes sure that the disk has space for these changes, and returns how many bytes the next flush may write.
    fn make_room(&mut self, changes: &[Change<'_>]) -> Result<u64> {
        let bytes = changes.iter().filter_map(|(.., value)| value.map(|value| value.len() as u64)).sum();
        let needed = room_to_merge(bytes) + self.room_to_open();
        let mut free = self.reserve.release_for(needed);
        if free < needed {
            self.free_unused()?;
            free = self.reserve.release_for(needed);
        }
        let full =
            || Kind::Storage.because(format!("storage error in {}: the disk is full", self.folder.display()));
        Ok((free.checked_sub(needed).ok_or_else(full)? / 2).clamp(FLUSH_BYTES.start, FLUSH_BYTES.end))
    }

    /// Applies changes in key order and syncs them. This need not be atomic, since the journal still has them. The last
    /// call of a merge passes `position`, the journal position that the tree then reaches.
    pub fn merge(&mut self, mut changes: &[Change<'_>], position: Option<u64>) -> Result<()> {
        loop {
            let most = self.make_room(changes)?;
            if matches!(self.source, Ok(Source::Empty)) {
                self.reopen()?;
            }
            let watch =
                retry(|| Watch::start(&self.folder)).map_err(|error| failure(&self.folder, &error))?;
            let (mut runs_so_far, mut memory, mut removed) = (std::mem::take(&mut self.written_runs), 0, 0);
            let mut written = |mut key: Vec<u8>, old: usize, new: usize| {
                key.last_mut().into_iter().for_each(|last| *last >>= 4);
                memory += (new + if runs_so_far.insert(key) { LEAF_BYTES } else { 0 }) as u64;
                removed += old.saturating_sub(new) as u64;
            };
            self.completed = self.with_sled(|handle, recent| {
                recent.clear();
                let mut writer = Writer { handle, written: &mut written, longest: 0, unflushed: 0 };
                let mut runs = records::neighbours(changes);
                while writer.unflushed < most
                    && let Some(run) = runs.next()
                {
                    writer.apply(run)?;
                    changes = &changes[run.len()..];
                }
                let position = position.filter(|_| changes.is_empty());
                position.map(|position| handle.set(&MERGED, Some(&position.to_be_bytes()))).transpose()?;
                handle.flush().and_then(|()| watch.complete_from(handle))
            })?;
            (self.written_runs, self.memory_left) = (runs_so_far, self.memory_left.saturating_sub(memory));
            self.removed += removed;
            if !self.completed.is_empty() {
                self.reopen()?;
            }
            if changes.is_empty() {
                break;
            }
        }
        match position {
            Some(_) if self.removed / FREEING_FACTOR >= self.thresholds.reopen_bytes.load(Relaxed) => {
                self.free_unused()
            }
            Some(_) if self.memory_left == 0 => self.reopen(),
            _ => Ok(()),
        }
    }
}
