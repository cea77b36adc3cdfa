//! Starts and signals the process groups of a script and its tasks.

use rustix::process::{
    Pid, Resource, Rlimit, Signal, kill_process_group, setrlimit, test_kill_process_group,
};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use tokio::process::{Child, Command};

/// Starts a process in a group of its own.
pub fn start(command: &mut Command) -> io::Result<(Child, Pid)> {
    let child = command.process_group(0).spawn()?;
    let group = child.id().and_then(|id| Pid::from_raw(id as i32));
    Ok((child, group.ok_or_else(|| io::Error::other("it has no process id"))?))
}

pub fn signal_groups(groups: &[Pid], signal: Signal) {
    groups.iter().for_each(|group| _ = kill_process_group(*group, signal));
}

/// Returns whether the groups are empty within this time.
async fn have_ended(groups: &[Pid], patience: Duration) -> bool {
    let began = Instant::now();
    while groups.iter().any(|group| test_kill_process_group(*group).is_ok()) {
        if began.elapsed() > patience {
            return false;
        }
        tokio::time::sleep((began.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(50)))
            .await;
    }
    true
}

/// Slurm ends what a script or a task leaves behind, and scripts rely on that for their monitoring loops. A compressor behind
/// `>(…)` gets a moment to finish first. Returns whether any process had to be ended.
pub async fn end_leftovers(groups: &[Pid]) -> bool {
    const GRACE: Duration = Duration::from_secs(2);
    if have_ended(groups, GRACE).await {
        return false;
    }
    signal_groups(groups, Signal::TERM);
    if !have_ended(groups, GRACE).await {
        signal_groups(groups, Signal::KILL);
    }
    true
}

/// As a shell reports it.
pub fn shell_status(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}

/// Returns the exit code, or dies of the same signal.
pub fn end_like(status: ExitStatus) -> i32 {
    if let Some(signal) = status.signal() {
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).ok();
        crate::signals::die_of(signal);
    }
    shell_status(status)
}
