//! Messages for a space's event history and trend, and for a batch's failures and timeline.

use super::message;
use crate::job::{Cause, JobInfo, Outcome};
use crate::spec::is_default;
use jiff::Timestamp;

message! {
    /// An entry of a space's history.
    pub struct HistoryEvent {
        /// Pass this as `after` to resume after this event.
        pub id: u64,
        #[cfg_attr(feature = "openapi", schema(value_type = String, format = DateTime))]
        pub time: Timestamp,
        /// Such as `batch-submitted`, `job-done` or `taker-lost`. Later versions may add kinds.
        pub kind: String,
        #[serde(skip_serializing_if = "is_default")]
        pub owner: Option<String>,
        #[serde(skip_serializing_if = "is_default")]
        pub batch: Option<u64>,
        /// The job, or the first of several.
        #[serde(skip_serializing_if = "is_default")]
        pub job: Option<String>,
        /// The number of jobs that the event is about, if it is not about a single job.
        #[serde(skip_serializing_if = "is_default")]
        pub jobs: Option<u64>,
        #[serde(skip_serializing_if = "is_default")]
        pub outcome: Option<Outcome>,
        #[serde(skip_serializing_if = "is_default")]
        pub taker: Option<String>,
        #[serde(skip_serializing_if = "is_default")]
        pub attempt: Option<u32>,
        /// A name or a reason.
        #[serde(skip_serializing_if = "is_default")]
        pub detail: Option<String>,
    }

    pub struct History {
        pub events: Vec<HistoryEvent>,
        /// The `after` that resumes after this page. A page may be empty even though more events follow.
        pub cursor: u64,
        /// No later event has happened yet. With `latest`, false means that the search stopped before it had
        /// gone back far enough.
        pub complete: bool,
        /// Some events after the given `after` are no longer kept.
        pub missed: bool,
    }

    /// The job counts at the end of one time interval. They stay the same until the next point.
    pub struct TrendPoint {
        /// The interval's start, in seconds since 1970.
        pub unix_seconds: i64,
        pub waiting: u64,
        pub new: u64,
        pub submitted: u64,
        pub succeeded: u64,
        pub failed: u64,
        /// Cancelled or skipped.
        pub dropped: u64,
        /// The attempts that have run and ended so far.
        pub attempts: u64,
    }

    pub struct Trend {
        pub step_seconds: u64,
        /// The first point is from before the requested time, and the last has the current counts.
        pub points: Vec<TrendPoint>,
    }

    /// Jobs that have failed in the same way.
    pub struct FailureGroup {
        pub jobs: u64,
        /// The common reason, with `…` where the jobs' reasons differ.
        pub reason: String,
        pub cause: Option<Cause>,
        pub first: Option<JobInfo>,
        /// The IDs of the first few jobs.
        pub examples: Vec<String>,
        /// The takers on which the jobs failed, with the highest count first.
        pub takers: Vec<TakerCount>,
    }

    pub struct TakerCount {
        /// The taker's name. The entry without a name sums up all other takers.
        pub taker: Option<String>,
        pub jobs: u64,
    }

    pub struct Failures {
        /// The largest group comes first.
        pub groups: Vec<FailureGroup>,
    }

    /// A batch's progress over time. Each list of numbers has one entry for each interval of `step_seconds`, from `start` on.
    pub struct Timeline {
        #[cfg_attr(feature = "openapi", schema(value_type = String, format = DateTime))]
        pub start: Timestamp,
        pub step_seconds: f64,
        /// The time from `start` to the latest event.
        pub seconds: f64,
        /// How many jobs had succeeded by the end of each interval. `failed` and `dropped` count likewise.
        pub succeeded: Vec<u64>,
        pub failed: Vec<u64>,
        /// Cancelled or skipped.
        pub dropped: Vec<u64>,
        pub sites: Vec<SiteTimeline>,
        /// Every attempt, or none if there are too many.
        pub attempts: Option<Vec<AttemptSpan>>,
        pub run_times: Vec<RunTimes>,
    }

    /// The attempts on one taker, or on all pilots of one taker.
    pub struct SiteTimeline {
        /// The site's name. The entry without a name sums up all other sites.
        pub name: Option<String>,
        /// The attempts that have ended.
        pub attempts: u64,
        pub failures: u64,
        /// The mean run time of the attempts that succeeded.
        pub mean_seconds: Option<f64>,
        /// For each interval, the average number of running attempts.
        pub running: Vec<f32>,
        /// For each interval, the number of attempts that failed in it.
        pub failing: Vec<u32>,
    }

    pub struct AttemptSpan {
        pub job: String,
        pub attempt: u32,
        /// An index into the timeline's `sites`.
        pub site: u32,
        pub from_seconds: f64,
        pub to_seconds: f64,
        pub cause: Option<Cause>,
        pub under_way: bool,
    }

    /// One bucket of a histogram of run times.
    pub struct RunTimes {
        pub from_seconds: f64,
        pub to_seconds: f64,
        pub succeeded: u64,
        pub failed: u64,
    }
}
