//! The site file: what this taker offers and allows. The fields' doc comments become `docs/reference/site-file.md`.

mod admission;
mod cluster;
mod environment;
mod health;
mod hours;
mod init;
mod lifetime;
pub mod offer;
pub mod policy;
mod pythons;
mod reading;
pub(crate) mod recipe;
mod resources;
mod services;
mod units;

pub(crate) use admission::Admission;
pub(crate) use cluster::{BackendKind, Batch, Commands, Forecast, Mode, Pilots};
pub(crate) use environment::{inherited_env, inherited_in_images};
pub(crate) use health::{Remedy, Sensor, Then};
pub(crate) use hours::Hours;
pub use init::site_file;
pub(crate) use lifetime::{Lifetime, TimeWanted};

use serde::Deserialize;
use space_model::spec::{Runtime, Tuned};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

/// The contents of a site file. Missing settings are detected or have defaults.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Site {
    /// The site's name, which `--site` matches and which jobs show as their `ServerID`. Default: the host's name.
    pub name: Option<String>,
    /// The number of cores to offer, which may exceed the real ones. On a cluster it is for one node, as are `memory`
    /// and `gpus`. Default: those that its CPU affinity and cgroup allow.
    pub cpus: Option<u32>,
    /// The memory to offer. Default: the machine's, or its cgroup's limit.
    #[serde(deserialize_with = "units::size")]
    pub memory: Option<u64>,
    /// The ids of the GPUs to offer, such as `["0", "1"]`. Default: those in `CUDA_VISIBLE_DEVICES`,
    /// `ROCR_VISIBLE_DEVICES` or `ZE_AFFINITY_MASK`, else all NVIDIA cards or their MIG instances, else all AMD cards.
    pub(crate) gpus: Option<Vec<String>>,
    /// The memory of each GPU, or a list in the order of `gpus`. A cluster needs it to get jobs with `--gpu-memory`.
    /// Default: what NVIDIA's or AMD's driver says.
    #[serde(deserialize_with = "units::sizes")]
    pub(crate) gpu_memory: Vec<u64>,
    /// The most disk that running jobs can book together with `--disk`. Default: what is free in the work folder.
    #[serde(deserialize_with = "units::size")]
    pub(crate) disk: Option<u64>,
    /// A table of what jobs can ask for with `--resource`. Each is a count, such as `scratch_io = 4`, or a list of items,
    /// such as `fpga = ["a", "b"]`. On a cluster it is for one node.
    pub(crate) resources: BTreeMap<String, resources::Listed>,
    /// The programs with which jobs may run images and build environments, the preferred first. Default: those of
    /// `apptainer`, `podman`, `docker`, `uv` and `micromamba` that are on `PATH`, but none if the taker serves many owners.
    pub(crate) runtimes: Option<Vec<Runtime>>,
    /// The size of the cache of environments and Apptainer's images. Those that jobs are using may exceed it. Default: as
    /// for `cache`.
    #[serde(deserialize_with = "units::size")]
    pub(crate) software_cache: Option<u64>,
    /// Words that jobs can ask for with `--tag`.
    pub tags: BTreeSet<String>,
    /// A name for the kind of processor. The server learns run times for each kind. Default: the processor's model.
    pub(crate) cpu_type: Option<String>,
    /// The site's speed relative to others, where 1 is usual. Default: learned for the CPU type, from batches that ran
    /// on several types.
    pub(crate) speed: Option<f64>,
    /// The price of a core-hour, in any unit that the sites agree on. Default: 0.
    pub(crate) price: f64,
    /// A table of the prices for an hour of other resources: one of the `gpus`, a GiB of `memory` or `disk`, or one of
    /// those under `resources`.
    pub(crate) prices: BTreeMap<String, f64>,
    /// The speed of the link to the server in bytes a second, until the taker has measured it. Default: `100M`.
    #[serde(deserialize_with = "units::size")]
    pub(crate) bandwidth: Option<u64>,
    /// The folder that holds the jobs' folders, the cache and kept outputs. On a cluster, the compute nodes must see it.
    /// Default: the temporary folder, and on a cluster `~/jobspace-work`.
    pub work: Option<PathBuf>,
    /// The folder where results wait until the server has them. If it is on another file system than `work`, large
    /// outputs are copied there. Default: first `work`, then the user's state folder.
    pub spool: Option<PathBuf>,
    /// After this long the taker hands its jobs back and exits. It starts no job whose `--time` would not fit. Default:
    /// for ever.
    #[serde(deserialize_with = "units::duration")]
    pub time: Option<Duration>,
    /// The time between SIGTERM and SIGKILL when a job is ended. Default: `5s`.
    #[serde(deserialize_with = "units::duration")]
    pub(crate) grace: Option<Duration>,
    /// A worker, such as a Python interpreter, is ended once it has had no call for this long. Default: `1m`.
    #[serde(deserialize_with = "units::duration")]
    pub(crate) worker_idle: Option<Duration>,
    /// A job that prints more than this to its standard output, or to its standard error, fails. Default: a quarter of
    /// the free disk, and at least `1G`.
    #[serde(deserialize_with = "units::size")]
    pub max_output: Option<u64>,
    /// The size of the cache of input files. Files that jobs are using may exceed it. Default: a quarter of the free
    /// disk, and at most `20G`.
    #[serde(deserialize_with = "units::size")]
    pub(crate) cache: Option<u64>,
    /// How much the outputs of steps with `keep = "site"` may take. Beyond that they go to the server. Default: half of the
    /// free disk.
    #[serde(deserialize_with = "units::size")]
    pub(crate) store: Option<u64>,
    /// Moves the folders of failed jobs to `failed` in the work folder, instead of removing them. Default: `false`.
    pub keep_failed: bool,
    /// A file that the taker keeps up to date with metrics for Prometheus.
    pub metrics_file: Option<PathBuf>,
    /// `text` or `json`. Default: `text`.
    pub(crate) log_format: LogFormat,
    /// Fetches jobs that run for under 150 ms ahead of time, 80 ms of work for each core. A job that then waits for 250
    /// ms is handed back. Default: `true`.
    pub(crate) prefetch: Option<bool>,
    /// Further variables that jobs inherit from the taker, such as `["LD_LIBRARY_PATH", "MODULE*"]`. A final `*`
    /// matches any ending.
    pub pass_env: Vec<String>,
    /// A table of variables to set for every job.
    pub(crate) env: BTreeMap<String, String>,
    /// A table of the programs that jobs can ask for with `--app NAME`. Each is a path, a list of a program and its
    /// arguments, or a table with `command` and `version`. One without a version serves every version. Default: `Date`,
    /// `Sleep`, and each Python beside `job-taker` or on `PATH`, under a name such as `python3.11`.
    pub(crate) applications: BTreeMap<String, Application>,
    /// A table `[services.NAME]` for each service that the site offers.
    pub(crate) services: BTreeMap<String, services::ServiceTable>,
    /// A table of the folders that JSDL's FileSystem names stand for.
    pub(crate) file_systems: BTreeMap<String, PathBuf>,
    /// The table `[staging]`, which limits what the taker copies for jobs.
    pub(crate) staging: Staging,
    /// The only owners whose jobs the taker runs. Default: all, or all in `accounts`.
    pub(crate) owners: Option<BTreeSet<String>>,
    /// A table of owners, each with the local account under which their jobs run. The taker must run as root, and takes
    /// no jobs of other owners.
    pub(crate) accounts: Option<BTreeMap<String, String>>,
    /// Runs every owner's jobs under the taker's own account, where they are not kept apart. Default: `false`.
    pub(crate) shared_account: bool,
    /// Runs only the programs in `applications` and `services`, and no job with `--setup`, `--env`, `--image` or `--environment`. Default: `false`.
    pub(crate) applications_only: bool,
    /// A command, as a list, that is put in front of each job's command. `{folder}`, `{owner}` and `{cpus}` are
    /// replaced. `{software}` is the folder of the job's environment or image, or else the same as `{folder}`.
    pub(crate) wrapper: Vec<String>,
    /// The table `[limits]`, with the most that one job may use. The taker does not take a job that asks for more.
    pub(crate) limits: Limits,

    /// Shell code that runs before each job, outside any wrapper. The job inherits its exports, and gets its output as
    /// standard error. If one of its commands fails, the attempt is the site's failure.
    pub(crate) prologue: Option<String>,
    /// Shell code that runs after each job that has started, in the job's folder and before the outputs are collected.
    /// It sees `SPACE_EXIT_CODE` but none of the job's own variables, and may take five minutes. Its failure is only
    /// logged.
    pub(crate) epilogue: Option<String>,
    /// The command, as a list, that starts the processes of a parallel job. Default: `srun` on Slurm, `mpirun` on other
    /// batch systems, else none.
    pub(crate) launcher: Option<Vec<String>>,
    /// When the taker takes jobs, in local time, such as `["Mon-Fri 18:00-08:00", "Sat-Sun"]`. It starts no job whose
    /// `--time` would pass the end of those hours. Running jobs go on. Default: always.
    pub(crate) hours: Option<Hours>,
    /// The taker takes no job while the load average, without its own jobs' cores, is above this.
    pub(crate) max_load: Option<f64>,
    /// An XML template. The taker takes only jobs whose tuples match it.
    pub(crate) template: Option<String>,
    /// A command, as a list, that chooses and ranks the batches to take jobs from.
    pub(crate) plugin: Vec<String>,
    /// A table `[sensors.NAME]` for each of the site's own sensors.
    pub(crate) sensors: BTreeMap<String, Sensor>,
    /// The sensors whose readings the server gets. Default: all, but not the `load` and `free_memory` of a head node.
    pub(crate) report_sensors: Option<Vec<String>>,
    /// A table `[[remedies]]` for each remedy.
    pub(crate) remedies: Vec<Remedy>,
    /// The folder in which the commands of sensors and remedies run. Default: that of the site file.
    pub(crate) command_folder: Option<PathBuf>,

    /// Makes the taker a relay, which passes other takers' requests on to the server, at this `HOST:PORT`.
    pub relay_listen: Option<String>,
    /// The host name by which other takers reach the relay. Default: this host's name.
    pub(crate) relay_host: Option<String>,
    /// What runs the jobs: `local` for this machine, or the batch system `slurm`, `sge`, `pbs`, `torque` or `commands`.
    /// Default: `local`.
    pub(crate) backend: BackendKind,
    /// `pilot` asks the batch system for allocations that each run many jobs, and `direct` submits each job on its own.
    /// A batch system needs one of the two.
    pub(crate) mode: Option<Mode>,
    /// The table `[batch]`, on how to use the batch system.
    pub(crate) batch: Batch,
    /// The table `[pilots]`, on the number and size of pilots.
    pub(crate) pilots: Pilots,
    /// The table `[commands]`, which defines the batch system for `backend = "commands"`.
    pub(crate) commands: Option<Commands>,

    /// The text of the site file, which is passed on to the takers inside batch jobs.
    #[serde(skip)]
    pub(crate) text: String,
    /// What `services` declares, in the same order.
    #[serde(skip)]
    pub(crate) declared_services: Vec<space_model::service::Service>,
    /// No later taker will deliver the spool, so this one finishes its uploads before it stops.
    #[serde(skip)]
    pub has_no_successor: bool,
    /// The GPUs, once they have been looked for on the machine that runs the jobs.
    #[serde(skip)]
    pub(crate) devices: Option<crate::os::gpus::Gpus>,
    /// In a pilot, the name of the taker that submitted it.
    #[serde(skip)]
    pub(crate) pilot_of: Option<String>,
    /// On a head node, where it builds environments and images for the compute nodes.
    #[serde(skip)]
    pub(crate) shared_software: Option<PathBuf>,
    /// In a pilot, the way to ask for those.
    #[serde(skip)]
    pub(crate) head_node: Option<recipe::HeadNode>,
    /// The folder for files that outlast the taker, if it has one.
    #[serde(skip)]
    pub(crate) lasting: Option<LastingFolder>,
    #[serde(skip)]
    pub(crate) link: std::sync::Arc<crate::link::Meters>,
    #[serde(skip)]
    pub(crate) leases: std::sync::Arc<crate::leases::Leases>,
    #[serde(skip)]
    pub(crate) health: std::sync::Arc<std::sync::Mutex<std::sync::Weak<crate::health::Health>>>,
    /// In a pilot, the protected paths of the taker that submitted it.
    #[serde(skip)]
    pub(crate) head_node_paths: ProtectedPaths,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

/// The site's limits for one job.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Limits {
    /// A job is ended after this time, and so is each of its transfers from or to a URI.
    #[serde(deserialize_with = "units::duration")]
    pub time: Option<Duration>,
    /// The most cores that a job may ask for. Its real use is not checked.
    pub cpus: Option<u64>,
    /// A job is ended if its processes together use more memory than this.
    #[serde(deserialize_with = "units::size")]
    pub memory: Option<u64>,
    /// A job is ended if it has more processes than this.
    pub processes: Option<u64>,
    /// The largest file that a job may write, or have downloaded from the web.
    #[serde(deserialize_with = "units::size")]
    pub file_size: Option<u64>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a program, a list of a program and its arguments, or a table with command and version"
)]
pub(crate) enum Application {
    Program(String),
    Command(Vec<String>),
    Versioned { command: Vec<String>, version: Option<String> },
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Staging {
    /// The folders, outside a job's own, that the taker may copy files from and to. Default: all, but none with
    /// `shared_account`, `applications_only` or a `wrapper`.
    pub(crate) folders: Option<Vec<PathBuf>>,
    /// Files and folders that staging never touches, besides the taker's own.
    pub(crate) protected: Vec<PathBuf>,
    /// The hosts that the taker may contact for a job, such as `*.example.org`. An empty list turns web transfers off.
    /// Default: all but link-local addresses and, with many owners, this machine.
    pub(crate) hosts: Option<Vec<String>>,
    /// The S3 buckets that jobs may use with the taker's credentials. Default: all, but none if the taker serves many
    /// owners or limits `folders` or `hosts`.
    pub(crate) buckets: Option<Vec<String>>,
    /// A table `[staging.schemes.NAME]` for each further kind of URI, such as `rsync`.
    pub(crate) schemes: BTreeMap<String, Scheme>,
}

/// Commands in which `{uri}` and `{path}` are replaced.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Scheme {
    /// The command, as a list, that copies `{uri}` to `{path}`. It is started without a shell and tried three times,
    /// and needs a time-out of its own.
    pub get: Vec<String>,
    /// The command that copies `{path}` to `{uri}`, likewise.
    pub put: Vec<String>,
}

impl Application {
    pub fn command(&self) -> &[String] {
        match self {
            Self::Program(program) => std::slice::from_ref(program),
            Self::Command(command) | Self::Versioned { command, .. } => command,
        }
    }

    pub fn version(&self) -> Option<String> {
        if let Self::Versioned { version, .. } = self { version.clone() } else { None }
    }
}

impl Site {
    /// Keeps jobs from staging this file or folder.
    pub fn protect(&mut self, path: impl Into<PathBuf>) {
        self.staging.protected.push(path.into());
    }

    /// Whether the site file asks for JSON logs. The embedding program must set that up.
    pub fn logs_json(&self) -> bool {
        self.log_format == LogFormat::Json
    }

    pub(crate) fn name(&self) -> String {
        self.name.clone().unwrap_or_else(crate::os::host::name)
    }

    pub(crate) fn work(&self) -> PathBuf {
        // Compute nodes do not see the head node's temporary folder.
        let shared =
            || Some(std::env::home_dir()?.join("jobspace-work")).filter(|_| self.uses_batch_system());
        self.work.clone().or_else(shared).unwrap_or_else(std::env::temp_dir)
    }

    pub(crate) fn uses_batch_system(&self) -> bool {
        self.backend != BackendKind::Local
    }

    pub(crate) fn grace(&self) -> Duration {
        self.grace.unwrap_or(Duration::from_secs(5))
    }

    /// The shortest of a job's own time limit, the site's, and the one that goes with its number of processes.
    pub(crate) fn time_limit(&self, own: Option<Duration>, tuned: Option<Tuned>) -> Option<Duration> {
        [own, self.limits.time, tuned.and_then(|tuned| tuned.time)].into_iter().flatten().min()
    }

    pub(crate) fn launcher(&self) -> Vec<String> {
        let default = match self.backend {
            BackendKind::Local | BackendKind::Commands => "",
            // Under a submission's --export=NONE, the processes would lack the job's variables.
            BackendKind::Slurm => "srun --export=ALL --ntasks={processes} --cpus-per-task={threads}",
            BackendKind::Pbs => "mpirun -np {processes}",
            BackendKind::Sge | BackendKind::Torque => "mpirun -np {processes} -machinefile {hostfile}",
        };
        self.launcher.clone().unwrap_or_else(|| default.split_whitespace().map(String::from).collect())
    }

    pub(crate) fn serves_many(&self) -> bool {
        self.shared_account || self.accounts.is_some()
    }

    /// The buckets that staging may use. None allows all, and is the default only where jobs could read the credentials anyway.
    pub(crate) fn buckets(&self) -> Option<&[String]> {
        let is_open = !self.serves_many() && self.folders().is_none() && self.staging.hosts.is_none();
        self.staging.buckets.as_deref().or((!is_open).then_some(&[]))
    }

    /// The folders that staging may use. None allows all. A site that confines its jobs allows no folder by default, so that
    /// staging cannot bypass the confinement.
    pub(crate) fn folders(&self) -> Option<&[PathBuf]> {
        self.staging
            .folders
            .as_deref()
            .or((self.shared_account || self.applications_only || !self.wrapper.is_empty()).then_some(&[]))
    }
}

/// A taker's own paths, which staging must not touch. A pilot also protects those of its head node.
#[derive(Debug, Clone, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct ProtectedPaths {
    pub protected: Vec<PathBuf>,
    /// Where takers keep folders whose names start with `job-taker-`.
    #[serde(rename = "workplaces")]
    pub work_folders: Vec<PathBuf>,
    /// The head node's folder for lasting files, which its pilots share.
    #[serde(default)]
    pub lasting: Option<PathBuf>,
}

/// Where a site has its cache, its downloads from URLs and its kept outputs.
#[derive(Debug, Clone)]
pub(crate) struct LastingFolder {
    pub path: PathBuf,
    /// The id of its store.
    pub id: String,
}
