//! Caches input files, so that each is downloaded once. Jobs get copies, so they cannot corrupt the cache. Files are cached
//! separately for each owner, since only the server knows who may read which file.

use super::Cached;
use crate::error::JobError;
use crate::transfer::retry_through_outage;
use space_client::Client;
use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Each file counts as at least this size, so that the size limit also bounds the number of files.
const BLOCK: u64 = 4096;
const DEFAULT_LIMIT: u64 = 20 << 30;

fn weight(file: &Cached) -> u64 {
    file.size.get().map_or(0, |size| BLOCK.max(*size))
}

#[derive(Default)]
struct State {
    /// By owner and hash, with the time of their last use.
    files: HashMap<(String, String), (Arc<Cached>, u64)>,
    clock: u64,
    bytes: u64,
}

pub struct Cache {
    folder: PathBuf,
    pub limit: u64,
    state: Mutex<State>,
}

impl Cache {
    /// How often one use of a damaged file downloads it again before giving up.
    pub const REFETCHES: u32 = 2;

    pub fn within(root: &Path, site: &crate::Site) -> Self {
        let fair =
            || crate::os::host::free_disk(root).map_or(DEFAULT_LIMIT, |free| DEFAULT_LIMIT.min(free / 4));
        Self { folder: root.join("cache"), limit: site.cache.unwrap_or_else(fair), state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The cache entry for a file, which may not be downloaded yet. A damaged entry is replaced by a new one.
    pub fn entry(&self, owner: &str, hash: &str) -> Arc<Cached> {
        let (mut state, key) = (self.state(), (owner.to_owned(), hash.to_owned()));
        if state.files.get(&key).is_some_and(|(file, _)| file.is_damaged())
            && let Some((file, _)) = state.files.remove(&key)
        {
            state.bytes -= weight(&file);
            tokio::task::spawn_blocking(move || std::fs::remove_file(&file.path));
        }
        state.clock += 1;
        let now = state.clock;
        // The counter in the name keeps a new download apart from an older copy that is being removed.
        let new = || (Arc::new(Cached::new(self.folder.join(format!("{hash}.{now}")))), now);
        let (file, used) = state.files.entry(key).or_insert_with(new);
        *used = now;
        file.clone()
    }

    /// Jobs that want the same file at once share one download. Call [`Self::trim`] after use.
    pub async fn get(&self, client: &Client, owner: &str, hash: &str) -> space_client::Result<Arc<Cached>> {
        let file = self.entry(owner, hash);
        let download = async || {
            let size = retry_through_outage(|| file.download(client, hash)).await?;
            self.state().bytes += size.max(BLOCK);
            Ok::<_, space_client::Error>(size)
        };
        file.size.get_or_try_init(download).await?;
        Ok(file)
    }

    /// Gets a file and runs `work` on it. If `work` finds the file damaged, downloads it again and retries.
    pub async fn with<T, F: Future<Output = io::Result<T>>>(
        &self,
        client: &Client,
        (owner, hash): (&str, &str),
        work: impl Fn(Arc<Cached>) -> F,
    ) -> Result<T, JobError> {
        let mut refetches = 0;
        loop {
            let file = self.get(client, owner, hash).await.map_err(JobError::transfer)?;
            match work(file.clone()).await {
                Err(_) if file.is_damaged() && refetches < Self::REFETCHES => refetches += 1,
                done => return Ok(done?),
            }
        }
    }

    /// Removes the least recently used files until the cache is within its limit.
    pub async fn trim(&self) {
        let mut to_remove = Vec::new();
        {
            let mut state = self.state();
            let unused = |file: &Arc<Cached>| Arc::strong_count(file) == 1;
            if state.bytes > self.limit {
                let mut oldest: Vec<_> = state
                    .files
                    .iter()
                    .filter(|(_, (file, _))| unused(file))
                    .map(|(hash, (_, used))| (*used, hash.clone()))
                    .collect();
                oldest.sort_unstable();
                // Trim to 90% of the limit, so that the next jobs do not have to sort again.
                for (_, hash) in oldest {
                    let Some((file, _)) =
                        (state.bytes > self.limit / 10 * 9).then(|| state.files.remove(&hash)).flatten()
                    else {
                        break;
                    };
                    state.bytes -= weight(&file);
                    to_remove.push(file);
                }
            }
        }
        for file in to_remove {
            tokio::fs::remove_file(&file.path).await.ok();
        }
    }
}
