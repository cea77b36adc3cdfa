//! Supports OpenPBS, PBS Professional and Torque. Torque's commands have the same names, but differ in most other ways.

mod nodes;
#[cfg(test)]
mod tests;

use super::text::{clock, last_id, megabytes, read_clock, take_option, value, words};
use super::{End, Entry, KILLED, LOG, Request, SCRIPT, Scheduler, State};
use crate::site::Batch;
use space_model::spec::Resources;
use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::time::Duration;

/// Prefixes of the comments that PBS puts on jobs that it will never run.
const NEVER_STARTS: [&str; 2] = ["Can Never Run", "job held, too many failed attempts"];
/// How PBS tells a job, on its standard error, which limit it has passed.
const KILL_NOTICE: &str = "PBS: job killed: ";

pub struct Pbs {
    batch: Batch,
    is_torque: bool,
    node_resources: OnceLock<BTreeSet<String>>,
}

impl Pbs {
    pub fn new(batch: Batch, is_torque: bool) -> Self {
        Self { batch, is_torque, node_resources: OnceLock::new() }
    }

    fn queue(&self) -> Option<String> {
        take_option(&mut self.batch.options.clone(), &["-q"])
            .map(|(_, queue)| queue)
            .or(self.batch.queue.clone())
    }

    /// Splits the options into per-node resources, formatted for `select`, and the rest. OpenPBS refuses per-node resources that
    /// are given outside `select`.
    fn split_options(&self, options: &[String]) -> (String, Vec<String>) {
        let is_of_node = |wish: &&str| {
            let name = wish.split('=').next().unwrap_or_default().to_lowercase();
            !self.is_torque && self.node_resources.get().is_some_and(|names| names.contains(&name))
        };
        let (mut chunk, mut others, mut given) = (String::new(), Vec::new(), options.iter());
        while let Some(word) = given.next() {
            let list = match word.strip_prefix("-l") {
                Some("") => given.next().map_or("", String::as_str),
                Some(list) => list.trim_start(),
                None => {
                    others.push(word.clone());
                    continue;
                }
            };
            let (of_node, of_job): (Vec<_>, Vec<_>) = list.split(',').partition(is_of_node);
            chunk.extend(of_node.iter().map(|wish| format!(":{wish}")));
            others
                .extend((!of_job.is_empty()).then(|| ["-l".into(), of_job.join(",")]).into_iter().flatten());
        }
        (chunk, others)
    }

    /// The shell for `qsub -S`. Torque kills the whole job once its shell dies of SIGTERM, so the script itself serves as the
    /// shell.
    fn shell(&self, request: &Request) -> String {
        let script = request.folder.join(SCRIPT).to_string_lossy().into_owned();
        let is_usable =
            self.is_torque && script.starts_with('/') && !script.contains([',', '@', ' ', '"', '\'']);
        if is_usable { script } else { "/bin/sh".into() }
    }
}

/// A job id without its server name, which `qstat` truncates.
fn number(id: &str) -> String {
    id.split('.').next().unwrap_or_default().into()
}

impl Scheduler for Pbs {
    fn submit(&self, request: &Request) -> Vec<String> {
        let Request { name, nodes, share: Resources { cpus, memory, gpus }, .. } = request;
        let when = |is_wanted: bool, text: String| if is_wanted { text } else { String::new() };
        let (has_memory, memory) = (*memory > 0, megabytes(*memory));
        let (chunk, options) = self.split_options(&request.options);
        // The site's options may set these resources too. The job's own value wins, if it has one.
        let own = [("ncpus", *cpus), ("mpiprocs", 1), ("ngpus", *gpus), ("mem", memory)];
        let is_ours =
            |wish: &&str| own.iter().any(|(name, count)| *count > 0 && wish.split('=').next() == Some(name));
        let chunk = chunk.split(':').filter(|wish| !is_ours(wish)).collect::<Vec<_>>().join(":");
        let resources = match self.is_torque {
            true => [
                format!("nodes={nodes}:ppn={cpus}"),
                when(*gpus > 0, format!(":gpus={gpus}")),
                when(has_memory, format!(" -l mem={}mb", memory * nodes)),
                when(request.is_exclusive, " -n".into()),
            ],
            false => [
                format!("select={nodes}:ncpus={cpus}:mpiprocs={}", request.per_node.unwrap_or(1)),
                when(*gpus > 0, format!(":ngpus={gpus}")),
                when(has_memory, format!(":mem={memory}mb")) + &chunk,
                when(
                    request.is_exclusive || *nodes > 1,
                    format!(" -l place=scatter{}", when(request.is_exclusive, ":excl".into())),
                ),
            ],
        };
        let time = request.time.into_iter().flat_map(|time| words(&format!("-l walltime={}", clock(time))));
        // PBS would copy output back after its folder is removed, and send a mail for each such failure. In a private sandbox,
        // the output can be read while the job runs, and is removed with the sandbox.
        let output = if self.is_torque { "-o /dev/null" } else { "-k oe -W sandbox=PRIVATE" };
        let mut command = words(&format!("qsub -S {} -r n -j oe {output} -N {name} -l", self.shell(request)));
        command.extend(words(&resources.concat()));
        command.extend(self.batch.queue.iter().flat_map(|queue| ["-q".into(), queue.clone()]));
        command.extend(options.into_iter().chain(time).chain([SCRIPT.into()]));
        command
    }

    fn read_id(&self, printed: &str) -> Option<String> {
        last_id(printed, |c| !c.is_whitespace())
    }

    /// By default OpenPBS forgets a finished job, so the script saves its kill message. Each node writes to the log itself.
    fn script(&self, command: &str, mailbox: &str, spread: Option<&Request>) -> String {
        let on_node = format!("/bin/sh {mailbox}/{SCRIPT} node");
        let start =
            spread.and_then(|request| self.each_node(&on_node, request)).unwrap_or_else(|| command.into());
        format!(
            "#!/bin/sh -l
output=$(readlink /proc/$$/fd/1)
exec >>{mailbox}/{LOG} 2>&1
[ \"${{1-}}\" != node ] || exec {command}
[ -f \"$output\" ] || output=/dev/null
exec <\"$output\"
note_kill() {{ grep '{KILL_NOTICE}' >>{mailbox}/{KILLED}; exec </dev/null; }}
trap note_kill TERM
{start} &
wait || wait
"
        )
    }

    /// Uses the table format, since OpenPBS can print invalid JSON and does not support JSON with `-u`.
    fn list(&self, accounts: &str) -> Vec<String> {
        words(&format!("qstat {}-s -u {accounts}", if self.is_torque { "" } else { "-w " }))
    }

    fn read_list(&self, printed: &str) -> Option<Vec<Entry>> {
        let Some((_, rows)) = printed.split_once("\n---") else {
            return printed.trim().is_empty().then(Vec::new);
        };
        let entry = |(line, next): (&str, &str)| {
            let row = Some(line).filter(|line| !line.starts_with(' '))?;
            let [id, _, _, name, .., state, _] = row.split_whitespace().collect::<Vec<_>>()[..] else {
                return None;
            };
            let comment =
                Some(next.trim()).filter(|comment| next.starts_with(' ') && !["", "--"].contains(comment));
            let is_hopeless =
                comment.is_some_and(|comment| NEVER_STARTS.iter().any(|start| comment.starts_with(start)));
            let reason = comment.or((state == "H").then_some("it is held")).map(String::from);
            let state = match state {
                "Q" | "H" if is_hopeless => State::Stuck,
                "Q" | "W" | "T" | "H" => State::Waiting,
                // The list does not say how the job ended. Leaving it out makes the caller ask for that.
                "C" | "F" | "X" => return None,
                _ => State::Running,
            };
            Some(Entry { id: number(id), name: name.into(), state, reason })
        };
        // An indented line below a job is its comment.
        Some(rows.lines().zip(rows.lines().skip(1).chain([""])).skip(1).filter_map(entry).collect())
    }

    fn cancel(&self) -> Vec<String> {
        words("qdel")
    }

    /// `-x` means history in OpenPBS, but XML output in Torque.
    fn query_end(&self, id: &str, is_stuck: bool) -> Vec<Vec<String>> {
        let command = words(&format!("qstat {}-f {id}", if self.is_torque { "" } else { "-x " }));
        Vec::from_iter((!is_stuck).then_some(command))
    }

    fn parse_end(&self, printed: &str) -> Option<End> {
        if let Some((_, notice)) = printed.split_once(KILL_NOTICE) {
            return Some(match notice.split_whitespace().next()? {
                "walltime" => End::Time,
                "mem" | "vmem" => End::Memory,
                limit => End::Limit(limit.into()),
            });
        }
        let seconds = |key| read_clock(value(printed, key)?);
        let is_late = seconds("resources_used.walltime")
            .zip(seconds("Resource_List.walltime"))
            .is_some_and(|(used, most)| used >= most);
        Some(match (value(printed, "exit_status")?.parse::<i32>().ok()?, self.is_torque) {
            (-29, false) | (-11, true) => End::Time,
            (-28, false) | (-12, true) => End::Limit("cput".into()),
            (-27 | -26, false) | (-10, true) => End::Memory,
            (status @ (-2 | -1), _)
            | (status @ (-23 | -21 | -17 | -13 | -10), false)
            | (status @ (-9 | -8), true) => {
                End::Unstarted(format!("its node gave it up with the status {status}").as_str().into())
            }
            (256.., _) if is_late => End::Time,
            (0..256, _) => End::Exited,
            (status, _) => End::Lost(format!("ended with the status {status}")),
        })
    }

    fn survey(&self) -> Vec<Vec<String>> {
        ["pbsnodes -a", "qstat -Q -f", "qstat -B -f"].map(words).into()
    }

    fn read_survey(&self, printed: &str) -> Vec<Resources> {
        self.node_resources.set(nodes::resource_names(printed)).ok();
        nodes::of_queue(printed, self.queue().as_deref())
    }

    fn read_longest(&self, survey: &str) -> Option<Duration> {
        nodes::longest(survey, self.queue().as_deref()).map(Duration::from_secs)
    }

    fn variables(&self) -> (&str, &[&str]) {
        ("PBS_JOBID", &["PBS_*", "NCPUS"])
    }

    fn each_node(&self, command: &str, _: &Request) -> Option<String> {
        Some(match self.is_torque {
            true => format!("pbsdsh -u {command}"),
            false => format!(
                "for host in $(sort -u \"$PBS_NODEFILE\"); do pbs_tmrsh \"$host\" {command} & done\n:"
            ),
        })
    }
}
