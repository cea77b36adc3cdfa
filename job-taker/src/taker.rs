//! The taker's loop: it carries out the ledger's decisions, and tells it what happens.

use crate::job::{Control, Job, Workshop};
use crate::ledger::Ledger;
use crate::{Error, Site, detect};
use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesOrdered, FuturesUnordered};
use futures_util::{Stream, StreamExt};
use space_client::{Backoff, Client};
use space_model::id::check_name;
use space_model::job::JobResult;
use space_model::units;
use space_model::wire::{Exchange, ExchangeReply, TakerState};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

const POLL: Duration = Duration::from_secs(30);
/// How long a taker that has been told to stop at once tries to say so.
const FAREWELL: Duration = Duration::from_secs(5);

/// A request to stop.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// Finish the running jobs and take no more.
    Drain,
    /// Kill the running jobs and give them back.
    Now,
}

/// Whether an exchange had news, and its reply.
type Exchanged = (bool, space_client::Result<ExchangeReply>);

struct Taker {
    workshop: Arc<Workshop>,
    ledger: Ledger,
    began: Instant,
    leaves: Option<Duration>,
    jobs: FuturesUnordered<BoxFuture<'static, (String, Result<JobResult, String>)>>,
    controls: HashMap<String, watch::Sender<Control>>,
    starts: mpsc::UnboundedSender<(String, u32)>,
    /// Replies are read in order, so that no order to end a job overtakes the job.
    exchanges: FuturesOrdered<BoxFuture<'static, Exchanged>>,
    lease: Duration,
    /// After a failure: no exchange before this time, and the pauses to come.
    outage: Option<(Duration, Backoff)>,
    last_error: String,
    joined: bool,
    /// Why this taker can run no more jobs.
    fault: Option<String>,
}

/// Takes and runs jobs until it is stopped. It outlasts any outage of the server.
pub async fn run(client: Client, site: Site, stops: impl Stream<Item = Stop>) -> Result<(), Error> {
    let name = site.name.clone().unwrap_or_else(detect::host);
    check_name("taker's name", &name).map_err(|error| Error::Site(error.0))?;
    if site.cpus == Some(0) {
        return Err(Error::Site("a taker needs at least one core".into()));
    }
    let gpus = site.gpus.clone().unwrap_or_else(detect::gpus);
    let workshop = Arc::new(Workshop::open(client, site, !gpus.is_empty()).await?);
    let offer = detect::offer(&workshop.site, gpus.len());
    tracing::info!(
        name,
        cpus = offer.resources.cpus,
        memory = units::format_size(offer.resources.memory),
        gpus = gpus.len(),
        "ready for jobs"
    );
    let (starts, started) = mpsc::unbounded_channel();
    let mut taker = Taker {
        ledger: Ledger::new(name, uuid::Uuid::new_v4().simple().to_string(), offer, gpus),
        began: Instant::now(),
        leaves: workshop.site.time,
        workshop,
        jobs: FuturesUnordered::new(),
        controls: HashMap::new(),
        starts,
        exchanges: FuturesOrdered::new(),
        lease: 3 * POLL,
        outage: None,
        last_error: String::new(),
        joined: false,
        fault: None,
    };
    let ended = taker.work(stops, started).await;
    taker.leave().await;
    ended
}

impl Taker {
    fn now(&self) -> Duration {
        self.began.elapsed()
    }

    async fn work(
        &mut self,
        stops: impl Stream<Item = Stop>,
        mut started: mpsc::UnboundedReceiver<(String, u32)>,
    ) -> Result<(), Error> {
        let mut stops = std::pin::pin!(stops.fuse());
        let workshop = self.workshop.clone();
        loop {
            self.start_jobs();
            if self.ledger.state == TakerState::Draining && self.ledger.is_idle() {
                return self.fault.take().map_or(Ok(()), |fault| Err(Error::Site(fault)));
            } else if self.leaves.is_some_and(|leaves| leaves <= self.now()) {
                tracing::info!("the site's time is up");
                return Ok(());
            }
            if self.next_exchange().is_some_and(|due| due <= self.now()) {
                self.send();
            }
            let wake =
                [self.next_exchange(), self.ledger.next_give_back(), self.leaves].into_iter().flatten().min();
            tokio::select! {
                biased;
                Some(stop) = stops.next() => match stop {
                    Stop::Now => return Ok(()),
                    Stop::Drain => {
                        let (running, undelivered) = (self.ledger.running(), self.ledger.undelivered());
                        tracing::info!(running, undelivered, "draining; a second signal gives the jobs back");
                        self.ledger.state = TakerState::Draining;
                    }
                },
                Some(exchanged) = self.exchanges.next() => drop(self.hear(exchanged)?),
                Some((lease, pid)) = started.recv() => self.ledger.note_start(&lease, pid, self.now()),
                Some((lease, result)) = self.jobs.next() => {
                    self.controls.remove(&lease);
                    if let Err(fault) = &result {
                        tracing::error!("{fault}; the job goes back, and this taker takes no more");
                        (self.fault, self.ledger.state) = (Some(fault.clone()), TakerState::Draining);
                    }
                    self.ledger.note_end(lease, result.ok(), self.now());
                }
                () = workshop.spawner.gone() => return Err(Error::Site("the process that starts jobs was killed".into())),
                () = tokio::time::sleep_until(self.began + wake.unwrap_or_default()), if wake.is_some() => {}
            }
        }
    }

    fn start_jobs(&mut self) {
        while let Some(start) = self.ledger.next_start(self.now()) {
            let (control, controlled) = watch::channel(Control::default());
            let lease = start.assignment.lease.clone();
            self.controls.insert(lease.clone(), control);
            let job = Job::new(self.workshop.clone(), start, controlled, self.starts.clone());
            self.jobs.push(Box::pin(async move { (lease, job.run().await) }));
        }
    }

    fn next_exchange(&self) -> Option<Duration> {
        let due = self.ledger.next_exchange(!self.exchanges.is_empty())?;
        Some(self.outage.as_ref().map_or(due, |(until, _)| due.max(*until)))
    }

    fn send(&mut self) {
        let (mut report, has_news) = self.ledger.report(self.now());
        if let Some(offer) = &mut report.offer {
            offer.disk = detect::free_disk(&self.workshop.root);
            offer.seconds_left = self.leaves.map(|leaves| leaves.saturating_sub(self.now()).as_secs_f64());
        }
        let wait = if has_news { Duration::ZERO } else { POLL.min(self.lease / 3) };
        // A dead connection must be noticed while the leases still hold, yet large reports need their time.
        let bytes: usize = report.finished.iter().map(|finished| finished.result.weight()).sum();
        let timeout = wait
            + (self.lease / 3).clamp(Duration::from_secs(2), POLL)
            + Duration::from_secs(bytes as u64 >> 15);
        let (client, exchange) = (
            self.workshop.client.clone(),
            Exchange { takers: vec![report], wait_seconds: wait.as_secs_f64() },
        );
        self.exchanges
            .push_back(Box::pin(async move { (has_news, client.exchange(&exchange, timeout).await) }));
    }

    /// Tells whether the server has acknowledged that this taker leaves.
    fn hear(&mut self, (had_news, reply): Exchanged) -> Result<bool, Error> {
        let mut reply = match reply {
            Ok(reply) => reply,
            // A wrong token or space will not mend itself, but only a start shows that it is wrong.
            Err(error) if !self.joined && !error.is_transient() && error.status() != Some(507) => {
                return Err(error.into());
            }
            Err(error) => {
                if std::mem::replace(&mut self.last_error, error.to_string()) != self.last_error {
                    tracing::warn!("{error}; jobs keep running, and the taker keeps trying");
                }
                if had_news && error.status() == Some(413) {
                    self.ledger.refused(&self.last_error);
                }
                let longest = (self.lease / 8).min(Duration::from_secs(5));
                let mut backoff = self.outage.take().map_or(Backoff::up_to(longest), |(_, backoff)| backoff);
                self.outage = Some((self.now() + backoff.pause(), backoff));
                self.start_over();
                return Ok(false);
            }
        };
        if self.outage.take().is_some() || !self.joined {
            tracing::info!("connected to the server");
            self.last_error.clear();
        }
        (self.joined, self.lease) = (true, units::seconds(reply.lease_seconds));
        let Some(orders) = reply.takers.pop().filter(|orders| !orders.resync) else {
            self.start_over();
            return Ok(false);
        };
        orders.jobs.into_iter().for_each(|assignment| self.ledger.receive(assignment, self.now()));
        for lease in orders.end {
            self.ledger.withdraw(&lease);
            self.controls
                .get(&lease)
                .into_iter()
                .for_each(|control| control.send_modify(|control| control.end = true));
        }
        let followed = orders.follow.iter().filter_map(|lease| self.controls.get(lease));
        followed.for_each(|control| control.send_modify(|control| control.follow = true));
        Ok(had_news && self.ledger.acknowledged())
    }

    fn start_over(&mut self) {
        self.exchanges = FuturesOrdered::new();
        self.ledger.lost_touch();
    }

    /// Kills what still runs, and only then gives it back, so that no job runs twice at once.
    async fn leave(&mut self) {
        let has_news = !self.ledger.is_idle();
        self.jobs.clear();
        self.workshop.spawner.close().await;
        for lease in std::mem::take(&mut self.controls).into_keys() {
            self.ledger.note_end(lease, None, self.now());
        }
        self.ledger.state = TakerState::Leaving;
        self.start_over();
        let farewell = async {
            while self.joined {
                self.start_jobs();
                self.send();
                let Some(exchanged) = self.exchanges.next().await else { break };
                let failed = exchanged.1.is_err();
                if self.hear(exchanged).unwrap_or(true) || failed && !has_news {
                    break;
                } else if failed {
                    tokio::time::sleep(FAREWELL / 20).await;
                }
            }
        };
        if tokio::time::timeout(FAREWELL, farewell).await.is_err() {
            tracing::warn!(
                undelivered = self.ledger.undelivered(),
                "leaving unheard; the server runs these jobs again when their leases lapse"
            );
        }
    }
}
