//! Lets a starting taker take over the spooled results of takers that have ended.
//!
//! A result is copied and synced before its old folder is removed, so a crash at any point leaves at least one copy.

use super::Spool;
use super::entry::{Entry, RESULT};
use super::folder::{Folder, LOCK, UNSYNCED_LINK, is_private};
use super::folders::log_safe;
use super::writer::WriterCommand;
use crate::os::disk::{is_same_file, remove_tree, sync_folder};
use space_model::wire::Finished;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

/// What dead takers have left.
#[derive(Default)]
pub struct Recovered {
    pub incarnations: Vec<String>,
    /// Each result, and whether it has outputs to upload.
    pub results: Vec<(Finished, bool)>,
}

/// A dead taker, with the locks that keep others from taking it over too.
struct Dead {
    incarnation: String,
    folders: Vec<(PathBuf, File)>,
}

/// The folders in `base` whose names start with `prefix`, each with the rest of its name.
fn named(base: &Path, prefix: &str) -> Vec<(String, PathBuf)> {
    let entries = is_private(base).then(|| fs::read_dir(base).ok()).flatten().into_iter().flatten().flatten();
    entries
        .filter_map(|entry| Some((entry.file_name().to_str()?.strip_prefix(prefix)?.into(), entry.path())))
        .collect()
}

/// Whether a dead taker's folder is in the same place as `own`.
fn is_beside(own: &Folder, folder: &Path) -> bool {
    folder.ancestors().any(|above| is_same_file(above, &own.base))
}

fn has_results(folder: &Path) -> bool {
    fs::read_dir(folder).into_iter().flatten().flatten().any(|lease| lease.path().join(RESULT).exists())
}

impl Dead {
    /// Locks all of a dead taker's folders or none, since its jobs without a result are then declared lost.
    fn lock(incarnation: String, paths: BTreeSet<PathBuf>) -> Option<Self> {
        let mut folders: Vec<(PathBuf, File)> = Vec::new();
        for path in paths {
            // Skip a second path to the same folder. Our own lock would make its taker look alive.
            if folders.iter().any(|(locked, _)| is_same_file(locked, &path)) {
                continue;
            }
            match File::options().write(true).open(path.join(LOCK)) {
                // Another taker may have emptied the folder just before we got the lock.
                Ok(lock) if lock.try_lock().is_ok() && path.join(LOCK).exists() => folders.push((path, lock)),
                // The folder is being created, or was being removed.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                _ => return None,
            }
        }
        (!folders.is_empty()).then_some(Self { incarnation, folders })
    }

    /// The lease folders that have a result. The entry is None if the result was not completely written.
    fn read(&self) -> io::Result<Vec<(PathBuf, Option<Entry>)>> {
        let mut entries = Vec::new();
        for (folder, _) in &self.folders {
            let within = |error| io::Error::other(format!("{}: {error}", folder.display()));
            for lease in fs::read_dir(folder).map_err(within)? {
                let lease = lease.map_err(within)?.path();
                let entry = Entry::read(&lease).map_err(within)?;
                entries.extend((entry.is_some() || lease.join(RESULT).exists()).then_some((lease, entry)));
            }
        }
        Ok(entries)
    }

    fn remove(self) {
        for (folder, lock) in self.folders {
            // The lock goes last, since nobody would look at a folder without one.
            let leases = fs::read_dir(&folder).into_iter().flatten().flatten();
            for lease in leases.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
                remove_tree(&lease.path()).ok();
            }
            fs::remove_file(folder.join(LOCK)).ok();
            drop(lock);
            remove_tree(&folder).ok();
            folder.parent().map(fs::remove_dir);
        }
    }
}

impl Spool {
    /// Takes over what dead takers of this space have left. This blocks.
    pub fn inherit(&self) -> Recovered {
        self.claim_handed_over();
        let (mut dead, mut torn) = (Vec::new(), Vec::new());
        let mut found = BTreeMap::<String, (PathBuf, Entry)>::new();
        for taker in self.find_dead() {
            // This is not fatal, since an older pilot may well find a spool that a newer version left on its node.
            let unreadable =
                |error: &io::Error| tracing::error!("a spool is left for another taker to deliver: {error}");
            let Ok(entries) = taker.read().inspect_err(unreadable) else { continue };
            let mut leases = Vec::new();
            for (folder, entry) in entries {
                let Some(entry) = entry else {
                    torn.push(folder);
                    continue;
                };
                let lease = entry.finished.lease.clone();
                // Of two copies, prefer one that is undamaged and complete, and then one that survives a reboot.
                let rank = |folder: &Path, entry: &Entry| {
                    let is_persistent = self.folders.persistent.iter().any(|own| is_beside(own, folder));
                    (!entry.is_damaged && entry.is_whole_in(folder), is_persistent)
                };
                if found
                    .get(&lease)
                    .is_none_or(|(other, earlier)| rank(other, earlier) < rank(&folder, &entry))
                {
                    found.insert(lease.clone(), (folder, entry));
                }
                leases.push(lease);
            }
            dead.push((taker, leases));
        }
        for folder in torn {
            if !found.values().any(|(other, _)| other.file_name() == folder.file_name()) {
                tracing::warn!("{} did not reach the disk whole, so its job runs again", folder.display());
            }
        }
        found.retain(|_, (folder, entry)| self.take(folder, entry));
        let mut recovered = Recovered::default();
        for (taker, leases) in dead {
            if leases.iter().all(|lease| found.contains_key(lease)) {
                recovered.incarnations.push(taker.incarnation.clone());
                taker.remove();
            }
        }
        recovered.results = found.into_values().map(|(_, entry)| (entry.finished, entry.has_files)).collect();
        recovered
    }

    fn find_dead(&self) -> Vec<Dead> {
        let mut takers = BTreeMap::<String, BTreeSet<PathBuf>>::new();
        for (incarnation, folder) in self.folders.all().flat_map(|own| named(&own.base, &self.prefix)) {
            // That taker may have had another work folder.
            let unsynced = folder
                .join(UNSYNCED_LINK)
                .read_link()
                .ok()
                .filter(|unsynced| unsynced.parent().is_some_and(is_private));
            let real = unsynced.into_iter().chain([folder]).filter_map(|folder| folder.canonicalize().ok());
            takers.entry(incarnation).or_default().extend(real);
        }
        takers.into_iter().filter_map(|(incarnation, folders)| Dead::lock(incarnation, folders)).collect()
    }

    /// Copies the entry in `from` into one of this taker's folders. Returns false if that fails.
    fn take(&self, from: &Path, entry: &mut Entry) -> bool {
        let folders = &*self.folders;
        if entry.is_damaged {
            tracing::warn!("{} is damaged, so its attempt fails", from.display());
        }
        folders.hash_outputs(entry, from, &AtomicBool::default());
        // Prefer a folder in the same location, where the outputs can be hard-linked instead of copied.
        let (beside, others): (Vec<_>, Vec<_>) =
            folders.persistent.iter().chain([&folders.unsynced]).partition(|own| is_beside(own, from));
        match folders.copy_synced(entry, from, beside.into_iter().chain(others), &AtomicBool::default()) {
            Ok(own) if own.path == folders.unsynced.path && !folders.persistent.is_empty() => {
                self.command(WriterCommand::Track(entry.clone().into()))
            }
            Ok(own) => log_safe(entry, own),
            Err(failures) => {
                let from = from.display();
                tracing::error!("{from} is left for another taker to deliver: {failures}");
                return false;
            }
        }
        true
    }

    /// Renames an exiting pilot's folder so that a pilot on any node can take it over. No further pilot may come to this node.
    pub(super) fn hand_over(&self) {
        let (folders, Some(shared)) = (&*self.folders, &self.shared_prefix) else { return };
        let in_use: Vec<_> = folders.persistent.iter().filter(|folder| folder.is_in_use()).collect();
        if let ([folder], false) = (&in_use[..], has_results(&folders.unsynced.path)) {
            folders.unsynced.remove();
            fs::remove_file(folder.path.join(UNSYNCED_LINK)).ok();
            folder.unlock();
            let renamed = folder.base.join(format!("{shared}{}", self.incarnation));
            fs::rename(&folder.path, renamed).and_then(|()| sync_folder(&folder.base)).ok();
        }
    }

    /// Claims the folders that other pilots have handed over. If several nodes try at once, only one rename succeeds.
    fn claim_handed_over(&self) {
        let Some(shared) = &self.shared_prefix else { return };
        for own in &self.folders.persistent {
            for (incarnation, folder) in named(&own.base, shared) {
                fs::rename(folder, own.base.join(format!("{}{incarnation}", self.prefix))).ok();
            }
        }
    }
}
