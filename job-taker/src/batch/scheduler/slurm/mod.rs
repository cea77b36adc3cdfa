//! Supports Slurm.

mod description;

use super::text::{clock, last_id, megabytes, take_option, words};
use super::{End, Entry, LOG, Refusal, Request, SCRIPT, Scheduler, State};
use crate::Error;
use crate::site::Batch;
use description::{Record, records};
use space_model::spec::Resources;
use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

/// Slurm accepts a job with one of these pending reasons, but never starts it unless another of the job's partitions fits.
const UNFIT: [&str; 5] =
    ["BadConstraints", "MaxMemPerLimit", "PartitionConfig", "PartitionNodeLimit", "PartitionTimeLimit"];
const NEVER_STARTS: &str = "DependencyNeverSatisfied";
/// No two of these can be given together.
const MEMORY: [&str; 3] = ["--mem", "--mem-per-cpu", "--mem-per-gpu"];
const CLUSTERS: [&str; 3] = ["--clusters", "--cluster", "-M"];

pub struct Slurm {
    partitions: Option<String>,
    /// Passed to every command as `--clusters`, since each command reads different environment variables.
    cluster: Option<String>,
    survey: OnceLock<Surveyed>,
}

struct Surveyed {
    tracks_memory: bool,
    /// The nodes of each of the site's partitions.
    nodes: BTreeMap<String, Vec<Resources>>,
}

/// Maps a job's state to its end. The exit code is of no use, since a job that timed out has the code 0.
fn end(state: &str) -> Option<End> {
    Some(match state {
        "COMPLETED" | "FAILED" => End::Exited,
        "TIMEOUT" => End::Time,
        "OUT_OF_MEMORY" => End::Memory,
        "CANCELLED" | "NODE_FAIL" | "PREEMPTED" | "BOOT_FAIL" | "DEADLINE" | "REVOKED" => {
            End::Lost(format!("ended as {state}"))
        }
        _ => return None,
    })
}

/// Whether the reason says that this job by itself violates a limit of its QOS or association.
fn is_limit_per_job(reason: &str) -> bool {
    (reason.starts_with("QOSMax") || reason.starts_with("AssocMax"))
        && (reason.contains("PerJob") || reason.contains("PerNode"))
        || reason.starts_with("QOSMin")
}

fn is_too_long(job: Record<'_>, partition: Record<'_>) -> bool {
    job.seconds("TimeLimit").zip(partition.seconds("MaxTime")).is_some_and(|(time, most)| time > most)
}

/// Builds the `--gres` option. The request replaces the GPU count in the site's options, but not the GPU type or other resources.
fn gres(gpus: u64, options: &mut Vec<String>) -> String {
    let given = take_option(options, &["--gres"]).map(|(_, list)| list).unwrap_or_default();
    let (cards, others): (Vec<_>, Vec<_>) = given
        .split(',')
        .filter(|item| !item.is_empty())
        .partition(|item| item.split(':').next() == Some("gpu"));
    let kind = cards.first().map_or("gpu", |item| {
        item.rsplit_once(':').filter(|(_, count)| count.parse::<u64>().is_ok()).map_or(item, |(kind, _)| kind)
    });
    [&*format!("--gres={kind}:{gpus}")].into_iter().chain(others).collect::<Vec<_>>().join(",")
}

/// The command that asks, from inside a batch job, whether it is being pre-empted. During a partition's grace time only the job's
/// steps are signalled, so a program that then exits cleanly would look finished.
pub fn ask_preemption(id: &str) -> Vec<String> {
    words(&format!("scontrol --oneliner show job {id}"))
}

pub fn read_preemption(printed: &str) -> bool {
    records(printed, "JobId").any(|job| job.text("PreemptTime").is_some_and(|time| time != "None"))
}

impl Slurm {
    pub fn new(batch: &Batch, variable: impl Fn(&str) -> Option<String>) -> Result<Self, Error> {
        let option =
            |options: &[String], names: &[&'static str]| Some(take_option(&mut options.into(), names)?.1);
        let cluster = option(&batch.options, &CLUSTERS)
            .or_else(|| variable("SBATCH_CLUSTERS").or_else(|| variable("SLURM_CLUSTERS")))
            .filter(|cluster| !cluster.is_empty());
        if cluster.as_ref().is_some_and(|cluster| cluster.contains(',') || cluster == "all")
            || batch.tags.values().any(|options| option(options, &CLUSTERS).is_some())
        {
            return Err(Error::site(
                "a taker serves one Slurm cluster; start one for each, with --clusters=NAME among the options in [batch]",
            ));
        }
        let partitions = option(&batch.options, &["--partition", "-p"]).or(batch.queue.clone());
        Ok(Self {
            partitions: partitions.or_else(|| variable("SBATCH_PARTITION")),
            cluster,
            survey: OnceLock::new(),
        })
    }

    fn command(&self, line: &str) -> Vec<String> {
        let mut command = words(line);
        command.splice(1..1, self.cluster.iter().map(|cluster| format!("--clusters={cluster}")));
        command
    }

    fn show(&self, what: &str) -> Vec<String> {
        self.command(&format!("scontrol --oneliner --all show {what}"))
    }

    /// Builds the memory option. It replaces the one in the site's options, and keeps its form, such as `--mem-per-cpu`.
    fn memory(&self, request: &Request, options: &mut Vec<String>) -> Option<String> {
        let share = request.share;
        if self.survey.get().is_some_and(|survey| !survey.tracks_memory)
            || share.memory == 0 && !request.is_exclusive
        {
            return None;
        }
        Some(match take_option(options, &MEMORY) {
            // An exclusive job would otherwise get only the default. 0 means all of a node's memory, which a partition may
            // forbid.
            _ if request.is_exclusive => {
                format!("--mem={}M", self.survey.get().map_or(0, |_| share.memory >> 20))
            }
            Some((name @ "--mem-per-cpu", _)) => {
                format!("{name}={}M", megabytes(share.memory.div_ceil(share.cpus.max(1))))
            }
            Some((name @ "--mem-per-gpu", _)) if share.gpus > 0 => {
                format!("{name}={}M", megabytes(share.memory.div_ceil(share.gpus)))
            }
            _ => format!("--mem={}M", megabytes(share.memory)),
        })
    }

    /// Whether a partition has enough suitable nodes for a job. Drained nodes count too.
    fn has_nodes(&self, partition: Record<'_>, job: Record<'_>, share: Resources) -> bool {
        let count = job.number("NumNodes").unwrap_or(1);
        let fits = |node: &&Resources| {
            Resources { memory: if node.memory == 0 { 0 } else { share.memory }, ..share }.within(**node)
        };
        let nodes = self.survey.get().and_then(|survey| survey.nodes.get(partition.text("PartitionName")?));
        let fitting = nodes.map(|nodes| nodes.iter().filter(fits).count() as u64);
        [partition.number("MaxNodes"), partition.number("TotalNodes"), fitting]
            .into_iter()
            .flatten()
            .all(|most| count <= most)
            && partition.number("MinNodes") <= Some(count)
    }
}

impl Scheduler for Slurm {
    fn submit(&self, request: &Request) -> Vec<String> {
        let Request { name, nodes, share, .. } = request;
        let (tasks, mut options) = (request.per_node.unwrap_or(1), request.options.clone());
        let mut command = self.command(&format!(
            "sbatch --parsable --no-requeue --job-name={name} --output={LOG} --open-mode=append --nodes={nodes} --ntasks-per-node={tasks} --cpus-per-task={}",
            (share.cpus / tasks).max(1)
        ));
        let requested = [
            (share.cpus % tasks > 0).then(|| format!("--mincpus={}", share.cpus)),
            request.time.map(|time| {
                take_option(&mut options, &["--time", "-t"]);
                format!("--time={}", clock(time))
            }),
            self.memory(request, &mut options),
            (share.gpus > 0).then(|| gres(share.gpus, &mut options)),
            request.is_exclusive.then(|| "--exclusive".into()),
            self.partitions.as_ref().map(|partitions| format!("--partition={partitions}")),
        ];
        command.extend(requested.into_iter().flatten().chain(options).chain([SCRIPT.into()]));
        command
    }

    fn read_id(&self, printed: &str) -> Option<String> {
        last_id(printed, |c| c.is_ascii_digit())
    }

    fn list(&self, accounts: &str) -> Vec<String> {
        self.command(&format!("squeue --noheader --all --states=all --user={accounts} --format=%i|%T|%r|%j"))
    }

    fn read_list(&self, printed: &str) -> Option<Vec<Entry>> {
        let entry = |line: &str| {
            let [id, state, reason, name] = line.trim().splitn(4, '|').collect::<Vec<_>>()[..] else {
                return None;
            };
            let state = match state {
                "PENDING"
                    if UNFIT.contains(&reason) || reason == NEVER_STARTS || is_limit_per_job(reason) =>
                {
                    State::Stuck
                }
                "PENDING" | "REQUEUED" | "REQUEUE_FED" | "REQUEUE_HOLD" | "RESV_DEL_HOLD"
                | "SPECIAL_EXIT" => State::Waiting,
                _ => end(state).map_or(State::Running, State::Ended),
            };
            let reason = (reason != "None").then(|| reason.into());
            Some(Entry { id: id.into(), name: name.into(), state, reason })
        };
        // Lines that do not parse are skipped, since another job's name may contain line breaks.
        let entries: Vec<_> = printed.lines().filter_map(entry).collect();
        // Some versions name the cluster in spite of --noheader.
        let is_empty = printed.lines().all(|line| line.trim().is_empty() || line.starts_with("CLUSTER: "));
        (!entries.is_empty() || is_empty).then_some(entries)
    }

    fn check_stuck(&self, id: &str) -> Vec<Vec<String>> {
        vec![self.show(&format!("job {id}")), self.show("partition")]
    }

    /// Checks all of the job's partitions, since Slurm shows only the reason from the one that it tried last.
    fn parse_stuck_check(
        &self,
        printed: &str,
        reason: &str,
        request: &Request,
    ) -> Option<Result<(), Refusal>> {
        let job = records(printed, "JobId").next()?;
        let is_named = |partition: &Record<'_>| {
            partition.text("PartitionName").is_some_and(|name| job.lists("Partition", name))
        };
        let partitions: Vec<_> = records(printed, "PartitionName").filter(is_named).collect();
        let first = partitions.first()?;
        let may_differ = match reason {
            // Slurm also gives this reason when nodes are only drained.
            "PartitionNodeLimit" => true,
            _ if is_limit_per_job(reason) => {
                partitions.iter().any(|other| other.text("QoS") != first.text("QoS"))
            }
            _ => UNFIT.contains(&reason) && partitions.len() > 1,
        };
        let fitting: Vec<_> =
            partitions.iter().filter(|partition| self.has_nodes(**partition, job, request.share)).collect();
        let is_time_enough = fitting.iter().any(|partition| !is_too_long(job, **partition));
        Some(match () {
            () if may_differ && is_time_enough => Ok(()),
            // Slurm does not always name the time limit as the reason.
            () if UNFIT.contains(&reason) && !fitting.is_empty() && !is_time_enough => {
                Err("PartitionTimeLimit".into())
            }
            () => Err(reason.into()),
        })
    }

    fn cancel(&self) -> Vec<String> {
        self.command("scancel")
    }

    /// Slurm allows this only to operators and administrators.
    fn extend(&self, id: &str, time: Duration) -> Option<Vec<String>> {
        Some(self.command(&format!("scontrol update JobId={id} TimeLimit={}", clock(time))))
    }

    fn query_end(&self, id: &str, is_stuck: bool) -> Vec<Vec<String>> {
        let command =
            self.command(&format!("sacct --noheader --allocations --parsable2 --format=State --jobs={id}"));
        Vec::from_iter((!is_stuck).then_some(command))
    }

    fn parse_end(&self, printed: &str) -> Option<End> {
        end(printed.trim().lines().last()?.split_whitespace().next()?)
    }

    /// `sbatch --test-only` prints to standard error, and needs `--wrap` when there is no script.
    fn dry_run(&self, request: &Request) -> Option<Vec<String>> {
        let mut submission = self.submit(request);
        submission.pop();
        let shell = ["sh", "-c", "SLURM_TIME_FORMAT=%s exec \"$@\" --test-only --wrap=true 2>&1", "sh"];
        Some(shell.map(String::from).into_iter().chain(submission).collect())
    }

    fn read_forecast(&self, printed: &str) -> Option<jiff::Timestamp> {
        let time = printed.split_once("to start at ")?.1.split_whitespace().next()?;
        jiff::Timestamp::from_second(time.parse().ok()?).ok()
    }

    /// `sinfo` would count the cores and memory that a node reserves.
    fn survey(&self) -> Vec<Vec<String>> {
        vec![self.show("node"), self.show("partition")]
    }

    fn read_survey(&self, printed: &str) -> Vec<Resources> {
        let is_ours = |partition: &Record<'_>| match &self.partitions {
            Some(names) => names.split(',').any(|name| partition.text("PartitionName") == Some(name)),
            None => partition.text("Default") == Some("YES"),
        };
        let (mut by_partition, mut all) = (BTreeMap::new(), BTreeMap::new());
        for partition in records(printed, "PartitionName").filter(is_ours) {
            let name = partition.text("PartitionName").unwrap_or_default();
            by_partition.insert(name.into(), partition.nodes(printed).map(|(_, usable)| usable).collect());
            all.extend(
                partition.nodes(printed).map(|(node, usable)| (node.text("NodeName"), (node, usable))),
            );
        }
        let tracks_memory = all.is_empty() || all.values().any(|(node, _)| node.tracks_memory());
        self.survey.set(Surveyed { tracks_memory, nodes: by_partition }).ok();
        // Nodes without managed memory still report their free memory. The largest such value is a lower bound of their size.
        let free =
            all.values().filter_map(|(node, _)| node.number("FreeMem")).max().filter(|_| !tracks_memory);
        let with_free = |usable: Resources| Resources {
            memory: free.map_or(usable.memory, |free| free.saturating_mul(1 << 20)),
            ..usable
        };
        all.into_values().map(|(_, usable)| with_free(usable)).collect()
    }

    fn variables(&self) -> (&str, &[&str]) {
        ("SLURM_JOB_ID", &["SLURM*"])
    }

    fn each_node(&self, command: &str, request: &Request) -> Option<String> {
        let (nodes, cpus) = (request.nodes, request.share.cpus);
        Some(format!(
            "exec srun --export=ALL --ntasks={nodes} --ntasks-per-node=1 --cpus-per-task={cpus} --mpi=none --kill-on-bad-exit=0 --wait=0 {command}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::super::sample;
    use super::*;

    fn slurm() -> Slurm {
        Slurm::new(&Batch::default(), |_| None).unwrap()
    }

    #[test]
    fn what_the_test_cluster_lacks_is_translated_and_read() {
        let slurm = slurm();
        let command = slurm.submit(&sample()).join(" ");
        assert!(command.ends_with("--nodes=2 --ntasks-per-node=2 --cpus-per-task=2 --time=25:01:01 --mem=3072M --gres=gpu:1 -A chem script"), "{command}");
        assert_eq!(slurm.read_id("sbatch: 5 hours are left\n12;north\n").unwrap(), "12");
        assert_eq!(slurm.parse_end("CANCELLED by 1000\n"), Some(End::Lost("ended as CANCELLED".into())));
        assert_eq!(slurm.read_list("slurm_load_jobs error\n"), None);
        assert_eq!(slurm.read_list("CLUSTER: north\n"), Some(Vec::new()));
        assert_eq!(slurm.read_list("7|REQUEUE_HOLD|None|j1\n").unwrap()[0].state, State::Waiting);
        let nodes = slurm.read_survey(
            "NodeName=a CPUTot=96 Gres=(null) RealMemory=9000 Partitions=big\n\
             NodeName=b CPUTot=32 Gres=gpu:a100:4(S:0-1),shard:8 RealMemory=4096 CoreSpecCount=1 ThreadsPerCore=2 Partitions=big,gpu\n\
             PartitionName=big Default=NO\nPartitionName=gpu Default=YES MaxMemPerNode=2048",
        );
        assert_eq!(nodes, [Resources { cpus: 30, memory: 2 << 30, gpus: 4 }]);
    }

    #[test]
    fn a_jobs_own_time_and_gpus_win_over_the_sites_options() {
        let request = Request { options: words("-t 1 --gres=tmp:9,gpu:a100:4 --time-min=5"), ..sample() };
        let command = slurm().submit(&request).join(" ");
        assert!(
            command.ends_with("--time=25:01:01 --mem=3072M --gres=gpu:a100:1,tmp:9 --time-min=5 script"),
            "{command}"
        );
    }

    #[test]
    fn every_command_goes_to_the_one_cluster_that_is_chosen() {
        let chosen = |name: &'static str, list: &'static str| {
            Slurm::new(&Batch::default(), move |asked| (asked == name).then(|| list.into()))
        };
        let by_option = Slurm::new(&Batch { options: words("-M north"), ..Batch::default() }, |_| None);
        for slurm in [chosen("SBATCH_CLUSTERS", "north"), chosen("SLURM_CLUSTERS", "north"), by_option] {
            let slurm = slurm.unwrap();
            let single = [slurm.submit(&sample()), slurm.list("ann"), slurm.cancel()];
            for command in single.into_iter().chain(slurm.query_end("7", false)).chain(slurm.survey()) {
                assert_eq!(command[1], "--clusters=north");
            }
        }
        assert!(chosen("SLURM_CLUSTERS", "north,south").is_err());
    }

    #[test]
    fn too_few_nodes_for_now_are_told_from_too_few_for_ever() {
        let may_start = |nodes| {
            let printed = format!(
                "JobId=7 Partition=a NumNodes={nodes}-{nodes}\nPartitionName=a MinNodes=0 TotalNodes=2"
            );
            slurm().parse_stuck_check(&printed, "PartitionNodeLimit", &sample())
        };
        assert_eq!([may_start(2), may_start(3)], [Some(Ok(())), Some(Err("PartitionNodeLimit".into()))]);
    }
}
