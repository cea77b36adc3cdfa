//! What the staging of all of a taker's jobs shares.

use super::{Cache, Uris};
use crate::stored::spool::Spool;
use space_client::Client;
use std::path::PathBuf;
use std::sync::Arc;

pub struct StagingContext {
    pub client: Client,
    /// The taker's own folder, which holds the files that are in transit.
    pub root: PathBuf,
    pub spool: Arc<Spool>,
    pub cache: Cache,
    pub uris: Uris,
    /// The site runs the jobs of many owners.
    pub serves_many: bool,
}
