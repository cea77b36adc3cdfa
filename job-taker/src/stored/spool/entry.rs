//! One lease's folder in the spool: `result.json`, and the outputs that have yet to be uploaded.

use crate::host::disk::{sync_ancestors, sync_folder};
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
/// A copy can be given up after each so many bytes.
const COPY_STEP: u64 = 16 << 20;
/// A synced record starts with this and the checksum of its other bytes. To 0.1.0, that is an unknown key.
const CHECKSUM_KEY: &str = r#"{"checksum":"#;

/// The SHA-256 of outputs, by their names in the spool. An upload computes the same, so checking costs nothing.
pub type Hashes = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
struct Record<T> {
    format: u32,
    /// Until the record is synced, it counts only during this boot of the machine.
    boot: Option<String>,
    has_files: bool,
    /// Every record with a checksum has this, so one whose checksum was damaged cannot pass for an older one.
    #[serde(skip_serializing_if = "Option::is_none")]
    hashes: Option<Hashes>,
    #[serde(flatten)]
    finished: T,
}

#[derive(Clone)]
pub struct Entry {
    pub finished: Finished,
    /// Its large outputs lie beside it, and the result names them in place of their hashes.
    pub has_files: bool,
    /// Empty until its outputs have had to wait for the server.
    pub hashes: Hashes,
    /// Its record was damaged, and the result is a failure that says so.
    pub is_damaged: bool,
}

/// How a synced record starts whose other bytes are `rest`.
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

fn boot() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into())
}

/// Treats a file that is gone as nothing to do. Its upload then fails the job by name.
fn unless_gone(done: io::Result<()>) -> io::Result<()> {
    done.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

impl Entry {
    pub fn new(finished: Finished, has_files: bool) -> Self {
        Self { finished, has_files, hashes: Hashes::new(), is_damaged: false }
    }

    /// None if this folder has no result, or one that did not reach the disk whole.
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
        Ok(if written_in.is_some() && written_in != boot() {
            None
        } else if finished.result.contents().any(has_wrong_size) {
            Self::damaged(folder, &finished.result)
        } else {
            Some(Self { hashes: hashes.unwrap_or_default(), ..Self::new(finished, has_files) })
        })
    }

    /// The site's failure, in place of a result that cannot be trusted. Its exit status tells the server that
    /// the job has run, so that an at-most-once job does not run again. Without one, the attempt counts as lost.
    fn damaged(folder: &Path, read: &JobResult) -> Option<Self> {
        read.status()?;
        // The damage may be in the record's lease.
        let lease = percent_encoding::percent_decode_str(folder.file_name()?.to_str()?).decode_utf8().ok()?;
        let mut result = JobResult::failure(Cause::Staging, "its result was damaged in the taker's spool");
        (result.exit_code, result.signal) = (read.exit_code, read.signal);
        Some(Self { is_damaged: true, ..Self::new(Finished { lease: lease.into(), result }, false) })
    }

    /// The names and sizes of the outputs that lie beside it.
    fn stashed(&self) -> impl Iterator<Item = (&String, u64)> {
        let contents = self.finished.result.contents().filter(|_| self.has_files);
        contents.filter_map(|content| Some((content.hash.as_ref()?, content.size)))
    }

    fn outputs(&self, folder: &Path) -> impl Iterator<Item = PathBuf> {
        self.stashed().map(move |(name, _)| folder.join(name))
    }

    pub fn is_whole_in(&self, folder: &Path) -> bool {
        self.stashed().all(|(name, size)| folder.join(name).metadata().is_ok_and(|file| file.len() == size))
    }

    /// Hashes the outputs in `folder` that have no hash yet. One that cannot be read fails its upload too.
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

    /// It then outlives the taker, but not the machine's boot.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        self.replace_record(folder, boot())
    }

    /// Syncs all up to the folder's own name. The record comes last, so that it never names an output
    /// that is not on the disk.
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

    /// Gives the folder `to` the outputs that are in `from`, which keeps them too.
    pub fn copy_outputs(&self, from: &Path, to: &Path, is_unwanted: &AtomicBool) -> io::Result<()> {
        fs::create_dir_all(to)?;
        for (from, copy) in self.outputs(from).zip(self.outputs(to)) {
            match from.read_link() {
                // An output never changes, and its copy gets the name only when it is whole. What has
                // that name may also be the output itself, so it is never written to.
                _ if copy.symlink_metadata().is_ok() => {}
                Ok(target) => std::os::unix::fs::symlink(target, copy)?,
                Err(_) if !from.exists() || fs::hard_link(&from, &copy).is_ok() => {}
                Err(_) => {
                    let source = File::open(&from)?;
                    // The disk may hold the user's home, which a server's outage must not fill.
                    let size = source.metadata()?.len();
                    if crate::host::detect::free_disk(to).is_some_and(|free| size > free / 2) {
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
