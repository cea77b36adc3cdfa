//! Gives each job an empty folder with a unique name.
//!
//! On ext4, creating and removing a folder costs a third as much as starting a small program. So a folder that a job leaves empty
//! and unchanged is renamed for the next job, at a tenth of that cost.

use crate::os::account::{Account, make_folder};
use rustix::fs::{Mode, OFlags, RawDir, SeekFrom, Stat};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Spare folders are removed once none has been returned for this long.
const KEPT: Duration = Duration::from_millis(200);

/// What a job could change about an empty folder: mode, owner, group, extended attributes and inode flags.
#[derive(PartialEq)]
struct FolderAttributes(u32, u32, u32, usize, Option<rustix::fs::IFlags>);

pub struct Folder {
    pub path: PathBuf,
    /// While this is open, no other folder can get the inode.
    handle: OwnedFd,
    inode: u64,
    /// False for a mapped account's folder, which is never reused for another job.
    is_reusable: bool,
}

/// What has become of a job's folder.
#[derive(Clone, Copy, PartialEq)]
pub enum FolderState {
    Removed,
    Kept,
    /// It was removed, or another was put in its place.
    Missing,
}

impl Folder {
    fn open(path: &Path, is_reusable: bool) -> io::Result<Self> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let handle = rustix::fs::open(path, flags, Mode::empty())?;
        Ok(Self { path: path.into(), inode: rustix::fs::fstat(&handle)?.st_ino, handle, is_reusable })
    }

    /// None if the path no longer leads to this folder.
    fn stat(&self) -> Option<Stat> {
        rustix::fs::lstat(&self.path).ok().filter(|stat| stat.st_ino == self.inode)
    }

    pub fn is_empty(&self) -> rustix::io::Result<bool> {
        rustix::fs::seek(&self.handle, SeekFrom::Start(0))?;
        let mut buffer = [MaybeUninit::uninit(); 512];
        let mut entries = RawDir::new(&self.handle, &mut buffer);
        while let Some(entry) = entries.next() {
            if !matches!(entry?.file_name().to_bytes(), b"." | b"..") {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The folder's attributes, or None if it is not empty.
    fn attributes(&self, stat: &Stat) -> Option<FolderAttributes> {
        self.is_empty().ok()?.then(|| {
            let attributes = rustix::fs::flistxattr(&self.handle, &mut [0u8; 0][..]).unwrap_or(0);
            let flags = rustix::fs::ioctl_getflags(&self.handle).ok();
            FolderAttributes(stat.st_mode, stat.st_uid, stat.st_gid, attributes, flags)
        })
    }

    /// Like [`Self::keep`], under another name.
    pub fn keep_as(mut self, path: &Path) -> FolderState {
        if self.path != path && self.stat().is_some() {
            std::fs::rename(std::mem::replace(&mut self.path, path.into()), path).ok();
        }
        self.keep()
    }

    /// Leaves the folder in place, even if it is empty, and reports whether it still exists.
    pub fn keep(self) -> FolderState {
        self.stat().map_or(FolderState::Missing, |_| FolderState::Kept)
    }
}

/// A pool of reusable folders with the same mode.
pub struct Folders {
    mode: u32,
    /// The attributes of a newly created folder.
    fresh: Option<FolderAttributes>,
    spare: Vec<Folder>,
    /// When the spare ones are removed.
    pub due: Option<Instant>,
}

impl Folders {
    pub fn with_mode(mode: u32) -> Self {
        Self { mode, fresh: None, spare: Vec::new(), due: None }
    }

    /// Opens an existing folder, such as one that staging has filled.
    pub fn find(path: &Path) -> io::Result<Folder> {
        Folder::open(path, false)
    }

    /// Creates or reuses a folder at `path`, which may exist already. The parent must exist: only the taker gives it the right
    /// mode.
    pub fn provide(&mut self, path: &Path, account: Option<&Account>) -> io::Result<Folder> {
        if account.is_some() {
            return make_folder(path, account).and_then(|()| Self::find(path));
        }
        if let Some(spare) = self.spare.pop() {
            if std::fs::rename(&spare.path, path).is_ok() {
                return Ok(Folder { path: path.into(), ..spare });
            }
            std::fs::remove_dir(spare.path).ok();
        }
        match std::fs::DirBuilder::new().mode(self.mode).create(path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Self::find(path),
            made => {
                let folder = made.and_then(|()| Folder::open(path, true))?;
                self.fresh = self.fresh.take().or_else(|| folder.attributes(&folder.stat()?));
                Ok(folder)
            }
        }
    }

    /// Reuses or removes a finished job's folder, if it is empty. No process may be left in it.
    pub fn take_back(&mut self, folder: Folder) -> FolderState {
        let Some(stat) = folder.stat() else { return FolderState::Missing };
        if !folder.is_reusable || self.fresh.is_none() || folder.attributes(&stat) != self.fresh {
            drop(folder.handle);
            return std::fs::remove_dir(folder.path).map_or(FolderState::Kept, |()| FolderState::Removed);
        }
        self.spare.push(folder);
        self.due = Some(Instant::now() + KEPT);
        FolderState::Removed
    }

    pub fn remove_spares(&mut self, now: Instant) {
        if self.due.take_if(|due| *due <= now).is_some() {
            self.spare.drain(..).for_each(|folder| _ = std::fs::remove_dir(folder.path));
        }
    }
}
