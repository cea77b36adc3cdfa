//! The variables and the account with which the batch system's commands are started.

#![allow(unsafe_code)]

use crate::host::account::Account;
use crate::host::gpus;
use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use tokio::process::Command;

/// What a mapped account's submission keeps of the taker's variables.
const KEPT: [&str; 6] = ["PATH", "LANG", "SLURM_CONF", "SGE_", "PBS_", "LSF_"];
/// Defaults from a user's profile that would hide our batch jobs, spare them, multiply them or wait for them.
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
/// How the variables start that describe an allocation, and those among them that are settings.
const OF_ALLOCATION: [&str; 6] = ["SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_", "TMPDIR"];
const SETTINGS: [&str; 4] = ["SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE"];

fn starts_with_any(name: &OsString, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.as_bytes().starts_with(start.as_bytes()))
}

/// `sbatch` hands all variables on, and a batch job would take those of the taker's own allocation for its own.
pub fn clean(command: &mut Command) {
    let is_in_allocation = std::env::var_os("SLURM_JOB_ID").is_some();
    let stale = std::env::vars_os().map(|(name, _)| name).filter(|name| {
        is_in_allocation && starts_with_any(name, &OF_ALLOCATION) && !starts_with_any(name, &SETTINGS)
    });
    let named = DROPPED.into_iter().chain(gpus::VARIABLES.map(|(name, _)| name)).map(OsString::from);
    stale.chain(named).for_each(|name| _ = command.env_remove(name));
}

/// Has a command run in a folder, as the account if there is one.
pub fn place(command: &mut Command, folder: &Path, account: Option<&Account>) -> std::io::Result<()> {
    let Some(account) = account.cloned() else {
        command.current_dir(folder).env("PWD", folder);
        return Ok(());
    };
    let kept = std::env::vars_os().filter(|(name, _)| starts_with_any(name, &KEPT));
    command.env_clear().envs(kept).envs(crate::job::command::account_env(&account)).env("PWD", folder);
    // The standard library would drop the account's other groups, which the way to the folder may need.
    let (folder, take_on) = (CString::new(folder.as_os_str().as_bytes())?, account.taking_on());
    // SAFETY: between fork and exec this makes only system calls, on values that were made beforehand.
    unsafe { command.pre_exec(move || Ok(take_on().and_then(|()| rustix::process::chdir(&*folder))?)) };
    Ok(())
}
