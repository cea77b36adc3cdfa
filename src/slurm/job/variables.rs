//! Builds the environment of a script and of a step's tasks.

use super::folder::{self, Allocation, JobFolder};
use crate::slurm::request::{MemoryPer, Payload};
use crate::slurm::values::Array;
use crate::slurm::{CLUSTER, host_name, user_name};
use space_model::job::file_name::{decode, encode};
use space_model::spec::startup::{LIKE_OPENMP, THREAD_COUNTS};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

pub type Variables = BTreeMap<String, String>;

/// Sets variables whose names start with `SLURM_`. Several names are separated by spaces.
pub fn set(variables: &mut Variables, names: &str, value: impl ToString) {
    variables.extend(names.split(' ').map(|name| (format!("SLURM_{name}"), value.to_string())));
}

pub fn own() -> Variables {
    std::env::vars_os().map(|(name, value)| (encode(&name), encode(&value))).collect()
}

pub fn for_process(variables: &Variables) -> impl Iterator<Item = (OsString, OsString)> {
    variables.iter().map(|(name, value)| (decode(name), decode(value)))
}

/// What tells a job about its share of the taker.
pub fn describes_share(name: &str) -> bool {
    name.starts_with("SPACE_") && !Payload::is_part(name)
        || name.ends_with("_VISIBLE_DEVICES")
        || name == "ZE_AFFINITY_MASK"
}

fn inherited(payload: &Payload) -> Variables {
    let (share, mut rest): (Variables, Variables) =
        own().into_iter().partition(|(name, _)| describes_share(name));
    let temporary = rest.remove("TMPDIR");
    // A direct batch job has the real Slurm's variables, and Slurm sets no thread counts.
    let is_the_takers = |name: &str| {
        name.starts_with("SLURM")
            || Payload::is_part(name)
            || THREAD_COUNTS.contains(&name)
            || LIKE_OPENMP.contains(&name)
    };
    rest.retain(|name, _| !payload.is_whole && !is_the_takers(name));
    rest.extend(payload.variables.iter().cloned().chain(share));
    let is_usable = |path: &String| {
        rustix::fs::access(decode(path), rustix::fs::Access::WRITE_OK).is_ok() && Path::new(path).is_dir()
    };
    if !rest.get("TMPDIR").is_some_and(is_usable) {
        rest.insert("TMPDIR".into(), temporary.unwrap_or("/tmp".into()));
    }
    rest
}

pub fn of_script(
    allocation: &Allocation,
    array: Option<&Array>,
    payload: &Payload,
    folder: &JobFolder,
) -> Variables {
    let (request, node, mut all) = (&allocation.request, host_name(), inherited(payload));
    let attempt = all.get("SPACE_ATTEMPT").and_then(|number| number.parse::<u64>().ok()).unwrap_or(1);
    let (memory, megabytes) = match request.memory {
        Some(MemoryPer::Node(size)) => ("MEM_PER_NODE", Some(size)),
        Some(MemoryPer::Cpu(size)) => ("MEM_PER_CPU", Some(size)),
        Some(MemoryPer::Gpu(size)) => ("MEM_PER_GPU", Some(size)),
        None => ("", None),
    };
    let numbers = [
        ("JOB_ID JOBID", Some(allocation.id)),
        ("CPUS_ON_NODE JOB_CPUS_PER_NODE", Some(allocation.cpus)),
        ("JOB_NUM_NODES NNODES", Some(1)),
        ("GTIDS LOCALID NODEID PROCID PRIO_PROCESS", Some(0)),
        ("JOB_UID", Some(rustix::process::getuid().as_raw().into())),
        ("JOB_GID", Some(rustix::process::getgid().as_raw().into())),
        ("NTASKS NPROCS", request.tasks),
        (
            "TASKS_PER_NODE",
            request.tasks.or(Some(allocation.cpus / request.cpus_per_task.unwrap_or(1).max(1))),
        ),
        ("CPUS_PER_TASK", request.cpus_per_task),
        (memory, megabytes),
        ("GPUS_ON_NODE", Some(request.gpus).filter(|count| *count > 0)),
        ("RESTART_COUNT", attempt.checked_sub(1).filter(|count| *count > 0)),
        ("ARRAY_JOB_ID", allocation.array.map(|(id, _)| id)),
        ("ARRAY_TASK_ID", allocation.array.map(|(_, task)| task.into())),
        ("ARRAY_TASK_COUNT", array.map(|array| array.tasks.len() as u64)),
        ("ARRAY_TASK_MIN", array.and_then(|array| Some((*array.tasks.first()?).into()))),
        ("ARRAY_TASK_MAX", array.and_then(|array| Some((*array.tasks.last()?).into()))),
        ("ARRAY_TASK_STEP", array.map(|array| array.step().unwrap_or(1).into())),
    ];
    let texts = [
        ("CLUSTER_NAME", Some(CLUSTER.into())),
        ("CONF", Some(encode(folder.slurm_conf().as_os_str()))),
        ("JOB_NAME", Some(request.name.clone())),
        ("JOB_USER", Some(user_name())),
        ("JOB_PARTITION", Some(request.partition.clone())),
        ("JOB_ACCOUNT", request.account.clone().or(Some(request.user.clone()))),
        ("JOB_QOS", request.qos.clone().or(Some("normal".into()))),
        ("JOB_DEPENDENCY", request.dependency.clone()),
        ("JOB_NODELIST NODELIST", Some(node.clone())),
        ("JOB_GPUS", allocation.gpus.as_ref().map(|(_, ids)| ids.join(","))),
        ("SUBMIT_DIR", Some(request.submit_folder.clone())),
        ("SUBMIT_HOST", Some(request.submit_host.clone())),
    ];
    for (names, value) in numbers
        .map(|(names, number)| (names, number.map(|number| number.to_string())))
        .into_iter()
        .chain(texts)
    {
        value.into_iter().for_each(|value| set(&mut all, names, value));
    }
    let path = all.get("PATH").map_or("/usr/local/bin:/usr/bin:/bin", String::as_str);
    let others = [
        ("PATH", format!("{}:{path}", encode(folder.commands().as_os_str()))),
        ("PWD", request.folder.clone()),
        ("ENVIRONMENT", "BATCH".into()),
        ("HOSTNAME", node.clone()),
        ("SLURMD_NODENAME", node),
        (folder::VARIABLE, encode(folder.0.as_os_str())),
    ];
    all.extend(others.map(|(name, value)| (name.into(), value)).into_iter().chain(request.echoes.clone()));
    all
}
