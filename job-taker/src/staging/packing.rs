//! Packs a job's files into one archive when they are too many to list, and unpacks that for a later step.

use super::writing::{Content, place};
use super::{Cached, JobPaths, OutputFiles, Rights, StagingContext};
use crate::error::JobError;
use crate::os::account::acting_as;
use crate::os::disk::off_thread;
use sha2::{Digest, Sha256};
use space_model::job::archive::{self, Member};
use space_model::job::{self, file_name};
use space_model::limits;
use space_model::spec::ANSWER_DATA;
use space_model::workflow::Selection;
use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

/// Files of at least this size stay out of the archive, so that they are stored only once and can be fetched alone.
const LARGE: u64 = 64 << 10;
/// The size of one entry in a result's file list, without its name and content.
const ENTRY_BYTES: usize = 100;
/// The maximum size of a result's file list. The rest of the page is for inline files, streams and reasons.
const LIST_BYTES: usize = limits::PAGE_BYTES - (512 << 10);

pub fn modified(metadata: &Metadata) -> Option<i64> {
    metadata.mtime().checked_mul(1_000_000_000)?.checked_add(metadata.mtime_nsec())
}

fn weight(name: &str) -> usize {
    ENTRY_BYTES + serde_json::to_string(name).map_or(0, |json| json.len())
}

/// Removes from `found` and returns the files to pack into an archive. That is none if all of them fit into the list.
pub fn split_off(found: &mut OutputFiles, listed: &BTreeMap<String, job::Content>) -> OutputFiles {
    let mut slots = limits::FILES_PER_JOB.saturating_sub(listed.len());
    let mut room = LIST_BYTES.saturating_sub(listed.keys().map(|name| weight(name)).sum());
    if found.len() <= slots && found.keys().map(|name| weight(name)).sum::<usize>() <= room {
        return OutputFiles::new();
    }
    // Leave room for files that are added later because they could not be sent to their targets.
    (slots, room) = (slots / 2, room / 2);
    let mut stays = |name: &str, metadata: &Metadata| {
        let stays = metadata.is_file() && metadata.len() >= LARGE && slots > 0 && weight(name) <= room;
        if stays {
            (slots, room) = (slots - 1, room - weight(name));
        }
        stays
    };
    // A caller looks for its call's value in the list.
    let listed =
        found.extract_if(.., |name, (_, metadata)| name == ANSWER_DATA || stays(name, metadata)).collect();
    std::mem::replace(found, listed)
}

/// Opens a file for packing. Small files are read completely first, so that a read error does not corrupt the archive.
fn read(rights: &Rights, path: &Path, size: u64) -> io::Result<Box<dyn Read>> {
    let file = acting_as(rights.account.as_ref(), || rights.open(path))??;
    if size >= LARGE {
        return Ok(Box::new(file.take(size)));
    }
    Ok(Box::new(io::Cursor::new(read_exactly(file, size)?)))
}

/// Counts the bytes read, to compare them with the size that the archive's header has already stated.
struct Counted<'a>(Box<dyn Read>, &'a mut u64);

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|length| *self.1 += *length as u64)
    }
}

/// Packs the files and spools the archive. Also returns an error message for the first file that had to be left out.
pub async fn pack(
    context: &StagingContext,
    paths: &JobPaths<'_>,
    found: OutputFiles,
) -> io::Result<(job::Content, Option<String>)> {
    let (root, rights) = (context.root.clone(), paths.rights.clone());
    let write = move || {
        let file = tempfile::NamedTempFile::new_in(root)?;
        let (mut writer, mut count, mut problem) = (archive::Writer::new(file)?, 0, None);
        for (name, (path, metadata)) in found {
            let size = if name.ends_with('/') { 0 } else { metadata.len() };
            let bytes =
                if name.ends_with('/') { Ok(Box::new(io::empty()) as _) } else { read(&rights, &path, size) };
            let member = Member { name, size, mode: metadata.mode() & 0o777, modified: modified(&metadata) };
            let mut copied = 0;
            match bytes {
                Ok(bytes) => writer.add(&member, Counted(bytes, &mut copied))?,
                Err(error) => {
                    problem.get_or_insert(format!("the output {} cannot be stored: {error}", member.name));
                    continue;
                }
            }
            if copied != size {
                return Err(io::Error::other(format!("{} changed while it was read", member.name)));
            }
            count += 1;
        }
        let mut file = writer.finish()?;
        file.rewind().map(|()| (file, count, problem))
    };
    let (file, count, problem) = off_thread(write).await?;
    let (file, _name) = file.into_parts();
    let mut content = context.spool.stash(&paths.job.lease, file, false).await?;
    content.packed = count;
    Ok((content, problem))
}

fn digest(bytes: &mut dyn Read) -> io::Result<[u8; 32]> {
    let mut hash = Sha256::new();
    io::copy(bytes, &mut hash).map(|_| hash.finalize().into())
}

fn unpack_file(rights: &Rights, archive: File, selection: &Selection, cwd: &Path) -> io::Result<()> {
    let (pick, mut is_empty) = (selection.pick().map_err(io::Error::other)?, true);
    archive::read(archive, |member, bytes| {
        let Some(picked) = pick.name_of(&member.name) else { return Ok(()) };
        let name = pick.destination(&selection.input, &picked);
        space_model::id::check_inside(&name).map_err(io::Error::other)?;
        let path = cwd.join(file_name::decode(&name));
        is_empty = false;
        rights.allow(&path)?;
        if path.symlink_metadata().is_err() {
            return place(rights, Content::Stream(bytes), &path, Some(member.mode), false, &BTreeMap::new());
        }
        match digest(&mut rights.open(&path)?.take(member.size.saturating_add(1)))? == digest(bytes)? {
            true => Ok(()),
            false => Err(io::Error::other(format!(
                "two different outputs would both be its input {name}; give each step's a folder with =NAME"
            ))),
        }
    })?;
    selection
        .if_empty
        .as_ref()
        .filter(|_| is_empty)
        .map_or(Ok(()), |reason| Err(io::Error::other(reason.clone())))
}

pub async fn unpack(
    context: &StagingContext,
    paths: &JobPaths<'_>,
    hash: &str,
    selection: &str,
) -> Result<(), JobError> {
    let unpack = async |cached: Arc<Cached>| {
        let selection: Selection = serde_json::from_str(selection)?;
        let (root, cwd) = (context.root.clone(), paths.cwd.clone());
        let checked = move || {
            let mut copy = tempfile::tempfile_in(root)?;
            cached.copy(&cached.open()?, &mut copy).map(|()| copy)
        };
        let archive = off_thread(checked).await?;
        paths.rights.run(move |rights| unpack_file(rights, archive, &selection, &cwd)).await
    };
    let client = context.client.for_lease(&paths.job.lease);
    context.cache.with(super::Origin::Space(&client), (&paths.job.owner, hash), unpack).await
}

/// Fails unless the file still has the size with which it was listed.
pub fn read_exactly(file: impl Read, size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(size as usize + 1);
    file.take(size + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 == size { Ok(bytes) } else { Err(io::Error::other("it changed while it was read")) }
}
