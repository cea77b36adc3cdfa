//! Defines a space's requests and replies. Parsing and rendering happen outside the state machine.

use crate::caller::Caller;
use crate::error::Result;
use crate::jobs::{
    BatchFilter, Failure, Filter, IoResult, IoTask, JobView, Order, PendingWebhook, PreparedPage, ResultPage,
    Upload, Wanted,
};
use crate::schedule::Policy;
use crate::space::{Change, Keyed, Prepared, Rank, Ticket, Token, TupleId};
use crate::store::Key;
use serde::{Deserialize, Serialize};
use space_model::id::Id;
use space_model::job::{Completion, JobResult, WrittenJob, is_job};
use space_model::spec::{Goal, JobSpec, Page};
use space_model::template::Template;
use space_model::wire::{
    BatchList, BatchStatus, Checkpoint, Data, Event, ExchangeReply, Explanation, FailureGroup, Hints,
    History, Report, Rerun, SiteUsage, SpaceInfo, StepList, Stop, StoredFile, TakerInfo, Timeline, Trend,
    Usage, WaitingGroup,
};
use space_model::xml::Document;
use space_model::{Invalid, invalid};
use std::sync::Arc;
use std::time::Duration;

/// A request with who made it and how long it may wait.
pub struct Call {
    pub ticket: Ticket,
    pub caller: Caller,
    pub keyed: Option<Keyed>,
    pub wait: Duration,
    pub request: Request,
}

pub enum Request {
    Write(Write),
    Find(Find),
    Renew(Token, Option<Duration>),
    Release(Token),
    Complete(Token, Write),
    /// Adds outputs to the running job with this lease.
    Attach(Token, Box<JobResult>),
    Checkpoint(Token, Checkpoint),
    /// Asks the taker to upload the live output of the running job with this lease.
    Follow(Token),
    SetHints(Hints),
    SetPolicy(&'static dyn Policy),
    Upload(Upload),
    Abandon(u64),
    Control(Id, Control),
    PutData(Data),
    RemoveData(String),
    /// Grants files to a user, unless the user would then store more than `most` bytes.
    Grant {
        user: String,
        files: Vec<StoredFile>,
        most: Option<u64>,
    },
    /// Removes the grants of files that no longer exist.
    Ungrant(Vec<Key>),
    /// Changes the entries of stored files, by their hashes.
    Catalogue(Vec<(String, crate::files::Edit)>),
    /// The takers' reports, and the name of the relay that they came through, if any.
    Exchange(Vec<Report>, Option<String>),
    StopTaker(String, Stop),
    CheckFolders(space_model::spec::SharedFolders),
    /// Reports the last I/O task's result, if any, and fetches the next task.
    Feed(Option<Box<(IoTask, IoResult)>>),
    /// Reports the outcome of a webhook call, if any, and fetches the calls that are due.
    Notices(Option<(u64, Option<Failure>)>),
    Query(Query),
}

/// What an owner does to jobs.
pub enum Control {
    Cancel,
    Hold,
    Release,
    Rerun(Box<Rerun>),
    Purge,
    SetGoal(Goal),
}

/// A read-only request, which can therefore be evaluated again after a wait.
pub enum Query {
    Info,
    /// Without `after`, only the id of the latest event is wanted.
    Events {
        template: Arc<Template>,
        after: Option<u64>,
    },
    Status(Id),
    Batches(BatchFilter),
    /// The ID, if any, restricts the events to its batch.
    History(Wanted, Option<Id>),
    /// The duration says how far back the trend goes.
    Trend(Duration),
    Failures(Id),
    Timeline(Id),
    Depths,
    Job(Id),
    Jobs {
        within: Option<Id>,
        filter: Filter,
        after: Option<Id>,
        max: usize,
    },
    Results {
        of: Id,
        order: Order,
        after: u64,
        max: usize,
    },
    Why(Id),
    Steps {
        of: Id,
        after: usize,
        max: usize,
    },
    Takers,
    /// All named data, or the one with this name.
    Data(Option<String>),
    Usage(String),
    UsageReport,
    /// The running job on which the caller holds this lease.
    Leased(Token),
}

#[derive(Clone)]
pub enum Verb {
    Read,
    Count,
    /// `taker` is the name recorded on the jobs that the caller takes.
    Take {
        lease: Option<Duration>,
        taker: Option<String>,
    },
}

#[derive(Clone)]
pub struct Find {
    pub verb: Verb,
    pub template: Arc<Template>,
    pub after: Option<Rank>,
    pub max: usize,
}

/// Tuples to write in one step.
#[derive(Default)]
pub struct Write {
    /// In the order given, with `None` in the place of each job.
    pub documents: Vec<Option<Prepared>>,
    /// The jobs, which become one batch.
    pub jobs: Vec<PreparedPage>,
    /// The result that a DONE job among the tuples reports.
    pub completion: Option<Box<Completion>>,
    pub priority: i16,
    pub ttl: Option<Duration>,
}

impl Write {
    /// Splits documents into plain tuples and jobs, and calls `inspect` for each job.
    pub fn prepare(
        documents: Vec<Document>,
        caller: &str,
        completes: bool,
        mut inspect: impl FnMut(&WrittenJob),
    ) -> Result<Self> {
        let mut write = Self::default();
        let several = documents.len() > 1;
        for (number, document) in (1..).zip(documents) {
            let place =
                |error: Invalid| if several { error.within(format_args!("tuple {number}")) } else { error };
            if completes && Completion::is_one(document.root()) {
                if write
                    .completion
                    .replace(Box::new(Completion::read(document.root()).map_err(place)?))
                    .is_some()
                {
                    invalid!("a lease finishes one job, but there are several with Status DONE");
                }
            } else if is_job(document.root()) {
                let job = WrittenJob::read(&document, caller).map_err(place)?;
                inspect(&job);
                write.jobs.push(PreparedPage::new(Page::of(vec![job.spec]), vec![job.written])?);
                write.documents.push(None);
            } else {
                write.documents.push(Some(Prepared::new(document)));
            }
        }
        Ok(write)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Body {
    Text(String),
    Job(Box<JobView>),
}

impl Body {
    pub fn weight(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Job(job) => job.weight(),
        }
    }

    pub fn xml(&self, space_url: &str) -> Result<String> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::Job(job) => Ok(job.tuple(space_url)?.to_string()),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Found {
    pub rank: Rank,
    /// The lease's token and term.
    pub lease: Option<(String, Duration)>,
    pub body: Body,
}

#[derive(Debug, Clone)]
pub struct Seen {
    pub id: u64,
    pub change: Change,
    pub rank: Rank,
    pub body: Body,
}

impl Seen {
    pub fn event(&self, space_url: &str) -> Result<Event> {
        Ok(Event {
            id: self.id,
            kind: self.change.word().into(),
            tuple: TupleId(self.rank).to_string(),
            xml: self.body.xml(space_url)?,
        })
    }
}

/// Replies to requests that change state are stored in the idempotency cache. The others are never serialized.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Written(Vec<Rank>),
    Found(Vec<Found>, Explanation),
    Changed(u64),
    Sightings(space_model::wire::FolderSightings),
    Status(BatchStatus),
    Info(SpaceInfo),
    #[serde(skip)]
    Catalogue(Vec<Option<crate::files::Entry>>),
    #[serde(skip)]
    Count(u64, Explanation),
    /// Events, and the id after which the next request continues.
    #[serde(skip)]
    Events(Vec<Seen>, u64),
    #[serde(skip)]
    Batches(BatchList),
    /// Jobs, and the id after which the next page starts.
    #[serde(skip)]
    Jobs(Vec<JobView>, Option<String>),
    #[serde(skip)]
    History(History),
    #[serde(skip)]
    Trend(Trend),
    #[serde(skip)]
    Failures(Vec<FailureGroup>),
    #[serde(skip)]
    Timeline(Timeline),
    /// The number of jobs in each Status.
    #[serde(skip)]
    Depths([u64; 4]),
    /// The webhook calls that are due, and the time until the next one is.
    #[serde(skip)]
    Notices(Vec<PendingWebhook>, Option<Duration>),
    #[serde(skip)]
    Results(ResultPage),
    #[serde(skip)]
    Why(Vec<WaitingGroup>),
    #[serde(skip)]
    Steps(StepList),
    #[serde(skip)]
    Chore(Option<IoTask>),
    #[serde(skip)]
    Takers(Vec<TakerInfo>),
    #[serde(skip)]
    Data(Vec<Data>),
    #[serde(skip)]
    Usage(Usage),
    #[serde(skip)]
    UsageReport(Vec<SiteUsage>),
    /// A job's owner, and the description that its attempt was given.
    #[serde(skip)]
    Leased(String, Box<JobSpec>),
    #[serde(skip)]
    Orders(ExchangeReply),
}
