//! Backs up, restores and checks an installation. Everything here blocks.

mod archive;
mod salvage;

pub use salvage::salvage;

use crate::blobs::{BlobStore, Files};
use crate::config::Config;
use crate::installation::{self, Folder, RESTORING, check_format};
use crate::registry::names;
use archive::{Entry, Hashing, Reader, Writer};
use sha2::{Digest, Sha256};
use space_core::error::{Error, Kind, Result, refuse};
use space_core::state_machine::{RESTORED, Settings, StateMachine};
use space_store::disk::failure;
use space_store::{Changes, Database, Guard, Key, Local, Now, Postgres, Purpose, Table, Tx, encode};
use std::collections::{BTreeSet, HashSet};
use std::io::{self, Read, Write};
use std::sync::Arc;

/// A restore commits once it has this many records or bytes, since PostgreSQL rejects statements of a gigabyte.
const RESTORED_RECORDS: usize = 1024;
const RESTORED_BYTES: usize = 8 << 20;
const REMEMBERED_FOLDERS: usize = 10_000;

/// What a backup or a data folder holds.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Contents {
    pub files: u64,
    pub file_bytes: u64,
    /// Files that are missing or damaged. All else can still be used.
    pub problems: Vec<String>,
}

impl Contents {
    /// Copies a file's bytes, and returns whether they match its hash.
    fn copy_file(
        &mut self,
        hash: &str,
        place: impl std::fmt::Display,
        bytes: &mut dyn Read,
        sink: impl Write,
    ) -> io::Result<bool> {
        let mut sink = Hashing(sink, Sha256::new());
        self.file_bytes += io::copy(&mut io::BufReader::with_capacity(1 << 18, bytes), &mut sink)?;
        self.files += 1;
        let is_whole = format!("{:x}", sink.1.finalize()) == hash;
        self.problems
            .extend((!is_whole).then(|| format!("{place} is damaged: its bytes do not have its hash")));
        Ok(is_whole)
    }
}

fn spaces(database: &Database) -> Result<impl Iterator<Item = (u32, String)>> {
    Ok(names(database)?.into_iter().filter_map(|(number, name)| Some((number, name?))))
}

/// Writes a backup. Commits may continue meanwhile, but no stored file may be removed.
pub(crate) fn write_backup(
    database: &Database,
    blob_store: &Arc<BlobStore>,
    guard: &Guard,
    sink: impl Write,
) -> Result<()> {
    let unwritten = |error| Kind::Files.because(format!("the backup cannot be written: {error}"));
    let mut writer = Writer::new(io::BufWriter::with_capacity(1 << 18, sink)).map_err(unwritten)?;
    let numbers = || Ok([0].into_iter().chain(names(database)?.into_keys()).collect());
    database.copy(numbers, |space, mut changes| {
        changes.retain(|key, _| !key.is_in(Table::File) && !key.is_in(Table::Epoch));
        writer.records(space, &changes).map_err(unwritten)
    })?;
    // The files are written after the records, so that every file that a record names is included.
    for (number, _) in spaces(database)? {
        Files::new(blob_store.clone(), database.clone(), number, None).each(|hash, file| {
            match file.read_all() {
                // A missing file is written as empty, so that it shows up as damaged.
                Err(error) if error.kind == Kind::NotFound => writer.file(number, hash, 0, io::empty()),
                bytes => writer.file(number, hash, file.size, bytes?),
            }
            .map_err(unwritten)
        })?;
    }
    guard.confirm()?;
    writer.finish().map_err(unwritten)
}

/// Opens an existing installation. It stays locked for as long as the returned guard and folder are kept.
fn open(config: &Config, purpose: Purpose) -> Result<(Database, Arc<BlobStore>, Guard, Option<Folder>)> {
    check_format(&config.data)?;
    let (database, folder) = match &config.store {
        Some(url) => (Database::Postgres(installation::used_postgres(url)?), None),
        None => Folder::existing(&config.data).and_then(|folder| {
            Ok((Database::Local(Local::open_read_only(&folder.database())?), Some(folder)))
        })?,
    };
    let began = std::time::Instant::now();
    let guard = loop {
        match (database.guard(purpose)?, purpose) {
            (Some(guard), _) => break guard,
            (None, Purpose::Backup) if began.elapsed().as_secs() < 60 => {
                std::thread::sleep(std::time::Duration::from_millis(200))
            }
            (None, Purpose::Backup) => {
                refuse!(Conflict, "another backup is under way, or unused files are being removed; try again")
            }
            (None, _) => refuse!(Busy, "a server is using the database"),
        }
    };
    Ok((database.clone(), installation::read_only_blob_store(config, &database)?.into(), guard, folder))
}

/// Backs up directly from the store. If a server is using the data folder, the error [is busy](Error::is_busy), and the
/// caller must ask that server for the backup instead.
pub fn backup(config: &Config, sink: impl Write) -> Result<(), Error> {
    let (database, blob_store, guard, _folder) = open(config, Purpose::Backup)?;
    write_backup(&database, &blob_store, &guard, sink)
}

/// Reads a whole backup, and checks its hashes.
pub fn verify(backup: impl Read) -> Result<Contents, Error> {
    let mut contents = Contents::default();
    Reader::new(backup)?.each(|entry| match entry {
        Entry::Records(..) => Ok(()),
        Entry::File(_, hash, bytes) => contents
            .copy_file(hash, format_args!("the file {hash}"), bytes, io::sink())
            .map(drop)
            .map_err(archive::unreadable),
    })?;
    Ok(contents)
}

/// Restores into a data folder that has no store, or into an empty database. All leases in the backup end.
pub fn restore(config: &Config, backup: impl Read) -> Result<Contents, Error> {
    let backup = Reader::new(backup)?;
    check_format(&config.data)?;
    let Some(url) = &config.store else {
        let folder = Folder::for_restore(&config.data)?;
        let contents =
            fill(config, &Database::Local(Local::open(&folder.database(), config.thresholds()?)?), backup)?;
        return folder.finish_restore().map(|()| contents);
    };
    let postgres = Postgres::open(url)?;
    let lock = postgres.lock(Purpose::Maintenance)?;
    let is_free = lock.is_some() && (postgres.setting(RESTORING)?.is_some() || postgres.is_empty()?);
    let Some(lock) = lock.filter(|_| is_free) else {
        refuse!(
            Conflict,
            "{} is in use, and nothing was changed; restore into a new database",
            postgres.name()
        );
    };
    postgres.get_or_insert(RESTORING, "")?;
    postgres.clear()?;
    let contents = fill(config, &Database::Postgres(postgres.clone()), backup)?;
    lock.confirm()?;
    postgres.forget_setting(RESTORING).map(|()| contents)
}

/// The records that a restore has yet to commit.
#[derive(Default)]
struct Pending {
    space: u32,
    changes: Changes,
    bytes: usize,
}

impl Pending {
    /// Adds changes. If they must start a new commit, returns the earlier ones for committing.
    fn add(&mut self, space: u32, changes: Changes) -> Option<Self> {
        let is_over =
            space != self.space || self.changes.len() >= RESTORED_RECORDS || self.bytes >= RESTORED_BYTES;
        let earlier = is_over.then(|| std::mem::take(self));
        self.space = space;
        self.bytes += changes.values().flatten().map(bytes::Bytes::len).sum::<usize>();
        self.changes.extend(changes);
        earlier
    }
}

/// Adds a file to a space if its bytes match its hash. A read error has the kind `Invalid`.
fn copy_into(
    (blob_store, database, space): (&Arc<BlobStore>, &Database, u32),
    (hash, place): (&str, String),
    bytes: &mut dyn Read,
    contents: &mut Contents,
) -> Result<()> {
    let files = Arc::new(Files::new(blob_store.clone(), database.clone(), space, None));
    let mut upload = files.upload(space_model::wire::ADMIN, None, 0, true)?;
    let unreadable = |error| Kind::Invalid.because(format!("{place} cannot be read: {error}"));
    let failure = |error: io::Error| error.downcast::<Error>().unwrap_or_else(unreadable);
    if contents.copy_file(hash, &place, bytes, &mut upload).map_err(failure)? {
        files.unpin([upload.finish()?.hash])?;
    }
    Ok(())
}

fn fill(config: &Config, database: &Database, backup: Reader<impl Read>) -> Result<Contents> {
    let (blob_store, mut contents) =
        (Arc::new(installation::blob_store(config, database)?), Contents::default());
    let mut pending = Pending::default();
    backup.each(|entry| match entry {
        Entry::Records(space, changes) => pending
            .add(space, changes)
            .map_or(Ok(()), |earlier| database.apply(earlier.space, earlier.changes)),
        Entry::File(space, hash, bytes) => copy_into(
            (&blob_store, database, space),
            (hash, format!("the file {hash}")),
            bytes,
            &mut contents,
        ),
    })?;
    database.apply(pending.space, pending.changes)?;
    for (number, _) in spaces(database)? {
        database.apply(number, [(Key::new(Table::Setting).name(RESTORED), Some(encode(&true)?))].into())?;
    }
    database.close();
    Ok(contents)
}

/// Reads every record and file. Damage to the store is an error.
pub fn check(config: &Config) -> Result<Contents, Error> {
    let (database, blob_store, _guard, _folder) = open(config, Purpose::Maintenance)?;
    check_spaces(&database, &blob_store)
}

fn check_spaces(database: &Database, blob_store: &Arc<BlobStore>) -> Result<Contents> {
    let mut contents = Contents::default();
    database.space(0).each_raw(&Key::EMPTY, |_, _| Ok(()))?;
    for (number, name) in spaces(database)? {
        let (store, files) =
            (&*database.space(number), Files::new(blob_store.clone(), database.clone(), number, None));
        store.each_raw(&Key::EMPTY, |_, _| Ok(()))?;
        let (tx, settings) =
            (Tx::new(store, Now::default()), Settings { url: name.as_str().into(), ..Settings::default() });
        let (mut missing, mut outcome, mut opened) = (BTreeSet::new(), Ok(()), HashSet::new());
        StateMachine::load(&tx, &settings, [0; 32])?.audit(&tx, &mut |file| {
            // Bound the memory. At worst, a folder is checked twice.
            if opened.len() >= REMEMBERED_FOLDERS {
                opened.clear();
            }
            let visited = files.visit([file], &mut opened, &mut |file| {
                let is_listed = files.is_listed(&file.hash)?;
                missing.extend((!is_listed).then(|| file.hash.clone()));
                Ok(is_listed && file.is_tree)
            });
            outcome = outcome.clone().and(visited);
        })?;
        outcome?;
        if !missing.is_empty() {
            let kept = space_core::files::ever_kept(store)?;
            missing.retain(|hash| !kept.contains(hash));
        }
        let needed =
            missing.iter().map(|hash| format!("the file {hash} is missing, and the space {name} needs it"));
        contents.problems.extend(needed);
        files.each(|hash, file| match file.read_all() {
            Err(error) if error.kind == Kind::NotFound => {
                contents.problems.push(format!("{} is missing from the space {name}", file.place()));
                Ok(())
            }
            bytes => contents
                .copy_file(hash, file.place(), &mut bytes?, io::sink())
                .map(drop)
                .map_err(failure(file.place().as_ref())),
        })?;
    }
    Ok(contents)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restore_commits_large_records_a_few_at_a_time_and_each_space_apart() {
        let (mut pending, value) = (Pending::default(), bytes::Bytes::from(vec![0; RESTORED_BYTES / 4]));
        let commits = (0..10).filter_map(|number| {
            let record = (Key::new(Table::Body).number(number), Some(value.clone()));
            pending.add(u32::from(number == 9), [record].into())
        });
        assert_eq!(
            Vec::from_iter(commits.map(|commit| (commit.space, commit.changes.len()))),
            [(0, 4), (0, 4), (0, 1)]
        );
        assert_eq!((pending.space, pending.changes.len()), (1, 1));
    }
}
