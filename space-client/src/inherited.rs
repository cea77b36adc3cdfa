//! Says which of this process's variables a job on another machine may get.

use crate::Access;
use space_model::job::file_name::encode;
use space_model::slurm;

/// Credentials, and what describes this machine or process.
const PRIVATE: [&str; 8] = [
    "SLURM_JWT",
    "HOSTNAME",
    "XDG_RUNTIME_DIR",
    "SSH_AUTH_SOCK",
    "OLDPWD",
    "PARALLEL_JOBSLOT",
    "PARALLEL_PID",
    slurm::USE_REAL,
];

/// Inside a job, which the second variable shows, those with this prefix describe that job.
const ALLOCATIONS: [(&str, &str); 4] =
    [("SPACE_", "SPACE_CPUS"), ("SLURM", "SLURM_JOB_ID"), ("PBS_", "PBS_JOBID"), ("SGE_", "SGE_TASK_ID")];

impl Access {
    /// Whether a variable is one of our own credentials, or holds the token under any name.
    #[doc(hidden)]
    pub fn is_credential(&self, name: &str, value: &str) -> bool {
        Self::VARIABLES.contains(&name) || self.is_token_in(value)
    }

    #[doc(hidden)]
    pub fn inherited_variables(&self) -> Vec<(String, String)> {
        let inside: Vec<_> =
            ALLOCATIONS.iter().filter(|(_, sign)| std::env::var_os(sign).is_some()).collect();
        let is_private = |name: &str| {
            PRIVATE.contains(&name)
                || name.ends_with("_VISIBLE_DEVICES")
                || inside.iter().any(|(prefix, _)| name.starts_with(prefix))
        };
        let all = std::env::vars_os().map(|(name, value)| (encode(&name), encode(&value)));
        all.filter(|(name, value)| !is_private(name) && !self.is_credential(name, value)).collect()
    }
}
