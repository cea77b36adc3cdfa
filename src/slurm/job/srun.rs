//! Implements `srun` inside a job. Its tasks are child processes, so they stay within the job's share.

use super::folder::{Allocation, JobFolder, Step};
use super::streams::{self, OutputFiles};
use super::variables::{self, Variables, set};
use super::{interactive, processes};
use crate::failure::{ErrorContext, Result, usage};
use crate::slurm::options::{Options, Syntax};
use crate::slurm::request::FileNames;
use crate::slurm::submit::{self, ALLOCATION, REFUSED, SHAPE, WITHOUT_EFFECT};
use crate::slurm::{host_name, values};
use crate::terminal::note;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustix::process::{Pid, Signal};
use space_model::job::file_name::decode;
use space_model::job::signal_name;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;
use tokio::process::{Child, Command};

const SYNTAX: Syntax = Syntax {
    usage: "srun [OPTIONS] PROGRAM [ARGUMENTS]",
    honoured: &[SHAPE, ALLOCATION, "l:label K:kill-on-bad-exit? overlap exact jobid= mpi= h:help"],
    ignored: &[
        WITHOUT_EFFECT,
        "u:unbuffered cpu-bind= cpu_bind>cpu-bind= whole X:disable-status quit-on-interrupt resv-ports? propagate? W:wait=",
    ],
    refused: &[REFUSED[0], REFUSED[1], REFUSED[2], ("pty", "jobs have no terminal")],
    has_command: true,
};

const VARIABLES: &str = "SLURM_NTASKS:ntasks SRUN_CPUS_PER_TASK:cpus-per-task SLURM_KILL_BAD_EXIT:kill-on-bad-exit SLURM_OVERLAP:overlap \
    SLURM_LABELIO:label SLURM_OPEN_MODE:open-mode SLURM_MPI_TYPE:mpi";

const FORWARDED: [Signal; 6] =
    [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];
/// The time between SIGTERM and SIGKILL at a step's own limit.
const GRACE: Duration = Duration::from_secs(10);
/// Slurm's exit code for a program that cannot be started.
const NOT_STARTED: i32 = 2;

/// What a step needs of its job.
struct Shape {
    tasks: u64,
    cpus_per_task: Option<u64>,
    cpus: u64,
    gpus: u64,
    gpus_per_task: Option<u64>,
}

impl Shape {
    fn read(options: &Options, job: &Allocation) -> Result<Self> {
        submit::nodes(options)?;
        let (request, gpus, node) = (&job.request, submit::gpus(options)?, host_name());
        let per_gpu = options.count("ntasks-per-gpu")?.map(|each| each * gpus.count.unwrap_or(request.gpus));
        let by_node = options.count("ntasks-per-node")?.or(per_gpu);
        let (given, inherited) = (options.count("ntasks")?, std::env::var("SLURM_NTASKS").ok());
        // A count for each node on the command line wins over the job's number of tasks.
        let is_inherited = options.get("ntasks") == inherited.as_deref();
        let tasks = if is_inherited { by_node.or(given) } else { given.or(by_node) }.unwrap_or(1).max(1);
        let gpus_per_task = gpus.per_task.or(request.gpus_per_task.filter(|_| gpus.count.is_none()));
        let step_gpus = gpus.count.max(gpus_per_task.map(|each| each * tasks)).unwrap_or(0);
        let cpus_per_task = options.count("cpus-per-task")?;
        let is_overcommitted = options.has("overcommit") || request.tasks > Some(job.cpus);
        let least = cpus_per_task.unwrap_or(1) * if is_overcommitted { 1 } else { tasks };
        let cpus = (tasks * cpus_per_task.or(request.cpus_per_task).unwrap_or(1)).min(job.cpus).max(least);
        let memory = [("mem", 1), ("mem-per-cpu", cpus), ("mem-per-gpu", step_gpus)].into_iter();
        let memory = memory.map(|(name, count)| {
            Ok(options.parse(name, values::megabytes)?.map(|size| size.saturating_mul(count)))
        });
        let memory = memory.collect::<Result<Vec<_>>>()?.into_iter().flatten().max();
        let [wanted, excluded] =
            [options.parse("nodelist", values::hosts)?, options.parse("exclude", values::hosts)?];
        let refusal = if cpus > job.cpus {
            "More processors requested than permitted"
        } else if step_gpus > request.gpus {
            "Invalid generic resource (gres) specification"
        } else if memory.zip(request.megabytes()).is_some_and(|(wanted, has)| has > 0 && wanted > has) {
            "Memory required by task is not available"
        } else if wanted.iter().flatten().any(|host| *host != node)
            || excluded.iter().flatten().any(|host| *host == node)
        {
            "Requested node configuration is not available"
        } else {
            return Ok(Self { tasks, cpus_per_task, cpus, gpus: step_gpus, gpus_per_task });
        };
        usage!("Unable to create step for job {}: {refusal}", job.id)
    }
}

/// Waits for the step's cores and GPUs. Returns the files that hold them, and the positions of the GPUs.
fn book(
    folder: &JobFolder,
    job: &Allocation,
    shape: &Shape,
    overlaps: bool,
) -> io::Result<(Vec<File>, Vec<usize>)> {
    if overlaps {
        return Ok((Vec::new(), (0..shape.gpus as usize).collect()));
    }
    let _turn = folder.turn()?;
    let cores = folder.book("core", shape.cpus, job.cpus)?;
    let (positions, gpus): (_, Vec<_>) =
        folder.book("gpu", shape.gpus, job.request.gpus)?.into_iter().unzip();
    Ok((cores.into_iter().map(|(_, file)| file).chain(gpus).collect(), positions))
}

fn step_variables(options: &Options, shape: &Shape, number: u64) -> Variables {
    let ((is_whole, named), mut all) =
        (submit::exports(options.get("export").unwrap_or("ALL")), variables::own());
    all.retain(|name, _| is_whole || name.starts_with("SLURM") || variables::describes_share(name));
    all.extend(named);
    set(&mut all, "NTASKS NPROCS STEP_NUM_TASKS TASKS_PER_NODE STEP_TASKS_PER_NODE", shape.tasks);
    set(&mut all, "STEP_ID STEPID", number);
    set(&mut all, "STEP_NUM_NODES NNODES JOB_NUM_NODES", 1);
    set(&mut all, "STEP_NODELIST NODELIST JOB_NODELIST", host_name());
    set(&mut all, "NODEID", 0);
    set(&mut all, "GTIDS", (0..shape.tasks).map(|task| task.to_string()).collect::<Vec<_>>().join(","));
    if let Some(cpus) = shape.cpus_per_task {
        set(&mut all, "CPUS_PER_TASK", cpus);
        set(&mut all, "CPUS_ON_NODE", shape.cpus);
    }
    if shape.tasks > 1 {
        // There is no PMI server. Without this, each task of a program with MPICH would run as a whole job of one process.
        all.extend(
            [("PMI_FD", "1023".into()), ("PMI_SIZE", shape.tasks.to_string())]
                .map(|(name, value)| (name.into(), value)),
        );
    }
    all
}

/// The running tasks of a step.
#[derive(Default)]
struct Tasks {
    children: Vec<Child>,
    groups: Vec<Pid>,
    copiers: Vec<JoinHandle<io::Result<()>>>,
    is_over: Arc<AtomicBool>,
}

impl Tasks {
    fn start(
        &mut self,
        options: &Options,
        job: &Allocation,
        (shape, gpus): (&Shape, &[usize]),
        step: &mut Step,
    ) -> Result {
        let [program, arguments @ ..] = &options.operands[..] else { usage!("No command given to execute.") };
        let here = std::env::current_dir()
            .within("the current folder")?
            .join(decode(options.get("chdir").unwrap_or_default()));
        let (node, mut variables) = (host_name(), step_variables(options, shape, step.number));
        let mut files = OutputFiles::new(submit::appends(options)?.unwrap_or(false));
        let (is_merged, turn, mut inputs) =
            (shape.tasks > 1 || options.has("label"), Arc::default(), Vec::new());
        let own =
            |stream: BorrowedFd<'_>| stream.try_clone_to_owned().map(File::from).within("a standard stream");
        let pipe = || io::pipe().within("no pipe can be created");
        let pattern = |name| options.get(name).filter(|pattern| *pattern != "all");
        // The program is looked up on the PATH of `srun`, whatever the tasks are given.
        let path = std::env::var_os("PATH").filter(|_| !program.contains('/')).unwrap_or_default();
        let is_program = |file: &std::path::PathBuf| {
            file.is_file() && rustix::fs::access(file, rustix::fs::Access::EXEC_OK).is_ok()
        };
        let found = std::env::split_paths(&path)
            .chain([here.clone()])
            .map(|folder| here.join(folder).join(decode(program)))
            .find(is_program);
        for task in 0..shape.tasks {
            set(&mut variables, "PROCID LOCALID", task);
            variables.extend((shape.tasks > 1).then(|| ("PMI_RANK".into(), task.to_string())));
            if let Some((name, ids)) = job.gpus.as_ref().filter(|_| !gpus.is_empty()) {
                let own = shape
                    .gpus_per_task
                    .map_or(Some(gpus), |each| gpus.chunks(each as usize).nth(task as usize));
                let ids: Vec<_> =
                    own.into_iter().flatten().filter_map(|position| ids.get(*position).cloned()).collect();
                variables.extend([name, "SLURM_STEP_GPUS"].map(|name| (name.into(), ids.join(","))));
            }
            let names = FileNames {
                request: &job.request,
                job_id: job.id,
                array: job.array,
                node: &node,
                step: Some((step.number, task)),
            };
            let mut command = Command::new(found.clone().unwrap_or_else(|| decode(program).into()));
            command
                .arg0(decode(program))
                .args(arguments.iter().map(|argument| decode(argument)))
                .current_dir(&here);
            command.env_clear().envs(variables::for_process(&variables));
            match pattern("input").map(|pattern| (pattern, pattern.parse::<u64>())) {
                Some((_, Ok(reader))) if reader != task => _ = command.stdin(Stdio::null()),
                Some((pattern, Err(_))) => _ = command.stdin(streams::open_input(pattern, &names, &here)?),
                _ => {
                    let (theirs, ours) = pipe()?;
                    inputs.push(ours);
                    command.stdin(theirs);
                }
            }
            let mut stream = |pattern: Option<&str>, usual| -> Result<Stdio> {
                let file = match pattern.map(|pattern| (pattern, pattern.parse::<u64>())) {
                    Some((_, Ok(writer))) if writer != task => return Ok(Stdio::null()),
                    Some((pattern, Err(_))) => files.open(pattern, &names, &here)?,
                    _ => own(usual)?,
                };
                let width = (shape.tasks - 1).to_string().len();
                let label = if options.has("label") { format!("{task:width$}: ") } else { String::new() };
                // A task gets a pipe, as in Slurm. If it had the file, `>/dev/stdout` would empty that.
                let ((pipe, theirs), turn) = (pipe()?, Arc::clone(&turn));
                let mut ours = streams::TaskOutput { pipe, is_over: self.is_over.clone() };
                let copier = std::thread::Builder::new().spawn(move || match is_merged {
                    true => streams::copy_lines(ours, &label, file, &turn),
                    false => io::copy(&mut ours, &mut &file).map(drop),
                });
                self.copiers.push(copier.within("no thread can be started")?);
                Ok(theirs.into())
            };
            let (stdout, stderr) = (io::stdout(), io::stderr());
            command.stdout(stream(pattern("output"), stdout.as_fd())?);
            command.stderr(stream(pattern("error").or(pattern("output")), stderr.as_fd())?);
            let (child, group) =
                processes::start(&mut command).within(format_args!("execve(): {program}"))?;
            self.children.push(child);
            self.groups.push(group);
            step.add_task(group).within("the job's temporary folder")?;
        }
        if !inputs.is_empty() {
            std::thread::Builder::new()
                .spawn(|| streams::broadcast(io::stdin(), inputs))
                .within("no thread can be started")?;
        }
        Ok(())
    }

    /// Returns the highest exit status.
    async fn wait(
        &mut self,
        kills: bool,
        mut limit: Option<Duration>,
        mut signals: impl futures_util::Stream<Item = Signal> + Unpin,
    ) -> Result<i32> {
        let waits =
            self.children.iter_mut().enumerate().map(async |(task, child)| (task, child.wait().await));
        let (mut waits, began) = (waits.collect::<FuturesUnordered<_>>(), tokio::time::Instant::now());
        let (mut worst, mut at_limit) = (0, Signal::TERM);
        loop {
            tokio::select! {
                ended = waits.next() => {
                    let Some((task, status)) = ended else { return Ok(worst) };
                    let status = status.within("a task cannot be waited for")?;
                    if !status.success() {
                        let how = status.signal().map_or_else(|| format!("Exited with exit code {}", processes::shell_status(status)), signal_name);
                        note(format_args!("srun: error: {}: task {task}: {how}", host_name()));
                        if kills && limit.is_none_or(|limit| limit > began.elapsed()) && at_limit == Signal::TERM {
                            limit = Some(began.elapsed());
                        }
                    }
                    worst = worst.max(processes::shell_status(status));
                }
                Some(signal) = signals.next() => processes::signal_groups(&self.groups, signal),
                () = tokio::time::sleep_until(began + limit.unwrap_or_default()), if limit.is_some() => {
                    note("srun: error: the step is ended, since it has passed its time limit or a task has failed");
                    processes::signal_groups(&self.groups, std::mem::replace(&mut at_limit, Signal::KILL));
                    (worst, limit) = (worst.max(1), Some(began.elapsed() + GRACE));
                }
            }
        }
    }
}

async fn run_step(options: &Options, folder: &JobFolder) -> Result<i32> {
    let job = folder.allocation()?;
    if options.get("jobid").is_some_and(|id| id != job.id.to_string()) {
        usage!("the option --jobid is supported by Jobspace only with the id of the job that runs srun");
    }
    let shape = Shape::read(options, &job)?;
    let limit = options
        .parse("time", values::minutes)?
        .filter(|minutes| *minutes > 0)
        .map(|minutes| Duration::from_secs(60 * minutes));
    // A step inside another has that one's cores.
    let overlaps = options.has("overlap") || std::env::var_os("SLURM_STEP_ID").is_some();
    let (_held, gpus) = book(folder, &job, &shape, overlaps).within("the job's temporary folder")?;
    let signals = crate::signals::listen(FORWARDED.to_vec())?;
    let (mut step, mut tasks) = (folder.begin_step().within("the job's temporary folder")?, Tasks::default());
    let status = match tasks.start(options, &job, (&shape, &gpus), &mut step) {
        Ok(()) => {
            tasks
                .wait(options.get("kill-on-bad-exit").is_some_and(|kills| kills != "0"), limit, signals)
                .await?
        }
        Err(failure) => {
            processes::signal_groups(&tasks.groups, Signal::KILL);
            note(format_args!("srun: error: {}", failure.message));
            return Ok(NOT_STARTED);
        }
    };
    processes::end_leftovers(&tasks.groups).await;
    folder.end_step(step);
    tasks.is_over.store(true, Ordering::Release);
    tasks
        .copiers
        .into_iter()
        .filter_map(|copier| copier.join().ok())
        .filter(|copied| !copied.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe))
        .collect::<io::Result<()>>()
        .within("the tasks' output")?;
    Ok(status)
}

pub async fn srun(words: &[String]) -> Result<i32> {
    let options = Options::from_variables(VARIABLES).then(SYNTAX.read(words)?);
    if let Some(kind) = options.get("mpi").filter(|kind| *kind != "none") {
        usage!("the option --mpi={kind} is not supported by Jobspace; start an MPI program with mpirun");
    } else if options.operands.is_empty() {
        usage!("No command given to execute.");
    }
    match JobFolder::of_this_job() {
        Some(folder) => run_step(&options, &folder).await,
        None => interactive::run(options, words).await,
    }
}
