//! The write-ahead journal, which makes a commit durable with one write and one sync.
//!
//! The journal is one sequence of frames, split into files that are named by the position of their first byte. A frame
//! holds a length, a checksum that also covers the frame's position, and one commit's changes.

use crate::disk::{create_folder, sync_folder};
use crate::{Changes, pack, unpack};
use bytes::{Buf, Bytes};
use space_core::error::{Error, Kind, Result, damaged};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const HEAD: usize = 8;
/// Files are padded with zeros this far ahead, since a sync that changes a file's size takes twice as long.
pub const AHEAD: usize = 256 << 10;

fn checksum(position: u64, content: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&position.to_le_bytes());
    hasher.update(content);
    hasher.finalize()
}

/// The content of the frame at `offset` in a file that starts at position `start`, if the frame is intact.
fn frame(file: &Bytes, start: u64, offset: usize) -> Option<Bytes> {
    let mut head = file.get(offset..offset + HEAD)?;
    let content = offset + HEAD..offset + HEAD + head.get_u32_le() as usize;
    let sum = checksum(start + offset as u64, file.get(content.clone()).filter(|bytes| !bytes.is_empty())?);
    (sum == head.get_u32_le()).then(|| file.slice(content))
}

fn failure(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Kind::Storage.because(format!("storage error in {}: {error}", path.display()))
}

fn path(folder: &Path, start: u64) -> PathBuf {
    folder.join(format!("{start:016x}"))
}

/// The journal's files by their first position.
fn files(folder: &Path) -> io::Result<BTreeMap<u64, PathBuf>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let start = entry.file_name().to_str().and_then(|name| u64::from_str_radix(name, 16).ok());
        files.extend(start.map(|start| (start, entry.path())));
    }
    Ok(files)
}

/// Visits each commit in a range of positions, which must begin at the start of a file. Returns the end of the last commit.
pub fn read(
    folder: &Path,
    positions: std::ops::Range<u64>,
    mut visit: impl FnMut(u32, Changes) -> Result<()>,
) -> Result<u64> {
    let (mut position, mut previous) = (positions.start, folder.with_file_name("sled"));
    for (start, path) in files(folder).map_err(failure(folder))?.split_off(&position) {
        if position >= positions.end {
            break;
        } else if start != position {
            return Err(damaged(format_args!(
                "commits are missing between {} and {}",
                previous.display(),
                path.display()
            )));
        }
        let (file, mut offset) = (Bytes::from(fs::read(&path).map_err(failure(&path))?), 0);
        let damage =
            |offset| damaged(format_args!("{} cannot be read from byte {offset} on", path.display()));
        while let Some(content) = frame(&file, start, offset).filter(|_| position < positions.end) {
            let length = HEAD + content.len();
            let (space, changes) = unpack(content).ok_or_else(|| damage(offset))?;
            visit(space, changes)?;
            (offset, position) = (offset + length, position + length as u64);
        }
        // A crash tears only the last frame, so a valid frame after a bad one means damage. Only short frames are
        // searched for, since almost any bytes look like the header of a long one.
        let is_short = |at: usize| file.get(at + 2..at + 4) == Some(&[0, 0]) && file[at + 1] < 16;
        if position < positions.end
            && (offset..file.len()).any(|at| is_short(at) && frame(&file, start, at).is_some())
        {
            return Err(damage(offset));
        }
        previous = path;
    }
    Ok(position)
}

/// The durable end of the journal according to the file `mark`. Without it, a truncated journal would look complete.
fn marked_end(folder: &Path) -> Option<u64> {
    let read = |bytes: Vec<u8>| {
        let mut bytes = &bytes[..];
        let (end, sum) = (bytes.try_get_u64_le().ok()?, bytes.try_get_u32_le().ok()?);
        (sum == checksum(end, &[])).then_some(end)
    };
    // Format 1 never synced the mark, so there a power cut can leave it empty.
    let is_optional =
        || fs::read_to_string(folder.with_file_name("format")).is_ok_and(|format| format.trim() == "1");
    fs::read(folder.join("mark")).ok().and_then(read).or_else(|| is_optional().then_some(0))
}

fn no_mark(folder: &Path) -> String {
    format!("{} cannot be read, so the latest commits may be missing", folder.join("mark").display())
}

/// The position at which the first file starts.
pub fn first_position(folder: &Path) -> Option<u64> {
    files(folder).ok()?.into_keys().next()
}

/// Visits each readable commit, starting at `from` if that is known. Returns a description of each gap.
pub fn salvage(
    folder: &Path,
    from: Option<u64>,
    mut visit: impl FnMut(u32, Changes) -> Result<()>,
) -> Result<Vec<String>> {
    let files = files(folder).unwrap_or_default().split_off(&from.unwrap_or(0));
    let Some(mut position) = files.keys().next().map(|first| from.unwrap_or(*first)) else {
        return Ok(vec![format!("the latest files of {} are missing", folder.display())]);
    };
    // A gap is detected at the next commit or file, and reported under the file in which it starts.
    let mut losses = Vec::new();
    let mut reach = |position: u64, next: u64| {
        let (start, path) =
            files.range(..=position).next_back().map_or((position, folder), |(start, path)| (*start, path));
        let (lost, offset) = (next.saturating_sub(position), position - start);
        losses.extend(
            (lost > 0).then(|| {
                format!("{lost} bytes of commits are missing at byte {offset} of {}", path.display())
            }),
        );
    };
    for (start, path) in &files {
        reach(position, *start);
        position = *start;
        let (file, mut offset) = (Bytes::from(fs::read(path).unwrap_or_default()), 0);
        // Skip implausible headers: the data of a commit can look like a long frame, whose checksum is slow to verify.
        let may_start = |at: &usize| {
            file.get(at + HEAD..at + HEAD + 4).is_some_and(|space| space[3] == 0) && file[at + 3] < 16
        };
        let next = |from: usize| {
            (from..file.len()).filter(may_start).find_map(|at| Some((at, frame(&file, *start, at)?)))
        };
        while let Some((at, content)) = next(offset) {
            offset = at + HEAD + content.len();
            let Some((space, changes)) = unpack(content) else { continue };
            reach(position, start + at as u64);
            position = start + offset as u64;
            visit(space, changes)?;
        }
    }
    match marked_end(folder) {
        Some(end) => reach(position, end),
        None => losses.push(no_mark(folder)),
    }
    Ok(losses)
}

/// Removes the files before position `before`, which must be the start of a file. Returns how many it removed.
pub fn trim(folder: &Path, before: u64) -> Result<usize> {
    let remove = || {
        files(folder)?
            .range(..before)
            .try_fold(0, |count, (_, path)| fs::remove_file(path).map(|()| count + 1))
    };
    remove().map_err(failure(folder))
}

/// A commit's packed changes, after space for the header. That is filled in later, since it depends on the position.
pub struct Frame(Vec<u8>);

impl Frame {
    pub fn new(space: u32, changes: &Changes) -> Self {
        let mut bytes = vec![0; HEAD];
        pack(space, changes, &mut bytes);
        Self(bytes)
    }

    pub fn size(&self) -> u64 {
        self.0.len() as u64
    }
}

pub struct Journal {
    folder: PathBuf,
    file: File,
    /// The positions of the file's first byte, and of the end of its last commit.
    start: u64,
    end: u64,
    size: u64,
    /// A failed write or a crash may have left bytes after `end`, which must be truncated before the next write.
    torn: bool,
    /// The file that records an end known to be durable, which distinguishes a damaged last commit from a torn one. It is
    /// synced only at start-up, so after a power cut it may hold an earlier end. `None` while the journal is read-only.
    mark: Option<File>,
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

/// The mark fits in one sector, so a crash leaves either the old value or the new one.
fn set_mark(mark: &File, end: u64) -> io::Result<()> {
    mark.write_all_at(&[&end.to_le_bytes()[..], &checksum(end, &[]).to_le_bytes()].concat(), 0)
}

fn synced_mark(folder: &Path, end: u64) -> io::Result<File> {
    let mark = open(&folder.join("mark"))?;
    set_mark(&mark, end).and_then(|()| mark.sync_data()).map(|()| mark)
}

impl Journal {
    /// Creates an empty journal. Opening never does, so that a missing journal is not mistaken for an empty one.
    pub fn create(folder: &Path) -> io::Result<()> {
        create_folder(folder)?;
        open(&path(folder, 0))?;
        synced_mark(folder, 0).and_then(|_| sync_folder(folder))
    }

    /// Opens the journal and visits each commit from `from` on. Nothing is written before [`Self::make_writable`].
    pub fn open(folder: &Path, from: u64, visit: impl FnMut(u32, Changes) -> Result<()>) -> Result<Self> {
        if !folder.is_dir() {
            return Err(damaged(format_args!("{} is missing", folder.display())));
        }
        let end = read(folder, from..u64::MAX, visit)?;
        let last = files(folder).map_err(failure(folder))?.pop_last().filter(|(start, _)| *start >= from);
        let start = last.as_ref().map_or(from, |(start, _)| *start);
        let path = path(folder, start);
        if last.is_none() {
            return Err(damaged(format_args!("{} is missing", path.display())));
        } else if marked_end(folder).ok_or_else(|| damaged(no_mark(folder)))? > end {
            return Err(damaged(format_args!(
                "{} cannot be read from byte {} on",
                path.display(),
                end - start
            )));
        }
        let file = File::open(&path).map_err(failure(&path))?;
        Ok(Self { folder: folder.into(), file, start, end, size: end - start, torn: true, mark: None })
    }

    pub fn make_writable(&mut self) -> io::Result<()> {
        self.file = open(&path(&self.folder, self.start))?;
        // A killed process may have left an unsynced commit or file, which must be durable before anybody relies on it.
        self.file.sync_data().and_then(|()| sync_folder(&self.folder))?;
        self.mark = Some(synced_mark(&self.folder, self.end)?);
        sync_folder(&self.folder)
    }

    /// The position at which the current file starts.
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    fn truncate_torn_tail(&mut self) -> io::Result<()> {
        if self.torn {
            self.size = self.end - self.start;
            self.file.set_len(self.size)?;
            self.file.sync_data()?;
            self.torn = false;
        }
        Ok(())
    }

    /// Returns once the changes are on disk.
    pub fn append(&mut self, Frame(frame): &mut Frame) -> io::Result<()> {
        let length = frame.len();
        let written = self.write(frame);
        frame.truncate(length);
        written.inspect_err(|_| {
            // Truncate the failed frame now, so that a crash cannot bring back a commit that was refused.
            self.torn = true;
            self.truncate_torn_tail().ok();
        })
    }

    pub fn failure(&self, error: io::Error) -> Error {
        failure(&path(&self.folder, self.start))(error)
    }

    fn write(&mut self, frame: &mut Vec<u8>) -> io::Result<()> {
        self.truncate_torn_tail()?;
        let (offset, length) = (self.end - self.start, frame.len());
        let content = u32::try_from(length - HEAD).map_err(io::Error::other)?;
        let sum = checksum(self.end, &frame[HEAD..]);
        frame[..HEAD].copy_from_slice([content.to_le_bytes(), sum.to_le_bytes()].as_flattened());
        if offset + length as u64 > self.size && length < AHEAD / 4 {
            frame.resize(AHEAD, 0);
        }
        self.file.write_all_at(frame, offset)?;
        self.file.sync_data()?;
        (self.end, self.size) = (self.end + length as u64, self.size.max(offset + frame.len() as u64));
        self.mark.iter().for_each(|mark| _ = set_mark(mark, self.end));
        Ok(())
    }

    /// Continues in a new file, so that the earlier ones can be removed.
    pub fn rotate(&mut self) -> Result<()> {
        if self.start == self.end {
            return Ok(());
        }
        let path = path(&self.folder, self.end);
        let file = self.truncate_torn_tail().and_then(|()| open(&path)).map_err(failure(&path))?;
        sync_folder(&self.folder).map_err(|error| {
            fs::remove_file(&path).ok();
            failure(&path)(error)
        })?;
        (self.file, self.start, self.size) = (file, self.end, 0);
        Ok(())
    }
}
