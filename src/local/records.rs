//! Records in each store which runs it holds, so that a later command can find one without opening every store.

use super::fingerprint::Fingerprint;
use super::stores;
use crate::failure::{ErrorContext, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::xxh3_128;

/// A hash of a folder's real path, which need not be UTF-8. None if there is no such folder.
pub fn folder_id(folder: &Path) -> Option<String> {
    Some(format!("{:032x}", xxh3_128(folder.canonicalize().ok()?.as_os_str().as_bytes())))
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The folder that the command was given in, and its `--into`, by [`folder_id`].
    pub folder: String,
    pub into: Option<String>,
    pub batch: u64,
    pub key: Option<String>,
    pub started: Timestamp,
    /// Its jobs have succeeded, and their results were saved.
    pub is_complete: bool,
    /// Its jobs were added while their pipe flowed, so `fingerprint` covers only the first of them.
    pub is_stream: bool,
    pub fingerprint: Fingerprint,
    /// A hash of each variable that its jobs inherit.
    pub variables: BTreeMap<String, u64>,
    /// The same for the scripts that they run in place.
    pub scripts: BTreeMap<String, u64>,
    #[serde(skip)]
    pub store: PathBuf,
}

impl Record {
    fn path(&self) -> PathBuf {
        self.store.join(format!("run-{}-{}.json", self.folder, self.batch))
    }

    /// Writes the record so that it survives a power cut.
    pub fn save(&self) -> Result {
        let save = || -> io::Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(&self.store)?;
            file.write_all(&serde_json::to_vec(self)?)?;
            file.as_file().sync_data()?;
            file.persist(self.path())?;
            self.store.ancestors().take(2).try_for_each(|folder| File::open(folder)?.sync_all())
        };
        save().within(format_args!("the run cannot be recorded in {}", self.store.display()))
    }

    /// Whether a later run has completed the same jobs in the same folder, so that nobody needs this one.
    pub fn is_replaced_by(&self, later: &Self) -> bool {
        later.is_complete
            && self.key.is_none()
            && !self.is_stream
            && !later.is_stream
            && self.started < later.started
            && self.folder == later.folder
            && later.fingerprint.differences(&self.fingerprint).is_empty()
    }

    pub fn remove(&self) {
        fs::remove_file(self.path()).ok();
    }

    /// The runs of one folder or of all in a store, oldest first.
    pub fn all_in(store: &Path, folder: Option<&str>) -> Vec<Self> {
        let start = format!("run-{}", folder.unwrap_or_default());
        let files = fs::read_dir(store).into_iter().flatten().flatten();
        let files = files.filter(|file| file.file_name().as_bytes().starts_with(start.as_bytes()));
        let records = files.filter_map(|file| serde_json::from_slice(&fs::read(file.path()).ok()?).ok());
        let mut records: Vec<_> = records.map(|record| Self { store: store.into(), ..record }).collect();
        records.sort_by_key(|record| record.started);
        records
    }

    /// The latest run with this key, from any folder.
    pub fn with_key(key: &str) -> Option<Self> {
        let records = stores::for_keys(key).into_iter().flat_map(|store| Self::all_in(&store, None));
        records.filter(|record| record.key.as_deref() == Some(key)).max_by_key(|record| record.started)
    }

    /// The runs that were started in a folder, oldest first.
    pub fn of_folder(folder: &str) -> Vec<Self> {
        let mut records: Vec<_> =
            stores::all().iter().flat_map(|store| Self::all_in(store, Some(folder))).collect();
        records.sort_by_key(|record| record.started);
        records
    }
}
