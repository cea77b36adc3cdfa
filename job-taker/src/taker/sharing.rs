//! Shares one machine's cores, memory and GPUs among several spaces. Each space has its own taker loop, and the loops take turns
//! when the machine is full.

use crate::state::Portion;
use space_model::spec::Resources;
use std::collections::BTreeMap;
use tokio::sync::watch;

#[derive(Default, Clone, PartialEq)]
pub struct SharedResources {
    used: BTreeMap<usize, Portion>,
    /// The loops that wait for room, in order, and what each waits for.
    queue: Vec<(usize, Resources)>,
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
            all.resources = all.resources.plus(used.resources);
            all.gpus.extend(used.gpus.iter().cloned());
        }
        let ahead = shared.queue.iter().take_while(|(number, _)| *number != self.number);
        Portion { resources: ahead.fold(all.resources, |all, (_, wanted)| all.plus(*wanted)), ..all }
    }

    /// Publishes what this loop uses and wants. A loop that has started a job goes to the back of the queue.
    pub fn note(&mut self, used: Portion, wanted: Option<Resources>, has_started: bool) {
        self.shared.send_if_modified(|shared| {
            let before = shared.clone();
            shared.used.insert(self.number, used);
            shared.queue.retain(|(number, _)| *number != self.number || wanted.is_some() && !has_started);
            match shared.queue.iter_mut().find(|(number, _)| *number == self.number).zip(wanted) {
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
