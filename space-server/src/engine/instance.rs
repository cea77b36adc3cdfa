//! Runs the rounds of one loaded state machine, from a claim of the store's epoch until a failure or a stop.

use super::committer::{Committer, Replier, Replies, send_replies};
use super::fair_queue::FairQueue;
use foldhash::HashMap;
use space_core::error::{Error, Result};
use space_core::meters::Meters;
use space_core::state_machine::{Call, Class, Input, Round, Settings, StateMachine};
use space_core::tuples::Ticket;
use space_store::{Now, Store, Tx};

use std::time::{Duration, Instant};
use tokio::sync::oneshot;

/// While there are leases, the loop wakes at least this often, so that it notices when it has been stalled.
pub const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// A round stops taking requests after this long, so that its first request is not kept waiting.
pub const MAX_ROUND_INTAKE: Duration = Duration::from_millis(5);

pub enum Message {
    Call(Box<Call>, Replier),
    HangUp(Ticket),
    Close(Error),
    /// Runs a round, because the state machine's deadlines may have changed.
    Look,
    Stop(oneshot::Sender<()>),
}

/// Replaces an error with the loss of the epoch, if that is its cause. An instance that has lost its space reads what the new
/// owner has written, which looks like damage.
pub fn prefer_fencing_error(store: &dyn Store, epoch: u64, error: Error) -> Error {
    if error.is_retryable() { error } else { store.confirm(epoch).err().unwrap_or(error) }
}

pub struct Instance {
    pub store: Box<dyn Store>,
    pub epoch: u64,
    started: Instant,
    pub machine: StateMachine,
    pub repliers: HashMap<Ticket, Replier>,
    pub committer: Committer,
    /// Dropping this tells whoever asked for the stop that it is done, so it is the last field.
    pub stopper: Option<oneshot::Sender<()>>,
}

fn now(started: Instant) -> Now {
    Now { monotonic: started.elapsed(), wall: jiff::Timestamp::now() }
}

impl Instance {
    pub fn load(store: &dyn Store, settings: &Settings) -> Result<(u64, StateMachine)> {
        let epoch = store.claim()?;
        let machine =
            StateMachine::load(&Tx::new(store, now(Instant::now())), settings, crate::random::random_seed());
        Ok((epoch, machine.map_err(|error| prefer_fencing_error(store, epoch, error))?))
    }

    /// Wraps a loaded state machine. Its clock starts only now, so that the time spent loading counts against no lease.
    pub fn new(store: Box<dyn Store>, epoch: u64, machine: StateMachine) -> Box<Self> {
        Box::new(Self {
            store,
            epoch,
            started: Instant::now(),
            machine,
            repliers: HashMap::default(),
            committer: Committer::default(),
            stopper: None,
        })
    }

    /// How long until the next round is due without any request.
    pub fn idle(&self) -> Duration {
        if self.committer.is_busy() {
            return Duration::ZERO;
        }

        let idle =
            self.machine.next_round().map_or(Duration::MAX, |due| due.saturating_sub(self.started.elapsed()));
        if self.machine.has_leases() { idle.min(STALL_CHECK_INTERVAL) } else { idle }
    }

    /// Applies `first` and what waits in `inbox`, and commits. The committer gathers the background tasks that have work.
    pub fn round(
        &mut self,
        first: Option<Message>,
        mut inbox: Option<&mut FairQueue<Message>>,
        meters: &Meters,
    ) -> Result<()> {
        let began = Instant::now();
        let more = std::iter::from_fn(|| {
            // The limit also keeps a request from being applied at a time long before it came, after a slow sync.
            let mut next = || inbox.as_mut().filter(|_| began.elapsed() < MAX_ROUND_INTAKE)?.try_next();
            // This round cannot be committed before the last one is, and what arrives until then may as well join it.
            next().or_else(|| self.committer.wait().ok().and_then(|()| next()))
        });
        let inputs = first.into_iter().chain(more).filter_map(|message| match message {
            Message::Call(call, replier)
                if replier.is_closed() && matches!(call.class, Class::Read | Class::Take) =>
            {
                None
            }
            Message::Call(call, replier) => {
                self.repliers.insert(call.ticket, replier);
                Some(Input::Call(call))
            }
            Message::HangUp(ticket) => {
                self.repliers.remove(&ticket);
                Some(Input::HangUp(ticket))
            }
            Message::Close(refusal) => Some(Input::Close(refusal)),
            Message::Look => None,
            Message::Stop(asker) => {
                self.stopper = Some(asker);
                None
            }
        });
        let Round { changes, replies, tasks } =
            self.machine.round(Tx::new(&*self.store, now(self.started)), inputs)?;
        // These replies may show the changes of the last round, so even a round without changes waits for that.
        self.committer.wait()?;
        let mut pending = None;
        if changes.is_empty() {
            if !replies.is_empty() {
                self.store.confirm(self.epoch)?;
            }
        } else if self.stopper.is_none() && inbox.is_some_and(FairQueue::has_next) {
            let timer = meters.commit_seconds.start_timer();
            pending = self.store.begin_commit(self.epoch, changes)?.map(|commit| (commit, timer));
        } else {
            // With nothing to do meanwhile, another thread would only add the time that it takes to wake.
            meters.commit_seconds.observe_closure_duration(|| self.store.commit(self.epoch, changes))?;
        }
        let replies: Replies = replies
            .into_iter()
            .filter_map(|(ticket, reply)| Some((self.repliers.remove(&ticket)?, reply)))
            .collect();
        match pending {
            Some((commit, timer)) => {
                let timed = move || {
                    let _timer = timer;
                    commit()
                };
                self.committer.start(Box::new(timed), replies, tasks)?
            }
            None => {
                send_replies(replies);
                self.committer.tasks.extend(tasks);
            }
        }
        Ok(())
    }
}
