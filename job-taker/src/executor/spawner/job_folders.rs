//! The two folders of a running job: the one that it works in, and its `TMPDIR`.

use super::folders::{Folder, FolderState, Folders};
use crate::error::Context;
use crate::executor::messages::Launch;
use crate::os::disk::remove_tree;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// A worker keeps its `TMPDIR` for all its calls, and its work folder until a call leaves something in it.
#[derive(Default)]
pub struct JobFolders {
    work: Option<Folder>,
    pub temporary: Option<Folder>,
}

/// Whether a call needs the folder at the very path that the taker has chosen.
fn needs_own_folder(launch: &Launch) -> bool {
    launch.keep_folder || launch.cwd != launch.folder && Path::new(&launch.cwd).starts_with(&launch.folder)
}

impl JobFolders {
    /// The work folder and the working directory.
    pub fn places<'a>(&'a self, launch: &'a Launch) -> (&'a Path, &'a Path) {
        let work = self.work.as_ref().map_or(Path::new(&launch.folder), |work| &work.path);
        (work, if launch.cwd == launch.folder { work } else { Path::new(&launch.cwd) })
    }

    /// Gives the work folder to the call that has ended, unless that has no use for it.
    pub fn end_call(&mut self, launch: &Launch) -> FolderState {
        let left = self.work.take_if(|work| needs_own_folder(launch) || work.is_empty() != Ok(true));
        left.map_or(FolderState::Removed, |work| work.keep_as(Path::new(&launch.folder)))
    }

    /// Removes the folders of a worker that has ended.
    pub fn remove(self) {
        self.work.iter().chain(&self.temporary).for_each(|folder| _ = remove_tree(&folder.path));
    }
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

    fn provide_work(&mut self, launch: &Launch) -> io::Result<Folder> {
        let path = Path::new(&launch.folder);
        match launch.has_inputs {
            true => {
                Folders::find(path).context(|error| format!("its folder with its inputs is gone: {error}"))
            }
            false => (self.work.provide(path, launch.account.as_ref()))
                .context(|error| format!("its folder {} cannot be created: {error}", path.display())),
        }
    }

    pub fn provide(&mut self, launch: &Launch) -> io::Result<JobFolders> {
        let work = Some(self.provide_work(launch)?);
        let temporary = launch.temporary.as_ref().map(|name| {
            let path = self.scratch.join(name);
            (self.temporary.provide(&path, launch.account.as_ref()))
                .context(|error| format!("its TMPDIR {} cannot be created: {error}", path.display()))
        });
        Ok(JobFolders { work, temporary: temporary.transpose()? })
    }

    /// Gives an idle worker an empty work folder for its next call.
    pub fn renew(&mut self, launch: &Launch, folders: &mut JobFolders) -> io::Result<()> {
        let unfit = folders.work.take_if(|work| needs_own_folder(launch) || work.is_empty() != Ok(true));
        unfit.map(|work| remove_tree(&work.path));
        if folders.work.is_none() {
            folders.work = Some(self.provide_work(launch)?);
        }
        Ok(())
    }

    /// Releases a finished job's folders. Most small jobs leave both empty, and then the taker need not touch the disk at all.
    /// The second value is true if the taker must still remove the `TMPDIR`.
    pub fn take_back(&mut self, launch: &Launch, folders: JobFolders) -> (FolderState, bool) {
        let work =
            folders.work.map(|work| if launch.keep_folder { work.keep() } else { self.work.take_back(work) });
        let temporary = folders.temporary.map(|folder| self.temporary.take_back(folder));
        // `Missing` counts too, since a job may remove its TMPDIR and create it again.
        (work.unwrap_or(FolderState::Removed), temporary.is_some_and(|left| left != FolderState::Removed))
    }

    pub fn due(&self) -> Option<Instant> {
        self.work.due.into_iter().chain(self.temporary.due).min()
    }

    pub fn remove_spares(&mut self, now: Instant) {
        self.work.remove_spares(now);
        self.temporary.remove_spares(now);
    }
}
