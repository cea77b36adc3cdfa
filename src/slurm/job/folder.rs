//! A running job's private folder, through which its runner and the commands in its script work together.

use crate::failure::{ErrorContext, Result};
use crate::slurm::connection::Origin;
use crate::slurm::request::Request;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const VARIABLE: &str = "SPACE_SLURM_JOB";
const ALLOCATION: &str = "allocation.json";
const REQUEUE: &str = "requeue";
const STEP: &str = "step.";
/// How often a step that waits for cores looks for free ones.
const RETRY: Duration = Duration::from_millis(10);

/// What the job has got.
#[derive(Serialize, Deserialize)]
pub struct Allocation {
    pub request: Request,
    pub id: u64,
    /// The array's id and the task's.
    pub array: Option<(u64, u32)>,
    pub cpus: u64,
    /// The variable that lists its GPUs, and those.
    pub gpus: Option<(String, Vec<String>)>,
    pub runner: u32,
    pub origin: Origin,
}

pub struct JobFolder(pub PathBuf);

/// A numbered step. Its file lists the process groups of its tasks, and is locked while it runs.
pub struct Step {
    pub number: u64,
    file: File,
}

impl Step {
    pub fn add_task(&mut self, group: Pid) -> io::Result<()> {
        self.file.write_all(format!("{}\n", group.as_raw_nonzero()).as_bytes())
    }
}

impl JobFolder {
    pub fn of_this_job() -> Option<Self> {
        std::env::var_os(VARIABLE).map(|path| Self(path.into()))
    }

    pub fn commands(&self) -> PathBuf {
        self.0.join("bin")
    }

    pub fn script(&self) -> PathBuf {
        self.0.join("slurm_script")
    }

    /// The real Slurm's commands stop at this file. They would take the job's id for that of one of their own jobs.
    pub fn slurm_conf(&self) -> PathBuf {
        self.0.join("slurm.conf")
    }

    pub fn fill(&self, allocation: &Allocation, script: &[u8]) -> io::Result<()> {
        use std::os::unix::fs::OpenOptionsExt;
        File::options().write(true).create_new(true).mode(0o700).open(self.script())?.write_all(script)?;
        fs::write(self.0.join(ALLOCATION), serde_json::to_vec(allocation)?)?;
        fs::write(
            self.slurm_conf(),
            "This job runs under Jobspace, so it cannot use the commands of the real Slurm\n",
        )?;
        crate::slurm::install(&self.commands())
    }

    pub fn allocation(&self) -> Result<Allocation> {
        let bytes =
            fs::read(self.0.join(ALLOCATION)).within("the job has ended, since its folder cannot be read")?;
        serde_json::from_slice(&bytes).within(self.0.display())
    }

    pub fn ask_to_requeue(&self, allocation: &Allocation) -> io::Result<()> {
        fs::write(self.0.join(REQUEUE), "")?;
        Ok(Pid::from_raw(allocation.runner as i32)
            .map_or(Ok(()), |runner| kill_process(runner, Signal::USR1))?)
    }

    pub fn is_to_requeue(&self) -> bool {
        self.0.join(REQUEUE).exists()
    }

    fn open(&self, name: impl AsRef<Path>) -> io::Result<File> {
        File::options().create(true).append(true).open(self.0.join(name))
    }

    pub fn begin_step(&self) -> io::Result<Step> {
        // The length of this file counts the steps.
        let mut counter = self.open("steps")?;
        counter.lock()?;
        let number = counter.metadata()?.len();
        let file = self.open(format!("{STEP}{number}"))?;
        file.lock()?;
        counter.write_all(b".").map(|()| Step { number, file })
    }

    pub fn end_step(&self, step: Step) {
        fs::remove_file(self.0.join(format!("{STEP}{}", step.number))).ok();
    }

    /// The process groups of the running steps' tasks.
    pub fn task_groups(&self) -> Vec<Pid> {
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let steps = files.filter(|file| file.file_name().to_string_lossy().starts_with(STEP));
        let running =
            steps.filter_map(|file| File::open(file.path()).ok()).filter(|file| file.try_lock().is_err());
        let lists: String = running.filter_map(|file| io::read_to_string(file).ok()).collect();
        lists.lines().filter_map(|group| Pid::from_raw(group.parse().ok()?)).collect()
    }

    /// Waits until `wanted` of the `all` items of a kind are free, and returns their positions. Each is held until its file is
    /// closed. The caller must hold [`Self::turn`], or two steps could each keep half of what the other needs.
    pub fn book(&self, kind: &str, wanted: u64, all: u64) -> io::Result<Vec<(usize, File)>> {
        let mut free = (0..all as usize)
            .map(|position| Ok((position, self.open(format!("{kind}.{position}"))?)))
            .collect::<io::Result<Vec<_>>>()?;
        let mut held = Vec::new();
        loop {
            let lacking = wanted as usize - held.len();
            held.extend(free.extract_if(.., |(_, file)| file.try_lock().is_ok()).take(lacking));
            if held.len() as u64 >= wanted {
                return Ok(held);
            }
            std::thread::sleep(RETRY);
        }
    }

    /// Waits until no other step is booking.
    pub fn turn(&self) -> io::Result<File> {
        self.open("turn").and_then(|file| file.lock().map(|()| file))
    }
}
