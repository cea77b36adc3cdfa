//! Receives a file. An upload is written to its sender's folder under a name of their choice, so that it can be resumed. Once
//! complete, it is moved to the blob store and then added to the catalogue.

use super::errors::{failure, unless_missing};
use super::{Edit, Files, Mention, catalogue};
use sha2::{Digest, Sha256};
use space_core::error::{Result, refuse};
use space_model::id::check_plain_name;
use space_model::limits;
use space_model::wire::{ADMIN, StoredFile};
use space_store::disk::{create_folder, free_space, upload_reserve};
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError};

impl Files {
    fn upload_path(&self, user: &str, name: &str) -> Result<PathBuf> {
        check_plain_name("upload's name", name)?;
        let [high, low] = space_core::tuples::digest(&[self.blob_store.server.as_bytes(), user.as_bytes()]);
        Ok(self.blob_store.uploads(self.space).join(format!("{high:016x}{low:016x}")).join(name))
    }

    pub fn open_upload(&self, user: &str, name: &str) -> Result<Option<File>> {
        unless_missing(File::open(self.upload_path(user, name)?))
    }

    /// How many bytes of an upload have been received.
    pub fn received(&self, user: &str, name: &str) -> Result<u64> {
        Ok(unless_missing(fs::metadata(self.upload_path(user, name)?))?.map_or(0, |metadata| metadata.len()))
    }

    /// Continues an upload at `offset`. An upload without a name cannot be resumed, and is deleted if it does not finish.
    /// The hash is computed only if `finishes` is set.
    pub fn upload(
        self: &Arc<Self>,
        user: &str,
        name: Option<String>,
        offset: u64,
        finishes: bool,
    ) -> Result<Upload> {
        let resumable = name.is_some();
        let name = name.unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
        let path = self.upload_path(user, &name)?;
        if !self.active.lock().unwrap_or_else(PoisonError::into_inner).insert(path.clone()) {
            refuse!(Busy, "an earlier request is still writing to the upload {name}; try again");
        }
        let claim = Claim { files: self.clone(), path, resumable };
        let received = self.received(user, &name)?;
        if offset > received {
            refuse!(Conflict, "the upload has {received} bytes, so it cannot continue at {offset}");
        }
        let open = || {
            create_folder(claim.folder())?;
            let mut file =
                File::options().read(true).write(true).create(true).truncate(false).open(&claim.path)?;
            file.set_len(offset)?;
            let mut hash = finishes.then(Sha256::new);
            hash.as_mut()
                .map(|hash| io::copy(&mut io::BufReader::with_capacity(1 << 18, &file), hash))
                .transpose()?;
            file.seek(io::SeekFrom::Start(offset))?;
            Ok((file, hash))
        };
        let (file, hash) = open().map_err(failure)?;
        Ok(Upload { claim, file, hash, size: offset, room_until: 0, allowance: None })
    }

    pub fn put(self: &Arc<Self>, bytes: &[u8]) -> Result<StoredFile> {
        let mut upload = self.upload(ADMIN, None, 0, true)?;
        upload.write(bytes)?;
        upload.finish()
    }

    /// Removes the uploads that have not been written to for a long time.
    pub(super) fn sweep_uploads(&self) -> Result<()> {
        for entry in
            walkdir::WalkDir::new(self.blob_store.uploads(self.space)).min_depth(2).into_iter().flatten()
        {
            let age = entry.metadata().ok().and_then(|metadata| metadata.modified().ok()?.elapsed().ok());
            if age.is_some_and(|age| age > limits::DRAFT_LIFE) {
                unless_missing(fs::remove_file(entry.path()))?;
            }
        }
        Ok(())
    }
}

/// The exclusive right to write to an upload.
struct Claim {
    files: Arc<Files>,
    path: PathBuf,
    resumable: bool,
}

impl Claim {
    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.resumable {
            fs::remove_file(&self.path).ok();
        }
        self.files.active.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.path);
    }
}

pub struct Upload {
    claim: Claim,
    file: File,
    hash: Option<Sha256>,
    size: u64,
    /// The upload's size at which free space and quota are next checked.
    room_until: u64,
    pub allowance: Option<Allowance>,
}

/// A user's storage quota, and the bytes that they store apart from unfinished uploads.
pub struct Allowance {
    pub user: Arc<str>,
    pub most: u64,
    pub stored: u64,
}

impl Upload {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.hash.iter_mut().for_each(|hash| hash.update(bytes));
        self.size += bytes.len() as u64;
        let written =
            self.check_room(bytes.len() as u64).and_then(|()| self.file.write_all(bytes).map_err(failure));
        // Delete an upload that does not fit, so that it does not take the space that smaller files need.
        written.inspect_err(|_| self.claim.resumable = false)
    }

    fn check_room(&mut self, more: u64) -> Result<()> {
        if self.size <= self.room_until {
            return Ok(());
        }
        let (free, all) = free_space(&self.claim.path).map_err(failure)?;
        let full = || failure(io::Error::other("the disk is full; make room, or purge results"));
        let mut unwatched = free.checked_sub(upload_reserve(all)).ok_or_else(full)? / 4;
        if let Some(Allowance { user, most, stored }) = &self.allowance {
            let uploads = fs::read_dir(self.claim.folder()).map_err(failure)?.flatten();
            let unfinished: u64 = uploads.filter_map(|entry| Some(entry.metadata().ok()?.len())).sum();
            space_core::quota::admit_bytes(user, Some(*most), *stored, unfinished + more)?;
            // The user's other uploads may grow at the same time, so each gets only a share before its next check.
            unwatched = unwatched.min((most - stored - unfinished - more) / limits::USER_REQUESTS);
        }
        self.room_until = self.size.saturating_add(unwatched);
        Ok(())
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Completes the upload. When this returns, the file is durable, in the catalogue and pinned.
    pub fn finish(self) -> Result<StoredFile> {
        let (hash, files) = (format!("{:x}", self.hash.unwrap_or_default().finalize()), &self.claim.files);
        let _kept = files.hold(vec![Mention { hash: hash.clone(), is_tree: false }]);
        let (earlier, name) = (files.entry(&hash)?, |copy| catalogue::name(files.space, &hash, copy));
        match files.find(&hash)? {
            Some(entry) if entry.size == self.size && files.is_undamaged(&hash, entry)? => {
                files.edit(vec![(hash.clone(), Edit::Pin)])?;
                fs::remove_file(&self.claim.path).map_err(failure)?;
            }
            _ => {
                let (copy, over) = (uuid::Uuid::new_v4().as_u64_pair().1, earlier.map(|entry| entry.copy));
                files.blob_store.put(&name(copy), &self.claim.path)?;
                let entered = files.edit(vec![(hash.clone(), Edit::Add { copy, size: self.size, over })])?;
                // If a concurrent upload of the same bytes was entered first, this copy is not needed.
                if entered.into_iter().flatten().any(|entry| entry.copy != copy) {
                    files.blob_store.remove(&name(copy)).ok();
                }
            }
        }
        files.uses().note_pin(&hash);
        Ok(StoredFile { hash, size: self.size })
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Upload::write(self, bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
