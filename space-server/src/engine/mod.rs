//! Runs the loop around one space's state machine: drain the waiting requests, apply them, commit all their changes with one
//! durable write, and only then release their replies. Under load, the next round is applied during that write.

mod committer;
mod fair_queue;
mod instance;
mod signals;
#[cfg(test)]
mod tests;

pub use signals::Signals;

use committer::{Replier, internal_fault};
use fair_queue::{FairQueue, Lane};
use instance::{Instance, Message, STALL_CHECK_INTERVAL, prefer_fencing_error};
use space_core::caller::Caller;
use space_core::error::{Error, Kind, Result, stopping};
use space_core::meters::Meters;
use space_core::state_machine::{AnyReply, BackgroundTask, Call, Class, Request, Settings};
use space_core::tuples::{Keyed, Ticket};
use space_store::Store;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

/// How long a space whose store cannot be written to waits before it tries again.
const RECOVERY: Duration = Duration::from_millis(500);

/// The handle to one space's loop. Its queue needs no bound: each caller has one request under way, and connections are limited.
pub struct Engine {
    messages: mpsc::Sender<(Lane, Message)>,
    tickets: AtomicU64,
    shared_engine: Arc<SharedEngine>,
}

enum EngineState {
    Running(Box<Instance>),
    /// No instance is running. Holds the reason, and the store if a new instance may be loaded from it.
    Stopped(Error, Option<Box<dyn Store>>),
}

/// The state shared by the space's thread and its callers. Whoever locks `engine_state` runs a whole round.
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
    fn round(
        &self,
        engine_state: &mut EngineState,
        first: Option<Message>,
        inbox: Option<&mut FairQueue<Message>>,
    ) {
        let EngineState::Running(instance) = engine_state else { return };
        instance.machine.set_quotas(self.signals.quotas.borrow().clone());

        *self.busy_since() = Some(Instant::now());
        let outcome = catch_unwind(AssertUnwindSafe(|| instance.round(first, inbox, &self.settings.meters)))
            .unwrap_or_else(|_| Err(internal_fault()));
        // A round that was applied during a failing commit may have failed only for that reason.
        let outcome = outcome.map_err(|error| instance.committer.wait().err().unwrap_or(error));
        let outcome = outcome.map_err(|error| prefer_fencing_error(&*instance.store, instance.epoch, error));
        *self.busy_since() = None;
        // A commit that has ended has its tasks done, even if the round after it has failed.
        for background_task in instance.committer.tasks.drain(..) {
            self.background_tasks[background_task as usize].store(true, Ordering::Relaxed);
            self.signals.background_tasks[background_task as usize].notify_one();
        }
        if outcome.is_ok() && instance.stopper.is_none() {
            return;
        }
        let EngineState::Running(instance) =
            std::mem::replace(engine_state, EngineState::Stopped(stopping(), None))
        else {
            return;
        };
        let Instance { store, repliers, committer, stopper, .. } = *instance;
        let store = Some(store).filter(|_| stopper.is_none());
        if let Err(error) = outcome {
            tracing::error!("{error}");
            self.signals.report(&error);
            repliers
                .into_values()
                .chain(committer.refused)
                .for_each(|replier| drop(replier.send(Err(error.clone()))));
            self.has_failed.store(matches!(error.kind, Kind::Storage | Kind::Lost), Ordering::Relaxed);
            let is_retryable = error.is_retryable();
            *engine_state = EngineState::Stopped(error, store.filter(|_| is_retryable));
        }
    }

    /// Refuses all requests while it periodically tries to load a new instance. Returns whether that worked.
    fn recover(&self, inbox: &mut FairQueue<Message>) -> bool {
        let (mut refusal, store) = match &mut *self.lock() {
            EngineState::Stopped(refusal, store) => (refusal.clone(), store.take()),
            EngineState::Running(_) => return true,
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
                    *self.lock() = EngineState::Running(Instance::new(store, epoch, machine));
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
            let Some(idle) = self.lock().instance().map(|instance| instance.idle()) else {
                if !self.recover(inbox) {
                    return;
                }
                last_round = Instant::now();
                self.round(&mut self.lock(), None, None);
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
                .instance()
                .into_iter()
                .filter(|_| absent > STALL_CHECK_INTERVAL)
                .for_each(|instance| instance.machine.extend_leases(absent));
            self.round(&mut engine_state, first, Some(inbox));
        }
    }
}

impl EngineState {
    fn instance(&mut self) -> Option<&mut Instance> {
        if let Self::Running(instance) = self { Some(instance) } else { None }
    }
}

impl Engine {
    /// Loads the space, which blocks, and starts its thread.
    pub fn start(store: Box<dyn Store>, settings: Settings, signals: Signals) -> Result<Self> {
        let (messages, inbox) = mpsc::channel();
        let (epoch, machine) = Instance::load(&*store, &settings)?;
        let engine_state = Mutex::new(EngineState::Running(Instance::new(store, epoch, machine)));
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
        let is_idle = |instance: &mut Instance| !instance.idle().is_zero() && !instance.store.is_busy();
        let mut engine_state = only_reads.then(|| self.shared_engine.engine_state.try_lock().ok()).flatten();
        let Some(mut engine_state) =
            engine_state.take_if(|engine_state| engine_state.instance().is_some_and(is_idle))
        else {
            drop(engine_state);
            return drop(self.messages.send((lane, message)));
        };
        self.shared_engine.round(&mut engine_state, Some(message), None);
        if engine_state
            .instance()
            .is_none_or(|instance| instance.repliers.contains_key(&ticket) || instance.idle().is_zero())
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
