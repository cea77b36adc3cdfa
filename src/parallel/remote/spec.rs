//! Describes a job for a taker, so that it runs as it would here: in this folder, with this environment and shell.

use crate::failure::{ErrorContext, Result, usage};
use crate::parallel::Options;
use crate::parallel::input::Job;
use crate::parallel::shell::Shell;
use crate::parallel::units::Timeout;
use crate::results::UMASK;
use space_client::{Access, JobSpec, shared_folders};
use space_model::job::file_name::encode;
use space_model::spec::startup::{LIKE_OPENMP, THREAD_COUNTS};
use space_model::spec::{SHELL, Source};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// These travel only if they lead into the folder that takers see.
const SHARED_PATHS: [&str; 2] = ["TMPDIR", "PWD"];
/// The variable that names a job's joblog or results, by which a resumed run finds the batch of a killed one.
pub const RECORD: &str = "PARALLEL_RECORD";
const BLOCK_FILE: &str = "block";
const CARRIER: &str = "PARALLEL_SETTING_";

/// What all jobs share. The command is appended as the last argument. The token of `access` is kept out of it under any name.
pub fn common(options: &Options, shell: &Shell, access: &Access) -> Result<JobSpec> {
    let here = std::env::current_dir().within("the current folder")?;
    let Some(folder) = here.to_str() else {
        usage!("the path of this folder is not UTF-8, so it cannot be named to takers; rename it");
    };
    let mut spec = JobSpec::program(SHELL);
    // Takers set these for every job, so `env` removes those that the caller does not have.
    let unset = THREAD_COUNTS.into_iter().chain(LIKE_OPENMP).filter(|name| std::env::var_os(name).is_none());
    let mut settings: String = unset.map(|name| format!(" -u {name}")).collect();
    for (index, (name, value)) in access.inherited_variables().into_iter().enumerate() {
        let is_path = SHARED_PATHS.contains(&name.as_str());
        let is_shared = || Path::new(&value).canonicalize().is_ok_and(|path| path.starts_with(&here));
        if is_path && !is_shared() {
            continue;
        }
        if !is_path && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            spec = spec.env(name, value);
        } else {
            // Shells drop variables with such names, as Bash's functions have, and takers set the paths. Other users could
            // read an argument, so the whole setting travels in a variable with a plain name.
            spec = spec.env(format!("{CARRIER}{index}"), format!("{name}={value}"));
            settings = format!(r#" -u {CARRIER}{index}{settings} "${CARRIER}{index}""#);
        }
    }
    // The block is staged into a folder of the job's own, to keep it out of the user's. It arrives through a pipe, as it does
    // here, since some programs treat a file differently.
    let start = if options.has_blocks() { r#"cd "$0" && cat |"# } else { "exec" };
    spec = spec.args(["-c", &format!(r#"umask {:03o}; {start} env{settings} "$@""#, *UMASK), folder]);
    spec.command.cwd = (!options.has_blocks()).then(|| folder.into());
    spec.requires.shared_folders.insert(folder.into(), shared_folders::fingerprint(&here).within(folder)?);
    if let Some(record) = options.joblog.as_deref().or(options.results.as_deref().map(Path::new)) {
        spec = spec.env(RECORD, encode(here.join(record).components().collect::<PathBuf>().as_os_str()));
    }
    if let Some(Timeout::After(limit)) = options.timeout {
        spec = spec.time(limit);
    }
    if let Some(tries) = options.retries.filter(|tries| *tries > 1) {
        spec = spec.retries(tries - 1);
        (spec.recovery.retry_delay_seconds, spec.recovery.retry_growth) = (Some(0.0), Some(1.0));
    }
    Ok(spec.args([encode(shell.program.as_os_str()), "-c".into()]))
}

pub fn of_job(common: &JobSpec, job: &Job, block: Option<Source>) -> JobSpec {
    let mut spec = common
        .clone()
        .arg(encode(OsStr::from_bytes(&job.command)))
        .env("PARALLEL_SEQ", job.number.to_string());
    if let Some(block) = block {
        spec = spec.input(BLOCK_FILE, block);
        spec.command.stdin = Some(BLOCK_FILE.into());
    }
    spec
}
