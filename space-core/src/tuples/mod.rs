//! The general tuple space: documents, indexes, searches, waiters, leases and the event log.
//!
//! Nothing here knows about jobs. They appear only as ranks, whose tuples another module stores.

mod bloom_filter;
mod budget;
mod documents;
mod idempotency_cache;
mod index;
mod leases;
mod log;
mod parking;
mod rank;
mod salvage;
mod search;
mod waiters;

pub use bloom_filter::BloomFilter;
pub use budget::Budget;
pub use documents::{Documents, Prepared};
pub use idempotency_cache::{IdempotencyCache, Keyed, digest};
pub use leases::{Holder, Leases, Token};
pub use log::{Change, Event, EventKinds, Log};
pub use parking::{Parking, Ticket};
pub use rank::{Rank, Ranks, TupleId, age_of, check_priority, priority_of};
pub use salvage::{repair_sequence, repair_tuples};
pub use search::{Candidates, Search};
pub use waiters::Waiters;

use crate::caller::Name;
use crate::error::Result;
use crate::store::Tx;
use space_model::xml::Element;
use std::collections::VecDeque;
use std::time::Duration;

/// Tuples that have yet to be matched against the waiters and the running searches.
pub enum Arrival {
    /// A new or changed tuple, with its parsed XML if that is available.
    One(Rank, Option<Element>),
    /// Tuples that are not documents, and are too many to match one by one.
    Many(Ranks),
}

pub struct Space {
    pub documents: Documents,
    pub leases: Leases,
    pub log: Log,
    pub waiters: Waiters,
    /// Searches that need more slices, in round-robin order.
    pub scans: VecDeque<(Ticket, Search)>,
    pub arrivals: Vec<Arrival>,
    pub sequence: rank::Sequence,
}

impl Space {
    /// `seed` makes lease tokens unguessable.
    pub fn load(tx: &Tx<'_>, seed: [u8; 32]) -> Result<Self> {
        let mut leases = Leases::new(seed);
        Ok(Self {
            documents: Documents::load(tx, &mut leases)?,
            leases,
            log: Log::load(tx)?,
            waiters: Waiters::default(),
            scans: VecDeque::new(),
            arrivals: Vec::new(),
            sequence: rank::Sequence::load(tx)?,
        })
    }

    /// Notes that a tuple is new or has changed.
    pub fn arrived(&mut self, rank: Rank, tree: Option<Element>) {
        self.departed(rank);
        if !self.waiters.is_empty() || !self.scans.is_empty() {
            self.arrivals.push(Arrival::One(rank, tree));
        }
    }

    /// Notes new or changed tuples that are not documents. Up to `TUPLES_PER_WRITE` are matched one by one.
    pub fn all_arrived(&mut self, ranks: Ranks) {
        if ranks.len() <= space_model::limits::TUPLES_PER_WRITE as u64 {
            ranks.iter().for_each(|rank| self.arrived(rank, None));
        } else {
            self.arrivals.push(Arrival::Many(ranks));
        }
    }

    /// Notes that a tuple was removed, hidden or changed, so running searches drop it from their matches.
    pub fn departed(&mut self, rank: Rank) {
        for (_, search) in &mut self.scans {
            search.forget(rank);
        }
    }

    pub fn all_departed(&mut self, ranks: &Ranks) {
        self.scans.iter_mut().for_each(|(_, search)| search.forget_all(ranks));
    }

    pub fn write(
        &mut self,
        tx: &mut Tx<'_>,
        document: Prepared,
        owner: Name,
        priority: i16,
        ttl: Option<Duration>,
    ) -> Result<Rank> {
        let rank = self.sequence.allocate(tx, priority, 1)?;
        self.log.append(document.event(Change::Write, rank, owner.clone()));
        let tree = self.documents.insert(tx, rank, document, owner, ttl)?;
        self.arrived(rank, Some(tree));
        Ok(rank)
    }

    /// Removes a document, whether it is visible or leased.
    pub fn remove(&mut self, tx: &mut Tx<'_>, rank: Rank, change: Change) -> Result<()> {
        let (event, lease) = self.documents.remove(tx, rank, change)?;
        lease.into_iter().for_each(|token| self.leases.end(token));
        self.log.append(event);
        self.departed(rank);
        Ok(())
    }

    /// Hides a document until its lease ends.
    pub fn lease(&mut self, tx: &mut Tx<'_>, rank: Rank, term: Duration) -> Result<Token> {
        let token = self.leases.mint(rank);
        self.leases.grant_single(token, term, tx.now);
        self.log.append(self.documents.hide(tx, token, term)?);
        self.departed(rank);
        Ok(token)
    }

    /// Ends a lease, and makes its document visible again at its old rank.
    pub fn release(&mut self, tx: &mut Tx<'_>, token: Token) -> Result<()> {
        self.leases.end(token);
        self.log.append(self.documents.reveal(tx, token.rank)?);
        self.arrived(token.rank, None);
        Ok(())
    }
}
