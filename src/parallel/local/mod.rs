//! Runs the jobs on this machine. Each slot is a thread that takes the next job when its last one has ended.

mod direct;
mod groups;
mod limits;
mod pipes;
mod process;

use super::input::{Job, Jobs};
use super::run::lock;
use super::shell::Shell;
use super::signals::Signals;
use super::units::Slots;
use super::{Options, Run, say};
use crate::failure::Result;
use rustix::process::{Resource, getrlimit};
use std::sync::{Arc, Mutex};

/// A job's two outputs, its input, and a handle on its process.
const FILES_FOR_A_JOB: usize = 4;
const FILES_FOR_US: usize = 96;
/// What `-j 0` means at most.
const MANY_SLOTS: usize = 1024;

struct Local {
    run: Arc<Run>,
    groups: groups::Groups,
    limits: limits::Limits,
    direct: Option<direct::Direct>,
    /// The files that output may keep open while it waits for its turn.
    spare_files: usize,
}

/// The open files that jobs and their output may use.
pub fn usable_files() -> usize {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 20) as usize)
        .saturating_sub(FILES_FOR_US)
}

fn wanted_slots(options: &Options) -> usize {
    options.jobs.unwrap_or(Slots::CoresTimes(1.0)).on_this_machine().ceil() as usize
}

pub fn slots(options: &Options) -> usize {
    let wanted = Some(wanted_slots(options)).filter(|wanted| *wanted > 0);
    wanted.unwrap_or(MANY_SLOTS).min(usable_files() / FILES_FOR_A_JOB).max(1)
}

pub async fn run(options: Options, shell: Shell) -> Result<i32> {
    let slots = slots(&options);
    if slots < wanted_slots(&options) {
        say(format_args!(
            "the limit on open files allows only {slots} jobs at once; raise it with `ulimit -n`"
        ));
    }
    let mut signals = Signals::listen()?;
    let local = Arc::new(Local {
        groups: groups::Groups::default(),
        limits: limits::Limits::new(&options)?,
        direct: direct::Direct::new(&shell),
        spare_files: usable_files().saturating_sub(slots * FILES_FOR_A_JOB) + 16,
        run: Run::new(options, shell),
    });
    let (run, starter) = (local.run.clone(), local.clone());
    run.spawn(move || starter.fill_slots(slots))?;
    let waited = signals.during(&run, Run::wait, |signal| local.groups.signal(signal)).await;
    local.groups.end_all();
    waited?;
    signals.during(&run, Run::conclude, |_| {}).await?
}

impl Local {
    /// Threads are made only for slots that get a job. The first jobs get the slots in order.
    fn fill_slots(self: Arc<Self>, slots: usize) -> Result {
        let jobs = Arc::new(Mutex::new(self.run.open(slots)?));
        let mut held = lock(&jobs);
        for slot in 1..=slots {
            let Some(first) = self.take(&mut held, slot) else { break };
            let (local, jobs) = (self.clone(), jobs.clone());
            self.run.spawn(move || {
                let mut next = Some(first);
                while let Some((turn, job)) = next {
                    local.run_job(turn, job, slot)?;
                    next = local.take(&mut lock(&jobs), slot);
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// The next job and its turn, once it may start.
    fn take(&self, jobs: &mut Jobs, slot: usize) -> Option<(u64, Job)> {
        if self.run.is_closed() {
            return None;
        }
        match jobs
            .next(slot)
            .and_then(|job| job.map(|job| self.limits.wait_to_start().map(|()| job)).transpose())
        {
            Ok(Some(job)) => Some((self.run.admit(usize::MAX, self.spare_files)?, job)),
            ended => {
                self.run.close(ended.map(drop));
                None
            }
        }
    }

    fn run_job(&self, turn: u64, job: Job, slot: usize) -> Result {
        let mut tries = 0u32;
        while let Some(ended) = (process::Try { local: self, job: &job, turn, slot }).run()? {
            tries = tries.saturating_add(1);
            if ended.status() == 0 {
                self.limits.note_success(ended.time);
            }
            if ended.status() == 0 || self.run.options.retries.unwrap_or(1) == tries || self.run.is_drained()
            {
                return self.run.finish(turn, job, ended);
            }
            self.limits.wait_to_start()?;
        }
        Ok(())
    }
}
