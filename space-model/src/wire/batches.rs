use super::message;
use crate::job::JobInfo;
use crate::spec::{JobSpec, Page, is_default};
use crate::workflow::{Edge, Node};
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
        /// Of the jobs that did not succeed, those that do not count against their workflow.
        #[serde(skip_serializing_if = "is_default")]
        pub handled: u64,
        /// How many steps it has, if it is a workflow.
        #[serde(skip_serializing_if = "is_default")]
        pub steps: u64,
        pub name: Option<String>,
        pub owner: String,
        #[cfg_attr(feature = "openapi", schema(value_type = String, format = DateTime))]
        pub created: Timestamp,
        /// Why none of its jobs runs or can start, if that is so.
        pub blocked: Option<String>,
        /// In how long its last job is expected to end, and the standard deviation of that.
        pub finish_seconds: Option<f64>,
        pub finish_spread_seconds: Option<f64>,
        /// What the whole batch's attempts have cost that are over.
        pub cost: f64,
        #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, format = DateTime))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub deadline: Option<Timestamp>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub probability: Option<f64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub budget: Option<f64>,
        /// Why its deadline or its budget is not expected to hold, if that is so.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub out_of_reach: Option<String>,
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
        /// Once this many jobs have failed, the others end SKIPPED.
        pub max_fails: Option<u64>,
        /// The URL that is sent its status once all its jobs are DONE.
        #[serde(skip_serializing_if = "is_default")]
        pub webhook: Option<String>,
        /// IDs that all its jobs wait for, each perhaps with :failure, :always or an exception.
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub after: Vec<Edge>,
        /// The same, where each job waits for the one in its own place.
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub after_each: Vec<Edge>,
        /// The number of pages in the parts before this one.
        pub first_page: u64,
        pub pages: Vec<Page>,
        pub last: bool,
    }

    /// How far a step of a workflow has come.
    pub struct StepStatus {
        pub name: String,
        /// Its jobs, if it has any.
        pub id: Option<String>,
        pub jobs: u64,
        pub waiting: u64,
        pub new: u64,
        pub submitted: u64,
        pub succeeded: u64,
        pub failed: u64,
        pub cancelled: u64,
        pub skipped: u64,
        /// Its one job stands for those that it will fan out into.
        pub fans_out: bool,
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub after: Vec<Edge>,
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub after_each: Vec<Edge>,
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub first_of: Vec<Edge>,
        /// The step that has come first, or failed last.
        pub stands_for: Option<String>,
    }

    /// A batch that is no workflow has one step.
    pub struct StepList {
        pub steps: Vec<StepStatus>,
        /// The jobs of other batches that it waits for.
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub after: Vec<Edge>,
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub after_each: Vec<Edge>,
        /// The `after` for the next page, if there is one.
        pub next: Option<u64>,
    }

    pub struct JobList {
        pub jobs: Vec<JobInfo>,
        /// The `after` for the next page, if there is one.
        pub next: Option<String>,
    }

    /// Finished jobs of a batch.
    pub struct Results {
        pub jobs: Vec<JobInfo>,
        /// For each job, the `after` that continues behind it.
        pub cursors: Vec<u64>,
        /// The `after` that continues behind this page.
        pub cursor: u64,
        /// The batch is done, and no result follows these.
        pub complete: bool,
        /// When the batch was created. After a restore, its number can belong to another batch.
        #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, format = DateTime))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub created: Option<Timestamp>,
    }

    /// Asks for the FAILED and SKIPPED jobs to run again, with all their retries.
    #[serde(deny_unknown_fields)]
    pub struct Rerun {
        /// What to replace in their descriptions. Inputs replace those of the same name.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub changes: Option<JobSpec>,
        /// The CANCELLED ones too.
        pub cancelled: bool,
        /// They do not start from their checkpoints.
        pub fresh: bool,
        /// The batch's new limit on failed jobs.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_fails: Option<u64>,
    }

    /// How many jobs a request changed.
    pub struct Changed {
        pub changed: u64,
    }

    /// Why jobs wait.
    pub struct Why {
        pub groups: Vec<WaitingGroup>,
    }

    /// Jobs that wait for the same reason.
    pub struct WaitingGroup {
        pub jobs: u64,
        /// The first of them.
        pub first: String,
        /// Whether they will start with nobody's help.
        pub fits: bool,
        pub reason: String,
        /// In how long the first is expected to start.
        pub start_seconds: Option<f64>,
    }

    /// What one user's attempts at one site have used.
    pub struct SiteUsage {
        pub user: String,
        /// The taker, or for a pilot the taker that submitted it.
        pub site: String,
        pub attempts: u64,
        /// Those that failed or were lost.
        pub failures: u64,
        pub core_hours: f64,
        pub cost: f64,
    }

    pub struct UsageReport {
        pub usage: Vec<SiteUsage>,
    }
}

impl BatchStatus {
    pub fn is_done(&self) -> bool {
        self.done == self.jobs
    }

    /// Such as `9 jobs: 7 succeeded, 2 queued`.
    pub fn summary(&self) -> String {
        let counts = [
            (self.succeeded, "succeeded"),
            (self.failed, "failed"),
            (self.cancelled, "cancelled"),
            (self.skipped, "skipped"),
            (self.submitted, "with takers"),
            (self.new + self.waiting, "queued"),
        ];
        let counts: Vec<String> = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{count} {what}"))
            .collect();
        format!(
            "{} job{}{}{}{}",
            self.jobs,
            if self.jobs == 1 { "" } else { "s" },
            if counts.is_empty() { "" } else { ": " },
            counts.join(", "),
            if self.handled > 0 && self.is_success() { ", as the workflow allows" } else { "" }
        )
    }

    /// Whether every job has succeeded, or in a workflow was made up for or not needed.
    pub fn is_success(&self) -> bool {
        self.succeeded + self.handled == self.jobs
    }
}

impl StepStatus {
    #[doc(hidden)]
    pub fn with_edges_of(self, node: &Node) -> Self {
        let (after, after_each, first_of) =
            (node.after.clone(), node.after_each.clone(), node.first_of.clone());
        Self { after, after_each, first_of, ..self }
    }
}
