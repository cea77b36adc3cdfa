//! Keeps downloads that have a strong ETag, so that a site fetches each once for each owner. The web server is asked before
//! every use whether the file has changed.
//!
//! A head node and its pilots share these files, so all that is known of them is on disk: each URL has a folder with a lock, a
//! record and the file.

use super::web::{self, Download, Version};
use crate::error::JobError;
use crate::os::disk::{hash_and_size, make_private, off_thread, open_lock, remove_tree, size_of_tree};
use reqwest::Url;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

const LOCK_POLL: Duration = Duration::from_millis(20);
/// Each URL counts as at least this size, so that the size limit also bounds their number.
const LEAST_BYTES: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Record {
    version: Version,
    hash: String,
}

pub enum Downloaded {
    /// The path of a file in this cache, and the hash that it must have.
    Cached(PathBuf, String),
    Uncached(File),
}

pub struct UrlCache {
    folder: PathBuf,
    limit: u64,
    /// The bytes that this taker has added since it last counted the whole.
    added: AtomicU64,
}

/// None while another job has the lock.
fn try_lock(folder: &Path) -> io::Result<Option<File>> {
    make_private(folder)?;
    let lock = open_lock(folder)?;
    // Where the file system has no locks, a file may be fetched twice.
    let is_ours = !matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) && lock.metadata()?.nlink() > 0;
    Ok(is_ours.then_some(lock))
}

/// Puts a download in the place of the earlier version. Returns its hash and size.
fn save(folder: &Path, download: tempfile::NamedTempFile, version: Version) -> io::Result<(String, u64)> {
    let (hash, size) = hash_and_size(download.reopen()?)?;
    download.persist(folder.join(&hash))?;
    fs::write(folder.join("record"), serde_json::to_vec(&Record { version, hash: hash.clone() })?)?;
    let is_old = |entry: &fs::DirEntry| {
        entry.file_name().to_str().is_some_and(|name| name.len() == hash.len() && name != hash)
    };
    fs::read_dir(folder)?.flatten().filter(is_old).for_each(|entry| _ = fs::remove_file(entry.path()));
    Ok((hash, size))
}

impl UrlCache {
    pub fn within(parent: &Path, limit: u64) -> Self {
        Self { folder: parent.join("urls"), limit, added: limit.into() }
    }

    /// With `is_damaged`, the copy that there is counts for nothing.
    pub async fn get(
        &self,
        (client, most): (&reqwest::Client, Option<u64>),
        (owner, url): (&str, &Url),
        is_damaged: bool,
    ) -> Result<Downloaded, JobError> {
        let folder = self.folder.join(format!("{:x}", Sha256::digest(format!("{owner}\0{url}"))));
        let mut races = 0..100;
        let (lock, record, target) = loop {
            let own = folder.clone();
            let open = move || {
                let Some(lock) = try_lock(&own)? else { return Ok(None) };
                lock.set_modified(SystemTime::now())?;
                let record = fs::read(own.join("record"))
                    .ok()
                    .and_then(|json| serde_json::from_slice::<Record>(&json).ok());
                Ok(Some((lock, record, tempfile::NamedTempFile::new_in(own)?)))
            };
            match off_thread(open).await {
                Ok(Some(opened)) => break opened,
                // A trim has just removed the folder.
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::AlreadyExists)
                        && races.next().is_some() => {}
                Err(error) => return Err(error.into()),
                Ok(None) => tokio::time::sleep(LOCK_POLL).await,
            }
        };
        let (known, hash) =
            record.filter(|_| !is_damaged).map(|record| (record.version, record.hash)).unzip();
        let mut download = Download { most, known, lock: Some(lock), ..Download::default() };
        let Some(file) = web::get(client, url, target.reopen()?, &mut download).await? else {
            let hash = hash.unwrap_or_default();
            return Ok(Downloaded::Cached(folder.join(&hash), hash));
        };
        let Some(version) = download.version.take().filter(|_| download.received <= self.limit) else {
            self.added.fetch_add(LEAST_BYTES, Ordering::Relaxed);
            return Ok(Downloaded::Uncached(file));
        };
        let own = folder.clone();
        let (hash, size) = off_thread(move || save(&own, target, version)).await?;
        self.added.fetch_add(size.max(LEAST_BYTES), Ordering::Relaxed);
        Ok(Downloaded::Cached(folder.join(&hash), hash))
    }

    /// Once enough was added, removes the least recently used files beyond half of the limit, but never the latest. Returns the
    /// size of the rest.
    pub async fn trim(&self) -> Option<u64> {
        if self.added.load(Ordering::Relaxed) < self.limit / 16 {
            return None;
        }
        self.added.store(0, Ordering::Relaxed);
        let (folder, most) = (self.folder.clone(), self.limit / 2);
        let trim = move || {
            let used = |folder: PathBuf| {
                (folder.join("lock").metadata().and_then(|lock| lock.modified()).ok(), folder)
            };
            let mut all: Vec<_> = fs::read_dir(folder)?.flatten().map(|entry| used(entry.path())).collect();
            all.sort_unstable();
            let mut bytes = 0;
            for (_, folder) in all.iter().rev() {
                let size = size_of_tree(folder).max(LEAST_BYTES);
                let is_surplus = bytes > 0 && bytes + size > most || !folder.join("record").exists();
                match is_surplus.then(|| try_lock(folder)) {
                    Some(Ok(Some(_lock))) => _ = remove_tree(folder),
                    _ => bytes += size,
                }
            }
            Ok(bytes)
        };
        off_thread(trim).await.ok()
    }
}
