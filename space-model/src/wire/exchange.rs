//! Messages of the exchange, the request in which takers report and receive jobs. `docs/reference/rest.md` describes the protocol.

use super::{DiskHog, RemedyRun, message};
use crate::job::{Content, JobResult};
use crate::spec::{Amount, JobSpec, Offer, Readings, Resources};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "kebab-case")]
#[cfg_attr(not(feature = "programs"), non_exhaustive)]
pub enum TakerState {
    #[default]
    Working,
    /// The taker finishes the jobs that it has, and takes no more.
    Draining,
    /// This is the taker's last message. Any jobs that it still holds are returned to the queue.
    Leaving,
    /// The taker gets no jobs for now, at its own request or because jobs fail on it that succeed elsewhere.
    SetAside,
    /// The taker's next message is overdue. Only the server sets this state.
    Suspected,
}

/// A request to a taker to stop.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[cfg_attr(not(feature = "programs"), non_exhaustive)]
pub enum Stop {
    /// Take no more jobs. Hand back those that have checkpoints, and finish the others.
    Drain,
    /// Kill the running jobs and give them back.
    Now,
}

/// The header in which a relay gives its name, percent-encoded.
pub const RELAY: &str = "jobspace-relay";

/// The name of the upload that holds what a running job has written to `stream` so far.
pub fn live_upload(lease: &str, stream: &str) -> String {
    format!("{lease}.{stream}")
}

message! {
    pub struct Exchange {
        pub takers: Vec<Report>,
        /// How long the server may delay its reply while it has nothing to send.
        pub wait_seconds: f64,
    }

    /// One taker's status report. Sending it renews all of that taker's leases.
    pub struct Report {
        pub name: String,
        /// An id that changes each time the taker starts.
        pub incarnation: String,
        /// A sequence number that rises with each exchange. A report that arrives after one with a higher number is ignored.
        pub number: u64,
        pub state: TakerState,
        /// Why the taker has set itself aside, or why it cannot start jobs that it would otherwise take.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
        /// The batch system's reasons why the taker's batch jobs are waiting. Every report has the complete list.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub pending: Vec<Pending>,
        /// Incarnations that the taker knows to be dead, and whose results it has taken over. Sent with `holding`.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub predecessors: Vec<String>,
        /// Sent with `holding`, and whenever the offer changes.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub offer: Option<Offer>,
        /// Every lease that the taker holds. Sent in the first exchange, and after any exchange that failed.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub holding: Option<Vec<String>>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub started: Vec<Started>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub finished: Vec<Finished>,
        /// Leases of jobs that the taker gives back unfinished.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub returned: Vec<String>,
        #[serde(skip_serializing_if = "crate::spec::is_default")]
        pub files: FileReport,
        /// The latest reading of each of its sensors. One that is null is unknown.
        #[cfg_attr(feature = "openapi", schema(value_type = Option<BTreeMap<String, Option<f64>>>))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub sensors: Option<Readings>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub remedies: Vec<RemedyRun>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub disk_hog: Option<DiskHog>,
    }

    /// What has changed among a taker's files. After `holding`, it lists all of them again.
    pub struct FileReport {
        /// The first 16 digits of the hashes of files that have entered its cache, and of those that have left it.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub cached: Vec<String>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub evicted: Vec<String>,
        /// Files in its store. The server answers with those that it may remove.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub kept: Vec<KeptFile>,
        /// Files that it was told to send, and has uploaded.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub sent: Vec<KeptFile>,
        /// Files that it was told to send, and cannot.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub missing: Vec<KeptFile>,
        /// It is about to leave, and wants to be told to send all that is still needed.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        pub is_saving: bool,
    }

    /// An output in a site's store.
    #[derive(Eq, PartialOrd, Ord)]
    pub struct KeptFile {
        pub hash: String,
        /// The lease of the attempt that made it.
        pub lease: String,
    }

    pub struct FileOrders {
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub send: Vec<KeptFile>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub remove: Vec<KeptFile>,
        /// The answer to `is_saving`, once the server has all that is needed.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        pub is_saved: bool,
    }

    /// Lets a job's files stay in the site's store, if it succeeds.
    pub struct Keeping {
        /// The most bytes. Further files are uploaded.
        pub room: u64,
/// The most that the store may hold, with what other jobs put there meanwhile.
pub limit: u64,
        /// Paths or patterns of files that the server reads itself.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub except: Vec<String>,
    }

    pub struct Pending {
        pub reason: String,
        /// The jobs that wait for this reason. If there are none, `reason` is a sentence about the taker's pilots.
        pub leases: Vec<String>,
    }

    pub struct Started {
        pub lease: String,
        pub site_job_id: String,
        /// The job has only entered a batch system's queue, and is not running yet.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        pub queued: bool,
    }

    pub struct Finished {
        pub lease: String,
        pub result: JobResult,
    }

    /// A consistent snapshot of a running job's restart files.
    pub struct Checkpoint {
        pub files: BTreeMap<String, Content>,
        /// Roughly how many times this attempt has written the files. It shows which replica has made more progress.
        pub writes: u64,
        /// How long it took to save them.
        pub seconds: Option<f64>,
    }

    /// Acknowledges an exchange, with one entry for each of its takers.
    pub struct ExchangeReply {
        pub takers: Vec<Orders>,
        /// How long leases stay valid after a taker's last exchange.
        pub lease_seconds: f64,
    }

    pub struct Orders {
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub jobs: Vec<Assignment>,
        /// Leases that are no longer valid. The taker must kill their jobs.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub end: Vec<String>,
        /// Leases of running jobs whose live output somebody wants to see.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub follow: Vec<String>,
        /// Leases of jobs that the taker must give back, unless they have started.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub recall: Vec<String>,
        /// Shared folders that the taker must look for. It answers in the `folders` of its offer.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub folders: Vec<FolderQuestion>,
        /// What the taker's operator should know, such as that another site's service conflicts with one of theirs.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub notices: Vec<String>,
        /// The NEW jobs that fit the taker's offer. Sent whenever they have changed.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub demand: Option<Vec<Demand>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub stop: Option<Stop>,
        #[serde(skip_serializing_if = "crate::spec::is_default")]
        pub files: FileOrders,
        /// The names of remedies in its own site file, which it is asked to run.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub remedies: Vec<String>,
        /// The report was ignored. Send it again with `offer` and `holding`.
        pub resync: bool,
    }

    /// Asks a taker whether this owner's jobs would find the folder with this fingerprint at this path.
    pub struct FolderQuestion {
        pub owner: String,
        pub path: String,
        pub fingerprint: String,
    }

    /// Asks which takers see all of these folders.
    pub struct FolderCheck {
        /// Each path with its fingerprint.
        pub folders: BTreeMap<String, String>,
    }

    pub struct FolderSightings {
        /// The names of the takers that have proved that they see the folders.
        pub takers: Vec<String>,
        /// How many takers have yet to answer.
        pub pending: u64,
    }

    /// NEW jobs of one batch that have the same requirements.
    pub struct Demand {
        pub batch: u64,
        pub name: Option<String>,
        pub owner: String,
        pub jobs: u64,
        /// What each job needs on each of its nodes, or with `per_share` so many jobs together.
        pub resources: Resources,
        /// Set if several jobs share a core or a GPU.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub per_share: Option<u64>,
        /// The most jobs that a node's named resources allow.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub per_node: Option<u64>,
        /// The nodes for each job, or zero if the jobs are not parallel.
        pub nodes: u64,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        pub at_most_once: bool,
        pub tags: Vec<String>,
        pub time_seconds: Option<f64>,
        /// The mean run time that is expected of these jobs.
        pub mean_seconds: Option<f64>,
        /// A time that even the longest of these jobs is not expected to exceed.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub longest_seconds: Option<f64>,
    }

    pub struct Assignment {
        pub lease: String,
        pub id: String,
        pub index: u64,
        pub attempt: u32,
        pub owner: String,
        pub spec: JobSpec,
        /// The positions of the GPUs that the server has booked for it.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub gpus: Vec<u32>,
        /// A time that the job is not expected to exceed, if similar jobs have run.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub expected_seconds: Option<f64>,
        /// For a job with a range of processes, its expected run time with each number that similar jobs have had.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub widths: Vec<Width>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub keep: Option<Keeping>,
        /// An earlier attempt may have left effects, so the job's `undo` must run before its program.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        pub must_undo: bool,
    }

    pub struct Width {
        pub processes: u64,
        pub seconds: f64,
    }

    pub struct TakerInfo {
        pub name: String,
        /// The user that the taker is authenticated as.
        pub user: String,
        /// The taker that submitted this one as a pilot, or whose relay this one uses.
        pub parent: Option<String>,
        /// `direct` or `pilot`, if it uses a batch system.
        pub mode: Option<String>,
        pub state: TakerState,
        /// Why it is set aside, or starts no jobs.
        pub reason: Option<String>,
        /// Why its pilots and jobs wait in its batch system.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub pending: Option<String>,
        /// How much longer the server keeps the taker set aside.
        pub aside_seconds: Option<f64>,
        pub host: String,
        pub resources: Resources,
        /// Jobs that it holds.
        pub jobs: u64,
        pub running: u64,
        /// Jobs that the taker has finished since it started, or since the server started if that was later.
        pub done: u64,
        pub silent_seconds: f64,
        pub applications: Vec<String>,
        pub tags: Vec<String>,
        /// All that jobs can book there, and what the caller's jobs have booked. Memory and disk are in bytes.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub bookings: Vec<ResourceUse>,
        /// The memory of each GPU in bytes, or zero if that is unknown.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub gpu_sizes: Vec<u64>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub runtimes: Vec<String>,
        pub link: crate::spec::Link,
        /// The bytes of the caller's outputs that are kept at its site.
        pub kept_bytes: u64,
        /// The latest reading of each sensor. One that is null is unknown.
        #[cfg_attr(feature = "openapi", schema(value_type = BTreeMap<String, Option<f64>>))]
        pub sensors: Readings,
    }

    /// How much there is of a resource, and how much of that running jobs have.
    pub struct ResourceUse {
        pub name: String,
        pub amount: f64,
        pub used: f64,
    }

    /// The counts that hold for the whole space.
    pub struct LimitList {
        pub limits: Vec<ResourceUse>,
    }

    pub struct NewLimit {
        /// Required.
        pub amount: Option<Amount>,
    }

    pub struct TakerList {
        pub takers: Vec<TakerInfo>,
    }
}
