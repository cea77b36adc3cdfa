//! The default store: one sled tree, with each space's number in front of its keys.

use super::{Changes, Key, Store, Table, decode, encode};
use crate::error::{Error, Kind, Result, refuse};
use bytes::Bytes;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

/// Part of the stored format. A commit rewrites each leaf that it touches and a cold read
/// unpacks one, so small leaves are fast; each leaf also costs memory.
const LEAF_FANOUT: usize = 32;
const CACHE_BYTES: usize = 32 << 20;

/// The spaces take turns with one handle, since each further handle would bring a cache of its
/// own and flush when it is dropped.
#[derive(Clone)]
pub struct Database(Arc<(Mutex<sled::Db<LEAF_FANOUT>>, PathBuf)>);

pub struct SledStore {
    database: Database,
    prefix: [u8; 4],
}

fn failure(folder: &Path, error: std::io::Error) -> Error {
    Kind::Storage.because(format!("storage error in {}: {error}", folder.display()))
}

impl Database {
    pub fn open(folder: &Path) -> Result<Self> {
        // sled's background flusher aborts the process on an I/O error.
        let config = sled::Config::new()
            .path(folder)
            .flush_every_ms(None)
            .cache_capacity_bytes(CACHE_BYTES)
            .zstd_compression_level(1);
        let tree = config.open().map_err(|error| failure(folder, error))?;
        Ok(Self(Arc::new((Mutex::new(tree), folder.into()))))
    }

    pub fn space(&self, number: u32) -> SledStore {
        SledStore { database: self.clone(), prefix: number.to_be_bytes() }
    }
}

impl SledStore {
    fn tree(&self) -> Result<MutexGuard<'_, sled::Db<LEAF_FANOUT>>> {
        self.database
            .0
            .0
            .lock()
            .map_err(|_| self.failure(std::io::Error::other("an earlier operation broke off")))
    }

    fn key(&self, key: &Key) -> Vec<u8> {
        [&self.prefix, key.as_bytes()].concat()
    }

    fn failure(&self, error: std::io::Error) -> Error {
        failure(&self.database.0.1, error)
    }

    fn epoch(&self) -> Result<u64> {
        self.get(&Key::new(Table::Epoch))?.map_or(Ok(0), |bytes| decode(&bytes))
    }
}

impl Store for SledStore {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        let value = self.tree()?.get(self.key(key)).map_err(|error| self.failure(error))?;
        Ok(value.map(|value| Bytes::copy_from_slice(&value)))
    }

    fn scan(&self, from: &Key, limit: usize) -> Result<Vec<(Key, Bytes)>> {
        let mut records = Vec::new();
        let tree = self.tree()?;
        for record in tree.range(self.key(from)..).take(limit) {
            let (key, value) = record.map_err(|error| self.failure(error))?;
            let Some(key) = key.strip_prefix(&self.prefix) else { break };
            records.push((Key::from_bytes(key), Bytes::copy_from_slice(&value)));
        }
        Ok(records)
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
        let mut batch = sled::Batch::default();
        for (key, change) in changes {
            match change {
                Some(value) => batch.insert(self.key(&key), &value[..]),
                None => batch.remove(self.key(&key)),
            }
        }
        let tree = self.tree()?;
        tree.apply_batch(batch).and_then(|()| tree.flush()).map(drop).map_err(|error| self.failure(error))
    }
}
