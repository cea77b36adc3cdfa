//! The jobs' owner, who submits batches and meddles with them. Each request is repeated under its key until it is answered.

use super::promise::Promise;
use super::{LEASE, Message, STORM, Sender, World};
use crate::error::Result;
use crate::jobs::{PreparedPage, Upload};
use crate::machine::{Control, Reply, Request};
use crate::space::Keyed;
use space_model::id::Id;
use space_model::spec::{Action, Axis, JobSpec, Page, Range, Rule};
use space_model::wire::Rerun;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meddling {
    Cancel,
    Hold,
    Release,
    Retry,
    Purge,
}

#[derive(Clone)]
pub enum Wish {
    Submit(Box<JobSpec>, Option<u64>),
    /// A batch, and some of its indexes.
    Meddle(Meddling, u64, std::ops::RangeInclusive<u64>),
}

impl Wish {
    fn request(&self) -> Request {
        match self.clone() {
            Self::Submit(spec, max_fails) => {
                let pages = vec![
                    PreparedPage::new(Page { values: Vec::new(), jobs: vec![*spec] }, Vec::new()).unwrap(),
                ];
                Request::Upload(Upload { pages, max_fails, last: true, ..Upload::default() })
            }
            Self::Meddle(meddling, batch, indexes) => {
                let changes = (indexes.start() % 2 == 0)
                    .then(|| JobSpec::default().time(LEASE * *indexes.end() as u32));
                let control = match meddling {
                    Meddling::Cancel => Control::Cancel,
                    Meddling::Hold => Control::Hold,
                    Meddling::Release => Control::Release,
                    Meddling::Retry => Control::Rerun(Box::new(Rerun {
                        changes,
                        cancelled: true,
                        fresh: batch % 2 == 0,
                        max_fails: None,
                    })),
                    Meddling::Purge => Control::Purge,
                };
                Request::Control(Id::Range(batch, indexes), control)
            }
        }
    }
}

fn submission(world: &mut World) -> Wish {
    let random = &mut world.random;
    let arguments = [["0.002", "0.3", "6"][random.usize(..3)], ["0", "0", "0.4", "1"][random.usize(..4)]];
    let mut spec =
        JobSpec::program("x").args(arguments).sweep(Axis::range("", Range::new(1, random.i64(1..=8), 1)));
    match random.u8(..8) {
        0 => spec.at_most_once = true,
        1 => (spec.replicas, spec.retries) = (Some(random.u32(2..=3)), Some(random.u32(..2))),
        2 => spec.duplicate_stragglers = true,
        3 => spec = spec.checkpoint("state").retries(2),
        4 => (spec.lost_retries, spec.site_retries) = (Some(random.u32(..2)), Some(random.u32(..2))),
        5 => {
            let mut rule = Rule::new("other", Action::Alternative);
            (rule.exit_codes, rule.alternative) =
                (vec![1], Some(Box::new(JobSpec::program("y").args(["0.1", "0.2"]).time(LEASE))));
            spec.rules.push(rule);
        }
        _ => spec = spec.retries(random.u32(..3)),
    }
    Wish::Submit(Box::new(spec), (random.u8(..5) == 0).then(|| random.u64(1..4)))
}

pub struct Owner {
    wishes: VecDeque<(Duration, Wish)>,
    /// Of the first wish.
    number: u64,
    sent: Option<Duration>,
}

impl Owner {
    pub fn new(world: &mut World) -> Self {
        let (mut wishes, mut batches, mut time) = (VecDeque::new(), 0, Duration::ZERO);
        for _ in 0..world.random.usize(2..14) {
            time += world.some_time(STORM / 3);
            let meddling = [
                Meddling::Cancel,
                Meddling::Hold,
                Meddling::Release,
                Meddling::Retry,
                Meddling::Retry,
                Meddling::Purge,
            ]
            .get(world.random.usize(..9));
            let wish = match meddling.filter(|_| batches > 0) {
                Some(meddling) => {
                    let first = world.random.u64(1..=3);
                    Wish::Meddle(
                        *meddling,
                        world.random.u64(1..=batches),
                        first..=world.random.u64(first..12),
                    )
                }
                None => submission(world),
            };
            batches += u64::from(matches!(wish, Wish::Submit(..)));
            wishes.push_back((time, wish));
        }
        wishes.extend((1..=batches).map(|batch| (STORM, Wish::Meddle(Meddling::Release, batch, 1..=99))));
        Self { wishes, number: 0, sent: None }
    }

    pub fn is_finished(&self) -> bool {
        self.wishes.is_empty()
    }

    pub fn hear(&mut self, number: u64, reply: Result<Reply>, promise: &mut Promise) {
        if number == self.number {
            (self.number, self.sent) = (number + 1, None);
            if let Some((_, Wish::Submit(..))) = self.wishes.pop_front() {
                let Ok(Reply::Status(status)) = reply else { panic!("a submission is refused: {reply:?}") };
                promise.note_acknowledgement(&status);
            }
        }
    }

    pub fn step(&mut self, world: &mut World, promise: &mut Promise) -> Option<Duration> {
        let (time, wish) = self.wishes.front()?.clone();
        let due = self.sent.map_or(time, |sent| sent + LEASE / 4);
        if due > world.now {
            return Some(due);
        } else if self.sent.replace(world.now).is_none() {
            promise.note_wish(&wish);
        }
        let keyed = Some(Keyed::new("admin", &self.number.to_le_bytes(), &[]));
        world.send(Message {
            from: Sender::Owner(self.number),
            keyed,
            wait: Duration::ZERO,
            request: Rc::new(move || wish.request()),
        });
        Some(world.now + LEASE / 4)
    }
}
