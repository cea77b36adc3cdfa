//! Manages an incarnation's spool folders, and picks the one for a result that must survive a reboot.

use super::entry::{Entry, Hashes, RESULT};
use super::folder::Folder;
use super::location::Location;
use crate::os::disk::{is_same_file, remove_tree};
use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub struct Folders {
    pub unsynced: Folder,
    /// In the order of preference. Each is made only when a result needs it.
    pub persistent: Vec<Folder>,
    /// By lease, the hashes of outputs that had to wait. Their uploads are verified against these.
    hashes: Mutex<HashMap<String, Hashes>>,
}

/// A lease is a credential, so the log gets only its start.
pub fn log_safe(entry: &Entry, folder: &Folder) {
    let lease = entry.finished.lease.get(..8).unwrap_or_default();
    tracing::info!(lease, folder = %folder.path.display(), "a result is safe in the spool");
}

impl Folders {
    pub fn new(location: &Location, name: &str) -> io::Result<Self> {
        let unsynced = Folder::new(&location.unsynced, name, None)?;
        let mut persistent = Vec::new();
        for place in &location.persistent {
            persistent.push(Folder::new(place, name, Some(&unsynced))?);
        }
        Ok(Self { unsynced, persistent, hashes: Mutex::default() })
    }

    pub fn all(&self) -> impl Iterator<Item = &Folder> {
        std::iter::once(&self.unsynced).chain(&self.persistent)
    }

    pub fn hashes(&self) -> MutexGuard<'_, HashMap<String, Hashes>> {
        self.hashes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Hashes the outputs in `folder` of an entry that has to wait, and keeps the hashes to verify the upload.
    pub fn hash_outputs(&self, entry: &mut Entry, folder: &Path, is_unwanted: &AtomicBool) {
        if entry.has_files {
            entry.hash_outputs(folder, is_unwanted);
            self.hashes().insert(entry.finished.lease.clone(), entry.hashes.clone());
        }
    }

    /// Returns the folder that now has the entry. That is the unsynced folder if `folder` is just another path to it.
    fn copy_synced_to<'a>(
        &'a self,
        entry: &Entry,
        from: &Path,
        mut folder: &'a Folder,
        is_unwanted: &AtomicBool,
    ) -> io::Result<&'a Folder> {
        folder.prepare_synced()?;
        if is_same_file(&folder.path, &self.unsynced.path) {
            folder = &self.unsynced;
            folder.prepare_synced()?;
        }
        let to = folder.of_lease(&entry.finished.lease);
        // A folder that is there already may hold the only copy.
        let is_new = matches!(to.try_exists(), Ok(false));
        let copied = entry.copy_outputs(from, &to, is_unwanted).and_then(|()| entry.write_synced(&to));
        if copied.is_err() && is_new {
            remove_tree(&to).ok();
        }
        copied.map(|()| folder)
    }

    /// Copies the entry in `from` to the first of the `choices` that takes it, and syncs it there.
    pub fn copy_synced<'a>(
        &'a self,
        entry: &Entry,
        from: &Path,
        choices: impl IntoIterator<Item = &'a Folder>,
        is_unwanted: &AtomicBool,
    ) -> io::Result<&'a Folder> {
        let mut failures = Vec::new();
        for folder in choices.into_iter().take_while(|_| !is_unwanted.load(Ordering::Relaxed)) {
            match self.copy_synced_to(entry, from, folder, is_unwanted) {
                Ok(folder) => return Ok(folder),
                Err(error) => failures.push(format!("{}: {error}", folder.base.display())),
            }
        }
        Err(io::Error::other(failures.join("; ")))
    }

    /// Makes an entry in the unsynced folder survive a power cut, or the wiping of that folder at boot.
    pub fn make_safe(&self, entry: &Entry, is_unwanted: &AtomicBool) {
        let from = self.unsynced.of_lease(&entry.finished.lease);
        let failures = match self.copy_synced(entry, &from, &self.persistent, is_unwanted) {
            Ok(folder) => {
                if folder.path != self.unsynced.path {
                    // The outputs stay, since their upload may be under way.
                    std::fs::remove_file(from.join(RESULT)).ok();
                }
                return log_safe(entry, folder);
            }
            Err(_) if is_unwanted.load(Ordering::Relaxed) => return,
            Err(failures) => failures,
        };
        let unsynced = self.unsynced.base.display();
        match self.unsynced.prepare_synced().and_then(|()| entry.write_synced(&from)) {
            Ok(()) if self.persistent.is_empty() => log_safe(entry, &self.unsynced),
            Ok(()) => tracing::warn!(
                "a result stays in {unsynced}, and is lost if a reboot empties that ({failures}); choose a place with --spool"
            ),
            Err(error) => tracing::warn!("a result is not safe from a power cut: {unsynced}: {error}"),
        }
    }

    /// This needs no sync: the server ignores a result that comes again.
    pub fn remove_entry(&self, lease: &str) {
        self.hashes().remove(lease);
        for folder in self.all().filter(|folder| folder.is_in_use()) {
            remove_tree(&folder.of_lease(lease)).ok();
        }
    }
}
