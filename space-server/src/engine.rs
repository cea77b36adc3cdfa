//! The loop around one space's state machine: drain the waiting requests, apply them, commit all
//! their changes with one durable write, and only then release their replies.

use crate::error::{Error, Kind, Result};
use crate::machine::{Call, Machine, Reply, Request, Settings};
use crate::space::{Keyed, Ticket};
use crate::store::{Now, Store, Tx};
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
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
    /// The machine's deadlines may have changed.
    Look,
    Stop(oneshot::Sender<()>),
}

/// Tells the server that a space's state can no longer be trusted.
pub type Alarm = watch::Sender<Option<Error>>;

/// Each caller has one request under way, so the connections bound this queue.
pub struct Engine {
    messages: mpsc::Sender<Message>,
    tickets: AtomicU64,
    seat: Arc<Seat>,
}

/// Whoever holds the lock runs a whole round, commit included. The seat is empty once the owner
/// has stopped or failed.
struct Seat {
    owner: Mutex<Option<Owner>>,
    alarm: Alarm,
}

impl Seat {
    fn lock(&self) -> MutexGuard<'_, Option<Owner>> {
        self.owner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a round. A failure or a panic ends the owner, and nothing of that round is answered.
    fn round(&self, seated: &mut Option<Owner>, messages: impl Iterator<Item = Message>) {
        let Some(owner) = seated else { return };
        let fault = |_| Err(Kind::Storage.because("an internal error stopped this space"));
        match catch_unwind(AssertUnwindSafe(|| owner.round(messages))).unwrap_or_else(fault) {
            Ok(None) => {}
            Ok(Some(stopped)) => {
                *seated = None;
                stopped.send(()).ok();
            }
            Err(error) => {
                tracing::error!("{error}");
                self.alarm.send_replace(Some(error));
                *seated = None;
            }
        }
    }

    /// The space's own thread.
    fn serve(&self, inbox: &mpsc::Receiver<Message>) {
        let mut last_round = Instant::now();
        loop {
            let Some(idle) = self.lock().as_ref().map(Owner::idle) else { return };
            if idle.is_zero() {
                // Background work never keeps a core from the threads that bring requests.
                std::thread::yield_now();
            }
            let first = match inbox.recv_timeout(idle) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                received => received.ok(),
            };
            let (mut seated, began) = (self.lock(), Instant::now());
            let absent = (began - std::mem::replace(&mut last_round, began)).saturating_sub(idle);
            seated.iter_mut().filter(|_| absent > PULSE).for_each(|owner| owner.machine.excuse(absent));
            let more = std::iter::from_fn(|| (began.elapsed() < GATHERING).then(|| inbox.try_recv().ok())?);
            self.round(&mut seated, first.into_iter().chain(more));
        }
    }
}

impl Engine {
    /// Loads the space, which blocks, and starts its thread.
    pub fn start(store: impl Store + 'static, settings: Settings, alarm: Alarm) -> Result<Self> {
        let (messages, inbox) = mpsc::channel();
        let seat = Arc::new(Seat { owner: Mutex::new(Some(Owner::load(Box::new(store), settings)?)), alarm });
        let served = seat.clone();
        let thread = std::thread::Builder::new().name("space".into()).spawn(move || served.serve(&inbox));
        thread.map_err(|error| Kind::Busy.because(format!("the space cannot be started: {error}")))?;
        Ok(Self { messages, tickets: AtomicU64::new(1), seat })
    }

    /// A read that finds the space idle runs on the caller's thread. It commits nothing, and
    /// waking two threads would take longer than the read itself.
    fn send(&self, call: Call, replier: Replier) {
        let (ticket, only_reads) =
            (call.ticket, matches!(&call.request, Request::Find(find) if !find.takes()));
        let message = Message::Call(Box::new(call), replier);
        let idle = |seated: &MutexGuard<'_, Option<Owner>>| {
            seated.as_ref().is_some_and(|owner| !owner.idle().is_zero() && !owner.store.is_busy())
        };
        let Some(mut seated) = only_reads.then(|| self.seat.owner.try_lock().ok()).flatten().filter(idle)
        else {
            return drop(self.messages.send(message));
        };
        self.seat.round(&mut seated, std::iter::once(message));
        if seated.as_ref().is_none_or(|owner| owner.repliers.contains_key(&ticket) || owner.idle().is_zero())
        {
            self.messages.send(Message::Look).ok();
        }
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
        self.send(Call { ticket, caller, keyed, wait, request }, replier);
        let hang_up = HangUp(self, ticket);
        let reply = reply.await;
        std::mem::forget(hang_up);
        reply.unwrap_or_else(|_| Err(self.seat.alarm.borrow().clone().unwrap_or_else(stopping)))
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

struct Owner {
    store: Box<dyn Store>,
    epoch: u64,
    started: Instant,
    machine: Machine,
    repliers: HashMap<Ticket, Replier>,
}

fn now(started: Instant) -> Now {
    Now { monotonic: started.elapsed(), wall: jiff::Timestamp::now() }
}

impl Owner {
    fn load(store: Box<dyn Store>, settings: Settings) -> Result<Self> {
        let epoch = store.claim()?;
        let machine = Machine::load(&Tx::new(&*store, now(Instant::now())), settings)?;
        // The clock starts after loading, so that loading uses up nobody's lease.
        Ok(Self { store, epoch, started: Instant::now(), machine, repliers: HashMap::new() })
    }

    /// How long until the next round is due without any request.
    fn idle(&self) -> Duration {
        let idle =
            self.machine.next_round().map_or(Duration::MAX, |due| due.saturating_sub(self.started.elapsed()));
        if self.machine.has_leases() { idle.min(PULSE) } else { idle }
    }

    /// Returns who asked for a stop, if anyone did.
    fn round(&mut self, messages: impl Iterator<Item = Message>) -> Result<Option<oneshot::Sender<()>>> {
        let mut tx = Tx::new(&*self.store, now(self.started));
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
                Message::Look => {}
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
