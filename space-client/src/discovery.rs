//! Finds the server from the environment, the user's profiles and the default data folder.

use crate::access::variable;
use crate::{Access, Error, Profiles, Result};
use space_model::wire::default_data_folder;

impl Access {
    /// Looks at `SPACE_URL` with `SPACE_TOKEN`, then `SPACE_ACCESS`, then `SPACE_PROFILE`, then the
    /// profile in use, then the access file in the default data folder.
    pub fn discover() -> Result<Self> {
        Self::discover_in(std::env::var_os)
    }

    /// `folders` gives the values of `HOME` and the `XDG_*` variables.
    #[doc(hidden)]
    pub fn discover_in(folders: impl Fn(&'static str) -> Option<std::ffi::OsString>) -> Result<Self> {
        let default = default_data_folder(&folders).map(|folder| folder.join("access.toml"));
        let profiles = Profiles::located_by(&folders);
        let profile = variable("SPACE_PROFILE").or_else(|| profiles.as_ref().ok()?.in_use());
        let access = match (variable("SPACE_URL"), variable("SPACE_TOKEN"), variable("SPACE_ACCESS"), profile, default) {
            (Some(url), Some(token), ..) => Ok(Self::new(url, token)),
            (Some(_), None, ..) => Err(Error::Invalid("SPACE_URL is set without SPACE_TOKEN; set both, or neither".into())),
            (None, _, Some(path), ..) => Self::from_file(path),
            (None, _, None, Some(profile), _) => profiles?.get(&profile),
            (None, _, None, None, Some(path)) if path.exists() => Self::from_file(path),
            _ => Err(Error::NoServer("no server was found: neither SPACE_URL nor SPACE_ACCESS is set, no profile is in use, and the default data folder has no access.toml".into())),
        };
        access.map(Self::with_trust_from_environment)
    }
}
