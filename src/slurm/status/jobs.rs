//! Describes our jobs in Slurm's terms.

use crate::failure::{Result, usage};
use crate::slurm::options::Options;
use crate::slurm::request::{FileNames, Request};
use crate::slurm::values::{Array, duration, show_instant, show_megabytes, show_tasks};
use crate::slurm::{short_name, user_name};
use jiff::{SignedDuration, Timestamp};
use space_client::{Cause, JobInfo, Outcome};
use space_model::wire::JobSummary;
use std::rc::Rc;

/// Slurm's states with their codes. Only the first eight occur here, and the others are accepted in filters.
const STATES: &str = "PENDING:PD RUNNING:R COMPLETED:CD FAILED:F CANCELLED:CA TIMEOUT:TO OUT_OF_MEMORY:OOM NODE_FAIL:NF SUSPENDED:S \
    PREEMPTED:PR BOOT_FAIL:BF DEADLINE:DL COMPLETING:CG CONFIGURING:CF RESIZING:RS RESV_DEL_HOLD:RD REQUEUED:RQ REQUEUE_FED:RF \
    REQUEUE_HOLD:RH REVOKED:RV SIGNALING:SI SPECIAL_EXIT:SE STAGE_OUT:SO STOPPED:ST";
pub const PENDING: &str = "PENDING";
pub const RUNNING: &str = "RUNNING";
pub const CANCELLED: &str = "CANCELLED";

fn states() -> impl Iterator<Item = (&'static str, &'static str)> {
    STATES.split_whitespace().filter_map(|pair| pair.split_once(':'))
}

/// The long names of the states in a filter. None if it is not given.
pub fn wanted_states(options: &Options, option: &str) -> Result<Option<Vec<&'static str>>> {
    let mut wanted = Vec::new();
    for given in options.list(option) {
        let named = states().filter(|(long, short)| {
            [*long, *short, "all"].iter().any(|name| name.eq_ignore_ascii_case(given))
        });
        let before = wanted.len();
        wanted.extend(named.map(|(long, _)| long));
        if wanted.len() == before {
            usage!("Invalid job state specified: {given}");
        }
    }
    Ok(options.has(option).then_some(wanted))
}

/// A point in time as `sacct` and `scontrol` write it.
pub fn time_or_unknown(time: Option<Timestamp>) -> String {
    time.map_or("Unknown".into(), show_instant)
}

/// One call of `sbatch`.
pub struct Batch {
    pub id: u64,
    pub owner: String,
    pub is_own: bool,
    pub submitted: Timestamp,
    pub finished: Option<Timestamp>,
    pub blocked: Option<String>,
    pub request: Request,
    pub array: Option<Array>,
}

impl Batch {
    /// The names of accounts on different machines may be the same, so other owners go by their names in the space.
    pub fn user(&self) -> &str {
        if self.is_own { &self.request.user } else { &self.owner }
    }

    pub fn account(&self) -> &str {
        self.request.account.as_deref().unwrap_or(self.user())
    }

    pub fn qos(&self) -> &str {
        self.request.qos.as_deref().unwrap_or("normal")
    }

    /// The script and its arguments.
    pub fn command(&self) -> Option<String> {
        Some(
            [self.request.script.as_ref()?]
                .into_iter()
                .chain(&self.request.arguments)
                .cloned()
                .collect::<Vec<_>>()
                .join(" "),
        )
    }

    fn belongs_to(&self, user: &str, caller: &[String]) -> bool {
        user == self.owner
            || self.is_own && (user == self.request.user || caller.iter().any(|name| name == user))
    }
}

/// A job, a task of an array, or several tasks that have never started.
pub struct Job {
    pub batch: Rc<Batch>,
    pub indexes: Vec<u64>,
    pub state: &'static str,
    pub reason: &'static str,
    pub info: Option<JobInfo>,
    pub started: Option<Timestamp>,
    pub ended: Option<Timestamp>,
    pub node: Option<String>,
}

fn state(batch: &Batch, summary: &JobSummary) -> (&'static str, &'static str) {
    let (outcome, cause) = summary.job.as_ref().map_or((None, None), |job| (job.outcome, job.cause));
    match (outcome, cause) {
        (None, _) if summary.started.is_some() => (RUNNING, "None"),
        (None, _) if summary.held => (PENDING, "JobHeldUser"),
        (None, _) if summary.dependent => (PENDING, "Dependency"),
        (None, _) if batch.blocked.is_some() => (PENDING, "ReqNodeNotAvail"),
        (None, _) => (PENDING, "Resources"),
        (Some(Outcome::Succeeded), _) => ("COMPLETED", "None"),
        (Some(Outcome::Cancelled), _) => (CANCELLED, "None"),
        (Some(Outcome::Skipped), _) => (CANCELLED, "DependencyNeverSatisfied"),
        (_, Some(Cause::Time)) => ("TIMEOUT", "TimeLimit"),
        (_, Some(Cause::Memory)) => ("OUT_OF_MEMORY", "OutOfMemory"),
        (_, Some(Cause::Lost | Cause::Released)) => ("NODE_FAIL", "NodeDown"),
        (_, Some(Cause::Exit)) => ("FAILED", "NonZeroExitCode"),
        _ => ("FAILED", "JobLaunchFailure"),
    }
}

impl Job {
    fn new(batch: &Rc<Batch>, summary: JobSummary) -> Self {
        let ((state, reason), info) = (state(batch, &summary), summary.job);
        let done = info.as_ref().filter(|info| info.outcome.is_some());
        let attempt = done.and_then(|info| info.history.last());
        let ended = done.map(|_| {
            attempt.and_then(|attempt| attempt.ended).or(batch.finished).unwrap_or_else(Timestamp::now)
        });
        let run_time = done.and_then(|info| SignedDuration::try_from_secs_f64(info.run_seconds?).ok());
        let began = ended.zip(run_time).and_then(|(ended, time)| ended.checked_sub(time).ok());
        let started =
            summary.started.or(attempt.map(|attempt| began.unwrap_or(attempt.taken).max(attempt.taken)));
        let printed = done.and_then(|info| {
            Some(String::from_utf8_lossy(info.stdout.as_ref()?.data.as_ref()?).lines().last()?.into())
        });
        let host = summary.host.map(|host| short_name(&host).into());
        let node = printed.or(host).or_else(|| info.as_ref()?.taker.clone()).filter(|_| started.is_some());
        Self {
            batch: batch.clone(),
            indexes: (summary.first..=summary.last).collect(),
            state,
            reason,
            info,
            started,
            ended,
            node,
        }
    }

    pub fn all(batch: &Rc<Batch>, summaries: impl Iterator<Item = JobSummary>, by_task: bool) -> Vec<Self> {
        let (mut jobs, mut unstarted) = (Vec::new(), Vec::<Self>::new());
        for summary in summaries {
            if by_task {
                jobs.extend((summary.first..=summary.last).map(|index| {
                    Self::new(batch, JobSummary { first: index, last: index, ..summary.clone() })
                }));
                continue;
            }
            let job = Self::new(batch, summary);
            match unstarted.iter_mut().find(|other| (other.state, other.reason) == (job.state, job.reason)) {
                _ if job.started.is_some() => jobs.push(job),
                Some(other) => other.indexes.extend(job.indexes),
                None => unstarted.push(job),
            }
        }
        jobs.extend(unstarted);
        let running = jobs.iter().filter(|job| job.state == RUNNING).count() as u64;
        if batch.array.as_ref().and_then(|array| array.max_running).is_some_and(|most| running >= most) {
            jobs.iter_mut()
                .filter(|job| job.reason == "Resources")
                .for_each(|job| job.reason = "JobArrayTaskLimit");
        }
        jobs
    }

    pub fn code(&self) -> &'static str {
        states().find(|(long, _)| *long == self.state).map_or(self.state, |(_, short)| short)
    }

    /// Its task ids, such as `3` or `2-7%1`.
    pub fn tasks(&self) -> Option<String> {
        let array = self.batch.array.as_ref()?;
        let tasks: Vec<_> = self.indexes.iter().filter_map(|index| array.task(*index)).collect();
        let limit = array.max_running.filter(|_| tasks.len() > 1).map(|most| format!("%{most}"));
        Some(show_tasks(&tasks) + &limit.unwrap_or_default())
    }

    /// Such as `12`, `12_3` or `12_[4-9]`.
    pub fn id(&self) -> String {
        match self.tasks() {
            Some(tasks) if self.indexes.len() > 1 => format!("{}_[{tasks}]", self.batch.id),
            Some(task) => format!("{}_{task}", self.batch.id),
            None => self.batch.id.to_string(),
        }
    }

    pub fn raw_id(&self) -> u64 {
        match (&self.batch.array, &self.indexes[..]) {
            (Some(array), [index]) => array.job_id(self.batch.id, *index),
            _ => self.batch.id,
        }
    }

    pub fn seconds(&self) -> u64 {
        let end = self.ended.unwrap_or_else(Timestamp::now);
        self.started.map_or(0, |started| end.duration_since(started).as_secs().max(0) as u64)
    }

    /// As `sacct` and `scontrol` write it.
    pub fn time_limit(&self) -> String {
        self.batch.request.minutes.map_or("UNLIMITED".into(), |minutes| duration(60 * minutes, true))
    }

    /// Its `--dependency`, while that keeps it from starting.
    pub fn dependency(&self) -> Option<String> {
        self.batch.request.dependency.clone().filter(|_| self.reason.starts_with("Dependency"))
    }

    /// The script's exit code and signal. A job that did not succeed for another reason has the code 1.
    pub fn exit_code(&self) -> (i32, i32) {
        let Some(info) = self.info.as_ref().filter(|info| info.outcome.is_some()) else { return (0, 0) };
        match (self.state, info.exit_code.unwrap_or(0), info.signal.unwrap_or(0)) {
            ("OUT_OF_MEMORY", ..) => (0, 125),
            (CANCELLED, ..) if self.started.is_some() => (0, 15),
            ("FAILED" | "NODE_FAIL", 0, 0) => (1, 0),
            (_, code, signal) => (code, signal),
        }
    }

    /// Its cores, memory and GPUs, as in `cpu=2,mem=100M,node=1`.
    pub fn resources(&self) -> String {
        let request = &self.batch.request;
        let gpus =
            Some(format!(",gres/gpu={}", request.gpus)).filter(|_| request.gpus > 0).unwrap_or_default();
        let memory =
            request.megabytes().map(|size| format!(",mem={}", show_megabytes(size))).unwrap_or_default();
        format!("cpu={}{gpus}{memory},node=1", request.cpus)
    }

    /// The paths of its standard input, output and error.
    pub fn streams(&self) -> [String; 3] {
        let Batch { id, request, array, .. } = &*self.batch;
        let task = array
            .as_ref()
            .zip(self.indexes.first())
            .and_then(|(array, index)| Some((*id, array.task(*index)?)));
        let names = FileNames {
            request,
            job_id: self.raw_id(),
            array: task,
            node: self.node.as_deref().unwrap_or("%N"),
            step: None,
        };
        let patterns = [
            request.input.as_deref().unwrap_or("/dev/null"),
            &request.output,
            request.error.as_ref().unwrap_or(&request.output),
        ];
        patterns.map(|pattern| {
            std::path::Path::new(&request.folder).join(names.fill(pattern)).to_string_lossy().into()
        })
    }
}

/// Keeps the jobs that pass the filters which `squeue`, `sacct` and `scancel` share.
pub fn filter(jobs: &mut Vec<Job>, options: &Options) -> Result {
    let (users, caller) =
        (options.list("user"), [user_name(), rustix::process::getuid().as_raw().to_string()]);
    let nodes = options.parse("nodelist", crate::slurm::values::hosts)?;
    let [names, partitions, accounts, qualities] =
        ["name", "partition", "account", "qos"].map(|name| options.has(name).then(|| options.list(name)));
    let admits = |wanted: &Option<Vec<&str>>, value: &str| {
        wanted.as_ref().is_none_or(|wanted| wanted.contains(&value))
    };
    jobs.retain(|job| {
        let batch = &job.batch;
        (!options.has("user") || users.iter().any(|user| batch.belongs_to(user, &caller)))
            && (batch.is_own || !options.has("me"))
            && (admits(&names, &batch.request.name) || options.get("name") == Some(&batch.request.name))
            && batch.request.partition.split(',').any(|partition| admits(&partitions, partition))
            && admits(&accounts, batch.account())
            && admits(&qualities, batch.qos())
            && nodes.as_ref().is_none_or(|nodes| job.node.as_ref().is_some_and(|node| nodes.contains(node)))
    });
    Ok(())
}

/// The one name that `--name` asks for, if only the caller's own jobs can be meant. Without `--user`, `is_own` says whether they are.
pub fn only_name(options: &Options, is_own: bool) -> Option<&str> {
    let users = options.list("user");
    let is_own = if users.is_empty() { is_own } else { users == [user_name()] };
    Some(options.list("name")).filter(|names| is_own && names.len() == 1)?.pop()
}
