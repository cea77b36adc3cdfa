//! Finds the folder where the user's programs keep their state.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// `XDG_STATE_HOME`, or else `~/.local/state`.
pub fn state_folder() -> Option<PathBuf> {
    let folder = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    // Under sudo, HOME can be another user's, who could not use a .local that root has made.
    let is_own =
        |home: &PathBuf| home.metadata().is_ok_and(|home| home.uid() == rustix::process::geteuid().as_raw());
    folder("XDG_STATE_HOME").or_else(|| Some(folder("HOME").filter(is_own)?.join(".local/state")))
}
