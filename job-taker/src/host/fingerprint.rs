//! Tells whether two processes, perhaps on two machines, see the very same folder. Equal paths prove nothing,
//! and nor do equal contents.
//!
//! A fingerprint is a hash of what only those who see the folder can know. A taker says no more than whether
//! it gets the same, so nobody learns from it what files the taker has.

use super::detect;
use super::network::is_on_network;
use rustix::fs::OFlags;
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

/// A file with a random word. It stays, so that a folder keeps its fingerprint.
const MARKER: &str = ".jobspace-folder";

/// Whether a head node has reason to think that its compute nodes see a folder, as they do `work`. This blocks.
pub fn is_shared_like(folder: &Path, work: &Path) -> bool {
    let device = |path: &Path| path.metadata().ok().map(|metadata| metadata.dev());
    is_on_network(folder) || device(folder) == device(work)
}

fn hash(folder: &Path, facts: String) -> String {
    let digest = Sha256::new().chain_update(folder.as_os_str().as_encoded_bytes()).chain_update([0]);
    // Half of it, since the server takes any 64 hexadecimal digits for the name of a file.
    format!("{:x}", digest.chain_update(facts).finalize())[..32].into()
}

/// A copy of the folder has the same word in another inode.
fn by_marker(folder: &Path) -> io::Result<String> {
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::NOFOLLOW;
    let file = File::options().read(true).custom_flags(flags.bits() as i32).open(folder.join(MARKER))?;
    let (metadata, mut word) = (file.metadata()?, String::new());
    if !metadata.is_file() || file.take(64).read_to_string(&mut word)? < 32 {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(hash(folder, format!("marker {} {word}", metadata.ino())))
}

/// For a folder that cannot be written. Machines that were cloned from one image agree on its inode and
/// times, so on a local disk the host counts too.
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
    let host = if is_local { detect::host() } else { String::new() };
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
pub fn folder_fingerprint(folder: &Path) -> io::Result<String> {
    by_marker(folder)
        .or_else(|_| {
            // Another submission may have been first.
            mark(folder).ok();
            by_marker(folder)
        })
        .or_else(|_| by_inode(folder))
}

/// This blocks.
pub fn sees(folder: &str, fingerprint: &str) -> bool {
    [by_marker, by_inode].iter().any(|way| way(folder.as_ref()).is_ok_and(|found| found == fingerprint))
}

/// Refuses a job that would not find one of its folders on this machine. This blocks.
pub fn check_all(folders: &space_model::spec::SharedFolders) -> io::Result<()> {
    match folders.iter().find(|(path, fingerprint)| !sees(path, fingerprint)) {
        Some((path, _)) => {
            Err(io::Error::other(format!("{} does not see the submitter's folder {path}", detect::host())))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_folder_at_the_same_path_is_not_seen() {
        let root = tempfile::tempdir().unwrap();
        let [folder, moved] = ["a", "b"].map(|name| root.path().join(name));
        std::fs::create_dir(&folder).unwrap();
        let prints = [by_inode(&folder).unwrap(), folder_fingerprint(&folder).unwrap()];
        let seen = || prints.each_ref().map(|print| sees(folder.to_str().unwrap(), print));
        assert!(seen()[1] && folder_fingerprint(&folder).unwrap() == prints[1]);
        std::fs::rename(&folder, &moved).unwrap();
        std::fs::create_dir(&folder).unwrap();
        std::fs::copy(moved.join(MARKER), folder.join(MARKER)).unwrap();
        assert_eq!(seen(), [false; 2]);
    }
}
