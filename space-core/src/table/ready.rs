//! The jobs that wait for a taker, in one queue for each owner and set of requirements. So a job that fits no
//! taker never blocks one that fits.

use crate::tuples::{Holder, Rank, Ranks};
use space_model::spec::Needs;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    /// The queue holds stragglers. Only a taker with nothing else to do runs a second copy of one.
    pub spare: bool,
    pub owner: Arc<str>,
    pub needs: Arc<Needs>,
}

#[derive(Default)]
pub struct Ready {
    /// Empty queues are removed.
    queues: BTreeMap<QueueKey, Ranks>,
    /// The `Needs` that sort first, as the lower bound for a range of keys.
    least: Arc<Needs>,
    /// For each job, the takers that have reserved room for it since it became ready.
    reserved: BTreeMap<Rank, Vec<Holder>>,
    /// Whether the waiting takers must be checked again: jobs were added, or a job with a reservation has left.
    pub changed: bool,
    /// The queues whose jobs need shared folders. It may still list queues that were removed.
    with_folders: BTreeSet<QueueKey>,
    /// The new queues in `with_folders`, whose folders the waiting takers have not been asked about yet.
    pub new_with_folders: Vec<QueueKey>,
}

impl Ready {
    pub fn insert(&mut self, queue: QueueKey, ranks: &Ranks) {
        if !ranks.is_empty() {
            if !queue.needs.shared_folders.is_empty() && !self.queues.contains_key(&queue) {
                self.with_folders.insert(queue.clone());
                self.new_with_folders.push(queue.clone());
            }
            *self.queues.entry(queue).or_default() |= ranks;
            self.changed = true;
        }
    }

    pub fn remove(&mut self, rank: Rank, queue: &QueueKey) {
        let Some(ranks) = self.queues.get_mut(queue) else { return };
        ranks.remove(rank);
        self.changed |= self.reserved.remove(&rank).is_some();
        if ranks.is_empty() {
            self.queues.remove(queue);
        }
    }

    pub fn remove_all(&mut self, gone: &Ranks) {
        self.changed = true;
        self.reserved.retain(|rank, _| !gone.contains(*rank));
        self.queues.retain(|_, ranks| {
            *ranks -= gone;
            !ranks.is_empty()
        });
    }

    pub fn with_folders(&mut self) -> impl Iterator<Item = &QueueKey> {
        self.with_folders.retain(|queue| self.queues.contains_key(queue));
        self.with_folders.iter()
    }

    pub fn reservations(&self, rank: Rank) -> &[Holder] {
        self.reserved.get(&rank).map_or(&[], Vec::as_slice)
    }

    pub fn set_reservations(&mut self, rank: Rank, holders: Vec<Holder>) {
        self.reserved.insert(rank, holders);
        self.changed = true;
    }

    pub fn get(&self, queue: &QueueKey) -> Option<&Ranks> {
        self.queues.get(queue)
    }

    pub fn queues(&self) -> impl ExactSizeIterator<Item = (&QueueKey, &Ranks)> {
        self.queues.iter()
    }

    /// The queues of one owner, or of all.
    pub fn queues_of(&self, only: Option<&Arc<str>>) -> impl Iterator<Item = (&QueueKey, &Ranks)> {
        let owners = only.into_iter().flat_map(move |owner| {
            [false, true].into_iter().flat_map(move |spare| {
                let from =
                    self.queues.range(QueueKey { spare, owner: owner.clone(), needs: self.least.clone() }..);
                from.take_while(move |(queue, _)| queue.spare == spare && queue.owner == *owner)
            })
        });
        owners.chain(self.queues.iter().take_while(move |_| only.is_none()))
    }

    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }
}
