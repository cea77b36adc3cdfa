//! Keeps downloads that have a strong ETag, so that a site fetches each once for each owner. The web server is asked before
//! every use whether the file has changed.
//!
//! A head node and its pilots share these files, so all that is known of them is on disk: each URL has a folder with a lock, a
//! record and the file.

use super::cache::limit_in;
use super::web::{self, Download, Version};
use crate::Site;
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
    /// It is in the head node's folder, and so takes no room from this pilot's cache.
    is_elsewhere: bool,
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
    /// `own` is the folder and the limit of the taker's cache of files. A pilot uses its head node's folder instead, with a
    /// limit that suits the disk there. This blocks.
    pub fn open(site: &Site, own: (&Path, u64)) -> Self {
        let shared =
            site.lasting.as_ref().filter(|_| site.pilot_of.is_some()).map(|folder| folder.path.as_path());
        let (parent, limit) = shared.map_or(own, |shared| (shared, limit_in(shared, site, 0)));
        Self { folder: parent.join("urls"), limit, is_elsewhere: shared.is_some(), added: limit.into() }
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
    /// size of the rest, if that counts against this taker's cache of files.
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
        off_thread(trim).await.ok().filter(|_| !self.is_elsewhere)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::site::LastingFolder;

    #[tokio::test]
    async fn a_pilots_own_limit_does_not_apply_to_the_sites_downloads() {
        for (pilot_of, counted, left) in [(Some("north"), None, 2), (None, Some(LEAST_BYTES), 1)] {
            let folder = tempfile::tempdir().unwrap();
            let urls = folder.path().join("urls");
            for name in ["a", "b"] {
                make_private(&urls.join(name)).unwrap();
                fs::write(urls.join(name).join("record"), "").unwrap();
            }
            let lasting = Some(LastingFolder { path: folder.path().into(), id: String::new() });
            let site = Site { lasting, pilot_of: pilot_of.map(String::from), ..Site::default() };
            assert_eq!(UrlCache::open(&site, (folder.path(), LEAST_BYTES)).trim().await, counted);
            assert_eq!(fs::read_dir(urls).unwrap().count(), left);
        }
    }
}
