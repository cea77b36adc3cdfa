//! Simulates the workflows' I/O tasks with made-up files. Its messages suffer the same faults as all others.

use super::{LEASE, Message, Sender, World};
use crate::error::Result;
use crate::jobs::{IoKind, IoResult, IoTask, PreparedPage};
use crate::state_machine::{Reply, Request};
use space_model::spec::PagePacker;
use space_model::wire::StoredFile;
use std::rc::Rc;
use std::time::Duration;

#[derive(Default)]
pub struct Feeder {
    next_look: Duration,
}

fn io_result(io_task: &IoTask) -> IoResult {
    match &io_task.io_kind {
        IoKind::Gather => IoResult::Gathered(StoredFile { hash: "a".repeat(64), size: 1 }),
        IoKind::List(fan, values) => {
            let sweep = fan.sweep(vec!["v".into(); (io_task.batch + io_task.indexes.end()) as usize % 4]);
            IoResult::Listed(
                PreparedPage::pack(PagePacker::appending_after(*values), [sweep], Vec::new()).unwrap(),
            )
        }
    }
}

fn send(world: &mut World, request: impl Fn() -> Request + 'static) {
    world.send(Message {
        from: Sender::Feeder,
        keyed: None,
        wait: Duration::ZERO,
        request: Rc::new(request),
    });
}

impl Feeder {
    pub fn apply_reply(reply: Result<Reply>, world: &mut World) {
        if let Ok(Reply::Chore(Some(io_task))) = reply {
            send(world, move || Request::Feed(Some(Box::new((io_task.clone(), io_result(&io_task))))));
        }
    }

    pub fn step(&mut self, has_io_task: bool, world: &mut World) -> Option<Duration> {
        if has_io_task && self.next_look <= world.now {
            self.next_look = world.now + LEASE / 4;
            send(world, || Request::Feed(None));
        }
        has_io_task.then_some(self.next_look)
    }
}
