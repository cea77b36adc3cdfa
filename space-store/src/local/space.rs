//! One space's view of the store: its commit under way, then the layers in memory, and then sled.

use super::locking::lock;
use super::{Local, Writer};
use crate::packing::packed_size;
use crate::{Changes, Key, Limit, Room, Store, Table, decode, encode};
use bytes::Bytes;
use space_core::error::{Result, refuse};
use space_core::store::PendingCommit;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

#[derive(Clone)]
pub struct SpaceStore {
    database: Local,
    space: u32,
    /// The commit that is being written. Merges and backups never see it, since it may yet fail.
    pending: Arc<RwLock<Changes>>,
    pending_bytes: Arc<AtomicU64>,
}

impl SpaceStore {
    pub fn new(database: Local, space: u32) -> Self {
        Self { database, space, pending: Arc::default(), pending_bytes: Arc::default() }
    }

    fn pending(&self) -> RwLockReadGuard<'_, Changes> {
        self.pending.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn pending_mut(&self) -> RwLockWriteGuard<'_, Changes> {
        self.pending.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn writer(&self, epoch: u64) -> Result<MutexGuard<'_, Writer>> {
        // The folder's lock keeps other processes out, so the epochs in memory are the latest.
        let writer = lock(&self.database.writer);
        if writer.epochs.get(&self.space) != Some(&epoch) {
            refuse!(Fenced, "the space has another owner");
        }
        Ok(writer)
    }

    fn finish_commit(&self, epoch: u64) -> Result<()> {
        let appended = self.writer(epoch).and_then(|mut writer| {
            self.database.append(&mut writer, self.space, &self.pending()).map(|()| writer)
        });
        // The lock is held until they are published, so that a reader finds them in one place or the other.
        let mut pending = self.pending_mut();
        let changes = std::mem::take(&mut *pending);
        self.pending_bytes.store(0, Relaxed);
        appended.map(|_writer| self.database.publish(self.space, changes))
    }
}

impl Store for SpaceStore {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        let shared = &self.database.shared;
        let pending = self.pending().get(key).cloned();
        let recent =
            pending.or_else(|| shared.layers().of(self.space).find_map(|changes| changes.get(key).cloned()));
        recent.map_or_else(|| shared.tree().get(self.space, key), Ok)
    }

    fn scan_up_to(&self, keys: &Range<Key>, limit: Limit) -> Result<Vec<(Key, Bytes)>> {
        let (shared, mut from, mut records) = (&self.database.shared, keys.start.clone(), Vec::new());
        let mut bytes = 0;
        while !limit.is_reached(records.len(), bytes) && from < keys.end {
            let first = |changes: &Changes| {
                let changes = changes.range(&from..&keys.end).take(limit.records);
                changes.map(|(key, value)| (key.clone(), value.clone())).collect()
            };
            // Read in the order in which records move, so that no concurrent commit or merge can hide one.
            let mut sources: Vec<Vec<_>> = vec![first(&self.pending())];
            sources.extend(shared.layers().of(self.space).map(first));
            let merged = shared.tree().scan(self.space, &from..&keys.end, limit)?;
            sources.push(merged.into_iter().map(|(key, value)| (key, Some(value))).collect());
            let is_cut = |source: &&Vec<(Key, Option<Bytes>)>| {
                limit.is_reached(
                    source.len(),
                    source.iter().flat_map(|(_, value)| value).map(Bytes::len).sum(),
                )
            };
            // Some source hit the limit at this key, so the combined records are complete only up to it.
            let bound =
                sources.iter().filter(is_cut).filter_map(|source| Some(&source.last()?.0)).min().cloned();
            let mut all = Changes::new();
            sources.into_iter().rev().for_each(|source| all.extend(source));
            let known =
                all.into_iter().take_while(|(key, _)| bound.as_ref().is_none_or(|bound| key <= bound));
            for (key, value) in known.filter_map(|(key, value)| Some((key, value?))) {
                if limit.is_reached(records.len(), bytes) {
                    break;
                }
                bytes += value.len();
                records.push((key, value));
            }
            let Some(bound) = bound else { break };
            from = bound.successor();
        }
        Ok(records)
    }

    fn room(&self, wanted: u64) -> Room {
        // The disk does not show yet what the commit under way will take, in the journal and for its merge.
        self.database.room(wanted + 3 * self.pending_bytes.load(Relaxed))
    }

    fn is_busy(&self) -> bool {
        self.database.shared.tree.try_lock().is_err()
    }

    fn claim(&self) -> Result<u64> {
        let (key, mut writer) = (Key::new(Table::Epoch), lock(&self.database.writer));
        let epoch = self.get(&key)?.map_or(Ok(0), |bytes| decode::<u64>(&bytes))? + 1;
        self.database.write(&mut writer, self.space, [(key, Some(encode(&epoch)?))].into())?;
        writer.epochs.insert(self.space, epoch);
        Ok(epoch)
    }

    fn commit(&self, epoch: u64, changes: Changes) -> Result<()> {
        self.database.write(&mut *self.writer(epoch)?, self.space, changes)
    }

    fn begin_commit(&self, epoch: u64, changes: Changes) -> Result<Option<PendingCommit>> {
        self.pending_bytes.store(packed_size(&changes) as u64, Relaxed);
        *self.pending_mut() = changes;
        let store = self.clone();
        Ok(Some(Box::new(move || store.finish_commit(epoch))))
    }
}
