//! What a space's records say of stored files: which there are, who may read them, and where they are mentioned.

pub mod catalogue;
mod grants;
mod mentions;

pub use catalogue::{Edit, Entry, apply as edit_catalogue, read_name};
pub use grants::{Grants, is_granted};
pub use mentions::{Mention, mentions, stored_inputs};

use space_model::job::JobInfo;

/// The hashes of the archives among a job's files.
pub fn archives(job: &JobInfo) -> impl Iterator<Item = &str> {
    job.files.values().filter(|content| content.packed > 0).filter_map(|content| content.hash.as_deref())
}
