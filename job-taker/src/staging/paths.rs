//! Resolves the file names in a job's description to paths on this machine, and holds the rights for accessing them.

use super::Rights;
use crate::Site;
use space_model::Invalid;
use space_model::id::check_inside;
use space_model::job::file_name;
use space_model::spec::{JobSpec, Output, split_file_system};
use space_model::wire::Assignment;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

pub struct JobPaths<'a> {
    pub job: &'a Assignment,
    pub spec: &'a JobSpec,
    pub rights: Rights,
    /// The job's fresh folder.
    pub folder: &'a Path,
    pub cwd: PathBuf,
    file_systems: BTreeMap<&'a str, PathBuf>,
    /// The copies of cached files in its folder that the next job can have.
    pub(super) copies: std::sync::Mutex<Vec<super::spares::Copy>>,
}

/// A relative path must stay inside the job's folder.
fn below(folder: &Path, path: &Path) -> Result<PathBuf, Invalid> {
    if path.is_relative() && path.components().any(|part| part == std::path::Component::ParentDir) {
        return Err(Invalid(format!("the path {} leads out of the job's folder", path.display())));
    }
    Ok(plain(&folder.join(path)))
}

/// The name of the `TMPDIR` of the job with this folder.
pub fn temporary_name(folder: &Path) -> OsString {
    [folder.file_name().unwrap_or_default(), "tmp".as_ref()].join(".".as_ref())
}

/// Removes `.` and `..` from a path, without following links.
fn plain(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        if part == std::path::Component::ParentDir {
            plain.pop();
        } else {
            plain.push(part);
        }
    }
    plain
}

impl<'a> JobPaths<'a> {
    pub fn new(site: &Site, rights: Rights, job: &'a Assignment, folder: &'a Path) -> Result<Self, Invalid> {
        let (spec, account) = (&job.spec, rights.account.clone());
        let mut paths = Self {
            job,
            spec,
            rights,
            folder,
            cwd: folder.into(),
            file_systems: BTreeMap::new(),
            copies: Default::default(),
        };
        for (name, file_system) in &spec.files.file_systems {
            let well_known = || match name.as_str() {
                "HOME" => {
                    account.as_ref().map_or_else(std::env::home_dir, |account| Some(account.home.clone()))
                }
                "ROOT" => Some("/".into()),
                _ => None,
            };
            let place = site
                .file_systems
                .get(name)
                .cloned()
                .or(file_system.mount_point.clone().map(PathBuf::from))
                .or_else(well_known);
            paths.file_systems.insert(name, below(folder, &place.unwrap_or_default())?);
        }
        if let Some(cwd) = &spec.command.cwd {
            paths.cwd = below(folder, Path::new(&paths.text(cwd)))?;
        }
        Ok(paths)
    }

    /// Expands a reference to one of the job's file systems into a path. Any other text stays as it is.
    pub fn text(&self, text: &str) -> OsString {
        let placed = split_file_system(text).and_then(|(name, path)| {
            Some(self.file_systems.get(name)?.join(file_name::decode(path.trim_start_matches('/'))))
        });
        placed.map_or_else(|| file_name::decode(text), PathBuf::into_os_string)
    }

    pub fn path(&self, text: &str) -> PathBuf {
        plain(&self.cwd.join(self.text(text)))
    }

    /// The path of a file to stage, which must lie below the working directory or a file system.
    pub fn staged(&self, name: &str) -> Result<PathBuf, Invalid> {
        check_inside(split_file_system(name).map_or(name, |(_, path)| path))?;
        Ok(self.path(name))
    }

    pub async fn allow(&self, path: &Path) -> io::Result<()> {
        let path = path.to_owned();
        self.rights.run(move |rights| rights.allow(&path)).await
    }

    pub async fn open(&self, path: &Path) -> io::Result<std::fs::File> {
        let path = path.to_owned();
        self.rights.run(move |rights| rights.open(&path)).await
    }

    /// Whether the program must write this output anew, in a shared folder that may have an old copy. Literal outputs are exempt:
    /// they come from JSDL, which may name a file only to have it moved.
    pub fn must_be_rewritten(&self, output: &Output) -> bool {
        self.spec.has_program() && !output.literal && !self.is_own(&self.cwd)
    }

    pub fn is_own(&self, path: &Path) -> bool {
        path.starts_with(self.folder)
    }
}
