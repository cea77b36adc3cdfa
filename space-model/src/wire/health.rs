//! Messages on the health of sites, and on what a goal would take: sensors, remedies, incidents and quotes.

use super::message;
use crate::spec::{Goal, JobSpec};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What an incident is put down to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[cfg_attr(not(feature = "programs"), non_exhaustive)]
pub enum IncidentCause {
    Node,
    Site,
    /// The inputs or values of some jobs.
    Input,
    Program,
    /// Something that many nodes use, such as a file server.
    Outage,
    /// A job was about to fill its taker's disk.
    Disk,
    /// A site has run one of its remedies.
    Remedy,
    /// A cause that only a later version knows.
    #[default]
    #[serde(other)]
    Other,
}

message! {
    /// Failures that belong together, or the runs of a remedy.
    pub struct Incident {
        pub id: u64,
        pub cause: IncidentCause,
        /// The node, site, input, program or remedy.
        pub subject: String,
        /// The owner of the jobs. For a remedy, the taker's user.
        pub user: String,
        #[cfg_attr(feature = "openapi", schema(value_type = String, format = DateTime))]
        pub began: Timestamp,
        #[cfg_attr(feature = "openapi", schema(value_type = String, format = DateTime))]
        pub latest: Timestamp,
        /// Takers are still set aside for it, or jobs held back.
        pub open: bool,
        /// The failed attempts, or the runs of a remedy.
        pub count: u64,
        /// The first few batches and takers that it concerns, and its first job.
        pub batches: Vec<u64>,
        pub takers: Vec<String>,
        pub job: Option<String>,
        /// What the first failure said.
        pub error: Option<String>,
        /// A reading that sets the taker apart from the others, or the condition of a remedy.
        pub condition: Option<String>,
        /// What was done, and how that went.
        pub action: String,
    }

    pub struct RemedyRequest {
        pub name: String,
    }

    pub struct IncidentList {
        pub incidents: Vec<Incident>,
    }

    /// A remedy that has run at a taker.
    pub struct RemedyRun {
        /// It rises with each run, so that a repeated report counts once.
        pub number: u64,
        pub name: String,
        /// Its condition and the readings in that. None if it ran on request.
        pub condition: Option<String>,
        /// What its command said, if that failed.
        pub error: Option<String>,
        pub action: String,
    }

    /// The running job that takes most of a disk which is about to be full.
    pub struct DiskHog {
        pub lease: String,
        pub bytes: u64,
/// What is left of the disk.
pub free: u64,
    }

    /// A taker's earlier readings. The older they are, the sparser.
    pub struct SensorHistory {
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        pub times: Vec<Timestamp>,
        /// For each sensor, its reading at each time.
        pub sensors: BTreeMap<String, Vec<Option<f64>>>,
    }

    /// Jobs that are alike. The first one's description stands for all.
    pub struct JobGroup {
        pub spec: JobSpec,
        pub jobs: u64,
/// The task type under which the server learns their run times.
pub task: String,
        /// How long one takes, for the case that the server has seen no such job.
        pub estimate_seconds: Option<f64>,
    }

    /// Asks for the ways to run these groups, one after another.
    pub struct QuoteRequest {
        pub groups: Vec<JobGroup>,
        pub goal: Goal,
        pub max_running: Option<u64>,
    }

    /// One way to run a batch.
    pub struct Quote {
        /// Where it falls short of the goal: any of `later`, `dearer` and `less sure`.
        pub shortfalls: Vec<String>,
        /// All jobs have succeeded after this time, with this probability.
        pub finish_seconds: f64,
        pub probability: f64,
        /// What it is expected to cost, and a budget that is enough.
        pub cost: f64,
        pub budget: f64,
        /// The first few sites that it uses.
        pub sites: Vec<String>,
        pub retries: u32,
        pub replicas: u32,
        pub checkpoint_seconds: Option<f64>,
    }

    pub struct QuoteList {
        pub quotes: Vec<Quote>,
    }
}
