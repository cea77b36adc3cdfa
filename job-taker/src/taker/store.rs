//! Carries out the server's orders for the outputs that the site keeps.

use super::{Taker, TaskResult};
use crate::Site;
use crate::os::disk::off_thread;
use crate::os::host;
use crate::staging::Store;
use crate::transfer::{self, AT_ONCE, retry_through_outage};
use futures_util::future::OptionFuture;
use space_model::spec::SiteStore;
use space_model::wire::{FileOrders, KeptFile};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;

/// How often the store is listed, so that the files of attempts that never got a result are removed.
const LISTING: Duration = Duration::from_secs(600);

const RESENDING: Duration = Duration::from_secs(30);

/// What the taker offers of its store. This blocks.
pub fn offer(site: &Site) -> Option<SiteStore> {
    let (store, lasting) = (Store::of(site)?, site.lasting.as_ref()?);
    let fair = || (host::free_disk(&lasting.path).unwrap_or(0) + store.list().1) / 2;
    // A taker whose time runs out would have none to save its files.
    let limit = || if site.time.is_some() { 0 } else { site.store.unwrap_or_else(fair) };
    Some(SiteStore { id: store.id.clone(), limit: site.pilot_of.is_none().then(limit) })
}

pub(super) struct StoreState {
    sending: BTreeSet<KeptFile>,
    turns: Arc<Semaphore>,
    pub next_listing: Option<Duration>,
    /// Removals that are under way.
    removing: usize,
    /// When a drain began to save the store.
    saving_since: Option<Duration>,
}

impl Default for StoreState {
    fn default() -> Self {
        let turns = Semaphore::new(AT_ONCE).into();
        Self { sending: BTreeSet::new(), turns, next_listing: None, removing: 0, saving_since: None }
    }
}

pub(super) enum StoreResult {
    Listed(Vec<KeptFile>),
    /// A file, and whether the server has it now.
    Sent(KeptFile, bool),
    Removed,
}

impl Taker {
    pub(super) fn managed_store(&self) -> Option<Store> {
        self.context.staging.store.clone().filter(|_| self.context.site.pilot_of.is_none())
    }

    pub(super) fn list_store(&mut self) {
        let Some(store) = self.managed_store() else { return };
        self.store.next_listing = Some(self.now() + LISTING);
        let listing = off_thread(move || Ok(store.list().0));
        self.tasks.push(Box::pin(async {
            TaskResult::Store(StoreResult::Listed(listing.await.unwrap_or_default()))
        }));
    }

    pub(super) fn follow_file_orders(&mut self, FileOrders { send, remove, .. }: FileOrders) {
        if send.is_empty() && remove.is_empty() {
            return;
        }
        let Some(store) = self.managed_store() else { return };
        for file in send.into_iter().filter(|file| self.store.sending.insert(file.clone())) {
            let (context, store, turns, wanted) =
                (self.context.clone(), store.clone(), self.store.turns.clone(), file.clone());
            let sending = async move {
                let (_turn, hash) = (turns.acquire().await, wanted.hash.clone());
                let path = off_thread(move || Ok(store.path(&wanted))).await.ok().flatten();
                let send = || async {
                    if !context.client.missing_files(vec![hash.clone()]).await?.is_empty() {
                        let path =
                            path.as_ref().ok_or_else(|| space_client::Error::Local("it is gone".into()))?;
                        transfer::upload(&context.client, &context.site.link.up, path, Some(&hash)).await?;
                    }
                    Ok(())
                };
                while let Err(error) = retry_through_outage(&send).await {
                    let read = OptionFuture::from(path.as_deref().map(space_client::hash_file)).await;
                    if !read.is_some_and(|read| read.is_ok_and(|file| file.hash == hash)) {
                        tracing::warn!("a kept file is gone or damaged, so its job will run again: {error}");
                        return false;
                    }
                    // This is the only copy, so it is not given up for a refusal.
                    tracing::warn!("a kept file cannot be sent, and is tried again: {error}");
                    tokio::time::sleep(RESENDING).await;
                }
                true
            };
            self.tasks.push(Box::pin(async { TaskResult::Store(StoreResult::Sent(file, sending.await)) }));
        }
        if !remove.is_empty() {
            let context = self.context.clone();
            self.store.removing += 1;
            self.tasks.push(Box::pin(async move {
                let cache = context.staging.cache.clone();
                let removing = tokio::task::spawn_blocking(move || {
                    cache.drop_links(&remove.iter().map(|file| &*file.hash).collect());
                    store.remove(&remove);
                });
                removing.await.ok();
                context.staging.trim().await;
                TaskResult::Store(StoreResult::Removed)
            }));
        }
    }

    pub(super) fn note_store_result(&mut self, result: StoreResult) {
        match result {
            StoreResult::Listed(files) => {
                if self.store.saving_since.is_some() {
                    self.core.begin_saving(!files.is_empty());
                }
                self.core.note_kept(files);
            }
            StoreResult::Sent(file, is_sent) => {
                self.store.sending.remove(&file);
                self.core.note_sent(file, is_sent);
            }
            StoreResult::Removed => self.store.removing -= 1,
        }
    }

    /// For a taker that has drained: has what is still needed of its store sent to the server, and says whether it may leave.
    /// It does not wait long for a server that is away, since the files stay for the next taker.
    pub(super) fn has_saved(&mut self) -> bool {
        if !self.joined || self.managed_store().is_none() {
            return true;
        }
        let now = self.now();
        let Some(since) = self.store.saving_since.filter(|_| self.outage.is_some()) else {
            if self.store.saving_since.replace(now).is_none() {
                self.list_store();
            }
            return self.core.has_saved() && self.store.removing == 0;
        };
        self.core.has_saved() || now > since + self.lease
    }
}
