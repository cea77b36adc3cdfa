//! One running job inside the spawner: its limits, its end, and what it used.

use super::capture::Capture;
use super::family;
use super::folders::Folders;
use super::messages::{Ended, Launch};
use super::system::Reaped;
use rustix::process::Signal;
use space_model::job::{Cause, JobResult};
use space_model::spec::Limit;
use space_model::units::{format_duration, format_size};
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

/// How often a job is looked at while it has limits that the kernel does not enforce, or is ending.
const WATCH: Duration = Duration::from_millis(100);
/// A job that ends sooner wakes the spawner only once.
const UNREAD: Duration = Duration::from_millis(4);
/// A process that outlasts SIGKILL this long is stuck in the kernel, and is left to it.
const STUCK: Duration = Duration::from_secs(30);
/// A child's reported peak is at least its parent's, so lower ones say nothing.
const SPAWNER_MEMORY: u64 = 32 << 20;

pub struct Process {
    pub launch: Launch,
    /// Of the first process, and of the job's process group and session.
    pub pid: i32,
    pub outputs: [Capture; 2],
    began: Instant,
    result: JobResult,
    /// The first process has been reaped.
    pub exited: bool,
    /// Until then its pipes hold what it writes.
    pub unread_until: Option<Instant>,
    /// When SIGKILL follows the SIGTERM that was sent.
    kill_at: Option<Instant>,
    /// When it next needs attention.
    pub due: Option<Instant>,
}

impl Process {
    pub fn new(launch: Launch, pid: i32, outputs: [Capture; 2], began: Instant) -> Self {
        let mut result = JobResult::default();
        result.site_job_id = Some(pid.to_string());
        let mut process = Self {
            launch,
            pid,
            outputs,
            began,
            result,
            exited: false,
            unread_until: Some(began + UNREAD),
            kill_at: None,
            due: None,
        };
        process.plan(began);
        process
    }

    fn limit(&self, limit: Limit) -> Option<u64> {
        self.launch.limits.get(&limit).copied()
    }

    fn plan(&mut self, now: Instant) {
        let watched = [Limit::Memory, Limit::Processes, Limit::Threads, Limit::CpuSeconds]
            .into_iter()
            .any(|limit| self.limit(limit).is_some());
        let time_up = self.launch.time.filter(|_| self.kill_at.is_none()).map(|time| self.began + time);
        self.due =
            (watched || self.kill_at.is_some()).then_some(now + WATCH).into_iter().chain(time_up).min();
    }

    pub fn is_ending(&self) -> bool {
        self.exited || self.result.cause.is_some()
    }

    /// Has the job ended at the next look, unless it is already ending.
    pub fn end(&mut self, cause: Cause, reason: String, now: Instant) {
        if !self.is_ending() {
            self.result.fail(cause, reason);
            self.due = Some(now);
        }
    }

    /// Counts what one of the job's processes used.
    pub fn account(&mut self, reaped: &Reaped, now: Instant) {
        let result = &mut self.result;
        result.cpu_seconds = Some(result.cpu_seconds.unwrap_or(0.0) + reaped.cpu.as_secs_f64());
        result.peak_memory = result.peak_memory.max(Some(reaped.peak_memory));
        if reaped.pid == self.pid {
            (result.exit_code, result.signal) = (reaped.status.code(), reaped.status.signal());
            result.run_seconds = Some((now - self.began).as_secs_f64());
            self.exited = true;
        }
        if self.exited {
            self.due = Some(now);
        }
    }

    /// Enforces limits and sends signals. `members` are all of the job's processes. Tells whether it is over.
    pub fn look(&mut self, members: &[i32], grace: Duration, now: Instant) -> bool {
        if self.exited && (members.is_empty() || self.kill_at.is_some_and(|kill_at| now > kill_at + STUCK)) {
            return true;
        }
        if let Some(time) = self.launch.time.filter(|time| now >= self.began + *time) {
            self.end(Cause::Time, format!("passed its time limit of {}", format_duration(time)), now);
        } else if !self.is_ending() {
            self.check_limits(members, now);
        }
        match self.kill_at {
            None if self.is_ending() => {
                self.kill_at = Some(now + grace);
                self.ask_to_end(members);
            }
            Some(kill_at) if now >= kill_at => self.signal(members, Signal::KILL),
            _ => {}
        }
        self.plan(now);
        false
    }

    fn ask_to_end(&self, members: &[i32]) {
        // A wrapper that ends takes the job along, which would then have no grace.
        let is_wrapped = self.launch.env.contains_key(std::ffi::OsStr::new(super::WRAPPER));
        let inside: Vec<_> = members
            .iter()
            .filter(|pid| is_wrapped && family::variable(**pid, super::WRAPPER).is_none())
            .collect();
        // A stopped process handles SIGTERM only once it runs again.
        for signal in [Signal::TERM, Signal::CONT] {
            match &inside[..] {
                [] => self.signal(members, signal),
                inside => inside.iter().for_each(|pid| family::signal(**pid, signal)),
            }
        }
    }

    fn signal(&self, members: &[i32], signal: Signal) {
        let groups: Vec<_> =
            members.iter().filter_map(|pid| Some((*pid, family::stat(*pid)?.group))).collect();
        // The group's number is only ours while it has a member.
        if groups.iter().any(|(_, group)| *group == self.pid) {
            family::signal_group(self.pid, signal);
        }
        groups
            .iter()
            .filter(|(_, group)| *group != self.pid)
            .for_each(|(pid, _)| family::signal(*pid, signal));
    }

    fn check_limits(&mut self, members: &[i32], now: Instant) {
        let stats: Vec<_> = members.iter().filter_map(|pid| Some((*pid, family::stat(*pid)?))).collect();
        let cpu = stats.iter().map(|(_, stat)| stat.cpu).sum::<Duration>().as_secs_f64()
            + self.result.cpu_seconds.unwrap_or(0.0);
        let counts = [
            (Limit::Processes, stats.len() as u64, "processes"),
            (Limit::Threads, stats.iter().map(|(_, stat)| stat.threads).sum(), "threads"),
            (Limit::CpuSeconds, cpu.ceil() as u64, "seconds of CPU time"),
        ];
        for (limit, count, what) in counts {
            if let Some(most) = self.limit(limit).filter(|most| count > *most) {
                self.end(Cause::Limit, format!("passed its limit of {most} {what}"), now);
            }
        }
        // The cheap measure counts shared pages several times, so it only decides whether to look closer.
        if let Some(most) = self
            .limit(Limit::Memory)
            .filter(|most| stats.iter().map(|(_, stat)| stat.resident).sum::<u64>() > *most)
        {
            let used = stats
                .iter()
                .map(|(pid, stat)| family::proportional_memory(*pid).unwrap_or(stat.resident))
                .sum();
            self.result.peak_memory = self.result.peak_memory.max(Some(used));
            if used > most {
                self.end(Cause::Memory, memory_reason(most), now);
            }
        }
    }

    pub fn finish(self, buffer: &mut [u8], folders: &mut Folders) -> Ended {
        let (most_memory, mut result) = (self.limit(Limit::Memory), self.result);
        match (result.signal, most_memory) {
            (Some(libc::SIGXCPU), _) => {
                result.fail(Cause::Limit, "killed by SIGXCPU at its limit of CPU time")
            }
            (Some(libc::SIGXFSZ), _) => {
                result.fail(Cause::Limit, "killed by SIGXFSZ at its limit of file size")
            }
            (_, Some(most)) if result.peak_memory > Some(most.max(SPAWNER_MEMORY)) => {
                result.fail(Cause::Memory, memory_reason(most))
            }
            _ => {}
        }
        let [(stdout, out_failure), (stderr, error_failure)] =
            self.outputs.map(|output| output.finish(buffer));
        if let Some(error) = out_failure.or(error_failure) {
            result.fail(Cause::Staging, format!("its output cannot be kept on the taker: {error}"));
        }
        Ended { result, stdout, stderr, folder_left: folder_left(&self.launch, folders) }
    }
}

fn memory_reason(most: u64) -> String {
    format!("passed its memory limit of {}", format_size(most))
}

/// Most small jobs leave their folder empty, and then the taker need not touch the disk at all.
pub fn folder_left(launch: &Launch, folders: &mut Folders) -> bool {
    match launch.account {
        _ if launch.keep_folder => true,
        // An account's folder never goes to another job.
        Some(_) => std::fs::remove_dir(&launch.folder).is_err(),
        None => !folders.take_back(launch.folder.as_ref(), Instant::now()),
    }
}
