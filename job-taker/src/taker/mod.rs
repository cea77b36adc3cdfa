//! The taker's main loop: it carries out the decisions of [`TakerCore`], and reports events back to it.

pub mod admission;
mod disk;
mod exchange;
mod jobs;
mod metrics;
pub mod setup;
mod sharing;
mod start;
mod store;

pub use start::{run, run_in_space, run_in_spaces};

use crate::Error;
use crate::batch::{self, Cluster};
use crate::executor::{AttemptOutcome, Control, JobContext, Progress, checkpoint};
use crate::health::{Condition, Health};
use crate::site::Admission;
use crate::state::{TakerCore, TakerStatus};
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::{FuturesOrdered, FuturesUnordered};
use futures_util::{Stream, StreamExt};
use sharing::Share;
use space_client::Backoff;
use space_model::job::JobResult;
use space_model::wire::{Demand, ExchangeReply, Pending, Stop, TakerState};
use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

const POLL: Duration = Duration::from_secs(30);
/// How long a stopping taker keeps trying to deliver its last report.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest pause between tries to get a usable work folder again.
const MAX_REOPEN_PAUSE: Duration = Duration::from_secs(60);

/// Whether an exchange carried updates, and its reply.
type Exchanged = (bool, space_client::Result<ExchangeReply>);

/// The result of a background task.
enum TaskResult {
    Job(String, AttemptOutcome),
    Upload(String, Box<JobResult>),
    /// A fingerprint, and whether its folder is seen here.
    Folder(String, bool),
    Reopened(io::Result<Box<JobContext>>),
    Store(store::StoreResult),
    Disk((Option<u64>, Option<space_model::wire::DiskHog>)),
}

struct Taker {
    context: Arc<JobContext>,
    /// Replaced contexts that running jobs still use.
    retired: Vec<Arc<JobContext>>,
    reopen_backoff: Backoff,
    core: TakerCore,
    /// Set if the machine serves other spaces too.
    share: Option<Share>,
    cluster: Option<Arc<Cluster>>,
    /// The task that manages the pilots. It ends once the taker is draining and has no pilot left.
    pilots: Option<AbortOnDropHandle<()>>,
    status: watch::Sender<TakerStatus>,
    admission: watch::Receiver<Admission>,
    notice: watch::Receiver<Option<batch::Notice>>,
    pending: watch::Receiver<Vec<Pending>>,
    starts_expected: watch::Receiver<batch::Starts>,
    /// The waiting jobs, as the server last reported them. None while that is unknown.
    demand: watch::Sender<Option<Vec<Demand>>>,
    /// A stop that the server or a signal has requested.
    order: Option<Stop>,
    began: Instant,
    leaves: Option<Duration>,
    runs: u64,
    tasks: FuturesUnordered<BoxFuture<'static, TaskResult>>,
    /// The control channel of each job that is running or uploading its outputs, by lease.
    controls: HashMap<String, watch::Sender<Control>>,
    /// The leases of the jobs that have checkpoints, and so can continue elsewhere.
    movable: HashSet<String>,
    /// The leases of the finished jobs that are uploading their outputs. Their results are in the spool.
    uploading: HashSet<String>,
    store: store::StoreState,
    disk: disk::DiskWatch,
    health: Arc<Health>,
    condition: watch::Receiver<Condition>,
    starts: mpsc::UnboundedSender<Progress>,
    /// Replies are read in order, so that no order to end a job overtakes the job.
    exchanges: FuturesOrdered<BoxFuture<'static, Exchanged>>,
    lease: Duration,
    /// After a failed exchange: the earliest time for the next one, and the backoff.
    outage: Option<(Duration, Backoff)>,
    last_error: String,
    joined: bool,
    /// The number of consecutive exchanges that failed with a network or proxy error.
    network_failures: usize,
    /// Since when the server has refused its token.
    token_refused_since: Option<Duration>,
}

impl Taker {
    fn now(&self) -> Duration {
        self.began.elapsed()
    }

    async fn work(
        &mut self,
        stops: impl Stream<Item = Stop>,
        mut started: mpsc::UnboundedReceiver<Progress>,
    ) -> Result<(), Error> {
        let mut stops = std::pin::pin!(stops.fuse());
        let mut ends = self.context.site.pilots.lifetime.as_ref().map(|lifetime| lifetime.ends());
        loop {
            let now = self.now();
            let is_due = |time: Option<Duration>| time.is_some_and(|time| time <= now);
            if is_due(self.next_hand_back()) {
                self.drain();
            }
            match self.order.take() {
                Some(Stop::Now) if self.context.site.has_no_successor && !self.uploading.is_empty() => {
                    self.core.state = TakerState::Draining;
                    self.order = Some(Stop::Now);
                }
                Some(Stop::Now) => return Ok(()),
                Some(Stop::Drain) => self.drain(),
                None => {}
            }
            self.start_jobs();
            self.publish_status();
            if self.core.state == TakerState::Draining
                && self.core.is_idle()
                && self.pilots.is_none()
                && self.has_saved()
            {
                return Ok(());
            } else if is_due(self.leaves) {
                tracing::info!("the site's time is up");
                return Ok(());
            }
            if is_due(self.store.next_listing) {
                self.list_store();
            }
            if is_due(self.next_disk_check()) {
                self.check_disk();
            }
            if is_due(self.next_exchange()) {
                self.send();
            }
            if self.outage.is_some() && self.core.next_spooling().is_some()
                || is_due(self.core.next_spooling())
            {
                self.spool_results();
            }
            let times = [
                self.next_exchange(),
                self.core.next_give_back(),
                self.core.next_spooling(),
                self.store.next_listing,
                self.next_disk_check(),
                self.next_hand_back(),
                self.leaves,
            ];
            let wake = times.into_iter().flatten().min();
            tokio::select! {
                biased;
                Some(stop) = stops.next() => self.order = Some(stop),
                Some(exchanged) = self.exchanges.next() => drop(self.apply_reply(exchanged)?),
                Some(progress) = started.recv() => self.note(progress),
                Some(()) = OptionFuture::from(self.share.as_mut().map(Share::change)) => {}
                Ok(()) = self.admission.changed() => self.update_admission(),
                Ok(()) = self.condition.changed() => self.update_condition(),
                Ok(()) = self.notice.changed() => self.update_admission(),
                Ok(()) = self.pending.changed() => self.core.note_pending(self.pending.borrow().clone()),
                Ok(()) = self.starts_expected.changed() => self.core.note_offer_changed(),
                Some(Ok(())) = OptionFuture::from(ends.as_mut().map(watch::Receiver::changed)) => {
                    self.leaves = ends.as_ref().map(|end| *end.borrow() - self.began);
                    self.core.note_offer_changed();
                }
                Some(_) = OptionFuture::from(self.pilots.as_mut()) => self.pilots = None,
                () = self.context.spawner.gone(), if self.core.fault.is_none() => self.set_aside("the process that starts jobs was killed".into()),
                Some(done) = self.tasks.next() => {
                    // Handle pending starts first, since a job may have both started and ended since the last iteration.
                    std::iter::from_fn(|| started.try_recv().ok()).for_each(|progress| self.note(progress));
                    self.conclude(done);
                }
                () = tokio::time::sleep_until(self.began + wake.unwrap_or_default()), if wake.is_some() => {}
            }
        }
    }

    fn note(&mut self, progress: Progress) {
        match progress {
            Progress::Process(lease, process) => self.core.note_start(&lease, process, self.now()),
            Progress::Batch(started) => self.core.note_batch_job(started),
        }
    }

    fn update_condition(&mut self) {
        let Condition { mut readings, must_drain, runs, .. } = self.condition.borrow_and_update().clone();
        readings.retain(|name, _| self.context.site.reports(name));
        self.core.note_readings(readings);
        self.core.note_remedies(runs);
        self.order =
            self.order.max((must_drain && self.core.state == TakerState::Working).then_some(Stop::Drain));
        self.update_admission();
    }

    fn update_admission(&mut self) {
        let Admission { closed, batches, failure, .. } = self.admission.borrow().clone();
        self.core.update_admission(
            closed.or(self.condition.borrow().closed.clone()),
            failure.or(self.notice.borrow().as_ref().map(ToString::to_string)),
            batches,
        );
    }

    fn publish_status(&self) {
        let status = TakerStatus {
            has_joined: self.joined,
            jobs: self.core.running() + self.core.undelivered(),
            cpus: self.core.used_cpus(),
            taken: self.runs,
            is_draining: self.core.state == TakerState::Draining,
            is_connected: self.joined && self.outage.is_none(),
            has_fault: self.core.fault.is_some(),
            undelivered: self.core.undelivered(),
            ..*self.status.borrow()
        };
        // Only the start of a drain wakes the receivers. They poll for the other fields.
        self.status
            .send_if_modified(|shown| std::mem::replace(shown, status).is_draining != status.is_draining);
    }

    /// When the jobs with checkpoints must be handed back, since the site's time runs out.
    fn next_hand_back(&self) -> Option<Duration> {
        let leaves =
            self.leaves.filter(|_| !self.movable.is_empty() && self.core.state == TakerState::Working)?;
        Some(leaves - checkpoint::lead(leaves))
    }

    fn drain(&mut self) {
        let (running, undelivered) = (self.core.running(), self.core.undelivered());
        tracing::info!(running, undelivered, "draining; a second signal gives the jobs back");
        self.core.state = TakerState::Draining;
        self.controls.values().for_each(|control| control.send_modify(|control| control.hand_back = true));
    }
}
