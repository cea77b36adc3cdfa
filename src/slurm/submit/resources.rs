//! Works out a job's cores, memory and GPUs from Slurm's options.

use crate::failure::{Result, usage};
use crate::slurm::options::Options;
use crate::slurm::request::{MemoryPer, Request};
use crate::slurm::values::megabytes;
use space_client::{Amount, JobSpec};
use std::time::Duration;

/// The options that a job finds in variables of their own.
const ECHOED: [&str; 7] = [
    "ntasks-per-node",
    "gpus",
    "gpus-per-node",
    "gpus-per-task",
    "cpus-per-gpu",
    "ntasks-per-gpu",
    "ntasks-per-core",
];

/// Reads `NAME[:TYPE][:COUNT]`.
fn counted(item: &str) -> (&str, u64) {
    item.rsplit_once(':')
        .and_then(|(name, count)| Some((name, count.parse::<u32>().ok()?.into())))
        .unwrap_or((item, 1))
}

fn generic_resources(options: &Options) -> impl Iterator<Item = (&str, u64)> {
    let items = options
        .get("gres")
        .unwrap_or_default()
        .split(',')
        .map(|item| item.trim_start_matches("gres:").trim_start_matches("gres/"));
    items.filter(|item| !item.is_empty() && !item.eq_ignore_ascii_case("none")).map(counted)
}

/// Reads `[TYPE:]COUNT`.
fn typed<'a>(options: &'a Options, name: &str) -> Result<Option<(Option<&'a str>, u64)>> {
    let count = options
        .parse(name, |text| text.rsplit(':').next()?.parse::<u32>().ok().filter(|_| !text.contains(',')))?;
    let kind = options.get(name).and_then(|text| Some(text.rsplit_once(':')?.0));
    Ok(count.map(|count| (kind, count.into())))
}

pub struct Gpus<'a> {
    /// The GPUs of the whole job or step, unless they go by task.
    pub count: Option<u64>,
    pub per_task: Option<u64>,
    pub kinds: Vec<&'a str>,
}

pub fn gpus(options: &Options) -> Result<Gpus<'_>> {
    let is_gpu = |(name, _): &(&str, u64)| name.split(':').next() == Some("gpu");
    let generic =
        generic_resources(options).filter(is_gpu).map(|(name, count)| (name.strip_prefix("gpu:"), count));
    let mut asked: Vec<_> = generic.collect();
    if asked.len() > 1 {
        usage!("--gres with several kinds of GPU is not supported by Jobspace; ask for one kind");
    }
    asked.extend(typed(options, "gpus")?.into_iter().chain(typed(options, "gpus-per-node")?));
    let per_task = typed(options, "gpus-per-task")?;
    Ok(Gpus {
        count: asked.iter().map(|(_, count)| *count).max(),
        per_task: per_task.map(|(_, count)| count).filter(|count| *count > 0),
        kinds: asked
            .iter()
            .chain(&per_task)
            .filter(|(_, count)| *count > 0)
            .filter_map(|(kind, _)| *kind)
            .collect(),
    })
}

/// Refuses more than one node.
pub fn nodes(options: &Options) -> Result {
    match options.parse("nodes", |range| range.split('-').next()?.parse::<u32>().ok())? {
        Some(count @ 2..) => usage!(
            "the option --nodes={count} is not supported by Jobspace, whose sbatch gives a job one node; use `space submit --nodes`"
        ),
        _ => Ok(()),
    }
}

pub fn read(options: &Options, request: &mut Request) -> Result {
    nodes(options)?;
    let (gpus, per_node) = (gpus(options)?, options.count("ntasks-per-node")?);
    let (tasks, per_gpu) = (options.count("ntasks")?, options.count("ntasks-per-gpu")?);
    if let Some((tasks, per_node)) = tasks.zip(per_node).filter(|(tasks, per_node)| tasks > per_node) {
        usage!(
            "--ntasks={tasks} with --ntasks-per-node={per_node} needs several nodes, and Jobspace's sbatch gives a job one; use `space submit --nodes`"
        );
    }
    let by_gpus = per_gpu.zip(gpus.count).map(|(each, gpus)| each * gpus);
    request.tasks =
        tasks.or(per_node).or(by_gpus).or(gpus.count.zip(gpus.per_task).map(|(all, each)| all / each));
    let tasks = request.tasks.unwrap_or(1).max(1);
    let for_tasks = gpus.per_task.map(|each| each * tasks).or(per_gpu.map(|each| tasks.div_ceil(each)));
    (request.gpus, request.gpus_per_task) = (gpus.count.max(for_tasks).unwrap_or(0), gpus.per_task);
    request.cpus_per_task = options.count("cpus-per-task")?;
    let for_tasks = request.cpus_per_task.unwrap_or(1) * if options.has("overcommit") { 1 } else { tasks };
    let for_gpus = options.count("cpus-per-gpu")?.map(|each| each.saturating_mul(request.gpus));
    request.cpus = for_tasks.max(for_gpus.max(options.count("mincpus")?).unwrap_or(0));
    if let Some((name, _)) = options.last_of(&["mem", "mem-per-cpu", "mem-per-gpu"]) {
        request.memory = options.parse(name, megabytes)?.map(match name {
            "mem" => MemoryPer::Node,
            "mem-per-cpu" => MemoryPer::Cpu,
            _ => MemoryPer::Gpu,
        });
    }
    let echo =
        |name: &str| Some((format!("SLURM_{}", name.to_uppercase().replace('-', "_")), options.text(name)?));
    request.echoes = ECHOED.into_iter().filter_map(echo).collect();
    request.echoes.extend(
        options.get("open-mode").and_then(|mode| Some(("SLURM_OPEN_MODE".into(), mode.get(..1)?.into()))),
    );
    Ok(())
}

pub fn require(options: &Options, request: &Request, spec: &mut JobSpec) -> Result {
    let Some((cpus, gpus)) = u32::try_from(request.cpus).ok().zip(u32::try_from(request.gpus).ok()) else {
        usage!("Batch job submission failed: Requested node configuration is not available");
    };
    let mut job = std::mem::take(spec).cpus(Amount::whole(cpus.into()));
    job.requires.gpus = (gpus > 0).then(|| Amount::whole(gpus.into()));
    // `--mem=0` asks for all of a node's memory. `--exclusive=user` only keeps other users away.
    job.requires.exclusive = matches!(request.memory, Some(MemoryPer::Node(0)))
        || options.get("exclusive").is_some_and(|scope| !["user", "mcs"].contains(&scope));
    if let Some(size @ 1..) = request.megabytes() {
        job = job.memory(size.saturating_mul(1 << 20));
    }
    job.requires.disk =
        options.parse("tmp", megabytes)?.filter(|size| *size > 0).map(|size| size.saturating_mul(1 << 20));
    if let Some(minutes) = request.minutes {
        job = job.time(Duration::from_secs(60 * minutes));
    }
    let licences =
        options.get("licenses").unwrap_or_default().split(',').filter(|item| !item.is_empty()).map(counted);
    let others = generic_resources(options).filter(|(name, _)| name.split(':').next() != Some("gpu"));
    for (name, count) in licences.chain(others).filter(|(_, count)| *count > 0) {
        job = job.resource(name.to_lowercase(), Amount::whole(count));
    }
    *spec = job;
    Ok(())
}
