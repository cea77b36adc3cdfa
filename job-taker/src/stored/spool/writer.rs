//! Writes the spool on background threads, since a disk can stall. A second thread syncs the results that have outputs, so that a
//! small result never waits for a large copy.

use super::entry::Entry;
use super::folders::Folders;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

/// A result without outputs is synced after this long, since a server that hangs causes no error for a while.
const UNSYNCED: Duration = Duration::from_secs(1);

pub enum WriterCommand {
    Write(Box<Entry>),
    /// The sender is dropped once the entry is safe.
    WriteSynced(Box<Entry>, oneshot::Sender<()>),
    /// The entry is in the unsynced folder already.
    Track(Box<Entry>),
    Sync(String),
    SyncAll,
    Forget(String),
    /// The sender is dropped once all earlier commands are done. With `all_delivered`, pending copies are abandoned.
    Close {
        all_delivered: bool,
        _closed: oneshot::Sender<()>,
    },
}

enum SyncTask {
    MakeSafe(Box<Entry>, Arc<AtomicBool>),
    Remove(String),
}

struct Writer {
    folders: Arc<Folders>,
    unsynced: BTreeMap<String, Box<Entry>>,
    /// Entries that were synced before their upload was tried. Their outputs are hashed only if it fails.
    unhashed: HashMap<String, Box<Entry>>,
    /// When leases are to be synced, earliest first.
    due: VecDeque<(Instant, String)>,
    /// The leases that were passed to the copying thread, each with the flag that cancels its copy.
    copies: HashMap<String, Arc<AtomicBool>>,
    tasks: mpsc::Sender<SyncTask>,
    copier: JoinHandle<()>,
}

pub fn start(folders: Arc<Folders>) -> io::Result<mpsc::Sender<WriterCommand>> {
    let ((commands, inbox), (tasks, queue), copied) = (mpsc::channel(), mpsc::channel(), folders.clone());
    let copier = Builder::new().name("spool-copies".into()).spawn(move || {
        for task in queue {
            match task {
                SyncTask::MakeSafe(mut entry, is_unwanted) => {
                    let folder = copied.unsynced.of_lease(&entry.finished.lease);
                    copied.hash_outputs(&mut entry, &folder, &is_unwanted);
                    copied.make_safe(&entry, &is_unwanted)
                }
                SyncTask::Remove(lease) => copied.remove_entry(&lease),
            }
        }
    })?;
    let (unsynced, unhashed, due, copies) = Default::default();
    let writer = Writer { folders, unsynced, unhashed, due, copies, tasks, copier };
    Builder::new().name("spool".into()).spawn(move || writer.serve(inbox))?;
    Ok(commands)
}

impl Writer {
    fn serve(mut self, commands: mpsc::Receiver<WriterCommand>) {
        loop {
            let wait = self.due.front().map(|(time, _)| time.saturating_duration_since(Instant::now()));
            match commands.recv_timeout(wait.unwrap_or(Duration::MAX)) {
                Ok(WriterCommand::Write(entry)) => self.write(entry),
                Ok(WriterCommand::WriteSynced(entry, _safe)) => {
                    self.folders.make_safe(&entry, &AtomicBool::default());
                    self.unhashed.remove(&entry.finished.lease);
                    if entry.has_files {
                        self.unhashed.insert(entry.finished.lease.clone(), entry);
                    }
                }
                Ok(WriterCommand::Track(entry)) => self.track(entry),
                Ok(WriterCommand::Sync(lease)) => self.sync(lease),
                Ok(WriterCommand::SyncAll) => {
                    let leases: Vec<String> = self.unsynced.keys().cloned().collect();
                    leases.into_iter().for_each(|lease| self.sync(lease));
                }
                Ok(WriterCommand::Forget(lease)) => self.forget(lease),
                Ok(WriterCommand::Close { all_delivered, _closed }) => return self.close(all_delivered),
                Err(RecvTimeoutError::Timeout) => {
                    self.due.pop_front().into_iter().for_each(|(_, lease)| self.sync(lease))
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn write(&mut self, entry: Box<Entry>) {
        let unsynced = &self.folders.unsynced;
        if let Err(error) = entry.write(&unsynced.of_lease(&entry.finished.lease)) {
            tracing::warn!("a result cannot be written to {}: {error}", unsynced.path.display());
        }
        self.track(entry);
    }

    fn track(&mut self, entry: Box<Entry>) {
        let lease = entry.finished.lease.clone();
        self.due.extend((!entry.has_files).then(|| (Instant::now() + UNSYNCED, lease.clone())));
        self.unsynced.insert(lease, entry);
    }

    fn sync(&mut self, lease: String) {
        match self.unsynced.remove(&lease).or_else(|| self.unhashed.remove(&lease)) {
            Some(entry) if entry.has_files => {
                let is_unwanted = self.copies.entry(lease).or_default().clone();
                self.tasks.send(SyncTask::MakeSafe(entry, is_unwanted)).ok();
            }
            Some(entry) => self.folders.make_safe(&entry, &AtomicBool::default()),
            None => {}
        }
    }

    fn forget(&mut self, lease: String) {
        self.unsynced.remove(&lease);
        self.unhashed.remove(&lease);
        match self.copies.remove(&lease) {
            // The copying thread does the removal, so that it happens after the copy.
            Some(is_unwanted) => {
                is_unwanted.store(true, Ordering::Relaxed);
                self.tasks.send(SyncTask::Remove(lease)).ok();
            }
            None => self.folders.remove_entry(&lease),
        }
    }

    fn close(self, all_delivered: bool) {
        self.copies.values().for_each(|is_unwanted| is_unwanted.store(all_delivered, Ordering::Relaxed));
        drop(self.tasks);
        self.copier.join().ok();
    }
}
