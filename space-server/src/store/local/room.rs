//! What the store does when its disk runs out: it says so before a commit fails, and frees what was deleted.

use super::{Local, Writer, lock, tree};
use crate::disk::kept_from_uploads;
use crate::error::{Kind, Result};
use crate::store::Room;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// With this much to spare, the disk is looked at only now and then.
const PLENTY: u64 = 1 << 30;
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Merging less than this gains no room.
const WORTH_MERGING: u64 = 1 << 20;

/// When the disk was last seen with plenty of room, and when the last compaction ran.
#[derive(Default)]
pub struct DiskChecks {
    plenty: Option<Instant>,
    compaction: Option<(Instant, Duration)>,
}

impl Local {
    fn look(&self, wanted: u64) -> Room {
        let shared = &self.shared;
        if lock(&shared.looks).plenty.is_some_and(|seen| seen.elapsed() < LOOK_EVERY) && wanted < PLENTY / 4 {
            return Room::Plenty;
        }
        let spare = shared.reserve.hold(shared.unmerged.load(Relaxed));
        lock(&shared.looks).plenty = spare.filter(|spare| *spare >= PLENTY).map(|_| Instant::now());
        match spare.filter(|spare| *spare >= wanted) {
            None => Room::Lacking,
            Some(spare) if spare < 2 * kept_from_uploads(shared.reserve.disk().1) => Room::Low,
            Some(_) => Room::Plenty,
        }
    }

    /// Whether so many more bytes fit beside the reserve. Frees what it can first, if room is short.
    pub(super) fn room(&self, wanted: u64) -> Room {
        let (room, shared) = (self.look(wanted), &self.shared);
        // A compaction stops all commits, so it gets a bounded share of the time.
        let is_due = lock(&shared.looks).compaction.is_none_or(|(ended, took)| {
            ended.elapsed()
                >= if room == Room::Lacking { took } else { (20 * took).max(Duration::from_secs(1)) }
        });
        let may_gain = shared.has_deletions.load(Relaxed)
            || room == Room::Lacking && shared.unmerged.load(Relaxed) >= WORTH_MERGING;
        if room == Room::Plenty || !is_due || !may_gain {
            return room;
        }
        self.compact(&mut lock(&self.writer)).unwrap_or_else(|error| tracing::error!("{error}"));
        self.look(wanted)
    }

    /// Merges all of the journal, and gives the room of deleted records back to the file system.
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
        lock(&shared.looks).compaction = Some((Instant::now(), start.elapsed().max(LOOK_EVERY / 2)));
        outcome
    }

    /// Fails if a commit of so many bytes would leave too little room ever to merge it.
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

    /// Makes room for a commit that has found the disk full.
    pub(super) fn draw_on_reserve(&self, writer: &mut Writer, bytes: u64) {
        lock(&self.shared.looks).plenty = None;
        // Small commits are the way out of a full disk, so they get whatever is left.
        self.keep_mergeable(writer, bytes).ok();
        self.shared.reserve.release_for(bytes + 2 * super::journal::AHEAD as u64);
    }
}
