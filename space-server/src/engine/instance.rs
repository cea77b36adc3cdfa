//! Runs the rounds of one loaded state machine, from a claim of the store's epoch until a failure or a stop.

use space_core::error::{Error, Result};
use space_core::meters::Meters;
use space_core::state_machine::{
    AnyReply, BackgroundTask, Call, Class, Input, Round, Settings, StateMachine,
};
use space_core::tuples::Ticket;
use space_store::{Now, Store, Tx};
use std::collections::HashMap;
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

/// While there are leases, the loop wakes at least this often, so that it notices when it has been stalled.
pub const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub type Replier = oneshot::Sender<Result<AnyReply>>;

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
            repliers: HashMap::new(),
            stopper: None,
        })
    }

    /// How long until the next round is due without any request.
    pub fn idle(&self) -> Duration {
        let idle =
            self.machine.next_round().map_or(Duration::MAX, |due| due.saturating_sub(self.started.elapsed()));
        if self.machine.has_leases() { idle.min(STALL_CHECK_INTERVAL) } else { idle }
    }

    /// Returns the background tasks that have work.
    pub fn round(
        &mut self,
        messages: impl Iterator<Item = Message>,
        meters: &Meters,
    ) -> Result<Vec<BackgroundTask>> {
        let inputs = messages.filter_map(|message| match message {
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
        if !changes.is_empty() {
            meters.commit_seconds.observe_closure_duration(|| self.store.commit(self.epoch, changes))?;
        } else if !replies.is_empty() {
            self.store.confirm(self.epoch)?;
        }
        for (ticket, reply) in replies {
            if let Some(replier) = self.repliers.remove(&ticket) {
                replier.send(reply).ok();
            }
        }
        Ok(tasks)
    }
}
