//! The parts of the site file that configure a batch system.

use super::{Lifetime, units};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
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
    /// The partition or queue. Slurm takes several, as in `"long,short"`. Default: the batch system's own.
    pub queue: Option<String>,
    /// Options for every submission, such as `["--account=chem"]`. The time, memory and GPUs that a job or pilot
    /// requests override them. To use another Slurm cluster, name one with `--clusters`, `SBATCH_CLUSTERS` or
    /// `SLURM_CLUSTERS`; all commands then go there.
    pub options: Vec<String>,
    /// A table of tags, each with further options. `tags.ssd = ["--constraint=ssd"]` serves jobs with `--tag ssd`. On
    /// PBS that would be `["-l", "ssd=true"]`.
    pub tags: BTreeMap<String, Vec<String>>,
    /// The most nodes for one job. Default: all in the queue.
    pub max_nodes: Option<NonZeroU32>,
    /// The time to request for a job that has no `--time`. Default: the queue's own.
    #[serde(deserialize_with = "units::duration")]
    pub time: Option<Duration>,
    /// The most jobs that are batch jobs of their own at once, queued or running. Default: 200.
    pub max_jobs: NonZeroU32,
    /// The most of those that are queued. Default: 10.
    pub max_queued: NonZeroU32,
    /// How long a job stays in the queue before an idle taker may have it instead, and how long a pilot waits at a
    /// limit before a smaller one is tried. Default: `1m`.
    #[serde(deserialize_with = "units::period")]
    pub patience: Duration,
    /// The time between status queries. One query covers all jobs, and none is made while there is no job and no
    /// `plugin`. Default: `10s`.
    #[serde(deserialize_with = "units::period")]
    pub poll: Duration,
    /// Tells the server when a job would start. `true` asks Slurm. A command such as `["./wait.sh", "{cpus}"]` must
    /// print the wait as a duration. `{cpus}` counts all nodes, and it can also use `{nodes}` and `{seconds}`. Default:
    /// `false`.
    pub forecast: Forecast,
    /// Gives a job with a range of processes the number with which it would end first. This asks the `forecast`
    /// command if there is one, or else Slurm. `false` always requests the most. Default: `true`.
    pub tune: bool,
    /// The most commands that the taker runs against the batch system in a minute. Default: 120.
    pub calls_per_minute: NonZeroU32,
    /// How long one of those commands may take. A status query that fails changes no job's state. Default: `1m`.
    #[serde(deserialize_with = "units::period")]
    pub timeout: Duration,
    /// How long the taker waits for a result in the shared folder after a batch job has ended, before the job counts as
    /// lost. Default: `30s`.
    #[serde(deserialize_with = "units::period")]
    pub lost_after: Duration,
    /// The path of `job-taker` on the compute nodes. Default: the taker's own path.
    pub program: Option<PathBuf>,
    /// Grid Engine's parallel environment for jobs on one node. Memory is requested as `mem_free` and GPUs as `gpu`,
    /// which must be counted for each job and not for each slot. Default: `smp`.
    pub parallel_environment: String,
    /// Grid Engine's parallel environment for jobs on several nodes.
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
            tune: true,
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
    /// The most pilots at once. Default: 4.
    pub max_count: NonZeroU32,
    /// The most nodes for one pilot. Default: 1.
    pub max_nodes: NonZeroU32,
    /// A pilot's usual time limit, and on PBS at most the queue's. A pilot stops a tenth of that early, but at least 10 s
    /// and at most 3 min. Default: `1h`.
    #[serde(deserialize_with = "units::period")]
    pub time: Duration,
    /// The least time for a pilot whose jobs are expected to need less than `time`. If it is set, earlier
    /// batches' run times also decide how many cores a batch's first pilots get. Default: `time`.
    #[serde(deserialize_with = "units::duration")]
    pub min_time: Option<Duration>,
    /// The most time for a pilot whose jobs need more than `time`, also when it asks for more while they run. Default:
    /// `time`.
    #[serde(deserialize_with = "units::duration")]
    pub max_time: Option<Duration>,
    /// A pilot exits when none of its nodes has had a job for this long. Default: `30s`.
    #[serde(deserialize_with = "units::period")]
    pub idle: Duration,
    /// The folder on a compute node for its jobs' folders and its cache. Default: the node's temporary folder.
    pub work: Option<PathBuf>,
    /// Set in a pilot that got less than the usual time because of its jobs' estimates.
    #[serde(skip)]
    pub is_shortened: bool,
    /// Set in a pilot that may ask for more time.
    #[serde(skip)]
    pub lifetime: Option<Arc<Lifetime>>,
}

impl Default for Pilots {
    fn default() -> Self {
        Self {
            max_count: count(4),
            max_nodes: count(1),
            time: Duration::from_secs(3600),
            min_time: None,
            max_time: None,
            idle: Duration::from_secs(30),
            work: None,
            is_shortened: false,
            lifetime: None,
        }
    }
}

impl Pilots {
    pub const SHORTEST: Duration = Duration::from_secs(20);

    pub fn shortest(&self) -> Duration {
        self.min_time.unwrap_or(self.time)
    }

    pub fn longest(&self) -> Duration {
        self.max_time.unwrap_or(self.time)
    }

    pub fn check(&self) -> Result<(), &'static str> {
        match () {
            () if self.shortest() > self.time => {
                Err("min_time in [pilots] is above time; lower it, or raise time")
            }
            () if self.longest() < self.time => {
                Err("max_time in [pilots] is below time; raise it, or lower time")
            }
            () if self.shortest() < Self::SHORTEST => Err("min_time in [pilots] must be at least 20s"),
            () => Ok(()),
        }
    }

    /// Lowers the times to the queue's limit.
    pub fn keep_within(&mut self, limit: Duration) {
        for time in self.min_time.iter_mut().chain([&mut self.time]).chain(&mut self.max_time) {
            *time = limit.max(Self::SHORTEST).min(*time);
        }
    }

    /// How long a pilot with this time runs jobs. The rest is for the batch system's prologue and its own shutdown.
    pub fn life_of(time: Duration) -> Duration {
        time.saturating_sub((time / 10).clamp(Self::SHORTEST / 2, Duration::from_secs(180)))
    }

    pub fn life(&self) -> Duration {
        Self::life_of(self.time)
    }

    /// The shortest pilot time that fits a job with this time limit, but no more than the longest.
    pub fn time_for(&self, limit: Duration) -> Duration {
        let margins = (limit / 5 + Duration::from_secs(15)).min(Duration::from_secs(240));
        limit.saturating_add(margins).max(self.shortest().min(3 * Self::SHORTEST)).min(self.longest())
    }

    /// The longest time limit that still fits once the longest pilot has connected.
    pub fn longest_job(&self) -> Duration {
        let life = Self::life_of(self.longest());
        life - (life / 20).clamp(Duration::from_secs(2), Duration::from_secs(60))
    }
}

/// A batch system that the site defines.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Commands {
    /// Required. The command, as a list, that submits `{script}` under the name `{name}`. It can also use `{log}`,
    /// `{options}`, `{queue}`, `{nodes}`, `{cpus}`, `{total_cpus}`, `{memory_mb}`, `{gpus}`, `{seconds}`, `{minutes}`,
    /// and `{time}` as `HH:MM:SS`. For a job without a limit, the time is a day.
    pub submit: Vec<String>,
    /// A regular expression that finds the batch job's id in what `submit` prints. Default: the first number.
    pub id_pattern: Option<String>,
    /// Required. The command that prints `ID NAME STATE` for each job of `{users}`, optionally followed by why it
    /// waits. It must exit with 0 even if there are no jobs.
    pub list: Vec<String>,
    /// The states of batch jobs that are queued.
    #[serde(default)]
    pub waiting: Vec<String>,
    /// The states of batch jobs that have ended. A state in neither list means that the job runs.
    #[serde(default)]
    pub ended: Vec<String>,
    /// Required. The command that cancels batch jobs. It gets their ids as further arguments.
    pub cancel: Vec<String>,
    /// Required. The variable in which a batch job finds its id. List other variables that jobs need in `pass_env`.
    pub id_variable: String,
    /// For pilots on several nodes: a command that runs its further arguments once on each node.
    #[serde(default)]
    pub each_node: Vec<String>,
}
