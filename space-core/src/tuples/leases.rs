//! Tracks the current leases and their deadlines in memory. The module that stores a leased tuple also stores its lease.

use super::{Rank, digest};
use crate::store::Now;
use foldhash::{HashMap, HashMapExt};
use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token {
    pub rank: Rank,
    pub secret: u64,
}

impl Token {
    pub fn parse(text: &str) -> Option<Self> {
        let bits = u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 32)?;
        Some(Self { secret: (bits >> 64) as u64, rank: bits as u64 })
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Padded formatting writes each zero by itself, and takes several times as long.
        let bits = u128::from(self.secret) << 64 | u128::from(self.rank);
        let digits: [u8; 32] =
            std::array::from_fn(|at| b"0123456789abcdef"[(bits >> (124 - 4 * at)) as usize & 15]);
        f.write_str(str::from_utf8(&digits).map_err(|_| fmt::Error)?)
    }
}

/// Identifies a group of leases that are renewed together and expire together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Holder(u64);

impl Holder {
    pub const FIRST: Self = Self(0);

    /// A holder that was opened later has a higher number.
    pub fn number(self) -> u64 {
        self.0
    }
}

struct Holding {
    term: Duration,
    deadline: Duration,
    tokens: BTreeSet<Token>,
    /// Whether the holder was made for a single lease, and ends with it.
    alone: bool,
}

pub struct Leases {
    seed: [u8; 32],
    counter: u64,
    holders: HashMap<Holder, Holding>,
    tokens: HashMap<Token, Holder>,
    deadlines: BTreeSet<(Duration, Holder)>,
}

impl Leases {
    pub fn new(seed: [u8; 32]) -> Self {
        Self { seed, counter: 0, holders: HashMap::new(), tokens: HashMap::new(), deadlines: BTreeSet::new() }
    }

    pub fn mint(&mut self, rank: Rank) -> Token {
        self.counter += 1;
        Token { rank, secret: digest(&[&self.seed, &self.counter.to_le_bytes()])[0] }
    }

    pub fn open(&mut self, term: Duration, now: Now) -> Holder {
        self.counter += 1;
        let (holder, deadline) = (Holder(self.counter), now.monotonic + term);
        self.holders.insert(holder, Holding { term, deadline, tokens: BTreeSet::new(), alone: false });
        self.deadlines.insert((deadline, holder));
        holder
    }

    pub fn grant(&mut self, token: Token, holder: Holder) {
        if let Some(holding) = self.holders.get_mut(&holder) {
            holding.tokens.insert(token);
            self.tokens.insert(token, holder);
        }
    }

    pub fn grant_single(&mut self, token: Token, term: Duration, now: Now) {
        let holder = self.open(term, now);
        self.holders.entry(holder).and_modify(|holding| holding.alone = true);
        self.grant(token, holder);
    }

    /// Who holds a lease, if it is current.
    pub fn holder(&self, token: Token) -> Option<Holder> {
        self.tokens.get(&token).copied()
    }

    /// Restarts the holder's term. `term` changes its length, but only for a holder that was made for a single lease.
    pub fn renew(&mut self, holder: Holder, term: Option<Duration>, now: Now) {
        if let Some(holding) = self.holders.get_mut(&holder) {
            self.deadlines.remove(&(holding.deadline, holder));
            holding.term = term.filter(|_| holding.alone).unwrap_or(holding.term);
            holding.deadline = now.monotonic + holding.term;
            self.deadlines.insert((holding.deadline, holder));
        }
    }

    pub fn postpone(&mut self, by: Duration) {
        self.holders.values_mut().for_each(|holding| holding.deadline += by);
        self.deadlines = self.holders.iter().map(|(holder, holding)| (holding.deadline, *holder)).collect();
    }

    pub fn end(&mut self, token: Token) {
        let Some(holder) = self.tokens.remove(&token) else { return };
        if self.holders.get_mut(&holder).is_some_and(|holding| holding.tokens.remove(&token) && holding.alone)
        {
            self.close(holder);
        }
    }

    /// Ends a holder, and returns the leases that ended with it.
    pub fn close(&mut self, holder: Holder) -> BTreeSet<Token> {
        let Some(holding) = self.holders.remove(&holder) else { return BTreeSet::new() };
        self.deadlines.remove(&(holding.deadline, holder));
        holding.tokens.iter().for_each(|token| _ = self.tokens.remove(token));
        holding.tokens
    }

    pub fn next_to_lapse(&self) -> Option<(Duration, Holder)> {
        self.deadlines.first().copied()
    }
}
