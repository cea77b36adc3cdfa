//! Keeps the stores of `--local` under the user's state folder.
//!
//! A run has a store of its own, which is named by its key if it has one. Runs that reuse results share a cache, which is a store
//! too. Only one process can use a store, so a run that finds the cache in use takes the next.

use crate::failure::{ErrorContext, Result, usage};
use crate::terminal::note;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_128;

/// A store is removed once it has not been used for this long.
pub const KEPT_DAYS: u64 = 30;
pub const KEPT: Duration = Duration::from_secs(KEPT_DAYS * 86_400);
const CACHE: &str = "cache-";

fn root() -> Result<PathBuf> {
    match job_taker::state_folder() {
        Some(folder) => Ok(folder.join("jobspace/local")),
        None => usage!("there is no folder of yours to keep the run in; set HOME or XDG_STATE_HOME"),
    }
}

fn create_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The folders of all stores.
pub fn all() -> Vec<PathBuf> {
    let entries = root().ok().and_then(|root| fs::read_dir(root).ok());
    entries.into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn named_by_key(key: &str) -> Result<PathBuf> {
    Ok(root()?.join(format!("key-{:032x}", xxh3_128(key.as_bytes()))))
}

/// The stores in which a run with this key can be.
pub fn for_keys(key: &str) -> Vec<PathBuf> {
    [named_by_key(key), root().map(|root| root.join(format!("{CACHE}1")))].into_iter().flatten().collect()
}

/// Removes the stores that have expired. What cannot be removed now is tried again by the next run.
pub fn remove_expired() {
    let has_expired = |path: &PathBuf| {
        let used = path.join("lock").metadata().or_else(|_| path.metadata()).and_then(|file| file.modified());
        used.is_ok_and(|used| used.elapsed().is_ok_and(|age| age > KEPT))
    };
    let expired = all().into_iter().filter(has_expired);
    expired.filter_map(|path| Store::lock(path, false).ok()?).for_each(Store::remove);
}

/// The folder of a store that this process has locked.
pub struct Store {
    pub path: PathBuf,
    lock: File,
    /// Set if the state folder cannot be used, so that nothing is kept. It comes with the reason.
    pub temporary: Option<(TempDir, String)>,
}

impl Store {
    /// None if another process uses the store, and `waits` is false.
    fn lock(path: PathBuf, waits: bool) -> io::Result<Option<Self>> {
        loop {
            create_private(&path)?;
            let lock = File::options().create(true).append(true).open(path.join("lock"))?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) if waits => {
                    note(format_args!("waiting for another `space` that uses {}", path.display()));
                    lock.lock()?
                }
                Err(TryLockError::WouldBlock) => return Ok(None),
                locked => locked?,
            }
            // Its last user may have removed the store meanwhile.
            if lock.metadata()?.nlink() > 0 {
                lock.set_modified(SystemTime::now())?;
                return Ok(Some(Self { path, lock, temporary: None }));
            }
        }
    }

    /// None if another process uses the store.
    pub fn try_open(path: &Path) -> Result<Option<Self>> {
        Self::lock(path.into(), false).within(path.display())
    }

    /// Waits until no other process uses the store.
    pub fn open(path: &Path) -> Result<Self> {
        let store =
            Self::lock(path.into(), true).and_then(|store| store.ok_or(io::ErrorKind::WouldBlock.into()));
        store.within(path.display())
    }

    fn new_in(root: &Path) -> io::Result<TempDir> {
        create_private(root)?;
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        tempfile::Builder::new().prefix("space-run-").permissions(private).tempdir_in(root)
    }

    /// A new store. A run must work without a home too, so this falls back on the temporary folder.
    pub fn new() -> Result<Self> {
        let kept = root().and_then(|root| Self::open(&Self::new_in(&root).within(root.display())?.keep()));
        kept.or_else(|failure| {
            let folder = Self::new_in(&std::env::temp_dir()).within("no temporary folder can be made")?;
            let store = Self::open(folder.path())?;
            Ok(Self { temporary: Some((folder, failure.message)), ..store })
        })
    }

    pub fn for_key(key: &str) -> Result<Self> {
        Self::open(&named_by_key(key)?)
    }

    /// The first cache that is free. With `has_key` it is always the first of all, where the key's earlier batch is.
    pub fn cache(has_key: bool) -> Result<Self> {
        let (root, mut number) = (root()?, 1);
        loop {
            let path = root.join(format!("{CACHE}{number}"));
            match if has_key { Some(Self::open(&path)?) } else { Self::try_open(&path)? } {
                Some(store) => return Ok(store),
                None => number += 1,
            }
        }
    }

    pub fn is_cache(&self) -> bool {
        Self::is_cache_at(&self.path)
    }

    pub fn is_cache_at(path: &Path) -> bool {
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(CACHE))
    }

    /// The server's data folder in a store.
    pub fn data(path: &Path) -> PathBuf {
        path.join("data")
    }

    /// Leaves the store for later commands. Its server must have stopped.
    pub fn keep(self) {
        // The server makes its reserve of disk space again at the next start, and many kept runs should not each hold one.
        fs::remove_file(Self::data(&self.path).join("store/reserve")).ok();
        self.lock.set_modified(SystemTime::now()).ok();
    }

    /// Deletes the store. It is renamed first, so that no other command finds it half deleted.
    pub fn remove(self) {
        let aside = self.path.with_file_name(format!("removed-{}", std::process::id()));
        let is_moved = self.temporary.is_none() && fs::rename(&self.path, &aside).is_ok();
        fs::remove_dir_all(if is_moved { &aside } else { &self.path }).ok();
    }
}
