//! Simulates the workflows' I/O tasks with made-up files. Its messages suffer the same faults as all others.

use super::promise::Checker;
use super::{LEASE, Message, Sender, World};
use crate::error::Result;
use crate::jobs::{IoKind, IoResult, IoTask, PreparedPage};
use crate::state_machine::{AnyReply, NextIoTask};
use space_model::page::PagePacker;
use space_model::wire::StoredFile;
use std::time::Duration;

#[derive(Default)]
pub struct IoWorker {
    next_look: Duration,
}

fn io_result(io_task: &IoTask, folder: &str) -> IoResult {
    match &io_task.io_kind {
        IoKind::Gather => IoResult::Gathered(StoredFile { hash: folder.into(), size: 1 }),
        IoKind::List(fan, values) => {
            let sweep = fan.sweep(vec!["v".into(); (io_task.batch + io_task.indexes.end()) as usize % 4]);
            IoResult::Listed(
                PreparedPage::pack(PagePacker::appending_after(*values), [sweep], Vec::new()).unwrap(),
            )
        }
    }
}

fn send(world: &mut World, request: impl Fn() -> NextIoTask + 'static) {
    world.send(Message::new(Sender::IoWorker, None, Duration::ZERO, request));
}

impl IoWorker {
    pub fn apply_reply(reply: Result<AnyReply>, world: &mut World, promise: &Checker) {
        if let Ok(Some(io_task)) = reply.map(|reply| reply.into_typed::<Option<IoTask>>().unwrap()) {
            let sources = io_task.indexes.clone().filter_map(|index| promise.known(io_task.batch, index));
            let folder = world.files.gather(sources);
            send(world, move || NextIoTask(Some((io_task.clone(), io_result(&io_task, &folder)))));
        }
    }

    pub fn step(&mut self, has_io_task: bool, world: &mut World) -> Option<Duration> {
        if has_io_task && self.next_look <= world.now {
            self.next_look = world.now + LEASE / 4;
            send(world, || NextIoTask(None));
        }
        has_io_task.then_some(self.next_look)
    }
}
