//! The loop around one space's state machine: drain the waiting requests, apply them, commit all
//! their changes with one durable write, and only then release their replies.

use crate::error::{Error, Kind, Result};
use crate::machine::{Call, Machine, Reply, Request, Settings};
use crate::space::{Keyed, Ticket};
use crate::store::{Now, Store, Tx};
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use tokio::sync::{oneshot, watch};

/// A round stops taking requests after this long, so that the first of them is not kept waiting.
const GATHERING: Duration = Duration::from_millis(5);

/// While there are leases, the loop looks up this often, and so notices when it has been stalled.
const PULSE: Duration = Duration::from_millis(250);

type Replier = oneshot::Sender<Result<Reply>>;

enum Message {
    Call(Box<Call>, Replier),
    HangUp(Ticket),
    Close(Error),
    Stop(oneshot::Sender<()>),
}

/// Tells the server that a space's state can no longer be trusted.
pub type Alarm = watch::Sender<Option<Error>>;

/// Each caller has one request under way, so the connections bound this queue.
pub struct Engine {
    messages: mpsc::Sender<Message>,
    tickets: AtomicU64,
    alarm: Alarm,
}

impl Engine {
    /// Loads the space on a thread of its own, which then owns it.
    pub fn start(store: impl Store + 'static, settings: Settings, alarm: Alarm) -> Result<Self> {
        let (messages, inbox) = mpsc::channel();
        let (loaded, loading) = mpsc::channel();
        let raise = alarm.clone();
        let run = move || {
            let mut owner = match Owner::load(store, settings) {
                Ok(owner) => owner,
                Err(error) => return drop(loaded.send(Err(error))),
            };
            loaded.send(Ok(())).ok();
            let fault = || Err(Kind::Storage.because("an internal error stopped this space"));
            match catch_unwind(AssertUnwindSafe(|| owner.run(&inbox))).unwrap_or_else(|_| fault()) {
                Ok(stopped) => {
                    drop(owner);
                    stopped.map(|stopped| stopped.send(()));
                }
                Err(error) => {
                    tracing::error!("{error}");
                    raise.send_replace(Some(error));
                }
            }
        };
        let cannot_start = |error: &dyn std::fmt::Display| {
            Kind::Busy.because(format!("the space cannot be started: {error}"))
        };
        std::thread::Builder::new().name("space".into()).spawn(run).map_err(|error| cannot_start(&error))?;
        loading.recv().map_err(|error| cannot_start(&error))??;
        Ok(Self { messages, tickets: AtomicU64::new(1), alarm })
    }

    /// Dropping the future tells the space that the caller has gone.
    pub async fn call(
        &self,
        caller: Arc<str>,
        keyed: Option<Keyed>,
        wait: Duration,
        request: Request,
    ) -> Result<Reply> {
        struct HangUp<'a>(&'a Engine, Ticket);

        impl Drop for HangUp<'_> {
            fn drop(&mut self) {
                self.0.messages.send(Message::HangUp(self.1)).ok();
            }
        }

        let ticket = self.tickets.fetch_add(1, Ordering::Relaxed);
        let (replier, reply) = oneshot::channel();
        self.messages
            .send(Message::Call(Box::new(Call { ticket, caller, keyed, wait, request }), replier))
            .ok();
        let hang_up = HangUp(self, ticket);
        let reply = reply.await;
        std::mem::forget(hang_up);
        reply.unwrap_or_else(|_| Err(self.alarm.borrow().clone().unwrap_or_else(stopping)))
    }

    /// Answers every waiting request with this refusal.
    pub fn close(&self, refusal: Error) {
        self.messages.send(Message::Close(refusal)).ok();
    }

    /// Returns once everything before is committed and the store is let go.
    pub async fn stop(&self) {
        let (stopped, waiting) = oneshot::channel();
        self.messages.send(Message::Stop(stopped)).ok();
        waiting.await.ok();
    }
}

pub fn stopping() -> Error {
    Kind::Stopping.because("the server is stopping; try again")
}

struct Owner<S> {
    store: S,
    epoch: u64,
    started: Instant,
    machine: Machine,
    repliers: HashMap<Ticket, Replier>,
}

fn now(started: Instant) -> Now {
    Now { monotonic: started.elapsed(), wall: jiff::Timestamp::now() }
}

impl<S: Store> Owner<S> {
    fn load(store: S, settings: Settings) -> Result<Self> {
        let epoch = store.claim()?;
        let machine = Machine::load(&Tx::new(&store, now(Instant::now())), settings)?;
        // The clock starts after loading, so that loading uses up nobody's lease.
        Ok(Self { store, epoch, started: Instant::now(), machine, repliers: HashMap::new() })
    }

    /// Returns who asked for the stop, if anyone did.
    fn run(&mut self, inbox: &mpsc::Receiver<Message>) -> Result<Option<oneshot::Sender<()>>> {
        let mut last_round = Instant::now();
        loop {
            let idle = self
                .machine
                .next_round()
                .map_or(Duration::MAX, |due| due.saturating_sub(self.started.elapsed()));
            let idle = if self.machine.has_leases() { idle.min(PULSE) } else { idle };
            if idle.is_zero() {
                // Background work never keeps a core from the threads that bring requests.
                std::thread::yield_now();
            }
            let first = match inbox.recv_timeout(idle) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(None),
                received => received.ok(),
            };
            let began = Instant::now();
            let absent = (began - std::mem::replace(&mut last_round, began)).saturating_sub(idle);
            if absent > PULSE {
                self.machine.excuse(absent);
            }
            let more = std::iter::from_fn(|| (began.elapsed() < GATHERING).then(|| inbox.try_recv().ok())?);
            if let Some(stopped) = self.round(first.into_iter().chain(more))? {
                return Ok(Some(stopped));
            }
        }
    }

    fn round(&mut self, messages: impl Iterator<Item = Message>) -> Result<Option<oneshot::Sender<()>>> {
        let mut tx = Tx::new(&self.store, now(self.started));
        let mut stopped = None;
        self.machine.begin(&mut tx)?;
        for message in messages {
            match message {
                Message::Call(call, replier)
                    if replier.is_closed() && matches!(call.request, Request::Find(_)) => {}
                Message::Call(call, replier) => {
                    self.repliers.insert(call.ticket, replier);
                    self.machine.apply(&mut tx, *call)?;
                }
                Message::HangUp(ticket) => {
                    self.repliers.remove(&ticket);
                    self.machine.hang_up(ticket);
                }
                Message::Close(refusal) => self.machine.close(refusal),
                Message::Stop(asker) => stopped = Some(asker),
            }
        }
        let replies = self.machine.end(&mut tx)?;
        let changes = tx.into_changes();
        if !changes.is_empty() {
            self.store.commit(self.epoch, changes)?;
        }
        for (ticket, reply) in replies {
            if let Some(replier) = self.repliers.remove(&ticket) {
                replier.send(reply).ok();
            }
        }
        Ok(stopped)
    }
}
