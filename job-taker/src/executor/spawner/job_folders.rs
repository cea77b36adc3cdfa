//! The two folders of a running job: the one that it works in, and its `TMPDIR`.

use super::folders::{Folder, FolderState, Folders};
use crate::error::Context;
use crate::executor::messages::Launch;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

pub struct JobFolders {
    pub work: Folder,
    pub temporary: Option<Folder>,
}

pub struct Pools {
    work: Folders,
    temporary: Folders,
    scratch: PathBuf,
}

impl Pools {
    pub fn new(scratch: PathBuf) -> Self {
        Self { work: Folders::with_mode(0o777), temporary: Folders::with_mode(0o700), scratch }
    }

    pub fn provide(&mut self, launch: &Launch) -> io::Result<JobFolders> {
        let (path, account) = (Path::new(&launch.folder), launch.account.as_ref());
        let work = match launch.has_inputs {
            true => {
                Folders::find(path).context(|error| format!("its folder with its inputs is gone: {error}"))?
            }
            false => (self.work.provide(path, account))
                .context(|error| format!("its folder {} cannot be created: {error}", path.display()))?,
        };
        let temporary = launch.temporary.as_ref().map(|name| {
            let path = self.scratch.join(name);
            (self.temporary.provide(&path, account))
                .context(|error| format!("its TMPDIR {} cannot be created: {error}", path.display()))
        });
        Ok(JobFolders { work, temporary: temporary.transpose()? })
    }

    /// Releases a finished job's folders. Most small jobs leave both empty, and then the taker need not touch the disk at all.
    /// The second value is true if the taker must still remove the `TMPDIR`.
    pub fn take_back(&mut self, launch: &Launch, folders: JobFolders) -> (FolderState, bool) {
        let work = if launch.keep_folder { folders.work.keep() } else { self.work.take_back(folders.work) };
        let temporary = folders.temporary.map(|folder| self.temporary.take_back(folder));
        // `Missing` counts too, since a job may remove its TMPDIR and create it again.
        (work, temporary.is_some_and(|left| left != FolderState::Removed))
    }

    pub fn due(&self) -> Option<Instant> {
        self.work.due.into_iter().chain(self.temporary.due).min()
    }

    pub fn remove_spares(&mut self, now: Instant) {
        self.work.remove_spares(now);
        self.temporary.remove_spares(now);
    }
}
