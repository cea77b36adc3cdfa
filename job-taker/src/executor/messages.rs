//! What a back end is given to start a job, and what it reports back.
//!
//! [`Launch`] and [`Ended`] are also stored in the mailboxes of batch jobs, so they are part of a stored format.

use crate::os::account::Account;
use crate::staging::Interrupted;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use space_model::job::JobResult;
use space_model::spec::{Amount, Limit};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub type Env = BTreeMap<OsString, OsString>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Launch {
    pub run: u64,
    pub cpus: Amount,
    /// Set if it is to be pinned to its cores: the NUMA nodes of its GPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pin_near: Option<Vec<u32>>,
    /// It is handed back if it has to wait longer than this for its cores.
    pub patience: Option<Duration>,
    pub command: Vec<OsString>,
    /// None runs the job under the taker's account.
    pub account: Option<Account>,
    pub env: Env,
    /// The site's epilogue, which runs after the job.
    pub epilogue: Option<Box<Launch>>,
    /// The job's own folder, which is created unless staging has done so.
    pub folder: OsString,
    pub cwd: OsString,
    /// Staging has created the folder, so the job must fail if it is missing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_inputs: bool,
    /// Its `TMPDIR`: a name in the spawner's scratch folder, or a whole path.
    #[serde(default)]
    pub temporary: Option<OsString>,
    /// Leave the folder to the taker even if it is empty.
    pub keep_folder: bool,
    /// Files for standard input, output and error.
    pub streams: [Option<OsString>; 3],
    pub limits: BTreeMap<Limit, u64>,
    /// What the job has booked, and idle workers must therefore not hold on to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    /// It may use more memory than it has booked, and is then ended if the machine runs short.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub auto_memory: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<Box<Container>>,
    pub time: Option<Duration>,
    /// If this is set, the rest describes a worker, which is started only if no equal one is idle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<Call>,
}

impl Launch {
    pub fn service(&self) -> Option<&ServiceCall> {
        self.call.as_ref()?.service.as_ref()
    }
}

/// A container of Docker or Podman. Its processes do not descend from the command that runs it, and outlive that if it is killed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Container {
    /// Its processes have this in the variable [`CONTAINER`].
    pub name: String,
    /// The command that removes it, and the variables for that.
    pub removal: Vec<OsString>,
    pub env: Env,
}

pub const CONTAINER: &str = "SPACE_CONTAINER";
/// Docker's daemon does not inherit the pinning, so the spawner appends the job's cores to this argument.
pub const CPUSET_OPTION: &str = "--cpuset-cpus=";

/// What a worker is asked.
#[derive(Clone, Serialize, Deserialize)]
pub struct Call {
    pub text: String,
    /// The variables that differ from call to call.
    pub env: BTreeMap<String, String>,
    /// A hash of all that the worker is started with. None if it must not serve another call.
    pub worker: Option<(u64, u64)>,
    /// Set if the worker is a service. `text` is then the whole request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceCall>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ServiceCall {
    pub outputs: Vec<space_model::service::Field>,
    /// How long a resident process is kept without a call. Any other process gets one request, and answers by the time it exits.
    pub idle: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub struct Captured {
    /// None if the output is in the stream's file.
    pub bytes: Option<Bytes>,
    pub dropped: u64,
}

/// What a job has left, beside its result.
#[derive(Default, Serialize, Deserialize)]
pub struct Remains {
    pub temporary: bool,
    #[serde(rename = "cut")]
    pub interrupted: Interrupted,
}

/// Sent once none of the job's processes is left.
#[derive(Serialize, Deserialize)]
pub struct Ended {
    pub result: JobResult,
    pub stdout: Captured,
    pub stderr: Captured,
    pub folder_left: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remains: Option<Box<Remains>>,
}

impl Ended {
    pub fn unstarted(result: JobResult, folder_left: bool) -> Self {
        let empty = || Captured { bytes: Some(Bytes::new()), dropped: 0 };
        Self { result, stdout: empty(), stderr: empty(), folder_left, remains: None }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Update {
    Started(u32),
    /// The job's batch job, with this id, is queued or has started.
    Queued(String),
    Dispatched(String),
    Ended(Box<Ended>),
}

/// A variable that only the processes of a site's wrapper have. It holds the job's working directory.
pub const WRAPPER: &str = "SPACE_WRAPPER";

/// The file that holds an output which is too large for memory, or is being followed.
pub fn spill_path(root: &Path, run: u64, stream: &str) -> PathBuf {
    root.join(format!("{run}.{stream}"))
}
