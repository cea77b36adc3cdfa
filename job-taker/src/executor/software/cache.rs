//! Keeps what was built within a bound, and remembers what has failed, so that the next job does not try the same again.

use crate::Site;
use crate::os::disk::{off_thread, remove_tree, size_of_tree, store};
use crate::site::recipe::{BuildFailure, Built, Recipe};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use tokio::sync::OnceCell;

/// After this long, a batch whose build has failed gets another try.
const RETRY: Duration = Duration::from_secs(60);
const FORGET: Duration = Duration::from_secs(3600);
/// The extension of the file beside a finished folder, by which a restarted head node finds it again.
const RECORD: &str = "json";

/// It is not removed while this is held.
pub type Provided = Arc<Built>;

#[derive(Serialize, Deserialize)]
struct Record {
    key: String,
    built: Built,
    bytes: u64,
}

struct Ready {
    built: Provided,
    /// None if it lies in the head node's folder, and so is not this pilot's to remove.
    bytes: Option<u64>,
    /// For one that an earlier head node has built, this is when its last pilot may end.
    used: Instant,
}

#[derive(Default)]
struct Entry {
    ready: Option<Ready>,
    /// By batch.
    failures: HashMap<String, (BuildFailure, Instant)>,
}

/// An entry is locked while it is being made.
type Entries = HashMap<String, Arc<tokio::sync::Mutex<Entry>>>;

pub struct SoftwareCache {
    folder: PathBuf,
    is_lasting: bool,
    limit: u64,
    pilot_time: Duration,
    opened: OnceCell<()>,
    entries: Mutex<Entries>,
}

/// Returns the finished folders, and removes the rest.
fn read_records(folder: &Path) -> io::Result<Vec<Record>> {
    std::fs::create_dir_all(folder)?;
    // Mapped accounts must be able to reach their own folders. The folder above keeps others out.
    std::fs::set_permissions(folder, PermissionsExt::from_mode(0o711))?;
    let read = |built: &Path| serde_json::from_slice(&std::fs::read(built.with_extension(RECORD)).ok()?).ok();
    let mut records = Vec::new();
    for built in std::fs::read_dir(folder)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir()) {
        match read(&built).filter(|record: &Record| record.built.folder == built) {
            Some(record) => records.push(record),
            None => remove_tree(&built)?,
        }
    }
    Ok(records)
}

fn write_record(record: &Record) -> io::Result<()> {
    rustix::fs::syncfs(std::fs::File::open(&record.built.folder)?)?;
    store(&record.built.folder.with_extension(RECORD), &serde_json::to_vec(record)?)
}

fn remove_built(folder: &Path) -> io::Result<()> {
    std::fs::remove_file(folder.with_extension(RECORD)).ok();
    remove_tree(folder)
}

impl SoftwareCache {
    pub fn new(root: &Path, site: &Site, usual_limit: u64) -> Self {
        Self {
            folder: site.shared_software.clone().unwrap_or_else(|| root.join("software")),
            is_lasting: site.shared_software.is_some(),
            limit: site.software_cache.unwrap_or(usual_limit),
            pilot_time: site.pilots.longest(),
            opened: OnceCell::new(),
            entries: Mutex::default(),
        }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Each build has a folder of its own, since one that was stopped may still be writing.
    pub(super) fn new_folder(&self) -> PathBuf {
        self.folder.join(&uuid::Uuid::new_v4().simple().to_string()[..16])
    }

    async fn open(&self) -> io::Result<()> {
        let opening = async || {
            let folder = self.folder.clone();
            for Record { key, built, bytes } in off_thread(move || read_records(&folder)).await? {
                let ready =
                    Ready { built: built.into(), bytes: Some(bytes), used: Instant::now() + self.pilot_time };
                self.entries().insert(key, Arc::new(Entry { ready: Some(ready), ..Entry::default() }.into()));
            }
            Ok(())
        };
        self.opened.get_or_try_init(opening).await.copied()
    }

    /// Measures a folder and writes its record. In a shared folder, which outlasts a power cut, its files are synced first.
    async fn keep(&self, key: String, built: Built) -> io::Result<Ready> {
        let (is_own, is_lasting) = (built.folder.starts_with(&self.folder), self.is_lasting);
        off_thread(move || {
            let record = Record { key, bytes: if is_own { size_of_tree(&built.folder) } else { 0 }, built };
            if is_own && is_lasting {
                // No entry will know the folder, so no trim would remove it.
                write_record(&record).inspect_err(|_| _ = remove_built(&record.built.folder))?;
            }
            Ok(Ready {
                built: record.built.into(),
                bytes: is_own.then_some(record.bytes),
                used: Instant::now(),
            })
        })
        .await
    }

    /// Jobs that want the same at once share one call of `making`.
    pub(super) async fn get_or_make(
        &self,
        recipe: &Recipe,
        making: impl Future<Output = Result<Built, BuildFailure>>,
    ) -> Result<Provided, BuildFailure> {
        self.open().await?;
        let (key, batch) = (recipe.key(), recipe.job.split('.').next().unwrap_or_default());
        let entry = self.entries().entry(key.clone()).or_default().clone();
        let mut entry = entry.lock_owned().await;
        // A cleaner of temporary folders may have removed it.
        entry.ready.take_if(|ready| !ready.built.folder.exists());
        if let Some(ready) = &mut entry.ready {
            ready.used = ready.used.max(Instant::now());
            return Ok(ready.built.clone());
        } else if let Some((failure, _)) =
            entry.failures.get(batch).filter(|(_, when)| when.elapsed() < RETRY)
        {
            return Err(failure.clone());
        }
        let provided = match making.await {
            Ok(built) => Ok(entry.ready.insert(self.keep(key, built).await?).built.clone()),
            Err(mut failure) => {
                failure.log =
                    entry.failures.remove(batch).and_then(|(earlier, _)| earlier.log).or(failure.log);
                entry.failures.insert(batch.into(), (failure.clone(), Instant::now()));
                Err(failure)
            }
        };
        drop(entry);
        self.trim().await;
        provided
    }

    /// Removes what has not been used for longest, until the rest is within the limit.
    async fn trim(&self) {
        let (mut all, now) = (Vec::new(), Instant::now());
        self.entries().retain(|_, shared| {
            let is_wanted = Arc::strong_count(shared) > 1;
            let Ok(mut entry) = shared.clone().try_lock_owned() else { return true };
            entry.failures.retain(|_, (_, when)| when.elapsed() < FORGET);
            let is_kept = is_wanted || entry.ready.is_some() || !entry.failures.is_empty();
            all.push(entry);
            is_kept
        });
        all.sort_by_key(|entry| entry.ready.as_ref().map(|ready| ready.used));
        let mut bytes: u64 = all.iter().filter_map(|entry| entry.ready.as_ref()?.bytes).sum();
        let mut unused: Vec<PathBuf> = Vec::new();
        for mut entry in all {
            let is_unused = |ready: &mut Ready| {
                Arc::strong_count(&ready.built) == 1 && ready.used <= now && ready.bytes.is_some()
            };
            if let Some(ready) = entry.ready.take_if(|ready| bytes > self.limit && is_unused(ready)) {
                bytes -= ready.bytes.unwrap_or(0);
                unused.push(ready.built.folder.clone());
            }
        }
        if let Err(error) =
            off_thread(move || unused.iter().try_for_each(|folder| remove_built(folder))).await
        {
            tracing::warn!("an unused environment or image cannot be removed: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_build_whose_record_cannot_be_written_is_removed() {
        let root = tempfile::tempdir().unwrap();
        let site = Site { shared_software: Some(root.path().into()), ..Site::default() };
        let cache = SoftwareCache::new(root.path(), &site, 0);
        let folder = cache.new_folder();
        std::fs::create_dir(&folder).unwrap();
        std::fs::create_dir(folder.with_extension(RECORD)).unwrap();
        let built = Built { folder: folder.clone(), printed: String::new() };
        assert!(cache.keep("key".into(), built).await.is_err());
        assert!(!folder.exists());
    }
}
