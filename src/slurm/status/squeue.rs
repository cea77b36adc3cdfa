//! Implements `squeue`.

use super::columns::{self, Field, Format};
use super::jobs::{self, Job, PENDING, RUNNING};
use super::query::{Query, jobs_by_id, split_ids};
use super::{CLUSTERS, oldest_listed};
use crate::failure::{Result, usage};
use crate::slurm::options::{Options, Syntax};
use crate::slurm::request::MemoryPer;
use crate::slurm::values::{duration, show_instant, show_megabytes};
use crate::slurm::{CLUSTER, connection};
use crate::terminal::Out;
use jiff::{SignedDuration, Timestamp};

const SYNTAX: Syntax = Syntax {
    usage: "squeue [OPTIONS]",
    honoured: &[
        "j:jobs? job>jobs? u:user= users>user= me n:name= p:partition= A:account= q:qos= w:nodelist= t:states= o:format= O:Format= \
        l:long h:noheader r:array S:sort= start",
    ],
    ignored: &[CLUSTERS, "a:all hide noconvert P:priority"],
    refused: &[("i:iterate=", "run squeue under `watch`"), ("s:steps?", "steps are not recorded")],
    has_command: false,
};

const VARIABLES: &str = "SQUEUE_FORMAT:format SQUEUE_FORMAT2:Format SQUEUE_SORT:sort SQUEUE_ARRAY:array";
const USUAL: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";

pub fn or_null(text: &Option<String>) -> String {
    text.clone().unwrap_or("(null)".into())
}

fn instant(time: Option<Timestamp>) -> String {
    time.map_or("N/A".into(), show_instant)
}

/// When it has ended, or will reach its time limit.
pub fn end(job: &Job) -> Option<Timestamp> {
    let limit = job.batch.request.minutes.map(|minutes| SignedDuration::from_mins(minutes as i64));
    job.ended.or_else(|| job.started?.checked_add(limit?).ok())
}

fn time_left(job: &Job, used: u64) -> String {
    job.batch
        .request
        .minutes
        .map_or("UNLIMITED".into(), |minutes| duration((60 * minutes).saturating_sub(used), false))
}

fn nodes_or_reason(job: &Job) -> String {
    match job.state {
        PENDING | "FAILED" | "TIMEOUT" | "OUT_OF_MEMORY" => format!("({})", job.reason),
        _ => job.node.clone().unwrap_or_default(),
    }
}

pub fn least_memory(job: &Job) -> String {
    let (MemoryPer::Node(size) | MemoryPer::Cpu(size) | MemoryPer::Gpu(size)) =
        job.batch.request.memory.unwrap_or(MemoryPer::Node(0));
    show_megabytes(size)
}

static FIELDS: [Field<Job>; 43] = [
    Field(Some('i'), "JobArrayID", "JOBID", Job::id),
    Field(Some('A'), "JobID", "JOBID", |job| job.raw_id().to_string()),
    Field(Some('F'), "ArrayJobID", "ARRAY_JOB_ID", |job| job.batch.id.to_string()),
    Field(Some('K'), "ArrayTaskID", "ARRAY_TASK_ID", |job| job.tasks().unwrap_or("N/A".into())),
    Field(Some('j'), "Name", "NAME", |job| job.batch.request.name.clone()),
    Field(Some('P'), "Partition", "PARTITION", |job| job.batch.request.partition.clone()),
    Field(Some('u'), "UserName", "USER", |job| job.batch.user().into()),
    Field(Some('U'), "UserID", "UID", |job| job.batch.request.user_id.to_string()),
    Field(Some('a'), "Account", "ACCOUNT", |job| job.batch.account().into()),
    Field(Some('q'), "QOS", "QOS", |job| job.batch.qos().into()),
    Field(Some('t'), "StateCompact", "ST", |job| job.code().into()),
    Field(Some('T'), "State", "STATE", |job| job.state.into()),
    Field(Some('r'), "Reason", "REASON", |job| job.reason.into()),
    Field(Some('R'), "ReasonList", "NODELIST(REASON)", nodes_or_reason),
    Field(Some('N'), "NodeList", "NODELIST", |job| job.node.clone().unwrap_or_default()),
    Field(Some('B'), "BatchHost", "EXEC_HOST", |job| job.node.clone().unwrap_or("n/a".into())),
    Field(Some('Y'), "SchedNodes", "SCHEDNODES", |_| "(null)".into()),
    Field(Some('D'), "NumNodes", "NODES", |_| "1".into()),
    Field(Some('C'), "NumCPUs", "CPUS", |job| job.batch.request.cpus.to_string()),
    Field(Some('c'), "MinCpus", "MIN_CPUS", |job| job.batch.request.cpus_per_task.unwrap_or(1).to_string()),
    Field(Some('m'), "MinMemory", "MIN_MEMORY", least_memory),
    Field(Some('b'), "tres-per-node gres", "TRES_PER_NODE", |job| match job.batch.request.gpus {
        0 => "N/A".into(),
        count => format!("gres:gpu:{count}"),
    }),
    Field(Some('M'), "TimeUsed", "TIME", |job| duration(job.seconds(), false)),
    Field(Some('l'), "TimeLimit", "TIME_LIMIT", |job| time_left(job, 0)),
    Field(Some('L'), "TimeLeft", "TIME_LEFT", |job| time_left(job, job.seconds())),
    Field(Some('V'), "SubmitTime", "SUBMIT_TIME", |job| show_instant(job.batch.submitted)),
    Field(Some('S'), "StartTime", "START_TIME", |job| instant(job.started)),
    Field(Some('e'), "EndTime", "END_TIME", |job| instant(end(job))),
    Field(Some('E'), "Dependency", "DEPENDENCY", |job| or_null(&job.dependency())),
    Field(Some('f'), "Feature", "FEATURES", |job| or_null(&job.batch.request.constraint)),
    Field(Some('k'), "Comment", "COMMENT", |job| or_null(&job.batch.request.comment)),
    Field(Some('o'), "Command", "COMMAND", |job| or_null(&job.batch.command())),
    Field(Some('Z'), "WorkDir", "WORK_DIR", |job| job.batch.request.folder.clone()),
    Field(Some('v'), "Reservation", "RESERVATION", |_| "(null)".into()),
    Field(Some('Q'), "PriorityLong", "PRIORITY", |job| u8::from(job.reason != "JobHeldUser").to_string()),
    Field(Some('p'), "Priority", "PRIORITY", |job| format!("{:.14}", f64::from(job.reason != "JobHeldUser"))),
    Field(None, "NumTasks", "TASKS", |job| job.batch.request.tasks.unwrap_or(1).to_string()),
    Field(None, "cpus-per-task", "CPUS_PER_TASK", |job| {
        job.batch.request.cpus_per_task.unwrap_or(1).to_string()
    }),
    Field(None, "tres-alloc tres", "TRES_ALLOC", Job::resources),
    Field(None, "exit_code", "EXIT_CODE", |job| (job.exit_code().0 << 8 | job.exit_code().1).to_string()),
    Field(None, "StdOut", "STDOUT", |job| job.streams()[1].clone()),
    Field(None, "StdErr", "STDERR", |job| job.streams()[2].clone()),
    Field(None, "Cluster", "CLUSTER", |_| CLUSTER.into()),
];

pub async fn squeue(words: &[String], out: &mut Out) -> Result {
    let mut variables = Options::from_variables(VARIABLES);
    let given = SYNTAX.read(words)?;
    variables.given.retain(|(name, _)| !given.has("long") || !name.eq_ignore_ascii_case("format"));
    let options = variables.then(given);
    let usual = if options.has("start") {
        START
    } else if options.has("long") {
        LONG
    } else {
        USUAL
    };
    let format = Format::read(&options, usual, &FIELDS)?;
    let states = jobs::wanted_states(&options, "states")?;
    let states = states.unwrap_or(if options.has("start") { vec![PENDING] } else { vec![PENDING, RUNNING] });
    let without_done_jobs = states.iter().all(|state| [PENDING, RUNNING].contains(state));
    // The list of `--jobs` may also follow as a word of its own.
    let lists = options
        .given
        .iter()
        .filter(|(name, _)| *name == "jobs")
        .map(|(_, list)| list)
        .chain(&options.operands);
    let (ids, by_task, oldest) =
        (split_ids(lists.map(String::as_str)), options.has("array"), oldest_listed());
    options.has("jobs").then_some(()).map_or_else(|| options.refuse_operands(), Ok)?;
    let client = connection::client()?;
    let mut jobs = if ids.is_empty() {
        let finished_since = Some(oldest).filter(|_| !without_done_jobs);
        Query {
            name: jobs::only_name(&options, options.has("me")),
            finished_since,
            without_done_jobs,
            ..Query::default()
        }
        .jobs(&client, by_task)
        .await?
    } else {
        let (selected, jobs) = jobs_by_id(&client, &ids, by_task, without_done_jobs).await?;
        if ids.len() == 1
            && selected.iter().all(|selected| selected.batch.finished.is_some_and(|time| time < oldest))
        {
            usage!("slurm_load_jobs error: Invalid job id specified");
        }
        jobs
    };
    jobs.retain(|job| states.contains(&job.state) && job.ended.is_none_or(|time| time >= oldest));
    jobs::filter(&mut jobs, &options)?;
    columns::sort(&mut jobs, options.get("sort").unwrap_or("P,t,-p"), &FIELDS)?;
    format.print(&options, &jobs, out)
}
