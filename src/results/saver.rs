//! Saves jobs' streams and files in a folder, and finds another place for each one whose own is taken.
//! It blocks, and prints nothing before its verdict, so a stuck terminal cannot hold it up.

use super::body::{Body, Unsaved};
use super::folder::{Attributes, Folder, Replace};
use super::names::{Names, Pattern};
use super::troubles::Troubles;
use super::{bindings, stale};
use crate::failure::Result;
use crate::terminal::note;
use space_client::{Client, Content, JobInfo};
use space_model::id::check_inside;
use space_model::job::archive;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use tempfile::NamedTempFile;

/// A member of an archive up to this size passes through memory, and a larger one through a file.
const SMALL: u64 = 1 << 20;
const STREAMS: [&str; 2] = ["stdout", "stderr"];

/// Stands for a name in a set, at a fraction of its size.
fn digest(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish()
}

#[derive(Clone)]
pub struct Options {
    pub pattern: Pattern,
    pub overwrite: bool,
    /// Whether there are several jobs, and several batches, whose streams must be told apart.
    pub many_jobs: bool,
    pub many_batches: bool,
    /// Whether the server's copy ends with this command.
    pub is_only_copy: bool,
    /// Whether the batch has other jobs, whose files may lie among those of these.
    pub is_part: bool,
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
    /// Whether its names must be remembered: other jobs may want them, or its folder is not fresh.
    claims: bool,
    /// The names at the top of its folder that a stream might want.
    like_streams: BTreeSet<String>,
}

impl Job<'_> {
    fn note(&mut self, file: &str) {
        if STREAMS.iter().any(|stream| file.starts_with(stream)) {
            self.like_streams.extend(file.split('/').next().map(String::from));
        }
    }
}

pub struct Saver {
    pub folder: Folder,
    client: Client,
    options: Options,
    /// Which job and file each path went to, as digests.
    claimed: HashMap<u64, u64>,
    /// The paths of streams, also of the empty ones that are left out.
    streams: HashSet<u64>,
    /// The jobs' folders that were looked at, if jobs can share one.
    visited: HashSet<u64>,
    /// Those that held something before. For one that had all of its job's files, also when that job ended:
    /// whatever is newer has been added by the user, and is no earlier result.
    used: Vec<(PathBuf, Option<SystemTime>)>,
    /// Under a pattern: the folders that the jobs' files go into, and the identities of their names.
    shared: (HashSet<PathBuf>, HashSet<u64>),
    /// The last resort for the only copy of a file.
    spare: Option<Folder>,
    troubles: Troubles,
}

impl Saver {
    pub fn new(client: Client, root: PathBuf, options: Options) -> Self {
        let (claimed, streams, visited, used, shared, troubles) = Default::default();
        let folder = Folder::new(root);
        Self { folder, client, options, claimed, streams, visited, used, shared, spare: None, troubles }
    }

    pub fn save(&mut self, info: &JobInfo, parts: Parts) -> Result {
        let pattern = &self.options.pattern;
        let names = pattern.for_job(info.batch, &bindings(info));
        let mut job = Job { info, names, claims: !pattern.is_default, like_streams: BTreeSet::new() };
        let own = job.names.own_folder().map(|name| self.folder.path(name));
        let own =
            own.filter(|own| parts != Parts::Streams && (!job.claims || self.visited.insert(digest(own))));
        let to_mark = own.clone().filter(|own| !pattern.has_numbered_folders() && !own.exists());
        let is_all = !self.options.is_part || pattern.has_numbered_folders();
        let used = own.filter(|own| is_all && stale::holds_results(own, pattern));
        if !pattern.is_default && is_all && used.is_none() && to_mark.is_none() {
            self.shared.0.extend(self.folder.path(&job.names.of("file")).parent().map(PathBuf::from));
            self.shared.1.insert(job.names.identity());
        }
        job.claims |= used.is_some();
        let (client, written) = (self.client.clone(), self.folder.written);
        for (file, content) in &info.files {
            job.note(file);
            match parts {
                Parts::Streams => {}
                _ if content.packed > 0 => self.unpack(&mut job, file, Body::of(&client, content))?,
                _ => {
                    let attributes = Attributes { mode: content.mode, modified: content.modified };
                    self.save_file(&job, file, Body::of(&client, content), attributes)?
                }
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
        self.spare.iter_mut().chain([&mut self.folder]).for_each(Folder::finish_folders);
        Ok(())
    }

    fn scratch(&self) -> io::Result<NamedTempFile> {
        let root = &self.folder.root;
        let here = std::fs::create_dir_all(root).and_then(|()| NamedTempFile::with_prefix_in(".part-", root));
        here.or_else(|_| NamedTempFile::new())
    }

    /// Saves the members of an archive, once the whole of it has been checked against its hash.
    fn unpack(&mut self, job: &mut Job<'_>, file: &str, body: Body<'_>) -> Result {
        let root = self.folder.root.clone();
        // Without a name, it cannot be left behind.
        let copy = self.scratch().map(NamedTempFile::into_file).map_err(Unsaved::at(&root));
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
        unpacked.or_else(|error| self.give_up(job, file, Unsaved::at(&root)(error)))
    }

    fn save_stream(&mut self, job: &Job<'_>, stream: &str, content: Option<&Content>) -> Result {
        let (info, mut file) = (job.info, stream.to_owned());
        let place = |file: &str| self.folder.path(&job.names.of(file));
        if job.claims {
            let key = digest(place(&file));
            let is_anothers = self.streams.contains(&key) || self.claimed.contains_key(&key);
            let is_own = job.like_streams.contains(stream)
                || self.claimed.get(&key) == Some(&digest((info.batch, info.index, stream)));
            if self.options.many_jobs && (!job.names.tells_apart || is_anothers && !is_own) {
                let batch =
                    if self.options.many_batches { format!("{}.", info.batch) } else { String::new() };
                file = format!("{stream}.{batch}{}", info.index);
            } else {
                self.streams.insert(key);
            }
        }
        let is_displaced = job.like_streams.contains(&file);
        while job.like_streams.contains(&file) {
            file.push_str(".stream");
        }
        // An empty stream is left out, unless that would let an earlier one pass for it.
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
        let replace = match self.options.overwrite {
            true if self.options.pattern.is_default => Replace::Anything,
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
                    // Where jobs share their names, earlier runs' files are meant to stay, and only streams can mislead.
                    let can_mislead =
                        job.names.tells_apart || STREAMS.iter().any(|stream| file.starts_with(stream));
                    if !self.options.pattern.is_default && can_mislead && self.folder.written > written {
                        stale::mark_file(&self.folder.path(&name), job.names.identity());
                    }
                    return Ok(());
                }
                Err(Unsaved::Differs(why)) => (&mut self.troubles.differing, why),
                Err(Unsaved::Unwritable(why)) => (&mut self.troubles.unwritable, why),
                Err(unsaved) => return self.give_up(job, file, unsaved),
            }
        };
        let mut saved = save_by_id(&mut self.folder, job.info, file, body, attributes);
        if self.options.is_only_copy && matches!(saved, Err(Unsaved::Unwritable(_))) {
            let make = || tempfile::Builder::new().prefix("space-results-").tempdir().ok();
            self.spare = self.spare.take().or_else(|| Some(Folder::new(make()?.keep())));
            if let Some(spare) = &mut self.spare {
                saved = save_by_id(spare, job.info, file, body, attributes);
            }
        }
        saved.map(|()| tally.add(why)).or_else(|unsaved| self.give_up(job, file, unsaved))
    }

    fn give_up(&mut self, job: &Job<'_>, file: &str, unsaved: Unsaved) -> Result {
        let (why, is_servers) = match unsaved {
            Unsaved::Server(error) => return Err(error.into()),
            Unsaved::Lost(why) => (why, true),
            Unsaved::Differs(why) | Unsaved::Unwritable(why) => (why, false),
        };
        self.troubles
            .add_unsaved(format!("{file} of job {} cannot be saved: {why}", job.info.id), is_servers);
        Ok(())
    }

    /// Sees to all in the jobs' folders that is not theirs, and to the numbered folders of jobs
    /// for which `is_current` does not hold.
    pub fn clear_stale(&mut self, is_current: impl Fn(u64) -> bool) {
        for (folder, ended) in std::mem::take(&mut self.used) {
            let is_added = |path: &Path| ended.is_some_and(|ended| stale::is_added(path, ended));
            for entry in walkdir::WalkDir::new(folder).min_depth(1).contents_first(true).into_iter().flatten()
            {
                if self.claimed.contains_key(&digest(entry.path()))
                    || !self.options.overwrite && is_added(entry.path())
                {
                    continue;
                } else if !entry.file_type().is_dir() {
                    self.see_to_stale(entry.path());
                } else if self.options.overwrite {
                    // This fails, as it should, for a folder that holds results.
                    std::fs::remove_dir(entry.path()).ok();
                }
            }
        }
        let (folders, names) = std::mem::take(&mut self.shared);
        for file in folders.iter().flat_map(|folder| stale::marked_files(folder, &names)) {
            if !self.claimed.contains_key(&digest(&file)) {
                self.see_to_stale(&file);
            }
        }
        if self.options.pattern.is_default {
            for (_, folder) in
                stale::numbered_folders(&self.folder.root).filter(|(index, _)| !is_current(*index))
            {
                self.see_to_stale(&folder);
            }
        }
    }

    fn see_to_stale(&mut self, path: &Path) {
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
        if let Some(Folder { root, .. }) = &self.spare {
            note(format_args!("what {} could not take is in {}", self.folder.root.display(), root.display()));
        }
        self.troubles.verdict(&self.folder.root)
    }
}

/// Saves a file as `job-12.7/FILE`. Every run under `--local` is batch 1, so that too may be taken,
/// and then `job-12.7-2/FILE` is next.
fn save_by_id(
    folder: &mut Folder,
    job: &JobInfo,
    file: &str,
    body: Body<'_>,
    attributes: Attributes,
) -> Result<(), Unsaved> {
    let (id, mut number) = (format!("job-{}.{}", job.batch, job.index), 1);
    loop {
        let place = if number == 1 { id.clone() } else { format!("{id}-{number}") };
        let was_there = folder.path(&place).symlink_metadata().is_ok();
        match folder.save(&format!("{place}/{file}"), body, attributes, Replace::Nothing) {
            Err(Unsaved::Differs(_)) => number += 1,
            // On a full disk, each further try would only leave another empty folder.
            Err(Unsaved::Unwritable(_)) if was_there && number < 3 => number += 1,
            saved => return saved,
        }
    }
}
