//! What the staging of all of a taker's jobs shares.

use super::{Cache, JobPaths, PathPolicy, Rights, SharedInputs, Spares, Store, Uris, temporary_name};
use crate::Site;
use crate::error::JobError;
use crate::os::account::Account;
use crate::stored::spool::Spool;
use space_client::Client;
use space_model::wire::Assignment;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub struct StagingContext {
    pub client: Client,
    pub site: Site,
    /// The taker's own folder, which holds the files that are in transit.
    pub root: PathBuf,
    /// The parent of the jobs' `TMPDIR`s. It may be the same as `root`.
    pub scratch: PathBuf,
    pub spool: Arc<Spool>,
    pub cache: Arc<Cache>,
    pub spares: Arc<Spares>,
    pub store: Option<Store>,
    pub shared: SharedInputs,
    pub uris: Uris,
    pub path_policy: Arc<PathPolicy>,
}

impl StagingContext {
    pub fn paths<'a>(
        &self,
        job: &'a Assignment,
        account: Option<&Account>,
        folder: &'a Path,
    ) -> Result<JobPaths<'a>, JobError> {
        let rights = Rights::new(self.path_policy.clone(), account.cloned(), folder);
        // Allow the job's TMPDIR too, since a link among its files may lead there.
        let rights = rights.with_folder(&self.temporary(folder));
        Ok(JobPaths::new(&self.site, rights, job, folder)?)
    }

    /// The `TMPDIR` of the job with this folder, if it runs on this machine.
    pub fn temporary(&self, folder: &Path) -> PathBuf {
        self.scratch.join(temporary_name(folder))
    }

    /// Brings the cache back within its limit. Spare copies get only the room that is left.
    pub async fn trim(&self) {
        if let Some(bytes) = self.uris.cache.trim().await {
            self.cache.for_urls.store(bytes, std::sync::atomic::Ordering::Relaxed);
        }
        self.cache.trim().await;
        if !self.spares.is_empty() {
            let (spares, room) = (self.spares.clone(), self.cache.room());
            tokio::task::spawn_blocking(move || spares.trim(room)).await.ok();
        }
    }
}
