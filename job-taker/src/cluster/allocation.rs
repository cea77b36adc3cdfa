//! Manages one batch job, for a job or a pilot: creates its folder, submits it, tracks it and cleans up.

use super::Cluster;
use super::mailbox::{INSTRUCTIONS_FILE, Instructions, Mailbox, MailboxListing, NodeTask, ORDER, WITHDRAWN};
use super::plan::Size;
use super::scheduler::{self, End, KILLED, LOG, Refusal, Request, SCRIPT, SharedLimit, State, shared_limit};
use crate::host::account::{Account, acting_as, make_folder};
use crate::host::disk::{off_thread, remove_tree};
use crate::staging::Staged;
use serde::{Deserialize, Serialize};
use space_client::Stop;
use space_model::wire::Assignment;
use std::collections::HashSet;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use tokio::time::Instant;

/// Files that only the taker can write: the batch job's [`Purpose`], and its id once the batch system has assigned one.
pub const RECORD: &str = "record";
const ID: &str = "id";
/// Multiplies `patience` when a batch job waits at a limit that other jobs may be using up.
const SHARED_PATIENCE: u32 = 30;
/// How long a scheduler may take to examine a new batch job. Until then, it gives no reason even for one that can never start.
const FIRST_SCHEDULING: Duration = Duration::from_secs(10);
pub const MAILBOX: &str = "mailbox";

/// What a batch job runs. It is stored so that a restarted taker can adopt the batch job.
#[derive(Serialize, Deserialize)]
pub enum Purpose {
    Job(Box<Assignment>, Staged),
    Pilot(Size),
}

pub struct Allocation {
    pub cluster: Arc<Cluster>,
    pub name: String,
    pub account: Option<Account>,
    /// An earlier taker may have submitted it.
    is_adopted: bool,
    id: Mutex<Option<String>>,
    /// The batch job looked stuck, and a check did not confirm it.
    may_start: AtomicBool,
}

impl Allocation {
    /// A new batch job's name has 15 characters and starts with a letter, as some batch systems require.
    pub fn new(cluster: &Arc<Cluster>, adopted: Option<String>, account: Option<&Account>) -> Arc<Self> {
        let fresh = || format!("{}{:08x}", cluster.batch_client.prefix, uuid::Uuid::new_v4().as_fields().0);
        let (is_adopted, name) = (adopted.is_some(), adopted.unwrap_or_else(fresh));
        let allocation = Arc::new(Self {
            cluster: cluster.clone(),
            name,
            account: account.cloned(),
            is_adopted,
            id: Mutex::default(),
            may_start: AtomicBool::new(false),
        });
        cluster.register(&allocation);
        allocation
    }

    pub fn folder(&self) -> PathBuf {
        self.cluster.folder.join(&self.name)
    }

    fn mailbox(&self) -> Mailbox {
        Mailbox(self.folder().join(MAILBOX))
    }

    pub fn id(&self) -> Option<String> {
        self.id.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Runs `work` on the mailbox with the rights of the batch job's account. This blocks.
    pub fn enter<T>(&self, work: impl FnOnce(&Mailbox) -> io::Result<T>) -> io::Result<T> {
        acting_as(self.account.as_ref(), || work(&self.mailbox())).flatten()
    }

    async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T, String> {
        let this = self.clone();
        off_thread(move || {
            work(&this)
                .map_err(|error| format!("the folder {} cannot be used: {error}", this.folder().display()))
        })
        .await
    }

    pub async fn with_mailbox<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Mailbox) -> io::Result<T> + Send + 'static,
    ) -> Result<T, String> {
        self.on_disk(|this| this.enter(work)).await
    }

    /// Creates the batch job's folder. The mailbox and `folders` are created inside it, owned by the batch job's account.
    pub async fn create(self: &Arc<Self>, folders: &'static [&'static str]) -> Result<(), String> {
        self.on_disk(move |this| {
            std::fs::create_dir_all(this.folder())?;
            std::fs::set_permissions(this.folder(), PermissionsExt::from_mode(0o711))?;
            let mut all = folders.iter().map(|name| this.folder().join(name)).chain([this.mailbox().0]);
            all.try_for_each(|folder| make_folder(&folder, this.account.as_ref()))
        })
        .await
    }

    /// Stores the record that lets a restarted taker adopt this batch job.
    pub async fn remember(self: &Arc<Self>, purpose: Purpose) -> Result<(), String> {
        self.on_disk(move |this| Mailbox(this.folder()).put(RECORD, &purpose)).await
    }

    pub async fn look(self: &Arc<Self>) -> MailboxListing {
        self.with_mailbox(Mailbox::look).await.unwrap_or_default()
    }

    /// Tries to claim the mailbox before the batch job does. Returns true if the batch job will now never start its task.
    pub async fn withdraw(self: &Arc<Self>) -> bool {
        self.with_mailbox(|mailbox| mailbox.claim(WITHDRAWN))
            .await
            .is_ok_and(|first| first.is_none_or(|first| first == WITHDRAWN))
    }

    pub async fn order(self: &Arc<Self>, stop: Stop) {
        self.with_mailbox(move |mailbox| mailbox.put(ORDER, &stop))
            .await
            .inspect_err(|error| tracing::debug!("{error}"))
            .ok();
    }

    pub fn cancel(&self) {
        self.cluster.batch_client.cancel(&self.name);
    }

    /// The last lines of the batch job's log, to append to an error message.
    pub async fn log_tail(self: &Arc<Self>) -> Option<String> {
        self.with_mailbox(|mailbox| Ok(mailbox.end_of(LOG))).await.ok().flatten()
    }

    fn script(&self, request: &Request, task: &NodeTask) -> String {
        let spread = Some(request).filter(|_| request.nodes > 1 && !matches!(task, NodeTask::Job { .. }));
        scheduler::script(
            &*self.cluster.batch_client.scheduler,
            &self.cluster.program,
            &self.mailbox().0,
            spread,
        )
    }

    /// Looks for the batch job after a submission with an unknown outcome, and returns its id. Ended entries are ignored, since a
    /// refused submission can leave one too.
    async fn find(self: &Arc<Self>) -> Option<String> {
        let listing = self.cluster.batch_client.listing_after(Instant::now()).await;
        let listed = listing.named(&self.name).find(|entry| entry.is_active()).map(|entry| entry.id.clone());
        match listed {
            None => self.look().await.claim.map(|_| String::new()),
            listed => listed,
        }
    }

    /// Submits the batch job, and retries until the batch system accepts it or refuses it for good. Returns its id, which is
    /// empty if the job ran before a query saw it. If the retries create two batch jobs, the mailbox's claim lets only one run.
    pub async fn submit(
        self: &Arc<Self>,
        mut request: Request,
        (site, task): (String, NodeTask),
    ) -> Result<String, String> {
        let mut id = self.on_disk(|this| Ok(Mailbox(this.folder()).end_of(ID))).await?;
        if id.is_none() && self.is_adopted {
            id = self.find().await;
        }
        if id.is_none() {
            let (script, instructions) = (self.script(&request, &task), Instructions { site, task });
            self.with_mailbox(move |mailbox| {
                mailbox.put(INSTRUCTIONS_FILE, &instructions)?;
                mailbox.write(SCRIPT, script)?;
                std::fs::set_permissions(mailbox.0.join(SCRIPT), PermissionsExt::from_mode(0o700))
            })
            .await?;
        }
        (request.name, request.folder) = (self.name.clone(), self.mailbox().0);
        let id = loop {
            if let Some(id) = id {
                break id;
            }
            id = match self.cluster.batch_client.submit(&request, self.account.as_ref()).await {
                Ok(id) => Some(id),
                Err((Refusal::Full, _)) => None,
                Err((Refusal::Away, _)) => self.find().await,
                Err((Refusal::Final, message)) => Some(self.find().await.ok_or(message)?),
            };
        };
        *self.id.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(id.clone()).filter(|id| !id.is_empty());
        let noted = id.clone();
        self.on_disk(move |this| Mailbox(this.folder()).write(ID, noted)).await.ok();
        Ok(id)
    }

    /// Waits until the batch system reports the batch job's end. A script that exits by itself should leave a result, which a
    /// shared file system can be slow to show. So an exit or a disappearance counts only after `lost_after`.
    pub async fn end(self: &Arc<Self>, request: &Request) -> End {
        let (batch_client, mut gone, mut harmless) =
            (&self.cluster.batch_client, None::<Instant>, HashSet::new());
        loop {
            let listing = batch_client.listing_after(Instant::now()).await;
            let entry = listing
                .named(&self.name)
                .max_by_key(|entry| (entry.is_active(), Some(&entry.id) == self.id().as_ref()));
            if let Some(entry) = entry {
                // A site's submit wrapper may have printed a wrong id, so the listed one wins. PBS lists ids without the server.
                let mut id = self.id.lock().unwrap_or_else(PoisonError::into_inner);
                if id.as_ref().is_none_or(|id| id.split('.').next() != Some(&entry.id)) {
                    *id = Some(entry.id.clone());
                }
            }
            match entry.map(|entry| (entry, &entry.state)) {
                Some((entry, State::Stuck)) if !harmless.contains(&entry.reason) => {
                    match batch_client.check_stuck(entry, request).await {
                        Some(Ok(())) => _ = harmless.insert(entry.reason.clone()),
                        Some(Err(why)) => {
                            return batch_client
                                .query_end(&entry.id, true)
                                .await
                                .unwrap_or(End::Unstarted(why));
                        }
                        None => {}
                    }
                    self.may_start.store(true, Ordering::Relaxed);
                }
                Some((_, State::Waiting | State::Running | State::Stuck)) => gone = None,
                Some((_, State::Ended(end))) if *end != End::Exited => return end.clone(),
                _ if gone.get_or_insert_with(Instant::now).elapsed() < self.cluster.site.batch.lost_after => {
                }
                Some(_) => return End::Exited,
                None => return self.query_end().await.unwrap_or(End::Unknown),
            }
        }
    }

    async fn query_end(self: &Arc<Self>) -> Option<End> {
        let (batch_client, noted) = (
            &self.cluster.batch_client,
            self.with_mailbox(|mailbox| Ok(mailbox.look().ok().and_then(|_| mailbox.end_of(KILLED)))),
        );
        match noted.await.ok().flatten().and_then(|noted| batch_client.scheduler.parse_end(&noted)) {
            None => batch_client.query_end(&self.id()?, false).await,
            end => end,
        }
    }

    /// Completes once the batch job seems only to be waiting its turn in the queue. Returns the batch system's reason. Run it
    /// together with [`Self::end`].
    pub async fn ordinary_wait(&self) -> String {
        let (began, mut looks, mut last) = (Instant::now(), 0, None);
        // The first reason that a scheduler gives is often not its last.
        while looks < 6 || (last.is_none() && began.elapsed() < FIRST_SCHEDULING) {
            let listing = self.cluster.batch_client.listing_after(Instant::now()).await;
            let Some(entry) = listing.named(&self.name).find(|entry| entry.waits()) else { continue };
            last.clone_from(&entry.reason);
            looks += match &last {
                // `end` is still checking it, which can take longer than any number of queries.
                _ if entry.state == State::Stuck && !self.may_start.load(Ordering::Relaxed) => 0,
                Some(reason)
                    if shared_limit(reason) == Some(SharedLimit::OfUser) && !listing.any_runs("") =>
                {
                    0
                }
                Some(_) => 2,
                // Some batch systems never give a reason.
                None => 1,
            };
        }
        last.unwrap_or_else(|| "no reason is given".into())
    }

    /// The error that one of the batch job's nodes wrote when it exited, if any.
    pub async fn node_error(self: &Arc<Self>) -> Option<String> {
        let read =
            |mailbox: &Mailbox| Ok(mailbox.look()?.exit_files().iter().find_map(|name| mailbox.end_of(name)));
        self.with_mailbox(read).await.ok().flatten()
    }

    /// Completes when the batch job has waited too long at a [`SharedLimit`] while none of this taker's batch jobs runs.
    pub async fn held_by_limit(&self) -> String {
        let (batch_client, patience, mut since) =
            (&self.cluster.batch_client, self.cluster.site.batch.patience, None);
        loop {
            let listing = batch_client.listing_after(Instant::now()).await;
            let reason = listing
                .named(&self.name)
                .filter(|entry| entry.waits())
                .find_map(|entry| entry.reason.as_ref());
            let reason = reason.filter(|_| !listing.any_runs(&batch_client.prefix));
            let Some((limit, reason)) = reason.and_then(|reason| Some((shared_limit(reason)?, reason)))
            else {
                since = None;
                continue;
            };
            let is_alone = limit == SharedLimit::OfUser && !listing.any_runs("");
            if since.get_or_insert_with(Instant::now).elapsed()
                >= patience.saturating_mul(if is_alone { 1 } else { SHARED_PATIENCE })
            {
                return reason.clone();
            }
        }
    }

    /// Stops tracking the batch job and removes its folder. If it still exists, it finds no mailbox and exits, and is cancelled
    /// too.
    pub async fn discard(self: &Arc<Self>) {
        self.cluster.unregister(&self.name);
        let removing = self.on_disk(|this| {
            std::fs::remove_file(this.folder().join(RECORD)).ok();
            for warning in this.enter(|mailbox| Ok(mailbox.warnings(LOG))).unwrap_or_default() {
                tracing::warn!(id = this.id(), warning, "a batch job has logged");
            }
            remove_tree(&this.folder())
        });
        removing.await.inspect_err(|error| tracing::debug!("{error}")).ok();
    }
}
