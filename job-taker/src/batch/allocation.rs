//! Submits one batch job, for a job or a pilot, and follows it through the queue to its end.

use super::Cluster;
use super::client::Listing;
use super::folder::{BatchFolder, ID};
use super::mailbox::{INSTRUCTIONS_FILE, Instructions, Mailbox, NodeTask};
use super::scheduler::{
    self, BatchError, End, Entry, KILLED, Refusal, Request, SCRIPT, SharedLimit, State, shared_limit,
};
use crate::os::account::Account;
use std::collections::HashSet;
use std::convert::Infallible;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

/// Multiplies `patience` when a batch job waits at a limit that other jobs may be using up.
const SHARED_PATIENCE: u32 = 30;
/// How long a scheduler may take to examine a new batch job. Until then, it gives no reason even for one that can never start.
const FIRST_SCHEDULING: Duration = Duration::from_secs(10);

pub struct Allocation {
    pub cluster: Arc<Cluster>,
    pub folder: Arc<BatchFolder>,
    /// An earlier taker may have submitted it.
    is_adopted: bool,
}

impl Allocation {
    /// A new batch job's name has 15 characters and starts with a letter, as some batch systems require.
    pub fn new(cluster: &Arc<Cluster>, adopted: Option<String>, account: Option<&Account>) -> Arc<Self> {
        let fresh = || format!("{}{:08x}", cluster.client.prefix, uuid::Uuid::new_v4().as_fields().0);
        let (is_adopted, name) = (adopted.is_some(), adopted.unwrap_or_else(fresh));
        let folder = BatchFolder::new(&cluster.folder, name, account.cloned());
        cluster.register(&folder);
        Arc::new(Self { cluster: cluster.clone(), folder, is_adopted })
    }

    pub async fn discard(&self) {
        self.cluster.discard(&self.folder).await;
    }

    pub fn cancel(&self) {
        self.cluster.client.cancel(&self.folder.name);
    }

    fn script(&self, request: &Request, task: &NodeTask) -> String {
        let spread = Some(request).filter(|_| request.nodes > 1 && !matches!(task, NodeTask::Job { .. }));
        scheduler::script(
            &*self.cluster.client.scheduler,
            &self.cluster.program,
            &self.folder.mailbox().0,
            spread,
        )
    }

    /// Looks for the batch job after a submission with an unknown outcome, and returns its id. Ended entries are ignored, since a
    /// refused submission can leave one too.
    async fn find(&self) -> Option<String> {
        let listing = self.cluster.client.listing_after(Instant::now()).await;
        let listed =
            listing.named(&self.folder.name).find(|entry| entry.is_active()).map(|entry| entry.id.clone());
        match listed {
            None => self.folder.look().await.claim.map(|_| String::new()),
            listed => listed,
        }
    }

    /// Submits the batch job, and retries until the batch system accepts it or refuses it for good. Returns its id, which is
    /// empty if the job ran before a query saw it. If the retries create two batch jobs, the mailbox's claim lets only one run.
    pub async fn submit(
        &self,
        mut request: Request,
        (site, task): (String, NodeTask),
    ) -> Result<String, BatchError> {
        let mut id = self.folder.on_disk(|this| Ok(Mailbox(this.path.clone()).end_of(ID))).await?;
        if id.is_none() && self.is_adopted {
            id = self.find().await;
        }
        if id.is_none() {
            let (script, instructions) = (self.script(&request, &task), Instructions { site, task });
            self.folder
                .with_mailbox(move |mailbox| {
                    mailbox.put(INSTRUCTIONS_FILE, &instructions)?;
                    mailbox.write(SCRIPT, script)?;
                    std::fs::set_permissions(mailbox.0.join(SCRIPT), PermissionsExt::from_mode(0o700))
                })
                .await?;
        }
        (request.name, request.folder) = (self.folder.name.clone(), self.folder.mailbox().0);
        let id = loop {
            if let Some(id) = id {
                break id;
            }
            id = match self.cluster.client.submit(&request, self.folder.account.as_ref()).await {
                Ok(id) => Some(id),
                Err(BatchError::QueueFull(_)) => None,
                Err(BatchError::Unreachable(_)) => self.find().await,
                Err(error) => Some(self.find().await.ok_or(error)?),
            };
        };
        self.folder.set_id(Some(id.clone()).filter(|id| !id.is_empty()));
        let noted = id.clone();
        self.folder.on_disk(move |this| Mailbox(this.path.clone()).write(ID, noted)).await.ok();
        Ok(id)
    }

    /// Waits until the batch system reports the batch job's end. A script that exits by itself should leave a result, which a
    /// shared file system can be slow to show. So an exit or a disappearance counts only after `lost_after`.
    pub async fn end(&self, request: &Request) -> End {
        let Err(end) = self.watch(request, |_, _| None::<Infallible>).await;
        end
    }

    /// Follows the batch job until it ends, or until `while_waiting` returns a value. That sees each listing in which the batch
    /// job waits, and if it looks stuck, only after a check that has not confirmed it.
    async fn watch<T>(
        &self,
        request: &Request,
        mut while_waiting: impl FnMut(&Entry, &Listing) -> Option<T>,
    ) -> Result<T, End> {
        let (client, mut gone, mut harmless) = (&self.cluster.client, None::<Instant>, HashSet::new());
        loop {
            let listing = client.listing_after(Instant::now()).await;
            let entry = listing
                .named(&self.folder.name)
                .max_by_key(|entry| (entry.is_active(), Some(&entry.id) == self.folder.id().as_ref()));
            // A site's submit wrapper may have printed a wrong id, so the listed one wins. PBS lists ids without the server.
            if let Some(entry) = entry
                && self.folder.id().is_none_or(|id| id.split('.').next() != Some(&entry.id))
            {
                self.folder.set_id(Some(entry.id.clone()));
            }
            match entry.map(|entry| (entry, &entry.state)) {
                Some((entry, State::Stuck)) if !harmless.contains(&entry.reason) => {
                    match client.check_stuck(entry, request).await {
                        Some(Ok(())) => _ = harmless.insert(entry.reason.clone()),
                        Some(Err(why)) => {
                            let end = client.query_end(&entry.id, true).await;
                            return Err(end.unwrap_or(End::Unstarted(why)));
                        }
                        None => {}
                    }
                }
                Some((_, State::Waiting | State::Running | State::Stuck)) => gone = None,
                Some((_, State::Ended(end))) if *end != End::Exited => return Err(end.clone()),
                _ if gone.get_or_insert_with(Instant::now).elapsed() < self.cluster.site.batch.lost_after => {
                }
                Some(_) => return Err(End::Exited),
                None => return Err(self.query_end().await.unwrap_or(End::Unknown)),
            }
            if let Some(value) =
                entry.filter(|entry| entry.waits()).and_then(|entry| while_waiting(entry, &listing))
            {
                return Ok(value);
            }
        }
    }

    async fn query_end(&self) -> Option<End> {
        let (client, noted) = (
            &self.cluster.client,
            self.folder.with_mailbox(|mailbox| Ok(mailbox.look().ok().and_then(|_| mailbox.end_of(KILLED)))),
        );
        match noted.await.ok().flatten().and_then(|noted| client.scheduler.parse_end(&noted)) {
            None => client.query_end(&self.folder.id()?, false).await,
            end => end,
        }
    }

    /// Like [`Self::end`], but returns the batch system's reason once the batch job seems only to be waiting its turn.
    pub async fn ordinary_wait(&self, request: &Request) -> Result<String, End> {
        let (began, mut looks) = (Instant::now(), 0);
        let while_waiting = |entry: &Entry, listing: &Listing| {
            let is_at_own_limit =
                |reason| shared_limit(reason) == Some(SharedLimit::OfUser) && !listing.any_runs("");
            // Some batch systems never give a reason, so a listing without one counts too.
            looks += entry.reason.as_deref().map_or(1, |reason| if is_at_own_limit(reason) { 0 } else { 2 });
            // The first reason that a scheduler gives is often not its last.
            let is_settled = looks >= 6 && (entry.reason.is_some() || began.elapsed() >= FIRST_SCHEDULING);
            is_settled.then(|| entry.reason.clone().unwrap_or_else(|| "no reason is given".into()))
        };
        self.watch(request, while_waiting).await
    }

    /// Completes when the batch job has waited too long at a [`SharedLimit`] while none of this taker's batch jobs runs.
    pub async fn held_by_limit(&self) -> Refusal {
        let (client, patience, mut since) = (&self.cluster.client, self.cluster.site.batch.patience, None);
        loop {
            let listing = client.listing_after(Instant::now()).await;
            let reason = listing
                .named(&self.folder.name)
                .filter(|entry| entry.waits())
                .find_map(|entry| entry.reason.as_ref());
            let reason = reason.filter(|_| !listing.any_runs(&client.prefix));
            let Some((limit, reason)) = reason.and_then(|reason| Some((shared_limit(reason)?, reason)))
            else {
                since = None;
                continue;
            };
            let is_alone = limit == SharedLimit::OfUser && !listing.any_runs("");
            if since.get_or_insert_with(Instant::now).elapsed()
                >= patience.saturating_mul(if is_alone { 1 } else { SHARED_PATIENCE })
            {
                return reason.as_str().into();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Site;
    use crate::stored::site_folder::SiteFolder;
    use space_client::{Access, Client};

    #[tokio::test]
    async fn an_unusable_folder_is_no_refusal_of_the_size() {
        let work = tempfile::tempdir().unwrap();
        let text = "backend = 'commands'\nmode = 'pilot'\nbatch.poll = '0.01s'\n\
                    commands = { submit = ['false'], list = ['true'], cancel = ['true'], id_variable = 'ID' }";
        let site = Site { work: Some(work.path().into()), ..Site::parse(text).unwrap() };
        let client = Client::new(Access::new("http://localhost", "none")).unwrap();
        let folder = SiteFolder::open(&site, "head", &client).unwrap();
        let cluster = Cluster::open(&site, "head", &folder, &mut Default::default()).await.unwrap();
        let allocation = Allocation::new(&cluster, None, None);
        let submit = || allocation.submit(Request::smallest(Vec::new()), (String::new(), NodeTask::Reach));
        assert!(matches!(submit().await, Err(BatchError::Io(_))));
        allocation.folder.create(&[]).await.unwrap();
        assert!(matches!(submit().await, Err(BatchError::Refused(_))));
    }
}
