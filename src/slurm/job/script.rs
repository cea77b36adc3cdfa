//! Runs a submitted script as Slurm would. The taker starts this in place of the job's program.

use super::folder::{Allocation, JobFolder};
use super::streams::{OutputFiles, open_input};
use super::{LIMITS, processes, variables};
use crate::failure::{ErrorContext, Result, usage};
use crate::slurm::host_name;
use crate::slurm::request::{FileNames, Payload, REQUEUED, Request};
use crate::slurm::values::{Array, show_instant};
use crate::terminal::{Out, note};
use rustix::process::{Pid, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use space_client::Id;
use space_model::job::file_name::decode;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

/// How long a script that is requeued has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(10);
const GPU_VARIABLES: [&str; 4] =
    ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"];

fn allocation(request: Request, array: Option<&Array>, payload: &Payload) -> Result<Allocation> {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let Ok(Id::Job(batch, index)) = variable("SPACE_JOB_ID").parse() else {
        usage!("only a taker can run a submitted script")
    };
    let listed = |name| {
        Some(variable(name))
            .filter(|ids| !ids.is_empty() && request.gpus > 0)
            .map(|ids| (name.into(), ids.split(',').map(String::from).collect()))
    };
    Ok(Allocation {
        id: array.map_or(batch, |array| array.job_id(batch, index)),
        array: array.and_then(|array| Some((batch, array.task(index)?))),
        cpus: variable("SPACE_CPUS").parse().unwrap_or(request.cpus),
        gpus: GPU_VARIABLES.into_iter().find_map(listed),
        runner: std::process::id(),
        origin: payload.origin.clone(),
        request,
    })
}

/// Names the interpreter itself, since the temporary folder may be mounted without the right to execute.
fn command(script: &str, file: &Path) -> Command {
    let line = script.lines().next().unwrap_or_default().trim_start_matches("#!").trim();
    let (interpreter, argument) =
        line.split_once([' ', '\t']).map_or((line, None), |(first, rest)| (first, Some(rest.trim())));
    let mut command = Command::new(decode(interpreter));
    command.args(argument.map(decode)).arg(file);
    command
}

fn take_over_limits(payload: &Payload) {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(payload.umask));
    for (resource, wanted) in LIMITS.into_iter().zip(&payload.limits) {
        let maximum = getrlimit(resource).maximum;
        setrlimit(resource, Rlimit { current: wanted.iter().copied().chain(maximum).min(), maximum }).ok();
    }
}

struct Runner<'a> {
    allocation: &'a Allocation,
    folder: &'a JobFolder,
    /// The script's standard error.
    log: File,
    began: Instant,
}

impl Runner<'_> {
    fn say(&self, message: &str) {
        (&self.log).write_all(format!("slurmstepd: {message}\n").as_bytes()).ok();
    }

    fn announce_end(&self, why: &str) {
        let (id, time) = (self.allocation.id, show_instant(jiff::Timestamp::now()));
        self.say(&format!("error: *** JOB {id} ON {} CANCELLED AT {time}{why} ***", host_name()));
    }

    fn groups(&self, script: Pid) -> Vec<Pid> {
        [self.folder.task_groups(), vec![script]].concat()
    }

    async fn wait(
        &self,
        mut child: Child,
        script: Pid,
        signals: [tokio::signal::unix::Signal; 2],
    ) -> Result<ExitStatus> {
        let ([mut ending, mut requeuing], request) = (signals, &self.allocation.request);
        let end = request.minutes.map(|minutes| self.began + Duration::from_secs(60 * minutes));
        let early =
            |seconds| end.map(|end| end.checked_sub(Duration::from_secs(seconds)).unwrap_or(self.began));
        // The script needs a moment to set its traps.
        let warn_at = request
            .warning
            .and_then(|warning| early(warning.seconds))
            .map(|time| time.max(self.began + GRACE));
        let (mut warn_at, mut kill_at, mut is_announced) = (warn_at, None, false);
        let at = async |time: Option<Instant>| match time {
            Some(time) => sleep_until(time).await,
            None => std::future::pending().await,
        };
        let is_late = || early(1).is_some_and(|time| time <= Instant::now());
        let announce = || self.announce_end(if is_late() { " DUE TO TIME LIMIT" } else { "" });
        loop {
            tokio::select! {
                biased;
                // The taker sends its signals to all the job's processes.
                Some(()) = ending.recv(), if !is_announced => {
                    announce();
                    is_announced = true;
                }
                Some(()) = requeuing.recv(), if kill_at.is_none() => if self.folder.is_to_requeue() {
                    self.announce_end(" DUE TO JOB REQUEUE");
                    processes::signal_groups(&self.groups(script), Signal::TERM);
                    kill_at = Some(Instant::now() + GRACE);
                },
                status = child.wait() => {
                    // The script may have acted on the taker's signal before this process has heard of it.
                    let is_killed = status.as_ref().is_ok_and(|status| status.code().is_none_or(|code| code > 128));
                    let patience = Duration::from_millis(if is_killed || is_late() { 200 } else { 0 });
                    if !is_announced && tokio::time::timeout(patience, ending.recv()).await.is_ok() {
                        announce();
                    }
                    return status.within("the script cannot be waited for");
                }
                () = at(kill_at) => {
                    processes::signal_groups(&self.groups(script), Signal::KILL);
                    kill_at = Some(Instant::now() + GRACE);
                }
                () = at(warn_at) => {
                    warn_at = None;
                    match request.warning.and_then(|warning| Some((warning.is_for_script, Signal::from_named_raw(warning.signal)?))) {
                        Some((true, signal)) => _ = kill_process(script, signal),
                        Some((false, signal)) => processes::signal_groups(&self.folder.task_groups(), signal),
                        None => {}
                    }
                }
            }
        }
    }
}

pub async fn run_script(arguments: &[String]) -> Result<i32> {
    let (began, payload) = (Instant::now(), Payload::from_variables()?);
    let Some(request) = Request::from_arguments(arguments) else {
        usage!("this job was not submitted with sbatch")
    };
    let listen = |kind| signal(kind).within("signals cannot be handled");
    let signals = [listen(SignalKind::terminate())?, listen(SignalKind::user_defined1())?];
    let (array, node, mut out) = (request.array(), host_name(), Out::default());
    // `sacct` reads the node from here, since the taker may be gone by then.
    out.line(&node).and_then(|()| out.flush())?;
    let allocation = &allocation(request, array.as_ref(), &payload)?;
    let (request, here) = (&allocation.request, Path::new(&allocation.request.folder));
    let private =
        tempfile::Builder::new().prefix(".slurm-").tempdir().within("the job's temporary folder")?;
    let folder = &JobFolder(private.path().into());
    folder.fill(allocation, decode(&payload.script).as_bytes()).within(folder.0.display())?;
    take_over_limits(&payload);

    let names =
        FileNames { request, job_id: allocation.id, array: allocation.array, node: &node, step: None };
    let mut files = OutputFiles::new(request.appends);
    let mut open_error = || files.open(request.error.as_ref().unwrap_or(&request.output), &names, here);
    let (error, log) = (open_error()?, open_error()?);
    let runner = Runner { allocation, folder, log, began };
    let mut command = command(&payload.script, &folder.script());
    command.args(request.arguments.iter().map(|argument| decode(argument))).current_dir(here).stderr(error);
    command.env_clear().envs(variables::for_process(&variables::of_script(
        allocation,
        array.as_ref(),
        &payload,
        folder,
    )));
    let mut start = || {
        command.stdin(open_input(request.input.as_deref().unwrap_or("none"), &names, here)?);
        command.stdout(files.open(&request.output, &names, here)?);
        processes::start(&mut command)
            .within(format_args!("execve(): {}", payload.script.lines().next().unwrap_or_default()))
    };
    let (child, script) =
        start().inspect_err(|failure| runner.say(&format!("error: {}", failure.message)))?;
    let status = runner.wait(child, script, signals).await?;
    if processes::end_leftovers(&runner.groups(script)).await {
        runner.say("ended the processes that were still running after the script");
    }
    if folder.is_to_requeue() {
        note(REQUEUED.0);
        return Ok(REQUEUED.1);
    }
    drop(private);
    Ok(processes::end_like(status))
}
