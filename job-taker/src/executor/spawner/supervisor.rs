//! The spawner's event loop: it queues and starts jobs, reads their output, reaps their processes and reports to the taker.

use super::capture::Capture;
use super::channel::Channel;
use super::folders::FolderState;
use super::job_folders::Pools;
use super::launch::{Launched, Launcher};
use super::pinning::{Pinned, Pinning};
use super::process::Process;
use super::protocol::{Settings, SpawnerCommand, decode, encode};
use crate::executor::messages::{Ended, Launch, Update, spill_path};
use crate::os::{processes, spawn};
use bytes::BytesMut;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use space_client::Stream;
use space_model::job::{Cause, JobResult};
use space_model::spec::Amount;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

/// The epoll keys. A process has [`PIPES`] keys from `PIPES * run` on, and runs are numbered from 1.
const SOCKET: u64 = 0;
const CHILDREN: u64 = 1;
/// Standard output and error, and a worker's answers and requests.
pub const PIPES: u64 = 4;
const ANSWERS: u64 = 2;
pub const REQUESTS: u64 = 3;

/// Updates are batched for this long, unless the taker needs them to keep the cores busy. Waking the taker for each job would
/// cost a tenth of the time.
const BATCH_DELAY: Duration = Duration::from_millis(10);

pub struct Supervisor {
    pub settings: Settings,
    socket: UnixStream,
    pub epoll: OwnedFd,
    pub launcher: Launcher,
    pinning: Pinning,
    /// By the run that started the process.
    pub jobs: BTreeMap<u64, Process>,
    /// Processes whose parents have ended, each with the jobs that it may belong to.
    orphans: HashMap<i32, Vec<u64>>,
    pub buffer: Vec<u8>,
    pub folders: Pools,
    /// Jobs that wait for cores, each with the time at which it is handed back.
    queue: VecDeque<(Launch, Option<Instant>)>,
    /// In thousandths.
    pub used_cpus: u64,
    ended: Vec<Process>,
    children: processes::Children,
    /// The encoded updates that are still to be sent, their deadline, and whether one of them is a job's end.
    pending_updates: Vec<u8>,
    updates_due: Option<Instant>,
    has_end: bool,
}

/// Reads once, and tells whether the taker is still there.
fn receive(mut socket: &UnixStream, buffer: &mut [u8], received: &mut BytesMut) -> bool {
    socket.read(buffer).is_ok_and(|length| {
        received.extend_from_slice(&buffer[..length]);
        length > 0
    })
}

pub fn unstarted(error: io::Error, folder_left: bool) -> Update {
    Update::Ended(Box::new(Ended::unstarted(
        JobResult::failure(Cause::Start, error.to_string()),
        folder_left,
    )))
}

pub fn serve() -> io::Result<()> {
    let children = spawn::take_over_process()?;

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
        folders: Pools::new(settings.scratch.clone()),
        pinning: Pinning::new(settings.cpus),
        settings,
        socket,
        epoll,
        launcher,
        jobs: BTreeMap::new(),
        orphans: HashMap::new(),
        buffer,
        queue: VecDeque::new(),
        used_cpus: 0,
        ended: Vec::new(),
        children: processes::Children::new(),
        pending_updates: Vec::new(),
        updates_due: None,
        has_end: false,
    };
    let served = supervisor.run(&children, received);
    supervisor.remove_containers();
    processes::kill_descendants();
    let Settings { root, keeps_root, scratch, .. } = supervisor.settings;
    let to_remove = [(scratch != root).then_some(&scratch), (!keeps_root).then_some(&root)];
    to_remove.into_iter().flatten().try_for_each(|folder| crate::os::disk::remove_tree(folder))?;
    served.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}

impl Supervisor {
    fn run(&mut self, children: &OwnedFd, mut received: BytesMut) -> io::Result<()> {
        let mut events = Vec::with_capacity(64);
        loop {
            while let Some(command) = decode(&mut received)? {
                self.handle_command(command)?;
            }
            self.start_queued()?;
            // Finish ended jobs only after starting the queued ones, so that the cores do not sit idle.
            for job in std::mem::take(&mut self.ended) {
                let (run, ended) = (job.launch.run, job.finish(&mut self.buffer, &mut self.folders));
                self.queue_update(run, Update::Ended(Box::new(ended)))?;
            }
            self.send_updates()?;
            self.folders.remove_spares(Instant::now());
            let waiting =
                self.queue.iter().map(|(_, until)| *until).chain([self.updates_due, self.folders.due()]);
            let due =
                self.jobs.values().flat_map(|job| [job.due, job.unread_until]).chain(waiting).flatten().min();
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
                    key => match (self.jobs.get_mut(&(key / PIPES)), key % PIPES) {
                        (None, _) => {}
                        (_, ANSWERS) => self.read_answer(key / PIPES)?,
                        (Some(job), REQUESTS) => job.channel.iter_mut().for_each(Channel::send),
                        (Some(job), stream) => _ = job.outputs[stream as usize].read(&mut self.buffer),
                    },
                }
            }
            self.poll_jobs()?;
        }
    }

    pub fn queue_update(&mut self, run: u64, update: Update) -> io::Result<()> {
        self.has_end |= matches!(update, Update::Ended(_));
        self.updates_due.get_or_insert_with(|| Instant::now() + BATCH_DELAY);
        self.pending_updates.extend(encode(&(run, update))?);
        Ok(())
    }

    fn send_updates(&mut self) -> io::Result<()> {
        let runs_low = self.has_end && self.queue.len() as u64 <= self.settings.cpus.min(4);
        if self.updates_due.take_if(|due| runs_low || *due <= Instant::now()).is_some() {
            self.socket.write_all(&self.pending_updates)?;
            self.pending_updates.clear();
            self.has_end = false;
        }
        Ok(())
    }

    /// Takes the chosen jobs out of the queue, and hands them back.
    fn hand_back(&mut self, chosen: impl Fn(&Launch, Option<Instant>) -> bool) -> io::Result<()> {
        while let Some(position) = self.queue.iter().position(|(launch, until)| chosen(launch, *until))
            && let Some((launch, _)) = self.queue.remove(position)
        {
            let ended = Ended::unstarted(
                JobResult::failure(Cause::Released, "it had not started"),
                launch.keep_folder,
            );
            self.queue_update(launch.run, Update::Ended(Box::new(ended)))?;
        }
        Ok(())
    }

    fn start_queued(&mut self) -> io::Result<()> {
        let all = Amount::whole(self.settings.cpus).thousandths();
        // A build takes no core, and must not wait behind the jobs that do.
        let has_room = |launch: &Launch, used: u64| used + launch.cpus.thousandths() <= all;
        let next = |queue: &VecDeque<(Launch, _)>, used| match queue.front() {
            Some((launch, _)) if has_room(launch, used) => Some(0),
            _ => queue.iter().position(|(launch, _)| launch.cpus == Amount::ZERO),
        };
        while let Some((launch, until)) =
            next(&self.queue, self.used_cpus).and_then(|position| self.queue.remove(position))
        {
            match self.idle_worker_for(&launch) {
                Some(worker) => self.reuse_worker(worker, launch)?,
                None if self.make_room_for(&launch) => self.launch(launch)?,
                None => {
                    self.queue.push_front((launch, until));
                    break;
                }
            }
        }
        let now = Instant::now();
        self.hand_back(|_, until| until.is_some_and(|until| until <= now))
    }

    fn handle_command(&mut self, command: SpawnerCommand) -> io::Result<()> {
        match command {
            SpawnerCommand::Launch(launch) => {
                let until = launch.patience.map(|patience| Instant::now() + patience);
                self.queue.push_back((*launch, until));
            }
            SpawnerCommand::Withdraw(run) => self.hand_back(|launch, _| launch.run == run)?,
            SpawnerCommand::Stop(run) => {
                _ = self.running(run).map(|job| {
                    job.end(Cause::Cancelled, "ended on the server's order".into(), Instant::now())
                })
            }
            SpawnerCommand::Spill(run) => {
                self.running(run).into_iter().flat_map(|job| &mut job.outputs).for_each(Capture::spill)
            }
        }
        Ok(())
    }

    fn running(&mut self, run: u64) -> Option<&mut Process> {
        self.jobs.values_mut().find(|job| job.launch.run == run && !job.is_idle)
    }

    pub fn pin(&self, launch: &Launch) -> Option<Pinned> {
        let near = launch.pin_near.as_ref()?;
        let busy = self.jobs.values().flat_map(|job| &job.pinned).flat_map(Pinned::cores).collect();
        self.pinning.pin(&busy, launch.cpus.rounded_up(), near)
    }

    fn launch(&mut self, launch: Launch) -> io::Result<()> {
        let (run, began, pinned) = (launch.run, Instant::now(), self.pin(&launch));
        let folders = match self.folders.provide(&launch) {
            Ok(folders) => folders,
            Err(reason) => return self.queue_update(run, unstarted(reason, true)),
        };
        let temporary = folders.temporary.as_ref().map(|folder| &*folder.path);
        let Launched { pid, pipes: [stdout, stderr], channel } =
            match self.launcher.launch(&launch, temporary, pinned.as_ref()) {
                Ok(started) => started,
                Err(reason) => {
                    let (left, _) = self.folders.take_back(&launch, folders);
                    return self.queue_update(run, unstarted(reason, left != FolderState::Removed));
                }
            };
        let capture = |(pipe, name)| {
            Capture::new(pipe, spill_path(&self.settings.root, run, name), self.settings.max_output)
        };
        let outputs = [(stdout, Stream::Stdout.name()), (stderr, Stream::Stderr.name())].map(capture);
        self.used_cpus += launch.cpus.thousandths();
        if let Some(answers) = channel.as_ref().and_then(|channel| channel.answers.as_ref()) {
            epoll::add(&self.epoll, answers, EventData::new_u64(PIPES * run + ANSWERS), EventFlags::IN)?;
        }
        let mut process = Process::new(launch, (pid, channel), outputs, folders, began);
        process.pinned = pinned;
        self.jobs.insert(run, process);
        self.send_request(run);
        self.queue_update(run, Update::Started(pid as u32))
    }

    fn reap(&mut self) {
        let now = Instant::now();
        while let Some(reaped) = spawn::reap() {
            if let Some(job) = self.jobs.values_mut().find(|job| job.removal() == Some(reaped.pid)) {
                (job.container.removal, job.due) = (Some((None, now)), Some(now));
                continue;
            }
            let owners = self.orphans.remove(&reaped.pid).unwrap_or_default();
            let owner = self
                .jobs
                .iter_mut()
                .find(|(run, job)| job.pid == reaped.pid && !job.exited || owners == [**run]);
            owner.into_iter().for_each(|(_, job)| job.account(&reaped, now));
        }
    }

    /// Assigns each new orphan to a job by its session or process group, or by `SPACE_JOB_ID` in its environment. If neither
    /// matches, it may belong to any running job, and is killed when the last of those ends.
    fn adopt_orphans(&mut self) {
        for pid in self.children.list() {
            if self.orphans.contains_key(&pid)
                || self.jobs.values().any(|job| job.pid == pid && !job.exited || job.removal() == Some(pid))
            {
                continue;
            }
            let (stat, id) = (processes::stat(pid), processes::variable(pid, "SPACE_JOB_ID"));
            let has_id = |job: &Process| {
                job.launch.env.get(OsStr::new("SPACE_JOB_ID")).map(|id| id.as_bytes()) == id.as_deref()
            };
            // Check the user too, so that a process cannot pose as part of another account's job.
            let user = processes::user(pid);
            let has_same_user =
                |job: &Process| job.launch.account.as_ref().is_none_or(|account| Some(account.uid) == user);
            let tests: [&dyn Fn(&Process) -> bool; 4] = [
                &|job| stat.as_ref().is_some_and(|stat| stat.is_led_by(job.pid)),
                &|job| has_same_user(job) && (has_id(job) || job.is_monitored_by(pid)),
                &has_same_user,
                &|_| true,
            ];
            let passing = tests
                .into_iter()
                .map(|test| self.jobs.iter().filter(|(_, job)| test(job)).map(|(run, _)| *run).collect());
            let owners = passing.into_iter().find(|runs: &Vec<u64>| !runs.is_empty()).unwrap_or_default();
            self.orphans.insert(pid, owners);
        }
    }

    /// Polls the jobs that are due, and marks as ended those that have no process left.
    fn poll_jobs(&mut self) -> io::Result<()> {
        let now = Instant::now();
        for (run, job) in &mut self.jobs {
            let outputs = (PIPES * run..)
                .zip(&job.outputs)
                .filter_map(|(key, output)| Some((key, output.pipe.as_ref()?)));
            for (key, pipe) in
                job.unread_until.take_if(|until| *until <= now).map(|_| outputs).into_iter().flatten()
            {
                epoll::add(&self.epoll, pipe, EventData::new_u64(key), EventFlags::IN)?;
            }
        }
        let due: Vec<u64> = self
            .jobs
            .iter()
            .filter(|(_, job)| job.due.is_some_and(|due| due <= now))
            .map(|(run, _)| *run)
            .collect();
        if due.is_empty() {
            return Ok(());
        }
        self.adopt_orphans();
        let has_learned_memory = due.iter().any(|run| self.jobs[run].launch.auto_memory);
        for run in due {
            // A worker may have answered just before it exited.
            self.read_answer(run)?;
            let orphans = self.orphans.iter().filter(|(_, owners)| **owners == [run]).map(|(pid, _)| *pid);
            let Some(job) = self.jobs.get_mut(&run) else { continue };
            let members =
                processes::with_descendants(orphans.chain((!job.exited).then_some(job.pid)).collect());
            if job.poll(&members, self.settings.grace, now)
                && self.remove_container(run, now)
                && let Some(mut job) = self.jobs.remove(&run)
            {
                // Do not reuse the folder if an orphan may still be in it, or the orphan would end up in the next job's folder.
                job.launch.keep_folder |= self.orphans.values().any(|owners| owners.contains(&run));
                self.orphans.values_mut().for_each(|owners| owners.retain(|owner| *owner != run));
                if job.is_idle {
                    job.folders.remove();
                    continue;
                }
                self.used_cpus -= job.launch.cpus.thousandths();
                job.pinned = None;
                self.ended.push(job);
            }
        }
        if has_learned_memory {
            self.relieve_memory(now);
        }
        Ok(())
    }
}
