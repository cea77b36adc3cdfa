//! The parts of the site file that configure a batch system.

use super::units;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendKind {
    #[default]
    Local,
    Slurm,
    Sge,
    Pbs,
    Torque,
    Commands,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Direct,
    Pilot,
}

/// How to predict when a job would start.
#[derive(Debug, Clone, Deserialize)]
#[serde(untagged, expecting = "true, false, or a list of a program and its arguments")]
pub enum Forecast {
    /// True asks the batch system, and false turns forecasts off.
    Own(bool),
    /// A command that prints the expected wait for a job of `{cpus}` cores.
    Command(Vec<String>),
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Batch {
    /// The partition or queue.
    pub queue: Option<String>,
    /// Options for every submission, and extra options for jobs with a given tag.
    pub options: Vec<String>,
    pub tags: BTreeMap<String, Vec<String>>,
    /// The most nodes for one job.
    pub max_nodes: Option<NonZeroU32>,
    /// The time to request for a job that has no time limit.
    #[serde(deserialize_with = "units::duration")]
    pub time: Option<Duration>,
    pub max_jobs: NonZeroU32,
    pub max_queued: NonZeroU32,
    #[serde(deserialize_with = "units::period")]
    pub patience: Duration,
    #[serde(deserialize_with = "units::period")]
    pub poll: Duration,
    pub forecast: Forecast,
    pub calls_per_minute: NonZeroU32,
    #[serde(deserialize_with = "units::period")]
    pub timeout: Duration,
    /// How long to wait for a result after its batch job has ended, before the job counts as lost.
    #[serde(deserialize_with = "units::period")]
    pub lost_after: Duration,
    /// The path of `job-taker` on the compute nodes.
    pub program: Option<PathBuf>,
    /// Grid Engine's parallel environments for jobs on one node and on several.
    pub parallel_environment: String,
    pub multi_node_environment: Option<String>,
}

const fn count(count: u32) -> NonZeroU32 {
    NonZeroU32::MIN.saturating_add(count - 1)
}

impl Default for Batch {
    fn default() -> Self {
        Self {
            queue: None,
            options: Vec::new(),
            tags: BTreeMap::new(),
            max_nodes: None,
            time: None,
            max_jobs: count(200),
            max_queued: count(10),
            patience: Duration::from_secs(60),
            poll: Duration::from_secs(10),
            forecast: Forecast::Own(false),
            calls_per_minute: count(120),
            timeout: Duration::from_secs(60),
            lost_after: Duration::from_secs(30),
            program: None,
            parallel_environment: "smp".into(),
            multi_node_environment: None,
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pilots {
    pub max_count: NonZeroU32,
    /// The most nodes for one pilot.
    pub max_nodes: NonZeroU32,
    #[serde(deserialize_with = "units::period")]
    pub time: Duration,
    #[serde(deserialize_with = "units::period")]
    pub idle: Duration,
    /// The work folder on the compute nodes.
    pub work: Option<PathBuf>,
}

impl Default for Pilots {
    fn default() -> Self {
        Self {
            max_count: count(4),
            max_nodes: count(1),
            time: Duration::from_secs(3600),
            idle: Duration::from_secs(30),
            work: None,
        }
    }
}

impl Pilots {
    pub const SHORTEST: Duration = Duration::from_secs(20);

    /// How long a pilot runs jobs. The rest of its time is for the batch system's prologue and its own shutdown.
    pub fn life(&self) -> Duration {
        self.time - (self.time / 10).clamp(Self::SHORTEST / 2, Duration::from_secs(180))
    }

    /// The shortest pilot time that fits a job with this time limit, but no more than `self.time`.
    pub fn time_for(&self, limit: Duration) -> Duration {
        let margins = (limit / 5 + Duration::from_secs(15)).min(Duration::from_secs(240));
        limit.saturating_add(margins).max(3 * Self::SHORTEST).min(self.time)
    }

    /// The longest time limit that still fits once a pilot has connected.
    pub fn longest_job(&self) -> Duration {
        self.life() - (self.life() / 20).clamp(Duration::from_secs(2), Duration::from_secs(60))
    }
}

/// A batch system that the site defines.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Commands {
    pub submit: Vec<String>,
    /// Finds the id in what `submit` prints.
    pub id_pattern: Option<String>,
    /// Prints `ID NAME STATE` for each job, and perhaps why it waits.
    pub list: Vec<String>,
    /// The states of waiting jobs and of finished jobs. Any other state means running.
    #[serde(default)]
    pub waiting: Vec<String>,
    #[serde(default)]
    pub ended: Vec<String>,
    pub cancel: Vec<String>,
    /// The variable in which a batch job finds its id.
    pub id_variable: String,
    /// Put before a command to run it once on each node of a batch job.
    #[serde(default)]
    pub each_node: Vec<String>,
}
