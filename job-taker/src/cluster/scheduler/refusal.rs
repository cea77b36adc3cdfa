//! Classifies a batch system's error messages, and its reasons why a job waits.

/// Slurm prints this for every account or QOS limit, after a line with the limit's name.
const POLICY: &str = "(job submit limit, user's size and/or time limits)";

/// Why a submission has failed.
#[derive(Debug, PartialEq)]
pub enum Refusal {
    /// The account has as many jobs as it may, or the queue is closed for now.
    Full,
    /// The batch system did not answer, and may have taken the job all the same.
    Away,
    Final,
}

pub fn judge(message: &str) -> Refusal {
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
    const AWAY: [&str; 13] = [
        "missing socket",
        "standby mode",
        crate::host::tool::TIMED_OUT,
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
    let (is_other_limit, message) =
        (limit.is_some_and(|limit| !limit.contains("Submit")), message.to_lowercase());
    match [&FULL[..], &AWAY].map(|phrases| phrases.iter().any(|phrase| message.contains(phrase))) {
        _ if is_other_limit => Refusal::Final,
        [true, _] => Refusal::Full,
        [_, true] => Refusal::Away,
        _ => Refusal::Final,
    }
}

/// Whether the message is Slurm's generic one for limits, and does not name a submit limit.
pub fn is_vague(message: &str) -> bool {
    message.contains(POLICY) && !message.contains("Submit")
}

/// Whether asking for less time would help.
pub fn is_about_time(message: &str) -> bool {
    let message = message.replace(POLICY, "").to_lowercase();
    ["maxwall", "walltime", "timelimit", "time limit", "h_rt"].iter().any(|words| message.contains(words))
}

/// Whether asking for more would help.
pub fn is_minimum(message: &str) -> bool {
    message.contains("QOSMin")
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

    #[test]
    fn refusals_that_pass_are_told_from_those_that_stay() {
        let policy = &*format!("Job violates accounting/QOS policy {POLICY}");
        for (message, refusal) in [
            (&*format!("sbatch: error: QOSMaxSubmitJobPerUserLimit; {policy}"), Refusal::Full),
            (&format!("sbatch: error: QOSMaxWallDurationPerJobLimit; {policy}"), Refusal::Final),
            (&format!("sbatch: error: QOSMinGRES; {policy}"), Refusal::Final),
            (&format!("sbatch: error: MaxGRESPerAccount; {policy}"), Refusal::Final),
            (&format!("sbatch: error: MaxSubmitJobsPerAccount; {policy}"), Refusal::Full),
            (&format!("sbatch: error: AssocGrpSubmitJobsLimit; {policy}"), Refusal::Full),
            (policy, Refusal::Full),
            (
                "Batch job submission failed: Required partition not available (inactive or drain)",
                Refusal::Full,
            ),
            ("Unable to run job: job rejected: only 5 jobs are allowed per user", Refusal::Full),
            ("qsub: would exceed queue generic's per-user limit", Refusal::Full),
            ("qsub: Queue is not enabled", Refusal::Full),
            ("qsub: Job violates queue and/or server resource limits", Refusal::Final),
            ("Batch job submission failed: System submissions disabled", Refusal::Full),
            ("Batch job submission failed: Unexpected missing socket error", Refusal::Away),
            ("Socket timed out on send/recv operation", Refusal::Away),
            ("sbatch: error: invalid partition specified: x", Refusal::Final),
        ] {
            assert_eq!(judge(message), refusal, "{message}");
            assert_eq!(is_about_time(message), message.contains("Wall"), "{message}");
        }
    }
}
