//! Writes files and creates folders so that they survive a crash.

use space_core::error::{Error, Kind, Result};
use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

pub fn failure(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        if is_full(&error) { Kind::Storage } else { Kind::Invalid }
            .because(format!("cannot use {}: {error}", path.display()))
    }
}

/// How many bytes uploads must leave free on a disk of this size, so that large outputs leave the store room for results.
pub fn upload_reserve(size: u64) -> u64 {
    (size / 16).clamp(8 << 20, 256 << 20)
}

/// Syncs a folder, which makes its directory entries durable.
pub fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Syncs everything below a folder. A process that was killed may have left its writes only in the page cache.
pub fn sync_tree(path: &Path) -> io::Result<()> {
    walkdir::WalkDir::new(path).into_iter().try_for_each(|entry| File::open(entry?.path())?.sync_all())
}

/// The free and the total bytes of the file system that holds this path.
pub fn free_space(path: &Path) -> io::Result<(u64, u64)> {
    let space = rustix::fs::statvfs(path)?;
    let free = if rustix::process::geteuid().is_root() { space.f_bfree } else { space.f_bavail };
    Ok(match space.f_blocks {
        // Some file systems report no size.
        0 => (u64::MAX, u64::MAX),
        all => (free.saturating_mul(space.f_frsize), all.saturating_mul(space.f_frsize)),
    })
}

/// Creates a folder that only its owner can enter, and makes its directory entry durable.
///
/// An existing folder is made durable too: a killed process or another thread may have created it without syncing it yet.
pub fn create_folder(path: &Path) -> io::Result<()> {
    static DURABLE: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let durable = || DURABLE.lock().unwrap_or_else(PoisonError::into_inner);
    let path = std::path::absolute(path)?;
    let Some(parent) = path.parent() else { return Ok(()) };
    let owner = path.metadata().ok().filter(fs::Metadata::is_dir).map(|folder| folder.uid());
    match owner {
        Some(owner) if owner != rustix::process::geteuid().as_raw() || durable().contains(&path) => {
            return Ok(());
        }
        Some(_) => {
            // If the parent cannot be opened or synced, as on a read-only mount, we did not create this folder in it.
            let is_foreign = |error: &io::Error| {
                matches!(
                    error.kind(),
                    io::ErrorKind::PermissionDenied
                        | io::ErrorKind::InvalidInput
                        | io::ErrorKind::ReadOnlyFilesystem
                        | io::ErrorKind::Unsupported
                )
            };
            create_folder(parent)?;
            sync_folder(parent).or_else(|error| if is_foreign(&error) { Ok(()) } else { Err(error) })?;
        }
        None => {
            durable().remove(&path);
            create_folder(parent)?;
            DirBuilder::new().mode(0o700).recursive(true).create(&path)?;
            sync_folder(parent)?;
        }
    }
    durable().insert(path);
    Ok(())
}

pub fn read(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(failure(path)),
    }
}

/// Replaces a file atomically. Only its owner can read it.
pub fn write(path: &Path, text: &str) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        sync_folder(folder)
    };
    write().map_err(failure(path))
}
