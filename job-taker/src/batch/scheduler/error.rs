//! Classifies a batch system's error messages, and its reasons why a job waits.

use crate::Error;
use crate::os::tool::ToolError;
use std::io;

/// Slurm prints this for every account or QOS limit, after a line with the limit's name.
const POLICY: &str = "(job submit limit, user's size and/or time limits)";

/// Why a call to the batch system, or a batch job, has failed.
#[derive(Debug, thiserror::Error)]
pub enum BatchError {
    /// The account has as many jobs as it may, or the queue is closed for now. A later submission may pass.
    #[error("{0}")]
    QueueFull(String),
    /// The batch system did not answer, and may have taken the job all the same.
    #[error("{0}")]
    Unreachable(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The batch job ended early, or an answer cannot be read.
    #[error("{0}")]
    Failed(String),
    /// The batch job's folder cannot be used, which says nothing about the request.
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Server(#[from] space_client::Error),
}

/// The batch system will not run a request as it is.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub violation: Violation,
    message: String,
}

/// What a request seems to have been refused for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Violation {
    /// It has asked for too much, or the message does not say.
    Size,
    Time,
    /// It has asked for too little.
    Minimum,
}

impl From<&str> for Refusal {
    fn from(message: &str) -> Self {
        let violation = match () {
            () if message.contains("QOSMin") => Violation::Minimum,
            () if is_about_time(message) => Violation::Time,
            () => Violation::Size,
        };
        Self { violation, message: message.into() }
    }
}

impl Refusal {
    pub fn wants_more_cores(&self) -> bool {
        self.message.contains("MinCpu")
    }

    /// Slurm's `PartitionConfig` stands for any of a partition's limits.
    pub fn may_be_about_time(&self) -> bool {
        self.violation == Violation::Time || self.message.contains("PartitionConfig")
    }
}

impl BatchError {
    /// Whether this is Slurm's generic message for limits, which does not tell a full queue from a request that is too large.
    pub fn is_vague(&self) -> bool {
        let message = self.to_string();
        message.contains(POLICY) && !message.contains("Submit")
    }
}

impl From<ToolError> for BatchError {
    fn from(error: ToolError) -> Self {
        match error {
            ToolError::TimedOut { .. } => Self::Unreachable(error.to_string()),
            _ => classify(&error.to_string()),
        }
    }
}

impl From<BatchError> for Error {
    fn from(error: BatchError) -> Self {
        match error {
            BatchError::Io(error) => Self::Host(error),
            BatchError::Server(error) => Self::Server(error),
            _ => Self::Batch(error.to_string()),
        }
    }
}

/// Tells from what a command has printed whether another try may pass.
pub fn classify(message: &str) -> BatchError {
    const FULL: [&str; 11] = [
        "submissions disabled",
        "queue is not enabled",
        "partition not available",
        "maxsubmit",
        "grpsubmit",
        "submit limit",
        "jobs are allowed",
        "jobs limit",
        "would exceed",
        "maximum number of jobs",
        "maxjobcount",
    ];
    const UNREACHABLE: [&str; 13] = [
        "missing socket",
        "standby mode",
        "timed out",
        "timeout",
        "temporarily",
        "try again",
        "unable to contact",
        "cannot connect",
        "connection refused",
        "unable to send message",
        "commlib error",
        "communication",
        "zero bytes were transmitted",
    ];
    let is_limit = |word: &&str| {
        word.len() > 5 && (word.starts_with("QOS") || word.starts_with("Assoc"))
            || word.starts_with("Max") && word.contains("Per")
    };
    let limit = message.split(|c: char| !c.is_alphanumeric()).find(is_limit);
    let (is_other_limit, lowercase) =
        (limit.is_some_and(|limit| !limit.contains("Submit")), message.to_lowercase());
    match [&FULL[..], &UNREACHABLE].map(|phrases| phrases.iter().any(|phrase| lowercase.contains(phrase))) {
        [true, _] if !is_other_limit => BatchError::QueueFull(message.into()),
        [_, true] if !is_other_limit => BatchError::Unreachable(message.into()),
        _ => Refusal::from(message).into(),
    }
}

/// Whether asking for less time would help.
fn is_about_time(message: &str) -> bool {
    let message = message.replace(POLICY, "").to_lowercase();
    ["maxwall", "walltime", "timelimit", "time limit", "h_rt"].iter().any(|words| message.contains(words))
}

/// A limit on the total use of several jobs. A single large job can exceed it too.
#[derive(PartialEq)]
pub enum SharedLimit {
    OfUser,
    /// Other users' jobs count too, and cannot be seen.
    OfGroup,
}

pub fn shared_limit(reason: &str) -> Option<SharedLimit> {
    match () {
        () if reason.contains("Jobs") => None,
        () if reason.contains("PerUser") => Some(SharedLimit::OfUser),
        () => (reason.contains("PerAccount") || reason.contains("Grp")).then_some(SharedLimit::OfGroup),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::mem::discriminant;

    #[test]
    fn refusals_that_pass_are_told_from_those_that_stay() {
        let [full, unreachable, refused] = [
            BatchError::QueueFull(String::new()),
            BatchError::Unreachable(String::new()),
            Refusal::from("").into(),
        ]
        .map(|error| discriminant(&error));
        let policy = &*format!("Job violates accounting/QOS policy {POLICY}");
        for (message, refusal) in [
            (&*format!("sbatch: error: QOSMaxSubmitJobPerUserLimit; {policy}"), full),
            (&format!("sbatch: error: QOSMaxWallDurationPerJobLimit; {policy}"), refused),
            (&format!("sbatch: error: QOSMinGRES; {policy}"), refused),
            (&format!("sbatch: error: MaxGRESPerAccount; {policy}"), refused),
            (&format!("sbatch: error: MaxSubmitJobsPerAccount; {policy}"), full),
            (&format!("sbatch: error: AssocGrpSubmitJobsLimit; {policy}"), full),
            (policy, full),
            ("Batch job submission failed: Required partition not available (inactive or drain)", full),
            ("Unable to run job: job rejected: only 5 jobs are allowed per user", full),
            ("qsub: would exceed queue generic's per-user limit", full),
            ("qsub: Queue is not enabled", full),
            ("qsub: Job violates queue and/or server resource limits", refused),
            ("Batch job submission failed: System submissions disabled", full),
            ("Batch job submission failed: Unexpected missing socket error", unreachable),
            ("Socket timed out on send/recv operation", unreachable),
            ("sbatch: error: invalid partition specified: x", refused),
        ] {
            assert_eq!(discriminant(&classify(message)), refusal, "{message}");
            assert_eq!(is_about_time(message), message.contains("Wall"), "{message}");
        }
    }
}
