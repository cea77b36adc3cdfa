//! What all of a taker's jobs share. One that has become unusable is replaced by a new one.

use super::command::inherited_env;
use super::threads::Threads;
use crate::Site;
use crate::host::disk::{off_thread, probe, remove_tree};
use crate::site::policy::Policy;
use crate::spawner::{Settings, Spawner};
use crate::staging::{Cache, PathPolicy, Uris};
use crate::stored::spool::Spool;
use space_client::Client;
use std::path::PathBuf;
use std::sync::Arc;

pub struct JobContext {
    pub client: Client,
    pub site: Site,
    /// This taker's own folder. The spawner removes it, even if the taker is killed.
    pub root: PathBuf,
    /// Where the jobs have their `TMPDIR`s, which may be the same.
    pub scratch: PathBuf,
    pub threads: Threads,
    pub spawner: Arc<Spawner>,
    pub spool: Arc<Spool>,
    pub cache: Cache,
    pub uris: Uris,
    pub path_policy: Arc<PathPolicy>,
    pub policy: Arc<Policy>,
}

impl JobContext {
    pub async fn open(
        client: Client,
        site: Site,
        spool: Arc<Spool>,
        policy: Arc<Policy>,
    ) -> Result<Self, String> {
        let (work, mending, accounts) = (site.work(), spool.clone(), policy.clone());
        let (fenced, secrets) = (site.clone(), client.access().secret_files());
        let root = off_thread(move || {
            let create = || {
                std::fs::create_dir_all(&work)?;
                let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
                let root = tempfile::Builder::new()
                    .prefix("job-taker-")
                    .permissions(private)
                    .tempdir_in(work.canonicalize()?)?;
                if accounts.maps_accounts() {
                    // They pass through it to their jobs' folders.
                    std::fs::set_permissions(
                        root.path(),
                        std::os::unix::fs::PermissionsExt::from_mode(0o711),
                    )?;
                }
                probe(root.path()).map(|()| root)
            };
            let root = create().map_err(|error| {
                let setting = if fenced.pilot_of.is_some() { "work in [pilots]" } else { "--work" };
                format!(
                    "cannot use the work folder {}: {error}; choose another with {setting}",
                    work.display()
                )
            })?;
            accounts.check_reach(root.path())?;
            mending.prepare()?;
            let settings =
                Settings::new(&fenced, (root.path().into(), root.path()), accounts.offer.resources.cpus);
            Ok((root, PathPolicy::new(&fenced, secrets).protecting(&settings.scratch), settings))
        });
        let (root, path_policy, settings) = root.await?;
        let spawner = Spawner::start(&settings)
            .await
            .map_err(|error| format!("cannot start the process that starts jobs: {error}"))?;
        let root = root.keep();
        Ok(Self {
            cache: Cache::within(&root, &site),
            uris: Uris::new(&site, client.access()),
            threads: Threads::new(&inherited_env(&site)),
            scratch: settings.scratch,
            client,
            site,
            root,
            spawner: spawner.into(),
            spool,
            path_policy: path_policy.into(),
            policy,
        })
    }

    /// Tells why no job can run here, if that is so.
    pub async fn check(&self) -> Result<(), String> {
        let (folders, spool) = ([self.root.clone(), self.scratch.clone()], self.spool.clone());
        off_thread(move || {
            for folder in folders {
                probe(&folder).map_err(|error| {
                    format!("the work folder {} cannot be used: {error}", folder.display())
                })?;
            }
            spool.prepare()
        })
        .await
    }
}

/// A spawner that was killed has left the folders. They stay until now, since jobs that had ended still needed theirs.
impl Drop for JobContext {
    fn drop(&mut self) {
        let folders = [self.root.clone(), self.scratch.clone()];
        let remove = move || folders.iter().for_each(|folder| _ = remove_tree(folder));
        match tokio::runtime::Handle::try_current() {
            _ if !self.spawner.is_gone() => {}
            Ok(runtime) => drop(runtime.spawn_blocking(remove)),
            Err(_) => remove(),
        }
    }
}
