//! The shell code around a job: its own setup lines, and the site's prologue and epilogue.

use super::Backend;
use super::messages::{Ended, Launch, Update, spill_path};
use crate::os::tool;
use space_client::Stream;
use space_model::job::{Cause, JobResult, end_of};
use space_model::spec::startup::{setup_code, with_modules};
use space_model::spec::{Amount, JobSpec, SHELL};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;
use tokio::sync::mpsc;

const PROLOGUE_FAILED: &str = "the site's prologue failed";
const EPILOGUE_TIME: Duration = Duration::from_secs(300);
/// Added to a job's run number to get the run number of its epilogue.
const EPILOGUES: u64 = 1 << 60;

/// This machine's Bash.
static BASH: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    Some(PathBuf::from("/bin/bash")).filter(|path| path.exists()).or_else(|| tool::find("bash"))
});

/// The command that starts Bash, or `otherwise` if Bash is missing. With a batch system, a wrapper or an image (`is_elsewhere`), a shell
/// makes that choice where the job runs.
pub fn bash(otherwise: OsString, is_elsewhere: bool) -> Vec<OsString> {
    const CHOICE: &str = r#"for bash in /bin/bash bash; do command -v $bash >/dev/null && exec $bash "$@"; done; exec "$0" "$@""#;
    match is_elsewhere {
        true => vec![SHELL.into(), "-c".into(), CHOICE.into(), otherwise],
        false => vec![BASH.clone().map_or(otherwise, Into::into)],
    }
}

fn shell(code: &str, arguments: Vec<OsString>, is_elsewhere: bool) -> Vec<OsString> {
    let script = with_modules(code);
    [bash(SHELL.into(), is_elsewhere), ["-c", &script, "setup"].map(OsString::from).into(), arguments]
        .concat()
}

/// Wraps a command in a shell that runs the job's setup lines, if it has any, and then executes it. `built` is the folder of
/// an environment that was built for it.
pub fn with_setup(spec: &JobSpec, built: Option<&str>, command: Vec<OsString>) -> Vec<OsString> {
    match setup_code(spec, built) {
        Some(code) => shell(&code, command, spec.command.image.is_some()),
        None => command,
    }
}

/// Like [`with_setup`], but for the site's prologue. That stops at its first failing command, and cannot use the job's standard
/// input or output.
pub fn with_prologue(code: &str, command: Vec<OsString>) -> Vec<OsString> {
    let failure = format!("trap \"echo \\\"{PROLOGUE_FAILED}\\\" >&3; exit 1\" EXIT");
    let run = "set -e\nspace_prologue </dev/null >&2\nset +e\ntrap - EXIT\nexec \"$@\" 3>&-";
    shell(&format!("exec 3>&2\n{failure}\nspace_prologue() {{ :\n{code}\n}}\n{run}"), command, false)
}

/// Reports a failed prologue as the site's fault, not the job's. `stderr` is the end of the job's standard error.
pub fn blame_prologue(result: &mut JobResult, stderr: &[u8]) {
    let said = end_of(stderr).filter(|said| result.exit_code == Some(1) && said.ends_with(PROLOGUE_FAILED));
    if let Some(said) = said {
        let last = said.lines().rev().nth(1).map(|line| format!(": {line}")).unwrap_or_default();
        *result = JobResult::failure(Cause::Start, format!("{PROLOGUE_FAILED}{last}"));
    }
}

/// Builds the epilogue's launch. It uses the job's folder and account, but not the job's variables or limits.
pub fn epilogue(code: &str, job: &Launch, env: impl Iterator<Item = (OsString, OsString)>) -> Launch {
    Launch {
        run: job.run + EPILOGUES,
        cpus: Amount::ZERO,
        pin_near: None,
        patience: None,
        command: shell(code, Vec::new(), false),
        env: env.collect(),
        cwd: job.folder.clone(),
        keep_folder: true,
        temporary: None,
        streams: [None, Some("/dev/null".into()), None],
        limits: Default::default(),
        gpus: Vec::new(),
        memory: None,
        auto_memory: false,
        container: None,
        time: Some(EPILOGUE_TIME),
        call: None,
        ..job.clone()
    }
}

/// Waits for the end of an epilogue, an undo or a build. None if the spawner is gone. No result takes their output, so the files
/// of long streams are removed here.
pub async fn await_end(
    spawner: &dyn Backend,
    run: u64,
    updates: &mut mpsc::UnboundedReceiver<Update>,
) -> Option<Box<Ended>> {
    let ended = loop {
        if let Update::Ended(ended) = updates.recv().await? {
            break ended;
        }
    };
    let root = spawner.folder(run).with_file_name("");
    for (stream, is_in_file) in
        [(Stream::Stdout, ended.stdout.bytes.is_none()), (Stream::Stderr, ended.stderr.bytes.is_none())]
    {
        if is_in_file {
            tokio::fs::remove_file(spill_path(&root, run, stream.name())).await.ok();
        }
    }
    Some(ended)
}

/// Runs the epilogue. A failure is only logged, and does not change the job's result.
pub async fn run_epilogue(spawner: &dyn Backend, mut epilogue: Launch, result: &JobResult) {
    let Some(status) = result.status() else { return };
    epilogue.env.insert("SPACE_EXIT_CODE".into(), status.to_string().into());
    let (run, mut updates) = (epilogue.run, spawner.launch(epilogue));
    let Some(mut ended) = await_end(spawner, run, &mut updates).await else { return };
    ended.result.judge();
    if let Some(reason) = &ended.result.reason {
        tracing::warn!(
            said = ended.stderr.bytes.as_deref().and_then(end_of),
            "the epilogue failed: {reason}"
        );
    }
}
