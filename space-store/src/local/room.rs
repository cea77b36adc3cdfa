//! Handles a filling disk: reports the shortage before a commit fails, and frees the space of deleted records.

use super::locking::lock;
use super::{Local, Writer, tree};
use crate::Room;
use crate::disk::upload_reserve;
use space_core::error::{Kind, Result};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// With this much free space, the disk is checked only once every `DISK_CHECK_INTERVAL`.
const PLENTY: u64 = 1 << 30;
const DISK_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Merging fewer bytes than this frees no space.
const WORTH_MERGING: u64 = 1 << 20;

impl Local {
    fn check_disk(&self, wanted: u64) -> Room {
        let shared = &self.shared;
        if lock(&shared.disk_checks).plenty.is_some_and(|seen| seen.elapsed() < DISK_CHECK_INTERVAL)
            && wanted < PLENTY / 4
        {
            return Room::Plenty;
        }
        let spare = shared.reserve.hold(shared.unmerged.load(Relaxed));
        lock(&shared.disk_checks).plenty = spare.filter(|spare| *spare >= PLENTY).map(|_| Instant::now());
        match spare.filter(|spare| *spare >= wanted) {
            None => Room::Lacking,
            Some(spare) if spare < 2 * upload_reserve(shared.reserve.disk().1) => Room::Low,
            Some(_) => Room::Plenty,
        }
    }

    /// Whether `wanted` more bytes fit without using the reserve. If space is short, it compacts first.
    pub(super) fn room(&self, wanted: u64) -> Room {
        let (room, shared) = (self.check_disk(wanted), &self.shared);
        // A compaction blocks all commits, so it may take only a bounded share of the time.
        let is_due = lock(&shared.disk_checks).compaction.is_none_or(|(ended, took)| {
            ended.elapsed()
                >= if room == Room::Lacking { took } else { (20 * took).max(Duration::from_secs(1)) }
        });
        let may_gain = shared.has_deletions.load(Relaxed)
            || room == Room::Lacking && shared.unmerged.load(Relaxed) >= WORTH_MERGING;
        if room == Room::Plenty || !is_due || !may_gain {
            return room;
        }
        self.compact(&mut lock(&self.writer)).unwrap_or_else(|error| tracing::error!("{error}"));
        self.check_disk(wanted)
    }

    /// Merges the whole journal, and returns the disk space of deleted records to the file system.
    fn compact(&self, writer: &mut Writer) -> Result<()> {
        let (start, shared) = (Instant::now(), &self.shared);
        let mut compact = || {
            self.take_back_merge(writer);
            self.start_merge(writer)?;
            self.finish_merge(writer)?;
            shared.trim()?;
            lock(&shared.tree).free_unused()?;
            shared.has_deletions.store(false, Relaxed);
            Ok(())
        };
        let outcome = compact();
        lock(&shared.disk_checks).compaction =
            Some((Instant::now(), start.elapsed().max(DISK_CHECK_INTERVAL / 2)));
        outcome
    }

    /// Fails if a commit of `bytes` would leave too little disk space to ever merge it.
    pub(super) fn keep_mergeable(&self, writer: &mut Writer, bytes: u64) -> Result<()> {
        let shared = &self.shared;
        let fits = || {
            shared.reserve.with_free()
                >= bytes + tree::room_to_merge(shared.unmerged.load(Relaxed) + bytes) + (1 << 20)
        };
        if fits() || self.compact(writer).is_ok() && fits() {
            return Ok(());
        }
        Err(Kind::Storage
            .because(format!("storage error in {}: the disk is full", shared.journal_folder.display())))
    }

    /// Releases reserved space for a commit that has failed because the disk is full.
    pub(super) fn draw_on_reserve(&self, writer: &mut Writer, bytes: u64) {
        lock(&self.shared.disk_checks).plenty = None;
        // Ignore a shortage here: small commits, such as a purge, are how a full disk is emptied.
        self.keep_mergeable(writer, bytes).ok();
        self.shared.reserve.release_for(bytes + 2 * super::journal::AHEAD as u64);
    }
}
