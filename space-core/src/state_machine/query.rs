//! Answers the read-only requests about jobs and batches. One that has no answer yet waits until its topic is signalled.

use super::{Answer, Context, Reply, Request, StateMachine};
use crate::error::{Result, refuse};
use crate::history;
use crate::jobs::{BatchFilter, Filter, JobView, Order, ResultPage, Topic, Wanted};
use crate::store::Tx;
use crate::table::Selection;
use crate::workflow;
use space_model::id::Id;
use space_model::spec::JobSpec;
use space_model::wire::{
    BatchList, BatchStatus, Failures, History, StepList, Summaries, SummaryQuery, Timeline, Trend, Why,
};
use std::time::Duration;

impl Reply for BatchList {}
impl Reply for Failures {}
impl Reply for History {}
impl Reply for JobCounts {}
impl Reply for JobPage {}
impl Reply for JobView {}
impl Reply for ResultPage {}
impl Reply for StepList {}
impl Reply for Summaries {}
impl Reply for Vec<JobSpec> {}
impl Reply for Timeline {}
impl Reply for Trend {}
impl Reply for Why {}

/// Asks how far some jobs have come, and waits until all are DONE.
pub struct GetStatus(pub Id);

impl Request for GetStatus {
    type Reply = BatchStatus;

    fn apply(mut self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        // While the caller waits, "last" or a name must not come to mean a later batch.
        let numbered = machine.jobs.table.numbered(tx, &context.caller, &self.0)?;
        let id = (matches!(self.0, Id::Named(_)) && numbered != self.0).then(|| numbered.to_string());
        self.0 = numbered;
        let selection = machine.jobs.table.select(tx, &context.caller, &self.0)?;
        match machine.jobs.table.awaited(&selection) {
            Some(rank) if context.may_wait(tx) => machine.retry_on(Topic::Job(rank), context, self),
            _ => Ok(Some(BatchStatus { id, ..machine.jobs.batch_forecast(&selection, tx.now)? })),
        }
    }
}

pub struct ListBatches(pub BatchFilter);

impl Request for ListBatches {
    type Reply = BatchList;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        machine.jobs.list_batches(&context.caller, self.0, tx.now).map(Some)
    }
}

impl Request for SummaryQuery {
    type Reply = Summaries;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        machine.jobs.summaries(tx, &machine.space, &context.caller, &self).map(Some)
    }
}

/// Asks for a page of history, and waits for its first event. The ID, if any, restricts the events to its batch.
pub struct GetHistory(pub Wanted, pub Option<Id>);

impl Request for GetHistory {
    type Reply = History;

    fn apply(mut self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let Self(wanted, of) = &mut self;
        // A batch's events outlive it, so its number is accepted even after a purge.
        wanted.batch = match of.take() {
            Some(Id::Batch(batch)) => Some(batch),
            Some(id) => Some(machine.jobs.table.select(tx, &context.caller, &id)?.batch),
            None => wanted.batch,
        };
        let history =
            history::list_events(&machine.jobs.table, tx, &machine.space.log, &context.caller, wanted)?;
        if context.may_wait(tx) && history.events.is_empty() && history.complete && !history.missed {
            wanted.after = history.cursor;
            return machine.retry_on(Topic::Log, context, self);
        }
        Ok(Some(history))
    }
}

/// Asks for the jobs by Status over this span of time.
pub struct GetTrend(pub Duration);

impl Request for GetTrend {
    type Reply = Trend;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        Ok(Some(machine.jobs.trends.trend(
            &machine.jobs.table,
            &machine.jobs.accounting,
            context.caller.only(),
            self.0,
            tx.now.wall,
        )))
    }
}

pub struct GetFailures(pub Id);

impl Request for GetFailures {
    type Reply = Failures;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let selection = machine.jobs.table.select(tx, &context.caller, &self.0)?;
        Ok(Some(Failures { groups: machine.jobs.digests.failures(&machine.jobs.table, tx, &selection)? }))
    }
}

pub struct GetTimeline(pub Id);

impl Request for GetTimeline {
    type Reply = Timeline;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let batch = machine.jobs.table.select(tx, &context.caller, &self.0)?.batch;
        machine.jobs.digests.timeline(&machine.jobs.table, tx, batch).map(Some)
    }
}

/// The number of jobs in each Status.
#[derive(Debug)]
pub struct JobCounts(pub [u64; 4]);

pub struct CountJobs;

impl Request for CountJobs {
    type Reply = JobCounts;

    fn apply(self, machine: &mut StateMachine, _: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        Ok(Some(JobCounts(machine.jobs.table.depths(context.caller.only()))))
    }
}

fn one_job(machine: &StateMachine, tx: &Tx<'_>, context: &Context, id: &Id) -> Result<Selection> {
    let selection = machine.jobs.table.select(tx, &context.caller, id)?;
    if selection.ranks.start() != selection.ranks.end() {
        refuse!(Invalid, "{id} is not one job; name one, such as {}.1", selection.batch);
    }
    Ok(selection)
}

/// Asks for one job, and waits until it is DONE.
pub struct GetJob(pub Id);

impl Request for GetJob {
    type Reply = JobView;

    fn apply(mut self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        self.0 = machine.jobs.table.numbered(tx, &context.caller, &self.0)?;
        let selection = one_job(machine, tx, context, &self.0)?;
        if let Some(rank) = machine.jobs.table.last_unfinished(&selection).filter(|_| context.may_wait(tx)) {
            return machine.retry_on(Topic::Job(rank), context, self);
        }
        let mut job = machine.jobs.table.view(tx, *selection.ranks.start())?;
        job.restrict_to(&context.caller);
        Ok(Some(job))
    }
}

/// Asks for the descriptions of one of the caller's own batches, as they were submitted.
pub struct GetDescriptions(pub Id);

impl Request for GetDescriptions {
    type Reply = Vec<JobSpec>;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let (table, caller) = (&machine.jobs.table, &context.caller);
        let batch = table.batch(table.select(tx, caller, &self.0)?.batch)?;
        // With another's description, the caller would run that user's code as their own.
        if batch.header.owner != *caller.user {
            refuse!(Forbidden, "only its owner can submit a batch again");
        } else if batch.workflow().is_some() {
            refuse!(Invalid, "batch {} is a workflow; submit its file again with `space submit`", batch.id);
        }
        let rare = &batch.header.rare;
        if !rare.waits.is_empty() || rare.target.is_some() || rare.max_running.or(rare.max_fails).is_some() {
            refuse!(
                Invalid,
                "batch {} has dependencies, a goal or a limit, which a copy would lack; submit it again with `space submit`",
                batch.id
            );
        }
        if rare.opening.is_some_and(|opening| opening.is_cut_short) {
            refuse!(
                Invalid,
                "batch {} was closed before its input had ended, so a copy would lack jobs",
                batch.id
            );
        }
        table.descriptions(tx, batch).map(Some)
    }
}

/// Asks for one job, described as its last attempt got it.
pub struct GetJobAsRun(pub Id);

impl Request for GetJobAsRun {
    type Reply = JobView;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let mut job =
            machine.jobs.table.view(tx, one_job(machine, tx, context, &self.0)?.ranks.into_inner().0)?;
        job.spec = workflow::describe_as_run(&machine.jobs.table, tx, &job)?;
        job.restrict_to(&context.caller);
        Ok(Some(job))
    }
}

#[derive(Debug)]
pub struct JobPage {
    pub jobs: Vec<JobView>,
    /// The id after which the next page starts.
    pub next: Option<String>,
}

pub struct ListJobs {
    pub within: Option<Id>,
    pub filter: Filter,
    pub after: Option<Id>,
    pub max: usize,
}

impl Request for ListJobs {
    type Reply = JobPage;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let select = |id: Option<Id>| -> Result<_> {
            id.map(|id| machine.jobs.table.select(tx, &context.caller, &id)).transpose()
        };
        let after = select(self.after)?.map(|selection| *selection.ranks.end());
        let scope = (context.caller.only(), select(self.within)?);
        let (mut jobs, next) = machine.jobs.table.list(tx, scope, &self.filter, after, self.max)?;
        jobs.iter_mut().for_each(|job| job.restrict_to(&context.caller));
        Ok(Some(JobPage { jobs, next }))
    }
}

/// Asks for a page of finished jobs, and waits for its first one.
pub struct ListResults {
    pub of: Id,
    pub order: Order,
    pub after: u64,
    pub max: usize,
}

impl Request for ListResults {
    type Reply = ResultPage;

    fn apply(mut self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        self.of = machine.jobs.table.numbered(tx, &context.caller, &self.of)?;
        let selection = machine.jobs.table.select(tx, &context.caller, &self.of)?;
        let mut page = machine.jobs.table.results(tx, &selection, self.order, self.after, self.max)?;
        if context.may_wait(tx) && page.cursor == self.after && !page.complete {
            return machine.retry_on(page.topic, context, self);
        }
        page.jobs.iter_mut().for_each(|job| job.restrict_to(&context.caller));
        // A restore changes the order in which jobs finish, and gives the indexes of lost appends to other jobs.
        let was_open = machine.jobs.table.batch(selection.batch)?.header.rare.opening.is_some();
        page.restored = machine.restored_at.filter(|_| was_open || self.order == Order::Finishing);
        Ok(Some(page))
    }
}

/// Asks why some jobs have not started.
pub struct ExplainWaiting(pub Id);

impl Request for ExplainWaiting {
    type Reply = Why;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let selection = machine.jobs.table.select(tx, &context.caller, &self.0)?;
        Ok(Some(Why { groups: machine.jobs.scheduler().why(&selection, tx.now) }))
    }
}

pub struct ListSteps {
    pub of: Id,
    pub after: usize,
    pub max: usize,
}

impl Request for ListSteps {
    type Reply = StepList;

    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self> {
        let selection = machine.jobs.table.select(tx, &context.caller, &self.of)?;
        workflow::list_steps(&machine.jobs.table, &selection, self.after, self.max).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::caller::Caller;
    use crate::jobs::Upload;
    use crate::state_machine::{Call, Input, Settings};
    use crate::store::Now;
    use crate::store::memory::MemoryStore;

    fn call(ticket: u64, request: impl Request) -> Input {
        Input::Call(Box::new(Call::new(ticket, Caller::admin(), None, Duration::ZERO, request)))
    }

    #[test]
    fn a_batch_without_jobs_has_no_descriptions() {
        let store = MemoryStore::default();
        let tx = Tx::new(&store, Now::default());
        let mut machine = StateMachine::load(&tx, &Settings::default(), [0; 32]).unwrap();
        let open = Upload { open: true, last: true, ..Upload::default() };
        let mut round = machine.round(tx, [call(1, open), call(2, GetDescriptions(Id::Batch(1)))]).unwrap();
        let (_, reply) = round.replies.pop().unwrap();
        assert!(reply.unwrap().into_typed::<Vec<JobSpec>>().unwrap().is_empty());
    }
}
