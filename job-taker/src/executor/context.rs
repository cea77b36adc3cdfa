//! The resources that all of a taker's jobs share. A context that becomes unusable is replaced by a new one.

use super::software::SoftwareCache;
use super::spawner::{Settings, Spawner};
use super::threads::Threads;
use crate::Site;
use crate::error::Context;
use crate::os::disk::{off_thread, probe, remove_tree};
use crate::site::inherited_env;
use crate::site::policy::Policy;
use crate::staging::{Cache, PathPolicy, SharedInputs, Spares, StagingContext, Store, Uris, UrlCache};
use crate::stored::spool::Spool;
use space_client::Client;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

pub struct JobContext {
    pub client: Client,
    pub site: Site,
    /// This taker's own folder. The spawner removes it, even if the taker is killed.
    pub root: PathBuf,

    pub threads: Threads,
    pub spawner: Arc<Spawner>,
    pub spool: Arc<Spool>,
    pub staging: StagingContext,
    pub software: SoftwareCache,

    pub policy: Arc<Policy>,
}

impl JobContext {
    pub async fn open(
        client: Client,
        site: Site,
        spool: Arc<Spool>,
        policy: Arc<Policy>,
    ) -> io::Result<Self> {
        let (work, own_spool, accounts) = (site.work(), spool.clone(), policy.clone());
        let (own_site, secrets) = (site.clone(), client.access().secret_files());
        let root = off_thread(move || {
            let create = || {
                std::fs::create_dir_all(&work)?;
                let root = tempfile::Builder::new()
                    .prefix("job-taker-")
                    .permissions(PermissionsExt::from_mode(0o700))
                    .tempdir_in(work.canonicalize()?)?;
                if accounts.maps_accounts() {
                    // Mapped accounts must be able to traverse it to reach their jobs' folders.
                    std::fs::set_permissions(root.path(), PermissionsExt::from_mode(0o711))?;
                }
                probe(root.path()).map(|()| root)
            };
            let lasting = own_site.lasting.as_ref().map(|folder| &*folder.path);
            // A pilot's cache is on its own node.
            let own_lasting = lasting.filter(|_| own_site.pilot_of.is_none());
            let root = create().or_else(|_| {
                // The cache may be what has filled the disk.
                own_lasting.iter().for_each(|folder| {
                    ["cache", "urls"].iter().for_each(|part| _ = remove_tree(&folder.join(part)))
                });
                create()
            });
            let root = root.context(|error| {
                let setting = if own_site.pilot_of.is_some() { "work in [pilots]" } else { "--work" };
                format!(
                    "cannot use the work folder {}: {error}; choose another with {setting}",
                    work.display()
                )
            })?;
            accounts.check_reach(root.path())?;
            own_spool.prepare()?;
            let settings =
                Settings::new(&own_site, (root.path().into(), root.path()), accounts.offer.resources);
            let parent = own_lasting.unwrap_or(root.path());
            let cache = Cache::open(parent, &own_site);
            let urls = UrlCache::open(&own_site, (parent, cache.limit));
            Ok((
                root,
                PathPolicy::new(&own_site, secrets).protecting(&settings.scratch),
                settings,
                (cache, urls),
            ))
        });
        let (root, path_policy, settings, (cache, urls)) = root.await?;
        let spawner = Spawner::start(&settings).await?;
        let root = root.keep();

        Ok(Self {
            software: SoftwareCache::new(&root, &site, cache.limit),
            staging: StagingContext {
                client: client.clone(),
                root: root.clone(),
                spool: spool.clone(),
                cache: cache.into(),
                spares: Spares::within(&root).into(),
                store: Store::of(&site),
                shared: SharedInputs::default(),
                uris: Uris::new(&site, client.access(), urls),
                site: site.clone(),
                scratch: settings.scratch,
                path_policy: path_policy.into(),
            },
            threads: Threads::new(&inherited_env(&site)),

            client,
            site,
            root,
            spawner: spawner.into(),
            spool,

            policy,
        })
    }

    /// Checks that the work folders and the spool are writable.
    pub async fn check(&self) -> io::Result<()> {
        let (folders, spool) = ([self.root.clone(), self.staging.scratch.clone()], self.spool.clone());
        off_thread(move || {
            for folder in folders {
                probe(&folder).context(|error| {
                    format!("the work folder {} cannot be used: {error}", folder.display())
                })?;
            }
            spool.prepare()
        })
        .await
    }
}

/// Removes the folders that a killed spawner left behind. They were kept until now because finished jobs still needed theirs.
impl Drop for JobContext {
    fn drop(&mut self) {
        let folders = [self.root.clone(), self.staging.scratch.clone()];
        let remove = move || folders.iter().for_each(|folder| _ = remove_tree(folder));
        match tokio::runtime::Handle::try_current() {
            _ if !self.spawner.is_gone() => {}
            Ok(runtime) => drop(runtime.spawn_blocking(remove)),
            Err(_) => remove(),
        }
    }
}
