//! Checks whether two processes, perhaps on different machines, see the same folder. Equal paths or contents do not prove that.
//!
//! A fingerprint is a hash of facts that only a process which sees the folder can know. A taker only reports whether it computes
//! the same hash, so it reveals nothing about its files.

use rustix::fs::OFlags;
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

/// A file with a random id. It is never removed, so that a folder keeps its fingerprint.
pub const MARKER: &str = ".jobspace-folder";

/// The types of NFS, Lustre, GPFS, BeeGFS, Ceph, PanFS, AFS, CIFS and SMB2.
const NETWORK_TYPES: [u32; 9] = [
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

/// Whether the path is on a network file system. This blocks.
pub fn is_on_network(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|system| NETWORK_TYPES.contains(&(system.f_type as u32)))
}

fn hash(folder: &Path, facts: String) -> String {
    let digest = Sha256::new().chain_update(folder.as_os_str().as_encoded_bytes()).chain_update([0]);
    // Use only half of the hash, since the server treats any 64 hexadecimal digits as the name of a stored file.
    format!("{:x}", digest.chain_update(facts).finalize())[..32].into()
}

/// Hashes the marker's id and inode. The inode tells a folder from a copy of it.
fn by_marker(folder: &Path) -> io::Result<String> {
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::NOFOLLOW;
    let file = File::options().read(true).custom_flags(flags.bits() as i32).open(folder.join(MARKER))?;
    let (metadata, mut word) = (file.metadata()?, String::new());
    if !metadata.is_file() || file.take(64).read_to_string(&mut word)? < 32 {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(hash(folder, format!("marker {} {word}", metadata.ino())))
}

/// The fallback for a read-only folder. Machines cloned from one image have the same inodes and times, so for a local disk the
/// host name is hashed too.
fn by_inode(folder: &Path) -> io::Result<String> {
    let metadata = folder.join(".").metadata()?;
    let is_local = !is_on_network(folder);
    let born = metadata
        .created()
        .ok()
        .filter(|_| is_local)
        .and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    let time = born.map_or((metadata.ctime(), metadata.ctime_nsec()), |born| {
        (born.as_secs() as i64, born.subsec_nanos().into())
    });
    let host = if is_local {
        rustix::system::uname().nodename().to_string_lossy().into_owned()
    } else {
        String::new()
    };
    Ok(hash(folder, format!("inode {} {} {} {host}", metadata.ino(), time.0, time.1)))
}

fn mark(folder: &Path) -> io::Result<()> {
    let mut file = tempfile::Builder::new().prefix(MARKER).tempfile_in(folder)?;
    writeln!(file, "{}", uuid::Uuid::new_v4())?;
    file.as_file().set_permissions(std::fs::Permissions::from_mode(0o644))?;
    file.as_file().sync_all()?;
    Ok(file.persist_noclobber(folder.join(MARKER)).map(drop)?)
}

/// The fingerprint of the folder at this absolute path, for a job's `shared_folders`. The first call leaves
/// the file `.jobspace-folder` there, if it can. This blocks.
pub fn fingerprint(folder: &Path) -> io::Result<String> {
    by_marker(folder)
        .or_else(|_| {
            // This fails harmlessly if another submission has just created the marker.
            mark(folder).ok();
            by_marker(folder)
        })
        .or_else(|_| by_inode(folder))
}

/// Whether the folder at this path has this fingerprint. This blocks.
pub fn sees(folder: &str, fingerprint: &str) -> bool {
    [by_marker, by_inode].iter().any(|way| way(folder.as_ref()).is_ok_and(|found| found == fingerprint))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_folder_at_the_same_path_is_not_seen() {
        let root = tempfile::tempdir().unwrap();
        let [folder, moved] = ["a", "b"].map(|name| root.path().join(name));
        std::fs::create_dir(&folder).unwrap();
        let prints = [by_inode(&folder).unwrap(), fingerprint(&folder).unwrap()];
        let seen = || prints.each_ref().map(|print| sees(folder.to_str().unwrap(), print));
        assert!(seen()[1] && fingerprint(&folder).unwrap() == prints[1]);
        std::fs::rename(&folder, &moved).unwrap();
        std::fs::create_dir(&folder).unwrap();
        std::fs::copy(moved.join(MARKER), folder.join(MARKER)).unwrap();
        assert_eq!(seen(), [false; 2]);
    }
}
