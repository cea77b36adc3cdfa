//! Finds the processes of a job's container, and removes a container whose job was ended.

use super::process::Process;
use super::supervisor::Supervisor;
use crate::executor::messages::{CONTAINER, Launch};
use crate::os::processes;
use std::time::{Duration, Instant};

/// How long a daemon has to remove a container.
const REMOVAL_TIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct ContainerState {
    /// The parent of its first process, which also adopts its orphans.
    monitor: Option<i32>,
    /// Its processes at the last poll.
    pub members: Vec<i32>,
    /// The process that removes it, and until when that is waited for. The id is None once it has ended.
    pub removal: Option<(Option<i32>, Instant)>,
}

impl Process {
    /// Updates the list of the container's processes. Only the account's own count, since anybody can copy the variable.
    pub fn find_container(&mut self) {
        let Some(container) = &self.launch.container else { return };
        let account =
            self.launch.account.as_ref().map_or(rustix::process::geteuid().as_raw(), |account| account.uid);
        let is_own = |pid: &i32| processes::user(*pid) == Some(account);
        let is_marked =
            |pid: &i32| processes::variable(*pid, CONTAINER).as_deref() == Some(container.name.as_bytes());
        let is_monitor = |pid: &i32| {
            processes::stat(*pid).is_some_and(|stat| stat.name.contains("shim") || stat.name == "conmon")
        };
        let monitor = self.container.monitor.filter(is_monitor).or_else(|| {
            let marked = processes::all().filter(is_marked).filter(is_own);
            marked.filter_map(|pid| Some(processes::stat(pid)?.parent)).find(is_monitor)
        });
        let below = processes::with_descendants(monitor.into_iter().collect()).into_iter().skip(1);
        (self.container.monitor, self.container.members) = (monitor, below.filter(is_own).collect());
    }

    /// Podman's monitor leaves the job's session and has none of its variables.
    pub fn is_monitored_by(&self, pid: i32) -> bool {
        self.launch.container.as_ref().is_some_and(|container| processes::has_argument(pid, &container.name))
    }

    pub fn removal(&self) -> Option<i32> {
        self.container.removal?.0
    }
}

impl Supervisor {
    fn start_removal(&self, launch: &Launch) -> Option<i32> {
        let removal = Launch {
            command: launch.container.as_ref()?.removal.clone(),
            account: launch.account.clone(),
            env: launch.container.as_ref()?.env.clone(),
            folder: "/nonexistent".into(),
            cwd: "/".into(),
            streams: [None, Some("/dev/null".into()), Some("/dev/null".into())],
            ..Launch::default()
        };
        self.launcher.launch(&removal, None, None).ok().map(|launched| launched.pid)
    }

    /// Returns true once the job has no container left. One that ends by itself is removed by the command that runs it.
    pub fn remove_container(&mut self, run: u64, now: Instant) -> bool {
        let Some(job) =
            self.jobs.get(&run).filter(|job| job.launch.container.is_some() && job.was_cut_short())
        else {
            return true;
        };
        let (pid, until) =
            job.container.removal.unwrap_or_else(|| (self.start_removal(&job.launch), now + REMOVAL_TIME));
        self.jobs
            .entry(run)
            .and_modify(|job| (job.container.removal, job.due) = (Some((pid, until)), Some(until)));
        pid.is_none() || until <= now
    }

    /// Removes all containers, when the taker has gone.
    pub fn remove_containers(&mut self) {
        for job in self.jobs.values_mut().filter(|job| job.launch.container.is_some()) {
            job.kill_container();
        }
        let mut removing: Vec<_> =
            self.jobs.values().filter_map(|job| self.start_removal(&job.launch)).collect();
        let until = Instant::now() + REMOVAL_TIME;
        while !removing.is_empty() && Instant::now() < until {
            match crate::os::spawn::reap() {
                Some(reaped) => removing.retain(|pid| *pid != reaped.pid),
                None => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }
}
