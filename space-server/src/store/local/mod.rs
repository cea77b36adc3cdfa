//! The default store. A commit goes to the journal and into memory; a thread of its own merges the
//! journal into sled, a few megabytes at a time. A record that lives only briefly never gets there.

mod bundled;
mod journal;
mod sled;
mod sled_damage;
mod sled_metadata;

use self::sled::Tree;
use super::{Changes, Key, Store, Table, decode, encode};
use crate::error::{Result, refuse};
use bytes::Bytes;
use journal::Journal;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::thread::JoinHandle;

/// A merge starts once the journal has grown by this much.
const MERGE_BYTES: u64 = 8 << 20;
/// A read that needs sled waits for at most this much of a merge.
const SLICE_BYTES: usize = 1 << 20;

/// Changes by space.
type Layer = BTreeMap<u32, Changes>;

#[derive(Default)]
struct Layers {
    newest: Layer,
    /// What is being merged, and the journal's position behind it.
    merging: Option<(Arc<Layer>, u64)>,
}

impl Layers {
    /// The newest first.
    fn of(&self, space: u32) -> impl Iterator<Item = &Changes> {
        std::iter::once(&self.newest)
            .chain(self.merging.as_ref().map(|(layer, _)| &**layer))
            .filter_map(move |layer| layer.get(&space))
    }
}

struct Writer {
    journal: Journal,
    /// The position behind which the newest layer starts.
    newest_from: u64,
    merge_bytes: u64,
    merger: Option<JoinHandle<()>>,
    epochs: BTreeMap<u32, u64>,
}

struct Shared {
    journal_folder: PathBuf,
    layers: RwLock<Layers>,
    /// One handle serves all, since each further one would bring a cache of its own.
    tree: Mutex<Tree>,
    /// Readers that wait for the tree, and which the merger lets pass.
    waiting: AtomicUsize,
    /// Copies under way, for which the journal's old files are kept.
    copies: AtomicUsize,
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

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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

    fn merge(&self) -> Result<()> {
        let Some((layer, position)) = self.layers().merging.clone() else { return Ok(()) };
        let (mut slice, mut bytes) = (Vec::new(), 0);
        for (space, changes) in layer.iter() {
            for (key, value) in changes {
                slice.push((*space, key, value.as_ref()));
                bytes += 100 + value.as_ref().map_or(0, Bytes::len);
                if bytes >= SLICE_BYTES {
                    lock(&self.tree).merge(&std::mem::take(&mut slice), None)?;
                    bytes = 0;
                    (0..1000)
                        .take_while(|_| self.waiting.load(SeqCst) > 0)
                        .for_each(|_| std::thread::yield_now());
                }
            }
        }
        lock(&self.tree).merge(&slice, Some(position))?;
        self.layers_mut().merging = None;
        if self.copies.load(SeqCst) == 0 { journal::trim(&self.journal_folder, position) } else { Ok(()) }
    }
}

impl Local {
    pub fn create(folder: &Path) -> std::io::Result<()> {
        Journal::create(&folder.join("journal"))
    }

    /// Whether there is more than [`Self::create`] makes.
    pub fn was_opened(folder: &Path) -> bool {
        folder.join("sled").exists()
    }

    #[cfg(test)]
    pub fn temporary() -> tempfile::TempDir {
        tempfile::tempdir().and_then(|folder| Self::create(folder.path()).map(|()| folder)).unwrap()
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let (mut tree, journal_folder) = (Tree::open(&folder.join("sled"))?, folder.join("journal"));
        let (merged, mut layers) = (tree.merged()?, Layers::default());
        let journal = Journal::open(&journal_folder, merged, |space, changes| {
            layers.newest.entry(space).or_default().extend(changes);
            Ok(())
        })?;
        let writer = Writer {
            journal,
            newest_from: merged,
            merge_bytes: MERGE_BYTES,
            merger: None,
            epochs: BTreeMap::new(),
        };
        let shared = Shared {
            journal_folder,
            layers: layers.into(),
            tree: tree.into(),
            waiting: 0.into(),
            copies: 0.into(),
        };
        Ok(Self { shared: Arc::new(shared), writer: Arc::new(writer.into()) })
    }

    pub fn space(&self, number: u32) -> impl Store + use<> {
        Part { database: self.clone(), space: number }
    }

    /// Lets go of sled's files, whoever still has a handle.
    pub fn close(&self) {
        lock(&self.writer).merger.take().map(JoinHandle::join);
        lock(&self.shared.tree).close();
    }

    /// Waits for the merge before, which holds back writers that are faster than sled.
    fn start_merge(&self, writer: &mut Writer) -> Result<()> {
        // A merge that failed is tried again here, where its error reaches somebody.
        writer.merger.take().map(JoinHandle::join);
        self.shared.merge()?;
        writer.journal.turn()?;
        writer.newest_from = writer.journal.end();
        let mut layers = self.shared.layers_mut();
        layers.merging = Some((Arc::new(std::mem::take(&mut layers.newest)), writer.newest_from));
        let shared = self.shared.clone();
        let merge = move || shared.merge().unwrap_or_else(|error| tracing::error!("{error}"));
        writer.merger = std::thread::Builder::new().name("merge".into()).spawn(merge).ok();
        Ok(())
    }

    /// Shows changes that, applied in order, give all spaces as they were at one moment: first
    /// the records as a scan finds them, and then the commits that were made meanwhile.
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
                while let records @ [.., (last, _)] = &store.scan(&keys, 64)?[..] {
                    keys.start = last.clone().successor();
                    visit(
                        number,
                        records.iter().map(|(key, value)| (key.clone(), Some(value.clone()))).collect(),
                    )?;
                }
            }
            let to = lock(&self.writer).journal.end();
            if journal::read(&self.shared.journal_folder, from..to, visit)? != to {
                return Err(crate::error::damaged(format_args!(
                    "commits are missing in {}",
                    self.shared.journal_folder.display()
                )));
            }
            Ok(())
        };
        let copied = copy();
        self.shared.copies.fetch_sub(1, SeqCst);
        copied
    }

    /// Commits whatever the space's epoch is.
    pub fn apply(&self, space: u32, changes: Changes) -> Result<()> {
        self.write(&mut lock(&self.writer), space, changes)
    }

    fn write(&self, writer: &mut Writer, space: u32, changes: Changes) -> Result<()> {
        if writer.journal.end() - writer.newest_from >= writer.merge_bytes {
            self.start_merge(writer)?;
        }
        writer.journal.append(space, &changes)?;
        self.shared.layers_mut().newest.entry(space).or_default().extend(changes);
        Ok(())
    }
}

struct Part {
    database: Local,
    space: u32,
}

impl Store for Part {
    fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        let shared = &self.database.shared;
        let recent = shared.layers().of(self.space).find_map(|changes| changes.get(key).cloned());
        recent.map_or_else(|| shared.tree().get(self.space, key), Ok)
    }

    fn scan(&self, keys: &Range<Key>, limit: usize) -> Result<Vec<(Key, Bytes)>> {
        let (shared, mut from, mut records) = (&self.database.shared, keys.start.clone(), Vec::new());
        while records.len() < limit && from < keys.end {
            let first = |changes: &Changes| {
                changes
                    .range(&from..&keys.end)
                    .take(limit)
                    .map(|(key, value)| (key.clone(), value.clone()))
                    .collect()
            };
            // The layers come first, so that a merge meanwhile hides nothing.
            let mut sources: Vec<Vec<_>> = shared.layers().of(self.space).map(first).collect();
            sources.push(
                shared
                    .tree()
                    .scan(self.space, &from..&keys.end, limit)?
                    .into_iter()
                    .map(|(key, value)| (key, Some(value)))
                    .collect(),
            );
            // Beyond this key, some source may have more than it gave.
            let bound =
                sources.iter().filter_map(|source| source.get(limit - 1)).map(|(key, _)| key).min().cloned();
            let mut all = Changes::new();
            sources.into_iter().rev().for_each(|source| all.extend(source));
            let known =
                all.into_iter().take_while(|(key, _)| bound.as_ref().is_none_or(|bound| key <= bound));
            records.extend(known.filter_map(|(key, value)| Some((key, value?))));
            let Some(bound) = bound else { break };
            from = bound.successor();
        }
        records.truncate(limit);
        Ok(records)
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
        // The folder's lock keeps other processes out, so the epochs in memory are the latest.
        let mut writer = lock(&self.database.writer);
        if writer.epochs.get(&self.space) != Some(&epoch) {
            refuse!(Fenced, "the space has another owner");
        }
        self.database.write(&mut writer, self.space, changes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::memory::MemoryStore;

    fn open(folder: &Path) -> Local {
        let database = Local::open(folder).unwrap();
        lock(&database.writer).merge_bytes = 20_000;
        database
    }

    fn key(number: u64) -> Key {
        if number < 1000 { Key::new(Table::Body) } else { Key::new(Table::Result).number(1) }.number(number)
    }

    /// Runs of keys come and go, so that whole leaves are emptied.
    fn changes(random: &mut fastrand::Rng) -> Changes {
        let (first, value) = (
            random.u64(..2000),
            random.bool().then(|| Bytes::from(vec![random.u8(..); random.usize(..200)])),
        );
        let value = value.map(|value| if value.len() > 180 { value.repeat(7).into() } else { value });
        (first..first + random.u64(1..150)).map(|number| (key(number), value.clone())).collect()
    }

    fn all(store: &dyn Store) -> Vec<(Key, Bytes)> {
        store.scan(&(key(0)..key(9999)), 9999).unwrap()
    }

    #[test]
    fn merges_and_restarts_change_nothing() {
        let (folder, random, model) =
            (Local::temporary(), &mut fastrand::Rng::with_seed(1), MemoryStore::default());
        for _ in 0..6 {
            let store = open(folder.path()).space(1);
            assert!(all(&store) == all(&model));
            let epoch = store.claim().unwrap();
            for _ in 0..100 {
                let changes = changes(random);
                model.commit(0, changes.clone()).and(store.commit(epoch, changes)).unwrap();
                let (from, limit) = (key(random.u64(..2200)), random.usize(1..50));
                assert_eq!(store.get(&from).unwrap(), model.get(&from).unwrap());
                let keys = from..key(2200);
                assert_eq!(store.scan(&keys, limit).unwrap(), model.scan(&keys, limit).unwrap());
            }
        }
        assert!(std::fs::read_dir(folder.path().join("journal")).unwrap().count() <= 3);
    }

    #[test]
    fn a_copy_shows_one_moment_although_commits_go_on() {
        let (folder, random, copy) =
            (Local::temporary(), &mut fastrand::Rng::with_seed(2), MemoryStore::default());
        let database = open(folder.path());
        (0..100).for_each(|_| database.apply(1, changes(random)).unwrap());
        let mut slices = 0..10;
        let visit = |_, copied| {
            slices
                .next()
                .into_iter()
                .flat_map(|_| 0..10)
                .for_each(|_| database.apply(1, changes(random)).unwrap());
            copy.commit(0, copied)
        };
        database.copy(|| Ok(vec![1]), visit).unwrap();
        assert!(all(&copy) == all(&database.space(1)));
    }

    #[test]
    fn a_crash_during_the_first_start_is_got_over() {
        let folder = Local::temporary();
        let sled = folder.path().join("sled");
        std::fs::create_dir(&sled).and_then(|()| std::fs::write(sled.join("durability_cookie"), "")).unwrap();
        open(folder.path()).apply(1, [(key(1), Some("v".into()))].into()).unwrap();
        assert_eq!(all(&open(folder.path()).space(1)).len(), 1);
    }

    /// sled has written its new snapshot and deleted its logs, and has yet to make a new log.
    #[test]
    fn a_kill_while_sled_opens_loses_nothing() {
        for old_snapshot_is_left in [true, false] {
            let (folder, random) = (Local::temporary(), &mut fastrand::Rng::with_seed(3));
            let files = |kind: &str| {
                let entries = std::fs::read_dir(folder.path().join("sled/metadata")).unwrap().flatten();
                let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(kind));
                named.map(|entry| (entry.path(), std::fs::read(entry.path()).unwrap())).collect::<Vec<_>>()
            };
            let database = open(folder.path());
            (0..100).for_each(|_| database.apply(1, changes(random)).unwrap());
            let records = all(&database.space(1));
            drop(database);
            let old = files("snapshot_");
            drop(open(folder.path()));
            assert!(!old.is_empty() && files("snapshot_") != old);
            files("log_").into_iter().for_each(|(log, _)| std::fs::remove_file(log).unwrap());
            for (path, bytes) in old.into_iter().filter(|_| old_snapshot_is_left) {
                std::fs::write(path, bytes).unwrap();
            }
            (0..3).for_each(|_| assert!(all(&open(folder.path()).space(1)) == records));
            assert_eq!(files("snapshot_").len(), 1);
        }
    }

    #[test]
    fn no_damage_to_the_journal_passes_unnoticed() {
        let folder = Local::temporary();
        let database = Local::open(folder.path()).unwrap();
        (0..3).for_each(|number| database.apply(1, [(key(number), Some("v".into()))].into()).unwrap());
        let end = lock(&database.writer).journal.end() as usize;
        drop(database);
        let path = folder.path().join("journal/0000000000000000");
        let whole = std::fs::read(&path).unwrap()[..end].to_vec();
        for position in (0..end).step_by(7) {
            let mut flipped = whole.clone();
            flipped[position] ^= 1;
            for bytes in [&flipped[..], &whole[..position]] {
                std::fs::write(&path, bytes).unwrap();
                let error = Local::open(folder.path()).err().unwrap();
                assert!(error.is_damage() && error.detail.contains(path.to_str().unwrap()), "{error}");
            }
        }
        std::fs::write(folder.path().join("journal/mark"), "")
            .and_then(|()| std::fs::remove_file(&path))
            .unwrap();
        assert!(Local::open(folder.path()).err().unwrap().is_damage());
        std::fs::write(&path, [&whole[..], &whole[..20]].concat()).unwrap();
        assert_eq!(all(&Local::open(folder.path()).unwrap().space(1)).len(), 3);
    }
}
