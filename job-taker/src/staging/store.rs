//! Keeps outputs at the site. A file lies at `HASH/LEASE.OWNER`, so that a job finds it by its hash, and the server can have
//! one attempt's copy removed without touching another's. All methods block.

use crate::Site;
use crate::os::disk::{hash_and_size, link_to_open_file, make_private};
use rustix::fs::{AtFlags, CWD};
use sha2::{Digest, Sha256};
use space_model::id::is_hash;
use space_model::job::Content;
use space_model::wire::KeptFile;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

/// Stands for an owner in a file's name.
pub fn owner_tag(owner: &str) -> String {
    format!("{:.32x}", Sha256::digest(owner))
}

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
    pub id: String,
    /// The name that users know the site by.
    site: String,
}

impl Store {
    pub fn of(site: &Site) -> Option<Self> {
        let lasting = site.lasting.as_ref()?;
        Some(Self {
            folder: lasting.path.join("kept"),
            id: lasting.id.clone(),
            site: site.pilot_of.clone().unwrap_or_else(|| site.name()),
        })
    }

    /// Changes the recorded size of the store, which a head node and its pilots share. Returns false if `change` gives None.
    fn update_size(&self, change: impl FnOnce(u64) -> Option<u64>) -> io::Result<bool> {
        make_private(&self.folder)?;
        let (file, mut size) = (
            File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(self.folder.with_extension("size"))?,
            [0; 8],
        );
        // Without locks, the next listing corrects the size.
        file.lock().ok();
        file.read_at(&mut size, 0)?;
        change(u64::from_le_bytes(size))
            .map_or(Ok(false), |size| file.write_all_at(&size.to_le_bytes(), 0).map(|()| true))
    }

    /// Makes room for a file, unless the store would pass its limit.
    pub fn reserve(&self, bytes: u64, limit: u64) -> io::Result<bool> {
        self.update_size(|size| size.checked_add(bytes).filter(|size| *size <= limit))
    }

    /// Adds a file. It is linked if it `is_own`, which means that it is about to be removed with its job's folder.
    pub fn keep(&self, (owner, lease): (&str, &str), mut file: File, is_own: bool) -> io::Result<Content> {
        let (hash, size) = hash_and_size(&file)?;
        let (folder, name) = (self.folder.join(&hash), format!("{lease}.{}", owner_tag(owner)));
        make_private(&folder)?;
        let link = || {
            rustix::fs::linkat(
                CWD,
                link_to_open_file(&file),
                CWD,
                folder.join(&name),
                AtFlags::SYMLINK_FOLLOW,
            )
        };
        let is_alone = is_own && file.metadata()?.nlink() == 1;
        if !(folder.join(&name).exists() || is_alone && link().is_ok()) {
            // Its name has the lease, so that it is removed like any other if the taker dies now.
            let mut copy = tempfile::Builder::new().prefix(&format!("{lease}.")).tempfile_in(&folder)?;
            file.rewind()?;
            io::copy(&mut file, copy.as_file_mut())?;
            copy.persist(folder.join(name))?;
        }
        let mut content = Content::stored(hash, size);
        content.kept_at = Some(self.site.clone());
        Ok(content)
    }

    /// The copies of a file, each with its lease and its owner's tag.
    fn copies(&self, hash: &str) -> impl Iterator<Item = (PathBuf, String, String)> + use<> {
        let entries = is_hash(hash).then(|| fs::read_dir(self.folder.join(hash)).ok()).flatten();
        entries.into_iter().flatten().flatten().filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            name.split_once('.').map(|(lease, owner)| (entry.path(), lease.into(), owner.into()))
        })
    }

    pub fn find(&self, tag: &str, hash: &str) -> Option<PathBuf> {
        self.copies(hash).find(|(.., owner)| owner == tag).map(|(path, ..)| path)
    }

    pub fn path(&self, file: &KeptFile) -> Option<PathBuf> {
        self.copies(&file.hash).find(|(_, lease, _)| *lease == file.lease).map(|(path, ..)| path)
    }

    pub fn remove(&self, files: &[KeptFile]) {
        let (mut by_hash, mut bytes) = (BTreeMap::<&str, BTreeSet<&str>>::new(), 0);
        files.iter().for_each(|file| _ = by_hash.entry(&file.hash).or_default().insert(&file.lease));
        for (hash, leases) in by_hash {
            for (path, ..) in self.copies(hash).filter(|(_, lease, _)| leases.contains(&**lease)) {
                let size = path.metadata().map_or(0, |file| file.len());
                bytes += fs::remove_file(&path).map_or(0, |()| size);
                // This fails, as it should, while there are other copies.
                fs::remove_dir(path.with_file_name("")).ok();
            }
        }
        self.update_size(|size| Some(size.saturating_sub(bytes))).ok();
    }

    /// All its files, and their size.
    pub fn list(&self) -> (Vec<KeptFile>, u64) {
        let (mut files, mut bytes) = (Vec::new(), 0);
        for hash in fs::read_dir(&self.folder)
            .into_iter()
            .flatten()
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        {
            for (path, lease, _) in self.copies(&hash) {
                bytes += path.metadata().map_or(0, |file| file.len());
                files.push(KeptFile { hash: hash.clone(), lease });
            }
        }
        if self.folder.exists() {
            self.update_size(|_| Some(bytes)).ok();
        }
        (files, bytes)
    }
}
