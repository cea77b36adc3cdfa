//! The one request that takers make. `docs/rest.md` describes the protocol.

use super::message;
use crate::job::{Content, JobResult};
use crate::spec::{JobSpec, Offer, Resources};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "kebab-case")]
#[cfg_attr(not(feature = "programs"), non_exhaustive)]
pub enum TakerState {
    #[default]
    Working,
    /// It finishes what it has and takes no more.
    Draining,
    /// This is its last message, and whatever it still holds goes back.
    Leaving,
    /// It gets no work for now, at its own request or because it fails what others run well.
    SetAside,
    /// Its next message is overdue. Only the server says this.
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

/// The upload that holds what a running job has written to `stream` so far.
pub fn live_upload(lease: &str, stream: &str) -> String {
    format!("{lease}.{stream}")
}

message! {
    pub struct Exchange {
        pub takers: Vec<Report>,
        /// How long to hold the reply while there is nothing to say.
        pub wait_seconds: f64,
    }

    /// One taker's news. Sending it keeps all of that taker's leases alive.
    pub struct Report {
        pub name: String,
        /// New at each start of the taker.
        pub incarnation: String,
        /// Rises with each exchange. One that arrives after a higher one is ignored.
        pub number: u64,
        pub state: TakerState,
        /// Why it has set itself aside, or what keeps it from starting the jobs that it would take.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub reason: Option<String>,
        /// What its batch system says of the batch jobs that wait. Each report has all of it.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub pending: Vec<Pending>,
        /// Incarnations that it knows to be dead, and whose results it has taken over. Sent with `holding`.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub predecessors: Vec<String>,
        /// Sent with `holding`, and when it changes.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub offer: Option<Offer>,
        /// Every lease that the taker has. Sent first, and after any exchange that failed.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub holding: Option<Vec<String>>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub started: Vec<Started>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub finished: Vec<Finished>,
        /// Leases of jobs that it will not finish.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub returned: Vec<String>,
    }

    pub struct Pending {
        pub reason: String,
        /// The jobs that wait for this reason. Without any, it is a sentence about pilots.
        pub leases: Vec<String>,
    }

    pub struct Started {
        pub lease: String,
        pub site_job_id: String,
        /// It has only entered a batch system's queue.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        pub queued: bool,
    }

    pub struct Finished {
        pub lease: String,
        pub result: JobResult,
    }

    /// A running job's restart files, all of one moment.
    pub struct Checkpoint {
        pub files: BTreeMap<String, Content>,
        /// About how often this attempt had written them by then. It tells which replica has come further.
        pub writes: u64,
    }

    /// Acknowledges an exchange, with one entry for each of its takers.
    pub struct ExchangeReply {
        pub takers: Vec<Orders>,
        /// How long leases outlive a taker's last exchange.
        pub lease_seconds: f64,
    }

    pub struct Orders {
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub jobs: Vec<Assignment>,
        /// Leases that are no longer current. Their jobs are to be ended.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub end: Vec<String>,
        /// Leases whose output somebody wants to see while their jobs run.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub follow: Vec<String>,
        /// Leases of jobs that are to be returned, unless they have started.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub recall: Vec<String>,
        /// Folders to look for. The answers go into its offer.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub folders: Vec<FolderQuestion>,
        /// The NEW jobs that fit its offer, whenever they have changed.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub demand: Option<Vec<Demand>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub stop: Option<Stop>,
        /// The report was ignored. Send it again with `offer` and `holding`.
        pub resync: bool,
    }

    /// Whether jobs of this owner would find the folder with this fingerprint at this path.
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
        /// The names of those that have proved it.
        pub takers: Vec<String>,
        /// How many have yet to answer.
        pub pending: u64,
    }

    /// NEW jobs of one batch that need the same.
    pub struct Demand {
        pub batch: u64,
        pub name: Option<String>,
        pub owner: String,
        pub jobs: u64,
        /// For each job, on each of its nodes.
        pub resources: Resources,
        /// Zero unless they are parallel.
        pub nodes: u64,
        pub tags: Vec<String>,
        pub time_seconds: Option<f64>,
        /// How long the batch's jobs have taken.
        pub mean_seconds: Option<f64>,
    }

    pub struct Assignment {
        pub lease: String,
        pub id: String,
        pub index: u64,
        pub attempt: u32,
        pub owner: String,
        pub spec: JobSpec,
    }

    pub struct TakerInfo {
        pub name: String,
        /// The user that it has signed in as.
        pub user: String,
        /// The taker that submitted it as a pilot, or whose relay it uses.
        pub parent: Option<String>,
        /// `direct` or `pilot`, if it uses a batch system.
        pub mode: Option<String>,
        pub state: TakerState,
        /// Why it is set aside, or starts no jobs.
        pub reason: Option<String>,
        /// Why its pilots and jobs wait in its batch system.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub pending: Option<String>,
        /// How much longer the server keeps it aside.
        pub aside_seconds: Option<f64>,
        pub host: String,
        pub resources: Resources,
        /// Jobs that it holds.
        pub jobs: u64,
        pub running: u64,
        /// Jobs that it has finished since it, or the server, started.
        pub done: u64,
        pub silent_seconds: f64,
        pub applications: Vec<String>,
        pub tags: Vec<String>,
    }

    pub struct TakerList {
        pub takers: Vec<TakerInfo>,
    }
}
