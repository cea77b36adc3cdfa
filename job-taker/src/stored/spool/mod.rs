//! Keeps results on disk until the server has them, so that they survive a crash of the taker or a reboot.
//!
//! A result is first written, unsynced, to a folder beside the jobs' folders, where its outputs need only a hard link. If it has
//! to wait for the server, it is copied to a persistent folder and synced. So while the server responds, no output is written
//! twice, and a home on a network file system is not written to at all.
//!
//! Synced entries carry checksums. A damaged entry is delivered as a failure of the site.
//!
//! Each incarnation has its own folders, and a new taker takes over those that nobody has locked. A format with a different
//! layout needs a different folder name, or older takers would remove it.

mod entry;
mod folder;
mod folders;
mod location;
mod takeover;
#[cfg(test)]
mod tests;
mod writer;

pub use location::Location;

use super::fingerprint;
use crate::error::{Context, JobError};
use crate::link::Meter;
use crate::os::disk::{link_to_open_file, off_thread};
use crate::transfer::{AT_ONCE, retry_through_outage};
use entry::{Entry, Hashes};
use folders::Folders;
use futures_util::{StreamExt, TryFutureExt, stream};
use rustix::fs::{AtFlags, CWD};
use space_client::Client;
use space_model::job::{Cause, Content, JobResult};
use space_model::wire::{Finished, StoredFile};
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use tokio::sync::oneshot;
use writer::WriterCommand;

/// A taker delivers a dead taker's results only if these values match.
pub struct Owner<'a> {
    /// Included because locks may not work between machines that share a file system.
    pub host: &'a str,
    pub space: &'a str,
    pub pilot_of: Option<&'a str>,
}

pub struct Spool {
    folders: Arc<Folders>,
    incarnation: String,
    /// The name prefix of this machine's folders for this space.
    prefix: String,
    /// The name prefix of the folders that this site's pilots have handed over to pilots on any machine.
    shared_prefix: Option<String>,
    commands: mpsc::Sender<WriterCommand>,
}

/// Whether what was uploaded is the output that was stashed.
fn is_intact(stashed: &Content, uploaded: &StoredFile, hashes: &Hashes) -> bool {
    let hash = stashed.hash.as_ref().and_then(|name| hashes.get(name));
    uploaded.size == stashed.size && hash.is_none_or(|hash| *hash == uploaded.hash)
}

impl Spool {
    /// Nothing is written before [`Self::prepare`].
    pub fn new(location: &Location, owner: &Owner<'_>, incarnation: &str) -> io::Result<Arc<Self>> {
        let prefix_for = |whose: &str| format!("{:016x}-", fingerprint(&format!("{whose} {}", owner.space)));
        let prefix = prefix_for(owner.host);
        let shared_prefix = owner.pilot_of.map(|site| prefix_for(&format!("pilots of {site}")));
        let folders = Arc::new(Folders::new(location, &format!("{prefix}{incarnation}"))?);
        let commands = writer::start(folders.clone())?;
        Ok(Arc::new(Self { folders, incarnation: incarnation.into(), prefix, shared_prefix, commands }))
    }

    /// Makes its unsynced folder, unless that is there and usable. This blocks.
    pub fn prepare(&self) -> io::Result<()> {
        let unsynced = &self.folders.unsynced;
        unsynced.prepare().context(|error| {
            format!(
                "cannot use the spool {}: {error}; choose another place with --spool",
                unsynced.base.display()
            )
        })
    }

    fn command(&self, command: WriterCommand) {
        self.commands.send(command).ok();
    }

    /// Adds an output that is too large to be sent inline, as a hard link if possible. Otherwise it is copied, or symlinked if
    /// the original `stays` in place.
    pub async fn stash(&self, lease: &str, mut file: File, stays: bool) -> io::Result<Content> {
        let (folder, name) =
            (self.folders.unsynced.of_lease(lease), uuid::Uuid::new_v4().simple().to_string().repeat(2));
        let stash = move || {
            let (from, to) = (link_to_open_file(&file), folder.join(&name));
            fs::create_dir_all(folder)?;
            rustix::fs::linkat(CWD, &from, CWD, &to, AtFlags::SYMLINK_FOLLOW).or_else(|_| match stays {
                true => std::os::unix::fs::symlink(fs::read_link(&from)?, &to),
                false => io::copy(&mut file, &mut File::create(&to)?).map(drop),
            })?;
            Ok(Content::stored(name, fs::metadata(to)?.len()))
        };
        off_thread(stash).await
    }

    /// An output that was taken over may be only in a persistent folder.
    async fn find_output(&self, lease: &str, name: &str) -> PathBuf {
        for path in self.folders.all().map(|folder| folder.of_lease(lease).join(name)) {
            if tokio::fs::try_exists(&path).await.unwrap_or(false) {
                return path;
            }
        }
        self.folders.unsynced.of_lease(lease).join(name)
    }

    /// Uploads the stashed outputs. Retries through any outage of the server, until `unwanted` completes.
    pub async fn upload(
        &self,
        (client, meter): (&Client, &Meter),
        lease: &str,
        mut result: JobResult,
        unwanted: impl Future<Output = ()>,
    ) -> JobResult {
        let names: Vec<String> = result.uploads().filter_map(|content| content.hash.clone()).collect();
        let uploads = stream::iter(names).map(|name| async move {
            let upload = || async {
                crate::transfer::upload(client, meter, &self.find_output(lease, &name).await, None).await
            };
            // Sync the entry if an upload fails. The server may answer exchanges even though it cannot store files.
            retry_through_outage(|| upload().inspect_err(|_| self.command(WriterCommand::Sync(lease.into()))))
                .await
                .map_err(JobError::transfer)
        });
        let (uploads, mut failure): (Vec<_>, _) =
            (uploads.buffered(AT_ONCE).take_until(unwanted).collect().await, None);
        let uploads = uploads.into_iter().chain(std::iter::repeat_with(|| Err(JobError::Ended)));
        let waited = self.folders.hashes().get(lease).cloned();
        for (content, uploaded) in result.contents_mut().filter(|content| content.is_upload()).zip(uploads) {
            match uploaded {
                Ok(stored) if waited.as_ref().is_some_and(|hashes| !is_intact(content, &stored, hashes)) => {
                    tracing::warn!("an output was damaged in the spool, so its attempt fails");
                    *content = Content::inline(Vec::new());
                    failure = Some(JobError::transfer("it was damaged in the taker's spool"));
                }
                Ok(stored) => (content.hash, content.size) = (Some(stored.hash), stored.size),
                Err(error) => (*content, failure) = (Content::inline(Vec::new()), Some(error)),
            }
        }
        failure
            .into_iter()
            .for_each(|error| result.fail(Cause::Staging, format!("an output cannot be stored: {error}")));
        result
    }

    /// Queues a result for writing. It soon survives a crash of the taker, and after [`Self::sync`] also a power cut.
    pub fn keep(&self, finished: Finished, has_files: bool) {
        self.command(WriterCommand::Write(Entry::new(finished, has_files).into()));
    }

    /// Completes once the result is safe from a power cut.
    pub async fn keep_synced(&self, finished: Finished, has_files: bool) {
        let (safe, waiting) = oneshot::channel();
        self.command(WriterCommand::WriteSynced(Entry::new(finished, has_files).into(), safe));
        waiting.await.ok();
    }

    pub fn sync(&self) {
        self.command(WriterCommand::SyncAll);
    }

    pub fn forget(&self, lease: String) {
        self.command(WriterCommand::Forget(lease));
    }

    /// Removes the spool's folders if the server has all results (`all_delivered`). Otherwise leaves them for a later taker.
    pub async fn close(&self, all_delivered: bool) {
        let (_closed, closing) = oneshot::channel();
        self.command(WriterCommand::Close { all_delivered, _closed });
        closing.await.ok();
        if all_delivered {
            self.folders.all().for_each(folder::Folder::remove);
        } else {
            self.hand_over();
            self.folders.all().for_each(folder::Folder::unlock);
        }
    }
}
