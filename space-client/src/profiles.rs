//! Stores a user's access files as named profiles.

use crate::{Access, Error, Result};
use space_model::id::check_plain_name;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

/// The file with the name of the profile in use.
const IN_USE: &str = "in-use";

/// The profiles in `$XDG_CONFIG_HOME/jobspace/profiles`.
#[derive(Debug, Clone)]
pub struct Profiles(PathBuf);

impl Profiles {
    /// The profiles of the user who runs this program.
    pub fn of_user() -> Result<Self> {
        Self::located_by(std::env::var_os)
    }

    pub(crate) fn located_by(variable: impl Fn(&'static str) -> Option<std::ffi::OsString>) -> Result<Self> {
        let folder = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        match folder("XDG_CONFIG_HOME").or_else(|| Some(folder("HOME")?.join(".config"))) {
            Some(config) => Ok(Self(config.join("jobspace/profiles"))),
            None => Err(Error::Invalid("profiles need XDG_CONFIG_HOME or HOME, and neither is set".into())),
        }
    }

    /// The folder that holds the profiles.
    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// The profiles' names, in alphabetical order.
    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut names: Vec<String> = entries
            .filter_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(".toml")?.into()))
            .collect();
        names.sort();
        names
    }

    fn existing(&self, name: &str) -> Result<PathBuf> {
        match self.names() {
            names if names.iter().any(|known| known == name) => Ok(self.0.join(format!("{name}.toml"))),
            names if names.is_empty() => {
                Err(Error::Invalid(format!("there is no profile {name:?}; add it with `space profile add`")))
            }
            names => Err(Error::Invalid(format!(
                "there is no profile {name:?}; the profiles are {}",
                names.join(", ")
            ))),
        }
    }

    /// Reads a profile.
    pub fn get(&self, name: &str) -> Result<Access> {
        Access::from_file(self.existing(name)?)
    }

    fn failure(&self, error: io::Error) -> Error {
        Error::Local(format!("cannot change the profiles in {}: {error}", self.0.display()))
    }

    /// Replaces a file atomically. Only its owner can read it.
    fn write(&self, name: &str, text: &str) -> Result<()> {
        let write = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
            file.write_all(text.as_bytes())?;
            file.as_file().sync_all()?;
            file.persist(self.0.join(name)).map(drop).map_err(|error| error.error)
        };
        write().map_err(|error| self.failure(error))
    }

    /// Saves a profile, replacing any with that name.
    pub fn put(&self, name: &str, access: &Access) -> Result<()> {
        check_plain_name("profile's name", name)?;
        self.write(&format!("{name}.toml"), &access.to_toml()?)
    }

    /// Removes a profile. Its token stays valid.
    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.existing(name)?;
        if self.in_use().as_deref() == Some(name) {
            self.set_in_use(None)?;
        }
        fs::remove_file(path).map_err(|error| self.failure(error))
    }

    /// The default profile, which [`Access::discover`] uses if no environment variable names a server.
    pub fn in_use(&self) -> Option<String> {
        fs::read_to_string(self.0.join(IN_USE))
            .ok()
            .map(|name| name.trim().into())
            .filter(|name: &String| !name.is_empty())
    }

    /// Sets or clears the default profile.
    pub fn set_in_use(&self, name: Option<&str>) -> Result<()> {
        name.map(|name| self.existing(name)).transpose()?;
        self.write(IN_USE, name.unwrap_or_default())
    }
}
