//! Parses the file that gives some of a trace's executables a range of processes.

use super::reading::{each_line, milliseconds, number};
use crate::failure::{Result, usage};
use space_client::submission::input_name;
use space_core::replay::{Job, Range};
use space_model::text::excerpt;
use std::collections::HashMap;
use std::path::Path;

/// Each line is `EXECUTABLE LEAST-MOST SERIAL`.
pub fn add(jobs: &mut [Job], path: &Path, text: &str) -> Result {
    let mut ranges = HashMap::new();
    each_line(path, text, |line| {
        let [task, range, serial] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err("a range is EXECUTABLE LEAST-MOST SERIAL, as in 7 4-64 0.05".into());
        };
        let ends = range.split_once('-').and_then(|(least, most)| least.parse().ok().zip(most.parse().ok()));
        let Some((least, most)) = ends.filter(|(least, most)| (1..=*most).contains(least)) else {
            return Err(format!("{:?} is no range of processes, such as 4-64", excerpt(range)));
        };
        let serial_part = number(serial, "the serial part")?;
        if !(0.0..=1.0).contains(&serial_part) {
            return Err(format!("the serial part is {serial_part}, and must lie between 0 and 1"));
        }
        ranges.insert(number(task, "the executable")? as i64, Range { least, most, serial_part });
        Ok(())
    })?;
    jobs.iter_mut().for_each(|job| job.range = ranges.get(&job.task).copied());
    if jobs.iter().all(|job| job.range.is_none()) {
        usage!("{} names no executable of the trace", input_name(path));
    }
    // The clock of a replay must not overflow.
    let too_long = |job: &&Job| milliseconds(job.run_with(job.least_cpus()) as f64 / 1000.0, "").is_err();
    if let Some(job) = jobs.iter().find(too_long) {
        usage!("executable {} would run for more than 20 years with its fewest processes", job.task);
    }
    Ok(())
}
