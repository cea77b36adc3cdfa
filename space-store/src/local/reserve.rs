//! Reserves disk space in a file, so that the store can still cancel, purge and merge once the disk is full.
//!
//! Checking the free space is not enough: other programs fill the disk too, and the figure ignores quotas.

use super::locking::lock;
use crate::disk::{free_space, is_full};
use rustix::fs::{FallocateFlags, fallocate};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The minimum reserve, which covers the commits of a purge and the leaves that merging them rewrites.
const LEAST: u64 = 8 << 20;
/// The file grows in steps of this size.
const STEP: u64 = 1 << 20;

pub struct Reserve {
    folder: PathBuf,
    /// The bytes that the file currently reserves.
    held: Mutex<u64>,
    /// The disk space that opening sled needs.
    opening: AtomicU64,
}

impl Reserve {
    pub fn new(folder: &Path) -> Self {
        // In a copied folder the file may be sparse, so count only its allocated blocks.
        let held = folder.join("reserve").metadata().map_or(0, |file| file.len().min(file.blocks() * 512));
        Self { folder: folder.into(), held: held.into(), opening: 0.into() }
    }

    pub fn expect_opening(&self, bytes: u64) {
        self.opening.store(bytes, Relaxed);
    }

    /// The free bytes, and the disk's size.
    pub fn disk(&self) -> (u64, u64) {
        free_space(&self.folder).unwrap_or((u64::MAX, u64::MAX))
    }

    /// Returns false only if the disk is full. If the file system cannot preallocate, the file stays as it is.
    fn resize(&self, held: &mut u64, size: u64) -> bool {
        let resize = || {
            let file =
                File::options().write(true).create(true).truncate(false).open(self.folder.join("reserve"))?;
            if size <= *held {
                return file.set_len(size);
            }
            // A failed `fallocate` may have allocated a part, which is given back.
            fallocate(&file, FallocateFlags::empty(), 0, size)
                .or_else(|error| file.set_len(*held).and(Err(error.into())))
        };
        resize().map(|()| *held = size).err().is_none_or(|error| !is_full(&error))
    }

    /// Reserves enough to merge `unmerged` bytes of the journal and to purge afterwards. Returns the free space beyond
    /// that, or `None` if the disk has too little.
    pub fn hold(&self, unmerged: u64) -> Option<u64> {
        let wanted = (LEAST + self.opening.load(Relaxed) + unmerged + unmerged / 2).next_multiple_of(STEP);
        let mut held = lock(&self.held);
        let spare = self.disk().0.saturating_add(*held).checked_sub(wanted)?;
        // Shrink the file only when the disk is getting short of space.
        let stays = *held == wanted || *held > wanted && spare > 16 * *held;
        (stays || self.resize(&mut held, wanted)).then_some(spare)
    }

    /// The free bytes on the disk plus the reserved ones.
    pub fn with_free(&self) -> u64 {
        let held = lock(&self.held);
        self.disk().0.saturating_add(*held)
    }

    /// Releases as much of the reserve as is needed to write `bytes`, and returns how many bytes can be written.
    pub fn release_for(&self, bytes: u64) -> u64 {
        let mut held = lock(&self.held);
        let (before, free) = (*held, self.disk().0);
        if free >= bytes && self.resize(&mut held, before + bytes) {
            self.resize(&mut held, before);
            return free;
        }
        // If the disk showed enough space and allocating still failed, a quota applies. Then count nothing as free.
        let free = if free < bytes { free } else { 0 };
        self.resize(&mut held, before.saturating_sub((bytes - free).next_multiple_of(64 << 10)));
        free + before - *held
    }
}
