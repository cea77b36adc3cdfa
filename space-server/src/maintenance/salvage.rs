//! Writes all that can be read of a damaged data folder into a new one.

use super::{Contents, copy_into};
use crate::blobs::{BlobStore, Files, catalogue};
use crate::config::Config;
use crate::installation::{self, Folder};
use crate::registry::{SpaceRecord, names, space_key};
use space_core::error::{Error, Kind, Result, refuse};
use space_core::repair::Repair;
use space_core::state_machine::RESTORED;
use space_store::disk::{self, failure};
use space_store::{Changes, Database, Local, Loss, Table, encode};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

/// The file for items that are readable but cannot be used, as lines of JSON.
const SET_ASIDE: &str = "set-aside.jsonl";
/// The file that lists what is missing.
const MISSING: &str = "missing.txt";
/// These files are copied, so that existing access files keep working.
const IDENTITY: [&str; 3] = ["access.toml", "tls-key.pem", "tls-certificate.pem"];

/// How each table is described to users in a report of losses. The other tables are derived from these.
const TABLES: [(Table, &str); 18] = [
    (Table::Setting, "settings and quotas"),
    (Table::Body, "tuples"),
    (Table::Document, "tuples"),
    (Table::Log, "events"),
    (Table::Grant, "users' rights to files"),
    (Table::Token, "tokens"),
    (Table::Usage, "usage"),
    (Table::Webhook, "webhook calls"),
    (Table::Attempt, "failed attempts"),
    (Table::Batch, "batches"),
    (Table::Bulk, "cancellations"),
    (Table::Data, "named data"),
    (Table::Incident, "incidents"),
    (Table::Job, "states of jobs"),
    (Table::Checkpoint, "checkpoints"),
    (Table::Page, "descriptions of jobs"),
    (Table::Result, "results"),
    (Table::Reopening, "retries"),
];

fn describe(Loss { cause, keys }: Loss, spaces: &BTreeMap<u32, Option<String>>) -> String {
    let Some([first, last]) = keys else { return cause };
    let names =
        spaces.iter().filter_map(|(number, name)| Some((*number, format!("the space {}", name.as_ref()?))));
    let held = [(0, "the server".into())].into_iter().chain(names).filter_map(|(number, name)| {
        let is_inside = |table: Table| (first..=last).contains(&(number, table as u8));
        let is_there = |table: Table| {
            if number == 0 { matches!(table, Table::Setting | Table::Token) } else { table != Table::Token }
        };
        let mut tables: Vec<_> = TABLES
            .iter()
            .filter(|(table, _)| is_inside(*table) && is_there(*table))
            .map(|(_, name)| *name)
            .collect();
        tables.dedup();
        (!tables.is_empty()).then(|| format!("{} of {name}", tables.join(", ")))
    });
    held.fold(cause, |text, held| format!("{text}; it may have held {held}"))
}

/// Gives a new name to each space whose name is lost.
fn name_spaces(database: &Database, found: &BTreeSet<u32>, problems: &mut Vec<String>) -> Result<()> {
    let known = names(database)?;
    for number in found.iter().filter(|number| **number > 0 && !known.contains_key(number)) {
        let is_main = *number == 1 && !known.values().flatten().any(|name| name == "main");
        let name = if is_main { "main".into() } else { format!("salvaged-{number}") };
        problems.extend((!is_main).then(|| format!("the name of a space is lost, so it is now {name}")));
        let record = SpaceRecord { name: Some(name), ..SpaceRecord::default() };
        database.apply(0, [(space_key(*number), Some(encode(&record)?))].into())?;
    }
    Ok(())
}

fn repair_records(repair: &mut Repair<'_>) -> Result<()> {
    let age = space_core::tuples::repair_tuples(repair)?.max(space_core::jobs::repair_batches(repair)?);
    space_core::tuples::repair_sequence(repair, age)?;
    repair.set(RESTORED, &true)?;
    repair.commit()
}

/// Copies a space's files. It lists the blob store, since the catalogue's records may be lost.
fn copy_files(
    blob_stores: [&Arc<BlobStore>; 2],
    database: &Database,
    space: u32,
    contents: &mut Contents,
) -> Result<()> {
    let [old, new] = blob_stores;
    old.each(space, |name, _| {
        let Some((hash, _)) = catalogue::read_name(name) else { return Ok(()) };
        let copy = |contents: &mut Contents| match old
            .size(name)?
            .map(|size| old.read(name, 0..size))
            .transpose()?
            .flatten()
        {
            Some(mut bytes) => {
                copy_into((new, database, space), (hash, old.show(name)), &mut bytes, contents)
            }
            None => Ok(()),
        };
        match copy(contents) {
            Err(error) if error.kind == Kind::Invalid => contents.problems.push(error.detail),
            copied => copied?,
        }
        Ok(())
    })
}

/// Salvages into `target`, leaving the damaged folder unchanged. The problems are also listed in a file in `target`.
pub fn salvage(config: &Config, target: &Path) -> Result<Contents, Error> {
    if config.store.is_some() {
        refuse!(
            Invalid,
            "--salvage reads a data folder; PostgreSQL has its own tools for a damaged database"
        );
    }
    let source = Folder::damaged(&config.data)?;
    let (folder, new) = (Folder::for_salvage(target)?, Config::new(target));
    let database = Database::Local(Local::open(&folder.database(), new.thresholds()?)?);
    let (mut found, mut contents) = (BTreeSet::new(), Contents::default());
    let losses = Local::salvage(&source.database(), |space, mut changes: Changes| {
        found.insert(space);
        changes.retain(|key, _| !key.is_in(Table::File));
        database.apply(space, changes)
    })?;
    let (mut problems, is_whole) = (Vec::new(), losses.is_empty());
    name_spaces(&database, &found, &mut problems)?;
    let spaces = names(&database)?;
    contents.problems.extend(losses.into_iter().map(|loss| describe(loss, &spaces)));

    let old_blobs = Arc::new(installation::read_only_blob_store(config, &database)?);
    let (new_blobs, path) = (Arc::new(installation::blob_store(&new, &database)?), folder.path(SET_ASIDE));
    let mut aside = BufWriter::new(std::fs::File::create(&path).map_err(failure(&path))?);
    for (number, name) in spaces.iter().filter_map(|(number, name)| Some((*number, name.as_deref()?))) {
        copy_files([&old_blobs, &new_blobs], &database, number, &mut contents)?;
        let (store, files) =
            (&*database.space(number), Files::new(new_blobs.clone(), database.clone(), number, None));
        let (space, problems, aside) = (name, &mut problems, &mut aside);
        let apply = &|changes| database.apply(number, changes);
        let now = jiff::Timestamp::now();
        let repair = &mut Repair { store, apply, space, now, changes: Changes::new(), problems, aside };
        (!is_whole).then(|| repair_records(repair)).transpose()?;
        space_core::jobs::fail_jobs_without_outputs(repair, |hash| files.is_listed(hash))?;
        repair.commit()?;
    }
    aside.flush().and_then(|()| aside.get_ref().sync_all()).map_err(failure(&path))?;
    contents.problems.extend(problems);
    // The check proves that a server can load the result, and finds the files that jobs are missing.
    contents.problems.extend(super::check_spaces(&database, &new_blobs)?.problems);
    database.close();

    for name in IDENTITY {
        disk::read(&source.path(name))
            .ok()
            .flatten()
            .map(|text| disk::write(&folder.path(name), &text))
            .transpose()?;
    }
    disk::write(
        &folder.path(MISSING),
        &String::from_iter(contents.problems.iter().map(|problem| format!("{problem}\n"))),
    )?;
    folder.finish_restore().map(|()| contents)
}
