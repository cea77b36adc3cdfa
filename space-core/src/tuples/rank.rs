//! Ranks, which identify tuples and also determine the order in which they match.

use crate::error::{Result, refuse};
use crate::store::Tx;
use crate::store::{Key, Table};
use space_model::{Invalid, invalid, limits, text::excerpt};
use std::fmt;
use std::str::FromStr;

/// The inverted priority, followed by a 48-bit sequence number called the age. Lower ranks match first.
pub type Rank = u64;
pub type Ranks = roaring::RoaringTreemap;

const AGE_BITS: u32 = 48;
/// This many ages are reserved at a time, so that few commits have to write the counter.
const RESERVE: u64 = 1 << 16;

fn rank(priority: i16, age: u64) -> Rank {
    ((i64::from(i16::MAX) - i64::from(priority)) as u64) << AGE_BITS | age
}

pub fn age_of(rank: Rank) -> u64 {
    rank % (1 << AGE_BITS)
}

pub fn priority_of(rank: Rank) -> i16 {
    (i64::from(i16::MAX) - (rank >> AGE_BITS) as i64) as i16
}

pub fn check_priority(priority: i16) -> Result<i16, Invalid> {
    if !(-limits::PRIORITY..=limits::PRIORITY).contains(&priority) {
        invalid!("a priority lies between -{0} and {0}", limits::PRIORITY);
    }
    Ok(priority)
}

/// A rank as users see it: `17`, or `17p5` with priority 5. It still works as a paging cursor after its tuple is removed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TupleId(pub Rank);

impl fmt::Display for TupleId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let age = age_of(self.0);
        match priority_of(self.0) {
            0 => write!(f, "{age}"),
            priority => write!(f, "{age}p{priority}"),
        }
    }
}

impl FromStr for TupleId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (age, priority) = text.split_once('p').unwrap_or((text, "0"));
        match (age.parse::<u64>(), priority.parse()) {
            (Ok(age), Ok(priority)) if age >> AGE_BITS == 0 => Ok(Self(rank(check_priority(priority)?, age))),
            _ => invalid!("\"{}\" is not a tuple's id", excerpt(text)),
        }
    }
}

/// Allocates ranks, and never reuses one.
pub struct Sequence {
    next: u64,
    reserved: u64,
}

impl Sequence {
    pub const SETTING: &str = "ages";

    pub fn load(tx: &Tx<'_>) -> Result<Self> {
        let reserved: u64 = tx.setting(Self::SETTING)?;
        Ok(Self { next: reserved.max(1), reserved })
    }

    /// Whether at least half of all ranks are left. Open batches take many each, and must leave the rest for other work.
    pub fn has_plenty(&self) -> bool {
        self.next >> (AGE_BITS - 1) == 0
    }

    /// The first of `count` consecutive ranks.
    pub fn allocate(&mut self, tx: &mut Tx<'_>, priority: i16, count: u64) -> Result<Rank> {
        let first = self.next;
        self.next += count.max(1);
        if self.next > self.reserved {
            self.reserved = self.next + RESERVE;
            if self.reserved >> AGE_BITS != 0 {
                refuse!(Damaged, "the space has used up its tuple ids");
            }
            tx.set(Self::SETTING, &self.reserved)?;
        }
        Ok(rank(priority, first))
    }
}

/// The key under which a document's text is stored.
pub(super) fn body_key(rank: Rank) -> Key {
    Key::new(Table::Body).number(rank)
}
