//! Parses traces in the Standard Workload Format of the Parallel Workloads Archive.

use super::reading::{each_line, milliseconds, number};
use crate::failure::Result;
use space_core::replay::Job;
use std::path::Path;

const COLUMNS: [&str; 18] = [
    "the job's number",
    "the submit time",
    "the wait",
    "the run time",
    "the number of CPUs",
    "the CPU time",
    "the memory used",
    "the number of CPUs requested",
    "the time requested",
    "the memory requested",
    "the status",
    "the user",
    "the group",
    "the executable",
    "the queue",
    "the partition",
    "the preceding job",
    "the think time",
];

#[derive(Default)]
pub struct Trace {
    /// In the order of their submission, the first at 0.
    pub jobs: Vec<Job>,
    /// How many jobs were left out for having no run time or no CPUs, such as those cancelled in the queue.
    pub unknown: u64,
    /// The first submit time as written in the file. `epoch` is the Unix time of the file's time 0, if the header gives it.
    pub first_submit: f64,
    pub epoch: Option<f64>,
}

fn values(line: &str) -> Result<[f64; COLUMNS.len()], String> {
    let (mut words, mut values) = (line.split_ascii_whitespace(), [0.0; COLUMNS.len()]);
    let miscounted = || {
        format!(
            "a job has {} columns, and this line has {}",
            COLUMNS.len(),
            line.split_ascii_whitespace().count()
        )
    };
    for (value, what) in values.iter_mut().zip(COLUMNS) {
        *value = number(words.next().ok_or_else(miscounted)?, what)?;
    }
    words.next().map_or(Ok(values), |_| Err(miscounted()))
}

/// With a `density` above 1, the jobs arrive that many times as fast.
pub fn read(path: &Path, text: &str, density: f64) -> Result<Trace> {
    let (mut submitted, mut unknown) = (Vec::new(), 0);
    each_line(path, text, |line| {
        let [_, submit, _, run, cpus, _, _, wanted, limit, _, _, user, _, program, queue, ..] = values(line)?;
        let cpus = if cpus > 0.0 { cpus } else { wanted };
        if submit < 0.0 {
            return Err("the submit time is negative".into());
        } else if run < 0.0 || cpus <= 0.0 {
            unknown += 1;
            return Ok(());
        }
        // A time limit that the job exceeded was evidently not enforced, so it is dropped.
        let limit = milliseconds(limit, "").ok().filter(|milliseconds| *milliseconds > 0 && limit >= run);
        let (user, task) = (user as i64, if program < 0.0 { queue } else { program } as i64);
        let job = Job {
            submit: 0,
            run: milliseconds(run, COLUMNS[3])?,
            limit,
            cpus: (cpus.ceil() as u32).into(),
            user,
            task,
            range: None,
        };
        // Some logs count from 1970.
        let first = submitted.first().map_or(submit, |(first, _)| *first);
        milliseconds((submit - first).abs() / density, "the time since the first job")?;
        submitted.push((submit, job));
        Ok(())
    })?;
    submitted.sort_by(|a, b| a.0.total_cmp(&b.0));
    let first_submit = submitted.first().map_or(0.0, |(first, _)| *first);
    let shifted = |(submit, job): (f64, Job)| Job {
        submit: ((submit - first_submit) * 1000.0 / density).round() as u64,
        ..job
    };
    let header = text.lines().take_while(|line| line.trim().is_empty() || line.trim().starts_with(';'));
    let epoch = header.filter_map(|line| line.split_once("UnixStartTime:")?.1.trim().parse().ok()).next();
    Ok(Trace { jobs: submitted.into_iter().map(shifted).collect(), unknown, first_submit, epoch })
}
