//! The taker's loop: it carries out the ledger's decisions, and tells it what happens.

pub mod admission;
mod exchange;
mod jobs;
mod metrics;
pub mod premises;
mod sharing;
mod start;
mod vitals;

pub use sharing::{run, run_in_spaces};
pub use start::run_among;
pub use vitals::Vitals;

use crate::Error;
use crate::cluster::{self, Cluster};
use crate::job::workshop::Workshop;
use crate::job::{Control, Progress, checkpoint};
use crate::ledger::Ledger;
use admission::Terms;
use exchange::Exchanged;
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::{FuturesOrdered, FuturesUnordered};
use futures_util::{Stream, StreamExt};
use jobs::Done;
use sharing::Share;
use space_client::Backoff;
use space_model::wire::{Demand, Pending, Stop, TakerState};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

const POLL: Duration = Duration::from_secs(30);
/// How long a taker that has been told to stop at once tries to say so.
const FAREWELL: Duration = Duration::from_secs(5);
/// The longest pause between tries to get a usable work folder again.
const MENDING: Duration = Duration::from_secs(60);

struct Taker {
    workshop: Arc<Workshop>,
    /// Earlier ones in which jobs still run.
    retired: Vec<Arc<Workshop>>,
    mending: Backoff,
    ledger: Ledger,
    /// Set if the machine serves other spaces too.
    share: Option<Share>,
    cluster: Option<Arc<Cluster>>,
    /// Ends once the taker drains and has no pilot left.
    pilots: Option<AbortOnDropHandle<()>>,
    vitals: watch::Sender<Vitals>,
    terms: watch::Receiver<Terms>,
    notice: watch::Receiver<Option<String>>,
    pending: watch::Receiver<Vec<Pending>>,
    starts_expected: watch::Receiver<cluster::Starts>,
    /// None while it is not known.
    demand: watch::Sender<Option<Vec<Demand>>>,
    /// What the server has asked for.
    order: Option<Stop>,
    began: Instant,
    leaves: Option<Duration>,
    runs: u64,
    tasks: FuturesUnordered<BoxFuture<'static, Done>>,
    /// For each job that runs or uploads its outputs.
    controls: HashMap<String, watch::Sender<Control>>,
    /// Those of them that can go on elsewhere.
    movable: HashSet<String>,
    /// Those of them that have ended, and whose results are in the spool.
    uploading: HashSet<String>,
    starts: mpsc::UnboundedSender<Progress>,
    /// Replies are read in order, so that no order to end a job overtakes the job.
    exchanges: FuturesOrdered<BoxFuture<'static, Exchanged>>,
    lease: Duration,
    /// After a failure: no exchange before this time, and the pauses to come.
    outage: Option<(Duration, Backoff)>,
    last_error: String,
    joined: bool,
    /// The exchanges in a row that have failed on their way.
    closed_ways: usize,
    /// Since when the server has refused its token.
    shut_out: Option<Duration>,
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
        loop {
            let now = self.now();
            let is_due = |time: Option<Duration>| time.is_some_and(|time| time <= now);
            if is_due(self.next_hand_back()) {
                self.drain();
            }
            match self.order.take() {
                Some(Stop::Now) if self.workshop.site.has_no_successor && !self.uploading.is_empty() => {
                    self.ledger.state = TakerState::Draining;
                    self.order = Some(Stop::Now);
                }
                Some(Stop::Now) => return Ok(()),
                Some(Stop::Drain) => self.drain(),
                None => {}
            }
            self.start_jobs();
            self.show_vitals();
            if self.ledger.state == TakerState::Draining && self.ledger.is_idle() && self.pilots.is_none() {
                return Ok(());
            } else if is_due(self.leaves) {
                tracing::info!("the site's time is up");
                return Ok(());
            }
            if is_due(self.next_exchange()) {
                self.send();
            }
            if self.outage.is_some() && self.ledger.next_spooling().is_some()
                || is_due(self.ledger.next_spooling())
            {
                self.spool_results();
            }
            let times = [
                self.next_exchange(),
                self.ledger.next_give_back(),
                self.ledger.next_spooling(),
                self.next_hand_back(),
                self.leaves,
            ];
            let wake = times.into_iter().flatten().min();
            tokio::select! {
                biased;
                Some(stop) = stops.next() => self.order = Some(stop),
                Some(exchanged) = self.exchanges.next() => drop(self.hear(exchanged)?),
                Some(progress) = started.recv() => self.note(progress),
                Some(()) = OptionFuture::from(self.share.as_mut().map(Share::change)) => {}
                Ok(()) = self.terms.changed() => self.note_terms(),
                Ok(()) = self.notice.changed() => self.note_terms(),
                Ok(()) = self.pending.changed() => self.ledger.note_pending(self.pending.borrow().clone()),
                Ok(()) = self.starts_expected.changed() => self.ledger.note_offer_changed(),
                Some(_) = OptionFuture::from(self.pilots.as_mut()) => self.pilots = None,
                () = self.workshop.spawner.gone(), if self.ledger.fault.is_none() => self.set_aside("the process that starts jobs was killed".into()),
                Some(done) = self.tasks.next() => {
                    // A job may have started and ended since the last look.
                    std::iter::from_fn(|| started.try_recv().ok()).for_each(|progress| self.note(progress));
                    self.conclude(done);
                }
                () = tokio::time::sleep_until(self.began + wake.unwrap_or_default()), if wake.is_some() => {}
            }
        }
    }

    fn note(&mut self, progress: Progress) {
        match progress {
            Progress::Process(lease, process) => self.ledger.note_start(&lease, process, self.now()),
            Progress::Batch(started) => self.ledger.note_batch_job(started),
        }
    }

    fn note_terms(&mut self) {
        let Terms { closed, batches, failure, .. } = self.terms.borrow().clone();
        self.ledger.note_terms(closed, failure.or(self.notice.borrow().clone()), batches);
    }

    fn show_vitals(&self) {
        let vitals = Vitals {
            has_joined: self.joined,
            jobs: self.ledger.running() + self.ledger.undelivered(),
            cpus: self.ledger.used_cpus(),
            taken: self.runs,
            is_draining: self.ledger.state == TakerState::Draining,
            is_connected: self.joined && self.outage.is_none(),
            has_fault: self.ledger.fault.is_some(),
            undelivered: self.ledger.undelivered(),
            ..*self.vitals.borrow()
        };
        // Only the start of a drain wakes those who watch. They look at the rest in their own time.
        self.vitals
            .send_if_modified(|shown| std::mem::replace(shown, vitals).is_draining != vitals.is_draining);
    }

    /// When the jobs with checkpoints must be handed back, since the site's time runs out.
    fn next_hand_back(&self) -> Option<Duration> {
        let leaves =
            self.leaves.filter(|_| !self.movable.is_empty() && self.ledger.state == TakerState::Working)?;
        Some(leaves - checkpoint::lead(leaves))
    }

    fn drain(&mut self) {
        let (running, undelivered) = (self.ledger.running(), self.ledger.undelivered());
        tracing::info!(running, undelivered, "draining; a second signal gives the jobs back");
        self.ledger.state = TakerState::Draining;
        self.controls.values().for_each(|control| control.send_modify(|control| control.hand_back = true));
    }
}
