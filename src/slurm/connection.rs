//! Finds the server for the front's commands.

use super::job::JobFolder;
use crate::failure::{Result, usage};
use serde::{Deserialize, Serialize};
use space_client::{Access, Client};
use std::path::PathBuf;
use std::time::Duration;

/// Clients give a command about this long before they give up on it.
const PATIENCE: Duration = Duration::from_secs(55);

/// Tells the commands inside a job which space it belongs to. It holds no credential.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    space: String,
    access_file: Option<PathBuf>,
}

impl Origin {
    pub fn of(access: &Access) -> Self {
        let access_file = access.secret_files().into_iter().next().filter(|path| path.to_str().is_some());
        Self { space: access.identity(), access_file }
    }
}

/// Inside a job, this is never another space than the job's own, where its ids would mean other jobs.
pub fn access() -> Result<Access> {
    let installed = super::install::folders_at_installation();
    let discovered =
        Access::discover_in(|name| std::env::var_os(name).or(installed.get(name).map(Into::into)));
    let Some(folder) = JobFolder::of_this_job() else { return Ok(discovered?) };
    let origin = folder.allocation()?.origin;
    let found =
        discovered.into_iter().chain(origin.access_file.and_then(|file| Access::from_file(file).ok()));
    match found.into_iter().find(|access| access.identity() == origin.space) {
        Some(access) => Ok(access),
        None => usage!(
            "a job gets no credentials, and this one finds none for its server; submit it with an access file that its node can read"
        ),
    }
}

pub fn client_for(access: Access) -> Result<Client> {
    Ok(Client::new(access)?.with_patience(PATIENCE))
}

pub fn client() -> Result<Client> {
    client_for(access()?)
}
