//! Restores the last byte of a leaf that compresses to exactly 65,529 bytes, which sled overwrites.
//!
//! sled allows two bytes for that length when it picks the slab, but that slab's slots have four. After each flush we look
//! for such a leaf, find its byte by comparing with the rows that sled still has in memory, and move it to a larger slot.
//! If a crash has come in between, or the folder is from 0.1.0, the first opening finds the byte from the leaf alone.

use super::handle::COMPRESSION_LEVEL;
use super::leaf::Leaf;
use super::metadata::{self, LogEnd, Metadata};
use super::rows::Rows;
use super::slabs::Slab;
use bytes::Bytes;
use std::io;
use std::path::Path;

const SLOT_SIZE: u64 = 65_536;
const NEXT_SLOT_SIZE: u64 = 98_304;
/// An empty frame that zstd skips. With it the leaf has another length, so sled does not cut it again when it compacts a file.
const PADDING: [u8; 8] = [0x50, 0x2a, 0x4d, 0x18, 0, 0, 0, 0];

/// A compressed leaf with its last byte, and the number of its object in sled.
pub struct Completed {
    object: u64,
    leaf: Vec<u8>,
}

/// Appends the missing byte to a compressed leaf, by trying each value. The right one passes every test, so the result is
/// right if all that pass give the same rows. Otherwise this fails.
pub fn complete(cut: &[u8], is_possible: impl Fn(&Leaf) -> io::Result<bool>) -> io::Result<Vec<u8>> {
    let mut fitting = Vec::new();
    for compressed in (0..=u8::MAX).map(|byte| [cut, &[byte]].concat()) {
        if let Ok(plain) = zstd::decode_all(&*compressed).map(Bytes::from)
            && let Some(leaf) = Leaf::decode(plain.clone())
            && is_possible(&leaf)?
        {
            fitting.push((compressed, plain, (leaf.low, leaf.high, leaf.rows)));
        }
    }
    let agree = |fitting: &[(_, _, _)]| fitting.windows(2).all(|pair| pair[0].2 == pair[1].2);
    if !agree(&fitting) {
        // This test comes last, since it assumes that the leaf was written with a zstd that compresses as ours does.
        fitting.retain(|(compressed, plain, _)| {
            zstd::encode_all(&**plain, COMPRESSION_LEVEL).is_ok_and(|again| again == *compressed)
        });
    }
    let whole = fitting.first().filter(|_| agree(&fitting)).map(|(compressed, ..)| compressed.clone());
    whole.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "sled has overwritten a leaf's last byte"))
}

fn has_rows(rows: &dyn Rows, leaf: &Leaf) -> io::Result<bool> {
    for (key, value) in &leaf.rows {
        if rows.row(key)?.as_ref() != Some(value) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The open files that show what the next flush writes.
pub struct Watch {
    log: LogEnd,
    slab: Slab,
}

impl Watch {
    pub fn start(database: &Path) -> io::Result<Self> {
        Ok(Self { log: LogEnd::open(database)?, slab: Slab::open(database, SLOT_SIZE)? })
    }

    /// Completes the leaves that the flush has cut. sled never drops a leaf from memory that it has changed, so `rows` are right.
    pub fn complete_from(self, rows: &dyn Rows) -> io::Result<Vec<Completed>> {
        let mut completed = Vec::new();
        for (object, place) in self.log.new_entries()? {
            let Some((_, low, slot)) = place else { continue };
            let Some(cut) = self.slab.cut_leaf(slot)? else { continue };
            let leaf = complete(&cut, |leaf| Ok(*leaf.low == *low && has_rows(rows, leaf)?))?;
            completed.push(Completed { object, leaf });
        }
        Ok(completed)
    }
}

/// Completes all cut leaves of a closed sled.
pub fn complete_all(database: &Path) -> io::Result<Vec<Completed>> {
    let slab = match Slab::open(database, SLOT_SIZE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        slab => slab?,
    };
    let mut completed = Vec::new();
    for (_, slot, object) in Metadata::read(database)?.leaves {
        if slab.cut_leaf(slot)?.is_some() {
            completed.push(Completed { object, leaf: slot.read_compressed(database)? });
        }
    }
    Ok(completed)
}

/// Moves each leaf into a larger slot, while sled is closed. The old slot stays in use until the new one is durable.
pub fn store(database: &Path, completed: &[Completed]) -> io::Result<()> {
    for Completed { object, leaf } in completed {
        let (metadata, larger) = (Metadata::read(database)?, Slab::open(database, NEXT_SLOT_SIZE)?);
        let (low, old, _) =
            metadata.leaves.iter().find(|leaf| leaf.2 == *object).ok_or(io::ErrorKind::NotFound)?;
        // An earlier try at opening may have moved it.
        if !larger.has(*old) {
            let slot = larger.append(&[leaf, &PADDING[..]].concat(), metadata.slots())?;
            metadata::append(database, *object, low, slot)?;
            tracing::debug!("moved a leaf that sled had cut to {}", slot.show(database));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
