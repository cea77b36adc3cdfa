//! What a space's records say of stored files: which there are, who may read them, and where they are mentioned.

pub mod catalogue;
mod grants;
mod mentions;

pub use catalogue::{Edit, Entry};
pub use grants::{Grants, is_granted};
pub use mentions::{Mention, mentions, stored_inputs};

use crate::error::Result;
use crate::store::{Key, Store, Table};
use crate::table::Finished;
use space_model::job::JobInfo;
use std::collections::HashSet;

/// The hashes of the archives among a job's files.
pub fn archives(job: &JobInfo) -> impl Iterator<Item = &str> {
    job.files.values().filter(|content| content.packed > 0).filter_map(|content| content.hash.as_deref())
}

/// The hashes of all outputs that were left at sites, which the server need not have.
pub fn ever_kept(store: &dyn Store) -> Result<HashSet<String>> {
    let mut hashes = HashSet::new();
    store.each(&Key::new(Table::Result), |_, Finished { result, .. }| {
        hashes.extend(result.files.into_values().filter_map(|file| file.kept_at.and(file.hash)));
        Ok(())
    })?;
    Ok(hashes)
}
