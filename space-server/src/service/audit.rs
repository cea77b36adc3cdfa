//! Writes and reads the audit log, which is one file of JSON lines for each day. A flood of similar requests is summarized.

use jiff::Timestamp;
use jiff::civil::Date;
use space_core::error::{Kind, Result};
use space_model::limits;
use space_model::wire::{AuditEntry, AuditPage};
use space_store::disk::{create_folder, failure};
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, Seek, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

const MINUTE: Duration = Duration::from_secs(60);
/// The most lines that may wait to be written. Further requests are only counted.
const BACKLOG: usize = 10_000;

/// Requests are similar if they have the same user, method, route and status.
pub type RequestClass = (Option<Arc<str>>, &'static str, &'static str, u16);

/// For each class of request in this minute: how many got their own line, and the summary line for the rest.
type Tallies = Mutex<HashMap<RequestClass, (u64, Option<AuditEntry>)>>;

enum AuditCommand {
    Write(AuditEntry),
    Sync(oneshot::Sender<()>),
}

pub struct Audit {
    folder: PathBuf,
    tallies: Arc<Tallies>,
    orders: mpsc::SyncSender<AuditCommand>,
}

fn day(time: Timestamp) -> Date {
    jiff::tz::Offset::UTC.to_datetime(time).date()
}

fn days(folder: &Path) -> Vec<(Date, PathBuf)> {
    let dated = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_suffix(".jsonl")?.parse().ok()?, entry.path()))
    };
    let mut days: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(dated).collect();
    days.sort();
    days
}

/// The file is reopened each time, so that it can be moved away.
fn append(folder: &Path, entries: &[AuditEntry], syncs: bool) -> io::Result<()> {
    let path = folder.join(format!("{}.jsonl", day(Timestamp::now())));
    let mut file = File::options().create(true).read(true).append(true).mode(0o600).open(path)?;
    let mut last = [b'\n'];
    file.metadata()?.len().checked_sub(1).map(|end| file.read_at(&mut last, end)).transpose()?;
    // A crash or a full disk may have cut the last line short.
    let mut lines = if last == [b'\n'] { Vec::new() } else { vec![b'\n'] };
    for entry in entries {
        serde_json::to_writer(&mut lines, entry)?;
        lines.push(b'\n');
    }
    file.write_all(&lines)?;
    if syncs { file.sync_data() } else { Ok(()) }
}

/// The main loop of the audit log's thread.
fn serve(folder: &Path, retain: Duration, tallies: &Tallies, orders: &mpsc::Receiver<AuditCommand>) {
    let (mut minute_ends, mut is_unsynced) = (Instant::now(), false);
    loop {
        let first = match orders.recv_timeout(minute_ends.saturating_duration_since(Instant::now())) {
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        let (mut entries, mut waiting, is_over) = (Vec::new(), Vec::new(), minute_ends <= Instant::now());
        for order in first.into_iter().chain(orders.try_iter().take(BACKLOG)) {
            match order {
                AuditCommand::Write(entry) => entries.push(entry),
                AuditCommand::Sync(waiter) => waiting.push(waiter),
            }
        }
        let syncs = is_over || !waiting.is_empty();
        if syncs {
            let mut tallies = tallies.lock().unwrap_or_else(PoisonError::into_inner);
            entries.extend(tallies.values_mut().filter_map(|(_, rest)| rest.take()));
            tallies.retain(|_, _| !is_over);
        }
        if !entries.is_empty() || syncs && is_unsynced {
            append(folder, &entries, syncs)
                .unwrap_or_else(|error| tracing::error!("the audit log cannot be written: {error}"));
            is_unsynced = !syncs;
        }
        if is_over {
            let oldest = day(Timestamp::now().saturating_sub(retain).unwrap_or(Timestamp::MIN));
            days(folder)
                .into_iter()
                .filter(|(day, _)| *day < oldest)
                .for_each(|(_, path)| _ = fs::remove_file(path));
            minute_ends = Instant::now() + MINUTE;
        }
    }
}

impl Audit {
    pub(crate) fn open(folder: PathBuf, retain: Duration) -> Result<Self> {
        let (orders, inbox) = mpsc::sync_channel(BACKLOG);
        let (place, tallies) = (folder.clone(), Arc::<Tallies>::default());
        let counted = tallies.clone();
        create_folder(&folder)
            .and_then(|()| {
                std::thread::Builder::new()
                    .name("audit".into())
                    .spawn(move || serve(&place, retain, &counted, &inbox))
            })
            .map_err(failure(&folder))?;
        Ok(Self { folder, tallies, orders })
    }

    /// In each minute, the first `lines` requests of a class get a line each, and the rest share one. Returns whether this
    /// request got its own line.
    pub fn record(&self, request_class: RequestClass, lines: u64, entry: impl Fn() -> AuditEntry) -> bool {
        let mut tallies = self.tallies.lock().unwrap_or_else(PoisonError::into_inner);
        let (written, rest) = tallies.entry(request_class).or_default();
        if *written < lines
            && self.orders.try_send(AuditCommand::Write(AuditEntry { count: 1, ..entry() })).is_ok()
        {
            *written += 1;
            true
        } else {
            rest.get_or_insert_with(entry).count += 1;
            false
        }
    }

    /// Returns once all that was recorded is on disk.
    pub async fn sync(&self) {
        let (waiter, synced) = oneshot::channel();
        if let Err(mpsc::TrySendError::Full(order)) = self.orders.try_send(AuditCommand::Sync(waiter)) {
            let orders = self.orders.clone();
            tokio::task::spawn_blocking(move || _ = orders.send(order));
        }
        synced.await.ok();
    }

    /// Reads a page of the log, which may be empty although more pages follow. This blocks.
    pub(super) fn read(
        &self,
        since: Timestamp,
        user: Option<&str>,
        after: Option<&str>,
        max: usize,
    ) -> Result<AuditPage> {
        let cursor = |text: &str| {
            text.split_once('_').and_then(|(day, offset)| day.parse().ok().zip(offset.parse::<u64>().ok()))
        };
        let (first, offset) = match after {
            Some(after) => cursor(after)
                .ok_or_else(|| Kind::Invalid.because("after must be the next of an earlier page"))?,
            None => (day(since), 0),
        };
        let (mut page, mut looked_at) = (AuditPage::default(), 0);
        for (day, path) in days(&self.folder).into_iter().filter(|(day, _)| *day >= first) {
            let (mut offset, mut line) = (if day == first { offset } else { 0 }, Vec::new());
            let mut read = || {
                let mut file = io::BufReader::new(File::open(&path)?);
                file.seek(io::SeekFrom::Start(offset))?;
                while page.next.is_none() && file.read_until(b'\n', &mut line)? > 0 {
                    let entry = serde_json::from_slice::<AuditEntry>(&line).ok();
                    page.entries.extend(entry.filter(|entry| {
                        entry.time >= since && user.is_none_or(|user| entry.user.as_deref() == Some(user))
                    }));
                    (offset, looked_at) = (offset + line.len() as u64, looked_at + line.len());
                    page.next = (page.entries.len() >= max || looked_at >= limits::PAGE_BYTES)
                        .then(|| format!("{day}_{offset}"));
                    line.clear();
                }
                Ok(())
            };
            read().map_err(failure(&path))?;
        }
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    #[tokio::test]
    async fn a_sync_waits_for_room_in_a_full_queue() {
        let (folder, (orders, inbox)) = (tempfile::tempdir().unwrap(), mpsc::sync_channel(1));
        let audit = Audit { folder: folder.path().into(), tallies: Arc::default(), orders };
        assert!(audit.record((None, "POST", "/", 200), 1, AuditEntry::default));
        let mut syncing = std::pin::pin!(audit.sync());
        assert!(syncing.as_mut().now_or_never().is_none());
        let (place, tallies) = (audit.folder.clone(), audit.tallies.clone());
        std::thread::spawn(move || serve(&place, MINUTE, &tallies, &inbox));
        syncing.await;
        assert_eq!(days(folder.path()).len(), 1);
    }
}
