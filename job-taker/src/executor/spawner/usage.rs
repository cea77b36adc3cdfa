//! Measures what running jobs use, and ends those that pass a limit or crowd out others.

use super::process::Process;
use super::supervisor::Supervisor;
use crate::os::disk::size_of_tree;
use crate::os::processes::{self, Stat};
use crate::os::{host, memory};
use space_model::job::Cause;
use space_model::spec::Limit;
use space_model::units::format_size;
use std::time::{Duration, Instant};

/// A measurement that costs much takes at most this part of the spawner's time for each job.
const DUTY: u32 = 50;
/// A child's reported peak memory is at least its parent's, so a peak below this value means nothing.
const SPAWNER_MEMORY: u64 = 32 << 20;

#[derive(Default)]
pub struct Usage {
    /// Upper bounds for correcting the peak memory: how much can be pages of files, and how much the page faults explain.
    mapped: u64,
    pub touched: u64,
    /// At the last poll: the processes, and an upper bound of their memory.
    members: Vec<i32>,
    resident: u64,
    /// When the exact memory and the disk are next measured.
    memory_due: Option<Instant>,
    disk_due: Option<Instant>,
    /// The kernel's count when the job started, if its memory is learned.
    pub oom_kills: Option<u64>,
}

/// Measures if that is due.
fn sparingly(due: &mut Option<Instant>, measure: impl FnOnce() -> u64) -> Option<u64> {
    let began = Some(Instant::now()).filter(|now| Some(*now) >= *due)?;
    let measured = measure();
    *due = Some(began + began.elapsed() * DUTY);
    Some(measured)
}

fn memory_reason(most: u64) -> String {
    format!("passed its memory limit of {}", format_size(most))
}

fn disk_reason(most: u64) -> String {
    format!("passed its disk limit of {}", format_size(most))
}

impl Process {
    /// Whether it has limits that the kernel does not enforce, or is measured by nothing but polls.
    pub fn is_watched(&self) -> bool {
        let polled = [Limit::Memory, Limit::Processes, Limit::Threads, Limit::CpuSeconds, Limit::Disk];
        self.launch.container.is_some() || polled.into_iter().any(|limit| self.limit(limit).is_some())
    }

    fn note_memory(&mut self, bytes: u64) {
        self.result.peak_memory = self.result.peak_memory.max(Some(bytes));
    }

    fn disk_used(&self) -> u64 {
        let temporary = self.folders.temporary.as_ref().map_or(0, |folder| size_of_tree(&folder.path));
        size_of_tree(self.folders.places(&self.launch).0) + temporary
    }

    pub fn check_limits(&mut self, stats: &[(i32, Stat)], now: Instant) {
        let running = stats.iter().map(|(_, stat)| stat.cpu).sum::<Duration>().as_secs_f64();
        let cpu =
            running + self.result.cpu_seconds.filter(|_| self.launch.container.is_none()).unwrap_or(0.0);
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
        if self.launch.container.is_some() && !stats.is_empty() {
            self.result.cpu_seconds = Some(running.max(self.result.cpu_seconds.unwrap_or(0.0)));
        }
        if let Some(most) = self.limit(Limit::Disk).filter(|_| !self.exited) {
            let mut due = self.usage.disk_due;
            if sparingly(&mut due, || self.disk_used()) > Some(most) {
                self.end(Cause::Limit, disk_reason(most), now);
            }
            self.usage.disk_due = due;
        }
        self.check_memory(stats, now);
    }

    fn check_memory(&mut self, stats: &[(i32, Stat)], now: Instant) {
        let Some(most) = self.limit(Limit::Memory).or(self.launch.container.as_ref().map(|_| u64::MAX))
        else {
            return;
        };
        let usage = &mut self.usage;
        usage.mapped = stats.iter().map(|(pid, _)| memory::mapped(*pid)).fold(usage.mapped, u64::max);
        // The cheap measure counts shared pages several times, so it only decides whether to look closer.
        usage.resident = stats.iter().map(|(_, stat)| stat.resident).sum();
        usage.members = stats.iter().map(|(pid, _)| *pid).collect();
        // The kernel tells the peak of each process when that ends, but not that of several together.
        let is_untold = stats.len() > 1 || self.channel.is_some() || self.launch.container.is_some();
        let used = match usage.resident {
            resident if resident > most => Some(memory::used(stats)),
            resident if is_untold && resident > self.result.peak_memory.unwrap_or(0) => {
                sparingly(&mut usage.memory_due, || memory::used(stats))
            }
            _ => None,
        };
        used.into_iter().for_each(|used| self.note_memory(used));
        if used > Some(most) {
            self.end(Cause::Memory, memory_reason(most), now);
        }
    }

    /// Checks what a job or a call has done since the last poll.
    pub fn check_at_end(&mut self) {
        if let Some(most) = self.limit(Limit::Disk).filter(|most| self.disk_used() > *most) {
            self.result.fail(Cause::Limit, disk_reason(most));
        }
        if !self.exited {
            let resident =
                processes::stat(self.pid).filter(|_| self.launch.auto_memory).map(|stat| stat.resident);
            return resident.into_iter().for_each(|bytes| self.note_memory(bytes));
        }
        // The kernel's peak catches spikes between two polls, but includes pages of files. Those cause fewer page faults, so the
        // fault count excludes them even for a job that was never polled.
        let own_peak =
            self.result.peak_memory.unwrap_or(0).saturating_sub(self.usage.mapped).min(self.usage.touched);
        let is_killed = self.result.status() == Some(128 + libc::SIGKILL);
        match (self.result.signal, self.limit(Limit::Memory)) {
            (Some(libc::SIGXCPU), _) => {
                self.result.fail(Cause::Limit, "killed by SIGXCPU at its limit of CPU time")
            }
            (Some(libc::SIGXFSZ), _) => {
                self.result.fail(Cause::Limit, "killed by SIGXFSZ at its limit of file size")
            }
            // A job that has succeeded need not run again for a limit that nobody has asked for.
            _ if self.launch.auto_memory && self.result.status() == Some(0) => {}
            (_, Some(most)) if own_peak > most.max(SPAWNER_MEMORY) => {
                self.result.fail(Cause::Memory, memory_reason(most))
            }
            _ if is_killed && self.usage.oom_kills.is_some_and(|before| host::oom_kills() > Some(before)) => {
                self.result.fail(Cause::Memory, "killed by the kernel for lack of memory")
            }
            _ => {}
        }
    }
}

impl Supervisor {
    /// Jobs whose memory is learned may use more than they have booked. If all jobs together need more than there is, this ends
    /// the youngest of those, which loses the least work.
    pub fn relieve_memory(&mut self, now: Instant) {
        let mut running: Vec<_> =
            self.jobs.values_mut().filter(|job| !job.is_idle && !job.is_ending() && !job.exited).collect();
        let fixed: u64 =
            running.extract_if(.., |job| !job.launch.auto_memory).filter_map(|job| job.launch.memory).sum();
        let room = self.settings.memory.saturating_sub(fixed);
        if running.iter().map(|job| job.usage.resident).sum::<u64>() <= room {
            return;
        }
        let mut measured: Vec<_> = running
            .into_iter()
            .map(|job| (memory::used(&processes::stats(&job.usage.members)), job))
            .collect();
        measured.sort_by_key(|(_, job)| std::cmp::Reverse(job.began));
        let mut total: u64 = measured.iter().map(|(used, _)| used).sum();
        for (used, job) in measured {
            let booked = job.launch.memory.unwrap_or(0);
            if total > room && used > booked {
                job.note_memory(used);
                let (used_text, booked) = (format_size(used), format_size(booked));
                job.end(
                    Cause::Memory,
                    format!(
                        "used {used_text} of memory where {booked} was booked, and its taker had no more"
                    ),
                    now,
                );
                total -= used;
            }
        }
    }
}
