//! Refuses what would grow the store while its disk is full, so that all else goes on.

use super::{Machine, Request, Write};
use crate::error::{Result, refuse};
use crate::jobs::{Fed, PreparedPage};
use crate::space::Prepared;
use crate::store::{Room, Tx};
use std::time::Duration;

/// Growth leaves this much, so that tuples can still be taken.
const FOR_TAKES: u64 = 4 << 20;
/// New bytes lie in the journal, in a padded leaf and in the reserve for their merge, for a while all at once.
const COPIES: u64 = 3;
/// A look also has the store free what was deleted.
const LOOK_EVERY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct DiskRoom {
    next_look: Duration,
    is_low: bool,
    /// While growth is refused: the room that it waits for, and up to when the leases were extended.
    refusal: Option<(u64, Duration)>,
}

impl DiskRoom {
    pub fn next_look(&self) -> Option<Duration> {
        (self.is_low || self.refusal.is_some()).then_some(self.next_look)
    }
}

impl Write {
    fn size(&self) -> u64 {
        let result = self.completion.as_ref().map_or(0, |completion| completion.result.weight() as u64);
        let documents = self.documents.iter().flatten().map(Prepared::size).map(|size| size + 200);
        result + documents.chain(self.jobs.iter().map(PreparedPage::size)).sum::<u64>()
    }
}

impl Request {
    /// About how many bytes it adds, if it is to be refused on a full disk.
    fn growth(&self) -> Option<u64> {
        let size = |pages: &[PreparedPage]| pages.iter().map(PreparedPage::size).sum();
        match self {
            Self::Write(write) | Self::Complete(_, write) => Some(write.size()),
            Self::Upload(upload) => Some(size(&upload.pages)),
            Self::Attach(_, outputs) => Some(outputs.weight() as u64),
            Self::Exchange(reports, _) => {
                let results = reports.iter().flat_map(|report| &report.finished);
                Some(results.map(|finished| finished.result.weight() as u64).sum())
            }
            Self::Feed(Some(done)) => {
                if let Fed::Listed(pages) = &done.1 {
                    Some(size(pages))
                } else {
                    None
                }
            }
            Self::Checkpoint(..) | Self::PutData(_) => Some(0),
            _ => None,
        }
    }
}

impl Machine {
    /// A taker whose results are refused cannot renew its leases, so none lapses meanwhile.
    pub(super) fn look_at_disk(&mut self, tx: &Tx<'_>) {
        let now = tx.now.monotonic;
        if let Some((_, until)) = &mut self.room.refusal {
            let absence = now.saturating_sub(std::mem::replace(until, now));
            self.excuse(absence);
        }
        if now >= self.room.next_look {
            self.room.next_look = now + LOOK_EVERY;
            self.look_for(tx, 0);
        }
    }

    /// Once some growth is refused, all is until there is room for that.
    fn look_for(&mut self, tx: &Tx<'_>, wanted: u64) -> bool {
        let room = tx.committed().room(wanted.max(self.room.refusal.map_or(0, |(awaited, _)| awaited)));
        self.room.is_low = room != Room::Plenty;
        if self.room.refusal.take_if(|_| room != Room::Lacking).is_some() {
            tracing::info!("the store's disk has room again");
        }
        room != Room::Lacking
    }

    pub(super) fn admit_growth(&mut self, tx: &Tx<'_>, request: &Request) -> Result<()> {
        let (pending, own) = (COPIES * tx.size(), request.growth().map(|bytes| FOR_TAKES + COPIES * bytes));
        let fits = match (own, request) {
            (Some(own), _) => self.look_for(tx, pending + own),
            (None, Request::Find(find)) if find.takes() => tx.committed().room(pending) != Room::Lacking,
            (None, _) => true,
        };
        if fits {
            return Ok(());
        } else if self.room.refusal.is_none() {
            tracing::error!(
                "storage error: the store's disk is full, so new jobs, tuples and results are refused"
            );
            self.room.refusal = Some((own.unwrap_or(0), tx.now.monotonic));
        }
        refuse!(
            Full,
            "storage error: the server's disk is full; make room with `space purge`, or on that disk, and try again"
        )
    }
}
