//! The loop around one space's state machine: drain the waiting requests, apply them, commit all
//! their changes with one durable write, and only then release their replies.

use crate::fair_queue::{FairQueue, Lane};
use space_core::caller::Caller;
use space_core::error::stopping;
use space_core::error::{Error, Kind, Result};
use space_core::meters::Meters;
use space_core::space::{Keyed, Ticket};
use space_core::state_machine::{
    AnyReply, BackgroundTask, Call, Class, Input, Request, Round, Settings, StateMachine,
};
use space_model::wire::Quotas;
use space_store::{Now, Store, Tx};
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};
use tokio::sync::{Notify, oneshot, watch};

/// A round stops taking requests after this long, so that its first request is not kept waiting.
const MAX_ROUND_INTAKE: Duration = Duration::from_millis(5);

/// While there are leases, the loop wakes at least this often, so that it notices when it has been stalled.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// How long a space whose store cannot be written to waits before it tries again.
const RECOVERY: Duration = Duration::from_millis(500);

type Replier = oneshot::Sender<Result<AnyReply>>;

enum Message {
    Call(Box<Call>, Replier),
    HangUp(Ticket),
    Close(Error),
    /// Runs a round, because the state machine's deadlines may have changed.
    Look,
    Stop(oneshot::Sender<()>),
}

/// The channels between the spaces and the rest of the server.
#[derive(Clone)]
pub struct Signals {
    /// Set to an error when the server cannot go on.
    pub alarm: watch::Sender<Option<Error>>,
    /// One for each kind of background task. It is notified when some space has work for that task.
    pub background_tasks: Arc<[Notify; BackgroundTask::ALL.len()]>,
    pub quotas: watch::Sender<Arc<Quotas>>,
}

impl Signals {
    /// Completes once some space has work for this background task.
    pub async fn wait_for_work(&self, background_task: BackgroundTask) {
        self.background_tasks[background_task as usize].notified().await
    }

    /// Raises the alarm if the error invalidates a space's state and reloading the space cannot fix it.
    pub fn report(&self, error: &Error) {
        if !error.is_retryable() && error.invalidates_state() {
            self.alarm.send_replace(Some(error.clone()));
        }
    }
}

/// The handle to one space's loop. Its queue needs no bound: each caller has one request under way, and connections are limited.
pub struct Engine {
    messages: mpsc::Sender<(Lane, Message)>,
    tickets: AtomicU64,
    shared_engine: Arc<SharedEngine>,
}

enum EngineState {
    Owner(Box<Instance>),
    /// No instance is running. Holds the reason, and the store if a new instance may be loaded from it.
    Nobody(Error, Option<Box<dyn Store>>),
}

/// The state shared by the space's thread and its callers. Whoever locks `engine_state` runs a whole round, commit included.
struct SharedEngine {
    engine_state: Mutex<EngineState>,
    settings: Settings,
    signals: Signals,
    background_tasks: [AtomicBool; BackgroundTask::ALL.len()],
    has_failed: AtomicBool,
    /// When the current round began, if one is running.
    busy_since: Mutex<Option<Instant>>,
}

impl SharedEngine {
    fn lock(&self) -> MutexGuard<'_, EngineState> {
        self.engine_state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn busy_since(&self) -> MutexGuard<'_, Option<Instant>> {
        self.busy_since.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a round. A failure or a panic drops the instance, and all its pending requests get that error.
    fn round(&self, engine_state: &mut EngineState, messages: impl Iterator<Item = Message>) {
        let EngineState::Owner(owner) = engine_state else { return };
        owner.machine.set_quotas(self.signals.quotas.borrow().clone());
        let fault = |_| Err(Kind::Damaged.because("an internal error stopped this space"));
        *self.busy_since() = Some(Instant::now());
        let outcome = catch_unwind(AssertUnwindSafe(|| owner.round(messages, &self.settings.meters)))
            .unwrap_or_else(fault);
        let outcome = outcome.map_err(|error| prefer_fencing_error(&*owner.store, owner.epoch, error));
        *self.busy_since() = None;
        for &background_task in outcome.iter().flatten() {
            self.background_tasks[background_task as usize].store(true, Ordering::Relaxed);
            self.signals.background_tasks[background_task as usize].notify_one();
        }
        if outcome.is_ok() && owner.stopper.is_none() {
            return;
        }
        let EngineState::Owner(owner) =
            std::mem::replace(engine_state, EngineState::Nobody(stopping(), None))
        else {
            return;
        };
        let Instance { store, repliers, stopper, .. } = *owner;
        let store = Some(store).filter(|_| stopper.is_none());
        if let Err(error) = outcome {
            tracing::error!("{error}");
            self.signals.report(&error);
            repliers.into_values().for_each(|replier| drop(replier.send(Err(error.clone()))));
            self.has_failed.store(matches!(error.kind, Kind::Storage | Kind::Lost), Ordering::Relaxed);
            let is_retryable = error.is_retryable();
            *engine_state = EngineState::Nobody(error, store.filter(|_| is_retryable));
        }
    }

    /// Refuses all requests while it periodically tries to load a new instance. Returns whether that worked.
    fn recover(&self, inbox: &mut FairQueue<Message>) -> bool {
        let (mut refusal, store) = match &mut *self.lock() {
            EngineState::Nobody(refusal, store) => (refusal.clone(), store.take()),
            EngineState::Owner(_) => return true,
        };
        let (Some(store), mut next_try) = (store, Instant::now() + RECOVERY) else { return false };
        loop {
            match inbox.next_within(next_try.saturating_duration_since(Instant::now())) {
                Ok(Message::Call(_, replier)) => drop(replier.send(Err(refusal.clone()))),
                Ok(Message::Close(_) | Message::Stop(_)) | Err(mpsc::RecvTimeoutError::Disconnected) => {
                    return false;
                }
                Ok(Message::HangUp(_) | Message::Look) | Err(mpsc::RecvTimeoutError::Timeout) => {}
            }
            if Instant::now() < next_try {
                continue;
            }
            match Instance::load(&*store, &self.settings) {
                Ok((epoch, machine)) => {
                    self.has_failed.store(false, Ordering::Relaxed);
                    tracing::info!("the store can be written to again");
                    *self.lock() = Instance::running_state(store, epoch, machine);
                    return true;
                }
                Err(error) => {
                    self.signals.report(&error);
                    (refusal, next_try) = (error, Instant::now() + RECOVERY);
                }
            }
        }
    }

    /// The main loop of the space's thread.
    fn serve(&self, inbox: &mut FairQueue<Message>) {
        let mut last_round = Instant::now();
        loop {
            let Some(idle) = self.lock().owner().map(|owner| owner.idle()) else {
                if !self.recover(inbox) {
                    return;
                }
                last_round = Instant::now();
                self.round(&mut self.lock(), std::iter::empty());
                continue;
            };
            if idle.is_zero() {
                // Background work must not keep a core from the threads that deliver requests.
                std::thread::yield_now();
            }
            let first = match inbox.next_within(idle) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                received => received.ok(),
            };
            let (mut engine_state, began) = (self.lock(), Instant::now());
            let absent = (began - std::mem::replace(&mut last_round, began)).saturating_sub(idle);
            engine_state
                .owner()
                .into_iter()
                .filter(|_| absent > STALL_CHECK_INTERVAL)
                .for_each(|owner| owner.machine.extend_leases(absent));
            let more =
                std::iter::from_fn(|| (began.elapsed() < MAX_ROUND_INTAKE).then(|| inbox.try_next())?);
            self.round(&mut engine_state, first.into_iter().chain(more));
        }
    }
}

impl EngineState {
    fn owner(&mut self) -> Option<&mut Instance> {
        if let Self::Owner(owner) = self { Some(owner) } else { None }
    }
}

impl Engine {
    /// Loads the space, which blocks, and starts its thread.
    pub fn start(store: Box<dyn Store>, settings: Settings, signals: Signals) -> Result<Self> {
        let (messages, inbox) = mpsc::channel();
        let (epoch, machine) = Instance::load(&*store, &settings)?;
        let engine_state = Mutex::new(Instance::running_state(store, epoch, machine));
        let shared_engine = Arc::new(SharedEngine {
            engine_state,
            settings,
            signals,
            background_tasks: BackgroundTask::ALL.map(|_| true.into()),
            has_failed: false.into(),
            busy_since: Mutex::default(),
        });
        // The first round signals the background work that was left from before the start.
        messages.send((Lane::Barrier, Message::Look)).ok();
        let served = shared_engine.clone();
        let thread = std::thread::Builder::new()
            .name("space".into())
            .spawn(move || served.serve(&mut FairQueue::new(inbox)));
        thread.map_err(|error| Kind::Busy.because(format!("the space cannot be started: {error}")))?;
        Ok(Self { messages, tickets: AtomicU64::new(1), shared_engine })
    }

    /// Whether the space is waiting for its store to work again.
    pub fn has_failed(&self) -> bool {
        self.shared_engine.has_failed.load(Ordering::Relaxed)
    }

    /// The fatal error that was reported, if any.
    pub fn alarm(&self) -> Option<Error> {
        self.shared_engine.signals.alarm.borrow().clone()
    }

    /// How long the current round has taken so far.
    pub fn round_time(&self) -> Duration {
        self.shared_engine.busy_since().map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Whether the space has signalled work for this background task since the last call. Clears the flag.
    pub fn take(&self, background_task: BackgroundTask) -> bool {
        self.shared_engine.background_tasks[background_task as usize].swap(false, Ordering::Relaxed)
    }

    pub fn meters(&self) -> &Meters {
        &self.shared_engine.settings.meters
    }

    /// A read that finds the space idle runs on the caller's thread. It commits nothing, and
    /// waking two threads would take longer than the read itself.
    fn send(&self, lane: Lane, call: Box<Call>, replier: Replier) {
        let (ticket, only_reads) = (call.ticket, call.class == Class::Read);
        let message = Message::Call(call, replier);
        let is_idle = |owner: &mut Instance| !owner.idle().is_zero() && !owner.store.is_busy();
        let mut engine_state = only_reads.then(|| self.shared_engine.engine_state.try_lock().ok()).flatten();
        let Some(mut engine_state) =
            engine_state.take_if(|engine_state| engine_state.owner().is_some_and(is_idle))
        else {
            drop(engine_state);
            return drop(self.messages.send((lane, message)));
        };
        self.shared_engine.round(&mut engine_state, std::iter::once(message));
        if engine_state
            .owner()
            .is_none_or(|owner| owner.repliers.contains_key(&ticket) || owner.idle().is_zero())
        {
            self.messages.send((lane, Message::Look)).ok();
        }
    }

    /// Triggers a round, in which the space picks up new quotas and signals its pending background work.
    pub fn wake(&self) {
        self.messages.send((Lane::Barrier, Message::Look)).ok();
    }

    /// Sends a request and awaits its reply. Dropping the future tells the space that the caller has gone.
    pub fn call<R: Request>(
        &self,
        caller: Caller,
        keyed: Option<Keyed>,
        wait: Duration,
        request: R,
    ) -> impl Future<Output = Result<R::Reply>> {
        let lane =
            if R::CLASS == Class::Heartbeat { Lane::Heartbeats } else { Lane::Requests }(caller.user.clone());
        let call = Box::new(Call::new(0, caller, keyed, wait, request));
        async move { self.submit(lane, call).await?.into_typed() }
    }

    /// Sends one of the server's own requests.
    pub fn call_as_admin<R: Request>(&self, request: R) -> impl Future<Output = Result<R::Reply>> {
        self.call(Caller::admin(), None, Duration::ZERO, request)
    }

    /// Like [`Self::call_as_admin`], but the reply comes only after all earlier requests have been committed.
    pub async fn call_after_pending<R: Request>(&self, request: R) -> Result<R::Reply> {
        let call = Call::new(0, Caller::admin(), None, Duration::ZERO, request);
        self.submit(Lane::Barrier, Box::new(call)).await?.into_typed()
    }

    async fn submit(&self, lane: Lane, mut call: Box<Call>) -> Result<AnyReply> {
        struct HangUp<'a>(&'a Engine, Option<(Lane, Ticket)>);

        impl Drop for HangUp<'_> {
            fn drop(&mut self) {
                self.1.take().map(|(lane, ticket)| self.0.messages.send((lane, Message::HangUp(ticket))));
            }
        }

        call.ticket = self.tickets.fetch_add(1, Ordering::Relaxed);
        let (replier, reply) = oneshot::channel();
        let mut hang_up = HangUp(self, Some((lane.clone(), call.ticket)));
        self.send(lane, call, replier);
        let reply = reply.await;
        hang_up.1 = None;
        reply.unwrap_or_else(|_| {
            Err(self.shared_engine.signals.alarm.borrow().clone().unwrap_or_else(stopping))
        })
    }

    /// Answers every waiting request with this refusal.
    pub fn close(&self, refusal: Error) {
        self.messages.send((Lane::Barrier, Message::Close(refusal))).ok();
    }

    /// Stops the space. Returns once all earlier requests are committed and the store is released.
    pub async fn stop(&self) {
        let (stopped, waiting) = oneshot::channel();
        self.messages.send((Lane::Barrier, Message::Stop(stopped))).ok();
        waiting.await.ok();
    }
}

/// Replaces an error with the loss of the epoch, if that is its cause. An instance that has lost its space reads what the new
/// owner has written, which looks like damage.
fn prefer_fencing_error(store: &dyn Store, epoch: u64, error: Error) -> Error {
    if error.is_retryable() { error } else { store.confirm(epoch).err().unwrap_or(error) }
}

struct Instance {
    store: Box<dyn Store>,
    epoch: u64,
    started: Instant,
    machine: StateMachine,
    repliers: HashMap<Ticket, Replier>,
    /// Dropping this tells whoever asked for the stop that it is done, so it is the last field.
    stopper: Option<oneshot::Sender<()>>,
}

fn now(started: Instant) -> Now {
    Now { monotonic: started.elapsed(), wall: jiff::Timestamp::now() }
}

impl Instance {
    fn load(store: &dyn Store, settings: &Settings) -> Result<(u64, StateMachine)> {
        let epoch = store.claim()?;
        let machine = StateMachine::load(
            &Tx::new(store, now(Instant::now())),
            settings,
            crate::registry::random_seed(),
        );
        Ok((epoch, machine.map_err(|error| prefer_fencing_error(store, epoch, error))?))
    }

    /// Wraps a loaded state machine. Its clock starts only now, so that the time spent loading counts against no lease.
    fn running_state(store: Box<dyn Store>, epoch: u64, machine: StateMachine) -> EngineState {
        EngineState::Owner(Box::new(Self {
            store,
            epoch,
            started: Instant::now(),
            machine,
            repliers: HashMap::new(),
            stopper: None,
        }))
    }

    /// How long until the next round is due without any request.
    fn idle(&self) -> Duration {
        let idle =
            self.machine.next_round().map_or(Duration::MAX, |due| due.saturating_sub(self.started.elapsed()));
        if self.machine.has_leases() { idle.min(STALL_CHECK_INTERVAL) } else { idle }
    }

    fn round(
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
