//! Helpers for network file systems, where each machine caches metadata, write errors arrive late, and file times come from the
//! server's clock. All functions block.

use rustix::fs::{AtFlags, CWD, StatxFlags};
use space_client::shared_folders::is_on_network;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Refreshes a path's cached metadata. NFS can otherwise return a size and times that are a minute old, and keep reporting a name
/// in a folder as missing after it was created.
pub fn refresh(path: &Path) {
    rustix::fs::statx(CWD, path, AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS).ok();
}

/// Whether this is a `.nfs*` name. NFS renames a file that is removed while open, and deletes it shortly after it is closed.
pub fn is_removed_file(name: &OsStr) -> bool {
    let digits = name.as_encoded_bytes().strip_prefix(b".nfs");
    digits.is_some_and(|digits| digits.len() == 24 && digits.iter().all(u8::is_ascii_hexdigit))
}

/// How many seconds the file server's clock is ahead of ours.
pub fn clock_offset(folder: &Path) -> i64 {
    let dated = || tempfile::tempfile_in(folder).and_then(|file| file.metadata()).ok();
    let offset = is_on_network(folder).then(dated).flatten();
    let offset = offset.map_or(0, |file| file.ctime() - jiff::Timestamp::now().as_second());
    // Lustre's times are whole seconds, so a difference of one second means nothing.
    if offset.abs() > 1 { offset } else { 0 }
}
