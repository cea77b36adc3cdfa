//! Remembers what a job's folder held before it ran, to tell afterwards what the job has changed.

use crate::os::disk::await_tick;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A file up to this size is compared by its content.
const SMALL: u64 = 256 << 10;

/// A file's size, mtime and fingerprint. Records that version 0.1.0 wrote have no fingerprint.
#[derive(Clone, Serialize, Deserialize)]
struct Before(u64, Option<SystemTime>, #[serde(default)] Option<u64>);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Staged {
    before: HashMap<std::ffi::OsString, Before>,
    /// The inputs that were put in place and are to be deleted afterwards.
    #[serde(rename = "doomed")]
    pub to_delete: Vec<PathBuf>,
}

/// Hashes a small file's content, or a large file's inode and ctime. A job can restore the size and mtime, but not the ctime.
fn fingerprint(path: &Path, metadata: &Metadata) -> Option<u64> {
    match metadata.is_dir() {
        true => Some(metadata.mode().into()),
        false if metadata.len() <= SMALL => {
            Some(xxh3_64_with_seed(&fs::read(path).ok()?, metadata.mode().into()))
        }
        false => Some(xxh3_64(
            format!("{} {} {}", metadata.ino(), metadata.ctime(), metadata.ctime_nsec()).as_bytes(),
        )),
    }
}

impl Staged {
    /// Whether a file is unchanged since staging. This blocks.
    pub fn is_untouched(&self, path: &Path, metadata: &Metadata) -> bool {
        self.before.get(path.as_os_str()).is_some_and(|Before(size, time, print)| {
            (metadata.is_dir() || (*size, *time) == (metadata.len(), metadata.modified().ok()))
                && (print.is_none() || *print == fingerprint(path, metadata))
        })
    }

    /// Adds files outside the job's folder.
    pub fn add(&mut self, found: impl Iterator<Item = (PathBuf, Metadata)>) {
        let noted =
            |(path, file): (PathBuf, Metadata)| (path.into(), Before(file.len(), file.modified().ok(), None));
        self.before.extend(found.map(noted));
    }

    /// Records the folder's files. Their mtimes are set back, so that a change shows even on file systems that count whole
    /// seconds.
    pub fn note(folder: &Path, to_delete: Vec<PathBuf>) -> io::Result<Self> {
        let (mut before, earlier) = (HashMap::new(), SystemTime::now() - Duration::from_secs(2));
        let mut has_large = false;
        for entry in walkdir::WalkDir::new(folder) {
            let entry = entry?;
            File::open(entry.path()).and_then(|file| file.set_modified(earlier)).ok();
            let metadata = entry.metadata()?;
            has_large |= metadata.len() > SMALL;
            let noted =
                Before(metadata.len(), metadata.modified().ok(), fingerprint(entry.path(), &metadata));
            before.insert(entry.into_path().into(), noted);
        }
        if has_large {
            await_tick();
        }
        Ok(Self { before, to_delete })
    }
}
