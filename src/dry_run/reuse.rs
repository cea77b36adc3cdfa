//! Finds out which jobs of a dry run would reuse a result, and why the others would run.

use crate::connect::Connect;
use crate::failure::Result;
use crate::terminal::{PROCESS, warn};
use futures_util::TryStreamExt;
use space_client::submission::{JobOptions, Submission, Work};
use space_client::{Client, Error, JobInfo};
use space_model::job::WOULD_RUN;
use space_model::text::counted;
use std::collections::HashMap;
use std::path::Path;

/// Where the jobs would run.
pub enum Place<'a> {
    Server,
    /// With `--local`, and perhaps a site file.
    Local(Option<&'a Path>),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Action {
    Reused,
    Runs,
    /// It waits for a job that runs, whose outputs nobody knows yet.
    Undecided,
    Skipped,
}

pub struct Verdict {
    pub is_reused: bool,
    pub why: String,
}

/// What would happen to each job, in job order. It is empty if that is not known.
#[derive(Default)]
pub struct Verdicts {
    jobs: Vec<(Action, String)>,
    /// The positions of each step's jobs.
    steps: HashMap<String, Vec<usize>>,
}

impl Verdicts {
    fn add(&mut self, job: JobInfo, has_runs: bool) {
        let reason = job.reason.unwrap_or_default();
        let entry = match reason.strip_prefix(WOULD_RUN) {
            _ if job.reused => {
                (Action::Reused, format!("reuses the result of job {}", job.reused_from.unwrap_or_default()))
            }
            Some(why) => (Action::Runs, format!("runs: {why}")),
            None if has_runs && reason.starts_with("it depends on") => (
                Action::Undecided,
                "waits for a job that runs, and runs if its inputs come out different".into(),
            ),
            // This includes the placeholder of a step that has fanned out.
            None => (
                Action::Skipped,
                if reason.is_empty() { "has no jobs".into() } else { format!("is skipped: {reason}") },
            ),
        };
        job.step.into_iter().for_each(|step| self.steps.entry(step).or_default().push(self.jobs.len()));
        self.jobs.push(entry);
    }

    /// The verdict on a job, or on all jobs of the step that it stands for until that fans out.
    pub fn of(&self, index: u64, fanning_step: Option<&str>) -> Option<Verdict> {
        let own = [index as usize - 1];
        let positions = fanning_step.and_then(|step| self.steps.get(step)).map_or(&own[..], Vec::as_slice);
        let jobs: Vec<_> = positions.iter().filter_map(|position| self.jobs.get(*position)).collect();
        let reused = jobs.iter().filter(|(action, _)| *action == Action::Reused).count();
        let why = match (&jobs[..], jobs.iter().find(|(action, _)| *action != Action::Reused)) {
            ([], _) => return None,
            ([(_, why)], _) => why.clone(),
            (_, None) => format!("reuses the results of all its {}", counted(reused as u64, "job")),
            (_, Some((_, why))) => {
                format!("reuses {reused} of {} results, and the first other job {why}", jobs.len())
            }
        };
        Some(Verdict { is_reused: reused == jobs.len(), why })
    }

    /// Such as `3 would be reused, 1 would run; `.
    pub fn summary(&self) -> String {
        let kinds = [
            (Action::Reused, "would be reused"),
            (Action::Runs, "would run"),
            (Action::Undecided, "may run"),
        ];
        let counts = kinds
            .map(|(kind, words)| (self.jobs.iter().filter(|(action, _)| *action == kind).count(), words));
        let counts: Vec<_> = counts
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, words)| format!("{count} {words}"))
            .collect();
        if counts.is_empty() { String::new() } else { counts.join(", ") + "; " }
    }
}

async fn ask_server(mut submission: Submission, client: &Client) -> Result<(Work, Verdicts)> {
    let work = submission.work_mut().clone();
    let batch = submission.submit_dry_run(client).await?.batch;
    client.wait(batch).await?;
    let strip = |mut job: JobInfo| {
        (job.stdout, job.stderr, job.files, job.values) = Default::default();
        job
    };
    let jobs: Vec<_> =
        client.results_in_order(batch, 0).map_ok(|finished| strip(finished.job)).try_collect().await?;
    client.purge(batch).await?;
    let has_runs =
        jobs.iter().any(|job| job.reason.as_ref().is_some_and(|reason| reason.starts_with(WOULD_RUN)));
    let mut verdicts = Verdicts::default();
    jobs.into_iter().for_each(|job| verdicts.add(job, has_runs));
    Ok((work, verdicts))
}

/// Reads the jobs, and asks the server or the local cache about them.
pub async fn ask(options: &JobOptions, place: Place<'_>, connect: &Connect) -> Result<(Work, Verdicts)> {
    match place {
        #[cfg(feature = "local")]
        Place::Local(site_file) => {
            let submission = crate::local::read(options, site_file).await?;
            crate::local::with_cache(async |client| ask_server(submission, client).await).await
        }
        #[cfg(not(feature = "local"))]
        Place::Local(_site_file) => Err(crate::failure::needs_local_feature("--local")),
        Place::Server => match connect.client() {
            Err(Error::NoServer(_)) => {
                warn("no server was found, so this does not show which jobs would be reused");
                Ok((Submission::read(options, &PROCESS, None).await?.into_work(), Verdicts::default()))
            }
            client => {
                let client = client?;
                ask_server(Submission::read(options, &PROCESS, Some(&client)).await?, &client).await
            }
        },
    }
}
