//! The default store, in the data folder. A commit goes to the journal and into memory. A background thread merges the
//! journal into sled, a few megabytes at a time, so a short-lived record never reaches sled.

mod journal;
mod locking;
mod merge;
mod reserve;
mod room;
mod space;
#[cfg(test)]
mod tests;
mod thresholds;
mod tree;

pub use thresholds::Thresholds;
pub use tree::salvage::Loss;

use super::{Changes, Key, Limit, Store};
use journal::Journal;
use locking::lock;
use reserve::Reserve;
use space_core::error::Result;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use tree::Tree;

/// A commit of at least this size is refused if it would use up the reserved disk space.
const LARGE_COMMIT: u64 = 256 << 10;

/// Changes that are not yet in sled, by space.
type Layer = BTreeMap<u32, Changes>;

#[derive(Default)]
struct Layers {
    newest: Layer,
    /// The layer that is being merged, and its range of positions in the journal.
    merging: Option<(Arc<Layer>, Range<u64>)>,
}

impl Layers {
    /// A space's changes in each layer, newest first.
    fn of(&self, space: u32) -> impl Iterator<Item = &Changes> {
        std::iter::once(&self.newest)
            .chain(self.merging.as_ref().map(|(layer, _)| &**layer))
            .filter_map(move |layer| layer.get(&space))
    }
}

struct Writer {
    journal: Journal,
    /// The journal position at which the newest layer starts.
    newest_from: u64,
    merger: Option<JoinHandle<()>>,
    epochs: BTreeMap<u32, u64>,
}

/// When the disk last had plenty of space, and when the last compaction ended and how long it took.
#[derive(Default)]
struct DiskChecks {
    plenty: Option<Instant>,
    compaction: Option<(Instant, Duration)>,
}

struct Shared {
    journal_folder: PathBuf,
    layers: RwLock<Layers>,
    /// All spaces share one sled handle, since each further handle would have a cache of its own.
    tree: Mutex<Tree>,
    /// The number of readers waiting for the tree. The merge thread yields to them between slices.
    waiting: AtomicUsize,
    /// The number of running copies. Merged journal files are kept while there is any.
    copies: AtomicUsize,
    thresholds: Arc<Thresholds>,
    reserve: Arc<Reserve>,
    /// The position up to which the journal is merged, and the number of bytes after it.
    merged: AtomicU64,
    unmerged: AtomicU64,
    /// Whether deleted records may still take up disk space.
    has_deletions: AtomicBool,
    disk_checks: Mutex<DiskChecks>,
}

#[derive(Clone)]
pub struct Local {
    shared: Arc<Shared>,
    writer: Arc<Mutex<Writer>>,
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.merger.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn layers(&self) -> RwLockReadGuard<'_, Layers> {
        self.layers.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn layers_mut(&self) -> RwLockWriteGuard<'_, Layers> {
        self.layers.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn tree(&self) -> MutexGuard<'_, Tree> {
        self.waiting.fetch_add(1, SeqCst);
        let tree = lock(&self.tree);
        self.waiting.fetch_sub(1, SeqCst);
        tree
    }
}

impl Local {
    pub fn create(folder: &Path) -> std::io::Result<()> {
        Journal::create(&folder.join("journal"))
    }

    /// Whether the folder has more in it than [`Self::create`] makes.
    pub fn was_opened(folder: &Path) -> bool {
        folder.join("sled").exists()
    }

    #[cfg(any(test, feature = "testing"))]
    pub fn temporary() -> tempfile::TempDir {
        tempfile::tempdir().and_then(|folder| Self::create(folder.path()).map(|()| folder)).unwrap()
    }

    /// Opens the store read-only, which needs no free disk space and leaves damaged files as they are.
    pub fn open_read_only(folder: &Path) -> Result<Self> {
        Self::read(folder, Arc::default())
    }

    pub fn open(folder: &Path, thresholds: Arc<Thresholds>) -> Result<Self> {
        // sled rewrites its metadata when it opens, so first check read-only that the tree and the journal fit together.
        let database = Self::read(folder, thresholds)?;
        // Start-up writes a few small files, here and elsewhere in the data folder, which need some free space.
        if database.shared.reserve.hold(0).is_none_or(|spare| spare < 1 << 20) {
            database.shared.reserve.release_for(1 << 20);
        }
        let open_journal =
            |journal: &mut Journal| journal.make_writable().map_err(|error| journal.failure(error));
        let opened = open_journal(&mut lock(&database.writer).journal)
            .and_then(|()| lock(&database.shared.tree).make_writable());
        opened.map(|()| database).map_err(|mut error| {
            if error.may_work_after_restart()
                && crate::disk::free_space(folder).is_ok_and(|(free, _)| free < 1 << 20)
            {
                error.detail +=
                    "; free 16 MB on that disk, or make a backup to another one and restore it there";
            }
            error
        })
    }

    fn read(folder: &Path, thresholds: Arc<Thresholds>) -> Result<Self> {
        let (reserve, journal_folder) = (Arc::new(Reserve::new(folder)), folder.join("journal"));
        let mut tree = Tree::read(&folder.join("sled"), thresholds.clone(), reserve.clone())?;
        let (merged, mut layers) = (tree.merged()?, Layers::default());
        let journal = Journal::open(&journal_folder, merged, |space, changes| {
            layers.newest.entry(space).or_default().extend(changes);
            Ok(())
        })?;
        let shared = Shared {
            journal_folder,
            layers: layers.into(),
            tree: tree.into(),
            waiting: 0.into(),
            copies: 0.into(),
            thresholds,
            reserve,
            merged: merged.into(),
            unmerged: (journal.end() - merged).into(),
            has_deletions: true.into(),
            disk_checks: Mutex::default(),
        };
        let writer = Writer { journal, newest_from: merged, merger: None, epochs: BTreeMap::new() };
        Ok(Self { shared: Arc::new(shared), writer: Arc::new(writer.into()) })
    }

    /// Visits all readable data in a damaged folder, as changes to apply in order. Returns what is lost.
    pub fn salvage(folder: &Path, mut visit: impl FnMut(u32, Changes) -> Result<()>) -> Result<Vec<Loss>> {
        let (merged, mut losses) = tree::salvage::read(
            &folder.join("sled"),
            journal::first_position(&folder.join("journal")),
            &mut visit,
        )?;
        let in_journal = journal::salvage(&folder.join("journal"), merged, visit)?;
        losses.extend(in_journal.into_iter().map(|cause| Loss { cause, keys: None }));
        Ok(losses)
    }

    pub fn space(&self, number: u32) -> impl Store + use<> {
        space::SpaceStore::new(self.clone(), number)
    }

    /// Closes sled's files, even if clones of this store still exist.
    pub fn close(&self) {
        lock(&self.writer).merger.take().map(JoinHandle::join);
        lock(&self.shared.tree).close();
    }

    /// Visits changes that, applied in order, give a consistent snapshot of all spaces: first the records as a scan finds
    /// them, and then the commits that were made during the scan.
    pub fn copy(
        &self,
        spaces: impl FnOnce() -> Result<Vec<u32>>,
        mut visit: impl FnMut(u32, Changes) -> Result<()>,
    ) -> Result<()> {
        self.shared.copies.fetch_add(1, SeqCst);
        let copy = || {
            let from = lock(&self.writer).journal.start();
            for number in spaces()? {
                let (store, mut keys) = (self.space(number), Key::EMPTY.all());
                while let records @ [.., (last, _)] = &store.scan_up_to(&keys, Limit::SOME)?[..] {
                    keys.start = last.clone().successor();
                    visit(
                        number,
                        records.iter().map(|(key, value)| (key.clone(), Some(value.clone()))).collect(),
                    )?;
                }
            }
            let to = lock(&self.writer).journal.end();
            if journal::read(&self.shared.journal_folder, from..to, visit)? != to {
                return Err(space_core::error::damaged(format_args!(
                    "commits are missing in {}",
                    self.shared.journal_folder.display()
                )));
            }
            Ok(())
        };
        let copied = copy();
        self.shared.copies.fetch_sub(1, SeqCst);
        // Make the next compaction run, which removes the journal files that were kept for this copy.
        self.shared.has_deletions.store(true, SeqCst);
        copied
    }

    /// Commits without checking the space's epoch.
    pub fn apply(&self, space: u32, changes: Changes) -> Result<()> {
        self.write(&mut lock(&self.writer), space, changes)
    }

    fn write(&self, writer: &mut Writer, space: u32, changes: Changes) -> Result<()> {
        self.append(writer, space, &changes).map(|()| self.publish(space, changes))
    }

    /// Returns once the changes are on disk. The caller must publish them before it lets go of the writer.
    fn append(&self, writer: &mut Writer, space: u32, changes: &Changes) -> Result<()> {
        let shared = &self.shared;
        if writer.journal.end() - writer.newest_from >= shared.thresholds.merge_bytes.load(SeqCst) {
            self.start_merge(writer)?;
        }
        let mut frame = journal::Frame::new(space, changes);
        let bytes = frame.size();
        if bytes >= LARGE_COMMIT {
            self.keep_mergeable(writer, bytes)?;
        }
        let mut appended = writer.journal.append(&mut frame);
        if appended.as_ref().is_err_and(crate::disk::is_full) {
            self.draw_on_reserve(writer, bytes);
            appended = writer.journal.append(&mut frame);
        }
        appended.map_err(|error| writer.journal.failure(error))?;
        shared.unmerged.fetch_add(bytes, SeqCst);
        shared.has_deletions.fetch_or(changes.values().any(Option::is_none), SeqCst);
        Ok(())
    }

    fn publish(&self, space: u32, changes: Changes) {
        self.shared.layers_mut().newest.entry(space).or_default().extend(changes);
    }
}
