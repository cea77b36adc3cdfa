//! The folder of one batch job, as the head node uses it: the record from which a restarted taker adopts the batch job, and
//! its mailbox.

use super::mailbox::{LACKING, Mailbox, MailboxListing, ORDER, WITHDRAWN};
use super::plan::Size;
use super::scheduler::{BatchError, LOG, Refusal};
use crate::error::Context;
use crate::os::account::{Account, acting_as, make_folder};
use crate::os::disk::{off_thread, remove_tree};
use crate::staging::Staged;
use serde::{Deserialize, Serialize};
use space_client::Stop;
use space_model::spec::Tuned;
use space_model::wire::Assignment;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

/// Files that only the taker can write: the batch job's [`Purpose`], and its id once the batch system has assigned one.
pub const RECORD: &str = "record";
pub const ID: &str = "id";
const MAILBOX: &str = "mailbox";

/// What a batch job runs. It is stored so that a restarted taker can adopt the batch job.
#[derive(Serialize, Deserialize)]
pub enum Purpose {
    Job(Box<Assignment>, Staged, #[serde(default, skip_serializing_if = "Option::is_none")] Option<Tuned>),
    Pilot(Size),
}

pub struct BatchFolder {
    /// The name of both the folder and the batch job.
    pub name: String,
    pub path: PathBuf,
    pub account: Option<Account>,
    id: Mutex<Option<String>>,
}

impl BatchFolder {
    pub fn new(parent: &Path, name: String, account: Option<Account>) -> Arc<Self> {
        Arc::new(Self { path: parent.join(&name), name, account, id: Mutex::default() })
    }

    pub fn mailbox(&self) -> Mailbox {
        Mailbox(self.path.join(MAILBOX))
    }

    pub fn set_id(&self, id: Option<String>) {
        *self.id.lock().unwrap_or_else(PoisonError::into_inner) = id;
    }

    pub fn id(&self) -> Option<String> {
        self.id.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Runs `work` on the mailbox with the rights of the batch job's account. This blocks.
    pub fn enter<T>(&self, work: impl FnOnce(&Mailbox) -> io::Result<T>) -> io::Result<T> {
        acting_as(self.account.as_ref(), || work(&self.mailbox())).flatten()
    }

    pub async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let this = self.clone();
        off_thread(move || {
            work(&this).context(|error| format!("the folder {} cannot be used: {error}", this.path.display()))
        })
        .await
    }

    pub async fn with_mailbox<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Mailbox) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.on_disk(|this| this.enter(work)).await
    }

    /// Creates the batch job's folder. The mailbox and `folders` are created inside it, owned by the batch job's account.
    pub async fn create(self: &Arc<Self>, folders: &'static [&'static str]) -> io::Result<()> {
        self.on_disk(move |this| {
            std::fs::create_dir_all(&this.path)?;
            std::fs::set_permissions(&this.path, PermissionsExt::from_mode(0o711))?;
            let mut all = folders.iter().map(|name| this.path.join(name)).chain([this.mailbox().0]);
            all.try_for_each(|folder| make_folder(&folder, this.account.as_ref()))
        })
        .await
    }

    /// Stores the record that lets a restarted taker adopt this batch job.
    pub async fn remember(self: &Arc<Self>, purpose: Purpose) -> io::Result<()> {
        self.on_disk(move |this| Mailbox(this.path.clone()).put(RECORD, &purpose)).await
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

    /// The last lines of the batch job's log, to append to an error message.
    pub async fn log_tail(self: &Arc<Self>) -> Option<String> {
        self.with_mailbox(|mailbox| Ok(mailbox.end_of(LOG))).await.ok().flatten()
    }

    /// The error that one of the batch job's nodes wrote when it exited, if any.
    pub async fn node_error(self: &Arc<Self>) -> Option<BatchError> {
        let read =
            |mailbox: &Mailbox| Ok(mailbox.look()?.exit_files().iter().find_map(|name| mailbox.end_of(name)));
        let message = self.with_mailbox(read).await.ok()??;
        Some(if message.starts_with(LACKING) {
            Refusal::from(message.as_str()).into()
        } else {
            BatchError::Failed(message)
        })
    }

    /// Removes the folder, and passes on the warnings in the batch job's log.
    pub async fn remove(self: &Arc<Self>) {
        let removing = self.on_disk(|this| {
            std::fs::remove_file(this.path.join(RECORD)).ok();
            for warning in this.enter(|mailbox| Ok(mailbox.warnings(LOG))).unwrap_or_default() {
                tracing::warn!(id = this.id(), warning, "a batch job has logged");
            }
            remove_tree(&this.path)
        });
        removing.await.inspect_err(|error| tracing::debug!("{error}")).ok();
    }
}
