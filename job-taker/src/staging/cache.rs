//! Caches input files, so that each is downloaded once. Jobs get copies, so they cannot corrupt the cache. Files are cached
//! separately for each owner, since only the server knows who may read which file.
//!
//! A file that the site has elsewhere, as a kept output or a download from a URL, enters the cache as a symbolic link.

use super::Cached;
use super::store::{Store, owner_tag};
use crate::Site;
use crate::error::JobError;
use crate::link::Meters;
use crate::os::disk::off_thread;
use crate::transfer::retry_through_outage;
use space_client::{Client, Error};
use space_model::id::is_hash;
use space_model::limits;
use space_model::wire::FileReport;
use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Each file counts as at least this size, so that the size limit also bounds the number of files.
const BLOCK: u64 = 4096;
const DEFAULT_LIMIT: u64 = 20 << 30;

/// A hash, and its owner's tag.
type Key = (String, String);

struct Entry {
    file: Arc<Cached>,
    /// The time of its last use.
    used: u64,
    /// What it counts for. Zero until it is there.
    bytes: u64,
    is_link: bool,
}

#[derive(Default)]
struct State {
    files: HashMap<Key, Entry>,
    clock: u64,
    bytes: u64,
    /// The hashes that have entered (true) or left the cache since the server was last told.
    changes: HashMap<String, bool>,
    /// The entries whose files may not be there yet. Listing them saves a search of all entries for failed downloads.
    unfilled: Vec<Key>,
}

impl State {
    fn note_change(&mut self, hash: &str, is_cached: bool) {
        if self.changes.len() < limits::CACHED_FILES {
            self.changes.insert(hash.get(..16).unwrap_or_default().into(), is_cached);
        }
    }

    fn remove(&mut self, key: &Key) -> Option<Arc<Cached>> {
        let entry = self.files.remove(key)?;
        self.bytes -= entry.bytes;
        if !entry.is_link {
            self.note_change(&key.0, false);
        }
        Some(entry.file)
    }

    /// Takes out the entries whose download has failed or was given up, unless somebody still waits for it.
    fn remove_failed(&mut self) -> Vec<Arc<Cached>> {
        let mut failed = Vec::new();
        for key in std::mem::take(&mut self.unfilled) {
            let Some(entry) = self.files.get(&key).filter(|entry| entry.bytes == 0) else { continue };
            if Arc::strong_count(&entry.file) > 1 {
                self.unfilled.push(key);
            } else {
                failed.extend(self.files.remove(&key).map(|entry| entry.file));
            }
        }
        failed
    }
}

/// Where the bytes of a file come from if the cache lacks them.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// The site's store, or else the server.
    Space(&'a Client),
    File(&'a Path),
}

pub struct Cache {
    folder: PathBuf,
    pub limit: u64,
    /// The part of the limit that downloads from URLs take.
    pub for_urls: AtomicU64,
    store: Option<Store>,
    meters: Arc<Meters>,
    state: Mutex<State>,
}

/// The limit for a cache in `parent` that holds this many bytes already. This blocks.
pub(super) fn limit_in(parent: &Path, site: &Site, held: u64) -> u64 {
    let fair = || {
        crate::os::host::free_disk(parent).map_or(DEFAULT_LIMIT, |free| DEFAULT_LIMIT.min((free + held) / 4))
    };
    site.cache.unwrap_or_else(fair)
}

impl Cache {
    /// How often one use of a damaged file downloads it again before giving up.
    pub const REFETCHES: u32 = 2;

    /// Opens the cache in `parent`, with the files that an earlier taker has left there. Those are verified when they are first
    /// used. This blocks.
    pub fn open(parent: &Path, site: &Site) -> Self {
        let (folder, mut state, mut found) = (parent.join("cache"), State::default(), Vec::new());
        for entry in std::fs::read_dir(&folder).into_iter().flatten().flatten() {
            let name = entry.file_name().into_string().unwrap_or_default();
            match (entry.metadata(), &name.split('.').collect::<Vec<_>>()[..]) {
                (Ok(file), [hash, owner, _]) if file.is_file() && is_hash(hash) => found.push((
                    file.accessed().ok(),
                    ((*hash).to_owned(), (*owner).to_owned()),
                    entry.path(),
                    file.len(),
                )),
                _ => _ = std::fs::remove_file(entry.path()),
            }
        }
        found.sort_unstable();
        for (_, key, path, size) in found {
            state.remove(&key).map(|twin| std::fs::remove_file(&twin.path));
            (state.clock, state.bytes) = (state.clock + 1, state.bytes + size.max(BLOCK));
            state.note_change(&key.0, true);
            let entry = Entry {
                file: Cached::new(path).into(),
                used: state.clock,
                bytes: size.max(BLOCK),
                is_link: false,
            };
            state.files.insert(key, entry);
        }
        let (limit, store, meters) =
            (limit_in(parent, site, state.bytes), Store::of(site), site.link.clone());
        let cache = Self { folder, limit, for_urls: 0.into(), store, meters, state: state.into() };
        cache.evict().iter().for_each(|file| _ = std::fs::remove_file(&file.path));
        cache
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The cache entry for a file, which may not be downloaded yet. A damaged entry is replaced by a new one.
    pub fn entry(&self, owner: &str, hash: &str) -> Arc<Cached> {
        let (key, mut state) = ((hash.to_owned(), owner_tag(owner)), self.state());
        if state.files.get(&key).is_some_and(|entry| entry.file.is_damaged())
            && let Some(file) = state.remove(&key)
        {
            tokio::task::spawn_blocking(move || std::fs::remove_file(&file.path));
        }
        if !state.files.contains_key(&key) {
            state.unfilled.push(key.clone());
        }
        state.clock += 1;
        let now = state.clock;
        let entry = state.files.entry(key).or_insert_with_key(|(hash, owner)| {
            // The random part keeps a new download apart from an older copy that is being removed.
            let path = self.folder.join(format!("{hash}.{owner}.{}", uuid::Uuid::new_v4().simple()));
            Entry { file: Cached::new(path).into(), used: now, bytes: 0, is_link: false }
        });
        entry.used = now;
        entry.file.clone()
    }

    /// Makes an entry's file exist. Returns its size, and whether it is a link.
    async fn fill(
        &self,
        file: &Arc<Cached>,
        origin: Origin<'_>,
        (hash, owner): Key,
    ) -> space_client::Result<(u64, bool)> {
        let (own, wanted, store) = (file.clone(), hash.clone(), self.store.clone());
        let given = if let Origin::File(path) = origin { Some(path.to_owned()) } else { None };
        let find = move || {
            if let Some(size) = own.adopt(&wanted) {
                return Some((size, own.path.is_symlink()));
            }
            let target = given.or_else(|| store?.find(&owner, &wanted))?;
            std::fs::remove_file(&own.path).ok();
            own.make_folder().and_then(|()| std::os::unix::fs::symlink(target, &own.path)).ok()?;
            Some((own.adopt(&wanted)?, true))
        };
        match (off_thread(move || Ok(find())).await.ok().flatten(), origin) {
            (Some(found), _) => Ok(found),
            (None, Origin::File(_)) => Err(Error::Local("its copy in the taker's cache is damaged".into())),
            (None, Origin::Space(client)) => {
                Ok((retry_through_outage(|| file.download(client, &self.meters.down, &hash)).await?, false))
            }
        }
    }

    /// Jobs that want the same file at once share one download. Call [`Self::trim`] after use.
    pub async fn get(
        &self,
        origin: Origin<'_>,
        owner: &str,
        hash: &str,
    ) -> space_client::Result<Arc<Cached>> {
        let file = self.entry(owner, hash);
        let fill = async || {
            let key = (hash.to_owned(), owner_tag(owner));
            let (size, is_link) = self.fill(&file, origin, key.clone()).await?;
            let state = &mut *self.state();
            if let Some(entry) = state.files.get_mut(&key).filter(|entry| Arc::ptr_eq(&entry.file, &file)) {
                let bytes = if is_link { BLOCK } else { size.max(BLOCK) };
                state.bytes = state.bytes - std::mem::replace(&mut entry.bytes, bytes) + bytes;
                entry.is_link = is_link;
                if !is_link {
                    state.note_change(hash, true);
                }
            }
            Ok::<_, Error>(size)
        };
        file.size.get_or_try_init(fill).await?;
        Ok(file)
    }

    /// Gets a file and runs `work` on it. If `work` finds the file damaged, downloads it again and retries.
    pub async fn with<T, F: Future<Output = io::Result<T>>>(
        &self,
        origin: Origin<'_>,
        (owner, hash): (&str, &str),
        work: impl Fn(Arc<Cached>) -> F,
    ) -> Result<T, JobError> {
        let mut refetches = 0;
        loop {
            let file = self.get(origin, owner, hash).await.map_err(JobError::transfer)?;
            match work(file.clone()).await {
                Err(_) if file.is_damaged() && refetches < Self::REFETCHES => refetches += 1,
                done => return Ok(done?),
            }
        }
    }

    /// How much of the limit is unused.
    pub fn room(&self) -> u64 {
        self.limit.saturating_sub(self.state().bytes + self.for_urls.load(Ordering::Relaxed))
    }

    /// Takes out failed downloads, and then the least recently used files until the cache is within its limit.
    fn evict(&self) -> Vec<Arc<Cached>> {
        let (mut state, limit) =
            (self.state(), self.limit.saturating_sub(self.for_urls.load(Ordering::Relaxed)));
        let mut evicted = state.remove_failed();
        if state.bytes <= limit {
            return evicted;
        }
        let unused = state.files.iter().filter(|(_, entry)| Arc::strong_count(&entry.file) == 1);
        let mut oldest: Vec<_> = unused.map(|(key, entry)| (entry.used, key.clone())).collect();
        oldest.sort_unstable();
        // Trim to 90% of the limit, so that the next jobs do not have to sort again.
        evicted.extend(
            oldest.iter().map_while(|(_, key)| (state.bytes > limit / 10 * 9).then(|| state.remove(key))?),
        );
        evicted
    }

    pub async fn trim(&self) {
        for file in self.evict() {
            tokio::fs::remove_file(&file.path).await.ok();
        }
    }

    /// Drops the links to files with these hashes, which are leaving the store. This blocks.
    pub fn drop_links(&self, hashes: &std::collections::HashSet<&str>) {
        let mut state = self.state();
        let links = state.files.iter().filter(|((hash, _), entry)| entry.is_link && hashes.contains(&**hash));
        let keys: Vec<Key> = links.map(|(key, _)| key.clone()).collect();
        let files: Vec<_> = keys.iter().filter_map(|key| state.remove(key)).collect();
        drop(state);
        files.iter().for_each(|file| _ = std::fs::remove_file(&file.path));
    }

    /// Adds to a report what has changed since the last one, or with `is_whole` the most recently used files.
    pub fn tell(&self, report: &mut FileReport, is_whole: bool) {
        let mut state = self.state();
        if is_whole {
            let own = state.files.iter().filter(|(_, entry)| entry.bytes > 0 && !entry.is_link);
            let mut all: Vec<_> =
                own.map(|((hash, _), entry)| (std::cmp::Reverse(entry.used), hash.clone())).collect();
            all.sort_unstable();
            state.changes.clear();
            all.iter().take(limits::CACHED_FILES).for_each(|(_, hash)| state.note_change(hash, true));
        }
        for (start, is_cached) in state.changes.drain() {
            if is_cached { &mut report.cached } else { &mut report.evicted }.push(start);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_failed_download_is_forgotten_once_nobody_waits_for_it() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, hash) = (Cache::open(folder.path(), &Site::default()), "0".repeat(64));
        let (waiting, missing) = (cache.entry("ann", &hash), folder.path().join("missing"));
        assert!(cache.get(Origin::File(&missing), "ann", &hash).await.is_err());
        cache.trim().await;
        assert_eq!(cache.state().files.len(), 1);
        drop(waiting);
        cache.trim().await;
        assert!(cache.state().files.is_empty());
        assert!(cache.state().unfilled.is_empty());
        assert_eq!(std::fs::read_dir(&cache.folder).unwrap().count(), 0);
    }
}
