//! Reads sled's slab files, which hold the leaves, and frees their unused slots. Each file is named by its slot size.
//!
//! A slot has a compressed leaf, padding, the leaf's length and a checksum.

use bytes::{Buf, Bytes};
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

    /// Fails with `InvalidData` unless the slot holds an intact leaf.
    pub fn read(self, database: &Path) -> io::Result<Leaf> {
        let read = || {
            let (file, size) = (File::open(path(database, self.slab))?, slot_size(self.slab));
            if file.metadata()?.len() < self.offset().saturating_add(size) {
                return Err(io::Error::other("the file is too short"));
            }
            let mut slot = vec![0; size as usize];
            file.read_exact_at(&mut slot, self.offset())?;
            let leaf = content(&slot).ok_or_else(|| io::Error::other("its checksum is wrong"))?;
            Leaf::decode(zstd::decode_all(leaf)?.into()).ok_or_else(|| io::Error::other("it holds no leaf"))
        };
        read().map_err(|error| {
            let kind =
                if super::errors::is_file_damage(&error) { io::ErrorKind::InvalidData } else { error.kind() };
            io::Error::new(kind, format!("{} cannot be read ({error})", self.show(database)))
        })
    }
}

fn content(slot: &[u8]) -> Option<&[u8]> {
    let (checked, recorded) = slot.split_last_chunk()?;
    let width = [1, 2, 4].into_iter().find(|width| slot.len() >> (8 * width) == 0).unwrap_or(8);
    let (padded, mut length) = checked.split_at_checked(checked.len().checked_sub(width)?)?;
    let content = padded.get(..usize::try_from(length.get_uint_le(width)).ok()?);
    content.filter(|_| crc32fast::hash(checked) ^ 0xaf == u32::from_le_bytes(*recorded))
}

/// The rows with keys from `low` up to `high`, which is where the next leaf starts.
#[derive(Default)]
pub struct Leaf {
    pub low: Bytes,
    pub high: Option<Bytes>,
    pub rows: Vec<(Bytes, Bytes)>,
    /// The number of changes since the leaf was created.
    pub version: u64,
    /// The leaf's size in memory, in bytes.
    pub size: usize,
}

impl Leaf {
    /// sled writes leaves with bincode: numbers have eight bytes, and each string or list is prefixed with its length.
    fn decode(mut bytes: Bytes) -> Option<Self> {
        fn string(bytes: &mut Bytes) -> Option<Bytes> {
            let length = usize::try_from(bytes.try_get_u64_le().ok()?).ok()?;
            (length <= bytes.len()).then(|| bytes.split_to(length))
        }
        let (size, bytes) = (bytes.len(), &mut bytes);
        let low = string(bytes)?;
        let high = if bytes.try_get_u8().ok()? == 0 { None } else { Some(string(bytes)?) };
        let (_prefix_length, count) = (bytes.try_get_u64_le().ok()?, bytes.try_get_u64_le().ok()?);
        let rows = (0..count).map(|_| Some((string(bytes)?, string(bytes)?))).collect::<Option<_>>()?;
        let (_size_in_sled, version) = (bytes.try_get_u64_le().ok()?, bytes.try_get_u64_le().ok()?);
        Some(Self { low, high, rows, version, size })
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
