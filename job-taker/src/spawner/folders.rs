//! Gives each job an empty folder under a name of its own.
//!
//! Making and removing a folder costs ext4 a third of what starting a small program does. So one
//! that a job has left exactly as it got it is renamed for the next, which costs a tenth of that.

use rustix::fs::{Dir, Mode, OFlags};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Spare folders are removed once none has been returned for this long.
const KEPT: Duration = Duration::from_millis(200);

/// All that a job could have changed about an empty folder.
#[derive(PartialEq)]
struct Traits(u32, u32, u32, usize, Option<rustix::fs::IFlags>);

/// None unless it is an empty folder.
fn traits(path: &Path) -> Option<Traits> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder: OwnedFd = rustix::fs::open(path, flags, Mode::empty()).ok()?;
    let stat = rustix::fs::fstat(&folder).ok()?;
    let attributes = rustix::fs::flistxattr(&folder, &mut [0u8; 0][..]).unwrap_or(0);
    let traits =
        Traits(stat.st_mode, stat.st_uid, stat.st_gid, attributes, rustix::fs::ioctl_getflags(&folder).ok());
    Dir::new(folder)
        .ok()?
        .all(|entry| entry.is_ok_and(|entry| matches!(entry.file_name().to_bytes(), b"." | b"..")))
        .then_some(traits)
}

#[derive(Default)]
pub struct Folders {
    /// Those of a folder that was just made.
    fresh: Option<Traits>,
    spare: Vec<PathBuf>,
    /// When the spare ones are removed.
    pub due: Option<Instant>,
}

impl Folders {
    /// The folder may exist already, with the job's inputs.
    pub fn provide(&mut self, folder: &Path) -> io::Result<()> {
        if self.spare.last().is_some_and(|spare| std::fs::rename(spare, folder).is_ok()) {
            self.spare.pop();
        } else if self.fresh.is_none() && !folder.exists() {
            std::fs::create_dir_all(folder)?;
            self.fresh = traits(folder);
        } else {
            std::fs::create_dir_all(folder)?;
        }
        Ok(())
    }

    /// Takes back a folder in which no process is left, unless something is in it.
    pub fn take_back(&mut self, folder: &Path, now: Instant) -> bool {
        if self.fresh.is_none() || traits(folder) != self.fresh {
            return std::fs::remove_dir(folder).is_ok();
        }
        self.spare.push(folder.into());
        self.due = Some(now + KEPT);
        true
    }

    pub fn tidy(&mut self, now: Instant) {
        if self.due.take_if(|due| *due <= now).is_some() {
            self.spare.drain(..).for_each(|folder| _ = std::fs::remove_dir(folder));
        }
    }
}
