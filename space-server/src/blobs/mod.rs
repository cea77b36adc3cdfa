//! Implements the content-addressed file store of one space: a catalogue in the space, and bytes in a folder or a bucket. Its
//! methods block.

mod blob_store;
mod collect;
mod errors;
pub mod outputs;
mod upload;
mod usage;

pub use blob_store::{BlobStore, MARK, read_range};
pub use collect::Hold;
pub use errors::no_file;
pub use space_core::files::*;
pub use upload::{Allowance, Upload};

use crate::engine::Engine;
use sha2::{Digest, Sha256};
use space_core::error::{Result, refuse};
use space_core::state_machine::EditCatalogue;
use space_model::id::is_hash;
use space_store::{Database, Key, Now, Table, Tx};
use std::collections::HashSet;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use usage::{FileUsage, Members};

pub struct Files {
    blob_store: Arc<BlobStore>,
    database: Database,
    space: u32,
    /// `None` when no server is running, as in a restore.
    engine: Option<Arc<Engine>>,
    /// The uploads that are being written to.
    active: Mutex<HashSet<PathBuf>>,
    /// Caches the contents of the folders that takers asked about most recently.
    members: Mutex<Members>,
    uses: Mutex<FileUsage>,
}

pub fn check_hash(hash: &str) -> Result<()> {
    if !is_hash(hash) {
        refuse!(Invalid, "a file is named by its SHA-256, as 64 lower-case hexadecimal digits");
    }
    Ok(())
}

/// A file in the catalogue.
pub struct Stored {
    blob_store: Arc<BlobStore>,
    name: String,
    pub size: u64,
}

impl Stored {
    /// The file's path or URL, for messages to the operator.
    pub fn place(&self) -> String {
        self.blob_store.show(&self.name)
    }

    pub fn read(&self, range: std::ops::Range<u64>) -> Result<Box<dyn Read + Send>> {
        let hash = catalogue::read_name(&self.name).map_or("", |(hash, _)| hash);
        self.blob_store.read(&self.name, range)?.ok_or_else(|| no_file(hash))
    }

    pub fn read_all(&self) -> Result<Box<dyn Read + Send>> {
        self.read(0..self.size)
    }
}

impl Files {
    pub fn new(
        blob_store: Arc<BlobStore>,
        database: Database,
        space: u32,
        engine: Option<Arc<Engine>>,
    ) -> Self {
        Self {
            blob_store,
            database,
            space,
            engine,
            active: Mutex::default(),
            members: Mutex::default(),
            uses: Mutex::default(),
        }
    }

    fn uses(&self) -> MutexGuard<'_, FileUsage> {
        self.uses.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stored(&self, hash: &str, entry: Entry) -> Stored {
        Stored {
            blob_store: self.blob_store.clone(),
            name: catalogue::name(self.space, hash, entry.copy),
            size: entry.size,
        }
    }

    fn each_entry(&self, mut visit: impl FnMut(&str, Entry) -> Result<()>) -> Result<()> {
        self.database.space(self.space).each(&Key::new(Table::File), |key, entry| visit(key.text()?, entry))
    }

    /// Visits each stored file by its hash.
    pub fn each(&self, mut visit: impl FnMut(&str, Stored) -> Result<()>) -> Result<()> {
        self.each_entry(|hash, entry| visit(hash, self.stored(hash, entry)))
    }

    fn entry(&self, hash: &str) -> Result<Option<Entry>> {
        check_hash(hash)?;
        Tx::new(&*self.database.space(self.space), Now::default()).get(&catalogue::key(hash))
    }

    /// Whether the catalogue lists the file. Its bytes may still be unreachable, for example if a folder is not mounted.
    pub fn is_listed(&self, hash: &str) -> Result<bool> {
        Ok(self.entry(hash)?.is_some())
    }

    /// A file's entry, unless the file is being removed or its blob is missing or has the wrong size. Blobs in a bucket
    /// are not checked, since that is slow.
    fn find(&self, hash: &str) -> Result<Option<Entry>> {
        let leaving = self.uses().leaving(hash);
        let Some(entry) = self.entry(hash)?.filter(|entry| Some(entry.copy) != leaving) else {
            return Ok(None);
        };
        Ok((self.blob_store.is_bucket() || self.is_whole(hash, entry)?).then_some(entry))
    }

    fn is_whole(&self, hash: &str, entry: Entry) -> Result<bool> {
        Ok(self.blob_store.size(&self.stored(hash, entry).name)? == Some(entry.size))
    }

    /// Whether a stored copy can replace an upload with the same hash. In a folder its hash is verified, in a bucket its size.
    fn is_undamaged(&self, hash: &str, entry: Entry) -> Result<bool> {
        if self.blob_store.is_bucket() {
            return self.is_whole(hash, entry);
        }
        let (bytes, mut found) = (self.stored(hash, entry).read_all(), Sha256::new());
        let is_read = bytes.is_ok_and(|bytes| {
            io::copy(&mut io::BufReader::with_capacity(1 << 18, bytes), &mut found).is_ok()
        });
        Ok(is_read && format!("{:x}", found.finalize()) == hash)
    }

    /// Commits the edits, and returns the entries as they are afterwards.
    fn edit(&self, edits: Vec<(String, Edit)>) -> Result<Vec<Option<Entry>>> {
        let mut entries = Vec::new();
        for edits in edits.chunks(256).map(Vec::from) {
            let Some(engine) = &self.engine else {
                let store = self.database.space(self.space);
                let mut tx = Tx::new(&*store, Now::default());
                entries.extend(catalogue::apply(&mut tx, edits)?);
                self.database.apply(self.space, tx.into_changes())?;
                continue;
            };
            entries.extend(futures_executor::block_on(engine.call_as_admin(EditCatalogue(edits)))?);
        }
        Ok(entries)
    }

    /// The size of a stored file, if there is one with this hash.
    pub fn size(&self, hash: &str) -> Result<Option<u64>> {
        Ok(self.find(hash)?.map(|entry| entry.size))
    }

    /// Like [`Self::size`], for each of these files.
    pub fn sizes(&self, hashes: &[String]) -> Result<Vec<Option<u64>>> {
        hashes.iter().map(|hash| self.size(hash)).collect()
    }

    /// Records the size of all that is in a folder, unless that is known, so that the scheduler need not read the listing.
    pub fn measure_folder(&self, tree: &Mention, may_open: &dyn Fn(&str) -> Result<bool>) -> Result<()> {
        if !may_open(&tree.hash)? || self.entry(&tree.hash)?.is_none_or(|entry| entry.members.is_some()) {
            return Ok(());
        }
        let mut bytes = 0u64;
        for hash in self.with_members_in(vec![tree.clone()], may_open)? {
            let entry = may_open(&hash)?.then(|| self.entry(&hash)).transpose()?.flatten();
            bytes = bytes.saturating_add(entry.map_or(0, |entry| entry.size));
        }
        self.edit(vec![(tree.hash.clone(), Edit::Members(bytes))]).map(drop)
    }

    pub fn open(&self, hash: &str) -> Result<Stored> {
        Ok(self.stored(hash, self.entry(hash)?.ok_or_else(|| no_file(hash))?))
    }
}
