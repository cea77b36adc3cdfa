//! Simulates a taker's loop around the real `TakerCore`, with fake jobs and a fake spool.

use super::kept::{self, Disk};
use super::promise::Checker;
use super::{Event, LEASE, Message, Sender, World};
use crate::error::Result;
use crate::jobs::Whereabouts;
use crate::state_machine::{self, AnyReply, SaveCheckpoint};
use job_taker::TakerCore;
use space_model::job::{Cause, Content, JobResult};
use space_model::spec::{Feature, Offer};
use space_model::wire::{Assignment, Checkpoint, ExchangeReply, Orders, TakerState};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// How often a job asks for an input that is at another site.
const ASKING: Duration = Duration::from_millis(500);

struct Exchange {
    number: u64,
    has_news: bool,
    deadline: Duration,
    reply: Option<Option<Orders>>,
}

struct Process {
    core: TakerCore,
    incarnation: String,
    /// When each job ends, and how.
    jobs: BTreeMap<String, (Duration, JobResult)>,
    /// Jobs that wait in the spawner, and until when.
    waiting: VecDeque<(Option<Duration>, Assignment)>,
    /// Jobs that wait for an input, with the time and the number of their last request for it.
    staging: BTreeMap<String, (Assignment, Option<(Duration, u64)>)>,
    exchanges: VecDeque<Exchange>,
    silent_until: Duration,
    /// `mended` is when its work folder is usable again. `gone` is when a leaving taker stops trying to tell the server.
    mended: Option<Duration>,
    gone: Option<Duration>,
}

pub struct Taker {
    number: usize,
    cpus: u64,
    sent: u64,
    process: Option<Process>,
    spool: BTreeMap<String, JobResult>,
    dead: Vec<String>,
    disk: Option<Disk>,
}

/// Fakes a run. The job's arguments give its run time and its probability of failure, and its output is the attempt's lease.
fn fake_run(job: &Assignment, world: &mut World) -> (Duration, JobResult) {
    let [seconds, failing] =
        [0, 1].map(|position| job.spec.command.arguments[position].parse::<f64>().unwrap());
    if world.happens(world.commit_faults) {
        return (Duration::ZERO, JobResult::failure(Cause::Start, "no such program"));
    }
    let time = Duration::from_secs_f64(
        seconds * if world.random.u8(..10) == 0 { 5.0 } else { 0.5 + world.random.f64() },
    );
    let mut result = JobResult::exited((world.random.f64() < failing).into());
    (result.stdout, result.run_seconds) =
        (Some(Content::inline(job.lease.clone())), Some(time.as_secs_f64()));
    (time, result)
}

impl Taker {
    pub fn new(number: usize, has_store: bool, world: &mut World) -> Self {
        world.after(Duration::ZERO, Event::TakerStarts(number));
        Self {
            number,
            cpus: world.random.u64(1..=4),
            sent: 0,
            process: None,
            spool: BTreeMap::new(),
            dead: Vec::new(),
            disk: has_store.then(|| Disk::new(&mut world.random)),
        }
    }

    pub fn start(&mut self, world: &mut World) {
        let (mut offer, incarnation) = (Offer::default(), world.random.u64(..).to_string());
        (offer.resources.cpus, offer.prefetch, offer.features) = (self.cpus, true, Feature::all_names());
        if let Some(disk) = &mut self.disk {
            if world.happens(0.4) {
                *disk = Disk::new(&mut world.random);
            }
            offer.store = Some(disk.store.clone());
        }
        let mut core = TakerCore::new(format!("t{}", self.number), incarnation.clone(), offer, Vec::new());
        // Now and then the machine has lost its spool.
        if world.happens(0.2) {
            (self.spool, self.dead) = Default::default();
        }
        core.note_kept(self.disk.iter().flat_map(Disk::list).collect());
        core.predecessors = std::mem::take(&mut self.dead);
        for (lease, result) in self.spool.clone() {
            core.inherit(lease.clone());
            core.note_end(lease, Some(result), true, world.now);
        }
        let (jobs, waiting, staging, exchanges) = Default::default();
        self.process = Some(Process {
            core,
            incarnation,
            jobs,
            waiting,
            staging,
            exchanges,
            silent_until: world.now,
            mended: None,
            gone: None,
        });
    }

    pub fn crash(&mut self, world: &mut World) {
        if let Some(process) = self.process.take() {
            self.dead.push(process.incarnation);
            let pause = world.some_time(5 * LEASE);
            world.after(pause, Event::TakerStarts(self.number));
        }
    }

    pub fn set_aside(&mut self, world: &mut World) {
        if let Some(process) = &mut self.process {
            (process.core.fault, process.mended) =
                (Some("broken".into()), Some(world.now + world.some_time(LEASE)));
            if let Some(disk) = &mut self.disk {
                disk.damage();
                process.core.begin_saving(true);
            }
        }
    }

    pub fn leave(&mut self, world: &World) {
        if let Some(process) = &mut self.process {
            std::mem::take(&mut process.jobs)
                .into_keys()
                .chain(std::mem::take(&mut process.staging).into_keys())
                .for_each(|lease| process.core.note_kill(lease, world.now));
            process.waiting.drain(..).for_each(|(_, job)| process.core.note_kill(job.lease, world.now));
            (process.core.state, process.gone) = (TakerState::Leaving, Some(world.now + LEASE / 2));
            process.exchanges.clear();
            process.core.require_resync();
        }
    }

    pub fn receive(&mut self, number: u64, reply: Result<AnyReply>, world: &World) {
        if let Some((process, disk)) = self.process.as_mut().zip(self.disk.as_ref())
            && let Some((lease, (job, _))) =
                process.staging.iter().find(|(_, (_, asked))| asked.is_some_and(|(_, asked)| asked == number))
        {
            let is_coming = matches!(reply.unwrap().into_typed().unwrap(), Whereabouts::Coming(_));
            if !is_coming && disk.lacking(job, &world.files).is_some() {
                let lease = lease.clone();
                process.staging.remove(&lease);
                process.core.note_end(
                    lease,
                    Some(JobResult::failure(Cause::Staging, "no such file")),
                    false,
                    world.now,
                );
            }
            return;
        }
        let mut exchanges = self.process.iter_mut().flat_map(|process| &mut process.exchanges);
        if let Some(exchange) = exchanges.find(|exchange| exchange.number == number) {
            let reply = reply.ok().map(|reply| reply.into_typed::<ExchangeReply>().unwrap());
            exchange.reply.get_or_insert(reply.and_then(|mut reply| reply.takers.pop()));
        }
    }

    /// Returns when it next has something to do.
    pub fn step(&mut self, world: &mut World, promise: &mut Checker) -> Option<Duration> {
        let (now, Process { core, jobs, waiting, staging, exchanges, silent_until, mended, gone, .. }) =
            (world.now, self.process.as_mut()?);
        if mended.take_if(|time| *time <= now).is_some() {
            core.fault = None;
        }
        while let Some(exchange) =
            exchanges.pop_front_if(|exchange| exchange.reply.is_some() || exchange.deadline <= now)
        {
            let Some(effects) =
                exchange.reply.flatten().and_then(|orders| core.apply_reply(orders, exchange.has_news, now))
            else {
                exchanges.clear();
                core.require_resync();
                *silent_until = now + world.some_time(LEASE / 8);
                break;
            };
            if let Some(disk) = &mut self.disk {
                disk.follow(effects.files, core, &mut world.files);
            }
            for lease in effects.end {
                if staging.remove(&lease).is_some() {
                    core.note_end(
                        lease.clone(),
                        Some(JobResult::failure(Cause::Cancelled, "ended")),
                        false,
                        now,
                    );
                }
                if let Some(position) = waiting.iter().position(|(_, job)| job.lease == lease) {
                    waiting.remove(position);
                    core.note_end(lease.clone(), None, false, now);
                }
                jobs.entry(lease)
                    .and_modify(|job| *job = (now, JobResult::failure(Cause::Cancelled, "ended")));
            }
            effects.delivered.iter().for_each(|lease| drop(self.spool.remove(lease)));
            *gone = if effects.left { Some(now) } else { *gone };
        }
        if gone.is_some_and(|gone| gone <= now) {
            self.crash(world);
            return None;
        }
        for (lease, (_, result)) in jobs.extract_if(.., |_, (end, _)| *end <= now) {
            promise.note_end(&lease, &result);
            core.note_end(lease, Some(result), false, now);
        }
        waiting.extend(
            std::iter::from_fn(|| core.next_start(now))
                .map(|start| (start.patience.map(|patience| now + patience), start.assignment)),
        );
        while let Some((_, job)) = waiting.pop_front_if(|(until, _)| {
            ((jobs.len() + staging.len()) as u64) < self.cpus || until.is_some_and(|until| until <= now)
        }) {
            if (jobs.len() + staging.len()) as u64 == self.cpus {
                core.note_end(job.lease, None, false, now);
            } else {
                staging.insert(job.lease.clone(), (job, None));
            }
        }
        for (job, asked) in std::mem::take(staging).into_values() {
            if let Some(hash) = self.disk.as_ref().and_then(|disk| disk.lacking(&job, &world.files)) {
                if asked.is_none() {
                    promise.count("jobs that waited for a file");
                }
                let asked = asked.filter(|(time, _)| now < *time + ASKING).unwrap_or_else(|| {
                    self.sent += 1;
                    world.send(kept::want(Sender::Taker(self.number, self.sent), hash));
                    (now, self.sent)
                });
                staging.insert(job.lease.clone(), (job, Some(asked)));
                continue;
            }
            let (job, lease) = (&job, job.lease.clone());
            let (time, mut result) = fake_run(job, world);
            if self.disk.as_mut().is_some_and(|disk| disk.write(job, &mut result, &mut world.files)) {
                promise.count("files kept at a site");
            }
            if result.cause.is_none() {
                promise.note_start(job, self.number);
                core.note_start(&lease, 1, now);
            }
            if let Some(token) =
                crate::tuples::Token::parse(&lease).filter(|_| !job.spec.recovery.checkpoint.is_empty())
            {
                let files = BTreeMap::from([("state".into(), Content::inline(job.id.clone()))]);
                let request = move || {
                    SaveCheckpoint(token, Checkpoint { files: files.clone(), writes: 1, seconds: None })
                };
                world.send(Message::new(Sender::Taker(self.number, 0), None, Duration::ZERO, request));
            }
            jobs.insert(lease, (now + time, result));
        }
        let next_exchange =
            |core: &TakerCore, polling: bool| Some(core.next_exchange(polling)?.max(*silent_until));
        if next_exchange(core, !exchanges.is_empty()).is_some_and(|due| due <= now) {
            let (report, has_news) = core.report(now);
            let wait = if has_news { Duration::ZERO } else { LEASE / 3 };
            self.sent += 1;
            exchanges.push_back(Exchange {
                number: self.sent,
                has_news,
                deadline: now + wait + LEASE / 3,
                reply: None,
            });
            let request = move || state_machine::Exchange { reports: vec![report.clone()], relay: None };
            world.send(Message::new(Sender::Taker(self.number, self.sent), None, wait, request));
        }
        if core.next_spooling().is_some_and(|due| due <= now) {
            self.spool
                .extend(core.unspooled().map(|finished| (finished.lease.clone(), finished.result.clone())));
        }
        let own = [
            next_exchange(core, !exchanges.is_empty()),
            core.next_give_back(),
            core.next_spooling(),
            waiting.front().and_then(|(until, _)| *until),
            *mended,
            *gone,
            staging.values().filter_map(|(_, asked)| Some(asked.as_ref()?.0 + ASKING)).min(),
        ];
        let waits =
            jobs.values().map(|(end, _)| *end).chain(exchanges.front().map(|exchange| exchange.deadline));
        own.into_iter().flatten().chain(waits).min()
    }
}
