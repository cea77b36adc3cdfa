//! All of an incarnation's folders, and which of them gets a result that must survive a reboot.

use super::entry::{Entry, RESULT};
use super::folder::Folder;
use super::location::Location;
use crate::machine::disk::remove_tree;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

pub struct Folders {
    pub first: Folder,
    /// In the order of preference. Each is made only when a result needs it.
    pub persistent: Vec<Folder>,
}

/// A lease is a credential, so the log gets only its start.
pub fn log_safe(entry: &Entry, folder: &Folder) {
    let lease = entry.finished.lease.get(..8).unwrap_or_default();
    tracing::info!(lease, folder = %folder.path.display(), "a result is safe in the spool");
}

impl Folders {
    pub fn new(location: &Location, name: &str) -> io::Result<Self> {
        let first = Folder::new(&location.first, name, None)?;
        let mut persistent = Vec::new();
        for place in &location.persistent {
            persistent.push(Folder::new(place, name, Some(&first))?);
        }
        // The work folder may itself be one of those places.
        persistent.retain(|folder| folder.base != first.base);
        Ok(Self { first, persistent })
    }

    pub fn all(&self) -> impl Iterator<Item = &Folder> {
        std::iter::once(&self.first).chain(&self.persistent)
    }

    /// Copies the entry in `from` to the first of the `choices` that takes it, and syncs it there.
    pub fn copy_synced<'a>(
        entry: &Entry,
        from: &Path,
        choices: impl IntoIterator<Item = &'a Folder>,
        is_unwanted: &AtomicBool,
    ) -> Result<&'a Folder, Vec<String>> {
        let mut failures = Vec::new();
        for folder in choices.into_iter().take_while(|_| !is_unwanted.load(Ordering::Relaxed)) {
            let to = folder.of_lease(&entry.finished.lease);
            let copied = folder.prepare_synced().and_then(|()| {
                let copied =
                    entry.copy_outputs(from, &to, is_unwanted).and_then(|()| entry.write_synced(&to));
                copied.inspect_err(|_| _ = remove_tree(&to))
            });
            match copied {
                Ok(()) => return Ok(folder),
                Err(error) => failures.push(format!("{}: {error}", folder.base.display())),
            }
        }
        Err(failures)
    }

    /// Makes an entry of the first folder safe from a power cut, and from the emptying of that folder.
    pub fn make_safe(&self, entry: &Entry, is_unwanted: &AtomicBool) {
        let from = self.first.of_lease(&entry.finished.lease);
        let failures = match Self::copy_synced(entry, &from, &self.persistent, is_unwanted) {
            Ok(folder) => {
                // The outputs stay, since their upload may be under way.
                std::fs::remove_file(from.join(RESULT)).ok();
                return log_safe(entry, folder);
            }
            Err(_) if is_unwanted.load(Ordering::Relaxed) => return,
            Err(failures) => failures.join("; "),
        };
        let first = self.first.base.display();
        match self.first.prepare_synced().and_then(|()| entry.write_synced(&from)) {
            Ok(()) if failures.is_empty() => log_safe(entry, &self.first),
            Ok(()) => tracing::warn!(
                "a result stays in {first}, and is lost if a reboot empties that ({failures}); choose a place with --spool"
            ),
            Err(error) => tracing::warn!("a result is not safe from a power cut: {first}: {error}"),
        }
    }

    /// This needs no sync: the server ignores a result that comes again.
    pub fn remove_entry(&self, lease: &str) {
        for folder in self.all().filter(|folder| folder.is_in_use()) {
            remove_tree(&folder.of_lease(lease)).ok();
        }
    }
}
