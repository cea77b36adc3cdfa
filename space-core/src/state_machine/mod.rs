//! Implements one space as a state machine: `(state, request, now) → (changes, replies)`.
//!
//! It has no socket, clock or randomness, and reads the store only through a [`Tx`]. Its driver calls [`StateMachine::round`],
//! commits the changes, and only then sends the replies.
//!
//! Each request is a type that implements [`Request`], which names its reply and says how it is applied.

mod arrivals;
mod background;
mod batches;
mod data;
mod exchange;
mod find;
mod health;
mod info;
mod kept;
mod leases;
mod limits;
mod parked;
mod query;
mod reply;
mod room;
mod round;
mod usage;
mod watch;
mod write;

pub use crate::effect::BackgroundTask;
pub use background::{
    DueWebhooks, EditCatalogue, IsCleanupDone, NextIoTask, NextWebhooks, ReleaseAll, RemoveGrants,
};
pub use batches::{AbandonUpload, CloseBatch, Control, ControlJobs};
pub use data::{GetData, ListData, PutData, RemoveData};
pub use exchange::{CheckFolders, Exchange, ListServices, ListTakers, StopTakers};
pub use find::{Count, Counted, Read, Take};
pub use health::{GetQuotes, GetSensorHistory, ListIncidents, RequestRemedy};
pub use info::{GetInfo, SetHints, SetPolicy};
pub use kept::WantFile;
pub use leases::{
    AttachOutputs, Complete, FollowOutput, GetLeasedJob, LeasedJob, Release, Renew, SaveCheckpoint,
};
pub use limits::{ListLimits, SetLimit};
pub use query::{
    CountJobs, ExplainWaiting, GetDescriptions, GetFailures, GetHistory, GetJob, GetJobAsRun, GetStatus,
    GetTimeline, GetTrend, JobCounts, JobPage, ListBatches, ListJobs, ListResults, ListSteps,
};
pub use reply::{AnyReply, Body, Found, Matches, Reply, Written};
pub use round::{Input, Round};
pub use usage::{GetUsage, GetUsageReport, GrantFiles};
pub use watch::{EventPage, ReadEvents, TupleEvent};
pub use write::Write;

use crate::caller::Caller;
use crate::error::{Error, Kind, Result};
use crate::files::Mention;
use crate::jobs::{Jobs, Timeouts, Topic};
use crate::meters::Meters;
use crate::store::{Key, Table, Tx};
use crate::tuples::{Documents, Holder, IdempotencyCache, Keyed, Parking, Space, Ticket};
use serde::de::IgnoredAny;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

/// The most woken requests, or lapsed lease holders, that one round handles. It expires 16 times as many tuples.
const PER_ROUND: usize = 64;
/// The setting that marks a space as just restored.
pub const RESTORED: &str = "restored";
/// The setting with the time of the first round after the latest restore.
const RESTORED_AT: &str = "restored_at";

#[derive(Clone, Default)]
pub struct Settings {
    /// The space's address, which job tuples show.
    pub url: Arc<str>,
    pub terms: Timeouts,
    pub meters: Arc<Meters>,
}

/// Something that a space can be asked.
pub trait Request: Sized + Send + 'static {
    type Reply: Reply;
    const CLASS: Class = Class::Other;

    /// Carries the request out. A refusal must come before any change.
    fn apply(self, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Answer<Self>;
}

/// A request's reply, or `None` if the request has been parked or has queued its reply itself.
pub type Answer<R> = Result<Option<<R as Request>::Reply>>;

/// What a driver needs to know of a request to queue it well.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    /// Keeps leases alive, so it should not wait behind its sender's other requests.
    Heartbeat,
    /// Searches the tuples and changes nothing.
    Read,
    /// Removes tuples, which would be lost if its caller has gone.
    Take,
    Other,
}

/// A [`Request`] of any type.
trait AnyRequest: Send {
    fn run(self: Box<Self>, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Result<()>;
}

impl<R: Request> AnyRequest for R {
    fn run(self: Box<Self>, machine: &mut StateMachine, tx: &mut Tx<'_>, context: &Context) -> Result<()> {
        let reply = self.apply(machine, tx, context)?;
        reply.map_or(Ok(()), |reply| machine.reply_to::<R>(tx, context.clone(), reply))
    }
}

/// A request with who made it and how long it may wait.
pub struct Call {
    /// The driver's number for the call, under which a round returns its reply.
    pub ticket: Ticket,
    pub class: Class,
    caller: Caller,
    keyed: Option<Keyed>,
    wait: Duration,
    request: Box<dyn AnyRequest>,
}

impl Call {
    pub fn new<R: Request>(
        ticket: Ticket,
        caller: Caller,
        keyed: Option<Keyed>,
        wait: Duration,
        request: R,
    ) -> Self {
        Self { ticket, class: R::CLASS, caller, keyed, wait, request: Box::new(request) }
    }
}

/// What is needed to answer a request, apart from the reply itself.
#[derive(Clone)]
pub struct Context {
    ticket: Ticket,
    caller: Caller,
    keyed: Option<Keyed>,
    deadline: Duration,
}

impl Context {
    fn may_wait(&self, tx: &Tx<'_>) -> bool {
        self.deadline > tx.now.monotonic
    }
}

enum Pending {
    Find(find::Find),
    Retry(Box<dyn AnyRequest>),
    Exchange(Vec<Holder>),
}

pub struct StateMachine {
    url: Arc<str>,
    space: Space,
    jobs: Jobs,
    data: data::NamedData,
    idempotency_cache: IdempotencyCache,
    parking: Parking<(Context, Pending), Topic>,
    parked_exchanges: usize,
    /// The parked requests that have an idempotency key.
    parked_keys: HashMap<[u64; 2], Ticket>,
    woken: VecDeque<Ticket>,
    /// Waiters that must search again, because many jobs became available at once.
    rechecks: VecDeque<Ticket>,
    /// The user whose search got the last slice.
    scanned_for: Arc<str>,
    replies: Vec<(Ticket, Result<AnyReply>)>,
    /// The refusal for requests that would wait, once the space is closing.
    closing: Option<Error>,
    /// The records come from a backup, and no round has run on them yet.
    restored: bool,
    restored_at: Option<jiff::Timestamp>,
    room: room::DiskRoom,
    /// The space had events before it was loaded, so it may have had takers.
    was_used: bool,
}

impl StateMachine {
    /// `seed` makes lease tokens unguessable, and must be new for each load.
    pub fn load(tx: &Tx<'_>, settings: &Settings, seed: [u8; 32]) -> Result<Self> {
        let mut space = Space::load(tx, seed)?;
        Ok(Self {
            url: settings.url.clone(),
            was_used: space.log.last_id() > 0,
            jobs: Jobs::load(tx, &mut space, settings.terms, settings.meters.clone())?,
            space,
            data: data::NamedData::load(tx)?,
            idempotency_cache: IdempotencyCache::load(tx)?,
            parking: Parking::new(),
            parked_exchanges: 0,
            parked_keys: HashMap::new(),
            woken: VecDeque::new(),
            rechecks: VecDeque::new(),
            scanned_for: Arc::default(),
            replies: Vec::new(),
            closing: None,
            restored: tx.setting(RESTORED)?,
            restored_at: tx.setting(RESTORED_AT)?,
            room: room::DiskRoom::default(),
        })
    }

    pub fn has_leases(&self) -> bool {
        self.space.leases.next_to_lapse().is_some()
    }

    /// Extends all leases by a time in which the server could not receive renewals, so that it does not count
    /// against their holders.
    pub fn extend_leases(&mut self, absence: Duration) {
        self.space.leases.postpone(absence);
        self.jobs.takers.postpone_suspicion(absence);
    }

    /// Turns the event log off, for replays, where nobody reads it.
    pub fn without_history(mut self) -> Self {
        self.space.log.is_off = true;
        self
    }

    /// Reads all records, and calls `needs` for each file that is in use.
    pub fn audit(&mut self, tx: &Tx<'_>, needs: &mut dyn FnMut(Mention)) -> Result<()> {
        tx.committed().each(&Key::new(Table::Document), |key, _: IgnoredAny| {
            Documents::read(tx, key.part(0)?).map(drop)
        })?;
        self.data
            .list(&Caller::admin())
            .filter_map(|data| Mention::of(&data.source.parse().ok()?))
            .for_each(&mut *needs);
        self.jobs.audit(tx, needs)
    }

    /// Every job's current state, and whether it is in a ready queue.
    #[cfg(test)]
    pub fn snapshot(&mut self, tx: &Tx<'_>) -> Result<Vec<(space_model::job::JobInfo, bool)>> {
        self.jobs.snapshot(tx)
    }

    #[cfg(test)]
    pub fn has_io_task(&self) -> bool {
        crate::workflow::has_io_task(&self.jobs.table)
    }

    /// Whether a job has ended so late in its round that its dependants have not been updated yet.
    #[cfg(test)]
    pub fn is_following_up(&self) -> bool {
        self.jobs.is_following_up()
    }

    fn apply(&mut self, tx: &mut Tx<'_>, call: Call) -> Result<()> {
        let Call { ticket, caller, keyed, wait, request, .. } = call;
        let context = Context { ticket, caller, keyed, deadline: tx.now.monotonic + wait };
        if let Some(outcome) = self.earlier_reply(tx, keyed).transpose() {
            return self.answer(tx, Context { keyed: None, ..context }, outcome);
        }
        request.run(self, tx, &context).or_else(|error| self.answer(tx, context, Err(error)))?;
        self.settle(tx)
    }

    fn earlier_reply(&mut self, tx: &Tx<'_>, keyed: Option<Keyed>) -> Result<Option<AnyReply>> {
        let Some(keyed) = keyed else { return Ok(None) };
        // The caller has given up on its first try, though its connection may not show that yet.
        if let Some(ticket) = self.parked_keys.get(&keyed.key).copied() {
            self.hang_up(ticket);
            self.replies
                .push((ticket, Err(Kind::Conflict.because("a repeat of this request has taken its place"))));
        }
        Ok(self.idempotency_cache.find(tx, keyed)?.map(reply::StoredReply::into_reply))
    }

    fn reply_to<R: Request>(&mut self, tx: &mut Tx<'_>, context: Context, reply: R::Reply) -> Result<()> {
        self.answer(tx, context, Ok(Box::new(reply)))
    }

    /// Queues a reply. If the request has an idempotency key, the reply is also stored in the same commit as its change.
    fn answer(&mut self, tx: &mut Tx<'_>, context: Context, outcome: Result<AnyReply>) -> Result<()> {
        match (&outcome, context.keyed) {
            (Err(error), _) if error.invalidates_state() => return Err(error.clone()),
            (Ok(reply), Some(keyed)) if let Some(stored) = reply.stored() => {
                self.idempotency_cache.keep(tx, keyed, &stored)?
            }
            _ => {}
        }
        self.replies.push((context.ticket, outcome));
        Ok(())
    }
}
