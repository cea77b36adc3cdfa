//! One taker incarnation's folder in one spool location. Its lock shows that the taker is alive.

use crate::os::disk::{make_private, probe, remove_tree, sync_ancestors};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub const LOCK: &str = "lock";
/// In a persistent folder, a link to the same incarnation's unsynced folder, where results are written first.
pub const UNSYNCED_LINK: &str = "first";

pub struct Folder {
    /// The parent folder, which all takers of one account share.
    pub base: PathBuf,
    pub path: PathBuf,
    /// If this is a persistent folder, the same incarnation's unsynced one.
    unsynced: Option<PathBuf>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    lock: Option<File>,
    is_synced: bool,
}

/// Whether only this account can access the folder. In a world-writable parent, another user may have created it first.
pub fn is_private(base: &Path) -> bool {
    let own = rustix::process::geteuid().as_raw();
    fs::symlink_metadata(base)
        .is_ok_and(|base| base.is_dir() && base.uid() == own && base.mode() & 0o077 == 0)
}

impl Folder {
    /// Nothing is written before [`Self::prepare`].
    pub fn new(place: &Path, name: &str, unsynced: Option<&Self>) -> io::Result<Self> {
        let account = rustix::process::geteuid().as_raw();
        let base = std::path::absolute(place)?.join(format!("job-taker-spool-{account}"));
        let unsynced = unsynced.map(|unsynced| unsynced.path.clone());
        Ok(Self { path: base.join(name), base, unsynced, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn of_lease(&self, lease: &str) -> PathBuf {
        let name = percent_encoding::utf8_percent_encode(lease, percent_encoding::NON_ALPHANUMERIC);
        self.path.join(name.to_string())
    }

    pub fn is_in_use(&self) -> bool {
        self.state().lock.is_some()
    }

    /// Makes the folder, unless it is there and usable.
    pub fn prepare(&self) -> io::Result<()> {
        let mut state = self.state();
        let mut prepare = || {
            make_private(&self.base)?;
            if !is_private(&self.base) {
                return Err(io::Error::other("it must belong to this account alone"));
            } else if !self.path.join(LOCK).exists() {
                *state = State::default();
                make_private(&self.path)?;
                let lock = self.lock().inspect_err(|_| _ = fs::remove_dir(&self.path))?;
                state.lock = Some(lock);
            }
            probe(&self.path)
        };
        // Try twice, since an exiting taker may remove the shared parent at this very moment.
        prepare().or_else(|_| prepare())
    }

    /// Creates the lock file. It is renamed into place only once it is locked, so that the folder never looks abandoned.
    fn lock(&self) -> io::Result<File> {
        let file = tempfile::NamedTempFile::new_in(&self.path)?;
        let locked = file.as_file().try_lock();
        if let Some(unsynced) = &self.unsynced {
            // Without working locks, no later taker could take the folder over. Fail, so that another location is used.
            locked.map_err(|error| io::Error::other(format!("its files cannot be locked: {error}")))?;
            fs::remove_file(self.path.join(UNSYNCED_LINK)).ok();
            std::os::unix::fs::symlink(unsynced, self.path.join(UNSYNCED_LINK))?;
        }
        Ok(file.persist(self.path.join(LOCK))?)
    }

    /// Creates the folder, and syncs what a later taker needs to find it: the lock file and every folder above that.
    pub fn prepare_synced(&self) -> io::Result<()> {
        self.prepare()?;
        let mut state = self.state();
        if let Some(lock) = state.lock.as_ref().filter(|_| !state.is_synced) {
            lock.sync_all()?;
            sync_ancestors(&self.path.join(LOCK))?;
            state.is_synced = true;
        }
        Ok(())
    }

    /// Releases the lock, so that another taker can take the folder over even while this process lives.
    pub fn unlock(&self) {
        // Closing it would not do, while a child that is being started has a copy of the file.
        std::mem::take(&mut *self.state()).lock.map(|lock| lock.unlock());
    }

    pub fn remove(&self) {
        if self.is_in_use() {
            // On NFS, a file that is open cannot be removed with its folder.
            self.unlock();
            remove_tree(&self.path).and_then(|()| fs::remove_dir(&self.base)).ok();
        }
    }
}
