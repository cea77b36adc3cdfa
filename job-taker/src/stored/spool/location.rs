//! Chooses the folders for a taker's spool.

use crate::{Site, state_folder};
use std::path::PathBuf;

/// The fallback if there is no usable home. Unlike `/tmp`, it is not emptied at boot.
const WITHOUT_HOME: &str = "/var/tmp";

pub struct Location {
    /// Results and outputs are written here first.
    pub unsynced: PathBuf,
    /// Results that have to wait are copied to the first of these that works. If there is none, they are synced in place.
    pub persistent: Vec<PathBuf>,
}

impl Location {
    /// This blocks.
    pub fn of(site: &Site) -> Self {
        let persistent = match site.spool {
            // A head node's work folder has the records of its batch jobs, so it must outlast a reboot anyway.
            None if !site.uses_batch_system() => state_folder()
                .map(|folder| folder.join("job-taker"))
                .into_iter()
                .chain([WITHOUT_HOME.into()])
                .collect(),
            _ => Vec::new(),
        };
        Self { unsynced: site.spool.clone().unwrap_or_else(|| site.work()), persistent }
    }

    pub fn all(&self) -> impl Iterator<Item = &PathBuf> {
        std::iter::once(&self.unsynced).chain(&self.persistent)
    }
}
