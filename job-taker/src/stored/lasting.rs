//! Finds the folder in which a taker's cache and kept outputs wait for its successor.
//!
//! All that is in it can be fetched or made again, and is checked against its hash before use. So nothing is synced, and a
//! version with another layout only needs another name for the folder.

use super::fingerprint;
use super::site_folder::SiteFolder;
use crate::Site;
use crate::os::disk::{make_private, open_lock, remove_tree};
use crate::os::host;
use crate::site::LastingFolder;
use space_client::Client;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// So many takers of one name can have a folder each on one machine.
const SLOTS: u32 = 64;
/// The folder of a taker that has not been started for this long is removed by the next one on its machine.
const ABANDONED: Duration = Duration::from_secs(30 * 86_400);

/// Keeps other takers out of the folder. When it is dropped, the folder is removed if it holds no file.
pub struct Claim {
    path: PathBuf,
    _lock: File,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let inside = walkdir::WalkDir::new(&self.path).min_depth(2).into_iter();
        if !inside.flatten().any(|entry| entry.file_type().is_file()) {
            remove_tree(&self.path).ok();
        }
    }
}

/// None if another taker has the folder.
fn lock(path: &Path) -> io::Result<Option<File>> {
    let folder = path.symlink_metadata()?;
    if !folder.is_dir() || folder.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("it belongs to somebody else"));
    }
    let lock = open_lock(path)?;
    // Where the file system has no locks, two takers may share the folder. That costs at most downloads.
    Ok((!matches!(lock.try_lock(), Err(TryLockError::WouldBlock))).then_some(lock))
}

fn read_id(path: &Path) -> Option<String> {
    fs::read_to_string(path.join("id")).ok().filter(|id| id.len() == 32)
}

fn claim(path: PathBuf) -> io::Result<Option<(LastingFolder, Claim)>> {
    make_private(&path)?;
    let Some(lock) = lock(&path)? else { return Ok(None) };
    lock.set_modified(SystemTime::now())?;
    let id = match read_id(&path) {
        Some(id) => id,
        None => {
            let id = uuid::Uuid::new_v4().simple().to_string();
            fs::write(path.join("id"), &id).map(|()| id)?
        }
    };
    Ok(Some((LastingFolder { path: path.clone(), id }, Claim { path, _lock: lock })))
}

fn remove_abandoned(work: &Path, prefix: &str) {
    let is_old = |lock: &File| {
        lock.metadata()
            .and_then(|lock| lock.modified())
            .is_ok_and(|used| used.elapsed().is_ok_and(|age| age > ABANDONED))
    };
    for entry in fs::read_dir(work).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())
            && let Ok(Some(lock)) = lock(&entry.path())
            && is_old(&lock)
        {
            remove_tree(&entry.path()).ok();
        }
    }
}

fn claim_own(site: &Site, name: &str, client: &Client) -> io::Result<Option<(LastingFolder, Claim)>> {
    fs::create_dir_all(site.work())?;
    let (work, account) = (site.work().canonicalize()?, rustix::process::geteuid().as_raw());
    // Locks may not work between machines that share a file system.
    let prefix = format!("job-taker-files-{:016x}-", fingerprint(&format!("{} {account}", host::name())));
    let whose = fingerprint(&format!("{name} {}", client.access().identity()));
    let mut slots = (1..=SLOTS).map(|slot| claim(work.join(format!("{prefix}{whose:016x}-{slot}"))));
    let claimed = slots.find_map(Result::transpose).transpose()?;
    remove_abandoned(&work, &prefix);
    Ok(claimed)
}

/// A pilot uses its head node's folder. A taker that gets none works as well, but starts with an empty cache and keeps no
/// outputs. This blocks.
pub fn open(
    site: &Site,
    name: &str,
    client: &Client,
    site_folder: Option<&SiteFolder>,
) -> (Option<LastingFolder>, Option<Claim>) {
    let claimed = match site_folder {
        _ if site.has_no_successor => Ok(None),
        _ if site.pilot_of.is_some() => {
            let shared = site.head_node_paths.lasting.clone();
            return (shared.and_then(|path| Some(LastingFolder { id: read_id(&path)?, path })), None);
        }
        Some(site_folder) => claim(site_folder.folder.join("files")),
        None => claim_own(site, name, client),
    };
    claimed
        .inspect_err(|error| tracing::warn!("the cache will not outlast this taker: {error}"))
        .ok()
        .flatten()
        .unzip()
}
