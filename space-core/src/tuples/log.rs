//! The event log, which lists the changes in commit order for watchers and for the history.
//!
//! An event refers to its document instead of copying it. So a removed document's text is deleted only when the removal
//! is too old for watchers. After that, records that also hold other kinds of events are kept for the history.

use super::rank::body_key;
use super::{BloomFilter, Budget, Rank};
use crate::caller::Name;
use crate::error::{Result, refuse};
use crate::store::{Key, Store, Table, Tx, decode, encode};
use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use space_model::limits;
use std::collections::VecDeque;
use std::time::Duration;

/// Records are kept small, since a watcher reads a whole record to find one event.
const EVENTS_PER_RECORD: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    Write,
    Take,
    Lease,
    Release,
    Expire,
    /// The tuple stays, but its content has changed.
    Update,
}

impl Change {
    pub fn word(self) -> &'static str {
        match self {
            Self::Write => "write",
            Self::Take => "take",
            Self::Lease => "lease",
            Self::Release => "release",
            Self::Expire => "expire",
            Self::Update => "change",
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Event {
    /// A change to a document, with its Bloom filter, size and owner.
    Document(Change, Rank, BloomFilter, usize, Name),
    /// A change to a number of tuples that are not documents. The module that manages them rebuilds each from the bytes.
    Others(Change, u64, Bytes),
    /// An event that changes no tuple, encoded by the module that logged it.
    Remark(Bytes),
}

impl Event {
    /// How many event ids this event uses.
    pub fn count(&self) -> u64 {
        match self {
            Self::Document(..) | Self::Remark(_) => 1,
            Self::Others(_, count, _) => *count,
        }
    }

    fn removed(&self) -> Option<(Rank, usize)> {
        match self {
            Self::Document(Change::Take | Change::Expire, rank, _, size, _) => Some((*rank, *size)),
            _ => None,
        }
    }
}

/// Which kinds of events a record holds besides those of documents.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum EventKinds {
    None,
    Others,
    Remarks,
}

/// The header of a log record, which is kept in memory without the events.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RecordHeader {
    /// The id of its last event.
    pub last: u64,
    pub time: Timestamp,
    pub interest: EventKinds,
    events: u64,
    /// The total size of the documents that its events remove.
    text_bytes: u64,
    #[serde(skip)]
    expires: Duration,
}

impl RecordHeader {
    fn bytes(&self) -> u64 {
        64 * self.events + self.text_bytes
    }

    /// Reads the record's events, and returns them with the id of the event before the first.
    pub fn read(&self, tx: &Tx<'_>) -> Result<(u64, Vec<Event>)> {
        let (_, events): (Self, Bytes) = tx.require(&key(self.last))?;
        let events: Vec<Event> = decode(&events)?;
        Ok((self.last.saturating_sub(events.iter().map(Event::count).sum()), events))
    }
}

fn key(last: u64) -> Key {
    Key::new(Table::Log).number(last)
}

/// A queue of log records, with the limits beyond which the oldest are dropped.
struct LogSegment {
    /// The id of the last event that was dropped.
    floor: u64,
    records: VecDeque<RecordHeader>,
    weight: u64,
    weigh: fn(&RecordHeader) -> u64,
    most: (usize, u64),
}

impl LogSegment {
    fn new(floor: u64, weigh: fn(&RecordHeader) -> u64, most: (usize, u64)) -> Self {
        Self { floor, records: VecDeque::new(), weight: 0, weigh, most }
    }

    fn push(&mut self, extent: RecordHeader, expires: Duration) {
        self.weight += (self.weigh)(&extent);
        self.records.push_back(RecordHeader { expires, ..extent });
    }

    /// When the next trim is due. It is a little later than the limits require, so that one commit trims many records.
    fn next_trim(&self) -> Option<Duration> {
        let overgrown =
            self.records.len() > self.most.0 + 64 || self.weight > self.most.1 + (self.most.1 >> 10);
        self.records
            .front()
            .map(|oldest| if overgrown { Duration::ZERO } else { oldest.expires + Duration::from_secs(60) })
    }

    fn pop_surplus(&mut self, now: Duration) -> Option<RecordHeader> {
        let overgrown = self.records.len() > self.most.0 || self.weight > self.most.1;
        let oldest = self.records.pop_front_if(|oldest| overgrown || oldest.expires <= now)?;
        (self.floor, self.weight) = (oldest.last, self.weight - (self.weigh)(&oldest));
        Some(oldest)
    }

    fn from(
        &self,
        is_before: impl Fn(&RecordHeader) -> bool,
    ) -> impl DoubleEndedIterator<Item = &RecordHeader> {
        self.records.range(self.records.partition_point(is_before)..)
    }
}

pub const TRIMMED: &str = "trimmed";

/// The id of the latest event, including events that were trimmed.
pub fn last_stored(store: &dyn Store) -> Result<u64> {
    let (mut last, _): (u64, u64) = Tx::new(store, Default::default()).setting(TRIMMED)?;
    store.each_raw(&Key::new(Table::Log), |key, _| key.part(0).map(|id| last = last.max(id)))?;
    Ok(last)
}

pub struct Log {
    /// The records that watchers can still read, and the older ones that only the history shows.
    recent: LogSegment,
    old: LogSegment,
    unsealed: Vec<Event>,
    /// Turns the log off for a trace replay, where nobody reads past events.
    pub is_off: bool,
}

impl Log {
    pub fn load(tx: &Tx<'_>) -> Result<Self> {
        let (recent, old) = tx.setting(TRIMMED)?;
        let mut log = Self {
            recent: LogSegment::new(recent, RecordHeader::bytes, (limits::LOG_COMMITS, limits::LOG_BYTES)),
            old: LogSegment::new(
                old,
                |extent| extent.events,
                (limits::HISTORY_COMMITS, limits::HISTORY_EVENTS),
            ),
            unsealed: Vec::new(),
            is_off: false,
        };
        tx.committed().each(
            &Key::new(Table::Log),
            |_, (extent, _): (RecordHeader, serde::de::IgnoredAny)| {
                log.file(extent, tx);
                Ok(())
            },
        )?;
        Ok(log)
    }

    /// The documents that the stored events show as taken or expired.
    pub fn removed(store: &dyn Store) -> Result<super::Ranks> {
        let mut ranks = super::Ranks::new();
        store.each(&Key::new(Table::Log), |_, (_, events): (RecordHeader, Bytes)| {
            ranks.extend(
                decode::<Vec<Event>>(&events)?.iter().filter_map(Event::removed).map(|(rank, _)| rank),
            );
            Ok(())
        })?;
        Ok(ranks)
    }

    fn file(&mut self, extent: RecordHeader, tx: &Tx<'_>) {
        if extent.last > self.recent.floor {
            return self.recent.push(extent, tx.now.monotonic + limits::LOG_AGE);
        }
        let age = Duration::try_from(tx.now.wall.duration_since(extent.time)).unwrap_or_default();
        self.old.push(extent, tx.now.monotonic + limits::HISTORY_AGE.saturating_sub(age));
    }

    pub fn append(&mut self, event: Event) {
        self.unsealed.push(event);
    }

    pub fn last_id(&self) -> u64 {
        self.recent.records.back().map_or(self.recent.floor, |extent| extent.last)
    }

    pub fn last_time(&self) -> Option<Timestamp> {
        self.recent.records.back().or(self.old.records.back()).map(|extent| extent.time)
    }

    /// Adds the appended events to the commit, and returns whether there were any.
    pub fn seal(&mut self, tx: &mut Tx<'_>) -> Result<bool> {
        let events = std::mem::take(&mut self.unsealed);
        for events in events.chunks(EVENTS_PER_RECORD) {
            let interest = events.iter().map(|event| match event {
                Event::Document(..) => EventKinds::None,
                Event::Others(..) => EventKinds::Others,
                Event::Remark(_) => EventKinds::Remarks,
            });
            let extent = RecordHeader {
                last: self.last_id() + events.iter().map(Event::count).sum::<u64>(),
                time: tx.now.wall,
                interest: interest.max().unwrap_or(EventKinds::None),
                events: events.len() as u64,
                text_bytes: events.iter().filter_map(Event::removed).map(|(_, size)| size as u64).sum(),
                expires: Duration::ZERO,
            };
            tx.put(key(extent.last), &(extent, encode(&events)?))?;
            self.file(extent, tx);
        }
        Ok(!events.is_empty())
    }

    pub fn check_id(&self, id: u64) -> Result<()> {
        if id > self.last_id() {
            refuse!(Invalid, "there is no event {id}; the latest is {}", self.last_id());
        }
        Ok(())
    }

    /// For a watcher: the events of the record that holds the first event after `after`, and the id of the event before them.
    pub fn read(&self, tx: &Tx<'_>, after: u64) -> Result<Option<(u64, Vec<Event>)>> {
        if after < self.recent.floor {
            refuse!(
                TooFarBehind,
                "the events behind {after} are no longer kept, and the oldest follows {}; read what the space holds now, and watch from there",
                self.recent.floor
            );
        }
        self.check_id(after)?;
        self.recent.from(|extent| extent.last <= after).next().map(|extent| extent.read(tx)).transpose()
    }

    /// The retained records that have events after the id `after` and were written at or after `since`.
    pub fn history(&self, after: u64, since: Timestamp) -> impl DoubleEndedIterator<Item = &RecordHeader> {
        let is_before = move |extent: &RecordHeader| extent.last <= after || extent.time < since;
        self.old.from(is_before).chain(self.recent.from(is_before))
    }

    /// The id of the last event that was dropped from the history.
    pub fn history_floor(&self) -> u64 {
        self.old.floor
    }

    pub fn next_trim(&self) -> Option<Duration> {
        self.recent.next_trim().into_iter().chain(self.old.next_trim()).min()
    }

    pub fn trim(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        let mut budget = Budget::slice();
        while let Some(oldest) = self.recent.pop_surplus(tx.now.monotonic) {
            if oldest.text_bytes > 0 {
                let (_, events) = oldest.read(tx)?;
                events.iter().filter_map(Event::removed).for_each(|(rank, _)| tx.delete(body_key(rank)));
            }
            match oldest.interest {
                EventKinds::None => tx.delete(key(oldest.last)),
                _ => self.file(oldest, tx),
            }
            if !budget.spend(oldest.events as usize / 8 + 1) {
                break;
            }
        }
        let mut budget = Budget::slice();
        while budget.spend(1)
            && let Some(oldest) = self.old.pop_surplus(tx.now.monotonic)
        {
            tx.delete(key(oldest.last));
        }
        tx.set(TRIMMED, &(self.recent.floor, self.old.floor))
    }
}
