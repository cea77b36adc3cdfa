//! Implements `scontrol`.

use super::cluster::Cluster;
use super::jobs::{Job, PENDING, RUNNING, time_or_unknown};
use super::query::{Query, Selected, jobs_by_id, select, split_ids};
use super::squeue::{end, least_memory, or_null};
use super::{CLUSTERS, MIN_JOB_AGE, oldest_listed};
use crate::failure::{ErrorContext, Result, usage};
use crate::slurm::job::JobFolder;
use crate::slurm::options::Syntax;
use crate::slurm::request::MemoryPer;
use crate::slurm::values::{self, duration, show_instant};
use crate::slurm::{ALL, CLUSTER, VERSION, connection};
use crate::terminal::{Out, printable};
use space_client::Client;
use space_model::limits;
use space_model::wire::Rerun;

const SYNTAX: Syntax = Syntax {
    usage: "scontrol [OPTIONS] show job|partition|node|config|hostnames [NAME] | hold|release|requeue IDS | ping",
    honoured: &["o:oneliner h:help"],
    ignored: &[CLUSTERS, "a:all d:details hide Q:quiet"],
    refused: &[],
    has_command: false,
};

/// The lines of one record.
type Record = Vec<String>;

fn describe(job: &Job) -> Record {
    let (batch, request, (code, signal)) = (&job.batch, &job.batch.request, job.exit_code());
    let limit = batch
        .array
        .as_ref()
        .and_then(|array| array.max_running)
        .map(|most| format!("ArrayTaskThrottle={most} "));
    let array = job
        .tasks()
        .map(|tasks| format!("ArrayJobId={} ArrayTaskId={tasks} {}", batch.id, limit.unwrap_or_default()));
    let (restarts, node) =
        (job.info.as_ref().map_or(0, |info| info.attempts.saturating_sub(1)), job.node.as_deref());
    let memory =
        if matches!(request.memory, Some(MemoryPer::Cpu(_))) { "MinMemoryCPU" } else { "MinMemoryNode" };
    let (dependency, time_limit) = (or_null(&job.dependency()), job.time_limit());
    let (tasks, each, [input, output, error]) =
        (request.tasks.unwrap_or(1), request.cpus_per_task.unwrap_or(1), job.streams());
    let why = job
        .info
        .as_ref()
        .and_then(|info| info.reason.as_ref())
        .or(batch.blocked.as_ref().filter(|_| job.state == PENDING));
    // Clients split a record at `=`, so free text must not look like one of its keys.
    let free = |key: &str, text: &String| {
        format!(
            "{key}={} ",
            text.replace("JobState=", "JobState:")
                .replace("ExitCode=", "ExitCode:")
                .replace("JobId=", "JobId:")
        )
    };
    let lines = [
        Some(format!(
            "JobId={} {}{}",
            job.raw_id(),
            array.unwrap_or_default(),
            free("JobName", &request.name).trim_end()
        )),
        Some(format!(
            "UserId={}({}) Account={} QOS={}",
            batch.user(),
            request.user_id,
            batch.account(),
            batch.qos()
        )),
        Some(format!("JobState={} Reason={} Dependency={dependency}", job.state, job.reason)),
        Some(format!(
            "Requeue={} Restarts={restarts} BatchFlag=1 Reboot=0 ExitCode={code}:{signal}",
            u8::from(request.requeues)
        )),
        Some(format!("RunTime={} TimeLimit={time_limit} TimeMin=N/A", duration(job.seconds(), true))),
        Some(format!("SubmitTime={0} EligibleTime={0}", show_instant(batch.submitted))),
        Some(format!(
            "StartTime={} EndTime={} Deadline=N/A",
            time_or_unknown(job.started),
            time_or_unknown(end(job))
        )),
        Some(format!("Partition={}", request.partition)),
        Some(format!("NodeList={}", node.unwrap_or_default())),
        node.map(|node| format!("BatchHost={node}")),
        Some(format!("NumNodes=1 NumCPUs={} NumTasks={tasks} CPUs/Task={each}", request.cpus)),
        Some(format!("TRES={},billing={}", job.resources(), request.cpus)),
        Some(format!("MinCPUsNode={each} {memory}={}", least_memory(job))),
        Some(format!("Features={}", or_null(&request.constraint))),
        Some(free("Command", &or_null(&batch.command())).trim_end().into()),
        Some(format!("WorkDir={}", request.folder)),
        why.map(|why| free("SystemComment", why)),
        request.comment.as_ref().map(|comment| free("Comment", comment)),
        Some(format!("StdErr={error}")),
        Some(format!("StdIn={input}")),
        Some(format!("StdOut={output}")),
    ];
    lines.into_iter().flatten().collect()
}

async fn jobs(client: &Client, ids: &[&str]) -> Result<Vec<Record>> {
    let jobs = match ids {
        [] => Query { finished_since: Some(oldest_listed()), ..Query::default() }.jobs(client, false).await?,
        ids => jobs_by_id(client, ids, false, false).await?.1,
    };
    match (&jobs[..], ids) {
        ([], []) => Ok(vec![vec!["No jobs in the system".into()]]),
        ([], _) => usage!("slurm_load_jobs error: Invalid job id specified"),
        _ => Ok(jobs.iter().map(describe).collect()),
    }
}

fn partitions(cluster: &Cluster, wanted: Option<&str>) -> Vec<Record> {
    let describe = |name: &str| {
        let nodes: Vec<_> = cluster.nodes.iter().filter(|node| cluster.has(name, node)).collect();
        let all = nodes.iter().fold(Default::default(), |all, node| node.taker.resources.plus(all));
        let gpus = if all.gpus > 0 { format!(",gres/gpu={}", all.gpus) } else { String::new() };
        vec![
            format!("PartitionName={name}"),
            "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL".into(),
            format!("AllocNodes=ALL Default={} QoS=N/A", if name == ALL { "YES" } else { "NO" }),
            "MaxNodes=1 MaxTime=UNLIMITED MinNodes=0 LLN=NO MaxCPUsNode=UNLIMITED".into(),
            format!("Nodes={}", nodes.iter().map(|node| &*node.name).collect::<Vec<_>>().join(",")),
            format!("State=UP TotalCPUs={} TotalNodes={} SelectTypeParameters=NONE", all.cpus, nodes.len()),
            "DefMemNode=UNLIMITED MaxMemNode=UNLIMITED".into(),
            format!(
                "TRES=cpu={0},mem={1}M,node={2},billing={0}{gpus}",
                all.cpus,
                all.memory >> 20,
                nodes.len()
            ),
        ]
    };
    cluster
        .partitions()
        .into_iter()
        .filter(|name| wanted.is_none_or(|wanted| wanted == *name))
        .map(describe)
        .collect()
}

fn nodes(cluster: &Cluster, wanted: Option<&str>) -> Vec<Record> {
    let (wanted, partitions) =
        (wanted.map(|list| values::hosts(list).unwrap_or_default()), cluster.partitions());
    let nodes =
        cluster.nodes.iter().filter(|node| wanted.as_ref().is_none_or(|wanted| wanted.contains(&node.name)));
    let records = nodes.map(|node| {
        let own: Vec<_> = partitions.iter().copied().filter(|name| cluster.has(name, node)).collect();
        vec![
            format!("NodeName={}", node.name),
            format!("CPUAlloc={} CPUEfctv={1} CPUTot={1}", node.busy_cpus(), node.taker.resources.cpus),
            format!("AvailableFeatures={}", node.features()),
            format!("Gres={}", node.gres()),
            format!("NodeAddr={0} NodeHostName={0}", node.taker.host),
            format!("RealMemory={}", node.taker.resources.memory >> 20),
            format!("State={}", node.state().0.to_uppercase()),
            format!("Partitions={}", own.join(",")),
        ]
    });
    records.collect()
}

fn show_config(out: &mut Out) -> Result {
    let settings = [
        ("ClusterName", CLUSTER.into()),
        ("DependencyParameters", "kill_invalid_depend".into()),
        ("JobRequeue", "1".into()),
        ("MaxArraySize", limits::ARRAY_TASKS.to_string()),
        ("MinJobAge", format!("{} sec", MIN_JOB_AGE.as_secs())),
        ("MpiDefault", "none".into()),
        ("SLURM_VERSION", VERSION.split(' ').nth(1).unwrap_or_default().into()),
    ];
    out.line(format_args!("Configuration data as of {}", show_instant(jiff::Timestamp::now())))?;
    settings.iter().try_for_each(|(name, value): &(_, String)| out.line(format_args!("{name:23} = {value}")))
}

async fn show(entity: &str, names: &[&str], is_one_line: bool, out: &mut Out) -> Result {
    let (is, name) = (|name: &str| entity.len() > 2 && name.starts_with(entity), names.first().copied());
    let records = if is("config") {
        return show_config(out);
    } else if is("hostnames") {
        let list = name.map(String::from).or_else(|| std::env::var("SLURM_JOB_NODELIST").ok());
        let Some(hosts) = list.as_deref().and_then(values::hosts) else {
            usage!("the host list is empty or invalid")
        };
        return hosts.iter().try_for_each(|host| out.line(host));
    } else if is("jobs") || entity == "jobid" {
        jobs(&connection::client()?, &split_ids(names.iter().copied())).await?
    } else if is("partitions") {
        partitions(&Cluster::ask(&connection::client()?).await?, name)
    } else if is("nodes") {
        nodes(&Cluster::ask(&connection::client()?).await?, name)
    } else {
        usage!("scontrol show {entity} is not supported by Jobspace; --help lists what is")
    };
    if let Some(name) = name.filter(|_| records.is_empty()) {
        usage!("{entity} {name} not found");
    }
    let (separator, end) = if is_one_line { (" ", "") } else { ("\n   ", "\n") };
    let text =
        |record: &Record| record.iter().map(|line| printable(line)).collect::<Vec<_>>().join(separator);
    records.iter().try_for_each(|record| out.line(text(record) + end))
}

/// A job requeues itself through its runner, so it needs no credentials. Returns false if the id is another job's.
fn requeue_this_job(id: &str) -> Result<bool> {
    let Some(folder) = JobFolder::of_this_job() else { return Ok(false) };
    let job = folder.allocation()?;
    if id != job.id.to_string() && job.array.is_none_or(|(array, task)| id != format!("{array}_{task}")) {
        return Ok(false);
    } else if !job.request.requeues {
        usage!(
            "Requested operation is presently disabled for job {id}, since it was submitted with --no-requeue"
        );
    }
    folder.ask_to_requeue(&job).within("the job cannot be requeued").map(|()| true)
}

async fn requeue(id: &str) -> Result {
    if requeue_this_job(id)? {
        return Ok(());
    }
    let client = connection::client()?;
    let (selected, jobs) = jobs_by_id(&client, &[id], false, false).await?;
    if jobs.is_empty() {
        usage!("Invalid job id specified for job {id}");
    } else if let Some(job) = jobs.iter().find(|job| [RUNNING, "COMPLETED"].contains(&job.state)) {
        usage!(
            "requeuing the {} job {} from outside is not supported by Jobspace; cancel it first, or use `space retry --succeeded`",
            job.state,
            job.id()
        );
    }
    // A retry also revives the jobs that were cancelled for this one, which their submitter may have replaced by now.
    let since = selected.iter().map(|selected| selected.batch.submitted).min();
    let mut others =
        Query { finished_since: since, without_jobs: true, ..Query::default() }.batches(&client).await?;
    others.retain(|other| {
        let is_requeued = selected.iter().any(|selected| selected.batch.id == other.id);
        other.is_own && other.finished.is_some() && other.request.dependency.is_some() && !is_requeued
    });
    for id in selected.iter().flat_map(Selected::ids) {
        client.retry(id, &Rerun { cancelled: true, ..Rerun::default() }).await?;
    }
    for other in others.iter().rev() {
        client.cancel(other.id).await?;
    }
    Ok(())
}

async fn hold(ids: &[&str], is_held: bool) -> Result {
    let client = connection::client()?;
    for (text, selected) in ids.iter().zip(select(&client, ids).await?) {
        let Some(selected) = selected else { usage!("Invalid job id specified for job {text}") };
        for id in selected.ids() {
            if is_held {
                client.hold(id).await?
            } else {
                client.release_held(id).await?
            };
        }
    }
    Ok(())
}

pub async fn scontrol(words: &[String], out: &mut Out) -> Result {
    let options = SYNTAX.read(words)?;
    // `show job=12` is the same as `show job 12`.
    let words: Vec<_> = options.operands.iter().flat_map(|word| word.splitn(2, '=')).collect();
    let ids = || {
        split_ids(
            words.iter().skip(1).copied().filter(|word| !["job", "jobid"].contains(&&*word.to_lowercase())),
        )
    };
    match (&*words.first().unwrap_or(&"").to_lowercase(), &words[..]) {
        ("show", [_, entity, names @ ..]) => {
            show(&entity.to_lowercase(), names, options.has("oneliner"), out).await
        }
        ("hold" | "uhold", [_, _, ..]) => hold(&ids(), true).await,
        ("release", [_, _, ..]) => hold(&ids(), false).await,
        ("requeue", [_, _, ..]) => {
            for id in ids() {
                requeue(id).await?;
            }
            Ok(())
        }
        ("ping", _) => {
            connection::client()?.ready(None).await?;
            out.line(format_args!("Slurmctld(primary) at {CLUSTER} is UP"))
        }
        ("version", _) => out.line(VERSION),
        _ => usage!(
            "`scontrol {}` is not supported by Jobspace; --help lists what is",
            options.operands.join(" ")
        ),
    }
}
