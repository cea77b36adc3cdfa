//! Messages for submitting batches and for reading their progress, results and usage.

use super::message;
use crate::job::JobInfo;
use crate::page::Page;
use crate::spec::{JobSpec, is_default};
use crate::text::counted;
use crate::workflow::{Edge, Node};
use jiff::Timestamp;

message! {
    /// The progress of a batch.
    pub struct BatchStatus {
        pub batch: u64,
        pub jobs: u64,
        pub waiting: u64,
        pub new: u64,
        pub submitted: u64,
        /// The submitted jobs that have started.
        pub running: u64,
        pub done: u64,
        pub succeeded: u64,
        pub failed: u64,
        pub cancelled: u64,
        pub skipped: u64,
        /// The jobs that have been purged, which no other count includes.
        #[serde(skip_serializing_if = "is_default")]
        pub purged: u64,
        /// The jobs that did not succeed but do not make their workflow fail.
        #[serde(skip_serializing_if = "is_default")]
        pub handled: u64,
        /// The succeeded jobs that got an earlier job's result.
        #[serde(skip_serializing_if = "is_default")]
        pub reused: u64,
        /// How many steps it has, if it is a workflow.
        #[serde(skip_serializing_if = "is_default")]
        pub steps: u64,
        /// A step keeps its files at their sites, so a result can be replaced until the batch is done.
        #[serde(skip_serializing_if = "is_default")]
        pub keeps: bool,
        /// How often results were replaced because a lost file was made again and differed.
        #[serde(skip_serializing_if = "is_default")]
        pub replacements: u64,
        /// The batch takes more jobs, so it is not done even if all its jobs so far are.
        #[serde(skip_serializing_if = "is_default")]
        pub open: bool,
        /// For a stream that is still open: the server closes it as failed after this long without an append.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub lease_seconds: Option<f64>,
        /// The most attempts of the batch that run at once.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_running: Option<u64>,
        /// In the reply to an append, the ID of the new jobs. If jobs were asked for by a batch's name or as `last.3`, their
        /// ID in numbers.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub id: Option<String>,
        pub name: Option<String>,
        pub owner: String,
        #[cfg_attr(feature = "openapi", schema(value_type = String, format = DateTime))]
        pub created: Timestamp,
        /// If none of the batch's jobs is running or can start, the reason.
        pub blocked: Option<String>,
        /// The expected time until the last job ends. `finish_spread_seconds` is its standard deviation.
        pub finish_seconds: Option<f64>,
        pub finish_spread_seconds: Option<f64>,
        /// The total cost of the batch's finished attempts.
        pub cost: f64,
        #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, format = DateTime))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub deadline: Option<Timestamp>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub probability: Option<f64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub budget: Option<f64>,
        /// If the batch is expected to miss its deadline or exceed its budget, the reason.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub out_of_reach: Option<String>,
        /// Goals that are within reach instead.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub alternatives: Vec<super::Quote>,
        /// For a finished batch, what its jobs have asked for far beyond their use.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub advice: Option<String>,
        /// The parts of the submission that the server could not honour.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub warnings: Vec<String>,
    }

    pub struct BatchList {
        pub batches: Vec<BatchStatus>,
        /// The `after` for the next page, if there is one.
        pub next: Option<u64>,
    }

    /// One part of a batch's upload, with its next pages. The batch is invisible until its last part has arrived.
    pub struct Part {
        /// The batch's number, from the reply to the first part.
        pub batch: Option<u64>,
        /// Identifies the submission. If the key is already in use, the pages must be the same as before.
        pub key: Option<String>,
        pub name: Option<String>,
        pub priority: i16,
        /// Once this many jobs have failed, the others end SKIPPED.
        pub max_fails: Option<u64>,
        /// The most attempts of the batch that run at once, over all takers.
        #[serde(skip_serializing_if = "is_default")]
        pub max_running: Option<u64>,
        /// The batch takes more jobs until it is closed.
        #[serde(skip_serializing_if = "is_default")]
        pub open: bool,
        /// Like `open`, but the server closes the batch as failed if its owner appends nothing for `lease_seconds`.
        /// An append may have no jobs.
        #[serde(skip_serializing_if = "is_default")]
        pub stream: bool,
        /// Runs nothing. Jobs that can reuse a result get it, and the others end SKIPPED and say why they would run. Input files
        /// need not be uploaded. The batch is not listed, and is purged after an hour.
        #[serde(skip_serializing_if = "is_default")]
        pub dry_run: bool,
        /// Some inputs are copies of earlier jobs' results. A retry of the jobs that this batch comes after cannot replace those,
        /// so it is refused if it would run this batch again.
        #[serde(skip_serializing_if = "is_default")]
        pub has_result_inputs: bool,
        /// Its jobs start on hold.
        #[serde(skip_serializing_if = "is_default")]
        pub held: bool,
        /// So many numbers after the batch's own go to no other batch, so that the caller can number its jobs with them.
        #[serde(skip_serializing_if = "is_default")]
        pub reserved_numbers: u64,
        /// A URL that receives the batch's status once all its jobs are DONE.
        #[serde(skip_serializing_if = "is_default")]
        pub webhook: Option<String>,
        /// IDs that all jobs of the batch wait for. Each may end in `:failure`, `:always`, or a colon and an exception's name.
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub after: Vec<Edge>,
        /// Like `after`, but each job waits only for the job at the same position.
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub after_each: Vec<Edge>,
        /// The number of pages in the parts before this one.
        pub first_page: u64,
        pub pages: Vec<Page>,
        pub last: bool,
    }

    /// The progress of one step of a workflow.
    pub struct StepStatus {
        pub name: String,
        /// The ID of the step's jobs, if it has any.
        pub id: Option<String>,
        pub jobs: u64,
        pub waiting: u64,
        pub new: u64,
        pub submitted: u64,
        pub succeeded: u64,
        pub failed: u64,
        pub cancelled: u64,
        pub skipped: u64,
        /// The step is a sweep or a list of jobs, even if that has only one.
        #[serde(skip_serializing_if = "is_default")]
        pub sweeps: bool,
        /// The step has not fanned out yet. Until then, a single job represents its future jobs.
        pub fans_out: bool,
        /// The step keeps its files at their sites, for later steps to read.
        #[serde(skip_serializing_if = "is_default")]
        pub keeps: bool,
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub after: Vec<Edge>,
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub after_each: Vec<Edge>,
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        #[serde(skip_serializing_if = "Vec::is_empty")]
        pub first_of: Vec<Edge>,
        /// For a first-of step, the option that won. If none did, the last of its options that failed.
        pub stands_for: Option<String>,
    }

    /// The steps of a batch. A batch that is not a workflow has one step.
    pub struct StepList {
        pub steps: Vec<StepStatus>,
        /// The jobs of other batches that this batch waits for.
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
        /// For each job, the `after` that resumes the list after that job.
        pub cursors: Vec<u64>,
        /// The `after` that resumes the list after this page.
        pub cursor: u64,
        /// The batch is done, and no result follows these.
        pub complete: bool,
        /// When the batch was created. After a restore, its number can belong to another batch.
        #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, format = DateTime))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub created: Option<Timestamp>,
        /// When the space was last restored from a backup, if a cursor from before that is void.
        #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, format = DateTime))]
        #[serde(skip_serializing_if = "Option::is_none")]
        pub restored: Option<Timestamp>,
    }

    /// Runs the FAILED and SKIPPED jobs again, with their retry counts reset.
    #[serde(deny_unknown_fields)]
    pub struct Rerun {
        /// What to replace in their descriptions. Inputs replace those of the same name.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub changes: Option<JobSpec>,
        /// Also run the CANCELLED jobs again.
        pub cancelled: bool,
        /// Also run the SUCCEEDED jobs again, and the finished jobs that depend on any of these.
        #[serde(skip_serializing_if = "is_default")]
        pub succeeded: bool,
        /// Start from the beginning, and not from checkpoints.
        pub fresh: bool,
        /// The batch's new limit on failed jobs.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub max_fails: Option<u64>,
    }

    /// Closes an open batch.
    #[serde(deny_unknown_fields)]
    pub struct Close {
        /// Why the batch is incomplete. It then gets a last job that has FAILED with this reason.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub failure: Option<String>,
        /// The caller is the program that feeds this stream, and its input has ended. Without this, a stream is closed as failed.
        #[serde(skip_serializing_if = "is_default")]
        pub end_of_stream: bool,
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
        /// The ID of the first of these jobs.
        pub first: String,
        /// Whether the jobs will start without anyone's intervention.
        pub fits: bool,
        pub reason: String,
        /// The expected time until the first job starts.
        pub start_seconds: Option<f64>,
    }

    /// What one user's attempts at one site have used.
    pub struct SiteUsage {
        pub user: String,
        /// The taker, or for a pilot the taker that submitted it.
        pub site: String,
        pub attempts: u64,
        /// The attempts that failed or were lost.
        pub failures: u64,
        pub core_hours: f64,
        pub cost: f64,
    }

    pub struct UsageReport {
        pub usage: Vec<SiteUsage>,
    }
}

impl BatchStatus {
    /// Whether all jobs are DONE, and no more can come.
    pub fn is_done(&self) -> bool {
        self.done == self.jobs && !self.open
    }

    /// Such as `9 jobs: 7 succeeded, 2 queued`.
    pub fn summary(&self) -> String {
        let reused = if self.reused > 0 { format!(" ({} reused)", self.reused) } else { String::new() };
        let succeeded = format!("succeeded{reused}");
        let counts = [
            (self.succeeded, &*succeeded),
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
            "{}{}{}{}{}",
            counted(self.jobs, "job"),
            if self.open { " so far" } else { "" },
            if counts.is_empty() { "" } else { ": " },
            counts.join(", "),
            if self.handled > 0 && self.is_success() { " (as the workflow allows)" } else { "" }
        )
    }

    /// Whether every job has succeeded or, in a workflow, had its failure handled or was not needed.
    pub fn is_success(&self) -> bool {
        self.succeeded + self.handled == self.jobs && !self.open
    }
}

impl StepStatus {
    #[doc(hidden)]
    pub fn with_edges_of(self, node: &Node) -> Self {
        let (after, after_each, first_of) =
            (node.after.clone(), node.after_each.clone(), node.first_of.clone());
        Self { after, after_each, first_of, sweeps: node.sweeps, ..self }
    }
}
