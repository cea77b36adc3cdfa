//! One file in the cache. Its bytes are verified every time they are read.
//!
//! The download is verified against the file's SHA-256, and leaves a checksum for each block in memory. Those are much faster to
//! compute than the hash, and let a relay verify a file piece by piece. Size and times are not enough: they can be set back, and
//! a failing disk does not change them.

use crate::link::Meter;
use crate::os::disk::make_private;
use rustix::fs::OFlags;
use sha2::{Digest, Sha256};
use space_client::Client;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use tokio::sync::OnceCell;
use tokio_util::io::InspectWriter;
use xxhash_rust::xxh3::xxh3_128;

const BLOCK: usize = 512 << 10;

/// A cached file. It is not evicted while this is held, unless it is damaged. All methods block, except the download.
pub struct Cached {
    pub(super) path: PathBuf,
    /// Set once it is downloaded.
    pub(super) size: OnceCell<u64>,
    /// The checksums of the blocks that have been downloaded so far.
    checksums: Mutex<Vec<u128>>,
    is_damaged: AtomicBool,
    /// Its copies share its blocks, so they cost nothing.
    is_cloned: AtomicBool,
}

/// Removes a download that failed or was given up.
struct Partial<'a>(&'a Path);

impl Drop for Partial<'_> {
    fn drop(&mut self) {
        std::fs::remove_file(self.0).ok();
    }
}

impl Cached {
    pub(super) fn new(path: PathBuf) -> Self {
        Self {
            path,
            size: OnceCell::new(),
            checksums: Mutex::default(),
            is_damaged: AtomicBool::default(),
            is_cloned: AtomicBool::default(),
        }
    }

    fn checksums(&self) -> MutexGuard<'_, Vec<u128>> {
        self.checksums.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn make_folder(&self) -> io::Result<()> {
        make_private(self.path.parent().unwrap_or(&self.path))
    }

    /// Takes over the file that is at its path already, if that has this hash. Returns its size.
    pub(super) fn adopt(&self, hash: &str) -> Option<u64> {
        let file = self.open().ok().filter(|file| file.metadata().is_ok_and(|file| file.is_file()))?;
        let (mut digest, mut checksums, mut block, mut size) = (Sha256::new(), Vec::new(), Vec::new(), 0);
        while size == (checksums.len() * BLOCK) as u64 {
            block.clear();
            size += (&file).take(BLOCK as u64).read_to_end(&mut block).ok()? as u64;
            digest.update(&block);
            checksums.push(xxh3_128(&block));
        }
        // A relay passes on every block that has a checksum, so none is set before the whole is known to be right.
        (format!("{:x}", digest.finalize()) == hash).then(|| *self.checksums() = checksums).map(|()| size)
    }

    /// Downloads the file and returns its size.
    pub(super) async fn download(
        &self,
        client: &Client,
        meter: &Meter,
        hash: &str,
    ) -> space_client::Result<u64> {
        let local = |error: io::Error| {
            space_client::Error::Local(format!("the taker's cache cannot be written: {error}"))
        };
        let folder = self.path.parent().unwrap_or(&self.path);
        tokio::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).await.map_err(local)?;
        self.checksums().clear();
        // It may be a link, whose target must not be overwritten.
        tokio::fs::remove_file(&self.path).await.ok();
        let file = tokio::fs::File::create(&self.path).await.map_err(local)?;
        let (partial, mut block, mut size, mut transfer) = (Partial(&self.path), Vec::new(), 0, None);
        let mut sink = InspectWriter::new(file, |mut bytes: &[u8]| {
            // The wait for a site that keeps the file says nothing about this link.
            transfer.get_or_insert_with(|| meter.begin());
            size += bytes.len() as u64;
            while let Some((end, rest)) = bytes.split_at_checked(BLOCK - block.len()) {
                block.extend_from_slice(end);
                self.checksums().push(xxh3_128(&block));
                block.clear();
                bytes = rest;
            }
            block.extend_from_slice(bytes);
        });
        tracing::debug!(hash, "downloading");
        client.download(hash, &mut sink).await.map_err(|error| match error.status() {
            // The lease has expired. Retry, since the next exchange either revives the lease or ends the job.
            Some(409) => space_client::Error::Unreachable(error.to_string()),
            _ => error,
        })?;
        self.checksums().push(xxh3_128(&block));
        std::mem::forget(partial);
        transfer.into_iter().for_each(|transfer| transfer.finish(size));
        Ok(size)
    }

    pub(super) fn is_damaged(&self) -> bool {
        self.is_damaged.load(Ordering::Relaxed)
    }

    fn damaged(&self, why: io::Error) -> io::Error {
        if !self.is_damaged.swap(true, Ordering::Relaxed) {
            tracing::warn!("the cached file {} is damaged, and is fetched anew: {why}", self.path.display());
        }
        io::Error::other(format!("its copy in the taker's cache is damaged: {why}"))
    }

    /// Needs the taker's own rights.
    pub fn open(&self) -> io::Result<File> {
        // A file that is still being downloaded may not be there yet.
        let is_whole = self.size.initialized();
        // A named pipe in its place must not block.
        let file = File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(&self.path);
        file.map_err(|error| if is_whole { self.damaged(error) } else { error })
    }

    /// Reads one block of `file` into `block`, and fails unless that is what was downloaded.
    fn read_block(&self, file: &File, number: usize, block: &mut Vec<u8>) -> io::Result<()> {
        let start = number as u64 * BLOCK as u64;
        let rest = self.size.get().map_or(u64::MAX, |size| size.saturating_sub(start));
        block.resize(rest.min(BLOCK as u64) as usize, 0);
        file.read_exact_at(block, start)?;
        let checksum = xxh3_128(block);
        match self.checksums().get(number) == Some(&checksum) {
            true => Ok(()),
            false => Err(io::Error::other("its bytes have changed")),
        }
    }

    /// Verifies this file or a copy of it block by block, and passes each good block to `each`.
    fn check(&self, file: &File, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        let (blocks, mut block) = (self.checksums().len(), Vec::new());
        for number in 0..blocks {
            self.read_block(file, number, &mut block).map_err(|error| self.damaged(error))?;
            each(&block);
        }
        Ok(())
    }

    /// Fills the empty file `copy` from `source`, which came from [`Self::open`], and rewinds it. The copy is verified and not
    /// the source, so that nothing can change between the check and the use.
    pub fn copy(&self, source: &File, copy: &mut File) -> io::Result<()> {
        let (size, is_cloned) =
            (self.size.get().copied().unwrap_or(0), rustix::fs::ioctl_ficlone(&*copy, source).is_ok());
        self.is_cloned.store(is_cloned, Ordering::Relaxed);
        match if is_cloned { copy.set_len(size) } else { io::copy(&mut source.take(size), copy).map(drop) } {
            Ok(()) => self.check(copy, |_| {}).and_then(|()| copy.rewind()),
            // Either file may have caused the error, so check whether the source is damaged.
            Err(error) => self.check(source, |_| {}).and(Err(error)),
        }
    }

    pub(super) fn is_cloned(&self) -> bool {
        self.is_cloned.load(Ordering::Relaxed)
    }

    /// Whether a copy that a job has had is still the same as this file.
    pub(super) fn equals(&self, copy: &File) -> bool {
        let (blocks, mut block) = (self.checksums().len(), Vec::new());
        copy.metadata().is_ok_and(|copy| Some(&copy.len()) == self.size.get())
            && (0..blocks).all(|number| self.read_block(copy, number, &mut block).is_ok())
    }

    pub fn read(&self, most_bytes: usize) -> io::Result<Vec<u8>> {
        if self.size.get().is_some_and(|size| *size > most_bytes as u64) {
            return Err(io::Error::other(format!("it passes the limit of {most_bytes} bytes")));
        }
        let mut bytes = Vec::new();
        self.check(&self.open()?, |block| bytes.extend_from_slice(block)).map(|()| bytes)
    }

    /// The bytes from `start` to the end of their block. During the download, an error means only that they
    /// have not arrived yet.
    pub fn read_piece(&self, start: u64) -> io::Result<Vec<u8>> {
        let (is_whole, mut block) = (self.size.initialized(), Vec::new());
        self.read_block(&self.open()?, (start / BLOCK as u64) as usize, &mut block)
            .map_err(|error| if is_whole { self.damaged(error) } else { error })?;
        block.drain(..block.len().min((start % BLOCK as u64) as usize));
        Ok(block)
    }
}
