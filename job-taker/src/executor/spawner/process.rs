//! Tracks one running job inside the spawner: enforces its limits, stops it, and records its resource usage.

use super::capture::Capture;
use super::channel::Channel;
use super::containers::ContainerState;
use super::folders::FolderState;
use super::job_folders::{JobFolders, Pools};
use super::leftovers::{JobActivity, Leftovers};
use super::pinning::Pinned;
use super::usage::Usage;
use crate::executor::messages::{Ended, Launch, Remains, WRAPPER};
use crate::os::host;
use crate::os::processes::{self, Stat};
use crate::os::spawn::Reaped;
use crate::staging::Interrupted;
use rustix::process::Signal;
use space_model::job::{Cause, JobResult};
use space_model::spec::Limit;
use space_model::units::format_duration;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::time::{Duration, Instant};

/// How often a job is polled while it has limits that the kernel does not enforce, or is ending.
const WATCH: Duration = Duration::from_millis(100);
/// A job's pipes are not read for this long at first, so that a very short job wakes the spawner only once.
const UNREAD: Duration = Duration::from_millis(4);
/// A process that survives SIGKILL this long is stuck in the kernel, and is no longer waited for.
const STUCK: Duration = Duration::from_secs(30);

pub struct Process {
    pub launch: Launch,
    /// The id of the first process, which is also the id of the job's process group.
    pub pid: i32,
    pub outputs: [Capture; 2],
    pub folders: JobFolders,
    /// Set if the process is a worker. `launch` is then that of its latest call.
    pub channel: Option<Channel>,
    /// It is a worker without a call, and so holds no cores.
    pub is_idle: bool,
    /// When the job started, or the worker became idle.
    pub began: Instant,
    pub result: JobResult,
    pub usage: Usage,
    pub pinned: Option<Pinned>,
    pub container: ContainerState,
    /// The first process has been reaped.
    pub exited: bool,
    /// The watcher of its leftover processes, and what killing them interrupted once the wait is over.
    leftovers: Option<Leftovers>,
    interrupted: Option<Interrupted>,
    /// Its pipes are not read before this time.
    pub unread_until: Option<Instant>,
    /// When SIGKILL follows the SIGTERM that was sent.
    kill_at: Option<Instant>,
    /// When it was last polled. A worker's calls may each be shorter than `WATCH`.
    polled: Instant,
    /// When it next needs attention.
    pub due: Option<Instant>,
}

impl Process {
    pub fn new(
        launch: Launch,
        (pid, channel): (i32, Option<Channel>),
        outputs: [Capture; 2],
        folders: JobFolders,
        began: Instant,
    ) -> Self {
        let mut result = JobResult::default();
        result.site_job_id = Some(pid.to_string());
        let mut process = Self {
            launch,
            pid,
            outputs,
            folders,
            channel,
            is_idle: false,
            began,
            result,
            exited: false,
            leftovers: None,
            interrupted: None,
            usage: Usage::default(),
            pinned: None,
            container: ContainerState::default(),
            unread_until: Some(began + UNREAD),
            kill_at: None,
            polled: began,
            due: None,
        };
        process.usage.oom_kills = process.launch.auto_memory.then(host::oom_kills).flatten();
        process.plan();
        process
    }

    pub fn limit(&self, limit: Limit) -> Option<u64> {
        self.launch.limits.get(&limit).copied()
    }

    fn plan(&mut self) {
        let time_up = self.launch.time.filter(|_| self.kill_at.is_none()).map(|time| self.began + time);
        self.due = (self.is_watched() || self.exited || self.kill_at.is_some())
            .then_some(self.polled + WATCH)
            .into_iter()
            .chain(time_up)
            .min();
    }

    pub fn is_ending(&self) -> bool {
        self.interrupted.is_some() || self.result.cause.is_some()
    }

    /// Whether its first process was kept from ending by itself.
    pub fn was_cut_short(&self) -> bool {
        self.is_ending() || self.result.signal.is_some()
    }

    pub fn kill_container(&mut self) {
        self.find_container();
        let first = (!self.exited).then_some(self.pid);
        first.iter().chain(&self.container.members).for_each(|pid| processes::signal(*pid, Signal::KILL));
    }

    /// Marks the job to be stopped at the next poll, unless it is already ending.
    pub fn end(&mut self, cause: Cause, reason: String, now: Instant) {
        // A job whose first process has just exited may have finished by itself, and must not be failed.
        if !self.is_ending() && (!self.exited || self.leftovers.is_some()) {
            self.result.fail(cause, reason);
            self.due = Some(now);
        }
    }

    /// Counts what one of the job's processes used.
    pub fn account(&mut self, reaped: &Reaped, now: Instant) {
        let result = &mut self.result;
        // With a container, these would be the figures of the command that runs it.
        if self.launch.container.is_none() {
            result.cpu_seconds = Some(result.cpu_seconds.unwrap_or(0.0) + reaped.cpu.as_secs_f64());
            result.peak_memory = result.peak_memory.max(Some(reaped.peak_memory));
            self.usage.touched =
                self.usage.touched.max(reaped.page_faults * rustix::param::page_size() as u64);
        }
        if !self.exited || self.kill_at.is_none() {
            result.run_seconds = Some((now - self.began).as_secs_f64());
        }
        if reaped.pid == self.pid && !self.exited {
            (result.exit_code, result.signal) = (reaped.status.code(), reaped.status.signal());
            self.exited = true;
        }
        if self.exited {
            self.due = Some(now);
        }
    }

    /// Enforces limits and sends signals. `members` are all of the job's processes. Returns true once the job is over.
    pub fn poll(&mut self, members: &[i32], grace: Duration, now: Instant) -> bool {
        if self.exited && (members.is_empty() || self.kill_at.is_some_and(|kill_at| now > kill_at + STUCK)) {
            return true;
        }
        self.find_container();
        if !self.is_ending() {
            let measured = if self.launch.container.is_some() && !self.exited {
                &self.container.members
            } else {
                members
            };
            let (stats, time_up) =
                (processes::stats(measured), self.launch.time.filter(|time| now >= self.began + *time));
            if self.exited {
                self.watch_leftovers(&stats, time_up.is_some(), now);
            }
            match time_up {
                Some(time) if self.interrupted.as_ref().is_none_or(|interrupted| interrupted.was_working) => {
                    self.result
                        .fail(Cause::Time, format!("passed its time limit of {}", format_duration(time)))
                }
                _ if self.exited && self.launch.container.is_some() => {}
                _ => self.check_limits(&stats, now),
            }
        }
        match self.kill_at {
            None if self.is_ending() => {
                self.kill_at = Some(now + grace);
                self.ask_to_end(members);
            }
            Some(kill_at) if now >= kill_at && !self.container.members.is_empty() => {
                // The command that runs it then passes on the last output, and ends.
                self.container.members.iter().for_each(|pid| processes::signal(*pid, Signal::KILL))
            }
            Some(kill_at) if now >= kill_at => self.signal(members, Signal::KILL),
            _ => {}
        }
        self.polled = now;
        self.plan();
        false
    }

    fn watch_leftovers(&mut self, stats: &[(i32, Stat)], is_time_up: bool, now: Instant) {
        let activity = JobActivity {
            folder: Path::new(&self.launch.folder),
            cwd: Path::new(&self.launch.cwd),
            temporary: self.folders.temporary.as_ref().map(|folder| &*folder.path),
            cpu: Duration::from_secs_f64(self.result.cpu_seconds.unwrap_or(0.0)),
            printed: self.outputs.iter().map(|output| output.seen).sum(),
        };
        // If the job has failed, wait only briefly for its log. If it was killed, do not wait at all.
        let urgency = (self.result.exit_code != Some(0), is_time_up || self.result.signal.is_some());
        let leftovers = self.leftovers.get_or_insert_with(|| Leftovers::new(stats, &activity, now));
        self.interrupted = leftovers.poll(stats, &activity, urgency, now);
    }

    fn ask_to_end(&self, members: &[i32]) {
        // Signal only the processes inside a wrapper or a container. If the wrapper exited, it would kill the job without a grace period.
        let is_wrapped = self.launch.env.contains_key(std::ffi::OsStr::new(WRAPPER));
        let inside: Vec<_> = members
            .iter()
            .filter(|pid| {
                is_wrapped && self.launch.container.is_none() && processes::variable(**pid, WRAPPER).is_none()
            })
            .chain(&self.container.members)
            .collect();
        // A stopped process handles SIGTERM only once it runs again.
        for signal in [Signal::TERM, Signal::CONT] {
            match &inside[..] {
                [] => self.signal(members, signal),
                inside => inside.iter().for_each(|pid| processes::signal(**pid, signal)),
            }
        }
    }

    fn signal(&self, members: &[i32], signal: Signal) {
        let groups: Vec<_> =
            members.iter().filter_map(|pid| Some((*pid, processes::stat(*pid)?.group))).collect();
        // The group id may be reused once the group is empty, so signal it only while it has a member.
        if groups.iter().any(|(_, group)| *group == self.pid) {
            processes::signal_group(self.pid, signal);
        }
        groups
            .iter()
            .filter(|(_, group)| *group != self.pid)
            .for_each(|(pid, _)| processes::signal(*pid, signal));
    }

    /// Makes an idle worker run a call.
    pub fn begin_call(&mut self, launch: Launch, now: Instant) {
        (self.launch, self.is_idle, self.began) = (launch, false, now);
        self.result.peak_memory = None;
        self.plan();
    }

    /// Ends a worker's call with its answer. The worker is ended in its turn if it stays idle for `patience`.
    pub fn end_call(&mut self, mut result: JobResult, patience: Duration, buffer: &mut [u8]) -> Ended {
        let now = Instant::now();
        (result.site_job_id, result.run_seconds) =
            (Some(self.pid.to_string()), Some((now - self.began).as_secs_f64()));
        std::mem::swap(&mut self.result, &mut result);
        self.result.peak_memory = result.peak_memory;
        self.check_at_end();
        std::mem::swap(&mut self.result, &mut result);
        let left = self.folders.end_call(&self.launch);
        let ended = self.with_outputs(result, left, buffer);
        (self.is_idle, self.began, self.launch.time) = (true, now, Some(patience));
        self.launch.limits.clear();
        self.pinned = None;
        self.plan();
        ended
    }

    pub fn finish(mut self, buffer: &mut [u8], folders: &mut Pools) -> Ended {
        self.check_at_end();
        let answer = self.channel.as_mut().and_then(|channel| channel.last_answer(buffer));
        if let Some(answer) = &answer {
            if let Some(interrupted) =
                self.interrupted.as_ref().filter(|left| left.was_working || !left.files.is_empty())
            {
                let file = interrupted.files.first().map(|file| file.to_string_lossy());
                self.result.fail(Cause::Output, Interrupted::reason(file.as_deref()));
            }
            self.judge_last_answer(answer);
        }
        let mut result = std::mem::take(&mut self.result);
        let mut own = std::mem::take(&mut self.folders);
        if self.channel.is_some() {
            if let Some(code) = result.exit_code.filter(|_| answer.is_none()) {
                result.fail(Cause::Exit, format!("its worker exited with code {code} and gave no answer"));
            }
            // The CPU time is that of all the worker's calls.
            result.cpu_seconds = result.cpu_seconds.filter(|_| answer.is_some());
            let left = own.end_call(&self.launch);
            own.remove();
            return self.with_outputs(result, left, buffer);
        }
        let (left, temporary) = folders.take_back(&self.launch, own);
        let remains = (temporary || self.interrupted.is_some())
            .then(|| Remains { temporary, interrupted: self.interrupted.take().unwrap_or_default() }.into());
        Ended { remains, ..self.with_outputs(result, left, buffer) }
    }

    fn with_outputs(&mut self, mut result: JobResult, left: FolderState, buffer: &mut [u8]) -> Ended {
        let [(stdout, out_failure), (stderr, error_failure)] =
            self.outputs.each_mut().map(|output| output.finish(buffer));
        if let Some(error) = out_failure.or(error_failure) {
            result.fail(Cause::Staging, format!("its output cannot be kept on the taker: {error}"));
        }
        if left == FolderState::Missing && Path::new(&self.launch.cwd).starts_with(&self.launch.folder) {
            result.blame_site(Cause::Staging, crate::staging::FOLDER_GONE);
        }
        Ended { result, stdout, stderr, folder_left: left != FolderState::Removed, remains: None }
    }
}
