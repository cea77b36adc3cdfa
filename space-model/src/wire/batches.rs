use super::message;
use crate::job::JobInfo;
use crate::spec::Page;
use jiff::Timestamp;

message! {
    /// How far a batch has come.
    pub struct BatchStatus {
        pub batch: u64,
        pub jobs: u64,
        pub waiting: u64,
        pub new: u64,
        pub submitted: u64,
        /// Those of the submitted that have started.
        pub running: u64,
        pub done: u64,
        pub succeeded: u64,
        pub failed: u64,
        pub cancelled: u64,
        pub skipped: u64,
        pub name: Option<String>,
        pub owner: String,
        #[cfg_attr(feature = "openapi", schema(value_type = String, format = DateTime))]
        pub created: Timestamp,
        /// Why none of its jobs runs or can start, if that is so.
        pub blocked: Option<String>,
        /// What the server could not honour in a submission.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub warnings: Vec<String>,
    }

    pub struct BatchList {
        pub batches: Vec<BatchStatus>,
        /// The `after` for the next page, if there is one.
        pub next: Option<u64>,
    }

    /// The next pages of a batch. Nothing of the batch shows until its last part has arrived.
    pub struct Part {
        /// What the reply to the first part gave.
        pub batch: Option<u64>,
        /// Under a key that is in use, the pages must be the same as before.
        pub key: Option<String>,
        pub name: Option<String>,
        pub priority: i16,
        /// The number of pages in the parts before this one.
        pub first_page: u64,
        pub pages: Vec<Page>,
        pub last: bool,
    }

    pub struct JobList {
        pub jobs: Vec<JobInfo>,
        /// The `after` for the next page, if there is one.
        pub next: Option<String>,
    }

    /// Finished jobs of a batch.
    pub struct Results {
        pub jobs: Vec<JobInfo>,
        /// The `after` that continues behind these jobs. Each job moves it on by one.
        pub cursor: u64,
        /// The batch is done, and no result follows these.
        pub complete: bool,
    }

    /// How many jobs a request changed.
    pub struct Changed {
        pub changed: u64,
    }

    /// Why jobs wait.
    pub struct Why {
        pub groups: Vec<WaitingGroup>,
    }

    /// Waiting jobs with the same needs.
    pub struct WaitingGroup {
        pub jobs: u64,
        /// The first of them.
        pub first: String,
        /// Whether some taker could run them once it has room.
        pub fits: bool,
        pub reason: String,
    }
}

impl BatchStatus {
    pub fn is_done(&self) -> bool {
        self.done == self.jobs
    }
}
