//! Finds this machine's Python interpreters, which are offered as applications such as `python3.11`.

use super::{Application, Site, inherited_env};
use std::ffi::OsStr;
use std::io::Read;
use std::path::{Path, PathBuf};

/// The minor versions that are looked for.
const VERSIONS: std::ops::RangeInclusive<u32> = 10..=20;

/// A version manager leaves a script for each version, also for those that it would refuse to start.
fn is_binary(path: &Path) -> bool {
    let mut magic = [0; 4];
    path.is_file()
        && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"\x7fELF"
}

impl Site {
    /// Adds the interpreters that the site file does not name itself. One beside this program comes first, since a taker that was
    /// installed with pip lies in the environment that was made for its jobs.
    pub(crate) fn add_pythons(&mut self) {
        if self.applications_only {
            return;
        }
        let beside = std::env::current_exe().ok().and_then(|own| Some(own.parent()?.to_owned()));
        let path = inherited_env(self).remove(OsStr::new("PATH")).unwrap_or_default();
        let folders: Vec<PathBuf> = beside
            .into_iter()
            .chain(std::env::split_paths(&path))
            .filter(|folder| folder.is_absolute())
            .collect();
        for name in VERSIONS.map(|minor| format!("python3.{minor}")) {
            let found = folders.iter().map(|folder| folder.join(&name)).find(|path| is_binary(path));
            if let Some(program) = found.and_then(|path| path.into_os_string().into_string().ok()) {
                self.applications.entry(name).or_insert(Application::Program(program));
            }
        }
    }
}
