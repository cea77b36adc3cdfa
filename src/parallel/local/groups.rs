//! Keeps track of the running jobs' process groups, and ends them.

use crate::parallel::run::lock;
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use std::io;
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// The signals that end a job, each with the milliseconds that it has to take effect.
const ENDING: [(Signal, u64); 4] =
    [(Signal::TERM, 200), (Signal::TERM, 100), (Signal::TERM, 50), (Signal::KILL, 25)];

#[derive(Default)]
pub struct Groups {
    /// Oldest first.
    running: Mutex<Vec<Pid>>,
    /// A thread holds one of these while it starts a process. That bounds the files that are open only for a start.
    starts: [Mutex<()>; 8],
    is_ending: AtomicBool,
}

/// `reap` collects a leader that has exited, since its group exists until then.
pub fn end(groups: &[Pid], mut reap: impl FnMut()) {
    let mut groups = groups.to_vec();
    for (signal, milliseconds) in ENDING {
        for group in &groups {
            kill_process_group(*group, signal).ok();
            kill_process_group(*group, Signal::CONT).ok();
        }
        let deadline = Instant::now() + Duration::from_millis(milliseconds);
        while !groups.is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
            reap();
            groups.retain(|group| test_kill_process_group(*group).is_ok());
        }
    }
}

impl Groups {
    /// Returns None if the run is ending.
    pub fn start(&self, slot: usize, spawn: impl FnOnce() -> io::Result<Child>) -> io::Result<Option<Child>> {
        let _start = lock(&self.starts[slot % self.starts.len()]);
        if self.is_ending() {
            return Ok(None);
        }
        let child = spawn()?;
        lock(&self.running).push(Pid::from_child(&child));
        Ok(Some(child))
    }

    pub fn remove(&self, group: Pid) {
        lock(&self.running).retain(|other| *other != group);
    }

    pub fn is_youngest(&self, group: Pid) -> bool {
        lock(&self.running).last() == Some(&group)
    }

    pub fn is_ending(&self) -> bool {
        self.is_ending.load(Ordering::SeqCst)
    }

    fn without_starts(&self) -> Vec<MutexGuard<'_, ()>> {
        self.starts.iter().map(lock).collect()
    }

    pub fn signal(&self, signal: Signal) {
        let _starts = self.without_starts();
        lock(&self.running).iter().for_each(|group| _ = kill_process_group(*group, signal));
    }

    pub fn end_all(&self) {
        self.is_ending.store(true, Ordering::SeqCst);
        drop(self.without_starts());
        let groups = lock(&self.running).clone();
        end(&groups, || {});
    }
}
