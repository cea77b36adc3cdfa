//! Saves jobs' streams and files in a folder. A file whose path is taken is saved as `job-ID/FILE` instead. This code blocks,
//! and prints nothing until the end, so a stuck terminal cannot delay it.

use super::body::{Body, SaveError};
use super::folder::{Attributes, Folder, Replace};
use super::names::{Names, Pattern};
use super::save_errors::SaveErrors;
use super::step_folders::StepFolders;
use super::{STREAMS, bindings, create_part_file, stale};
use crate::failure::Result;
use crate::terminal::{note, warn};
use space_client::{Client, Content, JobInfo};
use space_model::id::check_inside;
use space_model::job::archive;
use space_model::text::counted;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use tempfile::NamedTempFile;

/// Archive members up to this size are buffered in memory, and larger ones in a temporary file.
const SMALL: u64 = 1 << 20;

/// Hashes a name, so that sets of names take little memory.
fn digest(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish()
}

#[derive(Clone)]
pub struct Options {
    pub pattern: Pattern,
    /// For a workflow without `--as`, these take the place of the pattern.
    pub steps: Option<StepFolders>,
    pub overwrite: bool,
    /// Whether there are several jobs, and several batches, whose streams must be told apart.
    pub many_jobs: bool,
    pub many_batches: bool,
    /// Whether the server's copy disappears when this command ends, as with `--local`.
    pub is_only_copy: bool,
    /// Whether only a part of a batch is saved, so that files of its other jobs may be in the same folders.
    pub is_part: bool,
    /// Save nothing, but move aside the files that saving would find unchanged.
    pub withdraws: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parts {
    Files,
    Streams,
    All,
}

/// A job whose results are being saved.
struct Job<'a> {
    info: &'a JobInfo,
    names: Names,
    /// Whether to record its paths in `claimed`: other jobs may use the same paths, or its folder has earlier contents.
    claims: bool,
    /// Whether its folder holds nothing but results, as far as is known. In any other folder its files are marked one by one, and
    /// only files make way for them.
    owns_folder: bool,
    /// Its top-level file names that start with `stdout` or `stderr`, and so may collide with a saved stream.
    stream_like_names: BTreeSet<String>,
}

impl Job<'_> {
    fn note(&mut self, file: &str) {
        if STREAMS.iter().any(|stream| file.starts_with(stream)) {
            self.stream_like_names.extend(file.split('/').next().map(String::from));
        }
    }
}

pub struct Saver {
    pub folder: Folder,
    client: Client,
    options: Options,
    /// Maps each used path to the job and file that were saved there. Both are hashed.
    claimed: HashMap<u64, u64>,
    /// The paths of streams, also of the empty ones that are left out.
    streams: HashSet<u64>,
    /// The job folders that were already examined, for patterns under which jobs can share a folder.
    visited: HashSet<u64>,
    /// With `--as`: the folders that hold those, and in them the folders of other batches' jobs.
    parents: HashSet<PathBuf>,
    of_other_jobs: BTreeSet<PathBuf>,
    /// The job folders that already had contents. If all of a job's files were already there, the job's end time is noted too:
    /// anything newer was added by the user, and is not a stale result.
    used: Vec<(PathBuf, Option<SystemTime>)>,
    /// With `--as`: the folders that jobs save into without owning them, and the `Names::identity` of those jobs.
    shared: (HashSet<PathBuf>, HashSet<u64>),
    /// With `--overwrite`: the `job-ID` folders that an earlier command has left, and that this one does not need. They would
    /// look like the results of further jobs.
    earlier_by_id: BTreeSet<PathBuf>,
    /// A temporary folder for files that cannot be written below the root and have no other copy.
    spare: Option<Folder>,
    troubles: SaveErrors,
}

impl Saver {
    pub fn new(client: Client, root: PathBuf, options: Options) -> Self {
        let (claimed, streams, visited, used, shared, earlier_by_id, troubles) = Default::default();
        let folder = Folder::new(root);
        Self {
            folder,
            client,
            options,
            claimed,
            streams,
            visited,
            parents: HashSet::new(),
            of_other_jobs: BTreeSet::new(),
            used,
            shared,
            earlier_by_id,
            spare: None,
            troubles,
        }
    }

    pub fn save(&mut self, info: &JobInfo, parts: Parts) -> Result {
        let names = match &mut self.options.steps {
            Some(steps) => steps.folder_of(&self.client, info)?.map(Names::in_folder),
            None => Some(self.options.pattern.for_job(info.batch, info.step.as_deref(), &bindings(info))),
        };
        let Some(names) = names else { return Ok(()) };
        let pattern = &self.options.pattern;
        let step = self.options.steps.as_ref().and(info.step.as_ref()).map(|step| self.folder.path(step));
        let own = names.own_folder().map(|name| self.folder.path(name));
        let own = own.filter(|own| {
            parts != Parts::Streams && (pattern.is_default || self.visited.insert(digest(own)))
        });
        let to_mark = own.clone().filter(|own| !pattern.has_numbered_folders() && !own.exists());
        let is_all = !self.options.is_part || pattern.has_numbered_folders();
        let used = own.clone().filter(|own| match &step {
            Some(step) => stale::holds_step_results(step, own),
            None => is_all && stale::holds_results(own, pattern),
        });
        let is_users = step.is_some() && used.is_none() && own.as_deref().is_some_and(stale::has_entries);
        if let Some(step) = step.as_ref().filter(|_| is_users && own == step) {
            // The step may have been a sweep before.
            self.used.extend(stale::job_folders(step).map(|folder| (folder, None)));
        } else if !pattern.is_default && !self.options.is_part {
            self.parents.extend(own.as_deref().and_then(Path::parent).map(PathBuf::from));
        }
        let owns_folder = pattern.is_default && !is_users;
        let new_step = step.filter(|step| !stale::has_entries(step));
        let mut job =
            Job { info, names, claims: !owns_folder, owns_folder, stream_like_names: BTreeSet::new() };
        if !owns_folder && is_all && used.is_none() && to_mark.is_none() {
            self.shared.0.extend(self.folder.path(&job.names.of("file")).parent().map(PathBuf::from));
            self.shared.1.insert(job.names.identity());
        }
        // The user may have a file with a step's name, such as its program, and that must stay where it is.
        job.owns_folder &= !new_step.as_ref().is_some_and(|step| step.is_file());
        job.claims |= used.is_some();
        let by_id = self.options.overwrite.then(|| self.folder.path(&id_folder(info)));
        let is_earlier =
            |path: &PathBuf| parts != Parts::Streams && path.is_dir() && used.as_ref() != Some(path);
        self.earlier_by_id.extend(by_id.filter(is_earlier));
        let (client, written) = (self.client.clone(), self.folder.written);
        for (file, content) in &info.files {
            job.note(file);
            match parts {
                Parts::Streams => {}
                _ if content.packed > 0 => self.unpack(&mut job, file, Body::of(&client, content))?,
                _ => self.save_file(&job, file, Body::of(&client, content), Attributes::of(content))?,
            }
        }
        if parts != Parts::Files {
            for (name, content) in STREAMS.into_iter().zip([&info.stdout, &info.stderr]) {
                self.save_stream(&job, name, content.as_ref())?;
            }
        }
        let ended = info.history.last().and_then(|attempt| attempt.ended).map(SystemTime::from);
        self.used.extend(used.map(|own| (own, ended.filter(|_| self.folder.written == written))));
        to_mark.iter().for_each(|folder| stale::mark(folder));
        new_step.iter().filter(|step| step.is_dir()).for_each(|step| stale::mark_step(step));
        self.spare.iter_mut().chain([&mut self.folder]).for_each(Folder::finish_folders);
        Ok(())
    }

    fn scratch(&self) -> io::Result<NamedTempFile> {
        let root = &self.folder.root;
        let here = std::fs::create_dir_all(root).and_then(|()| create_part_file(root, 0o600));
        here.or_else(|_| create_part_file(&std::env::temp_dir(), 0o600))
    }

    /// Saves the members of an archive, once the whole of it has been checked against its hash.
    fn unpack(&mut self, job: &mut Job<'_>, file: &str, body: Body<'_>) -> Result {
        let root = self.folder.root.clone();
        // The temporary file is unlinked at once, so it cannot be left behind.
        let copy = self.scratch().map(NamedTempFile::into_file).map_err(SaveError::at(&root));
        let mut copy = match copy.and_then(|copy| body.write(&copy, &root).map(|()| copy)) {
            Ok(copy) => copy,
            Err(unsaved) => return self.give_up(job, file, unsaved),
        };
        let mut bytes = Vec::new();
        let unpacked = copy.rewind().and_then(|()| {
            archive::read(copy, |member, content: &mut dyn Read| {
                let mut large = (member.size > SMALL).then(|| self.scratch()).transpose()?;
                bytes.clear();
                let size = match &mut large {
                    Some(large) => io::copy(content, large)?,
                    None => content.read_to_end(&mut bytes)? as u64,
                };
                if size != member.size {
                    return Err(io::Error::from(io::ErrorKind::UnexpectedEof));
                }
                job.note(&member.name);
                let body = large.as_ref().map_or(Body::Bytes(&bytes), |large| Body::File(large.path()));
                let attributes = Attributes { mode: Some(member.mode), modified: member.modified };
                let saved = self.save_file(job, &member.name, body, attributes);
                saved.map_err(|failure| io::Error::other(failure.message))
            })
        });
        unpacked.or_else(|error| self.give_up(job, file, SaveError::at(&root)(error)))
    }

    fn save_stream(&mut self, job: &Job<'_>, stream: &str, content: Option<&Content>) -> Result {
        let (info, mut file) = (job.info, stream.to_owned());
        let place = |file: &str| self.folder.path(&job.names.of(file));
        if job.claims {
            let key = digest(place(&file));
            let is_anothers = self.streams.contains(&key) || self.claimed.contains_key(&key);
            let is_own = job.stream_like_names.contains(stream)
                || self.claimed.get(&key) == Some(&digest((info.batch, info.index, stream)));
            if self.options.many_jobs && (!job.names.is_unique_per_job || is_anothers && !is_own) {
                let batch =
                    if self.options.many_batches { format!("{}.", info.batch) } else { String::new() };
                file = format!("{stream}.{batch}{}", info.index);
            } else {
                self.streams.insert(key);
            }
        }
        let is_displaced = job.stream_like_names.contains(&file);
        while job.stream_like_names.contains(&file) {
            file.push_str(".stream");
        }
        // With `--as`, an empty stream is not saved, unless an earlier run's file at that path would be mistaken for it.
        let path = place(&file);
        let is_wanted = content.is_some()
            || self.options.pattern.is_default && !is_displaced
            || !self.claimed.contains_key(&digest(&path)) && path.is_file();
        let (client, empty) = (self.client.clone(), Content::default());
        match is_wanted {
            true => self.save_file(
                job,
                &file,
                Body::of(&client, content.unwrap_or(&empty)),
                Attributes::default(),
            ),
            false => Ok(()),
        }
    }

    fn save_file(&mut self, job: &Job<'_>, file: &str, body: Body<'_>, attributes: Attributes) -> Result {
        let (name, id) = (job.names.of(file), &job.info.id);
        let claim = digest((job.info.batch, job.info.index, file));
        if self.options.withdraws {
            let path = self.folder.path(&name);
            let is_saved = |file: std::fs::Metadata| file.is_file() && body.is_in(&path, file.len());
            // If it cannot be moved, the new result is saved beside it, with an error.
            if check_inside(&name).is_ok() && path.symlink_metadata().is_ok_and(is_saved) {
                self.folder.move_aside(&path).ok();
            }
            return Ok(());
        }
        let replace = match self.options.overwrite {
            true if job.owns_folder => Replace::Anything,
            true => Replace::Files,
            false => Replace::Nothing,
        };
        let (tally, why) = if let Err(error) = check_inside(&name) {
            (&mut self.troubles.misnamed, format!("for {file} of job {id}, {error}"))
        } else if job.claims
            && *self.claimed.entry(digest(self.folder.path(&name))).or_insert(claim) != claim
            && !name.ends_with('/')
        {
            let why = format!("{file} of job {id} and an earlier file would both be saved as {name}");
            (&mut self.troubles.misnamed, why)
        } else {
            let written = self.folder.written;
            match self.folder.save(&name, body, attributes, replace) {
                Ok(()) => {
                    // If all jobs use the same names, earlier runs' files are meant to stay, so only streams can be stale.
                    let can_mislead =
                        job.names.is_unique_per_job || STREAMS.iter().any(|stream| file.starts_with(stream));
                    if !job.owns_folder && can_mislead && self.folder.written > written {
                        stale::mark_file(&self.folder.path(&name), job.names.identity());
                    }
                    return Ok(());
                }
                Err(SaveError::Differs(why)) => (&mut self.troubles.differing, why),
                Err(SaveError::Unwritable(why)) => (&mut self.troubles.unwritable, why),
                Err(unsaved) => return self.give_up(job, file, unsaved),
            }
        };
        self.earlier_by_id.remove(&self.folder.path(&id_folder(job.info)));
        let mut saved = save_by_id(&mut self.folder, job.info, file, body, attributes);
        if self.options.is_only_copy && matches!(saved, Err(SaveError::Unwritable(_))) {
            let make = || tempfile::Builder::new().prefix("space-results-").tempdir().ok();
            self.spare = self.spare.take().or_else(|| Some(Folder::new(make()?.keep())));
            if let Some(spare) = &mut self.spare {
                saved = save_by_id(spare, job.info, file, body, attributes);
            }
        }
        saved.map(|()| tally.add(why)).or_else(|unsaved| self.give_up(job, file, unsaved))
    }

    fn give_up(&mut self, job: &Job<'_>, file: &str, unsaved: SaveError) -> Result {
        let (why, is_server_error) = match unsaved {
            SaveError::Server(error) => return Err(error.into()),
            SaveError::Lost(why) => (why, true),
            SaveError::Differs(why) | SaveError::Unwritable(why) => (why, false),
        };
        self.troubles
            .add_unsaved(format!("{file} of job {} cannot be saved: {why}", job.info.id), is_server_error);
        Ok(())
    }

    /// Reports stale files, or moves them aside with `--overwrite`. Stale are files in the jobs' folders that these jobs did
    /// not produce, and the folders of other steps, or of jobs whose index fails `is_current`.
    pub fn clear_stale(&mut self, is_current: impl Fn(u64) -> bool) {
        for (folder, ended) in std::mem::take(&mut self.used) {
            let is_added = |path: &Path| ended.is_some_and(|ended| stale::is_added(path, ended));
            for entry in walkdir::WalkDir::new(folder).contents_first(true).into_iter().flatten() {
                if self.claimed.contains_key(&digest(entry.path()))
                    || !self.options.overwrite && is_added(entry.path())
                {
                    continue;
                } else if !entry.file_type().is_dir() {
                    self.handle_stale(entry.path());
                } else if self.options.overwrite {
                    // This fails, as it should, for a folder that holds results.
                    std::fs::remove_dir(entry.path()).ok();
                }
            }
        }
        std::mem::take(&mut self.earlier_by_id).iter().for_each(|folder| self.handle_stale(folder));
        let (folders, names) = std::mem::take(&mut self.shared);
        for file in folders.iter().flat_map(|folder| stale::marked_files(folder, &names)) {
            if !self.claimed.contains_key(&digest(&file)) {
                self.handle_stale(&file);
            }
        }
        // These are only named: several studies may share a folder on purpose, each with its own values.
        let beside = self.parents.iter().flat_map(|parent| stale::entries(parent));
        let is_others = |folder: &PathBuf| {
            !self.visited.contains(&digest(folder))
                && !self.parents.contains(folder)
                && stale::is_marked(folder)
                && stale::has_entries(folder)
        };
        self.of_other_jobs = beside.filter(is_others).collect();
        if self.options.pattern.is_default {
            let (root, steps) = (&self.folder.root, self.options.steps.as_ref());
            let others =
                stale::default_folders(root, steps.is_some()).filter(|(index, folder)| match steps {
                    Some(steps) => !steps.has_step(folder),
                    None => !index.is_some_and(&is_current),
                });
            let mut found: Vec<_> = others.map(|(_, folder)| folder).collect();
            found.extend(steps.into_iter().flat_map(|steps| steps.stale(root, &is_current)));
            found.iter().for_each(|path| self.handle_stale(path));
        }
    }

    fn handle_stale(&mut self, path: &Path) {
        let case = format!("{} is not from these jobs", path.display());
        match self.options.overwrite.then(|| self.folder.move_aside(path)) {
            Some(Ok(())) => {}
            Some(Err(error)) => self.troubles.stale.add(format!("{case}, and cannot be moved: {error}")),
            None => self.troubles.stale.add(case),
        }
    }

    pub fn verdict(&self) -> Result {
        if let Some(aside) = &self.folder.aside {
            note(format_args!("what is not from these jobs was moved to {}", aside.display()));
        }
        if let Some(first) = self.of_other_jobs.first() {
            warn(format_args!(
                "{} also has {} with the results of other jobs, such as {}; remove what you no longer want",
                self.folder.root.display(),
                counted(self.of_other_jobs.len() as u64, "folder"),
                first.display()
            ));
        }
        if let Some(Folder { root, .. }) = &self.spare {
            note(format_args!("what {} could not take is in {}", self.folder.root.display(), root.display()));
        }
        self.troubles.verdict(&self.folder.root)
    }
}

fn id_folder(job: &JobInfo) -> String {
    format!("job-{}.{}", job.batch, job.index)
}

/// Saves a file as `job-12.7/FILE`, or as `job-12.7-2/FILE` and so on if that is taken. It often is with `--local`, where every
/// run is batch 1.
fn save_by_id(
    folder: &mut Folder,
    job: &JobInfo,
    file: &str,
    body: Body<'_>,
    attributes: Attributes,
) -> Result<(), SaveError> {
    let (id, mut number) = (id_folder(job), 1);
    loop {
        let place = if number == 1 { id.clone() } else { format!("{id}-{number}") };
        let was_there = folder.path(&place).symlink_metadata().is_ok();
        match folder.save(&format!("{place}/{file}"), body, attributes, Replace::Nothing) {
            Err(SaveError::Differs(_)) => number += 1,
            // On a full disk, each further try would only leave another empty folder.
            Err(SaveError::Unwritable(_)) if was_there && number < 3 => number += 1,
            saved => return saved,
        }
    }
}
