//! Messages for listing the jobs of many batches at once.

use super::message;
use crate::job::JobInfo;
use crate::spec::is_default;
use jiff::Timestamp;

message! {
    /// Asks about the batches that run one application. Its cost does not depend on how many others are stored.
    #[serde(deny_unknown_fields)]
    pub struct SummaryQuery {
        pub application: String,
        /// At most 1000 numeric IDs. A number that a batch has reserved stands for that batch, and unknown ones are left out.
        /// Without any, the query is about all unfinished batches and those of `finished_since`.
        pub ids: Vec<String>,
        /// Without `ids`: only the caller's own batches of this name.
        pub name: Option<String>,
        /// Without `ids`: also the batches that have finished since then.
        #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, format = DateTime))]
        pub finished_since: Option<Timestamp>,
        /// Lists only the batches.
        pub without_jobs: bool,
        /// Lists no job that is DONE.
        pub without_done_jobs: bool,
        /// The `next` of the page before.
        pub after: Option<SummaryCursor>,
    }

    /// Where a listing goes on.
    pub struct SummaryCursor {
        /// The position of a batch in the listing.
        pub position: u64,
        pub finished: Option<i64>,
        /// How many of its jobs were listed.
        pub jobs: u64,
    }

    /// A batch may come several times, with other jobs or with newer states of the same.
    pub struct Summaries {
        pub batches: Vec<BatchSummary>,
        pub next: Option<SummaryCursor>,
    }

    pub struct BatchSummary {
        pub batch: u64,
        pub owner: String,
        /// The caller is its owner.
        pub is_own: bool,
        #[cfg_attr(feature = "openapi", schema(value_type = String, format = DateTime))]
        pub created: Timestamp,
        #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, format = DateTime))]
        #[serde(skip_serializing_if = "is_default")]
        pub finished: Option<Timestamp>,
        /// Those of its first job.
        pub arguments: Vec<String>,
        /// Why none of its jobs can start. Only the first batches of a page tell it.
        #[serde(skip_serializing_if = "is_default")]
        pub blocked: Option<String>,
        pub jobs: Vec<JobSummary>,
    }

    /// One job, or consecutive jobs that have had no attempt and wait for the same reason.
    pub struct JobSummary {
        /// The indexes of the first and the last job.
        pub first: u64,
        pub last: u64,
        #[serde(skip_serializing_if = "is_default")]
        pub held: bool,
        /// They wait for other jobs.
        #[serde(skip_serializing_if = "is_default")]
        pub dependent: bool,
        /// Set if the job is DONE or has had an attempt. It has the latest attempt, and of its outputs only a short stdout.
        #[serde(skip_serializing_if = "is_default")]
        pub job: Option<JobInfo>,
        /// While it runs, since when and on which host. A taker that submits to a batch system does not tell the host.
        #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, format = DateTime))]
        #[serde(skip_serializing_if = "is_default")]
        pub started: Option<Timestamp>,
        #[serde(skip_serializing_if = "is_default")]
        pub host: Option<String>,
    }
}
