//! Reads and writes one lease's folder in the spool, which holds `result.json` and the outputs that are not yet uploaded.

use crate::os::disk::{sync_ancestors, sync_folder};
use crate::os::host;
use crate::stored::Stamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use space_model::job::{Cause, Content, JobResult};
use space_model::wire::Finished;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

const FORMAT: u32 = 1;
pub const RESULT: &str = "result.json";
/// A copy checks for cancellation after each block of this size.
const COPY_STEP: u64 = 16 << 20;
/// A synced record starts with this key and the checksum of its other bytes. Version 0.1.0 ignores the key.
const CHECKSUM_KEY: &str = r#"{"checksum":"#;

/// The SHA-256 of each output, by its name in the spool. An upload computes the hash anyway, so checking it is free.
pub type Hashes = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
struct Record<T> {
    format: u32,
    /// The boot id, if the record is not synced. Such a record is valid only until the machine reboots.
    boot: Option<String>,
    has_files: bool,
    /// Set in every record with a checksum, so that one with a damaged checksum key is not mistaken for an older format.
    #[serde(skip_serializing_if = "Option::is_none")]
    hashes: Option<Hashes>,
    #[serde(flatten)]
    finished: T,
}

#[derive(Clone)]
pub struct Entry {
    pub finished: Finished,
    /// Its large outputs are in the same folder, and the result holds their file names in place of their hashes.
    pub has_files: bool,
    /// Empty until its outputs have had to wait for the server.
    pub hashes: Hashes,
    /// Its record was damaged, and the result is a failure that says so.
    pub is_damaged: bool,
}

/// The checksum prefix of a synced record whose other bytes are `rest`.
fn checksum_of(rest: &[u8]) -> String {
    format!("{CHECKSUM_KEY}\"{:016x}\",", xxhash_rust::xxh3::xxh3_64(rest))
}

fn matches_checksum(record: &[u8]) -> bool {
    let parts = record.split_at_checked(checksum_of(&[]).len());
    parts.is_some_and(|(start, rest)| start == checksum_of(rest).as_bytes())
}

fn copy_until(source: &File, sink: &mut impl io::Write, is_unwanted: &AtomicBool) -> io::Result<()> {
    while io::copy(&mut source.take(COPY_STEP), sink)? > 0 {
        if is_unwanted.load(Ordering::Relaxed) {
            return Err(io::ErrorKind::Interrupted.into());
        }
    }
    Ok(())
}

/// Ignores a missing file. Its upload will fail the job later.
fn unless_gone(done: io::Result<()>) -> io::Result<()> {
    done.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

impl Entry {
    pub fn new(finished: Finished, has_files: bool) -> Self {
        Self { finished, has_files, hashes: Hashes::new(), is_damaged: false }
    }

    /// Reads the entry. None if the folder has no result, or one that was not completely written.
    pub fn read(folder: &Path) -> io::Result<Option<Self>> {
        let bytes = match fs::read(folder.join(RESULT)) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Ok(None);
            }
            read => read?,
        };
        let Ok(stamp) = serde_json::from_slice::<Stamp>(&bytes) else { return Ok(None) };
        stamp.check("a result", FORMAT)?;
        let record = serde_json::from_slice::<Record<Finished>>(&bytes);
        let has_checksum = bytes.starts_with(CHECKSUM_KEY.as_bytes())
            || record.as_ref().is_ok_and(|record| record.hashes.is_some());
        if has_checksum && !matches_checksum(&bytes) {
            return Ok(record.ok().and_then(|record| Self::damaged(folder, &record.finished.result)));
        }
        let Record { boot: written_in, has_files, hashes, finished, .. } = record?;
        let has_wrong_size =
            |content: &Content| content.data.as_ref().is_some_and(|data| data.len() as u64 != content.size);
        Ok(if written_in.is_some() && written_in != Some(host::boot_id()) {
            None
        } else if finished.result.contents().any(has_wrong_size) {
            Self::damaged(folder, &finished.result)
        } else {
            Some(Self { hashes: hashes.unwrap_or_default(), ..Self::new(finished, has_files) })
        })
    }

    /// Replaces a damaged result with a failure of the site. It keeps the exit status, which tells the server that the job has
    /// run, so that an at-most-once job does not run again. Without an exit status this returns None, and the attempt counts as
    /// lost.
    fn damaged(folder: &Path, read: &JobResult) -> Option<Self> {
        read.status()?;
        // Take the lease from the folder's name, since the one in the record may be damaged.
        let lease = percent_encoding::percent_decode_str(folder.file_name()?.to_str()?).decode_utf8().ok()?;
        let mut result = JobResult::failure(Cause::Staging, "its result was damaged in the taker's spool");
        (result.exit_code, result.signal) = (read.exit_code, read.signal);
        Some(Self { is_damaged: true, ..Self::new(Finished { lease: lease.into(), result }, false) })
    }

    /// The names and sizes of the outputs in the entry's folder.
    fn stashed(&self) -> impl Iterator<Item = (&String, u64)> {
        let contents = self.finished.result.uploads().filter(|_| self.has_files);
        contents.filter_map(|content| Some((content.hash.as_ref()?, content.size)))
    }

    fn outputs(&self, folder: &Path) -> impl Iterator<Item = PathBuf> {
        self.stashed().map(move |(name, _)| folder.join(name))
    }

    pub fn is_whole_in(&self, folder: &Path) -> bool {
        self.stashed().all(|(name, size)| folder.join(name).metadata().is_ok_and(|file| file.len() == size))
    }

    /// Hashes the outputs in `folder` that have no hash yet. An unreadable one is skipped, since its upload will fail anyway.
    pub fn hash_outputs(&mut self, folder: &Path, is_unwanted: &AtomicBool) {
        let hash = |(name, _): (&String, u64)| {
            let mut hash = Sha256::new();
            copy_until(&File::open(folder.join(name)).ok()?, &mut hash, is_unwanted).ok()?;
            Some((name.clone(), format!("{:x}", hash.finalize())))
        };
        let is_wanted = |_: &_| !is_unwanted.load(Ordering::Relaxed);
        let unhashed = self.stashed().filter(|(name, _)| !self.hashes.contains_key(*name));
        let hashes: Hashes = unhashed.take_while(is_wanted).filter_map(hash).collect();
        self.hashes.extend(hashes);
    }

    fn replace_record(&self, folder: &Path, boot: Option<String>) -> io::Result<()> {
        let (unfinished, is_synced) = (folder.join("unfinished"), boot.is_none());
        let hashes = is_synced.then(|| self.hashes.clone());
        let record =
            Record { format: FORMAT, boot, has_files: self.has_files, hashes, finished: &self.finished };
        let mut bytes = serde_json::to_vec(&record)?;
        if is_synced {
            // The checksum takes the place of the opening brace.
            bytes = [checksum_of(&bytes[1..]).as_bytes(), &bytes[1..]].concat();
        }
        fs::create_dir_all(folder)?;
        let mut file = File::create(&unfinished)?;
        io::Write::write_all(&mut file, &bytes)?;
        if is_synced {
            file.sync_all()?;
        }
        fs::rename(unfinished, folder.join(RESULT))
    }

    /// Writes the record without syncing. It survives a crash of the taker, but not a reboot.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        self.replace_record(folder, Some(host::boot_id()))
    }

    /// Syncs the outputs, the record, the folder and its parent. The outputs come first, so that the record never names one that
    /// is not on the disk.
    pub fn write_synced(&self, folder: &Path) -> io::Result<()> {
        for output in self.outputs(folder) {
            unless_gone(File::open(&output).and_then(|file| file.sync_all()))?;
            if let Ok(target) = output.read_link() {
                unless_gone(sync_ancestors(&target))?;
            }
        }
        if self.has_files {
            unless_gone(sync_folder(folder))?;
        }
        self.replace_record(folder, None)?;
        folder.ancestors().take(2).try_for_each(sync_folder)
    }

    /// Links or copies the outputs in `from` into `to`.
    pub fn copy_outputs(&self, from: &Path, to: &Path, is_unwanted: &AtomicBool) -> io::Result<()> {
        fs::create_dir_all(to)?;
        for (from, copy) in self.outputs(from).zip(self.outputs(to)) {
            match from.read_link() {
                // An existing file is complete, since outputs never change and copies are renamed into place. It may even be the
                // output itself, so it must not be overwritten.
                _ if copy.symlink_metadata().is_ok() => {}
                Ok(target) => std::os::unix::fs::symlink(target, copy)?,
                Err(_) if !from.exists() || fs::hard_link(&from, &copy).is_ok() => {}
                Err(_) => {
                    let source = File::open(&from)?;
                    // The disk may hold the user's home, which must not fill up during a server outage.
                    let size = source.metadata()?.len();
                    if host::free_disk(to).is_some_and(|free| size > free / 2) {
                        return Err(io::Error::other("an output would take over half of the free disk"));
                    }
                    let mut unfinished = tempfile::NamedTempFile::new_in(to)?;
                    copy_until(&source, unfinished.as_file_mut(), is_unwanted)?;
                    unfinished.persist(copy)?;
                }
            }
        }
        Ok(())
    }
}
