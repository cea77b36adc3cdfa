//! Submits batches and follows them.

use crate::following::{SHORTEST_WAIT, results_changed};
use crate::transport::{Call, POLL};
use crate::{Client, Error, Items, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use space_model::id::Id;
use space_model::job::{JobInfo, Outcome, Status};
use space_model::page::PagePacker;
use space_model::spec::{Goal, JobSpec};
use space_model::wire::{
    BatchList, BatchStatus, BatchSummary, Changed, JobList, Part, Rerun, Results, StepList, Summaries,
    SummaryQuery, WaitingGroup, Why,
};
use space_model::workflow::{Edge, Node, When, Workflow};
use std::time::Duration;

/// The approximate size of one request of a submission. It bounds the memory that submitting needs.
const PART_WEIGHT: usize = 1 << 20;

/// The options that apply to a whole batch.
#[derive(Debug, Clone, Default)]
pub struct BatchOptions {
    key: Option<String>,
    name: Option<String>,
    priority: i16,
    max_fails: Option<u64>,
    max_running: Option<u64>,
    open: bool,
    pub(crate) stream: bool,
    dry_run: bool,
    pub(crate) has_result_inputs: bool,
    held: bool,
    reserved_numbers: u64,
    webhook: Option<String>,
    after: Vec<Edge>,
    after_each: Vec<Edge>,
}

impl BatchOptions {
    pub(crate) fn dry_run() -> Self {
        Self { dry_run: true, ..Self::default() }
    }

    pub(crate) fn given_max_running(&self) -> Option<u64> {
        self.max_running
    }

    pub(crate) fn given_key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// Submitting the same jobs under this key again returns the same batch, or finishes its
    /// upload. Other jobs under it are refused.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// A label for people.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// From -1000 to 1000. Higher runs first.
    pub fn priority(self, priority: i16) -> Self {
        Self { priority, ..self }
    }

    /// Once this many jobs have failed, the others end SKIPPED.
    pub fn max_fails(self, jobs: u64) -> Self {
        Self { max_fails: Some(jobs), ..self }
    }

    /// The most attempts of the batch that run at once, over all takers.
    pub fn max_running(self, jobs: u64) -> Self {
        Self { max_running: Some(jobs), ..self }
    }

    /// The batch takes more jobs by [`Client::append`], until [`Client::close`]. See also [`Client::stream`].
    pub fn open(self) -> Self {
        Self { open: true, ..self }
    }

    /// Its jobs start on hold, until [`Client::release_held`].
    pub fn held(self) -> Self {
        Self { held: true, ..self }
    }

    #[doc(hidden)]
    pub fn reserved_numbers(self, count: u64) -> Self {
        Self { reserved_numbers: count, ..self }
    }

    /// The server posts the batch's status there once all its jobs are DONE, if its operator allows the host.
    pub fn webhook(self, url: impl Into<String>) -> Self {
        Self { webhook: Some(url.into()), ..self }
    }

    /// Keeps the batch's jobs WAITING until all jobs of `id` have ended as `when` requires. They become SKIPPED once that is
    /// impossible.
    pub fn after(mut self, id: impl Into<Id>, when: When) -> Self {
        self.after.push(Edge::new(id.into(), when));
        self
    }

    /// Like [`Self::after`], but job by job: the first job waits for the first of `id`, and so on. The job counts must match.
    pub fn after_each(mut self, id: impl Into<Id>, when: When) -> Self {
        self.after_each.push(Edge::new(id.into(), when));
        self
    }
}

/// Which jobs to list.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct JobFilter {
    /// A batch, a range or one job.
    pub within: Option<Id>,
    /// Only jobs with this Status.
    pub status: Option<Status>,
    /// Only jobs with this outcome.
    pub outcome: Option<Outcome>,
}

/// A job that is DONE. Its small outputs are included.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Finished {
    /// Pass this as `after` to resume the stream after this job.
    pub cursor: u64,
    /// The job and its result.
    pub job: JobInfo,
}

/// Streams the items of pages. `next` gives a page and the state for the one after it, if any.
pub(crate) fn paged<S, T, F>(first: S, mut next: impl FnMut(S) -> F + Send + 'static) -> Items<T>
where
    S: Send + 'static,
    T: Send + 'static,
    F: Future<Output = Result<(Vec<T>, Option<S>)>> + Send + 'static,
{
    let pages = stream::try_unfold(Some(first), move |state| {
        let page = state.map(&mut next);
        async move {
            match page {
                Some(page) => page.await.map(Some),
                None => Ok(None),
            }
        }
    });
    Box::pin(pages.map_ok(|items| stream::iter(items).map(Ok)).try_flatten())
}

impl Client {
    /// Submits jobs as one batch, all or nothing. They are sent as the iterator yields them, so
    /// memory does not grow with their number.
    pub async fn submit(&self, jobs: impl IntoIterator<Item = JobSpec>) -> Result<BatchStatus> {
        self.submit_with(&BatchOptions::default(), jobs).await
    }

    /// Like [`Self::submit`], with a key, a name or a priority.
    pub async fn submit_with(
        &self,
        options: &BatchOptions,
        jobs: impl IntoIterator<Item = JobSpec>,
    ) -> Result<BatchStatus> {
        self.upload_batch(options, jobs, Vec::new()).await
    }

    /// Submits a workflow as one batch, all or nothing.
    pub async fn submit_workflow(&self, options: &BatchOptions, workflow: Workflow) -> Result<BatchStatus> {
        let (steps, jobs): (_, Vec<_>) =
            workflow.compile()?.into_iter().map(|stage| (stage.node, stage.jobs)).unzip();
        self.upload_batch(options, jobs.into_iter().flatten(), steps).await
    }

    async fn upload_batch(
        &self,
        options: &BatchOptions,
        jobs: impl IntoIterator<Item = JobSpec>,
        steps: Vec<Node>,
    ) -> Result<BatchStatus> {
        let BatchOptions {
            key,
            name,
            priority,
            max_fails,
            max_running,
            open,
            stream,
            dry_run,
            has_result_inputs,
            held,
            reserved_numbers,
            webhook,
            after,
            after_each,
        } = options.clone();
        let mut part = message!(Part {
            key,
            name,
            priority,
            max_fails,
            max_running,
            open,
            stream,
            dry_run,
            has_result_inputs,
            held,
            reserved_numbers,
            webhook,
            after,
            after_each
        });
        let submitted = self.send_parts(&mut part, jobs, steps).await;
        // Delete a partial upload if a job was invalid. Otherwise it is kept, so that a retry with the same key can finish it.
        // One that hit the quota and has no key is deleted too: it cannot be resumed, and would go on using quota.
        let cannot_resume = |error: &Error| match error.status() {
            Some(429) => options.key.is_none(),
            status => matches!(error, Error::Invalid(_)) || matches!(status, Some(400 | 413)),
        };
        if let (Err(error), Some(batch)) = (&submitted, part.batch)
            && cannot_resume(error)
        {
            self.send(Call::new(Method::DELETE, &["parts", &batch.to_string()]).keyed()).await.ok();
        }
        submitted
    }

    async fn send_parts(
        &self,
        part: &mut Part,
        jobs: impl IntoIterator<Item = JobSpec>,
        steps: Vec<Node>,
    ) -> Result<BatchStatus> {
        let (mut packer, mut weight) = (PagePacker::default(), 0);
        let (mut jobs, mut steps) = ((1u64..).zip(jobs).fuse(), steps.into_iter());
        loop {
            if let Some((number, job)) = jobs.next() {
                packer.push(job).map_err(|error| error.within(format_args!("description {number}")))?;
            } else if let Some(step) = steps.next() {
                packer.push_step(step);
            } else {
                break;
            }
            for page in packer.drain() {
                weight += page.weight();
                part.pages.push(page);
                if weight >= PART_WEIGHT {
                    self.send_part(part).await?;
                    weight = 0;
                }
            }
        }
        part.pages.extend(packer.finish());
        part.last = true;
        self.send_part(part).await
    }

    async fn send_part(&self, part: &mut Part) -> Result<BatchStatus> {
        let status: BatchStatus = self.ask(Call::post(&["parts"]).keyed().json(part)?).await?;
        part.batch = Some(status.batch);
        part.first_page += part.pages.drain(..).count() as u64;
        Ok(status)
    }

    /// The progress of a batch, a range or one job.
    pub async fn status(&self, id: impl Into<Id>) -> Result<BatchStatus> {
        self.status_within(id, Duration::ZERO).await
    }

    /// Waits until all the jobs are DONE, but no longer than `timeout` or 30 seconds, and returns the status.
    pub async fn status_within(&self, id: impl Into<Id>, timeout: Duration) -> Result<BatchStatus> {
        let id = id.into();
        let reply = self.ask(Call::get(&["batches", &id.to_string()]).wait(timeout)).await;
        self.check_same_batch(&id, reply, |status: &BatchStatus| Some(status.created))
    }

    /// Waits until all the jobs are DONE, through any outage of the server. It fails with the status 404 if
    /// their batch is gone, also if a restore of an older backup has given its number to another.
    pub async fn wait(&self, id: impl Into<Id>) -> Result<BatchStatus> {
        let id = self.resolve(id.into()).await?;
        let mut status = self.status_through_outage(id.clone()).await?;
        let client = self.following(&status);
        while !status.is_done() {
            status = client.status_within(id.clone(), POLL).await?;
        }
        Ok(status)
    }

    /// Waits until one of these batches, ranges or jobs is DONE, and tells which.
    pub async fn wait_any(&self, ids: impl IntoIterator<Item: Into<Id>>) -> Result<(Id, BatchStatus)> {
        let waits =
            ids.into_iter().map(Into::into).map(async |id: Id| Ok((id.clone(), self.wait(id).await?)));
        let first = waits.collect::<stream::FuturesUnordered<_>>().next().await;
        first.unwrap_or_else(|| Err(Error::Invalid("there is nothing to wait for".into())))
    }

    /// Replaces `last` or a batch's name by the number of the batch that it means now.
    pub async fn resolve(&self, id: Id) -> Result<Id> {
        match id {
            Id::Last => Ok(Id::Batch(self.status(id).await?.batch)),
            Id::Named(_) => Ok(self.status(id.clone()).await?.id.map_or(Ok(id), |id| id.parse())?),
            _ => Ok(id),
        }
    }

    /// All batches, oldest first.
    pub fn batches(&self) -> Items<BatchStatus> {
        self.list_batches(None)
    }

    /// Your own batches of this name, oldest first.
    pub fn batches_named(&self, name: &str) -> Items<BatchStatus> {
        self.list_batches(Some(name.into()))
    }

    fn list_batches(&self, name: Option<String>) -> Items<BatchStatus> {
        let client = self.clone();
        paged(0, move |after: u64| {
            let (client, name) = (client.clone(), name.clone());
            async move {
                client
                    .ask(Call::get(&["batches"]).with("after", Some(after)).with("name", name))
                    .await
                    .map(|list: BatchList| (list.batches, list.next))
            }
        })
    }

    /// The jobs of many batches at once.
    #[doc(hidden)]
    pub fn summaries(&self, query: SummaryQuery) -> Items<BatchSummary> {
        paged((self.clone(), query), async |(client, mut query)| {
            let page: Summaries = client.ask(Call::post(&["summaries"]).json(&query)?).await?;
            query.after = page.next;
            Ok((page.batches, query.after.is_some().then_some((client, query))))
        })
    }

    /// Streams a batch's jobs as they finish, starting after the cursor `after`; 0 starts at the first. The stream ends when
    /// all are DONE. Like [`Self::wait`], it fails if the batch is gone.
    pub fn results(&self, batch: u64, after: u64) -> Items<Finished> {
        self.finished(Id::Batch(batch), "finishing", after)
    }

    /// Like [`Self::results`], but in job order, and also for a range or one job.
    pub fn results_in_order(&self, id: impl Into<Id>, after: u64) -> Items<Finished> {
        self.finished(id.into(), "index", after)
    }

    fn finished(&self, id: Id, order: &'static str, after: u64) -> Items<Finished> {
        // The first page does not wait, so that the batch is identified before a restore can replace it.
        paged((self.clone(), id, after, None), move |(mut client, id, after, restored)| async move {
            let wait = if restored.is_some() { POLL } else { SHORTEST_WAIT };
            let id = client.resolve(id).await?;
            let call = Call::get(&["batches", &id.to_string(), "results"])
                .with("order", Some(order))
                .with("after", Some(after));
            let reply = client.ask(call.with("data", Some(true)).wait(wait)).await;
            if client.batch_created.is_some()
                && reply.as_ref().is_err_and(|error| error.status() == Some(400))
            {
                // After a restore, the cursor may be invalid because this is another, smaller batch. `status` detects that.
                client.status(id.clone()).await?;
                if restored.is_some() {
                    return Err(results_changed(&id));
                }
            }
            let page = client.check_same_batch(&id, reply, |page: &Results| page.created)?;
            client.batch_created = client.batch_created.or(page.created);
            if after > 0 && restored.is_some_and(|known| known != page.restored) {
                return Err(results_changed(&id));
            }
            let jobs = page
                .cursors
                .into_iter()
                .zip(page.jobs)
                .map(|(cursor, job)| Finished { cursor, job })
                .collect();
            Ok((jobs, (!page.complete).then_some((client, id, page.cursor, Some(page.restored)))))
        })
    }

    /// The jobs as they are now, with their small outputs, in job order.
    pub fn jobs(&self, filter: &JobFilter) -> Items<JobInfo> {
        let (client, filter) = (self.clone(), filter.clone());
        paged((filter.within, None::<String>), move |(within, after)| {
            let client = client.clone();
            async move {
                let within = futures_util::future::OptionFuture::from(within.map(|id| client.resolve(id)))
                    .await
                    .transpose()?;
                let call = Call::get(&["jobs"])
                    .with("batch", within.as_ref())
                    .with("status", filter.status)
                    .with("outcome", filter.outcome);
                let list: JobList = client.ask(call.with("after", after).with("data", Some(true))).await?;
                Ok((list.jobs, list.next.map(|next| (within, Some(next)))))
            }
        })
    }

    /// One job as it is now, with its small outputs.
    pub async fn job(&self, id: impl Into<Id>) -> Result<JobInfo> {
        self.ask(Call::get(&["jobs", &id.into().to_string()]).with("data", Some(true))).await
    }

    /// Cancels the jobs that are not DONE, and returns how many those were.
    pub async fn cancel(&self, id: impl Into<Id>) -> Result<u64> {
        self.change(Call::post(&["batches", &id.into().to_string(), "cancel"])).await
    }

    /// Cancels only the jobs that no taker has been given, and returns how many those were.
    pub async fn cancel_unstarted(&self, id: impl Into<Id>) -> Result<u64> {
        self.change(Call::post(&["batches", &id.into().to_string(), "cancel"]).with("unstarted", Some(true)))
            .await
    }

    pub(crate) async fn change(&self, call: Call) -> Result<u64> {
        self.ask(call.keyed()).await.map(|reply: Changed| reply.changed)
    }

    /// Keeps jobs from starting; those that run go on. Returns how many were not yet held.
    pub async fn hold(&self, id: impl Into<Id>) -> Result<u64> {
        self.change(Call::post(&["batches", &id.into().to_string(), "hold"])).await
    }

    /// Lets held jobs start, and returns how many those were.
    pub async fn release_held(&self, id: impl Into<Id>) -> Result<u64> {
        self.change(Call::post(&["batches", &id.into().to_string(), "release"])).await
    }

    /// Runs the FAILED and SKIPPED jobs again, and returns how many those are.
    pub async fn retry(&self, id: impl Into<Id>, how: &Rerun) -> Result<u64> {
        self.change(Call::post(&["batches", &id.into().to_string(), "retry"]).json(how)?).await
    }

    /// Changes a batch's deadline and budget, as far as `goal` sets them. An empty goal removes both. Returns how many of the
    /// batch's jobs are not DONE.
    pub async fn set_goal(&self, id: impl Into<Id>, goal: &Goal) -> Result<u64> {
        self.change(Call::post(&["batches", &id.into().to_string(), "goal"]).json(goal)?).await
    }

    /// Removes jobs with their results, and returns how many. It is refused unless all are DONE.
    pub async fn purge(&self, id: impl Into<Id>) -> Result<u64> {
        self.change(Call::new(Method::DELETE, &["batches", &id.into().to_string()])).await
    }

    /// One job's description, with its values filled in.
    pub async fn spec(&self, id: impl Into<Id>) -> Result<JobSpec> {
        self.ask(Call::get(&["jobs", &id.into().to_string(), "spec"])).await
    }

    /// Like [`Self::spec`], but as the job's last attempt got it: with its inputs from other steps, and the alternative that it ran.
    pub async fn spec_as_run(&self, id: impl Into<Id>) -> Result<JobSpec> {
        self.ask(Call::get(&["jobs", &id.into().to_string(), "spec"]).with("as_run", Some(true))).await
    }

    /// All steps of a workflow, with their edges and how far each has come. A plain batch has one.
    pub async fn steps(&self, id: impl Into<Id>) -> Result<StepList> {
        let call = self.resolve(id.into()).await?.to_string();
        let page = |after: u64| {
            self.ask::<StepList>(Call::get(&["batches", &call, "steps"]).with("after", Some(after)))
        };
        let mut list = page(0).await?;
        while let Some(after) = list.next {
            let more = page(after).await?;
            list.steps.extend(more.steps);
            list.next = more.next;
        }
        Ok(list)
    }

    /// Why the NEW and WAITING ones among these jobs have not started.
    pub async fn why(&self, id: impl Into<Id>) -> Result<Vec<WaitingGroup>> {
        self.ask(Call::get(&["batches", &id.into().to_string(), "why"])).await.map(|why: Why| why.groups)
    }
}
