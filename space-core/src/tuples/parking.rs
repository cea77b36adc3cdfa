//! Holds requests that are waiting for a reply, each with an optional deadline and an optional topic that wakes it.

use foldhash::{HashMap, HashMapExt};
use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Duration;

/// Identifies a request. Later requests have higher tickets.
pub type Ticket = u64;

struct Parked<T, Topic> {
    request: T,
    deadline: Option<Duration>,
    topic: Option<Topic>,
}

pub struct Parking<T, Topic> {
    parked: HashMap<Ticket, Parked<T, Topic>>,
    deadlines: BTreeSet<(Duration, Ticket)>,
    topics: BTreeSet<(Topic, Ticket)>,
}

impl<T, Topic: Ord + Copy> Parking<T, Topic> {
    pub(crate) fn new() -> Self {
        Self { parked: HashMap::new(), deadlines: BTreeSet::new(), topics: BTreeSet::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.parked.len()
    }

    pub fn park(&mut self, ticket: Ticket, request: T, deadline: Option<Duration>, topic: Option<Topic>) {
        self.deadlines.extend(deadline.map(|deadline| (deadline, ticket)));
        self.topics.extend(topic.map(|topic| (topic, ticket)));
        self.parked.insert(ticket, Parked { request, deadline, topic });
    }

    pub fn get(&self, ticket: Ticket) -> Option<&T> {
        self.parked.get(&ticket).map(|parked| &parked.request)
    }

    pub fn unpark(&mut self, ticket: Ticket) -> Option<T> {
        let parked = self.parked.remove(&ticket)?;
        parked.deadline.map(|deadline| self.deadlines.remove(&(deadline, ticket)));
        parked.topic.map(|topic| self.topics.remove(&(topic, ticket)));
        Some(parked.request)
    }

    /// Returns the requests that wait for one of these topics. They stay parked, but no later call returns them again.
    pub fn wake(&mut self, topics: RangeInclusive<Topic>) -> impl Iterator<Item = Ticket> {
        let (first, last) = topics.into_inner();
        self.topics.extract_if((first, 0)..=(last, Ticket::MAX), |_| true).map(|(_, ticket)| ticket)
    }

    pub fn next_deadline(&self) -> Option<(Duration, Ticket)> {
        self.deadlines.first().copied()
    }

    pub fn requests(&self) -> impl Iterator<Item = &T> {
        self.parked.values().map(|parked| &parked.request)
    }

    pub fn tickets(&self) -> Vec<Ticket> {
        self.parked.keys().copied().collect()
    }
}
