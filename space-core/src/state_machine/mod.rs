//! Implements one space as a state machine: `(state, request, now) → (changes, replies)`.
//!
//! It has no socket, clock or randomness, and reads the store only through a [`Tx`]. Its driver calls [`StateMachine::round`],
//! commits the changes, and only then sends the replies.

mod arrivals;
mod data;
mod exchange;
mod find;
mod parked;
mod query;
mod request;
mod room;
mod round;
mod usage;
mod verbs;

pub use request::{Body, Call, Control, Find, Found, Query, Reply, Request, Seen, Verb, Write};
pub use round::{Input, Round};

use crate::caller::Caller;
use crate::error::{Error, Kind, Result};
use crate::files::Mention;
use crate::jobs::{Jobs, Timeouts, Topic};
use crate::meters::Meters;
use crate::space::{Documents, Holder, IdempotencyCache, Keyed, Parking, Space, Ticket};
use crate::store::{Key, Table, Tx};
use serde::de::IgnoredAny;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

/// The most woken requests, or lapsed lease holders, that one round handles. It expires 16 times as many tuples.
const PER_ROUND: usize = 64;
/// The setting that marks a space as just restored.
pub const RESTORED: &str = "restored";

#[derive(Clone, Default)]
pub struct Settings {
    /// The space's address, which job tuples show.
    pub url: Arc<str>,
    pub terms: Timeouts,
    pub meters: Arc<Meters>,
}

/// Work that the state machine cannot do itself.
#[derive(Clone, Copy)]
pub enum BackgroundTask {
    /// Some files may no longer be in use.
    Garbage,
    /// A workflow has an I/O task, to be fetched with [`Request::Feed`].
    Chore,
    /// There are new webhook calls, to be fetched with [`Request::Notices`].
    Webhook,
}

impl BackgroundTask {
    pub const ALL: [Self; 3] = [Self::Garbage, Self::Chore, Self::Webhook];
}

/// What is needed to answer a request, apart from the reply itself.
#[derive(Clone)]
struct Context {
    ticket: Ticket,
    caller: Caller,
    keyed: Option<Keyed>,
    deadline: Duration,
}

enum Pending {
    Find(Find),
    Query(Query),
    Exchange(Vec<Holder>),
}

pub struct StateMachine {
    url: Arc<str>,
    space: Space,
    jobs: Jobs,
    data: data::NamedData,
    idempotency_cache: IdempotencyCache,
    parking: Parking<(Context, Pending), Topic>,
    /// The parked requests that have an idempotency key.
    parked_keys: HashMap<[u64; 2], Ticket>,
    woken: VecDeque<Ticket>,
    /// Waiters that must search again, because many jobs became available at once.
    rechecks: VecDeque<Ticket>,
    /// The user whose search got the last slice.
    scanned_for: Arc<str>,
    replies: Vec<(Ticket, Result<Reply>)>,
    /// The refusal for requests that would wait, once the space is closing.
    closing: Option<Error>,
    /// The records come from a backup, and no round has run on them yet.
    restored: bool,
    room: room::DiskRoom,
}

impl StateMachine {
    /// `seed` makes lease tokens unguessable, and must be new for each load.
    pub fn load(tx: &Tx<'_>, settings: &Settings, seed: [u8; 32]) -> Result<Self> {
        let mut space = Space::load(tx, seed)?;
        Ok(Self {
            url: settings.url.clone(),
            jobs: Jobs::load(tx, &mut space, settings.terms, settings.meters.clone())?,
            space,
            data: data::NamedData::load(tx)?,
            idempotency_cache: IdempotencyCache::load(tx)?,
            parking: Parking::new(),
            parked_keys: HashMap::new(),
            woken: VecDeque::new(),
            rechecks: VecDeque::new(),
            scanned_for: Arc::default(),
            replies: Vec::new(),
            closing: None,
            restored: tx.setting(RESTORED)?,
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
        self.jobs.postpone_suspicion(absence);
    }

    /// Whether there is work for this background task.
    pub fn has_work_for(&mut self, background_task: BackgroundTask) -> bool {
        match background_task {
            BackgroundTask::Garbage => std::mem::take(&mut self.jobs.has_garbage),
            BackgroundTask::Chore => self.jobs.has_io_task(),
            BackgroundTask::Webhook => std::mem::take(&mut self.jobs.webhook_outbox.has_news),
        }
    }

    #[cfg(test)]
    pub fn has_io_task(&self) -> bool {
        self.jobs.has_io_task()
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

    /// Whether a job has ended so late in its round that its dependants have not been updated yet.
    #[cfg(test)]
    pub fn is_following_up(&self) -> bool {
        !self.jobs.reviews.is_idle()
    }

    fn apply(&mut self, tx: &mut Tx<'_>, call: Call) -> Result<()> {
        let Call { ticket, caller, keyed, wait, request } = call;
        let context = Context { ticket, caller, keyed, deadline: tx.now.monotonic + wait };
        let outcome = match self.earlier_reply(tx, keyed).transpose() {
            Some(outcome) => return self.answer(tx, Context { keyed: None, ..context }, outcome),
            None => self.carry_out(tx, &context, request),
        };
        if let Some(outcome) = outcome.transpose() {
            self.answer(tx, context, outcome)?;
        }
        self.settle(tx)
    }

    fn earlier_reply(&mut self, tx: &Tx<'_>, keyed: Option<Keyed>) -> Result<Option<Reply>> {
        let Some(keyed) = keyed else { return Ok(None) };
        // The caller has given up on its first try, though its connection may not show that yet.
        if let Some(ticket) = self.parked_keys.get(&keyed.key).copied() {
            self.hang_up(ticket);
            self.replies
                .push((ticket, Err(Kind::Conflict.because("a repeat of this request has taken its place"))));
        }
        self.idempotency_cache.find(tx, keyed)
    }

    /// Returns the reply, or `None` if the request has been answered or parked already. A refusal comes before any change.
    fn carry_out(&mut self, tx: &mut Tx<'_>, context: &Context, request: Request) -> Result<Option<Reply>> {
        self.admit_growth(tx, &request)?;
        let caller = &context.caller;
        Ok(Some(match request {
            Request::Find(find) => return self.find(tx, context.clone(), find).map(|()| None),
            Request::Query(query) => return self.query(tx, context.clone(), query).map(|()| None),
            Request::Exchange(reports, relay) => {
                return self.exchange(tx, context.clone(), reports, relay).map(|()| None);
            }
            Request::StopTaker(name, stop) => Reply::Changed(self.jobs.stop_takers(caller, &name, stop)?),
            Request::CheckFolders(folders) => {
                Reply::Sightings(self.jobs.check_folders(&caller.user, &folders, tx.now))
            }
            Request::Write(write) => Reply::Written(self.write(tx, caller, write, 0)?),
            Request::Renew(token, term) => self.renew(tx, caller, token, term)?,
            Request::Release(token) => self.release(tx, caller, token)?,
            Request::Complete(token, write) => self.complete(tx, caller, token, write)?,
            Request::Attach(token, outputs) => {
                self.holder(caller, token)?;
                self.jobs.attach(tx, token, *outputs).map(|()| Reply::Done)?
            }
            Request::Checkpoint(token, checkpoint) => {
                self.holder(caller, token)?;
                self.jobs.keep_checkpoint(tx, token, checkpoint).map(|()| Reply::Done)?
            }
            Request::Follow(token) => {
                self.space
                    .leases
                    .holder(token)
                    .into_iter()
                    .for_each(|holder| self.jobs.follow(holder, token));
                Reply::Done
            }
            Request::SetHints(hints) => {
                self.space.documents.set_hints(tx, &hints)?;
                Reply::Info(self.info(caller))
            }
            Request::SetPolicy(policy) => self.jobs.set_policy(tx, policy).map(|()| Reply::Done)?,
            Request::Upload(upload) => self.upload(tx, caller, upload)?,
            Request::Abandon(batch) => self.jobs.abandon(tx, &caller.user, batch).map(|()| Reply::Done)?,
            Request::Control(id, control) => Reply::Changed(self.control(tx, caller, &id, control)?),
            Request::PutData(data) => {
                self.jobs.has_garbage = true;
                self.data.put(tx, caller, data).map(|()| Reply::Done)?
            }
            Request::RemoveData(name) => {
                self.jobs.has_garbage = true;
                self.data.remove(tx, caller, &name).map(|()| Reply::Done)?
            }
            Request::Grant { user, files, most } => {
                self.grant(tx, &user, files, most).map(|()| Reply::Done)?
            }
            Request::Feed(done) => {
                done.map(|done| self.jobs.feed(tx, &mut self.space, done.0, done.1)).transpose()?;
                Reply::Chore(self.jobs.next_io_task(tx, &mut self.space)?)
            }
            Request::Notices(done) => {
                let webhook_outbox = &mut self.jobs.webhook_outbox;
                if let Some((number, failure)) = done
                    && webhook_outbox.settle(tx, &mut self.space, number, failure)?
                {
                    self.jobs.meters.failed_webhooks.inc();
                }
                Reply::Notices(
                    webhook_outbox.hand_out(tx)?,
                    webhook_outbox.next().map(|due| due.saturating_sub(tx.now.monotonic)),
                )
            }
            Request::Catalogue(edits) => Reply::Catalogue(crate::files::edit_catalogue(tx, edits)?),
            Request::Ungrant(keys) => {
                keys.into_iter().try_for_each(|key| self.jobs.grants.remove(tx, key)).map(|()| Reply::Done)?
            }
        }))
    }

    /// Queues a reply. If the request has an idempotency key, the reply is also stored in the same commit as its change.
    fn answer(&mut self, tx: &mut Tx<'_>, context: Context, outcome: Result<Reply>) -> Result<()> {
        match (&outcome, context.keyed) {
            (Err(error), _) if error.invalidates_state() => return Err(error.clone()),
            (Ok(Reply::Found(found, _)), _) if found.is_empty() => {}
            (Ok(reply), Some(keyed)) => self.idempotency_cache.keep(tx, keyed, reply)?,
            _ => {}
        }
        self.replies.push((context.ticket, outcome));
        Ok(())
    }
}
