//! Asks the server for the front's jobs. Batches that were not submitted with `sbatch` are never among them.

use super::jobs::{Batch, Job};
use crate::failure::{Result, usage};
use crate::slurm::request::Request;
use crate::slurm::values::Array;
use futures_util::TryStreamExt;
use jiff::Timestamp;
use space_client::{Client, Id};
use space_model::slurm::APPLICATION;
use space_model::wire::{BatchSummary, JobSummary, SummaryQuery};
use space_model::{id, limits};
use std::collections::BTreeMap;
use std::rc::Rc;

#[derive(Default)]
pub struct Query<'a> {
    /// Without these, it is about all unfinished jobs and those of `finished_since`.
    pub ids: Option<Vec<Id>>,
    /// This only narrows the search to the caller's own jobs. Those of other names may be among the results.
    pub name: Option<&'a str>,
    pub finished_since: Option<Timestamp>,
    pub without_jobs: bool,
    pub without_done_jobs: bool,
}

fn batch(summary: &BatchSummary) -> Option<Batch> {
    let request = Request::from_arguments(&summary.arguments)?;
    Some(Batch {
        id: summary.batch,
        owner: summary.owner.clone(),
        is_own: summary.is_own,
        submitted: summary.created,
        finished: summary.finished,
        blocked: summary.blocked.clone(),
        array: request.array(),
        request,
    })
}

impl Query<'_> {
    async fn ask(&self, client: &Client) -> Result<Vec<BatchSummary>> {
        let query = SummaryQuery {
            application: APPLICATION.into(),
            name: self.name.filter(|name| id::check_name("", name).is_ok()).map(String::from),
            finished_since: self.finished_since,
            without_jobs: self.without_jobs,
            without_done_jobs: self.without_done_jobs,
            ..SummaryQuery::default()
        };
        let Some(ids) = &self.ids else { return Ok(client.summaries(query).try_collect().await?) };
        let mut all = Vec::new();
        for ids in ids.chunks(limits::PAGE_ITEMS) {
            let query = SummaryQuery { ids: ids.iter().map(Id::to_string).collect(), ..query.clone() };
            all.extend(client.summaries(query).try_collect::<Vec<_>>().await?);
        }
        Ok(all)
    }

    pub async fn batches(&self, client: &Client) -> Result<Vec<Batch>> {
        Ok(self.ask(client).await?.iter().filter_map(batch).collect())
    }

    /// In the order of their ids. With `by_task`, each task of an array is listed by itself.
    pub async fn jobs(&self, client: &Client, by_task: bool) -> Result<Vec<Job>> {
        let mut batches = BTreeMap::new();
        for summary in self.ask(client).await? {
            let (known, jobs) = batches
                .entry(summary.batch)
                .or_insert_with(|| (batch(&summary).map(Rc::new), BTreeMap::new()));
            for job in summary.jobs.into_iter().filter(|_| known.is_some()) {
                // What comes later is newer.
                let earlier = jobs
                    .range(..=job.last)
                    .rev()
                    .take_while(|(_, old): &(_, &JobSummary)| old.last >= job.first);
                for first in earlier.map(|(first, _)| *first).collect::<Vec<u64>>() {
                    let Some(old) = jobs.remove(&first) else { continue };
                    let parts = [(old.first, job.first - 1), (job.last + 1, old.last)]
                        .into_iter()
                        .filter(|(first, last)| first <= last);
                    jobs.extend(
                        parts.map(|(first, last)| (first, JobSummary { first, last, ..old.clone() })),
                    );
                }
                jobs.insert(job.first, job);
            }
        }
        let of_batch = |(batch, jobs): (Option<Rc<Batch>>, BTreeMap<_, _>)| {
            Some(Job::all(&batch?, jobs.into_values(), by_task))
        };
        Ok(batches.into_values().filter_map(of_batch).flatten().collect())
    }
}

/// What a job id stands for.
pub struct Selected {
    pub batch: Rc<Batch>,
    /// Set if it names only some tasks of an array.
    pub indexes: Option<Vec<u64>>,
}

impl Selected {
    pub fn ids(&self) -> Vec<Id> {
        let Some(indexes) = &self.indexes else { return vec![Id::Batch(self.batch.id)] };
        let runs = indexes.chunk_by(|one, next| one + 1 == *next);
        runs.filter_map(|run| Some(Id::Range(self.batch.id, *run.first()?..=*run.last()?))).collect()
    }
}

/// Looks up ids such as `12`, `12_3` and `12_[1-5]`.
pub async fn select(client: &Client, ids: &[impl AsRef<str>]) -> Result<Vec<Option<Selected>>> {
    let read = |id: &str| {
        let (number, tasks) = id.split_once('_').unwrap_or((id, "*"));
        let tasks =
            if tasks == "*" { None } else { Some(Array::read(tasks.trim_matches(['[', ']']))?.tasks) };
        Some((number.parse::<u64>().ok().filter(|number| *number > 0)?, tasks))
    };
    let mut wanted = Vec::new();
    for id in ids.iter().map(AsRef::as_ref) {
        let Some(id) = read(id) else { usage!("Invalid job id {id}") };
        wanted.push(id);
    }
    let numbers = wanted.iter().map(|(number, _)| Id::Batch(*number)).collect();
    let batches =
        Query { ids: Some(numbers), without_jobs: true, ..Query::default() }.batches(client).await?;
    let batches: BTreeMap<_, _> = batches.into_iter().map(|batch| (batch.id, Rc::new(batch))).collect();
    let find = |(number, tasks): (u64, Option<Vec<u32>>)| {
        let batch = batches.range(..=number).next_back()?.1.clone();
        let indexes = match (number - batch.id, tasks, &batch.array) {
            (0, None, _) => None,
            (0, Some(tasks), Some(array)) => {
                Some(tasks.into_iter().filter_map(|task| array.index(task)).collect())
            }
            (index, None, Some(array)) if index < array.tasks.len() as u64 => Some(vec![index]),
            _ => return None,
        };
        Some(Selected { batch, indexes }).filter(|selected| selected.indexes != Some(Vec::new()))
    };
    Ok(wanted.into_iter().map(find).collect())
}

/// Splits a list of job ids at the commas outside brackets.
pub fn split_ids<'a>(lists: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let mut is_inside = false;
    let mut is_separator = move |c: char| {
        is_inside = c == '[' || is_inside && c != ']';
        (c == ',' || c == ' ') && !is_inside
    };
    let mut ids = Vec::new();
    lists.into_iter().for_each(|list| ids.extend(list.split(&mut is_separator).filter(|id| !id.is_empty())));
    ids
}

/// The jobs with these ids. Unknown ids are left out.
pub async fn jobs_by_id(
    client: &Client,
    ids: &[&str],
    by_task: bool,
    without_done_jobs: bool,
) -> Result<(Vec<Selected>, Vec<Job>)> {
    let selected: Vec<_> = select(client, ids).await?.into_iter().flatten().collect();
    let ids = Some(selected.iter().flat_map(Selected::ids).collect());
    Ok((selected, Query { ids, without_done_jobs, ..Query::default() }.jobs(client, by_task).await?))
}
