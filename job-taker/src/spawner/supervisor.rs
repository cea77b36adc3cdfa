//! The spawner's loop.

use super::capture::Capture;
use super::launch::Launcher;
use super::messages::{Ended, Launch, Order, Settings, Update, decode, encode};
use super::process::{Process, folder_left};
use super::{family, spill_path, system};
use bytes::BytesMut;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::process::Signal;
use space_client::Stream;
use space_model::job::Cause;
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// A job's pipes are known to epoll as twice its number, and one more. Jobs are numbered from 1.
const SOCKET: u64 = 0;
const CHILDREN: u64 = 1;

struct Supervisor {
    settings: Settings,
    socket: UnixStream,
    epoll: OwnedFd,
    launcher: Launcher,
    jobs: BTreeMap<u64, Process>,
    /// Processes whose parents have ended, each with the jobs that it may belong to.
    orphans: HashMap<i32, Vec<u64>>,
    buffer: Vec<u8>,
}

/// Reads once, and tells whether the taker is still there.
fn receive(mut socket: &UnixStream, buffer: &mut [u8], received: &mut BytesMut) -> bool {
    socket.read(buffer).is_ok_and(|length| {
        received.extend_from_slice(&buffer[..length]);
        length > 0
    })
}

pub fn serve() -> io::Result<()> {
    let children = system::take_over_process()?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    rustix::thread::set_name(c"job-spawner")?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut buffer, mut received) = (vec![0; 64 << 10], BytesMut::new());
    let settings: Settings = loop {
        match decode(&mut received)? {
            Some(settings) => break settings,
            None if receive(&socket, &mut buffer, &mut received) => {}
            None => return Ok(()),
        }
    };
    let epoll = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(&epoll, &socket, EventData::new_u64(SOCKET), EventFlags::IN)?;
    epoll::add(&epoll, &children, EventData::new_u64(CHILDREN), EventFlags::IN)?;
    let launcher = Launcher::new(&settings)?;
    let mut supervisor = Supervisor {
        settings,
        socket,
        epoll,
        launcher,
        jobs: BTreeMap::new(),
        orphans: HashMap::new(),
        buffer,
    };
    let served = supervisor.run(&children, received);
    kill_all();
    crate::workshop::remove_tree(&supervisor.settings.root)?;
    served.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}

fn kill_all() {
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        std::iter::from_fn(system::reap).for_each(drop);
        let all = family::with_descendants(family::own_children());
        if all.is_empty() || Instant::now() > deadline {
            return;
        }
        all.into_iter().for_each(|pid| family::signal(pid, Signal::KILL));
        std::thread::sleep(Duration::from_millis(2));
    }
}

impl Supervisor {
    fn run(&mut self, children: &OwnedFd, mut received: BytesMut) -> io::Result<()> {
        let mut events = Vec::with_capacity(64);
        loop {
            while let Some(order) = decode(&mut received)? {
                self.obey(order)?;
            }
            let due = self.jobs.values().filter_map(|job| job.due).min();
            let timeout = due.and_then(|due| {
                due.saturating_duration_since(Instant::now()).min(Duration::from_secs(3600)).try_into().ok()
            });
            match epoll::wait(&self.epoll, rustix::buffer::spare_capacity(&mut events), timeout.as_ref()) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            for event in events.drain(..) {
                match event.data.u64() {
                    SOCKET if receive(&self.socket, &mut self.buffer, &mut received) => {}
                    SOCKET => return Ok(()),
                    CHILDREN => {
                        rustix::io::read(children, &mut self.buffer[..]).ok();
                        self.reap();
                    }
                    pipe => {
                        _ = self
                            .jobs
                            .get_mut(&(pipe / 2))
                            .map(|job| job.outputs[(pipe % 2) as usize].read(&mut self.buffer))
                    }
                }
            }
            self.look()?;
        }
    }

    fn tell(&mut self, run: u64, update: Update) -> io::Result<()> {
        self.socket.write_all(&encode(&(run, update))?)
    }

    fn obey(&mut self, order: Order) -> io::Result<()> {
        match order {
            Order::Launch(launch) => return self.launch(*launch),
            Order::Stop(run) => {
                _ = self.jobs.get_mut(&run).map(|job| {
                    job.end(Cause::Cancelled, "ended on the server's order".into(), Instant::now())
                })
            }
            Order::Spill(run) => {
                self.jobs.get_mut(&run).into_iter().flat_map(|job| &mut job.outputs).for_each(Capture::spill)
            }
        }
        Ok(())
    }

    fn launch(&mut self, launch: Launch) -> io::Result<()> {
        let (run, began) = (launch.run, Instant::now());
        let (pid, [stdout, stderr]) = match self.launcher.launch(&launch) {
            Ok(started) => started,
            Err(reason) => {
                return self
                    .tell(run, Update::Ended(Box::new(Ended::unstarted(reason, folder_left(&launch)))));
            }
        };
        for (key, pipe) in [(2 * run, &stdout), (2 * run + 1, &stderr)] {
            pipe.as_ref()
                .map(|pipe| epoll::add(&self.epoll, pipe, EventData::new_u64(key), EventFlags::IN))
                .transpose()?;
        }
        let capture = |(pipe, name)| {
            Capture::new(pipe, spill_path(&self.settings.root, run, name), self.settings.max_output)
        };
        let outputs = [(stdout, Stream::Stdout.name()), (stderr, Stream::Stderr.name())].map(capture);
        self.jobs.insert(run, Process::new(launch, pid, outputs, began));
        self.tell(run, Update::Started(pid as u32))
    }

    fn reap(&mut self) {
        let now = Instant::now();
        while let Some(reaped) = system::reap() {
            let owners = self.orphans.remove(&reaped.pid).unwrap_or_default();
            let owner = self
                .jobs
                .iter_mut()
                .find(|(run, job)| job.pid == reaped.pid && !job.exited || owners == [**run]);
            owner.into_iter().for_each(|(_, job)| job.account(&reaped, now));
        }
    }

    /// An orphan belongs to the job whose session it is in, or whose id its environment holds.
    /// If it hides both, it may belong to any job that runs now, and ends with the last of them.
    fn adopt_orphans(&mut self) {
        for pid in family::own_children() {
            if self.orphans.contains_key(&pid) || self.jobs.values().any(|job| job.pid == pid && !job.exited)
            {
                continue;
            }
            let (session, id) = (family::stat(pid).map(|stat| stat.session), family::job_id(pid));
            let has_id = |job: &Process| {
                job.launch.env.get(OsStr::new("SPACE_JOB_ID")).map(|id| id.as_bytes()) == id.as_deref()
            };
            let owner = self
                .jobs
                .iter()
                .find(|(_, job)| Some(job.pid) == session)
                .or_else(|| self.jobs.iter().find(|(_, job)| has_id(job)));
            self.orphans.insert(
                pid,
                owner.map_or_else(|| self.jobs.keys().copied().collect(), |(run, _)| vec![*run]),
            );
        }
    }

    /// Attends to the jobs that are due, and reports those of which no process is left.
    fn look(&mut self) -> io::Result<()> {
        let now = Instant::now();
        let due: Vec<u64> = self
            .jobs
            .iter()
            .filter(|(_, job)| job.due.is_some_and(|due| due <= now))
            .map(|(run, _)| *run)
            .collect();
        if !due.is_empty() {
            self.adopt_orphans();
        }
        for run in due {
            let orphans = self.orphans.iter().filter(|(_, owners)| **owners == [run]).map(|(pid, _)| *pid);
            let Some(job) = self.jobs.get_mut(&run) else { continue };
            let members = family::with_descendants(orphans.chain((!job.exited).then_some(job.pid)).collect());
            if job.look(&members, self.settings.grace, now)
                && let Some(job) = self.jobs.remove(&run)
            {
                self.orphans.values_mut().for_each(|owners| owners.retain(|owner| *owner != run));
                let ended = job.finish(&mut self.buffer);
                self.tell(run, Update::Ended(Box::new(ended)))?;
            }
        }
        Ok(())
    }
}
