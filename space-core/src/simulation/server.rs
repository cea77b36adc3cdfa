//! Simulates the engine's loop, with crashes before and after commits.

use super::LIMIT;
use super::promise::Checker;
use super::{Event, LEASE, Message, Sender, TERMS, World};
use crate::caller::Caller;
use crate::jobs::Timeouts;
use crate::state_machine::{Call, SetLimit};
use crate::state_machine::{Input, Round, Settings, StateMachine};
use crate::store::memory::MemoryStore;
use crate::store::{Key, Now, Store, Table, Tx};
use jiff::{SignedDuration, Timestamp};
use std::collections::BTreeMap;
use std::time::Duration;

struct Running {
    machine: StateMachine,
    epoch: u64,
    started: Duration,
    senders: BTreeMap<u64, Sender>,
}

pub struct Server {
    store: MemoryStore,
    running: Option<Running>,
    tickets: u64,
    /// How far the wall clock has jumped.
    skew: SignedDuration,
}

impl Server {
    pub fn new() -> Self {
        let mut server =
            Self { store: MemoryStore::default(), running: None, tickets: 0, skew: SignedDuration::ZERO };
        let mut running = server.load(Duration::ZERO);
        let limit = SetLimit(LIMIT.0.into(), Some(LIMIT.1.into()));
        let call = Input::Call(Box::new(Call::new(0, Caller::admin(), None, Duration::ZERO, limit)));
        let round =
            running.machine.round(Tx::new(&server.store, server.now(Duration::ZERO, Duration::ZERO)), [call]);
        server.store.commit(running.epoch, round.unwrap().changes).unwrap();
        server.running = Some(running);
        server
    }

    fn now(&self, now: Duration, started: Duration) -> Now {
        Now { monotonic: now - started, wall: Timestamp::UNIX_EPOCH + now + self.skew }
    }

    fn machine(&self, now: Duration, terms: Timeouts, seed: u64) -> StateMachine {
        let seed = *seed.to_le_bytes().repeat(4).as_array().unwrap();
        StateMachine::load(
            &Tx::new(&self.store, self.now(now, now)),
            &Settings { url: "url".into(), terms, ..Settings::default() },
            seed,
        )
        .unwrap()
    }

    fn load(&self, now: Duration) -> Running {
        let epoch = self.store.claim().unwrap();
        Running { machine: self.machine(now, TERMS, epoch), epoch, started: now, senders: BTreeMap::new() }
    }

    pub fn start(&mut self, world: &World) {
        self.running = Some(self.load(world.now));
    }

    pub fn crash(&mut self, world: &mut World) {
        if self.running.take().is_some() {
            let pause = world.some_time(3 * LEASE);
            world.after(pause, Event::ServerStarts);
        }
    }

    pub fn due(&self) -> Option<Duration> {
        self.running.as_ref().and_then(|running| Some(running.started + running.machine.next_round()?))
    }

    pub fn has_io_task(&self) -> bool {
        self.running.as_ref().is_some_and(|running| running.machine.has_io_task())
    }

    pub fn step(&mut self, messages: Vec<Message>, world: &mut World, promise: &mut Checker) {
        let is_due = !messages.is_empty() || self.due().is_some_and(|due| due <= world.now);
        let Some(mut running) = self.running.take_if(|_| is_due) else { return };
        if world.happens(0.02) {
            self.skew = SignedDuration::from_hours(world.random.i64(-48..48));
        }
        let (now, machine) = (self.now(world.now, running.started), &mut running.machine);
        let inputs = messages.into_iter().map(|Message { from, call }| {
            self.tickets += 1;
            running.senders.insert(self.tickets, from);
            Input::Call(Box::new(call(self.tickets)))
        });
        let Round { changes, mut replies, .. } = machine.round(Tx::new(&self.store, now), inputs).unwrap();
        let crashes = !changes.is_empty() && world.happens(world.commit_faults);
        if crashes && world.random.bool() {
            promise.count("crashes before a commit");
            replies.clear();
        } else if !changes.is_empty() {
            self.store.commit(running.epoch, changes).unwrap();
            let tx = Tx::new(&self.store, now);
            let jobs = machine.snapshot(&tx).unwrap();
            if crashes || world.random.u8(..8) == 0 {
                let reloaded = self.machine(world.now, TERMS, 0).snapshot(&tx).unwrap();
                let changed = (0..jobs.len().max(reloaded.len()))
                    .map(|at| (jobs.get(at), reloaded.get(at)))
                    .find(|(a, b)| a != b);
                assert!(
                    changed.is_none() || machine.is_following_up(),
                    "a restart would change a job: {changed:#?}"
                );
            }
            promise.check(
                jobs.into_iter().map(|(job, _)| job).collect(),
                machine.is_following_up(),
                &world.files,
            );
            if crashes {
                promise.count("crashes after a commit");
                replies.truncate(world.random.usize(..=replies.len()));
            }
        }
        for (ticket, reply) in replies {
            let to = running.senders.remove(&ticket).expect("a request is answered once");
            world.carry(to, Event::Reply(to, reply));
        }
        self.running = Some(running);
        if crashes {
            self.crash(world);
        }
    }

    /// Checks that no record of any job is left once the retention time has passed.
    pub fn check_that_nothing_is_left(self, world: &World) {
        let (mut machine, epoch) = (
            self.machine(world.now, Timeouts { retain: Some(LEASE), ..TERMS }, 0),
            self.store.claim().unwrap(),
        );
        let mut now = Some(Duration::ZERO);
        while let Some(monotonic) = now {
            let tx = Tx::new(&self.store, Now { monotonic, ..Now::default() });
            self.store.commit(epoch, machine.round(tx, None).unwrap().changes).unwrap();
            now = machine.next_round().map(|due| due.max(monotonic));
        }
        let left = self.store.scan(&Key::EMPTY.all(), 99).unwrap();
        let lasting =
            [Table::Setting, Table::Estimate, Table::Share, Table::Usage, Table::Trend, Table::Incident];
        assert!(left.iter().all(|(key, _)| lasting.iter().any(|table| key.is_in(*table))), "{left:?}");
    }
}
