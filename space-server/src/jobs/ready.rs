//! The NEW jobs, in one queue for each owner and set of needs. So a job that fits nobody never
//! stands in the way of one that fits.

use crate::space::{Rank, Ranks, priority_of};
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
    /// Since the waiting takers were last looked at, jobs were added, or some that takers may have
    /// kept their cores free for have gone.
    pub changed: bool,
}

impl Ready {
    pub fn insert(&mut self, owner: &str, needs: Arc<Needs>, ranks: RangeInclusive<Rank>) {
        self.queues.entry(QueueKey { owner: owner.into(), needs }).or_default().insert_range(ranks);
        self.changed = true;
    }

    /// Knowing the job's queue saves looking through them all.
    pub fn remove(&mut self, rank: Rank, queue: Option<&QueueKey>) {
        let mut last_of_its_priority = false;
        let emptied = |_: &QueueKey, ranks: &mut Ranks| {
            last_of_its_priority |=
                ranks.remove(rank) && ranks.min().map(priority_of) != Some(priority_of(rank));
            ranks.is_empty()
        };
        match queue {
            Some(queue) => self.queues.extract_if(queue.clone()..=queue.clone(), emptied).for_each(drop),
            None => self.queues.extract_if(.., emptied).for_each(drop),
        }
        self.changed |= last_of_its_priority;
    }

    pub fn remove_all(&mut self, gone: &Ranks) {
        self.changed = true;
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
