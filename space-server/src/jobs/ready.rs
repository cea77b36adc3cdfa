//! The NEW jobs, in one queue for each owner and set of needs. So a job that fits nobody never
//! stands in the way of one that fits.

use crate::space::{Rank, Ranks};
use space_model::spec::Needs;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    pub owner: Arc<str>,
    pub needs: Arc<Needs>,
}

#[derive(Default)]
pub struct Ready {
    /// None is empty.
    queues: BTreeMap<QueueKey, Ranks>,
    /// Jobs were added since the waiting takers were last looked at.
    pub grown: bool,
}

impl Ready {
    pub fn insert(&mut self, owner: &str, needs: Arc<Needs>, ranks: RangeInclusive<Rank>) {
        self.queues.entry(QueueKey { owner: owner.into(), needs }).or_default().insert_range(ranks);
        self.grown = true;
    }

    /// Knowing the job's queue saves looking through them all.
    pub fn remove(&mut self, rank: Rank, queue: Option<&QueueKey>) {
        let emptied = |_: &QueueKey, ranks: &mut Ranks| ranks.remove(rank) && ranks.is_empty();
        match queue {
            Some(queue) => self.queues.extract_if(queue.clone()..=queue.clone(), emptied).for_each(drop),
            None => self.queues.extract_if(.., emptied).for_each(drop),
        }
    }

    pub fn remove_all(&mut self, gone: &Ranks) {
        self.queues.retain(|_, ranks| {
            *ranks -= gone;
            !ranks.is_empty()
        });
    }

    pub fn get(&self, queue: &QueueKey) -> Option<&Ranks> {
        self.queues.get(queue)
    }

    pub fn queues(&self) -> impl Iterator<Item = (&QueueKey, &Ranks)> {
        self.queues.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }
}
