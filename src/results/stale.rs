//! Finds files from earlier commands that could be mistaken for the results of the current jobs.

use super::folder::Folder;
use super::names::Pattern;
use crate::failure::{Result, usage};
use space_client::JobSpec;
use space_model::id::check_inside;
use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// The extended attribute that marks a folder as created for a job. An unmarked folder that is named after a sweep value may be
/// the user's own, holding the job's inputs.
const MARK: &str = "user.jobspace.results";

pub fn mark(folder: &Path) {
    rustix::fs::lsetxattr(folder, MARK, b"", rustix::fs::XattrFlags::empty()).ok();
}

/// The extended attribute of a file saved outside such a folder. Its value is the job's `Names::identity`.
const FILE_MARK: &str = "user.jobspace.names";

pub fn mark_file(file: &Path, names: u64) {
    rustix::fs::lsetxattr(file, FILE_MARK, &names.to_le_bytes(), rustix::fs::XattrFlags::empty()).ok();
}

/// The files directly in `folder` whose mark is one of `names`.
pub fn marked_files<'a>(folder: &Path, names: &'a HashSet<u64>) -> impl Iterator<Item = PathBuf> + use<'a> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).filter(|file| {
        let mut mark = [0; 8];
        rustix::fs::lgetxattr(file, FILE_MARK, &mut mark).is_ok() && names.contains(&u64::from_le_bytes(mark))
    })
}

/// Whether the user wrote this file after the job ended. Files that we saved are excluded: their modification time is earlier
/// than their creation time.
pub fn is_added(path: &Path, ended: SystemTime) -> bool {
    path.symlink_metadata().is_ok_and(|file| {
        file.modified().is_ok_and(|time| time > ended && !file.created().is_ok_and(|created| created > time))
    })
}

fn has_entries(folder: &Path) -> bool {
    fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some())
}

/// Whether this is a non-empty job folder, so that everything in it would be taken for the job's output.
pub fn holds_results(folder: &Path, pattern: &Pattern) -> bool {
    fs::symlink_metadata(folder).is_ok_and(|metadata| metadata.is_dir())
        && (pattern.has_numbered_folders() || rustix::fs::lgetxattr(folder, MARK, &mut [0u8; 1]).is_ok())
        && has_entries(folder)
}

/// The folders that the default pattern has made for jobs, with their indexes.
pub fn numbered_folders(root: &Path) -> impl Iterator<Item = (u64, PathBuf)> + use<> {
    fs::read_dir(root).into_iter().flatten().flatten().filter_map(|entry| {
        let index: u64 = entry.file_name().to_str()?.parse().ok()?;
        let is_jobs = ["stdout", "stderr"].iter().all(|stream| entry.path().join(stream).exists());
        is_jobs.then(|| (index, entry.path()))
    })
}

/// Refuses a submission whose results are certain to collide with earlier results or with the user's files.
pub fn check_no_collisions(root: &Path, pattern: &Pattern, specs: &[JobSpec]) -> Result {
    const FIX: &str = "nothing was submitted. Choose another --into, or add --overwrite";
    if !has_entries(root) {
        return Ok(());
    } else if pattern.is_default
        && let Some((_, folder)) = numbered_folders(root).next()
    {
        usage!("{} holds earlier results; {FIX}", folder.display());
    }
    let (folder, mut first) = (Folder::new(root.into()), 1);
    for spec in specs {
        for (values, job) in spec.jobs(first) {
            // The batch number is not known yet. No batch has the number 0, so a name with {batch} never collides.
            let names = pattern.for_job(0, None, &values);
            if let Some(own) = names.own_folder().map(|name| folder.path(name))
                && holds_results(&own, pattern)
            {
                usage!("{} holds earlier results; {FIX}", own.display());
            }
            let certain = job.files.outputs.iter().filter(|output| {
                output.target.is_none()
                    && (output.literal || !output.name.contains(['*', '?', '[', '{', '\\']))
            });
            let mut names = certain.map(|output| names.of(&output.name));
            if let Some(name) = names.find(|name| check_inside(name).is_ok() && folder.path(name).is_file()) {
                let (path, index) = (folder.path(&name), values.index());
                usage!("{} exists, and job {index} would replace it; {FIX}", path.display());
            }
        }
        first += spec.count();
    }
    Ok(())
}
