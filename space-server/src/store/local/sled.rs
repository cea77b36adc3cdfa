//! The records that have left the journal, in one sled tree.

use super::bundled::{Change, RECENT, Recent, Records};
use super::{sled_damage, sled_metadata};
use crate::disk::{create_folder, free_space, sync_tree};
use crate::error::{Error, Kind, Result, damaged};
use crate::store::Key;
use bytes::Bytes;
use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Part of the stored format. A merge rewrites each leaf that it touches and a cold read
/// unpacks one, so small leaves are fast; each leaf also costs memory. `docs/performance.md`
/// compares sizes.
const LEAF_FANOUT: usize = 32;
const CACHE_BYTES: usize = 16 << 20;
/// sled never pages out a leaf that it has written, so it is opened again whenever such leaves
/// take this much memory.
const WRITTEN_BYTES: usize = 16 << 20;
/// Opening takes longer as the store grows. Allowing this much for each second that it took
/// bounds its share of the time.
const WRITTEN_BYTES_PER_SECOND: f64 = 100e6;
/// How long a passing obstacle to opening is waited out.
const OPENING: Duration = Duration::from_secs(60);
/// What a leaf is taken to hold besides the records written to it.
const LEAF_BYTES: usize = 2 << 10;
/// sled does not get over a failed write, so it is given none with less room than this.
const LEAST_ROOM: u64 = 4 << 20;
/// No space has this number.
const MERGED: [u8; 4] = [0xff; 4];

type Db = sled::Db<LEAF_FANOUT>;

pub struct Tree {
    folder: PathBuf,
    /// Or why it is gone. There is none before the first merge, since opening one waits for the program `sync`.
    db: Result<Option<Db>>,
    /// Stand-ins for the leaves written since it was opened: runs of sixteen neighbouring keys.
    leaves: HashSet<Vec<u8>>,
    /// The memory that they may still take.
    room: usize,
    recent: Recent,
}

fn failure(folder: &Path, error: &io::Error) -> Error {
    // sled puts the place in its source code before each cause.
    let text = error.to_string();
    let cause = text.rsplit(" -> ").next().unwrap_or_default();
    if !matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof) {
        return Kind::Stuck.because(format!("storage error in {}: {cause}", folder.display()));
    }
    let files: Vec<String> =
        sled_damage::in_slabs(folder).iter().map(|path| path.display().to_string()).collect();
    damaged(format_args!(
        "{cause} in {}",
        if files.is_empty() { folder.display().to_string() } else { files.join(" and ") }
    ))
}

/// sled panics on some kinds of damage.
fn guarded<T>(folder: &Path, work: impl FnOnce() -> io::Result<T>) -> Result<T> {
    let fault = |_| Err(io::Error::new(io::ErrorKind::InvalidData, "sled cannot use what it finds"));
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(fault).map_err(|error| failure(folder, &error))
}

impl Tree {
    pub fn open(folder: &Path) -> Result<Self> {
        create_folder(folder)
            .and_then(|()| sled_damage::remove_empty_settings(folder))
            .and_then(|()| sync_tree(folder))
            .map_err(|error| failure(folder, &error))?;
        if let Some((log, offset)) = sled_damage::in_log(folder).map_err(|error| failure(folder, &error))? {
            return Err(damaged(format_args!("{} cannot be read from byte {offset} on", log.display())));
        }
        let mut tree = Self {
            folder: folder.into(),
            db: Ok(None),
            leaves: HashSet::new(),
            room: 0,
            recent: Recent::new(RECENT),
        };
        if std::fs::read_dir(folder).map_err(|error| failure(folder, &error))?.next().is_some() {
            tree.reopen()?;
        }
        Ok(tree)
    }

    fn reopen(&mut self) -> Result<()> {
        self.close();
        let start = Instant::now();
        // sled's background flusher aborts the process on an I/O error.
        let config = sled::Config::new()
            .path(&self.folder)
            .flush_every_ms(None)
            .cache_capacity_bytes(CACHE_BYTES)
            .zstd_compression_level(1);
        // sled's own thread may still hold the lock, or a crowd of connections every descriptor.
        let passes = |error: &io::Error| {
            start.elapsed() < OPENING
                && (error.kind() == io::ErrorKind::WouldBlock || error.to_string().contains("(os error 24)"))
        };
        self.db = guarded(&self.folder, || {
            loop {
                match sled_metadata::prepare(&self.folder).and_then(|()| config.open()) {
                    Err(error) if passes(&error) => std::thread::sleep(Duration::from_millis(2)),
                    opened => return opened.map(Some),
                }
            }
        });
        tracing::debug!(took = ?start.elapsed(), "opened the store");
        self.leaves = HashSet::new();
        self.room = WRITTEN_BYTES.max((start.elapsed().as_secs_f64() * WRITTEN_BYTES_PER_SECOND) as usize);
        self.with(|_, _| Ok(()))
    }

    pub fn close(&mut self) {
        if self.db.is_ok() {
            self.db = Err(crate::engine::stopping());
        }
    }

    fn with<T: Default>(&mut self, work: impl FnOnce(&Db, &mut Recent) -> io::Result<T>) -> Result<T> {
        let Some(db) = self.db.as_ref().map_err(Error::clone)? else { return Ok(T::default()) };
        // After any failure sled's destructor, which flushes, can hang.
        guarded(&self.folder, || work(db, &mut self.recent))
            .inspect_err(|error| std::mem::forget(std::mem::replace(&mut self.db, Err(error.clone()))))
    }

    pub fn get(&mut self, space: u32, key: &Key) -> Result<Option<Bytes>> {
        self.with(|db, recent| Records(db).get(space, key, recent))
    }

    pub fn scan(&mut self, space: u32, keys: Range<&Key>, limit: usize) -> Result<Vec<(Key, Bytes)>> {
        self.with(|db, _| Records(db).scan(space, keys, limit))
    }

    /// The position up to which the tree holds all of the journal.
    pub fn merged(&mut self) -> Result<u64> {
        Ok(self
            .with(|db, _| db.get(MERGED))?
            .and_then(|value| value.first_chunk().copied())
            .map_or(0, u64::from_be_bytes))
    }

    /// Applies changes and syncs them. They need not be atomic, since the journal still has them.
    pub fn merge(&mut self, changes: &[Change<'_>], merged: Option<u64>) -> Result<()> {
        let bytes: usize = changes.iter().filter_map(|(.., value)| value.map(Bytes::len)).sum();
        if free_space(&self.folder).is_ok_and(|(free, _)| free < LEAST_ROOM + 2 * bytes as u64) {
            return Err(Kind::Storage
                .because(format!("storage error in {}: the disk is full", self.folder.display())));
        }
        if matches!(self.db, Ok(None)) {
            self.reopen()?;
            sync_tree(&self.folder).map_err(|error| failure(&self.folder, &error))?;
        }
        let (mut leaves, mut bytes) = (std::mem::take(&mut self.leaves), 0);
        self.with(|db, recent| {
            recent.clear();
            Records(db).apply(changes, |mut key, size| {
                key.last_mut().into_iter().for_each(|last| *last >>= 4);
                bytes += size + if leaves.insert(key) { LEAF_BYTES } else { 0 };
            })?;
            merged.map(|position| db.insert(MERGED, &position.to_be_bytes()[..])).transpose()?;
            db.flush().map(drop)
        })?;
        (self.leaves, self.room) = (leaves, self.room.saturating_sub(bytes));
        if self.room == 0 && merged.is_some() { self.reopen() } else { Ok(()) }
    }
}
