//! sled's metadata folder, which says where each leaf lies: a snapshot, and the logs with later numbers.

use crate::disk::sync_folder;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

/// The snapshots and the logs, each by their number.
struct Listing {
    folder: PathBuf,
    snapshots: BTreeMap<u64, PathBuf>,
    logs: BTreeMap<u64, PathBuf>,
}

impl Listing {
    fn read(database: &Path) -> io::Result<Self> {
        let mut listing =
            Self { folder: database.join("metadata"), snapshots: BTreeMap::new(), logs: BTreeMap::new() };
        let entries = match fs::read_dir(&listing.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(listing),
            entries => entries?,
        };
        for entry in entries {
            let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
            let number = |kind| u64::from_str_radix(name.to_str()?.strip_prefix(kind)?, 16).ok();
            listing.snapshots.extend(number("snapshot_").map(|number| (number, path.clone())));
            listing.logs.extend(number("log_").map(|number| (number, path.clone())));
        }
        Ok(listing)
    }

    fn log(&self, number: u64) -> PathBuf {
        self.folder.join(format!("log_{number:016x}"))
    }
}

/// Makes the folder safe for sled to open, wherever an earlier opening was killed.
///
/// sled names its new snapshot after the last log, and then deletes the snapshot that it has read. With no log
/// those are one file, so it gets an empty log. It also fails to remove outdated snapshots.
pub fn prepare(database: &Path) -> io::Result<()> {
    let mut listing = Listing::read(database)?;
    let Some((newest, _)) = listing.snapshots.pop_last() else { return Ok(()) };
    if listing.logs.range(newest..).all(|(number, _)| *number == newest) {
        File::create(listing.log(newest.saturating_add(1)))?;
    }
    // The log and the newest snapshot must be durable before any older snapshot goes.
    sync_folder(&listing.folder)?;
    listing.snapshots.values().try_for_each(fs::remove_file)
}
