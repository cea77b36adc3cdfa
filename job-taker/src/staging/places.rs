//! Where a job's names lie on this machine.

use crate::Site;
use space_model::id::check_inside;
use space_model::spec::{JobSpec, split_file_system};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

pub struct Places<'a> {
    pub spec: &'a JobSpec,
    /// The job's fresh folder.
    pub folder: &'a Path,
    pub cwd: PathBuf,
    file_systems: BTreeMap<&'a str, PathBuf>,
}

/// A relative path must stay inside the job's folder.
fn below(folder: &Path, path: &Path) -> Result<PathBuf, String> {
    if path.is_relative() && path.components().any(|part| part == std::path::Component::ParentDir) {
        return Err(format!("the path {} leads out of the job's folder", path.display()));
    }
    Ok(folder.join(path).components().collect())
}

impl<'a> Places<'a> {
    pub fn new(site: &Site, spec: &'a JobSpec, folder: &'a Path) -> Result<Self, String> {
        let mut places = Self { spec, folder, cwd: folder.into(), file_systems: BTreeMap::new() };
        for (name, file_system) in &spec.file_systems {
            let well_known = || match name.as_str() {
                "HOME" => std::env::home_dir(),
                "ROOT" => Some("/".into()),
                _ => None,
            };
            let place = site
                .file_systems
                .get(name)
                .cloned()
                .or(file_system.mount_point.clone().map(PathBuf::from))
                .or_else(well_known);
            places.file_systems.insert(name, below(folder, &place.unwrap_or_default())?);
        }
        if let Some(cwd) = &spec.cwd {
            places.cwd = below(folder, Path::new(&places.text(cwd)))?;
        }
        Ok(places)
    }

    /// A text as it is, unless it names a path on one of the job's file systems.
    pub fn text(&self, text: &str) -> OsString {
        let placed = split_file_system(text)
            .and_then(|(name, path)| Some(self.file_systems.get(name)?.join(path.trim_start_matches('/'))));
        placed.map_or_else(|| text.into(), PathBuf::into_os_string)
    }

    pub fn path(&self, text: &str) -> PathBuf {
        let mut path = PathBuf::new();
        for part in self.cwd.join(self.text(text)).components() {
            if part == std::path::Component::ParentDir {
                path.pop();
            } else {
                path.push(part);
            }
        }
        path
    }

    /// The path of a file to stage, which must lie below the working directory or a file system.
    pub fn staged(&self, name: &str) -> Result<PathBuf, String> {
        check_inside(split_file_system(name).map_or(name, |(_, path)| path)).map_err(|error| error.0)?;
        Ok(self.path(name))
    }

    pub fn is_own(&self, path: &Path) -> bool {
        path.starts_with(self.folder)
    }
}
