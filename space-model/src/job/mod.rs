//! A job's state and result, as clients see them.

#[cfg(feature = "programs")]
pub mod archive;
pub mod file_name;
mod recovery;
mod result;
mod tuple;

pub use result::{Cause, Content, JobResult, end_of, signal_name};
pub use tuple::{Completion, JOB, NAMESPACE, Written, WrittenJob, is_job, resembles_job};

use crate::Invalid;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

/// Separates a failure's reason from the path at which the taker keeps the job's folder.
#[doc(hidden)]
pub const KEPT_AT: &str = "; its folder is kept at ";

/// In a dry run, a job that would run ends SKIPPED, with a reason that starts like this and goes on to say why.
#[doc(hidden)]
pub const WOULD_RUN: &str = "it would run: ";

macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
        #[serde(rename_all = "UPPERCASE")]
        pub enum $name {
            $($(#[$doc])* $variant,)*
        }

        impl $name {
            pub const ALL: [Self; 4] = [$(Self::$variant,)*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                Self::ALL.into_iter().find(|word| word.as_str().eq_ignore_ascii_case(text)).ok_or_else(|| {
                    Invalid(format!("\"{text}\" is no {}; use one of {}", stringify!($name), [$($word,)*].join(", ")))
                })
            }
        }
    };
}

words! {
    /// The stage of its life cycle that a job is in.
    Status {
        /// Held, blocked or between tries.
        Waiting = "WAITING",
        /// Ready for a taker.
        New = "NEW",
        /// Handed to a taker.
        Submitted = "SUBMITTED",
        /// Finished, whatever its outcome.
        Done = "DONE",
    }
}

words! {
    /// How a job that is DONE ended.
    Outcome {
        Succeeded = "SUCCEEDED",
        Failed = "FAILED",
        Cancelled = "CANCELLED",
        Skipped = "SKIPPED",
    }
}

/// One attempt by a taker to run a job.
#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Attempt {
    pub number: u32,
    pub taker: String,
    /// If the taker is a pilot, the taker that submitted that pilot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub site: Option<String>,
    /// The total number of cores on all nodes, if it is more than one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpus: Option<u64>,
    /// The job's id at the site: a process id or a batch system's job id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub site_job_id: Option<String>,
    #[cfg_attr(feature = "openapi", schema(value_type = String, format = DateTime))]
    pub taken: Timestamp,
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, format = DateTime))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended: Option<Timestamp>,
    /// Why the attempt did not succeed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// Why the attempt did not succeed, in words.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The name of the job's rule that matched how the attempt ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exception: Option<String>,
    /// The name of the rule whose alternative this attempt ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alternative: Option<String>,
    /// The number of the attempt whose checkpoint this one started from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumed_from: Option<u32>,
    /// When it last saved a checkpoint.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>, format = DateTime))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpointed: Option<Timestamp>,
    /// The last lines of its standard error, if it did not succeed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stderr_end: Option<String>,
    /// What its taker's sensors read when it failed.
    #[cfg_attr(feature = "openapi", schema(value_type = BTreeMap<String, Option<f64>>))]
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sensors: crate::spec::Readings,
}

/// Everything that is known about one job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct JobInfo {
    pub id: String,
    pub batch: u64,
    pub index: u64,
    pub status: Status,
    pub outcome: Option<Outcome>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    /// Why it did not succeed, in words.
    pub reason: Option<String>,
    pub cause: Option<Cause>,
    /// The name of the job's rule that matched how it ended.
    pub exception: Option<String>,
    pub taker: Option<String>,
    pub attempts: u32,
    /// The job did not run. Its result, times and peak memory are those of the earlier job `reused_from`.
    #[serde(default, skip_serializing_if = "crate::spec::is_default")]
    pub reused: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reused_from: Option<String>,
    pub owner: String,
    pub name: Option<String>,
    /// The workflow step that the job belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    /// The job's sweep values by name. The value of `{}` has the empty name.
    pub values: BTreeMap<String, String>,
    pub run_seconds: Option<f64>,
    pub cpu_seconds: Option<f64>,
    /// Bytes.
    pub peak_memory: Option<u64>,
    /// How many processes a job with a range of them has had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub processes: Option<u64>,
    pub stdout: Option<Content>,
    pub stderr: Option<Content>,
    pub files: BTreeMap<String, Content>,
    /// The latest attempts, oldest first.
    pub history: Vec<Attempt>,
}

impl JobInfo {
    /// A job that is still NEW and has had no attempt.
    #[doc(hidden)]
    pub fn new(batch: u64, index: u64, owner: String) -> Self {
        Self {
            id: format!("{batch}.{index}"),
            batch,
            index,
            status: Status::New,
            outcome: None,
            exit_code: None,
            signal: None,
            reason: None,
            cause: None,
            exception: None,
            taker: None,
            attempts: 0,
            reused: false,
            reused_from: None,
            owner,
            name: None,
            step: None,
            values: BTreeMap::new(),
            run_seconds: None,
            cpu_seconds: None,
            peak_memory: None,
            processes: None,
            stdout: None,
            stderr: None,
            files: BTreeMap::new(),
            history: Vec::new(),
        }
    }

    pub fn succeeded(&self) -> bool {
        self.outcome == Some(Outcome::Succeeded)
    }

    /// The contents of stdout, stderr and every file.
    #[doc(hidden)]
    pub fn contents_mut(&mut self) -> impl Iterator<Item = &mut Content> {
        self.stdout.iter_mut().chain(&mut self.stderr).chain(self.files.values_mut())
    }
}
