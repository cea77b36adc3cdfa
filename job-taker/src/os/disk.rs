//! File system helpers that several modules share.

use rustix::time::{ClockId, clock_gettime};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tempfile::TempDir;

/// Runs blocking work on another thread. Disks can stall, and the thread that renews the leases must not.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}

/// Replaces a file in one step, durably. Only its owner can read it.
pub fn store(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    file.write_all(bytes)?;
    file.as_file().sync_data()?;
    file.persist(path)?;
    sync_folder(&path.with_file_name("."))
}

/// Makes the names in a folder durable.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem, Unsupported};
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        // Some file systems cannot sync folders. A folder that we cannot read is not one that we created.
        Err(error)
            if matches!(error.kind(), InvalidInput | Unsupported | ReadOnlyFilesystem | PermissionDenied) =>
        {
            Ok(())
        }
        synced => synced,
    }
}

/// Syncs all folders above a file. Any of them may be new, perhaps created by another process.
pub fn sync_ancestors(path: &Path) -> io::Result<()> {
    path.canonicalize()?.ancestors().skip(1).try_for_each(sync_folder)
}

/// A new folder that only this account can enter.
pub fn private_folder(parent: &Path) -> io::Result<TempDir> {
    tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o700)).tempdir_in(parent)
}

/// Creates a folder and those above it, unless they exist. Only this account can enter the new ones.
pub fn make_private(folder: &Path) -> io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Opens or creates a folder's lock file, without locking it.
pub fn open_lock(folder: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(folder.join("lock"))
}

/// The SHA-256 of the bytes in hexadecimal, and their number.
pub fn hash_and_size(bytes: impl Read) -> io::Result<(String, u64)> {
    let mut hash = Sha256::new();
    let size = io::copy(&mut io::BufReader::with_capacity(1 << 18, bytes), &mut hash)?;
    Ok((format!("{:x}", hash.finalize()), size))
}

/// Checks that files can still be written in the folder.
pub fn probe(folder: &Path) -> io::Result<()> {
    tempfile::tempfile_in(folder)?.write_all(b"x")
}

/// Removes a folder, even if a job has taken away the permission to change those inside it.
pub fn remove_tree(folder: &Path) -> io::Result<()> {
    let remove = || {
        std::fs::remove_dir_all(folder)
            .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
    };
    remove().or_else(|error| {
        // Root needs no permission, and must not follow a link that is put in a folder's place.
        if rustix::process::geteuid().is_root() {
            return Err(error);
        }
        let mut pending = vec![folder.to_owned()];
        while let Some(folder) = pending.pop() {
            std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o700))?;
            let entries = std::fs::read_dir(folder)?.flatten();
            pending.extend(
                entries
                    .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                    .map(|entry| entry.path()),
            );
        }
        remove()
    })
}

/// The bytes that a folder takes on its disk. Links are not followed, and a file with several names counts once.
pub fn size_of_tree(folder: &Path) -> u64 {
    let mut linked = std::collections::HashSet::new();
    let entries =
        walkdir::WalkDir::new(folder).follow_root_links(false).same_file_system(true).into_iter().flatten();
    let files = entries.filter_map(|entry| entry.metadata().ok());
    files
        .filter(|file| file.is_dir() || file.nlink() == 1 || linked.insert(file.ino()))
        .map(|file| file.blocks() * 512)
        .sum()
}

/// Whether both paths lead to one file or folder. Their names cannot tell, because of links and bind mounts.
pub fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

/// A link to the file that was opened, wherever its path leads by now.
pub fn link_to_open_file(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Waits for the next tick of the kernel's coarse clock. File times come from it, so a change in the same tick would not show.
pub fn await_tick() {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    for _ in (0..50).take_while(|_| clock_gettime(ClockId::RealtimeCoarse) == now) {
        std::thread::sleep(Duration::from_micros(500));
    }
}

/// The bytes a second at which a small file is written and synced in this folder.
pub fn write_speed(folder: &Path) -> io::Result<f64> {
    // A file system may compress zeros, or leave them out.
    let bytes: Vec<u8> = (0..1u64 << 18)
        .flat_map(|number| xxhash_rust::xxh3::xxh3_64(&number.to_le_bytes()).to_le_bytes())
        .collect();
    let (mut file, began) = (tempfile::tempfile_in(folder)?, std::time::Instant::now());
    file.write_all(&bytes)?;
    file.sync_data()?;
    Ok(bytes.len() as f64 / began.elapsed().as_secs_f64())
}
