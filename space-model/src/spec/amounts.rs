//! Amounts of any resources: what a taker has, what is free there, and what a job books.

use std::sync::Arc;

/// A GPU has this many parts. Thousandths would not let three jobs have a third of its memory each.
pub const WHOLE_GPU: u64 = 1_000_000;

/// A resource that only some takers have.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    /// The GPU at this position in the taker's list, counted in parts of [`WHOLE_GPU`].
    Gpu(u32),
    /// Counted in thousandths.
    Named(Arc<str>),
}

/// The resources that every taker has are fields, so that most jobs are booked without allocating.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Amounts {
    /// Thousandths of a core.
    pub cores: u64,
    /// Bytes.
    pub memory: u64,
    pub disk: u64,
    /// Sorted, and without zeros.
    others: Vec<(Resource, u64)>,
}

impl Amounts {
    pub const fn new(cores: u64, memory: u64, disk: u64) -> Self {
        Self { cores, memory, disk, others: Vec::new() }
    }

    fn position(&self, resource: &Resource) -> Result<usize, usize> {
        self.others.binary_search_by(|(other, _)| other.cmp(resource))
    }

    pub fn get(&self, resource: &Resource) -> u64 {
        self.position(resource).map_or(0, |position| self.others[position].1)
    }

    pub fn set(&mut self, resource: Resource, amount: u64) {
        match (self.position(&resource), amount) {
            (Ok(position), 0) => _ = self.others.remove(position),
            (Ok(position), _) => self.others[position].1 = amount,
            (Err(_), 0) => {}
            (Err(position), _) => self.others.insert(position, (resource, amount)),
        }
    }

    /// The positions of the GPUs, each with its parts.
    pub fn gpus(&self) -> impl Iterator<Item = (u32, u64)> {
        self.others.iter().filter_map(|(resource, parts)| match resource {
            Resource::Gpu(card) => Some((*card, *parts)),
            Resource::Named(_) => None,
        })
    }

    fn combine(mut self, other: &Self, by: impl Fn(u64, u64) -> u64) -> Self {
        (self.cores, self.memory, self.disk) =
            (by(self.cores, other.cores), by(self.memory, other.memory), by(self.disk, other.disk));
        for (resource, amount) in &other.others {
            self.set(resource.clone(), by(self.get(resource), *amount));
        }
        self
    }

    pub fn plus(self, other: &Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    pub fn minus(self, other: &Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    pub fn add(&mut self, other: &Self) {
        *self = std::mem::take(self).plus(other);
    }

    pub fn subtract(&mut self, other: &Self) {
        *self = std::mem::take(self).minus(other);
    }

    /// The smaller amount of each resource.
    pub fn capped(self, most: &Self) -> Self {
        let excess = self.clone().minus(most);
        self.minus(&excess)
    }

    /// Each of these amounts, with that of the same resource in `room`.
    fn beside<'a>(&'a self, room: &'a Self) -> impl Iterator<Item = (u64, u64)> {
        let others = self.others.iter().map(|(resource, amount)| (*amount, room.get(resource)));
        [(self.cores, room.cores), (self.memory, room.memory), (self.disk, room.disk)]
            .into_iter()
            .chain(others)
    }

    pub fn within(&self, room: &Self) -> bool {
        self.beside(room).all(|(amount, room)| amount <= room)
    }

    /// How many times these amounts fit into `room`, or `None` if they are all zero.
    pub fn count_in(&self, room: &Self) -> Option<u64> {
        self.beside(room).filter_map(|(amount, room)| room.checked_div(amount)).min()
    }

    /// The largest fraction that these amounts are of any resource in `all`. The GPUs count as one resource.
    pub fn dominant_share(&self, all: &Self) -> f64 {
        let gpus = |amounts: &Self| amounts.gpus().map(|(_, parts)| parts).sum::<u64>();
        let mut rest = self.clone();
        rest.others.retain(|(resource, _)| !matches!(resource, Resource::Gpu(_)));
        let pairs = rest.beside(all).chain([(gpus(self), gpus(all))]).filter(|(_, all)| *all > 0);
        pairs.map(|(amount, all)| (amount as f64 / all as f64).min(1.0)).fold(0.0, f64::max)
    }
}
