//! Restricts the files that a job can make the taker read and write, and the rights with which it does so.

use crate::Site;
use crate::os::account::{Account, acting_as};
use crate::os::disk::{link_to_open_file, off_thread};
use crate::site::ProtectedPaths;
use crate::stored::spool::Location;
use rustix::fs::OFlags;
use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

/// Through these, the taker's memory and open files can be reached.
const SYSTEM: [&str; 3] = ["/proc", "/sys", "/dev"];
const HARMLESS: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/shm"];

/// The paths that staging may use. All stored paths have their symbolic links resolved.
pub struct PathPolicy {
    /// The allowed folders. None allows all.
    folders: Option<Vec<PathBuf>>,
    pub protected_paths: ProtectedPaths,
    /// The taker's home folder.
    home: Option<PathBuf>,
}

/// Resolves the symbolic links in as much of a path as exists, including dangling links.
fn real_path(path: &Path) -> PathBuf {
    let mut path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    for _ in 0..40 {
        let known = path.ancestors().find(|known| known.symlink_metadata().is_ok()).unwrap_or(&path);
        let rest = path.strip_prefix(known).unwrap_or(Path::new(""));
        match (known.canonicalize(), known.read_link()) {
            (Ok(real), _) => return real.join(rest).components().collect(),
            (Err(_), Ok(target)) => {
                path = known.with_file_name("").join(target).join(rest).components().collect()
            }
            (Err(_), Err(_)) => break,
        }
    }
    path
}

/// The child of `folder` that `path` passes through, if its name begins with `start`.
fn entry(folder: &Path, path: &Path, start: &str) -> Option<PathBuf> {
    let name = path.strip_prefix(folder).ok()?.iter().next()?;
    name.as_encoded_bytes().starts_with(start.as_bytes()).then(|| folder.join(name))
}

impl PathPolicy {
    /// `secrets` are the files with the taker's token and key. This blocks.
    pub fn new(site: &Site, secrets: Vec<PathBuf>) -> Self {
        let own = [
            std::env::current_exe().ok(),
            space_model::wire::default_data_folder(std::env::var_os),
            space_client::Profiles::of_user().ok().map(|profiles| profiles.folder().into()),
            site.keep_failed.then(|| site.work().join("failed")),
        ];
        let protected =
            secrets.into_iter().chain(own.into_iter().flatten()).chain(site.staging.protected.clone());
        Self {
            folders: site.folders().map(|folders| folders.iter().map(|folder| real_path(folder)).collect()),
            protected_paths: ProtectedPaths {
                protected: protected
                    .chain(site.head_node_paths.protected.clone())
                    .map(|path| real_path(&path))
                    .collect(),
                lasting: site.lasting.as_ref().map(|folder| folder.path.clone()),
                work_folders: Location::of(site)
                    .all()
                    .chain([&site.work()])
                    .chain(&site.head_node_paths.work_folders)
                    .map(|path| real_path(path))
                    .collect(),
            },
            home: std::env::home_dir().map(|home| real_path(&home)),
        }
    }

    pub fn protecting(mut self, folder: &Path) -> Self {
        self.protected_paths.protected.push(folder.into());
        self
    }

    fn is_takers_own(&self, real: &Path) -> bool {
        self.protected_paths.protected.iter().any(|path| real.starts_with(path))
            || SYSTEM.iter().any(|path| real.starts_with(path))
                && !HARMLESS.iter().any(|path| real.starts_with(path))
            || self
                .protected_paths
                .work_folders
                .iter()
                .any(|folder| entry(folder, real, "job-taker-").is_some())
            || self.home.as_ref().is_some_and(|home| self.is_hidden(home, real))
    }

    /// Whether a path is in a dotfile or dot folder of a home. Those hold keys and login scripts. A site can allow one by listing
    /// it.
    fn is_hidden(&self, home: &Path, real: &Path) -> bool {
        let is_listed = |hidden: &PathBuf| {
            self.folders.iter().flatten().any(|folder| folder.starts_with(hidden) && real.starts_with(folder))
        };
        entry(home, real, ".").is_some_and(|hidden| !is_listed(&hidden))
    }
}

/// What staging may do for one job. All methods except `run` block, and are meant to be called inside `run`.
#[derive(Clone)]
pub struct Rights {
    path_policy: Arc<PathPolicy>,
    pub account: Option<Account>,
    /// The job's own folders, which are always allowed.
    folders: Vec<PathBuf>,
}

impl Rights {
    pub fn new(path_policy: Arc<PathPolicy>, account: Option<Account>, folder: &Path) -> Self {
        Self { path_policy, account, folders: vec![folder.into()] }
    }

    pub fn with_folder(mut self, folder: &Path) -> Self {
        self.folders.push(folder.into());
        self
    }

    /// Does work on files as the job's account, on a thread that may block.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let rights = self.clone();
        off_thread(move || acting_as(rights.account.as_ref(), || work(&rights)).flatten()).await
    }

    fn judge(&self, real: &Path, named: &Path) -> io::Result<()> {
        let is_plain = !real.components().any(|part| part == Component::ParentDir);
        let is_within = |folders: &[PathBuf]| folders.iter().any(|folder| real.starts_with(folder));
        let why = match &self.path_policy.folders {
            _ if is_plain && is_within(&self.folders) => return Ok(()),
            _ if self.path_policy.is_takers_own(real) => ", which is the taker's own",
            _ if self
                .account
                .as_ref()
                .is_some_and(|account| self.path_policy.is_hidden(&real_path(&account.home), real)) =>
            {
                ", which is hidden in a home"
            }
            folders if is_plain && folders.as_deref().is_none_or(is_within) => return Ok(()),
            _ => "",
        };
        Err(io::Error::other(format!("this site does not allow staging with {}{why}", named.display())))
    }

    pub fn allow(&self, path: &Path) -> io::Result<()> {
        self.judge(&real_path(path), path)
    }

    /// Opens a regular file, and checks the file that was actually opened, since a running job can change where a path leads.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        self.allow(path)?;
        // Opening a named pipe must not block.
        let file = File::options()
            .read(true)
            .custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32)
            .open(path)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other(format!("{} is not a plain file", path.display())));
        }
        self.judge(&std::fs::read_link(link_to_open_file(&file))?, path).map(|()| file)
    }

    /// Removes a file or a whole folder, unless the policy forbids any part of it.
    pub fn remove(&self, path: &Path) -> io::Result<()> {
        walkdir::WalkDir::new(path).into_iter().try_for_each(|entry| match entry? {
            link if link.path_is_symlink() => Ok(()),
            entry => self.allow(entry.path()),
        })?;
        std::fs::remove_file(path).or_else(|_| std::fs::remove_dir_all(path))
    }
}
