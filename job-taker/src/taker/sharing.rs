//! Shares one machine's resources among several spaces. Each space has its own taker loop, and the loops take turns
//! when the machine is full.

use crate::state::Portion;
use space_model::spec::Amounts;
use std::collections::BTreeMap;
use tokio::sync::watch;

#[derive(Default, Clone, PartialEq)]
pub struct SharedResources {
    used: BTreeMap<usize, Portion>,
    /// The loops that wait for room, in order, and what each waits for.
    queue: Vec<(usize, Amounts)>,
}

/// One loop's handle to the shared resources. All loops run on one task, so nothing changes between a read and an update.
pub struct Share {
    number: usize,
    shared: watch::Sender<SharedResources>,
    changes: watch::Receiver<SharedResources>,
}

impl Share {
    pub fn new(number: usize, shared: &watch::Sender<SharedResources>) -> Self {
        Self { number, shared: shared.clone(), changes: shared.subscribe() }
    }

    /// The resources that the other loops use, plus those reserved for the loops ahead of this one in the queue.
    pub fn elsewhere(&self) -> Portion {
        let (shared, mut all) = (self.shared.borrow(), Portion::default());
        for (_, used) in shared.used.iter().filter(|(number, _)| **number != self.number) {
            all.amounts.add(&used.amounts);
            all.items.extend(used.items.iter().cloned());
        }
        let ahead = shared.queue.iter().take_while(|(number, _)| *number != self.number);
        Portion { amounts: ahead.fold(all.amounts, |all, (_, wanted)| all.plus(wanted)), ..all }
    }

    /// Publishes what this loop uses and wants. A loop that has started a job goes to the back of the queue.
    pub fn note(&mut self, used: Portion, wanted: Option<Amounts>, has_started: bool) {
        self.shared.send_if_modified(|shared| {
            let before = shared.clone();
            shared.used.insert(self.number, used);
            shared.queue.retain(|(number, _)| *number != self.number || wanted.is_some() && !has_started);
            match shared.queue.iter_mut().find(|(number, _)| *number == self.number).zip(wanted.clone()) {
                Some((place, wanted)) => place.1 = wanted,
                None => shared.queue.extend(wanted.map(|wanted| (self.number, wanted))),
            }
            *shared != before
        });
        self.changes.mark_unchanged();
    }

    pub async fn change(&mut self) {
        self.changes.changed().await.ok();
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.note(Portion::default(), None, false);
    }
}
