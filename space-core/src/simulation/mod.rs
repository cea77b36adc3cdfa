//! Runs a seeded simulation of the real state machine and the takers' real `TakerCore`. Messages are lost, repeated and late,
//! both sides crash, and the wall clock jumps. Then the faults stop, and every job must end.
//!
//! `SEEDS=1000..2000 cargo test --release -p space-core simulation` runs other seeds.

mod action;
mod graphs;
mod kept;
mod owner;
mod promise;
mod server;
mod taker;
mod workflow_io;

use crate::caller::Caller;
use crate::error::Result;
use crate::jobs::Timeouts;
use crate::state_machine::{AnyReply, Call, Request};
use crate::tuples::{Keyed, Ticket};
use fastrand::Rng;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

const LEASE: Duration = Duration::from_secs(10);
const TERMS: Timeouts = Timeouts {
    lease: LEASE,
    detection: Duration::from_secs(3),
    between_mistakes: Duration::from_secs(600),
    retain: None,
};
/// Faults are injected until this time.
const FAULT_PERIOD: Duration = Duration::from_secs(60);
/// The space's limit, on which some jobs draw.
const LIMIT: (&str, f64) = ("licence", 2.25);
const LONGEST_RUN: Duration = Duration::from_secs(4000);

/// How often the default seeds must at least reach each case, so that they keep testing it.
const COVERAGE: [(&str, u64); 14] = [
    ("commits with the space at its limit", 100),
    ("commits with a batch at its limit", 100),
    ("crashes after a commit", 30),
    ("crashes before a commit", 30),
    ("inputs from other steps", 100),
    ("jobs that were fanned out", 5),
    ("results: CANCELLED", 100),
    ("results: FAILED (Exit)", 300),
    ("results: FAILED (Lost)", 15),
    ("results: FAILED (Start)", 1),
    ("results: SKIPPED", 300),
    ("results: SUCCEEDED", 1000),
    ("runs from a checkpoint", 100),
    ("runs from the start", 2000),
];

/// Who sent a request, and the sender's own number for it.
#[derive(Clone, Copy, Debug)]
enum Sender {
    Owner(u64),
    Taker(usize, u64),
    IoWorker,
    Download,
}

/// A request that can be delivered any number of times.
#[derive(Clone)]
struct Message {
    from: Sender,
    call: Rc<dyn Fn(Ticket) -> Call>,
}

impl Message {
    fn new<R: Request>(
        from: Sender,
        keyed: Option<Keyed>,
        wait: Duration,
        request: impl Fn() -> R + 'static,
    ) -> Self {
        Self { from, call: Rc::new(move |ticket| Call::new(ticket, Caller::admin(), keyed, wait, request())) }
    }
}

enum Event {
    Request(Message),
    Reply(Sender, Result<AnyReply>),
    Fault,
    ServerStarts,
    TakerStarts(usize),
}

/// The simulated clock, randomness and network.
struct World {
    now: Duration,
    random: Rng,
    events: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    /// The probability of each kind of message fault, and of a crash at a commit.
    message_faults: f64,
    commit_faults: f64,
    /// Until when each taker is cut off.
    cut: Vec<Duration>,
    files: kept::Files,
}

impl World {
    fn injects_faults(&self) -> bool {
        self.now < FAULT_PERIOD
    }

    fn happens(&mut self, chance: f64) -> bool {
        self.injects_faults() && self.random.f64() < chance
    }

    /// A random duration up to `most`, log-uniformly distributed.
    fn some_time(&mut self, most: Duration) -> Duration {
        most.mul_f64(0.001f64.powf(self.random.f64()))
    }

    fn after(&mut self, delay: Duration, event: Event) {
        self.scheduled += 1;
        self.events.insert((self.now + delay, self.scheduled), event);
    }

    fn carry(&mut self, party: Sender, event: Event) {
        let is_cut = matches!(party, Sender::Taker(taker, _) if self.cut[taker] > self.now);
        if !is_cut && !self.happens(self.message_faults) {
            let most = if self.happens(self.message_faults) { 3 * LEASE } else { Duration::from_millis(20) };
            let delay = self.some_time(most);
            self.after(delay, event);
        }
    }

    fn send(&mut self, message: Message) {
        if self.happens(self.message_faults) {
            let delay = self.some_time(3 * LEASE);
            self.after(delay, Event::Request(message.clone()));
        }
        self.carry(message.from, Event::Request(message));
    }
}

/// What the owner submits.
#[derive(Clone, Copy, PartialEq)]
enum Work {
    Sweeps,
    Graphs,
    Pipelines,
}

fn simulate(seed: u64, work: Work) -> promise::Checker {
    let mut random = Rng::with_seed(seed);
    let mut pick = |chances: [f64; 3]| chances[random.usize(..3)];
    let (message_faults, commit_faults, other_faults) =
        (pick([0.0, 0.03, 0.15]), pick([0.0, 0.01, 0.05]), pick([0.0, 4.0, 12.0]));
    let cut = vec![Duration::ZERO; random.usize(1..=4)];
    let world = &mut World {
        now: Duration::ZERO,
        random,
        events: BTreeMap::new(),
        scheduled: 0,
        message_faults,
        commit_faults,
        cut,
        files: kept::Files::default(),
    };
    let mut promise = promise::Checker::new(message_faults + commit_faults + other_faults == 0.0);
    let (mut server, mut owner) =
        (server::Server::new(), owner::Owner::new(world, work, Rng::with_seed(!seed)));
    let mut io_worker = workflow_io::IoWorker::default();
    let mut takers: Vec<_> = (0..world.cut.len())
        .map(|number| taker::Taker::new(number, work == Work::Pipelines, world))
        .collect();
    for _ in 0..other_faults as usize {
        let delay = FAULT_PERIOD.mul_f64(world.random.f64());
        world.after(delay, Event::Fault);
    }
    for _ in 0..1_000_000 {
        let mut arrived = Vec::new();
        while let Some(entry) = world.events.first_entry().filter(|entry| entry.key().0 <= world.now) {
            match entry.remove() {
                Event::Request(message) => arrived.push(message),
                Event::Reply(Sender::Owner(number), reply) => owner.apply_reply(number, reply, &mut promise),
                Event::Reply(Sender::Taker(taker, number), reply) => {
                    takers[taker].receive(number, reply, world)
                }
                Event::Reply(Sender::IoWorker, reply) => {
                    workflow_io::IoWorker::apply_reply(reply, world, &promise)
                }
                Event::Reply(Sender::Download, _) => {}
                Event::ServerStarts => server.start(world),
                Event::TakerStarts(taker) => takers[taker].start(world),
                Event::Fault => match (world.random.u8(..6), world.random.usize(..takers.len())) {
                    (0, _) => server.crash(world),
                    (1, taker) => world.cut[taker] = world.now + LEASE.mul_f64(3.0 * world.random.f64()),
                    (2, taker) => takers[taker].set_aside(world),
                    (3, taker) => takers[taker].leave(world),
                    (_, taker) => takers[taker].crash(world),
                },
            }
        }
        server.step(arrived, world, &mut promise);
        let mut due =
            vec![server.due(), owner.step(world, &mut promise), io_worker.step(server.has_io_task(), world)];
        due.extend(takers.iter_mut().map(|taker| taker.step(world, &mut promise)));
        let download = kept::download(promise.downloadable(), world);
        due.push(download);
        if !world.injects_faults() && owner.is_finished() && promise.is_fulfilled() && download.is_none() {
            server.check_that_nothing_is_left(world);
            promise.count_remakes();
            return promise;
        }
        let next = due.into_iter().flatten().chain(world.events.keys().next().map(|(time, _)| *time)).min();
        world.now = next.unwrap_or(LONGEST_RUN).max(world.now);
        assert!(world.now < LONGEST_RUN, "these jobs never end: {:#?}", promise.unfinished());
    }
    panic!("time stands still at {:?}", world.now);
}

/// The seeds in the variable `SEEDS`, or else these.
pub fn seeds(usual: std::ops::Range<u64>) -> std::ops::Range<u64> {
    let Ok(seeds) = std::env::var("SEEDS") else { return usual };
    let (first, end) = seeds.split_once("..").expect("SEEDS=FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

fn run_seeds(work: fn(u64) -> Work, coverage: &[(&str, u64)]) {
    let mut seen = BTreeMap::new();
    for seed in seeds(0..200) {
        let promise = std::panic::catch_unwind(|| simulate(seed, work(seed)))
            .unwrap_or_else(|_| panic!("replay this with SEEDS={seed}..{}", seed + 1));
        promise.seen.into_iter().for_each(|(what, count)| *seen.entry(what).or_insert(0) += count);
    }
    println!("{seen:#?}");
    // A replay of a few seeds cannot reach everything.
    if std::env::var("SEEDS").is_err() {
        for (what, least) in coverage {
            assert!(seen.get(*what).is_some_and(|count| count >= least), "too few {what}");
        }
    }
}

#[test]
fn no_job_is_lost_and_each_gets_one_result() {
    run_seeds(|seed| if seed % 2 == 0 { Work::Graphs } else { Work::Sweeps }, &COVERAGE);
}

#[test]
fn lost_files_are_made_again_and_no_result_mixes_old_and_new() {
    let coverage = [
        ("files kept at a site", 1000),
        ("jobs that waited for a file", 100),
        ("jobs run again for a lost file", 50),
        ("jobs run again for a changed file", 20),
    ];
    run_seeds(|_| Work::Pipelines, &coverage);
}

#[test]
fn a_revived_attempt_does_not_join_a_replica_on_its_own_taker() {
    for seed in [10902, 68873] {
        assert!(simulate(seed, Work::Sweeps).is_fulfilled());
    }
}
