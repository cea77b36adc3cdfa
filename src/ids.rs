//! Parses and resolves the job IDs and filters that a command is given.

use crate::connect::Connect;
use crate::failure::{ErrorContext, Exit, Result, usage};
use crate::progress::Progress;
use crate::results::bindings;
use crate::terminal::{PROCESS, note};
use clap::Args;
use futures_util::{StreamExt, TryStreamExt, stream};
use space_client::{BatchStatus, Client, Id, Items, JobFilter, JobInfo, Outcome, StepStatus};
use space_model::text;
use space_model::workflow::stem;
use std::collections::{HashMap, HashSet};
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

#[derive(Args, Debug)]
pub struct Ids {
    /// A batch (12), a job (12.7), a range (12.1-50), or - for IDs on standard input. "last" or a name can stand for the 12
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Only the jobs that have this value; for the value of {}, write =VALUE
    #[arg(long = "where", value_name = "NAME=VALUE")]
    conditions: Vec<String>,
    /// Only the jobs of this step of a workflow
    #[arg(long = "step", value_name = "NAME")]
    steps: Vec<String>,
}

/// Why `--step` or `--where` may come to select further jobs.
pub enum Undecided {
    Open(Id),
    /// A step that has yet to fan out, or an option that may yet be chosen, with its jobs so far.
    Step(String, Id),
}

impl Undecided {
    async fn wait(&self, client: &Client) -> Result {
        match self {
            Self::Open(id) => {
                note(format_args!("waiting for {} to be closed, since more jobs may match", described(id)));
                while client.status_within(id.clone(), Duration::from_millis(250)).await?.open {}
            }
            Self::Step(_, job) => _ = Progress::new(0).follow(client, job, false).await?,
        }
        Ok(())
    }
}

impl std::fmt::Display for Undecided {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Open(id) => {
                write!(out, "{} is open, so more jobs may come; see `space close`", described(id))
            }
            Self::Step(name, _) => {
                write!(
                    out,
                    "the step {name} has not ended, so the jobs are not known yet; see `space status`"
                )
            }
        }
    }
}

fn is_unfinished(step: &StepStatus) -> bool {
    step.waiting + step.new + step.submitted > 0
}

/// An unfinished step on which it depends what jobs the named ones have: one that has yet to fan out, or an option of a
/// `first-of` step that has not chosen.
fn deciding_step<'a>(
    steps: &'a [StepStatus],
    named: impl Iterator<Item = &'a StepStatus>,
) -> Option<&'a StepStatus> {
    let by_name: HashMap<_, _> = steps.iter().map(|step| (&*step.name, step)).collect();
    let (mut due, mut seen) = (Vec::from_iter(named.map(|step| (&*step.name, false))), HashSet::new());
    while let Some((name, is_option)) = due.pop() {
        let Some(step) = by_name.get(name).filter(|_| seen.insert((name, is_option))) else { continue };
        if is_unfinished(step) && (is_option || step.fans_out) {
            return Some(step);
        }
        match &step.stands_for {
            Some(chosen) => due.push((chosen, is_option)),
            None => due.extend(step.first_of.iter().rev().map(|option| (&*option.from, true))),
        }
    }
    None
}

/// Fails if nothing is left of a range, as the server does for a single job or a batch.
pub fn check_not_purged(id: &Id, status: &BatchStatus) -> Result {
    if matches!(id, Id::Range(..)) && status.jobs == 0 && status.purged > 0 && !status.open {
        return Err(Exit::Server.because(format_args!("the jobs {id} were purged")));
    }
    Ok(())
}

/// The jobs of each ID in turn, or all jobs if there are no IDs.
pub fn jobs(client: &Client, ids: Option<Vec<Id>>, outcome: Option<Outcome>) -> Items<JobInfo> {
    let (client, ids) = (client.clone(), ids.map_or(vec![None], |ids| ids.into_iter().map(Some).collect()));
    Box::pin(stream::iter(ids).flat_map(move |within| {
        let mut filter = JobFilter::default();
        (filter.within, filter.outcome) = (within, outcome);
        client.jobs(&filter)
    }))
}

/// Returns for each ID a client that is pinned to the batch which the ID names now. A restore from backup can reuse batch
/// numbers, and a command that waits for the IDs one by one must not switch to the new batch.
pub async fn followers(client: &Client, ids: &[Id]) -> Result<Vec<Client>> {
    let (mut followers, mut by_batch) = (Vec::new(), HashMap::<u64, Client>::new());
    for id in ids {
        let known = match id {
            Id::Batch(batch) | Id::Job(batch, _) | Id::Range(batch, _) => by_batch.get(batch).cloned(),
            _ => None,
        };
        followers.push(match known {
            Some(follower) => follower,
            None => {
                let status = client.status_through_outage(id.clone()).await?;
                by_batch.entry(status.batch).or_insert_with(|| client.following(&status)).clone()
            }
        });
    }
    Ok(followers)
}

/// The ID with a word in front, for the start of a message, where a bare number would read as a count.
pub fn described(id: &Id) -> String {
    let kind = match id {
        Id::Batch(_) | Id::Last => "batch",
        Id::Range(..) => "range",
        _ => "job",
    };
    format!("{kind} {id}")
}

/// With `--local`, makes `last` mean the kept run. Its store may also hold later runs of other folders.
pub fn within_kept_run(id: String, connect: &Connect) -> String {
    match &connect.local {
        Some((_, batch)) if id.split('.').next() == Some("last") => {
            id.replacen("last", &batch.to_string(), 1)
        }
        _ => id,
    }
}

impl Ids {
    /// With `--local`, makes `last` and no ID at all mean the kept run.
    pub fn within_kept_run(mut self, connect: &Connect) -> Self {
        self.ids.extend((self.ids.is_empty() && connect.local.is_some()).then(|| "last".into()));
        self.ids = self.ids.into_iter().map(|id| within_kept_run(id, connect)).collect();
        self
    }

    /// The jobs that are selected now.
    pub async fn required(&self, client: &Client) -> Result<Vec<Id>> {
        Ok(self.select(client, Some(self.required_typed(client).await?)).await?.unwrap_or_default())
    }

    /// None if the user named nothing.
    pub async fn optional(&self, client: &Client) -> Result<Option<Vec<Id>>> {
        self.select(client, Some(self.typed(client).await?).filter(|_| !self.ids.is_empty())).await
    }

    /// The jobs that are selected now, and why further ones may come to be.
    pub async fn so_far(&self, client: &Client) -> Result<(Vec<Id>, Option<Undecided>)> {
        let typed = self.required_typed(client).await?;
        let mut undecided = None;
        for id in &typed {
            if undecided.is_none() {
                undecided = self.undecided(client, id).await?;
            }
        }
        Ok((self.select(client, Some(typed)).await?.unwrap_or_default(), undecided))
    }

    /// Waits until it is known which jobs are selected, and returns them.
    pub async fn once_decided(&self, client: &Client, deadline: Instant) -> Result<Vec<Id>> {
        let typed = self.required_typed(client).await?;
        for id in &typed {
            let Some(mut undecided) = self.undecided(client, id).await? else { continue };
            let client = client.following(&client.status(id.clone()).await?);
            loop {
                let waited = timeout_at(deadline, undecided.wait(&client)).await;
                waited.map_err(|_| Exit::Timeout.because(format_args!("timed out; {undecided}")))??;
                let Some(next) = self.undecided(&client, id).await? else { break };
                undecided = next;
            }
        }
        Ok(self.select(client, Some(typed)).await?.unwrap_or_default())
    }

    /// What must happen before `--step` and `--where` have all their jobs in this ID.
    async fn undecided(&self, client: &Client, id: &Id) -> Result<Option<Undecided>> {
        if self.steps.len() + self.conditions.len() == 0 || matches!(id, Id::Job(..)) {
            return Ok(None);
        }
        let status = client.status(id.clone()).await?;
        if status.steps == 0 || !matches!(id, Id::Batch(_)) {
            return Ok((status.open && self.steps.is_empty()).then(|| Undecided::Open(id.clone())));
        }
        let steps = client.steps(id.clone()).await?.steps;
        let is_named =
            |step: &&StepStatus| self.steps.iter().any(|name| step.name == *name || stem(&step.name) == name);
        let step = if self.steps.is_empty() {
            steps.iter().find(|step| step.fans_out && is_unfinished(step))
        } else {
            deciding_step(&steps, steps.iter().filter(is_named))
        };
        let job = step.and_then(|step| Some((&step.name, step.id.as_ref()?)));
        job.map(|(name, jobs)| Ok(Undecided::Step(name.clone(), jobs.parse()?))).transpose()
    }

    async fn required_typed(&self, client: &Client) -> Result<Vec<Id>> {
        if self.ids.is_empty() {
            usage!(
                "name the jobs: a batch (12), a job (12.7), a range (12.1-50), \"last\", or - for IDs on standard input"
            );
        }
        self.typed(client).await
    }

    async fn typed(&self, client: &Client) -> Result<Vec<Id>> {
        let mut typed = Vec::new();
        for given in &self.ids {
            if given == "-" {
                let bytes = PROCESS.read_list(given.as_ref(), None)?;
                for (number, line) in text::lines(&text::decode(&bytes, None)?) {
                    typed.push(line.trim().parse().within(format_args!("standard input, line {number}"))?);
                }
            } else {
                typed.push(given.parse()?);
            }
        }
        Ok(stream::iter(typed).then(|id| client.resolve(id)).try_collect().await?)
    }

    /// Applies `--step` and `--where`.
    async fn select(&self, client: &Client, mut ids: Option<Vec<Id>>) -> Result<Option<Vec<Id>>> {
        if !self.steps.is_empty() {
            ids = Some(self.of_steps(client, ids.unwrap_or_default()).await?);
        }
        if self.conditions.is_empty() {
            Ok(ids)
        } else {
            self.narrow(jobs(client, ids, None)).await.map(Some)
        }
    }

    /// Resolves `--step` to job IDs. A `first-of` step gives the jobs of the step that it chose. A name without brackets, such
    /// as `fit`, selects `fit[1]`, `fit[2]` and so on.
    async fn of_steps(&self, client: &Client, workflows: Vec<Id>) -> Result<Vec<Id>> {
        let mut ids = Vec::new();
        if workflows.is_empty() || workflows.iter().any(|id| !matches!(id, Id::Batch(_))) {
            usage!("--step needs a whole workflow, as in: 12 --step {}", self.steps[0]);
        }
        for workflow in workflows {
            let steps = client.steps(workflow.clone()).await?.steps;
            for wanted in &self.steps {
                let Some(found) = steps
                    .iter()
                    .find(|step| step.name == *wanted)
                    .or_else(|| steps.iter().find(|step| stem(&step.name) == wanted))
                else {
                    usage!("{workflow} has no step {wanted}; `space status {workflow}` lists them");
                };
                let is_wanted = |step: &&StepStatus| match &found.stands_for {
                    Some(name) => step.name == *name,
                    None if found.name == *wanted && found.first_of.is_empty() => step.name == *wanted,
                    None => {
                        stem(&step.name) == wanted || found.first_of.iter().any(|edge| edge.from == step.name)
                    }
                };
                for id in steps.iter().filter(is_wanted).filter_map(|step| step.id.as_ref()) {
                    ids.push(id.parse()?);
                }
            }
        }
        Ok(ids)
    }

    async fn narrow(&self, mut jobs: Items<JobInfo>) -> Result<Vec<Id>> {
        let mut conditions = Vec::new();
        for condition in &self.conditions {
            let Some((name, value)) = condition.split_once('=') else {
                usage!("--where needs NAME=VALUE, not \"{condition}\"")
            };
            conditions.push((name.trim_start_matches('{').trim_end_matches('}'), value));
        }
        let mut ids: Vec<Id> = Vec::new();
        while let Some(job) = jobs.try_next().await? {
            let values = bindings(&job);
            match ids.last_mut() {
                _ if conditions.iter().any(|(name, value)| values.get(name) != Some(value)) => {}
                Some(Id::Range(batch, run)) if *batch == job.batch && run.end() + 1 == job.index => {
                    *run = *run.start()..=job.index
                }
                _ => ids.push(Id::Range(job.batch, job.index..=job.index)),
            }
        }
        if ids.is_empty() {
            usage!("no job has {}; `space jobs` shows each job's values", self.conditions.join(" and "));
        }
        Ok(ids)
    }
}
