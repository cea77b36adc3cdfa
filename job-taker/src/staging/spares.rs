//! Passes the copy of a large input on from one job to the next, on file systems that cannot clone files. A job so gets a
//! file of its own without a byte being copied. The copy is verified each time, and the cached original is never handed out.

use super::Cached;
use std::collections::VecDeque;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// Copying a smaller file costs less than keeping track of it.
const LEAST_BYTES: u64 = 4 << 20;
const MOST_SPARES: usize = 256;

/// A copy of a cached file, in a job's folder or waiting for the next job.
pub struct Copy {
    of: Weak<Cached>,
    path: PathBuf,
    /// Its inode, owner, group and size.
    identity: (u64, u32, u32, u64),
}

/// None unless it is a plain file with a single name, so that nobody else can reach it.
fn identity(path: &Path) -> Option<(u64, u32, u32, u64)> {
    let file = path.symlink_metadata().ok().filter(|file| file.is_file() && file.nlink() == 1)?;
    Some((file.ino(), file.uid(), file.gid(), file.len()))
}

impl Copy {
    /// None if the copy is not worth passing on. This blocks.
    pub fn new(of: &Arc<Cached>, path: &Path) -> Option<Self> {
        of.size.get().filter(|size| **size >= LEAST_BYTES && !of.is_cloned())?;
        Some(Self { of: Arc::downgrade(of), path: path.into(), identity: identity(path)? })
    }
}

/// The copies that no job has, the oldest first. All methods block.
pub struct Spares {
    folder: PathBuf,
    copies: Mutex<VecDeque<Copy>>,
}

impl Spares {
    pub fn within(root: &Path) -> Self {
        Self { folder: root.into(), copies: Mutex::default() }
    }

    fn copies(&self) -> MutexGuard<'_, VecDeque<Copy>> {
        self.copies.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Moves a spare copy of a file to `path`. Returns false if there is none that is unchanged.
    pub fn hand_out(&self, of: &Arc<Cached>, path: &Path, mode: u32) -> bool {
        let mut copies = self.copies();
        let position = copies.iter().position(|copy| copy.of.as_ptr() == Arc::as_ptr(of));
        let Some(spare) = position.and_then(|position| copies.remove(position)) else { return false };
        drop(copies);
        let is_moved = File::open(&spare.path).is_ok_and(|file| of.equals(&file))
            && fs::set_permissions(&spare.path, Permissions::from_mode(mode & 0o777)).is_ok()
            && fs::create_dir_all(path.with_file_name("")).is_ok()
            && fs::rename(&spare.path, path).is_ok();
        if !is_moved {
            fs::remove_file(&spare.path).ok();
        }
        is_moved
    }

    /// Takes the copies out of the folder of a job that has ended.
    pub fn take_back(&self, copies: Vec<Copy>, job_folder: &Path) {
        for copy in copies {
            // The job may have put a link in the place of a folder on the way.
            let is_inside = copy.path.canonicalize().is_ok_and(|real| real.starts_with(job_folder));
            let path = self.folder.join(format!("spare-{}", uuid::Uuid::new_v4().simple()));
            if is_inside
                && identity(&copy.path) == Some(copy.identity)
                && fs::rename(&copy.path, &path).is_ok()
            {
                self.copies().push_back(Copy { path, ..copy });
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.copies().is_empty()
    }

    /// Removes the copies of files that have left the cache, and the oldest ones beyond this size.
    pub fn trim(&self, most_bytes: u64) {
        let (mut copies, mut bytes) = (self.copies(), 0);
        let (mut kept, mut removed) = (VecDeque::new(), Vec::new());
        for copy in copies.drain(..).rev() {
            if copy.of.strong_count() > 0 && kept.len() < MOST_SPARES && bytes + copy.identity.3 <= most_bytes
            {
                bytes += copy.identity.3;
                kept.push_front(copy);
            } else {
                removed.push(copy.path);
            }
        }
        *copies = kept;
        drop(copies);
        removed.iter().for_each(|path| _ = fs::remove_file(path));
    }
}
