//! Keeps results on disk until the server has them, so that they outlive the taker.
//!
//! Each incarnation has a folder, and holds the lock in it. There each lease has a folder with
//! `result.json` and the outputs that have yet to be uploaded, which the result names in place of
//! their hashes. A new taker takes over the folders that nobody has locked.
//! A format with another layout needs another name for its folder, or older takers would remove it.

use super::{Stamp, fingerprint};
use crate::machine::disk::{off_thread, probe, remove_tree};
use crate::staging::{AT_ONCE, outlast};
use futures_util::{StreamExt, stream};
use rustix::fs::{AtFlags, CWD};
use serde::{Deserialize, Serialize};
use space_client::Client;
use space_model::job::{Cause, Content, JobResult};
use space_model::wire::Finished;
use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

const FORMAT: u32 = 1;
const RESULT: &str = "result.json";
const LOCK: &str = "lock";

#[derive(Serialize, Deserialize)]
struct Entry {
    format: u32,
    /// Until the entry is synced, it counts only during this boot of the machine.
    boot: Option<String>,
    /// Its large outputs lie beside it.
    has_files: bool,
    #[serde(flatten)]
    finished: Finished,
}

enum Order {
    Keep(Box<Entry>),
    Forget(String),
    Sync,
    Tell(tokio::sync::oneshot::Sender<()>),
    Close(tokio::sync::oneshot::Sender<()>),
}

pub struct Spool {
    /// Shared by the takers of one account.
    base: PathBuf,
    /// How the names of this machine's folders for this space start.
    prefix: String,
    folder: PathBuf,
    lock: Mutex<Option<File>>,
    orders: mpsc::Sender<Order>,
}

/// What dead takers have left.
#[derive(Default)]
pub struct Legacy {
    pub incarnations: Vec<String>,
    /// Each with whether it has outputs to upload.
    pub results: Vec<(Finished, bool)>,
}

fn boot() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into())
}

fn folder_of(spool: &Path, lease: &str) -> PathBuf {
    spool.join(percent_encoding::utf8_percent_encode(lease, percent_encoding::NON_ALPHANUMERIC).to_string())
}

fn write(spool: &Path, entry: &Entry) -> io::Result<()> {
    let folder = folder_of(spool, &entry.finished.lease);
    let (sync, unfinished) = (|path: &Path| File::open(path)?.sync_all(), folder.join("unfinished"));
    fs::create_dir_all(&folder)?;
    fs::write(&unfinished, serde_json::to_vec(entry)?)?;
    if entry.boot.is_none() {
        fs::read_dir(&folder)?.try_for_each(|file| sync(&file?.path()))?;
    }
    fs::rename(unfinished, folder.join(RESULT))?;
    folder.ancestors().take(if entry.boot.is_none() { 4 } else { 0 }).try_for_each(sync)
}

/// None if this place has no result, or one that did not reach the disk whole.
fn read(place: &Path) -> io::Result<Option<Entry>> {
    let bytes = match fs::read(place.join(RESULT)) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        read => read?,
    };
    if let Ok(stamp) = serde_json::from_slice::<Stamp>(&bytes) {
        stamp.check("a result", FORMAT)?;
        let entry: Entry = serde_json::from_slice(&bytes)?;
        if entry.boot.is_none() || entry.boot == boot() {
            return Ok(Some(entry));
        }
    }
    tracing::warn!("{} did not reach the disk whole, so its job runs again", place.display());
    Ok(None)
}

/// All of an incarnation's results, with their places.
fn read_all(folder: &Path) -> io::Result<Vec<(PathBuf, Entry)>> {
    let mut entries = Vec::new();
    for place in fs::read_dir(folder)? {
        let place = place?.path();
        entries.extend(read(&place)?.map(|entry| (place, entry)));
    }
    Ok(entries)
}

/// The spool's own thread, since a disk can stall.
fn serve(folder: &Path, orders: mpsc::Receiver<Order>) {
    let mut unsynced = BTreeMap::new();
    let write = |entry: &Entry| {
        write(folder, entry).unwrap_or_else(|error| {
            tracing::warn!(
                "a result stays in memory only, since {} cannot be written: {error}",
                folder.display()
            )
        })
    };
    for order in orders {
        match order {
            Order::Keep(entry) => {
                write(&entry);
                unsynced.insert(entry.finished.lease.clone(), entry);
            }
            Order::Forget(lease) => {
                unsynced.remove(&lease);
                remove_tree(&folder_of(folder, &lease)).ok();
            }
            Order::Sync => std::mem::take(&mut unsynced)
                .into_values()
                .for_each(|entry| write(&Entry { boot: None, ..*entry })),
            Order::Tell(waiting) => drop(waiting),
            Order::Close(_closed) => return,
        }
    }
}

impl Spool {
    /// `space` tells whose results these are. Nothing is written before [`Self::prepare`].
    pub fn new(place: &Path, space: &str, incarnation: &str) -> io::Result<Arc<Self>> {
        let base = std::path::absolute(place)?
            .join(format!("job-taker-spool-{}", rustix::process::geteuid().as_raw()));
        // A lock need not hold between machines that share a file system.
        let prefix = format!("{:016x}-", fingerprint(&format!("{} {space}", crate::machine::detect::host())));
        let (folder, (orders, inbox)) = (base.join(format!("{prefix}{incarnation}")), mpsc::channel());
        let served = folder.clone();
        std::thread::Builder::new().name("spool".into()).spawn(move || serve(&served, inbox))?;
        Ok(Arc::new(Self { base, prefix, folder, lock: Mutex::default(), orders }))
    }

    /// Makes its folder, unless that is there and usable. This blocks.
    pub fn prepare(&self) -> Result<(), String> {
        let mut lock = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        let mut prepare = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
            let base = fs::symlink_metadata(&self.base)?;
            if base.uid() != rustix::process::geteuid().as_raw() || base.mode() & 0o077 != 0 {
                fs::remove_dir(&self.folder).ok();
                return Err(io::Error::other("it must belong to this account alone"));
            } else if !self.folder.join(LOCK).exists() {
                // The lock gets its name only once it is held. Where there are no locks, nobody takes a folder over.
                let file = tempfile::NamedTempFile::new_in(&self.folder)?;
                file.as_file().try_lock().ok();
                *lock = Some(file.persist(self.folder.join(LOCK))?);
            }
            probe(&self.folder)
        };
        // A taker that leaves may remove the shared folder just now.
        prepare().or_else(|_| prepare()).map_err(|error| {
            format!(
                "cannot use the spool {}: {error}; choose another place with --spool",
                self.base.display()
            )
        })
    }

    /// Takes over what dead takers of this space have left. This blocks.
    pub fn inherit(&self) -> Legacy {
        let mut legacy = Legacy::default();
        for folder in fs::read_dir(&self.base).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let incarnation = folder.file_name().and_then(|name| name.to_str()?.strip_prefix(&self.prefix));
            let lock = || {
                File::options()
                    .write(true)
                    .open(folder.join(LOCK))
                    .ok()
                    .filter(|lock| lock.try_lock().is_ok())
            };
            let Some((incarnation, _lock)) = incarnation.and_then(|incarnation| Some((incarnation, lock()?)))
            else {
                continue;
            };
            // This taker goes on, since an old pilot may well find what a newer one has left on its node.
            let unreadable = |error: &io::Error| {
                tracing::error!(
                    "the spool {} is left for another taker to deliver: {error}",
                    folder.display()
                )
            };
            let Ok(entries) = read_all(&folder).inspect_err(unreadable) else { continue };
            let mut all_taken = true;
            for (place, entry) in entries {
                let moved = fs::rename(place, folder_of(&self.folder, &entry.finished.lease)).is_ok();
                if moved && entry.boot.is_some() {
                    // It has yet to be synced.
                    self.keep(entry.finished.clone(), entry.has_files);
                }
                legacy.results.extend(moved.then_some((entry.finished, entry.has_files)));
                all_taken &= moved;
            }
            if all_taken {
                legacy.incarnations.push(incarnation.into());
                remove_tree(&folder).ok();
            }
        }
        legacy
    }

    /// Takes in an output that is too large to travel with its result. One that `stays` where it
    /// is, on another file system, is not copied.
    pub async fn stash(&self, lease: &str, mut file: File, stays: bool) -> Result<Content, String> {
        let (folder, name) =
            (folder_of(&self.folder, lease), uuid::Uuid::new_v4().simple().to_string().repeat(2));
        let stash = move || {
            // This names the file that was opened, whatever its path leads to by now.
            let (from, to) = (format!("/proc/self/fd/{}", file.as_raw_fd()), folder.join(&name));
            fs::create_dir_all(folder)?;
            rustix::fs::linkat(CWD, &from, CWD, &to, AtFlags::SYMLINK_FOLLOW).or_else(|_| match stays {
                true => std::os::unix::fs::symlink(fs::read_link(&from)?, &to),
                false => io::copy(&mut file, &mut File::create(&to)?).map(drop),
            })?;
            Ok(Content::stored(name, fs::metadata(to)?.len()))
        };
        off_thread(|| stash().map_err(|error: io::Error| error.to_string())).await
    }

    /// Uploads the outputs that were stashed, however long the server is away, or until they are `unwanted`.
    pub async fn upload(
        &self,
        client: &Client,
        lease: &str,
        mut result: JobResult,
        unwanted: impl Future<Output = ()>,
    ) -> JobResult {
        let folder = folder_of(&self.folder, lease);
        let paths: Vec<PathBuf> =
            result.contents().filter_map(|content| Some(folder.join(content.hash.as_ref()?))).collect();
        let uploads =
            stream::iter(paths).map(|path| async move { outlast(|| client.upload(&path, None)).await });
        let (uploads, mut failure): (Vec<_>, _) =
            (uploads.buffered(AT_ONCE).take_until(unwanted).collect().await, None);
        let uploads = uploads.into_iter().chain(std::iter::repeat(Err("the job was ended".into())));
        for (content, uploaded) in result.contents_mut().filter(|content| content.hash.is_some()).zip(uploads)
        {
            match uploaded {
                Ok(stored) => (content.hash, content.size) = (Some(stored.hash), stored.size),
                Err(error) => (*content, failure) = (Content::inline(Vec::new()), Some(error)),
            }
        }
        failure
            .into_iter()
            .for_each(|error| result.fail(Cause::Staging, format!("an output cannot be stored: {error}")));
        result
    }

    /// The result is safe from the taker's death soon after this, and from a power cut after [`Self::sync`].
    pub fn keep(&self, finished: Finished, has_files: bool) {
        self.orders
            .send(Order::Keep(Box::new(Entry { format: FORMAT, boot: boot(), has_files, finished })))
            .ok();
    }

    /// Completes once all that it was given to keep is safe from the taker's death.
    pub async fn written(&self) {
        let (written, waiting) = tokio::sync::oneshot::channel();
        self.orders.send(Order::Tell(written)).ok();
        waiting.await.ok();
    }

    pub fn sync(&self) {
        self.orders.send(Order::Sync).ok();
    }

    pub fn forget(&self, lease: String) {
        self.orders.send(Order::Forget(lease)).ok();
    }

    /// Leaves the folder for a later taker, unless the server has heard all.
    pub async fn close(&self, all_heard: bool) {
        let (closed, closing) = tokio::sync::oneshot::channel();
        self.orders.send(Order::Close(closed)).ok();
        closing.await.ok();
        if all_heard {
            remove_tree(&self.folder).and_then(|()| fs::remove_dir(&self.base)).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST_FORMAT: &str =
        r#"{"format": 1, "boot": null, "has_files": false, "lease": "a", "result": {"exit_code": 3}}"#;

    /// What a taker gets of a dead one's two results, and those that are still in their places then.
    fn inherit(results: [&str; 2]) -> (Legacy, Vec<String>) {
        let place = tempfile::tempdir().unwrap();
        let spool = Spool::new(place.path(), "main", "heir").unwrap();
        spool.prepare().unwrap();
        let dead = spool.base.join(format!("{}dead", spool.prefix));
        let leases = ["a", "b"].map(|lease| dead.join(lease));
        for (folder, result) in leases.iter().zip(results) {
            fs::create_dir_all(folder).unwrap();
            fs::write(folder.join(RESULT), result).unwrap();
        }
        fs::write(dead.join(LOCK), "").unwrap();
        let legacy = spool.inherit();
        (legacy, leases.iter().filter_map(|folder| fs::read_to_string(folder.join(RESULT)).ok()).collect())
    }

    #[test]
    fn the_first_format_is_taken_over_and_a_torn_result_is_dropped() {
        let (legacy, left) = inherit([FIRST_FORMAT, &FIRST_FORMAT[..30]]);
        let codes: Vec<_> = legacy.results.iter().map(|(finished, _)| finished.result.exit_code).collect();
        assert_eq!((codes, legacy.incarnations, left.len()), (vec![Some(3)], vec!["dead".to_owned()], 0));
    }

    #[test]
    fn a_spool_with_a_result_that_is_whole_but_not_understood_stays_as_it_is() {
        let newer = FIRST_FORMAT.replace(": 1,", ": 99,");
        for other in [&newer, r#"{"format": 99, "result": []}"#, r#"{"format": 1, "result": []}"#] {
            let (legacy, left) = inherit([FIRST_FORMAT, other]);
            assert!(legacy.results.is_empty() && legacy.incarnations.is_empty());
            assert_eq!(left, [FIRST_FORMAT, other]);
        }
    }
}
