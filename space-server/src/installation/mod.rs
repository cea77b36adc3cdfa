//! Opens the store and the place for files that a configuration names, and sees that they belong together.

mod folder;
mod reset;
mod secret_file;
mod secrets;

pub use folder::{Folder, check_format};
pub use reset::{Replace, reset_secrets};
pub use secrets::{Secrets, TLS_KEY, TOKEN, stored_hash};

use crate::Config;
use crate::error::{Kind, Result, refuse};
use crate::files::{BlobStore, MARK};
use crate::registry::names;
use crate::store::{Database, Key, Local, Postgres, Table};
use secret_file::SecretFile;

/// The setting with the name of the installation's own folder among the files.
const FILES: &str = "files";
/// While this setting exists, the database is only partly restored.
pub const RESTORING: &str = "restoring";

/// The folder must have been opened for this kind of store.
pub fn database(config: &Config, folder: &Folder) -> Result<Database> {
    let Some(url) = &config.store else {
        folder.sync_format()?;
        let local = Local::open(&folder.database(), config.thresholds()?)?;
        return folder.upgrade().map(|()| Database::Local(local));
    };
    postgres(url).map(Database::Postgres)
}

pub fn postgres(url: &str) -> Result<Postgres> {
    let postgres = Postgres::open(url)?;
    if postgres.setting(RESTORING)?.is_some() {
        refuse!(
            Conflict,
            "a restore into {} was not finished; run `space-server restore` again",
            postgres.name()
        );
    } else if !postgres.syncs()? {
        tracing::warn!(
            "{} has fsync off, so a power cut can destroy all that it holds; turn it on",
            postgres.name()
        );
    }
    Ok(postgres)
}

fn has_files(database: &Database) -> Result<bool> {
    let has_one = |number| {
        Ok::<_, crate::Error>(!database.space(number).scan(&Key::new(Table::File).all(), 1)?.is_empty())
    };
    names(database)?.into_keys().try_fold(false, |found, number| Ok(found || has_one(number)?))
}

/// Where several installations may meet, each keeps to a folder of its own. A mark in it shows a server
/// that it has been given the right place.
pub fn blob_store(config: &Config, database: &Database) -> Result<BlobStore> {
    open_shelf(config, database, true)
}

/// The same for reading a data folder's files, which changes nothing in it.
pub fn shelf_to_read(config: &Config, database: &Database) -> Result<BlobStore> {
    open_shelf(config, database, false)
}

fn open_shelf(config: &Config, database: &Database, is_for_writing: bool) -> Result<BlobStore> {
    let (files, own) = (config.files(), config.data.join("store").join(FILES));
    let (blob_store, mark) =
        (BlobStore::new(&files, config.data.join("uploads"))?, |name: &str| format!("{name}/{MARK}"));
    let known = match database {
        Database::Postgres(postgres) => postgres.setting(FILES)?,
        Database::Local(_) => crate::disk::read(&own)?,
    };
    let is_plain_folder = matches!(database, Database::Local(_)) && !blob_store.is_bucket();
    // A store removes the files that it does not know, and these may be all that is left of another's results.
    let has_foreign_files = known.is_none()
        && is_plain_folder
        && is_for_writing
        && !has_files(database)?
        && blob_store.holds_files();
    if has_foreign_files {
        tracing::warn!(
            "the numbered folders in {} hold files of another store, so this one keeps its own beside them; remove them once that store is of no more use",
            files.display()
        );
    }
    let name = match known {
        Some(name) => name,
        None if is_plain_folder && !has_foreign_files => return Ok(blob_store),
        None if has_files(database)? => String::new(),
        None => {
            let proposal = uuid::Uuid::new_v4().simple().to_string();
            blob_store.put_empty(&mark(&proposal))?;
            match database {
                Database::Postgres(postgres) => postgres.agree(FILES, &proposal)?,
                Database::Local(_) => crate::disk::write(&own, &proposal).map(|()| proposal)?,
            }
        }
    };
    // A server starts during an outage of S3 too, and looks for the mark later.
    let blob_store = blob_store.within(&name);
    if name.is_empty() || blob_store.check_mark().is_err_and(|error| error.kind != Kind::Unavailable) {
        refuse!(
            Conflict,
            "the files of this store are not in {}; give all its servers the same shared folder or bucket with --files, and move files only by backup and restore",
            files.display()
        );
    }
    Ok(blob_store)
}
