//! Supports Grid Engine.

use super::text::{clock, last_id, megabytes, read_clock, value, words};
use super::{End, Entry, LOG, Request, SCRIPT, Scheduler, State};
use crate::site::Batch;
use space_model::spec::Resources;

pub struct GridEngine(pub Batch);

/// The text of an XML element, found by string search. Job lists can be too large for our XML parser, and these hold no markup.
fn element<'a>(job: &'a str, name: &str) -> Option<&'a str> {
    Some(job.split_once(&format!("<{name}>"))?.1.split_once('<')?.0)
}

/// Works out which limit a job exceeded, since Grid Engine has one code for three. Compares its usage with its and its queue's
/// limits.
fn passed_limit(printed: &str) -> End {
    let queue = printed.split("\nqname").skip(2).find(|queue| {
        queue.split_whitespace().next()
            == value(printed.split("\nhostname").next().unwrap_or_default(), "qname")
    });
    let limits = |name: &'static str| {
        let asked = value(printed, "category").into_iter().flat_map(|category| category.split([' ', ',']));
        let asked = asked.filter_map(move |wish| wish.strip_prefix(name)?.strip_prefix('='));
        asked.chain(
            queue
                .and_then(|queue| value(queue, name))
                .into_iter()
                .flat_map(|hosts| hosts.split([',', '=', ']'])),
        )
    };
    let has_used = |key, name| {
        let used = value(printed, key).and_then(|used| used.trim_end_matches('s').parse::<f64>().ok());
        limits(name).filter_map(read_clock).any(|limit| used.is_some_and(|used| used + 1.0 >= limit as f64))
    };
    match () {
        () if has_used("ru_wallclock", "h_rt") => End::Time,
        () if has_used("cpu", "h_cpu") => End::Limit("h_cpu".into()),
        () if limits("h_vmem").any(|limit| limit != "INFINITY") => End::Limit("h_vmem".into()),
        () => End::Limit("h_rt, h_cpu or h_vmem".into()),
    }
}

impl Scheduler for GridEngine {
    fn submit(&self, request: &Request) -> Vec<String> {
        let Request { name, nodes, share, .. } = request;
        let mut command = words(&format!("qsub -terse -cwd -S /bin/sh -r n -j y -o {LOG} -N {name}"));
        let (slots, Batch { parallel_environment, multi_node_environment, queue, .. }) =
            (nodes * share.cpus, &self.0);
        let environment =
            multi_node_environment.as_ref().filter(|_| *nodes > 1).unwrap_or(parallel_environment);
        let wishes = [
            // `-w e` refuses a job that no queue could run. It ignores load values, so it would refuse every `mem_free` request.
            (share.memory == 0 || request.is_exclusive).then(|| "-w e".into()),
            (slots > 1).then(|| format!("-pe {environment} {slots}")),
            // `mem_free` is per slot. `h_vmem` would kill a job for address space that it never uses.
            (share.memory > 0 && !request.is_exclusive)
                .then(|| format!("-l mem_free={}M", megabytes(share.memory.div_ceil(share.cpus)))),
            (share.gpus > 0).then(|| format!("-l gpu={}", share.gpus)),
            queue.as_ref().map(|queue| format!("-q {queue}")),
        ];
        command.extend(
            wishes
                .iter()
                .flatten()
                .flat_map(|wish| words(wish))
                .chain(request.options.clone())
                .chain(request.time.iter().flat_map(|time| words(&format!("-l h_rt={}", clock(*time)))))
                .chain([SCRIPT.into()]),
        );
        command
    }

    fn read_id(&self, printed: &str) -> Option<String> {
        last_id(printed, |c| c.is_ascii_digit())
    }

    /// Without `-s`, an `sge_qstat` file could hide the jobs that wait.
    fn list(&self, accounts: &str) -> Vec<String> {
        words(&format!("qstat -xml -s prs -u {accounts}"))
    }

    fn read_list(&self, printed: &str) -> Option<Vec<Entry>> {
        let entry = |job| {
            let letters = element(job, "state")?;
            let state = match letters {
                state if state.contains('E') => State::Stuck,
                state if state.ends_with("qw") || state.ends_with('q') => State::Waiting,
                _ => State::Running,
            };
            Some(Entry {
                id: element(job, "JB_job_number")?.into(),
                name: element(job, "JB_name")?.into(),
                state,
                reason: (letters != "qw").then(|| format!("its state is {letters}")),
            })
        };
        printed.trim_end().strip_suffix("</job_info>")?.split("<job_list").skip(1).map(entry).collect()
    }

    fn reasons(&self, ids: &[&str]) -> Option<Vec<String>> {
        Some(words(&format!("qstat -j {}", ids.join(","))))
    }

    fn read_reason(&self, printed: &str, id: &str) -> Option<String> {
        let job = printed.split("job_number:").find(|job| job.split_whitespace().next() == Some(id))?;
        let lines = job.split_once("scheduling info:")?.1.lines().take_while(|line| !line.starts_with('='));
        Some(lines.map(str::trim).take(3).collect::<Vec<_>>().join("; "))
    }

    fn cancel(&self) -> Vec<String> {
        words("qdel")
    }

    fn query_end(&self, id: &str, is_stuck: bool) -> Vec<Vec<String>> {
        match is_stuck {
            true => vec![words(&format!("qstat -j {id}"))],
            false => vec![words(&format!("qacct -j {id}")), words("qconf -sq *")],
        }
    }

    fn parse_end(&self, printed: &str) -> Option<End> {
        if let Some(line) = printed.lines().find(|line| line.starts_with("error reason")) {
            return Some(End::Unstarted(line.rsplit("]: ").next()?.trim().into()));
        }
        let failure = value(printed, "failed")?;
        Some(match failure.split_whitespace().next()? {
            // With codes 12 to 16, only the site's cleanup after the job has failed.
            "0" | "12" | "13" | "14" | "15" | "16" => End::Exited,
            "1" | "3" | "4" | "7" | "8" | "9" | "10" | "11" | "26" | "27" | "28" | "29" | "38" => {
                End::Unstarted(format!("it failed with {failure}").as_str().into())
            }
            "37" => passed_limit(printed),
            "100" => End::Lost("was deleted or killed".into()),
            _ => End::Lost(format!("failed with {failure}")),
        })
    }

    fn survey(&self) -> Vec<Vec<String>> {
        let queue = self.0.queue.iter().flat_map(|queue| ["-q".into(), queue.clone()]);
        vec![words("qstat -f").into_iter().chain(queue).collect()]
    }

    fn read_survey(&self, printed: &str) -> Vec<Resources> {
        let node = |line: &str| {
            let [queue, _, slots, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
            let cpus = slots.rsplit_once('/').filter(|_| queue.contains('@'))?.1.parse().ok()?;
            Some(Resources { cpus, ..Resources::default() })
        };
        printed.lines().filter_map(node).collect()
    }

    fn variables(&self) -> (&str, &[&str]) {
        ("JOB_ID", &["SGE_*", "PE", "PE_HOSTFILE", "JOB_ID", "NSLOTS", "NHOSTS", "ARC", "QUEUE"])
    }

    /// The parallel environment decides how many slots each host gets, so that number is passed to the command.
    fn each_node(&self, command: &str, _: &Request) -> Option<String> {
        self.0.multi_node_environment.as_ref()?;
        Some(format!(
            "while read -r host slots rest; do qrsh -inherit -nostdin -noshell \"$host\" {command} \"$slots\" & done <\"$PE_HOSTFILE\"\nwait"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_behind_a_kill_is_found() {
        let end = |category, wall, cpu| {
            passed_limit(&format!(
                "=====\nqname all.q\nhostname a\nru_wallclock {wall}s\ncpu {cpu}s\ncategory {category}\n\n\
                 qname other.q\nh_rt 00:00:01\nqname all.q\nh_rt 01:00:00\nh_cpu INFINITY,[a=00:10:00]\nh_vmem 1G\n"
            ))
        };
        assert_eq!([end("-l h_rt=60", 61, 0), end("NONE", 3601, 0)], [End::Time, End::Time]);
        assert_eq!(end("-l h_rt=6000", 700, 601), End::Limit("h_cpu".into()));
        assert_eq!(end("-l h_rt=60", 5, 5), End::Limit("h_vmem".into()));
    }

    #[test]
    fn a_failure_before_the_job_is_told_from_one_after_it() {
        let end = |failure| GridEngine(Batch::default()).parse_end(&format!("failed       {failure}\n"));
        assert!(
            matches!(end("8   : in prolog"), Some(End::Unstarted(why)) if why.to_string().contains("prolog"))
        );
        assert_eq!(end("15  : in epilog"), Some(End::Exited));
        assert!(matches!(end("100 : assumedly after job"), Some(End::Lost(_))));
    }
}
