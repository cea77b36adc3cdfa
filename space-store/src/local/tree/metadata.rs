//! Reads sled's metadata folder, which records the location of each leaf in a snapshot and in the logs numbered after it.
//!
//! Each file is a sequence of frames: a six-byte length, a two-byte checksum of the length, the compressed entries, and a
//! checksum of all that.

use super::slabs::{Slot, checksum};
use crate::disk::sync_folder;
use bytes::Buf;
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// The number of sled's default tree, which is the only one in use.
const DEFAULT_TREE: u64 = 1;

/// The snapshots and the logs, each by their number.
struct Listing {
    folder: PathBuf,
    snapshots: BTreeMap<u64, PathBuf>,
    logs: BTreeMap<u64, PathBuf>,
    /// Foreign files whose names sled would mistake for its own, and then fail on.
    foreign_files: Vec<PathBuf>,
}

impl Listing {
    fn read(database: &Path) -> io::Result<Self> {
        let (folder, snapshots, logs) = (database.join("metadata"), BTreeMap::new(), BTreeMap::new());
        let mut listing = Self { folder, snapshots, logs, foreign_files: Vec::new() };
        let entries = match fs::read_dir(&listing.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(listing),
            entries => entries?,
        };
        for entry in entries {
            let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
            let name = name.to_string_lossy();
            let number = |kind| {
                u64::from_str_radix(name.strip_prefix(kind).filter(|digits| digits.len() == 16)?, 16).ok()
            };
            if let Some(number) = number("snapshot_") {
                listing.snapshots.insert(number, path);
            } else if let Some(number) = number("log_") {
                listing.logs.insert(number, path);
            } else if (name.starts_with("snapshot") || name.starts_with("log")) && !name.ends_with(".tmp") {
                listing.foreign_files.push(path);
            }
        }
        Ok(listing)
    }

    fn last_log(mut self) -> io::Result<PathBuf> {
        Ok(self.logs.pop_last().ok_or(io::ErrorKind::NotFound)?.1)
    }

    fn log(&self, number: u64) -> PathBuf {
        self.folder.join(format!("log_{number:016x}"))
    }
}

/// Makes the folder safe for sled to open, even if an earlier process was killed at any point while opening it.
///
/// sled numbers its new snapshot after the last log, and then deletes the snapshot that it has read. Without a log, both
/// are the same file, so we add an empty log. We also remove outdated snapshots, which sled fails to do.
pub fn prepare(database: &Path) -> io::Result<()> {
    let mut listing = Listing::read(database)?;
    if let Some(stranger) = listing.foreign_files.first() {
        return Err(io::Error::other(format!("{} does not belong there; move it away", stranger.display())));
    }
    let Some((newest, _)) = listing.snapshots.pop_last() else { return Ok(()) };
    if listing.logs.range(newest..).all(|(number, _)| *number == newest) {
        File::create(listing.log(newest.saturating_add(1)))?;
    }
    // The log and the newest snapshot must be durable before any older snapshot goes.
    sync_folder(&listing.folder)?;
    listing.snapshots.values().try_for_each(fs::remove_file)
}

/// The total size of the metadata files, which is about what sled writes when it opens.
pub fn size(database: &Path) -> u64 {
    let entries = fs::read_dir(database.join("metadata")).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some(entry.metadata().ok()?.len())).sum()
}

/// The compressed entries of the frame at the start of `bytes`, if the frame is intact.
fn frame(bytes: &[u8]) -> Option<&[u8]> {
    let head = bytes
        .first_chunk::<8>()
        .filter(|head| head[6..] == (crc32fast::hash(&head[..6]) as u16).to_le_bytes())?;
    let end = 8 + usize::try_from(u64::from_le_bytes(*head) & 0xffff_ffff_ffff).ok()?;
    let recorded = u32::from_le_bytes(*bytes.get(end..)?.first_chunk()?);
    (checksum(&bytes[..end]) == recorded).then(|| &bytes[8..end])
}

/// Records durably that a leaf of the default tree is now in another slot. sled must be closed, and the folder
/// [prepared](prepare).
pub fn append(database: &Path, object: u64, low: &[u8], slot: Slot) -> io::Result<()> {
    let numbers = [object, DEFAULT_TREE, slot.location(), low.len() as u64].map(u64::to_le_bytes);
    let entries = zstd::encode_all(&*[numbers.as_flattened(), low].concat(), 0)?;
    let mut new = entries.len().to_le_bytes()[..6].to_vec();
    new.extend((crc32fast::hash(&new) as u16).to_le_bytes());
    new.extend(entries);
    new.extend(checksum(&new).to_le_bytes());

    let log = Listing::read(database)?.last_log()?;
    let (bytes, mut end) = (fs::read(&log)?, 0);
    while let Some(entries) = frame(&bytes[end..]) {
        end += entries.len() + 12;
    }
    // This overwrites a tail that a crash has torn, at which sled would stop reading.
    let file = File::options().write(true).open(log)?;
    file.write_all_at(&new, end as u64).and_then(|()| file.sync_all())
}

/// What [`each_frame`] finds, in the order of writing.
enum Found<'a> {
    Frame(&'a [u8]),
    Damage(String),
}

/// Visits the frames and the damage in the snapshot and the logs. A bad tail of the last log is normal after a crash, and
/// any other bad frame is damage. sled would treat it as the end of the log, and lose the rest for good on opening.
fn each_frame(database: &Path, mut visit: impl FnMut(Found<'_>) -> io::Result<()>) -> io::Result<()> {
    let listing = Listing::read(database)?;
    let snapshot = listing.snapshots.last_key_value();
    let first_log = snapshot.map_or(0, |(number, _)| number.saturating_add(1));
    let (mut previous, last_log) = (None, listing.logs.range(first_log..).next_back());
    for file @ (number, path) in snapshot.into_iter().chain(listing.logs.range(first_log..)) {
        let is_snapshot = Some(file) == snapshot;
        if !is_snapshot && previous != Some(number.wrapping_sub(1)) {
            visit(Found::Damage(format!("the snapshot or log before {} is missing", path.display())))?;
        }
        previous = Some(*number);
        let (bytes, mut at) = match fs::read(path) {
            // A file that has just disappeared was compacted. That is not damage, and the caller tries again.
            Err(error)
                if super::errors::is_file_damage(&error) && error.kind() != io::ErrorKind::NotFound =>
            {
                visit(Found::Damage(format!("{} cannot be read ({error})", path.display())))?;
                continue;
            }
            bytes => (bytes?, 0),
        };
        let damage = |at| Found::Damage(format!("{} cannot be read at byte {at}", path.display()));
        while let Some((start, entries)) = (at..bytes.len()).find_map(|at| Some((at, frame(&bytes[at..])?))) {
            (start > at).then(|| visit(damage(at))).transpose()?;
            visit(Found::Frame(entries))?;
            at = start + entries.len() + 12;
        }
        if at < bytes.len() && Some(file) != last_log || is_snapshot && bytes.is_empty() {
            visit(damage(at))?;
        }
    }
    Ok(())
}

/// Fails at the first damage in the metadata.
pub fn check(database: &Path) -> io::Result<()> {
    each_frame(database, |found| match found {
        Found::Damage(damage) => Err(io::Error::new(io::ErrorKind::InvalidData, damage)),
        Found::Frame(_) => Ok(()),
    })
}

/// The locations of the leaves. If the metadata is damaged, only leaves written after the damage are listed.
#[derive(Default)]
pub struct Metadata {
    /// Each leaf's lowest key, its slot and its object's number, in key order.
    pub leaves: Vec<(Box<[u8]>, Slot, u64)>,
    /// The slots that sled uses outside the default tree.
    pub others: Vec<Slot>,
    pub damage: Vec<String>,
}

/// An object's number and, unless the object was freed, its tree, lowest key and slot.
pub type Entry = (u64, Option<(u64, Box<[u8]>, Slot)>);

fn entry(bytes: &mut &[u8]) -> Option<Entry> {
    let mut number = || bytes.try_get_u64_le().ok();
    let (object, tree, location, length) = (number()?, number()?, number()?, number()?);
    let key = bytes.split_off(..usize::try_from(length).ok()?)?;
    Some((object, if location == 0 { None } else { Some((tree, key.into(), Slot::at(location)?)) }))
}

fn each_entry(compressed: &[u8], mut visit: impl FnMut(Entry)) -> io::Result<()> {
    let entries = zstd::decode_all(compressed)?;
    let mut rest = &entries[..];
    while !rest.is_empty() {
        visit(entry(&mut rest).ok_or(io::ErrorKind::InvalidData)?);
    }
    Ok(())
}

/// The end of the log that sled writes to. It stays readable when sled moves on to a new log and removes this one.
pub struct LogEnd(File);

impl LogEnd {
    pub fn open(database: &Path) -> io::Result<Self> {
        let mut log = File::open(Listing::read(database)?.last_log()?)?;
        log.seek(io::SeekFrom::End(0)).map(|_| Self(log))
    }

    /// The entries of the one flush that came after [`Self::open`].
    pub fn new_entries(mut self) -> io::Result<Vec<Entry>> {
        let (mut bytes, mut entries) = (Vec::new(), Vec::new());
        if self.0.read_to_end(&mut bytes)? > 0 {
            each_entry(frame(&bytes).ok_or(io::ErrorKind::InvalidData)?, |entry| entries.push(entry))?;
        }
        Ok(entries)
    }
}

impl Metadata {
    pub fn read(database: &Path) -> io::Result<Self> {
        let (mut metadata, mut objects) = (Self::default(), HashMap::new());
        each_frame(database, |found| {
            match found {
                Found::Damage(damage) => {
                    metadata.damage.push(damage);
                    objects.clear();
                }
                Found::Frame(entries) => each_entry(entries, |entry| match entry {
                    (object, Some(place)) => _ = objects.insert(object, place),
                    (object, None) => _ = objects.remove(&object),
                })?,
            }
            Ok(())
        })?;
        for (object, (tree, key, slot)) in objects {
            if tree == DEFAULT_TREE {
                metadata.leaves.push((key, slot, object))
            } else {
                metadata.others.push(slot)
            }
        }
        metadata.leaves.sort_unstable();
        Ok(metadata)
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        self.leaves.iter().map(|(_, slot, _)| *slot).chain(self.others.iter().copied())
    }
}
