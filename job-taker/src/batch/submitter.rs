//! Sets the environment and the account for the batch system's commands.

use crate::os::account::Account;
use crate::os::gpus;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use tokio::process::Command;

/// Prefixes of the taker's variables that are kept when it submits as a mapped account.
const KEPT: [&str; 6] = ["PATH", "LANG", "SLURM_CONF", "SGE_", "PBS_", "LSF_"];
/// Variables from a user's profile that would hide our batch jobs, exempt them from cancelling, make arrays, or block `sbatch`.
const DROPPED: [&str; 19] = [
    "PBS_QSTAT_EXECONLY",
    "SBATCH_ARRAY_INX",
    "SBATCH_CLUSTERS",
    "SBATCH_ERROR",
    "SBATCH_WAIT",
    "SCANCEL_ACCOUNT",
    "SCANCEL_INTERACTIVE",
    "SCANCEL_NAME",
    "SCANCEL_PARTITION",
    "SCANCEL_QOS",
    "SCANCEL_STATE",
    "SCANCEL_WCKEY",
    "SLURM_TIME_FORMAT",
    "SINFO_PARTITION",
    "SQUEUE_ACCOUNT",
    "SQUEUE_LICENSES",
    "SQUEUE_NAMES",
    "SQUEUE_PARTITION",
    "SQUEUE_QOS",
];
/// Prefixes of the variables that describe an allocation, and the exceptions that are settings.
const OF_ALLOCATION: [&str; 6] = ["SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_", "TMPDIR"];
const SETTINGS: [&str; 4] = ["SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE"];

fn starts_with_any(name: &OsString, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.as_bytes().starts_with(start.as_bytes()))
}

/// Removes harmful variables. `sbatch` passes all on, so a batch job would mistake the taker's allocation for its own.
pub fn clean(command: &mut Command) {
    let is_in_allocation = std::env::var_os("SLURM_JOB_ID").is_some();
    let stale = std::env::vars_os().map(|(name, _)| name).filter(|name| {
        is_in_allocation && starts_with_any(name, &OF_ALLOCATION) && !starts_with_any(name, &SETTINGS)
    });
    let named = DROPPED.into_iter().chain(gpus::VARIABLES.map(|(name, _)| name)).map(OsString::from);
    stale.chain(named).for_each(|name| _ = command.env_remove(name));
}

/// Sets a command to run in `folder`, and as `account` if there is one.
pub fn place(command: &mut Command, folder: &Path, account: Option<&Account>) -> std::io::Result<()> {
    let Some(account) = account else {
        command.current_dir(folder).env("PWD", folder);
        return Ok(());
    };
    let kept = std::env::vars_os().filter(|(name, _)| starts_with_any(name, &KEPT));
    command.env_clear().envs(kept).envs(account.env()).env("PWD", folder);
    account.run_in(folder, command)
}
