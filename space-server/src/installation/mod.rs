//! Opens the configured store and blob store, and checks that they belong together.

mod admin_token;
mod folder;
mod reset;
mod secret_file;
mod secrets;

pub use admin_token::AdminToken;
pub use folder::{Folder, check_format};
pub use reset::{Replace, reset_secrets};
pub use secrets::{Secrets, TLS_KEY, TOKEN, stored_hash};

use crate::blobs::{BlobStore, MARK};
use crate::config::Config;
use crate::registry::names;
use secret_file::SecretFile;
use space_core::error::{Kind, Result, refuse};
use space_store::{Database, Key, Local, Postgres, Table};

/// The setting that names this installation's own subfolder in the blob store.
const FILES: &str = "files";
/// While this setting exists, the database is only partly restored.
pub const RESTORING: &str = "restoring";

/// Opens the configured store. `folder` must have been opened for the same kind, local or PostgreSQL.
pub fn database(config: &Config, folder: &Folder) -> Result<Database> {
    let Some(url) = &config.store else {
        folder.sync_format()?;
        let local = Local::open(&folder.database(), config.thresholds()?)?;
        return folder.upgrade().map(|()| Database::Local(local));
    };
    postgres(url).map(Database::Postgres)
}

/// Opens a database for maintenance, which must not set up an empty one.
pub fn used_postgres(url: &str) -> Result<Postgres> {
    if !Postgres::is_used(url)? {
        refuse!(Invalid, "no server has used this database; name another with --store");
    }
    postgres(url)
}

fn postgres(url: &str) -> Result<Postgres> {
    let postgres = Postgres::open(url)?;
    if postgres.setting(RESTORING)?.is_some() {
        refuse!(
            Conflict,
            "a restore into {} was not finished; run `space-server restore` again",
            postgres.name()
        );
    } else if !postgres.has_fsync()? {
        tracing::warn!(
            "{} has fsync off, so a power cut can destroy all that it holds; turn it on",
            postgres.name()
        );
    }
    Ok(postgres)
}

fn has_files(database: &Database) -> Result<bool> {
    let has_one = |number| {
        Ok::<_, space_core::error::Error>(
            !database.space(number).scan(&Key::new(Table::File).all(), 1)?.is_empty(),
        )
    };
    names(database)?.into_keys().try_fold(false, |found, number| Ok(found || has_one(number)?))
}

/// Opens the blob store. Where several installations might share the location, each uses its own subfolder. A marker file
/// in that proves to a server that it was given the right location.
pub fn blob_store(config: &Config, database: &Database) -> Result<BlobStore> {
    open_blob_store(config, database, true)
}

/// Opens the blob store for reading, without changing anything in a data folder.
pub fn read_only_blob_store(config: &Config, database: &Database) -> Result<BlobStore> {
    open_blob_store(config, database, false)
}

fn open_blob_store(config: &Config, database: &Database, is_for_writing: bool) -> Result<BlobStore> {
    let (files, own) = (config.files(), config.data.join("store").join(FILES));
    let (blob_store, mark) =
        (BlobStore::new(&files, config.data.join("uploads"))?, |name: &str| format!("{name}/{MARK}"));
    let known = match database {
        Database::Postgres(postgres) => postgres.setting(FILES)?,
        Database::Local(_) => space_store::disk::read(&own)?,
    };
    let is_plain_folder = matches!(database, Database::Local(_)) && !blob_store.is_bucket();
    // Garbage collection removes unknown files, and these may be all that is left of another store's results.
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
                Database::Postgres(postgres) => postgres.get_or_insert(FILES, &proposal)?,
                Database::Local(_) => space_store::disk::write(&own, &proposal).map(|()| proposal)?,
            }
        }
    };
    // If S3 is unavailable, the server still starts, and checks the marker file later.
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
