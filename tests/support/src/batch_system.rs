//! Throwaway instances of the real Slurm and Grid Engine.

use crate::world::{REPOSITORY, Ran, World, search_path};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// Site file lines that keep tests short.
pub const HASTY: &str = "batch.poll = '500ms'\nbatch.lost_after = '2s'\nbatch.calls_per_minute = 1000\n";

/// Moves this thread, and all that it starts from now on, into a process's network and host name.
pub fn enter(process: impl std::fmt::Display) {
    for (name, kind) in
        [("net", LinkNameSpaceType::Network), ("uts", LinkNameSpaceType::HostNameAndNISDomainName)]
    {
        let link = std::fs::File::open(format!("/proc/{process}/ns/{name}")).unwrap();
        move_into_link_name_space(link.as_fd(), Some(kind)).unwrap();
    }
}

/// It has a network of its own, in which its jobs run.
pub struct Instance {
    tool: String,
    folder: tempfile::TempDir,
    exports: String,
}

impl Instance {
    /// `tool` is `slurm-up` or `sge-up`.
    pub fn start(tool: &str) -> Self {
        Self::start_with(tool, &[])
    }

    /// A Slurm with accounting, limits, GPUs and many partitions. The tests that run at the same time share it, and
    /// each keeps to partitions of its own.
    pub fn production() -> Arc<Self> {
        static SHARED: Mutex<Weak<Instance>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        let slurm = shared.upgrade().unwrap_or_else(|| Self::start_with("slurm-up", &["production"]).into());
        *shared = Arc::downgrade(&slurm);
        slurm
    }

    fn start_with(tool: &str, kind: &[&str]) -> Self {
        let (tool, folder) =
            (format!("{REPOSITORY}/tests/clusters/{tool}"), tempfile::tempdir_in("/tmp").unwrap());
        // Slurm's two nodes are one machine, and MPI needs a temporary folder for each.
        let apart = tool.ends_with("slurm-up").then(|| format!("TmpFS={}/spool/%n", folder.path().display()));
        let exports =
            Ran::of(Command::new(&tool).arg("start").arg(folder.path()).args(kind).args(apart), b"").ok();
        Self { tool, folder, exports }
    }

    pub fn process(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("init.pid"))
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .into()
    }

    /// What its commands need, from inside or outside its network.
    pub fn variables(&self) -> Vec<(String, String)> {
        let pairs = self.exports.split_whitespace().filter_map(|word| word.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.replace("$PATH", &search_path()))).collect()
    }

    /// A world whose server runs inside its network.
    pub fn world(&self, options: &[&str]) -> World {
        enter(self.process());
        let mut world = World::with_server(options);
        world.env = self.variables().into_iter().filter(|(name, _)| name != "PATH").collect();
        world.env.push(("HOME".into(), world.path("").display().to_string()));
        world
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        Command::new(&self.tool).arg("stop").arg(self.folder.path()).status().ok();
    }
}
