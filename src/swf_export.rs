//! Writes finished jobs in the Standard Workload Format. It has no place for text, so names become numbers.

use jiff::Timestamp;
use space_client::{JobInfo, Outcome};
use std::collections::HashMap;

const UNKNOWN: &str = "-1";

#[derive(Default)]
struct Numbers(HashMap<String, usize>);

impl Numbers {
    fn of(&mut self, name: String) -> String {
        let next = self.0.len() + 1;
        self.0.entry(name).or_insert(next).to_string()
    }
}

#[derive(Default)]
pub struct Export {
    start: Timestamp,
    is_precise: bool,
    jobs: u64,
    users: Numbers,
    programs: Numbers,
    sites: Numbers,
}

impl Export {
    pub fn new(start: Timestamp, is_precise: bool) -> Self {
        Self { start, is_precise, ..Self::default() }
    }

    pub fn header(&self) -> String {
        format!(
            "; Version: 2.2\n; Computer: Jobspace\n; UnixStartTime: {}\n\
             ; Note: Each job has its last attempt. An executable is a batch or a step, a queue a batch, and a partition a site.",
            self.start.as_second()
        )
    }

    fn seconds(&self, seconds: f64) -> String {
        format!("{:.*}", if self.is_precise { 3 } else { 0 }, seconds.max(0.0))
    }

    /// None for a job that is not DONE.
    pub fn line(&mut self, submitted: Timestamp, job: &JobInfo) -> Option<String> {
        let status = match job.outcome? {
            Outcome::Succeeded => "1",
            Outcome::Failed => "0",
            Outcome::Cancelled | Outcome::Skipped => "5",
        };
        let is_decisive = |taker: &String| job.taker.as_ref() == Some(taker);
        let attempt = job.history.iter().rfind(|attempt| is_decisive(&attempt.taker));
        let ended = attempt.and_then(|attempt| attempt.ended);
        let taken_for =
            attempt.zip(ended).map(|(attempt, ended)| ended.duration_since(attempt.taken).as_secs_f64());
        let (run, cpus) =
            (job.run_seconds.or(taken_for), attempt.map(|attempt| attempt.cpus.unwrap_or(1).max(1)));
        let wait = ended.zip(run).map(|(ended, run)| ended.duration_since(submitted).as_secs_f64() - run);
        self.jobs += 1;
        let columns = [
            Some(self.jobs.to_string()),
            Some(self.seconds(submitted.duration_since(self.start).as_secs_f64())),
            wait.map(|wait| self.seconds(wait)),
            run.map(|run| self.seconds(run.max(if self.is_precise { 0.001 } else { 1.0 }))),
            cpus.map(|cpus| cpus.to_string()),
            job.cpu_seconds.zip(cpus).map(|(seconds, cpus)| self.seconds(seconds / cpus as f64)),
            job.peak_memory.zip(cpus).map(|(bytes, cpus)| (bytes / 1024 / cpus).to_string()),
            cpus.map(|cpus| cpus.to_string()),
            None,
            None,
            Some(status.into()),
            Some(self.users.of(job.owner.clone())),
            None,
            Some(self.programs.of(format!("{} {}", job.batch, job.step.as_deref().unwrap_or_default()))),
            Some(job.batch.to_string()),
            attempt
                .map(|attempt| self.sites.of(attempt.site.clone().unwrap_or_else(|| attempt.taker.clone()))),
            None,
            None,
        ];
        Some(columns.map(|column| column.unwrap_or_else(|| UNKNOWN.into())).join(" "))
    }
}
