//! Queues the requests for a space's loop. Lanes are served round-robin, so a flood from one user delays another user, or a
//! taker's heartbeat, by at most one request.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

#[derive(Clone, PartialEq)]
pub enum Lane {
    Requests(Arc<str>),
    Heartbeats(Arc<str>),
    /// Delivered after everything that was sent before it, and before everything that is sent later.
    Barrier,
}

pub struct FairQueue<T> {
    inbox: Receiver<(Lane, T)>,
    lanes: VecDeque<(Lane, VecDeque<T>)>,
    barrier: Option<T>,
}

impl<T> FairQueue<T> {
    pub fn new(inbox: Receiver<(Lane, T)>) -> Self {
        Self { inbox, lanes: VecDeque::new(), barrier: None }
    }

    fn add(&mut self, (lane, item): (Lane, T)) {
        match self.lanes.iter_mut().find(|(known, _)| *known == lane) {
            Some((_, items)) => items.push_back(item),
            None if lane == Lane::Barrier => self.barrier = Some(item),
            None => self.lanes.push_back((lane, [item].into())),
        }
    }

    fn receive(&mut self) {
        while self.barrier.is_none()
            && let Ok(sent) = self.inbox.try_recv()
        {
            self.add(sent);
        }
    }

    pub fn has_next(&mut self) -> bool {
        self.receive();
        !self.lanes.is_empty() || self.barrier.is_some()
    }

    pub fn try_next(&mut self) -> Option<T> {
        self.receive();
        let Some((lane, mut items)) = self.lanes.pop_front() else { return self.barrier.take() };
        let item = items.pop_front();
        self.lanes.extend((!items.is_empty()).then_some((lane, items)));
        item
    }

    pub fn next_within(&mut self, time: Duration) -> Result<T, RecvTimeoutError> {
        self.try_next().map_or_else(|| self.inbox.recv_timeout(time).map(|(_, item)| item), Ok)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lanes_take_turns_and_nothing_passes_a_barrier() {
        let (sender, inbox) = std::sync::mpsc::channel();
        let (a, b) = (|| Lane::Requests("a".into()), || Lane::Requests("b".into()));
        let sent =
            [(a(), "a1"), (a(), "a2"), (a(), "a3"), (b(), "b1"), (Lane::Heartbeats("a".into()), "beat")];
        sent.into_iter()
            .chain([(Lane::Barrier, "|"), (b(), "b2")])
            .for_each(|item| sender.send(item).unwrap());
        let mut line = FairQueue::new(inbox);
        assert_eq!(
            std::iter::from_fn(|| line.try_next()).collect::<Vec<_>>(),
            ["a1", "b1", "beat", "a2", "a3", "|", "b2"]
        );
    }
}
