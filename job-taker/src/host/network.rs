//! What differs on a file system that several machines share: each caches what it knows of a file, errors in
//! writing come late, and times are from another clock. All of this blocks.

use rustix::fs::{AtFlags, CWD, StatxFlags};
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The types of NFS, Lustre, GPFS, BeeGFS, Ceph, PanFS, AFS, CIFS and SMB2.
const TYPES: [u32; 9] = [
    0x6969,
    0x0BD0_0BD0,
    0x4750_4653,
    0x1983_0326,
    0x00C3_6400,
    0xAAD7_AAEA,
    0x5346_414F,
    0xFF53_4D42,
    0xFE53_4D42,
];

pub fn is_on_network(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|system| TYPES.contains(&(system.f_type as u32)))
}

/// Asks the file server anew. NFS otherwise gives a size and times that can be a minute old, and for a
/// folder goes on denying the names that it has once missed.
pub fn refresh(path: &Path) {
    rustix::fs::statx(CWD, path, AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS).ok();
}

/// NFS keeps a file that was removed while it was open under such a name, for a moment after it is closed.
pub fn is_removed_file(name: &OsStr) -> bool {
    let digits = name.as_encoded_bytes().strip_prefix(b".nfs");
    digits.is_some_and(|digits| digits.len() == 24 && digits.iter().all(u8::is_ascii_hexdigit))
}

/// How many seconds the clock that dates the files in a folder is ahead of ours.
pub fn clock_offset(folder: &Path) -> i64 {
    let dated = || tempfile::tempfile_in(folder).and_then(|file| file.metadata()).ok();
    let offset = is_on_network(folder).then(dated).flatten();
    let offset = offset.map_or(0, |file| file.ctime() - jiff::Timestamp::now().as_second());
    // Lustre counts whole seconds, so one says nothing.
    if offset.abs() > 1 { offset } else { 0 }
}
