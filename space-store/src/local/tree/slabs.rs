//! Reads sled's slab files, which hold the leaves, and frees their unused slots. Each file is named by its slot size.
//!
//! A slot has a compressed leaf, padding, the leaf's length and a checksum.

use super::leaf::Leaf;
use super::lost_byte;
use bytes::Buf;
use rustix::fs::{FallocateFlags, fallocate};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const SLABS: u8 = 78;

/// Slot sizes start at 64 bytes and double every four slabs. From 64 KiB on they double every two, and 160 KiB is extra.
fn slot_size(slab: u8) -> u64 {
    let in_halves = |step: u8| (2 + u64::from(step % 2)) << (15 + step / 2);
    match slab {
        ..40 => (4 + u64::from(slab % 4)) << (4 + slab / 4),
        40..43 => in_halves(slab - 40),
        43 => 160 << 10,
        _ => in_halves(slab - 41),
    }
}

fn path(database: &Path, slab: u8) -> PathBuf {
    database.join(format!("slabs/{}", slot_size(slab)))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    slab: u8,
    number: u64,
}

impl Slot {
    /// Decodes a location in sled's metadata. Its highest byte is the slab, counted from 1.
    pub fn at(location: u64) -> Option<Self> {
        let slab = ((location >> 56) as u8).checked_sub(1).filter(|slab| *slab < SLABS)?;
        Some(Self { slab, number: location & (u64::MAX >> 8) })
    }

    /// Every slot that the files have, in use or not.
    pub fn all(database: &Path) -> impl Iterator<Item = Self> {
        (0..SLABS).flat_map(move |slab| {
            let count = path(database, slab).metadata().map_or(0, |file| file.len() / slot_size(slab));
            (0..count).map(move |number| Self { slab, number })
        })
    }

    fn offset(self) -> u64 {
        self.number.saturating_mul(slot_size(self.slab))
    }

    /// The slot's file and offset, for messages.
    pub fn show(self, database: &Path) -> String {
        format!("{} at byte {}", path(database, self.slab).display(), self.offset())
    }

    /// The location as sled's metadata has it.
    pub fn location(self) -> u64 {
        u64::from(self.slab + 1) << 56 | self.number
    }

    /// Fails with `InvalidData` unless the slot holds an intact leaf.
    pub fn read(self, database: &Path) -> io::Result<Leaf> {
        self.read_with(database, |leaf| {
            Leaf::decode(zstd::decode_all(&*leaf)?.into()).ok_or_else(|| io::Error::other("it holds no leaf"))
        })
    }

    /// Like [`Self::read`], but leaves the leaf compressed.
    pub fn read_compressed(self, database: &Path) -> io::Result<Vec<u8>> {
        self.read_with(database, Ok)
    }

    fn read_with<T>(self, database: &Path, decode: impl FnOnce(Vec<u8>) -> io::Result<T>) -> io::Result<T> {
        let read = || {
            let (file, size) = (File::open(path(database, self.slab))?, slot_size(self.slab));
            if file.metadata()?.len() < self.offset().saturating_add(size) {
                return Err(io::Error::other("the file is too short"));
            }
            let mut slot = vec![0; size as usize];
            file.read_exact_at(&mut slot, self.offset())?;
            decode(content(slot)?)
        };
        read().map_err(|error| {
            let kind =
                if super::errors::is_file_damage(&error) { io::ErrorKind::InvalidData } else { error.kind() };
            io::Error::new(kind, format!("{} cannot be read ({error})", self.show(database)))
        })
    }
}

/// An open slab file with slots of 64 KiB or more, which have four bytes for the length.
pub struct Slab {
    slab: u8,
    file: File,
}

impl Slab {
    /// Opens the slab whose slots have this size.
    pub fn open(database: &Path, size: u64) -> io::Result<Self> {
        let slab = (0..SLABS).take_while(|slab| slot_size(*slab) < size).count() as u8;
        Ok(Self { slab, file: File::options().read(true).write(true).open(path(database, slab))? })
    }

    /// If the slot is in this slab and its leaf is longer than the slot has room for, returns the part that is there.
    pub fn cut_leaf(&self, slot: Slot) -> io::Result<Option<Vec<u8>>> {
        let (room, mut length) = (slot_size(self.slab) - 8, [0; 4]);
        if self.has(slot) {
            // A file that is too short is damage, which is reported when the leaf is needed.
            _ = self.file.read_at(&mut length, slot.offset() + room)?;
        }
        let read = || {
            let mut leaf = vec![0; room as usize];
            self.file.read_exact_at(&mut leaf, slot.offset()).map(|()| leaf)
        };
        (u64::from(u32::from_le_bytes(length)) == room + 1).then(read).transpose()
    }

    pub fn has(&self, slot: Slot) -> bool {
        slot.slab == self.slab
    }

    /// Stores a compressed leaf durably, behind all slots that are `used`. sled must be closed.
    pub fn append(&self, leaf: &[u8], used: impl Iterator<Item = Slot>) -> io::Result<Slot> {
        let ends = used.filter(|slot| self.has(*slot)).map(|slot| slot.number + 1);
        let (slot, mut bytes) = (Slot { slab: self.slab, number: ends.max().unwrap_or(0) }, leaf.to_vec());
        bytes.resize(slot_size(self.slab) as usize - 8, 0);
        bytes.extend((leaf.len() as u32).to_le_bytes());
        bytes.extend(checksum(&bytes).to_le_bytes());
        self.file.write_all_at(&bytes, slot.offset()).and_then(|()| self.file.sync_all()).map(|()| slot)
    }
}

/// The checksum of all of sled's files.
pub fn checksum(bytes: &[u8]) -> u32 {
    crc32fast::hash(bytes) ^ 0xaf
}

/// The length of a slot's leaf, and the room that the slot has for it.
fn lengths(slot: &[u8]) -> Option<(usize, usize)> {
    let (checked, recorded) = slot.split_last_chunk()?;
    let width = [1, 2, 4].into_iter().find(|width| slot.len() >> (8 * width) == 0).unwrap_or(8);
    let (padded, mut length) = checked.split_at_checked(checked.len().checked_sub(width)?)?;
    let length = usize::try_from(length.get_uint_le(width)).ok()?;
    (checksum(checked) == u32::from_le_bytes(*recorded)).then_some((length, padded.len()))
}

fn content(mut slot: Vec<u8>) -> io::Result<Vec<u8>> {
    let (length, room) = lengths(&slot).ok_or_else(|| io::Error::other("its checksum is wrong"))?;
    slot.truncate(length.min(room));
    match length.saturating_sub(room) {
        0 => Ok(slot),
        1 => lost_byte::complete(&slot, |_| Ok(true)),
        _ => Err(io::Error::other("its length is wrong")),
    }
}

fn punch_hole(file: &File, start: u64, length: u64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, start, length)?)
}

/// Whether this file system can free a part in the middle of a file.
pub fn can_punch_holes(database: &Path) -> bool {
    // Punching a hole past the end of the file changes nothing.
    let punch = |file: File| punch_hole(&file, file.metadata()?.len(), 1);
    let punched = File::options().write(true).open(path(database, 0)).and_then(punch);
    !punched.is_err_and(|error| error.kind() == io::ErrorKind::Unsupported)
}

/// Returns the disk space of all slots except `used` to the file system. sled must not write meanwhile.
pub fn free_all_but(database: &Path, used: impl Iterator<Item = Slot>) -> io::Result<()> {
    let mut used: Vec<Slot> = used.collect();
    used.sort_unstable();
    let mut used = used.into_iter().peekable();
    for slab in 0..SLABS {
        let (file, mut end) = (File::options().write(true).open(path(database, slab))?, 0);
        while let Some(slot) = used.next_if(|slot| slot.slab == slab) {
            // A smaller hole frees no block. If holes are unsupported, sled compacts the file by moving leaves instead.
            if slot.offset().saturating_sub(end) >= 4096 {
                punch_hole(&file, end, slot.offset() - end).ok();
            }
            end = slot.offset().saturating_add(slot_size(slab));
        }
        if file.metadata()?.len() > end {
            file.set_len(end)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slabs_are_those_that_sled_makes() {
        let folder = tempfile::tempdir().unwrap();
        let _db: sled::Db<3> = sled::Config::new().path(folder.path()).flush_every_ms(None).open().unwrap();
        let names = std::fs::read_dir(folder.path().join("slabs")).unwrap().flatten();
        let mut sizes: Vec<u64> =
            names.map(|entry| entry.file_name().to_str().unwrap().parse().unwrap()).collect();
        sizes.sort_unstable();
        assert_eq!(sizes, Vec::from_iter((0..SLABS).map(slot_size)));
    }
}
