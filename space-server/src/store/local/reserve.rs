//! A file that holds room on the disk, so that the store can still cancel, purge and merge once the disk is full.
//!
//! Asking how much is free would not do: other programs fill disks too, and a quota does not show there.

use super::lock;
use crate::disk::{free_space, is_full};
use rustix::fs::{FallocateFlags, fallocate};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// For the commits of a purge, and the leaves that their merge rewrites.
const LEAST: u64 = 8 << 20;
/// The file grows in such steps.
const STEP: u64 = 1 << 20;

pub struct Reserve {
    folder: PathBuf,
    /// The bytes that the file holds.
    held: Mutex<u64>,
    /// What opening sled takes.
    opening: AtomicU64,
}

impl Reserve {
    pub fn new(folder: &Path) -> Self {
        // A copy of the folder may have the file without its room.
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

    /// Returns false only if the disk is full. A file system that cannot hold room leaves the file as it is.
    fn resize(&self, held: &mut u64, size: u64) -> bool {
        let resize = || {
            let file =
                File::options().write(true).create(true).truncate(false).open(self.folder.join("reserve"))?;
            if size <= *held {
                return file.set_len(size);
            }
            // A failure may have taken a part.
            fallocate(&file, FallocateFlags::empty(), 0, size)
                .or_else(|error| file.set_len(*held).and(Err(error.into())))
        };
        resize().map(|()| *held = size).err().is_none_or(|error| !is_full(&error))
    }

    /// Holds enough to merge so many bytes of the journal and to purge afterwards. Returns what is free beyond
    /// that, or none if the disk lacks the room.
    pub fn hold(&self, unmerged: u64) -> Option<u64> {
        let wanted = (LEAST + self.opening.load(Relaxed) + unmerged + unmerged / 2).next_multiple_of(STEP);
        let mut held = lock(&self.held);
        let spare = self.disk().0.saturating_add(*held).checked_sub(wanted)?;
        // Shrinking waits until the room is of use.
        let stays = *held == wanted || *held > wanted && spare > 16 * *held;
        (stays || self.resize(&mut held, wanted)).then_some(spare)
    }

    /// The free bytes together with those that it holds.
    pub fn with_free(&self) -> u64 {
        let held = lock(&self.held);
        self.disk().0.saturating_add(*held)
    }

    /// Gives up as much as it takes to write so many bytes, and returns how many can be written.
    pub fn release_for(&self, bytes: u64) -> u64 {
        let mut held = lock(&self.held);
        let (before, free) = (*held, self.disk().0);
        if free >= bytes && self.resize(&mut held, before + bytes) {
            self.resize(&mut held, before);
            return free;
        }
        // Under a quota, the figure for the disk says nothing.
        let free = if free < bytes { free } else { 0 };
        self.resize(&mut held, before.saturating_sub((bytes - free).next_multiple_of(64 << 10)));
        free + before - *held
    }
}
