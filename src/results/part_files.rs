//! Creates the temporary files that downloads are written to, and removes them if a signal ends the command.

use crate::failure::{Exit, Result};
use crate::signals;
use futures_util::StreamExt;
use rustix::process::Signal;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use tempfile::NamedTempFile;

/// The files that may still be under their temporary names.
static PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

pub fn create_part_file(folder: &Path, mode: u32) -> io::Result<NamedTempFile> {
    let mut paths = PATHS.lock().unwrap_or_else(PoisonError::into_inner);
    paths.retain(|path| path.exists());
    let file = tempfile::Builder::new()
        .prefix(".part-")
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(folder)?;
    paths.push(file.path().to_path_buf());
    Ok(file)
}

/// For a command that has no other use for signals. They still end it at once, and in the usual way.
pub fn remove_part_files_at_signal() -> Result {
    let mut arrivals = signals::listen_unless_ignored(vec![Signal::INT, Signal::TERM, Signal::HUP])?;
    tokio::spawn(async move {
        if let Some(signal) = arrivals.next().await {
            remove_part_files();
            signals::die_of(signal.as_raw());
            std::process::exit(Exit::Interrupted as i32);
        }
    });
    Ok(())
}

/// For a process that is about to exit. The lock is never released, so that no further file is created.
pub fn remove_part_files() {
    let paths = PATHS.lock().unwrap_or_else(PoisonError::into_inner);
    for path in paths.iter() {
        fs::remove_file(path).ok();
    }
    std::mem::forget(paths);
}
