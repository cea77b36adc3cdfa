//! Refuses requests that would grow the store while its disk is full, so that all other requests keep working.

use super::StateMachine;
use crate::error::{Result, refuse};
use crate::store::{Room, Tx};
use crate::tuples::Token;
use space_model::wire::Report;
use std::time::Duration;

/// Requests that grow the store must leave this many bytes free, so that tuples can still be taken.
const FOR_TAKES: u64 = 4 << 20;
/// For a while, new bytes take room three times: in the journal, in a padded sled leaf and in the reserve for their merge.
const COPIES: u64 = 3;
/// How often the disk is checked. A check also makes the store free the room of deleted records.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A refusal is remembered for this long, or for one lease term if that is longer. Takers retry much sooner.
const REFUSAL_LASTS: Duration = Duration::from_secs(60);
/// On a full disk, an exchange is still accepted if its taker must be told of a cancellation and its results
/// are at most this many bytes.
const WITH_CANCELLATION: u64 = 1 << 20;

#[derive(Default)]
pub struct DiskRoom {
    next_check: Duration,
    is_low: bool,
    refusal: Option<Refusal>,
}

/// Exists while requests are being refused.
struct Refusal {
    /// The bytes that the latest refused request needed, and when it came. A request with results takes precedence over others.
    awaited: u64,
    at: Duration,
    /// Set once results were refused: the time up to which the leases have been extended.
    extended_until: Option<Duration>,
}

impl DiskRoom {
    pub fn is_refusing(&self) -> bool {
        self.refusal.is_some()
    }

    pub fn next_check(&self) -> Option<Duration> {
        (self.is_low || self.refusal.is_some()).then_some(self.next_check)
    }
}

/// What a request adds to the store, in bytes.
#[derive(Clone, Copy)]
pub enum Growth<'a> {
    /// A take, which needs room only for its own record.
    Take,
    Data(u64),
    /// Results, whose senders cannot renew their leases while they are refused.
    Results(u64),
    /// The results in these reports of takers.
    Reports(u64, &'a [Report]),
}

impl StateMachine {
    /// Checks whether the disk has room again. While results are refused, takers cannot renew their leases, so this extends them.
    pub(super) fn check_disk_room(&mut self, tx: &Tx<'_>) {
        let now = tx.now.monotonic;
        if let Some(until) = self.room.refusal.as_mut().and_then(|refusal| refusal.extended_until.as_mut()) {
            let absence = now.saturating_sub(std::mem::replace(until, now));
            self.extend_leases(absence);
        }
        if now < self.room.next_check {
            return;
        }
        self.room
            .refusal
            .take_if(|refusal| now > refusal.at + REFUSAL_LASTS.max(self.jobs.takers.terms().lease));
        let room = tx.committed().room(self.room.refusal.as_ref().map_or(0, |refusal| refusal.awaited));
        (self.room.next_check, self.room.is_low) = (now + CHECK_INTERVAL, room != Room::Plenty);
        if self.room.refusal.take_if(|_| room != Room::Lacking).is_some() {
            tracing::info!("the store's disk has room again");
        }
    }

    /// Whether a taker runs a job that it must be told to end.
    fn holds_ended_job(&self, report: &Report) -> bool {
        let is_running = |lease: &&String| report.finished.iter().all(|finished| finished.lease != **lease);
        let has_ended = |lease: &&String| {
            Token::parse(lease).is_some_and(|token| self.space.leases.holder(token).is_none())
        };
        report.holding.iter().flatten().any(|lease| has_ended(&lease) && is_running(&lease))
    }

    /// Refuses a request that the disk has no room for. Each request that grows the store calls this first.
    pub(super) fn admit_growth(&mut self, tx: &Tx<'_>, growth: Growth<'_>) -> Result<()> {
        let own = match growth {
            Growth::Take => 0,
            Growth::Data(bytes) | Growth::Results(bytes) | Growth::Reports(bytes, _) => {
                FOR_TAKES + COPIES * bytes
            }
        };
        let room = tx.committed().room(own + COPIES * tx.size());
        self.room.is_low |= room != Room::Plenty;
        let is_cancelled = || match growth {
            Growth::Reports(..=WITH_CANCELLATION, reports) => {
                reports.iter().any(|report| self.holds_ended_job(report))
            }
            _ => false,
        };
        if room != Room::Lacking || is_cancelled() {
            return Ok(());
        }
        let now = tx.now.monotonic;
        let refusal = self.room.refusal.get_or_insert_with(|| {
            tracing::error!(
                "storage error: the store's disk is full, so new jobs, tuples and results are refused"
            );
            Refusal { awaited: own, at: now, extended_until: None }
        });
        let brings_results = matches!(growth, Growth::Results(_) | Growth::Reports(..));
        if brings_results || refusal.extended_until.is_none() {
            (refusal.awaited, refusal.at, refusal.extended_until) = (own, now, brings_results.then_some(now));
        }
        refuse!(
            Full,
            "storage error: the server's disk is too full for this; make room with `space purge`, or on that disk, and try again"
        )
    }
}
