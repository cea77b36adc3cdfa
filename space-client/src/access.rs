use crate::{Error, Result};
use space_model::wire::{AccessFile, DEFAULT_SPACE, default_data_folder};
use std::fmt;
use std::path::Path;

/// Where a server is, the token for it, and the space to use.
#[derive(Clone)]
pub struct Access {
    pub(crate) urls: String,
    pub(crate) token: String,
    pub(crate) space: String,
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access").field("urls", &self.urls).field("space", &self.space).finish_non_exhaustive()
    }
}

fn read(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path)
        .map_err(|error| Error::NoServer(format!("cannot read {}: {error}", path.display())))?;
    Ok(space_model::text::decode(&bytes, None).map_err(|error| error.within(path.display()))?.into())
}

impl Access {
    /// The variables that can hold a token or lead to one. No job is given them.
    pub const VARIABLES: [&str; 3] = ["SPACE_URL", "SPACE_TOKEN", "SPACE_ACCESS"];

    /// Several URLs are separated by commas, and tried in turn.
    pub fn new(url: impl Into<String>, token: impl AsRef<str>) -> Self {
        Self { urls: url.into(), token: token.as_ref().trim().into(), space: DEFAULT_SPACE.into() }
    }

    /// Reads an `access.toml`.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // The parser's own message would quote the line, and with it perhaps the token.
        let file: AccessFile = toml::from_str(&read(path)?).map_err(|error| {
            Error::Invalid(format!(
                "{} is not an access file with the keys url and token: {}",
                path.display(),
                error.message()
            ))
        })?;
        Ok(Self::new(file.url, file.token))
    }

    /// Uses a URL, and a file that holds only a token.
    pub fn with_token_file(url: impl Into<String>, path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self::new(url, read(path.as_ref())?))
    }

    /// Looks at `SPACE_URL` with `SPACE_TOKEN`, then `SPACE_ACCESS`, then the access file in the
    /// default data folder.
    pub fn discover() -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let default = default_data_folder(std::env::var_os).map(|folder| folder.join("access.toml"));
        match (variable("SPACE_URL"), variable("SPACE_TOKEN"), variable("SPACE_ACCESS"), default) {
            (Some(url), Some(token), ..) => Ok(Self::new(url, token)),
            (Some(_), None, ..) => Err(Error::Invalid("SPACE_URL is set without SPACE_TOKEN; set both, or neither".into())),
            (None, _, Some(path), _) => Self::from_file(path),
            (None, _, None, Some(path)) if path.exists() => Self::from_file(path),
            _ => Err(Error::NoServer("no server was found: neither SPACE_URL nor SPACE_ACCESS is set, and the default data folder has no access.toml".into())),
        }
    }

    /// Picks a space other than `main`.
    pub fn space(mut self, name: impl Into<String>) -> Self {
        self.space = name.into();
        self
    }
}
