//! Shared folders, which are the submitter's folders that a job uses in place, without staging.

use super::JobSpec;
use crate::{Invalid, invalid, limits, text::excerpt};
use std::collections::BTreeMap;

/// Maps absolute paths to fingerprints. A fingerprint identifies one folder: even a copy at the same path has another.
pub type SharedFolders = BTreeMap<String, String>;

const PATH_BYTES: usize = 4096;
const FINGERPRINT_BYTES: usize = 64;

fn check_path(path: &str) -> Result<(), Invalid> {
    if !path.starts_with('/') || path.len() > PATH_BYTES || path.contains('\0') {
        invalid!("{:?} cannot name a shared folder or an environment; give its absolute path", excerpt(path));
    }
    Ok(())
}

#[doc(hidden)]
pub fn check_shared_folders(folders: &SharedFolders) -> Result<(), Invalid> {
    if folders.len() > limits::SHARED_FOLDERS {
        invalid!("a job has at most {} shared folders", limits::SHARED_FOLDERS);
    } else if folders.values().any(|fingerprint| fingerprint.len() > FINGERPRINT_BYTES) {
        invalid!("a shared folder's fingerprint has at most {FINGERPRINT_BYTES} bytes");
    }
    folders.keys().try_for_each(|path| check_path(path))
}

impl JobSpec {
    pub(super) fn check_folders(&self) -> Result<(), Invalid> {
        check_shared_folders(&self.requires.shared_folders)?;
        if let Some(path) = self.command.activate.iter().find(|path| path.contains(':')) {
            invalid!("the environment {} cannot be put on PATH, since its path has a colon", excerpt(path));
        }
        self.command.activate.iter().try_for_each(|path| check_path(path))
    }
}
