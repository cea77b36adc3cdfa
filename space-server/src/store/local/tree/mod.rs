//! The records that have left the journal, in one sled tree.

mod handle;
mod metadata;
mod reader;
mod records;
pub mod salvage;
mod slabs;

pub use records::Change;

use super::Thresholds;
use super::reserve::Reserve;
use crate::disk::{create_folder, sync_folder, sync_tree};
use crate::error::{Error, Kind, Result, damaged};
use crate::store::{Key, Limit};
use bytes::Bytes;
use handle::Handle;
use metadata::Metadata;
use reader::Reader;
use records::{RECENT, Recent, Records, Rows, Writer};
use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Opening takes longer as the store grows. One that takes longer than this is put off in proportion, which
/// bounds its share of the time.
const QUICK_OPENING: Duration = Duration::from_millis(160);
/// How long a passing obstacle to opening is waited out.
const OPENING: Duration = Duration::from_secs(60);
/// What a leaf is taken to hold besides the records written to it.
const LEAF_BYTES: usize = 2 << 10;
/// sled's cache keeps 512 leaves however large they are. Those of such records would take it far past its size.
const LARGE_RECORD: u64 = 2 << 10;
/// The leaves that one flush rewrites, with little room on the disk and with plenty.
const FLUSH_BYTES: Range<u64> = 2 << 20..64 << 20;
/// Free slots go back to the file system once the bytes removed are this many times the threshold for reopening.
const FREEING_FACTOR: u64 = 4;
/// No space has this number.
const MERGED: [u8; 4] = [0xff; 4];

/// The free room that merging so many bytes takes. sled does not get over a failed write, so it is given none
/// with less. It pads a leaf by up to half.
pub fn room_to_merge(bytes: u64) -> u64 {
    FLUSH_BYTES.start + (1 << 20) + bytes + bytes / 2
}

enum Source {
    /// sled is first opened for the first merge, since opening it waits for the program `sync`.
    Empty,
    Sled(Box<Handle>),
    ReadOnly(Reader),
}

pub struct Tree {
    folder: PathBuf,
    /// Or why it is gone.
    source: Result<Source>,
    thresholds: Arc<Thresholds>,
    reserve: Arc<Reserve>,
    /// The runs of sixteen neighbouring keys that were written since it was opened. Each stands for a leaf.
    written_runs: HashSet<Vec<u8>>,
    /// The memory that those and large leaves may still take. sled does not page them out, so it is then opened again.
    memory_left: u64,
    /// The bytes of the records that were removed since free slots were last given back.
    removed: u64,
    recent: Recent,
}

fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
}

/// A failure to read a file is taken for damage, unless its cause lies with this process.
fn is_files_fault(error: &io::Error) -> bool {
    use rustix::io::Errno;
    let own = [Errno::ACCESS, Errno::PERM, Errno::MFILE, Errno::NFILE, Errno::NOMEM];
    Errno::from_io_error(error).is_none_or(|errno| !own.contains(&errno))
}

fn failure(folder: &Path, error: &io::Error) -> Error {
    // sled puts the place in its source code before each cause.
    let text = error.to_string();
    let cause = text.rsplit(" -> ").next().unwrap_or_default();
    match is_damage(error) {
        false => Kind::Stuck.because(format!("storage error in {}: {cause}", folder.display())),
        true if cause.contains(&*folder.to_string_lossy()) => damaged(cause),
        true => damaged(format_args!("{cause} in {}", folder.display())),
    }
}

/// sled panics on some kinds of damage.
fn catch<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let fault = |_| Err(io::Error::new(io::ErrorKind::InvalidData, "sled cannot use what it finds"));
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(fault)
}

fn merged(rows: &dyn Rows) -> io::Result<Option<u64>> {
    Ok(rows.row(&MERGED)?.and_then(|value| value.first_chunk().copied()).map(u64::from_be_bytes))
}

impl Tree {
    /// Changes nothing in the folder, and cannot merge before [`Self::make_writable`].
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
        })
    }

    pub fn make_writable(&mut self) -> Result<()> {
        // What a killed process wrote must be durable before anything builds on it.
        let sync = || create_folder(&self.folder).and_then(|()| sync_tree(&self.folder));
        let is_empty = sync().and_then(|()| Ok(std::fs::read_dir(&self.folder)?.next().is_none()));
        self.source = Ok(Source::Empty);
        if is_empty.map_err(|error| failure(&self.folder, &error))? { Ok(()) } else { self.reopen() }
    }

    fn reopen(&mut self) -> Result<()> {
        let was_open = matches!(self.source, Ok(Source::Sled(_)));
        tracing::debug!("opening sled");
        self.close();
        let start = Instant::now();
        self.reserve.release_for(self.room_to_open());
        // sled's own thread may still hold the lock, or a crowd of connections every descriptor.
        let passes = |error: &io::Error| {
            start.elapsed() < OPENING
                && (error.kind() == io::ErrorKind::WouldBlock || error.to_string().contains("(os error 24)"))
        };
        let open = || match metadata::damage(&self.folder) {
            Ok(Some(damage)) => Err(io::Error::new(io::ErrorKind::InvalidData, damage)),
            // The compaction of a log, which sled's own thread may still be at, removes files.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(io::ErrorKind::WouldBlock.into()),
            checked => checked.and_then(|_| Handle::open(&self.folder).map(Box::new)),
        };
        let opened = catch(|| {
            loop {
                match open() {
                    Err(error) if passes(&error) => std::thread::sleep(Duration::from_millis(2)),
                    // sled does not sync the name of its metadata folder when it makes that.
                    Ok(handle) if !was_open => {
                        return sync_folder(&self.folder).map(|()| Source::Sled(handle));
                    }
                    opened => return opened.map(Source::Sled),
                }
            }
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

    /// Gives the room of removed records back to the file system.
    pub fn free_unused(&mut self) -> Result<()> {
        if !matches!(self.source, Ok(Source::Sled(_))) {
            return Ok(());
        }
        // Only an opening settles which slots are free, and leaves nothing for sled's own thread to do.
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
            self.source = Err(crate::engine::stopping());
        }
    }

    fn with_sled<T>(&mut self, work: impl FnOnce(&Handle, &mut Recent) -> io::Result<T>) -> Result<T> {
        let Source::Sled(handle) = self.source.as_ref().map_err(Error::clone)? else {
            return Err(Kind::Stuck.because("the store was opened only for reading"));
        };
        let outcome = catch(|| work(handle, &mut self.recent)).map_err(|error| {
            // sled names no file, so the leaf is looked at without it.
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
        // A scan that is limited in bytes is one step through a whole table.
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

    /// The position up to which the tree holds all of the journal.
    pub fn merged(&mut self) -> Result<u64> {
        self.with(|rows, _| merged(rows)).map(Option::unwrap_or_default)
    }

    /// Sees that these changes can be written, and returns how much the next flush may write.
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

    /// Applies changes in key order and syncs them. They need not be atomic, since the journal still has them.
    /// The last changes of a merge come with the journal's position behind them.
    pub fn merge(&mut self, mut changes: &[Change<'_>], position: Option<u64>) -> Result<()> {
        loop {
            let most = self.make_room(changes)?;
            if matches!(self.source, Ok(Source::Empty)) {
                self.reopen()?;
            }
            let (mut runs_so_far, mut memory, mut removed) = (std::mem::take(&mut self.written_runs), 0, 0);
            let mut written = |mut key: Vec<u8>, old: usize, new: usize| {
                key.last_mut().into_iter().for_each(|last| *last >>= 4);
                memory += (new + if runs_so_far.insert(key) { LEAF_BYTES } else { 0 }) as u64;
                removed += old.saturating_sub(new) as u64;
            };
            self.with_sled(|handle, recent| {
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
                handle.flush()
            })?;
            (self.written_runs, self.memory_left) = (runs_so_far, self.memory_left.saturating_sub(memory));
            self.removed += removed;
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
