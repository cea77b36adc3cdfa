//! The default store: one sled tree, with each space's number in front of its keys.

use super::{Changes, Key, Store, Table, decode, encode};
use crate::error::{Error, Kind, Result, refuse};
use bytes::Bytes;
use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Part of the stored format. A commit rewrites each leaf that it touches and a cold read
/// unpacks one, so small leaves are fast; each leaf also costs memory. `docs/performance.md`
/// compares sizes.
const LEAF_FANOUT: usize = 32;
const CACHE_BYTES: usize = 16 << 20;
/// sled never pages out a leaf that it has written, so it is opened again whenever such leaves
/// take this much memory.
const WRITTEN_BYTES: usize = 24 << 20;
/// Opening takes longer as the store grows. Allowing this much for each second that it took
/// bounds its share of the time.
const WRITTEN_BYTES_PER_SECOND: f64 = 100e6;
/// How long a passing obstacle to opening is waited out.
const OPENING: Duration = Duration::from_secs(60);
/// What a leaf is taken to hold besides the records written to it.
const LEAF_BYTES: usize = 4 << 10;

/// The spaces take turns with one handle, since each further handle would bring a cache of its
/// own and flush when it is dropped.
#[derive(Clone)]
pub struct Database(Arc<Shared>);

struct Shared {
    open: Mutex<Option<Open>>,
    folder: PathBuf,
    failed: AtomicBool,
}

struct Open {
    tree: sled::Db<LEAF_FANOUT>,
    /// Stand-ins for the leaves written since it was opened: runs of sixteen neighbouring keys.
    leaves: HashSet<Vec<u8>>,
    /// The memory that they may still take.
    room: usize,
}

impl Open {
    fn new(folder: &Path) -> io::Result<Self> {
        let start = Instant::now();
        // sled's background flusher aborts the process on an I/O error.
        let config = sled::Config::new()
            .path(folder)
            .flush_every_ms(None)
            .cache_capacity_bytes(CACHE_BYTES)
            .zstd_compression_level(1);
        let tree = loop {
            match config.open() {
                // sled's own thread may still hold the lock, or a crowd of connections every descriptor.
                Err(error)
                    if start.elapsed() < OPENING
                        && (error.kind() == io::ErrorKind::WouldBlock
                            || error.to_string().contains("(os error 24)")) =>
                {
                    std::thread::sleep(Duration::from_millis(2))
                }
                opened => break opened?,
            }
        };
        tracing::debug!(took = ?start.elapsed(), "opened the store");
        let room = WRITTEN_BYTES.max((start.elapsed().as_secs_f64() * WRITTEN_BYTES_PER_SECOND) as usize);
        Ok(Self { tree, leaves: HashSet::new(), room })
    }

    fn commit(&mut self, changes: impl Iterator<Item = (Vec<u8>, Option<Bytes>)>) -> io::Result<()> {
        let mut batch = sled::Batch::default();
        for (mut key, change) in changes {
            match &change {
                Some(value) => batch.insert(&key[..], &value[..]),
                None => batch.remove(&key[..]),
            }
            key.last_mut().into_iter().for_each(|last| *last >>= 4);
            let bytes =
                change.map_or(0, |value| value.len()) + if self.leaves.insert(key) { LEAF_BYTES } else { 0 };
            self.room = self.room.saturating_sub(bytes);
        }
        self.tree.apply_batch(batch)?;
        self.tree.flush().map(drop)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // After any failure sled's destructor, which flushes, can hang.
        if *self.failed.get_mut() || self.open.is_poisoned() {
            std::mem::forget(self.open.get_mut().unwrap_or_else(PoisonError::into_inner).take());
        }
    }
}

pub struct SledStore {
    database: Database,
    prefix: [u8; 4],
}

const RECOVERY: &str = "restore the data folder from a copy, or move it away to start empty";

fn failure(folder: &Path, error: io::Error) -> Error {
    // sled puts the place in its source code before each cause.
    let text = error.to_string();
    let cause = text.rsplit(" -> ").next().unwrap_or_default();
    let damaged = matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof);
    let advice = if damaged { format!("; the store is damaged, so {RECOVERY}") } else { String::new() };
    Kind::Storage.because(format!("storage error in {}: {cause}{advice}", folder.display()))
}

impl Database {
    pub fn open(folder: &Path) -> Result<Self> {
        if let Some((log, offset)) =
            super::sled_log::find_damage(folder).map_err(|error| failure(folder, error))?
        {
            refuse!(
                Storage,
                "{} is damaged at byte {offset}, and nothing was changed; {RECOVERY}",
                log.display()
            );
        }
        let open = Open::new(folder).map_err(|error| failure(folder, error))?;
        Ok(Self(Arc::new(Shared {
            open: Mutex::new(Some(open)),
            folder: folder.into(),
            failed: false.into(),
        })))
    }

    pub fn space(&self, number: u32) -> SledStore {
        SledStore { database: self.clone(), prefix: number.to_be_bytes() }
    }
}

impl SledStore {
    fn with_open<T>(&self, work: impl FnOnce(&mut Open) -> io::Result<T>) -> Result<T> {
        let Shared { open, folder, failed } = &*self.database.0;
        let broken = || io::Error::other("an earlier operation failed");
        let attempt = || {
            let mut open = open.lock().ok().filter(|_| !failed.load(Ordering::Relaxed)).ok_or_else(broken)?;
            if open.take_if(|open| open.room == 0).map(drop).is_some() {
                *open = Some(Open::new(folder)?);
            }
            work(open.as_mut().ok_or_else(broken)?).inspect_err(|_| failed.store(true, Ordering::Relaxed))
        };
        attempt().map_err(|error| failure(folder, error))
    }

    fn key(&self, key: &Key) -> Vec<u8> {
        [&self.prefix, key.as_bytes()].concat()
    }

    fn epoch(&self) -> Result<u64> {
        self.get(&Key::new(Table::Epoch))?.map_or(Ok(0), |bytes| decode(&bytes))
    }
}

impl Store for SledStore {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        let value = self.with_open(|open| open.tree.get(self.key(key)))?;
        Ok(value.map(|value| Bytes::copy_from_slice(&value)))
    }

    fn scan(&self, from: &Key, limit: usize) -> Result<Vec<(Key, Bytes)>> {
        self.with_open(|open| {
            let mut records = Vec::new();
            for record in open.tree.range(self.key(from)..).take(limit) {
                let (key, value) = record?;
                let Some(key) = key.strip_prefix(&self.prefix) else { break };
                records.push((Key::from_bytes(key), Bytes::copy_from_slice(&value)));
            }
            Ok(records)
        })
    }

    fn is_busy(&self) -> bool {
        !self.database.0.open.try_lock().is_ok_and(|open| open.as_ref().is_some_and(|open| open.room > 0))
    }

    fn claim(&self) -> Result<u64> {
        let epoch = self.epoch()?;
        self.commit(epoch, [(Key::new(Table::Epoch), Some(encode(&(epoch + 1))?))].into())?;
        Ok(epoch + 1)
    }

    fn commit(&self, epoch: u64, changes: Changes) -> Result<()> {
        // The folder's lock keeps other processes out, and a space has one thread in this one.
        if self.epoch()? != epoch {
            refuse!(Storage, "the space has another owner");
        }
        self.with_open(|open| open.commit(changes.into_iter().map(|(key, change)| (self.key(&key), change))))
    }
}
