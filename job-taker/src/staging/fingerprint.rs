//! Checks that this machine, or its compute nodes, see the folders that a job shares with its submitter.

use crate::os::host;
use space_client::shared_folders::{is_on_network, sees};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Whether the compute nodes probably see `folder`: it is on a network file system, or on the same device as `work`. This blocks.
pub fn is_shared_like(folder: &Path, work: &Path) -> bool {
    let device = |path: &Path| path.metadata().ok().map(|metadata| metadata.dev());
    is_on_network(folder) || device(folder) == device(work)
}

/// Refuses a job that would not find one of its folders on this machine. This blocks.
pub fn check_all(folders: &space_model::spec::SharedFolders) -> io::Result<()> {
    match folders.iter().find(|(path, fingerprint)| !sees(path, fingerprint)) {
        Some((path, _)) => Err(io::Error::other(format!(
            "{} does not see the submitter's folder {path}, or its file .jobspace-folder was removed",
            host::name()
        ))),
        None => Ok(()),
    }
}
