//! The site file: what this taker offers and allows. `docs/operating/sites.md` and `docs/operating/clusters.md` list its keys.

mod admission;
mod cluster;
mod environment;
mod hours;
mod init;
pub mod offer;
pub mod policy;
mod reading;
mod units;

pub(crate) use admission::Admission;
pub(crate) use cluster::{BackendKind, Batch, Commands, Forecast, Mode, Pilots};
pub(crate) use environment::inherited_env;
pub(crate) use hours::Hours;
pub use init::site_file;

use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

/// The contents of a site file. Missing settings are detected or have defaults.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Site {
    pub name: Option<String>,
    pub cpus: Option<u32>,
    #[serde(deserialize_with = "units::size")]
    pub memory: Option<u64>,
    /// The GPU ids for `CUDA_VISIBLE_DEVICES`, or for another vendor's equivalent.
    pub(crate) gpus: Option<Vec<String>>,
    pub tags: BTreeSet<String>,
    /// Run times are learned for each type. By default it is the processor's model.
    pub(crate) cpu_type: Option<String>,
    /// The speed relative to other sites, where 1 is normal.
    pub(crate) speed: Option<f64>,
    /// The price of a core-hour.
    pub(crate) price: f64,
    /// The download speed from the server, in bytes a second.
    #[serde(deserialize_with = "units::size")]
    pub(crate) bandwidth: Option<u64>,
    /// The parent of the jobs' folders.
    pub work: Option<PathBuf>,
    /// Where results wait until the server has them, if not in the user's state folder.
    pub spool: Option<PathBuf>,
    /// The taker leaves after this long, and starts no job whose time limit would not fit.
    #[serde(deserialize_with = "units::duration")]
    pub time: Option<Duration>,
    /// The time between SIGTERM and SIGKILL.
    #[serde(deserialize_with = "units::duration")]
    pub(crate) grace: Option<Duration>,
    /// Each of a job's two streams is cut after this many bytes.
    #[serde(deserialize_with = "units::size")]
    pub max_output: Option<u64>,
    /// The most bytes of input files to keep.
    #[serde(deserialize_with = "units::size")]
    pub(crate) cache: Option<u64>,
    pub keep_failed: bool,
    /// The file to which the taker writes its metrics for Prometheus.
    pub metrics_file: Option<PathBuf>,
    pub(crate) log_format: LogFormat,
    pub(crate) prefetch: Option<bool>,
    /// Further variables that jobs inherit. A name that ends in `*` matches all variables with that prefix.
    pub pass_env: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) applications: BTreeMap<String, Application>,
    pub(crate) file_systems: BTreeMap<String, PathBuf>,
    pub(crate) staging: Staging,
    /// The only owners whose jobs it takes.
    pub(crate) owners: Option<BTreeSet<String>>,
    /// The local account for each owner's jobs. Jobs of unlisted owners are not taken.
    pub(crate) accounts: Option<BTreeMap<String, String>>,
    /// All owners' jobs run as the taker.
    pub(crate) shared_account: bool,
    pub(crate) applications_only: bool,
    /// Put before each job's command, with `{folder}`, `{owner}` and `{cpus}` replaced.
    pub(crate) wrapper: Vec<String>,
    pub(crate) limits: Limits,

    /// Shell code that runs before each job, and whose exports the job inherits.
    pub(crate) prologue: Option<String>,
    pub(crate) epilogue: Option<String>,
    /// Put before a parallel job's command.
    pub(crate) launcher: Option<Vec<String>>,
    pub(crate) hours: Option<Hours>,
    /// The taker takes no job while the load from other processes is above this.
    pub(crate) max_load: Option<f64>,
    /// It takes only jobs whose tuples match this.
    pub(crate) template: Option<String>,
    /// A command that accepts and ranks batches.
    pub(crate) plugin: Vec<String>,

    /// The address on which the relay listens, and the host name by which other takers reach it.
    pub relay_listen: Option<String>,
    pub(crate) relay_host: Option<String>,
    pub(crate) backend: BackendKind,
    pub(crate) mode: Option<Mode>,
    pub(crate) batch: Batch,
    pub(crate) pilots: Pilots,
    pub(crate) commands: Option<Commands>,

    /// The text of the site file, which is passed on to the takers inside batch jobs.
    #[serde(skip)]
    pub(crate) text: String,
    /// No later taker will deliver the spool, so this one finishes its uploads before it stops.
    #[serde(skip)]
    pub has_no_successor: bool,
    /// The GPUs, once they have been looked for on the machine that runs the jobs.
    #[serde(skip)]
    pub(crate) devices: Option<crate::os::gpus::Gpus>,
    /// In a pilot, the name of the taker that submitted it.
    #[serde(skip)]
    pub(crate) pilot_of: Option<String>,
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
    #[serde(deserialize_with = "units::duration")]
    pub time: Option<Duration>,
    pub cpus: Option<u64>,
    #[serde(deserialize_with = "units::size")]
    pub memory: Option<u64>,
    pub processes: Option<u64>,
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
    /// The folders outside a job's own that staging may touch. See [`Site::folders`] for the default.
    pub(crate) folders: Option<Vec<PathBuf>>,
    /// Files and folders that staging never touches, besides the taker's own.
    pub(crate) protected: Vec<PathBuf>,
    /// The hosts that staging may contact. None allows all but link-local addresses and, with many owners, this machine.
    pub(crate) hosts: Option<Vec<String>>,
    /// The S3 buckets that staging may use, with the taker's credentials. See [`Site::buckets`] for the default.
    pub(crate) buckets: Option<Vec<String>>,
    pub(crate) schemes: BTreeMap<String, Scheme>,
}

/// Commands in which `{uri}` and `{path}` are replaced.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Scheme {
    pub get: Vec<String>,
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
}
