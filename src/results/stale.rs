//! Finds files from earlier commands that could be mistaken for the results of the current jobs.

use super::STREAMS;
use super::folder::Folder;
use super::names::Pattern;
use crate::failure::{Result, usage};
use space_client::submission::Submission;
use space_model::id::check_inside;
use space_model::workflow::stem;
use std::collections::HashSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// The extended attribute that marks a folder as created for a job. An unmarked folder that is named after a sweep value may be
/// the user's own, holding the job's inputs.
const MARK: &str = "user.jobspace.results";

pub fn mark(folder: &Path) {
    rustix::fs::lsetxattr(folder, MARK, b"", rustix::fs::XattrFlags::empty()).ok();
}

pub fn is_marked(folder: &Path) -> bool {
    rustix::fs::lgetxattr(folder, MARK, &mut [0u8; 1]).is_ok()
}

/// The extended attribute of a folder that was created for a step. Its value is the folder's name, so that a folder which the user
/// has renamed is their own.
const STEP_MARK: &str = "user.jobspace.step";

pub fn mark_step(folder: &Path) {
    let name = folder.file_name().unwrap_or_default().as_bytes();
    rustix::fs::lsetxattr(folder, STEP_MARK, name, rustix::fs::XattrFlags::empty()).ok();
}

pub fn is_marked_step(folder: &Path) -> bool {
    let (mut mark, name) = ([0; 256], folder.file_name().unwrap_or_default().as_bytes());
    rustix::fs::lgetxattr(folder, STEP_MARK, &mut mark).is_ok_and(|length| mark.get(..length) == Some(name))
}

/// The extended attribute of a file saved outside such a folder. Its value is the job's `Names::identity`.
const FILE_MARK: &str = "user.jobspace.names";

pub fn mark_file(file: &Path, names: u64) {
    rustix::fs::lsetxattr(file, FILE_MARK, &names.to_le_bytes(), rustix::fs::XattrFlags::empty()).ok();
}

/// The files directly in `folder` whose mark is one of `names`.
pub fn marked_files<'a>(folder: &Path, names: &'a HashSet<u64>) -> impl Iterator<Item = PathBuf> + use<'a> {
    entries(folder).filter(|file| {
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

pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn has_entries(folder: &Path) -> bool {
    fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some())
}

/// Whether this is a non-empty job folder, so that everything in it would be taken for the job's output.
pub fn holds_results(folder: &Path, pattern: &Pattern) -> bool {
    is_folder(folder) && (pattern.has_numbered_folders() || is_marked(folder)) && has_entries(folder)
}

fn has_both_streams(folder: &Path) -> bool {
    STREAMS.iter().all(|stream| folder.join(stream).exists())
}

/// Whether a job's streams were saved here, and not merely beside the user's own files.
pub fn has_streams(folder: &Path) -> bool {
    has_both_streams(folder)
        && rustix::fs::lgetxattr(folder.join("stdout"), FILE_MARK, &mut [0u8; 8]).is_err()
}

/// Like [`holds_results`], for the folder of a step or one inside it. Not all file systems keep marks, so a job's folder inside is
/// also known by its streams. The step's own is not: the user may have a folder with that name, and the streams beside their files.
pub fn holds_step_results(step: &Path, folder: &Path) -> bool {
    [step, folder].iter().all(|path| is_folder(path))
        && (is_marked_step(step) && has_entries(folder) || folder != step && has_streams(folder))
}

fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
}

/// The folders that the jobs of a sweep have left in a step's folder.
pub fn job_folders(step: &Path) -> impl Iterator<Item = PathBuf> {
    entries(step).filter(|folder| number_of(folder).is_some() && holds_step_results(step, folder))
}

/// The streams that a single job has left in a step's folder.
pub fn streams_in(step: &Path) -> Vec<PathBuf> {
    let streams = STREAMS.map(|stream| step.join(stream));
    if is_folder(step) && streams.iter().all(|stream| stream.is_file()) { streams.into() } else { Vec::new() }
}

pub fn number_of(folder: &Path) -> Option<u64> {
    folder.file_name()?.to_str()?.parse().ok()
}

/// The folders that were made without `--as`: for a job, with its index, or for a step. The steps' count only for a workflow. To
/// another batch they are no rival results, and may well be its inputs.
pub fn default_folders(
    root: &Path,
    is_workflow: bool,
) -> impl Iterator<Item = (Option<u64>, PathBuf)> + use<> {
    entries(root).filter_map(move |folder| match number_of(&folder) {
        _ if is_marked_step(&folder) => (is_workflow && has_entries(&folder)).then_some((None, folder)),
        Some(index) if has_both_streams(&folder) => Some((Some(index), folder)),
        _ => None,
    })
}

/// Refuses a submission whose results are certain to collide with earlier results or with the user's files.
pub fn check_no_collisions(root: &Path, pattern: &Pattern, submission: &Submission) -> Result {
    const FIX: &str = "nothing was submitted. Choose another --into, or add --overwrite";
    if !has_entries(root) {
        return Ok(());
    }
    let steps: HashSet<&str> = submission.step_names().into_iter().map(stem).collect();
    let is_steps = |folder: &PathBuf| {
        folder.file_name().and_then(|name| name.to_str()).is_some_and(|name| steps.contains(stem(name)))
            && (is_folder(folder) && has_streams(folder) || job_folders(folder).next().is_some())
    };
    if pattern.is_default
        && let Some(folder) = default_folders(root, !steps.is_empty())
            .map(|(_, folder)| folder)
            .chain(entries(root).filter(is_steps))
            .next()
    {
        usage!("{} holds earlier results; {FIX}", folder.display());
    }
    let (folder, mut first) = (Folder::new(root.into()), 1);
    for spec in submission.specs() {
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
