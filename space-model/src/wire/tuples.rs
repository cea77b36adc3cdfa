//! Messages for tuples, watch events, index hints and spaces.

use super::message;
use crate::spec::JobSpec;
use std::collections::BTreeMap;

message! {
    /// The ids of written tuples, in the order of writing.
    pub struct Ids {
        pub ids: Vec<String>,
        /// The parts of a job's description that the server could not honour.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub warnings: Vec<String>,
    }

    /// A tuple that was read or taken.
    pub struct Tuple {
        pub id: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lease: Option<String>,
        /// How long the lease lasts without renewal.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lease_seconds: Option<f64>,
        pub xml: String,
        /// The JobID, if the tuple is a job. `command`, `inputs` and `spec` are also set only for jobs.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub job: Option<String>,
        /// The program and its arguments. Absent if the job names an application that only a site can map to a program.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub command: Option<Vec<String>>,
        /// The source of each input, by its name.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub inputs: Option<BTreeMap<String, String>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub spec: Option<JobSpec>,
    }

    pub struct Tuples {
        pub tuples: Vec<Tuple>,
    }

    /// What a search cost.
    pub struct Explanation {
        /// The paths of the indexes that were used. An empty list means a scan.
        pub indexes: Vec<String>,
        /// The tuples that were looked at.
        pub examined: u64,
    }

    /// A change in the space, as it is sent to a watcher.
    pub struct Event {
        /// Pass this as `after` to resume after this event.
        pub id: u64,
        /// `write`, `take`, `lease`, `release`, `expire`, or `change` for a job's new Status.
        pub kind: String,
        /// The tuple's id.
        pub tuple: String,
        pub xml: String,
    }

    /// Paths that searches will often use, and that the server therefore indexes.
    pub struct Hints {
        /// Paths with few distinct values, each shared by many tuples. The server reports the count for each value.
        pub partitions: Vec<String>,
        /// Paths with any number of distinct values. These indexes also serve numeric comparisons.
        pub indexes: Vec<String>,
    }

    /// A summary of a space. The counts include only what the caller may see.
    pub struct SpaceInfo {
        pub name: String,
        /// The space's users can see and change each other's jobs, tuples and files.
        pub shared: bool,
        /// The name of the space's scheduling policy.
        pub policy: String,
        /// Tuples that templates can see, jobs included.
        pub tuples: u64,
        /// Tuples that a lease hides.
        pub leased: u64,
        pub jobs: u64,
        /// Requests that are waiting.
        pub waiters: u64,
        pub partitions: Vec<HintInfo>,
        pub indexes: Vec<HintInfo>,
    }

    pub struct HintInfo {
        pub path: String,
        /// False while the index is being built.
        pub ready: bool,
        /// The number of distinct values at the path.
        pub values: u64,
        /// For a partition, the number of tuples with each of its first hundred values.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub counts: Vec<ValueCount>,
    }

    pub struct ValueCount {
        pub value: String,
        pub tuples: u64,
    }

    pub struct SpaceList {
        pub spaces: Vec<SpaceInfo>,
    }
}
