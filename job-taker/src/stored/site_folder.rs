//! The folder for a taker's state that must survive a restart: its batch jobs and its relay's key.

use super::heartbeat::{Heartbeat, InUse};
use super::{Stamp, fingerprint};
use crate::Site;
use crate::error::Context;
use crate::os::disk::{open_lock, store, sync_ancestors};
use space_client::Client;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// The format version of the folder's layout and the relay's files. The records of batch jobs have their own.
const FORMAT: u32 = 1;

pub struct SiteFolder {
    pub folder: PathBuf,
    _lock: File,
    _heartbeat: Heartbeat,
}

fn stamp(folder: &Path) -> io::Result<()> {
    let file = folder.join("format");
    let text = match fs::read_to_string(&file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return sync_ancestors(folder).and_then(|()| store(&file, format!("{FORMAT}\n").as_bytes()));
        }
        read => read?,
    };
    let damaged = |_| io::Error::other(format!("{} holds no number", file.display()));
    Stamp { format: text.trim().parse().map_err(damaged)? }.check(folder.display(), FORMAT)
}

impl SiteFolder {
    /// Opens and locks the folder. A taker with the same name, space and work folder gets the same one. This blocks.
    pub fn open(site: &Site, name: &str, client: &Client) -> io::Result<Self> {
        let (work, space) = (site.work(), client.access().identity());
        let open = || {
            fs::create_dir_all(&work)?;
            let whose = fingerprint(&format!("{name} {space} {}", rustix::process::geteuid().as_raw()));
            let folder = work.canonicalize()?.join(format!("job-taker-site-{whose:016x}"));
            fs::create_dir_all(&folder)?;
            if folder.symlink_metadata()?.uid() != rustix::process::geteuid().as_raw() {
                return Err(io::Error::other(format!("{} belongs to somebody else", folder.display())));
            }
            stamp(&folder)?;
            // Mapped accounts must be able to traverse it to reach their jobs' folders.
            fs::set_permissions(
                &folder,
                PermissionsExt::from_mode(if site.accounts.is_some() { 0o711 } else { 0o700 }),
            )?;
            Ok((open_lock(&folder)?, folder))
        };
        let (lock, folder) = open().context(|error| {
            format!("cannot use the work folder {}: {error}; choose another with --work", work.display())
        })?;
        let taken = |place: &str| {
            io::Error::other(format!(
                "another taker named {name} uses {}{place}; stop it, or choose another --name",
                work.display()
            ))
        };
        let is_locked = match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(taken("")),
            locked => locked.is_ok(),
        };
        let _heartbeat =
            Heartbeat::start(&folder, is_locked).map_err(|InUse { host }| taken(&format!(" on {host}")))?;
        Ok(Self { folder, _lock: lock, _heartbeat })
    }
}
